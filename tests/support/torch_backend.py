"""Compares what ``torch.compile`` gives with fastnorm to eager PyTorch."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fastnorm.torch import backend, explain

_IS_OLD = torch.__version__ < (2, 13)
needs_packing = pytest.mark.skipif(_IS_OLD, reason="this PyTorch's weights are not packed")
needs_new_dynamo = pytest.mark.skipif(_IS_OLD, reason="an older Dynamo may capture less")


def compiled(function, **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def fallbacks(function, *arguments):
    return [line for line in explain(function, *arguments).splitlines() if line.startswith("in PyTorch")]


def assert_alike(found, expected, tolerance=1e-4):
    for at, (a, b) in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        torch.testing.assert_close(
            a,
            b,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, at=at: f"result {at}: {text}",
        )
        telling = [axis for axis, length in enumerate(b.shape) if length > 1 and b.numel()]
        assert [a.stride(axis) for axis in telling] == [b.stride(axis) for axis in telling], f"result {at}"


def assert_runs_whole(function, *arguments, tolerance=1e-4, **options):
    fast = compiled(function, **options)
    assert_alike(fast(*arguments), function(*arguments), tolerance)
    left = fallbacks(fast, *arguments)
    if _IS_OLD:  # it may give a literal tensor no example, and then copies it itself
        left = [line for line in left if "lift_fresh_copy" not in line]
    assert left == [], left
    return fast
