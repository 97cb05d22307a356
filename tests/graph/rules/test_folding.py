"""A plan is as right as the written steps in float32, whatever its constants are."""

import numpy as np
import pytest
from arrays import normal
from plans import steps

import fastnorm as fn

F = np.float32
EPOCH = F(1.7e9)
ROWS, WEIGHTS = normal((70, 16)), normal((16, 16), seed="weights")
IMAGE, FILTERS = normal((1, 16, 8, 8)), normal((16, 16, 1, 1))
ONES, ZEROS, IDENTITY = np.ones(16, F), np.zeros(16, F), np.eye(16, dtype=F)
TIMES = EPOCH + 128 * np.rint(4 * ROWS)
DIFFERENCES = IDENTITY - np.roll(IDENTITY, 1, 0)
DEAD = np.where(np.arange(16) == 3, F(1e-30), F(0.7))
WIDE, NARROW = normal((16, 64)), normal((64, 4))
PICKS = np.eye(16, 64, dtype=F)


def as_image(rows):
    return rows[:64].T.reshape(1, 16, 8, 8)


def assert_as_written(function, x, tolerance=1e-5):
    """Each channel is held to its own size."""
    with np.errstate(all="ignore"):
        written, found = function(x).astype(float), fn.compile(function)(x).astype(float)
    others = tuple(axis for axis in range(written.ndim) if axis != 1)
    assert np.isfinite(written).all() and written.any()
    assert (abs(found - written) <= tolerance * abs(written).max(others, keepdims=True)).all()


CASES = {
    "a tiny gain": (lambda x: x @ (WEIGHTS * F(1e-10)) * F(1e-30), ROWS * F(1e20)),
    "a huge divisor": (lambda x: x @ (WEIGHTS * F(1e-10)) / F(1e30), ROWS * F(1e20)),
    "small gains in turn": (lambda x: x @ (WEIGHTS * F(1e-20)) * F(1e-11) * F(1e-11), ROWS * F(1e20)),
    "a tiny gain and its undoing": (lambda x: x @ (WEIGHTS * F(1e-8)) * F(1e-30) * F(1e30), ROWS),
    "a huge gain": (lambda x: x @ (WEIGHTS * F(1e30)) * F(1e10), ROWS * F(1e-20)),
    "one tiny gain": (lambda x: x @ (WEIGHTS * F(1e-10)) * DEAD, ROWS * F(1e20)),
    "a dead channel": (
        lambda x: fn.batch_norm(fn.conv2d(x, FILTERS * F(1e-10)), ZEROS, ONES, DEAD, activation="silu"),
        IMAGE * F(1e20),
    ),
    "a dead channel beside a bias": (
        lambda x: fn.batch_norm(x @ (WEIGHTS * F(1e-10)), ZEROS, ONES, DEAD, ONES / 100),
        ROWS * F(1e37),
    ),
    "a tiny gain after a transposed convolution": (
        lambda x: fn.conv_transpose2d(x, FILTERS * F(1e-10)) * DEAD[:, None, None],
        IMAGE * F(1e20),
    ),
    "a subnormal epsilon": (lambda x: np.log(np.maximum(x @ WEIGHTS, 0) + F(1e-40)), ROWS),
    "an epsilon after a bias": (lambda x: np.log(x @ IDENTITY - 1 + F(1e-10)), np.ones((4, 16), F)),
    "centred and scaled": (lambda x: (x @ IDENTITY - EPOCH) / 1000, TIMES),
    "centred and shifted": (lambda x: fn.linear(x, IDENTITY, -EPOCH * ONES) + 30, TIMES),
    "centred by a batch norm": (lambda x: fn.batch_norm(x @ IDENTITY, EPOCH * ONES, 1e6 * ONES), TIMES),
    "centred by a channel norm": (lambda x: (x @ IDENTITY - EPOCH * ONES) / (1000 * ONES), TIMES),
    "centred in a norm's bias": (lambda x: fn.channel_norm(x, ZEROS, ONES, ONES, -EPOCH * ONES) * 0.3, TIMES),
    "centred before a residual": (lambda x: fn.linear(x, IDENTITY, -EPOCH * ONES) + np.cos(x), TIMES),
    "centred by a residual": (lambda x: (x @ IDENTITY - x[::-1]) + 30, TIMES),
    "shifted after a residual": (lambda x: (x @ -IDENTITY + x[::-1]) + 30, TIMES),
    "centred by a convolution before a residual": (
        lambda x: fn.conv2d(x, IDENTITY[:, :, None, None], -EPOCH * ONES) + np.cos(x),
        as_image(TIMES),
    ),
    "rounded by a large offset": (lambda x: x @ WEIGHTS + F(3 << 22) - F(3 << 22), ROWS),
    "scaled differences": (lambda x: x @ DIFFERENCES / 60, TIMES),
    "differences of marks": (lambda x: x @ DIFFERENCES * 2 + 1, np.full((4, 16), -3.4e38, F)),
    "counts that are divided": (lambda x: (x @ IDENTITY / 41).astype(int), 41 * np.rint(9 * ROWS)),
    "centred before a layer": (lambda x: fn.linear(x, PICKS.T, -EPOCH * PICKS.sum(0)) @ NARROW, TIMES),
    "differences before a layer": (lambda x: x @ (DIFFERENCES @ PICKS) @ NARROW, TIMES),
    "two tiny layers": (lambda x: x @ (WIDE * F(1e-30)) @ (NARROW * F(1e-11)), ROWS * F(1e30)),
    "differences before a pool": (
        lambda x: fn.avg_pool2d(fn.conv2d(x, DIFFERENCES[:, :, None, None]), 2),
        as_image(TIMES),
    ),
    "a channel without data before a pool": (
        lambda x: fn.avg_pool2d(fn.conv2d(x, FILTERS * (DEAD > 0.1)[:, None, None]), 2),
        as_image(np.where(DEAD > 0.1, ROWS, F(-3.4e38))),
    ),
    "a tiny weight after a norm": (lambda x: fn.group_norm(x, 4) * F(1e-30), IMAGE * F(1e18)),
    "a huge weight after a norm": (lambda x: fn.instance_norm(x) * F(1e37), IMAGE * F(1e-3)),
    "two weights of a norm": (
        lambda x: fn.batch_norm(x, ZEROS, ONES, F(1e-20) * ONES) * DEAD,
        ROWS * F(1e30),
    ),
}


@pytest.mark.parametrize(("function", "x"), CASES.values(), ids=CASES)
def test_constants_are_combined_only_where_that_is_safe(function, x):
    assert_as_written(function, x)


def test_a_subnormal_result_of_a_gain_is_kept():
    assert_as_written(lambda x: x @ (WEIGHTS * F(1e-10)) * F(1e-30), ROWS, 1e-3)


@pytest.mark.parametrize(("gain", "size"), [(1e-4, 1e4), (300, 1e-3)])
def test_gains_of_a_half_type_are_combined_in_float32(gain, size):
    gains, x = np.full(16, gain, np.float16), (ROWS * size).astype(np.float16)
    assert_as_written(lambda x: fn.batch_norm(x, ZEROS, ONES, gains) * gains, x, 4e-3)
    assert_as_written(lambda x: x @ (WEIGHTS * gain).astype(np.float16) * gains, x, 4e-3)


def test_a_convolution_before_a_resize_keeps_a_mark_from_pixels_that_give_it_no_weight():
    x, filters = normal((1, 128, 5, 5)), abs(normal((8, 128, 1, 1)))
    x[:, :, 1, 1] = -3.4e38

    def function(x):
        return fn.conv2d(fn.resize(x, (13, 13), align_corners=True), filters, ONES[:8])

    assert steps(fn.compile(function).explain(x)) == ["conv2d", "resize"]
    assert_as_written(lambda x: function(x)[:, :, 0], x)


@pytest.mark.parametrize("bias", [0, 0.1])
def test_a_dead_channel_takes_no_step_and_beside_a_bias_no_epilogue(bias):
    def function(x):
        y = fn.batch_norm(fn.conv2d(x, FILTERS * DEAD[:, None, None, None]), ZEROS, ONES, DEAD, bias * ONES)
        return np.maximum(y + x, 0)

    text = fn.compile(function).explain(IMAGE)
    assert steps(text) == ["conv2d"] and ("then" in text) == (not bias)
    assert_as_written(function, IMAGE)


def test_ordinary_constants_leave_no_epilogue():
    def function(x):
        return fn.batch_norm(fn.conv2d(x, FILTERS, ONES), ONES, ONES, WEIGHTS[0], WEIGHTS[1]) * 0.3 + 2

    text = fn.compile(function).explain(IMAGE)
    assert steps(text) == ["conv2d"] and "then" not in text
