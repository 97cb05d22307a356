"""With precision="fast", products of 16-bit integers keep their bound on every row, and overflow on none."""

import math

import numpy as np
import pytest
import window_oracles
from arrays import FLOAT32, assert_same_bits, assert_within
from fresh_data import fresh_normal, fresh_rng
from integer_products import IntegerProducts, relative_error
from machines import each_integer_isa, int16_on_any_cpu  # noqa: F401
from oracles import conv2d

import fastnorm as fn
from fastnorm.launch.conv import winograd_costs

pytestmark = pytest.mark.usefixtures("each_integer_isa", "int16_on_any_cpu")
INT16 = IntegerProducts("fast", "int16", 1e-3)
on_integers, product, check = INT16.run, INT16.product, INT16.check


def test_any_sizes():
    rng = fresh_rng(0)
    for rows in (*range(1, 14), 49, 197, 251):
        depth, columns = rng.choice([64, 65, 97, 256, 257, 700]), rng.choice([48, 49, 81, 150, 600])
        check(fresh_normal((rows, depth)), fresh_normal((columns, depth), seed="weight"))
    check(fresh_normal((40, 600))[:, ::2], fresh_normal((70, 300)))


@pytest.mark.parametrize("depth", [64, 256, 257, 11008])
@pytest.mark.usefixtures("unsurveyed")
def test_hostile_rows_and_columns(depth):
    """Rows parallel to a column give the largest sums, and terms at half a step the largest roundings."""
    rng = fresh_rng(depth)
    plain, places = rng.normal(size=(4, depth)), np.arange(depth)
    kinds = [
        plain,
        np.sign(plain),
        np.ones((1, depth)),
        -np.ones((1, depth)),
        plain + 100,
        plain * np.where(places == rng.integers(depth, size=(4, 1)), 1e6, 1),
        np.where(places % 256, 0.499 / 32700, 1)[None],
        np.where(places % 256, 0.501 / 32700, 1)[None],
        places < np.arange(1, 7)[:, None],
        0 * plain[:1],
    ]

    def scaled(*scales):
        return np.concatenate([kind * scale for kind in kinds for scale in scales]).astype(FLOAT32)

    check(scaled(1, 1e-30, 1e-17, 1e12, 1e24), scaled(0.1, 1))
    check(scaled(1e30), scaled(1e-9, 1e-30))
    check(scaled(1, 1e-3), scaled(1e-25, 1e20))
    check(scaled(1e-30), scaled(1e20, 1e26))


@pytest.mark.parametrize("depth", [64, 90, 128, 200, 256, 700])
@pytest.mark.usefixtures("unsurveyed")
def test_many_rows_get_the_bits_that_each_gets_alone(depth):
    """Some processors pair the terms of many rows. Lone outliers make the largest sum of a pair."""
    outliers = np.eye(depth, dtype=FLOAT32)[fresh_rng(depth).permutation(depth)]
    x, weight = (np.concatenate([fresh_normal((17, depth), seed=seed), outliers, -outliers]) for seed in "xw")
    layer = fn.compile(lambda x: x @ weight.T, precision="fast")
    assert_same_bits(layer(x), np.concatenate([layer(x[at : at + 7]) for at in range(0, len(x), 7)]))
    check(x, weight)


@pytest.mark.parametrize(("depth", "columns"), [(96, 128), (300, 320), (700, 1216), (300, 1100)])
def test_a_lone_row_gets_the_bits_that_it_has_among_others(depth, columns):
    """A lone row takes several panels at a time."""
    x, weight = fresh_normal((3, depth)), fresh_normal((columns, depth), seed="weight")
    assert_same_bits(product(x[:1], weight), product(x, weight)[:1])
    check(x[:1], weight)


@pytest.mark.parametrize(("left", "right"), [(1e-34, 1e10), (1e10, 1e-34), (1e37, 1e-10), (1e-10, 5e31)])
@pytest.mark.usefixtures("unsurveyed")
def test_the_ends_of_the_number_range(left, right):
    check(fresh_normal((9, 300)) * np.float32(left), fresh_normal((50, 300)) * np.float32(right))


@pytest.mark.usefixtures("unsurveyed")
def test_what_is_not_finite_stays_in_its_row_or_column():
    x, weight = fresh_normal((40, 300)), fresh_normal((100, 300), seed="weight")
    expected = product(x, weight)
    x[3, 7], x[9, 299], x[11, 100], weight[5, 0] = np.nan, np.inf, -np.inf, np.nan
    expected[[3, 9, 11]] = expected[:, 5] = np.nan
    found = product(x, weight)
    np.testing.assert_array_equal(np.where(np.isfinite(found), found, np.nan), expected)


def test_a_layer_with_bias_residual_and_activation():
    x, weight, bias = (
        fresh_normal((2, 37, 96)),
        fresh_normal((96, 96), seed="weight") / 10,
        fresh_normal((96,)),
    )

    def layer(x):
        return np.maximum(x @ weight + bias + x, 0) * x

    assert 1e-5 < relative_error(on_integers(layer, x), layer(x.astype(float))) < 3e-4


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"padding": 1, "algorithm": "winograd"}),
        (3, {"padding": 2, "dilation": 2}),
        (3, {"padding": 1, "algorithm": "direct"}),
        (3, {"padding": 1, "stride": 2}),
        (1, {}),
        (1, {"stride": 2}),
        (5, {"padding": (0, 3), "dilation": (1, 2), "algorithm": "direct"}),
    ],
)
@pytest.mark.parametrize("shape", [(2, 64, 9, 13), (1, 300, 7, 7), (1, 70, 30, 21)])
def test_convolutions(monkeypatch, shape, size, options):
    monkeypatch.setattr(winograd_costs, "int16_pays", lambda *_: True)
    x, weight, bias = (
        fresh_normal(shape),
        fresh_normal((shape[1] + 11, shape[1], size, size)),
        fresh_normal((shape[1] + 11,)),
    )
    exact = conv2d(x, weight, bias, **{key: value for key, value in options.items() if key != "algorithm"})
    last = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    for found in (
        fn.conv2d(x, weight, bias, precision="fast", **options),
        fn.PreparedConv2d(weight, bias, precision="fast", channel_axis=-1, **options)(last).transpose(
            0, 3, 1, 2
        ),
        on_integers(lambda x: fn.conv2d(x, weight, bias, **options), x),
    ):
        assert 1e-5 < relative_error(found, exact) < 3e-3


@pytest.mark.parametrize(("depth", "columns"), [(96, 32), (48, 130), (300, 25)])
def test_narrow_layers_of_many_rows(depth, columns):
    """With so many rows, each task quantizes its own."""
    check(fresh_normal((2503, depth)), fresh_normal((columns, depth), seed="weight"))


def test_a_fused_gelu_adds_next_to_no_error():
    x = fresh_normal((1, 96, 3, 33)) * np.geomspace(1e-4, 30, 33, dtype=FLOAT32)
    weight = fresh_normal((75, 96, 1, 1)) / 5
    sums = on_integers(lambda x: fn.conv2d(x, weight), x).astype(float)
    exact = sums * np.vectorize(math.erfc)(-sums / 2**0.5) / 2
    found = on_integers(lambda x: fn.conv2d(x, weight, activation="gelu"), x)
    assert_within(found, exact, 2e-6 * abs(sums), "gelu")


@pytest.mark.parametrize(
    ("sizes", "stride", "padding", "dilation"),
    [
        ((1, 1, 1), (1, 1, 1), (0, 0, 0), (1, 1, 1)),
        ((1, 1, 1), (2, 1, 3), (0, 0, 0), (1, 1, 1)),
        ((1, 1, 1), (1, 1, 1), (1, 0, 0), (1, 1, 1)),
        ((2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1)),
        ((3, 2, 3), (2, 1, 2), (2, 1, 0), (2, 1, 1)),
    ],
)
def test_volumes(sizes, stride, padding, dilation):
    x, weight, bias = fresh_normal((2, 64, 7, 6, 9)), fresh_normal((50, 64, *sizes)), fresh_normal((50,))
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    exact = window_oracles.conv(x.astype(float), weight.astype(float), bias, groups=1, **options)
    found = on_integers(lambda x: fn.conv3d(x, weight, bias, **options), x)
    assert 1e-5 < relative_error(found, exact) < 3e-4


def test_a_strided_window_on_few_channels():
    x, weight = fresh_normal((1, 32, 12, 14)), fresh_normal((40, 32, 2, 2))
    found = on_integers(lambda x: fn.conv2d(x, weight, stride=2), x)
    assert 1e-5 < relative_error(found, conv2d(x, weight, stride=2)) < 3e-4


def test_float_winograd_is_kept_where_it_is_quicker():
    x, weight = fresh_normal((1, 32, 48, 48)), fresh_normal((32, 32, 3, 3))
    assert "int16" not in fn.compile(lambda x: fn.conv2d(x, weight, padding=1), precision="fast").explain(x)


def test_float_winograd_is_kept_on_a_narrow_signal():
    x, weight = fresh_normal((1, 64, 4096)), fresh_normal((64, 64, 2))
    text = fn.compile(lambda x: fn.conv1d(x, weight), precision="fast").explain(x)
    assert "F(5,2)" in text and "int16" not in text


@pytest.mark.parametrize(("gain", "dead", "is_quantized"), [(10, 0, True), (50, 0, False), (1, 70, True)])
def test_an_output_with_outsized_weights_keeps_a_layer_in_floats(gain, dead, is_quantized):
    x, weight = fresh_normal((40, 96)), fresh_normal((100, 96), seed="weight")
    weight[-1] *= gain
    weight[:dead] *= 1e-5
    assert ("int16" in fn.compile(lambda x: x @ weight.T, precision="fast").explain(x)) == is_quantized


@pytest.mark.parametrize(("wide", "quantized"), [(512, 2), (8192, 1)])
def test_a_layer_with_next_to_none_of_the_work_stays_in_floats(wide, quantized):
    x, small, large = (
        fresh_normal((40, 64)),
        fresh_normal((64, 64), seed="small"),
        fresh_normal((64, wide), seed="large"),
    )
    compiled = fn.compile(lambda x: np.tanh(x @ small) @ large, precision="fast")
    assert compiled.explain(x).count("int16") == quantized


def attend(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / 8
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(("queries", "keys", "depth"), [(96, 96, 64), (131, 300, 80), (100, 1030, 64)])
def test_attention(queries, keys, depth):
    arrays = [
        fresh_normal((2, length, depth), seed=seed) for length, seed in zip((queries, keys, keys), "qkv")
    ]
    exact = attend(*(array.astype(float) for array in arrays))
    assert 1e-5 < relative_error(on_integers(attend, *arrays), exact) < 1e-3


def test_the_same_bits_on_any_number_of_threads():
    x, weight, filters = fresh_normal((197, 520)), fresh_normal((330, 520)), fresh_normal((96, 80, 3, 3))
    image, heads = fresh_normal((1, 80, 28, 28)), fresh_normal((3, 130, 64))

    def results():
        convolved = [fn.conv2d(image, filters, precision="fast", stride=stride) for stride in (1, 2)]
        return [product(x, weight), on_integers(attend, heads, heads * 2, heads + 1), *convolved]

    fn.set_num_threads(1)
    expected = results()
    for threads in (2, 7, 64):
        fn.set_num_threads(threads)
        for found, alone in zip(results(), expected):
            assert_same_bits(found, alone, threads)


def test_small_and_float64_products_stay_as_they_are():
    for x, weight in (
        (fresh_normal((9, 20)), fresh_normal((20, 99))),
        (np.eye(99), fresh_normal((99, 99)).astype(float)),
    ):
        compiled = fn.compile(lambda x, weight=weight: x @ weight, precision="fast")
        assert "int16" not in compiled.explain(x)
        assert relative_error(compiled(x), x.astype(float) @ weight) < 1e-6
