"""Marks the nodes that decide a length or an index, over all of a model's stages and bodies.

See fastnorm.graph.passes.deciding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fastnorm.graph.passes.deciding import Role, deciding_values, role_of_cast
from fastnorm.onnx.element_types import element_type
from fastnorm.onnx.ir import OnnxGraph, OnnxNode

_FIRST, _SECOND, _LATER = slice(1), slice(1, 2), slice(1, None)
_WITH_LATER_LENGTHS = """AffineGrid CenterCropPad Col2Im Expand Gather GatherElements GatherND Reshape Resize
    ReverseSequence SequenceAt SequenceErase Slice Split SplitToSequence Tile TopK Trilu Upsample"""
# The inputs that are lengths, shapes, counts or indices.
_LENGTHS = {
    **dict.fromkeys(_WITH_LATER_LENGTHS.split(), _LATER),
    **dict.fromkeys(["ConstantOfShape", "Loop", "BlackmanWindow", "HammingWindow", "HannWindow"], _FIRST),
    **dict.fromkeys(["DFT", "Pad", "Scatter", "ScatterElements", "ScatterND"], _SECOND),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], slice(4, 5)),
    "OneHot": slice(2),
    "Range": slice(None),
}
_ORDERINGS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_SELECTIONS = """ArgMax ArgMin Equal Hardmax IsInf IsNaN Multinomial NonMaxSuppression NonZero SequenceLength
    Shape Size"""
_CARRIERS = """Abs Add Clip Concat ConcatFromSequence CumSum Div Expand Flatten Gather GatherElements GatherND
    Identity If Loop Max Min Mod Mul Neg Pad ReduceMax ReduceMin ReduceSum Relu Reshape Scan ScatterElements
    ScatterND Slice Split Squeeze Sub Sum Tile Transpose Unsqueeze Where CastLike"""
_ROLES = {
    **dict.fromkeys([*_SELECTIONS.split(), *_ORDERINGS], Role.SELECTS),
    **dict.fromkeys(_CARRIERS.split(), Role.CARRIES),
    **dict.fromkeys(["Ceil", "Floor", "Round"], Role.ROUNDS),
}


def _role(node: OnnxNode, output: int) -> Role:
    to = node.attributes.get("to")
    if node.operator == "Cast" and isinstance(to, int) and (dtype := element_type(to)) is not None:
        return role_of_cast(dtype)
    if output and node.operator in ("TopK", "MaxPool", "Unique"):
        return Role.SELECTS
    return _ROLES.get(node.operator, Role.COMPUTES)


def _links(node: OnnxNode) -> Iterator[tuple[str, Role, Sequence[str]]]:
    """Give each value that the node defines, with its role and its sources."""
    bodies = node.subgraphs.values()
    for place, name in enumerate(node.outputs):
        # A Loop's body gives its condition first.
        at = place + (node.operator == "Loop")
        inner = [output for body in bodies for output in body.outputs[at : at + 1]]
        yield name, _role(node, place), inner or node.inputs[: 1 if node.operator == "CastLike" else None]
    for body in bodies:
        for place, (name, _) in enumerate(body.parameters):
            at = place - (node.operator == "Loop")
            yield name, Role.CARRIES, [*node.inputs[place : place + 1], *body.outputs[max(at, 0) : at + 1]]


def _marked(graph: OnnxGraph, deciding: set[str]) -> OnnxGraph:
    nodes = [
        node._replace(
            attributes=node.attributes
            | {name: _marked(body, deciding) for name, body in node.subgraphs.items()},
            decides=not deciding.isdisjoint(node.outputs),
        )
        for node in graph.nodes
    ]
    return graph._replace(nodes=nodes)


def with_deciding_nodes(graph: OnnxGraph) -> OnnxGraph:
    # Two bodies may use one name, which then has the sources of both and the role that stops least.
    roles: dict[str, Role] = {}
    sources: dict[str, list[str]] = defaultdict(list)
    lengths, candidates = [], list(graph.outputs)
    for node in graph.all_nodes():
        lengths += node.inputs[_LENGTHS.get(node.operator, slice(0))]
        candidates += node.inputs if node.operator in _ORDERINGS else ()
        for name, role, inputs in _links(node):
            roles[name] = min(role, roles.get(name, role), key=lambda candidate: candidate.value)
            sources[name] += inputs
    roles.pop("", None)
    deciding = deciding_values(
        lambda name: (roles.get(name, Role.SELECTS), sources[name]), lengths, candidates
    )
    return _marked(graph, deciding)
