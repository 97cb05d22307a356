"""Layers that take each element on its own."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.arrays.arguments import choice, finite_number, flag, floats, integer
from fastnorm.nn._module import Module
from fastnorm.operand.syntax import Operand, apply
from fastnorm.operators.elementwise import ACTIVATIONS
from fastnorm.tensor.tensor import Tensor


def _activate(name: str, x: Any, inplace: bool = False, **options: float) -> Any:
    if inplace and isinstance(x, Tensor):
        return x._update(ACTIVATIONS[name], (x,), options)
    return apply(ACTIVATIONS[name], x if isinstance(x, Operand) else floats(name, "x", x), **options)


class ReLU(Module):
    """``max(x, 0)``. `inplace` applies to Tensors; an array is never written."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = flag("ReLU", "inplace", inplace)

    def forward(self, x: Any) -> Any:
        return _activate("relu", x, self.inplace)


class LeakyReLU(Module):
    """``x * negative_slope`` where `x` is negative, and otherwise `x`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = finite_number("LeakyReLU", "negative_slope", negative_slope)
        self.inplace = flag("LeakyReLU", "inplace", inplace)

    def forward(self, x: Any) -> Any:
        return _activate("leaky_relu", x, self.inplace, negative_slope=self.negative_slope)


class SiLU(Module):
    """``x * sigmoid(x)``."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = flag("SiLU", "inplace", inplace)

    def forward(self, x: Any) -> Any:
        return _activate("silu", x, self.inplace)


class GELU(Module):
    """GELU in its erf form, or with ``approximate="tanh"``."""

    def __init__(self, approximate: str = "none") -> None:
        choice("GELU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, x: Any) -> Any:
        return _activate("gelu" if self.approximate == "none" else "gelu_tanh", x)


class Sigmoid(Module):
    """``1 / (1 + exp(-x))``."""

    def forward(self, x: Any) -> Any:
        return _activate("sigmoid", x)


class Identity(Module):
    """Returns its input. Like PyTorch's, it ignores its constructor's arguments."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = integer("Flatten", "start_dim", start_dim, -64)
        self.end_dim = integer("Flatten", "end_dim", end_dim, -64)

    def forward(self, x: Any) -> Any:
        shape = np.shape(x) or (1,)
        start, last = (
            normalize_axis_index(axis, len(shape), "Flatten") for axis in (self.start_dim, self.end_dim)
        )
        if start > last:
            raise ValueError(
                f"Flatten: start_dim {self.start_dim} comes after end_dim {self.end_dim} in shape {shape}"
            )
        return np.reshape(x, (*shape[:start], math.prod(shape[start : last + 1]), *shape[last + 1 :]))
