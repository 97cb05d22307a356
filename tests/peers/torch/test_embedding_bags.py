"""Embedding bags through torch.compile."""

import pytest
import torch
from torch.nn import functional as F
from torch_backend import assert_runs_whole


def test_embedding_bags():
    def every(ids, table, offsets, weights):
        return [
            F.embedding_bag(ids.view(3, 4), table),
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(ids.int(), table.T, offsets.int(), include_last_offset=True),
        ]

    offsets = torch.tensor([0, 5, 5, 12])
    assert_runs_whole(every, torch.randint(7, (12,)), torch.randn(7, 20), offsets, torch.randn(12))


def test_offsets_that_are_out_of_line_are_left_to_pytorch():
    def means(ids, table, offsets):
        return F.embedding_bag(ids, table, offsets, include_last_offset=True)

    compiled, ids, table = torch.compile(means, backend="fastnorm"), torch.arange(5), torch.randn(7, 4)
    with torch.no_grad():
        for offsets in map(torch.tensor, ([0, 2, 5], [0, 2, 4])):
            torch.testing.assert_close(compiled(ids, table, offsets), means(ids, table, offsets))
        for offsets in map(torch.tensor, ([1, 2, 5], [0, 2, 7], [0, -2, 5])):
            with pytest.raises((RuntimeError, IndexError)):
                compiled(ids, table, offsets)
