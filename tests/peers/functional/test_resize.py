"""Resize against PyTorch's interpolate and Pillow."""

import itertools

import numpy as np
import pytest
import torch
from arrays import (
    FLOAT32,
    each_layout,
    normal,
)
from PIL import Image

import fastnorm as fn

MODES = [{"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}, {"mode": "nearest"}]

each_mode = pytest.mark.parametrize("mode", MODES, ids=["bilinear", "corners", "nearest"])


@each_mode
@each_layout
def test_sizes_and_scales_follow_pytorch(mode, layout):
    requests = [{"size": size} for size in (9, (1, 1), (5, 50), (26, 46), (39, 7))]
    requests += [{"scale": scale} for scale in (2, 0.5, 1.3, 0.37, 2.9, (1.7, 0.6), (3, 1))]
    x = layout(normal((2, 5, 13, 23)))
    for request in requests:
        theirs = torch.nn.functional.interpolate(
            torch.tensor(x), request.get("size"), request.get("scale"), **mode
        )
        # PyTorch's coordinates are float32.
        tolerance = 0 if mode["mode"] == "nearest" else 2e-5
        ours = fn.resize(x, **request, **mode)
        np.testing.assert_allclose(
            ours, theirs.numpy(), rtol=0, atol=tolerance, err_msg=str(request), strict=True
        )


def test_nearest_picks_the_pixels_that_pytorch_picks():
    for length, size in itertools.product(range(1, 50), range(1, 100)):
        x = np.arange(length, dtype=FLOAT32).reshape(1, 1, 1, -1)
        theirs = torch.nn.functional.interpolate(torch.from_numpy(x), (1, size))
        assert fn.resize(x, (1, size), mode="nearest").tolist() == theirs.tolist(), (length, size)


@pytest.mark.parametrize(
    "plane", [(3,), (3, 3), (4, 3), (61, 3), (62, 3), (120, 3), (40, 40), (3, 3, 3)], ids=str
)
@pytest.mark.parametrize("scale", [2.2, 2.02, 1.3, 1.02])
@pytest.mark.parametrize(("channels", "channel_axis"), [(1, 1), (4, 1), (3, -1), (4, -1), (20, -1)])
def test_nearest_follows_pytorch_where_a_scale_keeps_or_doubles_a_length(
    plane, scale, channels, channel_axis
):
    x = np.moveaxis(normal((2, channels, *plane)), 1, channel_axis).copy()
    theirs = torch.nn.functional.interpolate(torch.tensor(x).movedim(channel_axis, 1), scale_factor=scale)
    theirs = theirs.movedim(1, channel_axis).numpy()

    def resize(x):
        return fn.resize(x, scale=scale, mode="nearest", channel_axis=channel_axis)

    np.testing.assert_array_equal(resize(x), theirs)
    np.testing.assert_array_equal(fn.compile(resize)(x), theirs)
    if channel_axis == 1:
        np.testing.assert_array_equal(fn.nn.Upsample(scale_factor=scale)(x), theirs)
    # PyTorch's backward pass ignores such a scale even where its forward pass does not.
    places = fn.Tensor(np.arange(x.size, dtype=FLOAT32).reshape(x.shape), requires_grad=True)
    picked = resize(places)
    picked.sum().backward()
    counts = np.bincount(np.asarray(picked.detach(), int).ravel(), minlength=x.size)
    np.testing.assert_array_equal(np.ravel(places.grad), counts)


FILTERS = [
    ((23,), {"mode": "linear"}),
    ((7, 13, 9), {"mode": "trilinear"}),
    ((13, 23), {"mode": "bicubic"}),
    ((13, 23), {"mode": "bicubic", "antialias": True}),
    ((13, 23), {"mode": "bilinear", "antialias": True}),
]
FILTERS += [(plane, options | {"align_corners": True}) for plane, options in FILTERS]
FILTERS += [((23,), {"mode": "nearest"}), ((7, 13, 9), {"mode": "nearest"})]


@pytest.mark.parametrize(("plane", "options"), FILTERS, ids=str)
@each_layout
def test_values_and_gradients_of_every_filter_follow_pytorch(plane, options, layout):
    requests = [{"size": size} for size in (1, 2, 9, 13, 30)]
    requests += [{"scale": scale} for scale in (2, 0.5, 1.3, 0.37, (1.7, 0.6, 1)[: len(plane)])]
    # Where a scale keeps the length, PyTorch's other modes disagree with themselves.
    requests += [{"scale": 1.05}] * (options["mode"] != "nearest" and "antialias" not in options)
    x = layout(normal((2, 5, *plane)))
    for request in requests:
        ours, theirs = fn.Tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
        y = fn.resize(ours, **request, **options)
        z = torch.nn.functional.interpolate(theirs, request.get("size"), request.get("scale"), **options)
        np.testing.assert_allclose(y.detach(), z.detach(), atol=2e-5, err_msg=str(request))
        y.backward(normal(y.shape))
        z.backward(torch.tensor(normal(y.shape)))
        np.testing.assert_allclose(ours.grad, theirs.grad, atol=1e-4, err_msg=str(request))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_photographs_are_within_two_levels_of_pillow(mode):
    rng = np.random.default_rng(0)
    for _ in range(150):
        # Black and white noise, on which the filters overshoot most.
        x = 255 * rng.integers(0, 2, (*rng.integers(1, 400, 2), 3), np.uint8)
        height, width = rng.integers(1, rng.choice([20, 200, 500]), 2).tolist()
        theirs = np.asarray(Image.fromarray(x).resize((width, height), Image.Resampling[mode.upper()]))
        errors = abs(fn.resize_image(x, (height, width), mode=mode).astype(int) - theirs)
        assert errors.max() <= (0 if mode == "nearest" else 2), (x.shape, height, width)


@pytest.mark.parametrize("scale", [(1, 2), (2, 1), (1, 0.5), (0.5, 1)], ids=str)
@pytest.mark.parametrize("align_corners", [False, True])
@each_layout
def test_a_nan_stays_in_its_place_along_an_axis_that_keeps_its_length(scale, align_corners, layout):
    x = normal((1, 20, 12, 34))
    x[:, :, 5, 7] = x[:, :, -1, -1] = np.nan
    theirs = torch.nn.functional.interpolate(torch.tensor(x), None, scale, "bilinear", align_corners)
    np.testing.assert_allclose(
        fn.resize(layout(x), scale=scale, align_corners=align_corners), theirs, atol=2e-5
    )


def pillow_image(kind, size=(46, 38)):
    count = len(Image.new(kind, size).tobytes())
    data = normal(count // 4) if kind == "F" else np.random.default_rng(0).integers(0, 256, count, np.uint8)
    if kind == "I":
        data = (normal(count // 4) * 1e8).astype(np.int32)
    return Image.frombytes(kind, size, data.tobytes())


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("kind", Image.MODES)
def test_a_pillow_image_of_any_mode_gives_what_pillow_gives(kind, mode):
    image = pillow_image(kind)
    if kind == "PA" and mode != "nearest":
        with pytest.raises(ValueError, match="mode PA"):
            fn.resize_image(image, (9, 9), mode=mode)
        return
    # Pillow's filters misread the byte order of these two.
    same = Image.fromarray(np.asarray(image).astype("<u2")) if kind in ("I;16B", "I;16N") else image
    for size in (19, 23), (38, 46), (57, 69), (11, 90), (7, 5):
        theirs = np.asarray(same.resize(size[::-1], Image.Resampling[mode.upper()]))
        ours = fn.resize_image(image, size, mode=mode)
        assert (ours.shape, ours.dtype.name) == (theirs.shape, theirs.dtype.name)
        assert ours.flags.writeable
        out = np.empty_like(ours)
        assert fn.resize_image(image, size, mode=mode, out=out) is out and np.array_equal(out, ours)
        errors = (ours - theirs).view(np.int8) if kind == "LAB" else ours.astype(float) - theirs
        exact = mode == "nearest" or kind in ("1", "P", "RGBA", "LA")
        assert abs(errors).max() <= (0 if exact else 1e-5 if kind == "F" else 2), size


@pytest.mark.parametrize("antialias", [False, True])
def test_white_beside_transparent_stays_white_in_an_image_but_not_in_an_array(antialias):
    pixels = np.uint8([[[255] * 4, [0] * 4]])
    found = fn.resize_image(Image.fromarray(pixels), (1, 1), antialias=antialias)
    np.testing.assert_allclose(found.ravel(), [255, 255, 255, 128], atol=1)
    np.testing.assert_allclose(fn.resize_image(pixels, (1, 1), antialias=antialias), 128, atol=1)


def test_a_compiled_function_follows_the_mode_of_each_image():
    compiled = fn.compile(lambda image: fn.resize_image(image, (20, 30), antialias=False))
    for kind in "L", "P", "1", "RGB", "LAB", "CMYK", "RGBA", "LA", "I":
        image = pillow_image(kind)
        np.testing.assert_array_equal(
            compiled(image), fn.resize_image(image, (20, 30), antialias=False), kind
        )
    with pytest.raises(ValueError, match="mode PA"):
        compiled(pillow_image("PA"))


def test_colours_are_weighted_with_the_rounding_of_pillow():
    image = pillow_image("RGBA")
    weighted = fn.resize_image(image.convert("RGBa"), (20, 30), antialias=False)
    theirs = Image.frombytes("RGBa", (30, 20), weighted.tobytes()).convert("RGBA")
    np.testing.assert_array_equal(fn.resize_image(image, (20, 30), antialias=False), theirs)
