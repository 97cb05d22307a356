"""The rarer forms of Resize, pooling and convolution, against float64. One plan takes all their sizes."""

import itertools

import numpy as np
import pytest
from arrays import assert_same_bits, assert_within, normal
from onnx_files import model_of

import fastnorm as fn

IMAGES = "(float[n,3,h,w] x, int64[4] s) => (float[] y)"
VOLUMES = "(float[n,2,d,h,w] x) => (float[] y)"


def resampling(length, size, mode, antialias):
    """The matrix of one axis."""
    width, matrix = max(length / size, 1) if antialias else 1, np.zeros((size, length))
    for row, tap in itertools.product(range(size), range(-3 * length, 4 * length)):
        d = abs(tap - ((row + 0.5) * length / size - 0.5)) / width
        cubic = 1.25 * d**3 - 2.25 * d**2 + 1 if d <= 1 else -0.75 * (d**3 - 5 * d**2 + 8 * d - 4) * (d < 2)
        matrix[row, min(max(tap, 0), length - 1)] += cubic if mode == "cubic" else max(1 - d, 0)
    return matrix / matrix.sum(1, keepdims=True)


def resized(x, size, *kind):
    down, across = (resampling(*lengths, *kind) for lengths in zip(x.shape[2:], size))
    return down @ x @ across.T


def resizer(attributes, dtype="float", **options):
    body = f'y = Resize<{attributes}>(x, "", "", s)'
    return fn.onnx.load(model_of(IMAGES.replace("float", dtype), body), **options)


@pytest.mark.parametrize("precision", ["default", "high"])
@pytest.mark.parametrize(("mode", "antialias"), [("cubic", 0), ("cubic", 1), ("linear", 1)])
def test_a_filter_takes_any_sizes(prepared, mode, antialias, precision):
    model = resizer(f'mode="{mode}", antialias={antialias}', precision=precision)
    for plane, size in [
        ((40, 31), (17, 14)),
        ((9, 20), (30, 25)),
        ((50, 13), (15, 40)),
        ((61, 70), (26, 19)),
    ]:
        x = normal((2, 3, *plane))
        assert_within(model(x, [2, 3, *size]), resized(x, size, mode, antialias), 1e-5)
    assert len(prepared) == 2  # the first reads the sizes
    assert "NumPy" not in model.explain({"x": x, "s": [2, 3, *size]})


@pytest.mark.parametrize(("antialias", "precision"), [(0, "default"), (1, "high")])
def test_a_nan_reaches_only_its_neighbours(antialias, precision):
    x = normal((1, 3, 40, 40))
    x[0, 1, 20, 20] = np.nan
    y = resizer(f'mode="cubic", antialias={antialias}', precision=precision)(x, [1, 3, 20, 20])
    assert np.isnan(y[0, 1, 10, 10]) and np.isnan(y).sum() == np.isnan(y[0, 1, 8:12, 8:12]).sum()


@pytest.mark.parametrize(("mode", "antialias"), [("linear", 0), ("linear", 1), ("cubic", 0), ("cubic", 1)])
def test_bytes_are_clipped_and_an_even_area_stays_even(mode, antialias):
    model = resizer(f'mode="{mode}", antialias={antialias}', "uint8")
    x = np.uint8(normal((1, 3, 11, 30)) > 0) * np.uint8(255)
    below = 0.5 * (mode == "linear" and not antialias)  # that one is truncated
    # With antialiasing the rows are resized first, and are bytes before the columns are.
    rows = model(x, [1, 3, 11, 13]) if antialias else x
    for source, size in ((x, (11, 13)), (rows, (23, 13))):
        assert_within(
            model(x, [1, 3, *size]), resized(source, size, mode, antialias).clip(0, 255) - below, 0.501
        )
    for level in (1, 77, 255):
        assert (model(np.full_like(x, level), [1, 3, 23, 13]) == level).all()


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_nearest_picks_the_same_pixels_of_integers_as_of_floats(dtype):
    small, size = np.arange(252).reshape(1, 3, 6, 14), [1, 3, 15, 7]
    offset = np.iinfo(dtype).max - 251
    picked = resizer('mode="nearest"')(np.float32(small), size).astype(dtype)
    assert_same_bits(resizer('mode="nearest"', dtype)(small.astype(dtype) + offset, size), picked + offset)


SIZES, STRIDES, DILATIONS, PADS = [2, 3, 2], [2, 1, 2], [2, 1, 3], [1, 1, 0, 1, 0, 1]
WINDOW = f"kernel_shape={SIZES}, strides={STRIDES}, pads={PADS}"
SHAPES = (2, 2, 7, 6, 9), (3, 2, 10, 9, 8)


def windows(x, dilations, fill):
    """With three more axes, for the places in a window."""
    padded = np.pad(np.float64(x), [(0, 0), (0, 0), *zip(PADS, PADS[3:])], constant_values=fill)
    spans = [(size - 1) * gap + 1 for size, gap in zip(SIZES, dilations)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3, 4))
    return every[(..., *(slice(None, None, step) for step in STRIDES + dilations))]


@pytest.mark.parametrize("dilations", [[1, 1, 1], DILATIONS], ids=str)
@pytest.mark.parametrize(
    ("start", "fill", "combine"),
    [
        ("MaxPool<", -np.inf, np.max),
        ("AveragePool<", np.nan, np.nanmean),
        ("AveragePool<count_include_pad=1, ", 0, np.mean),
        ("LpPool<p=3, ", 0, lambda x, axes: (abs(x) ** 3).sum(axes) ** (1 / 3)),
    ],
)
def test_a_pool_of_volumes(prepared, start, fill, combine, dilations):
    model = fn.onnx.load(model_of(VOLUMES, f"y = {start}{WINDOW}, dilations={dilations}>(x)", 19))
    for x in map(normal, SHAPES):
        assert_within(model(x), combine(windows(x, dilations, fill), (5, 6, 7)), 1e-5)
    assert len(prepared) == 1


def test_an_index_is_that_of_the_first_maximum_or_nan(prepared):
    body = f"m, y = MaxPool<{WINDOW}, dilations={DILATIONS}>(x)"
    model = fn.onnx.load(model_of(VOLUMES.replace("float[] y", "int64[] y"), body))
    for x in (normal(shape).round() for shape in SHAPES):
        x.flat[::37] = np.nan
        values, places = (
            windows(array, DILATIONS, -np.inf) for array in (x, np.arange(x.size).reshape(x.shape))
        )
        first = values.reshape(*values.shape[:5], -1).argmax(-1, keepdims=True)
        assert_within(
            model(x), np.take_along_axis(places.reshape(*values.shape[:5], -1), first, -1)[..., 0], 0
        )
    assert len(prepared) == 1


def test_a_convolution_of_volumes_and_its_transpose(prepared):
    w, window = normal((4, 2, *SIZES)), f"<{WINDOW}, dilations={DILATIONS}>"
    forward = fn.onnx.load(model_of(VOLUMES, f"y = Conv{window}(x, w)", w=w))
    back = fn.onnx.load(model_of(VOLUMES.replace("n,2", "n,4"), f"y = ConvTranspose{window}(x, w)", w=w))
    for x in map(normal, [(2, 2, 7, 6, 9), (3, 2, 11, 9, 13)]):
        exact = np.einsum("ncdhwijk,mcijk->nmdhw", windows(x, DILATIONS, 0), w)
        assert_within(forward(x), exact, 1e-4)
        y = normal(exact.shape, seed="y")
        assert np.vdot(np.float64(x), back(y)) == pytest.approx(np.vdot(exact, y), abs=1e-2)
    assert len(prepared) == 2


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (
            "y = MaxPool<kernel_shape=[1,99999], dilations=[1,2], pads=[0,99999,0,99999]>(x)",
            ValueError,
            "1024",
        ),
        ("y = LpPool<kernel_shape=[2,2], p=0>(x)", ValueError, "p=0"),
        ("y = LRN<size=0>(x)", ValueError, "LRN node"),
        ("y = MaxUnpool<kernel_shape=[2,2]>(x, far)", IndexError, "MaxUnpool node"),
        ('y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, "", "", s)', ValueError, "roi"),
        ('y = Resize<mode="cubic">(x, "", "", huge)', MemoryError, "memory_limit"),
        ('y = Resize<mode="cubic", antialias=1>(x, "", "", huge)', MemoryError, "memory_limit"),
    ],
)
def test_a_refusal(body, error, words):
    x = normal((1, 3, 4, 4))
    proto = model_of(IMAGES, body, far=np.full(x.shape, 75), huge=[1, 3, 10**5, 10**5])
    with pytest.raises(error, match=words):
        fn.onnx.load(proto)(x, [1, 3, 2, 2])
