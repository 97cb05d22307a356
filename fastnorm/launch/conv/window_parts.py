"""A large or strided window as a sum of 3x3 parts, for Winograd's convolution."""

import itertools

import numpy as np

from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.conv.filters import transformed
from fastnorm.launch.elementwise.copies import copy


def part_offsets(size: int, stride: int) -> list[int]:
    """The first taps of the parts that a window splits into, each of three taps a stride apart."""
    return [tap for tap in range(size) if tap % (3 * stride) < stride]


def transformed_parts(queue: Queue, weight: Array, tile: int, with_blas: bool, *strides: int) -> Array:
    """The parts count as further channels, and zeros fill them up."""
    (outputs, channels, *sizes), (down, across) = weight.shape, strides
    corners = list(itertools.product(*map(part_offsets, sizes, strides)))
    parts = queue.empty((outputs, len(corners), channels, 3, 3), weight.dtype)
    copy(queue, parts, np.zeros((), weight.dtype))
    for part, (y, x) in enumerate(corners):
        taps = weight[:, :, y : y + 3 * down : down, x : x + 3 * across : across]
        copy(queue, parts[:, part, :, : taps.shape[2], : taps.shape[3]], taps)
    return transformed(queue, parts, tile, with_blas)
