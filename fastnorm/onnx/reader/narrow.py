"""Lets a graph take float32 weights in a half type that holds them exactly.

A product with such a weight is still in float32, and rows that are gathered from it are cast back.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import copy
from fastnorm.onnx.ir import OnnxGraph, OnnxNode

_PRODUCTS = {"MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm"}
# Each of these, with the place of an input, may be given a half type.
_TAKERS = {*((product, 1) for product in _PRODUCTS), ("Gather", 0), ("com.microsoft.MatMulNBits", 2)}
# These pass the half type on to their readers.
_VIEWS = {"Transpose", "Identity"}

# A node and the place of one of its inputs. None stands for an output of a graph.
_Use = tuple[OnnxNode, int] | None


def _uses(graph: OnnxGraph) -> Iterator[tuple[str, _Use]]:
    """An If reads outer values through its branches, as in a decoder that is merged with its first step."""
    yield from ((name, None) for name in graph.outputs)
    for node in graph.nodes:
        is_if = node.operator == "If"
        yield from ((name, (node, place)) for place, name in enumerate(node.inputs[: 1 if is_if else None]))
        for branch in node.subgraphs.values() if is_if else ():
            yield from _uses(branch)


def _gathers_from(name: str, uses: Mapping[str, list[_Use]]) -> set[int] | None:
    """Return the ids of the nodes that gather from a weight, or None if any other needs it in float32."""
    gathers, waiting, seen = set(), [name], {name}
    while waiting:
        for use in uses.get(waiting.pop(), ()):
            if use is None:
                return None
            node, place = use
            if node.operator in _VIEWS:
                waiting += set(node.outputs) - seen
                seen.update(node.outputs)
            elif (node.operator, place) not in _TAKERS:
                return None
            elif node.operator == "Gather":
                gathers.add(id(node))
    return gathers


def _with_casts(graph: OnnxGraph, gathers: set[int]) -> OnnxGraph:
    nodes: list[OnnxNode] = []
    for node in graph.nodes:
        if id(node) in gathers:
            rows = [f"{name}\0in 16 bits" for name in node.outputs]
            cast = OnnxNode("Cast", node.name, rows, node.outputs, {"to": onnx.TensorProto.FLOAT}, node.opset)
            nodes += node._replace(outputs=rows), cast
        elif node.operator == "If":
            branches = {name: _with_casts(branch, gathers) for name, branch in node.subgraphs.items()}
            nodes.append(node._replace(attributes={**node.attributes, **branches}))
        else:
            nodes.append(node)
    return graph._replace(nodes=nodes)


def with_narrow_weights(graph: OnnxGraph, narrowed: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> OnnxGraph:
    """`narrowed` has, by their ids, float32 arrays that are still empty, each with its values in a half type.

    Those that the graph needs in float32 are filled.
    """
    if not narrowed:
        return graph
    uses: dict[str, list[_Use]] = defaultdict(list)
    for name, use in _uses(graph):
        uses[name].append(use)
    weights, unfilled = dict(graph.weights), dict(narrowed)
    gathers: set[int] = set()
    for name, weight in graph.weights.items():
        if id(weight) in unfilled and (found := _gathers_from(name, uses)) is not None:
            _, weights[name] = unfilled.pop(id(weight))
            gathers |= found
    for floats, halves in unfilled.values():
        copy(NOW, floats, halves)
    return _with_casts(graph._replace(weights=weights), gathers)
