"""Keeps, in a quarter of the weights' size, what it takes to have them back from their Winograd transform."""

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.executor.signatures.winograd import RemaindersCall
from fastnorm.launch.conv import _remainders
from fastnorm.launch.conv.filters import Filters, Unpack

# Smaller weights, in bytes, are not worth the trouble.
SMALLEST_RESTORED = 1 << 16


def restorer(filters: Filters, packed: np.ndarray, tile: int) -> Unpack | None:
    """Return what writes the weights back exactly, or None if dropping them would save too little."""
    weight, products = filters.weight, kernels.products[FLOAT32]
    is_dense = isinstance(weight, np.ndarray) and weight.dtype == FLOAT32 and weight.flags.carray
    if not is_dense or weight.nbytes < SMALLEST_RESTORED:
        return None
    shape, weights = (filters.shape[0], -1, 9), np.asarray(weight).reshape(-1)
    matrix = np.reshape(kernels.winograd[FLOAT32].filter_transform(tile), (-1, 3))
    remainders = NOW.empty((weight.size,), np.dtype(np.int8))

    def launch(array: np.ndarray, restores: bool) -> None:
        call = RemaindersCall(
            weight=array.reshape(shape),
            remainders=remainders,
            packed=packed,
            points=tile + 2,
            chunk=products.chunk,
            panel=products.panel,
            restores=restores,
            first_gain=matrix[0, 0],
            middle_gain=matrix[1, 1] - matrix[2, 1],
            last_gain=matrix[-1, 2],
        )
        NOW.launch(_remainders.remainders, call)

    def missing() -> np.ndarray:
        return np.flatnonzero(remainders == _remainders.missing)

    def restore(to: np.ndarray) -> None:
        launch(to, True)
        to.reshape(-1)[missing()] = kept_whole

    launch(weights, False)
    kept_whole = weights[missing()]
    return restore if kept_whole.size < weight.size // 16 else None
