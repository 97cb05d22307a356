"""Batch and channel norm: one mean, spread, weight and bias for each channel."""

import sys
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, epsilon, flag, floats, integer, momentum_of, shaped
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.elementwise.formulas import evaluate
from fastnorm.launch.norm.gradients import differentiate
from fastnorm.launch.norm.layout import by_channel, channel_count
from fastnorm.launch.norm.normalize import normalize, required

_Array = TypeVar("_Array")


class BatchNormResult(NamedTuple, Generic[_Array]):
    output: _Array
    mean: _Array
    var: _Array


def channel_norm(
    x: ArrayLike,
    mean: ArrayLike,
    divisor: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    *,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "channel_norm"
    x, fused = floats(name, "x", x), fused_activation(name, activation, negative_slope)
    layout = by_channel(name, x, channel_axis)
    mean, divisor = required(NOW, name, "mean", mean, layout), required(NOW, name, "divisor", divisor, layout)
    weight, bias = required(NOW, name, "weight", weight, layout), required(NOW, name, "bias", bias, layout)
    return normalize(
        NOW,
        name,
        layout,
        x,
        weight,
        bias,
        0.0,
        out,
        activation=fused,
        mean=mean,
        var=divisor,
        given=True,
        divides=True,
    )


def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "batch_norm"
    x, fused = floats(name, "x", x), fused_activation(name, activation, negative_slope)
    layout, eps = by_channel(name, x, channel_axis), epsilon(name, eps, zero_allowed=False)
    mean, var = required(NOW, name, "mean", mean, layout), required(NOW, name, "var", var, layout)
    return normalize(
        NOW, name, layout, x, weight, bias, eps, out, activation=fused, mean=mean, var=var, given=True
    )


def batch_norm_train(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: np.ndarray | None = None,
) -> BatchNormResult[np.ndarray]:
    name = "batch_norm_train"
    x, fused = floats(name, "x", x), fused_activation(name, activation, negative_slope)
    channel_count(name, x.shape, channel_axis)
    layout, eps = by_channel(name, x, channel_axis), epsilon(name, eps, zero_allowed=False)
    mean, var = np.empty(layout.weight_shape, layout.compute), np.empty(layout.weight_shape, layout.compute)
    output = normalize(NOW, name, layout, x, weight, bias, eps, out, activation=fused, mean=mean, var=var)
    return BatchNormResult(output, mean, var)


def update_running_stats(
    running_mean: ArrayLike,
    running_var: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    momentum: float = 0.1,
    count: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    name = "update_running_stats"
    running_mean, momentum = floats(name, "running_mean", running_mean), momentum_of(name, momentum)
    shape, dtype = running_mean.shape, COMPUTE_TYPES[running_mean.dtype]
    running_var = shaped(name, "running_var", running_var, shape)
    mean, var = shaped(name, "mean", mean, shape), shaped(name, "var", var, shape)
    correction = 1.0 if count is None else count / (integer(name, "count", count, 2, sys.maxsize) - 1)
    return blended(running_mean, mean, momentum, 1, dtype), blended(
        running_var, var, momentum, correction, dtype
    )


def _blend(old: Any, new: Any, kept: Any, share: Any) -> Any:
    return kept * old + share * new


def blended(old: np.ndarray, new: np.ndarray, momentum: float, factor: float, dtype: np.dtype) -> np.ndarray:
    """In float64, with `new` times `factor`."""
    return evaluate(_blend, dtype, old, new, np.array(1.0 - momentum), np.array(float(momentum * factor)))


def batch_norm_backward(
    grad: ArrayLike,
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    training: bool = True,
    channel_axis: int = 1,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    name = "batch_norm_backward"
    x, training = floats(name, "x", x), flag(name, "training", training)
    if training:
        channel_count(name, x.shape, channel_axis)
    layout, eps = by_channel(name, x, channel_axis), epsilon(name, eps, zero_allowed=False)
    mean, var = required(NOW, name, "mean", mean, layout), required(NOW, name, "var", var, layout)
    return differentiate(NOW, name, layout, grad, x, weight, eps, mean=mean, var=var, frozen=not training)
