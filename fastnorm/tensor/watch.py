"""What a trace read of Tensors and Modules, all of which has to stay as it is for its plan to hold."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnorm._platform.forks import fork_safe_lock
from fastnorm.operand.syntax import Operand
from fastnorm.tensor.modes import modes, setting

if TYPE_CHECKING:
    from fastnorm.tensor.tensor import Tensor

MISSING = object()
# Attributes of a Module that are no part of its state.
CACHES = frozenset({"_version", "_prepared", "_plans"})
# How many plain objects deep a Module is searched for traced values. A logger leads to half of the process.
_DEEPEST_OBJECT = 2
CONTAINERS = dict, list, set, frozenset, deque, tuple
_watches: set[Watch] = set()
_lock = fork_safe_lock()


class Watched:
    """Reports the reads of its attributes, but only while some thread traces: the hook is slow."""

    # Replaced at every change.
    _version: object = None
    # Whether a call may draw from NumPy's global generator.
    _draws = False

    def _records_from_arrays(self) -> bool:
        """Whether it records gradients even for an input that is no Tensor."""
        return False


# These hold no traced value, or refuse one themselves.
_OPAQUE = (
    *(type(None), int, float, str, bytes, np.generic, np.dtype),
    *(Watched, Operand),
    *(ModuleType, FunctionType, BuiltinFunctionType, np.ufunc),
)


def attributes(subject: object) -> dict[str, object]:
    """``vars``, without counting as a read of them all."""
    return object.__getattribute__(subject, "__dict__")


def _reporting_read(subject: Watched, name: str) -> object:
    # Before the read, so that a change by another thread in between makes the plan stale.
    if modes.watch is not None:
        modes.watch.add_attribute(subject, name)
    return super(Watched, subject).__getattribute__(name)


def _reporting_write(subject: Watched, name: str, value: object) -> None:
    if modes.watch is not None:
        modes.watch.add_write(subject, name)
    super(Watched, subject).__setattr__(name, value)


def _package(kind: type) -> str:
    return str(getattr(kind, "__module__", "builtins")).partition(".")[0]


def _wrapped(value: object) -> list[object] | None:
    """What a wrapper passes its calls on to. None for any other object."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if _package(type(value)) == "fastnorm":
        # All else in a compiled function or a prepared layer is a cache.
        return [getattr(value, "__wrapped__", None)]
    return None


def dict_of(value: object) -> dict[str, object] | None:
    # Not by getattr, since a __getattr__ may answer to any name.
    kind: Any = type(value)
    with suppress(AttributeError):
        found = kind.__getattribute__(value, "__dict__")
        return found if isinstance(found, dict) else None
    return None


def fields_of(value: object) -> dict[str, object]:
    """The attributes that lie in no dict that can be written: a class's own, or an object's slots."""
    if isinstance(value, type):
        return dict(vars(value))
    found = {}
    for kind in type(value).__mro__:
        for name, slot in list(vars(kind).items()) if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                found[name] = MISSING
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _put_back(owner: object, name: str, value: object) -> None:
    base: Any = type if isinstance(owner, type) else object
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def is_traced(value: object) -> bool:
    """Whether it is a traced value, or holds one at any depth."""
    waiting, seen = [value], {}
    while waiting:
        item = waiting.pop()
        if isinstance(item, Operand) and item._priority > 0:
            return True
        if isinstance(item, (*_OPAQUE, type)) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, CONTAINERS):
            waiting += members_of(item)
        waiting += _wrapped(item) or [dict_of(item), *fields_of(item).values()]
    return False


def refusal_to_keep(where: str) -> TypeError:
    return TypeError(f"compile: {where} cannot keep a traced value; return it, and store it after the call")


def members_of(container: Collection[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def holds(container: Collection[object], members: list[object]) -> bool:
    now = members_of(container)
    return len(now) == len(members) and all(map(operator.is_, now, members))


def _refill(container: Any, members: list[object]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(members)


class Watch:
    """`follow` is given each attribute and borrowed array that is read, to guard what lies within it."""

    def __init__(self, follow: Callable[[object], None]) -> None:
        self._follow: Callable[[object], None] | None = follow
        # Three columns, so that one loop in C can compare them.
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        # Only for the length of the trace.
        self._containers: list[tuple[Any, list[object], str]] = []
        self._seen: dict[tuple[int, str | None], object] = {}
        self._depths: dict[int, int] = {}
        self._fields: list[tuple[object, dict[str, object], str]] = []
        self._writes: list[tuple[Watched, str, object]] = []
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.trainable: list[weakref.ref[Tensor]] = []

    def _is_new(self, subject: object, name: str | None = None) -> bool:
        new = (id(subject), name) not in self._seen
        self._seen[id(subject), name] = subject
        return new

    def add(self, owner: object, name: str, value: object) -> None:
        if self._is_new(owner, name):
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(value)

    def made(self, tensor: Tensor) -> None:
        """A Tensor that the trace itself made matters only if it outlives the trace."""
        self._made[id(tensor)] = tensor

    def add_tensor(self, tensor: Tensor) -> None:
        if id(tensor) in self._made or not self._is_new(tensor):
            return
        # Holding a Tensor's array makes it shared, so any write gives the Tensor another.
        self.add(tensor, "_array", tensor._array)
        self.add(tensor, "_source", tensor._source)
        if tensor._source is not None:
            self.trainable.append(weakref.ref(tensor))
        if not tensor._owned:
            self._pass_on(tensor._array)

    def _pass_on(self, value: object) -> None:
        if self._follow:
            # What the search itself reads is no part of the trace.
            with setting("watch", None):
                self._follow(value)

    def add_write(self, module: Watched, name: str) -> None:
        """An object may be stored first, and be given a traced value afterwards."""
        self._writes.append((module, name, attributes(module).get(name, MISSING)))

    def add_attribute(self, module: Watched, name: str) -> None:
        own, kind = attributes(module), type(module)
        self.add(module, "_version", own.get("_version"))
        if self._is_new(module, "__self__"):
            self._pass_on(module)
        # Nothing reports a read of type(self).name.
        self._add_contents(kind, kind.__name__, -1)
        for item in list(own) if name == "__dict__" else [name]:
            if item in CACHES or not self._is_new(module, f".{item}"):
                continue
            found = getattr(kind, item, MISSING)
            # A property reports what it reads, and a class method is another object at each read.
            if item in own and not hasattr(found, "__set__"):
                self.add(module, item, own[item])
            elif found is getattr(kind, item, MISSING):
                self.add(kind, item, found)
            self._add_contents(own.get(item, found), f"{kind.__name__}.{item}")
            self._pass_on(own.get(item, found))

    def _add_contents(self, value: object, where: str, depth: int = 0) -> None:
        """Note the places within an attribute where the trace might leave a traced value."""
        # What was first reached near the limit is followed further when a shorter way turns up.
        if isinstance(value, _OPAQUE) or self._depths.get(id(value), depth + 1) <= depth:
            return
        self._depths[id(value)], is_new = depth, self._is_new(value)
        if isinstance(value, CONTAINERS):
            members = members_of(value)
            if is_new and not isinstance(value, tuple | frozenset):
                self._containers.append((value, members, where))
            for item in members:
                self._add_contents(item, where, depth)
        if isinstance(value, type):
            if depth < _DEEPEST_OBJECT:
                self._add_class(value, where, depth + 1)
        elif wrapped := _wrapped(value):
            for item in wrapped:
                self._add_contents(item, where, depth)
        elif depth < _DEEPEST_OBJECT and type(value) not in CONTAINERS:
            self._add_contents(dict_of(value), where, depth + 1)
            self._add_contents(type(value), where, depth)
            for item in self._note_fields(value, where).values():
                self._add_contents(item, where, depth + 1)

    def _add_class(self, kind: type, where: str, depth: int) -> None:
        """Add the class's data, inherited or not, without methods and Python's own entries."""
        for base in kind.__mro__:
            if _package(base) == "fastnorm" or _package(base) in sys.stdlib_module_names:
                continue
            for name, item in self._note_fields(base, where).items():
                if not (
                    hasattr(type(item), "__get__") or name[:1] == name[-1:] == "_" or name == "_abc_impl"
                ):
                    self._add_contents(item, where, depth)

    def _note_fields(self, owner: object, where: str) -> dict[str, object]:
        fields = fields_of(owner)
        if fields and self._is_new(owner, "__slots__"):
            self._fields.append((owner, fields, where))
        return fields

    def unchanged(self) -> bool:
        now = map(getattr, self._owners, self._names, itertools.repeat(MISSING))
        return all(map(operator.is_, now, self._values))

    def _take_back_traced(self) -> str | None:
        """Restore whatever was left with a traced value, and name one."""
        found = None
        # Those that hold one directly come first, which may leave those around them clean.
        for holds_one in (lambda item: isinstance(item, Operand) and is_traced(item), is_traced):
            for owner, fields, where in reversed(self._fields):
                for name, now in fields_of(owner).items():
                    if now is not fields.get(name, MISSING) and holds_one(now):
                        _put_back(owner, name, fields.get(name, MISSING))
                        found = where
            for container, members, where in reversed(self._containers):
                if not holds(container, members) and any(map(holds_one, members_of(container))):
                    _refill(container, members)
                    found = where
        for module, name, before in reversed(self._writes):
            if is_traced(attributes(module).get(name)):
                _put_back(module, name, before)
                found = f"{type(module).__name__}.{name}"
        return found

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Watch what this thread reads."""
        with _lock:
            if not _watches:
                Watched.__getattribute__ = _reporting_read  # type: ignore[method-assign,assignment]
                Watched.__setattr__ = _reporting_write  # type: ignore[method-assign,assignment]
            _watches.add(self)
        try:
            with setting("watch", self):
                yield
        finally:
            with _lock:
                _watches.remove(self)
                if not _watches:
                    del Watched.__getattribute__, Watched.__setattr__
            keeper = self._take_back_traced()
        if keeper:
            raise refusal_to_keep(keeper)
        while self._made:
            self.add_tensor(self._made.popitem()[1])
        for notes in (self._seen, self._depths, self._containers, self._fields, self._writes):
            notes.clear()
        self._follow = None
