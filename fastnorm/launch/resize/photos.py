"""Resize of one image with the axes (height, width) or (height, width, channels), which keeps its dtype."""

from typing import Any

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, Shape, choice, flag, is_float, is_sequence, pair
from fastnorm.arrays.memory import check_out, lies_in, overlaps
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.resize import NearestBytesCall
from fastnorm.launch.elementwise.copies import deliver, is_plain
from fastnorm.launch.images import Destination, Image, is_planar, kernel_axes
from fastnorm.launch.resize.axes import Filter, ResizeAxis, Size, usual_filter
from fastnorm.launch.resize.resampling import resample

_NAME = "resize_image"
_MODES = "bilinear", "bicubic", "lanczos", "nearest"


def photo_options(shape: Shape, dtype: np.dtype, size: Size, mode: str, antialias: bool) -> dict[str, Any]:
    choice(_NAME, "mode", mode, _MODES)
    if len(shape) not in (2, 3):
        raise ValueError(
            f"{_NAME}: image must have the axes (height, width) or (height, width, channels), not shape "
            f"{shape}; resize takes a batch"
        )
    if 0 in shape[:2]:
        raise ValueError(f"{_NAME}: image must have at least one row and one column, not shape {shape}")
    if not is_sequence(size):
        raise TypeError(f"{_NAME}: size must be (height, width), not {size!r}")
    if not (mode == "nearest" or is_float(dtype) or (dtype.kind == "u" and dtype.itemsize <= 2)):
        raise TypeError(
            f"{_NAME}: image must hold uint8, uint16 or floats, not {dtype}; mode 'nearest' takes any type"
        )
    height, width = pair(_NAME, "size", size, 1)
    axes = ResizeAxis(shape[0], height, offset=0.5), ResizeAxis(shape[1], width, offset=0.5)
    return {"axes": axes, "kind": usual_filter(mode, flag(_NAME, "antialias", antialias))}


def resized_shape(shape: Shape, axes: tuple[ResizeAxis, ...]) -> Shape:
    return axes[0].size, axes[1].size, *shape[2:]


def as_batch(image: Array) -> Array:
    """Returns a batch of one image, with the channels last."""
    return image[None] if image.ndim == 3 else image[None, :, :, None]


def filtered(
    queue: Queue, image: Array, axes: tuple[ResizeAxis, ...], kind: Filter, out: Array | None = None
) -> Array:
    dtype, shape = image.dtype.newbyteorder("="), resized_shape(image.shape, axes)
    is_new, out = out is None, queue.empty(shape, dtype) if out is None else out
    if not is_new:
        check_out(_NAME, out, shape, dtype)
    if 0 in shape:
        return out
    x, result = kernel_axes(as_batch(image), True), kernel_axes(as_batch(out), True)
    x, planar = x if x.dtype.isnative else np.asarray(x, dtype), is_planar(x, False)
    if is_new and not planar:
        resample(queue, x, result, False, axes, kind)
    else:
        destination = Destination(queue, _NAME, Image(x, planar, True), result.shape, as_batch(out))
        resample(queue, x, destination.array, destination.planar, axes, kind)
        destination.result()
    return out


def nearest_sources(axis: ResizeAxis) -> np.ndarray:
    """Returns the pixel under each centre. Pillow adds the steps up, which decides a centre on an edge."""
    steps = np.full(int(axis.size), int(axis.length) / int(axis.size))
    steps[0] /= 2
    return np.minimum(steps.cumsum().astype(np.intp), int(axis.length) - 1)


def picked(queue: Queue, image: Array, axes: tuple[ResizeAxis, ...], out: Array | None = None) -> Array:
    """Resizes to the nearest pixel. A Region must have a type that kernels can view."""
    shape = resized_shape(image.shape, axes)
    if out is not None:
        check_out(_NAME, out, shape, image.dtype)
    if isinstance(image, np.ndarray) and not (is_plain(image) and image.size):
        return deliver(queue, image[np.ix_(*map(nearest_sources, axes))].copy(), out)
    if out is not None and lies_in(out, image.dtype, tuple(range(out.ndim))) and not overlaps(out, image):
        result = out
    else:
        result = queue.empty(shape, image.dtype)
    if 0 not in shape:
        call = NearestBytesCall(image=as_batch(image)[0], out=as_batch(result)[0])
        queue.launch(kernels.resampling[FLOAT32].nearest_bytes, call)
    return deliver(queue, result, out)
