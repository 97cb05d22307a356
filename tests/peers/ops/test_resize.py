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
