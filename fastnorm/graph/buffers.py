"""Decides which memory each value is written to, and for how long that memory is in use."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from fastnorm.arrays.memory import is_dense
from fastnorm.graph.ir import Graph, Node, Value
from fastnorm.graph.layouts import Layouts
from fastnorm.operators.images import AVG_POOL, CONV, CONV_TRANSPOSE, MAX_POOL, RESIZE
from fastnorm.operators.products import LINEAR
from fastnorm.operators.shapes import ASSIGN, BROADCAST, CONCATENATE, Key, part_keys

# These read and write an image with gaps between its pixels as fast as a dense one.
_STRIDED = CONV, CONV_TRANSPOSE, RESIZE, MAX_POOL, AVG_POOL, CONCATENATE
_CACHE_LINE = 64


@dataclass(eq=False)
class Buffer:
    size: int
    first: int  # the steps that use it
    last: int
    # Results that the caller keeps, and those of steps without `out`, are not part of the arena.
    separate: bool
    offset: int = 0


class _Arena:
    """First fit, in one block of memory."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        for place, (start, stop) in enumerate(self._gaps):
            if stop - start >= size or stop == self.size:
                self._gaps[place : place + 1] = [(start + size, stop)] * (start + size < stop)
                break
        else:
            start = self.size
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        stop, place = start + size, bisect.bisect(self._gaps, (start, start))
        if place < len(self._gaps) and self._gaps[place][0] == stop:
            stop = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, stop))


class Buffers:
    def __init__(self, graph: Graph, nodes: Sequence[Node], layouts: Layouts) -> None:
        self._graph, self._layouts = graph, layouts
        # The value whose memory each view shows.
        self._roots: dict[Value, Value] = {}
        self._read_only: set[Value] = set()
        for node in nodes:
            if node in layouts.views:
                self._roots[node.results[0]] = self._root(node.inputs[0])
                if node.operator is BROADCAST or node.inputs[0] in self._read_only:
                    self._read_only.add(node.results[0])
        self._returned = {self._root(value) for value in graph.outputs}
        self.within: dict[Value, tuple[Value, Key]] = {}  # parts that are computed inside their concatenation
        self.overwrites: dict[Value, Value] = {}
        self.of: dict[Value, Buffer] = {}
        for node in reversed(nodes):
            if node.operator is CONCATENATE and self.takes_out(node):
                self._place_parts(node)
        self._assign(nodes)
        self.arena_size, self.peak = self._pack()

    def takes_out(self, node: Node) -> bool:
        # NumPy's sums round differently in another memory order, so an exact plan leaves the choice to it.
        chooses = not self._graph.exact or node.results[0].like.ndim == 0
        return chooses and len(node.results) == 1 and node not in self._layouts.views

    def _root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def _place_parts(self, node: Node) -> None:
        whole = node.results[0]
        strides, in_gaps = self._layouts.strides(whole), whole in self.within
        for part, key in zip(node.inputs, part_keys(node.inputs, node.options["axis"])):
            if (
                not (part.node and self.takes_out(part.node))
                or part.dtype != whole.dtype
                or not part.like.size
            ):
                continue
            dense = not in_gaps and is_dense(part.shape, strides, 1, self._layouts.order(part))
            strided = all(one.operator in _STRIDED for one in (part.node, *part.users))
            if (dense or strided) and part not in self.within and part not in self._returned:
                self.within[part] = whole, key

    def _assign(self, nodes: Sequence[Node]) -> None:
        owners: dict[Value, Value] = {}
        for part, (whole, _) in self.within.items():
            owners[part] = owners.get(whole, whole)
        last: dict[Value, int] = {}
        for step, node in enumerate([*nodes, self._graph.end]):
            for value in map(self._root, (*node.operands, *node.results)):
                last[owners.get(value, value)] = step
        for step, node in enumerate(nodes):
            for result in node.results if node not in self._layouts.views else ():
                owner = owners.get(result, result)
                if owner not in self.of:
                    dying = (
                        self._dying_input(node, step) if owner is result and self.takes_out(node) else None
                    )
                    if dying:
                        self.overwrites[result] = dying
                    fresh = Buffer(
                        owner.like.nbytes, step, step, owner is result and not self.takes_out(node)
                    )
                    buffer = self.of[owner] = self.of[self._root(dying)] if dying else fresh
                    buffer.last, buffer.separate = last[owner], buffer.separate or owner in self._returned
                self.of[result] = self.of[owner]

    def _dying_input(self, node: Node, step: int) -> Value | None:
        """An input that the result can take the place of."""
        result, operator = node.results[0], node.operator
        places = (
            range(len(node.inputs))
            if operator.in_place
            else {CONV: [3], LINEAR: [3], ASSIGN: [0]}.get(operator, [])
        )
        for value in (node.inputs[place] for place in places):
            buffer = self.of.get(self._root(value)) if value and value not in self._read_only else None
            if not buffer or (buffer.last, buffer.size, value.shape, value.dtype) != (
                step,
                result.like.nbytes,
                result.shape,
                result.dtype,
            ):
                continue
            readers = [one for one in node.inputs if one and self.of.get(self._root(one)) is buffer]
            alone = len(readers) == 1 or (operator.in_place and all(one is value for one in readers))
            # A guess at a separate buffer's order may be wrong, and LINEAR depends on it.
            sure = operator is not LINEAR or not buffer.separate
            if alone and sure and self._layouts.is_dense(value, self._layouts.order(result)):
                return value
        return None

    def _pack(self) -> tuple[int, int]:
        """Give out the offsets. Returns the arena's size, and the most bytes in use at once."""
        buffers = [buffer for buffer in dict.fromkeys(self.of.values()) if buffer.size]
        events = [(buffer.first, False, buffer) for buffer in buffers] + [
            (buffer.last, True, buffer) for buffer in buffers
        ]
        arena, outside, most_outside = _Arena(), 0, 0
        for _, ends, buffer in sorted(events, key=lambda event: event[:2]):
            size = -(-buffer.size // _CACHE_LINE) * _CACHE_LINE
            if buffer.separate:
                outside += -buffer.size if ends else buffer.size
                most_outside = max(most_outside, outside)
            elif ends:
                arena.give_back(buffer.offset, size)
            else:
                buffer.offset = arena.take(size)
        return arena.size, arena.size + most_outside
