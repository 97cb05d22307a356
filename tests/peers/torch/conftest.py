import pytest
import torch

from fastnorm.torch import _segment


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def plans(monkeypatch):
    """Has an item for each plan that was prepared."""
    made, make = [], _segment.Plan
    monkeypatch.setattr(_segment, "Plan", lambda *arguments: made.append(None) or make(*arguments))
    return made
