"""Max and average pooling."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.ops._arguments import COMPUTE_TYPES, Pair, Shape, flag, pair
from fastnorm.ops._images import Destination, Image, Window, has_channels_last, image
from fastnorm.runtime.isa import kernels


class Sweep(NamedTuple):
    """How a pooling window moves along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    outputs: int

    def window(self) -> Window:
        """Without the taps that fall on padding for every output, so a huge window costs no scratch."""
        padding = min(self.padding, (self.outputs - 1) * self.stride)
        return Window(min(self.size - self.padding, self.length) + padding, self.stride, 1, padding)


def window_options(
    function: str, kernel_size: int | Pair, stride: int | Pair | None, padding: int | Pair
) -> tuple[Pair, Pair, Pair]:
    sizes, paddings = pair(function, "kernel_size", kernel_size, 1), pair(function, "padding", padding, 0)
    if paddings[0] > sizes[0] // 2 or paddings[1] > sizes[1] // 2:
        raise ValueError(f"{function}: padding must be at most half of kernel_size {sizes}, not {paddings}")
    return sizes, sizes if stride is None else pair(function, "stride", stride, 1), paddings


def sweeps(
    function: str,
    plane: Shape,
    kernel_size: int | Pair,
    stride: int | Pair | None,
    padding: int | Pair,
    ceil_mode: bool,
) -> list[Sweep]:
    ceil_mode = flag(function, "ceil_mode", ceil_mode)
    found = []
    for length, size, step, pad in zip(plane, *window_options(function, kernel_size, stride, padding)):
        outputs = (length + 2 * pad - size + (step - 1) * ceil_mode) // step + 1
        # Rounding up may not add a window that holds only padding.
        outputs -= (outputs - 1) * step >= length + pad
        if outputs < 1 or length < 1:
            raise ValueError(
                f"{function}: kernel_size {kernel_size} does not fit x's padded plane of {plane}"
            )
        found.append(Sweep(length, size, step, pad, outputs))
    return found


@lru_cache(64)
def divisors(sweep: Sweep, count_include_pad: bool, dtype: np.dtype) -> np.ndarray:
    starts = np.arange(sweep.outputs) * sweep.stride - sweep.padding
    margin = sweep.padding if count_include_pad else 0
    return (np.minimum(starts + sweep.size, sweep.length + margin) - np.maximum(starts, -margin)).astype(
        dtype
    )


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
    source = image(name, x, has_channels_last(name, channel_axis))
    return _pool(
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
    source = image(name, x, has_channels_last(name, channel_axis))
    axes = sweeps(name, source.array.shape[2:], kernel_size, stride, padding, ceil_mode)
    return _pool(name, source, axes, out, flag(name, "count_include_pad", count_include_pad))


def _pool(
    function: str,
    source: Image,
    axes: list[Sweep],
    out: np.ndarray | None,
    count_include_pad: bool | None = None,
) -> np.ndarray:
    """Averages, unless `count_include_pad` is None."""
    x, (down, across) = source.array, axes
    to = Destination(function, source, (*x.shape[:2], down.outputs, across.outputs), out)
    if x.size:
        compute = COMPUTE_TYPES[x.dtype]
        counts = (
            [] if count_include_pad is None else [divisors(one, count_include_pad, compute) for one in axes]
        )
        kernels[x.dtype].pool(x, to.array, to.planar, (down.window(), across.window()), *counts)
    return to.result()
