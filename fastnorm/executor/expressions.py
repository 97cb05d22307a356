"""Turns Lengths and guards into the rows of arithmetic that arena.pxd evaluates."""

from typing import Any

import numpy as np

from fastnorm.arrays.lengths import Length, Scope
from fastnorm.executor._runner import OPERATIONS

# Each product of atoms, and its coefficient.
Frozen = tuple[tuple[tuple[int, ...], int], ...]


def table(rows: Any, width: int) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, width)


class Tape:
    """Every number has a register, which is worked out once however often it is used."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.values: list[int] = []
        self.symbols: list[tuple[int, int, int, bool]] = []
        self.rows: list[tuple[int, int, int, int]] = []
        self._known: dict[Any, int] = {}

    def register(self, number: Any) -> int:
        if type(number) is Length:
            return self._polynomial(number.frozen())
        found = self._known.get(number)
        if found is None:
            if not -(2**63) <= number < 2**63:
                raise MemoryError(f"cannot allocate an array of {number} bytes")
            found = self._known[number] = self._new(number)
        return found

    def _new(self, value: int = 0) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _row(self, operation: str, a: int, b: int) -> int:
        if (operation, a, b) not in self._known:
            result = self._known[operation, a, b] = self._new()
            self.rows.append((OPERATIONS[operation], result, a, b))
        return self._known[operation, a, b]

    def _atom(self, number: int) -> int:
        kind, (a, b), *_ = self._scope.atoms[number]
        if kind == "quotient":
            return self._row(kind, self._polynomial(a), self._polynomial(b))
        if kind == "scaled":
            return self._row(kind, self._polynomial(a), self.register(int(np.float64(b).view(np.int64))))
        if (kind, number) not in self._known:
            self._known[kind, number] = self._new()
            self.symbols.append((self._known[kind, number], a, b, kind == "element"))
        return self._known[kind, number]

    def _polynomial(self, terms: Frozen) -> int:
        if terms not in self._known:
            total = None
            for product, factor in terms:
                factors = [*map(self._atom, product), *[self.register(factor)] * (factor != 1 or not product)]
                term = factors[0]
                for other in factors[1:]:
                    term = self._row("*", term, other)
                total = term if total is None else self._row("+", total, term)
            self._known[terms] = self.register(0) if total is None else total
        return self._known[terms]

    def add_guards(self) -> None:
        for relation, terms in self._scope.guards:
            if relation == ">=":
                # Models compare lengths with int64's ends. A smaller margin only makes the guard stricter.
                terms = tuple((product, one if product else min(one, 1 << 62)) for product, one in terms)
            elif ((), 1 << 63) in terms:
                # A comparison with the lowest int64 adds a number that int64 holds only in two halves.
                terms = (*(term for term in terms if term[0]), ((), 1 << 62), ((), 1 << 62))
            register = self._polynomial(terms)
            self.rows.append((OPERATIONS[relation], register, register, register))
