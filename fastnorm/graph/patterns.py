"""Patterns over a graph, written like the arithmetic that they find. ``a | b`` tries `a` first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.ir import Value


class Bindings(NamedTuple):
    named: dict[str, Value]
    inside: tuple[Value, ...]  # the results of the nodes that were matched


class Pattern:
    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError

    def roots(self) -> frozenset[str]:
        """The operators that can make a value that matches."""
        return frozenset()

    def named(self, name: str) -> Pattern:
        return Capture(name, self)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either((*getattr(self, "choices", [self]), other))

    def __add__(self, other: Pattern | float) -> Pattern:
        return op("add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return op("subtract", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return op("multiply", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return op("divide", self, other)

    def __pow__(self, other: float) -> Pattern:
        return op("power", self, other)


@dataclass(frozen=True)
class Capture(Pattern):
    """Any value, or any that matches `pattern`. A name stands for the same value wherever it appears."""

    name: str
    pattern: Pattern | None = None

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        if so_far.named.get(self.name, value) is value:
            for found in self.pattern.matches(value, so_far) if self.pattern else [so_far]:
                yield Bindings({**found.named, self.name: value}, found.inside)

    def roots(self) -> frozenset[str]:
        return self.pattern.roots() if self.pattern else frozenset()


@dataclass(frozen=True)
class _Either(Pattern):
    choices: tuple[Pattern, ...]

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        for choice in self.choices:
            yield from choice.matches(value, so_far)

    def roots(self) -> frozenset[str]:
        return frozenset().union(*(choice.roots() for choice in self.choices))


@dataclass(frozen=True)
class _Number(Pattern):
    number: float

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        if is_near(value, self.number):
            yield so_far


@dataclass(frozen=True)
class _Op(Pattern):
    names: frozenset[str]
    operands: tuple[Pattern, ...]

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        node = value.node
        if node and node.operator.name in self.names and node.results[0] is value:
            so_far = Bindings(so_far.named, (*so_far.inside, value))
            yield from _each(self.operands, node.inputs, so_far)
            if node.operator.commutes:
                yield from _each(self.operands, node.inputs[::-1], so_far)

    def roots(self) -> frozenset[str]:
        return self.names


class _Elementwise(Pattern):
    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        if value.node and value.node.operator.term:
            yield Bindings(so_far.named, (*so_far.inside, value))

    def roots(self) -> frozenset[str]:
        return frozenset([ANY_TERM])


ANY_TERM = "any elementwise operator"
ELEMENTWISE = _Elementwise()


def _each(patterns: Sequence[Pattern], values: Sequence[Value], so_far: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield so_far
        return
    for found in patterns[0].matches(values[0], so_far) if values else ():
        yield from _each(patterns[1:], values[1:], found)


def op(names: str, *operands: Pattern | float) -> Pattern:
    """The first result of any of the named operators, whose first inputs match `operands`."""
    return _Op(
        frozenset(names.split()), tuple(one if isinstance(one, Pattern) else _Number(one) for one in operands)
    )


def scalar(value: Value) -> float | None:
    """The number, if the value is a constant with one element."""
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def is_near(value: Value, number: float) -> bool:
    """Whether the value is this number, but for rounding. Whole numbers and halves must be exact."""
    found = scalar(value)
    if found is None or not is_float(value.dtype) or (2 * number).is_integer():
        return found == number
    return abs(found - number) <= 2 * abs(float(np.spacing(np.array(number, value.dtype))))


def reshaped(pattern: Pattern) -> Pattern:
    return pattern | op("reshape", pattern)


def scaled(pattern: Pattern, factor: float) -> Pattern:
    return pattern * factor | pattern / (1 / factor)


def squared(pattern: Pattern) -> Pattern:
    return op("square", pattern) | pattern**2.0 | pattern * pattern


def reciprocal(pattern: Pattern) -> Pattern:
    return op("reciprocal", pattern) | op("divide", 1.0, pattern) | pattern**-1.0
