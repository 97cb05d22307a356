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
    return y, inner, x.grad, [parameter.grad for parameter in model.parameters()], model.state_dict()


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.Dropout(), nn.BatchNorm1d(8)], ids=str)
def test_pytorch_runs_a_call_that_records(layer):
    model, x = Network(layer), torch.randn(4, 6)
    fast, twin = compiled(model), copy.deepcopy(model)
    assert_alike(gradients(model, fast, x), gradients(twin, twin, x))
    assert "records gradients" in fallbacks(fast, x)[0]


def test_a_plan_runs_where_nothing_is_recorded():
    model, x = Network(), torch.randn(4, 6)
    for function in torch.no_grad()(lambda x: model(x)), copy.deepcopy(model).requires_grad_(False):
        fast = compiled(function)
        assert fallbacks(fast, x) == []
        assert_alike(fast(x), model(x))
        assert torch.is_grad_enabled() and not fast(x)[0].requires_grad


def retained(model, y, hidden):
    hidden.retain_grad()
    y.sum().backward()
    return hidden.grad


def written_between(model, y, hidden):
    model.first.weight.data.mul_(2)
    y.sum().backward()


def in_turn(model, y, hidden):
    hidden.sum().backward(retain_graph=True)
    y.sum().backward()


@pytest.mark.parametrize("go_back", [retained, written_between, in_turn])
def test_the_first_call_has_all_of_autograd(go_back):
    model, x, found = Network(), torch.randn(4, 6), []
    twin = copy.deepcopy(model)
    for owner, function in (model, compiled(model)), (twin, twin):
        kept = go_back(owner, *function(x)[:2])
        found.append([x if kept is None else kept, [parameter.grad for parameter in owner.parameters()]])
    assert_alike(*found)


def test_results_of_separate_branches_go_back_in_turn():
    x = torch.ones(3, requires_grad=True)
    for result in compiled(lambda x: (x * x, x * x * x))(x):
        result.sum().backward()
    assert x.grad.tolist() == [5, 5, 5]


def test_a_write_into_an_input_is_recorded():
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(3)
    compiled(lambda total: total.add_(weight) is None)(total)
    total.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


TRANSFORMS = {
    "jvp": lambda function: lambda x: torch.func.jvp(function, (x,), (x.cos(),)),
    "grad": lambda function: torch.func.grad(lambda x: function(x).square().sum()),
    "jacfwd": torch.func.jacfwd,
    "vmap": lambda function: lambda x: torch.func.vmap(function)(torch.stack([x, -x])),
}


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_and_outside(name, records):
    def function(x):
        return nn.functional.interpolate(x @ w, scale_factor=2.0)

    transform, x, w = TRANSFORMS[name], torch.randn(1, 2, 3), torch.randn(3, 3)
    with torch.set_grad_enabled(records):
        expected = transform(function)(x)
        torch.testing.assert_close(compiled(transform(function))(x), expected)
        (fast := torch.compile(function, backend="fastnorm"))(x)
        torch.testing.assert_close(transform(fast)(x), expected)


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
            assert_alike(*(forward_ad.unpack_dual(variant(dual)).tangent for variant in (fast, model)))


def test_a_frozen_layer_that_was_made_in_inference_mode():
    with torch.inference_mode():
        frozen = nn.Linear(6, 3).requires_grad_(False)
    bias = nn.Parameter(torch.zeros(3))
    compiled(lambda x: frozen(x) + bias)(torch.randn(4, 6)).sum().backward()
    assert bias.grad.tolist() == [4, 4, 4]
