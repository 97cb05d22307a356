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

cdef enum Question:
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, LESS, AT_MOST, EQUAL, QUESTIONS

# Of the same with floats.
cdef list METHODS = "__add__ __sub__ __mul__ __floordiv__ __mod__ __lt__ __le__ __eq__".split()
cdef object ndarray = np.ndarray, dtype_class = np.dtype

# What is no polynomial. Its kind is "axis" or "element", of an input; "quotient"; or "scaled", by a float32.
Atom = namedtuple("Atom", "kind operands low high")


cdef in_int64(number):
    return max(-9223372036854775807 - 1, min(number, 9223372036854775807))


cdef float32_floor(length, scale):
    return math.floor(np.float32(length) * np.float32(scale))


@cython.final
cdef class _Caution:
    cdef Scope scope
    cdef bint before

    def __enter__(self):
        self.before, self.scope.is_cautious = self.scope.is_cautious, True

    def __exit__(self, *_):
        self.scope.is_cautious = self.before


@cython.final
cdef class Scope:
    """The atoms of one plan, their values in the call at hand, and the guards."""

    cdef readonly list atoms, hints
    cdef readonly dict guards  # each polynomial is "==", "!=" or ">=" zero
    cdef list nominals
    cdef dict numbers, replaced
    # What a replacement must be carried into: polynomials that are zero but replace no atom, and
    # the result of each division and scaling by its kind and operands.
    cdef dict zeros, results
    cdef bint is_cautious
    # A model's layers ask the same of the same few lengths, many times. Answers hold until more is learnt.
    cdef dict lengths, answers
    cdef Py_ssize_t lengths_made

    def __init__(self):
        self.atoms, self.hints, self.nominals = [], [], []
        self.guards, self.numbers, self.replaced, self.zeros, self.results = {}, {}, {}, {}, {}
        self.forget()

    def forget(self):
        """Free what only saves time."""
        self.lengths, self.answers = {}, {}

    def cautious(self):
        """Within it, lengths are equal only if they always are. An optimization then costs no guard."""
        cdef _Caution caution = _Caution.__new__(_Caution)
        caution.scope = self
        return caution

    def symbol(self, kind, place, hint, nominal):
        """An axis or an element of an input. `place` numbers the two. An axis is never empty."""
        low = 1 if kind == "axis" else -LONGEST
        terms = self.atom(kind, place, hint, nominal, low, LONGEST)
        if low <= hint <= LONGEST:
            self.guards[">=", frozen(plus(terms, constant(low), -1))] = None
            self.guards[">=", frozen(plus(constant(LONGEST), terms, -1))] = None
            return self.length(terms)
        self.guards["==", frozen(plus(terms, constant(hint), -1))] = None
        return hint

    def at(self, arrays):
        """A copy for another call, whose inputs must pass the guards."""
        cdef Scope scope = Scope()
        scope.atoms, scope.nominals = self.atoms.copy(), self.nominals.copy()
        scope.numbers, scope.replaced = self.numbers.copy(), self.replaced.copy()
        scope.zeros, scope.results, scope.guards = self.zeros.copy(), self.results.copy(), self.guards.copy()
        for kind, (a, b), _, _ in self.atoms:
            if kind in ("axis", "element"):
                scope.hints.append(arrays[a].shape[b] if kind == "axis" else arrays[a].item(b))
            elif kind == "quotient":
                scope.hints.append(scope.hint(dict(a)) // (scope.hint(dict(b)) or 1))
            else:
                scope.hints.append(float32_floor(scope.hint(dict(a)), b))
        return scope

    def adopted(self, Length length not None):
        """The same length of the scope that this one is a copy of."""
        return self.length(length.terms)

    def value(self, length):
        return self.hint((<Length>length).terms) if type(length) is Length else length

    cdef dict atom(self, kind, operands, hint, nominal, low, high):
        number = self.numbers.setdefault((kind, operands), len(self.atoms))
        if number == len(self.atoms):
            # A routine refuses numbers past int64, and nested atoms would square these again and again.
            self.atoms.append(Atom(kind, operands, in_int64(low), in_int64(high)))
            self.nominals.append(in_int64(nominal))
            self.hints.append(hint)
        return {(number,): 1}

    cdef bint is_stale(self, dict terms) except -1:
        for product in terms if self.replaced else ():
            for atom in <tuple>product:
                if atom in self.replaced:
                    return True
        return False

    cdef dict simplified(self, dict terms):
        while self.is_stale(terms):
            total = {}
            for product, factor in terms.items():
                term = {(): factor}
                for atom in product:
                    term = times(term, self.replaced.get(atom, {(atom,): 1}))
                total = plus(total, term, 1)
            terms = total
        return terms

    cdef length(self, dict terms):
        terms = self.simplified(terms)
        if is_constant(terms):
            return terms.get((), 0)
        key = frozen(terms)
        cdef Length found = self.lengths.get(key)
        if found is None:
            self.lengths[key] = found = Length.__new__(Length)
            found.scope, found.terms, found.key, found.number = self, terms, key, self.lengths_made
            self.lengths_made += 1
        return found

    cpdef hint(self, dict terms):
        return evaluated(terms, self.hints)

    cdef nominal(self, dict terms):
        return evaluated(self.simplified(terms), self.nominals)

    cdef tuple bounds(self, dict terms):
        low = high = <object>0
        for product, least in terms.items():
            most = least
            for atom in <tuple>product:
                _, _, a, b = self.atoms[atom]
                w, x, y, z = least * a, least * b, most * a, most * b
                least, most = min(w, x, y, z), max(w, x, y, z)
            low, high = low + least, high + most
        return low, high

    cdef bint is_zero(self, dict terms, bint insists) except -1:
        terms = self.simplified(terms)
        if is_constant(terms):
            return not terms
        if self.zeros and equation(terms) in self.zeros:
            return True
        if self.is_cautious and not insists:
            return False
        low, high = self.bounds(terms)
        if not low <= 0 <= high:
            return False
        holds = not self.hint(terms)
        self.guards["==" if holds else "!=", equation(terms)] = None
        if holds:
            self.learn(terms)
        return holds

    cdef learn(self, dict zero):
        """Replace an atom by earlier ones where it can, and go on with all that follows from that."""
        waiting = [zero]
        self.answers.clear()
        while waiting:
            terms = self.simplified(waiting.pop())
            if is_constant(terms):
                continue
            last = max([atom for product in terms for atom in product])
            factor = terms.get((last,), 0)
            if not abs(factor) == 1 == sum([last in product for product in terms]):
                self.zeros[equation(terms)] = None
                continue
            self.replaced[last] = plus({(last,): 1}, terms, -factor)
            for known in [one for one in self.zeros if self.is_stale(dict(one))]:
                del self.zeros[known]
                waiting.append(dict(known))
            for kind, a, b in list(self.results):
                if self.is_stale(dict(a)) or (kind == "quotient" and self.is_stale(dict(b))):
                    before = self.results.pop((kind, a, b))
                    now = self.quotient(dict(a), dict(b)) if kind == "quotient" else self.scaled(dict(a), b)
                    waiting.append(plus(now, before, -1))

    cdef bint is_negative(self, dict terms) except -1:
        terms = self.simplified(terms)
        low, high = self.bounds(terms)
        if low >= 0 or high < 0:
            return high < 0
        holds = self.hint(terms) < 0
        self.guards[">=", frozen(plus({(): -1}, terms, -1) if holds else terms)] = None
        return holds

    cdef dict product(self, dict a, dict b):
        if (len(a) * len(b) > MOST_TERMS or degree(a) + degree(b) > HIGHEST_DEGREE) and not is_constant(a):
            value = constant(self.hint(b))
            self.is_zero(plus(b, value, -1), True)
            b = value
        return times(a, b)

    cdef dict quotient(self, dict a, dict b):
        a, b = self.simplified(a), self.simplified(b)
        if self.is_zero(b, True):
            raise ZeroDivisionError("a length is divided by zero")
        result = exact_quotient(a, b)
        if result is None:
            result = self.results["quotient", frozen(a), frozen(b)] = self.floor(a, b)
        return result

    cdef dict floor(self, dict a, dict b):
        if not is_constant(b):
            reach = max(map(abs, self.bounds(a)))
            low = 0 if min(self.bounds(a)[0], self.bounds(b)[0]) >= 0 else -reach
            return self.quotient_atom(a, b, low, reach)
        divisor = b[()]
        if divisor < 0:
            a, divisor = plus({}, a, -1), -divisor
        whole = {
            key: one // divisor for key, one in a.items() if not (key and one % divisor) and one // divisor
        }
        rest = plus(a, whole, -divisor)
        if is_constant(rest):
            return whole
        common = math.gcd(divisor, *[one for key, one in rest.items() if key])
        rest, divisor = {key: one // common for key, one in rest.items() if one // common}, divisor // common
        first, *others = [key for key in rest if key]
        inner = self.atoms[first[0]]
        if not others and len(first) == 1 == rest[first] and inner.kind == "quotient":
            # (x // m + k) // n is (x + k m) // (m n), so that all spellings of two halvings agree.
            above, below = map(dict, inner.operands)
            if is_constant(below):
                merged = self.quotient(plus(above, below, rest.get((), 0)), {(): below[()] * divisor})
                return plus(whole, merged, 1)
        low, high = self.bounds(rest)
        return plus(whole, self.quotient_atom(rest, {(): divisor}, low // divisor, high // divisor), 1)

    cdef dict quotient_atom(self, dict a, dict b, low, high):
        hint, nominal = self.hint(a) // self.hint(b), self.nominal(a) // (self.nominal(b) or 1)
        return self.atom("quotient", (frozen(a), frozen(b)), hint, nominal, low, high)

    cdef dict scaled(self, dict terms, scale):
        terms = self.simplified(terms)
        value = float32_floor(self.hint(terms), scale)
        if is_constant(terms):
            return constant(value)
        nominal = float32_floor(in_int64(self.nominal(terms)), scale)
        high = math.ceil(2 * scale * in_int64(self.bounds(terms)[1]))
        result = self.atom("scaled", (frozen(terms), scale), value, nominal, 0, high)
        self.results["scaled", frozen(terms), scale] = result
        return result

    cdef work_out(self, Question question, dict a, dict b):
        if question == ADD:
            return self.length(plus(a, b, 1))
        if question == SUBTRACT:
            return self.length(plus(a, b, -1))
        if question == MULTIPLY:
            return self.length(self.product(a, b))
        if question == DIVIDE:
            return self.length(self.quotient(a, b))
        if question == MODULO:
            return self.length(plus(a, self.product(self.quotient(a, b), b), -1))
        if question == EQUAL:
            return self.is_zero(plus(a, b, -1), False)
        return self.is_negative(plus(plus(a, b, -1), constant(question == AT_MOST), -1))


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

    cdef answer(self, Question question, other, bint reflected):
        cdef Scope scope = self.scope
        cdef bint is_length = type(other) is Length
        if not is_length and type(other) is not int:
            if isinstance(other, float):
                a, b = (float(other), float(self)) if reflected else (float(self), other)
                return getattr(a, METHODS[<int>question])(b)
            if other is None or not isinstance(other, Integral):
                return NotImplemented
            other = int(other)
        asked = 8 * (QUESTIONS * self.number + question) + 4 * reflected + 2 * scope.is_cautious + is_length
        key = asked, other
        if is_length and (<Length>other).scope is scope:
            key = asked, (<Length>other).number
        found = scope.answers.get(key)
        if found is None:
            terms = (<Length>other).terms if is_length else constant(other)
            a, b = (terms, self.terms) if reflected else (self.terms, terms)
            found = scope.work_out(question, a, b)
            scope.answers[key] = found
        return found

    def __add__(self, other):
        return self.answer(ADD, other, False)

    def __radd__(self, other):
        return self.answer(ADD, other, False)

    def __sub__(self, other):
        return self.answer(SUBTRACT, other, False)

    def __rsub__(self, other):
        return self.answer(SUBTRACT, other, True)

    def __mul__(self, other):
        return self.answer(MULTIPLY, other, False)

    def __rmul__(self, other):
        return self.answer(MULTIPLY, other, True)

    def __floordiv__(self, other):
        return self.answer(DIVIDE, other, False)

    def __rfloordiv__(self, other):
        return self.answer(DIVIDE, other, True)

    def __mod__(self, other):
        return self.answer(MODULO, other, False)

    def __rmod__(self, other):
        return self.answer(MODULO, other, True)

    def __lt__(self, other):
        return self.answer(LESS, other, False)

    def __le__(self, other):
        return self.answer(AT_MOST, other, False)

    def __gt__(self, other):
        return self.answer(LESS, other, True)

    def __ge__(self, other):
        return self.answer(AT_MOST, other, True)

    def __eq__(self, other):
        if type(other) is Length and (self is other or (<Length>other).scope is not self.scope):
            return self is other
        return self.answer(EQUAL, other, False)

    def frozen(self):
        return self.key

    def __neg__(self):
        return 0 - self

    def __abs__(self):
        return -self if self < 0 else self

    def __divmod__(self, other):
        return self // other, self % other

    def __truediv__(self, other):
        return int(self) / other

    def __rtruediv__(self, other):
        return other / int(self)

    def __pow__(self, other, _):
        return int(self) ** other

    def __bool__(self):
        return not self.scope.is_zero(self.terms, True)

    def __hash__(self):
        return hash((self.scope, self.key))

    def __index__(self):
        """The plan is then for this value alone."""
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


cdef bint holds_objects(tree) except -1:
    return type(tree) is ndarray and tree.dtype.kind == "O"


def map_lengths(function, tree):
    """Through dicts, lists, tuples, slices and arrays of objects."""
    kind = type(tree)
    if kind is Length:
        return function(tree)
    if kind is dict:
        return {key: map_lengths(function, one) for key, one in tree.items()}
    if kind is slice:
        return slice(*map_lengths(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, (tuple, list)):
        mapped = [one if type(one) is int else map_lengths(function, one) for one in tree]
        return tuple(mapped) if kind is tuple else getattr(kind, "_make", kind)(mapped)
    if holds_objects(tree):
        return as_objects(map_lengths(function, tree.ravel().tolist())).reshape(tree.shape)
    return tree


cdef gather_lengths(tree, list found):
    if type(tree) is Length:
        found.append(tree)
    elif isinstance(tree, (tuple, list)):
        for one in tree:
            gather_lengths(one, found)
    elif type(tree) is dict:
        gather_lengths(list(tree.values()), found)
    elif type(tree) is slice:
        gather_lengths((tree.start, tree.stop, tree.step), found)
    elif holds_objects(tree):
        gather_lengths(tree.ravel().tolist(), found)


def lengths_in(tree):
    """In the order of `map_lengths`."""
    found = []
    gather_lengths(tree, found)
    return found


cpdef key_of(tree):
    """Equal for what is spelt alike. To compare two takes no guard, and tells 1 from 1.0 and True."""
    kind = type(tree)
    if kind is int or kind is str or tree is None:
        return tree
    if kind is Length:
        return kind, (<Length>tree).key
    if kind is dict:
        return kind, tuple(tree), key_of(list(tree.values()))
    if kind is slice:
        return kind, key_of(tree.start), key_of(tree.stop), key_of(tree.step)
    if isinstance(tree, (tuple, list)):
        return kind, tuple([key_of(one) for one in tree])
    if holds_objects(tree):
        return kind, key_of(tree.tolist())
    return kind, tree if kind is bool or isinstance(tree, dtype_class) else repr(tree)


def as_objects(lengths):
    """``np.array`` would ask each for its value."""
    return np.fromiter(lengths, object, len(lengths))


cpdef bint same(a, b) except -1:
    """``a == b`` for the call at hand, even in a cautious scope."""
    return a is b or not a - b


def nominal(length):
    """A typical value, to choose between ways that are all right. It does not follow the call at hand."""
    return (<Length>length).scope.nominal((<Length>length).terms) if type(length) is Length else length


def scaled(length, scale):
    """The floor of the product in float32, which is how resizing by a scale counts."""
    if type(length) is not Length:
        return float32_floor(length, scale)
    above, below = (<object>float(scale)).as_integer_ratio()
    if above <= 64 and length <= 1 << 18:  # then the product is exact
        return length * above // below
    cdef Length free = length
    return free.scope.length(free.scope.scaled(free.terms, scale))
