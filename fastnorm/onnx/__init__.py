"""Runs ONNX models on the graph behind :func:`fastnorm.compile`. It needs the ``onnx`` extra."""

from fastnorm.onnx._model import Model, load

__all__ = ["Model", "load"]
Model.__module__ = load.__module__ = __name__
