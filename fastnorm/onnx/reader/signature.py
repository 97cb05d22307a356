"""What a model tells of its inputs, its outputs and itself, in ONNX Runtime's terms."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fastnorm.onnx.ir import UNDECLARED, UNNAMED, DeclaredShape, OnnxGraph, OnnxNode, TensorType
from fastnorm.onnx.reader.graphs import type_of

# Shapes follow from the elements of short constants only.
LONGEST_CONSTANT = 64


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class Metadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 2**63 - 1  # ONNX Runtime's, for a file without one
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _element_code(dtype: np.dtype | None) -> int:
    return onnx.TensorProto.UNDEFINED if dtype is None else helper.np_dtype_to_tensor_dtype(dtype)


def _lengths(shape: DeclaredShape) -> list[int | str | None]:
    return [None if length == UNNAMED else length for length in shape]


def described(name: str, value: TensorType) -> NodeArg:
    element = onnx.TensorProto.DataType.Name(_element_code(value.dtype)).lower()
    return NodeArg(name, f"tensor({element})", _lengths(value.shape or ()))


def _value_info(name: str, dtype: np.dtype | None, shape: DeclaredShape | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, _element_code(dtype), None if shape is None else _lengths(shape)
    )


def _node_proto(node: OnnxNode) -> onnx.NodeProto:
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in node.attributes.items()
        if isinstance(value, np.ndarray) or value != []
    }
    proto = helper.make_node(node.operator, node.inputs, node.outputs)
    proto.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    return proto


def _outline(graph: OnnxGraph) -> onnx.ModelProto:
    """Return a model of the nodes whose shapes ONNX can infer. The large weights are its inputs."""
    opset = graph.opset
    constants, nodes = dict(graph.weights), []
    for node in graph.nodes:
        if node.operator == "Constant" and isinstance(value := node.attributes.get("value"), np.ndarray):
            constants |= dict.fromkeys(node.outputs, value)
        elif node.opset in (0, opset) and onnx.defs.has(node.operator, opset) and not node.subgraphs:
            nodes.append(_node_proto(node))
    values = {name: TensorType(array.dtype, array.shape) for name, array in constants.items()} | graph.inputs
    short = [
        numpy_helper.from_array(array, name)
        for name, array in constants.items()
        if array.size <= LONGEST_CONSTANT and name not in graph.inputs
    ]
    outline = helper.make_graph(
        nodes, "", [_value_info(name, *declared) for name, declared in values.items()], [], short
    )
    return helper.make_model(outline, opset_imports=[helper.make_opsetid("", opset)])


def _length(declared: int | str, inferred: int | str) -> int | str:
    if isinstance(inferred, int):
        return declared if isinstance(declared, int) else inferred
    # Inference makes up such names.
    return inferred if declared == UNNAMED and not inferred.startswith("unk__") else declared


def _completed(declared: TensorType, inferred: TensorType) -> TensorType:
    shape = declared.shape
    if inferred.shape is not None and (shape is None or len(shape) == len(inferred.shape)):
        shape = tuple(map(_length, shape or [UNNAMED] * len(inferred.shape), inferred.shape))
    return TensorType(inferred.dtype if declared.dtype is None else declared.dtype, shape)


def output_types_of(graph: OnnxGraph) -> list[TensorType]:
    """As in ONNX Runtime, shape inference adds to what the file declares."""
    outline = onnx.shape_inference.infer_shapes(_outline(graph)).graph
    inferred = {value.name: value for value in (*outline.input, *outline.value_info)}
    return [
        _completed(declared, type_of(inferred[name]) if name in inferred else UNDECLARED)
        for name, declared in zip(graph.outputs, graph.output_types or [UNDECLARED] * len(graph.outputs))
    ]
