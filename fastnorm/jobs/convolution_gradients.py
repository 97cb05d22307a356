"""The gradients of a convolution. That of its input is also the transposed convolution."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, NO_ACTIVATION, Pair
from fastnorm.arrays.region import broadcast_to
from fastnorm.jobs.convolver import Convolver, Geometry
from fastnorm.jobs.copies import copy
from fastnorm.jobs.filters import Filters
from fastnorm.jobs.images import Destination, Window, caller_axes, image, kernel_axes
from fastnorm.jobs.machine import run_program
from fastnorm.jobs.queue import NOW, Array, Epilogue, Queue
from fastnorm.jobs.winograd import in_vectors
from fastnorm.runtime import isa

# Tasks of the filters' gradient that keep many threads busy.
_TASKS = 16
_POINT = Window(1, 1, 1, 0)


class _Phase(NamedTuple):
    """Along one axis, every stride-th input, whose gradient is a convolution at stride 1."""

    inputs: slice
    taps: tuple[int, None, int]  # the arguments of a slice
    first_source: int
    window: Window
    padding_after: int


def _phases(window: Window, length: int, sources: int) -> Iterator[_Phase]:
    size, stride, dilation, padding = window
    common = math.gcd(stride, dilation)
    period, step = stride // common, dilation // common
    for last in range(size - 1, max(size - 1 - period, -1), -1):
        first, taps = (last * dilation - padding) % stride, last // period + 1
        offset = (first + padding - last * dilation) // stride
        if first < length and offset < sources:
            after = (length - first + stride - 1) // stride + (taps - 1) * step + offset - sources
            inner = Window(taps, 1, step if taps > 1 else 1, max(-offset, 0))
            yield _Phase(slice(first, None, stride), (last, None, -period), max(offset, 0), inner, after)


def swapped_filters(weight: np.ndarray, groups: int) -> np.ndarray:
    """With the input and output channels of each group exchanged."""
    outputs, channels, *sizes = weight.shape
    grouped = weight.reshape(groups, outputs // groups, channels, *sizes)
    return grouped.swapaxes(1, 2).reshape(groups * channels, outputs // groups, *sizes)


def _phase_filters(filters: Filters, groups: int, down: _Phase, across: _Phase) -> Filters:
    def cut() -> Filters:
        outputs, channels, *sizes = filters.weight.shape
        grouped = filters.weight.reshape(groups, outputs // groups, channels, *sizes).swapaxes(1, 2)
        shape = (groups * channels, outputs // groups, down.window.size, across.window.size)
        return Filters(grouped[..., slice(*down.taps), slice(*across.taps)], filters.bias, shape)

    return filters.part((groups, down.taps, across.taps), cut)


def _row_filters(filters: Filters, row: int) -> Filters:
    """One row of the window as a 1x1 convolution, whose outputs are (column, channel)."""

    def cut() -> Filters:
        outputs, channels, _, width = filters.weight.shape
        bias = None if filters.bias is None else broadcast_to(filters.bias, (width, channels))
        return Filters(filters.weight[:, :, row].transpose(), bias, (width * channels, outputs, 1, 1))

    return filters.part(row, cut)


def _tiles_rows(geometry: Geometry, x: Array, results: list[Array]) -> bool:
    """Whether the windows just cover the results, each row of a window being one run of memory."""
    axes = zip(geometry.windows, x.shape[2:], results[0].shape[2:])
    return (
        geometry.groups == 1
        and all(one[1:] == (one.size, 1, 0) and length == sources * one.size for one, sources, length in axes)
        and all(one.shape[1] == 1 or one.strides[3] == one.shape[1] * one.strides[1] for one in results)
    )


def transposed_convolution(
    queue: Queue,
    x: Array,
    filters: Filters,
    geometry: Geometry,
    plane: Pair,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
) -> Array:
    """`geometry` is that of the convolution from planes of the size `plane` to `x`."""
    source = image(queue, "conv2d", x, False)
    x, (down, across), (batch, _, height, width) = source.array, geometry.windows, source.array.shape
    to = Destination(queue, "conv2d", source, (batch, geometry.channels, *plane), out, any_layout=True)
    results = [to.array, *(epilogue.operands if epilogue else ())]

    def convolve(part: Filters, inner: Geometry, x: Array, pieces: list[Array]) -> None:
        following = epilogue and epilogue._replace(operands=pieces[1:])
        Convolver("conv2d", part, inner, NO_ACTIVATION).job(queue, x, None, pieces[0], following)

    if _tiles_rows(geometry, x, results):
        inner = Geometry((_POINT, _POINT), (0, 0), geometry.outputs, across.size * geometry.channels, 1)
        shape = (batch, height, down.size, width, inner.outputs)
        runs = [caller_axes(one, True).reshape(shape) for one in results]
        for row in range(down.size):
            convolve(
                _row_filters(filters, row), inner, x, [kernel_axes(one[:, :, row], True) for one in runs]
            )
        return to.result()
    phases = list(itertools.product(*map(_phases, geometry.windows, plane, (height, width))))
    afterwards = None
    if len(phases) < down.stride * across.stride:
        copy(queue, to.array, np.zeros((), x.dtype) if filters.bias is None else filters.bias[:, None, None])
        afterwards, epilogue = epilogue, None
    for rows, columns in phases:
        windows, after = (rows.window, columns.window), (rows.padding_after, columns.padding_after)
        convolve(
            _phase_filters(filters, geometry.groups, rows, columns),
            Geometry(windows, after, geometry.outputs, geometry.channels, geometry.groups),
            x[:, :, rows.first_source :, columns.first_source :],
            [one[:, :, rows.inputs, columns.inputs] for one in results],
        )
    if afterwards:
        run_program(queue, afterwards.program, results)
    return to.result()


def filter_gradient(grad: np.ndarray, x: np.ndarray, geometry: Geometry) -> np.ndarray:
    source = image(NOW, "conv2d", x, False)
    dtype, groups, (down, across) = source.array.dtype, geometry.groups, geometry.windows
    gradient = image(NOW, "conv2d", grad.astype(dtype, copy=False), False)
    outputs, depth = geometry.outputs // groups, geometry.channels // groups * down.size * across.size
    products = isa.products[COMPUTE_TYPES[dtype]]
    chunks = -(-outputs // products.chunk)
    # The slabs follow the shape alone, so that the bits do not follow the threads.
    slabs = max(_TASKS // (groups * chunks), 1)
    sums = np.zeros(
        (slabs, groups, chunks, depth + 1, min(products.chunk, in_vectors(outputs))), COMPUTE_TYPES[dtype]
    )
    if len(x):
        numbers = (source.planar, gradient.planar, *down, *across, products.product)
        NOW.launch(isa.convolution[dtype].filter_gradient, (source.array, gradient.array, sums), numbers)
    by_output = sums.sum(axis=0)[:, :, :depth].swapaxes(2, 3).reshape(groups, -1, depth)[:, :outputs]
    return by_output.reshape(geometry.outputs, -1, down.size, across.size)
