"""The gradients of a convolution. That of its input is also the transposed convolution."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, NO_ACTIVATION, Pair
from fastnorm.jobs.convolver import Convolver, Geometry
from fastnorm.jobs.images import Destination, Window, image
from fastnorm.jobs.queue import NOW
from fastnorm.jobs.winograd import in_vectors
from fastnorm.runtime import isa

# Output channels in one task of filter_gradient.pxi, and the tasks that keep many threads busy.
_CHUNK, _TASKS = 64, 16


class _Phase(NamedTuple):
    """Along one axis, every stride-th input, whose gradient is a convolution at stride 1."""

    inputs: slice
    taps: list[int]
    first_source: int
    window: Window
    padding_after: int


def _phases(window: Window, length: int, sources: int) -> Iterator[_Phase]:
    size, stride, dilation, padding = window
    taps_by_phase: dict[int, list[int]] = {}
    for tap in reversed(range(size)):
        taps_by_phase.setdefault((tap * dilation - padding) % stride, []).append(tap)
    for first, taps in taps_by_phase.items():
        offset, step = (
            (first + padding - taps[0] * dilation) // stride,
            dilation // math.gcd(stride, dilation),
        )
        if first < length and offset < sources:
            after = len(range(first, length, stride)) + (len(taps) - 1) * step + offset - sources
            inner = Window(len(taps), 1, step if len(taps) > 1 else 1, max(-offset, 0))
            yield _Phase(slice(first, None, stride), taps, max(offset, 0), inner, after)


def swapped_filters(weight: np.ndarray, groups: int) -> np.ndarray:
    """With the input and output channels of each group exchanged."""
    outputs, channels, *sizes = weight.shape
    grouped = weight.reshape(groups, outputs // groups, channels, *sizes)
    return grouped.swapaxes(1, 2).reshape(groups * channels, outputs // groups, *sizes)


class TransposedConvolver:
    """Takes planes of the size `sources`, which a convolution makes, back to the size `plane`."""

    def __init__(
        self, weight: np.ndarray, bias: np.ndarray | None, geometry: Geometry, plane: Pair, sources: Pair
    ) -> None:
        swapped = swapped_filters(weight, geometry.groups)
        self._shape, self._bias = (geometry.channels, *plane), bias
        self._parts = []
        for down, across in itertools.product(*map(_phases, geometry.windows, plane, sources)):
            windows, after = (down.window, across.window), (down.padding_after, across.padding_after)
            inner = Geometry(windows, after, geometry.outputs, geometry.channels, geometry.groups)
            filters = swapped[:, :, down.taps][..., across.taps]
            self._parts.append((down, across, Convolver("conv2d", filters, bias, inner, NO_ACTIVATION)))
        self._covers = len(self._parts) == math.prod(window.stride for window in geometry.windows)

    def __call__(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        source = image(NOW, "conv2d", x, False)
        to = Destination(NOW, "conv2d", source, (len(x), *self._shape), out, any_layout=True)
        if not self._covers:
            to.array[...] = 0 if self._bias is None else self._bias[:, None, None]
        for down, across, convolver in self._parts:
            part = source.array[:, :, down.first_source :, across.first_source :]
            convolver(part, None, to.array[:, :, down.inputs, across.inputs])
        return to.result()


def filter_gradient(grad: np.ndarray, x: np.ndarray, geometry: Geometry) -> np.ndarray:
    source = image(NOW, "conv2d", x, False)
    dtype, groups, (down, across) = source.array.dtype, geometry.groups, geometry.windows
    gradient = image(NOW, "conv2d", grad.astype(dtype, copy=False), False)
    outputs, depth = geometry.outputs // groups, geometry.channels // groups * down.size * across.size
    chunks = -(-outputs // _CHUNK)
    # The slabs follow the shape alone, so that the bits do not follow the threads.
    slabs = max(_TASKS // (groups * chunks), 1)
    sums = np.zeros(
        (slabs, groups, chunks, depth + 1, min(_CHUNK, in_vectors(outputs))), COMPUTE_TYPES[dtype]
    )
    if len(x):
        isa.convolution[dtype].filter_gradient(*source[:2], *gradient[:2], geometry.windows, sums)
    by_output = sums.sum(axis=0)[:, :, :depth].swapaxes(2, 3).reshape(groups, -1, depth)[:, :outputs]
    return by_output.reshape(geometry.outputs, -1, down.size, across.size)
