"""Finds what a function's code may read, without running it."""

import dis
import functools
import re
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

# Calling one of these on a list, set or deque reads nothing of it.
ADDING_METHODS = frozenset({"append", "appendleft", "extend", "add"})
# A comparison, or a test for membership, may call any of these.
COMPARING_METHODS = "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__"

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_PADDING = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "NOT_TAKEN"}
# These read attributes whose names the code does not show.
_REFLECTION = {
    *("getattr", "hasattr", "vars", "dir", "eval", "exec", "__dict__", "__getattribute__", "__getattr__"),
    *("attrgetter", "methodcaller", "getmembers", "asdict", "astuple", "deepcopy", "dumps"),
}


class Item(NamedTuple):
    """A subscript by a constant."""

    key: object


class Path(NamedTuple):
    """A variable, and the attributes and items that are at once taken of it, as in ``config.sizes["k"]``."""

    is_global: bool
    variable: str
    steps: tuple[str | Item, ...]


@dataclass
class Reads:
    paths: set[Path] = field(default_factory=set)
    # Attributes that are read of objects which no path leads to, such as ``self``.
    names: set[str] = field(default_factory=set)
    # The same, where the attribute is only added to, as in ``self.log.append(x)``.
    added_to: set[str] = field(default_factory=set)
    # Each is a module's name, and the number of dots before it.
    imports: set[tuple[str, int]] = field(default_factory=set)
    reflects: bool = False


def _steps(code: list[dis.Instruction], place: int) -> tuple[tuple[str | Item, ...], int]:
    """Return the steps that start at `place`, and the place after them."""
    steps: list[str | Item] = []
    while place + 1 < len(code):
        current, following = code[place : place + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        # After a branch, as in ``(a if c else b).k``, the step may be taken of something else too.
        if current.is_jump_target:
            break
        if current.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(current.argval)
            place += 1
        elif current.opname in _CONSTANT_LOADS and is_subscript and isinstance(current.argval, str | int):
            if following.is_jump_target:
                break
            steps.append(Item(current.argval))
            place += 2
        else:
            break
    return tuple(steps), place


def _spelled_name(code: list[dis.Instruction], place: int) -> str | None:
    """Return the name in ``getattr(a.b, "name")``, with or without a default, whose `a` is at `place`."""
    _, place = _steps(code, place + 1)
    rest = code[place : place + 3]
    if len(rest) < 3 or rest[0].opname != "LOAD_CONST" or not isinstance(rest[0].argval, str):
        return None
    is_call = [current.opname in ("PRECALL", "CALL") for current in rest]
    has_default = rest[1].opname.startswith("LOAD_") and rest[1].opname not in _ATTRIBUTE_LOADS and is_call[2]
    return rest[0].argval if is_call[1] or has_default else None


def _gather(source: CodeType, reads: Reads) -> None:
    code = [
        current
        for current in dis.get_instructions(source)
        if current.opname not in _PADDING or current.is_jump_target
    ]
    place = 0
    while place < len(code):
        current, place = code[place], place + 1
        if current.opname in _GLOBAL_LOADS | _CELL_LOADS:
            steps, place = _steps(code, place)
            reads.paths.add(Path(current.opname in _GLOBAL_LOADS, current.argval, steps))
            if current.argval in ("getattr", "hasattr") and (name := _spelled_name(code, place)):
                reads.names.add(name)
            else:
                reads.reflects |= not _REFLECTION.isdisjoint((current.argval, *steps))
        elif current.opname in _ATTRIBUTE_LOADS:
            following = code[place]
            adds = following.opname in _ATTRIBUTE_LOADS and following.argval in ADDING_METHODS
            (reads.added_to if adds else reads.names).add(current.argval)
            reads.reflects |= current.argval in _REFLECTION
        elif current.opname == "IMPORT_NAME":
            reads.imports.add((current.argval, code[place - 3].argval))
        elif current.opname == "MATCH_CLASS":
            reads.reflects = True
        elif current.opname in ("COMPARE_OP", "CONTAINS_OP"):
            reads.names.update(COMPARING_METHODS)
    for constant in source.co_consts:
        if isinstance(constant, CodeType):
            _gather(constant, reads)
        elif isinstance(constant, str):
            # A format string reads attributes too, as in ``"{0.gain}".format(settings)``.
            for replacement in re.findall(r"\{[^{}]*\}", constant):
                reads.names.update(re.findall(r"\.(\w+)", replacement))


@functools.lru_cache(4096)
def reads_of(code: CodeType) -> Reads:
    """Return the code's reads, with those of the functions, classes and comprehensions within it."""
    _gather(code, reads := Reads())
    return reads
