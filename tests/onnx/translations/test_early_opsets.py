"""Operators in the forms that they had before opset 11."""

import pickle

import numpy as np
import onnx
import pytest
from arrays import assert_within, normal
from onnx_files import model_of

import fastnorm as fn

SIGNATURE = "(float[n,3,4,6] x) => (float[] y)"
X, CHANNELS, ITEM = normal((2, 3, 4, 6)), normal((3,)), abs(normal((3, 4, 6))) + 0.5
WEIGHTS = {"c": CHANNELS, "item": ITEM, "w": ITEM.reshape(3, 72 // 3), "scales": np.float32([1, 1, 2, 0.7])}
BY_CHANNEL = CHANNELS[:, None, None]
FORMS = [
    (6, "y = Sub<broadcast=1, axis=1>(x, c)", X - BY_CHANNEL),
    (6, "y = Mul<broadcast=1>(x, item)", X * ITEM),
    (6, "m = Less<broadcast=1, axis=1>(x, c) y = Cast<to=1>(m)", X < BY_CHANNEL),
    (6, "y = PRelu(x, c)", np.where(X < 0, X * BY_CHANNEL, X)),
    (
        6,
        "r = Flatten<axis=2>(x) y = Gemm<broadcast=1, transB=1>(r, w, c)",
        X.reshape(6, 24).astype(float) @ ITEM.reshape(3, 24).T + CHANNELS,
    ),
    (
        7,
        "y = BatchNormalization<spatial=0>(x, item, item, item, item)",
        (X - ITEM) * ITEM / np.sqrt(ITEM + 1e-5) + ITEM,
    ),
    (7, "d, mask = Dropout<ratio=0.3>(x) y = Mul(d, mask)", X),
    (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)", X.repeat(2, 2).repeat(3, 3)),
    (9, "y = Slice<starts=[1, -4], ends=[99, -1], axes=[1, 3]>(x)", X[:, 1:, :, -4:-1]),
    (9, "y = Slice<starts=[1], ends=[2]>(x)", X[1:]),
    (9, "y, places = TopK<k=2, axis=2>(x)", -np.sort(-X, 2)[:, :, :2]),
    (10, "y = Clip<min=-0.5>(x)", np.maximum(X, -0.5)),
    (10, "y = Clip<min=0.0, max=0.5>(x)", X.clip(0, 0.5)),
    (
        10,
        "y = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)",
        np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=3),
    ),
    (10, "y = Resize(x, scales)", X.repeat(2, 2)[..., [0, 2, 3, 5]]),
]


@pytest.mark.parametrize(("opset", "body", "expected"), FORMS, ids=[form[1] for form in FORMS])
def test_an_early_form(opset, body, expected):
    model = fn.onnx.load(model_of(SIGNATURE, body, opset, **WEIGHTS))
    for runner in (model, pickle.loads(pickle.dumps(model))):
        assert_within(runner(X), expected, 1e-5)


@pytest.mark.parametrize(
    ("opset", "body", "words"),
    [
        (11, "y = Clip<min=0.0>(x)", "attribute min"),
        (8, 'y = Scan<num_scan_inputs=1, body=b (float a) => (float r) { r = Neg(a) }>("", x)', "load.*Scan"),
        (10, "y = Clip(x, c)", "input size 2"),
        (7, "y = Add<broadcast=1, axis=1>(x, c)", "attribute axis"),
        (10, 'y = Resize<mode="cubic">(x, scales)', "mode='cubic'"),
    ],
)
def test_a_form_of_another_opset_is_refused(opset, body, words):
    with pytest.raises(ValueError, match=words):
        fn.onnx.load(model_of(SIGNATURE, body, opset, **WEIGHTS))


def test_a_weight_that_is_listed_as_an_input_need_not_be_given():
    proto = model_of(SIGNATURE, "y = Add(x, item)", 7, item=ITEM)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("item", onnx.TensorProto.FLOAT, ITEM.shape))
    model = fn.onnx.load(proto)
    assert model.input_names == ("x",)
    assert_within(model(X), X + ITEM, 0)
    assert_within(model.run(None, {"x": X, "item": -ITEM})[0], X - ITEM, 0)
