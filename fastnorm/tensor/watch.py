"""What a trace read of Tensors and Modules, all of which has to stay as it is for its plan to hold."""

import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np

from fastnorm.operand.syntax import Operand
from fastnorm.tensor.modes import fork_safe_lock, modes, setting

MISSING = object()
# Attributes of a Module that are no part of its state.
CACHES = frozenset({"_version", "_prepared", "_plans"})
# How many plain objects deep a Module's attributes are followed. A logger leads to half of the process.
_DEEPEST_OBJECT = 2
_watches: set["Watch"] = set()
_lock = fork_safe_lock()


class Watched:
    """Reports the reads of its attributes, but only while some thread traces: the hook is slow."""

    # Replaced at every change.
    _version: object = None


def attributes(subject: Any) -> dict[str, Any]:
    """``vars``, without counting as a read of them all."""
    return object.__getattribute__(subject, "__dict__")


def _reporting_read(subject: Watched, name: str) -> Any:
    # Before the read, so that a change by another thread in between makes the plan stale.
    if modes.watch is not None:
        modes.watch.add_attribute(subject, name)
    return super(Watched, subject).__getattribute__(name)


def is_traced(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | deque):
        return any(map(_is_tracer, _reachable(value, set())))
    return _is_tracer(value)


def _is_tracer(value: Any) -> bool:
    return isinstance(value, Operand) and value._priority > 0


def _reachable(value: Any, seen: set[int]) -> Iterator[Any]:
    if not isinstance(value, dict | list | tuple | deque):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for one in _members(value):
            yield from _reachable(one, seen)


def refusal_to_keep(where: str) -> TypeError:
    return TypeError(f"compile: {where} cannot keep a traced value; return it, and store it after the call")


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds(container: Any, members: list[Any]) -> bool:
    now = _members(container)
    return len(now) == len(members) and all(map(operator.is_, now, members))


class Watch:
    """`snapshot` gives a test of whether an array still has the values that it has now."""

    def __init__(self, snapshot: Callable[[Any], Callable[[], bool]]) -> None:
        self._snapshot = snapshot
        # Three columns, so that one loop in C can compare them.
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._containers: list[tuple[Any, list[Any], str]] = []
        self._arrays: list[Callable[[], bool]] = []
        self._seen: dict[Any, Any] = {}
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.trainable: list[weakref.ref[Any]] = []

    def _is_new(self, subject: Any, name: str | None = None) -> bool:
        new = (id(subject), name) not in self._seen
        self._seen[id(subject), name] = subject
        return new

    def add(self, owner: Any, name: str, value: Any) -> None:
        if self._is_new(owner, name):
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(value)

    def made(self, tensor: Any) -> None:
        """A Tensor that the trace itself made matters only if it outlives the trace."""
        self._made[id(tensor)] = tensor

    def add_tensor(self, tensor: Any) -> None:
        if id(tensor) in self._made or not self._is_new(tensor):
            return
        # Holding a Tensor's array makes it shared, so any write gives the Tensor another.
        self.add(tensor, "_array", tensor._array)
        self.add(tensor, "_source", tensor._source)
        if tensor._source is not None:
            self.trainable.append(weakref.ref(tensor))
        if not tensor._owned:
            self._arrays.append(self._snapshot(tensor._array))

    def add_attribute(self, module: Watched, name: str) -> None:
        own, kind = attributes(module), type(module)
        self.add(module, "_version", own.get("_version"))
        for one in list(own) if name == "__dict__" else [name]:
            if one in CACHES:
                continue
            found = getattr(kind, one, MISSING)
            # A property reports what it reads, and a class method is another object at each read.
            if one in own and not hasattr(found, "__set__"):
                self.add(module, one, own[one])
            elif found is getattr(kind, one, MISSING):
                self.add(kind, one, found)
            self._add_contents(own.get(one, found), f"{kind.__name__}.{one}")

    def _add_contents(self, value: Any, where: str, depth: int = 0) -> None:
        """What can change within an attribute, without its Module's knowing."""
        if isinstance(value, Watched | Operand | ModuleType | np.generic | type) or not self._is_new(value):
            return
        if isinstance(value, dict | list | set | deque | tuple):
            members = _members(value)
            if not isinstance(value, tuple):
                self._containers.append((value, members, where))
            for one in members:
                self._add_contents(one, where, depth)
        elif hasattr(type(value), "__array__"):
            # What cannot be converted cannot have become a constant either.
            with suppress(TypeError, ValueError, RuntimeError):
                self._arrays.append(self._snapshot(value))
        elif depth < _DEEPEST_OBJECT and not callable(value):
            self._add_contents(getattr(value, "__dict__", None), where, depth + 1)

    def unchanged(self) -> bool:
        now = map(getattr, self._owners, self._names, itertools.repeat(MISSING))
        return (
            all(map(operator.is_, now, self._values))
            and (not self._containers or all(_holds(*one[:2]) for one in self._containers))
            and all(map(operator.call, self._arrays))
        )

    def _take_back_traced(self) -> str | None:
        """Restore the containers that were left with a traced value, and name one."""
        found = None
        # The innermost first, which may leave those around them clean.
        for container, members, where in reversed(self._containers):
            if not _holds(container, members) and is_traced(container):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(members, members[len(members) // 2 :]))
                else:
                    container.extend(members)
                found = where
        return found

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Watch what this thread reads."""
        with _lock:
            if not _watches:
                Watched.__getattribute__ = _reporting_read  # type: ignore[method-assign,assignment]
            _watches.add(self)
        try:
            with setting("watch", self):
                yield
        finally:
            with _lock:
                _watches.remove(self)
                if not _watches:
                    del Watched.__getattribute__
            keeper = self._take_back_traced()
        if keeper:
            raise refusal_to_keep(keeper)
        while self._made:
            self.add_tensor(self._made.popitem()[1])
        self._seen.clear()
