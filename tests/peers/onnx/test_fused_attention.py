"""ONNX Runtime's attention and rotary embedding, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx_nodes import (
    HEADS,
    IDS,
    PADDED,
    RANDOM,
    SIZE,
    WIDTH,
    Weight,
    checked,
    floats,
    ints,
    model_and_feed,
    run,
)
from onnx_peers import checked_against_runtime

import fastnorm as fn


def masks(keys):
    kept = RANDOM.integers(0, 2, (2, 5, keys), np.int32)
    kept[..., 0] = 1
    return {
        "none": None,
        "ends": ints([keys, 2]),
        "keys": kept[:, 0].copy(),
        "pairs": kept,
        "empty": ints([0, 3]),
    }


@pytest.mark.parametrize("mask", [*masks(1), "starts"])
@pytest.mark.parametrize(("past", "causal"), [(None, 0), (None, 1), (0, 1), (3, 0), (3, 1)])
def test_attention(mask, past, causal):
    keys = 5 + (past or 0)
    inputs = [floats(2, 5, 24), Weight(24, 3 * WIDTH, scale=0.2), Weight(3 * WIDTH)]
    inputs += [(masks(keys) | {"starts": ints([keys, 4, 2, 1])})[mask]]
    inputs += [] if past is None else [floats(2, 2, HEADS, past, SIZE)]
    outputs = "y" if past is None else "yp"
    found = checked(
        "Attention", inputs, outputs, num_heads=HEADS, unidirectional=causal, mask_filter_value=-50.0
    )
    assert "attention" in found


@pytest.mark.parametrize("bias", [(2, HEADS), (1, 1)])
def test_attention_with_a_bias_and_narrower_values(bias):
    inputs = [floats(2, 5, 24), Weight(24, 160, scale=0.2), Weight(160), PADDED, None, floats(*bias, 5, 5)]
    assert "attention" in checked(
        "Attention", inputs, num_heads=HEADS, qkv_hidden_sizes=[64, 64, 32], scale=0.1
    )


@pytest.mark.parametrize("columns", [(), (3 * WIDTH,)])
def test_quantized_attention(columns):
    weights = Weight(array=RANDOM.integers(-60, 60, (24, 3 * WIDTH), np.int8))
    scales = [np.array(0.01, "f"), Weight(array=RANDOM.uniform(0.005, 0.01, columns).astype("f"))]
    zeros = [np.array(120, np.uint8), Weight(array=np.zeros(columns, np.int8))]
    x = RANDOM.integers(0, 256, (2, 5, 24), np.uint8)
    assert "attention" in checked(
        "QAttention", [x, weights, Weight(3 * WIDTH), *scales, PADDED, *zeros], num_heads=HEADS
    )


@pytest.mark.parametrize("mask", masks(1))
@pytest.mark.parametrize(
    ("new", "past", "causal"), [(7, None, 0), (5, None, 1), (5, 3, 0), (5, 3, 1), (5, 0, 1)]
)
def test_multi_head_attention(mask, new, past, causal):
    keys = new + (past or 0)
    inputs = [floats(2, 5, WIDTH), floats(2, new, WIDTH), floats(2, new, WIDTH), Weight(3 * WIDTH)]
    inputs += [masks(keys)[mask], floats(1, HEADS, 5, keys)]
    inputs += [] if past is None else [floats(2, HEADS, past, SIZE) for _ in "kv"]
    attributes = {"num_heads": HEADS, "unidirectional": causal, "mask_filter_value": -50.0}
    assert "attention" in checked("MultiHeadAttention", inputs, "ykv", **attributes)


@pytest.mark.parametrize("bias", [None, Weight(3 * WIDTH)])
def test_multi_head_attention_on_cached_keys(bias):
    inputs = [floats(2, 1, WIDTH), floats(2, HEADS, 7, SIZE), floats(2, HEADS, 7, SIZE), bias]
    checked("MultiHeadAttention", inputs, num_heads=HEADS, scale=0.5)


def test_packed_inputs_are_the_three_side_by_side():
    """ONNX Runtime takes them only on a GPU."""
    packed = floats(2, 5, HEADS, 3, SIZE)
    apart = [packed[:, :, :, part].reshape(2, 5, WIDTH) for part in range(3)]
    expected = run("MultiHeadAttention", apart, num_heads=HEADS)
    for inputs in ([packed], [apart[0], packed[:, :, :, 1:].copy()]):
        np.testing.assert_allclose(run("MultiHeadAttention", inputs, num_heads=HEADS), expected, atol=1e-5)


def angles(pairs):
    turns = 3 * floats(20, pairs)
    return [Weight(array=np.cos(turns)), Weight(array=np.sin(turns))]


@pytest.mark.parametrize("shape", [(2, 5, WIDTH), (2, HEADS, 5, SIZE)])
@pytest.mark.parametrize("positions", [IDS.astype(np.int64), np.int64([4])])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("part", [{}, {"rotary_embedding_dim": 8, "num_heads": HEADS, "scale": 2.0}])
def test_rotary_embedding(shape, positions, interleaved, part):
    inputs = [floats(*shape), positions, *angles(4 if part else 8)]
    checked("RotaryEmbedding", inputs, interleaved=interleaved, **part)


# The new tokens, the rows of the past, and each sequence's length afterwards.
CALLS = {
    "prompt": (5, 0, [5, 5]),
    "prompt without a past": (5, None, [5]),
    "prompt in a buffer": (5, 9, [5, 5]),
    "token": (1, 6, [7, 7]),
    "ragged token": (1, 6, [3, 7]),
    "token in a buffer": (1, 9, [4, 6]),
    "chunk": (3, 6, [9]),
    "chunk in a buffer": (3, 9, [7]),
}


def grouped_inputs(tokens, past, lengths, size=SIZE):
    batch = len(lengths)
    inputs = [floats(batch, tokens, heads * size) for heads in (HEADS, 2, 2)]
    inputs += [None if past is None else floats(batch, 2, past, size) for _ in "kv"]
    return [*inputs, ints(lengths) - 1, ints(max(lengths))]


def grouped(inputs, **attributes):
    return checked("GroupQueryAttention", inputs, "ykv", num_heads=HEADS, kv_num_heads=2, **attributes)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scale": 0.5, "softcap": 2.0},
        {"local_window_size": 2},
        {"causal": 0},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
    ],
)
def test_group_query_attention(call, attributes):
    inputs = grouped_inputs(*CALLS[call], 32) + angles(8 if len(attributes) > 1 else 16) * (
        "do_rotary" in attributes
    )
    assert "attention" in grouped(inputs, **attributes)


@pytest.mark.parametrize("call", CALLS)
def test_group_query_attention_with_optional_inputs(call):
    tokens, _, lengths = CALLS[call]
    q, k, v, *rest = inputs = grouped_inputs(*CALLS[call])
    grouped([np.concatenate([q, k, v], -1), None, None, *rest])
    grouped([*inputs, *angles(8), RANDOM.integers(0, 9, (len(lengths), tokens))], do_rotary=1)
    grouped([*inputs, None, None, None, floats(1, HEADS, tokens, max(lengths))])
    grouped([*inputs, None, None, None, None, Weight(HEADS)])
    grouped(inputs, smooth_softmax=1)


def test_a_padded_prompt_agrees_on_its_tokens():
    attributes = {"num_heads": HEADS, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 2}
    model, feed = model_and_feed(
        "GroupQueryAttention", grouped_inputs(5, 0, [2, 5]) + angles(8), "ykv", **attributes
    )
    makers = fn.onnx.InferenceSession, onnxruntime.InferenceSession
    found, expected = (make(model.SerializeToString()).run(None, feed)[0] for make in makers)
    is_token = np.arange(5) < [[2], [5]]
    np.testing.assert_allclose(found[is_token], expected[is_token], atol=1e-5)
    assert np.isfinite(found).all()


@pytest.mark.parametrize(("last", "total"), [(7, 7), (-1, 7), (7, 8), (0, 0)])
def test_a_length_beyond_the_cache_is_an_error(last, total):
    inputs = [*grouped_inputs(1, 6, [7])[:5], ints([last]), ints(total)]
    with pytest.raises(ValueError, match=r"out of range|must be from 1 to 7"):
        run("GroupQueryAttention", inputs, "ykv", num_heads=HEADS, kv_num_heads=2)


@pytest.mark.parametrize("call", ["prompt", "ragged token", "chunk"])
def test_float16_is_float32_rounded(call):
    q, k, v, *pasts = (inputs := grouped_inputs(*CALLS[call]))[:5]
    for operator, arrays, attributes in (
        (
            "GroupQueryAttention",
            inputs + [weight.array for weight in angles(8)],
            {"kv_num_heads": 2, "do_rotary": 1},
        ),
        ("MultiHeadAttention", [k, k, v, None, ints([1] * len(q)), None, *pasts], {"unidirectional": 1}),
    ):
        halves = [
            array if array is None or array.dtype.kind == "i" else array.astype("e") for array in arrays
        ]
        attributes["num_heads"] = arrays[0].shape[2] // SIZE
        results = (run(operator, given, "ykv", **attributes) for given in (halves, arrays))
        for found, expected in zip(*results, strict=True):
            assert found.dtype == np.float16
            np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_standard_rotary_embedding_with_free_lengths():
    x, (cos, sin), positions = floats(2, 5, WIDTH), angles(8), IDS.astype(np.int64)
    model, feed = model_and_feed("RotaryEmbedding", [x, cos, sin, positions], opset=23, num_heads=HEADS)
    model.graph.node[0].domain = ""
    checked_against_runtime(model, feed)
