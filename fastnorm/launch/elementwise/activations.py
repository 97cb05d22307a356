"""Activations and sums on their own. Callers have checked the arguments."""

from functools import lru_cache

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import ACTIVATIONS, choice, finite_number, float_type
from fastnorm.arrays.memory import Order, lies_in, memory_order, overlaps_askew
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.launch.elementwise.copies import deliver, dense

# Only plans have the last three.
_KINDS = {name: kind for kind, name in enumerate((*ACTIVATIONS, "gelu_tanh", "relu6", "hard_swish"))}
NO_ACTIVATION = FusedActivation(0, 0.0)
_order = lru_cache(256)(memory_order)


def fused(activation: str | None, negative_slope: float) -> FusedActivation:
    return FusedActivation(_KINDS[activation], negative_slope)


def fused_activation(function: str, activation: str | None, negative_slope: float) -> FusedActivation:
    """The same from a user's arguments, which it checks."""
    kind = choice(function, "activation", activation, ACTIVATIONS)
    return FusedActivation(kind, finite_number(function, "negative_slope", negative_slope))


def _viewable(*arrays: Array) -> tuple[Array, ...]:
    """Dense arrays of one shape, with no more axes than a kernel takes."""
    if arrays[0].ndim <= MOST_AXES:
        return arrays
    return tuple(None if one is None else one.ravel("K") for one in arrays)


def launch_activation(
    queue: Queue, x: Array, other: Array | None, out: Array, activation: FusedActivation
) -> None:
    """``out = activation(x + other)``, for arrays that are dense in one order."""
    if size := x.size:
        kernel = kernels.norms_and_images[x.dtype].add_and_activate
        queue.launch(kernel, _viewable(x, other, out), (size, activation[0]), activation[1:])


def _destination(x: np.ndarray, order: Order, out: np.ndarray | None, other: np.ndarray | None) -> np.ndarray:
    if (
        out is None
        or not lies_in(out, x.dtype, order)
        or overlaps_askew(out, x)
        or overlaps_askew(out, other)
    ):
        return NOW.empty(x.shape, x.dtype, order)
    return out


def activate(
    x: np.ndarray, other: np.ndarray | None, activation: FusedActivation, out: np.ndarray | None = None
) -> np.ndarray:
    """``activation(x + other)``; `other` is None or has the shape of `x`."""
    dtype, order = float_type(x.dtype), _order(x.shape, x.strides)
    x, other = dense(NOW, x, dtype, order), None if other is None else dense(NOW, other, dtype, order)
    result = _destination(x, order, out, other)
    launch_activation(NOW, x, other, result, activation)
    return deliver(NOW, result, out)


def activation_gradient(grad: np.ndarray, x: np.ndarray, activation: FusedActivation) -> np.ndarray:
    dtype, order = float_type(x.dtype), _order(x.shape, x.strides)
    dx = NOW.empty(x.shape, dtype, order)
    if x.size:
        arrays = _viewable(dense(NOW, x, dtype, order), dense(NOW, grad, dtype, order), dx)
        NOW.launch(
            kernels.norms_and_images[dtype].activation_backward,
            arrays,
            (x.size, activation[0]),
            activation[1:],
        )
    return dx
