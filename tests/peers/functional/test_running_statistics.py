"""Batch norm's running statistics against PyTorch's."""

import numpy as np
import pytest
import torch
from arrays import FLOAT32, FLOAT64, normal

import fastnorm as fn


@pytest.mark.parametrize("momentum", [0, 0.3, 1])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_running_statistics_follow_pytorch(momentum, dtype):
    ours = np.zeros(5, dtype), np.ones(5, dtype)
    theirs = [torch.tensor(values) for values in ours]
    for step in range(3):
        x = normal((4, 5, 3), dtype, step) + step
        ours = fn.update_running_stats(*ours, *fn.batch_norm_train(x)[1:], momentum=momentum, count=12)
        torch.nn.functional.batch_norm(torch.tensor(x), *theirs, training=True, momentum=momentum)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-5, strict=True)
