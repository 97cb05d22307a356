"""The manual's ways to compile a model that is called through a method other than ``forward``."""

import pytest
import torch
from torch import nn
from torch_backend import assert_alike, fallbacks

from fastnorm.torch import backend

NOTHING = ["in PyTorch: all of it: no graph with fastnorm as its backend ran"]


class Part(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Part(8, 8), Part(8, 8)

    def forward(self, x):
        return self.decoder(x)

    def generate(self, x):
        return self(self(x))

    def encode(self, x):
        return self.encoder(x)


def wrapped(model):
    return torch.compile(model, backend=backend)


def in_place(model):
    model.compile(backend=backend)
    return model


def by_part(model):
    model.encoder.compile(backend=backend)
    return model


def by_method(model):
    model.encode = torch.compile(model.encode, backend=backend)
    return model


@pytest.mark.parametrize(
    ("spelling", "method", "left"),
    [
        (wrapped, "generate", NOTHING),
        (in_place, "generate", []),
        (in_place, "encode", NOTHING),
        (by_part, "encode", []),
        (by_method, "encode", []),
    ],
)
def test_what_each_spelling_reaches(spelling, method, left):
    model, x = Model(), torch.randn(3, 8)
    expected = getattr(model, method)(x)
    call = getattr(spelling(model), method)
    assert_alike(call(x), expected)
    assert fallbacks(call, x) == left
