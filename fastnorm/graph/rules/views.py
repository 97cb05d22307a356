"""Arithmetic on a transposed or reshaped result is done before the view, where its step can take it in."""

from typing import Any

import numpy as np

from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import ELEMENTWISE, Capture, op
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules.broadcasts import padded
from fastnorm.operators.options import TransposeOptions
from fastnorm.operators.shapes import RESHAPE, TRANSPOSE

# Views gather in front of the arithmetic that is moved, so with no bound the time would be quadratic.
_MOST_VIEWS = 4


def _source(value: Value) -> tuple[Node | None, int]:
    """The step behind a value, and the number of views in between."""
    views = 0
    while views < _MOST_VIEWS and value.node and value.node.operator in (RESHAPE, TRANSPOSE):
        value, views = value.node.source, views + 1
    return value.node, views


def _lateness(value: Value) -> tuple[tuple[int, int], int]:
    step, views = _source(value)
    return step.position if step else (-1, 0), -views


def _before_view(match: Match) -> Any:
    # Only ever towards the input that is computed last, so that two views cannot take turns.
    node = match.node("arithmetic")
    viewed = max(node.operands, key=_lateness)
    step, views = _source(viewed)
    if not (step and views and (step.operator.takes_epilogue or step.operator.term)):
        return None
    view, shape = viewed.node, match.root.shape
    assert view is not None
    source, axes = view.source, view.options.axes if isinstance(view.options, TransposeOptions) else None
    long_axes = [[axis for axis, length in enumerate(one) if length != 1] for one in (shape, source.shape)]
    keeps_axes = [shape[axis] for axis in long_axes[0]] == [source.shape[axis] for axis in long_axes[1]]

    def moved(value: Value) -> Any:
        lengths = padded(value.shape, len(shape))
        if value.like.size == 1:
            return match.traced(value).reshape(())
        if axes:
            return match.traced(value).reshape(lengths).transpose(np.argsort(axes).tolist())
        found = {to: lengths[axis] for axis, to in zip(*long_axes)}
        return match.traced(value).reshape([found.get(axis, 1) for axis in range(source.like.ndim)])

    others = [one for one in node.operands if one is not viewed and one.like.size != 1]
    if viewed.shape != shape or (others and not (axes or keeps_axes)):
        return None
    made = match.apply(
        node.operator, [source if one is viewed else moved(one) for one in node.inputs], node.options
    )
    return made.transpose(axes) if axes else made.reshape(shape)


RULES = [
    Rule(ELEMENTWISE.named("arithmetic"), _before_view),
    # The arithmetic that was between them may have moved.
    Rule(op(RESHAPE, op(RESHAPE, Capture("x"))), lambda match: match.traced(match["x"]), shares=True),
]
