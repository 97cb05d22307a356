"""Walks a graph once: gives each value its memory, and has each operator record its Jobs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeGuard, cast

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.lengths import lengths_in, map_lengths, same
from fastnorm.arrays.memory import Order, is_dense, lies_in, order_of
from fastnorm.arrays.region import NeedsCopy, Region, as_region
from fastnorm.executor.queue import Array
from fastnorm.executor.recorder import Buffer, Recorder, Source
from fastnorm.graph.ir import Graph, Node, Value, blamed
from fastnorm.graph.passes.layouts import Layouts, layout_of
from fastnorm.graph.plan.explain import Labels
from fastnorm.graph.weights import constants
from fastnorm.graph.weights.shelf import Shelf
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.elementwise.machine import run_program
from fastnorm.operators.base import Layout
from fastnorm.operators.chains import CHAIN
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.options import CastOptions, Key
from fastnorm.operators.shapes import part_keys
from fastnorm.runtime.precision import no_coarser_than

# Concatenations are placed within each other to this depth.
_HIGHEST_NESTING = 64


@np.errstate(all="ignore")
def _in_numpy(
    run: Callable[..., object],
    casts: bool,
    options: object,
    results: int,
    arrays: list[np.ndarray],
    numbers: list[int],
) -> None:
    """Run an operator that has no Job for its inputs."""
    if numbers:
        values = iter(numbers)
        options = map_lengths(lambda _: next(values), options)
    inputs, outs = arrays[:-results], arrays[-results:]
    if casts:
        run(options, *inputs, out=outs[0])
        return
    found = run(options, *inputs)
    for out, result in zip(outs, found if isinstance(found, tuple) else [found]):
        out[...] = result


def _fills_buffer(array: Array | None) -> TypeGuard[Region]:
    return (
        type(array) is Region
        and isinstance(array.buffer, Buffer)
        and array.buffer.in_arena
        and array.nbytes == array.buffer.size
        and is_dense(array.shape, array.strides, array.itemsize, order_of(array))
    )


def _is_read_with_gaps(value: Value, region: Region) -> bool:
    """Return whether every step that reads the value, also through views, is as quick with these strides."""
    waiting = [(value, region)]
    while waiting:
        value, region = waiting.pop()
        for user in value.users:
            if user.operator.is_view:
                try:
                    waiting.append((user.results[0], user.operator.run(user.options, region)))
                except NeedsCopy:
                    return False
            elif not user.operator.strided:
                return False
    return True


def _widens_empty_input(node: Node) -> bool:
    """The graph leaves open whether a decoder's past is empty, but an elementwise kernel needs a guard."""
    if node.operator not in (CAST, CHAIN) or len(node.inputs) != 1:
        return False
    return node.source.node is None and same(node.source.like.size, 0)


class Schedule:
    """`preparations` gathers the packed weights that the Jobs read."""

    def __init__(
        self,
        graph: Graph,
        recorder: Recorder,
        labels: Labels,
        preparations: list[constants.Preparation],
        wanted: Mapping[Value, Order],
    ) -> None:
        self._graph, self._recorder, self._labels, self._preparations = graph, recorder, labels, preparations
        self._wanted, self._layouts = wanted, Layouts(wanted)
        self._places: dict[Value, Array] = {}
        # For each buffer made here, the nodes that have yet to read it.
        self._readers: Counter[object] = Counter()
        # For each constant, the nodes that have read it, and what writes it again once it is packed.
        self._past_readers: dict[Value, set[Node]] = defaultdict(set)
        self._refills: dict[Value, Callable[[np.ndarray], None]] = {}
        self._part_keys: dict[Node, list[Key]] = {}
        self._placed_parts: dict[Node, set[int]] = {}

    def record(self, *inputs: Array) -> list[Array]:
        self._places.update(zip(self._graph.inputs, inputs))
        outer = self._recorder.source
        for node in self._graph.ordered():
            limit = "default" if node.decides else "fast" if node.avoids_bytes else None
            try:
                with no_coarser_than(limit) if limit else nullcontext():
                    self._add(node)
            except (ValueError, IndexError) as error:
                if node.origin is None:
                    raise
                raise blamed(node.origin, error) from error
            for buffer in map(self._buffer, node.operands):
                if buffer in self._readers:
                    self._readers[buffer] -= 1
            if shelf := self._graph.shelf:
                self._drop_packed(node, shelf)
        results = list(map(self._array, self._graph.outputs))
        self._recorder.source = outer
        return results

    def _drop_packed(self, node: Node, shelf: Shelf) -> None:
        """A shared weight stays until its last reader, or it would be unpacked again for each."""
        for value in node.inputs:
            if value and value.data is not None:
                readers = self._past_readers[value]
                readers.add(node)
                if len(readers) == len(value.users) and (refill := self._refills.pop(value, None)):
                    shelf.drop(cast(np.ndarray, self._places[value]), refill)

    def owned(self, value: Value, array: Array, others: Sequence[Region]) -> Region:
        """An output holds just its own memory, and shares it with no argument, constant or other output."""
        order = self._wanted.get(value) or order_of(array)
        if (
            _fills_buffer(array)
            and all(output.buffer is not array.buffer for output in others)
            and lies_in(array, array.dtype, order)
        ):
            return array
        node = Node(CAST, [value], CastOptions(value.dtype), (0, 0))
        node.results, out = [Value(value.like)], self._recorder.empty(value.shape, value.dtype, order)
        self._recorder.source = Source(self._labels.add(node, [out], name="copy"))
        self._queue(node, [array], [out])
        return out

    def _array(self, value: Value) -> Array:
        if value.data is not None and self._graph.shelf:
            self._graph.shelf.fetch(value.data)
        if value not in self._places:
            if value.lengths is None:
                assert value.data is not None
                usable = value.data.flags.aligned and value.dtype.isnative
                self._places[value] = (
                    value.data if usable else value.data.astype(value.dtype.newbyteorder("="))
                )
            else:
                vector = self._recorder.numbers(value.lengths.ravel().tolist()).reshape(value.shape)
                self._places[value] = vector
                if value.dtype != vector.dtype:
                    self._places[value] = self._recorder.empty(value.shape, value.dtype)
                    copy(self._recorder, self._places[value], vector)
        return self._places[value]

    def _buffer(self, value: Value) -> Buffer | None:
        buffer = getattr(self._places[value], "buffer", None)
        return buffer if isinstance(buffer, Buffer) else None

    def _place(self, value: Value, region: Region, is_new: bool = False) -> Region:
        self._places[value] = region
        if is_new or self._buffer(value) in self._readers:
            self._readers[region.buffer] += len(value.users)
        return region

    def _add(self, node: Node) -> None:
        operator, result = node.operator, node.results[0]
        self._recorder.source = Source(
            self._labels.count(), partial(blamed, node.origin) if node.origin else None
        )
        inputs = [self._array(value) if value else None for value in node.inputs]
        if operator.is_view:
            try:
                self._place(result, operator.run(node.options, as_region(self._places[node.source])))
                self._labels.alias(result, node.source)
                return
            except NeedsCopy:
                pass
        note = None if len(node.results) > 1 or result in self._places else self._place_shared(node, inputs)
        for value in (value for value in node.results if value not in self._places):
            order = self._layouts.order(node, value, inputs)
            self._place(value, self._recorder.empty(value.shape, value.dtype, order), is_new=True)
        outs = [as_region(self._places[value]) for value in node.results]
        number = self._labels.add(node, outs, note)
        if not self._queue(node, inputs, outs):
            self._labels.note(number, "in NumPy")

    def _place_shared(self, node: Node, inputs: Sequence[Array | None]) -> str | None:
        """Place a node's only result. If it shares memory with another value, return a note of that."""
        result = node.results[0]
        order = self._layouts.order(node, result, inputs)
        if self._place_in_whole(node, order, _HIGHEST_NESTING):
            return "written into its concatenation"
        if dying := self._dying_input(node, inputs, order):
            self._place(result, dying)
            return "in place"
        self._place(result, self._recorder.empty(result.shape, result.dtype, order), is_new=True)
        return None

    def _place_in_whole(self, node: Node, order: Order, nesting: int) -> bool:
        """Put the node's result where a concatenation would copy it to."""
        part = node.results[0]
        joiner = next((user for user in part.users if user.operator.joins), None)
        if not (joiner and nesting and part.like.size != 0) or self._graph.end in part.users:
            return False
        whole, place = joiner.results[0], part.users[joiner][0]
        if whole.dtype != part.dtype or layout_of(node) is Layout.C_ORDER:
            return False
        is_new = whole not in self._places and not self._place_in_whole(joiner, order, nesting - 1)
        if is_new:
            region = self._recorder.empty(whole.shape, whole.dtype, self._wanted.get(whole, order))
        else:
            region = as_region(self._places[whole])
        if joiner not in self._part_keys:
            self._part_keys[joiner] = part_keys(joiner.inputs, joiner.options.axis)
        piece = region[self._part_keys[joiner][place]]
        strided = node.operator.strided and _is_read_with_gaps(part, piece)
        if not (lies_in(piece, part.dtype, order) or (strided and order_of(piece)[-1] == order[-1])):
            return False
        if is_new:
            self._place(whole, region, is_new=True)
        self._place(part, piece)
        self._placed_parts.setdefault(joiner, set()).add(place)
        return True

    def _dying_input(self, node: Node, inputs: Sequence[Array | None], order: Order) -> Region | None:
        result, own = node.results[0], node.own_count
        places = [place for place in range(own) if place in node.operator.overwritable]
        for value, array in ((node.inputs[place], inputs[place]) for place in places):
            if (
                _fills_buffer(array)
                and self._readers.get(array.buffer) == 1
                and array.shape == result.shape
                and lies_in(array, result.dtype, order)
                and all(place in places for place in value.users[node])
            ):
                return array
        return None

    def _queue(self, node: Node, inputs: Sequence[Array | None], outs: Sequence[Region]) -> bool:
        """Record the node's Jobs, or else a step in NumPy, for which it returns False."""
        operator, options, own = node.operator, node.options, node.own_count
        if all(out.size == 0 for out in outs) or _widens_empty_input(node):
            return True
        # What the plan adds to the operator's Job, by keyword.
        added: dict[str, object] = {}
        if epilogue := node.epilogue and node.epilogue.as_epilogue(
            list(map(self._array, node.epilogue_operands)), outs[0]
        ):
            added["epilogue"] = epilogue
        if node.bodies:
            added["bodies"] = [self._body(graph) for graph in node.bodies]
        if node in self._placed_parts:
            added["placed"] = self._placed_parts[node]
        if preparation := node.prepare(self._graph.budget):
            self._preparations.append(preparation)
            added["prepared"] = preparation.prepared
        arrays = [array for array in (*inputs, *outs) if array is not None]
        is_rare = any(array.ndim > MOST_AXES or (array.size == 0 and not operator.joins) for array in arrays)
        if operator.job and not (is_rare and operator.runs_eagerly):
            out = tuple(outs) if len(outs) > 1 or operator.has_bodies else outs[0]
            if operator.job(options, self._recorder, *inputs[:own], **added, out=out) is not NotImplemented:
                if preparation and self._graph.shelf and (unpack := preparation.unpacker()):
                    others = operator.unpackers(preparation.prepared) if operator.unpackers else {}
                    for name, refill in {operator.packs[0]: unpack, **others}.items():
                        self._refills.setdefault(node.input(name), refill)
                return True
        # Room for what NumPy allocates, so that it counts.
        room = [] if operator.casts else [self._recorder.empty(out.shape, out.dtype) for out in outs]
        eager = partial(operator.run, prepared=preparation.prepared) if preparation else operator.run
        run = partial(_in_numpy, eager, operator.casts, options, len(outs))
        self._recorder.call(run, [*inputs[:own], *outs], lengths_in(options), room)
        if epilogue:
            run_program(self._recorder, epilogue.program, [outs[0], *epilogue.operands])
        return False

    def _body(self, graph: Graph) -> Callable[..., list[Array]]:
        return Schedule(graph, self._recorder, self._labels.inner(), self._preparations, {}).record
