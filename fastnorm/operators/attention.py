"""Scaled dot-product attention. Outside a plan, no more scores exist at once than a block of queries has."""

from functools import cache, partial
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastnorm.arrays.arguments import Shape, float_type
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.products import Hiding
from fastnorm.launch.elementwise.copies import in_type
from fastnorm.launch.elementwise.formulas import Formula, as_epilogue, evaluate
from fastnorm.launch.indexing.indexing import rotate
from fastnorm.launch.matmul.attention import MOST_GAIN, attention, attention_gradients
from fastnorm.operators.base import Gradients, Layout, Operator, Traced, applier, like, only_in_plans
from fastnorm.operators.formulas import compute_type
from fastnorm.operators.options import AttendOptions, AxisOptions, RotateOptions
from fastnorm.operators.reductions import SOFTMAX

_NO_HIDING = Hiding()


def _causal_mask(queries: int, keys: int) -> np.ndarray:
    """Returns ``np.tri(queries, keys)`` as a view of a single row."""
    return sliding_window_view(np.arange(queries + keys - 1) < queries, keys)[::-1]


@cache
def _adjustment(*selects: bool) -> Formula:
    """Returns a formula that scales the scores. Each mask then selects among them, or is added."""

    def adjust(scores: Traced, scale: Traced, *masks: Traced) -> Traced:
        scores = scores * scale
        for mask, is_bool in zip(masks, selects):
            scores = np.where(mask, scores, -np.inf) if is_bool else scores + mask
        return scores

    return adjust


def _sees_any_key(mask: Traced, shape: Shape, causal: bool) -> Traced:
    """Tells whether each query may see any key. A query that may not gives zeros, as in PyTorch."""
    allowed = mask if mask.dtype == bool else mask != -np.inf
    allowed = allowed & _causal_mask(*shape[-2:]) if causal else allowed.reshape(allowed.shape or 1)
    return cast(Traced, allowed.any(-1, keepdims=True))


def _only_where(x: Traced, seen: Traced) -> Traced:
    return np.where(seen, x, 0)


def scores_shape(q: Traced, k: Traced, v: Traced) -> Shape:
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
    if mask is not None and not (seen := _sees_any_key(mask, shape, causal)).all():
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


def _expand(options: AttendOptions, q: Traced, k: Traced, v: Traced, mask: Traced | None) -> Traced:
    causal, scale = options
    dtype, shape, compute = float_type(q.dtype), scores_shape(q, k, v), compute_type(q)
    q, k, v = (x.astype(compute, copy=False) for x in (q, k, v))
    masks = [] if mask is None else [mask if mask.dtype == bool else mask.astype(compute, copy=False)]
    masks += [_causal_mask(*shape[-2:])] if causal else []
    scores = _adjustment(*(applied.dtype == bool for applied in masks))(q @ k.mT, scale, *masks)
    mixed = applier(scores)._apply(SOFTMAX, (scores,), AxisOptions(scores.ndim - 1)) @ v
    mixed = mixed if mask is None else _only_where(mixed, _sees_any_key(mask, shape, causal))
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


# This operator applies a rotary embedding.
ROTATE = Operator[RotateOptions](
    "rotate",
    only_in_plans,
    lambda _, x, cos, sin: like(x),
    job=_rotate_job,
    inputs=("x", "cos", "sin"),
    layout=Layout.ROWS,
)
