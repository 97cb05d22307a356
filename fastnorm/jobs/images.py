"""Images as the kernels see them: axes (batch, channel, row, pixel), planar or channels-last in memory."""

from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, Shape, float_type, floats, integer
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import Order, check_out, overlaps
from fastnorm.arrays.region import Region
from fastnorm.jobs.copies import copied, deliver
from fastnorm.jobs.queue import NOW, Array, Queue


class Window(NamedTuple):
    """A window that slides along one axis; see window.pxd."""

    size: int
    stride: int
    dilation: int
    padding: int


class Image(NamedTuple):
    array: Array  # with the kernels' axes
    planar: bool
    nhwc: bool  # the caller's shapes have the channels last


def has_channels_last(function: str, channel_axis: int) -> bool:
    if integer(function, "channel_axis", channel_axis, -4, 3) % 2 == 0:
        raise ValueError(f"{function}: channel_axis must be 1 or -1, not {channel_axis}")
    return channel_axis % 4 == 3


def kernel_shape(function: str, shape: Shape, nhwc: bool) -> Shape:
    if len(shape) != 4:
        axes = "batch, height, width, channels" if nhwc else "batch, channels, height, width"
        raise ValueError(f"{function}: x must have the 4 axes ({axes}), not shape {shape}")
    return (shape[0], shape[3], shape[1], shape[2]) if nhwc else shape


def caller_shape(shape: Shape, nhwc: bool) -> Shape:
    return (shape[0], shape[2], shape[3], shape[1]) if nhwc else shape


def kernel_axes(array: Array, nhwc: bool) -> Array:
    return array.transpose(0, 3, 1, 2) if nhwc else array


def caller_axes(array: Array, nhwc: bool) -> Array:
    return array.transpose(0, 2, 3, 1) if nhwc else array


def image_order(planar: bool) -> Order:
    return (0, 1, 2, 3) if planar else (0, 2, 3, 1)


def is_planar(array: Array, otherwise: bool) -> bool:
    """Whether the channels lie further apart than the pixels, if the shape lets strides tell."""
    _, channels, height, width = array.shape
    if channels in (0, 1) or height * width in (0, 1):
        return otherwise
    return not 0 < abs(nominal(array.strides[1])) < abs(nominal(array.strides[2 if width == 1 else 3]))


def fits(array: Array, dtype: np.dtype, planar: bool) -> bool:
    """Whether a kernel can use the array as it lies. Only the innermost axis has to be dense."""
    axis = 3 if planar else 1
    adjacent = array.strides[axis] == array.itemsize or array.shape[axis] == 1
    return adjacent and array.dtype == dtype and array.flags.aligned


def is_matrix(array: Array) -> bool:
    """Whether each pixel's channels adjoin, and the pixels of a plane lie evenly apart."""
    (_, channels, height, width), (_, step, down, across) = array.shape, array.strides
    return (channels == 1 or step == array.itemsize) and (1 in (height, width) or down == width * across)


def fitted(queue: Queue, array: Array, dtype: np.dtype, planar: bool) -> Array:
    return array if fits(array, dtype, planar) else copied(queue, array, dtype, image_order(planar))


def image(queue: Queue, function: str, x: Array, nhwc: bool) -> Image:
    if type(x) is not Region:
        x = floats(function, "x", x)
    kernel_shape(function, x.shape, nhwc)
    x = kernel_axes(x, nhwc)
    planar = is_planar(x, not nhwc)
    dtype = float_type(x.dtype) if type(x) is Region else x.dtype
    return Image(fitted(queue, x, dtype, planar), planar, nhwc)


def gradient_images(grad: Array, shape: Shape, planar: bool) -> tuple[Array, Array]:
    """`grad` in its compute type, and zeros of `shape` for a kernel to add it onto."""
    dtype = COMPUTE_TYPES[grad.dtype]
    dx = NOW.empty(shape, dtype, image_order(planar))
    dx.fill(0)
    return fitted(NOW, grad, dtype, planar), dx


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
        if out is not None:
            check_out(function, out, caller_shape(shape, nhwc), dtype)
            self._result, self.array = out, kernel_axes(out, nhwc)
            if any_layout:
                self.planar = is_planar(self.array, source.planar)
            if fits(self.array, dtype, self.planar) and not overlaps(out, source.array):
                return
        order = ((0, 3, 1, 2) if self.planar else None) if nhwc else image_order(self.planar)
        self._result = queue.empty(caller_shape(shape, nhwc), dtype, order)
        self.array = kernel_axes(self._result, nhwc)

    def result(self) -> Array:
        return deliver(self._queue, self._result, self._out)
