"""Gradients that the call cache replays are those that their operators compute."""

import pytest
from arrays import assert_same_bits, normal

import fastnorm as fn
from fastnorm import blas
from fastnorm.replay import _cache, recording

IMAGES = 8, 16, 16, 16
CALLS = {
    "linear": (fn.linear, (6, 20), (5, 20), (5,)),
    "direct": (lambda x, w, b: fn.conv2d(x, w, b, activation="relu"), (4, 3, 8, 8), (5, 3, 2, 2), (5,)),
    "winograd": (lambda x, w: fn.conv2d(x, w, padding=1), IMAGES, (32, 16, 3, 3)),
    "depthwise": (lambda x, w: fn.conv2d(x, w, groups=16), IMAGES, (16, 1, 3, 3)),
    "layer_norm": (fn.layer_norm, (6, 20), (20,), (20,)),
    "batch_norm": (lambda *arrays: fn.batch_norm_train(*arrays)[0], IMAGES, (16,), (16,)),
    "max_pool": (lambda x: fn.max_pool2d(x, 2), IMAGES),
}


def gradients(name, seed, peak=1):
    call, *shapes = CALLS[name]
    inputs = [fn.Tensor(normal(shape, seed=f"{seed} {at}"), True) for at, shape in enumerate(shapes)]
    result = call(*inputs)
    grad = normal(result.shape, seed=f"{seed} grad").copy()
    grad[0, 0] *= peak
    grad.flat[0] *= peak
    result.backward(grad)
    return [x.grad.numpy() for x in inputs]


@pytest.mark.parametrize("name", CALLS)
def test_replays_have_the_same_bits_on_new_values(name, monkeypatch):
    blas.select("native")
    # A lone large gradient fails the guards of Winograd's method.
    cases = ("new", 1), ("uneven", 1e4)
    expected = [gradients(name, *case) for case in cases]
    _cache.forget()
    refusals, recorded, record = [], [], recording._record
    monkeypatch.setattr(recording, "on_refusal", refusals.append)
    monkeypatch.setattr(recording, "_record", lambda *given: recorded.append(given[1]) or record(*given))
    for _ in range(8):
        gradients(name, "warm")
    assert not refusals and "differentiate" in [function.__name__ for function in recorded]
    for case, plain in zip(cases, expected):
        for pair in zip(gradients(name, *case), plain):
            assert_same_bits(*pair, case)
