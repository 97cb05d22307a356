"""An exact plan keeps NumPy's bits. They depend on NumPy's loops and memory orders, so it runs those."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.memory import owner_of
from fastnorm.graph.ir import Graph, Value
from fastnorm.graph.passes.rewrite import rewrite
from fastnorm.graph.plan.explain import Labels, explanation
from fastnorm.graph.rules import PASSES
from fastnorm.graph.trace import Trace
from fastnorm.graph.weights import constants


class _NumpyStep(NamedTuple):
    function: Callable[..., object]
    inputs: list[Value | None]
    results: list[Value]
    last_read: list[Value]


class ExactPlan:
    def __init__(self, graph: Graph, input_names: Sequence[str]) -> None:
        self._near_misses = [report for rules in PASSES for report in rewrite(Trace(graph), rules)]
        self._inputs, self._outputs, nodes = graph.inputs, graph.outputs, graph.ordered()
        self._steps: list[_NumpyStep] = []
        self._preparations: list[constants.Preparation] = []
        labels = Labels(dict(zip(graph.inputs, input_names)))
        last = {value: node for node in (*nodes, graph.end) for value in (*node.operands, *node.results)}
        self._constants: dict[Value | None, np.ndarray] = {
            value: value.data for value in last if value.data is not None
        }
        held = self._peak = 0
        for node in nodes:
            dying = [operand for operand in (*node.operands, *node.results) if last[operand] is node]
            run = partial(node.operator.run, node.options)
            if preparation := node.prepare(None):
                self._preparations.append(preparation)
                run = partial(run, prepared=preparation.prepared)
            self._steps.append(_NumpyStep(run, node.inputs, node.results, dying))
            if node.operator.is_view:
                labels.alias(node.results[0], node.source)
            else:
                labels.add(node, ())
            held += sum(map(_own_bytes, node.results))
            self._peak, held = max(self._peak, held), held - sum(map(_own_bytes, dying))
        self._labels = labels.labels
        graph.clear()

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = dict(self._constants)
        values.update(zip(self._inputs, arrays))
        for function, inputs, results, last_read in self._steps:
            found = function(*map(values.get, inputs))
            values.update(zip(results, map(np.asarray, found if isinstance(found, tuple) else [found])))
            del found
            for value in last_read:
                del values[value]
        taken = {id(owner_of(array)) for array in (*arrays, *self._constants.values())}
        return [_alone(values[value], taken) for value in self._outputs]

    def explain(self, _: Sequence[np.ndarray]) -> str:
        return explanation([label.text() for label in self._labels], self._peak, self._near_misses)


def _own_bytes(value: Value) -> int:
    return value.like.nbytes if value.node and not value.node.operator.is_view else 0


def _alone(array: np.ndarray, taken: set[int]) -> np.ndarray:
    """Return the array or a copy, which shares no memory with an argument, a constant or another result."""
    owner = owner_of(array)
    is_dense = owner.nbytes == array.nbytes and all(stride > 0 for stride in array.strides)
    if id(owner) in taken or not (is_dense and array.flags.writeable):
        return array.copy("K")
    taken.add(id(owner))
    return array
