"""Layers against PyTorch's, from the same arguments and state."""

import inspect

import pytest
import torch
from arrays import normal
from layers import IMAGE, LAYERS, each_layer, small_network
from plans import assert_close
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_from_torch

import fastnorm as fn
from fastnorm import nn


def twins(name, arguments, options):
    torch.manual_seed(0)
    ours, theirs = (getattr(package, name)(*arguments, **options) for package in (nn, torch.nn))
    for parameter in theirs.parameters():
        parameter.data.uniform_(-1, 1)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@each_layer
def test_a_layer_follows_pytorch(name, arguments, options, shape):
    ours, theirs = twins(name, arguments, options)
    for step, training in enumerate((True, True, False)):
        x = normal(shape, seed=step)
        a, b = fn.Tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
        found, expected = ours.train(training)(a), theirs.train(training)(b)
        found.backward(grad := normal(found.shape, seed="grad"))
        expected.backward(torch.tensor(grad))
        assert_close([found, a.grad], [expected.detach(), b.grad], 5e-5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))
    assert_close(
        [parameter.grad for parameter in ours.parameters()],
        [parameter.grad for parameter in theirs.parameters()],
        1e-4,
    )


@pytest.mark.parametrize("name", sorted({name for name, *_ in LAYERS} - {"Identity", "Sigmoid", "Tanh"}))
def test_constructors_take_pytorchs_arguments(name):
    ours, theirs = (
        [
            (parameter.name, parameter.default)
            for parameter in inspect.signature(getattr(package, name)).parameters.values()
        ]
        for package in (nn, torch.nn)
    )
    assert [parameter for parameter in ours if parameter[0] != "unbiased_running_var"] == theirs


def test_a_pytorch_checkpoint_loads_as_it_is_and_ours_saves(tmp_path):
    theirs, ours, x = small_network(torch.nn), small_network(nn), normal(IMAGE)
    theirs(torch.tensor(x))
    save_from_torch(theirs.state_dict(), tmp_path / "theirs")
    ours.load_state_dict(load_file(tmp_path / "theirs"))
    assert_close(ours.eval()(x), theirs.eval()(torch.tensor(x)).detach())
    save_file(ours.state_dict(), tmp_path / "ours")
    assert_close(
        list(load_file(tmp_path / "ours").values()), list(load_file(tmp_path / "theirs").values()), 0
    )


def test_a_slice_of_a_sequential_keeps_its_keys():
    ours, theirs = (kind.Sequential(kind.ReLU(), kind.Linear(2, 2))[1:] for kind in (nn, torch.nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert len(ours.append(nn.ReLU())) == 2
