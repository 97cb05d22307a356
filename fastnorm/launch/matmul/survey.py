"""Which weights the fast algorithms may take, and how to balance their features. See blas/survey.pxd."""

from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue


class _Limits(NamedTuple):
    negligible_share: float  # of any output's balanced weights
    dead_share: float  # outputs this far below the mean size are not judged
    largest_gain: float
    smallest_gain: float  # relative to the largest


# Winograd's method mixes pixels but not channels, so it bears more zeros. With these gains, a pixel's energy
# is in range for values from 1e-28 to 1e7, and infinite long before a transform could overflow.
_FOR_TILES = _Limits(1 / 4, 1e-4, 2.0**32, 1e-24)
_FOR_ROWS = _Limits(1 / 64, 0, 1, 0)
# With more of one sign, products add up without cancelling, and the fast algorithms' extra terms do too.
_LEAST_OF_EACH_SIGN = 0.2


class Packed(NamedTuple):
    """Float32 weights as [slab][panel][feature, tap][output]."""

    weights: Array
    outputs: int
    features: int
    taps: int
    slab: int


def _launch(queue: Queue, packed: Packed, limits: _Limits, gains: Array, negatives: Array | None) -> None:
    queue.launch(kernels.products[FLOAT32].survey, (packed.weights, gains, negatives), packed[1:], limits)


def tile_gains(queue: Queue, packed: Packed) -> Array:
    """What Winograd's guard weighs the channels by. If the first is NaN, it finds every tile uneven."""
    gains = queue.empty((packed.features + -packed.features % 16,), FLOAT32)
    _launch(queue, packed, _FOR_TILES, gains, None)
    return gains


def feature_gains(packed: Packed) -> np.ndarray | None:
    """The size of each feature's weights, relative to the largest. None unless the weights look trained."""
    gains, negatives = np.empty(packed.features, FLOAT32), np.zeros(packed.outputs + 16, FLOAT32)
    _launch(NOW, packed, _FOR_ROWS, gains, negatives)
    if np.isnan(gains[0]):
        return None
    counts = negatives[: packed.outputs].sum(dtype=np.float64), np.count_nonzero(gains) * packed.taps
    is_mixed = counts[1] and abs(counts[0] / counts[1] / packed.outputs - 0.5) <= 0.5 - _LEAST_OF_EACH_SIGN
    return gains if is_mixed else None


def powers_of_two(gains: np.ndarray) -> np.ndarray:
    """The nearest ones, by which scaling is exact. Zeros stay."""
    return np.ldexp(np.sign(gains), np.frexp(gains * np.float32(0.5**0.5))[1])
