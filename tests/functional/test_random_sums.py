"""Random layers on users' data. Each output is judged against its own terms, beside a plain float32 sum."""

from functools import partial

import hard_data
import numpy as np
import onnx_files
import pytest
import window_oracles
from arrays import channels_last
from hard_data import assert_as_right_as_float32
from machines import ROUNDS, SEED

import fastnorm as fn
from fastnorm.runtime import isa

pytestmark = pytest.mark.usefixtures("paired_everywhere")
# Times the usual bound. A plain sum exceeds that a little if one early term is most of it.
SLACKS = {"high": 3, "default": 100}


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


def mixed_taps(weight):
    """Winograd's method mixes a filter's taps, so one that is small by chance errs as the others do."""
    typical = abs(weight).mean(tuple(range(2, weight.ndim)), keepdims=True)
    return np.where(weight == 0, 0, np.maximum(abs(weight), typical))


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
        sizes = None if precision == "high" else (x, mixed_taps(weight))
        assert_as_right_as_float32(
            found, oracle, x, weight, slack=SLACKS[precision], sizes=sizes, label=(seed, kinds, options)
        )
