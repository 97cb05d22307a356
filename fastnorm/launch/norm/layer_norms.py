"""Layer and RMS norm: statistics over chosen axes, and a weight for each element of those axes."""

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import epsilon, floats
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.launch.norm.gradients import differentiate
from fastnorm.launch.norm.layout import over_axes
from fastnorm.launch.norm.normalize import add_and_normalize, normalize

Axes = int | tuple[int, ...]


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "layer_norm"
    x = floats(name, "x", x)
    if (
        result := kernels.norms_and_images[x.dtype].normalize_plain_rows(
            x, weight, bias, axis, eps, True, out
        )
    ) is not None:
        return result
    return normalize(NOW, name, over_axes(name, x, axis), x, weight, bias, epsilon(name, eps), out)


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "rms_norm"
    x = floats(name, "x", x)
    if (
        result := kernels.norms_and_images[x.dtype].normalize_plain_rows(
            x, weight, None, axis, eps, False, out
        )
    ) is not None:
        return result
    return normalize(NOW, name, over_axes(name, x, axis), x, weight, None, epsilon(name, eps), out, False)


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> tuple[np.ndarray, np.ndarray]:
    name = "add_layer_norm"
    x = floats(name, "x", x)
    return add_and_normalize(
        NOW, name, over_axes(name, x, axis), x, residual, weight, bias, epsilon(name, eps), True
    )


def add_rms_norm(
    x: ArrayLike, residual: ArrayLike, weight: ArrayLike | None = None, *, axis: Axes = -1, eps: float = 1e-5
) -> tuple[np.ndarray, np.ndarray]:
    name = "add_rms_norm"
    x = floats(name, "x", x)
    return add_and_normalize(
        NOW, name, over_axes(name, x, axis), x, residual, weight, None, epsilon(name, eps), False
    )


def layer_norm_backward(
    grad: ArrayLike, x: ArrayLike, weight: ArrayLike | None = None, *, axis: Axes = -1, eps: float = 1e-5
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    name = "layer_norm_backward"
    x = floats(name, "x", x)
    return differentiate(NOW, name, over_axes(name, x, axis), grad, x, weight, epsilon(name, eps))


def rms_norm_backward(
    grad: ArrayLike, x: ArrayLike, weight: ArrayLike | None = None, *, axis: Axes = -1, eps: float = 1e-5
) -> tuple[np.ndarray, np.ndarray]:
    name = "rms_norm_backward"
    x = floats(name, "x", x)
    return differentiate(NOW, name, over_axes(name, x, axis), grad, x, weight, epsilon(name, eps), False)[:2]
