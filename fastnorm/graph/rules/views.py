"""Moves arithmetic before transposes and reshapes, where it can be the epilogue of the step before."""

import numpy as np

from fastnorm.arrays.broadcasting import padded
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import ELEMENTWISE, Capture, op
from fastnorm.graph.passes.rewrite import Match, require, rule
from fastnorm.operators.base import Traced
from fastnorm.operators.options import TransposeOptions
from fastnorm.operators.shapes import RESHAPE, TRANSPOSE

# Views gather in front of the arithmetic that is moved, so with no bound the time would be quadratic.
_MOST_VIEWS = 4
_VIEWS = RESHAPE, TRANSPOSE


def _source(value: Value) -> tuple[Node | None, int]:
    """Return the step behind a value, and the number of views in between."""
    views = 0
    while views < _MOST_VIEWS and value.node and value.node.operator in _VIEWS:
        value, views = value.node.source, views + 1
    return value.node, views


def _lateness(value: Value) -> tuple[tuple[int, int], int]:
    step, views = _source(value)
    return step.position if step else (-1, 0), -views


def _reads_a_view(node: Node) -> bool:
    return any(value.node.operator in _VIEWS for value in node.inputs if value and value.node)


@rule(ELEMENTWISE.named("arithmetic"), when=_reads_a_view)
def arithmetic_before_view(match: Match) -> Traced:
    """Arithmetic moves only towards the input that is computed last, so that two views cannot alternate.

    Before: f(step(x).transpose(axes), y), or the same with a reshape
    After: f(step(x), y.transpose(inverse)).transpose(axes)
    """
    node = match.node("arithmetic")
    viewed = max(node.operands, key=_lateness)
    step, views = _source(viewed)
    require(
        step and views and (step.operator.takes_epilogue or step.operator.term),
        "the last input is no view of a step that takes arithmetic",
    )
    view, shape = viewed.node, match.root.shape
    assert view is not None
    source, axes = view.source, view.options.axes if isinstance(view.options, TransposeOptions) else None
    long_axes = [[axis for axis, length in enumerate(dims) if length != 1] for dims in (shape, source.shape)]
    keeps_axes = [shape[axis] for axis in long_axes[0]] == [source.shape[axis] for axis in long_axes[1]]

    def moved(value: Value) -> Traced:
        lengths = padded(value.shape, len(shape))
        if value.like.size == 1:
            return match.traced(value).reshape(())
        if axes:
            return match.traced(value).reshape(lengths).transpose(np.argsort(axes).tolist())
        found = {to: lengths[axis] for axis, to in zip(*long_axes)}
        return match.traced(value).reshape([found.get(axis, 1) for axis in range(source.like.ndim)])

    arrays = [value for value in node.operands if value is not viewed and value.like.size != 1]
    require(viewed.shape == shape, "the view is broadcast")
    require(not arrays or axes or keeps_axes, "another operand cannot follow the reshape")
    inputs = [source if value is viewed else moved(value) for value in node.inputs]
    made = match.apply(node.operator, inputs, node.options)
    return made.transpose(axes) if axes else made.reshape(shape)


@rule(op(RESHAPE, op(RESHAPE, Capture("x"))), shares=True)
def merge_reshapes(match: Match) -> Traced:
    """Two reshapes meet when the arithmetic between them has moved.

    Before: x.reshape(a).reshape(b)
    After: x.reshape(b)
    """
    return match.traced(match["x"])
