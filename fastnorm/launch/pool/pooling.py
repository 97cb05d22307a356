"""Max and average pooling."""

from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, Shape, Sizes, flag, remembering, window_values
from fastnorm.arrays.lengths import is_free
from fastnorm.arrays.memory import lies_in
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.pools import DivisorsCall, PoolCall, PoolGradientCall
from fastnorm.executor.signatures.pools import PoolAxis as PoolAxis
from fastnorm.launch.elementwise.copies import copied, deliver, dense
from fastnorm.launch.images import (
    Destination,
    Image,
    caller_axes,
    fitted,
    image_order,
)

# The gradient of so many planes, with so few outputs to a row, is quicker with the channels in the lanes.
_FEWEST_TRANSPOSED_CHANNELS, _LONGEST_TRANSPOSED_ROW = 8, 15


def pool_axis(
    length: int, size: int, stride: int, padding: int, padding_after: int, ceil_mode: bool
) -> PoolAxis:
    beyond = padding_after - size + stride
    if ceil_mode:
        # Rounding up may not add a window that holds only padding.
        beyond = min(0, beyond) + stride - 1
    return PoolAxis(length, size, stride, padding, padding_after, (length + padding + beyond) // stride)


def window_options(
    function: str, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, rank: int = 2
) -> tuple[Shape, Shape, Shape]:
    sizes = window_values(function, "kernel_size", kernel_size, 1, rank)
    paddings = window_values(function, "padding", padding, 0, rank)
    if any(margin > size // 2 for margin, size in zip(paddings, sizes)):
        raise ValueError(f"{function}: padding must be at most half of kernel_size {sizes}, not {paddings}")
    return sizes, sizes if stride is None else window_values(function, "stride", stride, 1, rank), paddings


_window_options = remembering(window_options)


def pool_axes(
    function: str, plane: Shape, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
) -> tuple[PoolAxis, ...]:
    ceil_mode = flag(function, "ceil_mode", ceil_mode)
    sizes, strides, paddings = _window_options(function, kernel_size, stride, padding, len(plane))
    found = tuple(map(pool_axis, plane, sizes, strides, paddings, paddings, [ceil_mode] * len(plane)))
    for axis in found:
        if axis.length < 1 or axis.outputs < 1:
            raise ValueError(
                f"{function}: kernel_size {kernel_size} does not fit x's padded plane of {plane}"
            )
    return found


def unpooled(length: int) -> PoolAxis:
    return PoolAxis(length, 1, 1, 0, 0, length)


_ONE_ROW = unpooled(1)


def divisors(axis: PoolAxis, count_include_pad: bool, dtype: np.dtype) -> np.ndarray:
    """Returns how many values each window averages along the axis, as the kernel counts them."""
    counts = np.empty(axis.outputs, dtype)
    call = DivisorsCall(counts=counts, axis=axis, counts_padding=count_include_pad)
    NOW.launch(kernels.norms_and_images[counts.dtype].pool_divisors, call)
    return counts


def _pool_call(
    x: Array, out: Array, axes: Sequence[PoolAxis], planar: bool, count_include_pad: bool | None
) -> PoolCall:
    averages, counts_padding = count_include_pad is not None, bool(count_include_pad)
    return PoolCall(x, out, axes[0], axes[1], planar, averages, counts_padding)


def _pool(
    queue: Queue, x: Array, out: Array, axes: Sequence[PoolAxis], planar: bool, count_include_pad: bool | None
) -> None:
    """A volume is pooled plane by plane."""
    if planar and x.ndim == 4 and not is_free(*axes[0]) and axes[0] == _ONE_ROW:
        # Signals lie side by side as the rows of one plane.
        x, out, axes = x.swapaxes(1, 2), out.swapaxes(1, 2), (unpooled(x.shape[1]), axes[1])
    queue.launch(kernels.norms_and_images[x.dtype].pool, _pool_call(x, out, axes, planar, count_include_pad))


def _pooled_planes(
    queue: Queue, x: Array, axes: Sequence[PoolAxis], planar: bool, count_include_pad: bool | None
) -> Array:
    shape = *x.shape[:3], axes[1].outputs, axes[2].outputs
    planes = queue.empty(shape, x.dtype, image_order(planar, 5))
    _pool(queue, x, planes, axes[1:], planar, count_include_pad)
    return planes


def _as_rows(volume: Array) -> Array:
    """Returns an image with a row for each plane of a dense volume."""
    return volume.reshape(*volume.shape[:3], volume.shape[3] * volume.shape[4])


def _across_planes(axes: Sequence[PoolAxis]) -> tuple[PoolAxis, PoolAxis]:
    return axes[0], unpooled(axes[1].outputs * axes[2].outputs)


def pooled(
    queue: Queue,
    function: str,
    source: Image,
    axes: Sequence[PoolAxis],
    out: Array | None,
    count_include_pad: bool | None = None,
) -> Array:
    """Takes maxima if `count_include_pad` is None, and otherwise averages."""
    x, planar = source.array, source.planar
    destination = Destination(queue, function, source, (*x.shape[:2], *[axis.outputs for axis in axes]), out)
    if destination.array.size and len(axes) == 2:
        _pool(queue, x, destination.array, axes, planar, count_include_pad)
    elif destination.array.size:
        # An average of half floats would otherwise be rounded twice.
        dtype = x.dtype if count_include_pad is None else COMPUTE_TYPES[x.dtype]
        order = image_order(planar, 5)
        planes = _pooled_planes(queue, fitted(queue, x, dtype, planar), axes, planar, count_include_pad)
        result = (
            destination.array
            if lies_in(destination.array, dtype, order)
            else queue.empty(destination.array.shape, dtype, order)
        )
        _pool(queue, _as_rows(planes), _as_rows(result), _across_planes(axes), planar, count_include_pad)
        deliver(queue, result, destination.array)
    return destination.result()


def _plane_gradient(
    queue: Queue,
    grad: Array,
    x: Array,
    axes: Sequence[PoolAxis],
    planar: bool,
    count_include_pad: bool | None,
) -> Array:
    dtype, order = COMPUTE_TYPES[grad.dtype], image_order(planar, x.ndim)
    if not x.size:
        return queue.empty(x.shape, dtype, order)
    module = kernels.norms_and_images[dtype]
    if count_include_pad is None and all(
        axis == (2 * axis.outputs, 2, 2, 0, 0, axis.outputs) for axis in axes
    ):
        binder = module.max_pool_2x2_gradient
    elif planar and x.shape[1] >= _FEWEST_TRANSPOSED_CHANNELS and axes[1].outputs <= _LONGEST_TRANSPOSED_ROW:
        return copied(queue, _plane_gradient(queue, grad, x, axes, False, count_include_pad), dtype, order)
    else:
        binder = module.pool_gradient
    dx = queue.empty(x.shape, dtype, order)
    x = fitted(queue, x, dtype, planar) if count_include_pad is None else dx
    forward = _pool_call(x, fitted(queue, grad, dtype, planar), axes, planar, count_include_pad)
    queue.launch(binder, PoolGradientCall(forward=forward, dx=dx))
    return dx


def pool_gradient(
    queue: Queue, grad: Array, source: Image, axes: Sequence[PoolAxis], count_include_pad: bool | None
) -> Array:
    """`grad` has the kernels' axes."""
    x, planar = source.array, source.planar
    if len(axes) == 3 and x.size:
        if count_include_pad is None:
            planes = _pooled_planes(queue, x, axes, planar, None)
        else:  # only their shape matters
            planes = queue.empty((*x.shape[:3], *grad.shape[3:]), x.dtype, image_order(planar, 5))
        rows = _as_rows(dense(queue, grad, grad.dtype, image_order(planar, 5)))
        grad = _plane_gradient(queue, rows, _as_rows(planes), _across_planes(axes), planar, count_include_pad)
        grad = grad.reshape(planes.shape)
    dx = _plane_gradient(queue, grad, x, axes[-2:], planar, count_include_pad)
    return caller_axes(dense(queue, dx, x.dtype, image_order(planar, x.ndim)), source.nhwc)
