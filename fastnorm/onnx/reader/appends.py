"""A sequence that a Loop only appends to, as PyTorch exports a list, becomes an output that it stacks."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fastnorm.onnx.ir import OnnxGraph, OnnxNode, TensorType

_Item = TypeVar("_Item")


def _without(items: Sequence[_Item], place: int) -> list[_Item]:
    return [*items[:place], *items[place + 1 :]]


def _append_node(body: OnnxGraph, state: int) -> OnnxNode | None:
    """Return the node that appends to that state, if nothing else uses the state."""
    old, new = body.parameters[2 + state][0], body.outputs[1 + state]
    readers = [node for node in body.nodes if old in node.inputs or new in node.inputs]
    if len(readers) != 1 or old in body.outputs or body.outputs.count(new) > 1:
        return None
    (node,) = readers
    appends = node.operator == "SequenceInsert" and not any(node.inputs[2:]) and not node.attributes
    return (
        node if appends and (node.inputs[0], node.outputs) == (old, [new]) and len(node.inputs) > 1 else None
    )


def with_appends_stacked(loop: OnnxNode) -> list[OnnxNode]:
    """Return the nodes that take a Loop's place."""
    body, after = loop.subgraphs["body"], []
    inputs, outputs = loop.inputs, loop.outputs + [""] * (len(body.outputs) - 1 - len(loop.outputs))
    for state in reversed(range(min(len(body.parameters), len(body.outputs) + 1, len(inputs)) - 2)):
        if append := _append_node(body, state):
            rows = f"{outputs[state]}[rows of {append.outputs[0]}]"
            after.append(
                append._replace(
                    inputs=[inputs[2 + state], rows], outputs=[outputs[state]], attributes={"stacked": 1}
                )
            )
            inputs, outputs = _without(inputs, 2 + state), [*_without(outputs, state), rows]
            body = body._replace(
                parameters=_without(body.parameters, 2 + state),
                nodes=[node for node in body.nodes if node is not append],
                outputs=[*_without(body.outputs, 1 + state), append.inputs[1]],
                # With no rows, their type does not matter.
                output_types=[*_without(body.output_types, 1 + state), TensorType(np.dtype(bool), None)],
            )
    if not after:
        return [loop]
    return [loop._replace(inputs=inputs, outputs=outputs, attributes={"body": body}), *after]
