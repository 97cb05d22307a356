"""What a session's options put in place of parts of the model's file."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from fastnorm.graph.translating import require
from fastnorm.onnx.element_types import element_type

_PLAIN_NUMBERS = {
    ("value_float", onnx.AttributeProto.FLOAT): np.float32,
    ("value_floats", onnx.AttributeProto.FLOATS): np.float32,
    ("value_int", onnx.AttributeProto.INT): np.int64,
    ("value_ints", onnx.AttributeProto.INTS): np.int64,
}


class Overrides(NamedTuple):
    weights: Mapping[str, np.ndarray]  # arrays that nothing else holds
    lengths: Mapping[tuple[str, int], int]  # by the name of an input and the number of its axis
    folder: str = ""  # of the external weights, in place of the model's


def _with_numbers_as_tensor(attribute: onnx.AttributeProto) -> onnx.TensorProto:
    """Rewrite a Constant's plain numbers as a tensor, so that an override can be written over them."""
    numbers = np.array(
        onnx.helper.get_attribute_value(attribute), _PLAIN_NUMBERS[attribute.name, attribute.type]
    )
    attribute.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(numbers)))
    return attribute.t


def stored_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Yield all that ONNX Runtime counts as initializers, which includes Constant nodes and subgraphs'."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer[:])
    for node in graph.node[:]:
        is_constant = node.op_type == "Constant" and node.output
        for attribute in node.attribute[:]:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from stored_tensors(attribute.g)
            elif is_constant and attribute.name == "value":
                yield node.output[0], attribute.t
            elif is_constant and (attribute.name, attribute.type) in _PLAIN_NUMBERS:
                yield node.output[0], _with_numbers_as_tensor(attribute)


def free_axes(graph: onnx.GraphProto) -> dict[tuple[str, int], onnx.TensorShapeProto.Dimension]:
    """Return the free axes of the graph's inputs, with the keys of `Overrides.lengths`."""
    return {
        (value.name, axis): length
        for value in graph.input[:]
        for axis, length in enumerate(value.type.tensor_type.shape.dim)
        if not length.HasField("dim_value") or length.dim_value < 0
    }


def apply_overrides(graph: onnx.GraphProto, overrides: Overrides) -> None:
    """Write the overrides into the graph. Its own initializers may be large, so those are only checked."""
    axes = free_axes(graph) if overrides.lengths else {}
    for key, length in overrides.lengths.items():
        axes[key].dim_value = length
    if not overrides.weights:
        return
    # One set of options may serve several models, so a name that this one lacks is no mistake.
    for number, (name, tensor) in enumerate(stored_tensors(graph)):
        if (new := overrides.weights.get(name)) is None:
            continue
        require(
            (element_type(tensor.data_type), tuple(tensor.dims)) == (new.dtype, new.shape),
            f"the model has no weight {name!r} of dtype {new.dtype} and shape {new.shape}",
        )
        if number >= len(graph.initializer):
            tensor.CopyFrom(onnx.numpy_helper.from_array(new, tensor.name))
