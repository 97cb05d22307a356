"""The names of a Module's children and state."""

import numpy as np
import pytest

from fastnorm import nn


def test_a_shared_child_is_named_once_but_stored_under_each_name():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(shared, nn.Sequential(shared, nn.ReLU()))
    assert [name for name, _ in model.named_modules()] == ["", "0", "1", "1.1"]
    assert list(model.state_dict()) == ["0.weight", "1.0.weight"]


def test_a_counter_loads_from_one_element():
    layer = nn.BatchNorm1d(2)
    layer.load_state_dict(layer.state_dict() | {"num_batches_tracked": np.array([7])})
    assert layer.num_batches_tracked.tolist() == 7
    with pytest.raises(ValueError, match="num_batches_tracked must have shape"):
        layer.load_state_dict(layer.state_dict() | {"num_batches_tracked": np.array([7, 8])})
