"""Patterns over a graph, written like the arithmetic that they find. ``a | b`` tries `a` first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.ir import Node, Value

_SKETCHED_INPUTS = 4
_NUMBER = "a number"


class Sketch(NamedTuple):
    """So little of a node that most are alike, yet enough to rule out most patterns."""

    name: str  # of its operator
    is_term: bool = True
    commutes: bool = True
    inputs: tuple[str, ...] = ()  # the names of the first few


def sketch_of(node: Node) -> tuple[str, bool, bool, tuple[str, ...]]:
    """As a plain tuple, which is quicker to make."""
    operator, inputs = node.operator, []
    for one in node.inputs[:_SKETCHED_INPUTS]:
        if one and one.node:
            inputs.append(one.node.operator.name)
        else:
            inputs.append(_NUMBER if one and one.data is not None and one.data.size == 1 else "")
    return operator.name, bool(operator.term), operator.commutes, tuple(inputs)


@dataclass(slots=True)
class Bindings:
    named: dict[str, Value]
    inside: tuple[Value, ...]  # the results of the nodes that were matched


class Pattern:
    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError

    def may_match(self, sketch: Sketch) -> bool:
        return True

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


@dataclass(frozen=True, eq=False)
class Capture(Pattern):
    """Any value, or any that matches `pattern`. A name stands for the same value wherever it appears."""

    name: str
    pattern: Pattern | None = None

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        if so_far.named.get(self.name, value) is value:
            for found in self.pattern.matches(value, so_far) if self.pattern else [so_far]:
                yield Bindings({**found.named, self.name: value}, found.inside)

    def may_match(self, sketch: Sketch) -> bool:
        return not self.pattern or self.pattern.may_match(sketch)


@dataclass(frozen=True, eq=False)
class _Either(Pattern):
    choices: tuple[Pattern, ...]

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        for choice in self.choices:
            yield from choice.matches(value, so_far)

    def may_match(self, sketch: Sketch) -> bool:
        return any(choice.may_match(sketch) for choice in self.choices)


@dataclass(frozen=True, eq=False)
class _Number(Pattern):
    number: float

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        if is_near(value, self.number):
            yield so_far

    def may_match(self, sketch: Sketch) -> bool:
        return sketch.name == _NUMBER


@dataclass(frozen=True, eq=False)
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

    def may_match(self, sketch: Sketch) -> bool:
        return sketch.name in self.names and any(
            all(one.may_match(Sketch(name)) for one, name in zip(self.operands, inputs))
            for inputs in (sketch.inputs, sketch.inputs[::-1])[: 1 + sketch.commutes]
        )


class _Elementwise(Pattern):
    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        if value.node and value.node.operator.term:
            yield Bindings(so_far.named, (*so_far.inside, value))

    def may_match(self, sketch: Sketch) -> bool:
        return sketch.is_term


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
