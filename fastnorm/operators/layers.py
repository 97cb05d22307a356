"""Linear layers and embeddings as single steps of the tape."""

import math

import numpy as np

from fastnorm.arrays.arguments import float_type
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.activations import NO_ACTIVATION
from fastnorm.launch.elementwise.copies import in_type
from fastnorm.launch.elementwise.reductions import total
from fastnorm.launch.indexing.gathers import rows_at, rows_summed
from fastnorm.launch.matmul.packing import as_factor
from fastnorm.launch.matmul.products import linear, matmul
from fastnorm.operators.base import Gradients, Operator, Traced, applier
from fastnorm.operators.formulas import compute_type
from fastnorm.operators.options import EmbeddingOptions, GatherOptions
from fastnorm.operators.products import KERNEL_MATMUL
from fastnorm.operators.shapes import GATHER


def _rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _affine(_: None, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    out = NOW.empty((*x.shape[:-1], len(weight)), float_type(x.dtype))
    if out.size and weight.size:
        linear(NOW, _rows(x), weight, bias, None, NO_ACTIVATION, _rows(out))
    else:
        out[...] = 0 if bias is None else bias
    return out


def _product(grad: np.ndarray, factor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Multiplies in the gradient's compute type. The result has `dtype` if that needs no further rounding."""
    compute = compute_type(grad)
    out = NOW.empty((len(grad), factor.shape[1]), dtype if dtype == grad.dtype else compute)
    return matmul(grad, as_factor(NOW, factor, compute), out)


def _affine_gradient(
    _: None, grad: np.ndarray, result: object, x: np.ndarray, weight: np.ndarray, bias: object
) -> Gradients:
    rows = _rows(grad)
    return (
        lambda: _product(rows, weight, x.dtype).reshape(x.shape),
        lambda: _product(rows.T, _rows(x), weight.dtype),
        lambda: total(in_type(NOW, rows, compute_type(grad)), (0,), is_replayed=True)[0],
    )


def _expand_affine(_: None, x: Traced, weight: Traced, bias: Traced | None) -> Traced:
    x = x.astype(float_type(x.dtype), copy=False)
    product = applier(x)._apply(KERNEL_MATMUL, (x, weight.astype(x.dtype, copy=False).T), None)
    shifted = product if bias is None else product + bias.astype(x.dtype, copy=False)
    return shifted.astype(x.dtype, copy=False)


# This operator computes x @ weight.T + bias.
AFFINE = Operator[None](
    "affine",
    _affine,
    lambda _, x, weight, bias: placeholder((*x.shape[:-1], weight.shape[0]), float_type(x.dtype)),
    _affine_gradient,
    expand=_expand_affine,
    inputs=("x", "weight", "bias"),
    keeps_inputs=True,
    replays_gradient=True,
)


def _embed(_: EmbeddingOptions, table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    try:
        return rows_at(table, ids)
    except IndexError:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise IndexError(f"Embedding: index {wrong} is out of range for {len(table)} rows") from None


def _embedding_gradient(
    options: EmbeddingOptions, grad: np.ndarray, _: object, table: np.ndarray, ids: np.ndarray
) -> Gradients:
    sums = rows_summed(_rows(grad), ids.ravel(), len(table))
    if options.padding is not None:
        sums[options.padding] = 0
    return (sums,)


EMBEDDING = Operator[EmbeddingOptions](
    "embedding",
    _embed,
    lambda _, table, ids: placeholder((*ids.shape, table.shape[1]), table.dtype),
    _embedding_gradient,
    expand=lambda _, table, ids: table._apply(GATHER, (table, ids), GatherOptions(wraps=False)),
    inputs=("table", "ids"),
    keeps_inputs=True,
)
