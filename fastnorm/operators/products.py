"""Matrix products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastnorm._native.system._pool import empty
from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.transitional import deliver
from fastnorm.jobs import pointwise as _pointwise
from fastnorm.jobs.convolver import Convolver, geometry_of
from fastnorm.jobs.matmul import matmul
from fastnorm.operators.base import FULL_PRECISION, Gradients, Hlo, Operator, placeholder
from fastnorm.operators.elementwise import loop_types, widened


def _infer_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not fit together")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns
    return placeholder(shape, loop_types(np.matmul, (a.dtype, b.dtype))[-1])


def _as_matrices(a: Hlo, b: Hlo) -> tuple[Hlo, Hlo]:
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


def _matmul_gradient(
    product: Callable[..., np.ndarray], grad: np.ndarray, _: np.ndarray, a: np.ndarray, b: np.ndarray
) -> Gradients:
    left, right = _as_matrices(a, b)
    grad = grad.reshape(_infer_matmul(left, right).shape)

    def of_right() -> np.ndarray:
        if right.ndim == 2 and grad.size and left.size:
            # One product, where a batch of them would have to be stored and summed.
            return product(left.reshape(-1, len(right)).T, grad.reshape(-1, right.shape[1])).reshape(b.shape)
        return product(left.mT, grad)[..., 0] if b.ndim == 1 else product(left.mT, grad)

    return lambda: product(grad, right.mT), of_right


def _lower_matmul(result: np.ndarray, a: Hlo, b: Hlo) -> Hlo:
    left, right = _as_matrices(a.astype(result.dtype), b.astype(result.dtype))
    if is_float(result.dtype):
        left, right = widened(left), widened(right)
    product = _infer_matmul(left, right)
    batch = product.shape[:-2] if right.ndim > 2 else ()
    if batch:
        left, right = (np.broadcast_to(side, batch + side.shape[-2:]) for side in (left, right))
    axes = list(range(len(batch)))
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {axes}, rhs_batching_dimensions = {axes}, "
        f"lhs_contracting_dimensions = [{left.ndim - 1}], rhs_contracting_dimensions = [{len(batch)}]>"
    )
    product = a.emit(
        "dot_general", product, left, right, dot_dimension_numbers=numbers, precision_config=FULL_PRECISION
    )
    return product.reshape(result.shape).astype(result.dtype)


MATMUL = Operator(
    "matmul", np.matmul, _infer_matmul, partial(_matmul_gradient, np.matmul), _lower_matmul, keeps_inputs=True
)
# The same product where b has one or two axes, but NumPy rounds it differently.
DOT = replace(MATMUL, run=lambda a, b, out=None: deliver(np.dot(a, b), out))
# By fastnorm's own kernel, where nobody is owed NumPy's bits.
KERNEL_MATMUL = replace(MATMUL, run=matmul, gradient=partial(_matmul_gradient, matmul))


def _prepare_linear(
    _: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, activation: str | None, negative_slope: float
) -> Convolver:
    filters, fused = weight[:, :, None, None], _pointwise.fused(activation, negative_slope)
    return Convolver("linear", filters, bias, geometry_of("linear", filters.shape), fused, nhwc=True)


def _linear(
    *inputs: Any, prepared: Convolver | None = None, out: np.ndarray | None = None, **options: Any
) -> np.ndarray:
    """Each row is a pixel of a 1x1 convolution. `out` is in C order."""
    x, weight, bias, residual = inputs
    if out is None:
        out = empty((*x.shape[:-1], len(weight)), x.dtype)
    rows: list[Any] = [
        None if one is None else one.reshape(1, 1, -1, one.shape[-1]) for one in (x, residual, out)
    ]
    (prepared or _prepare_linear(x, weight, bias, **options))(*rows)
    return out


# activation(x @ weight.T + bias + residual). Only plans have it, and only with constant weights.
LINEAR = Operator(
    "linear",
    _linear,
    lambda x, weight, *_, **__: placeholder((*x.shape[:-1], len(weight)), x.dtype),
    prepare=_prepare_linear,
)
