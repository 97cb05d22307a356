"""A plan is a list of Jobs, which is bound to the lengths of each call and runs without the GIL."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import Order
from fastnorm.arrays.region import Region
from fastnorm.executor.recorder import Recorder
from fastnorm.graph.ir import Graph, Value
from fastnorm.graph.passes import attention, caches
from fastnorm.graph.passes.deciding import spread_marks
from fastnorm.graph.passes.fusion import fuse
from fastnorm.graph.passes.minor_layers import spare_minor_layers
from fastnorm.graph.passes.outer_layers import spare_outer_layers
from fastnorm.graph.passes.rewrite import rewrite
from fastnorm.graph.plan.explain import Labels, explanation
from fastnorm.graph.plan.schedule import Schedule
from fastnorm.graph.rules import PASSES
from fastnorm.graph.trace import Trace
from fastnorm.graph.weights import constants
from fastnorm.runtime.budget import Budget
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.precision import QUANTIZING, at_precision, demand

Arrays = Sequence[np.ndarray]


class Timing(NamedTuple):
    label: str
    seconds: float
    in_numpy: bool
    operator: str
    origins: list[str]  # the nodes of the user's model that the step stands for


def _optimize(graph: Graph) -> list[str]:
    """Rewrite the graph and its bodies, and return the reports of near misses."""
    reports = [report for rules in PASSES for report in rewrite(Trace(graph), rules)]
    fuse(graph)
    reports += rewrite(Trace(graph), [*attention.RULES, *caches.RULES])
    spread_marks(graph)
    if demand.precision in QUANTIZING:
        spare_minor_layers(graph)
    if demand.precision == "int8":
        spare_outer_layers(graph)
    for node in graph.ordered():
        reports += [report for body in node.bodies for report in _optimize(body)]
    return reports


class Plan:
    """Any number of threads may run it at once.

    `strides` are those of the inputs. ``wanted(output)`` is the order that it must have, or None for any.
    The graph is used up.
    """

    def __init__(
        self,
        graph: Graph,
        strides: Sequence[Shape],
        input_names: Sequence[str],
        wanted: Callable[[Value], Order | None],
    ) -> None:
        self._scope, self._merges = graph.scope, graph.merges
        self._preparations: list[constants.Preparation] = []
        recorder, labels = Recorder(graph.scope, graph.shelf), Labels(dict(zip(graph.inputs, input_names)))
        inputs = [
            recorder.input(value.shape, value.dtype, steps) for value, steps in zip(graph.inputs, strides)
        ]
        outputs: list[Region] = []
        with graph.scope.cautious(), at_precision(graph.precision), collecting_rarely():
            self._near_misses = _optimize(graph)
            self.presents = caches.presents_of(graph)
            orders = {value: order for value in graph.outputs if (order := wanted(value))}
            schedule = Schedule(graph, recorder, labels, self._preparations, orders)
            for value, array in zip(graph.outputs, schedule.record(*inputs)):
                outputs.append(schedule.owned(value, array, outputs))
            self._routine = recorder.finish(inputs, outputs)
        for number, text in recorder.notes:
            labels.note(number, text)
        self._labels, self._contexts = labels.labels, recorder.contexts
        self._sources = np.array([step.source.number for step in recorder.steps], np.intp)
        self.fits = self._routine.fits
        graph.clear()
        graph.scope.forget()

    def run(
        self,
        arrays: Arrays,
        budget: Budget | None = None,
        seconds: np.ndarray | None = None,
        threads: int = 0,
        targets: list[np.ndarray | None] | None = None,
        presents: dict[int, int] | None = None,
        check: Callable[[], None] | None = None,
    ) -> list[np.ndarray] | None:
        """Return the outputs, or None if the plan is not for such arrays.

        `profile` gives `seconds` and `threads`. An output is its target, if the steps can safely write there.
        Given the plan's `presents`, it may append to a past in place, or make them views of larger arrays.
        `check` is called about every 50 ms, and stops the run by raising.
        """
        if not self._contexts:
            return self._routine.run(arrays, budget, seconds, threads, targets, presents, check)
        with ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context)
            return self._routine.run(arrays, budget, seconds, threads, targets, presents, check)

    def _lines(self, arrays: Arrays) -> list[str]:
        scope = self._scope.at(arrays)
        return [label.text(scope.value) for label in self._labels]

    def profile(self, arrays: Arrays, threads: int = 0, budget: Budget | None = None) -> list[Timing]:
        """Run once. With `threads`, the times are the least that so many would take."""
        seconds = np.zeros(len(self._sources))
        self.run(arrays, budget, seconds, threads)
        totals = np.bincount(self._sources, seconds, len(self._labels))
        return [
            Timing(
                line,
                total,
                "in NumPy" in label.notes,
                label.operator,
                self._merges.names(label.origin) if label.origin else [],
            )
            for line, total, label in zip(self._lines(arrays), totals.tolist(), self._labels)
        ]

    def explain(self, arrays: Arrays, budget: Budget | None = None) -> str:
        peak = self._routine.peak_bytes(arrays) or 0
        if budget:
            budget.check(int(peak))
        return explanation(self._lines(arrays), peak, self._near_misses)
