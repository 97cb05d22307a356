"""A damaged model or input gets an answer or a clear error: never a crash, a hang or an internal error."""

import numpy as np
import onnx
import pytest
from arrays import normal
from fuzzing import assert_no_fault
from machines import ROUNDS, SEED
from node_cases import models_and_feeds
from onnx_files import load
from small_models import BLOCK_MODELS_AND_FEEDS, MODELS_AND_FEEDS

import fastnorm.onnx


@pytest.mark.parametrize(("model", "feed"), MODELS_AND_FEEDS + BLOCK_MODELS_AND_FEEDS)
def test_the_small_models_run_until_they_are_damaged(model, feed):
    assert fastnorm.onnx.load(model).run(None, feed)[0].size


@pytest.mark.parametrize(
    ("call", "x", "words"),
    [
        (
            "com.microsoft.MatMulNBits<K=32, N=1, block_size=32>(x, bytes, one)",
            np.ones((1, 32), "u1"),
            "floats",
        ),
        ("ConstantOfShape(x)", np.array([2, -1]), "negative length"),
        ("MatMulInteger(x, bytes, , zeros)", np.ones((1, 1), "u1"), r"\(3,\) cannot be broadcast"),
        ("DFT(x)", np.ones((1, 200, 2), "i1"), "floats"),
        ("DepthToSpace<blocksize=0>(x)", np.ones((1, 1, 1, 1)), r"take \(float64\[1, 1, 1, 1\], blocksize=0"),
        ("com.microsoft.BiasGelu(, x)", np.ones(2), r"take \(none, float64\[2\]\)"),
    ],
)
def test_what_was_found_by_chance(call, x, words):
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    weights = {"bytes": np.ones((1, 16), "u1"), "zeros": np.ones(3, "u1"), "one": np.float32([1])}
    with pytest.raises(ValueError, match=f"node 'y': .*{words}"):
        load(f"({element}[] x) => (float[] y)", f"y = {call}", **weights)(x)


def test_a_loop_over_more_axes_than_a_kernel_takes():
    body = "y = Loop<body = b (int64 i, bool c, float[] s) => (bool c, float[] t) { t = Add(s, x) }>(n, , x)"
    x = normal((2,) * 9)
    assert np.array_equal(load("(float[] x) => (float[] y)", body, n=1)(x), 2 * x)


def test_a_scalar_that_came_as_a_vector_of_one_is_still_no_vector():
    model = load("(float x) => (float[] y)", "y = Neg(x)")
    assert model(np.float32([1])) == -1
    with pytest.raises(ValueError, match=r"'x' must have shape \(\)"):
        model(np.float32([1, 2]))


def test_small_models(tmp_path):
    assert_no_fault(tmp_path / "corpus", [[case] for case in MODELS_AND_FEEDS], SEED, 400 * ROUNDS)


def test_weights_in_blocks(tmp_path):
    assert_no_fault(tmp_path / "corpus", [[case] for case in BLOCK_MODELS_AND_FEEDS], SEED, 600 * ROUNDS)


def test_node_cases(tmp_path):
    assert_no_fault(tmp_path / "corpus", models_and_feeds(), SEED, 800 * ROUNDS)
