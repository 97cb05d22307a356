"""Keeps one copy of a model's weights: once a weight is packed, its own pages go back to the system.

The array keeps its address, by which plans share the packed weight. Whatever reads weights (a further
preparation, a pickle) does so while the shelf is open, and fetches each, which unpacks it again.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from fastnorm._native.runtime import _pool
from fastnorm._platform.forks import fork_safe_lock
from fastnorm.arrays.memory import is_dense, order_of, owner_of

_SMALLEST_DROPPED = 1 << 17
_lock = fork_safe_lock()


class _Copy(NamedTuple):
    """`refill` writes the elements of `array`, perhaps from those of `source`."""

    array: np.ndarray
    refill: Callable[[np.ndarray], None]
    source: np.ndarray | None


class _Constant(Protocol):
    @property
    def users(self) -> Sized: ...


class Shelf:
    def __init__(self, weight_bytes: int) -> None:
        # What was dropped stays on the shelf for good, so the constants made from weights need a bound.
        self._room = 4 * weight_bytes
        # A model shares no constant with others, which could not know when it is there.
        self.interned: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()
        # These are by the id of the array that owns the memory.
        self._droppable: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self._pinned: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self._copies: dict[int, _Copy] = {}
        self._parts: dict[int, dict[int, _Copy]] = {}
        self._dropped: set[int] = set()
        # These last while the shelf is open.
        self._constants: dict[int, set[_Constant]] = {}
        self._new_parts: list[_Copy] = []

    def adopt(self, arrays: Iterable[np.ndarray]) -> None:
        """Let these arrays be dropped once they are packed. Nothing but the model may hold them."""
        for owner in map(owner_of, arrays):
            if _SMALLEST_DROPPED <= owner.nbytes <= self._room and not self.may_drop(owner):
                self._droppable[id(owner)], self._room = owner, self._room - owner.nbytes

    def may_drop(self, array: np.ndarray) -> bool:
        return id(owner_of(array)) in self._droppable

    @contextmanager
    def open(self) -> Iterator[None]:
        with _lock:
            known = len(self._copies)
            try:
                yield
            finally:
                self._constants.clear()
                self._new_parts.clear()
                for key in self._copies:
                    self._drop(key)
                if len(self._copies) > known:
                    _pool.release()  # no run would reuse the buffers that packing has left there

    def fetch(self, array: np.ndarray) -> None:
        if (key := id(owner_of(array))) in self._dropped:
            whole, refill, source = self._copies[key]
            if source is not None:
                self.fetch(source)
            refill(whole)
            self._dropped.remove(key)

    def fetch_for(self, constant: _Constant, array: np.ndarray) -> None:
        """Fetch the elements of a graph's constant, which rules may read for as long as it has users."""
        owner = owner_of(array)
        if owner.nbytes >= _SMALLEST_DROPPED and self.may_drop(owner):
            self.fetch(owner)
            self._constants.setdefault(id(owner), set()).add(constant)

    @contextmanager
    def lent(self, array: np.ndarray) -> Iterator[None]:
        """Make the elements readable for a step that is prepared during a run."""
        with self.open():
            self.fetch(array)
            yield

    def pin(self, array: np.ndarray) -> None:
        """Keep an array in memory, because a step reads it as it is."""
        if (owner := owner_of(array)).nbytes >= _SMALLEST_DROPPED:
            self.fetch(owner)
            self._pinned[id(owner)] = owner

    def note_part(self, part: np.ndarray, piece: np.ndarray) -> None:
        """Note that `piece`, which lies in a larger constant, is a copy of `part`."""
        if self.may_drop(piece):
            copy = _Copy(part, lambda to: np.copyto(to, piece, "unsafe"), piece)
            self._parts.setdefault(id(owner_of(piece)), {})[id(owner_of(part))] = copy
            self._new_parts.append(copy)

    def drop_replaced_parts(self) -> None:
        """Drop the parts that only their copies stand for by now. Every graph must be finished."""
        while self._new_parts:
            copy = self._new_parts.pop()
            if not any(constant.users for constant in self._constants.get(id(owner_of(copy.array)), ())):
                self._drop_for(copy)

    def drop(self, array: np.ndarray, refill: Callable[[np.ndarray], None]) -> None:
        for copy in (_Copy(array, refill, None), *self._parts.get(id(owner_of(array)), {}).values()):
            self._drop_for(copy)

    def _drop_for(self, copy: _Copy) -> None:
        weight, key = copy.array, id(owner_of(copy.array))
        is_whole = weight.nbytes == owner_of(weight).nbytes and is_dense(
            weight.shape, weight.strides, weight.itemsize, order_of(weight)
        )
        if is_whole and weight.flags.writeable and key in self._droppable:
            self._copies.setdefault(key, copy)
            self._drop(key)

    def _drop(self, key: int) -> None:
        if key not in self._pinned and key not in self._dropped:
            self._dropped.add(key)
            _pool.discard(owner_of(self._copies[key].array))
