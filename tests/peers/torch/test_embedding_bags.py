"""Embedding bags through torch.compile."""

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
