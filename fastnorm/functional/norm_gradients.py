"""The gradients of the norms, for callers who do not use the Tensor's own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fastnorm.operand.dispatch import leader
from fastnorm.operand.hints import Array, Input
from fastnorm.operators import norms
from fastnorm.operators.base import Operator
from fastnorm.operators.norms.gradients import backward
from fastnorm.operators.options import Axes, NormOptions
from fastnorm.replay import cached


def _backward(
    operator: Operator[NormOptions], options: NormOptions, *inputs: object, training: object = True
) -> Any:
    """These have no gradient of their own, so an operand treats them like a NumPy function that it lacks."""
    compute: Callable[..., object] = partial(backward, norms.NORMS[operator], options, training=training)
    if (operand := leader(inputs)) is None:
        return compute(*inputs)
    return operand._unsupported(f"fastnorm.{operator.name}_backward", compute, inputs, {})


@cached
def layer_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: int | Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """Return the gradients of :func:`layer_norm`, given the gradient of its result.

    Parameters
    ----------
    grad : array_like
        The gradient of the norm's result, with the shape of `x`.
    x : array_like
        The input that the norm was given.
    weight : array_like, optional
        The scale that the norm was given.
    axis : int or tuple of int
        The axes that were normalized over.
    eps : float
        The `eps` that the norm was given.

    Returns
    -------
    dx : ndarray or Tensor
        The gradient of `x`.
    dweight, dbias : ndarray or Tensor
        The gradients of the weight and the bias; see :ref:`dtypes`.

    Examples
    --------
    >>> dx, dweight, dbias = fn.layer_norm_backward(np.float32([2, 3]), np.float32([-1, 1]))
    >>> dweight.round(3), dbias
    (array([-2.,  3.], dtype=float32), array([2., 3.], dtype=float32))
    """
    return _backward(norms.LAYER_NORM, NormOptions(eps, axis), grad, x, weight)


@cached
def rms_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: int | Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """Return the gradients of :func:`rms_norm`, given the gradient of its result.

    Parameters
    ----------
    grad : array_like
        The gradient of the norm's result, with the shape of `x`.
    x : array_like
        The input that the norm was given.
    weight : array_like, optional
        The scale that the norm was given.
    axis : int or tuple of int
        The axes that were normalized over.
    eps : float
        The `eps` that the norm was given.

    Returns
    -------
    dx : ndarray or Tensor
        The gradient of `x`.
    dweight : ndarray or Tensor
        The gradient of the weight; see :ref:`dtypes`.

    Examples
    --------
    >>> dx, dweight = fn.rms_norm_backward(np.float32([1, 1]), np.float32([-2, 2]))
    >>> dx.round(3)
    array([0.5, 0.5], dtype=float32)
    """
    return _backward(norms.RMS_NORM, NormOptions(eps, axis), grad, x, weight)[:2]


@cached
def group_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    num_groups: int,
    weight: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array]:
    """Return the gradients of :func:`group_norm` without an activation, given the gradient of its result.

    Parameters
    ----------
    grad : array_like
        The gradient of the norm's result, with the shape of `x`.
    x : array_like
        The input that the norm was given.
    num_groups : int
        The number of groups of channels.
    weight : array_like, optional
        The scale that the norm was given.
    eps : float
        The `eps` that the norm was given.
    channel_axis : int
        The axis that holds the channels; see :ref:`layout`.

    Returns
    -------
    dx : ndarray or Tensor
        The gradient of `x`.
    dweight, dbias : ndarray or Tensor
        The gradients of the weight and the bias; see :ref:`dtypes`.

    Examples
    --------
    >>> x = np.float32([[1, 3, 10, 30]])
    >>> fn.group_norm_backward(np.ones_like(x), x, 2)[1].round(3)
    array([-1.,  1., -1.,  1.], dtype=float32)
    """
    options = NormOptions(eps, channel_axis=channel_axis, num_groups=num_groups)
    return _backward(norms.GROUP_NORM, options, grad, x, weight)


@cached
def instance_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array]:
    """Return the gradients of :func:`instance_norm` without an activation, given that of its result.

    Parameters
    ----------
    grad : array_like
        The gradient of the norm's result, with the shape of `x`.
    x : array_like
        The input that the norm was given.
    weight : array_like, optional
        The scale that the norm was given.
    eps : float
        The `eps` that the norm was given.
    channel_axis : int
        The axis that holds the channels; see :ref:`layout`.

    Returns
    -------
    dx : ndarray or Tensor
        The gradient of `x`.
    dweight, dbias : ndarray or Tensor
        The gradients of the weight and the bias; see :ref:`dtypes`.

    Examples
    --------
    >>> x = np.float32([[[1, 3], [30, 10]]])
    >>> fn.instance_norm_backward(np.ones_like(x), x)[2]
    array([2., 2.], dtype=float32)
    """
    return _backward(norms.INSTANCE_NORM, NormOptions(eps, channel_axis=channel_axis), grad, x, weight)


@cached
def batch_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    mean: Input[Array],
    var: Input[Array],
    weight: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    training: bool = True,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array]:
    """Return the gradients of batch norm without an activation, given the gradient of its result.

    Parameters
    ----------
    grad : array_like
        The gradient of the norm's result, with the shape of `x`.
    x : array_like
        The input that the norm was given.
    mean, var : array_like
        The statistics that :func:`batch_norm_train` returned, or those that :func:`batch_norm` was given.
    weight : array_like, optional
        The scale that the norm was given.
    eps : float
        The `eps` that the norm was given.
    training : bool
        If true, the statistics are those of `x`, and `dx` includes their dependence on it. Where their dtype
        cannot hold them well, `x` is measured again. If false, they are constants.
    channel_axis : int
        The axis that holds the channels; see :ref:`layout`.

    Returns
    -------
    dx : ndarray or Tensor
        The gradient of `x`.
    dweight, dbias : ndarray or Tensor
        The gradients of the weight and the bias; see :ref:`dtypes`.

    Examples
    --------
    >>> x = np.float32([[5, 8]])
    >>> fn.batch_norm_backward(np.ones_like(x), x, [1, 2], [4, 4], training=False)[0].round(3)
    array([[0.5, 0.5]], dtype=float32)
    """
    options = NormOptions(eps, channel_axis=channel_axis)
    return _backward(norms.BATCH_NORM, options, grad, x, weight, mean, var, training=training)
