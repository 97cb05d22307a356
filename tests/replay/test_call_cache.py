"""A repeated call replays its Jobs, and nobody can tell."""

import copy
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import fastnorm as fn
from fastnorm import blas
from fastnorm.replay import _cache, cached, recording
from fastnorm.runtime import isa
from fastnorm.runtime.precision import at_precision

ROWS, VECTOR, CHANNELS = (3, 16), (16,), (4,)
SIGNAL, IMAGE, VOLUME, HEADS = (2, 4, 9), (2, 4, 6, 5), (1, 4, 4, 5, 4), (1, 2, 5, 8)
# Enough calls for a key to be recorded.
WARM = 5


def labels(rng, _):
    return rng.integers(0, 16, 3)


def mask(rng, _):
    return (rng.random((5, 5)) < 0.5) | np.eye(5, dtype=bool)


def positive(shape):
    return lambda rng, dtype: rng.uniform(0.3, 0.9, shape).astype(dtype)


def filters(*shape):
    return lambda rng, dtype: (rng.standard_normal(shape) / 8).astype(dtype)


STATISTICS = filters(4), positive(CHANNELS)
# The function, its positional arguments and its keywords. A tuple stands for normal values of that shape.
CALLS = [
    ("layer_norm", [ROWS, VECTOR, VECTOR], {}),
    ("layer_norm", [IMAGE], {"axis": [1, 3]}),
    ("rms_norm", [ROWS, VECTOR], {"eps": 0.1}),
    ("add_layer_norm", [ROWS, ROWS, VECTOR, VECTOR], {}),
    ("add_rms_norm", [ROWS, ROWS, VECTOR], {}),
    ("group_norm", [IMAGE, 2, CHANNELS, CHANNELS], {"activation": "silu"}),
    ("instance_norm", [IMAGE, CHANNELS], {}),
    ("batch_norm", [IMAGE, *STATISTICS, CHANNELS, CHANNELS], {}),
    ("batch_norm_train", [IMAGE, CHANNELS, CHANNELS], {}),
    ("channel_norm", [IMAGE, *STATISTICS, CHANNELS, CHANNELS], {}),
    ("update_running_stats", [*STATISTICS, *STATISTICS], {"count": 7}),
    ("layer_norm_backward", [ROWS, ROWS, VECTOR], {}),
    ("rms_norm_backward", [ROWS, ROWS, VECTOR], {}),
    ("group_norm_backward", [IMAGE, IMAGE, 2, CHANNELS], {}),
    ("instance_norm_backward", [IMAGE, IMAGE, CHANNELS], {}),
    ("batch_norm_backward", [IMAGE, IMAGE, *STATISTICS, CHANNELS], {}),
    ("batch_norm_backward", [IMAGE, IMAGE, *STATISTICS], {"training": False}),
    ("conv1d", [SIGNAL, (5, 4, 3), (5,)], {"padding": 1}),
    ("conv2d", [IMAGE, (4, 4, 3, 3), CHANNELS], {"padding": "same", "activation": "relu"}),
    ("conv2d", [IMAGE, (4, 1, 3, 3)], {"groups": 4}),
    ("conv2d", [(1, 6, 6, 3), (8, 3, 1, 1)], {"channel_axis": -1}),
    ("conv3d", [VOLUME, (3, 4, 3, 3, 3), (3,)], {"padding": 1}),
    ("conv_transpose1d", [SIGNAL, (4, 3, 4), (3,)], {"stride": 2, "padding": 1}),
    ("conv_transpose2d", [IMAGE, (4, 3, 4, 4), (3,)], {"stride": 2, "padding": 1}),
    ("conv_transpose2d", [IMAGE, (4, 3, 3, 3)], {}),
    ("conv_transpose3d", [VOLUME, (4, 3, 2, 2, 2), (3,)], {"stride": 2}),
    *[
        (f"{kind}_pool{rank}d", [shape, 3], {"stride": 2, "padding": 1})
        for kind in ("max", "avg")
        for rank, shape in enumerate((SIGNAL, IMAGE, VOLUME), 1)
    ],
    *[("resize", [IMAGE], {"scale": 1.5, "mode": mode}) for mode in ("bilinear", "nearest", "bicubic")],
    ("resize", [SIGNAL], {"size": 5, "mode": "linear"}),
    *[("resize_image", [(9, 8, 3)], {"size": (4, 5), "mode": mode}) for mode in ("lanczos", "nearest")],
    ("linear", [ROWS, (8, 16), (8,)], {}),
    ("softmax", [ROWS], {}),
    ("log_softmax", [ROWS, 0], {}),
    ("attention", [HEADS, HEADS, HEADS], {}),
    ("attention", [HEADS, HEADS, HEADS], {"causal": True}),
    ("attention", [HEADS, HEADS, HEADS, mask], {}),
    ("attention", [HEADS, HEADS, HEADS, mask], {"causal": True}),
    ("attention", [HEADS, HEADS, HEADS, (5, 5)], {}),
    ("cross_entropy", [ROWS, labels], {}),
    ("cross_entropy", [ROWS, positive(ROWS)], {"label_smoothing": 0.1}),
    ("mse_loss", [ROWS, ROWS], {}),
    ("mse_loss", [ROWS, ROWS], {"reduction": "none"}),
    ("binary_cross_entropy", [positive(ROWS), positive(ROWS)], {}),
    ("binary_cross_entropy_with_logits", [ROWS, positive(ROWS), VECTOR], {"reduction": "sum"}),
]
every_call = pytest.mark.parametrize(("name", "specs", "options"), CALLS, ids=[call[0] for call in CALLS])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def must_record(monkeypatch):
    def fail(reason):
        raise reason

    monkeypatch.setattr(recording, "on_refusal", fail)
    # A Job that calls SciPy's BLAS needs Python around it.
    blas.select("native")


def draw(rng, specs, dtype=np.float32):
    return [
        rng.standard_normal(spec).astype(dtype)
        if isinstance(spec, tuple)
        else spec(rng, dtype)
        if callable(spec)
        else spec
        for spec in specs
    ]


def warm(function, *arguments, **options):
    for _ in range(WARM):
        function(*arguments, **options)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(found, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(found, fn.Tensor):
        assert found.requires_grad == expected.requires_grad
        assert_same(found.numpy(), expected.numpy())
    else:
        assert (found.dtype, found.shape, found.strides) == (expected.dtype, expected.shape, expected.strides)
        assert found.tobytes() == expected.tobytes()


def replayed(function, *arguments, **options):
    hits = function.hits
    result = function(*arguments, **options)
    assert function.hits == hits + 1
    return result


def test_the_table_has_every_public_function():
    assert {name for name, *_ in CALLS} == set(dir(fn.functional)) & set(fn.__all__)


@every_call
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_a_replay_on_new_values_has_the_bits_of_a_first_call(must_record, rng, name, specs, options, dtype):
    function = getattr(fn, name)
    warm(function, *draw(rng, specs, dtype), **options)
    arguments = draw(rng, specs, dtype)
    assert_same(replayed(function, *arguments, **options), function.__wrapped__(*arguments, **options))


def as_tensors(arguments, marked):
    return [
        fn.Tensor(x, marked and x.dtype.kind == "f") if isinstance(x, np.ndarray) else x for x in arguments
    ]


@every_call
@pytest.mark.parametrize("taped", [False, True])
def test_a_replay_on_tensors_gives_the_same_values_and_gradients(
    must_record, rng, name, specs, options, taped
):
    function, taped = getattr(fn, name), taped and not name.endswith("_backward")
    warm(function, *as_tensors(draw(rng, specs), taped), **options)
    arrays = draw(rng, specs)
    first, second = as_tensors(arrays, taped), as_tensors(arrays, taped)
    results = replayed(function, *first, **options), function.__wrapped__(*second, **options)
    assert_same(*results)
    for result in results:
        result = result[0] if isinstance(result, tuple) else result
        if result.requires_grad:
            (result * result).sum().backward()
    for found, expected in zip(first, second):
        if isinstance(found, fn.Tensor) and (found.grad is not None or expected.grad is not None):
            assert_same(found.grad, expected.grad)


@pytest.mark.parametrize("centres", [True, False])
def test_each_replay_saves_statistics_of_its_own(must_record, rng, centres):
    norm = fn.layer_norm if centres else fn.rms_norm
    x, later, grad = rng.standard_normal((3, 64, 2048), np.float32)
    for _ in range(WARM):
        norm(fn.Tensor(x, requires_grad=True))
    leaf = fn.Tensor(x, requires_grad=True)
    result = norm(leaf)
    norm(fn.Tensor(3 * later + 1, requires_grad=True))
    result.backward(grad)
    x, grad = (array - centres * array.mean(1, float, keepdims=True) for array in (x, grad))
    spread = np.sqrt((x**2).mean(1, keepdims=True) + 1e-5)
    expected = (grad - x * (grad * x).mean(1, keepdims=True) / spread**2) / spread
    np.testing.assert_allclose(leaf.grad.numpy(), expected, atol=1e-5)


def test_a_replay_agrees_with_float64_and_sees_changed_weights(rng):
    x, weight = draw(rng, [ROWS, (8, 16)])
    warm(fn.linear, x, weight)
    weight *= 3
    np.testing.assert_allclose(replayed(fn.linear, x, weight), x.astype(float) @ weight.T, atol=1e-4)


def test_the_cache_keeps_no_argument_or_result(rng):
    x, weight = draw(rng, [IMAGE, (4, 4, 3, 3)])
    warm(fn.conv2d, x, weight)
    references = [weakref.ref(array) for array in (x, weight, replayed(fn.conv2d, x, weight))]
    del x, weight
    assert [reference() for reference in references] == [None] * 3


def test_inputs_given_as_lists_are_not_cached():
    hits = fn.softmax.hits
    warm(fn.softmax, [1.0, 2.0])
    assert fn.softmax.hits == hits


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_prepared_convolution_replays(must_record, rng, dtype):
    conv = fn.PreparedConv2d(*draw(rng, [(4, 4, 3, 3), CHANNELS]), padding=1)
    for wrap in (np.asarray, fn.Tensor):
        x, residual = map(wrap, draw(rng, [IMAGE, IMAGE], dtype))
        expected, hits = conv(x, residual=residual), conv._convolve.hits
        warm(conv, x * 2, residual=residual)
        assert_same(conv(x, residual=residual), expected)
        assert conv._convolve.hits > hits


def test_out_may_be_apart_or_the_input_or_askew(must_record, rng):
    memory = draw(rng, [(7, 16)])[0]
    for start in (3, 0, 1, 3, 0):
        for _ in range(WARM):
            memory[...] = rng.standard_normal(memory.shape)
            x = memory[:3]
            out, expected = memory[start : start + 3] if start else x, fn.layer_norm.__wrapped__(x)
            assert fn.layer_norm(x, out=out) is out
            assert_same(out, expected)


def test_errors_stay_after_a_key_is_recorded(rng):
    x, target, shares = draw(rng, [ROWS, labels, positive(ROWS)])
    out = np.empty_like(x)
    warm(fn.softmax, x, out=out)
    warm(fn.cross_entropy, x, target)
    warm(fn.binary_cross_entropy, shares, shares)
    warm(fn.max_pool1d, x[None], 1)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fn.softmax(x, out=out)
    for label in (16, -1):
        with pytest.raises(IndexError, match=f"label {label} is out of range"):
            fn.cross_entropy(x, np.array([0, label, 0]))
    with pytest.raises(ValueError, match="probabilities"):
        fn.binary_cross_entropy(shares + 1, shares)
    with pytest.raises(TypeError, match="must be an integer"):
        fn.max_pool1d(x[None], True)


def test_values_that_need_another_path_still_take_it(must_record, rng):
    x, grad, target = draw(rng, [ROWS, ROWS, labels])
    image, weight = draw(rng, [(1, 32, 16, 16), filters(32, 32, 3, 3)])
    spoilt = image.copy()
    spoilt[0, 0, 5, 5] = np.inf
    winograd = {"algorithm": "winograd"}
    for function, usual, unusual, options in [
        (fn.layer_norm_backward, (grad, x), (np.sign(grad) * np.float32(3e38), x), {}),
        (fn.cross_entropy, (x, target), (x, np.array([1, -100, 2])), {}),
        (fn.conv2d, (image, weight), (spoilt, weight), winograd),
        (fn.conv2d, (image, weight), (image, weight * (rng.random(weight.shape) < 0.05)), winograd),
    ]:
        _cache.forget()
        warm(function, *usual, **options)
        replayed(function, *usual, **options)
        for arguments in [unusual] * 12 + [usual]:
            assert_same(function(*arguments, **options), function.__wrapped__(*arguments, **options))


def test_other_layouts_of_the_same_shape_have_other_keys(rng):
    x = draw(rng, [(16, 16)])[0]
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for variant in (x, x.T, x[::-1], x.astype(">f4"), unaligned, x.view(np.int32)):
        for _ in range(WARM):
            assert_same(fn.rms_norm(variant), fn.rms_norm.__wrapped__(variant))


def test_the_instruction_set_the_back_end_and_the_precision_are_in_the_key(rng):
    x, weight = draw(rng, [(1, 32, 16, 16), filters(32, 32, 3, 3)])
    conv = fn.PreparedConv2d(weight)
    for instruction_set in isa.AVAILABLE:
        for backend, precision in [
            ("native", "default"),
            ("blas", "default"),
            (None, "high"),
            (None, "fast"),
        ]:
            isa.select(instruction_set)
            blas.select(backend)
            with at_precision(precision):
                for _ in range(WARM):
                    assert_same(conv(x), conv._convolve.__wrapped__(x, None))


def test_a_function_that_reads_its_values_is_not_replayed():
    @cached
    def clever(x):
        return fn.softmax(x) if x.sum() > 0 else fn.log_softmax(x)

    warm(clever, np.ones(4))
    assert_same(clever(-np.ones(4)), fn.log_softmax(-np.ones(4)))
    assert not clever.hits


def test_the_cache_is_bounded():
    function = cached(fn.softmax.__wrapped__)
    for length in range(1, 200):
        warm(function, np.ones(length, np.float32))
    hits = function.hits
    for length in range(1, 200):
        function(np.ones(length, np.float32))
    assert function.hits - hits <= 128


def test_threads_may_record_and_replay_at_once(rng):
    cases = [draw(rng, [(1, 4, 4, width), (4, 3, 4, 4)]) for width in (3, 4, 5, 3, 4, 5)]
    expected = [fn.conv_transpose2d(*arguments, stride=2) for arguments in cases]

    def check(number):
        for _ in range(30):
            assert_same(fn.conv_transpose2d(*cases[number], stride=2), expected[number])

    _cache.forget()
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(check, range(len(cases))))


def test_a_cached_function_still_looks_like_a_function():
    assert inspect.isroutine(fn.linear) and fn.linear.__name__ == "linear"
    assert list(inspect.signature(fn.linear).parameters) == ["x", "weight", "bias", "out"]
    assert fn.linear.__doc__.startswith("Return ``x @ weight.T + bias``")
    assert pickle.loads(pickle.dumps(fn.linear)) is copy.deepcopy(fn.linear) is fn.linear
