"""Winograd's method along one axis: signals, strides, long windows, transposed layers and gradients."""

import itertools
from functools import partial

import hard_data
import numpy as np
import onnx_files
import pytest
import window_oracles
from arrays import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, assert_within, each_layout
from cases import each_isa
from fresh_data import fresh_normal, fresh_rng
from hard_data import MARKS, assert_as_right_as_float32

import fastnorm as fn
from fastnorm.executor.signatures.base import Window
from fastnorm.launch.conv import filter_gradient, winograd_guard, winograd_parts

# Times a plain sum's bound, as for 3x3 windows.
SLACK = 30
CONVOLVE = {3: fn.conv1d, 4: fn.conv2d, 5: fn.conv3d}
# The input's shape, the window, the stride, the padding and the dilation.
LAYERS = [
    ((2, 16, 301), (3,), (1,), (1,), (1,)),
    ((1, 19, 333), (5,), (1,), (24,), (6,)),
    ((3, 32, 40), (7,), (1,), (0,), (3,)),
    ((1, 17, 700), (11,), (1,), (25,), (5,)),
    ((1, 16, 900), (2,), (1,), (130,), (130,)),
    ((1, 16, 9), (3,), (1,), (12,), (12,)),
    ((9, 24, 14), (4,), (1,), (3,), (1,)),
    ((1, 256, 135), (3,), (2,), (0,), (1,)),
    ((2, 20, 411), (10,), (3,), (4,), (1,)),
    ((1, 16, 200), (31,), (1,), (15,), (1,)),
    ((2, 3, 19, 141), (7, 7), (2, 2), (3, 3), (1, 1)),
    ((1, 12, 23, 29), (3, 3), (2, 2), (1, 1), (1, 1)),
    ((2, 1, 30, 17), (11, 4), (4, 3), (2, 9), (1, 2)),
    ((5, 32, 5, 6), (5, 5), (1, 1), (2, 2), (1, 1)),
    ((2, 16, 9, 17), (1, 7), (1, 1), (0, 3), (1, 1)),
    ((2, 9, 17, 9), (7, 1), (1, 1), (3, 0), (1, 1)),
    ((2, 6, 5, 13, 11), (3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1)),
    ((1, 16, 3, 2, 40), (2, 1, 5), (1, 1, 1), (1, 0, 2), (1, 1, 2)),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=str)


@pytest.fixture(params=[min, max], ids=["fewest points", "most points"])
def forced(request, monkeypatch):
    """Takes the method whatever it costs, and fails the test unless it was asked for."""
    asked = []

    def choose(sheets, *_, **__):
        asked.append(sheets)
        return 0, request.param(
            winograd_parts.splittings(sheets.down), key=lambda parts: (parts.points, parts.taps)
        )

    monkeypatch.setattr(winograd_parts, "choose_parts", choose)
    yield
    assert asked


@pytest.fixture
def fallbacks(monkeypatch):
    calls, prepare = [], winograd_guard._prepare_fallback
    monkeypatch.setattr(
        winograd_guard, "_prepare_fallback", lambda *given: calls.append(1) or prepare(*given)
    )
    return calls


def trained(outputs, channels, sizes):
    return hard_data.weights(fresh_rng(5), (outputs, channels, *sizes), "trained")


def options_of(layer):
    return dict(zip(("stride", "padding", "dilation"), layer[2:]))


def oracle_of(layer):
    return lambda x, weight, bias=None: window_oracles.conv(x, weight, bias, *layer[2:], 1)


def check(layer, x, weight, slack=SLACK, sizes=None):
    found = CONVOLVE[x.ndim](x, weight, **options_of(layer))
    assert_as_right_as_float32(found, oracle_of(layer), x, weight, slack=slack, sizes=sizes)
    return found


@pytest.mark.parametrize(("size", "stride"), list(itertools.product([2, 3, 5, 7, 11, 16, 41], [1, 2, 3, 8])))
def test_parts_hold_each_tap_once(size, stride):
    for parts in winograd_parts.splittings(Window(size, stride, 1, 0)):
        counts = [parts.taps - (number >= parts.long) for number in range(len(parts.firsts))]
        taps = [first + stride * tap for first, count in zip(parts.firsts, counts) for tap in range(count)]
        assert sorted(taps) == list(range(size))


@pytest.mark.parametrize(
    ("taps", "points"),
    [(taps, points) for taps, counts in winograd_parts.POINTS.items() for points in counts],
)
def test_every_form_at_every_length(monkeypatch, fallbacks, taps, points):
    parts = winograd_parts.Parts(points, points - taps + 1, 1, (0,))
    monkeypatch.setattr(winograd_parts, "choose_parts", lambda *_: (0, parts))
    weight = trained(24, 32, (taps,))
    for length in [*range(taps, taps + 16), 2000]:
        x = fresh_normal((1, 32, length))
        exact, found = window_oracles.conv(x, weight, None, (1,), (0,), (1,), 1), fn.conv1d(x, weight)
        assert_within(found, exact, 2e-5 * abs(exact).max())
    assert not fallbacks
    assert not np.array_equal(found, fn.conv1d(x, weight, precision="high"))


@each_layer
@each_layout
def test_layers_with_each_back_end(forced, gemm, layer, layout):
    x, weight, bias = layout(fresh_normal(layer[0])), trained(75, layer[0][1], layer[1]), fresh_normal((75,))
    exact = np.maximum(oracle_of(layer)(x, weight, bias), 0)
    for name in each_isa():
        found = CONVOLVE[x.ndim](x, weight, bias, activation="relu", **options_of(layer))
        assert_within(found, exact, 2e-5 * exact.max(), name)


@each_layer
@pytest.mark.parametrize("data", hard_data.INPUTS)
def test_users_data(forced, layer, data):
    rng = fresh_rng(6)
    pair = hard_data.inputs(rng, layer[0], 1, data), trained(21, layer[0][1], layer[1])
    x, weight = hard_data.in_unlike_units(rng, *pair)
    # An output may have just one term, so each weight counts with its channel's gain.
    gains = np.broadcast_to(abs(weight).mean((0, *range(2, x.ndim)), keepdims=True), weight.shape)
    found = CONVOLVE[x.ndim](x, weight, **options_of(layer))
    assert_as_right_as_float32(found, oracle_of(layer), x, weight, slack=3 * SLACK, sizes=(x, gains))


@pytest.mark.parametrize("kind", hard_data.WEIGHTS)
@pytest.mark.parametrize("data", hard_data.INPUTS)
def test_users_filters(forced, kind, data):
    rng, layer = fresh_rng(7), ((2, 16, 200), (7,), (1,), (3,), (1,))
    check(layer, hard_data.inputs(rng, layer[0], 1, data), hard_data.weights(rng, (24, 16, 7), kind))


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("layer", [LAYERS[at] for at in (1, 3, 8, 10, 11)], ids=str)
@each_layout
def test_a_mark_anywhere_moves_only_the_outputs_that_read_it(forced, layer, mark, layout):
    x = layout(1 + fresh_normal((18, *layer[0][1:])) / 10)
    for image in range(len(x)):
        x[(image, -1, image, 7)[: x.ndim]] = mark
    check(layer, x, trained(21, x.shape[1], layer[1]))


@pytest.mark.parametrize("size", [2, 3, 5, 7, 11])
def test_an_outlier_of_any_size_stays_within_the_bound(forced, size):
    rng, x = fresh_rng(0), 1 + fresh_normal((300, 32, 30)) / 10
    for signal, loudness in enumerate(np.logspace(0, 4, len(x))):
        x[signal, slice(None) if signal % 2 else 3, rng.integers(30)] *= loudness
    check((x.shape, (size,), (1,), (0,), (1,)), x, trained(32, 32, (size,)))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("dilation", [1, 3, 100])
@each_layout
def test_every_output_gets_its_bias_residual_and_epilogue_once(forced, dtype, dilation, layout):
    x, weight, bias = layout(fresh_normal((2, 32, 900), dtype)), trained(32, 32, (5,)), fresh_normal((32,))
    x[1, 4, 500], layer = np.nan, (x.shape, (5,), (1,), (2 * dilation,), (dilation,))
    block = fn.compile(
        lambda x: np.maximum(fn.conv1d(x, weight, bias, **options_of(layer)) + x * 2, 0) * x + 1
    )
    wide = x.astype(float)
    exact = np.maximum(oracle_of(layer)(wide, weight, bias) + wide * 2, 0) * wide + 1
    assert_within(block(x), exact, 3e-4 if dtype == FLOAT32 else 0.5)


@pytest.mark.parametrize("layer", [LAYERS[at] for at in (1, 3, 6, 10, 16)], ids=str)
@pytest.mark.parametrize("share", [0.1, 0.5])
@each_layout
def test_even_and_uneven_tiles_in_turn(forced, fallbacks, gemm, layer, share, layout):
    is_lit = fresh_rng(9).random((layer[0][0], 1, *layer[0][2:])) < share
    x, weight = (
        layout(fresh_normal(layer[0]) * np.where(is_lit, 1, 1e-4).astype(FLOAT32)),
        trained(75, layer[0][1], layer[1]),
    )
    x[0, 0, ..., ::37] = 1e6
    # Those fill whole columns of an image, which leaves upright tiles even. Lone ones do not.
    x[-1, -1].flat[::401] = 1e6
    check(layer, x, weight, 3 * SLACK, (x, hard_data.mixed_taps(weight)))
    assert fallbacks


@pytest.mark.parametrize("layer", [LAYERS[at] for at in (1, 6, 7, 10, 13)], ids=str)
def test_the_same_bits_on_any_number_of_threads(forced, gemm, layer):
    x, weight = (
        hard_data.inputs(fresh_rng(3), layer[0], 1, "HDR"),
        trained(130, layer[0][1], layer[1]),
    )
    fn.set_num_threads(1)
    expected = check(layer, x, weight, 3 * SLACK)
    for threads in (2, 7, 64):
        fn.set_num_threads(threads)
        assert_same_bits(CONVOLVE[x.ndim](x, weight, **options_of(layer)), expected, threads)


@pytest.mark.parametrize(
    ("channels", "size", "stride", "rank"),
    [(64, 3, 1, 1), (64, 11, 1, 1), (128, 3, 2, 1), (3, 7, 2, 2), (32, 5, 1, 2), (64, 3, 2, 2)],
)
def test_ordinary_layers_take_the_method_by_default(fallbacks, channels, size, stride, rank):
    layer = (
        (1, channels, *[2000 if rank == 1 else 72] * rank),
        *((value,) * rank for value in (size, stride, size // 2, 1)),
    )
    x, weight = np.maximum(fresh_normal(layer[0]), 0), trained(128, channels, layer[1])
    convolve = partial(CONVOLVE[x.ndim], weight=weight, **options_of(layer))
    found = fn.compile(lambda x: convolve(x))(x)
    assert_as_right_as_float32(found, oracle_of(layer), x, weight, slack=SLACK)
    assert not np.array_equal(found, convolve(x, precision="high"))
    assert not fallbacks


@pytest.mark.parametrize(("channels", "size", "groups"), [(256, 5, 1), (96, 128, 2)])
@pytest.mark.parametrize("lengths", [(3, 700, 9), (700, 3)], ids=str)
def test_one_plan_sums_short_signals_directly_and_transforms_long_ones(channels, size, groups, lengths):
    weight = trained(channels, channels // groups, (size,))
    node = f"y = Conv <pads = [{size // 2}, {size // 2}], group = {groups}> (x, w)"
    source = onnx_files.model_of(f"(float[1,{channels},n] x) => (float[] y)", node, w=weight)
    model, plain = fn.onnx.load(source), fn.onnx.load(source, precision="high")

    def oracle(x, weight):
        return window_oracles.conv(x, weight, None, (1,), (size // 2,), (1,), groups)

    for length in lengths:
        x = fresh_normal((1, channels, length))
        assert_as_right_as_float32(found := model(x), oracle, x, weight, slack=SLACK)
        assert np.array_equal(found, plain(x)) == (length < 10)


def test_same_padding_of_a_free_length_takes_the_method():
    weight, node = trained(128, 64, (3, 3)), 'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)'
    model = fn.onnx.load(onnx_files.model_of("(float[1,64,h,w_] x) => (float[] y)", node, w=weight))
    for length in (20, 21):
        x = fresh_normal((1, 64, length, length))
        padded = np.pad(x, [(0, 0)] * 2 + [(length % 2, 1)] * 2)
        exact = window_oracles.conv(padded, weight, None, (2, 2), (0, 0), (1, 1), 1)
        assert_within(model(x), exact, 2e-5 * abs(exact).max())
        assert "F(5,2)" in model.explain({"x": x})


@pytest.mark.parametrize(("size", "padding"), [((5,), (5,)), ((5, 3), (9, 0))], ids=str)
def test_outputs_that_read_only_padding_are_zero(forced, size, padding):
    ones = (1,) * len(size)
    layer = (1, 32, *[40] * len(size)), size, ones, padding, ones
    found = check(layer, fresh_normal(layer[0]), trained(32, 32, size))
    assert not found[:, :, [0, -1]].any()


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "dilation"),
    [((2, 64, 600), 64, 7, 512), ((2, 32, 2000), 8, 9, 1)],
    ids=["tiles that are mostly empty", "few planes"],
)
def test_layers_that_would_lose_are_summed_directly(shape, outputs, size, dilation):
    x, weight = fresh_normal(shape), trained(outputs, shape[1], (size,))
    convolve = partial(fn.conv1d, weight=weight, padding="same", dilation=dilation)
    assert_same_bits(fn.compile(lambda x: convolve(x))(x), convolve(x, precision="high"))


def test_the_gradient_of_narrow_filters_is_summed_directly(monkeypatch):
    monkeypatch.setattr(filter_gradient, "_along_one_axis", None)
    layer = (4, 16, 500), (7,), (1,), (3,), (1,)
    x, grad = fresh_normal(layer[0]), fresh_normal(layer[0], seed="gradient")
    assert_as_right_as_float32(filters_gradient(layer, x, grad), partial(filters_oracle, layer), x, grad)


def test_a_filter_bank_on_a_raw_signal_is_summed_plainly():
    x, weight = fresh_normal((1, 1, 16000)), fresh_normal((128, 1, 64))
    convolve = partial(fn.conv1d, x, weight, stride=16)
    assert_same_bits(convolve(), convolve(precision="high"))


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(16, 8, 4), (12, 6, 3), (8, 2, 3), (6, 3, 0), (7, 3, 2)]
)
@pytest.mark.parametrize("data", ["normal", "marks", "HDR"])
@pytest.mark.parametrize("wrap", [lambda function: function, fn.compile], ids=["eager", "compiled"])
@each_layout
def test_transposed_signals(forced, size, stride, padding, data, wrap, layout):
    x = layout(hard_data.inputs(fresh_rng(8), (2, 32, 90), 1, data))
    weight = trained(32, 20, (size,))
    found = wrap(lambda x: fn.conv_transpose1d(x, weight, stride=stride, padding=padding))(x)

    def oracle(x, weight):
        return window_oracles.conv_transpose(x, weight, None, (stride,), (padding,), (1,), 1, (0,))

    assert_as_right_as_float32(found, oracle, x, weight, slack=SLACK)


def filters_oracle(layer, x, grad):
    _, sizes, strides, paddings, dilations = layer
    full = window_oracles.conv(x.swapaxes(0, 1), grad.swapaxes(0, 1), None, dilations, paddings, strides, 1)
    return full.swapaxes(0, 1)[(..., *map(slice, sizes))]


def filters_gradient(layer, x, grad):
    weight = fn.Tensor(trained(grad.shape[1], x.shape[1], layer[1]), requires_grad=True)
    CONVOLVE[x.ndim](fn.Tensor(x), weight, **options_of(layer)).backward(grad)
    return weight.grad.numpy()


def result_shape(layer, outputs):
    return oracle_of(layer)(np.zeros(layer[0]), np.zeros((outputs, layer[0][1], *layer[1]))).shape


@each_layer
@each_layout
def test_the_filters_gradient(monkeypatch, forced, layer, layout):
    monkeypatch.setattr(filter_gradient, "_VALUES_AT_ONCE", 0)
    monkeypatch.setattr(filter_gradient, "_with_direct_sums", lambda result, *_: result)
    x, grad = layout(fresh_normal(layer[0])), layout(fresh_normal(result_shape(layer, 43), seed="gradient"))
    exact = filters_oracle(layer, x, grad)
    for name in each_isa():
        assert_within(filters_gradient(layer, x, grad), exact, 2e-5 * abs(exact).max(), name)


@pytest.mark.parametrize("layer", [LAYERS[at] for at in (0, 3, 11)], ids=str)
@pytest.mark.parametrize("data", hard_data.INPUTS)
@pytest.mark.parametrize("gradient", ["normal", "marks", "masked", "HDR"])
def test_the_filters_gradient_on_users_data(forced, layer, data, gradient):
    rng = fresh_rng(4)
    x, grad = (
        hard_data.inputs(rng, layer[0], 1, data),
        hard_data.inputs(rng, result_shape(layer, 24), 1, gradient),
    )
    found, oracle = filters_gradient(layer, x, grad), partial(filters_oracle, layer)
    hard_data.assert_filters_gradient(found, oracle, x, grad)


@pytest.mark.parametrize("mark", [-9999.0, 1e30])
def test_a_mark_whose_outputs_the_loss_masks_does_not_reach_the_filters_gradient(forced, mark):
    layer = (1, 32, 300), (5,), (1,), (2,), (1,)
    x, grad = 1 + fresh_normal(layer[0]) / 10, fresh_normal(layer[0], seed="gradient")
    x[0, 5, 101], grad[..., 99:104] = mark, 0
    assert_as_right_as_float32(
        filters_gradient(layer, x, grad), partial(filters_oracle, layer), x, grad, slack=3
    )


def test_ordinary_gradients_need_no_direct_sums(monkeypatch):
    monkeypatch.setattr(filter_gradient, "_direct", None)
    layer = (4, 64, 500), (7,), (1,), (3,), (1,)
    x, grad = np.maximum(fresh_normal(layer[0]), 0), fresh_normal(layer[0], seed="gradient")
    assert_as_right_as_float32(
        filters_gradient(layer, x, grad), partial(filters_oracle, layer), x, grad, slack=3
    )
