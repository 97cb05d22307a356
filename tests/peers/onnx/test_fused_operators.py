"""The operators that ONNX Runtime's optimizer and Optimum write, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_peers import checked_against_runtime
from plans import steps

import fastnorm as fn

RANDOM = np.random.default_rng(0)
HEADS, SIZE, WIDTH = 4, 16, 64


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


class Weight:
    """An input that is stored in the model."""

    def __init__(self, *shape, scale=1.0, array=None):
        self.array = floats(*shape) * np.float32(scale) if array is None else array


def model_and_feed(operator, inputs, outputs="y", opset=14, **attributes):
    """The first two axes and any long one are free. An output named _ is left out."""
    names = ["" if one is None else f"x{number}" for number, one in enumerate(inputs)]
    feed = {name: one for name, one in zip(names, inputs) if isinstance(one, np.ndarray)}
    results = [name.strip("_") for name in outputs]
    domain = "" if operator in ("SimplifiedLayerNormalization", "LayerNormalization") else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(one.dtype), [None] * one.ndim)
            for name, one in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [
            onnx.numpy_helper.from_array(one.array, name)
            for name, one in zip(names, inputs)
            if type(one) is Weight
        ],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def checked(*arguments, **attributes):
    """The steps of a plan that agrees with ONNX Runtime."""
    text = checked_against_runtime(*model_and_feed(*arguments, **attributes))
    assert "in NumPy" not in text, text
    return steps(text)


def run(*arguments, **attributes):
    model, feed = model_and_feed(*arguments, **attributes)
    return fn.onnx.load(model.SerializeToString()).run(None, feed)


@pytest.mark.parametrize(
    ("operator", "bias", "attributes"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", [Weight(9)], {}),
        ("FastGelu", [], {}),
        ("FastGelu", [Weight(9)], {}),
        ("QuickGelu", [], {}),
        ("QuickGelu", [], {"alpha": 1.0}),
    ],
)
def test_gelus(operator, bias, attributes):
    assert len(checked(operator, [3 * floats(2, 5, 9), *bias], **attributes)) == 1


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
@pytest.mark.parametrize("residual", [None, floats(2, 6, 4, 4)])
def test_fused_conv(activation, numbers, residual):
    inputs = [floats(2, 4, 8, 7), Weight(6, 2, 3, 3, scale=0.3), Weight(6), residual]
    window = {"group": 2, "pads": [1] * 4, "strides": [2, 2], "activation_params": numbers or None}
    checked("FusedConv", inputs, activation=activation, **window)


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Relu"},
        {"activation": "Softplus", "alpha": 0.5, "beta": 2.0, "transA": 1},
        {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 1.3, "activation_gamma": 0.4},
    ],
)
def test_fused_gemm(attributes):
    checked("FusedGemm", [floats(7, 7), Weight(7, 7), Weight(7)], **attributes)


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags):
    names = "transA", "transB", "transBatchA", "transBatchB"
    attributes = {name: flags >> bit & 1 for bit, name in enumerate(names)}
    checked("FusedMatMul", [floats(3, 3, 3, 3), floats(3, 3, 3, 3)], alpha=0.3, **attributes)


def test_transposing_a_vector_does_nothing():
    checked("TransposeMatMul", [floats(5), floats(2, 4, 5)], transA=1, transB=1)


@pytest.mark.parametrize("operator", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_norms_that_the_standard_opset_lacks(operator):
    assert len(checked(operator, [floats(2, 5, 9), Weight(9)], opset=12, epsilon=0.1)) == 1
    checked(operator, [floats(2, 5, 9), Weight(5, 9)], "ys", axis=1)


@pytest.mark.parametrize("skip", [(2, 5, 9), (1, 5, 9), (5, 9)])
@pytest.mark.parametrize("outputs", ["y", "y__t", "ymst"])
@pytest.mark.parametrize(
    ("operator", "weights"),
    [("SkipLayerNormalization", count) for count in (1, 2, 3)]
    + [("SkipSimplifiedLayerNormalization", count) for count in (1, 2)],
)
def test_skip_norms(operator, weights, outputs, skip):
    inputs = [floats(2, 5, 9), floats(*skip), *(Weight(9) for _ in range(weights))]
    assert any(step.endswith("_norm") for step in checked(operator, inputs, outputs, epsilon=0.01))


IDS, PADDED = ints([[3, 0, 9, 4, 4], [1, 2, 7, 0, 0]]), ints([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def embedding_inputs(ids=IDS, segments=True, mask=PADDED, positions=None):
    tables = [Weight(10, 8), Weight(6, 8), Weight(2, 8) if segments else None]
    return [ids, ids % 2 if segments else None, *tables, Weight(8), Weight(8), mask, positions]


@pytest.mark.parametrize(
    "changes", [{}, {"segments": False}, {"mask": None}, {"positions": IDS // 2}, {"positions": IDS[:1] // 2}]
)
def test_embed_layer_norm(changes):
    checked("EmbedLayerNormalization", embedding_inputs(**changes), "ymt")


@pytest.mark.parametrize("ids", [IDS + 1, IDS - 1, np.tile(IDS, 2)])
def test_an_embedding_out_of_range_is_an_error(ids):
    with pytest.raises(ValueError, match=r"out of range|more than 6 positions"):
        run("EmbedLayerNormalization", embedding_inputs(ids, mask=None))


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
            inputs + [one.array for one in angles(8)],
            {"kv_num_heads": 2, "do_rotary": 1},
        ),
        ("MultiHeadAttention", [k, k, v, None, ints([1] * len(q)), None, *pasts], {"unidirectional": 1}),
    ):
        halves = [one if one is None or one.dtype.kind == "i" else one.astype("e") for one in arrays]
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
