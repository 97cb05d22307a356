"""These layers of language models pass a state of fixed size from one call to the next."""

import numpy as np

from fastnorm.graph.translating import as_traced, as_tracer, require
from fastnorm.onnx.translations.standard.loops import TracedBody
from fastnorm.onnx.translations.table import Context, standard, translates, widened
from fastnorm.operators.base import Traced


@translates("CausalConvWithState", activation=("none", "silu", "swish"), dilation=range(1, 1 << 31))
def _causal_conv(
    context: Context,
    x: Traced,
    weight: Traced,
    bias: Traced | None = None,
    past: Traced | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Traced, Traced]:
    require(x.ndim == 3 == weight.ndim, f"filters of shape {weight.shape} do not fit shape {x.shape}")
    shape = *x.shape[:2], (weight.shape[2] - 1) * dilation
    past = context.zeros(shape, x.dtype) if past is None else past
    require(past.shape == shape, f"past_state must have shape {shape}, not {past.shape}")
    if not x.size:
        return x, past
    whole = np.concatenate([past, x], 2)
    y = standard("Conv", context, whole, weight, bias, dilations=[dilation], group=int(x.shape[1]))
    return y if activation == "none" else as_traced(as_tracer(y).silu()), whole[..., x.shape[2] :]


@translates("LinearAttention", update_rule=("linear", "gated", "delta", "gated_delta"))
def _linear_attention(
    context: Context,
    query: Traced,
    key: Traced,
    value: Traced,
    past: Traced | None = None,
    decay: Traced | None = None,
    beta: Traced | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Traced, ...]:
    def by_time(x: Traced, heads: int, repeats: int = 1) -> Traced:
        """Rearrange to the axes time, batch, head, row and feature."""
        require(x.ndim == 3 and x.shape[:2] == query.shape[:2], f"shape {x.shape} does not fit {query.shape}")
        x = widened(x).reshape(*x.shape[:2], heads, 1, x.shape[2] // heads).swapaxes(0, 1)
        return x if repeats == 1 else np.repeat(x, repeats, 2)

    given = decay is not None, beta is not None
    require(
        given == ("gated" in update_rule, "delta" in update_rule), f"its inputs do not fit {update_rule!r}"
    )
    heads, repeats = v_num_heads or kv_num_heads, max(v_num_heads // kv_num_heads, 1)
    q, k, v = by_time(query, q_num_heads, repeats), by_time(key, kv_num_heads, repeats), by_time(value, heads)
    (time, batch, queries, _, width), depth = q.shape, v.shape[4]
    sequences = [q.reshape(time, batch, heads, queries // heads, width) * (scale or width**-0.5), k, v]
    sequences += [] if decay is None else [np.exp(by_time(decay, heads)).mT]
    sequences += [] if beta is None else [by_time(beta, beta.shape[-1])]
    past = context.zeros((batch, heads, width, depth), query.dtype) if past is None else past

    def iteration(_: object, state: Traced, q: Traced, k: Traced, v: Traced, *rates: Traced) -> list[Traced]:
        state = state if decay is None else state * rates[0]
        state = state + k.mT * (v if beta is None else rates[-1] * (v - k @ state))
        return [state, q @ state, *[state] * (context.outputs > 2)]

    state, mixed, *history = TracedBody(context, iteration, [widened(past)], sequences).scan()
    states = (
        wide.astype(past.dtype, copy=False) for wide in (state, *(stack.swapaxes(0, 1) for stack in history))
    )
    return mixed.swapaxes(0, 1).reshape(batch, time, queries * depth), *states
