"""Matrix products and linear layers on fastnorm's own threads. Callers have checked the shapes."""

from typing import NamedTuple

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import overlaps, overlaps_askew
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.launch.elementwise.activations import NO_ACTIVATION
from fastnorm.launch.elementwise.copies import copied, copy, deliver
from fastnorm.launch.matmul.integer_weights import quantizing_pays
from fastnorm.launch.matmul.packing import PackedWeights, contiguous, in_type
from fastnorm.runtime import isa
from fastnorm.runtime.precision import demand


def _has_rows(array: Array, dtype: np.dtype) -> bool:
    adjoin = array.strides[-1] == array.itemsize or array.shape[-1] == 1
    return adjoin and array.dtype == dtype and array.flags.aligned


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
    if is_packed := type(right) is PackedWeights:
        module, right, bias, units = right
    else:
        module, right, units = kernels.products[dtype], in_type(queue, right, dtype), None
    left = in_type(queue, left, dtype)
    fits = _has_rows(out, dtype) and not overlaps(out, left, right, bias)
    result = out if fits else queue.empty(out.shape, dtype)
    if residual is not None and (not _has_rows(residual, dtype) or overlaps_askew(result, residual)):
        residual = copied(queue, residual, dtype)
    arrays = [left, right, residual, result, bias, units]
    if epilogue:
        arrays += [result, *epilogue.operands]
    program = epilogue.program if epilogue else None
    queue.launch(module.matmul, arrays, (activation[0], is_packed), activation[1:], program)
    if not fits:
        copy(queue, out, result)


def matmul_job(queue: Queue, a: Array, b: Array, out: Array, epilogue: Epilogue | None = None) -> object:
    if not is_float(out.dtype):
        return NotImplemented
    results = [out, *epilogue.operands] if epilogue else [out]
    if b.ndim == 1:
        b, results = b[:, None], [one[..., None] for one in results]
    if a.ndim == 1:
        a, results = a[None], [one[..., None, :] for one in results]
    (*_, rows, columns), (*_, down, across) = results[0].shape, results[0].strides
    # The lanes run along the result's rows, so those should be long and dense.
    if rows != 1 and (columns == 1 or across != down == out.itemsize):
        b, a, *results = (one.swapaxes(-1, -2) for one in (a, b, *results))
    _multiply(queue, a, b, results[0], epilogue and epilogue._replace(operands=results[1:]))
    return None


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``np.matmul``, which also takes what the kernel does not."""
    dtype = a.dtype
    plain = dtype == b.dtype and dtype.kind == "f" and dtype in COMPUTE_TYPES
    plain = plain and (out is None or out.dtype == dtype) and a.size > 0 < b.size
    if not (plain and 0 < a.ndim <= MOST_AXES >= b.ndim > 0 and a.ndim + b.ndim > 2):
        return np.matmul(a, b, out=out)
    if out is None:
        batch, other = a.shape[:-2], b.shape[:-2]
        batch = np.broadcast_shapes(batch, other) if other and other != batch else batch
        out = NOW.empty(batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ()), dtype)
    matmul_job(NOW, a, b, out)
    return out


# A key that is moved down by this much, as the oldest exporters do, is worth trying to leave out.
HIDDEN_SCORE = -9999.0
# No score that the kernel leaves out overflows if it grows by this factor.
MOST_GAIN = 1e6


class Hiding(NamedTuple):
    """The last thing done to an attention's scores: a mask is added to them, or selects among them."""

    mask: int = 0  # among the epilogue's operands; 0 for none
    by_true: bool = False  # which of a mask's bools hides a key
    score: float = HIDDEN_SCORE  # what bools put there, or what a mask of floats is below
    gain: float = 1.0  # the most by which a score has grown when floats are added to it


def attention(
    queue: Queue,
    queries: Array,
    keys: Array,
    values: Array,
    out: Array,
    adjust: Epilogue | None,
    clears_nans: bool,
    hiding: Hiding,
) -> None:
    """``softmax(adjust(queries @ keys)) @ values``, in float32 or float64."""
    result = out if _has_rows(out, out.dtype) else queue.empty(out.shape, out.dtype)
    arrays = [*(in_type(queue, one, out.dtype) for one in (queries, keys, values)), result]
    arrays += adjust.operands if adjust else ()
    program = adjust.program if adjust else None
    narrows = demand.precision == "fast" and quantizing_pays(
        nominal(keys.shape[-2]), nominal(out.shape[-1]), out.dtype
    )
    if (
        narrows
        and min(nominal(keys.shape[-1]), nominal(out.shape[-2]))
        >= kernels.products[out.dtype].fewest_quantized
    ):
        queue.note("int16")
        narrowing = isa.integers().quantizer
    else:
        narrowing = 0
    numbers, reals = (clears_nans, narrowing, hiding.mask, hiding.by_true), (hiding.score, hiding.gain)
    queue.launch(kernels.products[out.dtype].attention, arrays, numbers, reals, program)
    deliver(queue, result, out)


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
    """``activation(x @ weight.T + bias + residual)``. Packed weights bring their own bias."""
    if not isinstance(weight, PackedWeights):
        weight = weight.transpose()
        bias = None if bias is None else contiguous(queue, bias, COMPUTE_TYPES[out.dtype])
    if x.ndim == 1:
        x, out, residual = x[None], out[None], None if residual is None else residual[None]
        epilogue = epilogue and epilogue._replace(operands=[one[None] for one in epilogue.operands])
    _multiply(queue, x, weight, out, epilogue, bias, residual, activation)
