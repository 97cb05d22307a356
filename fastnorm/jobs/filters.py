"""A convolution's weights, and the forms of them that the kernels read."""

from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, Shape
from fastnorm.arrays.region import Region
from fastnorm.jobs.integer_weights import IntegerWeights, narrow_panels, narrowed
from fastnorm.jobs.packing import PackedWeights, contiguous, pack_weights, panels, queue_for, unpack
from fastnorm.jobs.queue import NOW, Array, Queue
from fastnorm.jobs.remainders import restorer
from fastnorm.runtime import isa

# Times the weights' own size, for all the forms that are kept between calls.
_MOST_KEPT = 8.5
_SMALLEST_RESTORED = 1 << 20


def packed(queue: Queue, weight: Array, groups: int) -> Array:
    outputs = weight.shape[0] // groups
    depth = weight.size // weight.shape[0]
    filters = panels(queue, outputs, groups * depth, weight.dtype)
    queue.launch(isa.products[weight.dtype].pack_filters, (weight.reshape(groups, outputs, depth), filters))
    return filters


def _unpack_filters(module: ModuleType, filters: np.ndarray, weight: np.ndarray) -> None:
    unpack(module, filters, weight.reshape(len(weight), -1), weight[0].size)


def transformed(queue: Queue, weight: Array, tile: int, with_blas: bool) -> Array:
    weight = weight.reshape(weight.shape[0], -1, 3, 3)
    filters = panels(queue, weight.shape[0], weight.shape[1] * (tile + 2) ** 2, weight.dtype)
    queue.launch(isa.products[weight.dtype].transform_filters, (weight, filters), (tile, with_blas))
    return filters


def narrow_transformed(queue: Queue, weight: Array, tile: int, with_blas: bool) -> Array:
    """Each chunk of outputs has a matrix for each position."""
    (outputs, channels), positions, chunk = weight.shape[:2], (tile + 2) ** 2, isa.products[FLOAT32].chunk
    floats, words = transformed(queue, weight, tile, with_blas), isa.integers().column_words(channels)
    filters, whole = panels(queue, outputs, words * positions, FLOAT32), outputs // chunk * chunk
    if whole:
        narrow_panels(queue, floats, filters, whole // chunk * positions, chunk, 1, channels)
    if whole < outputs:
        rest = floats[whole * positions * channels :], filters[whole * positions * words :]
        narrow_panels(queue, *rest, positions, outputs - whole, 1, channels)
    return filters


def by_output(_: Queue, weight: Array) -> Array:
    return weight[...]


def by_tap(queue: Queue, weight: Array) -> Array:
    return contiguous(queue, weight.reshape(weight.shape[0], -1).transpose(), weight.dtype)


def by_output_and_tap(queue: Queue, weight: Array) -> Array:
    return contiguous(queue, weight.reshape(*weight.shape[:2], -1).swapaxes(1, 2), weight.dtype)


def by_shift(queue: Queue, weight: np.ndarray) -> Array:
    """For narrow_groups.pxd: what each channel c gives to the output ``c ^ shift``."""
    (channels, width), blocks = weight.shape[:2], -(-len(weight) // 16)
    channel, shifts = (
        np.arange(channels)[:, None],
        np.zeros((blocks * 16, width, weight[0, 0].size), weight.dtype),
    )
    shifts[:channels] = weight.reshape(channels, width, -1)[channel ^ np.arange(width), channel % width]
    filters = panels(queue, blocks * 16, shifts[0].size, weight.dtype)
    filters[...] = shifts.reshape(blocks, 16, width // 4, 4, -1).transpose(0, 2, 4, 3, 1).ravel()
    return filters


def _is_worth_restoring(weight: np.ndarray) -> bool:
    return weight.dtype == FLOAT32 and weight.flags.carray and weight.nbytes >= _SMALLEST_RESTORED


class Filters:
    """Borrows the weights, and makes each form once. Past a cap it keeps only those that a plan holds.

    `weight` and `bias` may have any axes that give the right elements in C order.
    """

    def __init__(self, weight: Array, bias: Array | None, shape: Shape | None = None) -> None:
        self.weight, self.bias, self._shape = weight, bias, shape or weight.shape
        self._biases: dict[np.dtype, Array] = {}
        self._matrices: dict[Hashable, PackedWeights] = {}
        self._narrowed: dict[Hashable, IntegerWeights] = {}
        self._parts: dict[Hashable, Filters] = {}
        # The latest first. It is replaced and never changed, since several threads may call.
        self._kept: tuple[tuple[Any, Array], ...] = ()
        self._dropped: WeakValueDictionary[Hashable, np.ndarray] | None = None

    def form(self, queue: Queue, dtype: np.dtype, make: Callable[..., Array], *options: int) -> Array:
        """``make(queue, weight, *options)``, of the dense weight in `dtype`."""
        key, kept = (isa.products[dtype], make, options), self._kept
        if kept and kept[0][0] == key:
            return kept[0][1]
        others = dict(kept)
        found = others.pop(key, self._dropped.get(key) if self._dropped else None)
        if found is None:
            queue = queue_for(queue, self.weight)
            found = make(queue, contiguous(queue, self.weight, dtype).reshape(self._shape), *options)
        if type(found) is Region:
            return found
        room = _MOST_KEPT * self.weight.nbytes - found.nbytes
        while others and sum(one.nbytes for one in others.values()) > room:
            self._dropped = self._dropped or WeakValueDictionary()
            self._dropped.update([others.popitem()])
        self._kept = ((key, found), *others.items())
        return found

    def as_matrix(self, pairs: bool) -> PackedWeights:
        """For 1x1 filters that are constants."""
        key = isa.current(), pairs
        if key not in self._matrices:
            bias = None if self.bias is None else self.bias.reshape(-1)
            self._matrices[key] = pack_weights(self.weight.reshape(self._shape[:2]), bias, FLOAT32, pairs)
        return self._matrices[key]

    def narrowed(self, queue: Queue) -> IntegerWeights:
        if (found := self._narrowed.get(isa.integers())) is None:
            queue, (outputs, channels, *_) = queue_for(queue, self.weight), self._shape
            weight = contiguous(queue, self.weight, FLOAT32).reshape(outputs, channels, -1)
            found = narrowed(queue, weight.swapaxes(1, 2))
            if queue is NOW:
                self._narrowed[isa.integers()] = found
        return found

    def unpacker(self) -> Callable[[np.ndarray], None] | None:
        """What writes the weights back from one of their forms, if any keeps them exactly."""
        if self.weight.dtype.itemsize > 4:
            return None
        for matrix in self._matrices.values():
            return matrix.unpacker()
        for (module, make, options), form in self._kept:
            if (make, options) == (packed, (1,)) and self.weight.flags.c_contiguous:
                return partial(_unpack_filters, module, form)
            if make is transformed and not options[1] and _is_worth_restoring(self.weight):
                return restorer(self.weight.reshape(self._shape), form, module, options[0])
        return None

    def bias_in(self, queue: Queue, dtype: np.dtype) -> Array:
        if dtype not in self._biases:
            if self.bias is None:
                self._biases[dtype] = np.zeros(self._shape[0], dtype)
            else:
                self._biases[dtype] = contiguous(queue, self.bias, dtype)
        return self._biases[dtype]

    def layer(self, number: int) -> "Filters":
        """One plane of a volume's filters. The first has the bias."""
        shape = *self._shape[:2], 1, *self._shape[3:]
        return Filters(self.weight[..., number, :, :], None if number else self.bias, shape)

    def part(self, key: Hashable, make: Callable[[], "Filters"]) -> "Filters":
        """Filters that are cut from these, and live as long."""
        return self._parts.get(key) or self._parts.setdefault(key, make())
