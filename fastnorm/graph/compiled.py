"""``fn.compile``."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnorm.graph import constants
from fastnorm.graph.cache import PlanCache
from fastnorm.graph.plan import Plan
from fastnorm.graph.rewrite import rewrite
from fastnorm.graph.rules import IDIOMS
from fastnorm.graph.stablehlo import module_text
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.operators.trees import leaves_of, map_leaves
from fastnorm.arrays.arguments import flag, is_real, real_array
from fastnorm.arrays.memory import memory_order
from fastnorm.tensor.modes import Watch, modes, setting
from fastnorm.tensor.tensor import Tensor, fresh


class _Call:
    """A call's arrays, and a key for everything about it that a plan depends on."""

    __slots__ = ("arrays", "key", "tensors", "tree")

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.tree = arguments, keywords
        self.arrays: list[np.ndarray] = []
        self.tensors: list[Tensor] = []
        self.key = tuple(map(self._key, arguments)), self._key(keywords) if keywords else None

    def _key(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor, self._key(value._array)
        if isinstance(value, np.ndarray):
            if not (
                type(value) is np.ndarray
                and value.dtype.kind == "f"
                and value.dtype.isnative
                and value.itemsize <= 8
            ):
                value = real_array("compile", "an argument", value)
                value = value.astype(value.dtype.newbyteorder("="), copy=False)
            self.arrays.append(value)
            return (
                value.shape,
                value.dtype,
                value.flags.c_contiguous or memory_order(value.shape, value.strides),
            )
        if isinstance(value, dict):
            return dict, *((name, self._key(one)) for name, one in value.items())
        if isinstance(value, tuple | list):
            return type(value), *map(self._key, value)
        try:
            hash(value)
        except TypeError as error:
            raise TypeError(
                f"compile: an argument must be an array or hashable, not {type(value).__name__}"
            ) from error
        # NaN is not equal to itself, and -0.0 is equal to 0.0.
        return type(value), repr(value) if isinstance(value, float | np.floating) else value


class _Traced:
    """A function's graph for one kind of call, and what has to stay as it is for the graph to hold."""

    def __init__(self, function: Callable[..., Any], call: _Call, exact: bool) -> None:
        self.trace, self.watch = Trace(exact), Watch()
        arrays = iter(call.arrays)

        def traced(one: Any) -> Any:
            kind = Tensor if isinstance(one, Tensor) else np.ndarray
            return self.trace.input(next(arrays), kind) if isinstance(one, kind) else one

        arguments, keywords = map_leaves(traced, call.tree)
        with setting("watch", self.watch), setting("recording", False):
            result = function(*arguments, **keywords)
            returned = [one for one in leaves_of(result) if _is_array(one)]
            self.returned = [self.trace.value_of(one) for one in returned]
        numbers = iter(range(len(returned)))
        self.tree = map_leaves(lambda one: _Slot(next(numbers)) if _is_array(one) else _checked(one), result)


class _Slot:
    """Stands for an array in a function's result."""

    def __init__(self, number: int) -> None:
        self.number = number


def _is_array(value: Any) -> bool:
    return isinstance(value, Tracer | Tensor | np.ndarray)


def _checked(value: Any) -> Any:
    if not isinstance(value, None | bool | int | float | str | bytes | np.generic | np.dtype):
        raise TypeError(
            f"compile: a result must be made of arrays, numbers, tuples, lists and dicts, "
            f"not {type(value).__name__}"
        )
    return value


class _Program:
    def __init__(self, traced: _Traced, call: _Call) -> None:
        trace, self.watch, self._tree = traced.trace, traced.watch, traced.tree
        self._effects = [(action, len(values)) for action, values in trace.effects]
        trace.graph.finish([*traced.returned, *(value for _, values in trace.effects for value in values)])
        orders = [memory_order(array.shape, array.strides) for array in call.arrays]
        self.plan = Plan(trace, orders, [f"arg{number}" for number in range(len(orders))])
        self._returned = len(traced.returned)
        # A Module's plain arrays can be written to without its knowing.
        arrays = [
            one
            for subject in self.watch.subjects()
            for one in leaves_of(getattr(subject, "_plain_state", dict)())
        ]
        self._snapshots = [
            (one, constants.interned(one, private=False))
            for one in arrays
            if isinstance(one, np.ndarray) and is_real(one.dtype)
        ]

    def is_current(self) -> bool:
        return self.watch.unchanged() and all(constants.same_bits(*pair) for pair in self._snapshots)

    def run(self, call: _Call) -> Any:
        results, start = self.plan.run(call.arrays), self._returned
        for action, count in self._effects:
            action(*results[start : start + count])
            start += count
        wrap = fresh if call.tensors else lambda array: array if array.ndim else array[()]
        return map_leaves(
            lambda one: wrap(results[one.number]) if isinstance(one, _Slot) else one, self._tree
        )


class Compiled:
    """What :func:`compile` returns. Call it like the function, from any number of threads."""

    def __init__(self, function: Callable[..., Any], exact: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._exact = function, exact
        self._programs: PlanCache[_Program] = PlanCache()

    def _program(self, call: _Call) -> _Program:
        program = self._programs.get(call.key)
        if program is None or not program.is_current():
            program = self._programs.put(call.key, _Program(_Traced(self._function, call, self._exact), call))
        return program

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if modes.watch is None:
            call = _Call(arguments, keywords)
            records = call.tensors and modes.recording
            if not (records and any(tensor.requires_grad for tensor in call.tensors)):
                known = self._programs.get(call.key) if records else None
                # Weights that are being trained change at every step, and are not worth a plan.
                program = known if known and known.watch.wants_gradients() else self._program(call)
                if not (records and program.watch.wants_gradients()):
                    return program.run(call)
        # Inside another trace, or for gradients, the function runs as it is.
        return self._function(*arguments, **keywords)

    def explain(self, /, *arguments: Any, **keywords: Any) -> str:
        """Describe the plan for these arguments: a line a step, then a ``#`` line for each refused match."""
        return self._program(_Call(arguments, keywords)).plan.explain()

    def stablehlo(self, /, *arguments: Any, **keywords: Any) -> str:
        """Return a StableHLO module whose ``@main`` takes the array arguments in order."""
        traced = _Traced(self._function, _Call(arguments, keywords), self._exact)
        traced.trace.graph.finish(traced.returned)
        rewrite(traced.trace, IDIOMS)
        return module_text(traced.trace.graph)

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        method: Any = functools.partial(self, instance)
        method.explain, method.stablehlo = (
            functools.partial(one, instance) for one in (self.explain, self.stablehlo)
        )
        return method

    def __reduce__(self) -> Any:
        # A decorated function is found under its name; any other is compiled again.
        found = getattr(sys.modules.get(self.__module__), getattr(self, "__qualname__", ""), None)
        return self.__qualname__ if found is self else (compile, (self._function, self._exact))


def compile(function: Callable[..., Any] | None = None, exact: bool = False) -> Any:
    """Trace a function or Module, and run it by a plan of fused kernels. This is also a decorator.

    The function may use NumPy and fastnorm. It is traced once for each combination of shapes, dtypes and
    other arguments. Arrays that it reads from elsewhere are copied then, as constants.
    With `exact`, the results have the same bits as without compiling.

    Examples
    --------
    >>> @fn.compile
    ... def normalize(x):
    ...     return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    >>> normalize.explain(np.ones((4, 8), np.float32)).split()[0]
    'layer_norm'
    """
    exact = flag("compile", "exact", exact)
    if function is None:
        return functools.partial(compile, exact=exact)
    if not callable(function):
        raise TypeError(f"compile: function must be callable, not {type(function).__name__}")
    return Compiled(function, exact)


compile.__module__ = "fastnorm"
