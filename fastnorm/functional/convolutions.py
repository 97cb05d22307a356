"""Convolutions."""

from __future__ import annotations

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, Pair, Sizes
from fastnorm.functional.convolving import ConvArguments, convolve
from fastnorm.operand.hints import Array, Input
from fastnorm.replay import cached


@cached
def conv2d(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair | str = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Convolve a batch of images, as PyTorch's ``conv2d`` does.

    Each call prepares the filters again. For filters that you use more than once, keep a
    :class:`PreparedConv2d`.

    Parameters
    ----------
    x : array_like
        The images, of shape (batch, channels, height, width).
    weight : array_like
        The filters, of shape (out_channels, channels / groups, rows, columns).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int or sequence of int
        The steps between windows and between a filter's taps; see :ref:`windows`.
    padding : int, sequence of int, "same" or "valid"
        The zeros that are added on each side; see :ref:`windows`.
    groups : int
        The number of groups of channels that are convolved separately.
    algorithm : {"auto", "winograd", "direct"}
        How the sums are computed; see :ref:`algorithm`.
    precision : {"default", "high", "fast", "int8"}
        How much accuracy may be traded for speed; see :doc:`precision`.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    activation : str, optional
        The activation that is applied to the result; see :ref:`activation`.
    negative_slope : float
        The slope of ``"leaky_relu"`` below zero.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The new images, with `out_channels` channels. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.conv2d(np.ones((1, 1, 2, 3), np.float32), np.ones((1, 1, 3, 3)), padding=1)
    array([[[[4., 6., 4.],
             [4., 6., 4.]]]], dtype=float32)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(2, x, weight, bias, arguments, out)


@cached
def conv1d(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Convolve a batch of signals, as PyTorch's ``conv1d`` does.

    Parameters
    ----------
    x : array_like
        The signals, of shape (batch, channels, length).
    weight : array_like
        The filters, of shape (out_channels, channels / groups, taps).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int or sequence of int
        The steps between windows and between a filter's taps; see :ref:`windows`.
    padding : int, sequence of int, "same" or "valid"
        The zeros that are added on each side; see :ref:`windows`.
    groups : int
        The number of groups of channels that are convolved separately.
    algorithm : {"auto", "direct"}
        How the sums are computed; see :ref:`algorithm`.
    precision : {"default", "high", "fast", "int8"}
        How much accuracy may be traded for speed; see :doc:`precision`.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    activation : str, optional
        The activation that is applied to the result; see :ref:`activation`.
    negative_slope : float
        The slope of ``"leaky_relu"`` below zero.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The new signals, with `out_channels` channels. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.conv1d(np.float32([[[1, 2, 4, 8]]]), [[[-1, 1]]])
    array([[[1., 2., 4.]]], dtype=float32)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(1, x, weight, bias, arguments, out)


@cached
def conv3d(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Convolve a batch of volumes, as PyTorch's ``conv3d`` does.

    Here ``precision="int8"`` is the same as ``"fast"``.

    Parameters
    ----------
    x : array_like
        The volumes, of shape (batch, channels, depth, height, width).
    weight : array_like
        The filters, of shape (out_channels, channels / groups, planes, rows, columns).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int or sequence of int
        The steps between windows and between a filter's taps; see :ref:`windows`.
    padding : int, sequence of int, "same" or "valid"
        The zeros that are added on each side; see :ref:`windows`.
    groups : int
        The number of groups of channels that are convolved separately.
    algorithm : {"auto", "winograd", "direct"}
        How the sums are computed; see :ref:`algorithm`.
    precision : {"default", "high", "fast", "int8"}
        How much accuracy may be traded for speed; see :doc:`precision`.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    activation : str, optional
        The activation that is applied to the result; see :ref:`activation`.
    negative_slope : float
        The slope of ``"leaky_relu"`` below zero.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The new volumes, with `out_channels` channels. :ref:`windows` gives their size.

    Examples
    --------
    >>> fn.conv3d(np.ones((1, 2, 3, 3, 4), np.float32), np.ones((1, 2, 3, 3, 3)))
    array([[[[[54., 54.]]]]], dtype=float32)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(3, x, weight, bias, arguments, out)
