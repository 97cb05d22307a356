"""Patterns over a graph, written like the arithmetic that they find. ``a | b`` tries `a` first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.ir import Node, Value
from fastnorm.operators.base import Operator
from fastnorm.operators.elementwise import of_ufunc
from fastnorm.operators.shapes import RESHAPE

_SKETCHED_INPUTS = 4


class Leaf(Enum):
    """In a sketch, a Leaf stands for an input that no operator made."""

    NUMBER = auto()  # a constant with one element
    OTHER = auto()

    __hash__ = object.__hash__  # Enum's own runs in Python


_NUMBER, _OTHER = Leaf.NUMBER, Leaf.OTHER
# An operator's family, or a Leaf.
Maker = Operator | Leaf
# A node's operator, and what made its first few inputs. That says so little that most nodes are alike, yet
# enough to rule out most patterns.
Sketch = tuple[Operator, *tuple[Maker, ...]]


def sketch_of(node: Node) -> Sketch:
    makers: list[Maker] = []
    for value in node.inputs[:_SKETCHED_INPUTS]:
        if value and value.node:
            makers.append(value.node.operator.family)
        else:
            makers.append(_NUMBER if value and value.data is not None and value.data.size == 1 else _OTHER)
    return (node.operator, *makers)


# The named values, and the results of the nodes that were matched.
Bindings = tuple[dict[str, Value], tuple[Value, ...]]


class Pattern:
    makers: frozenset[Maker] | None = None  # of the values that it may match; None stands for any

    def matches(self, value: Value, so_far: Bindings) -> Sequence[Bindings]:
        """Return each way in which the value matches, the preferred first."""
        raise NotImplementedError

    def may_match(self, operator: Operator, makers: Sequence[Maker]) -> bool:
        """Return False if no node with that sketch can match."""
        return self.makers is None or operator.family in self.makers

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


class Capture(Pattern):
    """Names any value, or any that matches `pattern`. A name is the same value wherever it appears."""

    def __init__(self, name: str, pattern: Pattern | None = None) -> None:
        self.name, self.pattern, self.makers = name, pattern, pattern.makers if pattern else None

    def matches(self, value: Value, so_far: Bindings) -> Sequence[Bindings]:
        if so_far[0].get(self.name, value) is not value:
            return ()
        found = []
        for named, inside in self.pattern.matches(value, so_far) if self.pattern else (so_far,):
            found.append(({**named, self.name: value}, inside))
        return found

    def may_match(self, operator: Operator, makers: Sequence[Maker]) -> bool:
        return not self.pattern or self.pattern.may_match(operator, makers)


class _Either(Pattern):
    def __init__(self, choices: tuple[Pattern, ...]) -> None:
        self.choices = choices
        known = [choice.makers for choice in choices if choice.makers is not None]
        self.makers = frozenset().union(*known) if len(known) == len(choices) else None

    def matches(self, value: Value, so_far: Bindings) -> Sequence[Bindings]:
        found: list[Bindings] = []
        for choice in self.choices:
            found += choice.matches(value, so_far)
        return found

    def may_match(self, operator: Operator, makers: Sequence[Maker]) -> bool:
        return any(choice.may_match(operator, makers) for choice in self.choices)


class _Number(Pattern):
    makers = frozenset([_NUMBER])

    def __init__(self, number: float) -> None:
        self.number = number

    def matches(self, value: Value, so_far: Bindings) -> Sequence[Bindings]:
        return (so_far,) if is_near(value, self.number) else ()


class _Op(Pattern):
    makers: frozenset[Maker]

    def __init__(self, operators: frozenset[Operator], operands: tuple[Pattern, ...]) -> None:
        self.makers, self.operands = operators, operands

    def matches(self, value: Value, so_far: Bindings) -> Sequence[Bindings]:
        node = value.node
        if not node or node.operator.family not in self.makers or node.results[0] is not value:
            return ()
        so_far = so_far[0], (*so_far[1], value)
        found = self._operands_match(node.inputs, so_far)
        return found + self._operands_match(node.inputs[::-1], so_far) if node.operator.commutes else found

    def _operands_match(self, inputs: Sequence[Value], so_far: Bindings) -> list[Bindings]:
        found = [so_far] if len(inputs) >= len(self.operands) else []
        for operand, value in zip(self.operands, inputs):
            earlier, found = found, []
            for bindings in earlier:
                found += operand.matches(value, bindings)
        return found

    def may_match(self, operator: Operator, makers: Sequence[Maker]) -> bool:
        return operator.family in self.makers and (
            self._operands_may_match(makers) or (operator.commutes and self._operands_may_match(makers[::-1]))
        )

    def _operands_may_match(self, makers: Sequence[Maker]) -> bool:
        for operand, maker in zip(self.operands, makers):
            if operand.makers is not None and maker not in operand.makers:
                return False
        return True


class _Elementwise(Pattern):
    def matches(self, value: Value, so_far: Bindings) -> Sequence[Bindings]:
        return [(so_far[0], (*so_far[1], value))] if value.node and value.node.operator.term else ()

    def may_match(self, operator: Operator, makers: Sequence[Maker]) -> bool:
        return bool(operator.term)


ELEMENTWISE = _Elementwise()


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
