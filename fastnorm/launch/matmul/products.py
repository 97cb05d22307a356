"""Matrix products and linear layers on fastnorm's own threads. Callers have checked the shapes."""

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float
from fastnorm.arrays.memory import overlaps, overlaps_askew
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue, launch_with_epilogue
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.executor.signatures.products import MatmulCall
from fastnorm.launch.elementwise.activations import NO_ACTIVATION
from fastnorm.launch.elementwise.copies import contiguous, copied, copy, has_dense_rows, in_type
from fastnorm.launch.matmul.packing import PackedWeights, as_factor


def _multiply(
    queue: Queue,
    left: Array,
    right: Array | PackedWeights,
    out: Array,
    epilogue: Epilogue | None,
    bias: Array | None = None,
    residual: Array | None = None,
    activation: FusedActivation = NO_ACTIVATION,
) -> None:
    """All but the bias have two axes or more."""
    dtype = COMPUTE_TYPES[out.dtype]
    factor: Array
    if isinstance(right, PackedWeights):
        (module, factor, bias, pair_scales), is_packed = right, True
    else:
        module, pair_scales, is_packed = kernels.products[dtype], None, False
        # A plan widens a constant once, rather than at each run.
        is_constant = queue is not NOW and isinstance(right, np.ndarray)
        factor = in_type(queue, right, dtype) if is_constant else as_factor(queue, right, dtype)
    left = as_factor(queue, left, dtype) if pair_scales is None else in_type(queue, left, dtype)
    may_write = out.dtype == dtype or (epilogue is None and pair_scales is None)
    fits = may_write and has_dense_rows(out) and not overlaps(out, left, factor, bias)
    result = out if fits else queue.empty(out.shape, dtype)
    if residual is not None and (
        residual.dtype != dtype or not has_dense_rows(residual) or overlaps_askew(result, residual)
    ):
        residual = copied(queue, residual, dtype)
    call = MatmulCall(left, factor, residual, result, bias, pair_scales, activation, is_packed)
    launch_with_epilogue(queue, module.matmul, call, result, epilogue)
    if not fits:
        copy(queue, out, result)


def matmul_job(queue: Queue, a: Array, b: Array, out: Array, epilogue: Epilogue | None = None) -> object:
    if not is_float(out.dtype):
        return NotImplemented
    results = [out, *epilogue.operands] if epilogue else [out]
    if b.ndim == 1:
        b, results = b[:, None], [view[..., None] for view in results]
    if a.ndim == 1:
        a, results = a[None], [view[..., None, :] for view in results]
    (*_, rows, columns), (*_, down, across) = results[0].shape, results[0].strides
    # The lanes run along the result's rows, so those should be long and dense.
    if rows != 1 and (columns == 1 or across != down == out.itemsize):
        b, a, *results = (view.swapaxes(-1, -2) for view in (a, b, *results))
    _multiply(queue, a, b, results[0], epilogue and epilogue._replace(operands=results[1:]))
    return None


def _promoted(left: np.dtype, right: np.dtype) -> np.dtype:
    """NumPy gives bfloat16 factors a float32 product."""
    return np.promote_types(COMPUTE_TYPES[left], COMPUTE_TYPES[right])


def _is_native_float(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype in COMPUTE_TYPES


def _suits_kernel(a: np.ndarray, b: np.ndarray, out: np.ndarray | None) -> bool:
    return (
        _is_native_float(a.dtype)
        and _is_native_float(b.dtype)
        and (
            out is None
            or (_is_native_float(out.dtype) and COMPUTE_TYPES[out.dtype] == _promoted(a.dtype, b.dtype))
        )
        and 0 < a.ndim <= MOST_AXES >= b.ndim > 0
        and a.ndim + b.ndim > 2
        and a.size > 0 < b.size
    )


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Do what ``np.matmul`` does, by the kernel if that takes the arrays. The shapes must fit together."""
    if not _suits_kernel(a, b, out):
        return np.matmul(a, b, out=out)
    if out is None:
        batch, right_batch = a.shape[:-2], b.shape[:-2]
        batch = np.broadcast_shapes(batch, right_batch) if right_batch and right_batch != batch else batch
        shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
        dtype = a.dtype if a.dtype == b.dtype and a.dtype.kind == "f" else _promoted(a.dtype, b.dtype)
        out = NOW.empty(shape, dtype)
    matmul_job(NOW, a, b, out)
    return out


def linear(
    queue: Queue,
    x: Array,
    weight: Array | PackedWeights,
    bias: Array | None,
    residual: Array | None,
    activation: FusedActivation,
    out: Array,
    epilogue: Epilogue | None = None,
) -> None:
    """Write ``activation(x @ weight.T + bias + residual)``. Packed weights bring their own bias."""
    if not isinstance(weight, PackedWeights):
        weight = weight.transpose()
        bias = None if bias is None else contiguous(queue, bias, COMPUTE_TYPES[out.dtype])
    if x.ndim == 1:
        x, out, residual = x[None], out[None], None if residual is None else residual[None]
        epilogue = epilogue and epilogue._replace(operands=[view[None] for view in epilogue.operands])
    _multiply(queue, x, weight, out, epilogue, bias, residual, activation)
