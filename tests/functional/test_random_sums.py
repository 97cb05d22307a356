"""Random layers on users' data. Each output is judged against its own terms, by its precision's bound."""

from functools import partial

import hard_data
import numpy as np
import onnx_files
import oracles
import pytest
import window_oracles
from arrays import FLOAT32, assert_within, channels_last
from hard_data import assert_as_right_as_float32
from machines import ROUNDS, SEED

import fastnorm as fn
from fastnorm.launch.matmul.integer_weights import can_quantize
from fastnorm.launch.matmul.rotated import bytes_pay
from fastnorm.runtime import isa

pytestmark = pytest.mark.usefixtures("paired_everywhere")
# Times the usual bound. A plain sum exceeds that a little if one early term is most of it.
SLACKS = {"high": 3, "default": 100}
# Times the norms of the balanced row and column, as in docs/accuracy.rst.
TOLERANCES = {"fast": 1e-3, "int8": 1e-2}


def factors(rng, shape, weight_shape):
    kinds = rng.choice(list(hard_data.INPUTS)), rng.choice(["trained", rng.choice(list(hard_data.WEIGHTS))])
    pair = hard_data.inputs(rng, shape, 1, kinds[0]), hard_data.weights(rng, weight_shape, kinds[1])
    return *(hard_data.in_unlike_units(rng, *pair) if rng.random() < 0.3 else pair), kinds


def through_any_interface(rng, function, node, x, weight, precision):
    """Eager, compiled with the weight as a constant or as an argument, or as an ONNX model."""
    isa.select(rng.choice(isa.AVAILABLE))
    fn.set_num_threads(int(rng.integers(1, 5)))
    match rng.integers(4):
        case 0 if precision == "default":
            return function(x, weight)
        case 1:
            return fn.compile(lambda x: function(x, weight), precision=precision)(x)
        case 2:
            return fn.compile(lambda x, weight: function(x, weight), precision=precision)(x, weight)
    model = onnx_files.model_of("(float[] x) => (float[] y)", f"y = {node}(x, w)", w=weight)
    return fn.onnx.load(model, precision=precision)(x)


def each_round(count, label):
    for number in range(count * ROUNDS):
        rng = np.random.default_rng(seed := [SEED, number, *label.encode()])
        yield rng, rng.choice(list(SLACKS), p=[0.2, 0.8]), seed


def test_linear_layers():
    for rng, precision, seed in each_round(200, "linear"):
        rows, depth, columns = rng.choice([1, 5, 40, 70]), rng.integers(60, 600), rng.integers(60, 200)
        x, weight, kinds = factors(rng, (rows, depth), (columns, depth))
        found = through_any_interface(rng, fn.linear, "Gemm<transB=1>", x, weight, precision)
        assert_as_right_as_float32(found, lambda x, w: x @ w.T, x, weight, slack=3, label=(seed, kinds))


@pytest.mark.parametrize("transposed", [False, True], ids=["Conv", "ConvTranspose"])
def test_convolutions(transposed):
    for rng, precision, seed in each_round(200, f"convolution {transposed}"):
        rank, channels, outputs = rng.choice([1, 2, 2, 2, 3]), *rng.choice([3, 16, 32, 48], 2)
        size, stride, dilation = (
            int(rng.choice(choices)) for choices in ([1, 3, 3, 3, 4, 5], [1, 1, 2], [1, 1, 1, 2])
        )
        lengths = rng.integers(9, {1: 300, 2: 40, 3: 12}[rank], rank)
        x, weight, kinds = factors(
            rng, (rng.integers(1, 3), channels, *lengths), (outputs, channels, *[size] * rank)
        )
        x, weight = (
            channels_last(x) if rng.random() < 0.5 else x,
            weight.swapaxes(0, 1).copy() if transposed else weight,
        )
        options = {"stride": stride, "padding": int(rng.integers(size // 2 + 1)), "dilation": dilation}
        each_axis = {name: [setting] * rank for name, setting in options.items()}
        strides, pads, dilations = each_axis.values()
        node = f"Conv{'Transpose' * transposed}<strides={strides}, pads={pads * 2}, dilations={dilations}>"
        function = partial(getattr(fn, f"conv{'_transpose' * transposed}{rank}d"), **options)
        found = through_any_interface(rng, function, node, x, weight, precision)
        oracle = (
            partial(window_oracles.conv_transpose, output_padding=[0] * rank)
            if transposed
            else window_oracles.conv
        )
        oracle = partial(oracle, bias=None, groups=1, **each_axis)
        sizes = None if precision == "high" else (x, hard_data.mixed_taps(weight))
        assert_as_right_as_float32(
            found, oracle, x, weight, slack=SLACKS[precision], sizes=sizes, label=(seed, kinds, options)
        )


def assert_within_norms(found, oracle, x, weight, tolerance, is_centred, label):
    """Judge each output against the norms of its inputs and its weights, once the features are balanced."""
    x, weight, taps = x.astype(float), weight.astype(float), tuple(range(2, x.ndim))
    gains = abs(weight).mean((0, *taps), keepdims=True)
    ratios = gains / np.median(gains[gains > 0])
    balance = np.where((ratios > 4) | ((ratios < 1 / 4) & (ratios > 0)), ratios, 1)
    squares = ((np.where(np.isfinite(x), x, 0) * balance) ** 2).sum(1, keepdims=True)
    rows = oracle(squares, np.ones_like(weight[:1, :1])) ** 0.5
    if is_centred:
        rows += np.sqrt(squares).mean(taps, keepdims=True)
    columns = np.sqrt(((weight / balance) ** 2).sum((1, *taps), keepdims=True)).swapaxes(0, 1)
    with np.errstate(invalid="ignore"):
        exact = oracle(x, weight)
    # No bound is promised for larger norms, and an infinity may become NaN.
    found, exact = (np.where(rows > 1e33, 0, np.where(np.isfinite(y), y, np.nan)) for y in (found, exact))
    assert_within(found, exact, tolerance * rows * columns + 1e-37, label)


def large_linear_layer(rng, precision):
    rows, depth, columns = rng.choice([1, 5, 40, 70]), rng.integers(128, 800), rng.integers(96, 400)
    return (rows, depth), (columns, depth), fn.linear, "Gemm<transB=1>", lambda x, w: x @ w.T


def large_convolution(rng, precision):
    size, stride = 1 if precision == "int8" else int(rng.choice([1, 3, 3, 5])), int(rng.choice([1, 1, 2]))
    channels, outputs = rng.integers(128, 260, 2) if size == 1 else rng.integers(32, 80, 2)
    shape = rng.integers(1, 3), channels, *rng.integers(12, 20, 2) * stride
    function = partial(fn.conv2d, stride=stride, padding=size // 2)
    node = f"Conv<strides={[stride] * 2}, pads={[size // 2] * 4}>"
    oracle = partial(oracles.conv2d, stride=stride, padding=size // 2)
    return shape, (outputs, channels, size, size), function, node, oracle


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("layer", [large_linear_layer, large_convolution])
def test_layers_that_multiply_integers(layer, precision):
    mark, were_marked = "int16" if precision == "fast" else "int8", []
    for rng, _, seed in each_round(25, f"{layer.__name__} {precision}"):
        shape, weight_shape, function, node, oracle = layer(rng, precision)
        x, weight, kinds = factors(rng, shape, weight_shape)
        x = channels_last(x) if rng.random() < 0.5 else x
        found = through_any_interface(rng, function, node, x, weight, precision)
        is_centred = precision == "int8" and x.ndim > 2
        assert_within_norms(found, oracle, x, weight, TOLERANCES[precision], is_centred, (seed, kinds))
        has_integers = can_quantize(FLOAT32) if precision == "fast" else bytes_pay(512, 512, FLOAT32)
        if has_integers and not any(were_marked):
            compiled = fn.compile(partial(function, weight=weight), precision=precision)
            were_marked.append(mark in compiled.explain(x))
    # Some weights do not look trained, so a few layers in a row may stay float32.
    assert any(were_marked) or len(were_marked) < 15
