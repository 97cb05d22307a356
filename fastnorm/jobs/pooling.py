"""Max and average pooling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import Pair, Shape, flag, window_pair
from fastnorm.jobs.images import (
    Destination,
    Image,
    caller_axes,
    fitted,
    gradient_images,
    has_channels_last,
    image,
)
from fastnorm.jobs.queue import NOW, Array, Queue
from fastnorm.runtime.isa import kernels


class Sweep(NamedTuple):
    """How a pooling window moves along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    padding_after: int
    outputs: int


def sweep_of(length: int, size: int, stride: int, padding: int, padding_after: int, ceil_mode: bool) -> Sweep:
    beyond = padding_after - size + stride
    if ceil_mode:
        # Rounding up may not add a window that holds only padding.
        beyond = min(0, beyond) + stride - 1
    return Sweep(length, size, stride, padding, padding_after, (length + padding + beyond) // stride)


def window_options(
    function: str, kernel_size: int | Pair, stride: int | Pair | None, padding: int | Pair
) -> tuple[Pair, Pair, Pair]:
    sizes, paddings = (
        window_pair(function, "kernel_size", kernel_size, 1),
        window_pair(function, "padding", padding, 0),
    )
    if paddings[0] > sizes[0] // 2 or paddings[1] > sizes[1] // 2:
        raise ValueError(f"{function}: padding must be at most half of kernel_size {sizes}, not {paddings}")
    return sizes, sizes if stride is None else window_pair(function, "stride", stride, 1), paddings


def sweeps(
    function: str,
    plane: Shape,
    kernel_size: int | Pair,
    stride: int | Pair | None,
    padding: int | Pair,
    ceil_mode: bool,
) -> list[Sweep]:
    ceil_mode = flag(function, "ceil_mode", ceil_mode)
    sizes, strides, paddings = window_options(function, kernel_size, stride, padding)
    found = list(map(sweep_of, plane, sizes, strides, paddings, paddings, (ceil_mode, ceil_mode)))
    if plane[0] < 1 or plane[1] < 1 or found[0].outputs < 1 or found[1].outputs < 1:
        raise ValueError(f"{function}: kernel_size {kernel_size} does not fit x's padded plane of {plane}")
    return found


def divisors(sweep: Sweep, count_include_pad: bool, dtype: np.dtype) -> np.ndarray:
    """How many values each window averages along the axis, as the kernel counts them."""
    counts = np.empty(sweep.outputs, dtype)
    NOW.launch(kernels[counts.dtype].pool_divisors, [counts], (*sweep, count_include_pad))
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
    """Take the maximum of each window; a NaN in it gives NaN. `stride` defaults to `kernel_size`.

    Examples
    --------
    >>> fn.max_pool2d(np.float32([[[[1, 2, 3], [4, 5, 6]]]]), 2, ceil_mode=True)
    array([[[[5., 6.]]]], dtype=float32)
    """
    name = "max_pool2d"
    source = image(NOW, name, x, has_channels_last(name, channel_axis))
    return pooled(
        NOW, name, source, sweeps(name, source.array.shape[2:], kernel_size, stride, padding, ceil_mode), out
    )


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
    """Take the mean of each window, counting padding as zeros if `count_include_pad`."""
    name = "avg_pool2d"
    source = image(NOW, name, x, has_channels_last(name, channel_axis))
    axes = sweeps(name, source.array.shape[2:], kernel_size, stride, padding, ceil_mode)
    return pooled(NOW, name, source, axes, out, flag(name, "count_include_pad", count_include_pad))


def _numbers(axes: Sequence[Sweep], planar: bool, count_include_pad: bool | None) -> tuple[int, ...]:
    return *axes[0], *axes[1], planar, count_include_pad is not None, bool(count_include_pad)


def pooled(
    queue: Queue,
    function: str,
    source: Image,
    axes: Sequence[Sweep],
    out: Array | None,
    count_include_pad: bool | None = None,
) -> Array:
    """Averages, unless `count_include_pad` is None."""
    x, (down, across) = source.array, axes
    to = Destination(queue, function, source, (*x.shape[:2], down.outputs, across.outputs), out)
    if to.array.size:
        queue.launch(kernels[x.dtype].pool, (x, to.array), _numbers(axes, to.planar, count_include_pad))
    return to.result()


def pool_gradient(
    grad: np.ndarray, source: Image, axes: Sequence[Sweep], count_include_pad: bool | None
) -> np.ndarray:
    """`grad` has the kernels' axes."""
    wide, dx = gradient_images(grad, source.array.shape, source.planar)
    if dx.size:
        arrays = fitted(NOW, source.array, dx.dtype, source.planar), wide, dx
        NOW.launch(kernels[dx.dtype].pool_backward, arrays, _numbers(axes, source.planar, count_include_pad))
    return caller_axes(dx, source.nhwc)
