"""The gradient of a convolution's filters. Its sums follow the shape alone, and not the threads."""

import math

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.launch.conv import winograd
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.conv.winograd import in_vectors
from fastnorm.launch.elementwise.copies import copied
from fastnorm.launch.images import Image, image

# They keep many threads busy.
_TASKS = 16
_TILE, _POSITIONS, _SLABS = 4, 36, 8
# Transformed values in one Job, which should stay in the last cache; and the fewest tiles worth a Job.
_VALUES_AT_ONCE, _FEWEST_TILES = 1 << 19, 192
# The share of a channel's gradients, at any one tap, that may be in doubt by chance.
_MOST_IN_DOUBT = 0.2


def _direct(source: Image, gradient: Image, geometry: Geometry) -> np.ndarray:
    dtype, groups = source.array.dtype, geometry.groups
    outputs, compute = geometry.outputs // groups, COMPUTE_TYPES[dtype]
    depth = geometry.channels // groups * math.prod(one.size for one in geometry.windows)
    products = kernels.products[compute]
    chunks = -(-outputs // products.chunk)
    slabs = max(_TASKS // (groups * chunks), 1)
    sums = np.zeros((slabs, groups, chunks, depth + 1, min(products.chunk, in_vectors(outputs))), compute)
    if len(source.array):
        numbers = (source.planar, gradient.planar, *geometry.window_numbers(), products.product)
        NOW.launch(kernels.convolution[dtype].filter_gradient, (source.array, gradient.array, sums), numbers)
    by_output = sums.sum(axis=0)[:, :, :depth].swapaxes(2, 3).reshape(groups, -1, depth)[:, :outputs]
    return by_output.reshape(geometry.outputs, -1, *(one.size for one in geometry.windows))


def _mended(
    result: np.ndarray,
    source: Image,
    gradient: Image,
    geometry: Geometry,
    channels: np.ndarray,
    outputs: np.ndarray,
) -> np.ndarray:
    """With direct sums for these input channels and these output channels. See winograd_taps.pxd."""
    if len(channels) / geometry.channels + len(outputs) / geometry.outputs > 0.5:
        return _direct(source, gradient, geometry)

    def some(of: Image, chosen: np.ndarray) -> Image:
        return image(NOW, "conv2d", of.array[:, chosen], False, geometry.ndim)

    if len(channels):
        result[:, channels] = _direct(
            some(source, channels), gradient, geometry._replace(channels=len(channels))
        )
    if len(outputs):
        result[outputs] = _direct(source, some(gradient, outputs), geometry._replace(outputs=len(outputs)))
    return result


def _by_winograd(source: Image, gradient: Image, geometry: Geometry) -> np.ndarray:
    x, grad, products, windows = (
        source.array,
        gradient.array,
        kernels.products[FLOAT32],
        geometry.window_numbers(),
    )
    (batch, outputs, *planes, height, width), layers = grad.shape, windows[0]
    slot, columns = in_vectors(geometry.channels), outputs + -outputs % products.lanes
    sums = NOW.empty((_POSITIONS, layers, slot, columns), FLOAT32)
    rows = batch * math.prod(planes) * -(-height // _TILE)
    tiles = max(_VALUES_AT_ONCE // (_POSITIONS * (layers * slot + columns)), _FEWEST_TILES)
    step = -(-rows // -(-rows * width // (tiles * _TILE)))
    numbers = source.planar, gradient.planar, 0, *windows, _TILE, products.product, 0, 0
    for first in range(0, rows, step):
        part = first, min(step, rows - first)
        NOW.launch(kernels.winograd[x.dtype].gradient, (x, sums, None, None, grad), (*numbers, *part), (0.0,))
    taps = NOW.empty((9, layers, geometry.channels, columns), FLOAT32)
    by_channel, by_output = np.empty(taps.shape[1:3], FLOAT32), np.empty((_SLABS, 9, columns), FLOAT32)
    NOW.launch(kernels.winograd[FLOAT32].gradient_taps, (sums, taps, by_channel, by_output))
    result = copied(NOW, taps[..., :outputs].transpose(), FLOAT32)
    result = result.reshape(outputs, -1, *(one.size for one in geometry.windows))
    doubted_channels = np.flatnonzero(by_channel.max(0) > _MOST_IN_DOUBT * outputs)
    doubted_outputs = np.flatnonzero(by_output.sum(0).max(0) > _MOST_IN_DOUBT * by_channel.size)
    return _mended(result, source, gradient, geometry, doubted_channels, doubted_outputs)


def filter_gradient(grad: np.ndarray, x: np.ndarray, geometry: Geometry, is_plain: bool) -> np.ndarray:
    source = image(NOW, "conv2d", x, False, geometry.ndim)
    dtype, sizes = source.array.dtype, [one.size for one in geometry.windows]
    gradient = image(NOW, "conv2d", grad.astype(dtype, copy=False), False, geometry.ndim)
    suits = geometry.groups == 1 and all(one[:3] == (3, 1, 1) for one in geometry.windows[-2:])
    batch, outputs, *planes, height, width = grad.shape
    lengths = batch * math.prod(planes), geometry.channels, math.prod(sizes[:-2]), outputs, height, width
    fast = suits and not is_plain and dtype != FLOAT64 and winograd.gradient_pays(*lengths)
    return (_by_winograd if fast else _direct)(source, gradient, geometry)
