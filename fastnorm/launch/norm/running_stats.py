"""The update of batch norm's running statistics."""

import sys

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, floats, integer, momentum_of, shaped
from fastnorm.launch.elementwise.formulas import evaluate

_NAME = "update_running_stats"


def _blend(old: np.ndarray, new: np.ndarray, kept: np.ndarray, share: np.ndarray) -> np.ndarray:
    return kept * old + share * new


def updated(
    old_mean: ArrayLike,
    old_var: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    momentum: float,
    count: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Blends in float64. With `count`, the new variance is first made unbiased."""
    old_mean, momentum = floats(_NAME, "running_mean", old_mean), momentum_of(_NAME, momentum)
    shape, dtype, kept = old_mean.shape, COMPUTE_TYPES[old_mean.dtype], np.array(1.0 - momentum)
    old_var = shaped(_NAME, "running_var", old_var, shape)
    mean, var = shaped(_NAME, "mean", mean, shape), shaped(_NAME, "var", var, shape)
    correction = 1.0 if count is None else count / (integer(_NAME, "count", count, 2, sys.maxsize) - 1)
    return (
        evaluate(_blend, dtype, old_mean, mean, kept, np.array(momentum)),
        evaluate(_blend, dtype, old_var, var, kept, np.array(float(momentum * correction))),
    )
