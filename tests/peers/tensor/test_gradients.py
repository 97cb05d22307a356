"""Gradients of convolution against PyTorch's."""

import numpy as np
import pytest
import torch
from arrays import (
    FLOAT64,
    assert_within,
    each_layout,
    normal,
)
from tensors import gradients

import fastnorm as fn


@each_layout
@pytest.mark.parametrize("seed", range(25))
def test_transposed_match_pytorch(seed, layout):
    rng = np.random.default_rng(seed)
    groups, size, stride, dilation, padding = (
        int(rng.choice([1, 1, 3])),
        *(tuple(rng.integers(low, 4, 2).tolist()) for low in (1, 1, 1, 0)),
    )
    channels, outputs = rng.integers(1, 80 // groups, 2).tolist()
    arrays = [
        layout(normal((2, channels * groups, *rng.integers(7, 20, 2).tolist()))),
        normal((outputs * groups, channels, *size)),
    ]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    result = torch.conv2d(*theirs, **options)
    result.backward(torch.tensor(normal(tuple(result.shape), FLOAT64, "grad")))
    for grad, expected in zip(gradients(lambda x, w: fn.conv2d(x, w, **options), arrays), theirs):
        assert_within(grad, expected.grad.numpy(), 2e-5 * expected.grad.abs().max().item())
