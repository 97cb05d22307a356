"""Max and average pooling."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, Pair, Shape, flag, window_pair
from fastnorm.jobs.images import (
    Destination,
    Image,
    Window,
    caller_axes,
    fitted,
    gradient_images,
    has_channels_last,
    image,
)
from fastnorm.jobs.queue import NOW
from fastnorm.runtime.isa import kernels


class Sweep(NamedTuple):
    """How a pooling window moves along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    padding_after: int
    outputs: int

    def window(self) -> Window:
        """Without the taps that fall on padding for every output, so a huge window costs no scratch."""
        padding = min(self.padding, (self.outputs - 1) * self.stride)
        return Window(min(self.size - self.padding, self.length) + padding, self.stride, 1, padding)


def sweep_of(length: int, size: int, stride: int, padding: int, padding_after: int, ceil_mode: bool) -> Sweep:
    outputs = (length + padding + padding_after - size + (stride - 1) * ceil_mode) // stride + 1
    # Rounding up may not add a window that holds only padding.
    outputs -= (outputs - 1) * stride >= length + padding
    return Sweep(length, size, stride, padding, padding_after, outputs)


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
    if min(*plane, found[0].outputs, found[1].outputs) < 1:
        raise ValueError(f"{function}: kernel_size {kernel_size} does not fit x's padded plane of {plane}")
    return found


@lru_cache(64)
def divisors(sweep: Sweep, count_include_pad: bool, dtype: np.dtype) -> np.ndarray:
    starts = np.arange(sweep.outputs) * sweep.stride - sweep.padding
    before, after = (sweep.padding, sweep.padding_after) if count_include_pad else (0, 0)
    return (np.minimum(starts + sweep.size, sweep.length + after) - np.maximum(starts, -before)).astype(dtype)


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
        name, source, sweeps(name, source.array.shape[2:], kernel_size, stride, padding, ceil_mode), out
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
    return pooled(name, source, axes, out, flag(name, "count_include_pad", count_include_pad))


def _kernel_options(axes: Sequence[Sweep], count_include_pad: bool | None, dtype: np.dtype) -> list[object]:
    windows = axes[0].window(), axes[1].window()
    if count_include_pad is None:
        return [windows]
    return [windows, *(divisors(axis, count_include_pad, COMPUTE_TYPES[dtype]) for axis in axes)]


def pooled(
    function: str,
    source: Image,
    axes: Sequence[Sweep],
    out: np.ndarray | None,
    count_include_pad: bool | None = None,
) -> np.ndarray:
    """Averages, unless `count_include_pad` is None."""
    x, (down, across) = source.array, axes
    to = Destination(NOW, function, source, (*x.shape[:2], down.outputs, across.outputs), out)
    if x.size:
        kernels[x.dtype].pool(x, to.array, to.planar, *_kernel_options(axes, count_include_pad, x.dtype))
    return to.result()


def pool_gradient(
    grad: np.ndarray, source: Image, axes: Sequence[Sweep], count_include_pad: bool | None
) -> np.ndarray:
    """`grad` has the kernels' axes."""
    wide, dx = gradient_images(grad, source.array.shape, source.planar)
    if dx.size:
        x, options = (
            fitted(NOW, source.array, dx.dtype, source.planar),
            _kernel_options(axes, count_include_pad, dx.dtype),
        )
        kernels[dx.dtype].pool_backward(wide, x, dx, source.planar, *options)
    return caller_axes(dx, source.nhwc)
