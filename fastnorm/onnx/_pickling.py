"""A graph in Python's and NumPy's types alone, so that a pickle names no private class.

The keys are those that 0.2.0 wrote, whatever the fields are called today.
"""

from typing import NotRequired, TypeAlias, TypedDict

import numpy as np

from fastnorm.onnx.ir import Attribute, DeclaredShape, MetadataFields, OnnxGraph, OnnxNode, TensorType

# The pickles of 0.1.0 name the classes so; see fastnorm._old_names.
Contents, Input, Step = OnnxGraph, TensorType, OnnxNode

_StoredType: TypeAlias = tuple[np.dtype | None, DeclaredShape | None]


class _StoredNode(TypedDict):
    operator: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, "Attribute | StoredGraph"]
    opset: int


class StoredGraph(TypedDict):
    opset: int
    inputs: dict[str, _StoredType]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    steps: list[_StoredNode]
    output_types: list[_StoredType]
    metadata: MetadataFields | None
    parameters: list[tuple[str, int]]


class ModelState(TypedDict):
    contents: StoredGraph
    memory_limit: int | None  # None follows the process that opens the pickle
    precision: str
    threads: NotRequired[int]
    path: NotRequired[str | None]  # of a session
    # 0.1.0 stored these instead.
    _contents: NotRequired[OnnxGraph]
    _memory_limit: NotRequired[int]


def _stored_node(node: OnnxNode) -> _StoredNode:
    return _StoredNode(
        operator=node.operator,
        name=node.name,
        inputs=node.inputs,
        outputs=node.outputs,
        attributes={
            name: stored_graph(value) if isinstance(value, OnnxGraph) else value
            for name, value in node.attributes.items()
        },
        opset=node.opset,
    )


def stored_graph(graph: OnnxGraph) -> StoredGraph:
    return StoredGraph(
        opset=graph.opset,
        inputs={name: (dtype, shape) for name, (dtype, shape) in graph.inputs.items()},
        outputs=graph.outputs,
        weights=graph.weights,
        steps=list(map(_stored_node, graph.nodes)),
        output_types=[(dtype, shape) for dtype, shape in graph.output_types],
        metadata=graph.metadata,
        parameters=list(graph.parameters),
    )


def _restored_node(stored: _StoredNode) -> OnnxNode:
    attributes = {
        name: restored_graph(value) if isinstance(value, dict) else value
        for name, value in stored["attributes"].items()
    }
    return OnnxNode(
        stored["operator"],
        stored["name"],
        stored["inputs"],
        stored["outputs"],
        attributes,
        stored.get("opset", 0),
    )


def restored_graph(stored: StoredGraph) -> OnnxGraph:
    return OnnxGraph(
        opset=stored["opset"],
        inputs={name: TensorType(*declared) for name, declared in stored["inputs"].items()},
        outputs=stored["outputs"],
        weights=stored["weights"],
        nodes=list(map(_restored_node, stored["steps"])),
        output_types=[TensorType(*declared) for declared in stored.get("output_types", ())],
        metadata=stored.get("metadata"),
        parameters=stored.get("parameters", ()),
    )
