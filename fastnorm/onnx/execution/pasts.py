"""Finds the inputs that are a decoder's past keys and values.

A past is empty for a prompt. Its length may be 0 in a plan, unlike any other free length, so that the first
token after the prompt needs no new plan. That is safe only where every reader takes an empty input.
"""

from fastnorm.onnx.ir import OnnxGraph, OnnxNode

_PLACES = {
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
    "Attention": (4, 5),
}
_READERS = {"Concat", *_PLACES}


def _places_of_pasts(node: OnnxNode, outputs: set[str]) -> tuple[int, ...]:
    if node.operator == "Concat" and len(node.inputs) == 2 and node.attributes.get("axis") in (2, -2):
        return (0,) if outputs.issuperset(node.outputs) else ()
    return _PLACES.get(node.operator, ())


def pasts_of(graph: OnnxGraph) -> set[str]:
    outputs, others = set(graph.outputs), set(graph.outputs)
    pasts: set[str] = set()
    if not any(_places_of_pasts(node, outputs) for node in graph.nodes if node.operator in _READERS):
        return pasts
    # Going backwards, all the readers of a copy are known before the copy is met.
    for node in reversed(graph.nodes):
        places = _places_of_pasts(node, outputs)
        # PyTorch writes a Concat of one part as it fills a new cache.
        if node.operator in ("Concat", "Identity") and len(node.inputs) == 1:
            places = (0,) if pasts.issuperset(node.outputs) and others.isdisjoint(node.outputs) else ()
        for place, name in enumerate(() if node.operator == "Shape" else node.inputs):
            (pasts if place in places else others).add(name)
    return pasts - others
