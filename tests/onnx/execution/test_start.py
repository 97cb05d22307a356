"""What loading a model and preparing its first plan need not do."""

import sys

import numpy as np
import onnx
from arrays import assert_within, normal
from onnx_files import load

from fastnorm.launch.matmul import packing
from fastnorm.onnx.execution.translator import Translator
from fastnorm.onnx.reader import schemas
from fastnorm.runtime.huge_pages import WeightPages


def test_a_plain_model_needs_neither_onnx_schemas_nor_scipy(monkeypatch):
    schemas.schema_of.cache_clear()
    for module, name in [(onnx.checker, "check_node"), (onnx.defs, "has"), (onnx.defs, "get_schema")]:
        monkeypatch.delattr(module, name)
    monkeypatch.setitem(sys.modules, "scipy.fft", None)
    body = "a = LayerNormalization<axis=1>(x, gain) y = DFT<onesided=1>(a)"
    x = normal((2, 400, 1))
    found = load("(float[2, 400, 1] x) => (float[] y)", body, gain=np.ones((400, 1), np.float32))(x)
    centred = x[..., 0] - x[..., 0].mean(1, float, keepdims=True)
    exact = np.fft.rfft(centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5))
    assert np.linalg.norm(found @ [1, 1j] - exact) < 3e-7 * np.linalg.norm(exact)


def test_only_equal_arithmetic_on_shapes_is_translated_once(monkeypatch):
    translated, translate = [], Translator._translate_node
    monkeypatch.setattr(
        Translator,
        "_translate_node",
        lambda self, node, inputs: translated.extend(node.outputs) or translate(self, node, inputs),
    )
    body = """
        n = Neg(x) s = Shape(x) t = Shape(n)
        a = Mod<fmod=0>(s, divisor) b = Mod<fmod=0>(t, divisor) c = Mod<fmod=1>(t, divisor)
        d = Sub(s, divisor) e = Sub(divisor, s)
        y = Concat<axis=0>(a, b, c, d, e)
    """
    model = load("(float[5] x) => (int64[] y)", body, divisor=np.array([-3]))
    assert model(normal((5,))).tolist() == [-1, -1, 2, 8, -8]
    assert "a" in translated and "b" not in translated


def test_a_shared_weight_is_not_unpacked_between_its_layers(monkeypatch):
    monkeypatch.delattr(packing, "unpack")
    weight, x = normal((640, 640)) / 25, normal((3, 640))
    model = load("(float[3, 640] x) => (float y)", "a = MatMul(x, w) b = Relu(a) y = MatMul(b, w)", w=weight)
    assert_within(model(x), np.maximum(x.astype(float) @ weight, 0) @ weight, 1e-4)
    assert model._engine.shelf._dropped


def test_filters_are_packed_in_huge_pages_with_their_gains(monkeypatch):
    sizes, take = [], WeightPages.take
    monkeypatch.setattr(WeightPages, "take", lambda pages, size: sizes.append(size) or take(pages, size))
    weights = {f"w{layer}": normal((256, 256, 2, 2), seed=layer) / 32 for layer in range(4)}
    gain = (1 + normal((256, 1, 1)) / 4).astype(np.float32)
    body = " ".join(
        f"c{at} = Conv<strides=[2, 2]>(x{at}, w{at}) x{at + 1} = Mul(c{at}, gain)" for at in range(4)
    )
    model = load("(float[1, 256, 16, 16] x0) => (float x4)", body, gain=gain, **weights)
    exact = x = normal((1, 256, 16, 16))
    for weight in weights.values():
        side = exact.shape[2] // 2
        windows = exact.astype(float).reshape(1, 256, side, 2, side, 2)
        exact = np.einsum("ncyixj,ocij->noyx", windows, weight.astype(float), optimize=True) * gain
    assert_within(model(x), exact, 1e-5 * abs(exact).max())
    assert sizes and "multiply" not in model.explain({"x0": x})
