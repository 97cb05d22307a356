"""Matrix products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import same
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.elementwise.activations import fused
from fastnorm.launch.indexing.gathers import refuse_negative
from fastnorm.launch.matmul.formats import FLOAT_FORMATS, FloatWeights, LinearWeights, pack_linear
from fastnorm.launch.matmul.integers import OutputStage
from fastnorm.launch.matmul.products import linear, matmul, matmul_job
from fastnorm.operators.base import FULL_PRECISION, Gradients, Hlo, Layout, Operator, builder, like
from fastnorm.operators.elementwise import loop_types, of_ufunc, widened
from fastnorm.operators.options import LinearOptions

# From so many multiplications on, a Tensor's product repays a launch. NumPy has no BLAS for half types.
_FEWEST_TERMS, _FEWEST_HALF_TERMS = 1 << 19, 1 << 6


def product_like(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not (a.ndim and b.ndim) or not same(a.shape[-1], b.shape[-min(b.ndim, 2)]):
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not fit together")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + columns
    return placeholder(shape, loop_types(np.matmul, (a.dtype, b.dtype))[-1])


def _as_matrices(a: Hlo, b: Hlo) -> tuple[Hlo, Hlo]:
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


def _matmul_gradient(
    product: Callable[..., np.ndarray],
    _: None,
    grad: np.ndarray,
    result: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
) -> Gradients:
    left, right = _as_matrices(a, b)
    grad = grad.reshape(product_like(left, right).shape)

    def of_right() -> np.ndarray:
        if right.ndim == 2 and grad.size and left.size:
            # One product, where a batch of them would have to be stored and summed.
            return product(left.reshape(-1, len(right)).T, grad.reshape(-1, right.shape[1])).reshape(b.shape)
        return product(left.mT, grad)[..., 0] if b.ndim == 1 else product(left.mT, grad)

    return lambda: product(grad, right.mT), of_right


def _lower_matmul(_: None, result: np.ndarray, a: Hlo, b: Hlo) -> Hlo:
    left, right = _as_matrices(a.astype(result.dtype), b.astype(result.dtype))
    if is_float(result.dtype):
        left, right = widened(left), widened(right)
    product = product_like(left, right)
    batch = product.shape[:-2] if right.ndim > 2 else ()
    if batch:
        left, right = (np.broadcast_to(side, batch + side.shape[-2:]) for side in (left, right))
    axes = list(range(len(batch)))
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {axes}, rhs_batching_dimensions = {axes}, "
        f"lhs_contracting_dimensions = [{left.ndim - 1}], rhs_contracting_dimensions = [{len(batch)}]>"
    )
    product = builder(a).emit(
        "dot_general", product, left, right, dot_dimension_numbers=numbers, precision_config=FULL_PRECISION
    )
    return product.reshape(result.shape).astype(result.dtype)


def _is_large(a: np.ndarray, b: np.ndarray, out: np.ndarray | None) -> bool:
    """Tells whether the kernel is quicker than NumPy. Shapes that do not fit are left for NumPy to report."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        return False
    rows, columns = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
    fewest = _FEWEST_HALF_TERMS if a.itemsize == b.itemsize == 2 else _FEWEST_TERMS
    return (
        max(a.size * columns, b.size * rows) >= fewest
        and is_float(a.dtype)
        and is_float(b.dtype)
        and (out is None or out.shape == product_like(a, b).shape)
    )


def _matmul_by_size(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return matmul(a, b, out) if _is_large(a, b, out) else np.matmul(a, b, out)


MATMUL = Operator[None](
    "matmul",
    lambda _, a, b, out=None: _matmul_by_size(a, b, out),
    lambda _, a, b: product_like(a, b),
    partial(_matmul_gradient, _matmul_by_size),
    _lower_matmul,
    in_numpy=lambda _, a, b: np.matmul(a, b),
    inputs=("a", "b"),
    keeps_inputs=True,
    layout=Layout.C_ORDER,
)
# This is the same product where b has one or two axes, but NumPy rounds it differently.
DOT = replace(
    MATMUL,
    in_numpy=lambda _, a, b: np.dot(a, b),
    run=lambda _, a, b, out=None: (matmul if _is_large(a, b, out) else np.dot)(a, b, out),
    variant_of=MATMUL,
)
# This is a multiplication, but NumPy may give its zeros another sign.
DOT_BY_SCALAR = replace(
    of_ufunc(np.multiply),
    run=lambda _, a, b, out=None: np.dot(a, b, out),
    in_numpy=None,
    overwrites=None,
    casts=False,
    variant_of=of_ufunc(np.multiply),
)
# This always runs fastnorm's own kernel, for results that need not match NumPy bit for bit.
KERNEL_MATMUL = replace(
    MATMUL,
    run=lambda _, a, b, out=None: matmul(a, b, out),
    in_numpy=None,
    variant_of=MATMUL,
    gradient=partial(_matmul_gradient, matmul),
    job=lambda _, queue, a, b, out, epilogue=None: matmul_job(queue, a, b, out, epilogue),
    takes_epilogue=True,
    layout=Layout.ROWS,
    strided=True,
)
# No rule takes it for a linear layer, whose sums might not be plain.
EXACT_MATMUL = replace(KERNEL_MATMUL, name="exact_matmul", variant_of=None)


def _linear_job(
    options: LinearOptions,
    queue: Queue,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    out: Array,
    prepared: LinearWeights | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    activation = fused(options.activation, options.negative_slope)
    if prepared:
        prepared.multiply(queue, x, out, OutputStage(None, bias, residual, activation, epilogue))
    else:
        linear(queue, x, weight, bias, residual, activation, out, epilogue)


def _linear(
    options: LinearOptions,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    residual: np.ndarray | None,
    out: Array | None = None,
    prepared: LinearWeights | None = None,
) -> Array:
    if out is None:
        out = NOW.empty((*x.shape[:-1], len(weight)), x.dtype)
    if out.size:
        _linear_job(options, NOW, x, weight, bias, residual, out, prepared)
    return out


def _prepare_linear(_: LinearOptions, x: Array, weight: np.ndarray, bias: np.ndarray | None) -> LinearWeights:
    return pack_linear(FLOAT_FORMATS, FloatWeights(weight, bias, x.dtype))


# This computes activation(x @ weight.T + bias + residual). Only plans have it, with constant weights.
LINEAR = Operator[LinearOptions](
    "linear",
    _linear,
    lambda _, x, weight, bias, residual: placeholder((*x.shape[:-1], weight.shape[0]), x.dtype),
    prepare=_prepare_linear,
    job=_linear_job,
    inputs=("x", "weight", "bias", "residual"),
    overwrites="residual",
    takes_activation=True,
    takes_epilogue=True,
    layout=Layout.C_ORDER,
)


def _grouped_product(_: None, x: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    refuse_negative(groups)
    result = np.empty((*groups.shape, weights.shape[2]), x.dtype)
    for group in np.unique(groups):
        rows, choices = np.nonzero(groups == group)
        result[rows, choices] = matmul(x[rows], weights[group])
    return result


# This multiplies each row of x by each of the matrices that its row of `groups` chooses.
GROUPED_PRODUCT = Operator[None](
    "grouped_matmul",
    _grouped_product,
    lambda _, x, weights, groups: like(x, shape=(*groups.shape, weights.shape[2])),
    inputs=("x", "weights", "groups"),
)
DETERMINANT = Operator[None]("det", lambda _, x: np.linalg.det(x), lambda _, x: like(x, shape=x.shape[:-2]))
