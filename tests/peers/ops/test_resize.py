"""Resize against PyTorch's interpolate."""

import itertools

import numpy as np
import pytest
import torch
from arrays import (
    FLOAT32,
    each_layout,
    normal,
)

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
