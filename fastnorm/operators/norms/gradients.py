"""The gradients of the norms, and the statistics that a forward pass saves for them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, epsilon, flag, floats
from fastnorm.executor.queue import NOW, Array
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.norm.gradients import differentiate
from fastnorm.launch.norm.layout import channel_count
from fastnorm.launch.norm.normalize import normalize, required
from fastnorm.operators.base import Gradients, count_over, reduced_shape
from fastnorm.operators.elementwise import before_activation
from fastnorm.operators.norms.description import Arrays, Norm, grouping, layout_of
from fastnorm.operators.norms.forward import run
from fastnorm.operators.options import NormOptions

# These count elements. The backward kernel measures short rows while they are in its registers.
_FEWEST_SAVED, _SMALLEST_SAVED_GROUP = 1 << 17, 257


def backward(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray | None,
    *statistics: np.ndarray,
    training: object = True,
) -> Gradients:
    """Returns the gradients of x, the weight and the bias. Only batch norm has a mean and a variance."""
    name = f"{norm.name}_backward"
    x, frozen = floats(name, "x", x), not flag(name, "training", training)
    if statistics and not frozen:
        channel_count(name, x.shape, options.channel_axis)
    layout, eps = layout_of(norm, x, options, name), epsilon(name, options.eps, zero_allowed=not statistics)
    mean = var = None
    if statistics:
        mean, var = (required(NOW, name, *pair, layout) for pair in zip(("mean", "var"), statistics))
    return differentiate(NOW, name, layout, grad, x, weight, eps, norm.centres, mean, var, frozen)


def through_activation(
    norm: Norm,
    gradient: Callable[..., Gradients],
    options: NormOptions,
    grad: Any,
    result: Any,
    *inputs: np.ndarray,
    **saved: object,
) -> Gradients:
    activation, slope = options.activation, options.negative_slope

    def plain() -> Any:
        return run(norm, options._replace(activation=None), *inputs)

    if isinstance(grad, tuple):
        first = np.zeros_like(result[0]) if grad[0] is None else grad[0]
        grad = before_activation(first, result[0], lambda: plain()[0], activation, slope), *grad[1:]
    else:
        grad = before_activation(grad, result, plain, activation, slope)
    return gradient(norm, options, grad, result, *inputs, **saved)


def run_and_save(
    norm: Norm, options: NormOptions, x: np.ndarray, *affine: np.ndarray | None
) -> tuple[Array, object]:
    """Keeps the statistics, in the kernel's order, where checking them costs less than measuring again."""
    if x.size >= _FEWEST_SAVED:
        name, (weight, bias) = norm.name, (*affine, None)[:2]
        x, centred = floats(name, "x", x), norm.centres
        layout, (view, axes, _) = layout_of(norm, x, options), grouping(norm, x.shape, options)
        if (count := count_over(view, axes)) >= _SMALLEST_SAVED_GROUP:
            mean, var = NOW.empty((2, x.size // count), layout.compute)
            fused = fused_activation(name, options.activation, options.negative_slope)
            eps = epsilon(name, options.eps)
            result = normalize(NOW, name, layout, x, weight, bias, eps, None, centred, fused, mean, var)
            return result, (mean, var)
    return run(norm, options, x, *affine), None


def measured_gradient(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    weight: np.ndarray | None,
    *_bias: object,
    saved: tuple[np.ndarray, np.ndarray] | None,
) -> Gradients:
    x, eps = floats(norm.name, "x", x), epsilon(norm.name, options.eps)
    return differentiate(
        NOW, norm.name, layout_of(norm, x, options), grad, x, weight, eps, norm.centres, *saved or ()
    )


def residual_gradient(
    norm: Norm,
    options: NormOptions,
    grads: Sequence[np.ndarray],
    results: Arrays,
    _x: object,
    _residual: object,
    weight: np.ndarray | None,
    *_bias: object,
) -> Gradients:
    dx, *of_affine = backward(norm, options, grads[0], results[1], weight)
    if grads[1] is not None:
        dx += grads[1]
    return dx, dx, *of_affine


def training_gradient(
    norm: Norm,
    options: NormOptions,
    grads: Sequence[np.ndarray],
    results: Arrays,
    x: np.ndarray,
    weight: np.ndarray | None,
    _: object,
) -> Gradients:
    (grad, of_mean, of_var), (_, mean, var) = grads, results
    dx, dweight, dbias = backward(norm, options, grad, x, weight, mean, var)
    if of_mean is None and of_var is None:
        return dx, dweight, dbias
    axes = grouping(norm, x.shape, options).axes
    count, spread = count_over(x.shape, axes), reduced_shape(x.shape, axes)
    if of_mean is not None:
        dx = dx + of_mean.reshape(spread) / count
    if of_var is not None:
        # The mean was rounded, and a difference from it may not fit the dtype.
        halves = x.astype(float) / 2 - mean.reshape(spread) / 2
        dx = dx + (halves - (halves / count).sum(axes, keepdims=True)) * (4 / count) * of_var.reshape(spread)
    return dx, dweight, dbias


def inference_gradient(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    weight: np.ndarray | None,
    __: object,
) -> Gradients:
    dx, dweight, dbias = backward(norm, options, grad, x, weight, mean, var, training=False)
    spread = var.astype(float) + options.eps
    gain = np.ones_like(spread) if weight is None else weight.astype(float)
    return dx, lambda: -gain / np.sqrt(spread) * dbias, lambda: -gain / 2 * dweight / spread, dweight, dbias


def channel_gradient(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    mean: np.ndarray,
    divisor: np.ndarray,
    weight: np.ndarray,
    __: object,
) -> Gradients:
    # Batch norm divides by a power of two near the divisor, whose own square may not fit the dtype.
    most = np.finfo(COMPUTE_TYPES[grad.dtype]).maxexp // 2 - 32
    divisor, weight = divisor.astype(float), weight.astype(float)
    scale = np.ldexp(1.0, np.frexp(divisor)[1].clip(-most, most))
    rest = scale / divisor
    dx, moment, dbias = backward(
        norm, options._replace(eps=math.ulp(0)), grad, x, weight * rest, mean, scale * scale, training=False
    )
    dweight = moment * rest
    return dx, -weight * (dbias / divisor), -weight * (dweight / divisor), dweight, dbias
