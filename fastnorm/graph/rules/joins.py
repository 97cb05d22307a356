"""Concatenations in the form that lets a plan compute each part in its place."""

from typing import Any

from fastnorm.arrays.region import slice_range
from fastnorm.graph.ir import Value
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules.norms import as_arithmetic
from fastnorm.operators.norms import BATCH_NORM
from fastnorm.operators.options import AxisOptions, NormOptions
from fastnorm.operators.shapes import CONCATENATE, SLICE


def span_of(part: Value, axis: int) -> tuple[Value, Any, Any] | None:
    """What it is cut from along this axis alone, and where it starts and stops."""
    if not (node := part.made_by(SLICE)):
        return None
    source = node.source
    key: list[Any] = list(node.options.key)
    if not all(one is Ellipsis or (isinstance(one, slice) and one.step in (None, 1)) for one in key):
        return None
    if any(a != b for one, (a, b) in enumerate(zip(part.shape, source.shape)) if one != axis):
        return None
    at = key.index(Ellipsis)
    key[at : at + 1] = [slice(None)] * (source.like.ndim + 1 - len(key))
    start, count, _ = slice_range(key[axis], source.shape[axis])
    return source, start, start + count


def _rejoined(match: Match) -> Any:
    """Neighbouring pieces of one array, as after a split, are one part."""
    join = match.node("join", AxisOptions)
    axis, parts = join.options.axis, join.inputs[:1]
    for part in join.inputs[1:]:
        a, b = span_of(parts[-1], axis), span_of(part, axis)
        if a and b and a[0] is b[0] and a[2] == b[1]:
            parts[-1] = match.traced(a[0])[(*[slice(None)] * axis, slice(a[1], b[2]))].value
        else:
            parts.append(part)
    if len(parts) == 1:
        return match.traced(parts[0])
    return match.apply(CONCATENATE, parts, join.options) if len(parts) < len(join.inputs) else None


def _grown(match: Match) -> Any:
    """In a dense block each concatenation is the one before it, and one more part."""
    join = match.node("join", AxisOptions)
    parts = join.inputs
    while earlier := [
        one
        for one in parts[0].users
        if one.operator is CONCATENATE
        and one.options == join.options
        and 1 < len(one.inputs) < len(parts)
        and one.inputs == parts[: len(one.inputs)]
        and one.results[0].dtype == match.root.dtype
    ]:
        parts = [earlier[0].results[0], *parts[len(earlier[0].inputs) :]]
    return None if parts is join.inputs else match.apply(CONCATENATE, parts, join.options)


def _norm_of_part(match: Match) -> Any:
    """The norm's kernel needs a dense input, which would keep this one out of its concatenation."""
    norm = match.node("norm", NormOptions)
    return as_arithmetic(match, norm) if any(one.operator.joins for one in norm.source.users) else None


_join = op(CONCATENATE).named("join")
RULES = [Rule(_join, _rejoined), Rule(_join, _grown)]
# Once it is known which concatenations are parts of others.
NORM_RULES = [Rule(op(BATCH_NORM).named("norm"), _norm_of_part)]
