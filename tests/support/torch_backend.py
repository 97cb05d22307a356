"""Compares what ``torch.compile`` gives with fastnorm to eager PyTorch."""

import torch
from torch.utils._pytree import tree_leaves

from fastnorm.torch import backend, explain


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
    assert fallbacks(fast, *arguments) == []
    return fast
