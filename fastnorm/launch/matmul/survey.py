"""Which weights the fast algorithms may take, and how to balance their features. See blas/survey.pxd."""

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.products import CoverageCall, PackedFilters, SurveyCall, SurveyLimits

# Winograd's method mixes pixels but not channels, so it bears more zeros. With these gains, a pixel's energy
# is in range for values from 1e-28 to 1e7, and infinite long before a transform could overflow.
_FOR_TILES = SurveyLimits(1 / 4, 1e-4, 2.0**32, 1e-24)
_FOR_ROWS = SurveyLimits(1 / 64, 0, 1, 0)
# With more of one sign, products add up without cancelling, and the fast algorithms' extra terms do too.
LEAST_OF_EACH_SIGN = 0.2
# The largest output's weights over the median's, and the share of the largest below which an output is dead.
_OUTSIZED, _DEAD = 32, 1e-3


def tile_gains(queue: Queue, packed: PackedFilters) -> Array:
    """Find what Winograd's guard weighs the channels by: a row for a tile's peak, and one for its boxes.

    If the first is NaN, every tile is uneven.
    """
    gains = queue.empty((2, packed.features + -packed.features % 16), FLOAT32)
    module, survey = kernels.products[FLOAT32], SurveyCall(packed, _FOR_TILES, gains[0], None)
    queue.launch(module.survey, survey)
    queue.launch(module.coverage, CoverageCall(survey=survey, box_gains=gains[1]))
    return gains


def _has_outsized_outputs(sizes: np.ndarray) -> bool:
    """Whether some output's weights dwarf most others'. Those that have all but died are left out.

    A layer's outputs are mostly of like sizes, so such an output is a small difference of large products, and
    magnifies their rounding.
    """
    largest = sizes.max()
    return bool(np.count_nonzero(sizes > largest * _DEAD) > 2 * np.count_nonzero(sizes > largest / _OUTSIZED))


def feature_gains(
    packed: PackedFilters, for_integers: bool = False, zeros: np.ndarray | None = None
) -> np.ndarray | None:
    """Find the size of each feature's weights over the largest, or None unless they look trained.

    `zeros` gets each output's count of weights that are zero or subnormal. It needs room for 16 more.
    """
    gains, (negatives, sizes) = (
        np.empty(packed.features, FLOAT32),
        np.zeros((2, packed.outputs + 16), FLOAT32),
    )
    call = SurveyCall(packed, _FOR_ROWS, gains, negatives, sizes, zeros)
    NOW.launch(kernels.products[FLOAT32].survey, call)
    if np.isnan(gains[0]) or (for_integers and _has_outsized_outputs(sizes)):
        return None
    counts = negatives[: packed.outputs].sum(dtype=np.float64), np.count_nonzero(gains) * packed.taps
    is_mixed = counts[1] and abs(counts[0] / counts[1] / packed.outputs - 0.5) <= 0.5 - LEAST_OF_EACH_SIGN
    return gains if is_mixed else None


def powers_of_two(gains: np.ndarray) -> np.ndarray:
    """Round to the nearest powers of two, by which scaling is exact. Zeros stay."""
    return np.ldexp(np.sign(gains), np.frexp(gains * np.float32(0.5**0.5))[1])
