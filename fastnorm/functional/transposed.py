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
    """As :func:`conv_transpose2d`, for a batch of signals.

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
    """Spread each pixel over a window, as PyTorch's ``conv_transpose2d`` does. See :func:`conv2d`.

    Parameters
    ----------
    weight
        Of shape (in, out / groups, height, width).
    padding
        Outputs that are cut from each side.
    output_padding
        Outputs that are added at the end, fewer than `stride` or `dilation`.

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
    """As :func:`conv_transpose2d`, for a batch of volumes.

    Examples
    --------
    >>> fn.conv_transpose3d(np.ones((1, 8, 3, 4, 5)), np.ones((8, 4, 2, 2, 2)), stride=2).shape
    (1, 4, 6, 8, 10)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(3, x, weight, bias, arguments, out, output_padding=output_padding)
