"""One function for each ONNX operator. Importing them fills the table."""

from fastnorm.onnx.translations import (  # noqa: F401
    arithmetic,
    attention,
    einsum,
    lstm,
    norms,
    resize,
    shapes,
    windows,
)
