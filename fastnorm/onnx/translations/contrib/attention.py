"""These are ONNX Runtime's attention operators for encoders, and for decoders that concatenate a cache."""

from typing import TypedDict, Unpack

import numpy as np

from fastnorm.arrays.lengths import is_free
from fastnorm.graph.translating import require, softmax
from fastnorm.onnx.translations.contrib.fused_layers import plus
from fastnorm.onnx.translations.heads import attended, by_head, by_token
from fastnorm.onnx.translations.table import Context, standard, translates
from fastnorm.operators.base import Traced


class _Masking(TypedDict, total=False):
    mask_filter_value: float
    scale: float
    unidirectional: int


_MASKING = list(_Masking.__annotations__)
_LOWEST = np.finfo(np.float32).min


def _key_mask(context: Context, mask: Traced, batch: int, keys: int) -> Traced:
    """Return which keys are attended to, with the axes of the scores."""
    if mask.ndim in (2, 3):
        return mask[:, None] > 0 if mask.ndim == 3 else mask[:, None, None] > 0
    require(
        mask.ndim == 1 and mask.shape[0] in (batch, 2 * batch, 3 * batch + 2),
        f"a mask of shape {mask.shape} is not supported for a batch of {batch}",
    )
    # The ends of the sequences come first. Their starts may follow.
    key_positions, bounds = context.arange(keys), mask[:, None, None, None]
    kept = key_positions < bounds[:batch]
    return kept & (key_positions >= bounds[batch:]) if mask.shape[0] == 2 * batch else kept


def _masked_attention(
    context: Context,
    q: Traced,
    k: Traced,
    v: Traced,
    earlier: int,
    mask: Traced | None,
    bias: Traced | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Traced:
    """Masks are added to the scores, so a query with no key left still has weights."""
    batch, tokens, keys = q.shape[0], q.shape[2], k.shape[2]
    zero, terms = np.float32(0), [] if bias is None else [bias]
    if mask is not None:
        terms.append(np.where(_key_mask(context, mask, batch, keys), zero, mask_filter_value))
    # A single token needs no mask, but asking would give it a plan of its own.
    if unidirectional and (is_free(tokens) or tokens > 1):
        last = context.arange(tokens)[:, None] + context.number(earlier)
        if keys > earlier + tokens:  # ONNX Runtime hides nothing from the last query
            last = np.where(last == context.number(earlier + tokens - 1), context.number(keys), last)
        terms.append(np.where(context.arange(keys) <= last, zero, _LOWEST))

    def weigh(scores: Traced) -> Traced:
        adjusted = scores + sum(terms[1:], terms[0]) if terms else scores
        require(
            adjusted.shape == scores.shape, f"the mask or bias does not fit scores of shape {scores.shape}"
        )
        return softmax(adjusted)

    return by_token(attended(q, k, v, scale or None, weigh))


def _appended(past: Traced | None, new: Traced) -> Traced:
    return new if past is None else np.concatenate([past, new], 2)


def _of_projections(
    context: Context,
    qkv: Traced,
    sizes: list[int] | None,
    heads: int,
    mask: Traced | None,
    past: Traced | None,
    bias: Traced | None,
    **masking: Unpack[_Masking],
) -> Traced | tuple[Traced, ...]:
    sizes = sizes or [qkv.shape[-1] // 3] * 3
    require(
        len(sizes) == 3 and sum(sizes) == qkv.shape[-1] and min(sizes) > 0,
        f"{qkv.shape[-1]} columns of weights are not queries, keys and values of {sizes}",
    )
    q, k, v = (by_head(part, heads) for part in np.split(qkv, [sizes[0], sizes[0] + sizes[1]], -1))
    if past is not None:
        require(past.ndim == 5 and past.shape[0] == 2, f"past of shape {past.shape} is not keys and values")
        k, v = _appended(past[0], k), _appended(past[1], v)
    present = np.stack([k, v]) if context.outputs > 1 else None
    y = _masked_attention(context, q, k, v, k.shape[2] - q.shape[2], mask, bias, **masking)
    return y if present is None else (y, present)


# ONNX Runtime has no rotation here on a CPU either.
@translates(
    "com.microsoft.Attention", inputs=6, attributes=_MASKING, do_rotary=(0,), past_present_share_buffer=(0,)
)
def _attention(
    context: Context,
    x: Traced,
    weights: Traced,
    bias: Traced | None = None,
    mask: Traced | None = None,
    past: Traced | None = None,
    attention_bias: Traced | None = None,
    *_left_out: None,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **masking: Unpack[_Masking],
) -> Traced | tuple[Traced, ...]:
    qkv = plus(x @ weights, bias)
    return _of_projections(context, qkv, qkv_hidden_sizes, num_heads, mask, past, attention_bias, **masking)


@translates(
    "com.microsoft.QAttention",
    keeps_type=False,
    attributes=_MASKING,
    do_rotary=(0,),
    past_present_share_buffer=(0,),
)
def _quantized_attention(
    context: Context,
    x: Traced,
    weights: Traced,
    bias: Traced,
    x_scale: Traced,
    weight_scale: Traced,
    mask: Traced | None = None,
    x_zero: Traced | None = None,
    weight_zero: Traced | None = None,
    past: Traced | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **masking: Unpack[_Masking],
) -> Traced | tuple[Traced, ...]:
    factors = x, weights, x_scale, weight_scale, x_zero, weight_zero
    qkv = standard("com.microsoft.MatMulIntegerToFloat", context, *factors, bias)
    return _of_projections(context, qkv, None, num_heads, mask, past, None, **masking)


def _unpacked(query: Traced, key: Traced | None, value: Traced | None) -> list[Traced]:
    """Packed inputs have the axes batch, token, head, part and feature."""
    parts = [part for part in (query, key, value) if part is not None]
    if parts[-1].ndim == 5:
        packed = parts.pop()
        parts += [by_token(packed[:, :, :, part].swapaxes(1, 2)) for part in range(packed.shape[3])]
    require(len(parts) == 3, "it needs queries, keys and values")
    return parts


@translates("com.microsoft.MultiHeadAttention", inputs=8, outputs=3, attributes=_MASKING)
def _multi_head_attention(
    context: Context,
    query: Traced,
    key: Traced | None = None,
    value: Traced | None = None,
    bias: Traced | None = None,
    mask: Traced | None = None,
    attention_bias: Traced | None = None,
    past_key: Traced | None = None,
    past_value: Traced | None = None,
    *_left_out: None,
    num_heads: int,
    **masking: Unpack[_Masking],
) -> tuple[Traced, Traced, Traced]:
    parts = _unpacked(query, key, value)
    if bias is not None:
        biases = np.split(bias, [parts[0].shape[2], 2 * parts[0].shape[2]])
        # Keys and values that are split by head come from a cache, and already include their bias.
        parts = [plus(part, shift) if part.ndim == 3 else part for part, shift in zip(parts, biases)]
    q, k, v = (by_head(part, num_heads) for part in parts)
    k, v, earlier = (
        _appended(past_key, k),
        _appended(past_value, v),
        0 if past_key is None else past_key.shape[2],
    )
    y = _masked_attention(context, q, k, v, earlier, mask, attention_bias, **masking)
    return y, k, v
