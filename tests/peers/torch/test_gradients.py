"""Calls that record gradients."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_backend import assert_alike, compiled, fallbacks


@pytest.fixture(autouse=True)
def _recording(_fresh_compiler):
    with torch.enable_grad():
        yield


class Network(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.first, self.between, self.last = nn.Linear(6, 8), between or nn.Tanh(), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.between(self.first(x))
        with torch.no_grad():
            scale = hidden.abs().mean()
        return self.last(hidden * scale), hidden, scale


def gradients(model, function, x):
    model.zero_grad()
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y, _, scale = function(inner := x * 2)
    assert not scale.requires_grad
    y.mul_(3).square().sum().backward()
    return y, inner, x.grad, [one.grad for one in model.parameters()], model.state_dict()


def test_a_plan_runs_until_gradients_are_asked_for():
    model, x = Network().eval(), torch.randn(4, 5, 6)
    fast, twin, like = compiled(model), copy.deepcopy(model), x.clone().requires_grad_() * 2
    assert fallbacks(fast, like) == []
    for _ in range(2):
        assert_alike(gradients(model, fast, x), gradients(twin, twin, x))
    assert "have been asked for" in fallbacks(fast, like)[0]


@pytest.mark.parametrize(
    ("layer", "reason"), [(nn.Dropout(), "random numbers"), (nn.BatchNorm1d(8), "writes into")], ids=str
)
def test_training_with_side_effects(layer, reason):
    model, x = Network(layer), torch.randn(4, 6)
    fast, twin = compiled(model), copy.deepcopy(model)
    assert_alike(gradients(model, fast, x), gradients(twin, twin, x))
    assert reason in fallbacks(fast, x)[0]


def test_second_derivatives_and_hooks():
    model, results = Network(), []
    for function in compiled(model), model:
        x, seen = torch.linspace(-1, 1, 12).reshape(2, 6).requires_grad_(), []
        hook = model.first.weight.register_hook(seen.append)
        (slope,) = torch.autograd.grad(function(x)[0].sum(), x, create_graph=True)
        results.append([slope, torch.autograd.grad(slope.square().sum(), model.first.weight), seen])
        hook.remove()
    assert_alike(*results)


def test_an_input_may_be_written_before_the_backward_pass():
    bias, x = nn.Parameter(torch.zeros(3)), torch.zeros(3)
    y = compiled(lambda x: (x + bias).exp())(x)
    x += 1
    y.sum().backward()
    assert bias.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("function", "falls_back"),
    [(lambda x: ((y := x * 2), y[:, 1]), False), (lambda x: ((y := x * 2)[1], y[:, 1]), True)],
)
def test_results_that_share_memory(function, falls_back):
    fast, found = compiled(function), []
    assert bool(fallbacks(fast, torch.ones(2, 2, requires_grad=True))) == falls_back
    for one in fast, function:
        first, second = one(x := torch.ones(2, 2, requires_grad=True))
        first.mul_(3)
        found.append([second, torch.autograd.grad(second.sum(), x)])
    assert_alike(*found)


def test_a_checkpoint_around_the_compiled_model():
    model = Network()
    twin, x = copy.deepcopy(model), torch.randn(4, 6)
    checkpointed = partial(checkpoint, compiled(model), use_reentrant=False)
    assert_alike(gradients(model, checkpointed, x), gradients(twin, twin, x))


@pytest.mark.parametrize("records", [False, True])
def test_forward_mode_after_a_plain_call(records):
    model, x = nn.Linear(6, 3), torch.randn(4, 6)
    fast = compiled(model)
    with torch.set_grad_enabled(records):
        fast(x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones(4, 6))
            assert_alike(*(forward_ad.unpack_dual(one(dual)).tangent for one in (fast, model)))


def test_a_frozen_layer_that_was_made_in_inference_mode():
    with torch.inference_mode():
        frozen = nn.Linear(6, 3).requires_grad_(False)
    bias = nn.Parameter(torch.zeros(3))
    compiled(lambda x: frozen(x) + bias)(torch.randn(4, 6)).sum().backward()
    assert bias.grad.tolist() == [4, 4, 4]
