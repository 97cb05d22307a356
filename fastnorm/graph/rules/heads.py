"""Simplifies what exported attention does to its heads: rotating, scaling, repeating and flattening them."""

import math
from itertools import accumulate

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.broadcasting import padded
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import ELEMENTWISE, Capture, op, scalar
from fastnorm.graph.passes.rewrite import Match, require, require_one_compute_type, required, rule
from fastnorm.graph.rules.selections import axis_slice
from fastnorm.operators.attention import ROTATE
from fastnorm.operators.base import Traced
from fastnorm.operators.options import AxisOptions, RotateOptions, TransposeOptions
from fastnorm.operators.products import KERNEL_MATMUL, MATMUL
from fastnorm.operators.shapes import BROADCAST, CONCATENATE, RESHAPE, TRANSPOSE

_rotated_half = op(CONCATENATE, op(np.negative, Capture("second")), Capture("first")).named("join")


@rule(Capture("x") * Capture("cos") + _rotated_half * Capture("sin"))
def recognize_rotary_embedding(match: Match) -> Traced:
    """This is the form that rotates the two halves of each head.

    Before: x * cos + concatenate([-x[..., half:], x[..., :half]], -1) * sin
    After: rotate(x, cos, sin)
    """
    x, join, angles = match["x"], match.node("join", AxisOptions), (match["cos"], match["sin"])
    axis, width = x.like.ndim - 1, match.root.shape[-1]
    require(len(join.inputs) == 2 and join.options.axis == axis, "not two parts are joined on the last axis")
    require(axis <= 3 and x.shape == match.root.shape, "x has more than four axes or is broadcast")
    require_one_compute_type(*(value.dtype for value in (x, *angles)))
    require(type(width) is int, "the width of a head is free")
    halves = [axis_slice(match[name], axis) for name in ("first", "second")]
    require(halves == [(x, 0, width / 2), (x, width / 2, width)], "the parts are not the halves of x")
    require(all(angle.shape[-1:] == (width,) for angle in angles), "the angles are not as wide as a head")
    inputs = [match.traced(value).reshape(padded(value.shape, 4)) for value in (x, *angles)]
    return match.apply(ROTATE, inputs, RotateOptions(interleaved=False))


@rule(op(ROTATE).named("rotation") * Capture("scale"))
def fuse_rotary_scale(match: Match) -> Traced:
    """The rotation's kernel scales the queries as it writes them.

    Before: rotate(x, cos, sin) * scale
    After: rotate(x, cos, sin, scale=scale)
    """
    node = match.node("rotation", RotateOptions)
    scale = required(scalar(match["scale"]), "the scale is not a constant scalar")
    require(node.options.scale == 1, "the rotation has a scale already")
    require(match.root.dtype == match["rotation"].dtype, "the scale changes the dtype")
    require(
        node.input("cos").shape[3] == node.source.shape[3], "the kernel scales only with full-width angles"
    )
    return match.apply(ROTATE, node.inputs, node.options._replace(scale=scale))


_left = Capture("left")


@rule(op(MATMUL, _left * Capture("left scale") | _left, Capture("right") * Capture("scale")))
def scale_queries(match: Match) -> Traced:
    """The keys may be a long cache, and the queries few. A scale up to 1 overflows nothing.

    Before: (q * a) @ (k * b)
    After: (q * (a * b)) @ k
    """
    names = [name for name in ("scale", "left scale") if name in match]
    scales = [required(scalar(match[name]), "a scale is not a constant scalar") for name in names]
    require(all(1e-4 < abs(scale) <= 1 for scale in scales), "a scale is tiny or above 1")
    left, right = match["left"], match["right"]
    for factor in (left, right):
        require(factor.data is None and factor.like.ndim >= 2, "a factor is a constant or a vector")
        require(factor.dtype == match.root.dtype and factor.dtype.itemsize >= 4, "a factor's dtype is narrow")
    return match.traced(left) * math.prod(scales) @ match.traced(right)


_heads = op(RESHAPE, op(BROADCAST, Capture("shared")).named("repeated")).named("heads")
_swapped = op(TRANSPOSE, _heads).named("swapped")


@rule(op(MATMUL, _left, _heads | _swapped | op(RESHAPE, _swapped).named("unflattened")))
def broadcast_grouped_heads(match: Match) -> Traced:
    """In grouped-query attention, the shared keys or values are read in place and never repeated.

    Before: q @ broadcast_to(kv[:, :, None], ...).reshape(batch, heads, ...)
    After: q.reshape(batch, groups, copies, ...) @ kv[:, :, None]
    """
    left, shared, repeated = match["left"], match["shared"], match["repeated"]
    require(shared.like.ndim == repeated.like.ndim == 5 and left.like.ndim == 4, "the ranks are not of heads")
    batch, groups, copies, *matrix = repeated.shape
    # PyTorch's exporter flattens the heads into the batch to transpose them.
    heads = (batch * groups * copies,) if "unflattened" in match else (batch, groups * copies)
    require(shared.shape == (batch, groups, 1, *matrix), "the broadcast does not repeat each group")
    require(match["heads"].shape == (*heads, *matrix), "the reshape does not merge the groups and copies")
    if "unflattened" in match:
        restored = batch, groups * copies, *matrix[::-1]
        require(match["unflattened"].shape == restored, "the last reshape does not restore the heads")
    right = match.traced(shared)
    if "swapped" in match:
        axes, rank = match.node("swapped", TransposeOptions).options.axes, len(heads)
        require(axes == (*range(rank), rank + 1, rank), "the transpose is not of the last two axes")
        right = right.mT
    require(left.shape[:2] == (batch, groups * copies), "the left factor has other heads")
    by_group = match.traced(left).reshape(batch, groups, copies, *left.shape[2:])
    return match.apply(KERNEL_MATMUL, (by_group, right), None)


def _unswapped(value: Value) -> Value:
    """Return the input of a transpose of each matrix in a batch, or else the value itself."""
    node = value.made_by(TRANSPOSE)
    return node.source if node and node.options.axes == (0, 2, 1) else value


def _unflattened(value: Value) -> Value | None:
    """Return the input of a reshape that only flattens several axes into one batch."""
    whole = node.source if (node := value.made_by(RESHAPE)) else value
    fits = value.like.ndim == 3 < whole.like.ndim <= MOST_AXES and whole.shape[-2:] == value.shape[1:]
    return whole if fits else None


def _in_batch(match: Match, value: Value, batch: Shape) -> Traced:
    """Split the first of three axes into `batch`, unless the value is broadcast along it."""
    source = _unswapped(value)
    count, *matrix = padded(source.shape, 3)
    split = match.traced(source).reshape(*(() if count == 1 else batch), *matrix)
    return split if source is value else split.mT


def _by_head(match: Match, whole: Value | None) -> Traced:
    node, batch = match.node("step"), required(whole, "no operand has flattened heads").shape[:-2]
    require(match.root.shape[:-2] == (math.prod(batch),), "the result has another batch")
    return match.apply(node.operator, [_in_batch(match, value, batch) for value in node.inputs], node.options)


def _is_batch_of_matrices(node: Node) -> bool:
    return len(node.results[0].shape) == 3


@rule(op(MATMUL).named("step"), when=_is_batch_of_matrices)
def unflatten_product(match: Match) -> Traced:
    """Flattening the heads of a projection into the batch would take a copy.

    Before: a.reshape(batch * heads, m, k) @ b
    After: (a @ b.reshape(batch, heads, k, n)).reshape(batch * heads, m, n)
    """
    factors = match.node("step").inputs
    require(all(factor.like.ndim == 3 for factor in factors), "a factor does not have three axes")
    wholes = filter(None, (_unflattened(_unswapped(factor)) for factor in factors))
    return _by_head(match, min(wholes, key=lambda whole: whole.like.ndim, default=None))


@rule(ELEMENTWISE.named("step"), when=_is_batch_of_matrices)
def unflatten_arithmetic(match: Match) -> Traced:
    """Arithmetic follows an unflattened product, so that no reshape separates the two.

    Before: f((a @ b).reshape(batch * heads, m, n), mask)
    After: f(a @ b, mask.reshape(batch, heads, m, n)).reshape(batch * heads, m, n)
    """
    wholes = filter(None, map(_unflattened, match.node("step").operands))
    computed = (
        whole
        for whole in wholes
        if (node := whole.node) and (node.operator.term or node.operator.family is MATMUL)
    )
    return _by_head(match, next(computed, None))


@rule(op(RESHAPE, op(TRANSPOSE, op(RESHAPE, Capture("x"))).named("moved")), shares=True)
def split_before_transpose(match: Match) -> Traced:
    """Axes that are merged only to be transposed, and then split again, are never merged.

    Before: x.reshape(a * b, c).transpose(1, 0).reshape(c, a, b)
    After: x.reshape(a, b, c).transpose(2, 0, 1)
    """
    axes, lengths = match.node("moved", TransposeOptions).options.axes, list(match.root.shape)
    parts: dict[int, list[int]] = {axis: [] for axis in range(len(axes))}
    for axis, length in zip(axes, match["moved"].shape):
        while lengths and math.prod(parts[axis]) != length:
            parts[axis].append(lengths.pop(0))
        require(math.prod(parts[axis]) == length, "the last reshape merges axes")
    require(not lengths and len(axes) < match.root.like.ndim <= MOST_AXES, "it splits no axes, or too many")
    starts = [0, *accumulate(map(len, parts.values()))]
    split = match.traced(match["x"]).reshape([length for part in parts.values() for length in part])
    return split.transpose([moved for axis in axes for moved in range(starts[axis], starts[axis + 1])])
