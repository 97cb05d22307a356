"""The paired product and "fast" take only the weights that they are right for, and balance their features."""

import hard_data
import numpy as np
import oracles
import pytest
from arrays import FLOAT32, assert_same_bits, assert_within
from fresh_data import fresh_normal, fresh_rng
from hard_data import assert_as_right_as_float32
from machines import each_isa  # noqa: F401

import fastnorm as fn
from fastnorm.launch.matmul.integer_weights import quantizing_pays
from fastnorm.launch.matmul.packing import pack_weights

pytestmark = pytest.mark.usefixtures("each_isa", "paired_everywhere")
each_precision = pytest.mark.parametrize("precision", ["default", "fast"])
where_fast_applies = pytest.mark.skipif(
    not quantizing_pays(128, 128, FLOAT32), reason="int16 is no faster here"
)
SLACK = {"default": 2, "fast": 1000}


def product(x, weight):
    return x @ weight.T


def layer(weight, precision="default"):
    return fn.compile(lambda x: product(x, weight), precision=precision)


def is_paired(weight):
    return pack_weights(weight, None, FLOAT32, True).pair_scales is not None


@pytest.mark.parametrize("kind", hard_data.WEIGHTS)
def test_only_weights_that_look_trained_are_paired(kind):
    rng = fresh_rng(0)
    weight = hard_data.weights(rng, (130, 300), kind)
    for given in (weight, hard_data.in_unlike_units(rng, weight, weight)[1]):
        is_table = kind == "integers" and given is weight
        assert is_paired(given) == (
            kind in ("trained", "outputs in unlike units", "integers") and not is_table
        )


def test_one_odd_output_is_enough_to_keep_a_layer_plain():
    for odd in (np.eye(300)[7] / 3, np.arange(1, 301) * (-1) ** np.arange(300), np.full(300, np.inf)):
        weight = fresh_normal((130, 300))
        weight[129] = odd
        assert not is_paired(weight)
    weight[129] = weight[:, 5] = 0
    assert is_paired(weight)


@pytest.mark.parametrize("kind", hard_data.WEIGHTS)
@pytest.mark.parametrize("rows", [3, 64])
def test_the_default_on_users_data(kind, rows):
    rng = fresh_rng(1)
    for data in hard_data.INPUTS:
        pair = hard_data.inputs(rng, (rows, 300), 1, data), hard_data.weights(rng, (100, 300), kind)
        for x, weight in (pair, hard_data.in_unlike_units(rng, *pair)):
            assert_as_right_as_float32(layer(weight)(x), product, x, weight, slack=2, label=data)


@each_precision
def test_the_log_of_a_filter_bank(precision):
    rng = fresh_rng(2)
    power = (rng.standard_normal((298, 201)) ** 2 * np.where(np.arange(201) < 100, 1e3, 1e-9)).astype(FLOAT32)
    bank = hard_data.weights(rng, (128, 201), "filter bank")
    found = fn.compile(lambda x: np.log(x @ bank.T + 2**-24), precision=precision)(power)
    assert_within(found, np.log(power.astype(float) @ bank.T + 2**-24), 1e-5)


@each_precision
@pytest.mark.parametrize("value", [1.7e9, -3.4e38])
@pytest.mark.parametrize("unread", [9, slice(20, 40)], ids=["one", "many"])
def test_features_that_no_output_reads_have_no_effect(precision, value, unread):
    x, weight = fresh_normal((64, 128)), fresh_normal((128, 128)) / 11
    x[:, unread], weight[:, unread] = value, 0
    assert_as_right_as_float32(layer(weight, precision)(x), product, x, weight, slack=SLACK[precision])


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_zero_weights_still_make_nan_of_what_is_not_finite(value):
    x, weight = fresh_normal((64, 128)), fresh_normal((128, 128))
    x[5, 9], weight[:, 9] = value, 0
    assert_as_right_as_float32(layer(weight)(x), product, x, weight, slack=2)


@pytest.mark.parametrize("count", [1, 8, 9, 16])
def test_features_that_one_output_does_not_read_have_no_effect_on_it(count):
    x, weight = fresh_normal((64, 1024)), fresh_normal((128, 1024)) / 32
    x[:, :count], weight[77, :count] = 1.7e9, 0
    assert is_paired(weight) == (count <= 8)
    assert_as_right_as_float32(layer(weight)(x), product, x, weight, slack=2)


@each_precision
def test_integer_tables_are_exact(precision):
    rng = fresh_rng(3)
    counts, table = (
        hard_data.inputs(rng, (64, 128), 1, "integers"),
        hard_data.weights(rng, (128, 128), "integers"),
    )
    assert_same_bits(layer(np.eye(128, dtype=FLOAT32), precision)(counts), counts)
    assert_same_bits(layer(table, precision)(np.eye(128, dtype=FLOAT32)), table.T)


def test_one_hot_rows_pick_trained_weights_exactly():
    assert_same_bits(layer(table := fresh_normal((100, 128)))(np.eye(128, dtype=FLOAT32)), table.T)


def relative_error(found, exact):
    return abs(found - exact).max() / abs(exact).max()


@where_fast_applies
@pytest.mark.parametrize("decades", [0.5, 1, 3, 5])
@pytest.mark.parametrize("window", [(), (1, 1), (3, 3), (1, 5)], ids=str)
def test_fast_balances_features_in_unlike_units(decades, window):
    x, weight = fresh_normal((1, 128, 16, 16) if window else (64, 128)), fresh_normal((96, 128, *window))
    x, weight = hard_data.in_unlike_units(fresh_rng(4), x, weight, decades=decades)
    function, oracle = (fn.conv2d, oracles.conv2d) if window else (product, product)
    # Along one axis, Winograd's method in float32 would be quicker.
    options = {"algorithm": "direct"} if window == (1, 5) else {}
    compiled = fn.compile(lambda x: function(x, weight, **options), precision="fast")
    assert "int16" in compiled.explain(x)
    assert relative_error(compiled(x), oracle(x.astype(float), weight)) < 3e-3


@where_fast_applies
@pytest.mark.parametrize("data", ["marks", "no data in a region", "HDR", "masked"])
def test_fast_convolutions_keep_outliers_to_their_windows(data):
    x, weight = hard_data.inputs(fresh_rng(5), (2, 64, 30, 30), 1, data), fresh_normal((64, 64, 3, 3))
    found = fn.conv2d(x, weight, precision="fast")
    # The marks may cover everything, so other data shows that this layer takes the integers.
    even = fresh_normal(x.shape)
    assert not np.array_equal(fn.conv2d(even, weight, precision="fast"), fn.conv2d(even, weight))
    assert_as_right_as_float32(found, oracles.conv2d, x, weight, slack=2000)


@pytest.mark.parametrize("oddity", ["unlike units", "masked garbage"])
def test_fast_attention_on_uneven_keys_and_values(oddity):
    q, k, v = (fresh_normal((2, 128, 64), seed=name) for name in "qkv")
    shown = np.arange(128) < 100
    if oddity == "unlike units":
        q[1], k[1] = hard_data.in_unlike_units(fresh_rng(6), q[1], k[1])
    else:
        v[1, ~shown] = 1e9
    found = fn.compile(fn.attention, precision="fast")(q, k, v, shown)
    assert relative_error(found, oracles.attention(q, k, v, shown)) < 3e-3
