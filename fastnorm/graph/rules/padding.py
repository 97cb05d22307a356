"""Zeros that were put around a convolution's input, as "same" padding does, become its own padding."""

from typing import Any

import numpy as np

from fastnorm.graph.ir import Value
from fastnorm.graph.passes.patterns import op, reshaped
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.weights.constants import stored
from fastnorm.operators.padding import PAD, Widths
from fastnorm.operators.shapes import BROADCAST


def _is_zeros(value: Value) -> bool:
    source = value.node.inputs[0] if value.made_by(BROADCAST) and value.node else value
    return source.data is not None and not stored(source.data).any()


def _unpadded(padded: Value) -> tuple[Value, Widths] | None:
    """What is inside, and the zeros around it."""
    node = padded.node
    assert node is not None
    if node.operator is PAD:
        return (node.inputs[0], node.options["widths"]) if _is_zeros(node.inputs[1]) else None
    if len(node.inputs) != 3:
        return None
    (before, x, after), axis = node.inputs, node.options["axis"]
    if not (_is_zeros(before) and _is_zeros(after)) or x.dtype != padded.dtype or x.like.size == 0:
        return None
    pair = before.shape[axis], after.shape[axis]
    return x, tuple(pair if one == axis else (0, 0) for one in range(x.like.ndim))


def _padded(match: Match) -> Any:
    conv, shape = match.node("conv"), match["padded"].shape
    geometry, first = conv.options["geometry"], 1 if conv.options["nhwc"] else 2
    if not (found := _unpadded(match["padded"])):
        return None
    x, widths = match.traced(found[0]), list(found[1])
    if "moved" in match:
        axes = match.node("moved").options["axes"]
        x, widths = x.transpose(axes), [widths[axis] for axis in axes]
    elif conv.inputs[0] is not match["padded"]:  # a signal is read as an image of one row
        if conv.inputs[0].shape != (*shape[:first], 1, *shape[first:]):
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
    return match.apply(conv.operator, [x, *conv.inputs[1:]], conv.options | {"geometry": geometry})


_around = op("concatenate pad").named("padded")
RULES = [
    Rule(
        op("conv1d conv2d conv3d", reshaped(_around) | op("transpose", _around).named("moved")).named("conv"),
        _padded,
    )
]
