"""Pooling."""

# mypy cannot see that only arrays get past has_operand.
# mypy: disable-error-code="arg-type, return-value"

from __future__ import annotations

import numpy as np

from fastnorm.arrays.arguments import Pair, Sizes
from fastnorm.launch.pool import pooling
from fastnorm.operand import windows
from fastnorm.operand.calls import has_operand, on_operands
from fastnorm.operand.hints import Array, Input
from fastnorm.operators.pools import AVG_POOLS, MAX_POOLS


def max_pool2d(
    x: Input[Array],
    kernel_size: int | Pair,
    *,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Take the maximum of each window; a NaN in it gives NaN. `stride` defaults to `kernel_size`.

    Examples
    --------
    >>> fn.max_pool2d(np.float32([[[[1, 2, 3], [4, 5, 6]]]]), 2, ceil_mode=True)
    array([[[[5., 6.]]]], dtype=float32)
    """
    if has_operand(x, kernel_size, stride, padding, out):
        return on_operands(pooling.max_pool2d, locals())
    return pooling.max_pool2d(
        x,
        kernel_size,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        channel_axis=channel_axis,
        out=out,
    )


def avg_pool2d(
    x: Input[Array],
    kernel_size: int | Pair,
    *,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Take the mean of each window, counting padding as zeros if `count_include_pad`.

    Examples
    --------
    >>> fn.avg_pool2d(np.float32([[[[1, 2], [3, 6]]]]), 2)
    array([[[[3.]]]], dtype=float32)
    """
    if has_operand(x, kernel_size, stride, padding, out):
        return on_operands(pooling.avg_pool2d, locals())
    return pooling.avg_pool2d(
        x,
        kernel_size,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        channel_axis=channel_axis,
        out=out,
    )


def max_pool1d(
    x: Input[Array],
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """As :func:`max_pool2d`, for a batch of signals.

    Examples
    --------
    >>> fn.max_pool1d(np.float32([[[1, 3, 2, 0]]]), 2)
    array([[[3., 2.]]], dtype=float32)
    """
    return windows.pooling(MAX_POOLS, 1, locals())


def avg_pool1d(
    x: Input[Array],
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """As :func:`avg_pool2d`, for a batch of signals.

    Examples
    --------
    >>> fn.avg_pool1d(np.float32([[[1, 3, 2, 0]]]), 2)
    array([[[2., 1.]]], dtype=float32)
    """
    return windows.pooling(AVG_POOLS, 1, locals())


def max_pool3d(
    x: Input[Array],
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """As :func:`max_pool2d`, for a batch of volumes.

    Examples
    --------
    >>> fn.max_pool3d(np.arange(8, dtype=np.float32).reshape(1, 1, 2, 2, 2), 2)
    array([[[[[7.]]]]], dtype=float32)
    """
    return windows.pooling(MAX_POOLS, 3, locals())


def avg_pool3d(
    x: Input[Array],
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """As :func:`avg_pool2d`, for a batch of volumes.

    Examples
    --------
    >>> fn.avg_pool3d(np.arange(8, dtype=np.float32).reshape(1, 1, 2, 2, 2), 2)
    array([[[[[3.5]]]]], dtype=float32)
    """
    return windows.pooling(AVG_POOLS, 3, locals())
