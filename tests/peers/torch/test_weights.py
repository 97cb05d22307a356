"""Weights are packed once, and every change to them is seen."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch_backend import assert_alike, compiled


def network():
    return nn.Sequential(nn.Conv2d(8, 96, 3), nn.BatchNorm2d(96), nn.Flatten(), nn.Linear(96, 64)).eval()


def stepped(model, **options):
    for one in model.parameters():
        one.grad = torch.randn_like(one)
    torch.optim.Adam(model.parameters(), 0.01, **options).step()


def swapped(model):
    model[1].weight.data, model[1].bias.data = model[1].bias.data, model[1].weight.data


CHANGES = [
    lambda model: model.load_state_dict(network().state_dict()),
    lambda model: model.load_state_dict(network().state_dict(), assign=True),
    stepped,
    lambda model: stepped(model, fused=True),
    lambda model: model[3].weight[5, 7].add_(1),
    lambda model: model[3].weight.data[6, 11].add_(1),
    lambda model: model[1].running_mean.data.add_(1),
    lambda model: setattr(model[3].weight, "data", torch.randn(64, 96)),
    lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(96, 8, 3, 3) / 8)),
    lambda model: model[3].weight.detach().numpy().__setitem__((1, 2), 5),
    lambda model: model.share_memory()[3].weight.mul_(2),
    swapped,
]


def test_every_change_is_seen_by_the_graphs_of_all_shapes(plans):
    model, inputs = network(), [torch.randn(batch, 8, 3, 3) for batch in (1, 4)]
    fast = compiled(model, dynamic=False)
    for count, change in enumerate([lambda _: None, *CHANGES], 1):
        change(model)
        for x in inputs * 5:
            assert_alike(fast(x), model(x))
        assert len(plans) == 2 * count


def test_inference_tensors():
    with torch.inference_mode():
        model, x = network(), torch.randn(2, 8, 3, 3)
        fast = compiled(model)
        fast(x)
        model[3].weight[3, 5] = 2
        assert_alike(fast(x), model(x))


def test_weights_in_numpys_memory():
    model, x = nn.Linear(96, 64), torch.randn(2, 96)
    array = model.weight.detach().numpy().copy()
    model.weight = nn.Parameter(torch.from_numpy(array))
    fast = compiled(model)
    for change in (lambda: None, lambda: array.__imul__(2), lambda: model.weight[3, 5].add_(1)):
        change()
        for _ in range(5):
            assert_alike(fast(x), model(x))


def test_instances_of_one_class_keep_their_own_plans(plans):
    models, x = [network() for _ in range(3)], torch.randn(2, 8, 3, 3)
    for model in models * 3:
        assert_alike(compiled(model)(x), model(x))
    assert len(plans) == 3


def test_weights_that_keep_changing_are_not_packed_each_time(plans):
    model, x = network(), torch.randn(2, 8, 3, 3)
    fast = compiled(model)
    for _ in range(20):
        stepped(model)
        assert_alike(fast(x), model(x))
    assert len(plans) == 3
    for _ in range(20):
        assert_alike(fast(x), model(x))
    assert len(plans) == 4


def test_buffers_that_the_forward_pass_writes(plans):
    model, eager = network().train(), network().train()
    eager.load_state_dict(model.state_dict())
    fast = compiled(model)
    for x in torch.randn(3, 4, 8, 3, 3):
        assert_alike([fast(x), model.state_dict()], [eager(x), eager.state_dict()])
    assert len(plans) == 2  # before the batch norm, and after it


@pytest.mark.parametrize("records", [False, True])
def test_a_dead_models_weights_are_freed(records):
    model = network()
    with torch.set_grad_enabled(records):
        compiled(model)(torch.randn(2, 8, 3, 3))
    storage = weakref.ref(model[3].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


def test_weights_can_be_resized_as_documented():
    model = network()
    compiled(model)(torch.randn(2, 8, 3, 3))
    model[3].weight.data_ptr()
    for one in model[1].running_mean, model[3].weight.detach():
        assert one.resize_(10_000).fill_(1).sum() == 10_000
