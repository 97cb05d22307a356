"""What the standard says of each operator, and the check of a node against that."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import onnx

from fastnorm.graph.translating import require
from fastnorm.onnx.reader.forms import has_plain_form
from fastnorm.onnx.reader.functions import TENSOR, InlinedNode

FIRST_OPSET, LAST_OPSET = 6, onnx.defs.onnx_opset_version()
_SOME_TENSOR = onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(np.zeros(1)))


@cache
def schema_of(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


@cache
def attribute_defaults(operator: str, opset: int) -> dict[str, onnx.AttributeProto]:
    declared = getattr(schema_of(operator, opset), "attributes", {})
    return {name: attribute.default_value for name, attribute in declared.items()}


def opset_problems(opset: int) -> Iterator[str]:
    if not FIRST_OPSET <= opset <= LAST_OPSET:
        yield f"opset {opset} (only {FIRST_OPSET} to {LAST_OPSET} are)"


def check_against_schema(node: InlinedNode) -> None:
    what = f"{node.operator} node {node.name!r}"
    if node.operator == "If":
        # The checker does not know the values around a branch.
        require(len(node.inputs) == 1 and node.inputs[0], f"{what} must have one input")
        require(len(node.subgraphs) == 2, f"{what} must have two branches")
        return
    graphs = ["body"] * (node.operator in ("Loop", "Scan"))
    require(
        list(node.subgraphs) == graphs, f"{what} takes {'a body' if graphs else 'no graph'} as an attribute"
    )
    assert node.opset is not None
    # The checker rejects this group norm, and exporters write constants in the forms of later opsets.
    if node.operator == "Constant" or (node.operator == "GroupNormalization" and 18 <= node.opset < 21):
        return
    if has_plain_form(node, node.opset):
        return
    proto = onnx.NodeProto(op_type=node.operator, input=node.inputs, output=node.outputs)
    for name, attribute in node.attributes.items():
        # The checker would look for a tensor's file in the working directory.
        proto.attribute.append(_SOME_TENSOR if attribute.type == TENSOR else attribute)
        proto.attribute[-1].name = name
    proto.attribute.extend(onnx.helper.make_attribute(name, onnx.GraphProto(name=name)) for name in graphs)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": node.opset}
    try:
        onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"{what}: {error}") from None
