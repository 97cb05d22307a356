"""A decoder's prompt and tokens take one plan, whose attention reads each cache as it extends it."""

import numpy as np
import pytest
from arrays import assert_same_bits, normal
from hard_data import inputs
from onnx_files import load

import fastnorm as fn

GROUPS = 2
# They cross spans of keys, and both sides of the count of queries that chooses the algorithm.
TOKENS = 126, 1, 1, 1, 2, 40, 500, 1, 5
PASTS = "{0}[n, 2, past, {1}] pk, {0}[n, 2, past, {1}] pv"
NEW = "{0}[n, {2}, t, {1}] q, {0}[n, 2, t, {1}] k, {0}[n, 2, t, {1}] v"
OUTPUTS = "({0} y, {0} keys, {0} values)"
SPELLED_OUT = """
    copied = Concat<axis=2>(pk)
    keys = Concat<axis=2>(copied, k)
    values = Concat<axis=-2>(pv, v)
    turned = Transpose<perm=[0, 1, 3, 2]>(keys)
    products = MatMul(q, turned)
    scores = Add(products, mask)
    weights = Softmax(scores)
    y = MatMul(weights, values)
"""
STANDARD = "y, keys, values = Attention<scale=1.0>(q, k, v, mask, pk, pv)"


def attention(q, keys, values, mask):
    keys, values = (np.repeat(part, q.shape[1] // GROUPS, 1).astype(float) for part in (keys, values))
    scores = q @ keys.mT + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5 * abs(expected).max())


def extends_in_attention(model, feed):
    return any(line.startswith("attention") and " pk," in line for line in model.explain(feed).splitlines())


def causal(tokens, total):
    return np.where(np.tri(tokens, total, total - tokens), 0, -np.inf)


def masked_model(body, width, heads, name="float"):
    signature = f"({NEW}, {PASTS}, {{0}}[t, total] mask) => {OUTPUTS}"
    return load(signature.format(name, width, heads), body, 23)


def new_rows(rng, tokens, heads, width, dtype=np.float32):
    q, k = (rng.normal(size=(2, count, tokens, width)) / width**0.25 for count in (heads, GROUPS))
    v = np.nan_to_num(inputs(rng, k.shape, 3), posinf=0, neginf=0)
    return {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}


@pytest.mark.parametrize(("body", "heads"), [(SPELLED_OUT, 2), (STANDARD, 6)])
@pytest.mark.parametrize(
    ("width", "name", "dtype"), [(64, "float", "f"), (21, "float", "f"), (6, "double", "d")]
)
def test_a_prompt_and_its_tokens_take_one_plan(prepared, body, heads, width, name, dtype):
    model, rng = masked_model(body, width, heads, name), np.random.default_rng(0)
    keys = values = np.zeros((2, GROUPS, 0, width), dtype)
    for tokens in TOKENS:
        feed = new_rows(rng, tokens, heads, width, dtype) | {"pk": keys, "pv": values}
        feed["mask"] = causal(tokens, keys.shape[2] + tokens).astype(dtype)
        y, keys, values = model.run(None, feed)
        assert_same_bits(keys, np.concatenate([feed["pk"], feed["k"]], 2))
        assert_same_bits(values, np.concatenate([feed["pv"], feed["v"]], 2))
        assert_close(y, attention(feed["q"], keys, values, feed["mask"]))
    assert len(prepared) == 1 and extends_in_attention(model, feed)


def grouped_model():
    return load(
        f"(float[n, t, 96] q, float[n, t, 32] k, float[n, t, 32] v, {PASTS.format('float', 16)}, "
        f"int32[n] last, int64[n, total] mask) => {OUTPUTS.format('float')}",
        """
        length = Shape<start=1>(mask)
        total = Cast<to=6>(length)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2, scale=1.0>(
            q, k, v, pk, pv, last, total)
        """,
    )


def run_grouped(model, rows, keys, values, lengths):
    feed = {name: part.swapaxes(1, 2).reshape(2, part.shape[2], -1) for name, part in rows.items()}
    feed |= {"pk": keys, "pv": values, "last": np.int32(lengths) - 1, "mask": np.ones((2, max(lengths)), int)}
    y, keys, values = model.run(None, feed)
    assert extends_in_attention(model, feed)
    return y.reshape(2, -1, 6, 16).swapaxes(1, 2), keys, values


@pytest.mark.parametrize("room", [0, 900])
def test_group_query_attention_takes_one_plan(prepared, room):
    model, rng, total = grouped_model(), np.random.default_rng(0), 0
    keys = values = np.full((2, GROUPS, room, 16), np.nan, "f")
    history = [np.zeros((2, GROUPS, 0, 16), "f")] * 2
    for tokens in TOKENS:
        rows, total = new_rows(rng, tokens, 6, 16), total + tokens
        y, keys, values = run_grouped(model, rows, keys, values, [total, total])
        history = [np.concatenate([old, rows[name]], 2) for old, name in zip(history, "kv")]
        for found, expected in zip((keys, values), history):
            assert_same_bits(found, np.pad(expected, [(0, 0), (0, 0), (0, max(room - total, 0)), (0, 0)]))
        assert_close(y, attention(rows["q"], *history, causal(tokens, total)))
    assert len(prepared) == 1


@pytest.mark.parametrize("tokens", [4, 30])
def test_nans_in_the_padding_of_a_prompt_stay_there(tokens):
    rows, empty = new_rows(np.random.default_rng(0), tokens, 6, 16), np.zeros((2, GROUPS, 0, 16), "f")
    expected = attention(*rows.values(), causal(tokens, tokens))
    rows["k"][0, :, 2:] = rows["v"][0, :, 2:] = np.nan
    y, _, values = run_grouped(grouped_model(), rows, empty, empty, [2, tokens])
    assert_close(y[:, :, :2], expected[:, :, :2])
    assert_same_bits(values, rows["v"])


def token_feed(past):
    feed = new_rows(np.random.default_rng(0), 1, 2, 32) | {"mask": np.zeros((1, past + 1), "f")}
    return feed | {name: normal((2, GROUPS, past, 32), seed=name) for name in ("pk", "pv")}


def test_hidden_spans_huge_values_and_pasts_in_any_order():
    model, feed = masked_model(SPELLED_OUT, 32, 2), token_feed(400)
    feed["mask"][:, :300] = -np.inf
    feed["pv"], feed["pk"] = np.full_like(feed["pv"], 2e38), np.asfortranarray(feed["pk"])
    y, keys, values = model.run(None, feed)
    assert_same_bits(keys, np.concatenate([feed["pk"], feed["k"]], 2))
    assert_close(y, attention(feed["q"], keys, values, feed["mask"]))
    feed["mask"][:, 5] = np.nan
    assert np.isnan(model.run(None, feed)[0]).all()


def test_a_token_has_the_same_bits_on_any_threads():
    model, feed = masked_model(SPELLED_OUT, 32, 2), token_feed(1000)
    expected = model.run(None, feed)[0]
    for count in (1, 3):
        fn.set_num_threads(count)
        assert_same_bits(model.run(None, feed)[0], expected)


@pytest.mark.parametrize("lengths", [(0, 3, 0), (3, 0, 3)])
@pytest.mark.parametrize("summed", ["keys", "pk"])
def test_a_past_may_be_empty_without_attention(lengths, summed):
    body = f"keys = Concat<axis=2>(pk, k) y = ReduceSum<keepdims=0>({summed})"
    model = load("(float[2, 2, past, 8] pk, float[2, 2, 1, 8] k) => (float y, float keys)", body)
    for length in lengths:
        feed = {"pk": normal((2, 2, length, 8)), "k": normal((2, 2, 1, 8), seed="k")}
        y, keys = model.run(None, feed)
        assert_same_bits(keys, np.concatenate(list(feed.values()), 2))
        np.testing.assert_allclose(y, (feed | {"keys": keys})[summed].sum(dtype=float), atol=1e-4)
