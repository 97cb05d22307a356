"""A model as plans. It is one plan, unless a length or a branch depends on elements that it computes.

A stage then ends with those elements among its outputs, and the next takes them as free lengths. A stage
also ends before a loop whose shapes change or depend on elements; that loop is deferred to the run.

A stage takes only the values that it reads, and a run drops each value after its last reader. Stages are
found by where they start and by the types of what they read, not by the stages before them. So an empty
result for one class prepares that class's stage again, and leaves the others' as they are.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.lengths import LONGEST, is_free
from fastnorm.graph.cache import MOST_PLANS
from fastnorm.graph.ir import Graph, Value, blamed
from fastnorm.graph.plan import Plan
from fastnorm.graph.trace import Trace, Tracer, ValuesNeeded
from fastnorm.onnx.execution.carried import (
    ANY_TENSOR,
    CarriedValue,
    LiveValues,
    StageInputs,
    StageOutputs,
    gives_lengths,
)
from fastnorm.onnx.execution.pasts import pasts_of
from fastnorm.onnx.execution.positions import NodeList, Position
from fastnorm.onnx.execution.translator import OnnxValue, StageTrace, Translator, continuation_at
from fastnorm.onnx.ir import UNDECLARED, UNNAMED, OnnxGraph, OnnxNode, TensorType
from fastnorm.onnx.translations.standard.sequences import elements
from fastnorm.onnx.translations.table import Deferred, Function

# Each may double the number of plans.
_MOST_SWITCHES = 2


class StagedGraph:
    """A graph with a choice of its inputs and outputs, and the stages that have been prepared for it."""

    def __init__(self, graph: OnnxGraph, input_names: Sequence[str], outputs: Sequence[str]) -> None:
        self.graph, self.input_names, self.outputs = graph, input_names, outputs
        self.start = Position(NodeList(graph.nodes, outputs))
        # By the key of the handover that they follow, or None for the first stages. The newest comes first.
        self.stages: dict[Hashable, tuple[Stage, ...]] = {None: ()}

    def add(self, key: Hashable, stage: Stage) -> None:
        self.stages[key] = (stage, *self.stages.get(key, ())[: MOST_PLANS - 1])


class Handover(NamedTuple):
    """What a run does between a stage and the next. Places are those of a CarriedValue."""

    position: Position
    key: Hashable
    continuation: Function | None  # if the node at `position` is half done
    new: list[CarriedValue]
    dead: list[str]
    answers: list[int]  # the places of the elements that the node at `position` asks for
    loop: DeferredLoop | None


def _only_picks_a_branch(graph: OnnxGraph, name: str, array: np.ndarray) -> bool:
    """A sample rate is such an input. As a free length it leaves a guard, and one branch is prepared."""
    if array.ndim or array.dtype.kind != "i" or abs(array.item()) > LONGEST:
        return False
    readers = [node for node in graph.nodes if name in node.inputs]
    if [node.operator for node in readers] != ["Equal"]:
        return False
    return {node.operator for node in graph.nodes if readers[0].outputs[0] in node.inputs} == {"If"}


def _fed_values(
    trace: Trace, inputs: StageInputs, graph: OnnxGraph, feed: Mapping[str, np.ndarray]
) -> dict[str, OnnxValue]:
    """Add every input, read or not, so that the first plan checks them all."""
    candidates = (name for name, array in feed.items() if _only_picks_a_branch(graph, name, array))
    switches = set(itertools.islice(candidates, _MOST_SWITCHES))
    pasts = pasts_of(graph) if feed else set()
    return {
        name: Tracer(trace, trace.graph.of_lengths(inputs.elements(name, array), array.dtype))
        if name in switches
        else inputs.declared(name, array, graph.inputs[name].shape, name in pasts)
        for name, array in feed.items()
    }


class Stage:
    """The plan for the nodes after `previous`, or from the start, up to the first that needs a run."""

    def __init__(
        self, staged: StagedGraph, previous: Handover | None, live: LiveValues, graph: Graph, opset: int
    ) -> None:
        """`graph` is empty, and is used up."""
        trace = StageTrace(graph)
        inputs = StageInputs(trace, live)
        trace.answers += [inputs.elements("lengths", answer) for answer in live.answers]
        trace.answer_inputs += graph.inputs
        feed = {} if previous else dict(zip(staged.input_names, live.feed))
        values = _fed_values(trace, inputs, staged.graph, feed)
        start = previous.position if previous else staged.start
        translator = Translator(trace, opset, start, staged.graph.weights, values, inputs.resume)
        needed = None
        try:
            translator.translate()
        except ValuesNeeded as need:
            needed = need.value
        self.handover: Handover | None = None
        # The outputs that an earlier stage has finished, with their places. They need no copy.
        self._finished: dict[str, int] = {}
        self.output_names: list[str] = []  # of the plan, if it gives all of the graph's outputs
        if needed or translator.deferred:
            self.handover, outputs = _cut(trace, inputs, translator, previous, needed)
        else:
            outputs, finished = [], live.finished_among(staged.outputs) - translator.values.keys()
            for place, name in enumerate(staged.outputs):
                if name in finished and name not in self._finished:
                    self._finished[name] = place
                else:
                    outputs.append(translator.tensor(name).value)
            # A finished output might not fit its buffer, and then the plan must have written no other.
            self.output_names += () if self._finished else staged.outputs
        graph.finish(outputs)
        self.plan = Plan(graph, inputs.strides, inputs.names, lambda output: tuple(range(output.like.ndim)))
        self.reads, self._continuation = inputs.types, continuation_at(start)
        self._constant_answers = [
            (number, answer.tobytes())
            for number, answer in enumerate(live.answers)
            if not gives_lengths(answer)
        ]

    def inputs_from(self, previous: Handover, live: LiveValues) -> list[np.ndarray] | None:
        """Return None if the stage is for other types or constants. Its plan checks the lengths."""
        if previous.continuation is not self._continuation:
            return None
        if self._finished and len(live.finished_among(self._finished)) < len(self._finished):
            return None
        for number, data in self._constant_answers:
            if live.answers[number].tobytes() != data:
                return None
        inputs = live.answers.copy()
        for name, expected in self.reads.items():
            if (found := live.types.get(name)) is not expected and found != expected:
                return None
            inputs += live.arrays[name]
        return inputs

    def add_finished(self, results: list[np.ndarray], live: LiveValues) -> None:
        """Complete the results of a last stage's plan to the graph's outputs."""
        for name, place in self._finished.items():
            results.insert(place, *live.arrays[name])


def _cut(
    trace: StageTrace,
    inputs: StageInputs,
    translator: Translator,
    previous: Handover | None,
    needed: Value | None,
) -> tuple[Handover, list[Value]]:
    """End a stage where its translator has stopped. Return its handover and the outputs for that."""
    position, outputs = translator.position, StageOutputs(trace, inputs, previous and previous.key)
    defined = inputs.first_typed | translator.values
    new = [outputs.carry(name, value) for name, value in defined.items() if position.is_live(name)]
    dead = [name for name in inputs.types if not position.is_live(name)]
    answers, loop = [], None
    if needed:
        # The next stage translates the node from its start, and so repeats its earlier questions.
        answers = list(map(outputs.place_of, [*trace.used_answers, needed]))
    elif translator.deferred:
        node, deferred = translator.deferred
        loop = DeferredLoop(node, deferred, translator.value, outputs.place_of)
        results = enumerate(node.outputs, len(trace.graph.inputs) + len(outputs.values))
        new += [CarriedValue(name, ANY_TENSOR, [place]) for place, name in results if position.is_live(name)]
    return Handover(
        position, (position.key, len(answers)), continuation_at(position), new, dead, answers, loop
    ), outputs.values


# Runs a graph on its inputs, while so many more bytes are held.
BodyRunner = Callable[[StagedGraph, list[np.ndarray], int], list[np.ndarray]]


class DeferredLoop:
    """A loop between two stages. Its body is a model of its own, whose states have free lengths."""

    def __init__(
        self,
        node: OnnxNode,
        deferred: Deferred,
        value_of: Callable[[str], OnnxValue],
        place_of: Callable[[Value], int],
    ) -> None:
        body: OnnxGraph = deferred.body
        self._run, self._origin, self._output_count = deferred.run, node.origin, len(node.outputs)
        self._own_places = [place_of(tensor.value) for tensor in deferred.inputs]
        self._outer_places = []
        inputs, weights = {name: UNDECLARED for name, _ in body.parameters}, dict(body.weights)
        tensors: dict[str, Tracer] = {}
        sequences: list[OnnxNode] = []
        for name in body.inputs:
            if isinstance(outer := value_of(name), list):
                parts = {f"{name}[{number}]": tensor for number, tensor in enumerate(elements(outer))}
                sequences.append(OnnxNode("SequenceConstruct", name, list(parts), [name], {}))
                tensors |= parts
            else:
                tensors[name] = outer
        for name, tensor in tensors.items():
            if tensor.value.data is None:
                shape = tuple(UNNAMED if is_free(length) else length for length in tensor.shape)
                inputs[name] = TensorType(None, shape)
                self._outer_places.append(place_of(tensor.value))
            else:
                weights[name] = tensor.value.data
        body = body._replace(inputs=inputs, weights=weights, nodes=[*sequences, *body.nodes])
        self._body = StagedGraph(body, list(inputs), body.outputs)

    def results(self, arrays: Sequence[np.ndarray], run_body: BodyRunner) -> list[np.ndarray]:
        """`arrays` are the inputs and the outputs of the stage before it."""
        outer = [arrays[place] for place in self._outer_places]

        def iteration(parameters: Sequence[np.ndarray], held: int) -> list[np.ndarray]:
            return run_body(self._body, [*parameters, *outer], held)

        try:
            results = self._run(iteration, *(arrays[place] for place in self._own_places))
        except ValueError as error:
            raise blamed(self._origin, error) from error
        return [np.asarray(result, order="C") for result in results[: self._output_count]]
