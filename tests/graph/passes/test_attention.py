"""Attention, however it is spelled, is one step that never holds all its scores."""

import re

import numpy as np
import pytest
from arrays import FLOAT32, FLOAT64, assert_same_bits, normal
from cases import each_isa
from plans import assert_close, checked_plan, refusals, steps

import fastnorm as fn


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def cleared(x):
    return np.where(np.isnan(x), 0, x)


def repeated(x, copies):
    batch, heads, *matrix = x.shape
    return np.broadcast_to(x[:, :, None], (batch, heads, copies, *matrix)).reshape(batch, -1, *matrix)


def exported_keys(k):
    """As PyTorch's exporter repeats and transposes them."""
    batch, heads, length, depth = k.shape
    copies = np.broadcast_to(k[:, :, None], (batch, heads, 2, length, depth))
    return copies.reshape(-1, length, depth).mT.reshape(batch, -1, depth, length)


def flat(x):
    return x.reshape(-1, *x.shape[2:])


SPELLINGS = {
    "plain": lambda q, k, v, mask: softmax(q @ k.mT) @ v,
    "scaled and masked": lambda q, k, v, mask: softmax(q @ k.mT / 3 + mask) @ v,
    "scaled twice": lambda q, k, v, mask: softmax((q * 0.5) @ (k.mT * 0.5) + mask) @ v,
    "chosen": lambda q, k, v, mask: softmax(np.where(mask > -1, q @ k.mT * 0.3, -1e9)) @ v,
    "heads as a batch": lambda q, k, v, mask: (
        softmax(flat((flat(q) @ flat(k).mT).reshape(*q.shape[:3], -1) + mask)) @ flat(v)
    ),
    "with arithmetic after it": lambda q, k, v, mask: np.where(mask[..., :1] < 0, 0, softmax(q @ k.mT) @ v),
    "scaled and shifted after it": lambda q, k, v, mask: softmax(q @ k.mT) @ v * 2 + mask[..., :1],
    "shared keys": lambda q, k, v, mask: softmax(q @ k[:, :1].mT + mask) @ v,
    "shared keys and values": lambda q, k, v, mask: softmax(q @ k[:, :1].mT + mask) @ v[:, :1],
    "grouped": lambda q, k, v, mask: softmax(q @ repeated(k[:, :2], 2).mT + mask) @ repeated(v[:, :2], 2),
    "grouped and chosen": lambda q, k, v, mask: (
        softmax(np.where(mask > -1, q @ repeated(k[:, :2], 2).mT * 0.3, -1e9)) @ repeated(v[:, :2], 2)
    ),
    "grouped with two masks": lambda q, k, v, mask: (
        softmax(np.where(mask > 1, mask[:1], q @ repeated(k[:, :2], 2).mT)) @ repeated(v[:, :2], 2)
    ),
    "grouped by the exporter": lambda q, k, v, mask: (
        softmax(q @ exported_keys(k[:, :2]) + mask) @ repeated(v[:, :2], 2)
    ),
}


def inputs(queries, keys, depth=24, width=40, dtype=FLOAT32):
    q = normal((2, queries, 4, depth), dtype, "q").swapaxes(1, 2) / 3
    k, v = normal((2, 4, keys, depth), dtype, "k"), normal((2, 4, keys, width), dtype, "v")
    return q, k, v, normal((2, 1, queries, keys), dtype)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("sizes", [(1, 130), (3, 17), (50, 2), (70, 300)], ids=str)
def test_each_spelling_is_one_step(name, sizes):
    for dtype in (FLOAT32, FLOAT64):
        arrays = inputs(*sizes, dtype=dtype)
        exact = SPELLINGS[name](*(array.astype(float) for array in arrays)).astype(dtype)
        for _ in each_isa():
            compiled = fn.compile(SPELLINGS[name])
            assert_close(compiled(*arrays), exact, 1e-5 if dtype == FLOAT32 else 1e-13)
        found = steps(compiled.explain(*arrays))
        assert found.count("attention") == 1 and not {"matmul", "softmax"} & set(found), found
        assert found.count("multiply") <= 1
        assert name not in ("grouped", "grouped by the exporter") or found == ["attention"]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("finish", [cleared, lambda x: x], ids=["zeros", "NaN"])
def test_a_query_whose_keys_are_all_masked(finish):
    q, k, v, mask = inputs(30, 50)
    mask[0, 0, 4], mask[1, 0, :, 9:] = -np.inf, -np.inf
    text = checked_plan(lambda q, k, v, mask: finish(softmax(q @ k.mT + mask)) @ v, q, k, v, mask)
    assert steps(text) == ["attention"]


def test_the_scores_take_no_memory_and_the_bits_follow_no_thread_count():
    arrays, compiled = inputs(700, 900, 8, 8), fn.compile(SPELLINGS["scaled and masked"])
    assert re.search("peak memory of the plan: .* KiB", compiled.explain(*arrays))
    fn.set_num_threads(1)
    expected = compiled(*arrays)
    for threads in (2, 7, 64):
        fn.set_num_threads(threads)
        assert_same_bits(compiled(*arrays), expected, threads)


def test_weights_that_are_returned_are_kept():
    def with_weights(q, k, v, _):
        weights = softmax(q @ k.mT)
        return weights @ v, weights

    text = checked_plan(with_weights, *inputs(9, 11))
    assert "attention" not in steps(text) and "used outside" in refusals(text)


def test_a_softmax_down_the_columns_is_no_attention():
    text = checked_plan(lambda q, k, v, _: softmax((q @ k.mT).mT).mT @ v, *inputs(9, 11))
    assert "attention" not in steps(text)


def test_a_scale_and_a_mask_on_either_side_of_a_reshape():
    def grouped(q, k, v, mask):
        scores = (q.reshape(2, 2, 15, 8) @ k.mT).reshape(2, 6, 5, 7)
        return softmax(3 * np.tanh(scores / 3) + mask).reshape(2, 2, 15, 7) @ v

    arrays = map(normal, [(2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4), (2, 1, 5, 7)])
    assert steps(checked_plan(grouped, *arrays)) == ["attention"]


@pytest.mark.parametrize("shape", [(3, 5, 5), (8, 1, 1, 5), (8, 3, 5, 5)], ids=str)
@pytest.mark.parametrize("images", [1, 2])
def test_a_bias_of_the_heads_and_a_mask_of_the_windows(shape, images):
    def shifted(q, k, v, bias, mask):
        scores = (q @ k.mT * 0.3 + bias).reshape(images, -1, 3, 5, 5)
        return softmax((scores + mask).reshape(8, 3, 5, 5)) @ v

    arrays = [
        normal(lengths, seed=at)
        for at, lengths in enumerate([(8, 3, 5, 6)] * 3 + [shape, (8 // images, 1, 5, 5)])
    ]
    assert steps(checked_plan(shifted, *arrays)) == ["attention"]


def test_layers_share_one_copy_of_a_bias_that_has_its_heads_innermost():
    def twice(q, k, v, bias):
        for _ in range(2):
            q = softmax(q @ k.mT + np.broadcast_to(bias.transpose(2, 0, 1), (2, 4, 5, 7))) @ v
        return q

    text = checked_plan(twice, *inputs(5, 7, width=24)[:3], normal((5, 7, 4)))
    assert steps(text) == ["copy", "attention", "attention"] and "float32[4, 5, 7]" in text


LOWEST = float(np.finfo(FLOAT32).min)
MASKINGS = {
    "shown": lambda scores, seen, _: np.where(seen, scores * 0.5, -np.inf),
    "hidden": lambda scores, seen, _: np.where(~seen, -1e9, scores),
    "added": lambda scores, _, mask: scores / 3 + mask,
    "capped": lambda scores, _, mask: mask + np.tanh(scores / 9) * 9,
    "added first": lambda scores, _, mask: (scores + mask) * 0.5,
}


def masked(name):
    return lambda q, k, v, seen, mask: softmax(MASKINGS[name](q @ k.mT, seen, mask)) @ v


def hiding_inputs(kind, queries, keys, low, dtype=FLOAT32):
    q, k, v = (array[:, :2] for array in inputs(queries, keys, 8, 72, dtype)[:3])
    places, ends = np.arange(keys), np.reshape([keys // 3, keys - 70], (2, 1, 1, 1))
    causal = np.tri(queries, keys, 5, bool)
    seen = {"causal": causal, "padded": places < ends, "with blind rows": causal & (places > ends // 4)}[kind]
    return q, k, v, seen, np.where(seen, 0, low).astype(dtype)


def assert_as_if_no_key_were_skipped(name, arrays):
    with np.errstate(all="ignore"):
        exact = masked(name)(*(array if array.dtype == bool else array.astype(float) for array in arrays))
    compiled, is_finite = fn.compile(masked(name)), np.isfinite(exact)
    fn.set_num_threads(1)
    found = compiled(*arrays)
    assert np.array_equal(np.isfinite(found), is_finite)
    np.testing.assert_allclose(found[is_finite], exact[is_finite], atol=2e-5)
    for threads in (3, 16):
        fn.set_num_threads(threads)
        assert_same_bits(compiled(*arrays), found, threads)


@pytest.mark.parametrize("name", MASKINGS)
@pytest.mark.parametrize("kind", ["causal", "padded", "with blind rows"])
def test_keys_that_a_block_of_queries_cannot_see(name, kind):
    for _ in each_isa() if kind == "causal" else [None]:
        assert_as_if_no_key_were_skipped(name, hiding_inputs(kind, 300, 330, LOWEST))
    assert_as_if_no_key_were_skipped(name, hiding_inputs(kind, 90, 333, -np.inf))
    assert_as_if_no_key_were_skipped(name, hiding_inputs(kind, 150, 150, -1e4, FLOAT64))


@pytest.mark.parametrize("name", ["shown", "added", "added first"])
@pytest.mark.parametrize("queries", [40, 300])
def test_a_hidden_key_that_is_not_finite_spoils_what_it_does_in_numpy(name, queries):
    for place, value in ((1, np.nan), (1, np.inf), (2, np.nan), (2, np.inf), (4, np.nan)):
        arrays = hiding_inputs("causal", queries, 330, -np.inf)
        arrays[place][(3, -20) if place == 4 else (1, 1, -2, 5)] = value
        assert_as_if_no_key_were_skipped(name, arrays)


@pytest.mark.parametrize("queries", [40, 300])
def test_a_score_may_outweigh_its_mask(queries):
    q, k, *others = hiding_inputs("causal", queries, 330, -1e4)
    q[..., 0], k[0, 1, -1, 0] = 1, 1e5
    assert_as_if_no_key_were_skipped("added", (q, k, *others))


@pytest.mark.parametrize("causal", [False, True])
def test_padding_that_is_given_to_the_function(causal):
    q, k, v, seen, mask = hiding_inputs("padded", 300, 330, -np.inf)
    allowed = seen & np.tri(300, 330, dtype=bool) if causal else seen
    exact = softmax(np.where(allowed, q.astype(float) @ k.mT / 8**0.5, -np.inf)) @ v
    for attend in (fn.attention, fn.compile(lambda *arrays, causal: fn.attention(*arrays, causal=causal))):
        for given in (seen, mask):
            np.testing.assert_allclose(attend(q, k, v, given, causal=causal), exact, atol=2e-5)
