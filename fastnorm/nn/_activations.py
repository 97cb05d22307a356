"""Layers that take each element on its own."""

import itertools
import math
from typing import TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import (
    NEGATIVE_SLOPE,
    Shape,
    choice,
    finite_number,
    flag,
    float_type,
    floats,
    fraction,
    integer,
)
from fastnorm.nn._module import Fused, Module, for_input, learning_input
from fastnorm.nn._parameters import filled, parameter_type
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand, apply
from fastnorm.operators.base import Operator, Traced, along
from fastnorm.operators.elementwise import ACTIVATIONS, USUAL_SLOPE
from fastnorm.operators.formulas import DROPOUT, HARDSWISH, KEPT, PRELU, RELU6, compute_type
from fastnorm.operators.options import ActivationOptions, DropoutOptions
from fastnorm.tensor.tensor import Tensor

_OPERATORS: dict[str, Operator] = {
    **ACTIVATIONS,
    **{operator.name: operator for operator in (DROPOUT, HARDSWISH, PRELU, RELU6)},
}
_draws = itertools.count()
_Anything = TypeVar("_Anything")


def _input(name: str, x: object) -> Traced:
    return cast(Traced, x) if isinstance(x, Operand) else floats(name, "x", x)


def _activate(
    name: str,
    x: Input[Array],
    inplace: bool = False,
    *others: Traced,
    options: ActivationOptions = USUAL_SLOPE,
) -> Array:
    operator, given = _OPERATORS[name], options if name in ACTIVATIONS else None
    if inplace and isinstance(x, Tensor):
        return cast(Array, x._update(operator, (x, *others), given))
    return apply(operator, _input(name, x), *others, options=given)


def dropout(x: Traced, rate: float, inplace: bool = False, draws: Shape | None = None) -> Traced:
    """`draws` is the shape of the random choices, if they are broadcast."""
    if not rate:
        return x
    # A trace draws anew at each call only for a traced value.
    shaped = x if draws is None else x[tuple(map(slice, draws))]
    kept = apply(KEPT, shaped, options=DropoutOptions(rate, next(_draws)))
    return _activate("dropout", x, inplace, kept, np.array(rate < 1 and 1 / (1 - rate), compute_type(x)))


class _InPlaceActivation(Module):
    """An activation whose only option is `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = flag(type(self).__name__, "inplace", inplace)


class ReLU(_InPlaceActivation):
    """Returns ``max(x, 0)``. `inplace` applies to Tensors; an array is never written."""

    def forward(self, x: Input[Array]) -> Array:
        return _activate("relu", x, self.inplace)

    _original_forward = forward

    def _as_activation(self) -> Fused:
        return {"activation": "relu"}


class LeakyReLU(Module):
    """Returns ``x * negative_slope`` where `x` is negative, and otherwise `x`."""

    def __init__(self, negative_slope: float = NEGATIVE_SLOPE, inplace: bool = False) -> None:
        self.negative_slope = finite_number("LeakyReLU", "negative_slope", negative_slope)
        self.inplace = flag("LeakyReLU", "inplace", inplace)

    def forward(self, x: Input[Array]) -> Array:
        return _activate("leaky_relu", x, self.inplace, options=ActivationOptions(self.negative_slope))

    _original_forward = forward

    def _as_activation(self) -> Fused:
        return {"activation": "leaky_relu", "negative_slope": self.negative_slope}


class ReLU6(_InPlaceActivation):
    """Returns ``min(max(x, 0), 6)``."""

    def forward(self, x: Input[Array]) -> Array:
        return _activate("relu6", x, self.inplace)


class Hardswish(_InPlaceActivation):
    """Returns ``x * relu6(x + 3) / 6``."""

    def forward(self, x: Input[Array]) -> Array:
        return _activate("hardswish", x, self.inplace)


class PReLU(Module):
    """Applies a leaky ReLU, and learns its slope: a single one, or one for each channel along axis 1."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_parameters = integer("PReLU", "num_parameters", num_parameters, 1)
        self.init = finite_number("PReLU", "init", init)
        self.weight = filled(num_parameters, init, parameter_type("PReLU", device, dtype))

    def forward(self, x: Input[Array]) -> Array:
        values = _input("PReLU", learning_input(self, x))
        (slopes,), shape = for_input(values, self.weight), values.shape
        if slopes.size > 1 and shape[1:2] != slopes.shape:
            raise ValueError(f"PReLU: x must have length {slopes.size} on axis 1, not shape {shape}")
        slopes = along(slopes, [1] if slopes.size > 1 else [], shape)
        return cast(Array, _activate("prelu", values, False, slopes))


class Dropout(Module):
    """In training mode, zeroes each element with probability `p`, and divides the others by ``1 - p``.

    ``np.random.seed`` fixes its choices.
    """

    _draws = True

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        name = type(self).__name__
        self.p, self.inplace = fraction(name, "p", p), flag(name, "inplace", inplace)

    def forward(self, x: Input[Array]) -> Array:
        rate = fraction("Dropout", "p", self.p)
        return cast(Array, dropout(_input("Dropout", x), rate if self.training else 0, self.inplace))


class Dropout2d(Dropout):
    """Applies :class:`Dropout` to whole channels. As in PyTorch, they are axis 1 of 4 axes, or of 3."""

    def forward(self, x: Input[Array]) -> Array:
        values, rate = _input("Dropout2d", x), fraction("Dropout2d", "p", self.p)
        if values.ndim not in (3, 4):
            raise ValueError(f"Dropout2d: x must have 3 or 4 axes, not shape {values.shape}")
        channels = values.shape[:2] + (1,) * (values.ndim - 2)
        return cast(Array, dropout(values, rate if self.training else 0, self.inplace, channels))


class SiLU(_InPlaceActivation):
    """Returns ``x * sigmoid(x)``."""

    def forward(self, x: Input[Array]) -> Array:
        return _activate("silu", x, self.inplace)


class GELU(Module):
    """Applies GELU in its erf form or, with ``approximate="tanh"``, in its tanh form."""

    def __init__(self, approximate: str = "none") -> None:
        choice("GELU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, x: Input[Array]) -> Array:
        return _activate("gelu" if self.approximate == "none" else "gelu_tanh", x)


class Sigmoid(Module):
    """Returns ``1 / (1 + exp(-x))``."""

    def forward(self, x: Input[Array]) -> Array:
        return _activate("sigmoid", x)


class Tanh(Module):
    """Returns the hyperbolic tangent."""

    def forward(self, x: Input[Array]) -> Array:
        values = _input("Tanh", x)
        return cast(Array, np.tanh(values.astype(float_type(values.dtype), copy=False)))


class Identity(Module):
    """Returns its input. Like PyTorch's, it ignores its constructor's arguments."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def forward(self, x: _Anything) -> _Anything:
        return x


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = integer("Flatten", "start_dim", start_dim, -64)
        self.end_dim = integer("Flatten", "end_dim", end_dim, -64)

    def forward(self, x: Input[Array]) -> Array:
        values = cast(Traced, x) if isinstance(x, Operand) else np.asanyarray(x)
        shape = values.shape or (1,)
        start, last = (
            normalize_axis_index(axis, len(shape), "Flatten") for axis in (self.start_dim, self.end_dim)
        )
        if start > last:
            raise ValueError(
                f"Flatten: start_dim {self.start_dim} comes after end_dim {self.end_dim} in shape {shape}"
            )
        return cast(
            Array, values.reshape((*shape[:start], math.prod(shape[start : last + 1]), *shape[last + 1 :]))
        )
