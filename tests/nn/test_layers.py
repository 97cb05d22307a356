"""Layers against PyTorch's, from the same arguments and state."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from arrays import assert_same_bits, normal
from plans import assert_close
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_from_torch

import fastnorm as fn
from fastnorm import nn

IMAGE = (3, 4, 9, 8)
LAYERS = [
    ("Conv2d", (4, 6, 3), {"padding": "same"}, IMAGE),
    ("Conv2d", (4, 6, (3, 2), 2, 1, (1, 2), 2, False), {}, IMAGE),
    *(
        ("Conv2d", (4, 2, 3), {"padding": (1, 2), "padding_mode": mode}, IMAGE)
        for mode in ("reflect", "replicate", "circular")
    ),
    ("Conv2d", (4, 6, 1), {}, IMAGE[1:]),
    ("Linear", (8, 5), {}, IMAGE),
    ("Linear", (8, 5, False), {}, (8,)),
    ("BatchNorm1d", (4,), {}, (5, 4)),
    ("BatchNorm1d", (4, 1e-3, None), {}, (5, 4, 3)),
    ("BatchNorm2d", (4,), {"momentum": 0.3}, IMAGE),
    ("BatchNorm2d", (4,), {"affine": False, "track_running_stats": False}, IMAGE),
    ("InstanceNorm2d", (4,), {}, IMAGE[1:]),
    ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}, IMAGE),
    ("GroupNorm", (2, 4), {}, IMAGE),
    ("LayerNorm", (8,), {"bias": False}, IMAGE),
    ("LayerNorm", ([9, 8],), {}, IMAGE),
    ("RMSNorm", (8,), {}, IMAGE),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGE),
    ("AvgPool2d", (2,), {}, IMAGE),
    *((name, (2,), {}, IMAGE[1:]) for name in ("MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d")),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGE),
    ("AdaptiveAvgPool2d", ((4, None),), {}, IMAGE),
    ("Upsample", (), {"scale_factor": 2}, IMAGE),
    ("Upsample", ((5, 13),), {"mode": "bilinear", "align_corners": True}, IMAGE),
    ("Upsample", (), {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}, IMAGE),
    ("LeakyReLU", (0.2,), {}, IMAGE),
    ("GELU", ("tanh",), {}, IMAGE),
    *((name, (), {}, IMAGE) for name in ("ReLU", "SiLU", "GELU", "Sigmoid", "Identity", "Flatten")),
]
each_layer = pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"), LAYERS, ids=lambda one: str(one)[:20]
)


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
    assert_close([one.grad for one in ours.parameters()], [one.grad for one in theirs.parameters()], 1e-4)


@each_layer
def test_arrays_tensors_pickles_and_plans_agree(name, arguments, options, shape):
    layer, x = twins(name, arguments, options)[0].eval(), normal(shape)
    result = layer(x)
    assert type(result) is np.ndarray and repr(layer).startswith(f"{name}(")
    for other in (
        layer(fn.Tensor(x)).numpy(),
        pickle.loads(pickle.dumps(layer))(x),
        fn.compile(layer, True)(x),
    ):
        assert_same_bits(other, result)
    assert_close(fn.compile(layer)(x), result)
    assert_same_bits(x, normal(shape))


@pytest.mark.parametrize("name", sorted({name for name, *_ in LAYERS} - {"Identity", "Sigmoid"}))
def test_constructors_take_pytorchs_arguments(name):
    ours, theirs = (
        [(one.name, one.default) for one in inspect.signature(getattr(package, name)).parameters.values()]
        for package in (nn, torch.nn)
    )
    assert [one for one in ours if one[0] != "unbiased_running_var"] == theirs


def test_layers_give_the_bits_of_the_functions():
    x = normal((2, 16, 20, 20))
    conv, norm = nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16)
    assert_same_bits(conv(x), fn.conv2d(x, *conv.state_dict().values(), padding=1))
    assert_same_bits(norm(x), fn.group_norm(x, 4, *norm.state_dict().values()))
    assert_same_bits(nn.BatchNorm2d(16)(x), fn.batch_norm_train(x).output)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(0, 1, 1),
        lambda: nn.Conv2d(4, 3, 3, groups=2),
        lambda: nn.Conv2d(4, 4, 3, 2, "same"),
        lambda: nn.Linear(2, 2, device="cuda"),
        lambda: nn.BatchNorm2d(4, eps=0),
        lambda: nn.BatchNorm1d(4, momentum=1.5),
        lambda: nn.GroupNorm(3, 4),
        lambda: nn.LayerNorm([]),
        lambda: nn.RMSNorm(4, float("nan")),
        lambda: nn.MaxPool2d(2, dilation=2),
        lambda: nn.Upsample(4, 2),
        lambda: nn.Upsample(4, mode="bicubic"),
        lambda: nn.GELU("fast"),
    ],
)
def test_a_layer_validates_when_constructed(make):
    with pytest.raises(ValueError, match=r"^[A-Z]\w+: "):
        make()


@pytest.mark.parametrize(("unbiased", "expected"), [(True, 1.066667), (False, 1.025)])
def test_the_running_variance(unbiased, expected):
    layer = nn.BatchNorm1d(1, unbiased_running_var=unbiased)
    layer(np.float32([[1], [2], [3], [4]]))
    assert layer.running_var.item() == pytest.approx(expected)


def test_training_on_one_value_a_channel_is_refused_and_changes_nothing():
    layer = nn.BatchNorm2d(3)
    before = layer.state_dict()
    with pytest.raises(ValueError, match="more than one value"):
        layer(np.ones((1, 3, 1, 1), np.float32))
    assert_close(list(layer.state_dict().values()), list(before.values()), 0)


def test_conv2d_prepares_its_filters_once_and_again_when_they_change():
    layer, x = nn.Conv2d(4, 4, 3), normal(IMAGE)
    assert layer._convolver() is layer._convolver()
    with fn.no_grad():
        for change in (
            lambda: layer.weight.__imul__(2),
            lambda: layer.bias.__setitem__(0, 5),
            lambda: setattr(layer, "weight", normal((4, 4, 3, 3))),
            lambda: layer.load_state_dict(nn.Conv2d(4, 4, 3).state_dict()),
        ):
            layer(x)
            change()
            assert_same_bits(layer(x), fn.conv2d(x, layer.weight.numpy(), layer.bias.numpy()))


def small_network(package):
    return package.Sequential(
        package.Conv2d(4, 6, 3), package.Sequential(package.BatchNorm2d(6), package.ReLU())
    )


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


def test_every_bad_key_is_named_and_nothing_is_loaded():
    model = small_network(nn)
    before, state = model.state_dict(), small_network(nn).state_dict()
    del state["1.0.running_var"]
    state |= {"extra": np.ones(1), "0.bias": np.ones(7)}
    with pytest.raises(
        ValueError, match=r"missing keys: 1.0.running_var.*unexpected keys: extra.*0.bias must"
    ):
        model.load_state_dict(state)
    assert_close(list(model.state_dict().values()), list(before.values()), 0)
    del state["0.bias"]
    assert model.load_state_dict(state, strict=False) == (["0.bias", "1.0.running_var"], ["extra"])


def test_loading_copies_and_a_state_dict_stays_as_it_was():
    layer, state = nn.Linear(2, 2, False), {"weight": np.ones((2, 2), np.float32)}
    layer.load_state_dict(state)
    saved = layer.state_dict()
    state["weight"] += 1
    with fn.no_grad():
        layer.weight *= 3
    assert (saved["weight"][0, 0], layer.weight[0, 0].item()) == (1, 3)


def test_a_slice_of_a_sequential_keeps_its_keys():
    ours, theirs = (kind.Sequential(kind.ReLU(), kind.Linear(2, 2))[1:] for kind in (nn, torch.nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert len(ours.append(nn.ReLU())) == 2


def test_train_reaches_a_child_that_overrides_it():
    class Frozen(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(Frozen(2)).train()
    assert model.training and not model[0].training


def test_an_empty_batch_leaves_the_running_statistics_alone():
    layer = nn.BatchNorm2d(2)
    result = layer(fn.Tensor(np.zeros((0, 2, 3, 3), np.float32)))
    result.sum().backward()
    assert result.shape == (0, 2, 3, 3)
    assert layer.running_var.tolist() == [1, 1] and layer.weight.grad.tolist() == [0, 0]
