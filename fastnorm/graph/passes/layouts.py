"""Decides in which order each result lies in memory. A poor choice costs only time."""

import math
from collections.abc import Mapping, Sequence

from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import Order, channels_last, is_dense, order_of
from fastnorm.arrays.region import NeedsCopy, Region
from fastnorm.executor.queue import Array
from fastnorm.graph.ir import Node, Value
from fastnorm.operators.base import Layout
from fastnorm.operators.options import TransposeOptions

# With fewer channels, a pixel would fill too little of a vector.
_FEWEST_CHANNELS_LAST = 8
# This is the cost of reading or writing a planar image in a convolution, where a copy costs 1.
_PLANAR_COST = 0.6
# One choice looks ahead over this many nodes.
_HORIZON = 24


def layout_of(node: Node) -> Layout:
    layout = node.operator.layout
    return layout if isinstance(layout, Layout) else layout(node.options)


def follows_a_choice(value: Value) -> bool:
    """Return whether the value's order may come from a step that was free to put the channels last."""
    waiting, seen = [value], {value}
    while waiting:
        if node := waiting.pop().node:
            if layout_of(node) is Layout.CHANNELS:
                return True
            waiting += (new := set(node.operands) - seen)
            seen |= new
    return False


def _keeps_order(node: Node, rank: int) -> bool:
    return layout_of(node) is Layout.LARGEST and node.results[0].like.ndim == rank


def _lies_in(array: Array, order: Order) -> bool:
    return is_dense(array.shape, array.strides, array.itemsize, order)


def _stored_size(array: Array) -> int:
    return math.prod(nominal(length) for length, stride in zip(array.shape, array.strides) if stride != 0)


def _inherited_order(array: Array) -> Order:
    """Strides say nothing of where an axis of length 1 goes, so keep it outside innermost channels."""
    order = order_of(array)
    if array.ndim > 3 and 1 in array.shape[2:] and order[-1] == 1:
        long = [axis for axis in order if array.shape[axis] != 1]
        if long == [axis for axis in channels_last(array.ndim) if axis in long]:
            return channels_last(array.ndim)
    return order


def _planar_cost(image: Array) -> float:
    wide = image.ndim > 2 and nominal(image.shape[1]) >= _FEWEST_CHANNELS_LAST
    return _PLANAR_COST * (wide and image.strides[1] != image.itemsize and math.prod(image.shape[2:]) != 1)


class Layouts:
    """`wanted` are the orders that the graph's outputs must have, if a choice of ours could show in them."""

    def __init__(self, wanted: Mapping[Value, Order]) -> None:
        self._wanted = wanted

    def order(self, node: Node, result: Value, inputs: Sequence[Array | None]) -> Order:
        layout, rank = layout_of(node), result.like.ndim
        c_order = tuple(range(rank))
        alike = [array for array in inputs if array is not None and array.ndim == rank]
        if layout is Layout.CHANNELS:
            choices = [channels_last(rank), c_order]
            choices = choices if nominal(result.shape[1]) >= _FEWEST_CHANNELS_LAST else choices[::-1]
            beside = [array for array in alike[1:] if type(array) is Region and array.shape == result.shape]

            def cost(order: Order) -> float:
                region = result.laid_out(order)
                copies = sum(not _lies_in(array, order) for array in beside)
                return self._cost(result, region) + _planar_cost(region) + copies

            first, second = choices
            return first if (least := cost(first)) == 0 or least <= cost(second) else second
        if layout is Layout.ROWS:
            # Arithmetic in between keeps the order.
            later = [
                reader
                for user in result.users
                if _keeps_order(user, rank)
                for reader in user.results[0].users
            ]
            moves = [
                user.options.axes
                for user in (*result.users, *later)
                if isinstance(user.options, TransposeOptions)
            ]
            choices = [c_order, *(axes for axes in moves if axes[-1] == rank - 1)]
            return min(
                choices, key=lambda order: len(choices) > 1 and self._cost(result, result.laid_out(order))
            )
        if layout is Layout.C_ORDER or not alike:
            return c_order
        if layout is Layout.FIRST:
            return _inherited_order(alike[0]) if alike[0] is inputs[0] else c_order
        order = self._wanted.get(result) or _inherited_order(max(alike, key=_stored_size))
        if order == c_order or order[-1] != rank - 1 or result in self._wanted:
            return order
        # Rows can go anywhere at little cost, which may spare a reshape its copy.
        return min((order, c_order), key=lambda choice: self._cost(result, result.laid_out(choice)))

    def _cost(self, value: Value, region: Region) -> float:
        """Count the copies that later steps would need, if the value lay in this region."""
        waiting, cost = [(value, region)], 0.0
        seen: set[Node] = set()
        while waiting and len(seen) < _HORIZON:
            value, region = waiting.pop(0)
            cost += value in self._wanted and not _lies_in(region, self._wanted[value])
            for user in (user for user in value.users if user.results and user not in seen):
                seen.add(user)
                result, layout = user.results[0], layout_of(user)
                if user.operator.is_view:
                    try:
                        waiting.append((result, user.operator.run(user.options, region)))
                    except NeedsCopy:
                        cost += 1
                elif layout is Layout.CHANNELS:
                    cost += _planar_cost(region)
                elif layout in (Layout.FIRST, Layout.LARGEST) and result.like.ndim == region.ndim:
                    waiting.append((result, result.laid_out(_inherited_order(region))))
        return cost
