"""Branches, loops and sequences."""

import re

import onnx
from onnx import helper
from onnx_builder import type_code

from onnx_recipes.parts import (
    an_axis,
    computed_length,
    length_of,
    maybe,
    move,
    recipe,
    some,
)


@recipe(2)
def branch(g):
    x = some(g, "fi", range(1, 5))
    on_length = g.node(g.pick("Equal", "Greater"), length_of(g, x, an_axis(g, x.ndim)), g.ints(g.pick(1, 3)))

    def body(name, operator, *inputs):
        name = f"{on_length.name} {name}"
        output = helper.make_tensor_value_info(name, type_code(x.dtype), None)
        return helper.make_graph([helper.make_node(operator, inputs, [name])], name, [], [output])

    branches = {
        "then_branch": body("then", "Neg", x.name),
        "else_branch": body("else", "Add", x.name, x.name),
    }
    g.node("If", g.pick(on_length, on_length, g.input([], "bool")), reads=[x], **branches)


def _body(x, text, rank=0):
    """In the text, X is x and T its type, which has `rank` axes if that is given."""
    element = onnx.TensorProto.DataType.Name(type_code(x.dtype)).lower()
    text = re.sub(r"\bX\b", x.name, re.sub(r"\bT\b", f"{element}[{','.join('?' * rank)}]", text))
    return onnx.parser.parse_graph(f"body {text}")


@recipe(2)
def branches_of_two_shapes(g):
    x = some(g, "fi", range(1, 5), exact=True, empty=False)
    on_data = g.node("Greater", g.node("ReduceMax", x, keepdims=0, rounds=False), g.constant(2, x.dtype))
    branches = {
        "then_branch": _body(x, f"() => (T a) {{ a = Concat<axis={an_axis(g, x.ndim)}>(X, X) }}"),
        "else_branch": _body(x, "() => (T b) { b = Transpose(X) }"),
    }
    move(g, "If", on_data, reads=[x], **branches)


@recipe(4)
def loop(g):
    x = some(g, "fi", range(1, 4), exact=True, empty=False)
    step = g.pick("Add(s, X)", "Sub(X, s)", "Abs(s)", "Concat<axis=0>(s, X)")
    going = g.pick(
        "Identity(c)",
        "Less(i, two) two = Constant<value = int64 {2}>()",
        "Less(low, high) low = ReduceMax<keepdims=0>(s) high = ReduceMax<keepdims=0>(t)",
    )
    stacks = "Concat" not in step and g.chance()
    body = _body(
        x,
        f"""(int64 i, bool c, T s) => (bool go, T t {", T u" * stacks})
        {{ t = {step} {"u = Neg(t)" * stacks} go = {going} }}""",
    )
    body.node.sort(key=lambda node: node.output[0] == "go")
    count = g.pick(g.ints(g.integer(1, 4)), computed_length(g, x))
    g.node("Loop", count, g.constant(True), x, body=body, reads=[x], outputs=1 + stacks)


@recipe(2)
def scan(g):
    x = some(g, "fi", range(2, 5), empty=False)
    axis = g.integer(0, x.ndim - 1)
    step, shown = g.pick("Add", "Sub", "Max"), g.pick("Neg(t)", "Transpose(t)", "Concat<axis=0>(t, e)")
    options = {
        "body": _body(x, f"(T s, T e) => (T t, T u) {{ t = {step}(s, e) u = {shown} }}", x.ndim - 1),
        "scan_input_axes": [axis],
        "scan_input_directions": maybe(g, [0], [1]),
        "scan_output_axes": maybe(g, [g.integer(0, x.ndim - 1)]),
        "scan_output_directions": maybe(g, [0], [1]),
    }
    state = g.input(x.lengths[:axis] + x.lengths[axis + 1 :], x.dtype)
    g.node("Scan", state, x, num_scan_inputs=1, outputs=2, **options)


@recipe(2)
def sequence(g):
    """It is in a branch, since a Builder's values are tensors."""
    x = some(g, "fi", range(1, 5), empty=False)
    axis, place = g.integer(0, x.ndim - 1), g.pick(0, -1)
    change = g.pick("SequenceInsert(a, b)", "SequenceInsert(a, b, i)", "SequenceConstruct(b, b)")
    text = f"""() => (T y) {{
        a = SplitToSequence<axis={axis}>(X) i = Constant<value = int64 {{{place}}}>() b = SequenceAt(a, i)
        c = {change} d = SequenceErase(c, i)
        y = ConcatFromSequence<axis={axis}, new_axis={g.integer(0, 1)}>(d)
    }}"""
    branches = dict.fromkeys(["then_branch", "else_branch"], _body(x, text))
    move(g, "If", g.pick(g.constant(True), g.input([], "bool")), reads=[x], **branches)
