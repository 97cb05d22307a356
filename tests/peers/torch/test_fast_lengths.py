"""Under precision "fast", the layers that decide a length or an index keep the default precision."""

import numpy as np
import pytest
import torch
from torch_backend import needs_packing

from fastnorm.launch.matmul.rotated import bytes_pay
from fastnorm.torch import explain

pytestmark = needs_packing


class Model(torch.nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.first, self.second, self.ending = torch.nn.Linear(96, 96), torch.nn.Linear(96, 96), ending

    def forward(self, x):
        y = self.first(x).tanh()
        return self.second(y), self.ending(y)


@pytest.mark.parametrize(
    ("ending", "decides"),
    [
        (lambda y: y[(y * 9).long()], True),
        (lambda y: (y.exp().round() * 1.5).clamp(min=0), True),
        # PyTorch runs lgamma, so the layer and the rounding are in different plans.
        (lambda y: y.lgamma().long().sum(), True),
        (lambda y: y[y.argmax(0)], False),
        (lambda y: y[y.topk(3, 0).indices], False),
        (lambda y: (y * 99).round().to(torch.int8), False),
    ],
)
@torch.no_grad()
def test_only_the_layers_that_decide_lose_their_speed(ending, decides):
    torch.manual_seed(0)
    fast = torch.compile(Model(ending).eval(), backend="fastnorm", options={"precision": "fast"})
    assert explain(fast, torch.randn(40, 96)).count("int16") == (1 if decides else 2)


@pytest.mark.skipif(not bytes_pay(256, 256, np.dtype("f")), reason='"int8" is "fast" here')
@torch.no_grad()
def test_int8_spares_the_same_layers():
    torch.manual_seed(0)
    first, second = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)
    coarse = torch.compile(
        lambda x: (first(x).long().sum(), second(x)), backend="fastnorm", options={"precision": "int8"}
    )
    lines = explain(coarse, torch.randn(40, 256)).splitlines()
    assert sorted("int8" in line for line in lines if line.startswith("linear")) == [False, True]


@torch.no_grad()
def test_durations_that_are_used_after_a_graph_break():
    torch.manual_seed(0)
    predictor, decoder = torch.nn.Linear(96, 96), torch.nn.Linear(96, 96)

    def speak(x):
        durations = predictor(x).sum(1).tanh().exp().ceil().long()
        return decoder(x.repeat_interleave(durations, 0))

    fast = torch.compile(speak, backend="fastnorm", options={"precision": "fast"})
    lines = explain(fast, torch.randn(40, 96)).splitlines()
    assert ["int16" in line for line in lines if line.startswith("linear")] == [False, True]
