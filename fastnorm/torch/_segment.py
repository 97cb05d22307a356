"""A part of an ATen graph that fastnorm runs, with plans for each instance of the model."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import fx

from fastnorm.arrays.lengths import Scope
from fastnorm.arrays.memory import dense_strides, lies_in, order_of
from fastnorm.arrays.region import Region
from fastnorm.graph.cache import MOST_PLANS
from fastnorm.graph.ir import Graph
from fastnorm.graph.plan import Plan
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.precision import at_precision
from fastnorm.runtime.threads import get_num_threads, on_threads
from fastnorm.torch._compat import free_expression, hint
from fastnorm.torch._deciding import decides
from fastnorm.torch._instances import Instance, Instances
from fastnorm.torch._report import listener, log, note_fallback
from fastnorm.torch._tensors import Example, as_array, as_tensor, example_of, order_in_memory
from fastnorm.torch._translator import Translated, translated


def _is_free(example: Example) -> bool:
    """Whether it is a tensor with a symbolic length or stride."""
    return isinstance(example, torch.Tensor) and any(
        type(length) is not int for length in (*example.shape, *example.stride())
    )


def _is_python_float(example: Example) -> bool:
    return isinstance(example, torch.Tensor) and (example.ndim, example.dtype) == (0, torch.float64)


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
        self._nodes, self._precision, self._instances = nodes, precision, Instances()
        examples = list(map(example_of, inputs))
        self._free = [at for at, example in enumerate(examples) if _is_free(example)]
        # With dynamic=True, Dynamo passes even a norm's eps as a tensor. Each is a constant until it changes.
        self._floats = [at for at, example in enumerate(examples) if _is_python_float(example)]
        results: list[torch.Tensor] = list(map(example_of, outputs))
        self._orders = list(map(order_in_memory, results))
        self._strides = [None if _is_free(result) else result.stride() for result in results]

    def run(self, weights: list[torch.Tensor], inputs: list[torch.Tensor | int]) -> Sequence[torch.Tensor]:
        instance = self._instances.find(weights)
        arrays = [
            as_array(value) if isinstance(value, torch.Tensor) else np.array(value, np.int64)
            for value in (*inputs, *(weights[at] for at in instance.live))
        ]
        # Both libraries then ask OpenMP for one team, which it would otherwise end and start at each switch.
        threads = min(get_num_threads(), torch.get_num_threads())
        try:
            plan, results = on_threads(threads, self._results, instance, arrays)
        except (ValueError, IndexError) as error:
            # This is mostly an index that is out of range, for which PyTorch has its own error.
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

    def _results(self, instance: Instance, arrays: list[np.ndarray]) -> tuple[Plan, list[np.ndarray]]:
        for plan, floats in instance.plans:
            if changed := floats and {at for at, bits in floats.items() if arrays[at].tobytes() != bits}:
                self._floats = [at for at in self._floats if at not in changed]
            elif (results := plan.run(arrays)) is not None:
                return plan, results
        # Each length of a gap would need a plan of its own.
        gapped = [at for at in self._free if not lies_in(arrays[at], arrays[at].dtype, order_of(arrays[at]))]
        if copied := gapped or [at for at, array in enumerate(arrays) if not array.flags.aligned]:
            for at in copied:
                arrays[at] = arrays[at].copy()
            return self._results(instance, arrays)
        key = tuple(array.shape or array.item() for array in arrays)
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
    def _plan(self, instance: Instance, arrays: list[np.ndarray], floats: list[int]) -> Plan:
        trace = Trace(graph := Graph(widens=True))
        nodes = [*self.inputs, *(self.weights[at] for at in instance.live)]
        layouts, lengths = _layouts(graph.scope, list(map(example_of, nodes)), arrays)
        values: dict[fx.Node, Translated] = {
            node: Tracer(trace, graph.input(layout)) for node, layout in zip(nodes, layouts)
        }
        values |= {nodes[at]: length for at, length in lengths.items()}
        values |= {nodes[at]: trace.constant(arrays[at].copy()) for at in floats}
        for at, array in instance.constants.items():
            values[self.weights[at]] = trace.constant(array)
        for node in self._nodes:
            graph.deciding = decides(node)
            values[node] = translated(trace, node, values)
        graph.finish([trace.value_of(values[node]) for node in self.outputs])
        return Plan(
            graph,
            [layout.strides for layout in layouts],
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
    scope: Scope, examples: Sequence[Example], arrays: Sequence[np.ndarray]
) -> tuple[list[Region], dict[int, int]]:
    """Return each input's shape and strides, and by their places the inputs that are lengths.

    What Dynamo has left free stays so, and what it knows to be equal is one length.
    """
    symbols: dict[object, int] = {}

    def length_of(example: torch.SymInt, kind: str, place: tuple[int, int], value: int) -> int:
        expression = free_expression(example)
        if expression is None or (kind == "axis" and not value):
            return value
        if expression not in symbols:
            symbols[expression] = scope.symbol(kind, place, value, hint(example))
        return symbols[expression]

    layouts = []
    for at, (example, array) in enumerate(zip(examples, arrays)):
        shape, strides = array.shape, array.strides
        if isinstance(example, torch.Tensor) and _is_free(example):
            shape = tuple(
                length_of(length, "axis", (at, axis), shape[axis])
                for axis, length in enumerate(example.shape)
            )
            strides = dense_strides(shape, array.itemsize, order_of(array))
        layouts.append(Region(shape, array.dtype, strides))
    lengths = {
        at: length_of(example, "element", (at, 0), arrays[at].item())
        for at, example in enumerate(examples)
        if not isinstance(example, torch.Tensor)
    }
    return layouts, lengths
