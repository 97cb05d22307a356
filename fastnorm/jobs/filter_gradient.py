"""The gradient of a convolution's filters. Its sums follow the shape alone, and not the threads."""

import math
from functools import cache

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64
from fastnorm.jobs import winograd
from fastnorm.jobs.copies import copied
from fastnorm.jobs.geometry import Geometry
from fastnorm.jobs.images import Image, image
from fastnorm.jobs.matmul import matmul
from fastnorm.jobs.queue import NOW
from fastnorm.jobs.winograd import in_vectors
from fastnorm.runtime import isa

# They keep many threads busy.
_TASKS = 16
_TILE, _POSITIONS = 4, 36
# Transformed values in one Job, which should stay in the last cache; and the fewest tiles worth a Job.
_VALUES_AT_ONCE, _FEWEST_TILES = 1 << 19, 192


def _direct(source: Image, gradient: Image, geometry: Geometry) -> np.ndarray:
    dtype, groups = source.array.dtype, geometry.groups
    outputs, compute = geometry.outputs // groups, COMPUTE_TYPES[dtype]
    depth = geometry.channels // groups * math.prod(one.size for one in geometry.windows)
    products = isa.products[compute]
    chunks = -(-outputs // products.chunk)
    slabs = max(_TASKS // (groups * chunks), 1)
    sums = np.zeros((slabs, groups, chunks, depth + 1, min(products.chunk, in_vectors(outputs))), compute)
    if len(source.array):
        numbers = (source.planar, gradient.planar, *geometry.window_numbers(), products.product)
        NOW.launch(isa.convolution[dtype].filter_gradient, (source.array, gradient.array, sums), numbers)
    return sums.sum(axis=0)[:, :, :depth].swapaxes(2, 3).reshape(groups, -1, depth)[:, :outputs]


@cache
def _to_taps() -> np.ndarray:
    """From the positions in a tile to a filter's 9 taps."""
    transform = np.reshape(isa.winograd[FLOAT32].filter_transform(_TILE), (-1, 3))
    return np.kron(transform, transform).T.astype(FLOAT32, "C")


def _by_winograd(source: Image, gradient: Image, geometry: Geometry) -> np.ndarray:
    x, grad, products, windows = (
        source.array,
        gradient.array,
        isa.products[FLOAT32],
        geometry.window_numbers(),
    )
    (batch, outputs, *planes, height, width), layers = grad.shape, windows[0]
    slot, columns = in_vectors(geometry.channels), outputs + -outputs % products.lanes
    sums = NOW.empty((_POSITIONS, layers * slot * columns), FLOAT32)
    rows = batch * math.prod(planes) * -(-height // _TILE)
    tiles = max(_VALUES_AT_ONCE // (_POSITIONS * (layers * slot + columns)), _FEWEST_TILES)
    step = -(-rows // -(-rows * width // (tiles * _TILE)))
    numbers = source.planar, gradient.planar, 0, *windows, _TILE, products.product, 0, 0
    for first in range(0, rows, step):
        part = first, min(step, rows - first)
        NOW.launch(isa.winograd[x.dtype].gradient, (x, sums, None, None, grad), (*numbers, *part), (0.0,))
    taps = matmul(_to_taps(), sums).reshape(9, layers, slot, columns)
    return copied(NOW, taps[:, :, : geometry.channels, :outputs].transpose(), FLOAT32)


def filter_gradient(grad: np.ndarray, x: np.ndarray, geometry: Geometry, is_plain: bool) -> np.ndarray:
    source = image(NOW, "conv2d", x, False, geometry.ndim)
    dtype, sizes = source.array.dtype, [one.size for one in geometry.windows]
    gradient = image(NOW, "conv2d", grad.astype(dtype, copy=False), False, geometry.ndim)
    suits = geometry.groups == 1 and all(one[:3] == (3, 1, 1) for one in geometry.windows[-2:])
    batch, outputs, *planes, height, width = grad.shape
    lengths = batch * math.prod(planes), geometry.channels, math.prod(sizes[:-2]), outputs, height, width
    fast = suits and not is_plain and dtype != FLOAT64 and winograd.gradient_pays(*lengths)
    return (_by_winograd if fast else _direct)(source, gradient, geometry).reshape(outputs, -1, *sizes)
