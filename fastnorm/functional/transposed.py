"""Transposed convolutions."""

from __future__ import annotations

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, Sizes
from fastnorm.functional.convolving import ConvArguments, convolve
from fastnorm.operand.hints import Array, Input
from fastnorm.replay import cached


@cached
def conv_transpose1d(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Apply a transposed convolution to a batch of signals, as PyTorch's ``conv_transpose1d`` does.

    Parameters
    ----------
    x : array_like
        The signals, of shape (batch, channels, length).
    weight : array_like
        The filters, of shape (channels, out_channels / groups, taps).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int or sequence of int
        The steps between windows and between a filter's taps; see :ref:`windows`.
    padding : int or sequence of int
        The number of outputs that are cut from each side.
    output_padding : int or sequence of int
        The number of outputs that are added at the end. It must be below `stride` or `dilation`.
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
    >>> fn.conv_transpose1d(np.float32([[[1, 2]]]), [[[1, 10]]], stride=2)
    array([[[ 1., 10.,  2., 20.]]], dtype=float32)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(1, x, weight, bias, arguments, out, output_padding=output_padding)


@cached
def conv_transpose2d(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Apply a transposed convolution to a batch of images, as PyTorch's ``conv_transpose2d`` does.

    Each pixel is spread over a window of the result, so a stride enlarges the image.

    Parameters
    ----------
    x : array_like
        The images, of shape (batch, channels, height, width).
    weight : array_like
        The filters, of shape (channels, out_channels / groups, rows, columns).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int or sequence of int
        The steps between windows and between a filter's taps; see :ref:`windows`.
    padding : int or sequence of int
        The number of outputs that are cut from each side.
    output_padding : int or sequence of int
        The number of outputs that are added at the end. It must be below `stride` or `dilation`.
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
    >>> fn.conv_transpose2d(np.float32([[[[1, 2]]]]), np.ones((1, 1, 2, 2)))
    array([[[[1., 3., 2.],
             [1., 3., 2.]]]], dtype=float32)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(2, x, weight, bias, arguments, out, output_padding=output_padding)


@cached
def conv_transpose3d(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Apply a transposed convolution to a batch of volumes, as PyTorch's ``conv_transpose3d`` does.

    Parameters
    ----------
    x : array_like
        The volumes, of shape (batch, channels, depth, height, width).
    weight : array_like
        The filters, of shape (channels, out_channels / groups, planes, rows, columns).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int or sequence of int
        The steps between windows and between a filter's taps; see :ref:`windows`.
    padding : int or sequence of int
        The number of outputs that are cut from each side.
    output_padding : int or sequence of int
        The number of outputs that are added at the end. It must be below `stride` or `dilation`.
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
    >>> fn.conv_transpose3d(np.ones((1, 8, 3, 4, 5)), np.ones((8, 4, 2, 2, 2)), stride=2).shape
    (1, 4, 6, 8, 10)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(3, x, weight, bias, arguments, out, output_padding=output_padding)
