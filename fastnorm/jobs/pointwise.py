"""Activations, sums, copies and softmax on their own. Callers have checked the arguments."""

import numpy as np

from fastnorm._native.system._pool import empty
from fastnorm.arrays.arguments import ACTIVATIONS, COMPUTE_TYPES, NO_ACTIVATION, FusedActivation, float_type
from fastnorm.arrays.transitional import Order, deliver, dense, lies_in, memory_order, overlaps_askew
from fastnorm.runtime.isa import kernels

# The public functions do not offer the tanh form of GELU.
_KINDS = {name: kind for kind, name in enumerate((*ACTIVATIONS, "gelu_tanh"))}


def fused(activation: str | None, negative_slope: float) -> FusedActivation:
    return _KINDS[activation], negative_slope


def _destination(x: np.ndarray, order: Order, out: np.ndarray | None, other: np.ndarray | None) -> np.ndarray:
    if (
        out is None
        or not lies_in(out, x.dtype, order)
        or overlaps_askew(out, x)
        or overlaps_askew(out, other)
    ):
        return empty(x.shape, x.dtype, order)
    return out


def activate(
    x: np.ndarray, other: np.ndarray | None, activation: FusedActivation, out: np.ndarray | None = None
) -> np.ndarray:
    """``activation(x + other)``; `other` is None or has the shape of `x`."""
    dtype, order = float_type(x.dtype), memory_order(x.shape, x.strides)
    x, other = dense(x, dtype, order), None if other is None else dense(other, dtype, order)
    result = _destination(x, order, out, other)
    if x.size:
        kernels[dtype].add_and_activate(x, other, result, activation)
    return deliver(result, out)


def activation_gradient(grad: np.ndarray, x: np.ndarray, activation: FusedActivation) -> np.ndarray:
    dtype, order = float_type(x.dtype), memory_order(x.shape, x.strides)
    dx = empty(x.shape, dtype, order)
    if x.size:
        kernels[dtype].activation_backward(dense(grad, dtype, order), dense(x, dtype, order), dx, activation)
    return dx


def copy_into(out: np.ndarray, x: np.ndarray) -> None:
    """``out[...] = x`` for separate arrays of one shape, on all threads where both are dense."""
    if x.size > 1 << 16 and x.itemsize > 2 and x.dtype in COMPUTE_TYPES:
        order = memory_order(x.shape, x.strides)
        if lies_in(x, x.dtype, order) and lies_in(out, x.dtype, order):
            kernels[x.dtype].add_and_activate(x, None, out, NO_ACTIVATION)
            return
    out[...] = x


def softmax(x: np.ndarray, axis: int, out: np.ndarray | None = None) -> np.ndarray:
    dtype, order = float_type(x.dtype), memory_order(x.shape, x.strides)
    order = (*(one for one in order if one != axis), axis)
    x = dense(x, dtype, order)
    result = _destination(x, order, out, None)
    if x.size:
        kernels[dtype].softmax(x, result, x.shape[axis])
    return deliver(result, out)
