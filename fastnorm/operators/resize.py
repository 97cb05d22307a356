"""Resize."""

from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, float_type
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.images import caller_axes, caller_shape, image, kernel_axes
from fastnorm.launch.resize.axes import Filter, ResizeAxis
from fastnorm.launch.resize.photos import as_batch, filtered, nearest_sources, picked, resized_shape
from fastnorm.launch.resize.resampling import tap_table
from fastnorm.launch.resize.resize import has_own_kernel, launch_resize, resize_gradient, sources
from fastnorm.operators.base import Gradients, Hlo, Layout, Operator, Traced
from fastnorm.operators.options import GatherOptions, ImageResizeOptions, ResizeOptions
from fastnorm.operators.shapes import GATHER


def _lower_axis(x: Hlo, axis: int, resized: ResizeAxis, kind: Filter) -> Hlo:
    indices, weights = tap_table(resized, kind, x.dtype)
    if indices.shape[1] == 1:
        return np.take(x, indices[:, 0], axis)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return (np.take(x, indices, axis) * weights).sum(axis + 1)


def _lower_plane(x: Hlo, axes: Sequence[ResizeAxis]) -> Hlo:
    """Along an axis that changes, a NaN reaches even neighbours that give it no weight, as in the kernel."""
    for axis in (3, 2):
        before, after, fraction = sources(axes[axis - 2], x.dtype)
        if fraction is None or np.array_equal(before, after):
            x = np.take(x, before, axis)
        else:
            weight = fraction if axis == 3 else fraction[:, None]
            x = np.take(x, before, axis) * (1 - weight) + np.take(x, after, axis) * weight
    return x


def _lower(options: ResizeOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axes, nhwc, kind = options
    x = kernel_axes(x, nhwc).astype(COMPUTE_TYPES[result.dtype])
    if has_own_kernel(axes, kind):
        x = _lower_plane(x, axes)
    else:
        for axis in reversed(range(len(axes))):
            x = _lower_axis(x, 2 + axis, axes[axis], kind)
    return caller_axes(x, nhwc).astype(result.dtype)


def _infer(options: ResizeOptions, x: np.ndarray) -> np.ndarray:
    axes, nhwc, _ = options
    shape = (*kernel_axes(x, nhwc).shape[:2], *[axis.size for axis in axes])
    return placeholder(caller_shape(shape, nhwc), float_type(x.dtype))


def _gradient(options: ResizeOptions, grad: Array, *_: object) -> Gradients:
    axes, nhwc, kind = options
    return (resize_gradient(NOW, image(NOW, "resize", grad, nhwc, grad.ndim), axes, kind),)


def _job(
    options: ResizeOptions, queue: Queue, x: Array, out: Array | None, epilogue: Epilogue | None = None
) -> Array:
    return launch_resize(queue, x, options.axes, options.nhwc, options.kind, out, epilogue)


RESIZE = Operator[ResizeOptions](
    "resize",
    lambda options, x, out=None: _job(options, NOW, x, out),
    _infer,
    _gradient,
    _lower,
    job=_job,
    takes_epilogue=True,
    strided=True,
)


def _lower_image(options: ImageResizeOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axes, kind = options
    is_integer, x = x.dtype.kind == "u", x.astype(COMPUTE_TYPES.get(result.dtype, FLOAT32))
    lost_rows, lost_columns = (axis.length - axis.size for axis in axes)
    # Clipping makes the order matter, so it is the kernel's.
    for axis in (0, 1) if lost_rows > max(0, 2 * lost_columns) else (1, 0):
        x = _lower_axis(x, axis, axes[axis], kind)
        x = x.clip(0, np.iinfo(result.dtype).max) if is_integer else x
    return (np.rint(x) if is_integer else x).astype(result.dtype)


def _image_gradient(options: ImageResizeOptions, grad: np.ndarray, _: object, x: np.ndarray) -> Gradients:
    return (_gradient(ResizeOptions(options.axes, True, options.kind), as_batch(grad))[0].reshape(x.shape),)


RESIZE_IMAGE = Operator[ImageResizeOptions](
    "resize_image",
    lambda options, x, out=None: filtered(NOW, x, options.axes, options.kind, out),
    lambda options, x: placeholder(resized_shape(x.shape, options.axes), x.dtype.newbyteorder("=")),
    _image_gradient,
    _lower_image,
    job=lambda options, queue, x, out: filtered(queue, x, options.axes, options.kind, out),
    layout=Layout.C_ORDER,
    strided=True,
)


def _nearest_pixels(options: ImageResizeOptions) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = map(nearest_sources, options.axes)
    return rows[:, None], columns


def _nearest_gradient(
    options: ImageResizeOptions, grad: np.ndarray, result: object, x: np.ndarray
) -> Gradients:
    assert GATHER.gradient is not None
    return GATHER.gradient(GatherOptions(), grad, result, x, *_nearest_pixels(options))


def _expand_nearest(options: ImageResizeOptions, x: Traced) -> Traced:
    return x[_nearest_pixels(options)]


# It copies values of any type.
NEAREST_IMAGE = Operator[ImageResizeOptions](
    "resize_image",
    lambda options, x, out=None: picked(NOW, x, options.axes, out),
    lambda options, x: placeholder(resized_shape(x.shape, options.axes), x.dtype),
    _nearest_gradient,
    expand=_expand_nearest,
)
