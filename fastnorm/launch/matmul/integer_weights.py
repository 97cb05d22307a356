"""Weights as the panels of integers that blas/integers/microkernel.pxd reads."""

import operator
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.integers import IntegerKernels, QuantizePanelsCall
from fastnorm.launch.elementwise import formulas
from fastnorm.launch.elementwise.copies import contiguous, dense
from fastnorm.launch.matmul.packing import for_survey, lasting_panels, packed_filters
from fastnorm.launch.matmul.survey import feature_gains, powers_of_two

# The time of a layer in int16 as a share of that in float32, as measured on AVX2: the product's own, and then
# what scaling each sum and quantizing each input add, counted in terms and in columns. A larger window uses
# each input many times, and its float kernel is slower.
_POINT_COSTS, _WINDOW_COSTS = (0.6, 12, 7), (0.55, 8, 2)
# A smaller gain is not worth the error, and fewer columns have better float kernels.
_HIGHEST_COST, _FEWEST_COLUMNS = 0.95, 24
# So many terms and columns always pay, even where the terms do not fill their vectors.
_AMPLE = 64, 48
# These bound a feature's gain over the median. Below the second, the feature counts as unread.
_WIDEST_UNBALANCED, _SMALLEST_BALANCED = 4, 1e-36
_PAIRS_AT_ONCE = 1 << 15
_INT8 = np.dtype(np.int8)
_RUN_TERMS = 32  # in a long run of blas/integers/runs.pxd


class IntegerWeights(NamedTuple):
    module: IntegerKernels
    format: int  # of blas/integers/formats.pxd
    panels: Array
    depth: int  # of one tap
    block: int
    column_words: int
    column_sums: np.ndarray | None = None
    saturates: bool = False  # the sums need blas/integers/saturation.pxd
    balance: np.ndarray | None = None  # what each feature of the other factor is multiplied by
    run_limits: tuple[int, int] = (0, 0)  # for the long and the short runs of blas/integers/runs.pxd
    is_transformed: bool = False  # for blas/integers/winograd.pxd
    offsets: np.ndarray | None = None  # see blas/integers/offsets.pxd
    ones: Array | None = None

    def unpacker(self) -> None:
        """The original weights cannot be recovered."""


def _int16_is_faster() -> bool:
    return kernels.integers[FLOAT32].has_pair_dot


def can_quantize(dtype: np.dtype) -> bool:
    return dtype == FLOAT32 and _int16_is_faster()


def int16_cost(depth: int, columns: int, taps: int = 1) -> float:
    """Estimate a layer's time in int16 as a share of its time in float32. `depth` is that of one tap."""
    product, scaling, quantizing = _POINT_COSTS if taps == 1 else _WINDOW_COSTS
    return (product * (depth + -depth % 16) + scaling) / depth + quantizing / columns


def quantizing_pays(depth: int, columns: int, dtype: np.dtype, taps: int = 1) -> bool:
    is_possible = can_quantize(dtype) and depth > 0 and columns >= _FEWEST_COLUMNS
    return is_possible and (
        int16_cost(depth, columns, taps) < _HIGHEST_COST or (depth >= _AMPLE[0] and columns >= _AMPLE[1])
    )


def quantize_panels(
    queue: Queue, packed: Array, to: Array, count: int, columns: int, taps: int, depth: int
) -> None:
    """Quantize `count` packed matrices, which lie one after another."""
    queue.launch(
        kernels.integers[FLOAT32].panels, QuantizePanelsCall(packed, to, count, columns, taps, depth)
    )


def balance_for(gains: np.ndarray) -> np.ndarray | None:
    """Find what each feature is multiplied by before it is rounded, or None if the features are alike.

    Only those far from the median are moved: balancing them all doubled ResNet-50's error.
    """
    ratios = gains / np.median(gains[gains > 0])
    is_far = (ratios > _WIDEST_UNBALANCED) | (ratios < 1 / _WIDEST_UNBALANCED)
    return (
        np.where(is_far & (ratios > _SMALLEST_BALANCED), powers_of_two(ratios), ~is_far)
        if is_far.any()
        else None
    )


def balanced(weight: np.ndarray, balance: np.ndarray | None) -> np.ndarray:
    """Make dense float32 weights with the axes (output, feature, ...), for inputs times `balance`."""
    if balance is None:
        return weight.astype(FLOAT32, "C", copy=not weight.flags.aligned)
    inverse = np.divide(1, balance, out=np.zeros_like(balance), where=balance > 0)
    out = NOW.empty(weight.shape, FLOAT32)
    return formulas.evaluate(operator.mul, out, weight, inverse.reshape(-1, *[1] * (weight.ndim - 2)))


def quantize_int16(weight: np.ndarray) -> IntegerWeights | None:
    """Quantize floats with the axes (output, feature, ...), or return None unless they look trained."""
    module, packed = kernels.integers[FLOAT32], for_survey(NOW, weight)
    if (gains := feature_gains(packed, for_integers=True)) is None:
        return None
    (floats, columns, depth, taps, _), balance = packed, balance_for(gains)
    if taps > 1 or balance is not None:
        by_tap = balanced(weight, balance).reshape(columns, depth, taps).swapaxes(1, 2)
        floats = packed_filters(NOW, contiguous(NOW, by_tap, FLOAT32))
    size = taps * module.column_words(depth)
    quantized = lasting_panels(columns, size, FLOAT32)
    quantize_panels(NOW, floats, quantized, 1, columns, taps, depth)
    block = module.block_of_terms(depth)
    return IntegerWeights(module, module.INT16, quantized, depth, block, size, balance=balance)


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    extra = -array.shape[-1] % multiple
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array


def in_pairs(terms: np.ndarray) -> np.ndarray:
    """Put term k of the last axis beside term k + lanes."""
    lanes = kernels.products[FLOAT32].lanes
    return _padded(terms, 2 * lanes).reshape(*terms.shape[:-1], -1, 2, lanes).swapaxes(-1, -2)


def _by_panel(words: np.ndarray) -> Array:
    """Pack a dense array of each column's words. They are moved as floats, which keeps their bits."""
    return packed_filters(NOW, words.reshape(len(words), -1).view(FLOAT32), lasts=True)


def _byte_words(terms: np.ndarray) -> np.ndarray:
    """Make up the last axis to whole steps of the byte product."""
    return dense(NOW, _padded(terms, 4 * kernels.integers[FLOAT32].byte_step), _INT8, (0, 1, 2))


def _byte_panels(words: np.ndarray) -> np.ndarray:
    """Where a step takes several words, those of each column lie together."""
    module, floats = kernels.integers[FLOAT32], kernels.products[FLOAT32]
    packed, together = np.asarray(_by_panel(words)), module.byte_step
    if together > 1:
        size, (whole, rest) = words[0].nbytes // 4, divmod(len(words), floats.panel)
        flat, first = packed.reshape(-1).view(np.int32), 0
        for count, width in ((whole, floats.panel), (bool(rest), rest + -rest % floats.lanes)):
            steps = flat[first : first + count * width * size].reshape(
                count * size // together, together, width
            )
            steps.reshape(-1)[...] = steps.mT.reshape(-1)
            first += steps.size
    return packed


def _with_offsets(weight: np.ndarray, zero: np.ndarray, sums: np.ndarray) -> IntegerWeights:
    """Pack bytes less the middle of their range, since less their zero they would not fit in bytes."""
    module, (columns, taps, depth) = kernels.integers[FLOAT32], weight.shape
    middle = 128 if weight.dtype == np.uint8 else 0
    words = _byte_words((weight ^ middle).view(np.int8))
    offsets = np.broadcast_to(middle - zero.reshape(-1).astype(np.int32), columns).copy()
    ones = _byte_panels(_byte_words(np.ones((kernels.products[FLOAT32].lanes, taps, depth), np.int8)))
    block, size = module.block_of_terms(depth), words[0].nbytes // 4
    panels = _byte_panels(words)
    return IntegerWeights(module, module.BYTES, panels, depth, block, size, sums, offsets=offsets, ones=ones)


def _can_saturate(words: np.ndarray) -> bool:
    """Whether any two neighbours, times 255, overflow int16."""
    pairs = words.reshape(-1).view(np.int16)
    for first in range(0, pairs.size, _PAIRS_AT_ONCE):
        part = pairs[first : first + _PAIRS_AT_ONCE]
        sums = (part >> 8) + part.astype(np.int8)
        if sums.min() < -128 or sums.max() > 128:
            return True
    return False


def _has_whole_runs(words: np.ndarray) -> bool:
    return words.shape[2] % _RUN_TERMS == len(words) % kernels.products[FLOAT32].panel == 0


def exact(weight: np.ndarray, zero: np.ndarray, rows_are_small: bool) -> IntegerWeights:
    """Pack bytes with the axes (output, tap, term), and what stands for zero in each output's.

    `rows_are_small` says that most of the other factor will be near its lowest value. It only affects speed.
    """
    module, depth, zero = kernels.integers[FLOAT32], weight.shape[2], zero.reshape(-1, 1, 1)
    terms = weight if weight.dtype == np.int8 and not zero.any() else weight.astype(np.int16) - zero
    block = module.block_of_terms(depth)
    if module.has_byte_dot and (terms is weight or (terms.min() >= -128 and terms.max() < 128)):
        words = _byte_words(terms)
        saturates = module.byte_dot_saturates and _can_saturate(words)
        if rows_are_small or not saturates:
            size, sums = words[0].nbytes // 4, words.sum((1, 2), np.int32)
            packed = _byte_panels(words)
            weights = IntegerWeights(module, module.BYTES, packed, depth, block, size, sums, saturates)
            if rows_are_small and module.byte_dot_saturates and _has_whole_runs(words):
                return weights._replace(run_limits=module.run_limits(packed.ctypes.data, packed.size))
            return weights
    elif module.has_byte_dot and not module.byte_dot_saturates:
        return _with_offsets(weight, zero, terms.sum((1, 2), np.int32))
    # The last words may hold nothing but padding.
    pairs, lanes = in_pairs(terms), kernels.products[FLOAT32].lanes
    used = pairs.shape[2] * lanes - max(-depth % (2 * lanes) - lanes, 0)
    words = np.ascontiguousarray(pairs.reshape(*terms.shape[:2], -1, 2)[:, :, :used], np.int16)
    return IntegerWeights(module, module.PAIRS, _by_panel(words), depth, block, words[0].nbytes // 4)


def depthwise(weight: np.ndarray, zero: np.ndarray) -> IntegerWeights:
    """Pack bytes with the axes (channel, tap)."""
    module, (channels, taps) = kernels.integers[FLOAT32], weight.shape
    terms = np.ascontiguousarray(weight, np.int32) - zero.reshape(-1, 1)
    block, sums = module.block_of_terms(channels), terms.sum(1, np.int32)
    return IntegerWeights(module, module.DEPTHWISE, _by_panel(terms & 0xFFFF), channels, block, taps, sums)
