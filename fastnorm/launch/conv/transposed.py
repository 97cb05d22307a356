"""Transposed convolution, which is also the gradient of a convolution's input."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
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
from fastnorm.launch.conv.geometry import Geometry, in_vectors
from fastnorm.launch.elementwise.activations import NO_ACTIVATION, launch_activation
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.launch.elementwise.machine import run_program
from fastnorm.launch.elementwise.reductions import is_finite
from fastnorm.launch.images import Destination, caller_axes, fitted, image, image_order, kernel_axes, sliced
from fastnorm.runtime.precision import effective

# A 3x3 window costs as much as so many taps, where there are pixels enough to repay its larger filters.
_WINOGRAD_TAPS, _MANY_PIXELS = 3, 512
# What it costs to copy an element, in multiply-adds.
_COPY_COST = 30
# So many channels fill the vectors of a channels-last result.
_WIDE = 8


class _Phase(NamedTuple):
    """Every stride-th output along one axis. These outputs are a convolution at stride 1."""

    inputs: slice
    taps: tuple[int, None, int]  # the arguments of a slice
    first_source: int
    window: Window
    padding_after: int
    joined: int = 1  # so many neighbouring phases, from this one on, are convolved as further outputs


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
    *_, windows, after, _ = zip(*phases)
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
        shape = (groups * channels * joined, outputs // groups, *(phase.window.size for phase in phases))
        keys = [slice(*phase.taps) for phase in phases]
        if joined == 1:
            return filters.derived(sliced(grouped, keys), filters.bias, shape)
        last, _, step = phases[-1].taps
        by_phase = grouped.reshape(channels, outputs, *sizes[:-1], -1, -step)
        keys[-1:] = slice(None, None, -1), slice(last % -step, last % -step + joined)
        weight = sliced(by_phase, keys).transpose(by_phase.ndim - 1, *range(by_phase.ndim - 1))
        bias = None if filters.bias is None else broadcast_to(filters.bias, (joined, channels))
        return filters.derived(weight, bias, shape)

    joined = phases[-1].joined
    return filters.cached((groups, joined, *(phase.taps for phase in phases)), cut)


def _can_join_columns(geometry: Geometry, results: list[Array]) -> bool:
    """Whether the phases along a row have equal windows, and their outputs adjoin like a pixel's channels."""
    size, stride, dilation, _ = geometry.windows[-1]
    return (
        geometry.groups == dilation == 1 < stride
        and size % stride == 0
        and all(
            array.shape[1] == 1 or array.strides[-1] == array.shape[1] * array.strides[1] for array in results
        )
        and results[0].shape[-1] % stride == 0
    )


def _joined(phases: Iterable[_Phase]) -> Iterator[_Phase]:
    """Join the phases that read the same sources. They come from right to left."""
    for _, alike in itertools.groupby(phases, lambda phase: (phase.first_source, phase.window.padding)):
        *rest, leftmost = alike
        yield leftmost._replace(joined=len(rest) + 1)


def _outputs_of(result: Array, phases: Sequence[_Phase]) -> Array:
    *others, (columns, *_, joined) = phases
    if joined == 1:
        return sliced(result, [phase.inputs for phase in phases])
    rows = caller_axes(sliced(result, [*(phase.inputs for phase in others), slice(None)]), True)
    *leading, width, channels = rows.shape
    runs = rows.reshape(*leading, width // columns.step, columns.step * channels)
    return kernel_axes(runs[..., columns.start * channels : (columns.start + joined) * channels], True)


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
    sizes = [_shared_window(window)[0].size for window in windows]
    outputs = channels * math.prod(window.stride for window in windows)
    is_large = nominal(x.size) >= _MANY_PIXELS * depth
    taps = _WINOGRAD_TAPS if sizes == [3, 3] and is_large and x.dtype != FLOAT64 else math.prod(sizes)
    apart = geometry.taps * depth * in_vectors(channels)
    return taps * depth * in_vectors(outputs) + _COPY_COST * outputs < apart


def _fill_with_bias(queue: Queue, out: Array, bias: Array | None, activation: FusedActivation) -> None:
    values = np.zeros(1, out.dtype) if bias is None else bias
    if activation.kind:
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

    def by_phases(x: Array, results: list[Array], epilogue: Epilogue | None) -> None:
        by_axis = [list(phases) for phases in map(_phases, windows, plane, lengths)]
        leaves_gaps = any(len(phases) < window.stride for phases, window in zip(by_axis, windows))
        if leaves_gaps:
            _fill_with_bias(queue, results[0], filters.bias, activation)
        if _can_join_columns(geometry, results):
            by_axis[-1] = list(_joined(by_axis[-1]))
        for phases in itertools.product(*by_axis):
            _, _, firsts, inner_windows, after, joined = zip(*phases)
            convolve(
                _phase_filters(filters, geometry.groups, phases),
                Geometry(
                    inner_windows, after, geometry.outputs, geometry.channels * joined[-1], geometry.groups
                ),
                sliced(x, [slice(first, None) for first in firsts]),
                [_outputs_of(array, phases) for array in results],
                None if leaves_gaps else epilogue,
            )
        if leaves_gaps and epilogue:
            run_program(queue, epilogue.program, results)

    def apart() -> None:
        if not (to.planar and windows[-1].stride > 1 and geometry.channels // geometry.groups >= _WIDE):
            by_phases(x, results, epilogue)
            return
        # Each phase would otherwise transpose all of x, and scatter its outputs over the rows of planes.
        sums = queue.empty(to.array.shape, x.dtype, image_order(False, x.ndim))
        by_phases(fitted(queue, x, x.dtype, planar=False), [sums], None)
        copy(queue, to.array, sums)
        if epilogue:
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
