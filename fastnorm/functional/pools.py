"""Pooling."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastnorm.arrays.arguments import Pair, Sizes, flag
from fastnorm.functional.inputs import call_on_signals
from fastnorm.launch.images import has_channels_last, kernel_shape
from fastnorm.launch.pool.pooling import pool_axes, unpooled
from fastnorm.operand.calls import as_input, call
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators.options import PoolOptions
from fastnorm.operators.pools import AVG_POOLS, MAX_POOLS
from fastnorm.replay import cached


def _pool(
    rank: int,
    x: object,
    window: tuple[Sizes, Sizes | None, Sizes, bool],
    channel_axis: int,
    out: Operand | np.ndarray | None,
    count_include_pad: bool | None = None,
) -> Any:
    """Averages, unless `count_include_pad` is None. `window` is the size, stride, padding and ceil_mode."""
    operator = (MAX_POOLS if count_include_pad is None else AVG_POOLS)[rank]
    name = operator.name
    images, nhwc = as_input(name, "x", x), has_channels_last(name, channel_axis, rank + 2)
    axes = pool_axes(name, kernel_shape(name, images.shape, nhwc, rank + 2)[2:], *window)
    if rank == 1:
        return call_on_signals(
            operator, images, (), PoolOptions((unpooled(1), *axes), nhwc, count_include_pad), out
        )
    return call(operator, (images,), PoolOptions(axes, nhwc, count_include_pad), out)


@cached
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
    """Take the maximum of each window in a batch of images. A window that holds a NaN gives NaN.

    Parameters
    ----------
    x : array_like
        The images, of shape (batch, channels, height, width).
    kernel_size : int or sequence of int
        The size of a window; see :ref:`windows`.
    stride : int or sequence of int, optional
        The step between windows. It defaults to `kernel_size`.
    padding : int or sequence of int
        The padding on each side, which may be at most half of `kernel_size`.
    ceil_mode : bool
        Whether to keep a last window that reaches past the end.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The pooled images. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.max_pool2d(np.float32([[[[1, 2, 3], [4, 5, 6]]]]), 2, ceil_mode=True)
    array([[[[5., 6.]]]], dtype=float32)
    """
    return _pool(2, x, (kernel_size, stride, padding, ceil_mode), channel_axis, out)


@cached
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
    """Take the mean of each window in a batch of images.

    Parameters
    ----------
    x : array_like
        The images, of shape (batch, channels, height, width).
    kernel_size : int or sequence of int
        The size of a window; see :ref:`windows`.
    stride : int or sequence of int, optional
        The step between windows. It defaults to `kernel_size`.
    padding : int or sequence of int
        The padding on each side, which may be at most half of `kernel_size`.
    ceil_mode : bool
        Whether to keep a last window that reaches past the end.
    count_include_pad : bool
        Whether the padding counts as zeros in the mean. Otherwise it is left out.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The pooled images. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.avg_pool2d(np.float32([[[[1, 2], [3, 6]]]]), 2)
    array([[[[3.]]]], dtype=float32)
    """
    counts_padding = flag("avg_pool2d", "count_include_pad", count_include_pad)
    return _pool(2, x, (kernel_size, stride, padding, ceil_mode), channel_axis, out, counts_padding)


@cached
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
    """Take the maximum of each window in a batch of signals. A window that holds a NaN gives NaN.

    Parameters
    ----------
    x : array_like
        The signals, of shape (batch, channels, length).
    kernel_size : int or sequence of int
        The size of a window; see :ref:`windows`.
    stride : int or sequence of int, optional
        The step between windows. It defaults to `kernel_size`.
    padding : int or sequence of int
        The padding on each side, which may be at most half of `kernel_size`.
    ceil_mode : bool
        Whether to keep a last window that reaches past the end.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The pooled signals. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.max_pool1d(np.float32([[[1, 3, 2, 0]]]), 2)
    array([[[3., 2.]]], dtype=float32)
    """
    return _pool(1, x, (kernel_size, stride, padding, ceil_mode), channel_axis, out)


@cached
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
    """Take the mean of each window in a batch of signals.

    Parameters
    ----------
    x : array_like
        The signals, of shape (batch, channels, length).
    kernel_size : int or sequence of int
        The size of a window; see :ref:`windows`.
    stride : int or sequence of int, optional
        The step between windows. It defaults to `kernel_size`.
    padding : int or sequence of int
        The padding on each side, which may be at most half of `kernel_size`.
    ceil_mode : bool
        Whether to keep a last window that reaches past the end.
    count_include_pad : bool
        Whether the padding counts as zeros in the mean. Otherwise it is left out.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The pooled signals. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.avg_pool1d(np.float32([[[1, 3, 2, 0]]]), 2)
    array([[[2., 1.]]], dtype=float32)
    """
    counts_padding = flag("avg_pool1d", "count_include_pad", count_include_pad)
    return _pool(1, x, (kernel_size, stride, padding, ceil_mode), channel_axis, out, counts_padding)


@cached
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
    """Take the maximum of each window in a batch of volumes. A window that holds a NaN gives NaN.

    Parameters
    ----------
    x : array_like
        The volumes, of shape (batch, channels, depth, height, width).
    kernel_size : int or sequence of int
        The size of a window; see :ref:`windows`.
    stride : int or sequence of int, optional
        The step between windows. It defaults to `kernel_size`.
    padding : int or sequence of int
        The padding on each side, which may be at most half of `kernel_size`.
    ceil_mode : bool
        Whether to keep a last window that reaches past the end.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The pooled volumes. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.max_pool3d(np.arange(8, dtype=np.float32).reshape(1, 1, 2, 2, 2), 2)
    array([[[[[7.]]]]], dtype=float32)
    """
    return _pool(3, x, (kernel_size, stride, padding, ceil_mode), channel_axis, out)


@cached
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
    """Take the mean of each window in a batch of volumes.

    Parameters
    ----------
    x : array_like
        The volumes, of shape (batch, channels, depth, height, width).
    kernel_size : int or sequence of int
        The size of a window; see :ref:`windows`.
    stride : int or sequence of int, optional
        The step between windows. It defaults to `kernel_size`.
    padding : int or sequence of int
        The padding on each side, which may be at most half of `kernel_size`.
    ceil_mode : bool
        Whether to keep a last window that reaches past the end.
    count_include_pad : bool
        Whether the padding counts as zeros in the mean. Otherwise it is left out.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The pooled volumes. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.avg_pool3d(np.arange(8, dtype=np.float32).reshape(1, 1, 2, 2, 2), 2)
    array([[[[[3.5]]]]], dtype=float32)
    """
    counts_padding = flag("avg_pool3d", "count_include_pad", count_include_pad)
    return _pool(3, x, (kernel_size, stride, padding, ceil_mode), channel_axis, out, counts_padding)
