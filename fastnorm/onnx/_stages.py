"""A model as plans. It is one, unless a length or a branch depends on elements that it computes.

A stage then ends with those elements among its outputs, and the next takes them as free lengths. The
inputs of a stage are those of the one before it, and then that one's outputs.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.lengths import Scope, as_objects, map_lengths, same
from fastnorm.arrays.memory import dense_strides, order_of
from fastnorm.arrays.region import Region
from fastnorm.graph.cache import MOST_PLANS, PlanCache
from fastnorm.graph.ir import MOST_LENGTHS, Graph, Value
from fastnorm.graph.plan import Plan
from fastnorm.graph.shelf import Shelf
from fastnorm.graph.trace import Trace, Tracer, ValuesNeeded
from fastnorm.onnx._file import Contents, Step
from fastnorm.onnx._translator import Translator
from fastnorm.runtime.budget import Budget

# What free lengths are taken to be, where a choice must be the same for all of them.
_USUAL_BATCH, _USUAL_LENGTH = 2, 256


class _Carried(NamedTuple):
    """A value that later steps read: the number of an input, or else its elements."""

    source: int | np.ndarray
    dtype: np.dtype
    declared: np.dtype  # a half type, where `dtype` is float32 in its place


class Start(NamedTuple):
    """All that a stage is prepared from."""

    scope: Scope
    inputs: list[Region]
    names: list[str]
    values: dict[str, _Carried]
    answers: list[int]  # the inputs that hold the elements that its first step asks for
    steps: Sequence[Step]
    weights: Mapping[str, np.ndarray]
    outputs: Sequence[str]


def first_start(contents: Contents, feed: Mapping[str, np.ndarray], outputs: Sequence[str]) -> Start:
    """Free lengths of one name are one length, for as long as they are equal."""
    scope, inputs = Scope(), []
    named: dict[str, Any] = {}
    for number, (name, array) in enumerate(feed.items()):
        shape = []
        for axis, label in enumerate(contents.inputs[name].shape or ["?"] * array.ndim):
            length: Any = array.shape[axis]
            if isinstance(label, str) and length:
                length = scope.symbol("axis", (number, axis), length, _USUAL_LENGTH if axis else _USUAL_BATCH)
                if label != "?" and same(length, named.setdefault(label, length)):
                    length = named[label]
            shape.append(length)
        order = None if array.flags.c_contiguous else order_of(array)
        inputs.append(Region(tuple(shape), array.dtype, dense_strides(tuple(shape), array.itemsize, order)))
    values = {name: _Carried(number, one.dtype, one.dtype) for number, (name, one) in enumerate(feed.items())}
    return Start(scope, inputs, list(feed), values, [], contents.steps, contents.weights, outputs)


def _gives_lengths(answer: np.ndarray) -> bool:
    """Other elements are constants of the next stage, which is prepared for each of their values."""
    return answer.dtype.kind == "i" and answer.size <= MOST_LENGTHS


def _answer(scope: Scope, arrays: Sequence[np.ndarray], number: int, layout: Region) -> np.ndarray:
    array = arrays[number]
    for length in layout.shape:
        int(length)  # the number of symbols follows it
    if not _gives_lengths(array):
        return array.copy()
    symbols = [
        scope.symbol("element", (number, at), array.item(at), _USUAL_LENGTH) for at in range(array.size)
    ]
    return as_objects(symbols).reshape(array.shape)


class Stage:
    def __init__(
        self, start: Start, arrays: Sequence[np.ndarray], opset: int, budget: Budget, shelf: Shelf
    ) -> None:
        scope = start.scope.at(arrays)
        graph = Graph(widens=True, scope=scope, budget=budget, shelf=shelf)
        trace = Trace(graph)
        inputs = [
            Region(map_lengths(scope.adopted, one.shape), one.dtype, map_lengths(scope.adopted, one.strides))
            for one in start.inputs
        ]
        for one in inputs:
            graph.input(one)
        trace.answers += [_answer(scope, arrays, number, inputs[number]) for number in start.answers]
        values = {name: _resumed(trace, one) for name, one in start.values.items()}
        translator = Translator(trace, opset, start.steps, start.weights, values)
        self.rest: Start | None = None
        try:
            translator.translate()
            outputs = [translator.value(name).value for name in start.outputs]
        except ValuesNeeded as need:
            outputs = self._cut(start._replace(scope=scope, inputs=inputs), translator, graph, need.value)
        graph.finish(outputs)
        self.plan = Plan(
            graph, [one.strides for one in inputs], start.names, lambda one: tuple(range(one.like.ndim))
        )
        self._next: PlanCache[Stages] = PlanCache()

    def _cut(self, start: Start, translator: Translator, graph: Graph, needed: Value) -> list[Value]:
        """Set `rest`, and return the outputs that it needs."""
        numbers = {value: number for number, value in enumerate(graph.inputs)}
        steps, values = translator.remaining, {}
        for name in dict.fromkeys([*(name for step in steps for name in step.inputs), *start.outputs]):
            if name and name in translator.values:
                declared = translator.values[name].value
                value = graph.unrounded(declared)
                source = numbers.setdefault(value, len(numbers)) if value.elements is None else value.elements
                values[name] = _Carried(source, value.dtype, declared.dtype)
        answers = [*start.answers] if steps[0] is start.steps[0] else []
        answers.append(numbers.setdefault(needed, len(numbers)))
        outputs = list(numbers)[len(graph.inputs) :]
        layouts = [
            Region(one.shape, one.dtype, dense_strides(one.shape, one.dtype.itemsize)) for one in outputs
        ]
        self.rest = start._replace(
            inputs=start.inputs + layouts,
            names=start.names + [f"carried{number}" for number in range(len(graph.inputs), len(numbers))],
            values=values,
            answers=answers,
            steps=steps,
            weights=translator.weights,
        )
        return outputs

    def following(self, arrays: Sequence[np.ndarray]) -> Stages:
        assert self.rest is not None
        answer = arrays[self.rest.answers[-1]]
        key: Hashable = None if _gives_lengths(answer) else answer.tobytes()
        return self._next.get(key) or self._next.put(key, Stages())


def _resumed(trace: Trace, carried: _Carried) -> Tracer:
    graph, (source, dtype, declared) = trace.graph, carried
    if isinstance(source, int):
        value = graph.inputs[source]
    elif source.dtype == object:
        value = graph.of_lengths(map_lengths(graph.scope.adopted, source), dtype)
    else:
        value = graph.constant(source)
    return Tracer(trace, value).astype(declared, copy=False)


class Stages:
    """The stages that were prepared from one start. Their guards tell them apart."""

    def __init__(self) -> None:
        self.prepared: tuple[Stage, ...] = ()

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.prepared)

    def add(self, stage: Stage) -> Stage:
        self.prepared = (stage, *self.prepared[: MOST_PLANS - 1])
        return stage
