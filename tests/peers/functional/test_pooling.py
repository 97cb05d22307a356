"""Pooling windows against PyTorch's."""

import itertools

import numpy as np
import torch
from arrays import each_layout, normal
from cases import Case, each

POOLS = [Case("max_pool2d"), Case("avg_pool2d"), Case("avg_pool2d", count_include_pad=False)]


@each(POOLS)
@each_layout
def test_windows_follow_pytorch(case, layout):
    theirs = getattr(torch.nn.functional, case.function)
    for height, kernel, stride, ceil_mode in itertools.product(
        range(5, 9), range(1, 6), (None, 1, 2, 3, 4), (False, True)
    ):
        x = layout(normal((1, 2, height, 23 - height)))
        for padding in range(kernel // 2 + 1):
            options = case.options | {
                "kernel_size": kernel,
                "stride": stride,
                "padding": padding,
                "ceil_mode": ceil_mode,
            }
            expected = theirs(torch.tensor(x), **options).numpy()
            np.testing.assert_allclose(
                case.but(**options)(x), expected, atol=1e-6, err_msg=str(options), strict=True
            )
