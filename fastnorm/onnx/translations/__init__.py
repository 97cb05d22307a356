"""One function for each ONNX operator. Importing them fills the table."""

from fastnorm.onnx.translations import contrib, standard  # noqa: F401
