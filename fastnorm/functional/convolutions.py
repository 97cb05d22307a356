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

    Each call prepares the filters again; :class:`PreparedConv2d` does so once.

    Parameters
    ----------
    weight
        Of shape (out, in / groups, height, width), whatever `channel_axis` is.
    padding
        Zeros on each side: a number, a pair, ``"same"`` or ``"valid"``.
    algorithm
        ``"winograd"`` needs 3x3 filters, stride, dilation and groups of 1, and input that is not
        float64. Filters and tiles that it would get wrong are summed directly all the same.
        ``"direct"`` sums everything so, and ``"auto"`` takes the faster.
    precision
        With ``"high"``, each output is a plain sum of its own products, so Winograd's method is not used.
        With ``"fast"``, float32 input is multiplied as 16-bit integers where that is quicker.
        ``"int8"`` does the same, but multiplies bytes in large 1x1 layers. See :doc:`accuracy`.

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
    """Convolve a batch of signals, of shape (batch, channels, length). See :func:`conv2d`.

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
    """Convolve a batch of volumes, of shape (batch, channels, depth, height, width). See :func:`conv2d`.

    Winograd's method runs within each plane, and in depth too if the filters have three taps there.
    ``"int8"`` is the same as ``"fast"``.

    Examples
    --------
    >>> fn.conv3d(np.ones((1, 2, 3, 3, 4), np.float32), np.ones((1, 2, 3, 3, 3)))
    array([[[[[54., 54.]]]]], dtype=float32)
    """
    arguments = ConvArguments(
        stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
    )
    return convolve(3, x, weight, bias, arguments, out)
