"""NumPy's syntax for anything that operators apply to: Tensors, traced values and StableHLO values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol, Self, TypeVar, cast, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, finite_number, is_real
from fastnorm.operand.dispatch import PLAIN, Dispatcher, leader, overrides, ufunc_inputs
from fastnorm.operand.indexing import fixed_key, subscript
from fastnorm.operand.numpy_functions import FUNCTIONS, as_operand
from fastnorm.operators import reductions
from fastnorm.operators.base import Operator, Options, other_axes
from fastnorm.operators.elementwise import CAST, GELU, LEAKY_RELU, RELU, SIGMOID, SILU, USUAL_SLOPE, of_ufunc
from fastnorm.operators.options import (
    ActivationOptions,
    AxisOptions,
    CastOptions,
    KeyOptions,
    ReduceOptions,
    ShapeOptions,
    TransposeOptions,
)
from fastnorm.operators.products import MATMUL
from fastnorm.operators.shapes import ASSIGN, RESHAPE, TRANSPOSE

Axis = int | tuple[int, ...] | None
# The shortcuts that NumPy takes for these powers round differently from its power function.
_POWERS = {(int, 2): np.square, (float, 0.5): np.sqrt, (int, -1): np.reciprocal}


def _wants_reflection(other: Any) -> bool:
    """A type asks for its reflected method by opting out of ufuncs or, as SciPy's do, by a priority."""
    if hasattr(type(other), "__array_ufunc__"):
        return type(other).__array_ufunc__ is None
    return hasattr(other, "__array_priority__") and not hasattr(other, "__array__")


@lru_cache(32)
def _squares_apart(dtype: np.dtype) -> bool:
    """Of bools and bfloat16, the square may even have another dtype than the power."""
    sample = np.ones(1, dtype)
    return (sample**2).dtype != np.power(sample, 2).dtype


_Same = TypeVar("_Same")


class _Unary(Protocol):
    """This method returns the same kind of operand that it is called on."""

    def __get__(self, instance: _Same, owner: type | None = None, /) -> Callable[[], _Same]: ...


class _Binary(Protocol):
    def __get__(self, instance: _Same, owner: type | None = None, /) -> Callable[[object], _Same]: ...


def _unary(ufunc: np.ufunc) -> _Unary:
    return cast(_Unary, lambda self: self._apply(of_ufunc(ufunc), (self,), None))


def _binary(ufunc: np.ufunc) -> tuple[_Binary, ...]:
    """Returns the method, its reflection and its in-place form."""
    operator = MATMUL if ufunc is np.matmul else of_ufunc(ufunc)

    def inputs(self: Operand, other: object) -> Sequence[object]:
        if isinstance(other, Operand):
            return self, other
        if type(other) in (int, float) and (dtype := self._array.dtype).kind == "f":
            return self, np.array(other, dtype)
        return ufunc_inputs(ufunc, (self, other))

    def is_foreign(other: object) -> bool:
        return overrides(type(other), "__array_ufunc__")

    def forward(self: Operand, other: object) -> object:
        if type(other) not in PLAIN and not isinstance(other, Operand):
            if _wants_reflection(other):
                return NotImplemented
            if is_foreign(other):
                return ufunc(self, other)
        return self._apply(operator, inputs(self, other), None)

    def reflected(self: Operand, other: object) -> object:
        if type(other) not in PLAIN and is_foreign(other):
            return NotImplemented if _wants_reflection(other) else ufunc(other, self)
        return self._apply(operator, inputs(self, other)[::-1], None)

    def in_place(self: Operand, other: object) -> object:
        if type(other) not in PLAIN and not isinstance(other, Operand) and is_foreign(other):
            return ufunc(self, other, out=(self,))
        return self._update(operator, inputs(self, other), None)

    return cast(tuple[_Binary, ...], (forward, reflected, in_place))


def _equality(ufunc: np.ufunc) -> Callable[..., Any]:
    compare = cast(Callable[..., object], _binary(ufunc)[0])
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


class Operand(Dispatcher):
    """A subclass says what applying an operator means."""

    __slots__ = ()
    # Each operator runs at once, so no later pass will fuse a function that is made of several.
    _is_eager = False

    def _as_array(self) -> Self:
        """Marks where NumPy would make an array of a scalar."""
        return self

    def _in_c_order(self) -> Self:
        """Returns the values in C order, as NumPy's result is. The bits of a later sum depend on that."""
        return self.ravel().reshape(self.shape) if self.ndim else self

    def _as_padding_of(self, original: object) -> Self:
        """Puts the result of `np.pad` in NumPy's memory order, if its bits must match NumPy's."""
        return self

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __matmul__, __rmatmul__, __imatmul__ = _binary(np.matmul)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    _power, __rpow__, __ipow__ = _binary(np.power)
    __lt__, __le__ = _binary(np.less)[0], _binary(np.less_equal)[0]
    __gt__, __ge__ = _binary(np.greater)[0], _binary(np.greater_equal)[0]
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __neg__, __pos__, __invert__ = map(_unary, (np.negative, np.positive, np.invert))
    __abs__ = abs = _unary(np.absolute)
    sqrt, exp, log, tanh = map(_unary, (np.sqrt, np.exp, np.log, np.tanh))

    def __pow__(self, exponent: Any) -> Self:
        shortcut = _POWERS.get((type(exponent), exponent)) if type(exponent) in (int, float) else None
        takes_shortcut = self.dtype.kind == "f" or (shortcut is np.square and _squares_apart(self.dtype))
        return shortcut(self) if shortcut and takes_shortcut else self._power(exponent)

    def __getitem__(self, key: object) -> Self:
        return subscript(self, key)

    def __setitem__(self, key: object, value: Any) -> None:
        if not isinstance(value, Operand):
            value = (
                np.array(value, self.dtype)
                if type(value) in (int, float)
                else as_operand("assign", value, "value")
            )
        if (
            isinstance(key, Operand)
            and key._priority > 0
            and (key.dtype, key.shape, value.ndim) == (bool, self.shape, 0)
        ):
            # It needs no values of the mask, so it can be traced.
            self._update(CAST, (np.where(key, value.astype(self.dtype), self),), CastOptions(self.dtype))  # type: ignore[call-overload]
        else:
            self._update(ASSIGN, (self, value), KeyOptions(fixed_key(key)))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Self:
        if not is_real(dtype := np.dtype(dtype)):
            raise TypeError(f"astype: dtype must be of floats, integers or bools, not {dtype}")
        return self if not copy and dtype == self.dtype else self._apply(CAST, (self,), CastOptions(dtype))

    def copy(self) -> Self:
        return self.astype(self.dtype)._in_c_order()

    def reshape(self, *shape: Any) -> Self:
        lengths = (
            shape[0] if len(shape) == 1 and type(shape[0]) is not int and np.iterable(shape[0]) else shape
        )
        return self._apply(RESHAPE, (self,), ShapeOptions(tuple(lengths)))

    def ravel(self) -> Self:
        return self.reshape(self.size)

    def flatten(self) -> Self:
        return self.copy().ravel()._in_c_order()

    def squeeze(self, axis: Axis = None) -> Self:
        return self.reshape(self._array.squeeze(axis).shape)

    def transpose(self, *axes: Any) -> Self:
        order = axes[0] if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])) else axes or None
        order = tuple(range(self.ndim))[::-1] if order is None else normalize_axis_tuple(order, self.ndim)
        return self._apply(TRANSPOSE, (self,), TransposeOptions(order))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        order = list(range(self.ndim))
        axis1, axis2 = (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        order[axis1], order[axis2] = order[axis2], order[axis1]
        return self.transpose(order)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def _reduce(
        self,
        operator: Operator[ReduceOptions],
        axis: Axis,
        dtype: DTypeLike | None,
        keepdims: bool,
        ddof: float = 0,
    ) -> Self:
        options, kept_axes = _reduced_axes(self.ndim, tuple(axis) if isinstance(axis, list) else axis)
        kept = tuple(map(self.shape.__getitem__, kept_axes))
        x = self if dtype is None else self.astype(dtype, copy=False)
        result = self._apply(operator, (x,), ReduceOptions(options.axes, ddof) if ddof else options)
        result = result if dtype is None else result.astype(dtype, copy=False)
        return result if keepdims else result._apply(RESHAPE, (result,), ShapeOptions(kept))

    def sum(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.SUM, axis, dtype, keepdims)

    def prod(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.PROD, axis, dtype, keepdims)

    def mean(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.MEAN, axis, dtype, keepdims)

    def var(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Self:
        if dtype is not None and np.dtype(dtype).kind in "biu":
            raise TypeError(f"var: dtype must be a float type, not {np.dtype(dtype)}")
        return self._reduce(reductions.VAR, axis, dtype, keepdims, ddof=ddof)

    def std(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Self:
        return self.var(axis, dtype, ddof=ddof, keepdims=keepdims).sqrt()

    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.MAX, axis, None, keepdims)

    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.MIN, axis, None, keepdims)

    def any(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        return self.astype(bool, copy=False).sum(axis, keepdims=keepdims) > 0

    def all(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        return (self == 0).sum(axis, keepdims=keepdims) == 0

    def _position(self, operator: Operator[AxisOptions], axis: int | None, keepdims: bool) -> Self:
        if axis is None or (not self.ndim and axis in (0, -1)):
            return self.ravel()._position(operator, 0, False).reshape((1,) * self.ndim if keepdims else ())
        result = self._apply(operator, (self,), AxisOptions(normalize_axis_index(axis, self.ndim)))
        return result if keepdims else result.squeeze(axis)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        return self._position(reductions.ARGMAX, axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        return self._position(reductions.ARGMIN, axis, keepdims)

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Self:
        x, axis = (self.ravel(), axis or 0) if axis is None or not self.ndim else (self, axis)
        x = x.astype(np.zeros(1, x.dtype).cumsum(dtype=dtype).dtype, copy=False)
        return x._apply(reductions.CUMSUM, (x,), AxisOptions(normalize_axis_index(axis, x.ndim)))

    def clip(self, min: object = None, max: object = None) -> Self:
        return FUNCTIONS[np.clip](self, (self, min, max), {})

    def softmax(self, axis: int = -1) -> Self:
        return self._apply(reductions.SOFTMAX, (self,), AxisOptions(normalize_axis_index(axis, self.ndim)))

    def relu(self) -> Self:
        """Returns ``max(x, 0)``."""
        return self._apply(RELU, (self,), USUAL_SLOPE)

    def relu_(self) -> Self:
        return self._update(RELU, (self,), USUAL_SLOPE)

    def silu(self) -> Self:
        """Returns ``x * sigmoid(x)``."""
        return self._apply(SILU, (self,), USUAL_SLOPE)

    def silu_(self) -> Self:
        return self._update(SILU, (self,), USUAL_SLOPE)

    def gelu(self) -> Self:
        """Returns the GELU in its erf form."""
        return self._apply(GELU, (self,), USUAL_SLOPE)

    def gelu_(self) -> Self:
        return self._update(GELU, (self,), USUAL_SLOPE)

    def sigmoid(self) -> Self:
        """Returns ``1 / (1 + exp(-x))``."""
        return self._apply(SIGMOID, (self,), USUAL_SLOPE)

    def sigmoid_(self) -> Self:
        return self._update(SIGMOID, (self,), USUAL_SLOPE)

    def leaky_relu(self, negative_slope: float = NEGATIVE_SLOPE) -> Self:
        return self._apply(LEAKY_RELU, (self,), _slope(negative_slope))

    def leaky_relu_(self, negative_slope: float = NEGATIVE_SLOPE) -> Self:
        return self._update(LEAKY_RELU, (self,), _slope(negative_slope))


@lru_cache(256)
def _reduced_axes(rank: int, axis: Axis) -> tuple[ReduceOptions, tuple[int, ...]]:
    """Returns the reduced axes in order, and the axes that are kept."""
    # NumPy lets a scalar be reduced along the axis that it lacks.
    axis = None if not rank and axis in (0, -1) else axis
    axes = tuple(range(rank) if axis is None else sorted(normalize_axis_tuple(axis, rank)))
    return ReduceOptions(axes), other_axes(rank, axes)


def _slope(negative_slope: float) -> ActivationOptions:
    return ActivationOptions(finite_number("leaky_relu", "negative_slope", negative_slope))


@overload
def apply(operator: Operator[None], *inputs: object) -> Any: ...
@overload
def apply(operator: Operator[Options], *inputs: object, options: Options) -> Any: ...
def apply(operator: Operator, *inputs: object, options: object = None) -> Any:
    """Applies an operator to operands or to plain arrays."""
    operand = leader(inputs)
    return operator.run(options, *inputs) if operand is None else operand._apply(operator, inputs, options)
