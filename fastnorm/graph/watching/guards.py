"""Checks, quick enough for every call, that what a function may read is as it was."""

import ctypes
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

import numpy as np

from fastnorm.graph.trace import Tracer
from fastnorm.tensor.watch import holds, members_of

_NUMBERS_AND_TEXT = int, float, complex, str, bytes, np.number, np.bool_
# Smaller dicts may be an object's attributes, which Python writes without raising their version.
_SMALL_DICT = 64


def _version_of(entries: object) -> ctypes.c_uint64:
    """Return the number that CPython changes at each write to a dict (PEP 509). It lies after the length."""
    return ctypes.c_uint64.from_address(id(entries) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t))


def _dicts_have_versions() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14):
        return False
    entries = {"key": 0}
    before = _version_of(entries).value
    entries["key"] = 1
    return _version_of(entries).value != before


def _holds_by_version(entries: Collection[object], members: list[object]) -> Callable[[], bool]:
    """Compare a large dict, such as a vocabulary, only after it was written to."""
    version, checked = _version_of(entries), None

    def test() -> bool:
        nonlocal checked
        if (now := version.value) != checked:
            if not holds(entries, members):
                return False
            checked = now
        return True

    return test


def _is_same(now: object, before: object) -> bool:
    """An equal number is as good as the same one. Unlike ==, repr tells -0.0 from 0.0."""
    if now is before or type(now) is not type(before):
        return now is before
    if type(now) is tuple and type(before) is tuple:
        return len(now) == len(before) and all(map(_is_same, now, before))
    if isinstance(now, Tracer) and isinstance(before, Tracer):
        # As after ``self.hidden = x @ w``. A trace that had used the old one's elements would have failed.
        return (now.shape, now.dtype) == (before.shape, before.dtype)
    return isinstance(now, _NUMBERS_AND_TEXT) and bool(now == before) and repr(now) == repr(before)


class Guards:
    def __init__(self) -> None:
        # Two columns, so that one loop in C can compare them.
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []

    def add(self, reader: Callable[[], object], value: object = True) -> None:
        """Require that `reader` goes on giving `value`."""
        self._readers.append(reader)
        self._values.append(value)

    def add_members(self, container: Collection[object]) -> list[object]:
        members = members_of(container)
        is_large_dict = type(container) in (dict, defaultdict, Counter) and len(container) > _SMALL_DICT
        if is_large_dict and _dicts_have_versions():
            self.add(_holds_by_version(container, members))
        else:
            self.add(lambda: holds(container, members))
        return members

    def hold(self) -> bool:
        try:
            return all(map(operator.is_, map(operator.call, self._readers), self._values)) or all(
                map(_is_same, map(operator.call, self._readers), self._values)
            )
        except Exception:
            # What can no longer be read, such as a variable that was deleted, has changed.
            return False
