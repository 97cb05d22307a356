"""Filters that own their weights, and hold under five times their size whatever they are asked for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import numpy as np

from fastnorm._platform.forks import fork_safe_lock
from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.conv.filters import Entry, Filters, Unpack
from fastnorm.launch.conv.remainders import SMALLEST_RESTORED
from fastnorm.launch.elementwise.copies import contiguous

# All that is held stays within this many times the weights' size, where a half type counts as float32.
_MOST_HELD = 4.95
# Weights that are too small to be restored may still keep tiles of 4.
_LEAST_ROOM = 6 * SMALLEST_RESTORED
# What restores the weights takes up to this share of their size: a byte for each, and a few whole.
_REMAINDERS = 0.5
# Entries up to this share of the weights, such as a bias, are never dropped.
_SMALL = 1 / 16
_Value = TypeVar("_Value")
_lock = fork_safe_lock()


def _bytes_of(value: object) -> int:
    if isinstance(value, tuple):
        return sum(map(_bytes_of, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


class _Weights(NamedTuple):
    array: np.ndarray  # only a placeholder, if there is `restore`
    restore: Unpack | None = None


class OwnFilters(Filters):
    """Winograd's tiles of 4 fit only in place of the weights. Those of 6 do not, and are made at each call.

    The values of the weights must be read through `dense` or `whole`. `drops` counts how often anything was
    let go, so that whatever else holds it can follow.
    """

    def __init__(self, weight: np.ndarray, bias: np.ndarray | None) -> None:
        super().__init__(np.array(weight, order="C"), None if bias is None else np.array(bias, order="C"))
        self._weights = _Weights(np.asarray(self.weight))
        self.is_reused, self.drops = True, 0
        self._float_bytes = weight.size * FLOAT32.itemsize
        self._room = max(_MOST_HELD * max(weight.nbytes, self._float_bytes), _LEAST_ROOM)
        self._last_large: Hashable = None
        self._keeps = True

    def frozen(self) -> OwnFilters:
        """Return a copy that keeps nothing new."""
        frozen = copy.copy(self)
        frozen._keeps = False
        return frozen

    def whole(self) -> np.ndarray:
        weight, restore = self._weights
        if restore:
            restore(weight := NOW.empty(weight.shape, weight.dtype))
        return weight

    def dense(self, queue: Queue, dtype: np.dtype) -> Array:
        return contiguous(queue, self.whole(), dtype).reshape(self.shape)

    def room(self, restores: bool) -> float:
        may_drop = restores and self.weight.dtype == FLOAT32 and self.weight.nbytes >= SMALLEST_RESTORED
        beside = self.weight.nbytes * (_REMAINDERS if may_drop else 1)
        return (self._room - beside) / max(self._float_bytes, 1)

    def cached(
        self,
        key: Hashable,
        make: Callable[[], _Value],
        unpacker: Callable[[Filters, _Value], Unpack | None] | None = None,
        is_capped: bool = False,
    ) -> _Value:
        value = super().cached(key, make, unpacker, is_capped)
        if self._is_large(value):
            self._last_large = self._key(key)
        return value

    def _is_large(self, value: object) -> bool:
        return _bytes_of(value) > _SMALL * self._float_bytes

    def _fits(self, cache: dict[Hashable, Entry], is_restored: bool) -> bool:
        held = sum(_bytes_of(entry.value) for entry in cache.values())
        return held + self.weight.nbytes * (_REMAINDERS if is_restored else 1) < self._room

    def _keep(self, key: Hashable, new: Entry) -> None:
        if not self._keeps:
            return
        with _lock:
            cache = self._cache | {key: new}
            if self._fits(cache, self._weights.restore is not None):
                self._cache = cache
                return
            alone = {
                old: entry for old, entry in cache.items() if old == key or not self._is_large(entry.value)
            }
            # Forms that are asked for in turn would only drive each other out.
            if self._fits(alone, True) and (len(alone) == len(cache) or key == self._last_large):
                self._keep_only(alone, new)

    def _keep_only(self, cache: dict[Hashable, Entry], new: Entry) -> None:
        weights = _Weights(self.whole())
        if not self._fits(cache, False):
            if not (restore := new.unpacker and new.unpacker(Filters(weights.array, None))):
                return
            weights = _Weights(placeholder(self.shape, self.weight.dtype), restore)
        self._weights, self.weight, self._cache = weights, weights.array, cache
        self.drops += 1
