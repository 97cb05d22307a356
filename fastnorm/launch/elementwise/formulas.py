"""A function of elements, written in NumPy's syntax, as one threaded pass of the elementwise machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape
from fastnorm.arrays.memory import order_of
from fastnorm.arrays.region import broadcast_shapes
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.elementwise import ProgramSumCall
from fastnorm.launch.elementwise.machine import assemble, run_program
from fastnorm.launch.elementwise.terms import BOOL, Term, compute_type
from fastnorm.runtime import isa

# A formula may use numbers, np.where and ufuncs; with one that terms.py lacks, it runs in NumPy.
# Its arguments are floats, whatever the arrays hold.
Formula = Callable[..., np.ndarray]
_PREDICATES = {
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
    "bitwise_and",
    "bitwise_or",
    "isnan",
    "isinf",
    "isfinite",
}
_dtype_of, _shape_of, _is_aligned = map(attrgetter, ("dtype", "shape", "flags.aligned"))
_broadcast = lru_cache(256)(lambda shapes: broadcast_shapes(*shapes))


class _Element(NDArrayOperatorsMixin):
    """A formula's argument, which records each operation in `terms`. Those are numbered from `first`."""

    def __init__(self, terms: list[Term], first: int, compute: np.dtype, term: Term) -> None:
        self._program, self._compute, self.number = (terms, first, compute), compute, first + len(terms)
        terms.append(term)

    def _number_of(self, value: _Element | float) -> int:
        if not isinstance(value, _Element):
            value = _Element(*self._program, Term("constant", (), self._compute, value))
        return value.number

    def apply(self, name: str, arguments: Sequence[_Element | float], dtype: np.dtype) -> _Element:
        return _Element(*self._program, Term(name, tuple(map(self._number_of, arguments)), dtype))

    def __array_ufunc__(
        self, ufunc: np.ufunc, _: str, /, *arguments: _Element | float, **__: object
    ) -> _Element:
        return self.apply(ufunc.__name__, arguments, BOOL if ufunc.__name__ in _PREDICATES else self._compute)

    def __array_function__(
        self, function: Formula, _: object, arguments: Sequence[_Element | float], __: object
    ) -> _Element:
        return self.apply(function.__name__, arguments, self._compute)


@lru_cache(512)
def _program(formula: Formula, dtypes: tuple[np.dtype, ...], epilogue: bool, _isa: str) -> np.ndarray | None:
    """`dtypes` are the result's and then the operands'. Returns None if the machine lacks a term."""
    if not all(dtype.isnative for dtype in dtypes):
        return None
    (result, *operands), compute = dtypes, FLOAT64 if FLOAT64 in dtypes else FLOAT32
    terms: list[Term] = []
    count = len(operands)
    elements = [_Element(terms, count, compute, Term("astype", (at,), compute)) for at in range(count)]
    found = cast(_Element, formula(*elements))
    for name, arguments, *_ in terms:
        if name not in _PREDICATES and compute_type(name, [compute] * len(arguments), compute) is None:
            return None
    elements[0].apply("astype", [found], result)
    return assemble(terms, operands, compute, epilogue=epilogue)


def _result_for(operands: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    shape = _broadcast(tuple(map(_shape_of, operands)))
    for operand in operands:
        if operand.shape == shape and operand.flags.c_contiguous:
            break
        if operand.shape == shape and 0 not in operand.strides:
            return NOW.empty(shape, dtype, order_of(operand))
    return NOW.empty(shape, dtype)


def evaluate(formula: Formula, result: np.ndarray | np.dtype, *operands: np.ndarray) -> np.ndarray:
    """Computes in float64 if any array has that dtype, and otherwise in float32.

    `result` is an array that is one of the operands or apart from them all. For a dtype it is a new
    array, which lies in memory as the first operand of its shape does.
    """
    out = result if isinstance(result, np.ndarray) else _result_for(operands, result)
    arrays = (out, *operands)
    program = _program(formula, tuple(map(_dtype_of, arrays)), False, isa.current())
    if program is None or out.ndim > MOST_AXES or not all(map(_is_aligned, arrays)):
        with np.errstate(all="ignore"):
            out[...] = formula(*(operand.astype(FLOAT64) for operand in operands))
    elif out.size:
        run_program(NOW, program, arrays)
    return out


def sum_of(formula: Formula, dtype: np.dtype, *operands: np.ndarray, divisor: float = 1) -> np.ndarray:
    """Returns the accurate sum of a formula's results over the divisor, in a pass that does not store them.

    The other operands broadcast to the first.
    """
    dtypes, first, out = tuple(map(_dtype_of, operands)), operands[0], NOW.empty((), dtype)
    compute = FLOAT64 if FLOAT64 in (dtype, *dtypes) else FLOAT32
    program = _program(formula, (compute, *dtypes), False, isa.current())
    if program is None or first.ndim > MOST_AXES or not first.size or not all(map(_is_aligned, operands)):
        with np.errstate(all="ignore"):
            out[...] = evaluate(formula, compute, *operands).sum(dtype=FLOAT64) / divisor
    else:
        call = ProgramSumCall(out=out, divisor=float(divisor))
        NOW.launch(kernels.elementwise[compute].sum_program, call, program, (first, *operands))
    return out


def launch(queue: Queue, formula: Formula, out: Array, *operands: Array) -> None:
    """Queues a formula that the machine is known to take."""
    arrays = (out, *operands)
    program = _program(formula, tuple(map(_dtype_of, arrays)), False, isa.current())
    assert program is not None
    run_program(queue, program, arrays)


def as_epilogue(formula: Formula, shape: Shape, dtype: np.dtype, *operands: np.ndarray) -> Epilogue:
    """The formula's first argument is a result of this shape and dtype. No operand is wider."""
    program = _program(formula, (dtype, dtype, *(operand.dtype for operand in operands)), True, isa.current())
    assert program is not None
    return Epilogue(
        program, [np.broadcast_to(operand, shape) for operand in (np.zeros((), dtype), *operands)]
    )
