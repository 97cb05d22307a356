"""Runs ONNX models on the graph behind :func:`fastnorm.compile`. It needs the ``onnx`` extra."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fastnorm.onnx needs the onnx package: pip install onnx", name="onnx"
    ) from error

from fastnorm.onnx._binding import IOBinding
from fastnorm.onnx._model import Model, load
from fastnorm.onnx._session import InferenceSession, SessionOptions
from fastnorm.onnx._switching import install

__all__ = ["IOBinding", "InferenceSession", "Model", "SessionOptions", "install", "load"]
InferenceSession.__module__ = Model.__module__ = SessionOptions.__module__ = load.__module__ = __name__
IOBinding.__module__ = install.__module__ = __name__
