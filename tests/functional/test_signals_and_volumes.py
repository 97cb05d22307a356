"""Signals, volumes and transposed convolutions, in every layout and dtype."""

import numpy as np
import pytest
import window_oracles
from arrays import DTYPES, LAYOUTS, assert_same_bits, assert_within, normal
from machines import ROUNDS, SEED, each_isa, scattered  # noqa: F401
from onnx_files import model_of
from plans import steps

import fastnorm as fn


def assert_close(found, exact, dtype, label):
    rounding = 2**-8 if dtype.itemsize == 2 else 0
    bound = (1e-13 if dtype.itemsize == 8 else 2e-5) * abs(exact).max() + rounding * abs(exact)
    assert found.dtype == dtype, label
    assert_within(found, exact, bound, label)


def in_every_way(rng, function, x, exact, label):
    """`function` takes x, a channel_axis and `out`."""
    axis = int(rng.choice([1, -1]))
    x, exact = (np.moveaxis(array, 1, axis) for array in (x, exact))
    x, gain = scattered(rng, x), normal(exact.shape, x.dtype)
    assert_close(found := function(x, channel_axis=axis), exact, x.dtype, label)
    out = scattered(rng, np.zeros_like(found))
    assert function(x, channel_axis=axis, out=out) is out
    assert_close(out, exact, x.dtype, label)
    tensor = fn.Tensor(np.zeros_like(found))
    assert function(fn.Tensor(x), channel_axis=axis, out=tensor) is tensor
    assert_close(np.asarray(tensor), exact, x.dtype, label)
    compiled = fn.compile(lambda x: np.maximum(function(x, channel_axis=axis), gain))
    assert_close(compiled(x), np.maximum(exact, gain.astype(float)), x.dtype, label)
    fn.set_num_threads(7)
    assert_same_bits(function(x, channel_axis=axis), found, label)
    fn.set_num_threads(1)


def random_convolution(rng, rank, transposes):
    def some(*choices):
        return rng.choice(choices, rank).tolist()

    channels, outputs, groups = *rng.choice([1, 3, 8, 17, 40], 2).tolist(), int(rng.choice([1, 1, 1, 2, 19]))
    channels, outputs = (1, 1) if groups > 2 else (channels, outputs)
    sizes, stride, dilation, padding = some(1, 2, 3, 4), some(1, 1, 2, 3), some(1, 1, 2), some(0, 1, 2)
    if rng.random() < 0.4:
        sizes[-2:], stride[-2:], dilation[-2:] = [3, 3][:rank], [1, 1][:rank], dilation[:1] * min(rank, 2)
    elif rng.random() < 0.3:
        stride, dilation, padding = sizes, some(1), some(0)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposes:
        options["output_padding"] = [int(rng.integers(max(steps))) for steps in zip(stride, dilation)]
    lengths = np.add(some(0, 1, 6), 5 if transposes else np.multiply(sizes, dilation))
    sides = (channels * groups, outputs) if transposes else (outputs * groups, channels)
    return (int(rng.integers(1, 4)), channels * groups, *lengths), (*sides, *sizes), outputs * groups, options


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("name", ["conv1d", "conv3d", *(f"conv_transpose{rank}d" for rank in (1, 2, 3))])
def test_random_convolutions(name):
    rng, oracle = np.random.default_rng([SEED, *name.encode()]), getattr(window_oracles, name[:-2])
    for _ in range(25 * ROUNDS):
        shape, filters, outputs, options = random_convolution(rng, int(name[-2]), "transpose" in name)
        dtype, activation = DTYPES[rng.integers(len(DTYPES))], rng.choice([None, "relu"])
        x, weight, bias = (normal(input_shape, dtype) for input_shape in (shape, filters, outputs))
        exact = oracle(x, weight, bias, **options)

        def call(x, given=(weight, bias), options=options | {"activation": activation}, **others):
            return getattr(fn, name)(x, *given, **options, **others)

        in_every_way(rng, call, x, np.maximum(exact, 0) if activation else exact, (shape, filters, options))


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(
    ("shape", "layers"), [((2, 20, 7, 37, 41), 3), ((1, 32, 20, 26, 30), 5), ((1, 130, 3, 5, 6), 3)]
)
def test_winograd_through_many_planes(shape, layers):
    x, weight, padding = normal(shape), normal((70, shape[1], layers, 3, 3)), (layers // 2, 1, 1)
    exact = window_oracles.conv(x, weight, None, (1, 1, 1), padding, (1, 1, 1), 1)

    def call(x, **options):
        return fn.conv3d(x, weight, padding="same", algorithm="winograd", **options)

    in_every_way(np.random.default_rng(layers), call, x, exact, shape)
    x[0, 0, 0, 0, 0] = np.nan
    assert np.isnan(call(x)).any((0, 1, 3, 4)).tolist() == [plane <= padding[0] for plane in range(shape[2])]


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("name", ["max_pool1d", "max_pool3d", "avg_pool1d", "avg_pool3d"])
def test_random_pools(name):
    rng, rank = np.random.default_rng([SEED, *name.encode()]), int(name[-2])
    for _ in range(20 * ROUNDS):
        sizes = rng.integers(1, 5, rank)
        options = {
            "kernel_size": sizes,
            "stride": rng.integers(1, 4, rank),
            "padding": rng.integers(sizes // 2 + 1),
        }
        options |= {
            key: rng.random() < 0.5 for key in ("ceil_mode", "count_include_pad")[: 1 + ("avg" in name)]
        }
        shape = (rng.integers(1, 3), rng.choice([1, 3, 20]), *(sizes + rng.choice([0, 1, 4, 19], rank)))
        x = normal(shape, DTYPES[rng.integers(len(DTYPES))])

        def call(x, options=options, **others):
            return getattr(fn, name)(x, **options, **others)

        in_every_way(rng, call, x, getattr(window_oracles, name[:-2])(x, **options), (shape, options))


def test_a_volume_of_any_size_takes_one_plan_of_fused_steps():
    weight, scale = normal((16, 16, 3, 3, 3)) / 20, normal(16)
    body = """a = Conv<pads=[1, 1, 1, 1, 1, 1]>(x, w)
        b = BatchNormalization<epsilon=0.0>(a, s, s, zero, one)
        c = Add(b, x)
        e = Relu(c)
        y = MaxPool<kernel_shape=[2, 2, 2], strides=[2, 2, 2]>(e)"""
    constants = {"w": weight, "s": scale, "zero": 0 * scale, "one": 0 * scale + 1}
    model = fn.onnx.load(model_of("(float[n, 16, d, h, v] x) => (float y)", body, **constants))
    for shape in ((2, 16, 4, 6, 8), (3, 16, 9, 30, 31)):
        x, ones = normal(shape), (1, 1, 1)
        sums = window_oracles.conv(x, weight * scale.reshape(-1, 1, 1, 1, 1), scale, ones, ones, ones, 1)
        window = {"kernel_size": [2] * 3, "stride": [2] * 3, "padding": [0] * 3, "ceil_mode": False}
        assert_close(model(x), window_oracles.max_pool(np.maximum(sums + x, 0), **window), x.dtype, shape)
        assert steps(model.explain({"x": x})) == ["conv3d", "max_pool3d"]


def test_layouts_are_kept_and_empty_batches_pass():
    x, weight = normal((2, 5, 6, 7, 8)), normal((8, 8, 2, 2, 2))
    for function in (fn.conv3d, fn.conv_transpose3d):
        assert function(x, weight, channel_axis=-1).flags.c_contiguous
        assert function(x.transpose(0, 4, 1, 2, 3).copy(), weight).flags.c_contiguous
        assert function(x[:0], weight, channel_axis=-1).shape[::4] == (0, 8)
    assert fn.max_pool3d(x[:0], 2).shape == (0, 5, 3, 3, 4)


SIGNAL, FILTERS = np.ones((1, 2, 5), "f"), np.ones((2, 2, 3), "f")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: fn.conv1d(SIGNAL[0], FILTERS),
            r"conv1d: x must have the 3 axes \(batch, channels, length\)",
        ),
        (lambda: fn.conv3d(SIGNAL, FILTERS), "conv3d: weight must have the 5 axes"),
        (lambda: fn.conv1d(SIGNAL[:, :1], FILTERS), "conv1d: x must have 2 channels, not 1"),
        (lambda: fn.conv1d(SIGNAL, FILTERS, stride=(1, 2)), "conv1d: stride must be one number"),
        (lambda: fn.conv1d(SIGNAL, FILTERS, channel_axis=0), "channel_axis must be 1 or -1"),
        (lambda: fn.conv1d(SIGNAL, FILTERS, out=SIGNAL), r"conv1d: out must have shape \(1, 2, 3\)"),
        (lambda: fn.conv1d(SIGNAL, FILTERS, out=fn.Tensor(SIGNAL)), r"out must have shape \(1, 2, 3\)"),
        (lambda: fn.conv_transpose1d(SIGNAL[:, :1], FILTERS), "conv_transpose1d: x must have 2 channels"),
        (lambda: fn.conv_transpose1d(SIGNAL, FILTERS, output_padding=1), "output_padding must be below"),
        (lambda: fn.conv_transpose1d(SIGNAL, FILTERS, padding=4), "the padding leaves no output"),
        (lambda: fn.conv_transpose1d(SIGNAL, FILTERS, np.ones(2), groups=2), r"bias must have shape \(4,\)"),
        (lambda: fn.max_pool1d(SIGNAL, 6), "max_pool1d: kernel_size 6 does not fit"),
        (lambda: fn.avg_pool3d(SIGNAL, 2), "avg_pool3d: x must have the 5 axes"),
        (lambda: fn.nn.ConvTranspose1d(2, 2, 3, 2)(SIGNAL, [14]), r"within a stride of \[11\]"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(
    ("shape", "outputs", "layers"),
    [((9, 40, 13, 18), 70, ()), ((2, 130, 70, 67), 33, ()), ((2, 24, 9, 30, 21), 40, (3,))],
)
def test_the_filters_gradient_by_winograd(shape, outputs, layers):
    rng, x, rank = np.random.default_rng(0), normal(shape), len(shape) - 2
    grad, ones = normal((shape[0], outputs, *shape[2:])), (1,) * rank
    exact = window_oracles.conv(x.swapaxes(0, 1), grad.swapaxes(0, 1), None, ones, ones, ones, 1).swapaxes(
        0, 1
    )

    def gradient(x, grad, **options):
        weight = fn.Tensor(np.zeros((outputs, shape[1], *layers, 3, 3), "f"), requires_grad=True)
        getattr(fn, f"conv{rank}d")(x, weight, padding=1, **options).backward(grad)
        return np.asarray(weight.grad)

    for layout in LAYOUTS.values():
        assert_close(found := gradient(layout(x), scattered(rng, layout(grad))), exact, x.dtype, shape)
    assert (found != gradient(x, grad, precision="high")).mean() > 0.5
    fn.set_num_threads(7)
    assert_same_bits(gradient(x, grad), found)
