"""Traces a function for one kind of call, and runs the plan in the function's place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import Order, channels_last, dense_strides, order_of
from fastnorm.functional.pillow import mode_of
from fastnorm.graph.call_arguments import CallArguments
from fastnorm.graph.ir import Graph, Value
from fastnorm.graph.passes.deciding import mark_traced
from fastnorm.graph.passes.layouts import follows_a_choice
from fastnorm.graph.plan import ExactPlan, Plan
from fastnorm.graph.trace import Trace, Tracer, kind_of
from fastnorm.graph.watching.surroundings import Surroundings
from fastnorm.operand.trees import map_leaves
from fastnorm.runtime.precision import QUANTIZING
from fastnorm.tensor._eager import fresh
from fastnorm.tensor.tensor import Tensor
from fastnorm.tensor.watch import Watch


class TracedCall:
    """A function's graph for one kind of call, and what has to stay as it is for that to hold."""

    def __init__(
        self,
        function: Callable[..., object],
        call: CallArguments,
        exact: bool,
        found: Surroundings,
        watch: Watch,
    ) -> None:
        self.trace = Trace(Graph(exact))
        self.returned: list[Value] = []
        self._gives_tensors = bool(call.tensors)
        arguments, keywords = call.with_arrays(self._input)
        with watch.reading(), found.unrepeatable.tracing():
            self.tree = map_leaves(self._slot, function(*arguments, **keywords))
        self.guards, self.unrepeatable = found.finish(), found.unrepeatable.reason
        self.guards.add(watch.unchanged)

    def _input(self, argument: object, array: np.ndarray) -> Tracer:
        traced = self.trace.input(array, kind_of(argument))
        self.trace.image_modes[traced.value] = mode_of(argument)
        return traced

    def _slot(self, result: object) -> object:
        if not _is_array(result):
            return _checked(result)
        self.returned.append(self.trace.value_of(result))
        return _Slot(len(self.returned) - 1, result, self._gives_tensors)


class _Slot:
    """Stands for an array in a function's result."""

    def __init__(self, number: int, result: object, is_tensor: bool) -> None:
        self.number, self._is_tensor = number, is_tensor
        self._is_in_c_order = kind_of(result) is np.ndarray and getattr(result, "_is_in_c_order", False)

    def wrap(self, array: np.ndarray) -> object:
        array = np.asarray(array, order="C" if self._is_in_c_order else None)
        return fresh(array) if self._is_tensor else array if array.ndim else array[()]


def _is_array(value: object) -> bool:
    return isinstance(value, Tracer | Tensor | np.ndarray)


def _checked(value: object) -> object:
    if not isinstance(value, None | bool | int | float | str | bytes | np.generic | np.dtype):
        raise TypeError(
            f"compile: a result must be made of arrays, numbers, tuples, lists and dicts, "
            f"not {type(value).__name__}"
        )
    return value


def _strides(array: np.ndarray) -> Shape:
    if array.flags.c_contiguous:
        return dense_strides(array.shape, array.itemsize)
    return tuple(stride * (length > 1) for length, stride in zip(array.shape, array.strides))


def _image_order(call: CallArguments, result: Value) -> Order | None:
    """Images come back in the layout of the first that was given, as they do uncompiled."""
    ndim = result.like.ndim
    if ndim not in (3, 4, 5) or not follows_a_choice(result):
        return None
    given = next((order_of(array) for array in call.arrays if array.ndim == ndim), None)
    return given if given == channels_last(ndim) else tuple(range(ndim))


class Specialization:
    """`misses` counts the plans in a row, this one included, that have served only one call."""

    def __init__(self, traced: TracedCall, call: CallArguments, misses: int) -> None:
        trace, self._guards, self._tree = traced.trace, traced.guards, traced.tree
        self.unrepeatable, self.misses = traced.unrepeatable, misses
        self._effects = [(action, len(values)) for action, values in trace.effects]
        trace.graph.finish([*traced.returned, *(value for _, values in trace.effects for value in values)])
        graph, names = trace.graph, [f"arg{number}" for number in range(len(call.arrays))]
        if graph.precision in QUANTIZING:
            mark_traced(graph)
        self.plan: Plan | ExactPlan = (
            ExactPlan(graph, names)
            if graph.exact
            else Plan(graph, list(map(_strides, call.arrays)), names, functools.partial(_image_order, call))
        )
        self._returned = len(traced.returned)
        # The call's key fixes the strides of the others, and an exact plan takes any.
        self.strided = [
            (number, array.strides, _strides(array))
            for number, array in enumerate(call.arrays)
            if not (graph.exact or array.flags.c_contiguous)
        ]

    def is_current(self) -> bool:
        if self.unrepeatable or not self._guards.hold():
            return False
        self.misses = 0
        return True

    def takes(self, arrays: list[np.ndarray]) -> bool:
        return all(
            arrays[number].strides == given or _strides(arrays[number]) == planned
            for number, given, planned in self.strided
        )

    def run(self, call: CallArguments) -> Any:
        results, start = self.plan.run(call.arrays), self._returned
        assert results is not None, "the plan was chosen for these shapes, dtypes and strides"
        for action, count in self._effects:
            action(*results[start : start + count])
            start += count
        return map_leaves(
            lambda leaf: leaf.wrap(results[leaf.number]) if isinstance(leaf, _Slot) else leaf, self._tree
        )


def as_from_a_plan(result: object, gives_tensors: bool) -> object:
    """Return a copy of the function's own result, in the type that a plan gives."""
    if not (_is_array(result) or (gives_tensors and isinstance(result, np.generic))):
        return _checked(result)
    array = np.array(result.numpy() if isinstance(result, Tensor) else result)
    return _Slot(0, result, gives_tensors).wrap(array)
