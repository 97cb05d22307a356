"""Damaged files, unsupported models and wrong inputs each get a message with the cause."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of
from processes import python
from systems import needs_links

import fastnorm as fn

X, WEIGHT = normal((2, 32)), normal((32, 32))
SIGNATURE = "(float[n,32] x) => (float[] y)"


def product():
    return model_of(SIGNATURE, "y = MatMul(x, w)", w=WEIGHT)


def load(model, **options):
    return fn.onnx.load(model.SerializeToString(), **options)


def test_all_that_is_unsupported_is_named_at_once():
    body = """a = StringNormalizer(x) b = Resize<mode="area", nearest_mode="even">(a, "", x)
        c, d, g, h = BatchNormalization(b, b, b, b, b)
        e = Relu<strength=2>(c) f = com.example.Relu(e) y = Cast<to=8>(f)"""
    with pytest.raises(ValueError) as error:
        load(model_of(SIGNATURE, body))
    for words in (
        "StringNormalizer",
        "mode='area'",
        "nearest_mode='even'",
        "BatchNormalization with 4 outputs",
        "strength",
        "com.example.Relu",
        "to=8",
    ):
        assert words in str(error.value)


@pytest.mark.parametrize(
    ("body", "opset", "words"),
    [
        ("a = Add(x, y) y = Relu(a)", 18, "cycle"),
        ("y = Add(x, nothing)", 18, "nothing makes the value 'nothing'"),
        ("y = Relu(x) y = Neg(x)", 18, "made twice"),
        ("y = Add(x)", 18, "input size 1"),
        ("y = Concat(x, x)", 18, "axis"),
        ("y = Relu(x)", 5, "opset 5"),
        ("y = Relu(x)", 999, "opset 999"),
    ],
)
def test_an_invalid_graph(body, opset, words):
    with pytest.raises(ValueError, match=words):
        load(model_of(SIGNATURE, body, opset))


def test_nodes_may_come_in_any_order():
    assert_same_bits(load(model_of(SIGNATURE, "y = Neg(a) a = Abs(x)"))(X), -abs(X))


def test_a_file_cut_anywhere_is_called_truncated():
    data = model_of(SIGNATURE, "y = Add(x, w)", w=X[0]).SerializeToString()
    for length in range(len(data) - 2):
        with pytest.raises(ValueError, match=r"truncated|opset 0"):
            fn.onnx.load(data[:length])


def test_a_damaged_file_gives_a_result_or_a_clear_error():
    body = "a = Conv<pads=[1,1], strides=[2]>(x, w) b = Reshape(a, s) y = Softmax<axis=0>(b)"
    data = model_of("(float[1,2,5] x) => (float[] y)", body, w=normal((1, 2, 2)), s=[-1]).SerializeToString()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(3000):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        try:
            assert fn.onnx.load(damaged)(normal((1, 2, 5))).size
        except (ValueError, TypeError, MemoryError) as error:
            refused += 1
            assert any(word in str(error) for word in ("cannot load", "node", "input", "memory")), error
    assert 1000 < refused < 3000


def test_a_git_lfs_pointer_and_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        fn.onnx.load(path := tmp_path / "m.onnx")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(ValueError, match=r"m\.onnx: it is a Git LFS pointer"):
        fn.onnx.load(path)


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "a model é").mkdir()
    onnx.save(product(), folder / "m.onnx", save_as_external_data=True, location="weights")
    return folder / "m.onnx", folder / "weights"


def test_external_weights(external):
    path, weights = external
    assert_same_bits(fn.onnx.load(path)(X), load(product())(X))
    with pytest.raises(ValueError, match="loaded by its path"):
        fn.onnx.load(path.read_bytes())
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(ValueError, match="'weights' is truncated"):
        fn.onnx.load(path)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="weights file is missing"):
        fn.onnx.load(path)


@needs_links
def test_a_link_to_weights_outside_the_folder_is_refused(external):
    path, weights = external
    weights.symlink_to(weights.rename(path.parent.parent / "weights"))
    with pytest.raises(ValueError, match="not allowed"):
        fn.onnx.load(path)


def test_weights_outside_the_folder_are_refused(external):
    path, weights = external
    outside = weights.rename(path.parent.parent / "weights")
    for location in ("../weights", str(outside)):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="outside the model's folder"):
            fn.onnx.load(path)


@pytest.mark.parametrize(
    ("outputs", "feed", "error", "words"),
    [
        (None, {"z": X}, ValueError, "no input 'z'; input 'x' is missing"),
        (None, {"x": X.T}, ValueError, r"shape \('n', 32\), not \(32, 2\)"),
        (None, {"x": X[0]}, ValueError, "shape"),
        (None, {"x": np.float64(X)}, TypeError, "dtype float32, not float64"),
        (None, X, TypeError, "dict"),
        (["w"], {"x": X}, ValueError, "output_names"),
    ],
)
def test_a_wrong_input(outputs, feed, error, words):
    with pytest.raises(error, match=words):
        load(product()).run(outputs, feed)


def test_a_shape_that_does_not_fit_names_its_node():
    with pytest.raises(ValueError, match=r"MatMul node 'y'.*\(32, 2\)"):
        load(model_of("(float[a,b] x) => (float[] y)", "y = MatMul(x, w)", w=WEIGHT))(X.T)


@pytest.mark.parametrize(
    "body",
    [
        "y = ConstantOfShape(huge)",
        "a = ConstantOfShape(huge) y = ReduceSum(a)",
        "a = ReduceSum(x) b = Expand(a, huge) y = ReduceSum(b)",
        "y = Tile(x, huge)",
        "y = Range(zero, far, one)",
        'p = Concat<axis=0>(huge, huge) y = Pad<mode="edge">(x, p)',
        'y = Resize(x, "", "", huge)',
    ],
)
def test_a_huge_plan_is_refused_before_it_allocates(body):
    weights = {"huge": [10**6, 10**6], "zero": 0, "one": 1, "far": 10**12}
    model = load(model_of(SIGNATURE, body, **weights))
    tracemalloc.start()
    with pytest.raises(MemoryError, match="memory_limit"):
        model(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20


def test_the_memory_limit_counts_all_that_is_alive_at_once():
    model, x = model_of(SIGNATURE, "a = Softmax(x) b = Softmax<axis=0>(x) y = Add(a, b)"), normal((1024, 32))
    with pytest.raises(MemoryError, match=r"256\.0 KiB"):
        load(model, memory_limit=2 * x.nbytes - 1)(x)
    assert load(model, memory_limit=2 * x.nbytes)(x).shape == x.shape


def test_shapes_given_as_inputs_get_their_own_plans_on_any_thread():
    model = load(model_of("(float[2,32] x, int64[2] s) => (float[] y)", "y = Reshape(x, s)"))
    shapes = [(2**power, 64 >> power) for power in range(7)] * 20
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda shape: model(X, shape).shape, shapes)) == shapes


def test_without_the_onnx_package_the_message_says_how_to_get_it():
    source = """
        import sys; sys.modules["onnx"] = None
        import fastnorm.cli, contextlib
        with contextlib.redirect_stderr(sys.stdout):
            fastnorm.cli.main(["explain", "m.onnx"])"""
    assert "pip install onnx" in python(source)


def test_inputs_that_are_not_supported_are_named_at_loading():
    body = """
        a = com.microsoft.Attention<num_heads=1>(x, x, x, , , , x)
        b = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x, , , , , , , x)
        y = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(x, x, x, , , x, x, , , , , , x)
    """
    with pytest.raises(ValueError, match=r"Attention with more than 6 inputs.*than 8 inputs.*than 12 inputs"):
        load(model_of("(float[1,1,16] x) => (float[] y)", body))
