"""Resize of photographs and of labels."""

import numpy as np
import oracles
import pytest
from arrays import DTYPES, FLOAT32, assert_same_bits, assert_within, bound_for
from cases import each_isa
from hypothesis import given, settings
from hypothesis import strategies as st

import fastnorm as fn

UINT8, UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)
MODES = "bilinear", "bicubic", "lanczos"
each_mode = pytest.mark.parametrize("mode", MODES)
# Each gives the same values in other memory.
VIEWS = [
    lambda x: x[..., ::-1].copy()[..., ::-1],
    lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.concatenate([x, x[..., :1]], -1)[..., :-1],
    lambda x: x.repeat(2, 1)[:, ::2],
    np.asfortranarray,
    lambda x: np.moveaxis(np.moveaxis(x, -1, 0).copy(), 0, -1),
    lambda x: x.astype(x.dtype.newbyteorder()),
]


def photo(shape, dtype=UINT8):
    """Noise, of which half is black or white, so that filters overshoot."""
    values = np.random.default_rng(0).uniform(-0.5, 1.5, shape).clip(0, 1)
    return (values * (np.iinfo(dtype).max if dtype.kind == "u" else 1)).astype(dtype)


def check(x, size, **options):
    exact = oracles.resize_image(x, size, **options)
    for name in each_isa():
        found = fn.resize_image(x, size, **options)
        assert found.dtype == x.dtype and found.flags.c_contiguous
        assert_within(found, exact, 1.5 if x.dtype.kind == "u" else bound_for(exact, x.dtype), name)


@settings(max_examples=150)
@given(
    plane=st.tuples(st.integers(1, 90), st.integers(1, 300)),
    size=st.tuples(st.integers(1, 70), st.integers(1, 150)),
    channels=st.sampled_from([(), (1,), (2,), (3,), (4,), (5,), (19,)]),
    dtype=st.sampled_from([UINT8, UINT8, UINT8, UINT16, *DTYPES]),
    mode=st.sampled_from(MODES),
    antialias=st.booleans(),
)
def test_random_sizes(plane, size, channels, dtype, mode, antialias):
    check(photo(plane + channels, dtype), size, mode=mode, antialias=antialias)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((40, 9000, 3), (17, 4100)), ((9, 7000), (4, 3)), ((5000, 70, 4), (3, 60)), ((3, 5, 2), (90, 4000))],
    ids=str,
)
@each_mode
def test_long_axes(shape, size, mode):
    for dtype in (UINT8, UINT16):
        check(photo(shape, dtype), size, mode=mode)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", MODES[:2])
def test_halving_at_every_width(channels, mode):
    for width in [*range(29, 140, 3), 6200]:
        x = photo((64, 2 * width, channels))
        check(x, (32, width), mode=mode)
        for name in each_isa():
            expected = fn.resize_image(x, (32, width), mode=mode)
            for view in VIEWS[:5]:
                assert_same_bits(fn.resize_image(view(x), (32, width), mode=mode), expected, name)


@pytest.mark.parametrize("dtype", [UINT16, FLOAT32, np.dtype(np.float64)], ids=str)
@each_mode
def test_halving_grey_at_every_width(dtype, mode):
    for width in [*range(31, 70, 3), 1537, 6200]:
        x = photo((9, 2 * width), dtype)
        check(x, (4, width), mode=mode)
        for name in each_isa():
            found = [fn.resize_image(image, (4, width), mode=mode) for image in (x, VIEWS[4](x))]
            assert_same_bits(*found, name)


@pytest.mark.parametrize("dtype", [UINT8, UINT16, FLOAT32], ids=str)
def test_one_channel_of_several_at_every_width(dtype):
    for width in range(20, 90):
        x = photo((2, width, 3), dtype)[..., 2]
        check(x, (2, 2))
        check(x[:, ::-1], (2, 2))


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)], ids=str)
@pytest.mark.parametrize("dtype", [UINT8, UINT16, *DTYPES], ids=str)
def test_a_quarter_turn_changes_no_bit(channels, dtype):
    x = photo((330, 578, *channels), dtype)
    for turned in (np.rot90(x), np.rot90(x, -1)[..., ::-1], x.swapaxes(0, 1), np.rot90(x[:9, :70])):
        upright = turned.copy()
        for size, mode, antialias in [
            ((289, 165), "bilinear", True),
            ((289, 165), "bicubic", True),
            ((61, 37), "lanczos", True),
            ((600, 100), "bicubic", False),
            ((50, 21), "bilinear", False),
        ]:
            for name in each_isa():
                found, expected = (
                    fn.resize_image(image, size, mode=mode, antialias=antialias)
                    for image in (turned, upright)
                )
                assert_same_bits(found, expected, name)


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)], ids=str)
@pytest.mark.parametrize("dtype", [UINT8, UINT16, *DTYPES], ids=str)
@each_mode
def test_windows_that_lie_far_apart(channels, dtype, mode):
    for plane, size in (((130, 1500), (9, 70)), ((11, 700), (40, 33)), ((20, 19), (19, 1))):
        x = photo(plane + channels, dtype)
        check(x, size, mode=mode, antialias=False)
        expected = fn.resize_image(x, size, mode=mode, antialias=False)
        for view in VIEWS[:7]:
            assert_same_bits(fn.resize_image(view(x), size, mode=mode, antialias=False), expected)


@pytest.mark.parametrize("dtype", [FLOAT32, np.dtype(np.float64)], ids=str)
@pytest.mark.parametrize(("channels", "step"), [(3, 3), (3, 4), (4, 4)])
def test_both_passes_at_once_have_the_bits_of_two(channels, step, dtype):
    """Reversed channels take two passes. Shrinking by 3 has lone taps, which a NaN must not reach."""
    for width, size in [
        (2, (4, 1)),
        (3, (8, 7)),
        (12, (3, 4)),
        (37, (5, 37)),
        (41, (2, 5)),
        (1500, (7, 1100)),
    ]:
        x = photo((9, width, step), dtype)[..., :channels]
        check(x, size, antialias=False)
        x[3, 0, 1], x[-1, -1, 0] = np.nan, np.inf
        for name in each_isa():
            found, expected = (fn.resize_image(view, size, antialias=False) for view in (x, VIEWS[0](x)))
            assert_same_bits(found, expected, name)


def test_a_window_of_a_million_floats():
    check(photo((2, 1_000_000), FLOAT32), (1, 1))


def test_halving_keeps_the_brightness():
    x = np.random.default_rng(0).integers(0, 256, (200, 300), UINT8)
    assert abs(fn.resize_image(x, (100, 150)).mean() - x.mean()) < 0.3


@pytest.mark.parametrize("channels", [(), (3,), (4,)], ids=str)
@pytest.mark.parametrize("dtype", [UINT8, UINT16, FLOAT32], ids=str)
@pytest.mark.parametrize("mode", [*MODES, "nearest"])
def test_strides_threads_and_out_change_no_bit(channels, dtype, mode):
    x = photo((270, 322, *channels), dtype)
    for size in ((135, 161), (31, 77), (60, 400)):
        for name in each_isa():
            fn.set_num_threads(1)
            expected = fn.resize_image(x, size, mode=mode)
            fn.set_num_threads(5)
            for view in VIEWS:
                assert_same_bits(fn.resize_image(view(x), size, mode=mode).astype(dtype), expected, name)
        for view in VIEWS:
            out = view(np.zeros_like(expected))
            assert fn.resize_image(x, size, mode=mode, out=out) is out
            assert_same_bits(out.astype(dtype), expected)


@each_mode
@pytest.mark.parametrize("white", [np.uint8(255), np.uint8(101), np.uint16(65535), np.float32(1)], ids=repr)
def test_white_stays_white(mode, white):
    for size in ((1, 1), (13, 29), (250, 350), (333, 77), (700, 901)):
        for name in each_isa():
            assert (fn.resize_image(np.full((500, 700, 3), white), size, mode=mode) == white).all(), name


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "f2", ">u4", "i8", "c16", "U3", "O", "M8[s]"])
def test_nearest_copies_any_type(dtype):
    labels = np.random.default_rng(0).integers(-(2**62), 2**62, (9, 4, 3))
    labels = (labels if dtype == "i8" else labels % 100).astype(dtype)
    for x in (labels, labels[..., 0]):
        found = fn.resize_image(x, (3, 8), mode="nearest")
        assert found.dtype == x.dtype
        np.testing.assert_array_equal(found, x[1::3].repeat(2, 1))


@pytest.mark.parametrize("mode", [*MODES, "nearest"])
def test_bytes_compiled_and_on_tensors(mode):
    def shrink(image):
        return fn.resize_image(image[..., ::-1], (20, 30), mode=mode)

    x = photo((99, 70, 3))
    for found in (fn.compile(shrink)(x), shrink(fn.Tensor(x))):
        assert_same_bits(np.asarray(found), shrink(x))


@pytest.mark.parametrize("mode", ["bicubic", "nearest"])
def test_out_may_overlap_the_image(mode):
    x = photo((80, 90, 3))
    expected = fn.resize_image(x[:40, :50], (80, 90), mode=mode)
    assert_same_bits(fn.resize_image(x[:40, :50], (80, 90), mode=mode, out=x), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"image": np.zeros((1, 4, 4, 3), UINT8)}, ValueError, "must have the axes"),
        ({"image": np.zeros((0, 4), UINT8)}, ValueError, "at least one row"),
        ({"image": np.zeros((4, 4), int)}, TypeError, "'nearest' takes any type"),
        ({"size": 3}, TypeError, "height, width"),
        ({"size": (3, 0)}, ValueError, "size must be from 1"),
        ({"mode": "area"}, ValueError, "mode must be one of"),
        ({"out": np.zeros((2, 3), FLOAT32)}, TypeError, "out must have dtype uint8"),
        ({"out": np.zeros((3, 2), UINT8), "mode": "nearest"}, ValueError, "out must have shape"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=f"resize_image: .*{message}"):
        fn.resize_image(**{"image": np.zeros((4, 4), UINT8), "size": (2, 3)} | change)
