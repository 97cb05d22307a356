"""A graph as a list of calls on numbered slots, ready to run from any thread."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from fastnorm._native.system._pool import empty
from fastnorm.arrays.memory import Order
from fastnorm.graph import constants
from fastnorm.graph.buffers import Buffers
from fastnorm.graph.explain import Labels, in_bytes
from fastnorm.graph.ir import Graph, Node, Value, blamed
from fastnorm.graph.layouts import Layouts
from fastnorm.graph.rewrite import rewrite
from fastnorm.graph.rules import PASSES
from fastnorm.graph.trace import Trace
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.shapes import CONCATENATE, RESHAPE, TRANSPOSE, part_keys

_NOTHING, _ARENA, _FIRST_INPUT = range(3)
_BYTE = np.dtype(np.uint8)


class Step(NamedTuple):
    run: Callable[..., Any]
    inputs: list[int]
    out: int
    results: int | slice
    freed: list[int]
    label: str | None  # None if the step only sets memory aside
    origin: str | None = None


def _copy_shared_outputs(graph: Graph) -> None:
    """A result shares no memory with an argument, a constant or another result, and holds only its own."""
    roots: dict[Value, Value] = {}
    for node in graph.ordered():
        if node.operator in (RESHAPE, TRANSPOSE):
            roots[node.results[0]] = roots.get(node.inputs[0], node.inputs[0])
    claimed = set()
    for value in graph.end.operands:
        del value.users[graph.end]
    for place, value in enumerate(graph.outputs):
        root = roots.get(value, value)
        if root.node is None or root.node.operator.is_view or root in claimed:
            (graph.outputs[place],) = graph.append(CAST, [value], {"dtype": value.dtype}, [value.like])
        graph.outputs[place].users[graph.end] = [place]
        claimed.add(root)


def _in_arena(
    shape: Sequence[int], dtype: np.dtype, offset: int, strides: Sequence[int], arena: Any
) -> np.ndarray:
    return np.ndarray(shape, dtype, arena, offset, strides)


class _Builder:
    def __init__(self, graph: Graph, input_orders: Sequence[Order], input_names: Sequence[str]) -> None:
        nodes = graph.ordered()
        self._layouts = Layouts(graph, nodes, input_orders)
        self.buffers = Buffers(graph, nodes, self._layouts)
        self._labels = Labels(dict(zip(graph.inputs, input_names)), self._layouts, self.buffers)
        self.steps: list[Step] = []
        self.slots: list[Any] = [None, None]
        self.preparations: list[constants.Preparation] = []
        self._numbers: dict[Value | None, int] = {None: _NOTHING}
        for value in graph.inputs:
            self.slot(value)
        last_steps = {}
        for node in nodes:
            self._add(node)
            last_steps.update(dict.fromkeys([*node.operands, *node.results], self.steps[-1]))
        for value, step in last_steps.items():
            if graph.end not in value.users:
                step.freed.append(self.slot(value))

    def slot(self, value: Value | None) -> int:
        if value and value not in self._numbers:
            self._numbers[value] = len(self.slots)
            self.slots.append(value.data)
        return self._numbers[value]

    def _set_aside(self, value: Value) -> int:
        """Put the memory that a value will be written to in its slot."""
        nested = [value]
        while nested[-1] not in self._numbers and nested[-1] in self.buffers.within:
            nested.append(self.buffers.within[nested[-1]][0])
        for one in (one for one in reversed(nested) if one not in self._numbers):
            run: Callable[..., Any]
            buffer, inputs = self.buffers.of[one], []
            if one in self.buffers.within:
                whole, key = self.buffers.within[one]
                run, inputs = itemgetter(key), [self.slot(whole)]
            elif buffer.separate:
                run = partial(empty, one.shape, one.dtype, self._layouts.order(one))
            else:
                strides = [stride * one.dtype.itemsize for stride in self._layouts.strides(one)]
                run, inputs = (
                    partial(_in_arena, one.shape, one.dtype, buffer.offset, strides),
                    [_ARENA],
                )
            self.steps.append(Step(run, inputs, _NOTHING, self.slot(one), [], None))
        return self.slot(value)

    def _add(self, node: Node) -> None:
        operator, options, result = node.operator, dict(node.options), node.results[0]
        if operator.prepare and all(one is None or one.data is not None for one in node.inputs[1:3]):
            weights = [one and one.data for one in node.inputs[1:3]]
            self.preparations.append(
                constants.preparation(operator, node.inputs[0].like, weights, node.options)
            )
            options["prepared"] = self.preparations[-1].prepared
        if operator is CONCATENATE:
            parts = enumerate(zip(node.inputs, part_keys(node.inputs, options["axis"])))
            options["placed"] = {
                number for number, (part, key) in parts if self.buffers.within.get(part) == (result, key)
            }
        out = _NOTHING
        if self.buffers.takes_out(node):
            dying = self.buffers.overwrites.get(result)
            out = self.slot(dying) if dying else self._set_aside(result)
        first, *others = map(self.slot, node.results)
        results = slice(first, others[-1] + 1) if others else first
        run = partial(operator.run, **options) if options else operator.run
        self.steps.append(
            Step(run, list(map(self.slot, node.inputs)), out, results, [], self._labels.of(node), node.origin)
        )


class Plan:
    def __init__(self, trace: Trace, input_orders: Sequence[Order], input_names: Sequence[str]) -> None:
        self._refusals = [refusal for rules in PASSES for refusal in rewrite(trace, rules)]
        _copy_shared_outputs(trace.graph)
        built = _Builder(trace.graph, input_orders, input_names)
        self._outputs = list(map(built.slot, trace.graph.outputs))
        self._steps, self._slots, self._preparations = built.steps, built.slots, built.preparations
        self._arena_size, self.peak_bytes = built.buffers.arena_size, built.buffers.peak

    def run(self, arrays: Sequence[np.ndarray], steps: Sequence[Step] | None = None) -> list[np.ndarray]:
        slots = self._slots.copy()
        slots[_ARENA : _FIRST_INPUT + len(arrays)] = empty((self._arena_size,), _BYTE), *arrays
        for run, inputs, out, results, freed, _, origin in steps or self._steps:
            arguments = [slots[number] for number in inputs]
            try:
                slots[results] = run(*arguments, out=slots[out]) if out else run(*arguments)
            except (ValueError, IndexError, ArithmeticError) as error:
                if origin is None:
                    raise
                raise blamed(origin, error) from error
            for number in freed:
                slots[number] = None
        return [slots[number] for number in self._outputs]

    def profile(self, arrays: Sequence[np.ndarray]) -> list[tuple[str, float]]:
        """Run once, and give each step's label and seconds."""
        times = []

        def timed(step: Step, *arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = step.run(*arguments, **keywords)
            times.append((str(step.label), time.perf_counter() - start))
            return result

        self.run(
            arrays, [step._replace(run=partial(timed, step)) if step.label else step for step in self._steps]
        )
        return times

    def explain(self) -> str:
        lines = [step.label for step in self._steps if step.label]
        if lines:
            lines[-1] += f"; peak memory of the plan: {in_bytes(self.peak_bytes)}"
        return "\n".join([*lines, *(f"# {refusal}" for refusal in self._refusals)])
