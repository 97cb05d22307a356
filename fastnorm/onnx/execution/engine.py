"""Runs a model's graph: finds or prepares the stages that take a feed, and runs them in turn."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Self, TypeVar, cast

import numpy as np

from fastnorm._platform.processors import system
from fastnorm.arrays.arguments import choice, integer
from fastnorm.graph.cache import PlanCache
from fastnorm.graph.ir import Graph
from fastnorm.graph.plan import Plan
from fastnorm.graph.plan.native import Timing
from fastnorm.graph.weights.shelf import Shelf
from fastnorm.onnx.execution.buffers import Buffers
from fastnorm.onnx.execution.carried import LiveValues
from fastnorm.onnx.execution.deciding import with_deciding_nodes
from fastnorm.onnx.execution.feeds import Feed, checked_feed
from fastnorm.onnx.execution.stages import Handover, Stage, StagedGraph
from fastnorm.onnx.ir import OnnxGraph
from fastnorm.onnx.reader.files import OverridesOf, Source, read
from fastnorm.runtime.budget import Budget, Room
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.huge_pages import WeightPages
from fastnorm.runtime.precision import PRECISIONS, QUANTIZING, at_precision

ArrayList = list[np.ndarray]
# What a call does with each stage. It gives None if the stage is not for such arrays.
StageAction = Callable[[Stage, ArrayList, Budget], ArrayList | None]
# The count of live values may exceed the truth by the memory limit divided by this.
_SLACK_DIVISOR = 256
_Report = TypeVar("_Report")
_Result = TypeVar("_Result")


def _inner_arrays(graph: OnnxGraph) -> Iterator[np.ndarray]:
    """Yield the arrays in attributes and in subgraphs."""
    for node in graph.nodes:
        for attribute in node.attributes.values():
            if type(attribute) is OnnxGraph:
                yield from (*attribute.weights.values(), *_inner_arrays(attribute))
            elif isinstance(attribute, np.ndarray):
                yield attribute


def _by_id(arrays: Iterable[np.ndarray]) -> dict[int, np.ndarray]:
    """All calls of a local function share its constants."""
    return {id(array): array for array in arrays}


class StageRunner:
    """The action of a run. `check` is called now and then, and stops the run by raising."""

    def __init__(self, buffers: Buffers | None = None, check: Callable[[], None] | None = None) -> None:
        self._buffers, self.check = buffers, check

    def __call__(self, stage: Stage, inputs: ArrayList, room: Budget) -> ArrayList | None:
        targets = list(map(self._buffers.get, stage.output_names)) if self._buffers else None
        return stage.plan.run(inputs, room, None, 0, targets, stage.plan.presents, self.check)


PLAIN_RUNNER = StageRunner()


def _of_new_stage(results: ArrayList | None) -> ArrayList:
    if results is None:
        # The stage was made for these lengths, so only their arithmetic can have failed.
        raise MemoryError("the plan needs an array of more than 2**63 bytes")
    return results


class Engine:
    def __init__(self, graph: OnnxGraph, memory_limit: int | None, precision: str) -> None:
        arrays = _by_id([*graph.weights.values(), *_inner_arrays(graph)]).values()
        self.precision, self.shelf = precision, Shelf(weight_bytes := sum(array.nbytes for array in arrays))
        self.graph, self.memory_limit = graph, memory_limit
        self.budget = Budget(system.memory_size() if memory_limit is None else memory_limit, weight_bytes)
        self._marked = with_deciding_nodes(graph) if precision in QUANTIZING else graph
        self._pages = WeightPages(weight_bytes)
        self.input_names = tuple(name for name in graph.inputs if name not in graph.weights)
        # The keys are the names of a call's outputs and inputs.
        self._staged: PlanCache[StagedGraph] = PlanCache()

    @classmethod
    def load(
        cls, source: Source, memory_limit: int | None, precision: str, overrides_of: OverridesOf | None = None
    ) -> Self:
        choice("load", "precision", precision, PRECISIONS)
        if memory_limit is not None:
            memory_limit = integer("load", "memory_limit", memory_limit, 0, sys.maxsize)
        with collecting_rarely():
            engine = cls(read(source, overrides_of), memory_limit, precision)
        # A pickle takes the inner arrays as they are.
        inner = _by_id(_inner_arrays(engine.graph))
        engine.shelf.adopt(weight for weight in engine.graph.weights.values() if id(weight) not in inner)
        return engine

    def whole_graph(self) -> OnnxGraph:
        """Return the graph with copies of the weights that the shelf may drop."""
        weights, copies = self.graph.weights, {}
        with self.shelf.open():
            for key, weight in _by_id(weights.values()).items():
                self.shelf.fetch(weight)
                copies[key] = weight.copy() if self.shelf.may_drop(weight) else weight
        return self.graph._replace(weights={name: copies[id(weight)] for name, weight in weights.items()})

    def run(self, wanted: Sequence[str] | None, feed: Feed, runner: StageRunner = PLAIN_RUNNER) -> ArrayList:
        # A plan that takes these very arrays has checked all that `checked_feed` does.
        is_plain = type(feed) is dict and (wanted is None or type(wanted) is list)
        if is_plain and (staged := self._staged.get((tuple(wanted or ()), *feed))):
            inputs = cast("ArrayList", list(map(feed.__getitem__, staged.input_names)))
            stage: Stage | None
            try:
                for stage in staged.stages[None]:
                    if (results := runner(stage, inputs, self.budget)) is not None:
                        if stage.handover is None:
                            return results
                        return self._finish(staged, stage, inputs, results, Room(self.budget, 0), runner)
            except MemoryError:
                pass  # `_making_room` may help
            staged = stage = None  # or they could not be freed
        return self._making_room(partial(self._call, wanted, feed, runner))

    def explain(self, feed: Feed) -> str:
        texts = self._making_room(partial(self._reports, feed, Plan.explain))
        return "\n".join(filter(None, texts))

    def profile(self, feed: Feed, threads: int = 0) -> list[Timing]:
        def timings() -> list[list[Timing]]:
            return self._reports(feed, lambda plan, inputs, room: plan.profile(inputs, threads, room))

        return [timing for of_stage in self._making_room(timings) for timing in of_stage]

    def _reports(self, feed: Feed, report: Callable[[Plan, ArrayList, Budget], _Report]) -> list[_Report]:
        """Return a report on each stage. All but the last are run, for the lengths that they give."""
        reports: list[_Report] = []

        def action(stage: Stage, inputs: ArrayList, room: Budget) -> ArrayList | None:
            if not stage.plan.fits(inputs):
                return None
            reports.append(report(stage.plan, inputs, room))
            return [] if stage.handover is None else PLAIN_RUNNER(stage, inputs, room)

        self._call(None, feed, action)
        return reports

    def _making_room(self, attempt: Callable[[], _Result]) -> _Result:
        """The constants of plans for other inputs must not be why a call is refused."""
        is_crowded = self.budget.left() < self.budget.limit
        try:
            return attempt()
        except MemoryError:
            if not is_crowded:
                raise
        self._staged = PlanCache()
        gc.collect()  # a graph that was left unfinished has cycles
        return attempt()

    def _call(self, wanted: Sequence[str] | None, given: Feed, action: StageAction) -> ArrayList:
        feed, copied = checked_feed(given, self.graph.inputs, self.input_names, self.budget)
        outputs = tuple(wanted or self.graph.outputs)
        if isinstance(wanted, str) or not set(outputs) <= set(self.graph.outputs):
            raise ValueError(f"output_names must be a list from {self.graph.outputs}, not {wanted!r}")
        key = outputs if wanted else (), *filter(feed.__contains__, given)
        staged = self._staged.get(key) or self._staged.put(
            key, StagedGraph(self._marked, list(feed), outputs)
        )
        return self._run_graph(action, copied, staged, list(feed.values()))

    def _run_graph(
        self, action: StageAction, held: int, staged: StagedGraph, inputs: ArrayList, also_held: int = 0
    ) -> ArrayList:
        """Run all of a graph's stages. The call holds so many bytes besides their values."""
        room = Room(self.budget, held + also_held)
        for stage in staged.stages[None]:
            if (results := action(stage, inputs, room)) is not None:
                break
        else:
            stage = self._prepare(staged, None, LiveValues(inputs))
            results = _of_new_stage(action(stage, inputs, room))
        return (
            results if stage.handover is None else self._finish(staged, stage, inputs, results, room, action)
        )

    def _finish(
        self,
        staged: StagedGraph,
        stage: Stage,
        inputs: ArrayList,
        results: ArrayList,
        room: Room,
        action: StageAction,
    ) -> ArrayList:
        """Run the stages after a first one, which gave `results`. That list is emptied."""
        live, held = LiveValues(inputs, room.limit // _SLACK_DIVISOR), room.taken
        while handover := stage.handover:
            if handover.loop:
                held_by_loop = held + live.nbytes + sum(result.nbytes for result in results)
                # The buffers are for the model's outputs, and not for a body's.
                runner = StageRunner(check=action.check) if isinstance(action, StageRunner) else PLAIN_RUNNER
                run_body = partial(self._run_graph, runner, held_by_loop)
                results += handover.loop.results(inputs + results, run_body)
            live.update(inputs, results, handover.new, handover.dead, handover.answers)
            # Nothing else may keep a dead value while the next stage allocates.
            results.clear()
            del inputs
            room.taken = held + live.nbytes
            stage, inputs, results = self._next_stage(staged, handover, live, room, action)
        stage.add_finished(results, live)
        return results

    def _next_stage(
        self, staged: StagedGraph, handover: Handover, live: LiveValues, room: Room, action: StageAction
    ) -> tuple[Stage, ArrayList, ArrayList]:
        """Return the stage that takes the live values, with its inputs and its results."""
        for stage in staged.stages.get(handover.key, ()):
            inputs = stage.inputs_from(handover, live)
            if inputs is not None and (results := action(stage, inputs, room)) is not None:
                return stage, inputs, results
        stage = self._prepare(staged, handover, live)
        inputs = stage.inputs_from(handover, live)
        assert inputs is not None
        return stage, inputs, _of_new_stage(action(stage, inputs, room))

    def _prepare(self, staged: StagedGraph, previous: Handover | None, live: LiveValues) -> Stage:
        with np.errstate(all="ignore"), at_precision(self.precision), self.shelf.open(), collecting_rarely():
            graph = Graph(widens=True, budget=self.budget, shelf=self.shelf)
            with self._pages.in_use():
                stage = Stage(staged, previous, live, graph, self.graph.opset)
        staged.add(previous and previous.key, stage)
        return stage
