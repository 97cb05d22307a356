"""Activations, dropout and the other layers that never mix elements."""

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
    fraction,
    integer,
)
from fastnorm.nn._module import Fused, Module, float_input, for_input, learning_input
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
    return apply(operator, float_input(name, x), *others, options=given)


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
    """Returns ``max(x, 0)``.

    Parameters
    ----------
    inplace : bool
        Whether a Tensor is overwritten with the result. An array never is.

    Examples
    --------
    >>> fn.nn.ReLU()(np.float32([-1, 2]))
    array([0., 2.], dtype=float32)
    """

    def forward(self, x: Input[Array]) -> Array:
        return _activate("relu", x, self.inplace)

    _original_forward = forward

    def _as_activation(self) -> Fused:
        return {"activation": "relu"}


class LeakyReLU(Module):
    """Returns ``x * negative_slope`` where `x` is negative, and otherwise `x`.

    It takes the parameters of :class:`ReLU`, after this one.

    Parameters
    ----------
    negative_slope : float
        The slope below zero.

    Examples
    --------
    >>> fn.nn.LeakyReLU(0.5)(np.float32([-4, 2]))
    array([-2.,  2.], dtype=float32)
    """

    def __init__(self, negative_slope: float = NEGATIVE_SLOPE, inplace: bool = False) -> None:
        self.negative_slope = finite_number("LeakyReLU", "negative_slope", negative_slope)
        self.inplace = flag("LeakyReLU", "inplace", inplace)

    def forward(self, x: Input[Array]) -> Array:
        return _activate("leaky_relu", x, self.inplace, options=ActivationOptions(self.negative_slope))

    _original_forward = forward

    def _as_activation(self) -> Fused:
        return {"activation": "leaky_relu", "negative_slope": self.negative_slope}


class ReLU6(_InPlaceActivation):
    """Returns ``min(max(x, 0), 6)``.

    It takes the parameters of :class:`ReLU`.

    Examples
    --------
    >>> fn.nn.ReLU6()(np.float32([-1, 2, 7]))
    array([0., 2., 6.], dtype=float32)
    """

    def forward(self, x: Input[Array]) -> Array:
        return _activate("relu6", x, self.inplace)


class Hardswish(_InPlaceActivation):
    """Returns ``x * relu6(x + 3) / 6``.

    It takes the parameters of :class:`ReLU`.

    Examples
    --------
    >>> fn.nn.Hardswish()(np.float32([0, 1.5, 4])).round(3)
    array([0.   , 1.125, 4.   ], dtype=float32)
    """

    def forward(self, x: Input[Array]) -> Array:
        return _activate("hardswish", x, self.inplace)


class PReLU(Module):
    """Applies a leaky ReLU, and learns its slope.

    Parameters
    ----------
    num_parameters : int
        The number of slopes: 1, or one for each channel along axis 1.
    init : float
        The value that each slope starts with.
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.

    Examples
    --------
    >>> fn.nn.PReLU(init=0.5)(np.float32([-4, 2]))
    array([-2.,  2.], dtype=float32)
    """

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
        values = float_input("PReLU", learning_input(self, x))
        (slopes,), shape = for_input(values, self.weight), values.shape
        if slopes.size > 1 and shape[1:2] != slopes.shape:
            raise ValueError(f"PReLU: x must have length {slopes.size} on axis 1, not shape {shape}")
        slopes = along(slopes, [1] if slopes.size > 1 else [], shape)
        return cast(Array, _activate("prelu", values, False, slopes))


class Dropout(Module):
    """In training mode, zeroes elements at random, and divides the others by ``1 - p``.

    ``np.random.seed`` fixes its choices.

    Parameters
    ----------
    p : float
        The probability that an element becomes zero.
    inplace : bool
        Whether a Tensor is overwritten with the result. An array never is.

    Examples
    --------
    >>> np.unique(fn.nn.Dropout(0.5)(np.ones(1000, np.float32)))
    array([0., 2.], dtype=float32)
    """

    _draws = True

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        name = type(self).__name__
        self.p, self.inplace = fraction(name, "p", p), flag(name, "inplace", inplace)

    def forward(self, x: Input[Array]) -> Array:
        rate = fraction("Dropout", "p", self.p)
        return cast(Array, dropout(float_input("Dropout", x), rate if self.training else 0, self.inplace))


class Dropout2d(Dropout):
    """Applies dropout to whole channels, which lie along axis 1 of an input with 3 or 4 axes.

    It takes the parameters of :class:`Dropout`.

    Examples
    --------
    >>> y = fn.nn.Dropout2d(0.5)(np.ones((1, 100, 2, 2), np.float32))
    >>> np.unique(y.sum((2, 3)))
    array([0., 8.], dtype=float32)
    """

    def forward(self, x: Input[Array]) -> Array:
        values, rate = float_input("Dropout2d", x), fraction("Dropout2d", "p", self.p)
        if values.ndim not in (3, 4):
            raise ValueError(f"Dropout2d: x must have 3 or 4 axes, not shape {values.shape}")
        channels = values.shape[:2] + (1,) * (values.ndim - 2)
        return cast(Array, dropout(values, rate if self.training else 0, self.inplace, channels))


class SiLU(_InPlaceActivation):
    """Returns ``x * sigmoid(x)``.

    It takes the parameters of :class:`ReLU`.

    Examples
    --------
    >>> fn.nn.SiLU()(np.float32([0, 1])).round(2)
    array([0.  , 0.73], dtype=float32)
    """

    def forward(self, x: Input[Array]) -> Array:
        return _activate("silu", x, self.inplace)


class GELU(Module):
    """Returns `x` times the standard normal distribution function of `x`.

    Parameters
    ----------
    approximate : {"none", "tanh"}
        Whether to use the exact form, with erf, or the approximation with tanh.

    Examples
    --------
    >>> fn.nn.GELU()(np.float32([0, 1])).round(2)
    array([0.  , 0.84], dtype=float32)
    """

    def __init__(self, approximate: str = "none") -> None:
        choice("GELU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, x: Input[Array]) -> Array:
        return _activate("gelu" if self.approximate == "none" else "gelu_tanh", x)


class Sigmoid(Module):
    """Returns ``1 / (1 + exp(-x))``.

    Examples
    --------
    >>> fn.nn.Sigmoid()(np.float32([0, 1])).round(2)
    array([0.5 , 0.73], dtype=float32)
    """

    def forward(self, x: Input[Array]) -> Array:
        return _activate("sigmoid", x)


class Tanh(Module):
    """Returns the hyperbolic tangent.

    Examples
    --------
    >>> fn.nn.Tanh()(np.float32([0, 1])).round(2)
    array([0.  , 0.76], dtype=float32)
    """

    def forward(self, x: Input[Array]) -> Array:
        values = float_input("Tanh", x)
        return cast(Array, np.tanh(values.astype(float_type(values.dtype), copy=False)))


class Identity(Module):
    """Returns its input.

    Parameters
    ----------
    *ignored, **keywords
        As in PyTorch, it takes any arguments and ignores them.

    Examples
    --------
    >>> fn.nn.Identity()(np.float32([1, 2]))
    array([1., 2.], dtype=float32)
    """

    def __init__(self, *ignored: object, **keywords: object) -> None:
        pass

    def forward(self, x: _Anything) -> _Anything:
        return x


class Flatten(Module):
    """Joins a range of axes into one.

    Parameters
    ----------
    start_dim, end_dim : int
        The first and the last of the axes that are joined.

    Examples
    --------
    >>> fn.nn.Flatten()(np.ones((2, 3, 4), np.float32)).shape
    (2, 12)
    """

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
