"""A subgraph's outputs as expression trees, and patterns that match them whatever the nodes' order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from fastnorm.graph.trace import Tracer
from fastnorm.onnx.ir import Attribute, OnnxGraph, OnnxNode

_DEFAULTS = {"axis": 0, "allowzero": 0, "keepdims": 1, "noop_with_empty_axes": 0}


class LoopParameter(Enum):
    ITERATION = auto()
    CONDITION = auto()
    STATE = auto()


class Expression:
    """An operator on its operands. An If's operands are its condition and then each branch's outputs."""

    def __init__(self, operator: str, /, *operands: Term, **attributes: Attribute) -> None:
        self.operator, self.operands, self.attributes = operator, operands, attributes


@dataclass(frozen=True)
class Capture:
    """A capture matches an outer value or a count, which must be the same wherever the name is."""

    name: str


class Either:
    """This part of a pattern matches any of its choices."""

    def __init__(self, *choices: Term) -> None:
        self.choices = choices


# A list is a constant vector, or several outputs. None is a value that no pattern matches.
Term: TypeAlias = "Expression | Capture | Either | LoopParameter | Tracer | int | list[Term] | None"
Captured: TypeAlias = dict[str, Tracer | int]


def zero_row(width: Term) -> Expression:
    """Return the term for a constant of floats that are all zero, of shape (1, width)."""
    return Expression("<zero row>", width)


def literal(array: np.ndarray | None) -> Term:
    """Return the term for a constant of one integer or bool, and None for any other."""
    return array.tolist() if array is not None and array.size == 1 and array.dtype.kind in "bi" else None


def _constant(value: Attribute) -> Term:
    if isinstance(value, np.ndarray):
        is_zero_row = value.dtype.kind == "f" and value.shape[:-1] == (1,) and not value.any()
        return zero_row(value.size) if is_zero_row else literal(value)
    if isinstance(value, list):
        return list(map(_constant, value))
    return value if isinstance(value, int) else None


def _expression(node: OnnxNode, terms: Mapping[str, Term]) -> Term:
    operands, attributes = [terms.get(name) for name in node.inputs], dict(node.attributes)
    if node.operator == "Constant":
        return _constant(next(iter(attributes.values()))) if len(attributes) == 1 else None
    if node.operator == "If":
        branches = (outputs_of(node.subgraphs[name], terms) for name in ("then_branch", "else_branch"))
        return Expression("If", operands[0], *(output for outputs in branches for output in outputs))
    if "axes" in attributes:  # later opsets have them as an input
        operands.append(_constant(attributes.pop("axes")))
    if not all(isinstance(value, int) for value in attributes.values()):
        return None
    attributes = {name: value for name, value in attributes.items() if _DEFAULTS.get(name) != value}
    expression = Expression(node.operator, *operands, **attributes)
    is_identity = node.operator == "Identity" or match(_HARMLESS_CASTS, expression) is not None
    return operands[0] if is_identity else expression


def outputs_of(graph: OnnxGraph, outer: Mapping[str, Term]) -> list[Term]:
    """`outer` has the terms of the graph's parameters, and of the values that it reads from outside."""
    terms = {name: outer.get(name) for name in (*graph.inputs, *dict(graph.parameters))}
    terms |= {name: _constant(weight) for name, weight in graph.weights.items()}
    for node in graph.nodes:
        if any(node.outputs[:1]):
            terms[node.outputs[0]] = _expression(node, terms)
    return [terms.get(name) for name in graph.outputs]


def match(pattern: Term, term: Term) -> Captured | None:
    """Return what the pattern's captures stand for, or None if the term does not fit it."""
    return next(_matches(pattern, term, {}), None)


def _matches(pattern: Term, term: Term, captured: Captured) -> Iterator[Captured]:
    if isinstance(pattern, Either):
        for choice in pattern.choices:
            yield from _matches(choice, term, captured)
    elif isinstance(pattern, Capture):
        if (isinstance(term, Tracer) or (type(term) is int and term >= 0)) and _is_same_leaf(
            captured.get(pattern.name, term), term
        ):
            yield captured | {pattern.name: term}
    elif isinstance(pattern, Expression) and isinstance(term, Expression):
        if (pattern.operator, pattern.attributes) == (term.operator, term.attributes):
            yield from _matches(list(pattern.operands), list(term.operands), captured)
    elif isinstance(pattern, list) and isinstance(term, list):
        if not pattern and not term:
            yield captured
        elif len(pattern) == len(term):
            for first in _matches(pattern[0], term[0], captured):
                yield from _matches(pattern[1:], term[1:], first)
    elif _is_same_leaf(pattern, term):
        yield captured


def _is_same_leaf(a: Term, b: Term) -> bool:
    """True is not 1, and comparing Tracers with ``==`` would add a node."""
    return a is b or (type(a) is int and type(b) is int and a == b)


# The state as a vector of one element.
STATE_VECTOR = Expression("Reshape", LoopParameter.STATE, [-1])
_SMALL = Either(*range(10))
# These casts give their first operand.
_HARMLESS_CASTS = Either(
    Expression("CastLike", Either(_SMALL, [_SMALL]), Either(LoopParameter.STATE, STATE_VECTOR)),
    Expression("Cast", Either(True, LoopParameter.CONDITION), to=TensorProto.BOOL),
)
