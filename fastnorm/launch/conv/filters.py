"""A convolution's weights, and a cache of what the algorithms make from them."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.region import Region
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise.copies import contiguous, queue_for
from fastnorm.runtime import isa

# The packed filters that are kept between calls may take this many times the weights' own size.
_MOST_KEPT = 8.5

_Value = TypeVar("_Value")
# Writes the weights back into an array of their shape.
Unpack = Callable[[np.ndarray], None]


class Entry(NamedTuple):
    value: object
    capped_bytes: int  # 0 for an entry that is never dropped
    unpacker: Callable[["Filters"], Unpack | None] | None


class Filters:
    """Borrows the weights, and packs them once for each algorithm that asks.

    `weight` and `bias` may have any axes that give the elements of `shape` in C order. If `weight` was padded
    with zeros, then `unpadded` is what it was made from, and is surveyed in its place. `is_reused` says that
    many calls will share these Filters, so that the time to pack them does not count.
    """

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        shape: Shape | None = None,
        unpadded: Array | None = None,
        is_reused: bool = False,
    ) -> None:
        self.weight, self.bias, self.shape = weight, bias, shape or weight.shape
        self.unpadded, self.is_reused = unpadded, is_reused
        # It is replaced and never changed, since several threads may call. The oldest entry is the first.
        self._cache: dict[Hashable, Entry] = {}
        # Past the cap, packed filters live only as long as a plan holds them.
        self._dropped: WeakValueDictionary[Hashable, np.ndarray] | None = None

    @property
    def is_constant(self) -> bool:
        """Whether the weight's values are known now, and not only when a plan runs."""
        return type(self.weight) is not Region

    def dense(self, queue: Queue, dtype: np.dtype) -> Array:
        return contiguous(queue, self.weight, dtype).reshape(self.shape)

    def constant(self, dtype: np.dtype) -> np.ndarray:
        """Return the dense weight, whose values must be known."""
        return np.asarray(self.dense(NOW, dtype))

    def room(self, restores: bool) -> float:
        """Return how many times the weights' size in float32 a packed form may take, and still be kept.

        `restores` says that the form can give the weights back.
        """
        return math.inf

    @staticmethod
    def _key(key: Hashable) -> Hashable:
        return key, isa.extended()

    def cached(
        self,
        key: Hashable,
        make: Callable[[], _Value],
        unpacker: Callable[["Filters", _Value], Unpack | None] | None = None,
        is_capped: bool = False,
    ) -> _Value:
        """Call `make` once for each key and instruction set. A Region belongs to its plan, and is not kept.

        `unpacker` tells how to have the weights back from the value, where that is possible.
        """
        key = self._key(key)
        if (entry := self._cache.get(key)) is not None:
            return cast(_Value, entry.value)
        dropped = self._dropped.get(key) if self._dropped else None
        value = make() if dropped is None else cast(_Value, dropped)
        if type(value) is not Region:
            size = value.nbytes if is_capped and isinstance(value, np.ndarray) else 0
            self._keep(key, Entry(value, size, unpacker and (lambda filters: unpacker(filters, value))))
        return value

    def _keep(self, key: Hashable, new: Entry) -> None:
        cache = self._cache.copy()
        if new.capped_bytes and cache:
            held = new.capped_bytes + sum(entry.capped_bytes for entry in cache.values())
            for old_key, (value, size, _) in list(cache.items()):
                if size and held > _MOST_KEPT * self.weight.nbytes:
                    self._dropped = self._dropped or WeakValueDictionary()
                    self._dropped[old_key] = cast(np.ndarray, value)
                    held -= cache.pop(old_key).capped_bytes
        cache[key] = new
        self._cache = cache

    def packed(
        self,
        queue: Queue,
        dtype: np.dtype,
        pack: Callable[..., Array],
        *options: Hashable,
        unpacker: Callable[["Filters", np.ndarray], Unpack | None] | None = None,
    ) -> Array:
        """Cache ``pack(queue, weight, *options)``, where the weight is dense and has this dtype."""
        queue = queue_for(queue, self.weight)
        return self.cached(
            (pack, dtype, options),
            lambda: pack(queue, self.dense(queue, dtype), *options),
            cast("Callable[[Filters, Array], Unpack | None] | None", unpacker),
            is_capped=True,
        )

    def has_packed(self, dtype: np.dtype, pack: Callable[..., Array], *options: Hashable) -> bool:
        return self._key((pack, dtype, options)) in self._cache

    def dense_bias(self, queue: Queue, dtype: np.dtype) -> Array:
        """Return zeros if there is no bias."""
        bias, outputs = self.bias, self.shape[0]
        if type(bias) is np.ndarray and bias.dtype == dtype and bias.flags.carray:
            return bias
        return self.cached(
            ("bias", dtype),
            lambda: np.zeros(outputs, dtype) if bias is None else contiguous(queue, bias, dtype),
        )

    def derived(self, weight: Array, bias: Array | None, shape: Shape | None = None) -> "Filters":
        """Make Filters of a part or a rearrangement of these, which are used as often."""
        return Filters(weight, bias, shape, is_reused=self.is_reused)

    def unpacker(self) -> Unpack | None:
        """Return what writes the weights back, if any of the packed filters keeps them exactly."""
        if self.weight.dtype.itemsize <= 4:
            for entry in reversed(self._cache.values()):
                if entry.unpacker and (unpack := entry.unpacker(self)):
                    return unpack
        return None
