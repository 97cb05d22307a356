"""What a model tells of its inputs, its outputs and itself, in ONNX Runtime's terms."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fastnorm.onnx.reader.contents import Contents, Input, Step, type_of

# Shapes follow from the elements of short constants only.
_LONGEST_CONSTANT = 64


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


def _code(dtype: np.dtype | None) -> int:
    return onnx.TensorProto.UNDEFINED if dtype is None else helper.np_dtype_to_tensor_dtype(dtype)


def _lengths(shape: tuple[int | str, ...]) -> list[int | str | None]:
    return [None if length == "?" else length for length in shape]


def described(name: str, value: Input) -> NodeArg:
    element = onnx.TensorProto.DataType.Name(_code(value.dtype)).lower()
    return NodeArg(name, f"tensor({element})", _lengths(value.shape or ()))


def _value_info(name: str, dtype: np.dtype | None, shape: tuple[int | str, ...] | None) -> Any:
    return helper.make_tensor_value_info(name, _code(dtype), None if shape is None else _lengths(shape))


def _node(step: Step) -> onnx.NodeProto:
    attributes = {
        name: numpy_helper.from_array(one) if isinstance(one, np.ndarray) else one
        for name, one in step.attributes.items()
        if isinstance(one, np.ndarray) or one != []
    }
    return helper.make_node(step.operator, step.inputs, step.outputs, **attributes)


def _outline(contents: Contents) -> onnx.ModelProto:
    """The steps that ONNX has rules for. The large weights are inputs."""
    opset = contents.opset
    constants, nodes = dict(contents.weights), []
    for step in contents.steps:
        if step.operator == "Constant" and "value" in step.attributes:
            constants |= dict.fromkeys(step.outputs, step.attributes["value"])
        elif (
            step.opset in (0, opset)
            and onnx.defs.has(step.operator, opset)
            and not any(isinstance(one, Contents) for one in step.attributes.values())
        ):
            nodes.append(_node(step))
    values = {name: Input(one.dtype, one.shape) for name, one in constants.items()} | contents.inputs
    short = [
        numpy_helper.from_array(one, name)
        for name, one in constants.items()
        if one.size <= _LONGEST_CONSTANT and name not in contents.inputs
    ]
    graph = helper.make_graph(nodes, "", [_value_info(name, *one) for name, one in values.items()], [], short)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def _length(declared: int | str, inferred: int | str) -> int | str:
    if isinstance(inferred, int):
        return declared if isinstance(declared, int) else inferred
    # Inference makes up such names.
    return inferred if declared == "?" and not inferred.startswith("unk__") else declared


def _completed(declared: Input, inferred: Input) -> Input:
    shape = declared.shape
    if inferred.shape is not None and (shape is None or len(shape) == len(inferred.shape)):
        shape = tuple(map(_length, shape or "?" * len(inferred.shape), inferred.shape))
    return Input(inferred.dtype if declared.dtype is None else declared.dtype, shape)


def outputs_of(contents: Contents) -> list[Input]:
    """As in ONNX Runtime, shape inference adds to what the file declares."""
    graph, unknown = onnx.shape_inference.infer_shapes(_outline(contents)).graph, Input(None, None)
    inferred = {one.name: one for one in (*graph.input, *graph.value_info)}
    return [
        _completed(Input(*declared), type_of(inferred[name]) if name in inferred else unknown)
        for name, declared in zip(
            contents.outputs, contents.output_types or [unknown] * len(contents.outputs)
        )
    ]
