"""Each ONNX operator has a function here. Importing them fills the table."""

from fastnorm.onnx.translations import contrib, standard  # noqa: F401
