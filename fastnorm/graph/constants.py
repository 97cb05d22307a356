"""Arrays that never change. Equal ones share memory, so plans for other shapes cost no more weights."""

import math
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fastnorm.operators.base import Operator, Options
from fastnorm.arrays.memory import memory_order

_SAMPLES = 61
_arrays: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()


def stored(array: np.ndarray) -> np.ndarray:
    """Without the repeats of broadcasting."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def interned(array: np.ndarray, *, private: bool) -> np.ndarray:
    """An equal array that nothing writes to. A `private` one can serve as it is."""
    core = stored(array) if 0 in array.strides else array
    samples = core.flat[:: math.ceil(core.size / _SAMPLES) or 1].tobytes()
    key = core.shape, core.dtype, memory_order(core.shape, core.strides), samples
    known = _arrays.get(key)
    if known is None or not same_bits(known, core):
        known = _arrays[key] = core if private else core.copy("K")
    return known if known.shape == array.shape else np.broadcast_to(known, array.shape)


def address(array: np.ndarray | None) -> Hashable:
    """Tells constants apart for as long as they live."""
    return None if array is None else (array.ctypes.data, array.shape, array.strides, array.dtype)


class Preparation:
    """Weights in the form that an operator runs on, shared by the plans that hold it."""

    def __init__(self, prepared: Any, weights: list[np.ndarray | None]) -> None:
        self.prepared, self._weights = prepared, weights


_preparations: WeakValueDictionary[Hashable, Preparation] = WeakValueDictionary()


def preparation(operator: Operator, x: np.ndarray, weights: list[Any], options: Options) -> Preparation:
    assert operator.prepare is not None
    key = operator, repr(options), *map(address, weights)
    return _preparations.get(key) or _preparations.setdefault(
        key, Preparation(operator.prepare(x, *weights, **options), weights)
    )
