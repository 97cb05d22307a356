"""The rarer forms of Resize, pooling and convolution agree with ONNX Runtime, at several free sizes."""

import itertools

import numpy as np
import onnxruntime
import pytest
from arrays import normal
from onnx_files import model_of
from onnx_peers import checked_against_runtime

import fastnorm as fn

PLANES = (12, 15), (9, 22), (17, 8)
VOLUMES = (6, 9, 8), (9, 7, 10)
COORDINATES = "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"
FILTERS = [
    'mode="cubic"',
    'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1',
    'mode="cubic", antialias=1',
    'mode="cubic", antialias=1, exclude_outside=1',
    'mode="linear", antialias=1',
]
TARGETS = {
    '"", "", t': [[2, 4, 5, 6], [2, 4, 25, 31], [2, 4, 1, 40]],
    '"", t': np.float32([[1, 1, 0.6, 0.35], [1, 1, 2, 1.7]]),
}


def check(body, planes, opset=19, outputs="float[] y", **weights):
    model = model_of(
        f"(float[n,4,{','.join('abc'[: len(planes[0])])}] x) => ({outputs})", body, opset, **weights
    )
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    checked_against_runtime(model, *({"x": normal((2, 4, *plane))} for plane in planes))


@pytest.mark.parametrize(("kind", "coordinates"), list(itertools.product(FILTERS, COORDINATES)))
def test_a_filter(kind, coordinates):
    for inputs, targets in TARGETS.items():
        for target in targets:
            check(
                f'y = Resize<{kind}, coordinate_transformation_mode="{coordinates}">(x, {inputs})',
                PLANES,
                t=target,
            )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("size", [(7, 5), (1, 14)])
def test_a_crop(mode, size):
    options = f'mode="{mode}", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0'
    roi = np.float32([0, 0, 0.13, -0.21, 1, 1, 0.81, 1.17])
    check(f'y = Resize<{options}>(x, roi, "", t)', PLANES, roi=roi, t=[2, 4, *size])


@pytest.mark.parametrize("kind", ['mode="nearest"', 'mode="linear"', *FILTERS[2:]])
@pytest.mark.parametrize("size", [(7, 9), (40, 33)])
def test_bytes(kind, size):
    model = model_of(
        "(uint8[1,3,h,w] x) => (uint8[1,3,a,b] y)", f'y = Resize<{kind}>(x, "", "", t)', t=[1, 3, *size]
    )
    x = np.random.default_rng(0).integers(0, 256, (1, 3, 20, 24), np.uint8)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    errors = fn.onnx.load(model)(x).astype(int) - expected
    assert abs(errors).max() <= 1 and abs(errors.mean()) < 0.2


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
def test_nearest_settles_ties_that_float32_misses(coordinates, rounding):
    options = f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    model = model_of("(float[n] x, int64[1] t) => (float[m] y)", f"y = Resize<{options}>(x, , , t)")
    lengths = range(1, 41)
    feeds = [{"x": np.arange(n, dtype=np.float32), "t": np.array([m])} for n in lengths for m in lengths]
    assert checked_against_runtime(model, *feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_early_resizes(mode):
    check(f'y = Upsample<mode="{mode}", scales=[1.0, 1.0, 2.0, 1.5]>(x)', PLANES, 7)
    check(f'y = Upsample<mode="{mode}">(x, s)', PLANES, 9, s=np.float32([1, 1, 3, 2.5]))
    for scales in ([0.6, 0.75], [0.4, 2.5]):
        check(f'y = Resize<mode="{mode}">(x, s)', PLANES, 10, s=np.float32([1, 1, *scales]))


WINDOWS = {
    "kernel_shape=[3], dilations=[2], pads=[1,2], strides=[2]": [(11,), (14,)],
    "kernel_shape=[2,3], dilations=[3,2], strides=[2,1], pads=[1,0,1,2]": PLANES,
    "kernel_shape=[3,2], dilations=[2,1], strides=[3,2], ceil_mode=1, pads=[1,1,1,1]": PLANES,
    "kernel_shape=[2,2], strides=[2,2], ceil_mode=1": PLANES,
    'kernel_shape=[3,2,3], strides=[2,1,2], auto_pad="SAME_UPPER"': VOLUMES,
    "kernel_shape=[2,3,2], strides=[2,2,1], pads=[1,1,0,0,1,1]": VOLUMES,
    "kernel_shape=[2,2,2], dilations=[2,1,3]": VOLUMES,
}


@pytest.mark.parametrize("window", WINDOWS)
def test_a_pool(window):
    for start in ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<", "LpPool<p=3, "):
        check(f"y = {start}{window}>(x)", WINDOWS[window])
    for order in (0, 1):
        body = f"r = Round(x) y, i = MaxPool<storage_order={order}, {window}>(r)"
        check(body, WINDOWS[window], outputs="float[] y, int64[] i")


@pytest.mark.parametrize("shape", ["", ", s"])
def test_unpooling(shape):
    window = "<kernel_shape=[2,2], strides=[2,2]>"
    planes = PLANES if shape else [(6, 8), (10, 4)]
    check(f"s = Shape(x) p, i = MaxPool{window}(x) y = MaxUnpool{window}(p, i{shape})", planes)


@pytest.mark.parametrize(
    "body", ["GlobalLpPool<p=3>", "LRN<size=3, alpha=0.5>", "LRN<size=5, beta=0.6, bias=2.0>"]
)
def test_across_a_plane_or_the_channels(body):
    check(f"y = {body}(x)", PLANES)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    "window",
    ["pads=[1,0,1,2,1,0]", "strides=[2,1,3], dilations=[2,2,1]", 'strides=[2,2,2], auto_pad="SAME_LOWER"'],
)
def test_a_convolution_of_volumes(operator, window):
    for group in (1, 2, 4):
        weights = {"w": normal((4, 4 // group, 3, 2, 3)), "b": normal((4,))}
        check(f"y = {operator}<group={group}, {window}>(x, w, b)", VOLUMES, **weights)
