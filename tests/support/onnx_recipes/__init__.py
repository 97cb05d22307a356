"""Random ONNX graphs. Each recipe adds a node or a few to a Builder, or raises Unfit."""

import numpy as np
from onnx_builder import Builder

from onnx_recipes import (
    arithmetic,
    control,
    indexing,
    layers,
    lengths,
    quantized,
    recurrent,
    sampling,
    shapes,
)
from onnx_recipes.parts import RECIPES

FAMILIES = arithmetic, control, indexing, layers, lengths, quantized, recurrent, sampling, shapes
OPSETS = range(11, 25)


def random_graph(seed):
    rng = np.random.default_rng(seed)
    builder = Builder(rng, int(rng.choice([*OPSETS, 23, 24])))
    wanted = builder.integer(2, 7)
    while wanted:
        wanted -= builder.attempt(builder.pick(*RECIPES))
    return builder
