"""The paired product keeps the bound of a plain one, on every row. It is forced here, whatever the CPU."""

import numpy as np
import pytest
from arrays import FLOAT32, assert_same_bits, assert_within, normal
from machines import each_isa  # noqa: F401

import fastnorm as fn
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.activations import fused
from fastnorm.launch.matmul.packing import pack_weights
from fastnorm.launch.matmul.products import linear

pytestmark = pytest.mark.usefixtures("each_isa")


def product(x, weight, pairs=True):
    out = NOW.empty((len(x), len(weight)), FLOAT32)
    linear(NOW, x, pack_weights(weight, None, FLOAT32, pairs), None, None, (0, 0.0), out)
    return out


def check(x, weight):
    x64, weight64 = x.astype(float), weight.astype(float)
    bound = 2e-6 * np.outer(np.linalg.norm(x64, axis=1), np.linalg.norm(weight64, axis=1))
    assert_within(product(x, weight), x64 @ weight64.T, bound, (x.shape, weight.shape))


@pytest.mark.usefixtures("unsurveyed")
def test_any_sizes():
    rng = np.random.default_rng(0)
    for rows in (1, 5, 23, *range(24, 35), 197, 251):
        depth, columns = rng.choice([1, 2, 3, 47, 96, 256, 257, 700]), rng.choice([1, 16, 33, 48, 150, 300])
        check(normal((rows, depth)), normal((columns, depth), seed="weight"))
    check(normal((40, 600))[:, ::2], normal((70, 300)))


@pytest.mark.parametrize("depth", [17, 255, 511])
@pytest.mark.parametrize("rows", [24, 241, 243, 247, 483])
@pytest.mark.usefixtures("unsurveyed")
def test_odd_depths_and_short_last_blocks(rows, depth):
    check(normal((rows, depth)), normal((136, depth), seed="weight"))


@pytest.mark.parametrize("depth", [96, 256, 1536, 11008])
@pytest.mark.usefixtures("unsurveyed")
def test_hostile_rows_and_columns(depth):
    rng = np.random.default_rng(depth)

    def kinds(scales):
        plain = rng.normal(size=(8, depth))
        outlier = plain * np.where(np.arange(depth) == rng.integers(depth, size=(8, 1)), 1e6, 1)
        rows = [
            plain,
            abs(plain),
            plain + 100,
            outlier,
            plain * (rng.random((8, depth)) < 0.02),
            0 * plain[:1],
        ]
        return np.concatenate([row * scale for row in rows for scale in scales]).astype(FLOAT32)

    check(kinds([1, 1e-30, 1e-17, 1e12, 1e24]), kinds([0.1, 1]))
    check(kinds([1e30]), kinds([1e-9]))
    check(kinds([1]), kinds([1e-25, 1e20]))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_with_gaps_takes_bias_residual_and_activation(threads):
    """Its matrices cannot be taken as one, so a thread meets the same rows of several."""
    fn.set_num_threads(threads)
    x, weight, bias = normal((3, 300, 400))[:, :263], normal((150, 400)) / 20, normal((150,))
    out = normal((3, 263, 150), seed="residual").copy()
    exact = np.maximum(x.astype(float) @ weight.T + bias + out, 0)
    linear(NOW, x, pack_weights(weight, bias, FLOAT32, True), None, out, fused("relu", 0), out)
    assert_within(out, exact, 2e-5)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.9, 1])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(24, 255, 40), (131, 700, 136), (250, 300, 100)])
def test_dominated_rows_are_plain_sums_among_any_others(rows, depth, columns, share):
    """Half the outputs all but ignore the huge feature, so a paired sum would drown their other terms."""
    x, weight = normal((rows, depth)).copy(), normal((columns, depth), seed="weight").copy()
    x[7] = 0
    weight[::2, 5] *= 1e-6
    others = product(x, weight)
    is_dominated = np.random.default_rng(rows).random(rows) < share
    x[is_dominated, 5] = 1e5
    fn.set_num_threads(1)
    found, x64, weight64 = product(x, weight), x[is_dominated].astype(float), weight.astype(float)
    assert_within(found[is_dominated], x64 @ weight64.T, 2e-6 * abs(x64) @ abs(weight64).T)
    assert_same_bits(found[~is_dominated], others[~is_dominated])
    fn.set_num_threads(7)
    assert_same_bits(product(x[::-1].copy(), weight)[::-1], found)


def test_it_rounds_differently_from_plain_sums():
    x, weight = normal((40, 300)), normal((100, 300))
    assert (product(x, weight) != product(x, weight, False)).mean() > 0.5


def test_what_is_not_finite_stays_in_its_row_or_column():
    x, weight = normal((40, 300)), normal((100, 300), seed="weight")
    expected = product(x, weight)
    x[3, 7], x[9, 299], x[11, 100] = np.nan, np.inf, -np.inf
    expected[3], expected[9], expected[11] = np.nan, np.inf * weight[:, 299], -np.inf * weight[:, 100]
    np.testing.assert_array_equal(product(x, weight), expected)
    x, weight[5, 0] = abs(normal((40, 300))), np.inf
    assert np.array_equal(
        np.isinf(found := product(x, weight)), np.broadcast_to(np.arange(100) == 5, found.shape)
    )


def test_the_same_bits_on_any_number_of_threads():
    x, weight = normal((197, 520)), normal((330, 520))
    fn.set_num_threads(1)
    expected = product(x, weight)
    for threads in (2, 7, 64):
        fn.set_num_threads(threads)
        assert_same_bits(product(x, weight), expected, threads)


@pytest.mark.parametrize("pairs", [False, True])
def test_unpacking_gives_the_weights_back(pairs):
    for shape in ((1, 1), (70, 300), (129, 700)):
        weight = normal(shape) * np.float32(10.0) ** np.arange(-8, 8).repeat(9)[: shape[0], None].astype("f")
        weight *= 10 ** np.linspace(-6, 6, shape[1], dtype=FLOAT32)
        back = np.empty(shape[::-1], FLOAT32).T
        pack_weights(weight, None, FLOAT32, pairs).unpacker()(back)
        np.testing.assert_array_equal(back, weight)
