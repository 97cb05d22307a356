"""Constants never change. Equal ones share memory, so plans for other shapes cost no more weights."""

import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, cast
from weakref import WeakValueDictionary

import numpy as np

from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.arrays.lengths import key_of, map_lengths
from fastnorm.arrays.memory import is_dense, memory_order, owner_of, start_of
from fastnorm.graph.weights.shelf import Shelf
from fastnorm.operators.base import Operator, Options
from fastnorm.runtime import isa
from fastnorm.runtime.budget import Budget
from fastnorm.runtime.precision import demand

_SAMPLES = 61
# Arrays with the same samples, such as nearly all-zero ones, are told apart by a checksum.
_arrays: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()
# Packed weights take at most this many times the memory of the weights.
_LARGEST_PACKING = 8


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def interned(array: np.ndarray, *, private: bool, shelf: Shelf | None = None) -> np.ndarray:
    """Return an equal array that nothing writes to. A `private` one can serve as it is."""
    core = unbroadcast(array)
    elements = (core.squeeze() if core.size else core.ravel()).flat  # it takes at most 32 axes
    samples = elements[:: math.ceil(core.size / _SAMPLES) or 1].tobytes()
    key: Hashable = core.shape, core.dtype, memory_order(core.shape, core.strides), samples
    among = shelf.interned if shelf else _arrays

    def equals(known: np.ndarray) -> bool:
        if shelf:
            shelf.fetch(known)
        return core.size <= _SAMPLES or same_bits(known, core)

    known = among.get(key)
    if known is not None and not equals(known):
        key = key, zlib.crc32(np.ravel(core, "K").view(np.uint8).data)
        known = among.get(key)
        known = known if known is not None and equals(known) else None
    if known is None:
        known = among[key] = core if private else core.copy("K")
    return known if known.shape == array.shape else np.broadcast_to(known, array.shape)


def laid_out_alike(array: np.ndarray) -> np.ndarray:
    """Return a constant with gaps and backward axes where `array` has them: they decide how NumPy sums."""
    core = unbroadcast(array)
    order = memory_order(core.shape, core.strides)
    if not core.size or is_dense(core.shape, core.strides, core.itemsize, order):
        return interned(array, private=False)
    strides, step, adjacent = [0] * core.ndim, core.itemsize, core.itemsize
    for axis in (axis for axis in reversed(order) if core.shape[axis] > 1):
        length, stride = core.shape[axis], abs(core.strides[axis])
        strides[axis] = step + core.itemsize * (stride != adjacent)
        step, adjacent = strides[axis] * length, stride * length
    copy = np.ndarray(core.shape, core.dtype, np.empty(step, np.uint8), 0, strides)
    copy = np.flip(copy, tuple(axis for axis, stride in enumerate(core.strides) if stride < 0))
    copy[...] = core
    return np.broadcast_to(copy, array.shape)


def address(array: np.ndarray | None) -> Hashable:
    """Return a key that tells constants apart for as long as they live."""
    return None if array is None else (start_of(array), array.shape, array.strides, array.dtype)


class _Packed(Protocol):
    def unpacker(self) -> Callable[[np.ndarray], None] | None: ...


class Preparation:
    """Packed weights, which are shared by the plans that hold them."""

    def __init__(self, prepared: object, weights: Sequence[np.ndarray | None]) -> None:
        self.prepared, self._weights = prepared, weights

    def unpacker(self) -> Callable[[np.ndarray], None] | None:
        """Return a function that writes the weight again, if the packed weights still have all its bits."""
        return cast(_Packed, self.prepared).unpacker()


_preparations: WeakValueDictionary[Hashable, Preparation] = WeakValueDictionary()


def preparation(
    operator: Operator[Options],
    x: np.ndarray,
    weights: Sequence[np.ndarray | None],
    options: Options,
    budget: Budget | None,
) -> Preparation:
    """Pack the weights for an input like `x`, unless a plan has them packed already."""
    assert operator.prepare is not None and weights[0] is not None
    kernels = x.dtype, isa.extended(), demand.precision
    # Borrowed memory that has been written to comes back under a new owner.
    places = [None if weight is None else (address(weight), id(owner_of(weight))) for weight in weights]
    key = operator, key_of(map_lengths(lambda _: None, options)), kernels, *places
    if found := _preparations.get(key):
        return found
    if budget and not budget.has_room(size := _LARGEST_PACKING * weights[0].nbytes):
        raise budget.refusal(size)
    return _preparations.setdefault(key, Preparation(operator.prepare(options, x, *weights), weights))
