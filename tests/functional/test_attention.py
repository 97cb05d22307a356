"""fn.attention on arrays and Tensors, and compiled."""

import numpy as np
import oracles
import pytest
from arrays import FLOAT64, assert_same_bits, assert_within, bound_for, each_dtype, normal
from cases import each_isa
from plans import steps

import fastnorm as fn


def factors(queries, keys, dtype):
    shapes = (2, 3, queries, 20), (2, 1, keys, 20), (3, keys, 9)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def masks(queries, keys):
    allowed = normal((2, 1, queries, keys), seed="mask") > 0
    allowed[1, :, -1] = False
    return [None, allowed, np.where(allowed, normal(keys, FLOAT64), -np.inf), allowed[0, 0, 0]]


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (200, 210), (210, 7)])
def test_attention(dtype, causal, queries, keys):
    arrays = factors(queries, keys, dtype)
    compiled = fn.compile(fn.attention)
    for mask in masks(queries, keys):
        exact = oracles.attention(*arrays, mask, causal)
        for function in (fn.attention, compiled):
            found = function(*arrays, mask, causal=causal)
            assert found.dtype == dtype
            assert_within(found, exact, 2 * bound_for(exact, dtype))


@pytest.mark.parametrize("causal", [False, True])
def test_gradients_over_several_blocks_of_queries(causal):
    for mask in masks(200, 205)[1:3]:
        arrays, seed = factors(200, 205, FLOAT64), normal((2, 3, 200, 9), FLOAT64)
        tensors = [fn.Tensor(array, array.dtype != bool) for array in (*arrays, mask)]
        fn.attention(*tensors, causal=causal, scale=0.3).backward(seed)
        for place, tensor in enumerate(tensors[: 3 + (mask.dtype != bool)]):
            direction, ends = normal(tensor.shape, FLOAT64, "direction"), []
            for step in (1e-6, -1e-6):
                moved = [*arrays, mask]
                moved[place] = moved[place] + step * direction
                ends.append(np.sum(oracles.attention(*moved, causal, 0.3) * seed))
            assert np.sum(tensor.grad.numpy() * direction) == pytest.approx((ends[0] - ends[1]) / 2e-6, 1e-5)


def test_the_same_bits_on_any_number_of_threads():
    def run(threads):
        fn.set_num_threads(threads)
        tensors = [fn.Tensor(array, True) for array in factors(200, 205, np.float32)]
        (result := fn.attention(*tensors, causal=True)).backward(normal(result.shape))
        return [result.numpy(), *(tensor.grad.numpy() for tensor in tensors)]

    for isa in each_isa():
        for alone, threaded in zip(run(1), run(7)):
            assert_same_bits(alone, threaded, isa)


@pytest.mark.parametrize(("queries", "keys"), [(500, 70), (481, 600)])
def test_many_blocks_of_queries_share_their_packed_keys(queries, keys):
    arrays = factors(queries, keys, np.float32)
    exact = oracles.attention(*arrays, None, False)
    for isa in each_isa():
        assert_within(fn.attention(*arrays), exact, 2 * bound_for(exact, arrays[0].dtype), isa)


def test_the_mean_of_huge_values_does_not_overflow():
    q, k, v = factors(9, 300, np.float32)
    q, v = q * np.linspace(0, 9, 9, dtype=q.dtype)[:, None], (4 + np.tanh(v)) * np.float32(5e37)
    np.testing.assert_allclose(fn.attention(q, k, v), oracles.attention(q, k, v, None, False), 1e-5)


def test_a_nan_stays_in_its_query():
    q, k, v = factors(5, 6, np.float32)
    q[0, 0, 2, 0] = np.nan
    assert np.isnan(fn.attention(q, k, v, np.ones(6, bool))).sum() == 9


def test_no_keys_give_zeros():
    assert_same_bits(fn.attention(*factors(5, 0, np.float32)), np.zeros((2, 3, 5, 9), np.float32))


@pytest.mark.parametrize("mask", masks(30, 30))
def test_a_plan_has_it_as_one_step(mask):
    x = normal((2, 3, 30, 20))
    found = steps(fn.compile(fn.attention).explain(x, x, x, mask, causal=True))
    assert "attention" in found and "softmax" not in found


def test_an_empty_batch_gives_the_mask_a_gradient_of_zeros():
    x, mask = np.ones((0, 2, 4)), fn.Tensor(np.ones((2, 2)), requires_grad=True)
    fn.attention(x, x, x, mask).sum().backward()
    assert mask.grad.tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_with_a_nan_is_not_taken_for_one_that_sees_no_key(additive):
    q, k, v = np.random.default_rng(0).standard_normal((3, 9, 8), np.float32)
    q[0, 3], mask = np.nan, np.ones((9, 9), bool)
    mask[0, 4] = mask[1] = False
    q, v = fn.Tensor(q, requires_grad=True), fn.Tensor(v, requires_grad=True)
    fn.attention(q, k, v, np.where(mask, 0, -np.inf) if additive else mask).sum().backward()
    found = q.grad.numpy()
    assert np.isnan(found[0]).all() and not found[1].any() and np.isfinite(found[2:]).all()
    assert np.isnan(v.grad.numpy()[0]).all()
