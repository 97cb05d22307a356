"""A function of elements, written in NumPy's syntax, as one threaded pass of the elementwise machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape
from fastnorm.arrays.memory import order_of
from fastnorm.arrays.region import broadcast_shapes
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.elementwise.machine import assemble, run_program
from fastnorm.launch.elementwise.terms import BOOL, Term, compute_type
from fastnorm.runtime import isa

# It may use numbers, np.where and ufuncs; with one that terms.py lacks, it runs in NumPy.
# Its arguments are floats, whatever the arrays hold.
Formula = Callable[..., Any]
_TRUTHS = {
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
    "bitwise_and",
    "bitwise_or",
}
_dtype_of, _shape_of, _is_aligned = map(attrgetter, ("dtype", "shape", "flags.aligned"))
_broadcast = lru_cache(256)(lambda shapes: broadcast_shapes(*shapes))


class _Element(NDArrayOperatorsMixin):
    """Adds what is done to it to `terms`, which are numbered from `first`."""

    def __init__(self, terms: list[Term], first: int, compute: np.dtype, term: Term) -> None:
        self._program, self._compute, self.number = (terms, first, compute), compute, first + len(terms)
        terms.append(term)

    def _number_of(self, value: _Element | float) -> int:
        if not isinstance(value, _Element):
            value = _Element(*self._program, Term("constant", (), self._compute, value))
        return value.number

    def apply(self, name: str, arguments: Sequence[Any], dtype: np.dtype) -> _Element:
        return _Element(*self._program, Term(name, tuple(map(self._number_of, arguments)), dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, _: str, /, *arguments: Any, **__: object) -> _Element:
        return self.apply(ufunc.__name__, arguments, BOOL if ufunc.__name__ in _TRUTHS else self._compute)

    def __array_function__(
        self, function: Formula, _: object, arguments: Sequence[Any], __: object
    ) -> _Element:
        return self.apply(function.__name__, arguments, self._compute)


@lru_cache(512)
def _program(formula: Formula, dtypes: tuple[np.dtype, ...], epilogue: bool, _isa: str) -> np.ndarray | None:
    """`dtypes` are the result's and then the operands'. None if the machine cannot do it."""
    if not all(dtype.isnative for dtype in dtypes):
        return None
    (result, *operands), compute = dtypes, FLOAT64 if FLOAT64 in dtypes else FLOAT32
    terms: list[Term] = []
    count = len(operands)
    elements = [_Element(terms, count, compute, Term("astype", (one,), compute)) for one in range(count)]
    found = formula(*elements)
    for name, arguments, *_ in terms:
        if name not in _TRUTHS and compute_type(name, [compute] * len(arguments), compute) is None:
            return None
    elements[0].apply("astype", [found], result)
    return assemble(terms, operands, compute, epilogue=epilogue)


def _result_for(operands: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    shape = _broadcast(tuple(map(_shape_of, operands)))
    for one in operands:
        if one.shape == shape and one.flags.c_contiguous:
            break
        if one.shape == shape and 0 not in one.strides:
            return NOW.empty(shape, dtype, order_of(one))
    return NOW.empty(shape, dtype)


def evaluate(formula: Formula, result: np.ndarray | np.dtype, *operands: np.ndarray) -> np.ndarray:
    """In float64 if any array has that dtype, and otherwise in float32.

    `result` is an array that is one of the operands or apart from them all. For a dtype it is a new
    array, which lies in memory as the first operand of its shape does.
    """
    out = result if isinstance(result, np.ndarray) else _result_for(operands, result)
    arrays = (out, *operands)
    program = _program(formula, tuple(map(_dtype_of, arrays)), False, isa.current())
    if program is None or out.ndim > MOST_AXES or not all(map(_is_aligned, arrays)):
        with np.errstate(all="ignore"):
            out[...] = formula(*(one.astype(FLOAT64) for one in operands))
    elif out.size:
        run_program(NOW, program, arrays)
    return out


def launch(queue: Queue, formula: Formula, out: Array, *operands: Array) -> None:
    """On any queue, for what the machine is known to take."""
    arrays = (out, *operands)
    program = _program(formula, tuple(map(_dtype_of, arrays)), False, isa.current())
    assert program is not None
    run_program(queue, program, arrays)


def as_epilogue(formula: Formula, shape: Shape, dtype: np.dtype, *operands: np.ndarray) -> Epilogue:
    """The formula's first argument is a result of this shape and dtype. No operand is wider."""
    program = _program(formula, (dtype, dtype, *(one.dtype for one in operands)), True, isa.current())
    assert program is not None
    return Epilogue(program, [np.broadcast_to(one, shape) for one in (np.zeros((), dtype), *operands)])
