"""Transposed convolution, which is also the gradient of a convolution's input."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT64, Shape
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import overlaps
from fastnorm.arrays.region import Region, broadcast_to
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.executor.signatures.base import FusedActivation, Window
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import POINT, Geometry, in_vectors
from fastnorm.launch.elementwise.activations import NO_ACTIVATION, launch_activation
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.launch.elementwise.machine import run_program
from fastnorm.launch.elementwise.reductions import is_finite
from fastnorm.launch.images import Destination, caller_axes, image, image_order, kernel_axes, sliced
from fastnorm.runtime.precision import effective

# A 3x3 window costs as much as so many taps, where there are pixels enough to repay its larger filters.
_WINOGRAD_TAPS, _MANY_PIXELS = 3, 512
# What it costs to copy an element, in multiply-adds.
_COPY_COST = 30


class _Phase(NamedTuple):
    """Every stride-th output along one axis. These outputs are a convolution at stride 1."""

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


@lru_cache(256)
def _as_one_convolution(
    geometry: Geometry, plane: Shape, lengths: Shape
) -> tuple[Geometry, Sequence[_Phase]] | None:
    """Find the convolution of the whole source that gives the whole result, if there is one."""
    if any(window.stride != 1 for window in geometry.windows):
        return None
    phases = next(itertools.product(*map(_phases, geometry.windows, plane, lengths)), None)
    if phases is None or any(phase.first_source for phase in phases):
        return None
    *_, windows, after = zip(*phases)
    return Geometry(windows, after, geometry.outputs, geometry.channels, geometry.groups), phases


def swapped_filters(weight: np.ndarray, groups: int) -> np.ndarray:
    """Exchange the input and output channels of each group."""
    outputs, channels, *sizes = weight.shape
    grouped = weight.reshape(groups, outputs // groups, channels, *sizes)
    return grouped.swapaxes(1, 2).reshape(groups * channels, outputs // groups, *sizes)


def _phase_filters(filters: Filters, groups: int, phases: Sequence[_Phase]) -> Filters:
    def cut() -> Filters:
        outputs, channels, *sizes = filters.weight.shape
        grouped = filters.weight.reshape(groups, outputs // groups, channels, *sizes).swapaxes(1, 2)
        shape = (groups * channels, outputs // groups, *(phase.window.size for phase in phases))
        return filters.derived(sliced(grouped, [slice(*phase.taps) for phase in phases]), filters.bias, shape)

    return filters.cached((groups, *(phase.taps for phase in phases)), cut)


def _row_filters(filters: Filters, row: Shape) -> Filters:
    """Make one row of the window into a 1x1 convolution, whose outputs are (column, channel)."""

    def cut() -> Filters:
        outputs, channels, *others, width = filters.weight.shape
        bias = None if filters.bias is None else broadcast_to(filters.bias, (width, channels))
        shape = width * channels, outputs, *[1] * (len(others) + 1)
        key: tuple[int | slice, ...] = (slice(None), slice(None), *row)
        return filters.derived(filters.weight[key].transpose(), bias, shape)

    return filters.cached(row, cut)


def _tiles_rows(geometry: Geometry, x: Array, results: list[Array]) -> bool:
    """Whether the windows just cover the results, each row of a window being one run of memory."""
    axes = zip(geometry.windows, x.shape[2:], results[0].shape[2:])
    return (
        geometry.groups == 1
        and all(
            window[1:] == (window.size, 1, 0) and length == sources * window.size
            for window, sources, length in axes
        )
        and all(
            array.shape[1] == 1 or array.strides[-1] == array.shape[1] * array.strides[1] for array in results
        )
    )


def _shared_window(window: Window) -> tuple[Window, int]:
    """Return the window of sources that all phases between them read, and its padding after."""
    size, stride, _, padding = window
    before, after = (size - 1 - padding) // stride, (stride - 1 + padding) // stride
    return Window(before + 1 + after, 1, 1, before), after


def _all_phases(filters: Filters, geometry: Geometry) -> Filters:
    """Make filters for the shared windows, with outputs (row's phase, column's phase, channel)."""

    def spread() -> Filters:
        weight = np.asarray(filters.weight)
        for axis, window in enumerate(geometry.windows, -2):
            size, _, _, before = _shared_window(window)[0]
            taps = (
                np.arange(window.stride)[:, None]
                + window.padding
                - (np.arange(size) - before) * window.stride
            )
            weight = np.pad(weight, [(0, 0)] * (weight.ndim + axis) + [(0, 1)] + [(0, 0)] * (-1 - axis))
            weight = np.moveaxis(
                weight.take(np.where((taps < 0) | (taps >= window.size), window.size, taps), axis),
                axis - 1,
                1,
            )
        # Now (source channel, column's phase, row's phase, channel, row, column).
        weight = weight.transpose(2, 1, 3, 0, 4, 5)
        bias = (
            None
            if filters.bias is None
            else np.tile(np.asarray(filters.bias), weight.shape[0] * weight.shape[1])
        )
        return Filters(weight.reshape(-1, *weight.shape[3:]), bias, unpadded=filters.weight.swapaxes(0, 1))

    return filters.cached("all phases", spread)


def _phases_go_together(geometry: Geometry, x: Array, plane: Shape) -> bool:
    """Together the phases may fill the vectors that few channels leave empty, or suit Winograd's method."""
    windows, _, channels, depth, groups = geometry
    if (
        groups > 1
        or len(windows) > 2
        or any(window.dilation > 1 or window.padding >= window.size for window in windows)
    ):
        return False
    if any(length != window.stride * sources for window, length, sources in zip(windows, plane, x.shape[2:])):
        return False
    # Winograd's guard allows for zeros along one edge of a window, and no more.
    if any(window.size // window.stride < _shared_window(window)[0].size - 1 for window in windows):
        return False
    sizes, outputs = (
        [_shared_window(window)[0].size for window in windows],
        channels * math.prod(window.stride for window in windows),
    )
    is_large = nominal(x.size) >= _MANY_PIXELS * depth
    taps = _WINOGRAD_TAPS if sizes == [3, 3] and is_large and x.dtype != FLOAT64 else math.prod(sizes)
    apart = geometry.taps * depth * in_vectors(channels)
    return taps * depth * in_vectors(outputs) + _COPY_COST * outputs < apart


def _fill_with_bias(queue: Queue, out: Array, bias: Array | None, activation: FusedActivation) -> None:
    values = np.zeros(1, out.dtype) if bias is None else bias
    if activation[0]:
        values = copied(queue, values, COMPUTE_TYPES[out.dtype])
        launch_activation(queue, values, None, values, activation)
    copy(queue, out, values[(..., *[None] * (out.ndim - 2))])


def transposed_convolution(
    queue: Queue,
    x: Array,
    filters: Filters,
    geometry: Geometry,
    plane: Shape,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
    *,
    function: str = "conv2d",
    nhwc: bool = False,
    activation: FusedActivation = NO_ACTIVATION,
    algorithm: str = "auto",
    precision: str = "default",
    in_plan: bool,
) -> Array:
    """`geometry` is that of the convolution from the spatial lengths `plane` to `x`."""
    is_plain = not in_plan and out is None and not (epilogue or nhwc) and x.ndim == geometry.ndim
    if is_plain and (whole := _as_one_convolution(geometry, tuple(plane), x.shape[2:])):
        # As the gradient of most layers is: one convolution, with no phases to put together.
        part = _phase_filters(filters, geometry.groups, whole[1])
        convolver = Convolver(function, part, whole[0], activation, algorithm, False, precision)
        return convolver.job(queue, x, None, None, in_plan=False)
    source, windows = image(queue, function, x, nhwc, geometry.ndim), geometry.windows
    x, (batch, _, *lengths) = source.array, source.array.shape
    to = Destination(queue, function, source, (batch, geometry.channels, *plane), out, any_layout=True)
    results = [to.array, *(kernel_axes(array, nhwc) for array in (epilogue.operands if epilogue else ()))]
    if isinstance(out, np.ndarray) and overlaps(out, filters.weight, filters.bias):
        filters = filters.derived(
            np.array(filters.weight), None if filters.bias is None else np.array(filters.bias)
        )

    def convolve(
        part: Filters, inner: Geometry, x: Array, pieces: list[Array], fused: Epilogue | None
    ) -> None:
        fused = fused and fused._replace(operands=pieces[1:])
        convolver = Convolver(function, part, inner, activation, algorithm, False, precision)
        convolver.job(queue, x, None, pieces[0], fused, in_plan=in_plan)

    if _tiles_rows(geometry, x, results):
        run, rank = windows[-1].size * geometry.channels, len(windows)
        inner = Geometry((POINT,) * rank, (0,) * rank, geometry.outputs, run, 1)
        for row in np.ndindex(*(window.size for window in windows[:-1])):
            key = slice(None), *(slice(at, None, window.size) for at, window in zip(row, windows))
            runs = [caller_axes(array, True)[key].reshape(batch, *lengths, run) for array in results]
            convolve(
                _row_filters(filters, row), inner, x, [kernel_axes(array, True) for array in runs], epilogue
            )
        return to.result()

    def together() -> None:
        (down, across), channels = (window.stride for window in windows), geometry.channels
        shared, after = zip(*map(_shared_window, windows))
        inner = Geometry(shared, after, geometry.outputs, down * across * channels, 1)
        sums = queue.empty((batch, inner.outputs, *lengths), x.dtype, image_order(to.planar))
        convolve(_all_phases(filters, geometry), inner, x, [sums], None)
        for row, column in np.ndindex(down, across):
            first = (row * across + column) * channels
            copy(queue, to.array[:, :, row::down, column::across], sums[:, first : first + channels])
        if epilogue:
            run_program(queue, epilogue.program, results)

    def apart() -> None:
        every_phase = list(itertools.product(*map(_phases, windows, plane, lengths)))
        leaves_gaps = len(every_phase) < math.prod(window.stride for window in windows)
        if leaves_gaps:
            _fill_with_bias(queue, to.array, filters.bias, activation)
        for phases in every_phase:
            inputs, _, firsts, inner_windows, after = zip(*phases)
            convolve(
                _phase_filters(filters, geometry.groups, phases),
                Geometry(inner_windows, after, geometry.outputs, geometry.channels, geometry.groups),
                sliced(x, [slice(first, None) for first in firsts]),
                [sliced(array, inputs) for array in results],
                None if leaves_gaps else epilogue,
            )
        if leaves_gaps and epilogue:
            run_program(queue, epilogue.program, results)

    # The joint filters take time to make, so only a plan has them.
    may_join = in_plan and algorithm == "auto" and effective(precision) != "high"
    is_known = Region not in (type(filters.weight), type(filters.bias))
    if may_join and is_known and _phases_go_together(geometry, x, plane):
        # The joint filters are padded with zeros, which would carry a NaN or an infinity past its windows.
        queue.choose(is_finite(queue, x), together, apart)
    else:
        apart()
    return to.result()
