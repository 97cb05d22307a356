"""Local functions and opset imports mean what ONNX's IR specification says."""

import pickle

import numpy as np
import onnx
import pytest
from arrays import assert_within, normal
from scipy.special import softmax

import fastnorm.onnx

X = normal((2, 3, 4))


def function(text, imports='"" : 18'):
    return f'<domain: "f", opset_import: [{imports}, "f" : 1]> {text}'


def parsed(body, *functions, imports='"" : 18, "f" : 1'):
    graph = f"g (float[2,3,4] x) => (float[] y) {{ {body} }}"
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> {graph} {' '.join(functions)}"
    )


def load(*arguments, **options):
    return fastnorm.onnx.load(parsed(*arguments, **options).SerializeToString())


LEAKY = function("Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
OUTER = function("Outer <s> (a) => (b) { b = f.Leaky<slope: float = @s>(a) }")
BARE = function("Bare <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
SOFT = "Soft (a) => (b) { b = Softmax(a) }"
OLD_SOFTMAX = softmax(X, (1, 2))


@pytest.mark.parametrize(
    ("call", "slope"),
    [("Leaky", 0.5), ("Leaky<slope=2.0>", 2), ("Outer", 0.5), ("Outer<s=3.0>", 3), ("Bare", 0.01)],
)
def test_an_attribute_is_the_calls_or_else_the_default(call, slope):
    assert_within(load(f"y = f.{call}(x)", LEAKY, OUTER, BARE)(X), np.where(X < 0, slope * X, X), 1e-6)


def test_a_function_runs_in_its_own_opset():
    assert_within(load("y = f.Soft(x)", function(SOFT), imports='"f" : 1')(X), softmax(X, -1), 1e-6)
    model = load("a = f.Soft(x) b = Softmax(x) y = Sub(a, b)", function(SOFT, '"" : 11'))
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        assert_within(loaded(X), OLD_SOFTMAX - softmax(X, -1), 1e-6)


def test_an_early_opset_serves_for_operators_that_have_not_changed():
    assert_within(load("y = f.N(x)", function("N (a) => (b) { b = Identity(a) }", '"" : 1'))(X), X, 0)
    with pytest.raises(ValueError, match="opset 5"):
        load("y = f.N(x)", function("N (a) => (b) { b = Neg(a) }", '"" : 5'))


@pytest.mark.parametrize("imports", ['"" : 11, "" : 13', '"" : 13, "" : 11', '"" : 11, "ai.onnx" : 13'])
def test_the_highest_import_holds(imports):
    for body in ("y = Softmax(x)", "y = ai.onnx.Softmax(x)"):
        assert_within(load(body, imports=imports)(X), softmax(X, -1), 1e-6)
    assert_within(load("y = f.Soft(x)", function(SOFT, imports))(X), softmax(X, -1), 1e-6)


def test_no_opset_is_guessed():
    with pytest.raises(ValueError, match=r"Softmax node 'y'.*not imported"):
        load("y = Softmax(x)", imports='"f" : 1')


def test_inputs_and_outputs_may_be_left_out_or_passed_through():
    clip = function("C (a, low, high) => (x, a, y) { x = Clip(a, low, high) y = Neg(x) }")
    body = 'one = Constant<value_float=1.0>() p, q = f.C(x, "", one) r, "", s = f.C(x) y = Sum(p, q, r, s)'
    assert_within(load(body, clip)(X), np.minimum(X, 1) + X, 1e-6)


def test_overloads_are_different_functions():
    model = parsed(
        "a = f.F(x) y = f.F(a)", *(function(f"F (a) => (b) {{ b = {name}(a) }}") for name in ("Abs", "Neg"))
    )
    with pytest.raises(ValueError, match="defined twice"):
        fastnorm.onnx.load(model.SerializeToString())
    model.functions[1].overload = model.graph.node[1].overload = "second"
    assert_within(fastnorm.onnx.load(model.SerializeToString())(X), -abs(X), 0)


CHOOSE = function(
    """Choose <other> (a, c) => (b) { x = Abs(a)
    b = If<then_branch = t () => (float[] p) { p = f.Leaky(x) }, else_branch: graph = @other>(c) }"""
)


@pytest.mark.parametrize("condition", [0, 1])
def test_a_branch_reads_the_values_where_it_is_written(condition):
    body = f"""c = Constant<value = bool {{{condition}}}>()
        y = f.Choose<other = e () => (float[] p) {{ p = f.Leaky(x) }}>(x, c)"""
    assert_within(load(body, CHOOSE, LEAKY)(X), abs(X) if condition else np.maximum(X, X / 2), 0)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = f.Leaky(x, x)", "1 inputs, not 2"),
        ("y, z = f.Leaky(x)", "1 outputs, not 2"),
        ("y = f.Leaky()", "input"),
        ("y = f.Leaky<steep=1.0>(x)", "no attribute steep"),
        ('y = f.Leaky<slope="much">(x)', "must be FLOAT, not STRING"),
        ("y = f.Join(x)", "axis"),
        ("y = f.Idle(x)", "nothing that makes its output 'b'"),
        ("y = LeakyRelu<alpha: float = @slope>(x)", "outside a function"),
    ],
)
def test_a_wrong_call_names_its_node(body, words):
    join = function("Join <along> (a) => (b) { b = Concat<axis: int = @along>(a, a) }")
    model = parsed(body, LEAKY, join, function("Idle (a) => (b) { c = Neg(a) }"))
    model.graph.node[0].name = "culprit"
    with pytest.raises(ValueError, match=f"(?s)node 'culprit.*{words}"):
        fastnorm.onnx.load(model.SerializeToString())


def test_recursion_is_refused():
    with pytest.raises(ValueError, match=r"node .*may not call itself"):
        load("y = f.A(x)", function("A (a) => (b) { b = f.B(a) }"), function("B (a) => (b) { b = f.A(a) }"))


def chain(count, body):
    calls = [
        function(f"F{depth + 1} (a) => (b) {{ {body.format(f'f.F{depth}')} }}") for depth in range(count)
    ]
    return load(f"y = f.F{count}(x)", function("F0 (a) => (b) { b = Neg(a) }"), *calls)


def test_functions_that_expand_without_end_are_refused():
    twice = "c = {0}(a) b = {0}(c)"
    assert_within(chain(6, twice)(X), X, 0)
    with pytest.raises(ValueError, match="expand to more than"):
        chain(30, twice)
    assert_within(chain(90, "b = {}(a)")(X), -X, 0)
    with pytest.raises(ValueError, match="deep"):
        chain(2000, "b = {}(a)")


def test_branches_that_multiply_through_attributes_are_refused():
    both = function("Both <g> (c) => (b) { b = If<then_branch: graph = @g, else_branch: graph = @g>(c) }")
    body = f"y = Sum({', '.join('x' * 2000)})"
    for _ in range(25):
        body = f"y = f.Both<g = g () => (float[] y) {{ {body} }}>(x)"
    with pytest.raises(ValueError, match="expand to more than"):
        load(body, both)
