"""A model as plans. It is one, unless a length or a branch depends on elements that it computes.

A stage then ends with those elements among its outputs, and the next takes them as free lengths. The
inputs of a stage are those of the one before it, and then that one's outputs. A stage also ends before a
loop whose shapes change or depend on elements. The next then takes that loop's results too, in any shape.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.lengths import LONGEST, Scope, as_objects, is_free, map_lengths, same
from fastnorm.arrays.memory import dense_strides, order_of
from fastnorm.arrays.region import Region
from fastnorm.graph.cache import MOST_PLANS, PlanCache
from fastnorm.graph.ir import MOST_LENGTHS, Graph, Value, blamed
from fastnorm.graph.plan import Plan
from fastnorm.graph.trace import Trace, Tracer, ValuesNeeded
from fastnorm.graph.weights.shelf import Shelf
from fastnorm.onnx.execution.translator import Translator, for_each_tensor
from fastnorm.onnx.reader.contents import Contents, Input, Step
from fastnorm.onnx.translations.standard.sequences import elements
from fastnorm.onnx.translations.table import Deferred
from fastnorm.runtime.budget import Budget

# What free lengths are taken to be, where a choice must be the same for all of them.
_USUAL_BATCH, _USUAL_LENGTH = 2, 256
# Each may double the number of plans.
_MOST_SWITCHES = 2


class _Carried(NamedTuple):
    """A value that later steps read: the number of an input, or else its elements."""

    source: int | np.ndarray
    dtype: np.dtype | None = None  # None if it is the input's own
    declared: np.dtype | None = None  # a half type, where `dtype` is float32 in its place


class Start(NamedTuple):
    """All that a stage is prepared from."""

    scope: Scope
    inputs: list[Region]
    names: list[str]
    values: dict[str, _Carried | list[_Carried]]
    answers: list[int]  # the inputs that hold the elements that its first step asks for
    steps: Sequence[Step]
    weights: Mapping[str, np.ndarray]
    outputs: Sequence[str]


def _layout(scope: Scope, number: int, array: np.ndarray, labels: Any, named: dict[str, Any]) -> Region:
    """Free lengths of one name are one length, for as long as they are equal."""
    shape = []
    # A scalar may come with axes of length 1.
    for axis, label in enumerate(["?"] * array.ndim if labels is None else labels or array.shape):
        length: Any = array.shape[axis]
        if isinstance(label, str) and length:
            length = scope.symbol("axis", (number, axis), length, _USUAL_LENGTH if axis else _USUAL_BATCH)
            if label != "?" and same(length, named.setdefault(label, length)):
                length = named[label]
        shape.append(length)
    order = None if array.flags.c_contiguous else order_of(array)
    return Region(tuple(shape), array.dtype, dense_strides(tuple(shape), array.itemsize, order))


def _only_picks_a_branch(contents: Contents, name: str, array: np.ndarray) -> bool:
    """Such as a sample rate. As a free length it leaves a guard, and the other branch is not prepared."""
    if array.ndim or array.dtype.kind != "i" or abs(array.item()) > LONGEST:
        return False
    readers = [step for step in contents.steps if name in step.inputs]
    if [step.operator for step in readers] != ["Equal"]:
        return False
    return {step.operator for step in contents.steps if readers[0].outputs[0] in step.inputs} == {"If"}


def first_start(contents: Contents, feed: Mapping[str, np.ndarray], outputs: Sequence[str]) -> Start:
    scope = Scope()
    named: dict[str, Any] = {}
    inputs = [
        _layout(scope, number, array, contents.inputs[name].shape, named)
        for number, (name, array) in enumerate(feed.items())
    ]
    values: dict[str, Any] = {name: _Carried(number) for number, name in enumerate(feed)}
    switches = (name for name, array in feed.items() if _only_picks_a_branch(contents, name, array))
    for name in itertools.islice(switches, _MOST_SWITCHES):
        symbol = scope.symbol("element", (values[name].source, 0), feed[name].item(), _USUAL_LENGTH)
        values[name] = _Carried(as_objects([symbol]).reshape(()), feed[name].dtype)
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
        inputs += [_layout(scope, at, arrays[at], None, {}) for at in range(len(inputs), len(arrays))]
        for one in inputs:
            graph.input(one)
        trace.answers += [_answer(scope, arrays, number, inputs[number]) for number in start.answers]
        values = {name: for_each_tensor(partial(_resumed, trace), one) for name, one in start.values.items()}
        translator = Translator(trace, opset, start.steps, start.weights, values)
        self.rest: Start | None = None
        self.loop: DeferredLoop | None = None
        start = start._replace(scope=scope, inputs=inputs)
        try:
            translator.translate()
            if translator.deferred:
                outputs = self._cut(start, translator, graph, None)
            else:
                outputs = [translator.tensor(name).value for name in start.outputs]
        except ValuesNeeded as need:
            outputs = self._cut(start, translator, graph, need.value)
        graph.finish(outputs)
        self.plan = Plan(
            graph, [one.strides for one in inputs], start.names, lambda one: tuple(range(one.like.ndim))
        )
        self._next: PlanCache[Stages] = PlanCache()

    def _cut(self, start: Start, translator: Translator, graph: Graph, needed: Value | None) -> list[Value]:
        """Set `rest`, and return the outputs that it needs."""
        numbers = {value: number for number, value in enumerate(graph.inputs)}

        def number_of(value: Value) -> int:
            return numbers.setdefault(value, len(numbers))

        def carried(declared: Tracer) -> _Carried:
            value = graph.unrounded(declared.value)
            return _Carried(
                number_of(value) if value.elements is None else value.elements, value.dtype, declared.dtype
            )

        steps, answers, results = translator.remaining, [], []
        read = dict.fromkeys(itertools.chain(*map(attrgetter("inputs"), steps), start.outputs))
        values = {
            name: for_each_tensor(carried, translator.values[name])
            for name in read
            if name and name in translator.values
        }
        if needed:
            answers = [*(start.answers if steps[0] is start.steps[0] else ()), number_of(needed)]
        elif translator.deferred:
            self.loop, results = (
                DeferredLoop(*translator.deferred, translator, number_of),
                translator.deferred[0].outputs,
            )
            values |= {name: _Carried(number) for number, name in enumerate(results, len(numbers))}
        outputs = list(numbers)[len(graph.inputs) :]
        layouts = [
            Region(one.shape, one.dtype, dense_strides(one.shape, one.dtype.itemsize)) for one in outputs
        ]
        self.rest = start._replace(
            inputs=start.inputs + layouts,
            names=start.names
            + [f"carried{number}" for number in range(len(graph.inputs), len(numbers) + len(results))],
            values=values,
            answers=answers,
            steps=steps,
            weights=translator.weights,
        )
        return outputs

    def following(self, arrays: Sequence[np.ndarray]) -> Stages:
        assert self.rest is not None
        answer = None if self.loop else arrays[self.rest.answers[-1]]
        key: Hashable = None if answer is None or _gives_lengths(answer) else answer.tobytes()
        return self._next.get(key) or self._next.put(key, Stages())


def _resumed(trace: Trace, carried: _Carried) -> Tracer:
    graph, (source, dtype, declared) = trace.graph, carried
    if isinstance(source, int):
        value = graph.inputs[source]
    elif source.dtype == object:
        value = graph.of_lengths(map_lengths(graph.scope.adopted, source), np.dtype(dtype))
    else:
        value = graph.constant(source)
    return Tracer(trace, value).astype(value.dtype if declared is None else declared, copy=False)


class Stages:
    """The stages that were prepared from one start. Their guards tell them apart."""

    def __init__(self) -> None:
        self.prepared: tuple[Stage, ...] = ()

    def add(self, stage: Stage) -> Stage:
        self.prepared = (stage, *self.prepared[: MOST_PLANS - 1])
        return stage


class DeferredLoop:
    """A loop between two stages. Its body is a model of its own, whose states have free lengths."""

    def __init__(
        self, step: Step, deferred: Deferred, translator: Translator, number_of: Callable[[Value], int]
    ) -> None:
        """`number_of` gives the place of a value among the arrays that the stage leaves."""
        body, self._run = deferred.body, deferred.run
        self._origin, self._count = f"{step.operator} node {step.name!r}", len(step.outputs)
        self._own, self._read = [number_of(one.value) for one in deferred.inputs], []
        inputs, weights = {name: Input(None, None) for name, _ in body.parameters}, dict(body.weights)
        tensors: dict[str, Tracer] = {}
        joins: list[Step] = []
        for name in body.inputs:
            if isinstance(outer := translator.value(name), list):
                parts = {f"{name}[{number}]": one for number, one in enumerate(elements(outer))}
                joins.append(Step("SequenceConstruct", name, list(parts), [name], {}))
                tensors |= parts
            else:
                tensors[name] = outer
        for name, value in ((name, one.value) for name, one in tensors.items()):
            if value.data is None:
                inputs[name] = Input(None, tuple("?" if is_free(one) else one for one in value.shape))
                self._read.append(number_of(value))
            else:
                weights[name] = value.data
        self._body = body._replace(inputs=inputs, weights=weights, steps=[*joins, *body.steps])
        self._stages = Stages()

    def _start(self, arrays: Sequence[np.ndarray]) -> Start:
        return first_start(self._body, dict(zip(self._body.inputs, arrays)), self._body.outputs)

    def results(self, arrays: Sequence[np.ndarray], run_stages: Callable[..., Any]) -> list[np.ndarray]:
        """``run_stages(stages, start, arrays, held)`` runs a model from its first stages to its end."""
        read = [arrays[number] for number in self._read]

        def turn(parameters: Sequence[np.ndarray], held: int) -> Any:
            given = [*parameters, *read]
            return run_stages(self._stages, partial(self._start, given), given, held)

        try:
            found = self._run(turn, *(arrays[number] for number in self._own))
        except ValueError as error:
            raise blamed(self._origin, error) from error
        return [np.asarray(one, order="C") for one in found[: self._count]]
