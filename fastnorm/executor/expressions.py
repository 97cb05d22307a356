"""Compiles Lengths and guards into the instructions that arena.pxd evaluates."""

from collections.abc import Hashable, Iterable
from functools import partial, reduce

import numpy as np

from fastnorm.arrays.lengths import Length, Polynomial, Scope
from fastnorm.executor._runner import OPERATIONS


class Expressions:
    """Every number has a register, which is worked out once however often it is used."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.initial_values: list[int] = []  # of the registers
        self.symbols: list[tuple[int, int, int, bool]] = []  # each is a Symbol of _runner.pyx
        self.instructions: list[tuple[int, int, int, int]] = []  # each is an Instruction of arena.pxd
        self._known: dict[Hashable, int] = {}

    def register(self, number: int) -> int:
        if type(number) is Length:
            return self._polynomial(number.frozen())
        found = self._known.get(number)
        if found is None:
            if not -(2**63) <= number < 2**63:
                raise MemoryError(f"cannot allocate an array of {number} bytes")
            found = self._known[number] = self._new_register(number)
        return found

    def registers(self, numbers: Iterable[int]) -> list[int]:
        """Most of a plan's numbers are ints that have been met before."""
        known = self._known
        return [(type(number) is int and known.get(number)) or self.register(number) for number in numbers]

    def _new_register(self, value: int = 0) -> int:
        self.initial_values.append(value)
        return len(self.initial_values) - 1

    def _instruction(self, operation: str, a: int, b: int) -> int:
        if (result := self._known.get((operation, a, b))) is None:
            result = self._known[operation, a, b] = self._new_register()
            self.instructions.append((OPERATIONS[operation], result, a, b))
        return result

    def _atom(self, number: int) -> int:
        atom = self._scope.atoms[number]
        if atom.kind == "quotient":
            return self._instruction(atom.kind, *map(self._polynomial, atom.operands))
        if atom.kind == "scaled":
            length, scale = atom.operands
            scale_bits = int(np.float64(scale).view(np.int64))
            return self._instruction(atom.kind, self._polynomial(length), self.register(scale_bits))
        if (key := (atom.kind, number)) not in self._known:
            self._known[key] = self._new_register()
            self.symbols.append((self._known[key], *atom.operands, atom.kind == "element"))
        return self._known[key]

    def _term(self, product: tuple[int, ...], coefficient: int) -> int:
        factors = list(map(self._atom, product))
        if coefficient != 1 or not product:
            factors.append(self.register(coefficient))
        result = self._known[product, coefficient] = reduce(partial(self._instruction, "*"), factors)
        return result

    def _polynomial(self, terms: Polynomial) -> int:
        """The offsets in a concatenation are long sums, each of which continues the one before."""
        known = self._known
        if (total := known.get(terms)) is None:
            total = known.get(terms[:-1]) if len(terms) > 1 else None
            for term in terms if total is None else terms[-1:]:
                value = known[term] if term in known else self._term(*term)
                total = value if total is None else self._instruction("+", total, value)
            total = known[terms] = self.register(0) if total is None else total
        return total

    def add_guards(self) -> None:
        for relation, terms in self._scope.guards:
            if relation == ">=":
                # Models compare lengths with int64's ends. A smaller margin only makes the guard stricter.
                terms = tuple((atoms, factor if atoms else min(factor, 1 << 62)) for atoms, factor in terms)
            elif ((), 1 << 63) in terms:
                # A comparison with the lowest int64 adds a number that int64 holds only in two halves.
                terms = (*(term for term in terms if term[0]), ((), 1 << 62), ((), 1 << 62))
            register = self._polynomial(terms)
            self.instructions.append((OPERATIONS[relation], register, register, register))
