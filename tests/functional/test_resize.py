"""Bilinear and nearest resize."""

import numpy as np
import oracles
import pytest
from arrays import (
    DTYPES,
    FLOAT32,
    FLOAT64,
    LAYOUTS,
    assert_same_bits,
    compute_type,
    each_dtype,
    each_layout,
    normal,
)
from cases import Case, each_isa
from hypothesis import given, settings
from hypothesis import strategies as st

import fastnorm as fn

MODES = [{"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}, {"mode": "nearest"}]
each_mode = pytest.mark.parametrize("mode", MODES, ids=["bilinear", "corners", "nearest"])


def stated_formula(x, size):
    real = compute_type(x.dtype)
    above, below, wy = oracles.bilinear_sources(x.shape[2], size[0], align_corners=True)
    left, right, wx = oracles.bilinear_sources(x.shape[3], size[1], align_corners=True)
    wx, wy = wx.astype(real), wy.astype(real)[:, None]
    a, b, c, d = (
        x.astype(real)[:, :, row][..., column] for row in (above, below) for column in (left, right)
    )
    return (a * (1 - wx) * (1 - wy) + b * wx * (1 - wy) + c * (1 - wx) * wy + d * wx * wy).astype(x.dtype)


@pytest.mark.parametrize(
    ("source", "size"),
    [((7, 11), (14, 22)), ((1, 17), (21, 17)), ((1, 1), (3, 5)), ((9, 7), (3, 1)), ((40, 150), (67, 31))],
    ids=str,
)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@each_layout
def test_aligned_corners_have_the_bits_of_the_formula(source, size, dtype, layout):
    for channels in (1, 3, 19):
        upright = layout(normal((2, channels, *source), dtype))
        for x, wanted in ((upright, size), (upright.swapaxes(2, 3), size[::-1])):
            expected = stated_formula(x, wanted)
            for name in each_isa():
                assert_same_bits(fn.resize(x, wanted, align_corners=True), expected, name)


def test_a_ramp_with_a_fractional_scale():
    ramp = np.arange(7, dtype=FLOAT32).reshape(1, 1, 1, 7)
    expected = [0, 0.5, 1.1667, 1.8333, 2.5, 3.1667, 3.8333, 4.5, 5.1667, 5.8333]
    for name in each_isa():
        np.testing.assert_allclose(fn.resize(ramp, scale=1.5)[0, 0], [expected], atol=1e-4, err_msg=name)


@each_mode
@pytest.mark.parametrize("channels", [3, 4, 20])
def test_an_hwc_image_viewed_as_nchw(mode, channels):
    image = normal((23, 31, channels))
    for view in (image, image[2:, 3:-1], image[..., :-1], image[..., ::-1]):
        x = view.transpose(2, 0, 1)[None]
        for name in each_isa():
            assert_same_bits(fn.resize(x, (40, 17), **mode), fn.resize(x.copy(), (40, 17), **mode), name)


@each_mode
@each_dtype
@each_layout
def test_the_same_size_returns_the_same_values(mode, dtype, layout):
    x = layout(normal((2, 3, 5, 19), dtype))
    x[0, 0, 2, 3:6] = np.inf, -0.0, np.nan
    for output in (fn.resize(x, (5, 19), **mode), fn.resize(x, scale=1, **mode)):
        np.testing.assert_array_equal(output.astype(FLOAT64), x.astype(FLOAT64))
        assert not np.shares_memory(output, x)


@each_mode
@each_dtype
def test_every_length_between_guards(mode, dtype):
    for length in range(1, 256):
        Case("resize", size=(3, length), **mode).check_guarded(normal((1, 1, 2, 256 - length), dtype))
        Case("resize", size=(2, 3), channel_axis=-1, **mode).check_guarded(normal((1, 3, 2, length), dtype))


# Between them: several blocks in a row, several bands, and sources too far apart for one vector.
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1, 1, 90, 700), (131, 2100)),
        ((1, 3, 4, 20000), (3, 450)),
        ((1, 2, 3, 30000), (2, 2)),
        ((2, 1100, 3, 4), (5, 7)),
        ((1, 7, 2, 2), (70, 600)),
    ],
    ids=str,
)
@each_mode
@each_layout
def test_large_images(shape, size, mode, layout):
    Case("resize", size=size, **mode).check_guarded(layout(normal(shape)))


@settings(max_examples=100)
@given(
    shape=st.tuples(st.integers(1, 2), *[st.integers(1, 40)] * 3),
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    mode=st.sampled_from(MODES),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_random_sizes(shape, size, mode, dtype, layout):
    Case("resize", size=size, **mode).check(LAYOUTS[layout](normal(shape, dtype)))


def test_an_infinity_in_a_signal_stays_infinite():
    found = fn.resize(np.float32([[[0, 4, np.inf, 8, 12]]]), 10, mode="linear")
    np.testing.assert_array_equal(found[0, 0], [0, 1, 3, *[np.inf] * 4, 9, 11, 12])
