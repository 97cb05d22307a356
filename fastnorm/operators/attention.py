"""Scaled dot-product attention. Outside a plan, no more scores exist at once than a block of queries has."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastnorm.arrays.arguments import Shape, float_type
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.elementwise.formulas import Formula, as_epilogue, evaluate
from fastnorm.launch.elementwise.reductions import softmax, total
from fastnorm.launch.indexing.indexing import rotate
from fastnorm.launch.matmul.packing import in_type
from fastnorm.launch.matmul.products import MOST_GAIN, Hiding, attention, matmul, matmul_job
from fastnorm.operators.base import Gradients, Layout, Operator, like, only_in_plans
from fastnorm.operators.formulas import compute_type
from fastnorm.operators.options import AttendOptions, RotateOptions

_BLOCK_QUERIES = 192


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


class _Block(NamedTuple):
    """Some queries, and the keys that they may see."""

    rows: tuple[Any, ...]
    keys: tuple[Any, ...]
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    adjust: Epilogue
    hiding: Hiding
    seen: np.ndarray | None  # None if every query sees a key


def _blocks(inputs: tuple[Any, ...], options: AttendOptions, step: int) -> Iterator[_Block]:
    causal, scale = options
    (*factors, mask), dtype = inputs, compute_type(inputs[0])
    *batch, queries, keys = shape = scores_shape(*factors)
    q, k, v = (np.broadcast_to(in_type(NOW, one, dtype), (*batch, *one.shape[-2:])) for one in factors)
    masks, seen = [], None
    if mask is not None:
        masks.append(np.broadcast_to(mask if mask.dtype == bool else in_type(NOW, mask, dtype), shape))
        seen = _seen(mask, shape, causal)
        seen = None if seen.all() else np.broadcast_to(seen, (*batch, queries, 1))
    masks += [_earlier(queries, keys)] if causal else []
    formula = _adjustment(*(one.dtype == bool for one in masks))
    hiding = Hiding()
    if masks and masks[-1].dtype == bool:
        hiding = Hiding(1 + len(masks), score=-np.inf)
    elif masks and abs(scale) <= MOST_GAIN:
        hiding = Hiding(2, gain=abs(scale))
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        count = min(stop, keys) if causal else keys
        rows, reach = np.s_[..., start:stop, :], np.s_[..., :count, :]
        operands = np.array(scale, dtype), *(one[..., start:stop, :count] for one in masks)
        adjust = as_epilogue(formula, (*batch, stop - start, count), dtype, *operands)
        sees = None if seen is None else seen[rows]
        yield _Block(rows, reach, q[rows], k[reach], v[reach], adjust, hiding, sees)


def _infer(_: AttendOptions, q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: object) -> np.ndarray:
    return placeholder((*scores_shape(q, k, v)[:-1], v.shape[-1]), float_type(q.dtype))


def _attend(options: AttendOptions, *inputs: Any) -> np.ndarray:
    result = _infer(options, *inputs)
    out = NOW.empty(result.shape, compute_type(result))
    for block in _blocks(inputs, options, _BLOCK_QUERIES if options.causal else out.shape[-2]):
        mixed = out[block.rows]
        attention(NOW, block.q, block.k.mT, block.v, mixed, block.adjust, False, block.hiding)
        if block.seen is not None:
            evaluate(_only_where, mixed, mixed, block.seen)
    return in_type(NOW, out, result.dtype)


def _score_rule(of_weights: Any, weights: Any, mean: Any) -> Any:
    return weights * (of_weights - mean)


def _of_scores(block: _Block, grad: np.ndarray, result: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The block's softmax, computed again, and the gradient of its adjusted scores."""
    weights = NOW.empty(block.adjust.operands[0].shape, grad.dtype)
    matmul_job(NOW, block.q, block.k.mT, weights, block.adjust._replace(operands=block.adjust.operands[1:]))
    softmax(NOW, weights, weights.ndim - 1, weights)
    if block.seen is not None:
        evaluate(_only_where, weights, weights, block.seen)
    mean = total(evaluate(np.multiply, grad.dtype, grad[block.rows], result[block.rows]), (-1,))
    of_weights = matmul(grad[block.rows], block.v.mT)
    return weights, evaluate(_score_rule, of_weights, of_weights, weights, mean)


def _gradient(options: AttendOptions, grad: np.ndarray, result: np.ndarray, *inputs: Any) -> Gradients:
    grad = in_type(NOW, grad, compute_type(grad))
    dq, dk, dv = (np.zeros((*grad.shape[:-2], *one.shape[-2:]), grad.dtype) for one in inputs[:3])
    for block in _blocks(inputs, options, _BLOCK_QUERIES):
        weights, of_scores = _of_scores(block, grad, result)
        matmul(of_scores, block.k, dq[block.rows])
        for sums, left, right in ((dk, of_scores, block.q), (dv, weights, grad[block.rows])):
            part = sums[block.keys]
            evaluate(np.add, part, part, matmul(left.mT, right))
    for one in (dq, dk):
        evaluate(np.multiply, one, one, np.array(options.scale, grad.dtype))

    def of_mask() -> np.ndarray:
        whole = np.zeros(scores_shape(*inputs[:3]), grad.dtype)
        for block in _blocks(inputs, options, _BLOCK_QUERIES):
            whole[block.rows][..., : block.k.shape[-2]] = _of_scores(block, grad, result)[1]
        return whole

    return dq, dk, dv, of_mask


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
    keeps_result=True,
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
