"""Weights as the panels of integers that blas/integers/microkernel.pxd reads."""

import platform
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.jobs.packing import contiguous, panels
from fastnorm.jobs.queue import NOW, Array, Queue
from fastnorm.runtime import isa

# Terms of one tap, and columns. With fewer, narrowing the rows costs what the product saves.
_FEWEST_NARROWED = 64, 48
# NEON multiplies int16 no faster than float32.
_NARROWING_GAINS = platform.machine().lower() in ("x86_64", "amd64")


class IntegerWeights(NamedTuple):
    module: Any
    format: int
    panels: Array
    depth: int  # of one tap
    block: int
    column_size: int  # in words
    column_sums: np.ndarray | None = None
    saturates: bool = False  # the sums need blas/integers/saturation.pxd

    def unpacker(self) -> None:
        """Weights cannot be had back from it."""


def narrowing_pays(depth: int, columns: int, dtype: np.dtype) -> bool:
    fewest_terms, fewest_columns = _FEWEST_NARROWED
    return _NARROWING_GAINS and dtype == FLOAT32 and depth >= fewest_terms and columns >= fewest_columns


def narrow_panels(
    queue: Queue, packed: Array, to: Array, count: int, columns: int, taps: int, depth: int
) -> None:
    """Of `count` matrices, one after another."""
    queue.launch(isa.integers().panels, (packed, to), (count, columns, taps, depth))


def narrowed(queue: Queue, weight: Array) -> IntegerWeights:
    """From floats with the axes (output, tap, term)."""
    module, (columns, taps, depth) = isa.integers(), weight.shape
    packed, size = panels(queue, columns, taps * depth, FLOAT32), taps * module.column_words(depth)
    products = isa.products[FLOAT32]
    queue.launch(products.pack_filters, (contiguous(queue, weight, FLOAT32).reshape(1, columns, -1), packed))
    narrow = panels(queue, columns, size, FLOAT32)
    narrow_panels(queue, packed, narrow, 1, columns, taps, depth)
    return IntegerWeights(module, module.NARROW, narrow, depth, module.block_of_terms(depth), size)


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    extra = -array.shape[-1] % multiple
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array


def _in_pairs(terms: np.ndarray) -> np.ndarray:
    """Along the last axis, with term k beside term k + lanes."""
    lanes = isa.products[FLOAT32].lanes
    return _padded(terms, 2 * lanes).reshape(*terms.shape[:-1], -1, 2, lanes).swapaxes(-1, -2)


def _by_panel(words: np.ndarray) -> np.ndarray:
    """From a dense array of each column's words. They are moved as floats, which keeps their bits."""
    words = words.reshape(1, len(words), -1).view(FLOAT32)
    packed = panels(NOW, *words.shape[1:], FLOAT32)
    NOW.launch(isa.products[FLOAT32].pack_filters, (words, packed))
    return packed


def _can_saturate(words: np.ndarray) -> bool:
    """Whether any two neighbours, times 255, overflow int16."""
    for part in np.array_split(words, -(-words.size // 2**18)):
        sums = np.add(part[..., ::2], part[..., 1::2], dtype=np.int16)
        if sums.size and (sums.min() < -128 or sums.max() > 128):
            return True
    return False


def exact(weight: np.ndarray, zero: np.ndarray, rows_are_small: bool) -> IntegerWeights:
    """From bytes with the axes (output, tap, term), and what stands for zero in each output's.

    `rows_are_small` says that most of the other factor will be near its lowest value. It only affects speed.
    """
    module, depth, zero = isa.integers(), weight.shape[2], zero.reshape(-1, 1, 1)
    terms = weight if weight.dtype == np.int8 and not zero.any() else weight.astype(np.int16) - zero
    block = module.block_of_terms(depth)
    if module.has_byte_dot and terms.min() >= -128 and terms.max() < 128:
        words = np.ascontiguousarray(_padded(terms, 4), np.int8)
        saturates = module.byte_dot_saturates and _can_saturate(words)
        if rows_are_small or not saturates:
            size, sums = words[0].nbytes // 4, terms.sum((1, 2), np.int32)
            return IntegerWeights(module, module.BYTES, _by_panel(words), depth, block, size, sums, saturates)
    words = np.ascontiguousarray(_in_pairs(terms), np.int16)
    return IntegerWeights(module, module.PAIRS, _by_panel(words), depth, block, words[0].nbytes // 4)


def depthwise(weight: np.ndarray, zero: np.ndarray) -> IntegerWeights:
    """From bytes with the axes (channel, tap)."""
    module, (channels, taps) = isa.integers(), weight.shape
    terms = np.ascontiguousarray(weight, np.int32) - zero.reshape(-1, 1)
    block, sums = module.block_of_terms(channels), terms.sum(1, np.int32)
    return IntegerWeights(module, module.DEPTHWISE, _by_panel(terms & 0xFFFF), channels, block, taps, sums)


def nibbles(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, depth: int) -> IntegerWeights:
    """`codes` has the axes (output, block, byte), with the earlier term in a byte's low half."""
    module, (columns, blocks, size) = isa.integers(), codes.shape
    terms = np.stack([codes & 15, codes >> 4], -1).reshape(columns, blocks, 2 * size)
    # No block may be longer than its sums can hold.
    parts = -(-2 * size // 256)
    steps = _in_pairs(terms).astype(np.uint16).reshape(columns, blocks * parts, -1, 4, 2)
    halves = steps[..., 0, :] | steps[..., 1, :] << 4 | steps[..., 2, :] << 8 | steps[..., 3, :] << 12
    heads = np.stack([scales.astype(FLOAT32).view(np.uint32), zeros.astype(np.uint32) * 0x10001], -1)
    words = np.concatenate([heads.repeat(parts, 1), np.ascontiguousarray(halves).view(np.uint32)[..., 0]], -1)
    words = np.ascontiguousarray(words[:, : -(-depth // (2 * size // parts))])
    return IntegerWeights(module, module.NIBBLES, _by_panel(words), depth, 2 * size // parts, words[0].size)
