"""Follows a range of rows from the result of a node back to its inputs."""

import math
from typing import NamedTuple

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.region import slice_range
from fastnorm.graph.ir import Node, Value
from fastnorm.operators.attention import ROTATE
from fastnorm.operators.base import Traced
from fastnorm.operators.norms import ADD_LAYER_NORM, ADD_RMS_NORM, LAYER_NORM, RMS_NORM
from fastnorm.operators.products import LINEAR, MATMUL
from fastnorm.operators.quantized import INTEGER_PRODUCT, NIBBLE_PRODUCT
from fastnorm.operators.reductions import LOG_SOFTMAX, MAX, MEAN, MIN, SOFTMAX, SUM, VAR
from fastnorm.operators.shapes import CONCATENATE, RESHAPE, SLICE, TRANSPOSE, index_per_axis

LAYERS = LINEAR, INTEGER_PRODUCT, NIBBLE_PRODUCT
_NORMS = LAYER_NORM, RMS_NORM, ADD_LAYER_NORM, ADD_RMS_NORM


def _exact_quotient(a: int, b: int) -> int | None:
    if a == b:
        return 1
    if not nominal(b) or nominal(a) % nominal(b):
        return None
    quotient = a // b
    return quotient if quotient * b == a else None


class Selection(NamedTuple):
    """This is ``x.reshape(outer, length, inner)[:, start : start + number]``, whatever shape x has."""

    outer: int
    length: int
    inner: int
    start: int
    number: int

    def within(self, shape: Shape) -> "tuple[int, Selection] | None":
        """Return the axis that holds all of `length`, and the selection from that axis alone."""
        for axis in range(len(shape)):
            outer = _exact_quotient(self.outer, math.prod(shape[:axis]))
            inner = _exact_quotient(self.inner, math.prod(shape[axis + 1 :]))
            if outer is not None and inner is not None:
                return axis, self._replace(outer=outer, inner=inner)
        return None

    def _known_within(self, shape: Shape) -> "tuple[int, Selection]":
        found = self.within(shape)
        assert found is not None
        return found

    def along(self, axis: int, shape: Shape) -> "Selection":
        """Turn a selection from one axis into that from the whole array."""
        return self._replace(
            outer=self.outer * math.prod(shape[:axis]), inner=self.inner * math.prod(shape[axis + 1 :])
        )

    def shape_from(self, shape: Shape) -> Shape:
        """Return the shape of what is selected."""
        axis, part = self._known_within(shape)
        return *shape[:axis], part.outer * part.number * part.inner, *shape[axis + 1 :]

    def taken_from(self, x: Traced) -> Traced:
        axis, part = self._known_within(x.shape)
        split = x.reshape(*x.shape[:axis], part.outer, part.length, part.inner, *x.shape[axis + 1 :])
        key = *[slice(None)] * (axis + 1), slice(part.start, part.start + part.number)
        return split[key].reshape(self.shape_from(x.shape))


def indices_of(node: Node) -> list[int | slice]:
    """Return the index that a slice has for each axis of its input."""
    return index_per_axis(node.options.key, node.source.like.ndim)


def range_of(index: int | slice, length: int) -> tuple[int, int, int]:
    """Return the start, the number of elements and the step."""
    if isinstance(index, slice):
        return slice_range(index, length)
    return index + length if index < 0 else index, 1, 1


class AxisSlice(NamedTuple):
    source: Value
    start: int
    stop: int


def axis_slice(part: Value, axis: int) -> AxisSlice | None:
    """Return what the part is a slice of, if it is cut along this axis alone."""
    if not (node := part.made_by(SLICE)):
        return None
    for index in node.options.key:
        if index is not Ellipsis and not (isinstance(index, slice) and index.step in (None, 1)):
            return None
    source = node.source
    if any(a != b for place, (a, b) in enumerate(zip(part.shape, source.shape)) if place != axis):
        return None
    start, count, _ = range_of(indices_of(node)[axis], source.shape[axis])
    return AxisSlice(source, start, start + count)


def _followers(node: Node, axis: int) -> tuple[str, ...] | None:
    """Name the inputs that broadcast against the result, if the node treats each index of this axis apart.

    An empty tuple stands for all inputs.
    """
    operator, options, rank = node.operator, node.options, node.results[0].like.ndim
    if operator.term:
        return ()
    if operator in (SOFTMAX, LOG_SOFTMAX, CONCATENATE):
        return () if axis != options.axis % rank else None
    if operator.family in (SUM, MEAN, VAR, MAX, MIN):
        return () if node.source.like.ndim == rank else None  # a reduced axis has no rows to choose from
    if operator in _NORMS:
        axes = options.axis if isinstance(options.axis, tuple) else (options.axis,)
        return ("x", "residual") if all(axis < normalized % rank for normalized in axes) else None
    if axis == rank - 1:
        return None
    if operator.family is MATMUL and all(factor.like.ndim >= 2 for factor in node.inputs):
        return ("a",) if axis == rank - 2 else ()
    if operator in LAYERS and not getattr(options, "geometry", None):
        return "x", "residual"
    return () if operator is ROTATE else None


def of_inputs(node: Node, rows: Selection) -> dict[int, Selection] | None:
    """Return what these rows of the results need of each input, by its place, or None if that is not known.

    Inputs that are left out are needed whole.
    """
    # In an empty array, the sizes before and after an axis do not tell which axis it is.
    if not all(nominal(value.like.size) for value in node.operands):
        return None
    shape = node.results[0].shape
    if node.operator is RESHAPE:
        return {0: rows} if rows.within(node.source.shape) else None
    if node.operator is SLICE:
        ranges = list(map(range_of, indices_of(node), node.source.shape))
        shape = tuple(number for _, number, _ in ranges)
    if not (found := rows.within(shape)):
        return None
    axis, part = found
    if node.operator is TRANSPOSE:
        return {0: part.along(node.options.axes[axis], node.source.shape)}
    if node.operator is SLICE:
        is_whole = ranges[axis] == (0, node.source.shape[axis], 1)
        return {0: part.along(axis, node.source.shape)} if is_whole else None
    names = _followers(node, axis)
    if names is None or any(result.shape != shape for result in node.results):
        return None
    needed = {}
    for place, value in enumerate(node.inputs):
        if value is None or (names and node.operator.inputs[place] not in names):
            continue
        own_axis = axis - len(shape) + value.like.ndim
        if own_axis >= 0 and value.shape[own_axis] == shape[axis]:
            needed[place] = part.along(own_axis, value.shape)
        elif own_axis >= 0 and value.shape[own_axis] != 1:
            return None
    return needed
