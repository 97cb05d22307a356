"""Recognizes a node that plainly has its operator's form, so that onnx's checker need not see it.

The checker first builds the schemas of all operators, which takes longer than loading a small model.
A row of the table has an operator, the opset from which the row holds, the inputs, the outputs and the
attributes. An input or output is required (r), optional (o) or any number more (v). An attribute is required
(!) or optional (?), and has the code of its type.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from onnx import AttributeProto

from fastnorm.onnx.reader.forms_table import LAST_LISTED_OPSET, ROWS
from fastnorm.onnx.reader.functions import TENSOR, InlinedNode

_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
}


class _Form(NamedTuple):
    inputs: str
    outputs: str
    types: dict[str, int]
    required: set[str]


@cache
def _row(operator: str, opset: int) -> list[str] | None:
    found, at = None, 0
    while at := ROWS.find(f"\n{operator} ", at) + 1:
        _, since, *words = ROWS[at : ROWS.index("\n", at)].split()
        found = words if int(since) <= opset else found
    return found


def is_listed(operator: str, opset: int) -> bool:
    """Return whether the standard had the operator by that opset, as far as the table goes."""
    return _row(operator, opset) is not None


@cache
def _form(operator: str, opset: int) -> _Form | None:
    row = _row(operator, opset)
    if opset > LAST_LISTED_OPSET or row is None or row == ["deprecated"]:
        return None
    inputs, outputs, *words = row
    attributes = [word.partition("!" if "!" in word else "?") for word in words]
    types = {name: int(code) for name, _, code in attributes}
    return _Form(inputs.strip("-"), outputs, types, {name for name, mark, _ in attributes if mark == "!"})


def _fill(names: Sequence[str], places: str) -> bool:
    if places.endswith("v"):
        # The optional places before it must be there too, if only as empty names.
        if len(names) < len(places) - 1:
            return False
        places = places[:-1].ljust(len(names), "r")
    return len(names) <= len(places) and all(
        place == "o" or (at < len(names) and names[at]) for at, place in enumerate(places)
    )


def _holds_only(attribute: AttributeProto, code: int | None) -> bool:
    if attribute.type != code:
        return False
    if code == TENSOR:
        return True  # the reader of tensors checks it
    return {field.name for field, _ in attribute.ListFields()} == {"name", "type", _FIELDS.get(code)}


def has_plain_form(node: InlinedNode, opset: int) -> bool:
    """If this is true, the checker would accept the node. If not, only the checker can say."""
    form = _form(node.operator, opset)
    return (
        form is not None
        and _fill(node.inputs, form.inputs)
        and _fill(node.outputs, form.outputs)
        and bool(node.inputs or node.outputs)
        and form.required <= {*node.attributes, *node.subgraphs}
        and all(_holds_only(attribute, form.types.get(name)) for name, attribute in node.attributes.items())
    )
