"""Under "fast", the small layers that do next to none of a plan's work keep the default precision.

Each quantized layer adds about as much error as any other, whatever its size, and a narrow one that a whole
signal passes through adds more. In a voice, one such layer erred four times as much as all the rest.
"""

import math
from typing import NamedTuple

from fastnorm.arrays.lengths import nominal
from fastnorm.graph.ir import Graph, Node
from fastnorm.graph.passes.deciding import keep_default
from fastnorm.launch.matmul import rotated
from fastnorm.launch.matmul.integer_weights import quantizing_pays
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.products import LINEAR
from fastnorm.runtime.precision import demand

_LAYERS = {LINEAR, *CONVOLUTIONS.values(), *TRANSPOSED.values()}
# The layers that are spared do at most this share of the work, together.
_SPARED_SHARE = 0.01
# Nominal lengths may misjudge a layer's work, so one with more weights is never spared.
_MOST_WEIGHTS = 1 << 16
# Fetching the weights takes as long as using them on so many rows.
_FETCH_COST = 32


class _Layer(NamedTuple):
    node: Node
    work: int  # in multiply-adds
    may_be_spared: bool


def _layer(node: Node) -> _Layer:
    outputs, inputs, *_ = shape = [nominal(length) for length in node.input("weight").shape]
    rows = node.source if node.operator in TRANSPOSED.values() else node.results[0]
    weights, count = math.prod(shape), math.prod(map(nominal, rows.shape)) // max(outputs, 1)
    in_bytes = demand.precision == "int8" and rotated.bytes_pay(inputs, outputs, node.source.dtype)
    is_quantized = not node.decides and (in_bytes or quantizing_pays(inputs, outputs, node.source.dtype))
    return _Layer(node, weights * max(count, _FETCH_COST), is_quantized and weights <= _MOST_WEIGHTS)


def spare_minor_layers(graph: Graph) -> None:
    layers = [_layer(node) for node in graph.ordered() if node.operator in _LAYERS]
    allowance = _SPARED_SHARE * sum(layer.work for layer in layers)
    for node, work, may_be_spared in sorted(layers, key=lambda layer: layer.work):
        if may_be_spared and work <= allowance:
            keep_default(node)
            allowance -= work
