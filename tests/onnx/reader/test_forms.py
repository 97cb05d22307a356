"""The table of forms spares a model onnx's checker, and accepts nothing that the checker would refuse."""

import random
import runpy
from pathlib import Path

import onnx
import pytest
from onnx import AttributeProto, helper

import fastnorm as fn
from fastnorm.onnx.reader.forms import has_plain_form
from fastnorm.onnx.reader.forms_table import LAST_LISTED_OPSET, ROWS
from fastnorm.onnx.reader.functions import InlinedNode

OPSET = min(LAST_LISTED_OPSET, onnx.defs.onnx_opset_version())
VALUES = {
    AttributeProto.FLOAT: 0.5,
    AttributeProto.INT: 1,
    AttributeProto.STRING: "a",
    AttributeProto.FLOATS: [0.5],
    AttributeProto.INTS: [1, 2],
    AttributeProto.STRINGS: ["a"],
    AttributeProto.TENSOR: helper.make_tensor("t", onnx.TensorProto.FLOAT, [], [1.0]),
}


def _random_attribute(rng, name, code):
    is_usual = code in VALUES and rng.random() < 0.95
    attribute = helper.make_attribute(name, VALUES[code] if is_usual else rng.choice([0.5, 1, "a", [1]]))
    if attribute.type != AttributeProto.TENSOR and rng.random() < 0.05:
        attribute.f = 1
    return attribute


def _random_names(rng, fewest, most):
    count = rng.randint(max(fewest - 1, 0), min(most, fewest + 6) + 1) if rng.random() < 0.5 else fewest
    return [f"v{place}" * (rng.random() < 0.9) for place in range(count)]


def test_the_checker_accepts_every_node_of_a_plain_form():
    rng, accepted, context = random.Random(0), 0, onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    for schema in onnx.defs.get_all_schemas_with_history():
        declared = {name: attribute.type.value for name, attribute in schema.attributes.items()}
        for _ in range(0 if schema.domain or schema.since_version > OPSET else 12):
            opset = rng.choice([schema.since_version, rng.randint(1, OPSET)])
            attributes = {
                name: _random_attribute(rng, name, code)
                for name, code in (declared | {"unknown": AttributeProto.INT}).items()
                if rng.random() < (0.8 if name in declared else 0.05)
            }
            inputs = _random_names(rng, schema.min_input, schema.max_input)
            outputs = _random_names(rng, schema.min_output, schema.max_output)
            if has_plain_form(InlinedNode(schema.name, "", inputs, outputs, attributes, {}, opset), opset):
                node = onnx.NodeProto(
                    op_type=schema.name, input=inputs, output=outputs, attribute=attributes.values()
                )
                context.opset_imports, accepted = {"": opset}, accepted + 1
                onnx.checker.check_node(node, context)
    assert accepted > 1000


@pytest.mark.parametrize("inputs", [[], ["n"]])
def test_a_loop_without_the_places_of_its_optional_inputs_is_refused_as_it_loads(inputs):
    body = onnx.parser.parse_graph("body (int64 i, bool c) => (bool d, int64 j) {d = Not(c) j = Neg(i)}")
    graph = onnx.parser.parse_graph("main (int64 n) => (int64[] y) {}")
    graph.node.append(helper.make_node("Loop", inputs, ["y"], body=body))
    with pytest.raises(ValueError, match="input size"):
        fn.onnx.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))


def test_the_table_is_the_standards():
    rows = runpy.run_path(str(Path(__file__).parents[3] / "tools/write_node_forms.py"))["rows"]
    # The last opset of a release may still be changed by the next.
    settled = [row for row in ROWS.splitlines(keepends=True)[1:] if int(row.split()[1]) < OPSET]
    expected = list(rows(OPSET - 1))
    if OPSET < LAST_LISTED_OPSET:
        # A later release may add a form to an earlier opset, as one did for Attention.
        settled = [row for row in settled if row in expected]
    assert settled == expected
