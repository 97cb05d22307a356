"""The norms."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE
from fastnorm.operand.calls import call
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators import norms
from fastnorm.operators.options import Axes, NormOptions, RunningUpdateOptions
from fastnorm.replay import cached

_Array = TypeVar("_Array")


class BatchNormResult(NamedTuple, Generic[_Array]):
    output: _Array
    mean: _Array
    var: _Array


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

    `weight` and `bias` have the shape of the normalized axes, in ascending order.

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
    """Return ``(layer_norm(x + residual), x + residual)`` in one pass. `residual` has the shape of `x`.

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
    """Return ``(rms_norm(x + residual), x + residual)`` in one pass. `residual` has the shape of `x`.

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
    """Normalize each sample's channels in `num_groups` equal groups. `x` has rank 2 or more.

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
    """Normalize each channel of each sample on its own. `x` has rank 3 or more.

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
    """Return ``(x - mean[c]) / sqrt(var[c] + eps) * weight[c] + bias[c]``. `x` has rank 2 or more.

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
    """Normalize each channel by the batch's own statistics.

    Returns
    -------
    output, mean, var
        A named tuple. `var` is the population variance. Both statistics are float32, or float64
        for float64 input.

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
    """Return the new running ``(mean, var)``: ``(1 - momentum) * old + momentum * new``.

    With `count`, the number of values in a channel, `var` is first made unbiased, as in PyTorch.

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

    Examples
    --------
    >>> x = np.float32([[1, 2], [5, 8]])
    >>> fn.channel_norm(x, [3, 4], [2, 2], [1, 1], [0, 0], activation="relu", out=x)
    array([[0., 0.],
           [1., 2.]], dtype=float32)
    """
    options = NormOptions(channel_axis=channel_axis, activation=activation, negative_slope=negative_slope)
    return call(norms.CHANNEL_NORM, (x, mean, divisor, weight, bias), options, out)
