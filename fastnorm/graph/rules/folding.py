"""Decides which constants a rule may fold or move, so that the result is as right as the written steps.

A rule cannot see the data, so it goes by what the constants say about them. Those of trained networks
nearly always pass. Where a rule declines, the arithmetic stays, mostly as the epilogue of the step before it.
"""

import math
import operator

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.arrays.memory import order_of
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.formulas import evaluate
from fastnorm.launch.elementwise.large_arrays import MANY

# A larger offset may be what centres large data, such as timestamps. Rounding it once more would then
# cost the small differences their digits.
_LARGEST_OFFSET = 128
# A factor beyond this or its reciprocal may take ordinary values out of float32's range.
_LARGEST_GAIN = 2.0**40
# A number this much smaller than the one that it is added to loses half its digits.
_LEAST_SHARE = 2.0**-12
# Weights that are written by hand, such as counts or difference filters, are whole multiples of this.
_COARSE_STEP = 2.0**-8
_SAMPLED_WEIGHTS = 8


def largest(values: ArrayLike) -> float:
    """Return the largest magnitude, or NaN if there is one."""
    array = np.asarray(values)
    if array.size == 1:
        return abs(float(array.item()))
    return float(np.maximum.reduce(np.abs(unbroadcast(array)), None, initial=0))


def is_large(offsets: ArrayLike) -> bool:
    return not largest(offsets) <= _LARGEST_OFFSET


def is_extreme(gains: ArrayLike) -> bool:
    """A few tiny gains among ordinary ones, as dead channels have, do not count."""
    size = largest(gains)
    return size != 0 and not 1 / _LARGEST_GAIN <= size <= _LARGEST_GAIN


def is_lost_in(shift: ArrayLike, bias: ArrayLike) -> bool:
    """An epsilon counts where the data cancel the bias, but would round away if it were added to the bias."""
    return 0 < largest(shift) < max(_LEAST_SHARE * largest(bias), float(np.finfo(np.float32).tiny))


def _are_coarse(rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        steps = rows.astype(float) / _COARSE_STEP
        return (steps == np.rint(steps)).reshape(len(rows), -1).all(1)


def has_exact_sums(weight: np.ndarray) -> bool:
    """Return whether an output, along the first axis, has weights so plain that its sum may not round."""
    if not weight.size:
        return False
    rows = weight[_are_coarse(weight[:, :_SAMPLED_WEIGHTS])]
    if not rows.size:
        return False
    rows = rows[rows.any(tuple(range(1, rows.ndim)))]
    return bool(rows.size and _are_coarse(rows).any())


def negligible_weights(biases: np.ndarray, terms: int, dtype: np.dtype) -> np.ndarray:
    """Return, for each output, the size below which a weight cannot show beside the bias for finite input."""
    limits = np.finfo(dtype)
    return np.abs(biases) * (float(limits.eps) / max(terms, 1) / float(limits.max))


def _product(values: np.ndarray, gains: ArrayLike, dtype: np.dtype) -> np.ndarray:
    if values.size >= MANY and values.dtype == FLOAT32 and isinstance(gains, np.ndarray):
        return evaluate(operator.mul, dtype, values, gains)
    return np.multiply(values, gains, out=np.empty_like(values, dtype), casting="unsafe")


def scaled_within_range(
    values: np.ndarray, gains: ArrayLike, dtype: np.dtype, negligible: ArrayLike = 0
) -> np.ndarray | None:
    """Return the values times the gains, or None if that overflows or loses a value that is not `negligible`.

    A value that becomes subnormal is lost, since the kernels take those as zero.
    """
    tiny = np.finfo(dtype).tiny
    with np.errstate(all="ignore"):
        scaled = _product(values, gains, dtype)
        sizes = np.abs(scaled, out=NOW.empty(scaled.shape, dtype, order_of(scaled)))
        if not np.isfinite(sizes.max(initial=0)):
            return None
        if sizes.min(initial=1) >= tiny:
            return scaled
        # With a gain of 0, the quotient is infinite or NaN, and nothing is lost.
        lost = (sizes < tiny) & (np.abs(values) > np.maximum(np.divide(negligible, np.abs(gains)), tiny))
        return None if lost.any() else scaled


def may_underflow(left: np.ndarray, right: np.ndarray) -> bool:
    """Return whether the maximum of a row of `left`, times that of a column of `right`, is near subnormal."""
    rows, columns = np.abs(left).max(1), np.abs(right).max(0)
    least = math.prod(float(maxima.min(initial=np.inf, where=maxima > 0)) for maxima in (rows, columns))
    return least < float(np.finfo(left.dtype).tiny) * _LARGEST_GAIN
