"""What NumPy's broadcasting does to shapes and strides."""

import numpy as np

from fastnorm.arrays.arguments import Shape


def padded(shape: Shape, rank: int) -> Shape:
    """Return the shape with the leading axes of length 1 that bring it to this rank."""
    return (1,) * (rank - len(shape)) + shape


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """Return a view in which each axis that only repeats its elements has length 1."""
    if 0 not in array.strides:
        return array
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
