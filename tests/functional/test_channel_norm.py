"""channel_norm has NumPy's bits, and the running statistics of batch norm follow PyTorch."""

import numpy as np
import pytest
from arrays import FLOAT32, assert_same_bits, compute_type, each_dtype, each_layout, normal
from cases import GIVEN_NORMS, Case, each, each_isa

import fastnorm as fn

CASE = Case("channel_norm")


def with_numpy(x, mean, divisor, weight, bias, activation=None, negative_slope=0.01):
    mean, divisor, weight, bias = (values[:, None, None] for values in (mean, divisor, weight, bias))
    with np.errstate(all="ignore"):
        y = (x.astype(compute_type(x.dtype)) - mean) / divisor * weight + bias
    by_activation = {None: y, "relu": np.maximum(y, 0), "leaky_relu": np.where(y < 0, y * negative_slope, y)}
    return by_activation[activation].astype(x.dtype)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "relu"},
        {"activation": "leaky_relu"},
        {"activation": "leaky_relu", "negative_slope": 1.7},
    ],
    ids=str,
)
@each_dtype
@each_layout
def test_numpy_bits_also_in_place(options, dtype, layout):
    for shape in [(2, 5, 7, 9), (1, 67, 3, 11), (1, 3, 130, 131)]:
        x = layout(normal(shape, dtype))
        arguments = CASE.arguments(x) | options
        expected = with_numpy(**arguments)
        for name in each_isa():
            assert_same_bits(fn.channel_norm(**arguments), expected, name)
            copy = np.copy(x)
            fn.channel_norm(**arguments | {"x": copy, "out": copy})
            assert_same_bits(copy, expected, name)


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
def test_zero_weight_and_variance_on_an_offset_transposed_view(activation):
    source = normal((3, 5, 9, 8))
    before, x = source.copy(), source[1:, 1:, 2:, 1:].transpose(0, 1, 3, 2)
    divisor = np.sqrt(np.array([0, 1, 0, 2], FLOAT32) + 1e-5)
    arguments = CASE.arguments(x) | {"divisor": divisor, "weight": np.array([0, 0, 1, -1], FLOAT32)}
    for name in each_isa():
        output = fn.channel_norm(**arguments, activation=activation)
        assert_same_bits(output, with_numpy(**arguments, activation=activation), name)
    assert_same_bits(source, before)


@each_layout
def test_special_values_follow_numpy(layout):
    values = np.array([0, -0.0, 1e-45, -1e-39, 1, -3e38, 3e38, np.inf, -np.inf, np.nan], FLOAT32)
    x = layout(np.tile(values, (1, 5, 2, 2)))
    parameters = np.array(
        [[0, 0, 1, -3e38, 0], [1, 0, 0, 2, 3e38], [1, 1, 0, 1, -1], [-0.0, 1, 1, 0, 0]], FLOAT32
    )
    expected = with_numpy(x, *parameters)
    numbers = ~np.isnan(expected)
    for name in each_isa():
        output = fn.channel_norm(x, *parameters)
        assert np.isnan(output[~numbers]).all(), name
        assert_same_bits(output[numbers], expected[numbers], name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_is_read_and_rounded_like_numpy(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    x = x[np.isfinite(x.astype(FLOAT32))].reshape(1, 1, 1, -1).repeat(4, 1)
    parameters = np.array([[0] * 4, [1, 2, 3, 1], [1, 1, 1, 1.5], [0] * 4], FLOAT32)
    with np.errstate(over="ignore"):
        expected = with_numpy(x, *parameters)
    for name in each_isa():
        assert_same_bits(fn.channel_norm(x, *parameters), expected, name)


@each(GIVEN_NORMS)
@each_dtype
def test_every_length_between_guards(case, dtype):
    for length in range(1, 256):
        case.check_guarded(normal((1, 2, length), dtype))
        case.check_guarded(normal((3, length), dtype))


@pytest.mark.parametrize(("count", "expected_var"), [(None, 1.025), (4, 1.066667)])
def test_running_statistics_of_one_to_four(count, expected_var):
    _, mean, var = fn.batch_norm_train(np.array([[1], [2], [3], [4]], FLOAT32))
    running = np.zeros(1, FLOAT32), np.ones(1, FLOAT32)
    updated = fn.update_running_stats(*running, mean, var, count=count)
    np.testing.assert_allclose(updated, [[0.25], [expected_var]], rtol=1e-6)
    assert np.array_equal(running, [[0], [1]])


@each_dtype
def test_a_nan_of_all_ones_is_not_rounded_to_zero(dtype):
    ones = np.ones(1, compute_type(dtype))
    nan = np.full(ones.itemsize, 255, np.uint8).view(ones.dtype)
    for name in each_isa():
        found = fn.channel_norm(normal((1, 1, 300), dtype), ones, ones, ones, nan)
        assert np.isnan(found.astype(np.float64)).all(), name
