"""grid_sample through torch.compile."""

import torch
from torch.nn import functional as F
from torch_backend import assert_runs_whole


def test_points_halfway_between_pixels_are_rounded_as_in_pytorch():
    def every(x, grid):
        return [
            F.grid_sample(x, grid, "nearest", padding, aligned)
            for padding in ("zeros", "border", "reflection")
            for aligned in (False, True)
        ]

    line = torch.arange(-28, 29) / 4
    assert_runs_whole(every, torch.randn(1, 2, 4, 5), torch.cartesian_prod(line, line).view(1, 57, 57, 2))
