"""Finds the axes along which a small array varies, once NumPy has broadcast it against a large one."""

from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.broadcasting import padded
from fastnorm.operators.base import Traced


def varying_axes(shape: Shape, rank: int) -> list[int]:
    return [axis for axis, length in enumerate(padded(shape, rank)) if length != 1]


def varies_within(shape: Shape, axes: Sequence[int], whole: Shape) -> bool:
    rank = len(whole)
    return len(shape) <= rank and all(
        axis in axes and whole[axis] not in (0, 1) for axis in varying_axes(shape, rank)
    )


def as_parameter(array: Traced, axes: Sequence[int], whole: Shape) -> Traced:
    """Give the array exactly the lengths of `axes`, which it varies within."""
    lengths = padded(array.shape, len(whole))
    given, wanted = [lengths[axis] for axis in axes], [whole[axis] for axis in axes]
    return array.reshape(given) if given == wanted else np.broadcast_to(array.reshape(given), wanted)
