"""Whether anything else can see an array's memory.

Every view refers to the array that owns the memory, so reference counts tell. They are read only of
arrays that a holder keeps in an attribute, never of arguments, and are compared with a known case.
"""

import sys
from types import SimpleNamespace
from typing import Protocol

import numpy as np


class _Holder(Protocol):
    _array: np.ndarray


def root(array: np.ndarray) -> object:
    return array if array.base is None else array.base


def _counts(holder: _Holder) -> tuple[int, int]:
    of_base = 0 if holder._array.base is None else sys.getrefcount(holder._array.base)
    return sys.getrefcount(holder._array), of_base


_ALONE = {_counts(SimpleNamespace(_array=np.empty(2))), _counts(SimpleNamespace(_array=np.empty(2)[1:]))}


def is_alone(holder: _Holder) -> bool:
    """Whether only `holder` refers to its ``_array``, and only that array to the memory."""
    return _counts(holder) in _ALONE and holder._array.flags.writeable


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
