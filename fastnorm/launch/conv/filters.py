"""A convolution's weights, and the forms of them that the kernels read."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, Shape
from fastnorm.arrays.region import Region
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.conv.remainders import restorer
from fastnorm.launch.matmul.integer_weights import (
    IntegerWeights,
    balance_for,
    balanced,
    quantize_int16,
    quantize_panels,
)
from fastnorm.launch.matmul.packing import (
    PackedWeights,
    contiguous,
    for_survey,
    pack_weights,
    packed_filters,
    panels,
    queue_for,
    unpack,
)
from fastnorm.launch.matmul.survey import feature_gains, tile_gains
from fastnorm.runtime import isa

# Times the weights' own size, for all the forms that are kept between calls.
_MOST_KEPT = 8.5
_SMALLEST_RESTORED = 1 << 20


def _unpack_filters(module: ModuleType, filters: np.ndarray, weight: np.ndarray) -> None:
    unpack(module, filters, weight.reshape(len(weight), -1), weight[0].size)


def transformed(queue: Queue, weight: Array, tile: int, with_blas: bool) -> Array:
    weight = weight.reshape(weight.shape[0], -1, 3, 3)
    filters = panels(queue, weight.shape[0], weight.shape[1] * (tile + 2) ** 2, weight.dtype)
    queue.launch(kernels.products[weight.dtype].transform_filters, (weight, filters), (tile, with_blas))
    return filters


def _narrow_transformed(queue: Queue, weight: Array, tile: int) -> Array:
    """Each chunk of outputs has a matrix for each position."""
    (outputs, channels), positions, chunk = weight.shape[:2], (tile + 2) ** 2, kernels.products[FLOAT32].chunk
    floats, words = transformed(queue, weight, tile, False), isa.integers().column_words(channels)
    filters, whole = panels(queue, outputs, words * positions, FLOAT32), outputs // chunk * chunk
    if whole:
        quantize_panels(queue, floats, filters, whole // chunk * positions, chunk, 1, channels)
    if whole < outputs:
        rest = floats[whole * positions * channels :], filters[whole * positions * words :]
        quantize_panels(queue, *rest, positions, outputs - whole, 1, channels)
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


class NarrowTiles(NamedTuple):
    """Winograd's filters as 16-bit integers, and what the channels are multiplied by before rounding."""

    filters: np.ndarray
    balance: np.ndarray | None


def _narrow_tiles(weight: np.ndarray, tile: int) -> NarrowTiles | None:
    if (gains := feature_gains(for_survey(NOW, weight))) is None:
        return None
    balance = balance_for(gains)
    return NarrowTiles(_narrow_transformed(NOW, balanced(weight, balance), tile), balance)


def _is_worth_restoring(weight: np.ndarray) -> bool:
    return weight.dtype == FLOAT32 and weight.flags.carray and weight.nbytes >= _SMALLEST_RESTORED


class Filters:
    """Borrows the weights, and makes each form once. Past a cap it keeps only those that a plan holds.

    `weight` and `bias` may have any axes that give the right elements in C order. If `weight` was filled
    up with zeros, then `unfilled` is what it was made from, and is surveyed in its place.
    """

    def __init__(
        self, weight: Array, bias: Array | None, shape: Shape | None = None, unfilled: Array | None = None
    ) -> None:
        self.weight, self.bias, self._shape = weight, bias, shape or weight.shape
        self._unfilled = unfilled
        self._tile_gains: np.ndarray | None = None
        self._biases: dict[np.dtype, Array] = {}
        self._matrices: dict[Hashable, PackedWeights] = {}
        self._narrowed: dict[Hashable, IntegerWeights | None] = {}
        self._narrow_tiles: dict[Hashable, NarrowTiles | None] = {}
        self._parts: dict[Hashable, Filters] = {}
        # The latest first. It is replaced and never changed, since several threads may call.
        self._kept: tuple[tuple[Any, Array], ...] = ()
        self._dropped: WeakValueDictionary[Hashable, np.ndarray] | None = None

    def form(self, queue: Queue, dtype: np.dtype, make: Callable[..., Array], *options: int) -> Array:
        """``make(queue, weight, *options)``, of the dense weight in `dtype`."""
        key, kept = (kernels.products[dtype], make, options), self._kept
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

    def _dense(self, queue: Queue) -> Array:
        return contiguous(queue, self.weight, FLOAT32).reshape(self._shape)

    def tile_gains(self, queue: Queue) -> Array | None:
        """What Winograd's guard weighs the channels by. None if the filters are known not to suit it."""
        queue = queue_for(queue, self.weight)
        if (gains := self._tile_gains) is None:
            weight = self._dense(queue) if self._unfilled is None else self._unfilled
            gains = tile_gains(queue, for_survey(queue, weight))
        if queue is not NOW:
            return gains
        self._tile_gains = gains
        return None if math.isnan(gains[0]) else gains

    def narrowed(self) -> IntegerWeights | None:
        """For a direct sum of 16-bit integers. None unless the weights are constants that look trained."""
        key = isa.integers()
        if key not in self._narrowed:
            self._narrowed[key] = None if type(self.weight) is Region else quantize_int16(self._dense(NOW))
        return self._narrowed[key]

    def narrow_tiles(self, tile: int) -> NarrowTiles | None:
        """The same for Winograd's method."""
        key = isa.integers(), tile
        if key not in self._narrow_tiles:
            found = None if type(self.weight) is Region else _narrow_tiles(self._dense(NOW), tile)
            self._narrow_tiles[key] = found
        return self._narrow_tiles[key]

    def unpacker(self) -> Callable[[np.ndarray], None] | None:
        """What writes the weights back from one of their forms, if any keeps them exactly."""
        if self.weight.dtype.itemsize > 4:
            return None
        for matrix in self._matrices.values():
            return matrix.unpacker()
        for (module, make, options), form in self._kept:
            if (make, options) == (packed_filters, (1,)) and self.weight.flags.c_contiguous:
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
