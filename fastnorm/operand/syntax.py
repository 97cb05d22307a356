"""NumPy's syntax for anything that operators apply to: Tensors, traced values and StableHLO values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import Shape, finite_number, is_float, is_real
from fastnorm.operand.indexing import fixed_key, subscript
from fastnorm.operand.numpy_functions import FUNCTIONS, as_operand
from fastnorm.operand.trees import leaves_of
from fastnorm.operators import reductions
from fastnorm.operators.base import Operator, Options, other_axes
from fastnorm.operators.elementwise import ACTIVATIONS, CAST, loop_types, of_ufunc
from fastnorm.operators.products import MATMUL
from fastnorm.operators.shapes import ASSIGN, RESHAPE, TRANSPOSE

Axis = int | tuple[int, ...] | None
# The shortcuts that NumPy takes for these powers round differently from its power function.
_POWERS = {(int, 2): np.square, (float, 0.5): np.sqrt, (int, -1): np.reciprocal}
_PLAIN = {int, float, bool, np.ndarray}
# Looking a type up here is quicker than an isinstance that fails.
NEVER_OPERANDS = _PLAIN | {type(None), str, tuple}
_ORDERINGS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}


def _holds(dtype: np.dtype, number: int) -> bool:
    bits = 8 * dtype.itemsize
    return number >> bits == 0 if dtype.kind == "u" else number >> (bits - 1) in (0, -1)


def _ufunc_inputs(ufunc: np.ufunc, inputs: Sequence[Any]) -> Sequence[Any]:
    """Arrays and operands, with Python's numbers in the dtype that NumPy would give them."""
    if all(isinstance(one, Operand) or type(one) is np.ndarray for one in inputs):
        return inputs
    inputs = [
        one if isinstance(one, Operand) or type(one) in (int, float) else as_operand(ufunc.__name__, one)
        for one in inputs
    ]
    dtypes = loop_types(ufunc, tuple(getattr(one, "dtype", type(one)) for one in inputs))
    if ufunc in _ORDERINGS and dtypes[0].kind in "iu":
        # An integer beyond the other side's range can still be compared with it.
        dtypes = tuple(
            np.min_scalar_type(one) if type(one) is int and not _holds(dtype, one) else dtype
            for one, dtype in zip(inputs, dtypes)
        )
    return [np.array(one, dtype) if type(one) in (int, float) else one for one, dtype in zip(inputs, dtypes)]


def _overrides(kind: type, protocol: str) -> bool:
    """Whether another library's type has its own answer to one of NumPy's protocols."""
    usual = getattr(np.ndarray, protocol)
    return getattr(kind, protocol, usual) is not usual and not issubclass(kind, Operand)


def _foreign_answer(protocol: str, values: Sequence[Any], *call: Any, **keywords: Any) -> Any:
    """Other types come first. One that declines may still convert to an array."""
    for value in values:
        if type(value) not in _PLAIN and not isinstance(value, Operand) and _overrides(type(value), protocol):
            answer = getattr(type(value), protocol)(value, *call, **keywords)
            if answer is not NotImplemented:
                return answer
    return NotImplemented


def _wants_reflection(other: Any) -> bool:
    """By opting out of ufuncs or, as SciPy's sparse arrays do, by a priority."""
    if hasattr(type(other), "__array_ufunc__"):
        return type(other).__array_ufunc__ is None
    return hasattr(other, "__array_priority__") and not hasattr(other, "__array__")


_Same = TypeVar("_Same")


class _Unary(Protocol):
    """A method that gives its own kind of operand."""

    def __get__(self, instance: _Same, owner: type | None = None, /) -> Callable[[], _Same]: ...


class _Binary(Protocol):
    def __get__(self, instance: _Same, owner: type | None = None, /) -> Callable[[Any], _Same]: ...


def _unary(ufunc: np.ufunc) -> _Unary:
    return cast(_Unary, lambda self: self._apply(of_ufunc(ufunc), (self,), {}))


def _binary(ufunc: np.ufunc) -> tuple[_Binary, ...]:
    """The method, its reflection and its form in place."""
    operator = MATMUL if ufunc is np.matmul else of_ufunc(ufunc)

    def inputs(self: Operand, other: Any) -> Sequence[Any]:
        if isinstance(other, Operand):
            return self, other
        if type(other) in (int, float) and (dtype := self._array.dtype).kind == "f":
            return self, np.array(other, dtype)
        return _ufunc_inputs(ufunc, (self, other))

    def is_foreign(other: Any) -> bool:
        return _overrides(type(other), "__array_ufunc__")

    def forward(self: Operand, other: Any) -> Any:
        if type(other) not in _PLAIN and not isinstance(other, Operand):
            if _wants_reflection(other):
                return NotImplemented
            if is_foreign(other):
                return ufunc(self, other)
        return self._apply(operator, inputs(self, other), {})

    def reflected(self: Operand, other: Any) -> Any:
        if type(other) not in _PLAIN and is_foreign(other):
            return NotImplemented if _wants_reflection(other) else ufunc(other, self)
        return self._apply(operator, inputs(self, other)[::-1], {})

    def in_place(self: Operand, other: Any) -> Any:
        if type(other) not in _PLAIN and not isinstance(other, Operand) and is_foreign(other):
            return ufunc(self, other, out=(self,))
        return self._update(operator, inputs(self, other), {})

    return cast(tuple[_Binary, ...], (forward, reflected, in_place))


def _equality(ufunc: np.ufunc) -> Callable[..., Any]:
    compare = cast(Callable[..., Any], _binary(ufunc)[0])
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


class Operand:
    """A subclass says what applying an operator means."""

    __slots__ = ()
    # Has the shape and the dtype; only a Tensor's has values too.
    _array: np.ndarray
    # Where kinds of operand meet, the highest applies the operator.
    _priority = 0

    def _apply(self, operator: Operator, inputs: Sequence[Any], options: Options) -> Any:
        raise NotImplementedError

    def _update(self, operator: Operator, inputs: Sequence[Any], options: Options) -> Any:
        """Apply an operator and take on its result, as ``out=self`` does."""
        raise NotImplementedError

    def _unsupported(
        self, name: str, function: Callable[..., Any], arguments: Sequence[Any], keywords: Options
    ) -> Any:
        """Answer a call that no operator stands for."""
        raise NotImplementedError

    @property
    def _sums_widely(self) -> bool:
        """Whether half types are summed in float32. NumPy's sums stall, in bfloat16 after 256 terms."""
        return False

    def detach(self) -> Any:
        raise NotImplementedError

    def _adopt(self, array: np.ndarray) -> Any:
        """What `zeros_like` and its kin give for their new array."""
        return array

    def _beside(self, tensors: Sequence[Any]) -> list[Any]:
        """A layer's Tensors, in the form that goes with this input."""
        return list(tensors)

    def _as_array(self) -> Self:
        """Where NumPy makes an array of a scalar."""
        return self

    def _in_c_order(self) -> Self:
        """Where NumPy's result is: the bits of a later sum depend on it."""
        return self.ravel().reshape(self.shape) if self.ndim else self

    def _as_padding_of(self, original: Any) -> Self:
        """The result of `np.pad`, in NumPy's memory order if its bits are owed."""
        return self

    def _call(self, function: Callable[..., Any], named: Options) -> Any:
        """A shortcut for a public function, past its operator."""
        return NotImplemented

    def _call_in_place(self, function: Callable[..., Any], named: Options) -> Any:
        """The same for ``function(self, **named, out=self)``."""
        return NotImplemented

    def _check_update(self, name: str, result: np.ndarray) -> None:
        if result.shape != self.shape:
            raise ValueError(
                f"{name}: a result of shape {result.shape} cannot be written into shape {self.shape}"
            )
        both_float = is_float(result.dtype) and is_float(self.dtype)
        if not (both_float or np.can_cast(result.dtype, self.dtype, "same_kind")):
            raise TypeError(
                f"{name}: a result of dtype {result.dtype} cannot be written into dtype {self.dtype}"
            )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        outs = keywords.get("out", ())
        answer = _foreign_answer("__array_ufunc__", (*inputs, *outs), ufunc, method, *inputs, **keywords)
        if answer is not NotImplemented:
            return answer
        plain = method == "__call__" and ufunc.nout == 1 and keywords.keys() <= {"out"}
        if not (
            plain
            and (ufunc is np.matmul or not ufunc.signature)
            and all(isinstance(out, Operand) for out in outs)
        ):
            name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            return leader([*inputs, *outs, self])._unsupported(name, getattr(ufunc, method), inputs, keywords)
        operator = MATMUL if ufunc is np.matmul else of_ufunc(ufunc)
        return (outs[0]._update if outs else self._apply)(operator, _ufunc_inputs(ufunc, inputs), {})

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any
    ) -> Any:
        if any(getattr(kind, "_priority", 0) > self._priority for kind in types):
            return NotImplemented
        if len(types) > 1 and any(_overrides(kind, "__array_function__") for kind in types):
            values = leaves_of((arguments, keywords))
            answer = _foreign_answer("__array_function__", values, function, types, arguments, keywords)
            if answer is not NotImplemented:
                return answer
        result = FUNCTIONS[function](self, arguments, keywords) if function in FUNCTIONS else NotImplemented
        if result is NotImplemented:
            return self._unsupported(
                f"{function.__module__}.{function.__name__}", function, arguments, keywords
            )
        return result

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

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
        # Of bools and bfloat16, the square may even have another dtype than the power.
        takes_it = self.dtype.kind == "f" or (
            shortcut is np.square and ((one := np.ones(1, self.dtype)) ** 2).dtype != np.power(one, 2).dtype
        )
        return shortcut(self) if shortcut and takes_it else self._power(exponent)

    def __getitem__(self, key: Any) -> Self:
        return subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, Operand):
            value = (
                np.array(value, self.dtype)
                if type(value) in (int, float)
                else as_operand("assign", value, "value")
            )
        traced = isinstance(key, Operand) and key._priority > 0
        if traced and (key.dtype, key.shape, value.ndim) == (bool, self.shape, 0):
            # It needs no values of the mask, so it can be traced.
            self._update(CAST, (np.where(key, value.astype(self.dtype), self),), {"dtype": self.dtype})  # type: ignore[call-overload]
        else:
            self._update(ASSIGN, (self, value), {"key": fixed_key(key)})

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Self:
        if not is_real(dtype := np.dtype(dtype)):
            raise TypeError(f"astype: dtype must be of floats, integers or bools, not {dtype}")
        return self if not copy and dtype == self.dtype else self._apply(CAST, (self,), {"dtype": dtype})

    def copy(self) -> Self:
        return self.astype(self.dtype)._in_c_order()

    def reshape(self, *shape: Any) -> Self:
        lengths = (
            shape[0] if len(shape) == 1 and type(shape[0]) is not int and np.iterable(shape[0]) else shape
        )
        return self._apply(RESHAPE, (self,), {"shape": tuple(lengths)})

    def ravel(self) -> Self:
        return self.reshape(self.size)

    def flatten(self) -> Self:
        return self.copy().ravel()._in_c_order()

    def squeeze(self, axis: Axis = None) -> Self:
        return self.reshape(self._array.squeeze(axis).shape)

    def transpose(self, *axes: Any) -> Self:
        order = axes[0] if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])) else axes or None
        order = tuple(range(self.ndim))[::-1] if order is None else normalize_axis_tuple(order, self.ndim)
        return self._apply(TRANSPOSE, (self,), {"axes": order})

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
        self, operator: Operator, axis: Axis, dtype: DTypeLike | None, keepdims: bool, **options: Any
    ) -> Self:
        axes, others = _reduced_axes(self.ndim, tuple(axis) if isinstance(axis, list) else axis)
        kept = tuple(map(self.shape.__getitem__, others))
        x = self if dtype is None else self.astype(dtype, copy=False)
        if x._array.itemsize == 2 and x._sums_widely and is_float(x.dtype):
            x, dtype = x.astype(np.float32), x.dtype
        result = self._apply(operator, (x,), {"axes": axes, **options})
        result = result if dtype is None else result.astype(dtype, copy=False)
        return result if keepdims else result._apply(RESHAPE, (result,), {"shape": kept})

    def sum(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.SUM, axis, dtype, keepdims)

    def prod(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.PROD, axis, dtype, keepdims)

    def mean(self, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        return self._reduce(reductions.MEAN, axis, dtype, keepdims)

    def var(
        self, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Self:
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

    def _position(self, operator: Operator, axis: int | None, keepdims: bool) -> Self:
        if axis is None or (not self.ndim and axis in (0, -1)):
            return self.ravel()._position(operator, 0, False).reshape((1,) * self.ndim if keepdims else ())
        result = self._apply(operator, (self,), {"axis": normalize_axis_index(axis, self.ndim)})
        return result if keepdims else result.squeeze(axis)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        return self._position(reductions.ARGMAX, axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        return self._position(reductions.ARGMIN, axis, keepdims)

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Self:
        x, axis = (self.ravel(), axis or 0) if axis is None or not self.ndim else (self, axis)
        x = x.astype(np.zeros(1, x.dtype).cumsum(dtype=dtype).dtype, copy=False)
        return x._apply(reductions.CUMSUM, (x,), {"axis": normalize_axis_index(axis, x.ndim)})

    def clip(self, min: Any = None, max: Any = None) -> Self:
        return FUNCTIONS[np.clip](self, (self, min, max), {})

    def softmax(self, axis: int = -1) -> Self:
        return self._apply(reductions.SOFTMAX, (self,), {"axis": normalize_axis_index(axis, self.ndim)})

    def relu(self) -> Self:
        """``max(x, 0)``."""
        return self._apply(ACTIVATIONS["relu"], (self,), {})

    def relu_(self) -> Self:
        return self._update(ACTIVATIONS["relu"], (self,), {})

    def silu(self) -> Self:
        """``x * sigmoid(x)``."""
        return self._apply(ACTIVATIONS["silu"], (self,), {})

    def silu_(self) -> Self:
        return self._update(ACTIVATIONS["silu"], (self,), {})

    def gelu(self) -> Self:
        """GELU in its erf form."""
        return self._apply(ACTIVATIONS["gelu"], (self,), {})

    def gelu_(self) -> Self:
        return self._update(ACTIVATIONS["gelu"], (self,), {})

    def sigmoid(self) -> Self:
        """``1 / (1 + exp(-x))``."""
        return self._apply(ACTIVATIONS["sigmoid"], (self,), {})

    def sigmoid_(self) -> Self:
        return self._update(ACTIVATIONS["sigmoid"], (self,), {})

    def leaky_relu(self, negative_slope: float = 0.01) -> Self:
        return self._apply(ACTIVATIONS["leaky_relu"], (self,), _slope(negative_slope))

    def leaky_relu_(self, negative_slope: float = 0.01) -> Self:
        return self._update(ACTIVATIONS["leaky_relu"], (self,), _slope(negative_slope))


@lru_cache(256)
def _reduced_axes(rank: int, axis: Axis) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes in order, and the others."""
    # NumPy lets a scalar be reduced along the axis that it lacks.
    axis = None if not rank and axis in (0, -1) else axis
    axes = tuple(range(rank) if axis is None else sorted(normalize_axis_tuple(axis, rank)))
    return axes, other_axes(rank, axes)


def _slope(negative_slope: float) -> Options:
    return {"negative_slope": finite_number("leaky_relu", "negative_slope", negative_slope)}


def leader(values: Iterable[object]) -> Any:
    """The operand that applies an operator to these values, or None if all are plain."""
    found = None
    for value in values:
        if type(value) in NEVER_OPERANDS:
            continue
        if isinstance(value, Operand) and (found is None or value._priority > found._priority):
            found = value
    return found


def apply(operator: Operator, *inputs: Any, **options: Any) -> Any:
    """Apply an operator to operands or to plain arrays."""
    operand = leader(inputs)
    return operator.run(*inputs, **options) if operand is None else operand._apply(operator, inputs, options)
