# cython: boundscheck=True, wraparound=True, cdivision=False
"""Lengths that are not known until a model runs, as polynomials over its free lengths.

A Length goes wherever an int does. Where its value decides something (a comparison, ``int()``), the
answer is that of the call at hand, and a guard records that the plan holds only while it stays so.
"""

import math
from collections import namedtuple
from numbers import Integral

import numpy as np

cimport cython

from fastnorm.arrays.polynomials cimport (
    constant, degree, equation, evaluated, exact_quotient, frozen, is_constant, plus, times)

LONGEST = 2**31 - 1

cdef enum:
    # Multiplying out grows exponentially, so a product past these takes one factor at its value.
    MOST_TERMS = 4096
    HIGHEST_DEGREE = 32

cdef enum Operation:
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, LESS, AT_MOST, EQUAL, OPERATION_COUNT

# The methods of float that do the same operations.
cdef list METHODS = "__add__ __sub__ __mul__ __floordiv__ __mod__ __lt__ __le__ __eq__".split()
cdef object ndarray = np.ndarray, dtype_class = np.dtype

# A polynomial is a tuple of terms: each is a product of atoms, with its coefficient.
Polynomial = tuple[tuple[tuple[int, ...], int], ...]
# An atom is an input's "axis" or "element", a "quotient", or a length "scaled" by a float32.
Atom = namedtuple("Atom", "kind operands low high")


cdef in_int64(number):
    return max(-9223372036854775807 - 1, min(number, 9223372036854775807))


cdef float32_floor(length, scale):
    return math.floor(np.float32(length) * np.float32(scale))


# These parts are included, since a module of their own would lengthen the build and each import.
include "scope.pxi"
include "trees.pxi"


@cython.final
cdef class Length:
    cdef readonly Scope scope
    cdef dict terms
    cdef tuple key
    cdef Py_ssize_t number  # among its scope's
    # NumPy's scalars then leave their arithmetic with it to us.
    __array_priority__ = 100

    def __init__(self):
        raise TypeError("only a Scope makes a Length")

    cdef apply(self, Operation operation, operand, bint reflected):
        cdef Scope scope = self.scope
        cdef bint is_length = type(operand) is Length
        if not is_length and type(operand) is not int:
            if isinstance(operand, float):
                a, b = (float(operand), float(self)) if reflected else (float(self), operand)
                return getattr(a, METHODS[<int>operation])(b)
            if operand is None or not isinstance(operand, Integral):
                return NotImplemented
            operand = int(operand)
        code = 8 * (OPERATION_COUNT * self.number + operation) + 4 * reflected + 2 * scope.is_cautious
        key = code + is_length, operand
        if is_length and (<Length>operand).scope is scope:
            key = code + 1, (<Length>operand).number
        found = scope.answers.get(key)
        if found is None:
            terms = (<Length>operand).terms if is_length else constant(operand)
            a, b = (terms, self.terms) if reflected else (self.terms, terms)
            found = scope.compute(operation, a, b)
            scope.answers[key] = found
        return found

    def __add__(self, operand):
        return self.apply(ADD, operand, False)

    def __radd__(self, operand):
        return self.apply(ADD, operand, False)

    def __sub__(self, operand):
        return self.apply(SUBTRACT, operand, False)

    def __rsub__(self, operand):
        return self.apply(SUBTRACT, operand, True)

    def __mul__(self, operand):
        return self.apply(MULTIPLY, operand, False)

    def __rmul__(self, operand):
        return self.apply(MULTIPLY, operand, True)

    def __floordiv__(self, operand):
        return self.apply(DIVIDE, operand, False)

    def __rfloordiv__(self, operand):
        return self.apply(DIVIDE, operand, True)

    def __mod__(self, operand):
        return self.apply(MODULO, operand, False)

    def __rmod__(self, operand):
        return self.apply(MODULO, operand, True)

    def __lt__(self, operand):
        return self.apply(LESS, operand, False)

    def __le__(self, operand):
        return self.apply(AT_MOST, operand, False)

    def __gt__(self, operand):
        return self.apply(LESS, operand, True)

    def __ge__(self, operand):
        return self.apply(AT_MOST, operand, True)

    def __eq__(self, operand):
        if type(operand) is Length and (self is operand or (<Length>operand).scope is not self.scope):
            return self is operand
        return self.apply(EQUAL, operand, False)

    def frozen(self):
        return self.key

    def __neg__(self):
        return 0 - self

    def __abs__(self):
        return -self if self < 0 else self

    def __divmod__(self, operand):
        return self // operand, self % operand

    def __truediv__(self, operand):
        return int(self) / operand

    def __rtruediv__(self, operand):
        return operand / int(self)

    def __pow__(self, operand, _):
        return int(self) ** operand

    def __bool__(self):
        return not self.scope.is_zero(self.terms, True)

    def __hash__(self):
        return hash((self.scope, self.key))

    def __index__(self):
        """Return the value in the call at hand. The plan is then for this value alone."""
        value = self.scope.hint(self.terms)
        same(self, value)
        return value

    def __float__(self):
        return float(int(self))

    def __array__(self, dtype=None, copy=None):
        return np.array(int(self), dtype)

    def __repr__(self):
        return str(self.scope.hint(self.terms))


def is_free(*lengths):
    for length in lengths:
        if type(length) is Length:
            return True
    return False


def is_modest(length):
    """Whether further arithmetic on it, and binding it, are cheap."""
    if type(length) is not Length:
        return True
    return len((<Length>length).terms) <= 32 and degree((<Length>length).terms) <= 8


cpdef bint same(a, b) except -1:
    """Return ``a == b`` for the call at hand, even in a cautious scope."""
    return a is b or not a - b


def nominal(length):
    """Return a typical value, for choices that only affect speed. It does not follow the call at hand."""
    return (<Length>length).scope.nominal((<Length>length).terms) if type(length) is Length else length


def scaled(length, scale):
    """Return the floor of the product in float32, which is how resizing by a scale counts."""
    if type(length) is not Length:
        return float32_floor(length, scale)
    above, below = (<object>float(scale)).as_integer_ratio()
    if above <= 64 and length <= 1 << 18:  # then the product is exact
        return length * above // below
    cdef Length free = length
    return free.scope.length(free.scope.scaled(free.terms, scale))
