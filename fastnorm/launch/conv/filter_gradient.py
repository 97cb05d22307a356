"""The gradient of a convolution's filters. Its sums follow the shape alone, and not the threads."""

import math

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64, Shape
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.executor.signatures.convolution import ConvCall, FilterGradientCall
from fastnorm.executor.signatures.winograd import (
    GradientTapsCall,
    Parts,
    WinogradGradient1dCall,
    WinogradGradientCall,
)
from fastnorm.launch.conv import winograd_costs, winograd_parts
from fastnorm.launch.conv.geometry import Geometry, in_vectors
from fastnorm.launch.conv.winograd_parts import Sheets
from fastnorm.launch.elementwise.activations import NO_ACTIVATION
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.launch.elementwise.reductions import total
from fastnorm.launch.images import Image, fitted, image

# The direct sum is cut into at least so many tasks, which keep many threads busy.
_TASKS = 16
_TILE, _POSITIONS, _SLABS = 4, 36, 8
# Transformed values in one Job, which should stay in the last cache; and the fewest tiles worth a Job.
_VALUES_AT_ONCE, _FEWEST_TILES = 1 << 19, 192
# The share of a channel's gradients, at any one tap, that may be in doubt by chance.
_MOST_IN_DOUBT = 0.2


def _zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """They come from the queue, so that the call cache can replay the Job that adds to them."""
    zeros = NOW.empty(shape, dtype)
    zeros.fill(0)
    return zeros


def _direct(source: Image, gradient: Image, geometry: Geometry) -> np.ndarray:
    dtype, groups = source.array.dtype, geometry.groups
    outputs, compute = geometry.outputs // groups, COMPUTE_TYPES[dtype]
    depth = geometry.channels // groups * geometry.taps
    products = kernels.products[compute]
    chunks = -(-outputs // products.chunk)
    slabs = max(_TASKS // (groups * chunks), 1)
    sums = _zeros((slabs, groups, chunks, depth + 1, min(products.chunk, in_vectors(outputs))), compute)
    if source.array.shape[0]:
        call = FilterGradientCall(
            x=source.array,
            grad=gradient.array,
            sums=sums,
            x_is_planar=source.planar,
            grad_is_planar=gradient.planar,
            windows=geometry.as_volume(),
            multiply=products.product,
        )
        NOW.launch(kernels.convolution[dtype].filter_gradient, call)
    summed = total(sums[:, :, :, :depth], (0,), is_replayed=True)[0]
    by_output = summed.swapaxes(2, 3).reshape(groups, -1, depth)[:, :outputs]
    return by_output.reshape(geometry.outputs, -1, *geometry.sizes)


def _depthwise(source: Image, gradient: Image, geometry: Geometry) -> np.ndarray:
    """The kernel reads planes. Copying other layouts costs less than the direct sum's idle lanes would."""
    dtype, channels = source.array.dtype, geometry.channels
    x, grad = (fitted(NOW, array, dtype, planar=True) for array in (source.array, gradient.array))
    sums = _zeros((-(-_TASKS // channels), channels, geometry.taps), COMPUTE_TYPES[dtype])
    if x.shape[0]:
        call = FilterGradientCall(
            x=x,
            grad=grad,
            sums=sums,
            x_is_planar=True,
            grad_is_planar=True,
            windows=geometry.as_volume(),
            multiply=kernels.products[sums.dtype].product,
        )
        NOW.launch(kernels.convolution[dtype].depthwise_gradient, call)
    summed = total(sums, (0,), is_replayed=True)
    return summed.reshape(channels, 1, *geometry.sizes)


def _with_direct_sums(
    result: np.ndarray,
    source: Image,
    gradient: Image,
    geometry: Geometry,
    *doubts: np.ndarray,
) -> np.ndarray:
    """Sum the gradients of the doubted input channels and outputs again. See winograd_taps.pxd."""
    if not any(doubted.any() for doubted in doubts):
        return result
    channels, outputs = (np.flatnonzero(doubted.any(0)) for doubted in doubts)
    if len(channels) / geometry.channels + len(outputs) / geometry.outputs > 0.5:
        return _direct(source, gradient, geometry)

    def some(whole: Image, chosen: np.ndarray) -> Image:
        return image(NOW, "conv2d", np.asarray(whole.array)[:, chosen], False, geometry.ndim)

    if len(channels):
        result[:, channels] = _direct(
            some(source, channels), gradient, geometry._replace(channels=len(channels))
        )
    if len(outputs):
        result[outputs] = _direct(source, some(gradient, outputs), geometry._replace(outputs=len(outputs)))
    return result


def _call(source: Image, gradient: Image, geometry: Geometry, sums: np.ndarray) -> ConvCall:
    return ConvCall(
        x=source.array,
        filters=sums,
        bias=None,
        residual=None,
        out=gradient.array,
        x_is_planar=source.planar,
        out_is_planar=gradient.planar,
        windows=geometry.as_volume(),
        groups=1,
        activation=NO_ACTIVATION,
        multiply=kernels.products[FLOAT32].product,
    )


def _taps_of(
    sums: np.ndarray, geometry: Geometry, count: int, parts: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gradient as (tap, layer, channel, output), and bools that doubt channels and outputs.

    Those have a column for each channel, or for each output.
    """
    _, layers, _, columns = sums.shape
    taps = NOW.empty((count, layers, geometry.channels, columns), FLOAT32)
    by_channel = NOW.empty(taps.shape[1:3], FLOAT32)
    by_output = NOW.empty((parts * _SLABS, count, columns), FLOAT32)
    call = GradientTapsCall(
        sums=sums,
        taps=taps,
        channel_doubts=by_channel,
        output_doubts=by_output,
        is_square=len(sums) == _POSITIONS,
    )
    NOW.launch(kernels.winograd[FLOAT32].gradient_taps, call)
    doubted_channels = by_channel > _MOST_IN_DOUBT * geometry.outputs
    # Each part of a window has transforms of its own, so the doubts of one are not spread over all.
    by_part = total(by_output.reshape(parts, _SLABS, count, columns), (1,), is_replayed=True)
    doubted_outputs = by_part.reshape(-1, columns) > _MOST_IN_DOUBT * by_channel.size / parts
    return taps[..., : geometry.outputs], doubted_channels, doubted_outputs


def _by_winograd(source: Image, gradient: Image, geometry: Geometry) -> np.ndarray:
    (batch, outputs, *planes, height, width), layers = gradient.array.shape, geometry.as_volume().deep.size
    slot, columns = in_vectors(geometry.channels), outputs + -outputs % kernels.products[FLOAT32].lanes
    sums = NOW.empty((_POSITIONS, layers, slot, columns), FLOAT32)
    rows = batch * math.prod(planes) * -(-height // _TILE)
    tiles = max(_VALUES_AT_ONCE // (_POSITIONS * (layers * slot + columns)), _FEWEST_TILES)
    jobs = -(-rows * width // (tiles * _TILE))
    step, conv = -(-rows // jobs), _call(source, gradient, geometry, sums)
    for first in range(0, rows, step):
        call = WinogradGradientCall(conv=conv, first_row=first, rows=min(step, rows - first))
        NOW.launch(kernels.winograd[source.array.dtype].gradient, call)
    taps, *doubted = _taps_of(sums, geometry, 9)
    result = copied(NOW, taps.transpose(), FLOAT32)
    result = result.reshape(outputs, -1, *geometry.sizes)
    return _with_direct_sums(result, source, gradient, geometry, *doubted)


def _along_one_axis(
    source: Image, gradient: Image, geometry: Geometry, sheets: Sheets, parts: Parts
) -> np.ndarray:
    (_, _, channels, outputs, _), layers, down = geometry, geometry.as_volume().deep.size, sheets.down
    columns, each = outputs + -outputs % kernels.products[FLOAT32].lanes, layers * sheets.across.size
    depth = len(parts.firsts) * each * channels
    sums = NOW.empty((parts.points, depth + depth % 2, columns), FLOAT32)[:, :depth]
    sums = sums.reshape(parts.points, -1, channels, columns)
    read = len(parts.firsts) * sheets.across.stride * sheets.channels
    tiles = max(_VALUES_AT_ONCE // (parts.points * (read + columns)), _FEWEST_TILES)
    shares, conv = -(-sheets.tiles(parts) // tiles), _call(source, gradient, geometry, sums)
    for share in range(shares):
        call = WinogradGradient1dCall(conv=conv, share=share, shares=shares, parts=parts)
        NOW.launch(kernels.winograd[source.array.dtype].gradient_1d, call)
    taps, *doubted = _taps_of(sums, geometry, parts.taps, len(parts.firsts))
    by_part = taps.reshape(parts.taps, len(parts.firsts), layers, -1, channels, outputs).transpose(
        1, 5, 4, 2, 0, 3
    )
    result = NOW.empty((outputs, channels, layers, down.size, sheets.across.size), FLOAT32)
    for number, first in enumerate(parts.firsts):
        count = parts.taps - (number >= parts.long)
        copy(NOW, result[..., first :: down.stride, :][..., :count, :], by_part[number, ..., :count, :])
    result = result.reshape(outputs, channels, *geometry.sizes)
    return _with_direct_sums(result, source, gradient, geometry, *doubted)


def filter_gradient(grad: np.ndarray, x: np.ndarray, geometry: Geometry, is_plain: bool) -> np.ndarray:
    source = image(NOW, "conv2d", x, False, geometry.ndim)
    dtype, layers = source.array.dtype, geometry.as_volume().deep.size
    gradient = image(NOW, "conv2d", grad.astype(dtype, copy=False), False, geometry.ndim)
    if geometry.is_depthwise:
        return _depthwise(source, gradient, geometry)
    if is_plain or dtype == FLOAT64 or geometry.groups > 1 or not grad.size:
        return _direct(source, gradient, geometry)
    if all(window[:3] == (3, 1, 1) for window in geometry.windows[-2:]):
        batch, outputs, *planes, height, width = grad.shape
        lengths = winograd_costs.Sizes(batch * math.prod(planes), geometry.channels, outputs, height, width)
        if winograd_costs.gradient_pays(lengths, layers):
            return _by_winograd(source, gradient, geometry)
    elif winograd_parts.can_transform(geometry) and not winograd_parts.may_read_only_padding(geometry):
        sheets = winograd_parts.sheets_of(geometry, grad.shape)
        # Taking the sums back to taps costs about what transforming the filters does.
        cost, parts = winograd_parts.choose_parts(
            sheets, in_plan=False, packs_every_time=True, is_gradient=True
        )
        if parts and cost < 1:
            return _along_one_axis(source, gradient, geometry, sheets, parts)
    return _direct(source, gradient, geometry)
