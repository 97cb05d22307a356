"""Group and instance norm: statistics within each sample, and a weight for each channel."""

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import epsilon, floats
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.norm.gradients import differentiate
from fastnorm.launch.norm.layout import by_group, by_instance
from fastnorm.launch.norm.normalize import normalize


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "group_norm"
    x, fused = floats(name, "x", x), fused_activation(name, activation, negative_slope)
    layout = by_group(name, x, channel_axis, num_groups)
    return normalize(NOW, name, layout, x, weight, bias, epsilon(name, eps), out, activation=fused)


def instance_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: np.ndarray | None = None,
) -> np.ndarray:
    name = "instance_norm"
    x, fused = floats(name, "x", x), fused_activation(name, activation, negative_slope)
    layout = by_instance(name, x, channel_axis)
    return normalize(NOW, name, layout, x, weight, bias, epsilon(name, eps), out, activation=fused)


def group_norm_backward(
    grad: ArrayLike,
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    name = "group_norm_backward"
    x = floats(name, "x", x)
    return differentiate(
        NOW, name, by_group(name, x, channel_axis, num_groups), grad, x, weight, epsilon(name, eps)
    )


def instance_norm_backward(
    grad: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    name = "instance_norm_backward"
    x = floats(name, "x", x)
    return differentiate(NOW, name, by_instance(name, x, channel_axis), grad, x, weight, epsilon(name, eps))
