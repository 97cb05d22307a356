"""What exported attention does to its heads: it turns them by their positions, and makes them one batch."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape
from fastnorm.graph.ir import Value
from fastnorm.graph.passes.patterns import ELEMENTWISE, Capture, op, scalar
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules.broadcasts import padded
from fastnorm.graph.rules.joins import span_of
from fastnorm.operators.attention import ROTATE
from fastnorm.operators.options import AxisOptions, RotateOptions, TransposeOptions
from fastnorm.operators.products import MATMUL
from fastnorm.operators.shapes import CONCATENATE, RESHAPE, TRANSPOSE


def _rotation(match: Match) -> Any:
    x, join, angles = match["x"], match.node("join", AxisOptions), (match["cos"], match["sin"])
    axis, width = x.like.ndim - 1, match.root.shape[-1]
    if len(join.inputs) != 2 or join.options.axis != axis or axis > 3 or x.shape != match.root.shape:
        return None
    if {one.dtype for one in (x, *angles)} not in ({FLOAT32}, {FLOAT64}) or type(width) is not int:
        return None
    halves = [span_of(match[name], axis) for name in ("first", "second")]
    if halves != [(x, 0, width / 2), (x, width / 2, width)] or any(
        one.shape[-1:] != (width,) for one in angles
    ):
        return None
    inputs = [match.traced(one).reshape(padded(one.shape, 4)) for one in (x, *angles)]
    return match.apply(ROTATE, inputs, RotateOptions(interleaved=False))


def _scaled_rotation(match: Match) -> Any:
    node, scale = match.node("rotation", RotateOptions), scalar(match["scale"])
    if scale is None or node.options.scale != 1 or match.root.dtype != match["rotation"].dtype:
        return None
    if node.input("cos").shape[3] != node.source.shape[3]:  # the kernel scales only this form
        return None
    return match.apply(ROTATE, node.inputs, node.options._replace(scale=scale))


def _unswapped(value: Value) -> Value:
    """What it is the batch of transposes of, or itself."""
    node = value.made_by(TRANSPOSE)
    return node.source if node and node.options.axes == (0, 2, 1) else value


def _unflattened(value: Value) -> Value | None:
    """What it is a reshape of, if that only makes one batch of several axes."""
    whole = node.source if (node := value.made_by(RESHAPE)) else value
    fits = value.like.ndim == 3 < whole.like.ndim <= MOST_AXES and whole.shape[-2:] == value.shape[1:]
    return whole if fits else None


def _in_batch(match: Match, value: Value, batch: Shape) -> Any:
    """With these axes in place of the first of three, unless it is broadcast along that."""
    source = _unswapped(value)
    count, *matrix = padded(source.shape, 3)
    split = match.traced(source).reshape(*(() if count == 1 else batch), *matrix)
    return split if source is value else split.mT


def _by_head(match: Match, whole: Value | None) -> Any:
    node = match.node("step")
    if whole is None or match.root.shape[:-2] != (math.prod(whole.shape[:-2]),):
        return None
    return match.apply(
        node.operator, [_in_batch(match, one, whole.shape[:-2]) for one in node.inputs], node.options
    )


def _product_by_head(match: Match) -> Any:
    """The heads of a projection make one batch only as a copy."""
    factors = match.node("step").inputs
    if any(one.like.ndim != 3 for one in factors):
        return None
    wholes = filter(None, (_unflattened(_unswapped(one)) for one in factors))
    return _by_head(match, min(wholes, key=lambda one: one.like.ndim, default=None))


def _arithmetic_by_head(match: Match) -> Any:
    """It follows such a product, so that no reshape parts the two."""
    wholes = filter(None, map(_unflattened, match.node("step").operands))
    made = (
        one for one in wholes if one.node and (one.node.operator.term or one.node.operator.family is MATMUL)
    )
    return _by_head(match, next(made, None))


def _split_before_transpose(match: Match) -> Any:
    """Axes that are merged only to be transposed, and then parted again, are never merged."""
    axes, lengths = match.node("moved", TransposeOptions).options.axes, list(match.root.shape)
    parts: dict[int, list[Any]] = {axis: [] for axis in range(len(axes))}
    for axis, length in zip(axes, match["moved"].shape):
        while lengths and math.prod(parts[axis]) != length:
            parts[axis].append(lengths.pop(0))
        if math.prod(parts[axis]) != length:
            return None
    if lengths or not len(axes) < match.root.like.ndim <= MOST_AXES:
        return None
    starts = [0, *accumulate(map(len, parts.values()))]
    split = match.traced(match["x"]).reshape([one for part in parts.values() for one in part])
    return split.transpose([one for axis in axes for one in range(starts[axis], starts[axis + 1])])


_join = op(CONCATENATE, op(np.negative, Capture("second")), Capture("first")).named("join")

RULES = [
    Rule(Capture("x") * Capture("cos") + _join * Capture("sin"), _rotation),
    Rule(op(MATMUL).named("step"), _product_by_head),
    Rule(ELEMENTWISE.named("step"), _arithmetic_by_head),
]
# Once scales and other arithmetic have moved.
LATE_RULES = [
    Rule(op(ROTATE).named("rotation") * Capture("scale"), _scaled_rotation),
    Rule(
        op(RESHAPE, op(TRANSPOSE, op(RESHAPE, Capture("x"))).named("moved")),
        _split_before_transpose,
        shares=True,
    ),
]
