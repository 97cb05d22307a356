"""ONNX Runtime's operators for BERT's embeddings: three tables' rows, summed and normalized."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm import functional
from fastnorm.onnx.translations.standard.gathers import rows_of
from fastnorm.onnx.translations.table import Context, require, standard, translates


def _embedded(
    context: Context, inputs: Sequence[Any], epsilon: float, as_floats: Callable[[int, Any], Any]
) -> tuple[Any, Any, Any]:
    """`as_floats` is given the rows of the three tables, the gain and the shift, each with its number."""
    ids, segment_ids, words, positions, segments, gamma, beta, *optional = inputs
    mask, position_ids = (*optional, None, None)[:2]
    require(ids.ndim == 2, f"input_ids must have 2 axes, not shape {ids.shape}")
    require((segment_ids is None) == (segments is None), "segment_ids and segment_embedding go together")
    (batch, tokens), most = ids.shape, positions.shape[0]
    require(position_ids is not None or tokens <= most, f"{tokens} tokens need more than {most} positions")
    places = positions[:tokens] if position_ids is None else rows_of(positions, position_ids)
    total = as_floats(0, rows_of(words, ids)) + as_floats(1, places)
    total = total if segments is None else total + as_floats(2, rows_of(segments, segment_ids))
    lengths = context.full([batch], np.zeros((), np.int32)) if mask is None else (mask == 1).sum(1)
    y = functional.layer_norm(total, as_floats(3, gamma), as_floats(4, beta), eps=epsilon)
    return y, lengths.astype(np.int32), total


@translates("com.microsoft.EmbedLayerNormalization", keeps_type=False)
def _embed_norm(context: Context, *inputs: Any, epsilon: float = 1e-12, mask_index_type: int = 1) -> Any:
    return _embedded(context, inputs, epsilon, lambda _, floats: floats)


@translates("com.microsoft.QEmbedLayerNormalization", outputs=2, keeps_type=False)
def _quantized_embed_norm(context: Context, *inputs: Any, epsilon: float = 1e-12) -> Any:
    require(len(inputs) == 18, f"it must have 18 inputs, not {len(inputs)}")
    scales, zeros = inputs[8:13], inputs[13:]

    def as_floats(number: int, levels: Any) -> Any:
        return standard("DequantizeLinear", context, levels, scales[number], zeros[number])

    return _embedded(context, inputs[:8], epsilon, as_floats)
