"""A pixel shuffle after a convolution moves whole runs of channels, and leaves the channels last."""

from typing import Any

import numpy as np

from fastnorm.arrays.lengths import is_free
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.options import ConvOptions, TransposeOptions
from fastnorm.operators.shapes import RESHAPE, TRANSPOSE

# With fewer, the result is better off in planes.
_FEWEST_CHANNELS = 8


def _by_runs(match: Match) -> Any:
    conv, blocks, graph = match.node("conv", ConvOptions), match["blocks"].shape, match.trace.graph
    x, weight, bias, residual = conv.inputs
    if match.node("moved", TransposeOptions).options.axes != (0, 1, 4, 2, 5, 3) or is_free(*blocks[1:4]):
        return None
    batch, channels, down, across, height, width = blocks
    if match["conv"].shape != (batch, channels * down * across, height, width) or channels < _FEWEST_CHANNELS:
        return None
    if match.root.shape != (batch, channels, height * down, width * across):
        return None
    if conv.options.nhwc or conv.options.geometry.groups > 1 or residual:
        return None
    if any(one and one.data is None for one in (weight, bias)) or not match.has_room(weight):
        return None
    order = np.arange(weight.shape[0]).reshape(channels, -1).T.ravel()
    weight, bias = (one and graph.made(one.data[order]) for one in (weight, bias))
    pixels = match.apply(conv.operator, (x, weight, bias, None), conv.options).transpose(0, 2, 3, 1)
    runs = pixels.reshape(batch, height, width, down, across * channels).swapaxes(2, 3)
    return runs.reshape(batch, height * down, width * across, channels).transpose(0, 3, 1, 2)


_moved = op(TRANSPOSE, op(RESHAPE, op(CONV).named("conv")).named("blocks")).named("moved")
RULES = [Rule(op(RESHAPE, _moved), _by_runs)]
