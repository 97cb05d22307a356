"""A model in a half type is never left slower than eager PyTorch."""

import re

import pytest
import torch
from torch import nn
from torch_backend import assert_alike, compiled, fallbacks, needs_packing

from fastnorm.launch.matmul import packing
from fastnorm.torch import _half_products, _storages, explain


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = nn.Embedding(200, 128), nn.Linear(128, 128)

    def forward(self, ids):
        return self.hidden(self.table(ids)).relu() @ self.table.weight.T / 16


def is_left_to_pytorch(fast, model, rows):
    ids = torch.arange(rows)
    assert_alike(fast(ids), model(ids), 2e-2)
    return ["all of a graph" in line for line in fallbacks(fast, ids)] == [True]


@pytest.fixture
def has_instructions(monkeypatch):
    return lambda answer: monkeypatch.setattr(_half_products, "cpu_multiplies_bfloat16", lambda: answer)


@needs_packing
def test_weights_are_packed_once_for_all_lengths_and_never_widened(has_instructions, monkeypatch):
    has_instructions(False)
    packed, pack = [], packing.pack_weights
    monkeypatch.setattr(packing, "pack_weights", lambda *given: packed.append(pack(*given)) or packed[-1])
    fast = compiled(model := Tied().bfloat16())
    for rows in 20, 1, 7:
        assert not is_left_to_pytorch(fast, model, rows)
        steps = explain(fast, torch.arange(rows)).splitlines()
        readers = [step.split()[0] for step in steps if re.search(r"const\[\d+, 128]", step)]
        assert readers == ["gather", "linear", "linear"]
    assert [weights.weight.dtype.name for weights in packed] == ["bfloat16"] * 2


@needs_packing
def test_a_cpu_with_bfloat16_instructions_leaves_us_only_few_rows(has_instructions, plans):
    has_instructions(True)
    fast = compiled(model := Tied().bfloat16())
    # The last length is free. PyTorch's own calls must not look like writes to the weights.
    assert [is_left_to_pytorch(fast, model, rows) for rows in (20, 1, 20, 1, 4)] == [True, False] * 2 + [True]
    assert len(plans) == 1


@needs_packing
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "default"), (torch.bfloat16, "int8")], ids=str
)
def test_those_instructions_take_no_other_products(dtype, precision, has_instructions):
    has_instructions(True)
    assert fallbacks(compiled(Tied().to(dtype), options={"precision": precision}), torch.arange(20)) == []


def test_weights_that_cannot_be_packed_are_widened_only_for_many_rows(has_instructions, monkeypatch):
    has_instructions(False)
    monkeypatch.setattr(_storages, "_IS_KNOWN", False)
    fast = compiled(model := Tied().bfloat16())
    assert [is_left_to_pytorch(fast, model, rows) for rows in (1, 20)] == [True, False]
