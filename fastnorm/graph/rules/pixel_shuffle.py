"""Makes a pixel shuffle after a convolution move whole runs of channels."""

import numpy as np

from fastnorm.arrays.lengths import is_free
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Match, require, rule
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.options import ConvOptions, TransposeOptions
from fastnorm.operators.shapes import RESHAPE, TRANSPOSE

# With fewer channels, the result is better off in planes.
_FEWEST_CHANNELS = 8


@rule(op(RESHAPE, op(TRANSPOSE, op(RESHAPE, op(CONV).named("conv")).named("blocks")).named("moved")))
def shuffle_channels_last(match: Match) -> Traced:
    """The filters are reordered so that each new pixel's channels are adjacent.

    Before: pixel_shuffle(conv(x, w))
    After: depth_to_space(conv(x, w[order])), with the channels last
    """
    conv, blocks = match.node("conv", ConvOptions), match["blocks"].shape
    x, weight, bias, residual = conv.inputs
    axes = match.node("moved", TransposeOptions).options.axes
    require(axes == (0, 1, 4, 2, 5, 3), "the transpose is not a pixel shuffle's")
    require(not is_free(*blocks[1:4]), "the channels or the factors are free")
    batch, channels, down, across, height, width = blocks
    require(
        match["conv"].shape == (batch, channels * down * across, height, width)
        and match.root.shape == (batch, channels, height * down, width * across),
        "the reshapes are not a pixel shuffle's",
    )
    require(channels >= _FEWEST_CHANNELS, "there are too few channels")
    require(
        not conv.options.nhwc and conv.options.geometry.groups == 1 and not residual,
        "the convolution has the channels last, groups or a residual",
    )
    require(conv.has_constant_weights, "the weights are not constants")
    match.require_room(weight)
    order = np.arange(weight.shape[0]).reshape(channels, -1).T.ravel()
    weight, bias = (value and match.graph.made(value.constant[order]) for value in (weight, bias))
    pixels = match.apply(conv.operator, (x, weight, bias, None), conv.options).transpose(0, 2, 3, 1)
    runs = pixels.reshape(batch, height, width, down, across * channels).swapaxes(2, 3)
    return runs.reshape(batch, height * down, width * across, channels).transpose(0, 3, 1, 2)
