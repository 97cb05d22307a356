"""Patterns over a graph, written like the arithmetic that they find. ``a | b`` tries `a` first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.ir import Node, Value
from fastnorm.operators.base import Operator
from fastnorm.operators.elementwise import of_ufunc
from fastnorm.operators.shapes import RESHAPE

_SKETCHED_INPUTS = 4


class Leaf(Enum):
    """In a sketch, a Leaf stands for an input that no operator made."""

    NUMBER = auto()
    OTHER = auto()


_NUMBER, _OTHER = Leaf


class Sketch(NamedTuple):
    """A Sketch says so little of a node that most are alike, yet enough to rule out most patterns."""

    family: Operator | Leaf
    is_term: bool = True
    commutes: bool = True
    inputs: tuple[Operator | Leaf, ...] = ()  # what made the first few


SketchFields = tuple[Operator, bool, bool, tuple[Operator | Leaf, ...]]


def sketch_of(node: Node) -> SketchFields:
    """Return the node's Sketch as a plain tuple, which is quicker to make."""
    operator = node.operator
    inputs: list[Operator | Leaf] = []
    for value in node.inputs[:_SKETCHED_INPUTS]:
        if value and value.node:
            inputs.append(value.node.operator.family)
        else:
            inputs.append(_NUMBER if value and value.data is not None and value.data.size == 1 else _OTHER)
    return operator.family, bool(operator.term), operator.commutes, tuple(inputs)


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

    def __or__(self, alternative: Pattern) -> Pattern:
        return _Either((*getattr(self, "choices", [self]), alternative))

    def __add__(self, operand: Pattern | float) -> Pattern:
        return op(np.add, self, operand)

    def __sub__(self, operand: Pattern | float) -> Pattern:
        return op(np.subtract, self, operand)

    def __mul__(self, operand: Pattern | float) -> Pattern:
        return op(np.multiply, self, operand)

    def __truediv__(self, operand: Pattern | float) -> Pattern:
        return op(np.divide, self, operand)

    def __pow__(self, exponent: float) -> Pattern:
        return op(np.power, self, exponent)


@dataclass(frozen=True, eq=False)
class Capture(Pattern):
    """Names any value, or any that matches `pattern`. A name is the same value wherever it appears."""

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
        return sketch.family is _NUMBER


@dataclass(frozen=True, eq=False)
class _Op(Pattern):
    operators: frozenset[Operator]
    operands: tuple[Pattern, ...]

    def matches(self, value: Value, so_far: Bindings) -> Iterator[Bindings]:
        node = value.node
        if node and node.operator.family in self.operators and node.results[0] is value:
            so_far = Bindings(so_far.named, (*so_far.inside, value))
            yield from _each(self.operands, node.inputs, so_far)
            if node.operator.commutes:
                yield from _each(self.operands, node.inputs[::-1], so_far)

    def may_match(self, sketch: Sketch) -> bool:
        return sketch.family in self.operators and any(
            all(operand.may_match(Sketch(family)) for operand, family in zip(self.operands, inputs))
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


def op(operators: Operator | np.ufunc | Iterable[Operator | np.ufunc], *operands: Pattern | float) -> Pattern:
    """Match the first result of these operators or their variants, whose inputs start with `operands`."""
    choices = operators if isinstance(operators, Iterable) else [operators]
    return _Op(
        frozenset(of_ufunc(choice) if isinstance(choice, np.ufunc) else choice for choice in choices),
        tuple(operand if isinstance(operand, Pattern) else _Number(operand) for operand in operands),
    )


def scalar(value: Value) -> float | None:
    """Return the number, if the value is a constant with one element."""
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def is_near(value: Value, number: float) -> bool:
    """Return whether the value is this number, but for rounding. Whole numbers and halves must be exact."""
    found = scalar(value)
    if found is None or not is_float(value.dtype) or (2 * number).is_integer():
        return found == number
    if found == float(np.array(number, value.rounded_to)):
        return True
    return abs(found - number) <= 2 * abs(float(np.spacing(np.array(number, value.dtype))))


def reshaped(pattern: Pattern) -> Pattern:
    return pattern | op(RESHAPE, pattern)


def scaled(pattern: Pattern, factor: float) -> Pattern:
    return pattern * factor | pattern / (1 / factor)


def squared(pattern: Pattern) -> Pattern:
    return op(np.square, pattern) | pattern**2.0 | pattern * pattern


def reciprocal(pattern: Pattern) -> Pattern:
    return op(np.reciprocal, pattern) | op(np.divide, 1.0, pattern) | pattern**-1.0
