"""Decides how each value lies in memory. Strides count elements; a wrong guess costs only time."""

import math
from collections.abc import Sequence

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import Order, is_dense, memory_order
from fastnorm.graph.ir import Graph, Node, Value
from fastnorm.jobs.images import image_order
from fastnorm.operators.images import CONV, CONV_TRANSPOSE
from fastnorm.operators.products import DOT, KERNEL_MATMUL, LINEAR, MATMUL
from fastnorm.operators.reductions import SOFTMAX
from fastnorm.operators.shapes import BROADCAST, GATHER, RESHAPE, TRANSPOSE

_IN_C_ORDER = RESHAPE, MATMUL, DOT, KERNEL_MATMUL, LINEAR, GATHER
# With fewer, a pixel would fill too little of a vector.
_FEWEST_CHANNELS_LAST = 8


def dense_strides(shape: Shape, order: Order) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _reshaped(shape: Shape, strides: Shape, new: Shape) -> Shape | None:
    """None if the reshape has to copy."""
    runs: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides):
        if length != 1:
            joins = runs and runs[-1][1] == length * stride
            runs.append((runs.pop()[0] * length if joins else length, stride))
    found, left, stride = [], 1, 1
    for length in new:
        if left == 1 and length > 1:
            left, stride = runs.pop(0)
        if left % length:
            return None
        left //= length
        found.append(left * stride)
    return tuple(found)


def _view_strides(node: Node, strides: Shape) -> Shape | None:
    shape, new = node.inputs[0].shape, node.results[0].shape
    if node.operator is TRANSPOSE:
        return tuple(strides[axis] for axis in node.options["axes"])
    if node.operator is BROADCAST:
        return (0,) * (len(new) - len(shape)) + tuple(
            stride * (length > 1) for length, stride in zip(shape, strides)
        )
    if node.operator is RESHAPE:
        return None if 0 in new else _reshaped(shape, strides, new)
    key, rest = node.options["key"], iter(strides)
    skipped, found = len(shape) + 1 - sum(part is not None for part in key), []
    for part in key:
        if part is None or part is Ellipsis:
            found += [0] if part is None else [next(rest) for _ in range(skipped)]
        elif isinstance(part, slice):
            found.append(next(rest) * (part.step or 1))
        else:
            next(rest)
    return tuple(found)


def _has_layout(value: Value | None) -> bool:
    return value is not None and value.like.ndim == 4 and value.shape[1] > 1 < value.shape[2] * value.shape[3]


def _chooses_layout(node: Node) -> bool:
    """Most convolutions read either layout and write either, at no cost."""
    if node.operator not in (CONV, CONV_TRANSPOSE) or node.options.get("nhwc"):
        return False
    geometry = node.options["geometry"]
    return not 1 < geometry.groups == geometry.channels == geometry.outputs


def _pinned_layouts(graph: Graph, nodes: Sequence[Node], usual: Order) -> dict[Value, Order]:
    """The images whose layout is passed on from or to something that needs a certain one."""
    neighbours: dict[Value, list[Value]] = {}
    pins = [(value, usual) for value in (*graph.inputs, *graph.outputs)]
    for node in nodes:
        result = node.results[0]
        if node.operator in _IN_C_ORDER or node.operator is SOFTMAX:
            pins += [(value, image_order(planar=True)) for value in (*node.operands, result)]
        elif node.operator is not TRANSPOSE and _has_layout(result):
            for value in filter(_has_layout, node.inputs[3:] if _chooses_layout(node) else node.inputs):
                if value.data is None:
                    neighbours.setdefault(value, []).append(result)
                    neighbours.setdefault(result, []).append(value)
    pinned: dict[Value, Order] = {}
    while pins:
        value, order = pins.pop()
        if value not in pinned:
            pinned[value] = order
            pins += [(neighbour, order) for neighbour in neighbours.get(value, ())]
    return pinned


class Layouts:
    """Chains of image operators stay channels-last, in which convolution transposes nothing."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], input_orders: Sequence[Order]) -> None:
        self._strides = {
            value: dense_strides(value.shape, order) for value, order in zip(graph.inputs, input_orders)
        }
        self.views: set[Node] = set()
        channels_last = image_order(planar=False)
        usual = image_order(
            planar=next((order for order in input_orders if len(order) == 4), None) != channels_last
        )
        pinned = _pinned_layouts(graph, nodes, usual)
        for node in nodes:
            result = node.results[0]
            strides = _view_strides(node, self.strides(node.inputs[0])) if node.operator.is_view else None
            if strides is not None:
                self.views.add(node)
                self._strides[result] = strides
            elif _chooses_layout(node):
                order = pinned.get(result, image_order(planar=result.shape[1] < _FEWEST_CHANNELS_LAST))
                self._strides[result] = dense_strides(result.shape, order)
            else:
                self._strides.update(
                    {one: dense_strides(one.shape, self._inherited(node, one)) for one in node.results}
                )

    def strides(self, value: Value) -> Shape:
        return (
            self._strides[value]
            if value.data is None
            else tuple(one // value.data.itemsize for one in value.data.strides)
        )

    def order(self, value: Value) -> Order:
        return memory_order(value.shape, self.strides(value))

    def is_dense(self, value: Value, order: Order) -> bool:
        return is_dense(value.shape, self.strides(value), 1, order)

    def _inherited(self, node: Node, result: Value) -> Order:
        rank = result.like.ndim
        images = node.inputs[:1] if node.operator is CONV else node.operands
        alike = [value for value in images if value.like.ndim == rank]
        if not alike or node.operator in _IN_C_ORDER:
            return tuple(range(rank))
        order = self.order(max(alike, key=self._stored_size))
        if node.operator is SOFTMAX:
            return tuple(sorted(order, key=lambda axis: axis == node.options["axis"]))
        # Strides say nothing of where an axis of length 1 goes, but a kernel's result has its channels last.
        return (
            image_order(planar=False)
            if rank == 4 and order == (0, 3, 2, 1) and 1 in alike[0].shape[2:]
            else order
        )

    def _stored_size(self, value: Value) -> int:
        return math.prod(length for length, stride in zip(value.shape, self.strides(value)) if stride)
