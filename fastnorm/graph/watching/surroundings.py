"""Finds all that a function can reach besides its array arguments, and guards that it stays as it is.

The search starts from the function and reads its bytecode, so it needs no hook that a debugger or coverage
might want. It follows the variables that the code loads. Of each object that it meets, it follows the
attributes whose names occur in any code that it has met. It may so guard more than a call reads, which at
worst costs a new trace.
"""

from __future__ import annotations

import array
import builtins
import contextvars
import ctypes
import functools
import gc
import importlib.util
import io
import mmap
import operator
import os
import queue
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastnorm.graph.watching.bytecode import ADDING_METHODS, COMPARING_METHODS, Item, Path, reads_of
from fastnorm.graph.watching.guards import Guards
from fastnorm.graph.watching.libraries import PASSIVE, STATE, is_active, is_library
from fastnorm.graph.watching.snapshots import snapshot
from fastnorm.graph.watching.unrepeatable import MAY_READ, Unrepeatable, is_generator, is_suspect, may_draw
from fastnorm.operand.syntax import Operand
from fastnorm.tensor.tensor import Tensor
from fastnorm.tensor.watch import CACHES, CONTAINERS, MISSING, Watched, dict_of, fields_of

_CTYPES = ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union
_CONSTANTS = {
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    type(...),
    object,
    type(np.sum),
}
# They keep what they wrap out of sight, but show it to the garbage collector.
_WRAPPERS: tuple[type, ...] = (
    *(types.MethodType, types.MappingProxyType, types.MethodWrapperType, partial, slice),
    *(property, staticmethod, classmethod, type(functools.cache(len))),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_LOGS = list, set, deque
# Python calls special methods without their being named. These are not called on an object that is in use,
# or only by a comparison, which names them.
_NOT_IMPLIED = {
    *("__init__", "__new__", "__post_init__", "__del__", "__init_subclass__", "__repr__", "__replace__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__annotate__", "__annotate_func__"),
    *COMPARING_METHODS,
}
_CONSTRUCTORS = "__init__", "__new__", "__post_init__"


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


@dataclass
class _Namespace:
    """The attributes of an object, class or module, as they were when it was found."""

    # These attributes have not been followed yet.
    waiting: dict[str, object]
    # Gives a function that reads an attribute afresh.
    reader: Callable[[str], Callable[[], object]]
    # Whether code that reads attributes by computed names may want them all.
    is_open: bool = True
    # The names as they are at any time, if a new one may matter.
    live: Iterable[str] | None = None
    known: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.known = frozenset(self.waiting)


class _WeakDict:
    """The ``__dict__`` of an object that must not be kept alive."""

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)

    def get(self, name: str, default: object) -> object:
        return (dict_of(self._owner()) or {}).get(name, default)

    def __iter__(self) -> Iterable[str]:
        return iter(dict_of(self._owner()) or ())


def _reader_of(entries: Mapping[str, object] | _WeakDict) -> Callable[[str], Callable[[], object]]:
    return lambda name: partial(entries.get, name, MISSING)


class Surroundings:
    """The search. Its results are `guards`, `unrepeatable` and what it knows of Tensors.

    `owner` is an object that the guards must not keep alive.
    """

    def __init__(self, owner: object = None) -> None:
        self.guards, self.unrepeatable = Guards(), Unrepeatable()
        # The Tensors that the code can name, and the Modules, which hold further ones.
        self.tensors: list[Tensor] = []
        self.modules: list[Watched] = []
        # Libraries call these on the user's objects: a Module its `forward`, and ``dict`` a mapping's `keys`.
        self.names = {"forward", "keys"}
        self.makes_tensors = self.reflects = False
        self._owner = owner
        self._added_to: set[str] = set()
        self._seen: dict[object, object] = {}
        self._waiting: list[object] = []
        self._namespaces: list[_Namespace] = []
        self._searched = 0, 0, 0, False

    def add(self, value: object) -> None:
        """Guard whatever can be reached from `value`."""
        if type(value) in _CONSTANTS or id(value) in self._seen:
            return
        self._waiting.append(value)
        while self._waiting:
            while self._waiting:
                found = self._waiting.pop()
                if type(found) not in _CONSTANTS and self._is_new(id(found), found):
                    self._visit(found)
            self._follow_names()

    def finish(self) -> Guards:
        """Add that no attribute appears which the code would find, and return the guards."""
        for space in self._namespaces:
            if space.live is None:
                continue
            if self.reflects and space.is_open:
                self.guards.add(partial((space.known | {"__slotnames__"}).issuperset, space.live))
            elif absent := frozenset(self.names - space.known):
                self.guards.add(partial(absent.isdisjoint, space.live))
        return self.guards

    def _is_new(self, key: object, keep_alive: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = keep_alive
        return is_new

    def _follow_names(self) -> None:
        now = len(self._namespaces), len(self.names), len(self._added_to), self.reflects
        start = self._searched[0] if now[1:] == self._searched[1:] else 0
        self._searched = now
        for space in self._namespaces[start:]:
            for name, value in list(space.waiting.items()):
                if (
                    name in self.names
                    or (name in self._added_to and type(value) not in _LOGS)
                    or (self.reflects and space.is_open and not _is_special(str(name)))
                ):
                    self._follow(space, name)

    def _follow(self, space: _Namespace, name: str) -> None:
        value = space.waiting.pop(name)
        self.guards.add(space.reader(name), value)
        self._waiting.append(value)

    def _read(self, reader: Callable[[], object]) -> None:
        self.guards.add(reader, value := reader())
        self._waiting.append(value)

    def _visit(self, value: object) -> None:
        # Not isinstance, which a proxy or a mock can mislead.
        kind = type(value)
        if kind is np.ufunc:
            # One from np.frompyfunc holds a function.
            self._waiting += [referent for referent in gc.get_referents(value) if callable(referent)]
            return
        if kind not in weakref.ProxyTypes and not self.unrepeatable.may_draw:
            self.unrepeatable.may_draw = _may_draw(value)
        if kind in weakref.ProxyTypes:
            with suppress(ReferenceError, AttributeError):
                self._waiting.append(value.__repr__.__self__)  # type: ignore[attr-defined]
        elif issubclass(kind, Operand | np.dtype | np.number | np.bool_):
            # Tensors report their own reads.
            self.tensors += [value] if isinstance(value, Tensor) else []
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
            self.makes_tensors |= value is Tensor
            self._waiting += [vars(base).get(name) for base in value.__mro__ for name in _CONSTRUCTORS]
            self._note_suspect(value)
        elif isinstance(value, types.BuiltinFunctionType):
            self._note_suspect(value)
            self._waiting += [] if isinstance(value.__self__, types.ModuleType) else [value.__self__]
        elif is_generator(kind):
            self.unrepeatable.add_generator(value)
        else:
            self._visit_object(value)

    def _note_suspect(self, value: object) -> None:
        if is_suspect(value):
            self.unrepeatable.add_suspect()

    def _held(self, value: object) -> object:
        return weakref.proxy(value) if value is self._owner else value

    def _visit_module(self, module: types.ModuleType) -> None:
        entries = vars(module)
        is_users = not is_library(entries.get("__name__"))
        space = _Namespace(dict(entries), _reader_of(entries), is_users, entries if is_users else None)
        self._namespaces.append(space)
        self._note_suspect(module)
        if is_users and "__getattr__" in entries:
            self._follow(space, "__getattr__")

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if is_library(base.__module__) or not self._is_new((id(base), type), base):
                continue
            entries = vars(base)
            self._namespaces.append(space := _Namespace(dict(entries), _reader_of(entries), True, entries))
            space.waiting.pop("_abc_impl", None)
            for name, member in list(space.waiting.items()):
                if _is_special(name) and name not in _NOT_IMPLIED and callable(member):
                    self._follow(space, name)
            self._visit_class(type(base))

    def _visit_function(self, function: types.FunctionType) -> None:
        variables = function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if is_library(variables.get("__name__")):
            self._note_suspect(function)
            # A library's decorator keeps the user's function in an attribute or a cell.
            self._waiting += [vars(function).get("__wrapped__"), vars(function).get("registry")]
            inner = [reached for cell in cells.values() for reached in gc.get_referents(cell)]
            self._waiting += [reached for reached in inner if type(reached) is types.FunctionType]
            self._waiting += [os.environ] if function is os.getenv else []
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._read(partial(getattr, self._held(function), name))
        self._namespaces.append(_Namespace(dict(vars(function)), _reader_of(vars(function))))
        reads = reads_of(function.__code__)
        self.names |= reads.names
        self._added_to |= reads.added_to
        self.unrepeatable.may_draw |= reads.reflects
        self.reflects |= reads.reflects
        for path in reads.paths:
            if path.is_global:
                value = self._entry(variables, path.variable)
                if value is MISSING:
                    value = vars(builtins).get(path.variable)
                    self._waiting += [variables] if path.variable in ("globals", "eval", "exec") else []
            else:
                value = self._cell(cells.get(path.variable))
            self._follow_path(value, path)
        for name, level in reads.imports:
            with suppress(ImportError, TypeError):
                name = importlib.util.resolve_name("." * level + name, variables.get("__package__"))
                self._waiting += [
                    self._entry(sys.modules, reached) for reached in (name, name.partition(".")[0])
                ]

    def _entry(self, entries: Mapping[str, object], key: object) -> object:
        reader = partial(entries.get, key, MISSING)
        value = reader()
        if self._is_new((id(entries), key), entries):
            self.guards.add(reader, value)
        return value

    def _cell(self, cell: types.CellType | None) -> object:
        """None stands for a variable of the function itself, which a function within it reads."""
        if cell is None:
            return MISSING
        try:
            self.guards.add(partial(getattr, cell, "cell_contents"), value := cell.cell_contents)
        except ValueError:
            self.guards.add(partial(cell.__eq__, types.CellType()))
            return MISSING
        return value

    def _follow_path(self, value: object, path: Path) -> None:
        """Modules, dicts and lists are large, so only the entry that the path takes is guarded."""
        steps = list(path.steps)
        while steps:
            step = steps[0]
            if isinstance(step, str) and value is np:
                # NumPy imports np.random and others at their first use.
                getattr(np, step, None)
            if isinstance(step, Item) and type(value) is dict:
                value = self._entry(value, step.key)
            elif isinstance(step, Item) and type(value) is list and step.key in range(len(value)):
                reader = partial(operator.getitem, value, step.key)
                self.guards.add(reader, value := reader())
            elif isinstance(step, str) and type(value) is types.ModuleType and step in vars(value):
                value = self._entry(vars(value), step)
            elif step in ADDING_METHODS and type(value) in _LOGS:
                return
            else:
                break
            del steps[0]
        for step, following in zip(steps, [*steps[1:], None]):
            if isinstance(step, str):
                (self._added_to if following in ADDING_METHODS else self.names).add(step)
        self._waiting.append(value)

    def _visit_object(self, value: object) -> None:
        kind = type(value)
        if isinstance(value, CONTAINERS):
            is_fixed = isinstance(value, tuple | frozenset)
            self._waiting += value if is_fixed else self.guards.add_members(value)
            if kind in CONTAINERS:
                return
        elif isinstance(value, _WRAPPERS):
            # A partial calls a clock from C, where nothing hears it.
            if isinstance(value, partial) and isinstance(value.func, types.BuiltinFunctionType):
                self._refuse(MAY_READ, is_suspect(value.func))
            own = dict_of(value)
            self._waiting += [
                referent
                for referent in gc.get_referents(value)
                if referent is not own and referent is not kind
            ]
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self.reflects = True
        elif isinstance(value, weakref.ref):
            self._waiting.append(value())
        elif isinstance(value, contextvars.ContextVar):
            self._read(partial(_context_value, value))
        elif isinstance(value, Watched):
            self.modules.append(value)
        elif isinstance(value, _CTYPES):
            self.guards.add(lambda: bytes(value), bytes(value))
        elif isinstance(value, queue.SimpleQueue | mmap.mmap):
            self._refuse("can reach a queue or a mapped file")
        elif _is_array(kind):
            self._visit_array(value)
            if is_library(kind.__module__) and not isinstance(value, np.ma.MaskedArray):
                return
        elif hasattr(kind, "__next__") and not isinstance(kind.__next__, types.FunctionType):
            self._refuse("uses an iterator", not isinstance(value, io.IOBase))
        self._note_suspect(value)
        self._visit_class(kind)
        self._visit_attributes(value)

    def _refuse(self, reason: str, applies: bool = True) -> None:
        if applies:
            self.unrepeatable.reason = reason

    def _visit_array(self, value: object) -> None:
        # What cannot be converted cannot have become a constant either.
        with suppress(TypeError, ValueError, RuntimeError):
            if test := snapshot(value):
                self.guards.add(test)
            self._refuse("can reach an array that is too large to compare", test is None)
        if isinstance(value, np.ndarray) and value.dtype == object:
            self._waiting += value.flat

    def _visit_attributes(self, value: object) -> None:
        kind, own = type(value), dict_of(value)
        subject = self._held(value)
        spaces = []
        if isinstance(value, Watched) and own is not None:
            # A Module reports changes of its own, and while it is traced every attribute that is read.
            entries = {name: member for name, member in own.items() if name not in CACHES}
            self._waiting += [member for member in entries.values() if isinstance(member, Watched)]
            spaces.append(_Namespace(entries, _reader_of(own), is_open=False))
        elif own is not None:
            live = _WeakDict(value) if value is self._owner else own
            spaces.append(_Namespace(dict(own), _reader_of(live), True, live))  # type: ignore[arg-type]
            if live is own:
                # Each thread has its own in a threading.local.
                self.guards.add(partial(kind.__getattribute__, value, "__dict__"), own)
            self._waiting.append(own.get("__wrapped__"))
        if slots := {name: member for name, member in fields_of(value).items() if not _is_special(name)}:
            spaces.append(_Namespace(slots, lambda name: partial(getattr, subject, name, MISSING)))
        if not is_library(kind.__module__):
            self.guards.add(partial(getattr, subject, "__class__"), value.__class__)
        elif kind.__module__.partition(".")[0] in PASSIVE - {"types", "argparse"}:
            for space in spaces:
                space.is_open, space.live = False, None
                for name in space.waiting.keys() & STATE.get(kind.__module__.partition(".")[0], ()):
                    self._follow(space, name)
        self._namespaces += spaces
        for space in spaces if is_active(kind) else ():
            for name in list(space.waiting):
                self._follow(space, name)


def _may_draw(value: object) -> bool:
    """The user's Python code is searched, so only what that reaches can draw."""
    kind = type(value)
    if kind is types.FunctionType:
        return is_library(value.__module__) and may_draw(value)
    if issubclass(kind, Watched):
        return kind._draws
    # A new layer draws its weights.
    return (isinstance(value, type) and issubclass(value, Watched)) or may_draw(value)


def _is_array(kind: type) -> bool:
    protocols = "__array__", "__array_interface__"
    return issubclass(kind, bytearray | array.array | memoryview) or any(
        hasattr(kind, name) for name in protocols
    )


def _context_value(variable: contextvars.ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING
