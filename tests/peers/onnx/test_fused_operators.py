"""The layers that ONNX Runtime's optimizer fuses, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_nodes import (
    IDS,
    PADDED,
    RANDOM,
    Weight,
    checked,
    floats,
    run,
)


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


def stored_bytes(*shape):
    return Weight(array=RANDOM.integers(0, 100, shape, np.uint8))


@pytest.mark.parametrize("segments", [True, False])
def test_quantized_embed_layer_norm(segments):
    tables = [stored_bytes(*shape) for shape in ((10, 8), (6, 8), (2, 8), (8,), (8,))]
    scales, zeros = [Weight(scale=0.02) for _ in tables], [stored_bytes() for _ in tables]
    for group in [] if segments else [tables, scales, zeros]:
        group[2] = None
    inputs = [IDS, IDS % 2 if segments else None, *tables, PADDED, *scales, *zeros]
    checked("QEmbedLayerNormalization", inputs, "ym", epsilon=0.1)


@pytest.mark.parametrize("columns", [(), (9,)])
@pytest.mark.parametrize("optional", [0, 3])
def test_products_of_bytes_as_floats(columns, optional):
    b, scale = stored_bytes(24, 9), Weight(*columns, scale=0.01)
    rest = [stored_bytes(), stored_bytes(*columns), Weight(9)][:optional]
    checked("MatMulIntegerToFloat", [stored_bytes(2, 5, 24).array, b, Weight(scale=0.1), scale, *rest])
    checked("DynamicQuantizeMatMul", [floats(2, 5, 24), b, scale, *rest[1:]])
