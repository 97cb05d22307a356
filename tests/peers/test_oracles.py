"""The oracles agree with PyTorch in float64, so that no test passes by sharing a mistake with them."""

import numpy as np
import oracles
import pytest
import torch
from torch.nn import functional

RNG = np.random.default_rng(0)
X, GRAD = RNG.normal(1, 2, (2, 2, 6, 7, 9))
WEIGHT, BIAS, MEAN, VAR = RNG.uniform(0.5, 2, (4, 6))


def assert_agrees(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-11, atol=1e-11, strict=True)


def over_channels(norm):
    return lambda x, *parameters: norm(x.movedim(1, -1), (6,), *parameters, eps=1e-5).movedim(-1, 1)


NORMS = {
    "batch": (
        lambda: oracles.batch_norm(X, MEAN, VAR, WEIGHT, BIAS),
        lambda: oracles.batch_norm_backward(GRAD, X, MEAN, VAR, WEIGHT, training=False),
        lambda x, w, b: functional.batch_norm(x, torch.tensor(MEAN), torch.tensor(VAR), w, b),
    ),
    "batch_train": (
        lambda: oracles.batch_norm_train(X, WEIGHT, BIAS)[0],
        lambda: oracles.batch_norm_backward(GRAD, X, *oracles.batch_norm_train(X)[1:], WEIGHT),
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
    ),
    "group": (
        lambda: oracles.group_norm(X, 2, WEIGHT, BIAS),
        lambda: oracles.group_norm_backward(GRAD, X, 2, WEIGHT),
        lambda x, w, b: functional.group_norm(x, 2, w, b),
    ),
    "instance": (
        lambda: oracles.instance_norm(X, WEIGHT, BIAS),
        lambda: oracles.instance_norm_backward(GRAD, X, WEIGHT),
        lambda x, w, b: functional.instance_norm(x, weight=w, bias=b),
    ),
    "layer": (
        lambda: oracles.layer_norm(X, WEIGHT, BIAS, axis=1),
        lambda: oracles.layer_norm_backward(GRAD, X, WEIGHT, axis=1),
        over_channels(functional.layer_norm),
    ),
    "rms": (
        lambda: oracles.rms_norm(X, WEIGHT, axis=1),
        lambda: oracles.rms_norm_backward(GRAD, X, WEIGHT, axis=1),
        lambda x, w, b: over_channels(functional.rms_norm)(x, w),
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_and_their_gradients(name):
    forward, backward, theirs = NORMS[name]
    leaves = [torch.tensor(array, requires_grad=True) for array in (X, WEIGHT, BIAS)]
    result = theirs(*leaves)
    result.backward(torch.tensor(GRAD))
    assert_agrees(forward(), result)
    for gradient, leaf in zip(backward(), leaves):
        assert_agrees(gradient, leaf.grad)


@pytest.mark.parametrize("size", [1e-300, 1e200, 1.7e308])
def test_norms_survive_the_ends_of_the_range(size):
    np.testing.assert_allclose(oracles.layer_norm([size, -size], eps=0), [1, -1], rtol=1e-15)
    np.testing.assert_allclose(oracles.rms_norm([size, -size], eps=0), [1, -1], rtol=1e-15)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "silu", "gelu", "sigmoid"])
def test_activations(name):
    assert_agrees(oracles.activate(X, name), getattr(functional, name)(torch.tensor(X)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [{}, {"padding": "same"}, {"stride": (2, 3), "padding": (2, 1), "dilation": (1, 2), "groups": 2}],
)
def test_convolution(options):
    weight = np.random.default_rng(1).normal(size=(6, 6 // options.get("groups", 1), 3, 2))
    theirs = functional.conv2d(*map(torch.tensor, (X, weight, BIAS)), **options)
    assert_agrees(oracles.conv2d(X, weight, BIAS, **options), theirs)


@pytest.mark.parametrize(("size", "scale"), [((3, 20), None), ((1, 9), None), (None, (1.5, 0.7))])
@pytest.mark.parametrize(
    "options", [{"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]
)
def test_resize(size, scale, options):
    theirs = functional.interpolate(torch.tensor(X), size, scale, **options)
    assert_agrees(oracles.resize(X, size, scale=scale, **options), theirs)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(2, None, 0), (2, 2, 1), ((3, 4), (2, 3), (1, 2)), (1, 5, 0)]
)
def test_pooling(kernel, stride, padding, ceil_mode):
    x, options = torch.tensor(X), {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    assert_agrees(oracles.max_pool2d(X, kernel, **options), functional.max_pool2d(x, kernel, **options))
    for include in (False, True):
        options["count_include_pad"] = include
        assert_agrees(oracles.avg_pool2d(X, kernel, **options), functional.avg_pool2d(x, kernel, **options))
