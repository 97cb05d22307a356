"""Gradients where there is a choice, against PyTorch's."""

import numpy as np
import pytest
import torch
from tensors import marked


@pytest.mark.parametrize("name", ["prod", "std"])
@pytest.mark.parametrize("axis", [0, 1])
def test_gradients_at_zeros_and_equal_values(name, axis):
    values = [[2.0, 2, 2], [0, 3, 4], [0, 5, 0]]
    ours, theirs = marked(values), torch.tensor(values, dtype=torch.float64, requires_grad=True)
    options = ({"ddof": 1}, {"correction": 1}) if name == "std" else ({}, {})
    for x, keywords in zip((ours, theirs), options):
        getattr(x, name)(axis, **keywords).sum().backward()
    np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy())
