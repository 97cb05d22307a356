"""Corners of single operators that ONNX's own node tests leave out."""

import ml_dtypes
import numpy as np
import pytest
from arrays import assert_within, normal
from onnx_files import load


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ii", [(3, 3)]),
        ("ijiji,kjk->ki", [(2, 3, 2, 3, 2), (4, 3, 4)]),
        ("ba", [(2, 3)]),
        ("i,i", [(3,), (3,)]),
        (",ij->j", [(), (2, 3)]),
        ("...ij, ...jk -> ...ki", [(5, 1, 2, 3), (4, 3, 2)]),
        ("a...b,bc,cda->d...", [(2, 5, 3), (3, 4), (4, 6, 2)]),
        ("abx,cby->ca", [(2, 1, 4), (5, 3, 2)]),
        ("bi,bj->bij", [(0, 2), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    names, arrays = "abc"[: len(shapes)], [normal(shape) for shape in shapes]
    signature = f"({', '.join(f'float[] {name}' for name in names)}) => (float[] y)"
    found = load(signature, f'y = Einsum<equation="{equation}">({", ".join(names)})')(*arrays)
    assert_within(found, np.einsum(equation, *arrays), 1e-4)


@pytest.mark.parametrize("equation", ["iii->i", "ij->ii", "i.j", "ij->k", "i", "ij,jk"])
def test_an_einsum_that_is_refused(equation):
    with pytest.raises(ValueError, match="Einsum"):
        load("(float[2,2] x) => (float[] y)", f'y = Einsum<equation="{equation}">(x)')(normal((2, 2)))


CHOICE = """y = If<then_branch = a () => (float[] p) {{ p = {}(later) }},
    else_branch = b () => (float[] q) {{
        q = If<then_branch = d () => (float[] r) {{ r = Neg(x) }},
               else_branch = e () => (float[] s) {{ s = Add(x, later) }}>(c) }}>(c)
    later = Abs(x)"""


def test_branches_read_the_values_around_them():
    model, x = load("(float[3] x, bool c) => (float[] y)", CHOICE.format("Sqrt")), normal((3,))
    for condition in (True, False, True):
        assert_within(model(x, condition), np.sqrt(abs(x)) if condition else x + abs(x), 1e-6)


def test_a_branch_is_checked_when_it_is_loaded():
    for operator, words in (("StringNormalizer", "operator StringNormalizer"), ("Add", "input size 1")):
        with pytest.raises(ValueError, match=words):
            load("(float[3] x, bool c) => (float[] y)", CHOICE.format(operator))


def test_a_branch_on_the_elements_of_a_large_array():
    body = f"m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m) {CHOICE.format('Sqrt')}"
    x = normal((2000,))
    assert_within(load("(float[n] x) => (float[] y)", body)(x), np.sqrt(abs(x)), 1e-6)


@pytest.mark.parametrize(
    ("call", "shape", "value"),
    [
        ("ReduceSum(x, first)", (7000, 2), 1),
        ("ReduceL1(x, first)", (7000, 2), 1),
        ("ReduceLogSum(x, first)", (7000, 2), 100),
        ("ReduceL2(x)", (70, 2), 300),
        ("CumSum(x, first)", (7000, 2), 1),
        ("LogSoftmax(x)", (2, 70000), 1),
        ("Mean(x, x)", (2, 2), 60000),
        ("Gemm<alpha=0.1>(x, x)", (2, 2), 300),
        ("ReduceMean(x, first)", (7000, 2), 1),
        ("GlobalAveragePool(x)", (1, 2, 70, 100), 1),
    ],
)
@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_sixteen_bit_sums_neither_stall_nor_overflow(call, shape, value, name, dtype):
    x = np.full(shape, value, dtype)
    found = load(f"({name}[] x) => ({name}[] y)", f"y = {call}", first=[0])(x)
    expected = load("(float[] x) => (float[] y)", f"y = {call}", first=[0])(np.float32(x))
    assert found.dtype == dtype
    assert_within(np.float32(found), expected, 2**-7 * abs(expected))


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("LogSoftmax<axis=0>(x)", (0, 3, 4)),
        ("ReduceMean<keepdims=0>(x)", ()),
        ("Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", (0, 3, 4)),
    ],
)
def test_an_empty_batch(call, shape):
    found = load("(float[n,3,4] x) => (float[] y)", f"y = {call}", 23)(normal((0, 3, 4)))
    assert found.shape == shape and not found.any()


def test_the_bounds_of_clip_add_no_axes():
    assert (
        load("(float x) => (float[] y)", "y = Clip(x, low)", low=np.float32([1]))(np.float32(0)).shape == ()
    )


def test_a_sequence_past_the_memory_limit_is_refused():
    model = load("(float[t,1,1] x) => (float[] y)", "y = LSTM<hidden_size=1>(x, w, w)", w=normal((1, 4, 1)))
    with pytest.raises(MemoryError, match="memory_limit"):
        model(np.broadcast_to(np.float32(0), (10**14, 1, 1)))
