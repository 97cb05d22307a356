"""Defines ``fn.compile``, which chooses for each call between a kept plan, a new trace and the function."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast, overload

import numpy as np

from fastnorm.arrays.arguments import choice, flag
from fastnorm.graph.cache import PlanCache
from fastnorm.graph.call_arguments import CallArguments, is_array_like, is_foreign, without_gaps
from fastnorm.graph.passes.rewrite import rewrite
from fastnorm.graph.rules import IDIOMS
from fastnorm.graph.specialization import Specialization, TracedCall, as_from_a_plan
from fastnorm.graph.stablehlo import module_text
from fastnorm.graph.trace import GradientsNeeded
from fastnorm.graph.uncompiled import MOST_MISSES, Pause, Recording, Trial, marks_stay, may_record
from fastnorm.graph.watching.surroundings import Surroundings
from fastnorm.graph.watching.unrepeatable import DRAWS
from fastnorm.operand.trees import leaves_of, map_leaves
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.precision import PRECISIONS, QUANTIZING, at_precision, demand
from fastnorm.tensor.modes import modes, no_grad
from fastnorm.tensor.tensor import Tensor
from fastnorm.tensor.watch import Watch, Watched, attributes

# An owner stays alive if something that its plans watch refers back to it.
_MOST_OWNERS = 1024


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


_Entry = Specialization | Recording | Trial | Pause


def _bound(function: Callable[..., object], instance: object) -> Callable[..., object]:
    return functools.partial(function, instance)


_Given = ParamSpec("_Given")
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


class Compiled(Generic[_Given, _Result]):
    """The result of :func:`compile`. Call it like the function, from any number of threads."""

    def __init__(self, function: Callable[..., _Result], exact: bool, precision: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._exact, self._precision = function, exact, precision
        self._programs: PlanCache[_Entry] = PlanCache()
        self._by_owner: weakref.WeakKeyDictionary[object, PlanCache[_Entry]] = weakref.WeakKeyDictionary()

    def _cache(self, owner: object) -> PlanCache[_Entry]:
        """Each instance has plans of its own, which go when it does."""
        if isinstance(owner, Watched):
            # A Module's plans refer to it, so only it can hold them without keeping it alive.
            plans = attributes(owner).get("_plans") or attributes(owner).setdefault("_plans", PlanCache())
            return cast("PlanCache[_Entry]", plans)
        if owner not in self._by_owner and len(self._by_owner) >= _MOST_OWNERS:
            self._by_owner.popitem()
        return self._by_owner.get(owner) or self._by_owner.setdefault(owner, PlanCache())

    def _surroundings(self, call: CallArguments) -> Surroundings:
        found = Surroundings(call.owner)
        found.add((self._function, *(leaf for leaf in leaves_of(call.tree) if not is_array_like(leaf))))
        return found

    def _traced(self, call: CallArguments, found: Surroundings, watch: Watch) -> TracedCall:
        with at_precision(self._precision):
            return TracedCall(self._function, call, self._exact, found, watch)

    def _program(self, call: CallArguments, must_trace: bool = True) -> _Entry | _Undecided:
        """The first strides of a kind of call are read in place. All others share a plan, by a copy."""
        program = self._current(call, False, must_trace)
        if isinstance(program, Specialization) and program.strided and not program.takes(call.arrays):
            for number, *_ in program.strided:
                call.arrays[number] = without_gaps(call.arrays[number])
            if not program.takes(call.arrays):
                return self._current(call, True, must_trace)
        return program

    def _current(self, call: CallArguments, copied: bool, must_trace: bool) -> _Entry | _Undecided:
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
                return cache.put(key, Specialization(self._traced(call, found, watch), call, misses + 1))
            except GradientsNeeded:
                trainable = [tensor for reference in watch.trainable if (tensor := reference()) is not None]
                return cache.put(key, Recording(marks_stay(trainable, found.modules)))

    def _as_written(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> _Result:
        with at_precision(self._precision):
            return self._function(*arguments, **keywords)

    def __call__(self, /, *arguments: _Given.args, **keywords: _Given.kwargs) -> _Result:
        if modes.watch is not None:
            # It becomes a part of the trace that calls it.
            return self._as_written(arguments, keywords)
        call, program = CallArguments(arguments, keywords), None
        if not (call.tensors and modes.recording and any(tensor._source for tensor in call.tensors)):
            # Only a trace knows a Pillow image's mode, which its array has lost.
            program = self._program(call, must_trace=call.has_image_mode)
            if isinstance(program, Specialization):
                return program.run(call)
        given = call.tree
        if any(map(is_foreign, leaves_of(given))):
            given = call.with_arrays(lambda leaf, array: array if is_foreign(leaf) else leaf)
        if program is None or isinstance(program, Recording):
            return self._as_written(*given)
        earlier, modes.has_recorded = modes.has_recorded, False
        try:
            result = self._as_written(*given)
        finally:
            has_recorded = modes.has_recorded
            modes.has_recorded |= earlier
        has_recorded |= modes.recording and any(
            isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves_of(result)
        )
        if isinstance(program, _Undecided):
            program.settle(has_recorded)
        if has_recorded:
            return result
        return map_leaves(lambda leaf: as_from_a_plan(leaf, bool(call.tensors)), result)

    def explain(self, /, *arguments: _Given.args, **keywords: _Given.kwargs) -> str:
        """Describe the plan that a call with these arguments runs.

        Parameters
        ----------
        *arguments, **keywords
            The arguments of a call to the function.

        Returns
        -------
        str
            A line for each step, and then a line that starts with ``#`` for each pattern that was not fused.

        Examples
        --------
        >>> normalize = fn.compile(lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5))
        >>> normalize.explain(np.ones((4, 8), np.float32)).split()[0]
        'rms_norm'
        """
        program = self._program(call := CallArguments(arguments, keywords))
        if isinstance(program, Specialization):
            note = f"\n# the plan serves one call only: the function {program.unrepeatable}"
            return program.plan.explain(call.arrays) + (note if program.unrepeatable else "")
        with no_grad():
            return self.explain(*arguments, **keywords)

    def stablehlo(self, /, *arguments: _Given.args, **keywords: _Given.kwargs) -> str:
        """Export the function as a StableHLO module, for the shapes and dtypes of these arguments.

        Parameters
        ----------
        *arguments, **keywords
            The arguments of a call to the function.

        Returns
        -------
        str
            The text of a module whose ``@main`` takes the array arguments in order.

        Examples
        --------
        >>> "stablehlo.tanh" in fn.compile(lambda x: np.tanh(x)).stablehlo(np.ones(4, np.float32))
        True
        """
        with no_grad():
            found = self._surroundings(call := CallArguments(arguments, keywords))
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
    def __get__(self, instance: object, _: type | None = None) -> object:
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        method = _bound(self, instance)
        vars(method).update(
            explain=_bound(self.explain, instance), stablehlo=_bound(self.stablehlo, instance)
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
    """Trace a function or a Module, and run it by a plan of fused kernels. This is also a decorator.

    The function is traced once for each combination of shapes, dtypes and other arguments, and again when
    anything else that it reads has changed. :doc:`compile` has the rules.

    Parameters
    ----------
    function : callable, optional
        A function that uses NumPy and fastnorm, or a Module. Without one, the result is a decorator.
    exact : bool
        Whether the results must have the same bits as without compiling. Less is fused then, and the
        precision cannot be ``"fast"`` or ``"int8"``.
    precision : {"default", "high", "fast", "int8"}
        How much accuracy may be traded for speed; see :doc:`precision`.

    Returns
    -------
    callable
        It is called like `function`, from any number of threads, and has the methods
        :meth:`~fastnorm.graph.compiled.Compiled.explain` and
        :meth:`~fastnorm.graph.compiled.Compiled.stablehlo`.

    Examples
    --------
    >>> @fn.compile
    ... def normalize(x):
    ...     return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    >>> normalize(np.float32([[1, 5]])).round(4)
    array([[-1.,  1.]], dtype=float32)
    """
    exact = flag("compile", "exact", exact)
    choice("compile", "precision", precision, PRECISIONS)
    if exact and precision in QUANTIZING:
        raise ValueError(f"compile: exact=True cannot go with precision {precision!r}")
    if function is None:
        return functools.partial(compile, exact=exact, precision=precision)
    if not callable(function):
        raise TypeError(f"compile: function must be callable, not {type(function).__name__}")
    return Compiled(function, exact, precision)
