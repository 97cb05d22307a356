"""With precision="int8", products of rotated bytes keep their bound on every row, and overflow on none."""

import pickle
from functools import reduce

import hard_data
import numpy as np
import onnx
import pytest
from arrays import FLOAT32, assert_same_bits
from fresh_data import fresh_normal, fresh_rng
from integer_products import IntegerProducts, relative_error
from machines import each_integer_isa  # noqa: F401
from onnx_files import model_of
from oracles import conv2d

import fastnorm as fn
from fastnorm.cli import main
from fastnorm.executor import kernels
from fastnorm.launch.matmul import rotated

pytestmark = pytest.mark.usefixtures("each_integer_isa", "_with_bytes")
BYTES = IntegerProducts("int8", "int8", 0.05)
on_bytes, product, check = BYTES.run, BYTES.product, BYTES.check
bytes_pay = rotated.bytes_pay


@pytest.fixture
def _with_bytes(each_integer_isa, monkeypatch):  # noqa: F811
    if not bytes_pay(512, 512, FLOAT32):
        pytest.skip('"int8" is "fast" here')
    monkeypatch.setattr(rotated, "bytes_pay", lambda depth, columns, dtype: dtype == FLOAT32)


def test_any_sizes():
    rng = fresh_rng(0)
    for rows in (*range(1, 14), 49, 197, 251, 1100):
        depth, columns = rng.choice([64, 65, 97, 192, 256, 257, 700]), rng.choice([48, 49, 81, 150, 600])
        x, weight = fresh_normal((rows, 2 * depth))[:, ::2], fresh_normal((columns, depth), seed="weight")
        assert 1e-3 < relative_error(product(x, weight), x.astype(float) @ weight.T) < 0.017


def test_weights_are_rounded_as_finely_with_sums_of_any_width():
    """Rows that the rotation makes one-hot are exact, so the error is the weights' alone."""
    x, weight = unrotated(np.eye(256)), fresh_normal((100, 256), seed="weight")
    assert relative_error(product(x, weight), x.astype(float) @ weight.T) < 0.0072


def test_the_first_and_last_layers_keep_16_bits_where_bytes_are_coarse():
    x, weights = fresh_normal((5, 128)), [fresh_normal((128, 128), seed=str(seed)) / 11 for seed in range(32)]
    logits = fresh_normal((128, 512), seed="logits")
    compiled = fn.compile(
        lambda x: reduce(lambda x, w: np.tanh(x @ w), weights, x) @ logits, precision="int8"
    )
    spared = 2 * kernels.integers[FLOAT32].byte_dot_saturates
    expected = [False] * spared + [True] * (32 - 2 * spared) + [False] * spared + [True]
    for given in (x, x[:1]):
        assert [
            "int8" in line for line in compiled.explain(given).split("\n") if "linear" in line
        ] == expected
    assert_same_bits(compiled(x[:1]), compiled(x)[:1])


def test_outlying_features_cost_no_accuracy():
    x, weight = fresh_normal((50, 768)), fresh_normal((100, 768), seed="weight")
    x[:, [5, 300, 301, 700]] *= 60
    assert relative_error(product(x, weight), x.astype(float) @ weight.T) < 0.014


def test_features_in_unlike_units():
    rng = fresh_rng(0)
    x, weight = hard_data.in_unlike_units(
        rng, fresh_normal((50, 300)), fresh_normal((100, 300), seed="weight")
    )
    assert relative_error(product(x, weight), x.astype(float) @ weight.T) < 0.04


def unrotated(blocks):
    """Return the rows that the rotation turns into these, which have whole chunks in one block."""
    hadamard, chunks = np.ones((1, 1)), blocks.shape[1] // 64
    for _ in range(6):
        hadamard = np.kron(hadamard, [[1, 1], [1, -1]]) / 2**0.5
    mixing = np.array([[1, 1], [1, -1]]) / 2**0.5 if chunks == 2 else np.eye(chunks) - 2 / chunks
    return (blocks @ np.kron(mixing, hadamard) * rotated._signs(64 * chunks)).astype(FLOAT32)


@pytest.mark.parametrize("depth", [64, 128, 192, 256])
@pytest.mark.usefixtures("unsurveyed")
def test_no_sum_overflows(depth):
    """Rows parallel to a column give the largest sums, the more so if they are bunched once rotated."""
    places = np.arange(depth)
    kinds = [places < count for count in (1, 2, 3, 8, 9, 16, 32, depth)]
    kinds += [np.isin(places, [0, apart]) for apart in (4, 8, 16)] + [*np.sign(fresh_normal((4, depth)))]
    rows = np.concatenate([kinds, np.negative(kinds, dtype=float)])
    check(unrotated(rows), unrotated(rows))
    check(rows.astype(FLOAT32), rows.astype(FLOAT32))


@pytest.mark.parametrize(
    ("left", "right"), [(1e-32, 1e10), (1e10, 1e-32), (1e36, 1e-10), (1e-10, 1e31), (0, 1)]
)
@pytest.mark.usefixtures("unsurveyed")
def test_the_ends_of_the_number_range(left, right):
    check(fresh_normal((9, 300)) * np.float32(left), fresh_normal((50, 300)) * np.float32(right))


def test_a_row_does_not_depend_on_its_batch_or_on_the_threads():
    x, weight = fresh_normal((1000, 300)) + 1, fresh_normal((200, 300), seed="weight")
    layer = fn.compile(lambda x: x @ weight.T, precision="int8")
    expected = product(x, weight)
    for rows in (slice(3, 4), slice(10, 17), slice(100, 230)):
        assert_same_bits(layer(x[rows]), expected[rows])
    for threads in (1, 3, 7):
        fn.set_num_threads(threads)
        assert_same_bits(layer(x), expected)


@pytest.mark.usefixtures("unsurveyed")
def test_what_is_not_finite_stays_in_its_row_or_column():
    x, weight = fresh_normal((40, 300)), fresh_normal((100, 300), seed="weight")
    expected = product(x, weight)
    x[3, 7], x[9, 299], x[11, 100], weight[5, 0] = np.nan, np.inf, -np.inf, np.nan
    expected[[3, 9, 11]] = expected[:, 5] = np.nan
    np.testing.assert_array_equal(product(x, weight), expected)


def test_a_layer_with_bias_residual_and_activation():
    x, weight, bias = (
        fresh_normal((2, 37, 96)),
        fresh_normal((96, 96), seed="weight") / 10,
        fresh_normal((96,)),
    )

    def layer(x):
        return np.maximum(x @ weight + bias + x, 0) * x

    assert relative_error(on_bytes(layer, x), layer(x.astype(float))) < 0.01


@pytest.mark.parametrize("stride", [1, 2])
def test_each_image_is_centred_by_itself(stride):
    x = fresh_normal((3, 140, 25, 31)) + 10 * fresh_normal((3, 140, 1, 1), seed="means")
    weight, bias = fresh_normal((150, 140, 1, 1), seed="weight"), fresh_normal((150,))
    exact = conv2d(x, weight, bias, stride=stride)
    prepared = pickle.loads(pickle.dumps(fn.PreparedConv2d(weight, bias, stride=stride, precision="int8")))
    for found in (
        fn.conv2d(x, weight, bias, stride=stride, precision="int8"),
        prepared(x),
        on_bytes(lambda x: fn.conv2d(x, weight, bias, stride=stride), x),
    ):
        assert 5e-4 < relative_error(found, exact) < 2e-3
    assert_same_bits(prepared(x[1:2]), prepared(x)[1:2])


@pytest.mark.parametrize("mark", hard_data.MARKS)
def test_marked_pixels_do_not_spoil_the_others(mark):
    x, weight = fresh_normal((1, 128, 16, 16)) + 1, fresh_normal((128, 128, 1, 1), seed="weight")
    exact, x[:, :, :8] = conv2d(x, weight), mark
    assert relative_error(fn.conv2d(x, weight, precision="int8")[:, :, 8:], exact[:, :, 8:]) < 0.017


def test_an_onnx_model_its_pickle_and_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, weight = fresh_normal((20, 200)), fresh_normal((200, 150), seed="weight")
    onnx.save(model_of("(float[n, 200] x) => (float y)", "y = MatMul(x, w)", w=weight), "model.onnx")
    np.save("x.npy", x)
    assert main(["run", "model.onnx", "x.npy", "-o", "y.npy", "--precision", "int8"]) == 0
    model = pickle.loads(pickle.dumps(fn.onnx.load("model.onnx", precision="int8")))
    for found in (model(x), np.load("y.npy")):
        assert_same_bits(found, product(x, weight.T))


def test_a_layer_that_decides_an_index_keeps_the_default():
    x, weight, table = (
        fresh_normal((20, 200)),
        fresh_normal((200, 150), seed="weight"),
        np.arange(9, dtype="f"),
    )

    def look_up(x):
        return np.asarray(table, like=x)[np.clip(x @ weight, 0, 8).astype(int)]

    assert_same_bits(fn.compile(look_up, precision="int8")(x), fn.compile(look_up)(x))


def test_what_bytes_do_not_suit_is_as_with_fast(monkeypatch):
    monkeypatch.setattr(rotated, "bytes_pay", bytes_pay)
    x, image = fresh_normal((30, 256)), fresh_normal((1, 256, 7, 7))
    narrow, table, wide = fresh_normal((256, 48)), np.eye(256, dtype="f"), fresh_normal((256, 256, 3, 3))
    for function, given in (
        (lambda x: x @ narrow, x),
        (lambda x: x @ table, x),
        (lambda x: fn.conv2d(x, wide, padding=1), image),
        (lambda x: fn.conv2d(x, wide[..., :1, :1]), image),
    ):
        coarse, fast = (fn.compile(function, precision=precision) for precision in ("int8", "fast"))
        assert "int8" not in coarse.explain(given)
        assert_same_bits(coarse(given), fast(given))
