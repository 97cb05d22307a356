"""Turns zeros that were put around a convolution's input, as "same" padding does, into its own padding."""

import numpy as np

from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.graph.ir import Value
from fastnorm.graph.passes.patterns import op, reshaped
from fastnorm.graph.passes.rewrite import Match, require, required, rule
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONVOLUTIONS
from fastnorm.operators.options import ConvOptions, TransposeOptions, Widths
from fastnorm.operators.padding import PAD
from fastnorm.operators.shapes import BROADCAST, CONCATENATE, TRANSPOSE

_padded = op((CONCATENATE, PAD)).named("padded")


def _is_zeros(value: Value) -> bool:
    source = node.source if (node := value.made_by(BROADCAST)) else value
    return source.data is not None and not unbroadcast(source.data).any()


def _unpadded(padded: Value) -> tuple[Value, Widths]:
    """Return the array inside, and the widths of the zeros around it."""
    if pad := padded.made_by(PAD):
        require(_is_zeros(pad.input("fill")), "the padding is not zeros")
        return pad.source, pad.options.widths
    node = required(padded.made_by(CONCATENATE), "the input is not padded")
    require(len(node.inputs) == 3, "the concatenation does not have three parts")
    (before, x, after), axis = node.inputs, node.options.axis
    require(_is_zeros(before) and _is_zeros(after), "the outer parts are not zeros")
    require(x.dtype == padded.dtype and x.like.size != 0, "the inner part is empty or of another dtype")
    pair = before.shape[axis], after.shape[axis]
    return x, tuple(pair if place == axis else (0, 0) for place in range(x.like.ndim))


@rule(op(CONVOLUTIONS.values(), reshaped(_padded) | op(TRANSPOSE, _padded).named("moved")).named("conv"))
def fuse_zero_padding(match: Match) -> Traced:
    """A transpose may come between the padding and the convolution.

    Before: conv(pad(x, widths), padding=p)
    After: conv(x, padding=p + widths)
    """
    conv, shape = match.node("conv", ConvOptions), match["padded"].shape
    geometry, first = conv.options.geometry, 1 if conv.options.nhwc else 2
    inner, widths = _unpadded(match["padded"])
    x = match.traced(inner)
    if "moved" in match:
        axes = match.node("moved", TransposeOptions).options.axes
        x, widths = x.transpose(axes), tuple(widths[axis] for axis in axes)
    elif conv.source is not match["padded"]:
        as_one_row = *shape[:first], 1, *shape[first:]
        require(conv.source.shape == as_one_row, "the reshape does not make a signal an image of one row")
        x, widths = np.expand_dims(x, first), (*widths[:first], (0, 0), *widths[first:])
    end = first + len(geometry.windows)
    require(all(pair == (0, 0) for pair in (*widths[:first], *widths[end:])), "a non-spatial axis is padded")
    sides = widths[first:end]
    geometry = geometry._replace(
        windows=tuple(
            window._replace(padding=window.padding + before)
            for window, (before, _) in zip(geometry.windows, sides)
        ),
        padding_after=tuple(own + after for own, (_, after) in zip(geometry.padding_after, sides)),
    )
    return match.apply(conv.operator, conv.inputs_with(x=x), conv.options._replace(geometry=geometry))
