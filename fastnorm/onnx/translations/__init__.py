"""One function for each ONNX operator. Importing them fills the table."""

from fastnorm.onnx.translations import (  # noqa: F401
    arithmetic,
    attention,
    control,
    early,
    einsum,
    fused_attention,
    fused_layers,
    grouped_attention,
    lstm,
    norms,
    pools,
    quantized,
    quantized_layers,
    random,
    resize,
    selection,
    shapes,
    signals,
    windows,
)
