"""Under "int8", a plan's first and last linear layers stay as with "fast".

An early error passes through all that follows, and nothing averages a late one out. In DINOv2, the first and
the last of twelve blocks made over 40% of the squared error. Only AVX2 without VNNI does this: its bytes are
the coarsest, and gain the least over int16.
"""

import math
from collections.abc import Iterable

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.lengths import nominal
from fastnorm.executor import kernels
from fastnorm.graph.ir import Graph, Node
from fastnorm.launch.matmul import rotated
from fastnorm.operators.products import LINEAR

# The layers at either end do at most one part in so many of the work that could be in bytes.
_PARTS = 16


def _work_in_bytes(node: Node) -> int:
    """Count multiply-adds. Where all grow with the batch, the choice of layers does not depend on it."""
    if node.operator is not LINEAR or node.decides:
        return 0
    columns, depth = map(nominal, node.input("weight").shape)
    pays = rotated.bytes_pay(depth, columns, node.source.dtype)
    return columns * math.prod(map(nominal, node.source.shape)) if pays else 0


def _spare_leading(layers: Iterable[tuple[Node, int]], total: int) -> None:
    """A layer that is too large by itself, such as that of a vocabulary's logits, is passed over."""
    spared = 0
    for node, work in layers:
        if _PARTS * work <= total:
            spared += work
            if _PARTS * spared > total:
                return
            node.avoids_bytes = True


def spare_outer_layers(graph: Graph) -> None:
    if not kernels.integers[FLOAT32].byte_dot_saturates:
        return
    layers = [(node, work) for node in graph.ordered() if (work := _work_in_bytes(node))]
    total = sum(work for _, work in layers)
    _spare_leading(layers, total)
    _spare_leading(reversed(layers), total)
