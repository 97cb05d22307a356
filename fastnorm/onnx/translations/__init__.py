"""One function for each ONNX operator. Importing them fills the table."""

from fastnorm.onnx.translations import (  # noqa: F401
    arithmetic,
    attention,
    control,
    einsum,
    lstm,
    norms,
    quantized,
    quantized_layers,
    random,
    resize,
    selection,
    shapes,
    signals,
    windows,
)
