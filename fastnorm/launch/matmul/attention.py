"""Attention and its gradients. Callers have checked the shapes, and no input is empty."""

import math
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.arrays.lengths import nominal
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.products import NO_QUANTIZER, AttentionCall, AttentionGradientCall, Hiding
from fastnorm.launch.elementwise.copies import copy, has_dense_rows, in_type
from fastnorm.launch.matmul.integer_weights import can_quantize
from fastnorm.launch.matmul.packing import as_factor
from fastnorm.runtime.precision import QUANTIZING, demand

# No score that the kernel leaves out overflows if it grows by this factor.
MOST_GAIN = 1e6
# The gradient's matrices are cut into shares of at least so many queries, until there are so many tasks.
_FEWEST_SHARED_QUERIES, _ENOUGH_TASKS = 192, 16
# With smaller heads, quantizing the weights costs what their product saves.
_SMALLEST_QUANTIZED_HEAD = 64


def _quantizes(keys: Array, out: Array) -> bool:
    (depth, length), (queries, columns) = map(nominal, keys.shape[-2:]), map(nominal, out.shape[-2:])
    return (
        can_quantize(out.dtype)
        and min(depth, columns) >= _SMALLEST_QUANTIZED_HEAD
        and min(length, queries) >= kernels.products[out.dtype].fewest_quantized
    )


def attention(
    queue: Queue,
    queries: Array,
    keys: Array,
    values: Array,
    out: Array,
    adjust: Epilogue | None,
    clears_nans: bool,
    hiding: Hiding,
    scale: float = 1.0,
    is_causal: bool = False,
) -> None:
    """Write ``softmax(adjust(queries @ keys * scale)) @ values``."""
    dtype = COMPUTE_TYPES[out.dtype]
    quantizes = demand.precision in QUANTIZING and not is_causal and _quantizes(keys, out)
    if quantizes:
        queue.note("int16")
    convert = in_type if adjust or quantizes else as_factor
    result = out if has_dense_rows(out) else queue.empty(out.shape, out.dtype)
    call = AttentionCall(
        queries=convert(queue, queries, dtype),
        keys=convert(queue, keys, dtype),
        values=convert(queue, values, dtype),
        out=result,
        scale=scale,
        is_causal=is_causal,
        clears_nans=clears_nans,
        quantizer=kernels.integers[dtype].quantizer if quantizes else NO_QUANTIZER,
        hiding=hiding,
    )
    queue.launch(kernels.products[dtype].attention, call, *adjust or ())
    if result is not out:
        copy(queue, out, result)


class AttentionGradients(NamedTuple):
    """Each has the shape that its input was broadcast to, or a further first axis to be summed over."""

    queries: Array
    keys: Array
    values: Array
    scores: Array | None


def attention_gradients(
    out_gradient: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    mask: Epilogue | None,
    scale: float,
    is_causal: bool,
    of_scores: bool = False,
) -> AttentionGradients:
    """Differentiate ``softmax(mask(queries @ keys.mT * scale)) @ values``.

    A query whose scores are all masked has no weights. `of_scores` asks for the masked scores' gradient too.
    """
    dtype, (*batch, count, _) = COMPUTE_TYPES[out_gradient.dtype], out_gradient.shape
    # The shares follow the shape and not the threads, which keeps the bits fixed.
    shares = max(1, min(count // _FEWEST_SHARED_QUERIES, _ENOUGH_TASKS // math.prod(batch)))

    def room_for(source: np.ndarray, *leading: int) -> Array:
        shape = *leading, *batch, *source.shape[-2:]
        # A gradient that is still to be summed is not rounded to a half type yet.
        is_final = math.prod(shape) == source.size and source.dtype == out_gradient.dtype
        return NOW.empty(shape, source.dtype if is_final else dtype)

    call = AttentionGradientCall(
        queries=as_factor(NOW, queries, dtype),
        keys=as_factor(NOW, keys, dtype),
        values=as_factor(NOW, values, dtype),
        out_gradient=as_factor(NOW, out_gradient, dtype),
        query_gradient=room_for(queries),
        key_gradient=room_for(keys, shares),
        value_gradient=room_for(values, shares),
        score_gradient=np.zeros((*batch, count, keys.shape[-2]), dtype) if of_scores else None,
        scale=scale,
        is_causal=is_causal,
    )
    NOW.launch(kernels.products[dtype].attention_gradient, call, *mask or ())
    index = 0 if shares == 1 else slice(None)
    return AttentionGradients(
        call.query_gradient, call.key_gradient[index], call.value_gradient[index], call.score_gradient
    )
