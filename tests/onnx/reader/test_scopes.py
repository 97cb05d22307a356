"""A name in an inner graph hides the same name around it, as ONNX's IR specification says."""

import numpy as np
import onnx
import pytest
from onnx_files import load

import fastnorm.onnx

X = np.float32([1, 2])
# A known condition inlines the branch. A fed one makes a step, or ends a stage if the shapes differ.
CONDITIONS = pytest.mark.parametrize(
    ("condition", "otherwise"), [("known", "Neg(x)"), ("fed", "Neg(x)"), ("fed", "Concat<axis=0>(x, x)")]
)


def results(body, **weights):
    model = load("(float[2] x, bool fed) => (float[] a, float[] b)", body, known=True, **weights)
    return [output.tolist() for output in model(X, True)]


@CONDITIONS
def test_a_branchs_weight_hides_an_outer_one_only_inside(condition, otherwise):
    body = f"""a = If<then_branch = t () => (float[] r) <float w = {{10}}> {{ r = Mul(x, w) }},
                      else_branch = e () => (float[] r) {{ r = {otherwise} }}>({condition})
               b = Mul(x, w)"""
    assert results(body, w=np.float32(3)) == [[10, 20], [3, 6]]


@CONDITIONS
def test_a_branchs_outputs_go_by_place_and_not_by_name(condition, otherwise):
    body = f"""a, b = If<then_branch = t () => (float[] b, float[] a) {{ a = Add(x, x) b = Neg(x) }},
                         else_branch = e () => (float[] p, float[] x) {{ p = {otherwise} }}>({condition})"""
    assert results(body) == [[-1, -2], [2, 4]]


@CONDITIONS
def test_a_branchs_weight_may_have_the_name_of_an_input(condition, otherwise):
    body = f"""a = If<then_branch = t () => (float[] x) <float[2] x = {{5, 6}}> {{ }},
                      else_branch = e () => (float[] r) {{ r = {otherwise} }}>({condition})
               b = Neg(x)"""
    assert results(body) == [[5, 6], [-1, -2]]


@pytest.mark.parametrize("call", ["f.F(x, x)", "f.F(x, x, x)"])
@pytest.mark.parametrize("state", ["p", "left_out", "out"])
def test_a_loops_state_is_not_its_functions_value_of_that_name(call, state):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18, "f" : 1]> g (float[2] x) => (float[] y) {{ y = {call} }}
        <domain: "f", opset_import: ["" : 18]> F (p, q, left_out) => (out) {{
            n = Constant<value = int64 {{3}}>()
            out = Loop<body = b (int64 i, bool c, float[2] {state}) => (bool c, float[2] s) {{
                s = Add({state}, q)
            }}>(n, , p)
        }}""")
    assert fastnorm.onnx.load(model)(X).tolist() == [4, 8]
