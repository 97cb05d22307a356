"""The NumPy functions that operands answer, each in terms of operators."""

from __future__ import annotations

import inspect
import itertools
import math
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import is_real, real_array
from fastnorm.arrays.broadcasting import padded
from fastnorm.arrays.lengths import is_free, lengths_in
from fastnorm.arrays.region import broadcast_to, placeholder
from fastnorm.launch.elementwise.large_arrays import MANY
from fastnorm.operand.trees import leaves_of
from fastnorm.operators.base import Traced, like
from fastnorm.operators.einsum import EINSUM, is_equation
from fastnorm.operators.elementwise import CLIP, WHERE
from fastnorm.operators.options import AxisOptions, EinsumOptions, PadOptions, ShapeOptions
from fastnorm.operators.padding import PAD, PAD_AT_ONCE, edges, has_edges, keeps_order
from fastnorm.operators.products import DOT, DOT_BY_SCALAR
from fastnorm.operators.shapes import BROADCAST, CONCATENATE, TAKE

if TYPE_CHECKING:
    from fastnorm.operand.dispatch import Dispatcher
    from fastnorm.operand.syntax import Operand

_Function: TypeAlias = Callable[..., object]
_Implementation = TypeVar("_Implementation", bound=_Function)
_Axes: TypeAlias = int | Sequence[int]
_PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
_Bound: TypeAlias = Traced | float | None
# An answer takes the operand that NumPy asked, and the call's arguments. It may return NotImplemented.
_Answer: TypeAlias = Callable[["Dispatcher", Sequence[object], Mapping[str, object]], Any]
FUNCTIONS: dict[_Function, _Answer] = {}


def _operand(x: Traced) -> Operand:
    """Returns a value that is known to be an operand, typed so that its hooks can be called."""
    return cast("Operand", x)


@cache
def _takes(function: _Function, count: int, *keywords: str) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _answers(*functions: _Function) -> Callable[[_Implementation], _Implementation]:
    """Registers a function whose first parameter is the operand. Options that it lacks go unanswered."""

    def register(implementation: _Implementation) -> _Implementation:
        def answer(
            operand: Dispatcher, arguments: Sequence[object], keywords: Mapping[str, object]
        ) -> object:
            if not _takes(implementation, 1 + len(arguments), *keywords):
                return NotImplemented
            return implementation(operand, *arguments, **keywords)

        FUNCTIONS.update(dict.fromkeys(functions, answer))
        return implementation

    return register


def _by_method(name: str) -> _Answer:
    def answer(operand: Dispatcher, arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
        x = arguments[0] if arguments else None
        x = operand._lift(x) if isinstance(x, np.ndarray) else x
        if not _takes(getattr(type(operand), name), len(arguments), *keywords):
            return NotImplemented
        return (
            getattr(x, name)(*arguments[1:], **keywords) if isinstance(x, type(operand)) else NotImplemented
        )

    return answer


for _name in "sum prod mean var std max min any all argmax argmin squeeze swapaxes ravel astype".split():
    FUNCTIONS[getattr(np, _name)] = _by_method(_name)
FUNCTIONS[np.amax], FUNCTIONS[np.amin] = FUNCTIONS[np.max], FUNCTIONS[np.min]


def _on_placeholders(function: _Function) -> None:
    """Registers a function that reads only shapes and dtypes."""

    def answer(operand: Dispatcher, arguments: Sequence[Any], keywords: Mapping[str, object]) -> object:
        count = len(arguments) if function is np.result_type else 1
        stand_in = (lambda x: np.empty(0, x.dtype)) if function is np.result_type else like
        shown = [stand_in(x) if hasattr(x, "_apply") else x for x in arguments[:count]]
        result = function(*shown, *arguments[count:], **keywords) if arguments else NotImplemented
        return operand._adopt(result) if isinstance(result, np.ndarray) else result

    FUNCTIONS[function] = answer


for _function in (
    np.shape,
    np.ndim,
    np.size,
    np.result_type,
    np.zeros_like,
    np.ones_like,
    np.empty_like,
    np.full_like,
):
    _on_placeholders(_function)


def as_operand(function: str, value: object, name: str = "an operand") -> Any:
    """Returns an operand or an array. Operands in a list are stacked, since NumPy would drop gradients."""
    if isinstance(value, list | tuple) and any(hasattr(item, "_apply") for item in leaves_of(value)):
        return np.stack([as_operand(function, item, name) for item in value])
    return value if hasattr(value, "_apply") else real_array(function, name, value)


_answers(np.copy)(lambda _, a: a._as_array().astype(a.dtype))
_answers(np.reshape)(lambda _, a, shape: a.reshape(shape))
_answers(np.transpose)(lambda _, a, axes=None: a.transpose(axes))
_answers(np.matrix_transpose)(lambda _, x: x.mT)
_answers(np.outer)(lambda _, a, b: np.reshape(a, (-1, 1)) * np.reshape(b, (1, -1)))


@_answers(np.expand_dims)
def _expand_dims(_: Dispatcher, a: Traced, axis: _Axes) -> Traced:
    lengths, marks = iter(a.shape), np.expand_dims(np.empty((0,) * a.ndim), axis).shape
    return a.reshape([mark or next(lengths) for mark in marks])


@_answers(np.clip)
def _clip(
    _: Dispatcher,
    a: Traced,
    a_min: _Bound = None,
    a_max: _Bound = None,
    out: Traced | None = None,
    *,
    min: _Bound = None,
    max: _Bound = None,
) -> Traced:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if not (out is None or hasattr(out, "_apply")):
        return NotImplemented
    a = as_operand("clip", a)
    if a.dtype.kind in "iu":
        # As in NumPy, a bound beyond the dtype's range is no bound.
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    if high is None:
        return np.positive(a, out=out) if low is None else np.maximum(a, low, out=out)
    if low is not None:
        # All three decide the dtype, which the first step must already have.
        low, high = (
            value if type(value) in (int, float) else as_operand("clip", value) for value in (low, high)
        )
        if a.dtype.kind != "f" or any(getattr(value, "dtype", a.dtype) != a.dtype for value in (low, high)):
            shown: Iterable[Any] = (
                value if type(value) in (int, float) else np.zeros(1, cast(Traced, value).dtype)
                for value in (a, low, high)
            )
            a = a.astype(np.clip(*shown).dtype, copy=False)
        if out is None and a.dtype.kind == "f" and {type(low), type(high)} <= {int, float}:
            return _operand(a)._apply(CLIP, (a, np.array(low, a.dtype), np.array(high, a.dtype)), None)
        a = np.maximum(a, low, out=out if out is a and out is not high else None)
    return np.minimum(a, high, out=out)


@_answers(np.dot)
def _dot(operand: Dispatcher, a: Traced, b: Traced) -> Traced:
    a, b = as_operand("dot", a), as_operand("dot", b)
    if a.ndim and b.ndim > 2:
        return NotImplemented
    # Unlike matmul, dot keeps bfloat16.
    dtype = np.dot(np.zeros(1, a.dtype), np.zeros(1, b.dtype)).dtype
    product = operand._apply(DOT if a.ndim and b.ndim else DOT_BY_SCALAR, (a, b), None)
    return product.astype(dtype, copy=False)


def _spelled(sublist: Sequence[int | EllipsisType]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    if not all(label is Ellipsis or 0 <= label < len(letters) for label in sublist):
        raise ValueError(f"einsum: a subscript must be from 0 to {len(letters) - 1}, unlike in {sublist}")
    return "".join("..." if label is Ellipsis else letters[label] for label in sublist)


@_answers(np.einsum)
def _einsum(operand: Dispatcher, *arguments: Any, optimize: bool = False) -> Traced:
    equation, *inputs = arguments
    if not isinstance(equation, str):
        inputs, output = list(arguments[:-1:2]), f"->{_spelled(arguments[-1])}" if len(arguments) % 2 else ""
        equation = ",".join(map(_spelled, arguments[1::2])) + output
    if not is_equation(equation):
        raise ValueError(f"einsum: {equation!r} is not an equation")
    if any(isinstance(x, np.ndarray | np.generic | complex) and np.iscomplexobj(x) for x in inputs):
        return NotImplemented
    inputs = [as_operand("einsum", x) for x in inputs]
    return operand._apply(EINSUM, inputs, EinsumOptions(equation, optimize))


@_answers(np.cumsum)
def _cumsum(_: Dispatcher, a: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Operand:
    return a.cumsum(axis, dtype) if dtype is None or is_real(np.dtype(dtype)) else NotImplemented


def _lower_part(m: Traced, k: int) -> np.ndarray:
    if not m.ndim:
        raise TypeError("triu and tril need at least one axis")
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


_answers(np.tril)(lambda _, m, k=0: np.where(_lower_part(m, k), m, np.zeros(1, m.dtype)))
_answers(np.triu)(lambda _, m, k=0: np.where(_lower_part(m, k - 1), np.zeros(1, m.dtype), m))


# NumPy asks only if it is given ``like=``.
@_answers(np.asarray, np.asanyarray)
def _asarray(
    operand: Dispatcher, a: object, dtype: DTypeLike | None = None, order: None = None, *, copy: None = None
) -> Operand:
    if order is not None or copy is not None:
        return NotImplemented
    x = as_operand("asarray", a)
    x = x._as_array() if hasattr(x, "_apply") else operand._lift(x)
    return x if dtype is None else x.astype(dtype, copy=False)


@_answers(np.broadcast_to)
def _broadcast_to(_: Dispatcher, array: Operand, shape: Any) -> Operand:
    shape = broadcast_to(like(array), tuple(shape) if np.iterable(shape) else (shape,)).shape
    return array._apply(BROADCAST, (array,), ShapeOptions(shape))


@_answers(np.moveaxis)
def _moveaxis(_: Dispatcher, a: Operand, source: _Axes, destination: _Axes) -> Operand:
    # NumPy moves the axes of an empty array whose lengths are their numbers.
    return a.transpose(np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@_answers(np.flip)
def _flip(_: Dispatcher, m: Traced, axis: _Axes | None = None) -> Traced:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if index in axes else 1) for index in range(m.ndim))]


@_answers(np.where)
def _where(operand: Dispatcher, condition: object, a: Traced | float, b: Traced | float) -> Traced:
    choices = [choice if type(choice) in (int, float) else as_operand("where", choice) for choice in (a, b)]
    dtype = np.result_type(*choices)
    choices = [np.array(choice, dtype) if type(choice) in (int, float) else choice for choice in choices]
    return operand._apply(WHERE, (as_operand("where", condition), *choices), None)


@_answers(np.concatenate)
def _concatenate(operand: Dispatcher, arrays: Sequence[object], axis: int | None = 0) -> Traced:
    parts = [as_operand("concatenate", part) for part in arrays]
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    return operand._apply(CONCATENATE, parts, AxisOptions(normalize_axis_index(axis, parts[0].ndim)))


_answers(np.stack)(lambda _, arrays, axis=0: np.concatenate([np.expand_dims(x, axis) for x in arrays], axis))
_answers(np.hstack)(lambda _, tup: np.concatenate([_at_least(1, x) for x in tup], int(np.ndim(tup[0]) > 1)))
_answers(np.vstack)(lambda _, tup: np.concatenate([_at_least(2, x) for x in tup]))


def _at_least(rank: int, x: Traced) -> Traced:
    return np.reshape(x, padded(np.shape(x), rank))


def _along(x: Traced, axis: int, index: Traced | slice | int) -> Traced:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), index)]


def _splitter(split: Callable[..., list[np.ndarray]]) -> None:
    @_answers(split)
    def answer(
        _: Dispatcher, ary: Traced, indices_or_sections: int | Sequence[int], axis: int = 0
    ) -> list[Traced]:
        if np.iterable(indices_or_sections):
            ends = [*indices_or_sections, None]
        else:
            parts = split(placeholder([int(ary.shape[axis])], bool), indices_or_sections)
            ends = list(itertools.accumulate(map(len, parts)))
        return [_along(ary, axis, slice(start, stop)) for start, stop in zip([0, *ends], ends)]


_splitter(np.split)
_splitter(np.array_split)


@_answers(np.take)
def _take(operand: Dispatcher, a: Traced, indices: Any, axis: int | None = None) -> Traced | Operand:
    a = a if hasattr(a, "_apply") else cast(Traced, operand._lift(a))
    a, axis = (a.ravel(), 0) if axis is None or not a.ndim else (a, axis)
    if isinstance(indices, int | np.integer):
        return _along(a, axis, int(indices)).copy()
    if not isinstance(indices, list | tuple) or leaves_of(indices):
        indices = as_operand("take", indices, "indices")
        # Unlike an index, these bools are not a mask.
        indices = indices.astype(np.intp) if indices.dtype == bool else indices
        if _operand(a)._is_eager and getattr(indices, "_is_eager", True) and indices.dtype.kind in "iu":
            axis = normalize_axis_index(axis, a.ndim)
            if indices.size * a.size >= MANY * a.shape[axis] > 0:
                return _operand(a)._apply(TAKE, (a, indices), AxisOptions(axis))
    return _operand(_along(a, axis, indices))._in_c_order()


@_answers(np.repeat)
def _repeat(_: Dispatcher, a: Traced, repeats: int | Sequence[int], axis: int | None = None) -> Traced:
    a, axis = (a.ravel(), 0) if axis is None or not a.ndim else (a, axis)
    # A graph must not take memory for the indices of a result that it may yet refuse.
    if type(repeats) is int and repeats > 0 and (is_free(*a.shape) or a.shape[axis] * repeats > 1 << 16):
        before, (length, *after) = a.shape[:axis], a.shape[axis:]
        spread = np.broadcast_to(a.reshape(*before, length, 1, *after), (*before, length, repeats, *after))
        return spread.reshape(*before, length * repeats, *after).copy()
    return np.take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)


@_answers(np.tile)
def _tile(_: Dispatcher, A: Traced, reps: Any) -> Traced | Operand:
    counts = reps if lengths_in(reps) else np.atleast_1d(reps).tolist()
    x = _at_least(len(counts), A)
    if not lengths_in(counts) and all(count == 1 for count in counts):
        return np.copy(x)
    pairs = list(zip([1] * (x.ndim - len(counts)) + counts, x.shape))
    # Without the axes of length 1, few enough are left for a kernel.
    axes = [axis for count, length in pairs for axis in ((1, count), (length, length))]
    axes = [(old, new) for old, new in axes if is_free(new) or new != 1]
    repeated = np.broadcast_to(x.reshape([old for old, _ in axes]), [new for _, new in axes])
    return _operand(repeated.copy().reshape([*map(math.prod, pairs)]))._in_c_order()


def _pad_widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {
            normalize_axis_index(axis, rank): np.broadcast_to(width, 2) for axis, width in pad_width.items()
        }
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(rank)] or 0
    if lengths_in(pad_width):
        return pad_width
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must hold integers, not {widths.dtype}")
    if np.any(widths < 0):
        raise ValueError(f"pad: pad_width must not be negative, and is {pad_width}")
    return np.broadcast_to(widths, (rank, 2)).tolist()


def _pads_at_once(array: Traced, pairs: list[list[int]], mode: str, fill: Traced) -> bool:
    return (
        _operand(array)._is_eager
        and type(fill) is np.ndarray
        and array.size >= MANY
        and keeps_order(_operand(array)._array, mode)
        and (mode == "constant" or all(has_edges(n, widths, mode) for n, widths in zip(array.shape, pairs)))
    )


@_answers(np.pad)
def _pad(
    _: Dispatcher, array: Traced, pad_width: object, mode: _PadMode = "constant", *, constant_values: Any = 0
) -> Traced | Operand:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or np.ndim(constant_values):
        return NotImplemented
    original, pairs = array, _pad_widths(pad_width, array.ndim)
    fill = constant_values if hasattr(constant_values, "_apply") else np.asarray(constant_values)
    options = PadOptions(tuple((before, after) for before, after in pairs), mode)
    if mode == "constant" and lengths_in(pairs) and array.size:
        return _operand(array)._apply(PAD, (array, fill.astype(array.dtype)), options)
    if _pads_at_once(array, pairs, mode, fill):
        return _operand(array)._apply(PAD_AT_ONCE, (array, fill.astype(array.dtype)), options)
    if not any(map(any, pairs)):
        array = np.copy(array)
    for axis, widths in enumerate(pairs):
        if any(widths) and mode == "constant":
            shapes = [(*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in widths]
            filler = fill.astype(array.dtype)
            filler = (
                cast(Traced, _operand(array)._lift(filler))
                if is_free(*array.shape, *widths) and type(filler) is np.ndarray
                else filler
            )
            before, after = (np.broadcast_to(filler, shape) for shape in shapes)
            array = np.concatenate([before, array, after], axis)
        elif any(widths) and has_edges(array.shape[axis], widths, mode):
            before, after = edges(array, axis, widths, mode)
            array = np.concatenate([before, array, after], axis)
        elif any(widths):
            array = _along(array, axis, np.pad(np.arange(array.shape[axis]), widths, mode))
    return _operand(array)._as_padding_of(original) if array.ndim else array
