"""Finds the steps that decide a length or an index, which keep the default precision under "fast".

A small error before a rounding may change the result by a whole unit, such as a frame of speech. So all that
a length or an index is computed from decides it. The search ends at a selection, such as a comparison, an
argmax or a suppression, since it only changes between candidates that were about as good.

A rounded value that is returned, or compared by order, may be a length as well. Pixels and samples are not,
and those are told by their narrow integers.

Each front end searches its own graph, since that may be cut into several plans, and marks the nodes.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import TypeVar

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.ir import Graph, Node, Value
from fastnorm.operators.options import ConvOptions
from fastnorm.operators.reductions import CUMSUM, MAX, MIN, SUM
from fastnorm.operators.shapes import GATHER
from fastnorm.runtime.precision import QUANTIZING

_Value = TypeVar("_Value", bound=Hashable)
# These two hold the terms of elementwise operators.
_ROUNDINGS = {"floor", "ceil", "rint", "round", "trunc", "floor_divide"}
_ORDERINGS = {"less", "less_equal", "greater", "greater_equal"}
_TOTALS = {SUM, CUMSUM, MAX, MIN}


class Role(Enum):
    """How a value comes from its sources."""

    ROUNDS = auto()
    CARRIES = auto()  # a count among the sources may still be one: arithmetic, totals and moves
    COMPUTES = auto()  # layers, and casts to narrow integers
    SELECTS = auto()


def deciding_values(
    origin: Callable[[_Value], tuple[Role, Sequence[_Value]]],
    lengths: Iterable[_Value],
    candidates: Iterable[_Value],
) -> set[_Value]:
    """Return all that `lengths` are computed from, and all that is rounded on the way to `candidates`."""
    waiting = [*((length, True) for length in lengths), *((candidate, False) for candidate in candidates)]
    seen = set(waiting)
    while waiting:
        value, decides = waiting.pop()
        role, sources = origin(value)
        if role is not Role.SELECTS and (decides or role is not Role.COMPUTES):
            found = {(source, decides or role is Role.ROUNDS) for source in sources} - seen
            seen |= found
            waiting += found
    return {value for value, decides in seen if decides and origin(value)[0] is not Role.SELECTS}


def role_of_cast(dtype: np.dtype) -> Role:
    if dtype.kind in "iu":
        return Role.ROUNDS if dtype.itemsize >= 4 else Role.COMPUTES
    return Role.SELECTS if dtype.kind == "b" else Role.CARRIES


def _carries(node: Node) -> bool:
    operator = node.operator
    return bool(operator.term or operator.is_view or operator.moves or operator in _TOTALS)


def _origin(value: Value) -> tuple[Role, Sequence[Value]]:
    node = value.node
    if node is None or value.dtype.kind == "b":
        return Role.SELECTS, ()
    if value.dtype.kind in "iu" and any(is_float(operand.dtype) for operand in node.operands):
        return role_of_cast(value.dtype) if node.operator.term == "astype" else Role.SELECTS, node.operands
    if node.operator.term in _ROUNDINGS:
        return Role.ROUNDS, node.operands
    return Role.CARRIES if _carries(node) else Role.COMPUTES, node.operands


def mark_traced(graph: Graph) -> None:
    """Mark the nodes of a finished graph that is a whole function."""
    lengths, candidates = [], list(graph.outputs)
    for node in graph.ordered():
        if node.operator.term in _ORDERINGS:
            candidates += node.operands
        elif node.operator is GATHER or not _carries(node):
            lengths += [index for index in node.parameters if index and index.dtype.kind in "iu"]
    for value in deciding_values(_origin, lengths, candidates):
        assert value.node is not None
        value.node.decides = True


def keep_default(node: Node) -> None:
    node.decides = True
    if isinstance(node.options, ConvOptions) and node.options.precision in QUANTIZING:
        node.options = node.options._replace(precision="default")


def spread_marks(graph: Graph) -> None:
    """Mark what marked nodes read floats from. Rewriting may have merged that with unmarked work."""
    for node in reversed(graph.ordered()):
        if node.decides:
            keep_default(node)
            for value in node.operands:
                if value.node and is_float(value.dtype):
                    value.node.decides = True
            for body in node.bodies:
                for inner in body.ordered():
                    inner.decides = True
