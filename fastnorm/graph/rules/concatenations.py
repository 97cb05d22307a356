"""Puts concatenations in the form that lets a plan compute each part in its place."""

from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Match, require, rule
from fastnorm.graph.rules.norms import as_arithmetic
from fastnorm.graph.rules.selections import axis_slice
from fastnorm.operators.base import Traced
from fastnorm.operators.norms import BATCH_NORM
from fastnorm.operators.options import AxisOptions, NormOptions
from fastnorm.operators.shapes import CONCATENATE

_join = op(CONCATENATE).named("join")


@rule(_join)
def merge_adjacent_slices(match: Match) -> Traced:
    """Adjacent slices of one array, as a split leaves them, are one part.

    Before: concatenate([x[:a], x[a:b], y])
    After: concatenate([x[:b], y])
    """
    join = match.node("join", AxisOptions)
    axis, parts = join.options.axis, join.inputs[:1]
    for part in join.inputs[1:]:
        a, b = axis_slice(parts[-1], axis), axis_slice(part, axis)
        if a and b and a.source is b.source and a.stop == b.start:
            key = *[slice(None)] * axis, slice(a.start, b.stop)
            parts[-1] = match.value_of(match.traced(a.source)[key])
        else:
            parts.append(part)
    if len(parts) == 1:
        return match.traced(parts[0])
    require(len(parts) < len(join.inputs), "no parts are adjacent slices")
    return match.apply(CONCATENATE, parts, join.options)


@rule(_join)
def extend_earlier_concatenation(match: Match) -> Traced:
    """In a dense block each concatenation is the one before it, and one more part.

    Before: concatenate([a, b, c]), beside y = concatenate([a, b])
    After: concatenate([y, c])
    """
    join = match.node("join", AxisOptions)
    parts = join.inputs
    # The earlier one uses both of the first two parts, so the shorter list of users will do.
    while len(parts) > 2 and (
        earlier := [
            user
            for user in min(parts[0].users, parts[1].users, key=len)
            if user.operator is CONCATENATE
            and user.options == join.options
            and 1 < len(user.inputs) < len(parts)
            and user.inputs == parts[: len(user.inputs)]
            and user.results[0].dtype == match.root.dtype
        ]
    ):
        parts = [earlier[0].results[0], *parts[len(earlier[0].inputs) :]]
    require(parts is not join.inputs, "no other concatenation has its first parts")
    return match.apply(CONCATENATE, parts, join.options)


@rule(op(BATCH_NORM).named("norm"))
def expand_batch_norm_of_part(match: Match) -> Traced:
    """The norm's kernel needs a dense input, which would keep that input out of its concatenation.

    Before: batch_norm(x), beside concatenate([x, ...])
    After: (x - mean) * gain + bias
    """
    norm = match.node("norm", NormOptions)
    require(any(user.operator.joins for user in norm.source.users), "x is no part of a concatenation")
    return as_arithmetic(match, norm)
