"""ONNX Runtime's decoders use rotary embedding, and attention with a length for each sequence."""

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import same
from fastnorm.graph.translating import require, softmax
from fastnorm.onnx.ir import Attribute
from fastnorm.onnx.translations.heads import attended, by_head, by_token, rotated
from fastnorm.onnx.translations.standard.gathers import rows_of, up_to
from fastnorm.onnx.translations.table import Context, required, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.caches import EXTEND, ExtendOptions


def _at_positions(x: Traced, positions: Traced, cos: Traced, sin: Traced, interleaved: int) -> Traced:
    require(cos.ndim == 2 and cos.shape == sin.shape, "cos_cache and sin_cache must be matrices of one shape")
    return rotated(x, rows_of(cos, positions), rows_of(sin, positions), interleaved)


def _positions(context: Context, given: Traced, tokens: int) -> Traced:
    """If only one position is given, it is that of the first token."""
    is_whole = given.ndim == 2 and (same(given.shape[1], tokens) or given.size != 1)
    return given if is_whole else given.reshape(1, 1) + context.arange(tokens)


# ONNX Runtime does not use the scale.
@translates("com.microsoft.RotaryEmbedding", is_packed_batching=(0,))
def _rotary_embedding(
    context: Context,
    x: Traced,
    position_ids: Traced,
    cos: Traced,
    sin: Traced,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Traced:
    heads = by_head(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    require(pairs <= cos.shape[-1], f"cos_cache must have {pairs} columns, not {cos.shape[-1]}")
    positions = _positions(context, position_ids, heads.shape[2])
    y = _at_positions(heads, positions, cos[:, :pairs], sin[:, :pairs], interleaved)
    return y if x.ndim == 4 else by_token(y)


def _cache(past: Traced | None, new: Traced, earlier: Traced, length: int, total: int) -> Traced:
    """Join the first `earlier` rows of each sequence's past, the new rows, and zeros up to `length`."""
    require(is_float(new.dtype), f"keys and values must be floats, not {new.dtype}")
    if (
        past is None
        or past.ndim != 4
        or not all(same(past.shape[axis], new.shape[axis]) for axis in (0, 1, 3))
    ):
        # A prompt reads no past.
        require(total == new.shape[2], f"a past of {past is not None and past.shape} does not fit")
        past = None
    elif past.dtype != new.dtype:
        past = past.astype(new.dtype)
    return apply(EXTEND, past, new, earlier, options=ExtendOptions(length))


def _with_sinks(scores: Traced, sinks: Traced) -> Traced:
    """A sink is a key without a value."""
    column = np.broadcast_to(widened(sinks).reshape(-1, 1, 1), (*scores.shape[:3], 1))
    return softmax(np.concatenate([scores, column], -1))[..., :-1]


# Only the defaults of these attributes are supported.
_DEFAULTS_ONLY = "k_quant_type", "v_quant_type", "kv_cache_bit_width", "qk_output", "sliding_window_cache"
# These matter only with the weights of the heads' norms, which are inputs that are refused.
_WITHOUT_EFFECT = "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"


@translates(
    "com.microsoft.GroupQueryAttention",
    inputs=12,
    outputs=3,
    attributes=[*_DEFAULTS_ONLY, *_WITHOUT_EFFECT],
    k_quant_type=("NONE",),
    v_quant_type=("NONE",),
    kv_cache_bit_width=(0,),
    qk_output=(0,),
    sliding_window_cache=(0,),
)
def _group_query_attention(
    context: Context,
    query: Traced,
    key: Traced | None,
    value: Traced,
    past_key: Traced | None,
    past_value: Traced | None,
    seqlens_k: Traced,
    total_sequence_length: Traced,
    cos: Traced | None = None,
    sin: Traced | None = None,
    position_ids: Traced | None = None,
    bias: Traced | None = None,
    sinks: Traced | None = None,
    *_left_out: None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    **_: Attribute,
) -> tuple[Traced, Traced, Traced]:
    if key is None:
        q, k, v = np.split(by_head(query, num_heads + 2 * kv_num_heads), [num_heads, -kv_num_heads], 1)
    else:
        q, k, v = by_head(query, num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    (batch, _heads, tokens, _size), total = q.shape, total_sequence_length.item()
    stored = 0 if past_key is None else past_key.shape[2]
    require(k.shape[2] == v.shape[2] == tokens, "keys of another length than the queries are not supported")
    require(
        tokens <= total <= stored + tokens,
        f"total_sequence_length must be from {tokens} to {stored + tokens}, not {total}",
    )
    last = seqlens_k.reshape(batch).astype(np.int64)
    # This is 0 for a prompt and otherwise 1. Comparing the lengths would give each a plan of its own.
    follows = context.number((2 * total - tokens - 1) // max(total, 1))
    # A prompt starts at 0, and may be padded at its end.
    earlier = up_to(context, (last - context.number(tokens - 1)) * follows, total - tokens)
    token_positions = context.arange(tokens) + earlier[:, None]
    if do_rotary:
        cos, sin = (required(cache, "do_rotary needs cos_cache and sin_cache") for cache in (cos, sin))
        positions = token_positions
        if position_ids is not None:  # a prompt counts up from its first position
            positions = token_positions + position_ids.ravel()[:1]
            if position_ids.ndim == 2 and all(map(same, position_ids.shape, positions.shape)):
                positions = positions + (position_ids - positions) * follows
            elif total != tokens:
                positions = position_ids
        q, k = (_at_positions(heads, positions, cos, sin, rotary_interleaved) for heads in (q, k))
    k, v = (_cache(*pair, earlier, max(total, stored), total) for pair in ((past_key, k), (past_value, v)))

    keys, token_positions = context.arange(total), token_positions[:, None, :, None]
    filled = up_to(context, last, total - 1) + 1
    visible = keys < filled[:, None, None, None]
    visible = visible & (keys <= token_positions) if causal else visible
    visible = visible & (keys > token_positions - local_window_size) if local_window_size >= 0 else visible
    # A weight of 0 does not hide a NaN in a prompt's padding.
    values = apply(EXTEND, v, None, filled, options=ExtendOptions(total))
    if sinks is None and smooth_softmax == 1:
        sinks = context.zeros([1], q.dtype)

    def weigh(scores: Traced) -> Traced:
        scores = np.tanh(scores / softcap) * softcap if softcap > 0 else scores
        scores = scores if bias is None else scores + bias[..., :total]
        # Unlike -inf, this leaves finite weights to a padding token whose window holds no key.
        scores = np.where(visible, scores, np.finfo(np.float32).min)
        return softmax(scores) if sinks is None else _with_sinks(scores, sinks)

    y = by_token(attended(q, k[:, :, :total], values, scale or None, weigh))
    return y, k, v
