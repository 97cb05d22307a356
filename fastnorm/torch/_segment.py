"""A part of an ATen graph that fastnorm runs, with plans for each instance of the model."""

import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import fx

from fastnorm.arrays.lengths import Scope
from fastnorm.arrays.memory import dense_strides, lies_in, order_of
from fastnorm.arrays.region import Region
from fastnorm.graph.cache import MOST_PLANS, PlanCache
from fastnorm.graph.ir import Graph
from fastnorm.graph.plan import Plan
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.precision import at_precision
from fastnorm.runtime.threads import get_num_threads, on_threads
from fastnorm.torch._deciding import decides
from fastnorm.torch._report import listener, log, note_fallback
from fastnorm.torch._tensors import as_array, as_tensor, hint, order_in_memory
from fastnorm.torch._translator import example_of, translated
from fastnorm.torch._weights import Watch

# Weights that change twice running within this many calls cost more to pack than that saves.
_FEWEST_CALLS = 4
# They are then read at each call, for this many calls at first, and twice as many each further time.
_FIRST_PATIENCE = 32


class _Instance:
    """The plans for one set of weights. Those at the places `live` are inputs, as are the exposed ones."""

    def __init__(self, weights: Sequence[torch.Tensor], live: Sequence[int]) -> None:
        self.watched = sorted(set(range(len(weights))).difference(live))
        self.watch = Watch([weights[at] for at in self.watched])
        self.constants = {self.watched[at]: array for at, array in self.watch.arrays.items()}
        self.live = [at for at in range(len(weights)) if at not in self.constants]
        # Each with the bits of the floats that it takes as constants, by their places among the inputs.
        self.plans: tuple[tuple[Plan, dict[int, bytes]], ...] = ()
        self.calls = 0
        self.failures: PlanCache[str] = PlanCache()  # by the inputs' shapes, and the numbers
        self.references: list[weakref.ref[torch.Tensor]] = []


class _Instances:
    """Finds the instance for a call's weights, and drops those whose weights have changed or died."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], _Instance] = {}
        self._live: list[int] = []
        self._was_hasty = False
        self._patience, self._calls_left = _FIRST_PATIENCE, 0

    def find(self, weights: Sequence[torch.Tensor]) -> _Instance:
        if self._live:
            self._calls_left -= 1
            if self._calls_left < 0:
                self._live, self._known, self._patience = [], {}, 2 * self._patience
        watched = self._watched(weights)
        if instance := self._known.get(key := tuple(map(id, watched))):
            if not (changed := instance.watch.changed(watched)):
                instance.calls += 1
                return instance
            self._drop(key, [instance.watched[at] for at in changed])
        instance = _Instance(weights, self._live)
        key = tuple(id(weights[at]) for at in instance.watched)
        instance.references = [
            weakref.ref(weights[at], partial(self._drop, key, instance.watched)) for at in instance.watched
        ]
        self._known[key] = instance
        return instance

    def _watched(self, weights: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        live = set(self._live)
        return [one for at, one in enumerate(weights) if at not in live] if live else weights

    def _drop(self, key: tuple[int, ...], changed: Sequence[int], *_: object) -> None:
        if instance := self._known.pop(key, None):
            is_hasty = instance.calls < _FEWEST_CALLS
            if is_hasty and self._was_hasty:
                self._live, self._known = sorted({*self._live, *changed}), {}
                self._calls_left = self._patience
            self._was_hasty = is_hasty


def _is_free(example: torch.Tensor) -> bool:
    return any(type(one) is not int for one in (*example.shape, *example.stride()))


def _is_python_float(example: Any) -> bool:
    return torch.is_tensor(example) and (example.ndim, example.dtype) == (0, torch.float64)


class Segment:
    """`nodes` give `outputs` from `weights` and `inputs`, which are tensors and lengths."""

    def __init__(
        self,
        weights: list[fx.Node],
        inputs: list[fx.Node],
        nodes: list[fx.Node],
        outputs: list[fx.Node],
        precision: str,
    ) -> None:
        self.weights, self.inputs, self.outputs = weights, inputs, outputs
        self._nodes, self._precision, self._instances = nodes, precision, _Instances()
        examples = list(map(example_of, inputs))
        self._free = [at for at, one in enumerate(examples) if torch.is_tensor(one) and _is_free(one)]
        # With dynamic=True, Dynamo passes even a norm's eps as a tensor. Each is a constant until it changes.
        self._floats = [at for at, one in enumerate(examples) if _is_python_float(one)]
        results = list(map(example_of, outputs))
        self._orders = list(map(order_in_memory, results))
        self._strides = [None if _is_free(one) else one.stride() for one in results]

    def run(self, weights: list[torch.Tensor], inputs: list[Any]) -> Sequence[torch.Tensor]:
        instance = self._instances.find(weights)
        arrays = [
            as_array(one) if isinstance(one, torch.Tensor) else np.array(one, np.int64)
            for one in (*inputs, *(weights[at] for at in instance.live))
        ]
        # Both libraries then ask OpenMP for one team, which it would otherwise end and start at each turn.
        threads = min(get_num_threads(), torch.get_num_threads())
        try:
            plan, results = on_threads(threads, self._results, instance, arrays)
        except (ValueError, IndexError) as error:
            # Mostly an index that is out of range, for which PyTorch has its own error.
            log.info("in PyTorch: one call: %s", error)
            note_fallback(f"this call: {error}")
            return self._in_pytorch(*weights, *inputs)
        if (lines := listener.get()) is not None:
            if instance.live:
                lines.append(f"weights that are read at each call, and not packed: {len(instance.live)}")
            lines.append(plan.explain(arrays))
        return [
            as_tensor(array, strides or dense_strides(array.shape, 1, order))
            for array, strides, order in zip(results, self._strides, self._orders)
        ]

    def _results(self, instance: _Instance, arrays: list[np.ndarray]) -> tuple[Plan, list[np.ndarray]]:
        for plan, floats in instance.plans:
            if changed := floats and {at for at, bits in floats.items() if arrays[at].tobytes() != bits}:
                self._floats = [at for at in self._floats if at not in changed]
            elif (results := plan.run(arrays)) is not None:
                return plan, results
        # Each length of a gap would need a plan of its own.
        gapped = [at for at in self._free if not lies_in(arrays[at], arrays[at].dtype, order_of(arrays[at]))]
        if copied := gapped or [at for at, one in enumerate(arrays) if not one.flags.aligned]:
            for at in copied:
                arrays[at] = arrays[at].copy()
            return self._results(instance, arrays)
        key = tuple(one.shape or one.item() for one in arrays)
        if reason := instance.failures.get(key):
            raise ValueError(reason)
        floats = {at: arrays[at].tobytes() for at in self._floats}
        try:
            with np.errstate(all="ignore"), at_precision(self._precision):
                plan = self._plan(instance, arrays, list(floats))
        except Exception as error:
            raise ValueError(instance.failures.put(key, f"no plan could be made: {error!r}")) from error
        instance.plans = (plan, floats), *instance.plans[: MOST_PLANS - 1]
        results = plan.run(arrays)
        assert results is not None, "the plan was made for these arrays"
        return plan, results

    @collecting_rarely()
    def _plan(self, instance: _Instance, arrays: list[np.ndarray], floats: list[int]) -> Plan:
        trace = Trace(graph := Graph(widens=True))
        nodes = [*self.inputs, *(self.weights[at] for at in instance.live)]
        layouts, lengths = _layouts(graph.scope, list(map(example_of, nodes)), arrays)
        values: dict[fx.Node, Any] = {
            node: Tracer(trace, graph.input(layout)) for node, layout in zip(nodes, layouts)
        }
        values |= {nodes[at]: length for at, length in lengths.items()}
        values |= {nodes[at]: trace.constant(arrays[at].copy()) for at in floats}
        for at, array in instance.constants.items():
            values[self.weights[at]] = trace.constant(array)
        for node in self._nodes:
            graph.deciding = decides(node)
            values[node] = translated(trace, node, values)
        graph.finish([values[node].value for node in self.outputs])
        return Plan(
            graph,
            [one.strides for one in layouts],
            [node.name for node in nodes],
            lambda value: self._orders[graph.outputs.index(value)],
        )

    @cached_property
    def _in_pytorch(self) -> fx.GraphModule:
        graph = fx.Graph()
        made = {node: graph.placeholder(node.name) for node in (*self.weights, *self.inputs)}
        for node in self._nodes:
            made[node] = graph.node_copy(node, made.__getitem__)
        graph.output([made[node] for node in self.outputs])
        return fx.GraphModule({}, graph)


def _layouts(
    scope: Scope, examples: Sequence[Any], arrays: Sequence[np.ndarray]
) -> tuple[list[Region], dict[int, Any]]:
    """Each input's shape and strides, and by their places the inputs that are lengths.

    What Dynamo has left free stays so, and what it knows to be equal is one length.
    """
    symbols: dict[Any, Any] = {}

    def free(example: Any, kind: str, place: tuple[int, int], value: int) -> Any:
        if type(example) is int or not example.node.expr.free_symbols or (kind == "axis" and not value):
            return value
        if example.node.expr not in symbols:
            symbols[example.node.expr] = scope.symbol(kind, place, value, hint(example))
        return symbols[example.node.expr]

    layouts = []
    for at, (example, array) in enumerate(zip(examples, arrays)):
        shape, strides = array.shape, array.strides
        if torch.is_tensor(example) and _is_free(example):
            shape = tuple(
                free(one, "axis", (at, axis), shape[axis]) for axis, one in enumerate(example.shape)
            )
            strides = dense_strides(shape, array.itemsize, order_of(array))
        layouts.append(Region(shape, array.dtype, strides))
    numbers = [(at, one) for at, one in enumerate(examples) if not torch.is_tensor(one)]
    return layouts, {at: free(one, "element", (at, 0), arrays[at].item()) for at, one in numbers}
