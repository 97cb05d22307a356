"""A layer that only mixes channels moves to where the pixels are fewest, and merges with a linear one."""

import math
from functools import reduce
from itertools import accumulate, compress
from operator import add
from typing import Any, TypeVar

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import channels_last, dense_strides, lies_in
from fastnorm.arrays.region import NeedsCopy, Region
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules import folding
from fastnorm.graph.rules.norms import activated
from fastnorm.graph.trace import Tracer
from fastnorm.launch.conv.geometry import POINT
from fastnorm.launch.images import caller_axes, kernel_axes
from fastnorm.launch.matmul.products import matmul
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.elementwise import ACTIVATIONS
from fastnorm.operators.options import ConvOptions, LinearOptions, PoolOptions, ResizeOptions
from fastnorm.operators.pools import AVG_POOLS
from fastnorm.operators.products import LINEAR
from fastnorm.operators.resize import RESIZE
from fastnorm.operators.shapes import CONCATENATE, RESHAPE, TRANSPOSE
from fastnorm.runtime.precision import effective

_Layer = TypeVar("_Layer", bound=ConvOptions | LinearOptions)
# In multiply-adds for each element: writing a resize or a pool, and adding one to a sum.
_RESAMPLING_COST, _SUM_COST = 30, 15
# With fewer rows, multiplying two layers' weights would not repay its time.
_FEWEST_MERGED_ROWS = 64


def _may_change(match: Match, layer: Node[_Layer]) -> bool:
    """Whether its sums may be reordered, and there is room for new weights."""
    x, weight, bias, _ = layer.inputs
    precision = layer.options.precision if isinstance(layer.options, ConvOptions) else "default"
    return (
        effective(precision) != "high"
        and {x.dtype, weight.dtype, match.root.dtype} in ({FLOAT32}, {FLOAT64})
        and all(one is None or one.data is not None for one in (weight, bias))
        and match.has_room(weight)
        and not (bias and folding.is_large(bias.data))
        and not folding.has_exact_sums(weight.data)
    )


def _mixes_channels(match: Match, layer: Node[_Layer]) -> bool:
    if isinstance(layer.options, ConvOptions):
        windows, after, _, _, groups = layer.options.geometry
        if any((one.size, one.stride, one.padding) != (1, 1, 0) for one in windows):
            return False
        if groups != 1 or after != (0, 0):
            return False
    return _may_change(match, layer)


def _is_linear(layer: Node[_Layer]) -> bool:
    return not (layer.options.activation or layer.optional("residual"))


def _is_private(value: Value) -> bool:
    return sum(map(len, value.users.values())) == 1


def _mixed(match: Match, options: ConvOptions, x: Any, weight: np.ndarray, *added: Any) -> Any:
    geometry = options.geometry._replace(windows=(POINT, POINT), channels=weight.shape[1])
    inputs = x, match.trace.graph.made(weight), *added
    return match.apply(CONV, inputs, options._replace(geometry=geometry))


def _is_better_resized_last(part: Value, conv: Node[ConvOptions]) -> bool:
    resize, nhwc = part.made_by(RESIZE), conv.options.nhwc
    if not (resize and _is_private(part) and resize.options.nhwc == nhwc):
        return False
    if resize.source.dtype != conv.source.dtype:
        return False
    channels, outputs = nominal(part.shape[3 if nhwc else 1]), conv.options.geometry.outputs
    spared = 1 - nominal(resize.source.like.size) / max(nominal(part.like.size), 1)
    gain = channels * (outputs * spared + _RESAMPLING_COST)
    return spared > 0 and gain > outputs * (_RESAMPLING_COST + _SUM_COST)


def _headroom(weight: np.ndarray) -> float:
    """A power of two to divide the weights by, so that no sum overflows where the data hold -3.4e38.

    A resize would carry an infinity, as NaN, even to pixels that give it no weight.
    """
    return 2.0 ** np.clip(np.frexp(np.abs(weight).sum(1, float).max())[1] + 1, 0, 100).item()


def _before_resizes(match: Match) -> Any:
    """Of images that were enlarged and perhaps joined, as in a feature pyramid."""
    conv = match.node("conv", ConvOptions)
    (x, weight, bias, residual), axis = conv.inputs, 3 if conv.options.nhwc else 1
    join = x.made_by(CONCATENATE)
    parts = join.inputs if join and join.options.axis == axis and _is_private(x) else [x]
    moved = [_is_better_resized_last(one, conv) for one in parts]
    if not any(moved) or (all(moved) and conv.options.activation not in (None, *ACTIVATIONS)):
        return None
    if not _mixes_channels(match, conv) or any(one.dtype != x.dtype for one in parts):
        return None
    picks = all(axis.rounding for part in compress(parts, moved) for axis in part.node.options.axes)
    headroom = 1.0 if picks else _headroom(weight.data)
    shrunk = folding.scaled_within_range(weight.data, 1 / headroom, x.dtype)
    if shrunk is None or folding.is_extreme(headroom):
        return None
    bias = match.traced(bias) / headroom if bias else None
    ends = list(accumulate(int(one.shape[axis]) for one in parts))
    terms: list[Tracer] = []
    rest: list[Any] = []
    rest_weights: list[np.ndarray] = []
    for part, start, end, moves in zip(parts, [0, *ends], ends, moved):
        filters = (shrunk if moves else weight.data)[:, start:end]
        if moves:
            # A resize's weights sum to 1, so it keeps a bias.
            small = _mixed(
                match, conv.options._replace(activation=None), part.node.source, filters.copy(), bias, None
            )
            terms, bias = [*terms, match.apply(RESIZE, [small], part.node.options)], None
        else:
            rest, rest_weights = [*rest, match.traced(part)], [*rest_weights, filters]
    total = reduce(add, terms)
    total = total if headroom == 1 else total * headroom
    total = total + match.traced(residual) if residual else total
    if rest:
        return _mixed(
            match, conv.options, np.concatenate(rest, axis), np.concatenate(rest_weights, 1), None, total
        )
    return activated(match, total, conv.options)


def _repeated_pixel(match: Match) -> Any:
    resize = match.node("resize", ResizeOptions)
    x = resize.source
    if x.dtype != match.root.dtype or any(one.length != 1 for one in resize.options.axes):
        return None
    return np.broadcast_to(match.traced(x), match.root.shape)


def _after_pool(match: Match) -> Any:
    conv, pool = match.node("conv", ConvOptions), match.node("pool", PoolOptions)
    if not (_mixes_channels(match, conv) and _is_linear(conv)):
        return None
    # Zeros that count in the average would thin the bias.
    if pool.options.count_include_pad and any(one.padding or one.padding_after for one in pool.options.axes):
        return None
    channels, outputs = conv.options.geometry[2:4]
    spared = 1 - nominal(match.root.like.size) / max(nominal(match["conv"].like.size), 1)
    if pool.options.nhwc != conv.options.nhwc or spared <= 0:
        return None
    if channels * outputs * spared < (channels - outputs) * _RESAMPLING_COST:
        return None
    # A window's sum may overflow in a channel that a weight of 0 leaves out.
    if not np.asarray(conv.input("weight").data).all():
        return None
    pooled = match.apply(pool.operator, [conv.source], pool.options)
    return match.apply(CONV, conv.inputs_with(x=pooled), conv.options)


def _linear_behind(x: Value, is_last: bool) -> Node[LinearOptions] | None:
    """The linear layer whose rows are those of x, in order. x has the channels last, or on axis 1."""
    views, value = [], x
    while value.node and value.node.operator in (RESHAPE, TRANSPOSE) and _is_private(value):
        views.append(value.node)
        value = value.node.source
    if not (
        value.made_by(LINEAR) and _is_private(value) and value.shape[-1] == x.shape[-1 if is_last else 1]
    ):
        return None
    region = Region(value.shape, value.dtype, dense_strides(value.shape, value.dtype.itemsize), value)
    try:
        for view in reversed(views):
            region = view.operator.run(view.options, region)
    except NeedsCopy:
        return None
    order = tuple(range(region.ndim)) if is_last else channels_last(region.ndim)
    return value.node if lies_in(region, value.dtype, order) else None


def _merged(match: Match) -> Any:
    """Two layers with nothing between them are one, where that has fewer weights."""
    second: Node[ConvOptions | LinearOptions] = match.node("layer")
    x, weight, bias, residual = second.inputs
    is_last = isinstance(second.options, LinearOptions) or second.options.nhwc
    first = _linear_behind(x, is_last)
    if not (first and _is_linear(first) and _mixes_channels(match, second) and _may_change(match, first)):
        return None
    source, inner, inner_bias, _ = first.inputs
    (outputs, middle), channels = weight.shape[:2], inner.shape[1]
    rows = nominal(math.prod(source.shape[:-1]))
    if rows < _FEWEST_MERGED_ROWS or channels * outputs >= middle * (channels + outputs):
        return None
    outer = weight.data.reshape(outputs, middle)
    if folding.may_underflow(outer, inner.data) or folding.is_extreme(outer):
        return None
    with np.errstate(all="ignore"):
        biases = np.zeros(outputs) + (bias.data if bias else 0)
        carried = (outer * inner_bias.data.astype(float)).sum(1) if inner_bias else 0
        numbers = np.array(matmul(outer, inner.data)), (biases + carried).astype(x.dtype)
    if folding.is_lost_in(biases, carried) or not all(np.isfinite(one).all() for one in numbers):
        return None
    rows_shape = x.shape[:-1] if is_last else (x.shape[0], *x.shape[2:])
    added = match.traced(residual)
    inputs = (
        match.traced(source).reshape(*rows_shape, channels),
        *map(match.trace.graph.made, numbers),
        added if added is None else caller_axes(added, not is_last),
    )
    made = match.apply(
        LINEAR, inputs, LinearOptions(second.options.activation, second.options.negative_slope)
    )
    return kernel_axes(made, not is_last)


_conv = op(CONV).named("conv")
RULES = [
    Rule(_conv, _before_resizes),
    Rule(op(AVG_POOLS[2], _conv).named("pool"), _after_pool),
    Rule(op((LINEAR, CONV)).named("layer"), _merged),
]
# Once the convolutions that can have gone before it.
BROADCASTING_RULES = [Rule(op(RESIZE).named("resize"), _repeated_pixel)]
