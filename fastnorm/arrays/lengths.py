"""Lengths that are not known until a model runs, as polynomials over its free lengths.

A Length goes wherever an int does. Where its value decides something (a comparison, ``int()``), the
answer is that of the call at hand, and a guard records that the plan holds only while it stays so.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.polynomials import (
    Frozen,
    Terms,
    degree,
    equation,
    evaluated,
    exact_quotient,
    frozen,
    plus,
    times,
)

LONGEST = 2**31 - 1
# Multiplying out grows exponentially, so a product past these takes one factor at its value.
_MOST_TERMS, _HIGHEST_DEGREE = 4096, 32


class Atom(NamedTuple):
    """What is no polynomial: a length or an element of an input, a quotient, or a length times a float32."""

    kind: str  # "axis", "element", "quotient" or "scaled"
    operands: tuple[Any, Any]
    nominal: int
    low: int
    high: int


def _in_int64(number: int) -> int:
    return max(-(2**63), min(number, 2**63 - 1))


def _float32_floor(length: int, scale: float) -> int:
    return math.floor(np.float32(length) * np.float32(scale))


class Scope:
    """The atoms of one plan, their values in the call at hand, and the guards."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.hints: list[int] = []
        self.guards: dict[tuple[str, Frozen], None] = {}  # each polynomial is "==", "!=" or ">=" zero
        self._numbers: dict[tuple[str, Any], int] = {}
        self._replaced: dict[int, Terms] = {}
        # What a replacement must be carried into: polynomials that are zero but replace no atom, and
        # the result of each division and scaling by its kind and operands.
        self._zeros: dict[Frozen, None] = {}
        self._results: dict[tuple[str, Frozen, Any], Terms] = {}
        self.is_cautious = False
        self.answers: dict[Hashable, Any] = {}  # of arithmetic and comparisons, until more is learnt

    @contextmanager
    def cautious(self) -> Iterator[None]:
        """Within it, lengths are equal only if they always are. An optimization then costs no guard."""
        before, self.is_cautious = self.is_cautious, True
        try:
            yield
        finally:
            self.is_cautious = before

    def symbol(self, kind: str, place: tuple[int, int], hint: int, nominal: int) -> Any:
        """An axis or an element of an input. `place` numbers the two. An axis is never empty."""
        low = 1 if kind == "axis" else -LONGEST
        length = self.length(self._atom(Atom(kind, place, nominal, low, LONGEST), hint))
        terms: Terms = {(self._numbers[kind, place],): 1}
        if low <= hint <= LONGEST:
            self.guards[">=", frozen(plus(terms, {(): -low}))] = None
            self.guards[">=", frozen(plus({(): LONGEST}, terms, -1))] = None
            return length
        self.guards["==", frozen(plus(terms, {(): hint}, -1))] = None
        return hint

    def at(self, arrays: Sequence[np.ndarray]) -> Scope:
        """A copy for another call, whose inputs must pass the guards."""
        scope = Scope()
        scope.atoms, scope.guards = self.atoms.copy(), self.guards.copy()
        scope._numbers, scope._replaced = self._numbers.copy(), self._replaced.copy()
        scope._zeros, scope._results = self._zeros.copy(), self._results.copy()
        for kind, (a, b), *_ in self.atoms:
            if kind in ("axis", "element"):
                scope.hints.append(arrays[a].shape[b] if kind == "axis" else arrays[a].item(b))
            elif kind == "quotient":
                scope.hints.append(scope.hint(dict(a)) // (scope.hint(dict(b)) or 1))
            else:
                scope.hints.append(_float32_floor(scope.hint(dict(a)), b))
        return scope

    def adopted(self, length: Length) -> Any:
        """The same length of the scope that this one is a copy of."""
        return self.length(length.terms)

    def value(self, length: Any) -> int:
        return self.hint(length.terms) if type(length) is Length else length

    def _atom(self, atom: Atom, hint: int) -> Terms:
        number = self._numbers.setdefault(atom[:2], len(self.atoms))
        if number == len(self.atoms):
            # A routine refuses numbers past int64, and nested atoms would square these again and again.
            self.atoms.append(Atom(atom.kind, atom.operands, *map(_in_int64, atom[2:])))
            self.hints.append(hint)
        return {(number,): 1}

    def _is_stale(self, terms: Terms) -> bool:
        return not self._replaced.keys().isdisjoint(itertools.chain.from_iterable(terms))

    def _simplified(self, terms: Terms) -> Terms:
        if not self._replaced or not self._is_stale(terms):
            return terms
        total: Terms = {}
        for product, factor in terms.items():
            term: Terms = {(): factor}
            for atom in product:
                term = times(term, self._replaced.get(atom, {(atom,): 1}))
            total = plus(total, term)
        return self._simplified(total)

    def length(self, terms: Terms) -> Any:
        terms = self._simplified(terms)
        return Length(self, terms) if any(terms) else terms.get((), 0)

    def hint(self, terms: Terms) -> int:
        return evaluated(terms, self.hints.__getitem__)

    def nominal(self, terms: Terms) -> int:
        return evaluated(self._simplified(terms), lambda atom: self.atoms[atom].nominal)

    def _bounds(self, terms: Terms) -> tuple[int, int]:
        low, high = 0, 0
        for product, factor in terms.items():
            ends = [factor]
            for atom in map(self.atoms.__getitem__, product):
                ends = [end * other for end in (min(ends), max(ends)) for other in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def is_zero(self, terms: Terms, insists: bool = False) -> bool:
        terms = self._simplified(terms)
        if not any(terms):
            return not terms
        key = equation(terms)
        if key in self._zeros:
            return True
        if self.is_cautious and not insists:
            return False
        low, high = self._bounds(terms)
        if not low <= 0 <= high:
            return False
        holds = not self.hint(terms)
        self.guards["==" if holds else "!=", key] = None
        if holds:
            self._learn(terms)
        return holds

    def _learn(self, zero: Terms) -> None:
        """Replace an atom by earlier ones where it can, and go on with all that follows from that."""
        waiting = [zero]
        self.answers.clear()
        while waiting:
            terms = self._simplified(waiting.pop())
            if not any(terms):
                continue
            last = max(atom for product in terms for atom in product)
            if not abs(factor := terms.get((last,), 0)) == 1 == sum(last in product for product in terms):
                self._zeros[equation(terms)] = None
                continue
            self._replaced[last] = plus({(last,): 1}, terms, -factor)
            for known in [one for one in self._zeros if self._is_stale(dict(one))]:
                del self._zeros[known]
                waiting.append(dict(known))
            for kind, a, b in list(self._results):
                if self._is_stale(dict(a)) or (kind == "quotient" and self._is_stale(dict(b))):
                    before = self._results.pop((kind, a, b))
                    now = self.quotient(dict(a), dict(b)) if kind == "quotient" else self.scaled(dict(a), b)
                    waiting.append(plus(now, before, -1))

    def is_negative(self, terms: Terms) -> bool:
        terms = self._simplified(terms)
        low, high = self._bounds(terms)
        if low >= 0 or high < 0:
            return high < 0
        holds = self.hint(terms) < 0
        self.guards[">=", frozen(plus({(): -1}, terms, -1) if holds else terms)] = None
        return holds

    def product(self, a: Terms, b: Terms) -> Terms:
        is_large = len(a) * len(b) > _MOST_TERMS or degree(a) + degree(b) > _HIGHEST_DEGREE
        if is_large and any(a):
            value: Terms = {(): self.hint(b)}
            self.is_zero(plus(b, value, -1), insists=True)
            b = value
        return times(a, b)

    def quotient(self, a: Terms, b: Terms) -> Terms:
        a, b = self._simplified(a), self._simplified(b)
        if self.is_zero(b, insists=True):
            raise ZeroDivisionError("a length is divided by zero")
        if (exact := exact_quotient(a, b)) is not None:
            return exact
        result = self._results["quotient", frozen(a), frozen(b)] = self._floor(a, b)
        return result

    def _floor(self, a: Terms, b: Terms) -> Terms:
        if any(b):
            reach = max(map(abs, self._bounds(a)))
            low = 0 if min(self._bounds(a)[0], self._bounds(b)[0]) >= 0 else -reach
            return self._quotient_atom(a, b, low, reach)
        divisor = b[()]
        if divisor < 0:
            a, divisor = plus({}, a, -1), -divisor
        whole = {
            key: one // divisor for key, one in a.items() if not (key and one % divisor) and one // divisor
        }
        rest = plus(a, whole, -divisor)
        if not any(rest):
            return whole
        common = math.gcd(divisor, *(one for key, one in rest.items() if key))
        rest, divisor = {key: one // common for key, one in rest.items() if one // common}, divisor // common
        (first, *others) = (key for key in rest if key)
        inner = self.atoms[first[0]]
        if not others and len(first) == 1 == rest[first] and inner.kind == "quotient":
            # (x // m + k) // n is (x + k m) // (m n), so that all spellings of two halvings agree.
            above, below = map(dict, inner.operands)
            if not any(below):
                merged = self.quotient(plus(above, below, rest.get((), 0)), {(): below[()] * divisor})
                return plus(whole, merged)
        low, high = self._bounds(rest)
        return plus(whole, self._quotient_atom(rest, {(): divisor}, low // divisor, high // divisor))

    def _quotient_atom(self, a: Terms, b: Terms, low: int, high: int) -> Terms:
        atom = Atom("quotient", (frozen(a), frozen(b)), self.nominal(a) // (self.nominal(b) or 1), low, high)
        return self._atom(atom, self.hint(a) // self.hint(b))

    def scaled(self, terms: Terms, scale: float) -> Terms:
        terms = self._simplified(terms)
        value = _float32_floor(self.hint(terms), scale)
        if not any(terms):
            return {(): value} if value else {}
        nominal = _float32_floor(_in_int64(self.nominal(terms)), scale)
        high = math.ceil(2 * scale * _in_int64(self._bounds(terms)[1]))
        result = self._atom(Atom("scaled", (frozen(terms), scale), nominal, 0, high), value)
        self._results["scaled", frozen(terms), scale] = result
        return result


def _terms_of(value: Any) -> Terms | None:
    if type(value) is Length:
        return value.terms
    return ({(): int(value)} if value else {}) if type(value) is int or isinstance(value, Integral) else None


def _remembered(method: Callable[[Length, Any], Any]) -> Callable[..., Any]:
    """A model's layers ask the same of the same few lengths, many times."""

    def recall(self: Length, other: Any) -> Any:
        scope = self.scope
        if (kind := type(other)) is not int and kind is not Length:
            return method(self, other)
        key = method, scope.is_cautious, id(self), kind is int, other if kind is int else id(other)
        if (found := scope.answers.get(key)) is None:
            # It holds the operands, so that their ids stay theirs.
            found = scope.answers[key] = method(self, other), self, other
        return found[0]

    return recall


def _arithmetic(name: str, combine: Callable[[Scope, Terms, Terms], Terms]) -> tuple[Callable[..., Any], ...]:
    def method(self: Length, other: Any, reflected: bool = False) -> Any:
        if (terms := _terms_of(other)) is None:
            return (
                getattr(float(self), f"__{'r' * reflected}{name}__")(other)
                if isinstance(other, float)
                else NotImplemented
            )
        operands = (terms, self.terms) if reflected else (self.terms, terms)
        return self.scope.length(combine(self.scope, *operands))

    return _remembered(method), _remembered(lambda self, other: method(self, other, True))


def _ordering(name: str, sign: int, margin: int) -> Callable[..., Any]:
    def method(self: Length, other: Any) -> Any:
        if (terms := _terms_of(other)) is None:
            return getattr(float(self), name)(other) if isinstance(other, float) else NotImplemented
        return self.scope.is_negative(
            plus({(): -margin} if margin else {}, plus(self.terms, terms, -1), sign)
        )

    return _remembered(method)


class Length:
    __slots__ = ("scope", "terms")
    # NumPy's scalars then leave their arithmetic with it to us.
    __array_priority__ = 100

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope, self.terms = scope, terms

    __add__, __radd__ = _arithmetic("add", lambda _, a, b: plus(a, b))
    __sub__, __rsub__ = _arithmetic("sub", lambda _, a, b: plus(a, b, -1))
    __mul__, __rmul__ = _arithmetic("mul", Scope.product)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", Scope.quotient)
    __mod__, __rmod__ = _arithmetic(
        "mod", lambda scope, a, b: plus(a, scope.product(scope.quotient(a, b), b), -1)
    )
    __lt__, __le__ = _ordering("__lt__", 1, 0), _ordering("__le__", 1, 1)
    __gt__, __ge__ = _ordering("__gt__", -1, 0), _ordering("__ge__", -1, 1)

    def frozen(self) -> Frozen:
        return frozen(self.terms)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    @_remembered
    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if type(other) is Length and other.scope is not self.scope:
            return False
        if (terms := _terms_of(other)) is None:
            return int(self) == other if isinstance(other, float) else NotImplemented
        return self.terms == terms or self.scope.is_zero(plus(self.terms, terms, -1))

    def __bool__(self) -> bool:
        return not self.scope.is_zero(self.terms, insists=True)

    def __hash__(self) -> int:
        return hash((self.scope, frozenset(self.terms.items())))

    def __index__(self) -> int:
        """The plan is then for this value alone."""
        value = self.scope.hint(self.terms)
        same(self, value)
        return value

    def __float__(self) -> float:
        return float(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(int(self), dtype)

    def __repr__(self) -> str:
        return str(self.scope.hint(self.terms))


def is_free(*lengths: Any) -> bool:
    return Length in map(type, lengths)


def is_modest(length: Any) -> bool:
    """Whether further arithmetic on it, and binding it, are cheap."""
    return type(length) is not Length or (len(length.terms) <= 32 and degree(length.terms) <= 8)


def map_lengths(function: Callable[[Length], Any], tree: Any) -> Any:
    """Through dicts, lists, tuples, slices and arrays of objects."""
    kind = type(tree)
    if kind is Length:
        return function(tree)
    if kind is dict:
        return {key: map_lengths(function, one) for key, one in tree.items()}
    if kind is slice:
        return slice(*map_lengths(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, tuple | list):
        return getattr(kind, "_make", kind)([map_lengths(function, one) for one in tree])
    if kind is np.ndarray and tree.dtype == object:
        return as_objects(map_lengths(function, tree.ravel().tolist())).reshape(tree.shape)
    return tree


def lengths_in(tree: Any) -> list[Length]:
    found: list[Length] = []
    map_lengths(found.append, tree)
    return found


def as_objects(lengths: Sequence[Any]) -> np.ndarray:
    """``np.array`` would ask each for its value."""
    return np.fromiter(lengths, object, len(lengths))


def same(a: Any, b: Any) -> bool:
    """``a == b`` for the call at hand, even in a cautious scope."""
    difference = a - b
    return not difference


def nominal(length: Any) -> int:
    """A typical value, to choose between ways that are all right. It does not follow the call at hand."""
    return length.scope.nominal(length.terms) if type(length) is Length else length


def scaled(length: Any, scale: float) -> Any:
    """The floor of the product in float32, which is how resizing by a scale counts."""
    if type(length) is not Length:
        return _float32_floor(length, scale)
    above, below = float(scale).as_integer_ratio()
    if above <= 64 and length <= 1 << 18:  # then the product is exact
        return length * above // below
    return length.scope.length(length.scope.scaled(length.terms, scale))
