"""Layers: their arguments, their state, and the ways to call them."""

import pickle

import numpy as np
import pytest
from arrays import assert_same_bits, normal
from layers import IMAGE, each_layer, small_network
from plans import assert_close

import fastnorm as fn
from fastnorm import nn


@each_layer
def test_arrays_tensors_pickles_and_plans_agree(name, arguments, options, shape):
    layer, x = getattr(nn, name)(*arguments, **options).eval(), normal(shape)
    layer.load_state_dict(
        {key: normal(parameter.shape, seed=key) for key, parameter in layer.named_parameters()}, False
    )
    result = layer(x)
    assert type(result) is np.ndarray and repr(layer).startswith(f"{name}(")
    for variant in (
        layer(fn.Tensor(x)).numpy(),
        pickle.loads(pickle.dumps(layer))(x),
        fn.compile(layer, True)(x),
    ):
        assert_same_bits(variant, result)
    assert_close(fn.compile(layer)(x), result)
    assert_same_bits(x, normal(shape))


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
        lambda: nn.Upsample(4, mode="area"),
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


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.3), nn.LeakyReLU(-0.3)], ids=repr)
@pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm2d(4), lambda: nn.InstanceNorm2d(4), lambda: nn.GroupNorm(2, 4)]
)
def test_a_norm_and_a_relu_in_a_sequential_give_the_bits_of_the_two(make, activation, training):
    apart, found = make().train(training), []
    for function in (lambda x: activation(apart(x)), nn.Sequential(make(), activation).train(training)):
        (y := function(x := fn.Tensor(normal(IMAGE), requires_grad=True))).backward(
            normal(IMAGE, seed="grad")
        )
        found.append((y.numpy(), x.grad.numpy()))
    for first_result, second_result in zip(*found):
        assert_same_bits(first_result, second_result)


def test_a_sequential_calls_a_forward_that_was_replaced():
    class Negating(nn.ReLU):
        def forward(self, x):
            return -x

    patched, x = nn.ReLU(), normal(IMAGE)
    patched.forward = np.negative
    for layer in (Negating(), patched):
        assert_same_bits(nn.Sequential(nn.GroupNorm(2, 4), layer)(x), -fn.group_norm(x, 2))


@pytest.mark.parametrize("method", ["forward", "__call__"])
@pytest.mark.parametrize("kind", [nn.GroupNorm, nn.ReLU])
def test_a_sequential_calls_a_hook_on_a_class(monkeypatch, kind, method):
    layers, original, x = nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU()), getattr(kind, method), normal(IMAGE)
    monkeypatch.setattr(kind, method, lambda self, x: original(self, -x))
    assert_same_bits(layers(x), layers[1](layers[0](x)))
