"""Dropout2d, Module.apply, clipping and the parts of MultiheadAttention that need no peer."""

import pickle

import numpy as np
import pytest
from arrays import assert_same_bits, normal

import fastnorm as fn
from fastnorm import nn


@pytest.mark.parametrize("wrap", [lambda layer: layer, fn.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("shape", [(20, 50, 3, 4), (20, 50, 7)], ids=str)
def test_dropout2d_drops_whole_channels(wrap, shape):
    np.random.seed(0)
    layer, x = wrap(nn.Dropout2d(0.25)), 1 + abs(normal(shape))
    gains = (layer(x) / x).reshape(1000, -1)
    dropped = (gains == 0).all(1)
    np.testing.assert_allclose(gains[~dropped], 4 / 3, 1e-6)
    assert 200 < dropped.sum() < 300
    assert not np.array_equal(layer(x), layer(x))
    assert_same_bits(nn.Dropout2d().eval()(x), x)


def test_dropout2d_passes_gradients_to_the_channels_that_it_keeps():
    x = fn.Tensor(np.ones((4, 9, 2, 2), np.float32), requires_grad=True)
    (y := nn.Dropout2d()(x)).sum().backward()
    assert_same_bits(x.grad.numpy(), y.numpy())
    with pytest.raises(ValueError, match="3 or 4 axes"):
        nn.Dropout2d()(np.ones(3))


def test_apply_visits_children_before_their_parent():
    inner, seen = nn.Sequential(first := nn.Tanh()), []
    model = nn.Sequential(inner, last := nn.ReLU())
    assert model.apply(seen.append) is model
    assert seen == [first, inner, last, model]


def test_clipping_leaves_the_users_array_alone_and_can_refuse_a_nan():
    w, grad = fn.Tensor(np.zeros(2), requires_grad=True), np.float64([3, 4])
    w.grad = grad
    assert nn.utils.clip_grad_norm_(w, 1).item() == 5
    np.testing.assert_allclose([w.grad.numpy(), grad], [[0.6, 0.8], [3, 4]], 1e-6)
    w.grad = np.float64([np.nan, 1])
    with pytest.raises(RuntimeError, match="is nan"):
        nn.utils.clip_grad_norm_(w, 1, error_if_nonfinite=True)
    assert w.grad[1].item() == 1


@pytest.mark.parametrize("need_weights", [False, True])
def test_causal_attention_needs_no_mask(need_weights):
    layer, x = pickle.loads(pickle.dumps(nn.MultiheadAttention(8, 2))), normal((5, 3, 8))
    expected = layer(x, x, x, attn_mask=~np.tri(5, dtype=bool))[0]
    np.testing.assert_allclose(
        layer(x, x, x, need_weights=need_weights, is_causal=True)[0], expected, 0, 1e-6
    )


def test_attention_drops_weights_only_in_training():
    np.random.seed(0)
    layer, x = nn.MultiheadAttention(8, 2, dropout=0.5), normal((20, 8))
    dropped = layer(x, x, x, average_attn_weights=False)[1]
    whole = layer.eval()(x, x, x, average_attn_weights=False)[1]
    np.testing.assert_allclose(dropped, 2 * whole * (dropped != 0), 1e-6)
    assert 0.4 < (dropped == 0).mean() < 0.6


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"key": np.ones((5, 3, 7))}, "features"),
        ({"value": np.ones((4, 3, 8))}, "lengths"),
        ({"attn_mask": np.ones((5, 4))}, "attn_mask must have shape"),
        ({"key_padding_mask": np.ones((3, 5), int)}, "bools or floats"),
    ],
)
def test_attention_names_a_wrong_argument(changes, words):
    with pytest.raises((ValueError, TypeError), match=words):
        nn.MultiheadAttention(8, 2)(**dict.fromkeys(("query", "key", "value"), np.ones((5, 3, 8))) | changes)
