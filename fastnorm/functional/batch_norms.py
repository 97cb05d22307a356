"""The norms whose statistics belong to a channel across the whole batch."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE
from fastnorm.operand.calls import call
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators import norms
from fastnorm.operators.options import NormOptions, RunningUpdateOptions
from fastnorm.replay import cached

_Array = TypeVar("_Array")


class BatchNormResult(NamedTuple, Generic[_Array]):
    """The named tuple that :func:`batch_norm_train` returns."""

    output: _Array
    mean: _Array
    var: _Array


@cached
def batch_norm(
    x: Input[Array],
    mean: Input[Array],
    var: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``(x - mean[c]) / sqrt(var[c] + eps) * weight[c] + bias[c]`` for each channel `c`.

    This is batch norm for inference. For training, use :func:`batch_norm_train`.

    Parameters
    ----------
    x : array_like
        The input, of shape (batch, channels, ...).
    mean, var : array_like
        The running statistics, each of shape (channels,).
    weight, bias : array_like, optional
        The scale and the shift, each of shape (channels,).
    eps : float
        What is added to the variance. It must be positive.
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
    >>> fn.batch_norm(np.float32([[5, 8]]), mean=[1, 2], var=[4, 4]).round(4)
    array([[2., 3.]], dtype=float32)
    """
    options = NormOptions(
        eps, channel_axis=channel_axis, activation=activation, negative_slope=negative_slope
    )
    return call(norms.BATCH_NORM, (x, mean, var, weight, bias), options, out)


@cached
def batch_norm_train(
    x: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> BatchNormResult[Array]:
    """Normalize each channel by its mean and variance over the whole batch.

    Parameters
    ----------
    x : array_like
        The input, of shape (batch, channels, ...).
    weight, bias : array_like, optional
        The scale and the shift, each of shape (channels,).
    eps : float
        What is added to the variance. It must be positive.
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
    BatchNormResult
        The named tuple ``(output, mean, var)``. `output` has the shape of `x`. `mean` and `var` have the
        shape (channels,), and `var` is the population variance.

    Examples
    --------
    >>> result = fn.batch_norm_train(np.float32([[1], [2], [3], [4]]))
    >>> result.mean, result.var
    (array([2.5], dtype=float32), array([1.25], dtype=float32))
    """
    options = NormOptions(
        eps, channel_axis=channel_axis, activation=activation, negative_slope=negative_slope
    )
    return BatchNormResult._make(call(norms.BATCH_NORM_TRAIN, (x, weight, bias), options, out))


@cached
def update_running_stats(
    running_mean: Input[Array],
    running_var: Input[Array],
    mean: Input[Array],
    var: Input[Array],
    *,
    momentum: float = 0.1,
    count: int | None = None,
) -> tuple[Array, Array]:
    """Blend a batch's statistics into the running ones, as ``(1 - momentum) * old + momentum * new``.

    Parameters
    ----------
    running_mean, running_var : array_like
        The statistics so far. They are not written.
    mean, var : array_like
        The batch's statistics from :func:`batch_norm_train`, of the same shape.
    momentum : float
        The share of the new statistics, from 0 to 1.
    count : int, optional
        The number of values in a channel, at least 2. If it is given, `var` is first made unbiased, as in
        PyTorch.

    Returns
    -------
    running_mean, running_var : ndarray or Tensor
        The new statistics. No gradient passes through them.

    Examples
    --------
    >>> fn.update_running_stats([0.0], [1.0], [2.5], [1.25], count=4)
    (array([0.25]), array([1.06666667]))
    """
    # Running statistics are a record, so no gradient passes through them.
    inputs = [x.detach() if isinstance(x, Operand) else x for x in (running_mean, running_var, mean, var)]
    return call(norms.RUNNING_UPDATE, inputs, RunningUpdateOptions(momentum, count))


@cached
def channel_norm(
    x: Input[Array],
    mean: Input[Array],
    divisor: Input[Array],
    weight: Input[Array],
    bias: Input[Array],
    *,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = NEGATIVE_SLOPE,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``(x - mean[c]) / divisor[c] * weight[c] + bias[c]``, bit for bit as NumPy gives it.

    Parameters
    ----------
    x : array_like
        The input, of shape (batch, channels, ...).
    mean, divisor, weight, bias : array_like
        Each has the shape (channels,).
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
    >>> x = np.float32([[1, 2], [5, 8]])
    >>> fn.channel_norm(x, [3, 4], [2, 2], [1, 1], [0, 0], activation="relu", out=x)
    array([[0., 0.],
           [1., 2.]], dtype=float32)
    """
    options = NormOptions(channel_axis=channel_axis, activation=activation, negative_slope=negative_slope)
    return call(norms.CHANNEL_NORM, (x, mean, divisor, weight, bias), options, out)
