"""ONNX Runtime's operators for BERT's embeddings sum the rows of three tables and normalize them."""

from collections.abc import Callable, Sequence

import numpy as np

from fastnorm import functional
from fastnorm.graph.translating import require
from fastnorm.onnx.translations.standard.gathers import rows_of
from fastnorm.onnx.translations.table import Context, standard, translates
from fastnorm.operators.base import Traced


def _embedded(
    context: Context, inputs: Sequence[Traced], epsilon: float, as_floats: Callable[[int, Traced], Traced]
) -> tuple[Traced, Traced, Traced]:
    """`as_floats` gets the rows of the three tables, then gamma and beta, each with its index among them."""
    ids, segment_ids, words, positions, segments, gamma, beta, *optional = inputs
    mask, position_ids = (*optional, None, None)[:2]
    require(ids.ndim == 2, f"input_ids must have 2 axes, not shape {ids.shape}")
    require((segment_ids is None) == (segments is None), "segment_ids and segment_embedding go together")
    (batch, tokens), max_positions = ids.shape, positions.shape[0]
    require(
        position_ids is not None or tokens <= max_positions,
        f"{tokens} tokens need more than {max_positions} positions",
    )
    position_rows = positions[:tokens] if position_ids is None else rows_of(positions, position_ids)
    total = as_floats(0, rows_of(words, ids)) + as_floats(1, position_rows)
    total = total if segments is None else total + as_floats(2, rows_of(segments, segment_ids))
    lengths = context.zeros([batch], np.int32) if mask is None else (mask == 1).sum(1)
    y = functional.layer_norm(total, as_floats(3, gamma), as_floats(4, beta), eps=epsilon)
    return y, lengths.astype(np.int32), total


@translates("com.microsoft.EmbedLayerNormalization", keeps_type=False)
def _embed_norm(
    context: Context, *inputs: Traced, epsilon: float = 1e-12, mask_index_type: int = 1
) -> tuple[Traced, Traced, Traced]:
    return _embedded(context, inputs, epsilon, lambda _, floats: floats)


@translates("com.microsoft.QEmbedLayerNormalization", outputs=2, keeps_type=False)
def _quantized_embed_norm(
    context: Context, *inputs: Traced, epsilon: float = 1e-12
) -> tuple[Traced, Traced, Traced]:
    require(len(inputs) == 18, f"it must have 18 inputs, not {len(inputs)}")
    scales, zero_points = inputs[8:13], inputs[13:]

    def as_floats(index: int, quantized: Traced) -> Traced:
        return standard("DequantizeLinear", context, quantized, scales[index], zero_points[index])

    return _embedded(context, inputs[:8], epsilon, as_floats)
