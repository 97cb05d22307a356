"""Images as the kernels see them: axes (batch, channel, row, pixel), planar or channels-last in memory.

A volume has an axis of planes before its rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, overload

import numpy as np

from fastnorm.arrays.arguments import Shape, float_type, floats, integer
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import Order, channels_last, check_out, overlaps
from fastnorm.arrays.region import Region
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.elementwise.copies import copied, deliver

SPATIAL_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}
# The orders of the axes, by their number.
_CHANNELS_LAST = {ndim: channels_last(ndim) for ndim in (3, 4, 5)}
_CHANNELS_FIRST = {ndim: (0, ndim - 1, *range(1, ndim - 1)) for ndim in (3, 4, 5)}


class Image(NamedTuple):
    array: Array  # with the kernels' axes
    planar: bool
    nhwc: bool  # the caller's shapes have the channels last


def has_channels_last(function: str, channel_axis: int, ndim: int = 4) -> bool:
    axis = integer(function, "channel_axis", channel_axis, -ndim, ndim - 1) % ndim
    if axis not in (1, ndim - 1):
        raise ValueError(f"{function}: channel_axis must be 1 or -1, not {channel_axis}")
    return axis != 1


def kernel_shape(function: str, shape: Shape, nhwc: bool, ndim: int = 4) -> Shape:
    if len(shape) != ndim:
        spatial = SPATIAL_NAMES[ndim - 2]
        axes = f"batch, {spatial}, channels" if nhwc else f"batch, channels, {spatial}"
        raise ValueError(f"{function}: x must have the {ndim} axes ({axes}), not shape {shape}")
    return (shape[0], shape[-1], *shape[1:-1]) if nhwc else shape


def caller_shape(shape: Shape, nhwc: bool) -> Shape:
    return (shape[0], *shape[2:], shape[1]) if nhwc else shape


@overload
def kernel_axes(array: np.ndarray, nhwc: bool) -> np.ndarray: ...
@overload
def kernel_axes(array: Region, nhwc: bool) -> Region: ...
def kernel_axes(array: Array, nhwc: bool) -> Array:
    return array.transpose(_CHANNELS_FIRST[array.ndim]) if nhwc else array


@overload
def caller_axes(array: np.ndarray, nhwc: bool) -> np.ndarray: ...
@overload
def caller_axes(array: Region, nhwc: bool) -> Region: ...
def caller_axes(array: Array, nhwc: bool) -> Array:
    return array.transpose(_CHANNELS_LAST[array.ndim]) if nhwc else array


def sliced(array: Array, slices: Sequence[slice]) -> Array:
    """Apply the slices to the last axes."""
    return array[(slice(None),) * (array.ndim - len(slices)) + tuple(slices)]


def image_order(planar: bool, ndim: int = 4) -> Order:
    return tuple(range(ndim)) if planar else _CHANNELS_LAST[ndim]


def is_planar(array: Array, otherwise: bool) -> bool:
    """Whether the channels lie further apart than the pixels, if the shape lets strides tell."""
    shape, inner = array.shape, array.ndim - 1
    while inner > 1 and shape[inner] == 1:
        inner -= 1
    if inner == 1 or shape[1] == 1 or 0 in shape[1:]:
        return otherwise
    return not 0 < abs(nominal(array.strides[1])) < abs(nominal(array.strides[inner]))


def fits(array: Array, dtype: np.dtype, planar: bool) -> bool:
    """Whether a kernel can use the array as it lies. Only the innermost axis has to be dense."""
    axis = -1 if planar else 1
    adjacent = array.strides[axis] == array.itemsize or array.shape[axis] == 1
    return adjacent and array.dtype == dtype and array.flags.aligned


def is_matrix(array: Array) -> bool:
    """Whether each pixel's channels adjoin, and the pixels of a plane lie evenly apart."""
    (_, channels, *_, height, width), (_, step, *_, down, across) = array.shape, array.strides
    return (channels == 1 or step == array.itemsize) and (1 in (height, width) or down == width * across)


def fitted(queue: Queue, array: Array, dtype: np.dtype, planar: bool) -> Array:
    return (
        array if fits(array, dtype, planar) else copied(queue, array, dtype, image_order(planar, array.ndim))
    )


def room_for(queue: Queue, out: Array, dtype: np.dtype, planar: bool) -> Array:
    """Return `out` if a kernel can write it as it lies, and otherwise an array to `deliver` to it."""
    return out if fits(out, dtype, planar) else queue.empty(out.shape, dtype, image_order(planar, out.ndim))


def image(queue: Queue, function: str, x: Array, nhwc: bool, ndim: int = 4) -> Image:
    if type(x) is not Region:
        x = floats(function, "x", x)
        if not nhwc and x.ndim == ndim and x.flags.c_contiguous and x.size:
            return Image(x, True, False)
    kernel_shape(function, x.shape, nhwc, ndim)
    x = kernel_axes(x, nhwc)
    planar = is_planar(x, not nhwc)
    dtype = float_type(x.dtype) if type(x) is Region else x.dtype
    return Image(fitted(queue, x, dtype, planar), planar, nhwc)


class Destination:
    """Where a kernel writes an image: in `out` if it can, and otherwise in a new array."""

    __slots__ = ("_out", "_queue", "_result", "array", "planar")

    def __init__(
        self,
        queue: Queue,
        function: str,
        source: Image,
        shape: Shape,
        out: Array | None,
        any_layout: bool = False,
    ) -> None:
        dtype, nhwc = source.array.dtype, source.nhwc
        self._queue, self._out, self.planar = queue, out, source.planar
        if out is None and self.planar and not nhwc:
            self._result = self.array = queue.empty(shape, dtype)
            return
        if out is not None:
            check_out(function, out, caller_shape(shape, nhwc), dtype)
            self._result, self.array = out, kernel_axes(out, nhwc)
            if any_layout:
                self.planar = is_planar(self.array, source.planar)
            if fits(self.array, dtype, self.planar) and not overlaps(out, source.array):
                return
        ndim = len(shape)
        order = (_CHANNELS_FIRST[ndim] if self.planar else None) if nhwc else image_order(self.planar, ndim)
        self._result = queue.empty(caller_shape(shape, nhwc), dtype, order)
        self.array = kernel_axes(self._result, nhwc)

    def result(self) -> Array:
        return deliver(self._queue, self._result, self._out)
