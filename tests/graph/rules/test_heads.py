"""Rotary embedding and heads as a batch, as models write them."""

import numpy as np
import pytest
from arrays import FLOAT32, FLOAT64, normal
from plans import checked_plan, steps

import fastnorm as fn


def turned(x, cos, sin, cut=None):
    cut = cut or x.shape[-1] // 2
    return x * cos + np.concatenate([-x[..., cut:], x[..., :cut]], -1) * sin


def by_head(x):
    return x.reshape(*x.shape[:2], 4, -1).swapaxes(1, 2)


def flat(x):
    return x.reshape(-1, *x.shape[2:])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("width", [2, 40, 64])
def test_rotary_embedding_is_one_step(dtype, width):
    x, cos, sin = normal((2, 5, 4 * width), dtype), normal((5, width), dtype), normal((2, 1, 5, width), dtype)
    assert steps(checked_plan(lambda x, *angles: turned(by_head(x), *angles) * 0.3, x, cos, sin)) == [
        "rotate"
    ]
    assert steps(checked_plan(turned, sin[0, 0], cos, cos[1]))[0] == "rotate"


def test_what_only_looks_like_rotary_embedding_keeps_its_meaning():
    x, cos, sin = (normal((3, 8), seed=name) for name in "xcs")
    for function in [
        lambda x, cos, sin: turned(x, cos, sin, 3),
        lambda x, cos, sin: turned(x, cos[:, :1], sin),
        lambda x, cos, sin: turned(x[0], cos, sin),
        lambda x, cos, sin: x * cos + np.concatenate([-x[:, :4], x[:, 4:]], -1) * sin,
        lambda x, cos, sin: x * cos + np.concatenate([-cos[:, 4:], x[:, :4]], -1) * sin,
    ]:
        assert "rotate" not in steps(checked_plan(function, x, cos, sin))


def test_heads_become_a_batch_without_a_copy():
    def attend(x, bias, mask):
        q, k, v = (flat(by_head(part)) for part in np.split(x, 3, -1))
        scores = (q @ k.mT / 3 + bias).reshape(2, 4, 5, 5)
        mixed = flat(fn.softmax(np.where(mask > 1, -1e9, scores))) @ v
        return mixed.reshape(2, 4, 5, 6).swapaxes(1, 2).reshape(2, 5, 24) @ weight

    x, weight = normal((2, 5, 72)), normal((24, 3))
    found = steps(checked_plan(attend, x, normal((8, 5, 5)), normal((2, 1, 1, 5))))
    assert found.count("attention") == 1 and not {"reshape", "softmax"} & set(found), found

    def scored(x):
        return by_head(x) @ flat(by_head(x)).mT.reshape(2, 4, 18, 5)

    assert steps(checked_plan(scored, x)) == ["matmul"]
    checked_plan(lambda x, y: flat(by_head(x))[:1] @ flat(by_head(y)).mT + 1, x, x)
    checked_plan(lambda x, y: flat(by_head(x)[:1, :1]) @ y, x, normal((3, 18, 2)))


def test_heads_of_sequences_that_come_time_first_are_not_copied():
    def scored(x):
        q, k = (part.reshape(5, 8, 3).swapaxes(0, 1).reshape(2, 4, 5, 3) for part in np.split(x, 2, -1))
        return q @ k.mT

    x = normal((5, 2, 24))
    assert steps(checked_plan(scored, x)) == ["matmul"]
    for shape in (4, 6, 2, 5), (2, 4, 1, 30), (8, 6, 5, 1), (1, 2, 2, 2, 5, 6):
        checked_plan(lambda x, shape=shape: x.reshape(5, 8, 6).swapaxes(0, 1).reshape(shape) + 1, x)


def test_angles_repeated_for_pairs_and_weights_of_an_einsum_have_kernels():
    assert "NumPy" not in checked_plan(lambda x: np.tile(x, (1, 1, 1, 1, 2)), normal((2, 5, 1, 8, 1)))
    weight = normal((1, 1, 6, 4))
    assert steps(checked_plan(lambda x: x @ weight, normal((2, 5, 6)))) == ["linear"]


def test_heads_are_joined_without_a_copy_after_arithmetic_on_them():
    def attend(x, gate):
        q = by_head(x)
        return (fn.softmax(q @ q.mT) @ q * gate).swapaxes(1, 2).reshape(x.shape)

    assert steps(checked_plan(attend, normal((2, 5, 24)), normal((2, 1, 5, 1)))) == ["attention", "multiply"]


def test_heads_without_features_give_zeros():
    q, k = normal((2, 3, 4, 0)), normal((6, 0, 5))
    checked_plan(lambda q, k: q.reshape(6, 4, 0) @ k, q, k)
