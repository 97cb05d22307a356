"""ONNX Runtime's attention for encoders, and for decoders whose cache grows by concatenation."""

from typing import Any

import numpy as np

from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.contrib.fused_layers import plus
from fastnorm.onnx.translations.heads import attended, by_head, by_token
from fastnorm.onnx.translations.table import Context, require, standard, translates

_MASKING = ["mask_filter_value", "scale", "unidirectional"]
_LOWEST = np.finfo(np.float32).min


def _kept(context: Context, mask: Tracer, batch: int, keys: int) -> Any:
    """Which keys count, with the axes of the scores."""
    if mask.ndim in (2, 3):
        return mask[:, None] > 0 if mask.ndim == 3 else mask[:, None, None] > 0
    require(
        mask.ndim == 1 and mask.shape[0] in (batch, 2 * batch, 3 * batch + 2),
        f"a mask of shape {mask.shape} is not supported for a batch of {batch}",
    )
    # The ends of the sequences come first. Their starts may follow.
    places, bounds = context.arange(keys), mask[:, None, None, None]
    kept = places < bounds[:batch]
    return kept & (places >= bounds[batch:]) if mask.shape[0] == 2 * batch else kept


def _mixed(
    context: Context,
    q: Tracer,
    k: Tracer,
    v: Any,
    earlier: int,
    mask: Any,
    bias: Any,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    """Masks are added to the scores, so a query with no key left still has weights."""
    batch, tokens, keys = q.shape[0], q.shape[2], k.shape[2]
    zero, terms = np.float32(0), [] if bias is None else [bias]
    if mask is not None:
        terms.append(np.where(_kept(context, mask, batch, keys), zero, mask_filter_value))
    if unidirectional and tokens > 1:
        last = context.arange(tokens)[:, None] + context.number(earlier)
        if keys > earlier + tokens:  # ONNX Runtime hides nothing from the last query
            last = np.where(last == context.number(earlier + tokens - 1), context.number(keys), last)
        terms.append(np.where(context.arange(keys) <= last, zero, _LOWEST))

    def weigh(scores: Any) -> Any:
        adjusted = scores + sum(terms[1:], terms[0]) if terms else scores
        require(
            adjusted.shape == scores.shape, f"the mask or bias does not fit scores of shape {scores.shape}"
        )
        return adjusted.softmax()

    return by_token(attended(q, k, v, scale or None, weigh))


def _after(past: Any, new: Any) -> Any:
    return new if past is None else np.concatenate([past, new], 2)


def _of_projections(
    context: Context,
    qkv: Tracer,
    sizes: list[int] | None,
    heads: int,
    mask: Any,
    past: Tracer | None,
    bias: Any,
    **masking: Any,
) -> Any:
    sizes = sizes or [qkv.shape[-1] // 3] * 3
    require(
        len(sizes) == 3 and sum(sizes) == qkv.shape[-1] and min(sizes) > 0,
        f"{qkv.shape[-1]} columns of weights are not queries, keys and values of {sizes}",
    )
    q, k, v = (by_head(one, heads) for one in np.split(qkv, [sizes[0], sizes[0] + sizes[1]], -1))
    if past is not None:
        require(past.ndim == 5 and past.shape[0] == 2, f"past of shape {past.shape} is not keys and values")
        k, v = _after(past[0], k), _after(past[1], v)
    present = np.stack([k, v]) if context.outputs > 1 else None
    y = _mixed(context, q, k, v, k.shape[2] - q.shape[2], mask, bias, **masking)
    return y if present is None else (y, present)


# ONNX Runtime has no rotation here on a CPU either.
@translates(
    "com.microsoft.Attention", inputs=6, attributes=_MASKING, do_rotary=(0,), past_present_share_buffer=(0,)
)
def _attention(
    context: Context,
    x: Tracer,
    weights: Tracer,
    bias: Tracer | None = None,
    mask: Tracer | None = None,
    past: Tracer | None = None,
    attention_bias: Tracer | None = None,
    *_left_out: None,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **masking: Any,
) -> Any:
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
    x: Tracer,
    weights: Tracer,
    bias: Tracer,
    x_scale: Tracer,
    weight_scale: Tracer,
    mask: Tracer | None = None,
    x_zero: Tracer | None = None,
    weight_zero: Tracer | None = None,
    past: Tracer | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **masking: Any,
) -> Any:
    factors = x, weights, x_scale, weight_scale, x_zero, weight_zero
    qkv = standard("com.microsoft.MatMulIntegerToFloat", context, *factors, bias)
    return _of_projections(context, qkv, None, num_heads, mask, past, None, **masking)


def _unpacked(query: Any, key: Any, value: Any) -> list[Any]:
    """Packed inputs have the axes batch, token, head, part and feature."""
    parts = [one for one in (query, key, value) if one is not None]
    if parts[-1].ndim == 5:
        packed = parts.pop()
        parts += [by_token(packed[:, :, :, part].swapaxes(1, 2)) for part in range(packed.shape[3])]
    require(len(parts) == 3, "it needs queries, keys and values")
    return parts


@translates("com.microsoft.MultiHeadAttention", inputs=8, outputs=3, attributes=_MASKING)
def _multi_head_attention(
    context: Context,
    query: Tracer,
    key: Tracer | None = None,
    value: Tracer | None = None,
    bias: Tracer | None = None,
    mask: Tracer | None = None,
    attention_bias: Tracer | None = None,
    past_key: Tracer | None = None,
    past_value: Tracer | None = None,
    *_left_out: None,
    num_heads: int,
    **masking: Any,
) -> Any:
    parts = _unpacked(query, key, value)
    if bias is not None:
        biases = np.split(bias, [parts[0].shape[2], 2 * parts[0].shape[2]])
        # Keys and values that come by head are from a cache, and have had their bias.
        parts = [plus(part, one) if part.ndim == 3 else part for part, one in zip(parts, biases)]
    q, k, v = (by_head(one, num_heads) for one in parts)
    k, v, earlier = _after(past_key, k), _after(past_value, v), 0 if past_key is None else past_key.shape[2]
    y = _mixed(context, q, k, v, earlier, mask, attention_bias, **masking)
    return y, k, v
