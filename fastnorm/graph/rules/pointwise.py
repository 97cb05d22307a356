"""Moves a pointwise (1x1) layer to where the pixels are fewest, and merges it with a linear layer."""

from functools import reduce
from itertools import accumulate
from operator import add

import numpy as np

from fastnorm.arrays.lengths import nominal
from fastnorm.executor.signatures.base import POINT
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Input, Match, require, required, rule
from fastnorm.graph.rules import folding
from fastnorm.graph.rules.layers import (
    LayerOptions,
    activated,
    linear_behind,
    require_affine,
    require_reorderable,
)
from fastnorm.launch.matmul.products import matmul
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.elementwise import ACTIVATIONS
from fastnorm.operators.options import ConvOptions, LinearOptions, PoolOptions, ResizeOptions
from fastnorm.operators.pools import AVG_POOLS
from fastnorm.operators.products import LINEAR
from fastnorm.operators.resize import RESIZE
from fastnorm.operators.shapes import CONCATENATE

# These are the costs, in multiply-adds for each element, of writing a resize or a pool and of adding it.
_RESAMPLING_COST, _SUM_COST = 30, 15
# With fewer rows, multiplying two layers' weights would not repay its time.
_FEWEST_MERGED_ROWS = 64
_conv = op(CONV).named("conv")


def _require_pointwise(match: Match, layer: Node[LayerOptions]) -> None:
    if isinstance(layer.options, ConvOptions):
        require(layer.options.geometry.is_pointwise, "the convolution is not pointwise")
    require_reorderable(match, layer)


def _pointwise(
    match: Match, options: ConvOptions, x: Input, weight: np.ndarray, bias: Input, residual: Input
) -> Traced:
    geometry = options.geometry._replace(windows=(POINT, POINT), channels=weight.shape[1])
    inputs = x, match.graph.made(weight), bias, residual
    return match.apply(CONV, inputs, options._replace(geometry=geometry))


def _is_better_resized_last(part: Value, conv: Node[ConvOptions]) -> bool:
    resize, nhwc = part.made_by(RESIZE), conv.options.nhwc
    if not (resize and part.has_one_use and resize.options.nhwc == nhwc):
        return False
    if resize.source.dtype != conv.source.dtype:
        return False
    channels, outputs = nominal(part.shape[3 if nhwc else 1]), conv.options.geometry.outputs
    spared = 1 - nominal(resize.source.like.size) / max(nominal(part.like.size), 1)
    gain = channels * (outputs * spared + _RESAMPLING_COST)
    return spared > 0 and gain > outputs * (_RESAMPLING_COST + _SUM_COST)


def _headroom(weight: np.ndarray) -> float:
    """Return a power of two to divide the weights by, so that no sum overflows where the data hold -3.4e38.

    A resize would carry an infinity, as NaN, even to pixels that give it no weight.
    """
    return 2.0 ** np.clip(np.frexp(np.abs(weight).sum(1, float).max())[1] + 1, 0, 100).item()


@rule(_conv)
def convolve_before_resize(match: Match) -> Traced:
    """Images that are enlarged and perhaps concatenated, as in a feature pyramid, are convolved while small.

    Before: conv1x1(concatenate([resize(a), b]), w)
    After: resize(conv1x1(a, w[:, :n])) + conv1x1(b, w[:, n:])
    """
    conv = match.node("conv", ConvOptions)
    (x, weight, bias, residual), axis = conv.inputs, 3 if conv.options.nhwc else 1
    join = x.made_by(CONCATENATE)
    parts = join.inputs if join and join.options.axis == axis and x.has_one_use else [x]
    moved = [_is_better_resized_last(part, conv) for part in parts]
    require(any(moved), "no input is better resized last")
    require(
        not all(moved) or conv.options.activation in (None, *ACTIVATIONS),
        "the activation has no step of its own",
    )
    _require_pointwise(match, conv)
    require(all(part.dtype == x.dtype for part in parts), "the parts have different dtypes")
    resizes = [part.made_by(RESIZE) if moves else None for part, moves in zip(parts, moved)]
    is_nearest = all(axis.rounding for resize in resizes if resize for axis in resize.options.axes)
    headroom = 1.0 if is_nearest else _headroom(weight.constant)
    shrunk = required(
        folding.scaled_within_range(weight.constant, 1 / headroom, x.dtype), "a weight would be lost"
    )
    require(not folding.is_extreme(headroom), "the weights are huge")
    bias = match.traced(bias) / headroom if bias else None
    ends = list(accumulate(int(part.shape[axis]) for part in parts))
    terms: list[Traced] = []
    rest: list[Traced] = []
    rest_weights: list[np.ndarray] = []
    for part, start, end, resize in zip(parts, [0, *ends], ends, resizes):
        filters = (shrunk if resize else weight.constant)[:, start:end]
        if resize:
            # A resize's weights sum to 1, so it keeps a bias.
            options = conv.options._replace(activation=None)
            small = _pointwise(match, options, resize.source, filters.copy(), bias, None)
            terms.append(match.apply(RESIZE, [small], resize.options))
            bias = None
        else:
            rest.append(match.traced(part))
            rest_weights.append(filters)
    total = reduce(add, terms)
    total = total if headroom == 1 else total * headroom
    total = total + match.traced(residual) if residual else total
    if rest:
        joined, filters = np.concatenate(rest, axis), np.concatenate(rest_weights, 1)
        return _pointwise(match, conv.options, joined, filters, None, total)
    return activated(match, total, conv.options)


@rule(op(RESIZE).named("resize"))
def broadcast_single_pixel(match: Match) -> Traced:
    """Enlarging one pixel, as after a global pool, only repeats it.

    Before: resize(x), where x has one pixel
    After: broadcast_to(x, shape)
    """
    resize = match.node("resize", ResizeOptions)
    require(resize.source.dtype == match.root.dtype, "the resize changes the dtype")
    require(all(axis.length == 1 for axis in resize.options.axes), "x has more than one pixel")
    return np.broadcast_to(match.traced(resize.source), match.root.shape)


@rule(op(AVG_POOLS[2], _conv).named("pool"))
def convolve_after_average_pool(match: Match) -> Traced:
    """Both steps are linear, and the pool leaves fewer pixels to convolve.

    Before: avg_pool(conv1x1(x))
    After: conv1x1(avg_pool(x))
    """
    conv, pool = match.node("conv", ConvOptions), match.node("pool", PoolOptions)
    require_affine(conv)
    _require_pointwise(match, conv)
    is_padded = pool.options.count_include_pad and any(
        axis.padding or axis.padding_after for axis in pool.options.axes
    )
    require(not is_padded, "zeros that count in the average would thin the bias")
    require(pool.options.nhwc == conv.options.nhwc, "the steps have different channel axes")
    channels, outputs = conv.options.geometry.channels, conv.options.geometry.outputs
    spared = 1 - nominal(match.root.like.size) / max(nominal(match["conv"].like.size), 1)
    require(
        spared > 0 and channels * outputs * spared >= (channels - outputs) * _RESAMPLING_COST,
        "pooling first is no cheaper",
    )
    # A window's sum may overflow in a channel that a weight of 0 leaves out.
    require(conv.input("weight").constant.all(), "a weight is 0")
    pooled = match.apply(pool.operator, [conv.source], pool.options)
    return match.apply(CONV, conv.inputs_with(x=pooled), conv.options)


def _merged_weights(match: Match, first: Node, second: Node) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the bias of one layer that does the work of these two."""
    (_, inner_weight, inner_bias, _), (x, weight, bias, _) = first.inputs, second.inputs
    (outputs, middle), channels = weight.shape[:2], inner_weight.shape[1]
    require(nominal(x.like.size) >= _FEWEST_MERGED_ROWS * middle, "there are too few rows")
    require(channels * outputs < middle * (channels + outputs), "one layer would have no fewer weights")
    outer, inner = weight.constant.reshape(outputs, middle), inner_weight.constant.reshape(middle, channels)
    left, right = (factor.astype(weight.dtype, copy=False) for factor in (outer, inner))
    require(
        not (folding.may_underflow(left, right) or folding.is_extreme(left)),
        "the weights are tiny or huge",
    )
    with np.errstate(all="ignore"):
        biases = np.zeros(outputs) + (bias.constant if bias else 0)
        carried = (left * inner_bias.constant.astype(float)).sum(1) if inner_bias else 0
        merged_bias = (biases + carried).astype(weight.dtype)
        require(not folding.is_lost_in(biases, carried), "the second bias would round away")
        match.require_copy("product", [outer, inner], merged_bias.tobytes())
        merged = np.array(matmul(left, right)), merged_bias
    require(all(np.isfinite(array).all() for array in merged), "the merged weights overflow")
    return merged


@rule(op(CONV, op(CONV).named("first")).named("second"))
def merge_consecutive_convolutions(match: Match) -> Traced:
    """Two 1x1 convolutions become one, where that has far fewer weights.

    Before: conv1x1(conv1x1(x, v, a), w, b)
    After: conv1x1(x, w @ v, w @ a + b)
    """
    first, second = match.node("first", ConvOptions), match.node("second", ConvOptions)
    require_affine(first)
    require(match["first"].has_one_use, "the first layer's result has other uses")
    require(first.options.nhwc == second.options.nhwc, "the layers have different channel axes")
    _require_pointwise(match, second)
    _require_pointwise(match, first)
    (middle, channels), outputs = first.input("weight").shape[:2], second.options.geometry.outputs
    # Apart, each may join a neighbour in a mobile block, which is worth more than a small saving.
    require(3 * channels * outputs <= 2 * middle * (channels + outputs), "one layer would save too little")
    matrix, bias = _merged_weights(match, first, second)
    filters, residual = matrix[:, :, None, None], second.optional("residual")
    return _pointwise(match, second.options, first.source, filters, match.graph.made(bias), residual)


@rule(op((LINEAR, CONV)).named("layer"))
def merge_consecutive_layers(match: Match) -> Traced:
    """Two layers with only views between them become one, where that has fewer weights.

    Before: linear(linear(x, v, a), w, b), or a 1x1 convolution as the second
    After: linear(x, w @ v, w @ a + b)
    """
    second: Node[ConvOptions | LinearOptions] = match.node("layer")
    x, residual = second.source, second.optional("residual")
    is_last = isinstance(second.options, LinearOptions) or second.options.nhwc
    first = linear_behind(x, is_last)
    require_affine(first)
    _require_pointwise(match, second)
    require_reorderable(match, first)
    source, merged = first.source, _merged_weights(match, first, second)
    channels = source.shape[-1]
    rows_shape = x.shape[:-1] if is_last else (x.shape[0], *x.shape[2:])
    added = match.traced(residual) if residual else None
    inputs = (
        match.traced(source).reshape(*rows_shape, channels),
        *map(match.graph.made, merged),
        added if is_last or added is None else np.moveaxis(added, 1, -1),
    )
    options = LinearOptions(second.options.activation, second.options.negative_slope)
    made = match.apply(LINEAR, inputs, options)
    return made if is_last else np.moveaxis(made, -1, 1)
