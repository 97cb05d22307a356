"""Zeros that were put around a convolution's input, as "same" padding does, become its own padding."""

from typing import Any

import numpy as np

from fastnorm.graph.ir import Value
from fastnorm.graph.passes.patterns import op, reshaped
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.weights.constants import stored
from fastnorm.operators.convolutions import CONVOLUTIONS
from fastnorm.operators.options import ConvOptions, TransposeOptions, Widths
from fastnorm.operators.padding import PAD
from fastnorm.operators.shapes import BROADCAST, CONCATENATE, TRANSPOSE


def _is_zeros(value: Value) -> bool:
    source = value.node.source if value.made_by(BROADCAST) and value.node else value
    return source.data is not None and not stored(source.data).any()


def _unpadded(padded: Value) -> tuple[Value, Widths] | None:
    """What is inside, and the zeros around it."""
    if pad := padded.made_by(PAD):
        return (pad.source, pad.options.widths) if _is_zeros(pad.input("fill")) else None
    node = padded.made_by(CONCATENATE)
    if node is None or len(node.inputs) != 3:
        return None
    (before, x, after), axis = node.inputs, node.options.axis
    if not (_is_zeros(before) and _is_zeros(after)) or x.dtype != padded.dtype or x.like.size == 0:
        return None
    pair = before.shape[axis], after.shape[axis]
    return x, tuple(pair if one == axis else (0, 0) for one in range(x.like.ndim))


def _padded(match: Match) -> Any:
    conv, shape = match.node("conv", ConvOptions), match["padded"].shape
    geometry, first = conv.options.geometry, 1 if conv.options.nhwc else 2
    if not (found := _unpadded(match["padded"])):
        return None
    x, widths = match.traced(found[0]), list(found[1])
    if "moved" in match:
        axes = match.node("moved", TransposeOptions).options.axes
        x, widths = x.transpose(axes), [widths[axis] for axis in axes]
    elif conv.source is not match["padded"]:  # a signal is read as an image of one row
        if conv.source.shape != (*shape[:first], 1, *shape[first:]):
            return None
        x, widths = np.expand_dims(x, first), [*widths[:first], (0, 0), *widths[first:]]
    end = first + len(geometry.windows)
    if any(pair != (0, 0) for pair in (*widths[:first], *widths[end:])):
        return None
    sides = widths[first:end]
    geometry = geometry._replace(
        windows=tuple(one._replace(padding=one.padding + a) for one, (a, _) in zip(geometry.windows, sides)),
        padding_after=tuple(one + b for one, (_, b) in zip(geometry.padding_after, sides)),
    )
    return match.apply(conv.operator, conv.inputs_with(x=x), conv.options._replace(geometry=geometry))


_around = op((CONCATENATE, PAD)).named("padded")
RULES = [
    Rule(
        op(CONVOLUTIONS.values(), reshaped(_around) | op(TRANSPOSE, _around).named("moved")).named("conv"),
        _padded,
    )
]
