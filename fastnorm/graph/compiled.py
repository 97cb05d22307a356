"""``fn.compile``."""

from __future__ import annotations

import enum
import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np

from fastnorm.arrays.arguments import Shape, choice, flag, real_array
from fastnorm.arrays.memory import Order, channels_last, dense_strides, memory_order, order_of
from fastnorm.functional.pillow import mode_of
from fastnorm.graph.cache import PlanCache
from fastnorm.graph.ir import Graph, Value
from fastnorm.graph.passes.deciding import mark_traced
from fastnorm.graph.passes.layouts import follows_a_choice
from fastnorm.graph.passes.rewrite import rewrite
from fastnorm.graph.plan import ExactPlan, Plan
from fastnorm.graph.rules import IDIOMS
from fastnorm.graph.stablehlo import module_text
from fastnorm.graph.trace import GradientsNeeded, Trace, Tracer, kind_of
from fastnorm.graph.uncompiled import MOST_MISSES, Pause, Recording, Trial, marks_stay, may_record
from fastnorm.graph.watching.surroundings import Surroundings
from fastnorm.graph.watching.unrepeatable import DRAWS
from fastnorm.graph.weights import constants
from fastnorm.operand.trees import leaves_of, map_leaves
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.precision import PRECISIONS, at_precision, demand
from fastnorm.tensor._eager import fresh
from fastnorm.tensor.dlpack import imported
from fastnorm.tensor.modes import modes, no_grad
from fastnorm.tensor.tensor import Tensor
from fastnorm.tensor.watch import Watch, Watched, attributes, dict_of, fields_of

# An owner stays alive if something that its plans watch refers back to it.
_MOST_OWNERS = 1024
_ARRAY_PROTOCOLS = "__array__", "__dlpack__", "__array_interface__", "__array_struct__"


def _is_array_like(value: Any) -> bool:
    """Such as another library's tensor. NumPy's scalars never change, and count as numbers."""
    if isinstance(value, None | int | float | str | np.generic | type | Watched):
        return False
    # On the type, since an object's __getattr__ may answer to any name.
    if any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS):
        return True
    with suppress(AttributeError, KeyError):
        return isinstance(interface := value.__array_interface__, dict) and "typestr" in interface
    return False


def _is_foreign(value: Any) -> bool:
    return not isinstance(value, np.ndarray | Tensor) and _is_array_like(value)


def _as_array(value: Any) -> np.ndarray:
    by_dlpack = not hasattr(value, "__array__") or str(getattr(value, "dtype", "")).endswith("bfloat16")
    array = real_array("compile", "an argument", imported(value) if by_dlpack else value)
    return array.astype(array.dtype.newbyteorder("="), copy=not array.flags.aligned)


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape, strides: Shape) -> tuple[Order, tuple[bool, ...]]:
    """The memory order, and which axes are broadcast. Crops of different images have the same."""
    repeats = tuple(length > 1 and not stride for length, stride in zip(shape, strides))
    return memory_order(shape, strides), repeats


def _without_gaps(array: np.ndarray) -> np.ndarray:
    """With strides that follow from the shape, dtype and layout alone."""
    if array.flags.c_contiguous:
        return array
    order = order_of(array)
    dense = np.ascontiguousarray(constants.stored(array).transpose(order)).transpose(np.argsort(order))
    return np.broadcast_to(dense, array.shape)


def _state_key(value: object, depth: int = 4) -> object:
    """Tells apart values that are equal but may give other results, such as 1 and 1.0, or 0.0 and -0.0.

    An object's equality may also leave out attributes. One that is told by its id is kept alive by its plan.
    """
    kind = type(value)
    if isinstance(value, float | np.floating):
        return kind, repr(value)
    if kind in (int, bool, str, bytes, type(None)) or isinstance(value, np.generic | np.dtype | enum.Enum):
        return kind, value
    if not depth or kind.__hash__ in (None, object.__hash__) or isinstance(value, type):
        return id(value)
    if isinstance(value, tuple):
        return kind, *(_state_key(one, depth - 1) for one in value)
    state = {} if isinstance(value, MethodType) else (dict_of(value) or {}) | fields_of(value)
    return kind, value, *((name, _state_key(one, depth - 1)) for name, one in state.items())


class _Call:
    """A call's arrays, and a key for everything about it that a plan depends on.

    Its `owner` is the first argument that is equal only to itself, such as a method's instance.
    """

    __slots__ = ("arrays", "has_image_mode", "key", "owner", "tensors", "tree")

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.tree = arguments, keywords
        self.arrays: list[np.ndarray] = []
        self.tensors: list[Tensor] = []
        self.owner: Any = None
        self.has_image_mode = False
        self.key = tuple(map(self._key, arguments)), self._key(keywords) if keywords else None

    def with_arrays(self, convert: Callable[[Any, np.ndarray], Any]) -> Any:
        """The arguments and keywords, with ``convert(argument, its array)`` for each that is traced."""
        arrays = iter(self.arrays)
        return map_leaves(lambda one: convert(one, next(arrays)) if _is_array_like(one) else one, self.tree)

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
                and value.flags.aligned
            ):
                value = _as_array(value)
            self.arrays.append(value)
            return value.shape, value.dtype, value.flags.c_contiguous or _layout(value.shape, value.strides)
        if isinstance(value, dict):
            return dict, *((name, self._key(one)) for name, one in value.items())
        if isinstance(value, tuple | list):
            return type(value), *map(self._key, value)
        if _is_array_like(value):
            self.has_image_mode |= (mode := mode_of(value)) is not None
            return *self._key(_as_array(value)), mode
        kind = type(value)
        may_own = self.owner is None or self.owner is value
        if may_own and kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
            self.owner = value
            # Plans that are kept outside their owner must not keep it alive.
            return kind, value if isinstance(value, Watched) else None
        try:
            hash(value)
        except TypeError as error:
            raise TypeError(
                f"compile: an argument must be an array or hashable, not {type(value).__name__}"
            ) from error
        return (kind, value) if kind.__hash__ is object.__hash__ else (_state_key(value),)


class _Traced:
    """A function's graph for one kind of call, and what has to stay as it is for that to hold."""

    def __init__(
        self, function: Callable[..., Any], call: _Call, exact: bool, found: Surroundings, watch: Watch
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

    def _slot(self, result: Any) -> Any:
        if not _is_array(result):
            return _checked(result)
        self.returned.append(self.trace.value_of(result))
        return _Slot(len(self.returned) - 1, result, self._gives_tensors)


class _Slot:
    """Stands for an array in a function's result."""

    def __init__(self, number: int, result: Any, is_tensor: bool) -> None:
        self.number, self._is_tensor = number, is_tensor
        self._is_in_c_order = kind_of(result) is np.ndarray and getattr(result, "_is_in_c_order", False)

    def wrap(self, array: np.ndarray) -> Any:
        array = np.asarray(array, order="C" if self._is_in_c_order else None)
        return fresh(array) if self._is_tensor else array if array.ndim else array[()]


def _is_array(value: Any) -> bool:
    return isinstance(value, Tracer | Tensor | np.ndarray)


def _checked(value: Any) -> Any:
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


def _image_order(call: _Call, result: Value) -> Order | None:
    """Images come back in the layout of the first that was given, as they do uncompiled."""
    ndim = result.like.ndim
    if ndim not in (3, 4, 5) or not follows_a_choice(result):
        return None
    given = next((order_of(one) for one in call.arrays if one.ndim == ndim), None)
    return given if given == channels_last(ndim) else tuple(range(ndim))


class _Program:
    """`misses` counts the plans in a row, this one included, that have served only one call."""

    def __init__(self, traced: _Traced, call: _Call, misses: int) -> None:
        trace, self._guards, self._tree = traced.trace, traced.guards, traced.tree
        self.unrepeatable, self.misses = traced.unrepeatable, misses
        self._effects = [(action, len(values)) for action, values in trace.effects]
        trace.graph.finish([*traced.returned, *(value for _, values in trace.effects for value in values)])
        graph, names = trace.graph, [f"arg{number}" for number in range(len(call.arrays))]
        if graph.precision == "fast":
            mark_traced(graph)
        self.plan: Plan | ExactPlan = (
            ExactPlan(graph, names)
            if graph.exact
            else Plan(graph, list(map(_strides, call.arrays)), names, functools.partial(_image_order, call))
        )
        self._returned = len(traced.returned)
        # The call's key fixes the strides of the others, and an exact plan takes any.
        self.strided = [
            (number, one.strides, _strides(one))
            for number, one in enumerate(call.arrays)
            if not (graph.exact or one.flags.c_contiguous)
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

    def run(self, call: _Call) -> Any:
        results, start = self.plan.run(call.arrays), self._returned
        assert results is not None, "the plan was chosen for these shapes, dtypes and strides"
        for action, count in self._effects:
            action(*results[start : start + count])
            start += count
        return map_leaves(
            lambda one: one.wrap(results[one.number]) if isinstance(one, _Slot) else one, self._tree
        )


class _Undecided:
    """Stands for a call that may record gradients, which only running it can tell."""

    def __init__(self, found: Surroundings, misses: int, keep: Callable[[_Entry], object]) -> None:
        self._same_marks = marks_stay(found.tensors, found.modules)
        self._guards, self._misses, self._keep = found.finish(), misses, keep

    def settle(self, has_recorded: bool) -> None:
        same_marks, guards = self._same_marks, self._guards
        self._keep(
            Recording(same_marks)
            if has_recorded
            else Trial(self._misses, lambda: same_marks() and guards.hold())
        )


_Entry = _Program | Recording | Trial | Pause


def _as_from_a_plan(result: Any, gives_tensors: bool) -> Any:
    """A result of the function itself, in the type that a plan gives, and sharing memory with nothing."""
    if not (_is_array(result) or (gives_tensors and isinstance(result, np.generic))):
        return _checked(result)
    array = np.array(result.numpy() if isinstance(result, Tensor) else result)
    return _Slot(0, result, gives_tensors).wrap(array)


_Given = ParamSpec("_Given")
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


class Compiled(Generic[_Given, _Result]):
    """What :func:`compile` returns. Call it like the function, from any number of threads."""

    def __init__(self, function: Callable[..., Any], exact: bool, precision: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._exact, self._precision = function, exact, precision
        self._programs: PlanCache[_Entry] = PlanCache()
        self._by_owner: weakref.WeakKeyDictionary[Any, PlanCache[Any]] = weakref.WeakKeyDictionary()

    def _cache(self, owner: Any) -> PlanCache[Any]:
        """Each instance has plans of its own, which go when it does."""
        if isinstance(owner, Watched):
            # A Module's plans refer to it, so only it can hold them without keeping it alive.
            return attributes(owner).get("_plans") or attributes(owner).setdefault("_plans", PlanCache())
        if owner not in self._by_owner and len(self._by_owner) >= _MOST_OWNERS:
            self._by_owner.popitem()
        return self._by_owner.get(owner) or self._by_owner.setdefault(owner, PlanCache())

    def _surroundings(self, call: _Call) -> Surroundings:
        found = Surroundings(call.owner)
        found.add((self._function, *(one for one in leaves_of(call.tree) if not _is_array_like(one))))
        return found

    def _traced(self, call: _Call, found: Surroundings, watch: Watch) -> _Traced:
        with at_precision(self._precision):
            return _Traced(self._function, call, self._exact, found, watch)

    def _program(self, call: _Call, must_trace: bool = True) -> _Entry | _Undecided:
        """The first strides of a kind of call are read in place. All others share a plan, by a copy."""
        program = self._current(call, False, must_trace)
        if isinstance(program, _Program) and program.strided and not program.takes(call.arrays):
            for number, *_ in program.strided:
                call.arrays[number] = _without_gaps(call.arrays[number])
            if not program.takes(call.arrays):
                return self._current(call, True, must_trace)
        return program

    def _current(self, call: _Call, copied: bool, must_trace: bool) -> _Entry | _Undecided:
        cache = self._programs if call.owner is None else self._cache(call.owner)
        function = self if isinstance(call.owner, Watched) else None
        key = (
            call.key,
            copied,
            modes.recording,
            modes.recording and modes.learning,
            demand.precision,
            function,
        )
        last = cache.get(key)
        if last is not None and not (must_trace and isinstance(last, Pause)) and last.is_current():
            return last
        misses = last.misses if last else 0
        is_cleared = must_trace or (isinstance(last, Trial) and last.still_holds())
        if misses >= MOST_MISSES and not (is_cleared or isinstance(last, Pause)):
            return cache.put(key, Pause(misses))
        with collecting_rarely():
            found = self._surroundings(call)
            # A trace that met a gradient would have to start again, and repeat its side effects.
            if modes.recording and not is_cleared and may_record(found, bool(call.tensors) or modes.learning):
                return _Undecided(found, misses + 1, functools.partial(cache.put, key))
            watch = Watch(found.add)
            try:
                return cache.put(key, _Program(self._traced(call, found, watch), call, misses + 1))
            except GradientsNeeded:
                trainable = [tensor for one in watch.trainable if (tensor := one()) is not None]
                return cache.put(key, Recording(marks_stay(trainable, found.modules)))

    def _as_written(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with at_precision(self._precision):
            return self._function(*arguments, **keywords)

    def __call__(self, /, *arguments: _Given.args, **keywords: _Given.kwargs) -> _Result:
        if modes.watch is not None:
            # It becomes a part of the trace that calls it.
            return self._as_written(arguments, keywords)
        call, program = _Call(arguments, keywords), None
        if not (call.tensors and modes.recording and any(one._source for one in call.tensors)):
            # Only a trace knows a Pillow image's mode, which its array has lost.
            program = self._program(call, must_trace=call.has_image_mode)
            if isinstance(program, _Program):
                return program.run(call)
        if any(map(_is_foreign, leaves_of(call.tree))):
            arguments, keywords = call.with_arrays(lambda one, array: array if _is_foreign(one) else one)
        if program is None or isinstance(program, Recording):
            return self._as_written(arguments, keywords)
        earlier, modes.has_recorded = modes.has_recorded, False
        try:
            result = self._as_written(arguments, keywords)
        finally:
            has_recorded = modes.has_recorded
            modes.has_recorded |= earlier
        has_recorded |= modes.recording and any(
            isinstance(one, Tensor) and one.requires_grad for one in leaves_of(result)
        )
        if isinstance(program, _Undecided):
            program.settle(has_recorded)
        if has_recorded:
            return result
        return map_leaves(lambda one: _as_from_a_plan(one, bool(call.tensors)), result)

    def explain(self, /, *arguments: _Given.args, **keywords: _Given.kwargs) -> str:
        """Describe the plan for these arguments: a line a step, then a ``#`` line for each refused match."""
        program = self._program(call := _Call(arguments, keywords))
        if isinstance(program, _Program):
            note = f"\n# the plan serves one call only: the function {program.unrepeatable}"
            return program.plan.explain(call.arrays) + (note if program.unrepeatable else "")
        with no_grad():
            return self.explain(*arguments, **keywords)

    def stablehlo(self, /, *arguments: _Given.args, **keywords: _Given.kwargs) -> str:
        """Return a StableHLO module whose ``@main`` takes the array arguments in order."""
        with no_grad():
            found = self._surroundings(call := _Call(arguments, keywords))
            traced = self._traced(call, found, Watch(found.add))
        if traced.unrepeatable == DRAWS:
            raise TypeError(f"compile: the function {DRAWS}, which StableHLO would keep as constants")
        traced.trace.graph.finish(traced.returned)
        rewrite(traced.trace, IDIOMS)
        return module_text(traced.trace.graph)

    @overload
    def __get__(self, instance: None, _: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Compiled[Concatenate[Any, _Rest], _Result], instance: object, _: type | None = None
    ) -> Compiled[_Rest, _Result]: ...
    def __get__(self, instance: Any, _: type | None = None) -> Any:
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        method: Any = functools.partial(self, instance)
        method.explain, method.stablehlo = (
            functools.partial(one, instance) for one in (self.explain, self.stablehlo)
        )
        return method

    def __reduce__(self) -> str | tuple[object, ...]:
        # A decorated function or method is found under its name; any other is compiled again.
        name, found = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        again = functools.partial(compile, precision=self._precision)
        return name if found is self else (again, (self._function, self._exact))


class _OnAnyArray(Protocol):
    """A generic function, as fastnorm's own are. mypy cannot carry its type variable into a Compiled."""

    def __call__(self, x: np.ndarray | Tensor | list[float], /, *more: Any, **named: Any) -> object: ...


class _Decorator(Protocol):
    def __call__(self, function: Callable[_Given, _Result]) -> Compiled[_Given, _Result]: ...


@overload
def compile(  # type: ignore[overload-overlap]
    function: Callable[_Given, _Result], exact: bool = False, *, precision: str = "default"
) -> Compiled[_Given, _Result]: ...
@overload
def compile(
    function: _OnAnyArray, exact: bool = False, *, precision: str = "default"
) -> Compiled[..., Any]: ...
@overload
def compile(function: None = None, exact: bool = False, *, precision: str = "default") -> _Decorator: ...
def compile(
    function: Callable[..., object] | None = None, exact: bool = False, *, precision: str = "default"
) -> object:
    """Trace a function or Module, and run it by a plan of fused kernels. This is also a decorator.

    The function may use NumPy and fastnorm. It is traced once for each combination of shapes, dtypes and
    other arguments. It is traced again when anything else that it reads has changed.
    With `exact`, the results have the same bits as without compiling. `precision` is ``"high"``,
    ``"default"`` or ``"fast"``, for all its products and convolutions; see :doc:`accuracy`.

    Examples
    --------
    >>> @fn.compile
    ... def normalize(x):
    ...     return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    >>> normalize.explain(np.ones((4, 8), np.float32)).split()[0]
    'layer_norm'
    """
    exact = flag("compile", "exact", exact)
    choice("compile", "precision", precision, PRECISIONS)
    if exact and precision == "fast":
        raise ValueError("compile: exact=True cannot go with precision 'fast'")
    if function is None:
        return functools.partial(compile, exact=exact, precision=precision)
    if not callable(function):
        raise TypeError(f"compile: function must be callable, not {type(function).__name__}")
    return Compiled(function, exact, precision)
