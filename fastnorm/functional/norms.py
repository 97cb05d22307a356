"""The norms that take their statistics within each sample."""

from __future__ import annotations

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE
from fastnorm.operand.calls import call
from fastnorm.operand.hints import Array, Input
from fastnorm.operators import norms
from fastnorm.operators.options import Axes, NormOptions
from fastnorm.replay import cached


@cached
def layer_norm(
    x: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    axis: int | Axes = -1,
    eps: float = 1e-5,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``(x - mean) / sqrt(var + eps) * weight + bias``, with the statistics taken over `axis`.

    Parameters
    ----------
    x : array_like
        The input, with at least one axis.
    weight, bias : array_like, optional
        The scale and the shift, each with the shape of the normalized axes in ascending order.
    axis : int or tuple of int
        The axes to normalize over.
    eps : float
        What is added to the variance. It may be zero.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        It has the shape of `x`.

    Examples
    --------
    >>> fn.layer_norm(np.float32([1e20, -1e20, 1e20, -1e20])).round(4)
    array([ 1., -1.,  1., -1.], dtype=float32)
    """
    return call(norms.LAYER_NORM, (x, weight, bias), NormOptions(eps, axis), out)


@cached
def rms_norm(
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: int | Axes = -1,
    eps: float = 1e-5,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``x / sqrt(mean(x ** 2) + eps) * weight``, with the mean taken over `axis`.

    Parameters
    ----------
    x : array_like
        The input, with at least one axis.
    weight : array_like, optional
        The scale, with the shape of the normalized axes in ascending order.
    axis : int or tuple of int
        The axes to normalize over.
    eps : float
        What is added to the mean square. It may be zero.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        It has the shape of `x`.

    Examples
    --------
    >>> fn.rms_norm(np.float16([300, -300]))
    array([ 1., -1.], dtype=float16)
    """
    return call(norms.RMS_NORM, (x, weight), NormOptions(eps, axis), out)


@cached
def add_layer_norm(
    x: Input[Array],
    residual: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    axis: int | Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """Add `residual` to `x` and take the :func:`layer_norm` of the sum, in one pass.

    Parameters
    ----------
    x, residual : array_like
        The two terms, which have the same shape.
    weight, bias : array_like, optional
        The scale and the shift, each with the shape of the normalized axes in ascending order.
    axis : int or tuple of int
        The axes to normalize over.
    eps : float
        What is added to the variance. It may be zero.

    Returns
    -------
    normalized : ndarray or Tensor
        The norm of the sum.
    total : ndarray or Tensor
        The sum itself, in the dtype of `normalized`.

    Examples
    --------
    >>> normalized, total = fn.add_layer_norm(np.float32([1, 2]), np.float32([0, 3]))
    >>> normalized.round(4), total
    (array([-1.,  1.], dtype=float32), array([1., 5.], dtype=float32))
    """
    return call(norms.ADD_LAYER_NORM, (x, residual, weight, bias), NormOptions(eps, axis))


@cached
def add_rms_norm(
    x: Input[Array],
    residual: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: int | Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """Add `residual` to `x` and take the :func:`rms_norm` of the sum, in one pass.

    Parameters
    ----------
    x, residual : array_like
        The two terms, which have the same shape.
    weight : array_like, optional
        The scale, with the shape of the normalized axes in ascending order.
    axis : int or tuple of int
        The axes to normalize over.
    eps : float
        What is added to the mean square. It may be zero.

    Returns
    -------
    normalized : ndarray or Tensor
        The norm of the sum.
    total : ndarray or Tensor
        The sum itself, in the dtype of `normalized`.

    Examples
    --------
    >>> normalized, total = fn.add_rms_norm(np.float32([1, -2]), np.float32([2, -1]))
    >>> normalized.round(4), total
    (array([ 1., -1.], dtype=float32), array([ 3., -3.], dtype=float32))
    """
    return call(norms.ADD_RMS_NORM, (x, residual, weight), NormOptions(eps, axis))


@cached
def group_norm(
    x: Input[Array],
    num_groups: int,
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Normalize each group of channels in each sample by its own mean and variance.

    Parameters
    ----------
    x : array_like
        The input, of shape (batch, channels, ...).
    num_groups : int
        The number of equal groups, which must divide the number of channels.
    weight, bias : array_like, optional
        The scale and the shift, each of shape (channels,).
    eps : float
        What is added to the variance. It may be zero.
    channel_axis : int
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
        It has the shape of `x`.

    Examples
    --------
    >>> fn.group_norm(np.float32([[1, 3, 10, 30]]), 2, activation="relu").round(4)
    array([[0., 1., 0., 1.]], dtype=float32)
    """
    options = NormOptions(
        eps,
        channel_axis=channel_axis,
        num_groups=num_groups,
        activation=activation,
        negative_slope=negative_slope,
    )
    return call(norms.GROUP_NORM, (x, weight, bias), options, out)


@cached
def instance_norm(
    x: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Normalize each channel of each sample by its own mean and variance.

    Parameters
    ----------
    x : array_like
        The input, of shape (batch, channels, ...), with at least three axes.
    weight, bias : array_like, optional
        The scale and the shift, each of shape (channels,).
    eps : float
        What is added to the variance. It may be zero.
    channel_axis : int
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
        It has the shape of `x`.

    Examples
    --------
    >>> fn.instance_norm(np.float32([[[1, 3], [30, 10]]])).round(4)
    array([[[-1.,  1.],
            [ 1., -1.]]], dtype=float32)
    """
    options = NormOptions(
        eps, channel_axis=channel_axis, activation=activation, negative_slope=negative_slope
    )
    return call(norms.INSTANCE_NORM, (x, weight, bias), options, out)
