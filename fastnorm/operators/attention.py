"""Scaled dot-product attention. Outside a plan, no more scores exist at once than a block of queries has."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastnorm.arrays.arguments import Shape, float_type
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.products import Hiding
from fastnorm.launch.elementwise.formulas import Formula, as_epilogue, evaluate
from fastnorm.launch.indexing.indexing import rotate
from fastnorm.launch.matmul.attention import MOST_GAIN, attention, attention_gradients
from fastnorm.launch.matmul.packing import in_type
from fastnorm.operators.base import Gradients, Layout, Operator, Traced, like, only_in_plans
from fastnorm.operators.formulas import compute_type
from fastnorm.operators.options import AttendOptions, RotateOptions

_NO_HIDING = Hiding()


def _earlier(queries: int, keys: int) -> np.ndarray:
    """``np.tri(queries, keys)``, as a view of one line."""
    return sliding_window_view(np.arange(queries + keys - 1) < queries, keys)[::-1]


@cache
def _adjustment(*selects: bool) -> Formula:
    """Scales the scores. Each mask then selects among them, or is added."""

    def adjust(scores: Any, scale: Any, *masks: Any) -> Any:
        scores = scores * scale
        for mask, is_bool in zip(masks, selects):
            scores = np.where(mask, scores, -np.inf) if is_bool else scores + mask
        return scores

    return adjust


def _seen(mask: Any, shape: Shape, causal: bool) -> Any:
    """Whether each query may see any key. One that may not gives zeros, as in PyTorch."""
    allowed = mask if mask.dtype == bool else mask != -np.inf
    allowed = allowed & _earlier(*shape[-2:]) if causal else allowed.reshape(allowed.shape or 1)
    return allowed.any(-1, keepdims=True)


def _only_where(x: Any, seen: Any) -> Any:
    return np.where(seen, x, 0)


def scores_shape(q: Any, k: Any, v: Any) -> Shape:
    return (*broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2])


def _select(scores: Traced, mask: Traced) -> Traced:
    return np.where(mask, scores, -np.inf)


def _masking(mask: np.ndarray | None, shape: Shape, dtype: np.dtype) -> Epilogue | None:
    if mask is None:
        return None
    if mask.dtype == bool:
        return as_epilogue(_select, shape, dtype, mask)
    return as_epilogue(np.add, shape, dtype, in_type(NOW, mask, dtype))


def _infer(_: AttendOptions, q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: object) -> np.ndarray:
    return placeholder((*scores_shape(q, k, v)[:-1], v.shape[-1]), float_type(q.dtype))


def _attend(
    options: AttendOptions, q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None
) -> Array:
    (causal, scale), shape, dtype = options, scores_shape(q, k, v), float_type(q.dtype)
    out = NOW.empty((*shape[:-1], v.shape[-1]), dtype if mask is None else compute_type(q))
    hiding = _NO_HIDING
    if mask is not None and mask.dtype == bool:
        hiding = Hiding(1, score=-np.inf)
    elif mask is not None and abs(scale) <= MOST_GAIN:
        hiding = Hiding(1, gain=abs(scale))
    attention(NOW, q, k.mT, v, out, _masking(mask, shape, out.dtype), False, hiding, scale, causal)
    if mask is not None and not (seen := _seen(mask, shape, causal)).all():
        evaluate(_only_where, out, out, seen)
    return in_type(NOW, out, dtype)


def _gradient(
    options: AttendOptions,
    grad: np.ndarray,
    _: object,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None,
) -> Gradients:
    masking = _masking(mask, scores_shape(q, k, v), compute_type(grad))
    differentiate = partial(attention_gradients, grad, q, k, v, masking, options.scale, options.causal)
    return *differentiate()[:3], lambda: differentiate(of_scores=True).scores


def _expand(options: AttendOptions, q: Any, k: Any, v: Any, mask: Any) -> Any:
    causal, scale = options
    dtype, shape, compute = float_type(q.dtype), scores_shape(q, k, v), compute_type(q)
    q, k, v = (one.astype(compute, copy=False) for one in (q, k, v))
    masks = [] if mask is None else [mask if mask.dtype == bool else mask.astype(compute, copy=False)]
    masks += [_earlier(*shape[-2:])] if causal else []
    mixed = _adjustment(*(one.dtype == bool for one in masks))(q @ k.mT, scale, *masks).softmax() @ v
    mixed = mixed if mask is None else _only_where(mixed, _seen(mask, shape, causal))
    return mixed.astype(dtype, copy=False)


# No input is empty.
ATTEND = Operator(
    "attend",
    _attend,
    _infer,
    _gradient,
    expand=_expand,
    inputs=("queries", "keys", "values", "mask"),
    keeps_inputs=True,
)


def _rotate_job(options: RotateOptions, queue: Queue, x: Array, cos: Array, sin: Array, out: Array) -> None:
    rotate(queue, x, cos, sin, options.interleaved, out, options.scale)


# Rotary embedding.
ROTATE = Operator[RotateOptions](
    "rotate",
    only_in_plans,
    lambda _, x, cos, sin: like(x),
    job=_rotate_job,
    inputs=("x", "cos", "sin"),
    layout=Layout.ROWS,
)
