"""The accuracy promise holds for every finite input, in every norm and layout."""

import ml_dtypes
import numpy as np
import oracles
import pytest
from arrays import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    assert_same_bits,
    assert_within,
    bound_for,
    channels_last,
    each_dtype,
    each_layout,
    normal,
)
from cases import ARRANGEMENTS, NORMS, Case, each, each_arrangement, each_centred_arrangement, each_isa
from hypothesis import given, settings
from hypothesis import strategies as st

import fastnorm as fn


def assert_gives(arrangement, rows, expected, **options):
    expected = arrangement.place(np.broadcast_to(np.asarray(expected, float), rows.shape))
    for name in each_isa():
        output = arrangement.case(rows).run(arrangement.arguments(rows, **options))[0]
        assert_within(output, expected, bound_for(expected, rows.dtype), name)


@each_centred_arrangement
def test_large_mean_with_small_spread(arrangement):
    rows = np.array([[40000, 40001, 40002, 40003]] * 2, FLOAT32)
    assert_gives(arrangement, rows, [-1.341635, -0.447212, 0.447212, 1.341635])


@each_arrangement
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (FLOAT32, 1e20),
        (FLOAT32, 1e30),
        (FLOAT32, 3.4e38),
        (FLOAT64, 1e200),
        (FLOAT64, 1.79e308),
        (BFLOAT16, 1e38),
        (FLOAT16, 65504),
    ],
    ids=str,
)
def test_squares_that_overflow(arrangement, dtype, size):
    for length in (4, 1000):
        signs = np.resize([1.0, -1.0], (2, length))
        assert_gives(arrangement, (signs * size).astype(dtype), signs)


def hard_rows(length, dtype):
    """Side by side, so that groups that need different passes share a vector."""
    info, noise = ml_dtypes.finfo(dtype), normal(length, FLOAT64)
    largest, tiny, least, step = map(float, (info.max, info.tiny, info.smallest_subnormal, info.eps))
    index, unit = np.arange(length), noise / np.abs(noise).max()
    rows = [
        noise,
        noise + min(1e6, largest / 4),
        noise + 0.45,  # either side of the test for a good pivot
        noise + 0.55,
        index * (100 / length),
        np.where(index == 0, 1e4, noise),
        np.where(index == length - 1, largest, noise),
        np.where(index == length // 2, 1000 * (1 + step), 1000),
        np.where(index % 2, largest * (1 - step), largest),
        np.where(index == 0, -largest, largest),
        np.where(index % 3, 0, least),
        unit * largest,
        unit * largest**0.5,
        (unit * 1e-3 + 1) * largest**0.5,
        unit * tiny**0.5,
        (unit * 1e-3 + 1) * tiny**0.5,
        unit * tiny,
        unit * least * 9,
        unit * largest ** np.linspace(-1, 1, length),
    ]
    return np.array(rows).astype(dtype)


@each_arrangement
@each_dtype
@pytest.mark.parametrize("length", [2, 3, 34, 777, 4096])
def test_hard_rows(arrangement, dtype, length):
    rows = hard_rows(length, dtype)
    arrangement.check(rows)
    arrangement.check(rows, eps=1e-30 if arrangement.function == "batch_norm_train" else 0)


@each_arrangement
def test_hard_rows_of_several_items(arrangement):
    arrangement.check(hard_rows(2 * 16411, FLOAT32))


@each_centred_arrangement
def test_a_misleading_sample_of_the_mean(arrangement):
    """A first guess at the mean comes from evenly spaced values; here those are the outliers."""
    rows = normal((4, 20000))
    for row, step in zip(rows, (311, 312, 313, 625)):
        row[::step] += 1e5
    arrangement.check(rows)


def test_32_million_values_in_one_group():
    x = np.random.default_rng(0).random(32_000_000, FLOAT32)
    mean, var = x.mean(dtype=float), x.var(dtype=float)
    # Every output depends on the same two moments, so a sample of them tells.
    sample = x[::997].astype(float)
    centred, rms = (sample - mean) / np.sqrt(var + 1e-5), sample / np.sqrt(var + mean**2 + 1e-5)
    calls = {
        "row": (lambda: fn.layer_norm(x), centred),
        "rms": (lambda: fn.rms_norm(x), rms),
        "planes": (lambda: fn.group_norm(x.reshape(1, 32, 1000, 1000), 1), centred),
        "pixels": (lambda: fn.group_norm(x.reshape(1, 1000, 1000, 32), 1, channel_axis=-1), centred),
        "batch": (lambda: fn.batch_norm_train(x.reshape(-1, 1)).output, centred),
    }
    for name in each_isa():
        for label, (call, exact) in calls.items():
            assert_within(call().ravel()[::997], exact, bound_for(exact, FLOAT32), f"{label}, {name}")


@each_centred_arrangement
@each_dtype
def test_constant_input_gives_exactly_the_bias(arrangement, dtype):
    info = ml_dtypes.finfo(dtype)
    values = np.array([1234, 0.1, 0, -1 / 3, float(info.max), float(info.smallest_subnormal)]).astype(dtype)
    for length in (1, 256, 257, 20000):
        rows = np.repeat(values[:, None], length, 1)
        case, x = arrangement.case(rows), arrangement.place(rows)
        arguments = case.arguments(x) | arrangement.arguments(rows)
        bias = case.run(arguments | {"weight": np.zeros_like(arguments["weight"])}, oracles)[0].astype(dtype)
        for name in each_isa():
            for eps in (1e-5, 1e-30 if case.function == "batch_norm_train" else 0):
                assert_same_bits(case.run(arguments | {"eps": eps})[0], bias, f"{length}, {eps}, {name}")


@pytest.mark.parametrize(
    ("case", "weight"),
    [(Case("instance_norm"), 1e37), (Case("batch_norm", mean=[7, 7], var=[0, 0], eps=1e-90), 1)],
    ids=["huge weight", "tiny eps"],
)
def test_constant_input_gives_the_bias_when_weight_over_root_eps_overflows(case, weight):
    x = np.full((1, 2, 40), 7, FLOAT32)
    for name, view in ((name, view) for name in each_isa() for view in (x, channels_last(x))):
        assert_same_bits(case(view, weight=[weight] * 2, bias=[3, 3]), np.full_like(x, 3), name)


@pytest.mark.parametrize("arrangement", [a for a in ARRANGEMENTS if not a.is_centred], ids=repr)
def test_float16_rms_of_constants(arrangement):
    rows = np.repeat(np.array([[300], [0]], FLOAT16), 4096, 1)
    for name in each_isa():
        output = arrangement.case(rows).run(arrangement.arguments(rows))[0]
        assert_same_bits(output, arrangement.place(rows / 300), name)


@each_centred_arrangement
@given(st.lists(st.floats(-1e10, 1e10, width=32), min_size=2, max_size=31))
def test_the_output_has_a_mean_of_zero(arrangement, values):
    rows = np.array([values, values[::-1]], FLOAT32)
    for name in each_isa():
        output = arrangement.case(rows).run(arrangement.arguments(rows))[0]
        assert abs(output.mean(dtype=float)) < 4e-6, name


@settings(max_examples=400)
@given(st.sampled_from(ARRANGEMENTS), st.sampled_from(DTYPES), st.sampled_from([1e-5, 1e-12]), st.data())
def test_any_finite_values(arrangement, dtype, eps, data):
    largest = float(ml_dtypes.finfo(dtype).max)
    finite = st.floats(-largest, largest, width=16 if dtype == FLOAT16 else 64 if dtype == FLOAT64 else 32)
    values = data.draw(st.lists(finite, min_size=1, max_size=6))
    row = np.resize(values, data.draw(st.integers(1, 300)))
    arrangement.check(np.array([row, np.sort(row)]).astype(dtype), eps=eps)


@each_layout
@pytest.mark.parametrize(
    ("dtype", "mean", "spread"),
    [(FLOAT32, 1e6, 1), (FLOAT32, 0, 1e18), (FLOAT64, 1e12, 1), (FLOAT64, 1, 1e150)],
    ids=str,
)
def test_batch_statistics_are_accurate(layout, dtype, mean, spread):
    x = layout((normal((4, 3, 50, 50), FLOAT64) * spread + mean).astype(dtype))
    _, exact_mean, exact_var = oracles.batch_norm_train(x)
    for name in each_isa():
        result = fn.batch_norm_train(x)
        assert_within(result.mean, exact_mean, bound_for(exact_mean, dtype, mean / 10 + spread), name)
        assert_within(result.var, exact_var, bound_for(exact_var, dtype, exact_var), name)


@each_layout
@pytest.mark.parametrize(
    ("mean", "var", "spread"), [(1e6, 1, 1), (-3e38, 3e38, 1e38), (0, 0, 1e-3), (1e20, 1e38, 1e19)]
)
def test_given_statistics_far_from_zero(layout, mean, var, spread):
    x = layout((np.tanh(normal((2, 3, 5, 7), FLOAT64)) * spread + abs(mean) * 0.75).astype(FLOAT32))
    Case("batch_norm").check(x, plain=True, mean=np.full(3, mean, FLOAT32), var=np.full(3, var, FLOAT32))


@each(NORMS)
@each_dtype
@each_layout
def test_nan_stays_nan_and_harms_no_other_group(case, dtype, layout):
    x = normal((3, 4, 1, 17), dtype)
    x[0, 0, 0, 0] = x[1, 1, 0, -1] = np.nan
    (case.but(activation="relu") if case.takes_activation else case).check(layout(x))


@each(NORMS)
def test_infinity_harms_no_other_group(case):
    clean = normal((3, 4, 2, 17))
    for x in (clean.copy(), channels_last(clean)):
        x[0, 0, 0, 0] = np.inf
        for name in each_isa():
            output = case(x)
            assert not np.isfinite(output[0, 0, 0, 0]), name
            exact = case.run(case.arguments(clean), oracles)[0][1:, 1:]
            assert_within(output[1:, 1:], exact, 3 * bound_for(exact, FLOAT32), name)
