"""Keeps in a quarter of their size what it takes to have weights back exactly from their Winograd form."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.launch.conv import _remainders


def restorer(
    weight: np.ndarray, form: np.ndarray, products: ModuleType, tile: int
) -> Callable[[np.ndarray], None] | None:
    """None if it would save too little. `weight` is dense float32, and `products` made the form."""
    shape, matrix = (
        (len(weight), -1, 9),
        np.reshape(kernels.winograd[FLOAT32].filter_transform(tile), (-1, 3)),
    )
    gains = matrix[0, 0], matrix[1, 1] - matrix[2, 1], matrix[-1, 2]
    remainders = NOW.empty((weight.size,), np.dtype(np.int8))

    def launch(array: np.ndarray, restores: bool) -> None:
        numbers = tile + 2, products.chunk, products.panel, restores
        NOW.launch(_remainders.remainders, (array.reshape(shape), remainders, form), numbers, gains)

    def missing() -> np.ndarray:
        return np.flatnonzero(remainders == _remainders.missing)

    def restore(to: np.ndarray) -> None:
        launch(to, True)
        to.reshape(-1)[missing()] = whole

    launch(weight, False)
    whole = weight.reshape(-1)[missing()]
    return restore if whole.size < weight.size // 2 else None
