"""Max and average pooling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, Pair, Shape, Sizes, flag, remembering, window_values
from fastnorm.arrays.memory import lies_in
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise.copies import copied, deliver, dense
from fastnorm.launch.images import (
    Destination,
    Image,
    caller_axes,
    fitted,
    has_channels_last,
    image,
    image_order,
)

_FEWEST_TURNED = 8


class PoolAxis(NamedTuple):
    """How a pooling window moves along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    padding_after: int
    outputs: int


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
    if any(one > size // 2 for one, size in zip(paddings, sizes)):
        raise ValueError(f"{function}: padding must be at most half of kernel_size {sizes}, not {paddings}")
    return sizes, sizes if stride is None else window_values(function, "stride", stride, 1, rank), paddings


def pool_axes(
    function: str, plane: Shape, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
) -> tuple[PoolAxis, ...]:
    ceil_mode = flag(function, "ceil_mode", ceil_mode)
    sizes, strides, paddings = window_options(function, kernel_size, stride, padding, len(plane))
    found = tuple(map(pool_axis, plane, sizes, strides, paddings, paddings, [ceil_mode] * len(plane)))
    if any(one.length < 1 or one.outputs < 1 for one in found):
        raise ValueError(f"{function}: kernel_size {kernel_size} does not fit x's padded plane of {plane}")
    return found


_remembered_sweeps = remembering(pool_axes)


def unpooled(length: int) -> PoolAxis:
    return PoolAxis(length, 1, 1, 0, 0, length)


def divisors(sweep: PoolAxis, count_include_pad: bool, dtype: np.dtype) -> np.ndarray:
    """How many values each window averages along the axis, as the kernel counts them."""
    counts = np.empty(sweep.outputs, dtype)
    NOW.launch(kernels.norms_and_images[counts.dtype].pool_divisors, [counts], (*sweep, count_include_pad))
    return counts


def max_pool2d(
    x: ArrayLike,
    kernel_size: int | Pair,
    *,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "max_pool2d"
    source = image(NOW, name, x, has_channels_last(name, channel_axis))
    axes = _remembered_sweeps(name, source.array.shape[2:], kernel_size, stride, padding, ceil_mode)
    return pooled(NOW, name, source, axes, out)


def avg_pool2d(
    x: ArrayLike,
    kernel_size: int | Pair,
    *,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "avg_pool2d"
    source = image(NOW, name, x, has_channels_last(name, channel_axis))
    axes = _remembered_sweeps(name, source.array.shape[2:], kernel_size, stride, padding, ceil_mode)
    return pooled(NOW, name, source, axes, out, flag(name, "count_include_pad", count_include_pad))


def _numbers(axes: Sequence[PoolAxis], planar: bool, count_include_pad: bool | None) -> tuple[int, ...]:
    return *axes[0], *axes[1], planar, count_include_pad is not None, bool(count_include_pad)


def _pool(
    queue: Queue, x: Array, out: Array, axes: Sequence[PoolAxis], planar: bool, average: bool | None
) -> None:
    """In a volume, plane by plane."""
    queue.launch(kernels.norms_and_images[x.dtype].pool, (x, out), _numbers(axes, planar, average))


def _pooled_planes(
    queue: Queue, x: Array, axes: Sequence[PoolAxis], planar: bool, average: bool | None
) -> Array:
    shape = *x.shape[:3], axes[1].outputs, axes[2].outputs
    planes = queue.empty(shape, x.dtype, image_order(planar, 5))
    _pool(queue, x, planes, axes[1:], planar, average)
    return planes


def _as_rows(volume: Array) -> Array:
    """An image with a row for each plane of a dense volume."""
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
    """Averages, unless `count_include_pad` is None."""
    x, planar = source.array, source.planar
    to = Destination(queue, function, source, (*x.shape[:2], *[one.outputs for one in axes]), out)
    if to.array.size and len(axes) == 2:
        _pool(queue, x, to.array, axes, planar, count_include_pad)
    elif to.array.size:
        # An average of half floats would otherwise be rounded twice.
        dtype, order = (
            x.dtype if count_include_pad is None else COMPUTE_TYPES[x.dtype],
            image_order(planar, 5),
        )
        planes = _pooled_planes(queue, fitted(queue, x, dtype, planar), axes, planar, count_include_pad)
        result = to.array if lies_in(to.array, dtype, order) else queue.empty(to.array.shape, dtype, order)
        _pool(queue, _as_rows(planes), _as_rows(result), _across_planes(axes), planar, count_include_pad)
        deliver(queue, result, to.array)
    return to.result()


def _spread(
    grad: np.ndarray, x: np.ndarray, axes: Sequence[PoolAxis], planar: bool, average: bool | None
) -> Array:
    dtype, order = COMPUTE_TYPES[grad.dtype], image_order(planar, x.ndim)
    if x.size and average is None and all(one == (2 * one.outputs, 2, 2, 0, 0, one.outputs) for one in axes):
        dx = NOW.empty(x.shape, dtype, order)
        arrays = fitted(NOW, x, dtype, planar), fitted(NOW, grad, dtype, planar), dx
        NOW.launch(kernels.norms_and_images[dtype].halving_backward, arrays, (planar,))
        return dx
    if planar and x.shape[1] >= _FEWEST_TURNED:
        # The kernel's lanes are channels, and it has only one for planes.
        return copied(NOW, _spread(grad, x, axes, False, average), dtype, order)
    dx = NOW.empty(x.shape, dtype, order)
    dx.fill(0)
    if dx.size:
        arrays = fitted(NOW, x, dtype, planar), fitted(NOW, grad, dtype, planar), dx
        NOW.launch(kernels.norms_and_images[dx.dtype].pool_backward, arrays, _numbers(axes, planar, average))
    return dx


def pool_gradient(
    grad: np.ndarray, source: Image, axes: Sequence[PoolAxis], count_include_pad: bool | None
) -> np.ndarray:
    """`grad` has the kernels' axes."""
    x, planar = source.array, source.planar
    if len(axes) == 3 and x.size:
        planes = _pooled_planes(NOW, x, axes, planar, count_include_pad)
        rows = _as_rows(dense(NOW, grad, grad.dtype, image_order(planar, 5)))
        grad = _spread(rows, _as_rows(planes), _across_planes(axes), planar, count_include_pad)
        grad = grad.reshape(planes.shape)
    return caller_axes(_spread(grad, x, axes[-2:], planar, count_include_pad), source.nhwc)
