"""These are ONNX Runtime's operators, in the domain ``com.microsoft``."""

from fastnorm.onnx.translations.contrib import (  # noqa: F401
    attention,
    block_weights,
    embeddings,
    fused_layers,
    grouped_attention,
    quantized_layers,
)
