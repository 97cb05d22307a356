"""Between the steps of a model, float16 and bfloat16 values are float32."""

import ml_dtypes
import numpy as np
import pytest
from arrays import normal
from onnx_files import model_of

import fastnorm as fn

each_half = pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)


def run(dtype, body, x, **weights):
    weights = {name: np.array(values, dtype) for name, values in weights.items()}
    model = fn.onnx.load(model_of(f"({dtype}[n, m] x) => ({dtype} y)", body, **weights).SerializeToString())
    assert "NumPy" not in model.explain({"x": np.array(x, dtype)})
    y = model(np.array(x, dtype))
    assert y.dtype == dtype
    return y.astype(float)


@each_half
def test_a_sum_of_squares_does_not_overflow(dtype):
    body = "s = Mul(x, x)  t = ReduceSum(s)  r = Sqrt(t)  y = Div(x, r)"
    np.testing.assert_allclose(run(dtype, body, [[300, 400]]), [[0.6, 0.8]], 4e-3)


@each_half
def test_a_layer_norm_whose_eps_was_rounded_to_zero(dtype):
    body = """
        m = ReduceMean(x)  c = Sub(x, m)  s = Pow(c, two)  v = ReduceMean(s)
        e = Add(v, eps)  r = Sqrt(e)  y = Div(c, r)
    """
    for size in (1e-4, 500):
        np.testing.assert_allclose(run(dtype, body, [[size, -size]], two=2, eps=0), [[1, -1]], 4e-3)


@each_half
def test_views_products_and_branches_keep_the_precision(dtype):
    body = """
        big = Add(x, offset)  t = Transpose(big)  joined = Concat<axis=0>(t, t)  back = Transpose(joined)
        top = ReduceMax<keepdims=0>(x)  positive = Greater(top, zero)
        same = If<
            then_branch = a () => (float r) { r = Abs(back) },
            else_branch = b () => (float r) { r = Neg(back) }
        >(positive)
        small = Sub(same, offset)  y = MatMul(small, matrix)
    """
    x, matrix = normal((3, 4)).astype(dtype).astype(float), normal((8, 5)).astype(dtype).astype(float)
    found = run(dtype, body, x, offset=2048, zero=0, matrix=matrix)
    np.testing.assert_allclose(found, np.hstack([x, x]) @ matrix, 8e-3, 2e-3)


def test_a_cast_still_rounds():
    body = "h = Cast<to=10>(x)  a = Abs(h)  y = Cast<to=1>(a)"
    model = fn.onnx.load(model_of("(float[n] x) => (float y)", body).SerializeToString())
    np.testing.assert_array_equal(model(np.float32([2049, -1e5, 1e-9])), [2048, np.inf, 0])


def test_a_function_of_bytes_is_computed_in_float32():
    model = fn.onnx.load(model_of("(uint8[n] x) => (uint8 y)", "y = Round(x)"))
    np.testing.assert_array_equal(model(np.uint8([0, 7, 255])), [0, 7, 255])
