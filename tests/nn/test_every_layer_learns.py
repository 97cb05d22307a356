"""No layer of a network that is training is silently left without a gradient."""

import numpy as np
import pytest
from arrays import normal

import fastnorm as fn
from fastnorm import nn

X = normal((2, 3, 3))
LAYERS = {
    "Linear": lambda: nn.Linear(3, 3),
    "Conv1d": lambda: nn.Conv1d(3, 3, 1),
    "LayerNorm": lambda: nn.LayerNorm(3),
    "BatchNorm1d": lambda: nn.BatchNorm1d(3),
    "GroupNorm": lambda: nn.GroupNorm(1, 3),
    "PReLU": nn.PReLU,
    "compiled": lambda: fn.compile(nn.Linear(3, 3)),
}


@pytest.mark.parametrize("wrap", [lambda model: model, fn.compile])
def test_an_embedding_learns_from_plain_ids(wrap):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 1))
    function, ids = wrap(model), np.array([1, 1])
    function(ids).sum().backward()
    np.testing.assert_allclose(model[0].weight.grad.numpy()[1], 2 * model[1].weight.numpy()[0], rtol=1e-6)
    with fn.no_grad():
        assert type(function(ids)) is np.ndarray
    model.eval()
    assert type(function(ids)) is np.ndarray


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_learns_from_an_array_within_a_network_that_was_given_a_tensor(layer):
    class Network(nn.Module):
        def forward(self, x):
            return x * side(X)

    side = LAYERS[layer]()
    assert type(side(X)) is np.ndarray
    Network()(fn.Tensor(X)).sum().backward()
    assert all(parameter.grad is not None for parameter in getattr(side, "__wrapped__", side).parameters())
    assert type(side(X)) is np.ndarray


def test_an_optimizer_names_a_layer_that_was_left_out():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    optimizer, before = fn.optim.SGD([*first.parameters(), *second.parameters()], 1), second.bias.tolist()
    second(fn.Tensor(first(X))).sum().backward()
    with pytest.raises(RuntimeError, match="was given a plain array"):
        optimizer.step()
    assert second.bias.tolist() == before
    with fn.no_grad():
        first(X)
    second(X)
    optimizer.step()
    assert second.bias.tolist() != before
