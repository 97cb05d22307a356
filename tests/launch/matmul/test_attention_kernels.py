"""Attention and its gradients against float64, on either side of a vector, a panel and a block of queries."""

import numpy as np
import pytest
from arrays import FLOAT32, assert_same_bits, assert_within, bound_for, each_dtype, normal
from cases import each_isa

import fastnorm as fn

SCALE = 0.3
# Queries, keys, and the features of the keys and of the values.
SIZES = [(1, 1, 1, 1), (3, 70, 5, 17), (49, 49, 16, 8), (51, 130, 70, 3), (97, 45, 9, 66), (401, 301, 8, 8)]


def oracle(q, k, v, grad, allowed):
    q, k, v, grad = (array.astype(float) for array in (q, k, v, grad))
    weights = np.exp(q @ k.mT * SCALE) * allowed
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    of_weights = grad @ v.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) * SCALE
    return weights @ v, of_scores @ k, of_scores.mT @ q, weights.mT @ grad


def result_and_gradients(q, k, v, grad, mask, causal):
    tensors = [fn.Tensor(array, True) for array in (q, k, v)]
    result = fn.attention(*tensors, mask, causal=causal, scale=SCALE)
    result.backward(grad)
    return [result.numpy(), *(tensor.grad.numpy() for tensor in tensors)]


def heads(sizes, dtype):
    """The heads lie side by side in each token, as they do in a transformer."""
    queries, keys, depth, columns = sizes
    shapes = (queries, 2, depth), (keys, 2, depth), (keys, 2, columns), (queries, 2, columns)
    return [normal(shape, dtype, seed).swapaxes(0, 1) for seed, shape in enumerate(shapes)]


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_results_and_gradients(dtype, causal, sizes):
    arrays, random_mask = heads(sizes, dtype), normal(sizes[:2], seed="mask") > -0.5
    random_mask[-1] = False
    for mask in (None, random_mask):
        allowed = (np.tri(*sizes[:2]) if causal else 1) * (1 if mask is None else mask)
        expected = oracle(*arrays, allowed)
        for isa in each_isa():
            for found, exact in zip(result_and_gradients(*arrays, mask, causal), expected):
                assert found.dtype == dtype
                assert_within(found, exact, 4 * bound_for(exact, dtype), isa)


@pytest.mark.parametrize("causal", [False, True])
def test_shares_of_the_queries_give_the_same_bits_on_any_number_of_threads(causal):
    def run(threads):
        fn.set_num_threads(threads)
        return result_and_gradients(*heads((600, 500, 16, 16), FLOAT32), None, causal)

    for alone, together in zip(run(1), run(7)):
        assert_same_bits(alone, together)


def test_causal_attention_does_not_read_far_later_keys():
    q, k, v, _ = heads((300, 300, 16, 16), FLOAT32)
    expected = fn.attention(q, k, v, causal=True)
    k, v = k.copy(), v.copy()
    k[:, 200:] = v[:, 200:] = np.nan
    assert_same_bits(fn.attention(q, k, v, causal=True)[:, :192], expected[:, :192])
