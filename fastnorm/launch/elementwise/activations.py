"""Activations and sums on their own. Callers have checked the arguments."""

from functools import lru_cache

import numpy as np

from fastnorm.arrays.arguments import ACTIVATIONS, NEGATIVE_SLOPE, choice, finite_number, float_type
from fastnorm.arrays.memory import Order, lies_in, memory_order, overlaps_askew
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.activations import ActivationBackwardCall, ActivationCall
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.launch.elementwise.copies import deliver, dense, viewable

# Only plans have the last three.
_KINDS = {name: kind for kind, name in enumerate((*ACTIVATIONS, "gelu_tanh", "relu6", "hard_swish"))}
NO_ACTIVATION = FusedActivation(0, 0.0)
_DEFAULT = FusedActivation(0, NEGATIVE_SLOPE)
_order = lru_cache(256)(memory_order)


def fused(activation: str | None, negative_slope: float) -> FusedActivation:
    return FusedActivation(_KINDS[activation], negative_slope)


def fused_activation(function: str, activation: str | None, negative_slope: float) -> FusedActivation:
    """Checks a user's arguments, and returns the activation that they name."""
    if activation is None and negative_slope is NEGATIVE_SLOPE:
        return _DEFAULT
    kind = choice(function, "activation", activation, ACTIVATIONS)
    return FusedActivation(kind, finite_number(function, "negative_slope", negative_slope))


def launch_activation(
    queue: Queue, x: Array, addend: Array | None, out: Array, activation: FusedActivation
) -> None:
    """Computes ``out = activation(x + addend)``, for arrays that are dense in one order."""
    if x.size:
        call = ActivationCall(
            x=viewable(x), addend=viewable(addend), out=viewable(out), activation=activation
        )
        queue.launch(kernels.norms_and_images[x.dtype].add_and_activate, call)


def _destination(
    x: np.ndarray, order: Order, out: np.ndarray | None, addend: np.ndarray | None
) -> np.ndarray:
    if (
        out is None
        or not lies_in(out, x.dtype, order)
        or overlaps_askew(out, x)
        or overlaps_askew(out, addend)
    ):
        return NOW.empty(x.shape, x.dtype, order)
    return out


def activate(
    x: np.ndarray, addend: np.ndarray | None, activation: FusedActivation, out: np.ndarray | None = None
) -> np.ndarray:
    """Returns ``activation(x + addend)``. `addend` is None or has the shape of `x`."""
    dtype, order = float_type(x.dtype), _order(x.shape, x.strides)
    x, addend = dense(NOW, x, dtype, order), None if addend is None else dense(NOW, addend, dtype, order)
    result = _destination(x, order, out, addend)
    launch_activation(NOW, x, addend, result, activation)
    return deliver(NOW, result, out)


def activation_gradient(grad: np.ndarray, x: np.ndarray, activation: FusedActivation) -> np.ndarray:
    dtype, order = float_type(x.dtype), _order(x.shape, x.strides)
    dx = NOW.empty(x.shape, dtype, order)
    if x.size:
        call = ActivationBackwardCall(
            x=viewable(dense(NOW, x, dtype, order)),
            grad_output=viewable(dense(NOW, grad, dtype, order)),
            grad_input=viewable(dx),
            activation=activation,
        )
        NOW.launch(kernels.norms_and_images[dtype].activation_backward, call)
    return dx
