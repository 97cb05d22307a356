"""These operators compute attention, with or without a cache of earlier keys, and rotary embeddings."""

from functools import reduce

import numpy as np
from onnx import TensorProto

from fastnorm.graph.trace import Trace, Tracer
from fastnorm.graph.translating import as_traced, require, softmax
from fastnorm.onnx.translations.heads import by_head, by_token, rotated, shared_product
from fastnorm.onnx.translations.standard.control import if_step
from fastnorm.onnx.translations.standard.gathers import rows_of, up_to
from fastnorm.onnx.translations.standard.norms import STASH_TYPES
from fastnorm.onnx.translations.table import Context, translates, widened
from fastnorm.operators.base import Traced


def _in_reach(
    context: Context, lengths: tuple[int, int], offset: Traced, behind: int, ahead: int
) -> list[Traced]:
    """Return masks of the keys within a window around each query. A negative distance means no limit."""
    if max(behind, ahead) < 0:
        return []
    queries, keys = context.arange(lengths[0])[:, None] + offset, context.arange(lengths[1])
    return [keys >= queries - behind] * (behind >= 0) + [keys - ahead <= queries] * (ahead >= 0)


def _to_length(mask: Traced, length: int) -> Traced:
    """Pad a mask to `length` keys. The keys past its end are hidden."""
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, length - mask.shape[-1])]
    require(widths[-1][1] >= 0, f"a mask of shape {mask.shape} does not fit {length} keys")
    return np.pad(mask, widths, constant_values=mask.dtype != bool and -np.inf) if widths[-1][1] else mask


def _inside(body: Trace, outer: Traced) -> Traced:
    """Capture an outer value, so that what is computed from it belongs to the body."""
    return as_traced(Tracer(body, body.value_of(outer)))


@translates("Attention", qk_matmul_output_mode=(0, 1, 2, 3), softmax_precision=STASH_TYPES)
def _attention(
    context: Context,
    query: Traced,
    key: Traced,
    value: Traced,
    mask: Traced | None = None,
    past_key: Traced | None = None,
    past_value: Traced | None = None,
    filled: Traced | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Traced, ...]:
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    require(past_key is None or filled is None, "nonpad_kv_seqlen cannot be given with past_key")
    q, keys, values = map(by_head, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    offset = context.number(0 if past_key is None else past_key.shape[2])
    if past_key is not None:
        keys, values = np.concatenate([past_key, keys], 2), np.concatenate([past_value, values], 2)
    (batch, heads, count, width), length, depth = q.shape, keys.shape[2], values.shape[3]
    shape = (batch, heads, count, depth) if query.ndim == 4 else (batch, count, heads * depth)
    if 0 in (*shape, length):
        no_scores = [context.zeros((batch, heads, count, length), query.dtype)] if context.outputs > 3 else []
        return context.zeros(shape, query.dtype), keys, values, *no_scores
    dtype = np.result_type(
        *(widened(part).dtype for part in (q, values)),
        "f8" if softmax_precision == TensorProto.DOUBLE else "f4",
    )
    q, k, v = (part.astype(dtype, copy=False) for part in (q, keys, values))
    masks = []
    if filled is not None:
        filled = up_to(context, filled, length).reshape(batch, 1, 1, 1)
        masks, offset = [context.arange(length) < filled], filled - context.number(count)
    masks += _in_reach(
        context, (count, length), offset, left_window_size, 0 if is_causal else right_window_size
    )
    mask = None if mask is None else _to_length(mask, length)
    is_added = mask is not None and mask.dtype != bool
    if mask is not None and not is_added:
        masks.append(mask)
    kept, has_keys = reduce(np.logical_and, masks) if masks else None, None
    if mask is not None or filled is not None or left_window_size >= 0:
        # A query whose keys are all hidden gives zeros.
        visible: list[Traced] = [*masks, mask != -np.inf] if mask is not None and is_added else masks
        has_keys = reduce(np.logical_and, visible).any(-1, keepdims=True)

    def attend(q: Traced, v: Traced) -> tuple[Traced, Traced]:
        """Return the weighted values, and the scores for the last output."""
        raw = shared_product(q * (width**-0.5 if scale is None else scale), k.mT)
        capped = softcap * np.tanh(raw / softcap) if softcap > 0 else raw
        scores = capped + mask.astype(dtype, copy=False) if mask is not None and is_added else capped
        scores = scores if kept is None else np.where(kept, scores, -np.inf)
        weights = softmax(scores)
        mixed = shared_product(weights, v)
        if has_keys is not None:
            mixed, weights = np.where(has_keys, mixed, 0), np.where(has_keys, weights, 0)
        return mixed, (raw, capped, scores, weights)[qk_matmul_output_mode].astype(query.dtype, copy=False)

    def without_unfilled(trace: Trace) -> list[Traced]:
        return [attend(_inside(trace, q), np.where(masks[0].mT, _inside(trace, v), 0))[0]]

    mixed, shown = attend(q, v)
    if filled is not None:
        # The slots that are not filled may hold anything, and a weight of 0 does not hide a NaN. Clearing
        # them would double the time for a token, so that is done only if the result has a NaN.
        branches = without_unfilled, lambda trace: [_inside(trace, mixed)]
        (mixed,) = if_step(context, (mixed != mixed).any(), branches)
    return mixed if query.ndim == 4 else by_token(mixed), keys, values, shown


@translates("RotaryEmbedding")
def _rotary_embedding(
    context: Context,
    x: Traced,
    cos: Traced,
    sin: Traced,
    positions: Traced | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Traced:
    heads = by_head(x, num_heads)
    rotary_size = rotary_embedding_dim or heads.shape[3]
    fits = all(
        2 * cache.shape[-1] == rotary_size and cache.ndim == 2 + (positions is None) for cache in (cos, sin)
    )
    require(
        fits and rotary_size <= heads.shape[3],
        f"caches of shape {cos.shape} do not fit {rotary_size} elements",
    )
    cos, sin = (cache if positions is None else rows_of(cache, positions) for cache in (cos, sin))
    y = rotated(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else by_token(y)
