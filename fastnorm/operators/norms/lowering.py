"""The StableHLO forms of the norms."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.operators.base import Hlo, along, builder, other_axes
from fastnorm.operators.elementwise import lower_activation, widened
from fastnorm.operators.norms.description import Arrays, Norm, Results, grouping
from fastnorm.operators.options import NormOptions, RunningUpdateOptions


def _affine(
    result: np.ndarray,
    x: Hlo,
    axes: Sequence[int],
    weight: Hlo | None,
    bias: Hlo | None,
    options: NormOptions,
) -> Hlo:
    if weight is not None:
        x = x * along(weight.astype(x.dtype), axes, x.shape)
    if bias is not None:
        x = x + along(bias.astype(x.dtype), axes, x.shape)
    return lower_activation(result, x, options.activation, options.negative_slope)


def _rescaled(x: Hlo, axes: Sequence[int], centres: bool, peak: float, least: float) -> tuple[Hlo, Hlo, Hlo]:
    """Returns the deviations from the mean, scaled to keep their squares in range, the mean, and the scale.

    The scale is at least `least`, and otherwise brings the largest deviation near to `peak`.
    """
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    # Halves cannot overflow in a difference, and one of the values as a pivot leaves a constant group 0.
    pivot = np.where(np.isfinite(first), first * 0.5, 0) if centres else 0
    halves, tiny = x * 0.5 - pivot, float(np.finfo(x.dtype).tiny)
    half_scale = np.clip(abs(halves).max(axes, keepdims=True) / peak, max(least / 2, tiny), 0.5 / tiny / peak)
    scaled = halves / half_scale
    offset = scaled.mean(axes, keepdims=True)
    return scaled - offset if centres else scaled, (pivot + offset * half_scale) * 2, half_scale * 2


def lower_measured(
    norm: Norm, options: NormOptions, results: Results, x: Hlo, weight: Hlo | None, bias: Hlo | None = None
) -> Results:
    view, axes, weight_axes = grouping(norm, x.shape, options)
    root_eps = math.sqrt(options.eps)
    deviations, mean, scale = _rescaled(widened(x).reshape(view), axes, norm.centres, 1, root_eps)
    var = np.square(deviations).mean(axes, keepdims=True)
    spread = var + np.square(root_eps / scale)
    normalized = (deviations / np.sqrt(np.where(spread == 0, 1, spread))).reshape(x.shape)
    if not isinstance(results, tuple):
        return _affine(results, normalized, weight_axes, weight, bias, options)
    output = _affine(results[0], normalized, weight_axes, weight, bias, options)
    return output, mean.reshape(results[1].shape), (var * scale * scale).reshape(results[1].shape)


def lower_with_residual(
    norm: Norm, options: NormOptions, results: Arrays, x: Hlo, residual: Hlo, *affine: Hlo | None
) -> tuple[Hlo, Hlo]:
    total = x.astype(results[0].dtype) + residual.astype(results[0].dtype)
    return cast(Hlo, lower_measured(norm, options, results[0], total, *affine)), total


def _batch_norm_operands(x: Hlo, axis: int, weight: Hlo | None, bias: Hlo | None) -> list[Hlo]:
    return [
        np.broadcast_to(builder(x).constant(default), (x.shape[axis],))
        if parameter is None
        else parameter.astype(x.dtype)
        for parameter, default in ((weight, 1), (bias, 0))
    ]


def lower_training(
    norm: Norm, options: NormOptions, results: Arrays, x: Hlo, weight: Hlo | None, bias: Hlo | None
) -> Results:
    eps, axis = float(options.eps), options.channel_axis % x.ndim
    # The instruction's epsilon is a float32, and must be nothing beside a variance that was scaled down.
    if results[1].dtype != FLOAT32 or not 1e-30 < eps <= 1:
        return lower_measured(norm, options, results, x, weight, bias)
    # XLA subtracts the squared mean from the mean square, which is accurate only for centred input.
    x, mean, scale = _rescaled(widened(x), other_axes(x.ndim, [axis]), True, 2.0**40, 1)
    operands = _batch_norm_operands(x, axis, weight, bias)
    y, _, var = builder(x).emit(
        "batch_norm_training", (x, *results[1:]), x, *operands, epsilon=eps, feature_index=axis
    )
    return _affine(results[0], y, (), None, None, options), mean.ravel(), var * scale.ravel() * scale.ravel()


def lower_inference(
    _: Norm, options: NormOptions, result: np.ndarray, x: Hlo, mean: Hlo, var: Hlo, *affine: Hlo | None
) -> Hlo:
    x, eps, axis = widened(x), float(options.eps), options.channel_axis % x.ndim
    mean, var, attribute = mean.astype(x.dtype), var.astype(x.dtype), float(np.float32(min(eps, 1e38)))
    if x.dtype != FLOAT32 and attribute != eps:
        # The instruction's epsilon is a float32.
        var = var + (eps - attribute)
    operands = *_batch_norm_operands(x, axis, *affine), mean, var
    y = builder(x).emit("batch_norm_inference", x, x, *operands, epsilon=attribute, feature_index=axis)
    return _affine(result, y, (), None, None, options)


def lower_channel_norm(
    _: Norm, options: NormOptions, result: np.ndarray, x: Hlo, mean: Hlo, divisor: Hlo, weight: Hlo, bias: Hlo
) -> Hlo:
    x, axes = widened(x), [options.channel_axis % x.ndim]
    mean, divisor = (along(statistic.astype(x.dtype), axes, x.shape) for statistic in (mean, divisor))
    return _affine(result, (x - mean) / divisor, axes, weight, bias, options)


def lower_running_update(options: RunningUpdateOptions, results: Arrays, *inputs: Hlo) -> tuple[Hlo, Hlo]:
    momentum, count = options
    old_mean, old_var, mean, var = (statistic.astype(results[0].dtype) for statistic in inputs)
    momentum, correction = float(momentum), 1.0 if count is None else float(count / (count - 1))
    return (1 - momentum) * old_mean + momentum * mean, (1 - momentum) * old_var + momentum * correction * var
