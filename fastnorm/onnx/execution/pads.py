"""Works out the pads that exporters compute from constants, which ONNX's shape inference does not."""

from fastnorm.onnx.execution.engine import Engine
from fastnorm.onnx.ir import OnnxGraph
from fastnorm.onnx.reader.signature import LONGEST_CONSTANT

# Pads are a few numbers.
_MEMORY_LIMIT = 1 << 20


def with_constant_pads(graph: OnnxGraph) -> OnnxGraph:
    """Return the graph with such pads as weights, in place of the nodes that give them."""
    wanted = {name for node in graph.nodes if node.operator == "Pad" for name in node.inputs[1:2]}
    if wanted <= graph.weights.keys():
        return graph
    weights = {
        name: weight
        for name, weight in graph.weights.items()
        if weight.size <= LONGEST_CONSTANT and name not in graph.inputs
    }
    known = {"", *weights}
    for node in graph.nodes:
        if known.issuperset(node.inputs) and not node.subgraphs:
            known.update(node.outputs)
    pads = sorted((wanted & known) - {"", *weights})
    needed, nodes = set(pads), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(filter(None, node.inputs))
    if not nodes:
        return graph
    try:
        engine = Engine(OnnxGraph(graph.opset, {}, pads, weights, nodes[::-1]), _MEMORY_LIMIT, "default")
        found = dict(zip(pads, engine.run(None, {})))
    except (ValueError, MemoryError):  # a run of the model reports it
        return graph
    others = [node for node in graph.nodes if found.keys().isdisjoint(node.outputs)]
    return graph._replace(weights=graph.weights | found, nodes=others)
