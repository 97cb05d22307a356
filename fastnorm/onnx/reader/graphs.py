"""Turns protobuf's graphs into OnnxGraphs, and gathers all in them that is not supported."""

import graphlib
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import onnx

from fastnorm.arrays.arguments import is_real
from fastnorm.graph.translating import require
from fastnorm.onnx.element_types import element_type
from fastnorm.onnx.ir import UNDECLARED, UNNAMED, Attribute, OnnxGraph, OnnxNode, TensorType
from fastnorm.onnx.reader.appends import with_appends_stacked
from fastnorm.onnx.reader.forms import is_listed
from fastnorm.onnx.reader.functions import TENSOR, InlinedGraph, InlinedNode
from fastnorm.onnx.reader.nibbles import NIBBLE_TYPES
from fastnorm.onnx.reader.schemas import (
    FIRST_OPSET,
    LAST_OPSET,
    attribute_defaults,
    opset_problems,
    schema_of,
)
from fastnorm.onnx.reader.weights import TensorReader
from fastnorm.onnx.translations.standard.experimental import EXPERIMENTAL
from fastnorm.onnx.translations.table import TRANSLATIONS, translation_at

# Equal attributes of up to this many bytes are decoded and checked once.
_LARGEST_SHARED = 256
# ONNX Runtime takes these in the standard's domain, also in opsets that lack them.
_BORROWED = {"LayerNormalization", "SimplifiedLayerNormalization", *EXPERIMENTAL}
# The value of an attribute, as onnx.helper gives it.
_RawAttribute = int | float | bytes | onnx.TensorProto | list["_RawAttribute"]


class GraphReader:
    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
        self.problems: list[str] = []
        self.to_check: list[InlinedNode] = []  # one standard node of each signature
        self._checked: dict[Hashable, tuple[dict[str, Attribute], int]] = {}  # by signature
        # By the id of a message, which is held so that the id stays its own. Calls of a function share these.
        self._arrays: dict[int, tuple[onnx.TensorProto, np.ndarray]] = {}
        self._decoded: dict[int, tuple[onnx.AttributeProto, tuple[Hashable, Attribute]]] = {}
        # By the bytes of a message, if it is short.
        self._attributes: dict[Hashable, tuple[Hashable, Attribute]] = {}

    def _array(self, tensor: onnx.TensorProto, is_weight: bool = False) -> np.ndarray:
        if id(tensor) not in self._arrays:
            read = self._tensors.weight_of if is_weight else self._tensors.array_of
            self._arrays[id(tensor)] = tensor, read(tensor)
        return self._arrays[id(tensor)][1]

    def _value(self, value: _RawAttribute) -> Attribute:
        if isinstance(value, list):
            return list(map(self._value, value))
        if isinstance(value, onnx.TensorProto):
            return self._array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _attribute(self, message: onnx.AttributeProto) -> tuple[Hashable, Attribute]:
        """Return a key that tells the attribute from others, and its value."""
        if id(message) not in self._decoded:
            # Serializing a large tensor would copy it.
            is_tensor = message.type == TENSOR and not message.ref_attr_name
            is_large = is_tensor and math.prod(message.t.dims[:]) > _LARGEST_SHARED
            data = b"" if is_large else message.SerializeToString()
            key = data if 0 < len(data) <= _LARGEST_SHARED else id(message)
            if key not in self._attributes:
                value = message.t if is_tensor else onnx.helper.get_attribute_value(message)
                self._attributes[key] = key, self._value(value)
            self._decoded[id(message)] = message, self._attributes[key]
        return self._decoded[id(message)][1]

    def graph(
        self, body: InlinedGraph, opset: int = 0, lifted: Sequence[np.ndarray | None] = ()
    ) -> OnnxGraph:
        graph, renamed, inlined_nodes = body
        self.problems += ["sparse weights"] * bool(graph.sparse_initializer)
        for tensor in graph.initializer[:]:
            if element_type(tensor.data_type) is None and tensor.data_type not in NIBBLE_TYPES:
                self.problems.append(f"weights of type {onnx.TensorProto.DataType.Name(tensor.data_type)}")
        inputs, nodes = {renamed(value.name): type_of(value) for value in graph.input}, []
        weights = {
            renamed(tensor.name): self._array(tensor, True) if array is None else array
            for tensor, array in itertools.zip_longest(graph.initializer[:], lifted)
        }
        for node in inlined_nodes:
            constant = self._constant(node) if node.operator == "Constant" else None
            if constant is None or node.outputs[0] in weights or node.outputs[0] in inputs:
                nodes += self._nodes(node)
            else:
                weights[node.outputs[0]] = constant
        outputs = [renamed(value.name) for value in graph.output]
        return OnnxGraph(opset, inputs, outputs, weights, nodes, list(map(type_of, graph.output)))

    def _constant(self, node: InlinedNode) -> np.ndarray | None:
        """Half of an exporter's nodes are Constants. A plain Constant becomes a weight."""
        is_usual = len(node.outputs) == len(node.attributes) == 1 and node.outputs[0] and not node.inputs
        if (
            is_usual
            and not node.subgraphs
            and "value" in node.attributes
            and FIRST_OPSET <= (node.opset or 0) <= LAST_OPSET
        ):
            _, value = self._attribute(node.attributes["value"])
            return value if type(value) is np.ndarray and is_real(value.dtype) else None
        return None

    def _subgraph(self, body: InlinedGraph) -> OnnxGraph:
        """A subgraph's inputs are the values that it reads from the graphs around it."""
        subgraph = self.graph(body)
        own = {name: declared for name, declared in subgraph.inputs.items() if name not in subgraph.weights}
        made = {"", *own, *subgraph.weights, *(name for node in subgraph.nodes for name in node.outputs)}
        used = [*(name for node in subgraph.nodes for name in node.inputs), *subgraph.outputs]
        inputs = {name: UNDECLARED for name in used if name not in made}
        return subgraph._replace(
            inputs=inputs,
            nodes=sorted_nodes(subgraph._replace(inputs=own | inputs)),
            parameters=[(name, len(declared.shape or ())) for name, declared in own.items()],
        )

    def need_tensors(self, what: str, values: Iterable[onnx.ValueInfoProto]) -> None:
        names = [
            value.name for value in values if value.type.WhichOneof("value") not in (None, "tensor_type")
        ]
        self.problems += [f"{what} {name!r}, which is no tensor" for name in names]

    def _nodes(self, node: InlinedNode) -> list[OnnxNode]:
        nodes = [self._node(node)]
        if node.operator == "Loop" and (body := node.subgraphs.get("body")):
            nodes = with_appends_stacked(nodes[0])
            left = dict(nodes[0].subgraphs["body"].parameters)
            self.need_tensors(
                "a Loop's state", (value for value in body.graph.input if body.renamed(value.name) in left)
            )
        return nodes

    def _node(self, node: InlinedNode) -> OnnxNode:
        operator, inputs, outputs = node.operator, list(node.inputs), list(node.outputs)
        # The number of a Split's outputs decides their lengths.
        while outputs and not outputs[-1] and operator != "Split":
            outputs.pop()
        if operator not in TRANSLATIONS:
            self.problems.append(f"operator {operator}")
            return OnnxNode(operator, node.name, inputs, outputs, {})
        # The signature is all that the checks look at.
        signature: list[Hashable] = [operator, node.opset, *map(bool, inputs), None, *map(bool, node.outputs)]
        attributes: dict[str, Attribute] = {}
        for name, message in node.attributes.items():
            key, attributes[name] = self._attribute(message)
            signature.append((name, key))
        # A model has few kinds of node, and each is checked once.
        kind = None if node.subgraphs else tuple(signature)
        if (checked := self._checked.get(kind)) is None:
            for name, body in node.subgraphs.items():
                attributes[name] = subgraph = self._subgraph(body)
                inputs += subgraph.inputs
            checked = self._check(node, attributes, inputs, len(outputs))
            if kind:
                self._checked[kind] = checked
        return OnnxNode(operator, node.name, inputs, outputs, checked[0].copy(), checked[1])

    def _check(
        self, node: InlinedNode, attributes: dict[str, Attribute], inputs: list[str], outputs: int
    ) -> tuple[dict[str, Attribute], int]:
        """Note what is not supported. Return the attributes that matter, and the opset to translate by."""
        operator = node.operator
        is_borrowed = operator in _BORROWED and not is_listed(operator, node.opset or 0)
        is_standard = "." not in operator and not is_borrowed
        if is_standard and node.opset is None:
            raise ValueError(f"{operator} node {node.name!r}: the standard opset is not imported")
        opset = self._opset(operator, node.opset or 0) if is_standard else 0
        translation = translation_at(operator, opset)
        # An attribute that is not supported does no harm at its default.
        for name, message in node.attributes.items():
            default = (
                None if name in translation.attributes else attribute_defaults(operator, opset).get(name)
            )
            if default and message.type == default.type and attributes[name] == self._attribute(default)[1]:
                del attributes[name]
        for problem in translation.unsupported(attributes, inputs, outputs):
            self.problems.append(f"{operator} {problem}")
        if is_standard:
            self.to_check.append(node._replace(opset=opset))
        return attributes, opset

    def _opset(self, operator: str, opset: int) -> int:
        """An early opset will do for operators that had not changed by the first supported."""
        if FIRST_OPSET <= opset <= LAST_OPSET and operator != "Scan":
            return opset
        if 0 < opset < FIRST_OPSET and (schema := schema_of(operator, FIRST_OPSET)):
            opset = FIRST_OPSET if schema.since_version <= opset else opset
        self.problems += opset_problems(opset)
        self.problems += ["Scan of opset 8, with a batch axis"] * ((operator, opset) == ("Scan", 8))
        return min(max(opset, FIRST_OPSET), LAST_OPSET)


def type_of(value: onnx.ValueInfoProto) -> TensorType:
    tensor = value.type.tensor_type
    lengths = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or UNNAMED
        for axis in tensor.shape.dim
    ]
    return TensorType(element_type(tensor.elem_type), tuple(lengths) if tensor.HasField("shape") else None)


def sorted_nodes(graph: OnnxGraph) -> list[OnnxNode]:
    """Check that each value is made once, and return the nodes in topological order."""
    nodes, producers = graph.nodes, dict.fromkeys(["", *graph.inputs, *graph.weights], -1)
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers:
                raise ValueError(f"the value {name!r} is made twice")
            producers[name] = number
    require(all(graph.outputs), "an output has no name")
    for name in (*graph.outputs, *(name for node in nodes for name in node.inputs)):
        if name not in producers:
            raise ValueError(f"nothing makes the value {name!r}")
    # The file's own order, where it is valid, keeps fewer values alive at once.
    if all(producers[name] < number for number, node in enumerate(nodes) for name in node.inputs):
        return nodes
    needs = {number: [producers[name] for name in node.inputs] for number, node in enumerate(nodes)}
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order() if number >= 0]
    except graphlib.CycleError as error:
        raise ValueError(
            f"its graph has a cycle: {' -> '.join(nodes[number].name for number in error.args[1])}"
        ) from None
