"""The layers that draw random numbers or take integers."""

import numpy as np
import pytest
from arrays import assert_same_bits, assert_within, each_dtype, last_place, normal

import fastnorm as fn
from fastnorm import nn

ONES = np.ones((300, 301), np.float32)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("p", [0.2, 0.75, 1.0])
def test_dropout_keeps_the_mean_and_passes_gradients_where_it_kept(p, inplace):
    np.random.seed(0)
    x = fn.Tensor(ONES, requires_grad=True)
    (y := nn.Dropout(p, inplace)(x * 1)).backward(ONES)
    assert set(np.unique(y.numpy())) == {0, np.float32(p < 1 and 1 / (1 - p))}
    assert (y.numpy() == 0).mean() == pytest.approx(p, abs=0.005)
    assert_same_bits(x.grad.numpy(), y.numpy())
    np.random.seed(0)
    assert_same_bits(nn.Dropout(p, inplace)(ONES), y.numpy())
    assert nn.Dropout(p).eval()(ONES) is ONES and ONES.all()


@pytest.mark.parametrize("exact", [False, True])
def test_a_plan_draws_again_at_each_call_and_use(exact):
    layer = nn.Dropout()
    twice = fn.compile(lambda x: (layer(x), layer(x)), exact)
    assert len({mask.tobytes() for _ in range(2) for mask in twice(ONES)}) == 4
    layer.eval()
    assert_same_bits(twice(ONES)[0], ONES)


@each_dtype
def test_embedding_sums_the_gradients_of_repeated_rows(dtype):
    layer, ids = (
        nn.Embedding(50, 24, padding_idx=-49, dtype=dtype),
        np.random.default_rng(0).zipf(1.5, (9, 70)) % 50,
    )
    table, seed = layer.weight.numpy(), normal((9, 70, 24), dtype)
    for found in (layer(ids), layer(ids.astype(np.uint8)), fn.compile(layer)(ids)):
        assert_same_bits(found.numpy(), table[ids])
    layer(fn.Tensor(ids)).backward(seed)
    exact = np.zeros(table.shape)
    np.add.at(exact, ids, seed.astype(float))
    exact[1] = 0
    assert not table[1].any()
    assert_within(layer.weight.grad.numpy(), exact, 1e-5 + last_place(exact, dtype))
    assert layer(3).shape == (24,) and layer(ids[:0]).shape == (0, 70, 24)


def test_a_very_frequent_row_keeps_its_accuracy():
    layer, ids = nn.Embedding(3, 2), np.r_[0, [2] * 2**18]
    layer(fn.Tensor(ids)).backward(np.full((len(ids), 2), 0.1, np.float32))
    np.testing.assert_allclose(layer.weight.grad.numpy()[:, 1], [0.1, 0, 0.1 * 2**18], rtol=1e-7)


@pytest.mark.parametrize("index", [-1, 5])
def test_embedding_refuses_an_index_out_of_range(index):
    layer = nn.Embedding(5, 2)
    for function in (layer, fn.compile(layer)):
        with pytest.raises(IndexError, match="out of range"):
            function(np.array([0, index]))
    with pytest.raises(TypeError, match="integers"):
        layer([0.5])


def test_prelu_learns_a_slope_for_each_channel():
    layer, x = nn.PReLU(3), fn.Tensor(array := normal((4, 3, 5)), requires_grad=True)
    layer(x).sum().backward()
    assert_within(layer.weight.grad.numpy(), np.minimum(array, 0).sum((0, 2), float), 1e-5)
    assert_within(x.grad.numpy(), np.where(array > 0, 1, 0.25), 0)
    with pytest.raises(ValueError, match="PReLU: x must have length 3"):
        layer(array.mT)
