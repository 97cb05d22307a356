"""Networks from ONNX Runtime's own quantization tools agree with it, and their products run on integers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from arrays import normal
from onnx_peers import export
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import fastnorm as fn


class Convolutional(nn.Module):
    shape = 2, 3, 32, 32

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            nn.Conv2d(24, 48, 1),
            nn.LeakyReLU(),
            nn.Conv2d(48, 48, 3, 1, 1, groups=48),
            nn.Conv2d(48, 24, 3, 1, 1),
        )
        self.pool, self.head = nn.AvgPool2d(2), nn.Linear(48, 10)

    def forward(self, x):
        x = self.stem(x)
        y = (x + self.block(x)).relu()
        y = self.pool(torch.cat([y * y.sigmoid(), x], 1))
        return y, self.head(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1)).softmax(1)


class Perceptron(nn.Sequential):
    shape = 2, 19, 96

    def __init__(self):
        super().__init__(nn.Linear(96, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 70))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, shape):
        self._feeds = ({"x": normal(shape, seed=str(seed))} for seed in range(4))

    def get_next(self):
        return next(self._feeds, None)


def static(form, activations, **options):
    def quantize(source, to, shape):
        options.update(quant_format=form, activation_type=activations, weight_type=QuantType.QInt8)
        # Without VNNI, ONNX Runtime's sums saturate on weights of all 8 bits.
        quantization.quantize_static(source, to, Samples(shape), reduce_range=True, **options)

    return quantize


def dynamic(source, to, _shape):
    quantization.quantize_dynamic(source, to, weight_type=QuantType.QUInt8)


def four_bits(source, to, _shape):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(to))


TOOLS = {
    "QDQ": static(QuantFormat.QDQ, QuantType.QInt8, per_channel=True),
    "QDQ unsigned": static(QuantFormat.QDQ, QuantType.QUInt8),
    "QOperator": static(QuantFormat.QOperator, QuantType.QUInt8, per_channel=True),
    "dynamic": dynamic,
}


@pytest.mark.parametrize(
    ("network", "quantize"),
    [
        *(
            pytest.param(network, tool, id=f"{network.__name__} {name}")
            for network in (Convolutional, Perceptron)
            for name, tool in TOOLS.items()
        ),
        (Perceptron, four_bits),
    ],
)
def test_it_agrees_within_the_rounding(network, quantize, tmp_path):
    torch.manual_seed(0)
    source = export(network(), normal(network.shape), tmp_path / "floats.onnx", free_axes=[0])
    quantize(source, path := tmp_path / "integers.onnx", network.shape)
    # Or it would put its own coarser softmax between the conversions.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model, floats, peer = (
        fn.onnx.load(path),
        *(onnxruntime.InferenceSession(file, options) for file in (source, path)),
    )
    for batch in (2, 5):
        feed = {"x": normal((batch, *network.shape[1:]))}
        for found, expected, unrounded in zip(
            *(session.run(None, feed) for session in (model, peer, floats))
        ):
            assert np.linalg.norm(found - expected) < 0.5 * np.linalg.norm(expected - unrounded)
    text = model.explain(feed)
    assert text.count("_product") == (5 if network is Convolutional else 2) and "NumPy" not in text, text


class Embedder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(200, 96), nn.Linear(96, 70, bias=False))


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize(
    ("bits", "form", "operators"),
    [
        (4, QuantFormat.QOperator, ("MatMul", "Gather")),
        (4, QuantFormat.QDQ, ("MatMul",)),
        (8, QuantFormat.QOperator, ("MatMul",)),
    ],
)
def test_weights_in_blocks_agree(bits, form, operators, is_symmetric, tmp_path):
    torch.manual_seed(0)
    feed = {"x": np.arange(0, 200, 10).reshape(2, 10)}
    source = onnx.load(export(Embedder(), feed["x"], tmp_path / "floats.onnx", free_axes=[0]))
    settings = {"quant_format": form, "op_types_to_quantize": operators}
    quantizer = MatMulNBitsQuantizer(source, bits, 32, is_symmetric, **settings)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := tmp_path / "blocks.onnx"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model, peer = fn.onnx.load(path), onnxruntime.InferenceSession(path, options)
    np.testing.assert_allclose(model.run(None, feed)[0], peer.run(None, feed)[0], 0, 1e-5)
    assert "nibble_product" in (text := model.explain(feed)) and "NumPy" not in text, text
