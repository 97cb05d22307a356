"""A decoder's prompt and tokens take one plan, whose attention reads each cache as it extends it."""

import ml_dtypes
import numpy as np
import pytest
from arrays import assert_same_bits
from fresh_data import fresh_normal, fresh_rng
from hard_data import inputs
from onnx_files import model_of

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


def load(*arguments):
    return fn.onnx.InferenceSession(model_of(*arguments))


def masked_model(body, width, heads, name="float"):
    signature = f"({NEW}, {PASTS}, {{0}}[t, total] mask) => {OUTPUTS}"
    return load(signature.format(name, width, heads), body, 23)


def new_rows(rng, tokens, heads, width, dtype=np.float32):
    q, k = (rng.normal(size=(2, count, tokens, width)) / width**0.25 for count in (heads, GROUPS))
    v = np.nan_to_num(inputs(rng, k.shape, 3), posinf=0, neginf=0)
    v = v.clip(-6e4, 6e4) if np.dtype(dtype).itemsize == 2 else v
    return {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}


@pytest.mark.parametrize(("body", "heads"), [(SPELLED_OUT, 2), (STANDARD, 6)])
@pytest.mark.parametrize(
    ("width", "name", "dtype"), [(64, "float", "f"), (21, "float", "f"), (6, "double", "d")]
)
def test_a_prompt_and_its_tokens_take_one_plan(prepared, body, heads, width, name, dtype):
    model, rng = masked_model(body, width, heads, name), fresh_rng(0)
    keys = values = np.zeros((2, GROUPS, 0, width), dtype)
    for tokens in TOKENS:
        feed = new_rows(rng, tokens, heads, width, dtype) | {"pk": keys, "pv": values}
        feed["mask"] = causal(tokens, keys.shape[2] + tokens).astype(dtype)
        y, keys, values = model.run(None, feed)
        assert_same_bits(keys, np.concatenate([feed["pk"], feed["k"]], 2))
        assert_same_bits(values, np.concatenate([feed["pv"], feed["v"]], 2))
        assert_close(y, attention(feed["q"], keys, values, feed["mask"]))
    assert len(prepared) == 1 and extends_in_attention(model, feed)


def grouped_model(name="float"):
    return load(
        f"({name}[n, t, 96] q, {name}[n, t, 32] k, {name}[n, t, 32] v, {PASTS.format(name, 16)}, "
        f"int32[n] last, int64[n, total] mask) => {OUTPUTS.format(name)}",
        """
        length = Shape<start=1>(mask)
        total = Cast<to=6>(length)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2, scale=1.0>(
            q, k, v, pk, pv, last, total)
        """,
    )


def run_bound(model, feed, **buffers):
    binding = model.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for name, array in buffers.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    model.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_grouped(model, rows, keys, values, lengths, buffers=None):
    feed = {name: part.swapaxes(1, 2).reshape(2, part.shape[2], -1) for name, part in rows.items()}
    feed |= {"pk": keys, "pv": values, "last": np.int32(lengths) - 1, "mask": np.ones((2, max(lengths)), int)}
    y, keys, values = run_bound(model, feed, **buffers) if buffers else model.run(None, feed)
    assert extends_in_attention(model, feed)
    return y.reshape(2, -1, 6, 16).swapaxes(1, 2), keys, values


@pytest.mark.parametrize("room", [0, 900])
def test_group_query_attention_takes_one_plan(prepared, room):
    model, rng, total = grouped_model(), fresh_rng(0), 0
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
    rows, empty = new_rows(fresh_rng(0), tokens, 6, 16), np.zeros((2, GROUPS, 0, 16), "f")
    expected = attention(*rows.values(), causal(tokens, tokens))
    rows["k"][0, :, 2:] = rows["v"][0, :, 2:] = np.nan
    y, _, values = run_grouped(grouped_model(), rows, empty, empty, [2, tokens])
    assert_close(y[:, :, :2], expected[:, :, :2])
    assert_same_bits(values, rows["v"])


def token_feed(past):
    feed = new_rows(fresh_rng(0), 1, 2, 32) | {"mask": np.zeros((1, past + 1), "f")}
    return feed | {name: fresh_normal((2, GROUPS, past, 32), seed=name) for name in ("pk", "pv")}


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
        feed = {"pk": fresh_normal((2, 2, length, 8)), "k": fresh_normal((2, 2, 1, 8), seed="k")}
        y, keys = model.run(None, feed)
        assert_same_bits(keys, np.concatenate(list(feed.values()), 2))
        np.testing.assert_allclose(y, (feed | {"keys": keys})[summed].sum(dtype=float), atol=1e-4)


HALVES = [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]


def assert_rounded(found, expected):
    tolerance = 2e-5 + float(ml_dtypes.finfo(found.dtype).eps)
    np.testing.assert_allclose(found.astype(float), expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(("name", "dtype"), HALVES)
@pytest.mark.parametrize("computes_rows", [False, True])
@pytest.mark.parametrize(("body", "heads", "width"), [(SPELLED_OUT, 2, 21), (STANDARD, 6, 32)])
def test_caches_of_half_floats_take_one_plan(prepared, name, dtype, computes_rows, body, heads, width):
    if computes_rows:
        body = "nk = Neg(k) nv = Neg(v) " + body.replace(", k", ", nk").replace(", v)", ", nv)")
        body = body.replace("nk, v,", "nk, nv,").replace("nkeys", "keys")
    model, rng = masked_model(body, width, heads, name), fresh_rng(0)
    keys = values = np.zeros((2, GROUPS, 0, width), dtype)
    for tokens in TOKENS:
        feed = new_rows(rng, tokens, heads, width, dtype) | {"pk": keys, "pv": values}
        feed["mask"] = causal(tokens, keys.shape[2] + tokens).astype(dtype)
        y, keys, values = model.run(None, feed)
        for found, past, new in ((keys, feed["pk"], feed["k"]), (values, feed["pv"], feed["v"])):
            assert_same_bits(found, np.concatenate([past, -new if computes_rows else new], 2))
        assert_rounded(y, attention(feed["q"].astype(float), keys, values, feed["mask"].astype(float)))
    assert len(prepared) == 1 and extends_in_attention(model, feed)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), *HALVES])
def test_a_present_in_its_pasts_buffer_only_gains_rows(name, dtype):
    model, rng, total = grouped_model(name), fresh_rng(0), 0
    keys, values = np.full((2, 2, GROUPS, 900, 16), np.nan, dtype)
    history = [keys.copy(), values.copy()]
    for tokens in TOKENS:
        rows, total = new_rows(rng, tokens, 6, 16, dtype), total + tokens
        apart = run_grouped(model, rows, keys, values, [total, total])[0]
        assert_same_bits(run_bound_in_place(model, rows, keys, values, [total, total]), apart)
        for found, expected, part in zip((keys, values), history, "kv"):
            expected[:, :, total - tokens : total] = rows[part]
            assert_same_bits(found, expected)
        filled = (part[:, :, :total] for part in history)
        assert_rounded(apart, attention(rows["q"].astype(float), *filled, causal(tokens, total)))


def test_group_query_attention_in_float16_takes_one_plan(prepared):
    model, rng = grouped_model("float16"), fresh_rng(0)
    keys = values = np.zeros((2, GROUPS, 0, 16), "e")
    for tokens in (30, 1, 1):
        rows, total = new_rows(rng, tokens, 6, 16, "e"), keys.shape[2] + tokens
        y, keys, values = run_grouped(model, rows, keys, values, [total, total])
        assert_rounded(y, attention(rows["q"].astype(float), keys, values, causal(tokens, total)))
    assert len(prepared) == 1


@pytest.mark.parametrize("lengths", [(0, 3, 0), (3, 0, 3)])
def test_a_past_of_float16_may_be_empty_without_attention(lengths):
    signature = "(float16[2, 2, past, 8] pk, float16[2, 2, 1, 8] k) => (float16 keys)"
    model = load(signature, "new = Neg(k) keys = Concat<axis=2>(pk, new)")
    for length in lengths:
        past, new = (fresh_normal((2, 2, count, 8)).astype("e") for count in (length, 1))
        assert_same_bits(model(past, new), np.concatenate([past, -new], 2))


def run_bound_in_place(model, rows, keys, values, lengths):
    return run_grouped(model, rows, keys, values, lengths, {"keys": keys, "values": values})[0]


@pytest.mark.parametrize("places", [(0, 1), (1, 0), (0, 2), (2, 1)])
def test_presents_may_be_bound_to_either_past_with_sequences_of_two_lengths(places):
    model, rows = grouped_model(), new_rows(fresh_rng(0), 1, 6, 16)
    memory, lengths = fresh_normal((3, 2, GROUPS, 400, 16)), [300, 7]
    expected = run_grouped(model, rows, *memory[:2], lengths)
    buffers = {"keys": memory[places[0]], "values": memory[places[1]]}
    y, *presents = run_grouped(model, rows, *memory[:2], lengths, buffers)
    assert_same_bits(y, expected[0])
    for found, whole in zip(presents, expected[1:]):
        for sequence, length in enumerate(lengths):
            assert_same_bits(found[sequence, :, :length], whole[sequence, :, :length])


def test_a_longer_present_may_start_where_its_past_does():
    model, feed = masked_model(SPELLED_OUT, 32, 2), token_feed(200)
    expected, keys = model.run(None, feed), np.empty((2, GROUPS, 201, 32), "f")
    past = keys.reshape(-1)[: feed["pk"].size].reshape(feed["pk"].shape)
    past[...] = feed["pk"]
    for found, wanted in zip(run_bound(model, feed | {"pk": past}, keys=keys), expected):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize(("past", "is_shared"), [(100, False), (4095, True)])
def test_only_long_presents_share_blocks(past, is_shared):
    model, feed = masked_model(SPELLED_OUT, 128, 2), new_rows(fresh_rng(0), 1, 2, 128)
    cache = np.full((2, GROUPS, past, 128), 3, "f")
    feed |= {"mask": np.zeros((1, past + 1), "f"), "pk": cache, "pv": -cache}
    y, keys, values = model.run(None, feed)
    assert y.base is None and (keys.base is not None) == is_shared and keys.base is values.base
    assert_same_bits(keys, np.concatenate([cache, feed["k"]], 2))
    assert_same_bits(values, np.concatenate([-cache, feed["v"]], 2))
