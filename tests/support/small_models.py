"""Small ONNX models with what ONNX's node cases lack: nodes that fuse, bodies, stages and other domains."""

import re

import numpy as np
import onnx
from ml_dtypes import int4, uint4
from onnx_files import model_of

_TYPES = {
    "f": "float32",
    "u": "uint8",
    "b": "int8",
    "i": "int32",
    "l": "int64",
    "n": int4,
    "m": uint4,
    "h": "float16",
}
_NUMBERS = {
    **{"zero": 0, "two": 2, "first": [0], "second": [1], "last": [-1], "yes": True},
    **{"scale": np.float32(0.05), "level": np.uint8(3), "middle": np.int8(0), "five": np.int32(5)},
    **{"doubling": np.float32([1, 1, 2, 2]), "margins": [0, 0, 1, 1] * 2, "by_head": [0, 0, 2, -1]},
}


def _through_bytes(x, y):
    return f"{y}_ = QuantizeLinear({x}, scale, level) {y} = DequantizeLinear({y}_, scale, level)"


def _loop(steps, stacks=False):
    return f"""y{", all" * stacks} = Loop<body = b (int64 i, bool c, float[] s) =>
        (bool go, float[] t {", float[4] u" * stacks}) {{ {steps} {"u = Neg(t)" * stacks} }}
        >(two, yes, xf4)"""


_ON_BYTES = "xu1_4_3_3, scale, level"
# An array is named for its type and shape. One that starts with x is an input, and any other a weight.
# A name that starts with a dot is that of an operator in com.microsoft.
_BODIES = [
    """a = Conv<pads=[1,1,1,1]>(xf1_16_9_9, wf16_16_3_3, wf16)
        b = BatchNormalization(a, wf16, wf16, wf16, wf16)
        c = Add(b, xf1_16_9_9) d = Relu(c)
        y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(d)""",
    """a = Pad(xf2_8_7_7, margins) b = Conv<group=8, strides=[2,2], dilations=[1,1]>(a, wf8_1_3_3)
        c = HardSwish(b) d = Conv(c, wf4_8_1_1) e = GlobalAveragePool(d) y = Mul(d, e)""",
    """a = Resize<mode="linear">(xf1_4_3_3, , doubling) b = ConvTranspose<strides=[2,2]>(xf1_4_3_3, wf4_4_2_2)
        c = Concat<axis=1>(a, b) d = InstanceNormalization(c, wf8, wf8)
        y = AveragePool<kernel_shape=[2,2]>(d)""",
    "a = Conv<pads=[1,1,1,1,1,1], group=2>(xf1_4_3_4_5, wf4_2_3_3_3) y = MaxPool<kernel_shape=[2,2,2]>(a)",
    "a = Conv<dilations=[2], pads=[2,2]>(xf1_4_20, wf4_4_3) y = ConvTranspose<strides=[2]>(a, wf4_2_4, wf2)",
    """a = Gather(wf5_8, xl2_3) b = LayerNormalization(a, wf8, wf8) c = MatMul(b, wf8_8) d = Add(c, wf8)
        e = Reshape(d, by_head) q = Transpose<perm=[0,2,1,3]>(e) k = Transpose<perm=[0,2,3,1]>(e)
        f = MatMul(q, k) g = Mul(f, scale) h = Add(g, xf2_1_1_3) p = Softmax<axis=-1>(h) y = MatMul(p, q)""",
    """a = ReduceMean(xf2_3_8, last) b = Sub(xf2_3_8, a) c = Mul(b, b) d = ReduceMean(c, last)
        e = Add(d, scale)
        f = Sqrt(e) g = Div(b, f) h = Mul(g, wf8) y = Add(h, wf8)""",
    f"""{_through_bytes("xf1_4_5_5", "a")} w = DequantizeLinear<axis=0>(wb4_4_3_3, wf4, wb4)
        b = Conv<pads=[1,1,1,1]>(a, w, wf4) {_through_bytes("b", "c")} d = Add(c, a)
        {_through_bytes("d", "y")}""",
    f"""{_through_bytes("xf1_4_5_5", "a")} w = DequantizeLinear(wb4_1_3_3, scale, middle)
        b = Conv<group=4, strides=[2,2]>(a, w) {_through_bytes("b", "y")}""",
    """a, s, z = DynamicQuantizeLinear(xf3_8) b = MatMulInteger(a, wb8_5, z, wb5) c = Cast<to=1>(b)
        d = Mul(c, wf5) y = Add(d, wf5)""",
    """s = Shape(xf3_4) n = Gather(s, zero) r = Range(zero, n, two) a = Gather(xf3_4, r) t = Mul(s, two)
        b = ConstantOfShape(t) c = Slice(b, second, last) y = MatMul(c, wf8_2)""",
    "a = Relu(xf3_4) b = NonZero(a) c = Transpose(b) d = GatherND(a, c) y, z = TopK(d, second)",
    _loop("go = Identity(c) p = MatMul(s, wf4_4) r = Gather(wf4_4, i) t = Add(p, r)", stacks=True),
    _loop("t = Add(s, s) m = ReduceMax<keepdims=0>(t) go = Greater(m, scale)"),
    _loop("go = Identity(c) t = Concat<axis=0>(s, xf4)"),
    """y = Loop<body = b (int64 i, bool c) => (bool c, float[4] u) { s = Gather(xl2, i) e = Gather(wl2, i)
        p = Unsqueeze(s, first) q = Unsqueeze(e, first) r = Slice(xl6, p, q, first) t = Gather(wf3_4, r)
        u = ReduceSum<keepdims=0>(t, first) }>(two, yes)""",
    """z, y = Scan<num_scan_inputs=1, body = d (float[] a, float[] e) => (float[] f, float[] g)
        { f = Add(a, e) g = Neg(f) }>(xf4, xf3_4)""",
    """m = ReduceSum<keepdims=0>(xf3_4) c = Greater(m, scale) y = If<then_branch = t () => (float[] a)
        { a = Softmax(xf3_4) }, else_branch = e () => (float[] b) { b = MatMul(xf3_4, wf4_4) }>(c)""",
    """a = SplitToSequence(xf3_4) b = SequenceAt(a, zero) c = SequenceInsert(a, b) d = SequenceErase(c, two)
        n = SequenceLength(d) e = SequenceConstruct(b, b) y = ConcatFromSequence<axis=0>(d)""",
    'y, h = LSTM<hidden_size=4, direction="bidirectional">(xf3_2_5, wf2_16_5, wf2_16_4, wf2_32, xi2)',
    "y, h = GRU<hidden_size=4, linear_before_reset=1>(xf3_2_5, wf1_12_5, wf1_12_4, wf1_24, , xf1_2_4)",
    "a = RandomNormalLike(xf3_4) b = RandomUniform<shape=[3,4]>() c = Add(a, b) y = Multinomial(c)",
    "y = MaxRoiPool<pooled_shape=[2,2]>(xf2_2_4_4, xf2_5)",
    "y = .Attention<num_heads=2>(xf2_3_8, wf8_24, wf24, xi2)",
    "y = .QAttention<num_heads=2>(xu2_3_8, wb8_24, wf24, scale, scale, xi2_3, level, middle)",
    "y, k, v = .MultiHeadAttention<num_heads=2>(xf2_3_8, xf2_1_8, xf2_1_8, wf24, , , xf2_2_4_4, xf2_2_4_4)",
    """y, k, v = .GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(xf2_1_16, xf2_1_8, xf2_1_8,
        xf2_1_4_8, xf2_1_4_8, xi2, five, wf6_4, wf6_4)""",
    "y = .RotaryEmbedding(xf2_3_8, xl2_3, wf5_2, wf5_2)",
    "y, n = .EmbedLayerNormalization(xi2_3, xi2_3, wf5_8, wf4_8, wf3_8, wf8, wf8, xi2_3)",
    """a = .SkipLayerNormalization(xf2_3_8, xf3_8, wf8, wf8, wf8)
        y = .SkipSimplifiedLayerNormalization(a, a, wf8)""",
    """a = .BiasGelu(xf3_8, wf8) b = .FastGelu(a, wf8) c = .QuickGelu(b)
        y = SimplifiedLayerNormalization(c, wf8)""",
    'y = .FusedConv<activation="Clip", activation_params=[0.0,6.0]>(xf1_4_3_3, wf4_4_1_1, wf4, xf1_4_3_3)',
    'a = .FusedGemm<activation="Relu", transB=1>(xf3_8, wf5_8, wf5) y = .FusedMatMul<transA=1>(a, a)',
    """a = .DynamicQuantizeMatMul(xf3_8, wb8_5, wf5, wb5, wf5)
        y = .MatMulIntegerToFloat(xu3_8, wb8_5, scale, wf5)""",
    "y = .QGemm(xu3_8, scale, level, wb8_5, wf5, wb5, wi5, scale, level)",
    "y = .DynamicQuantizeLSTM<hidden_size=2>(xf3_2_5, wb1_5_8, wb1_2_8, , , , , , wf1, wb1, wf1, wb1)",
    f"y = .QLinearAdd({_ON_BYTES}, {_ON_BYTES}, scale, level)",
    f"y = .QLinearConcat<axis=1>(scale, level, {_ON_BYTES}, {_ON_BYTES})",
    f"y = .QLinearAveragePool<kernel_shape=[2,2]>({_ON_BYTES}, scale, level)",
    f"y = .QLinearSoftmax<axis=1, opset=13>({_ON_BYTES}, scale, level)",
]
# Weights that are quantized in blocks. An n stands for INT4, and an m for UINT4.
_BLOCK_BODIES = [
    "y = .MatMulNBits<K=64, N=5, bits=4, block_size=32>(xf3_64, wu5_2_16, wf10, wu5, , wf5)",
    "y = .MatMulNBits<K=60, N=5, bits=8, block_size=32, accuracy_level=4>(xf6_60, wu5_2_32, wf10, wu10)",
    "y = .MatMulNBits<K=40, N=19, bits=4, block_size=32, accuracy_level=4>(xf1_40, wu19_2_16, wf38)",
    "y = .MatMulNBits<K=32, N=3, bits=8, block_size=16>(xh2_32, wu3_2_16, wh6)",
    "y = .MatMulNBits<K=48, N=2, bits=4, block_size=16>(xf2_48, wu2_3_8, wf6, wf2_3, wi48)",
    "y = .GatherBlockQuantized<block_size=16>(wu5_16, xl2_3, wf5_2, wu5_1)",
    "y = .GatherBlockQuantized<bits=8, block_size=16>(wu5_32, xi4, wf5_2, wu5_2)",
    "y = .GatherBlockQuantized<block_size=16>(wn5_32, xl4, wf5_2, wn5_2)",
    "y = .GatherBlockQuantized<block_size=16, gather_axis=1, quantize_axis=0>(wm35_3, xl4, wf3_3)",
    "w = DequantizeLinear<axis=0, block_size=16>(wn35_7, wf3_7, wn3_7) y = MatMul(xf2_35, w)",
    "w = DequantizeLinear<axis=0, block_size=32>(wb64_5, wf2_5) y = MatMul(xf2_64, w)",
    """w = DequantizeLinear<axis=1, block_size=16>(wm5_32, wf5_2) e = Gather(w, xl3) t = Transpose(w)
        y = MatMul(e, t)""",
    "w = DequantizeLinear<axis=2, block_size=2>(wn3_1_5, wf3_1_3, wn3_1_3) y = Add(xf3_1_5, w)",
]


def _model_and_feed(body, opset=18):
    rng, arrays = np.random.default_rng(0), {}
    for name, kind, shape in re.findall(r"\b([xw]([fhubilnm])([\d_]+))\b", body):
        values = rng.uniform(0, 1 if kind in "fh" else 3, tuple(map(int, shape.split("_"))))
        arrays[name] = values.astype(_TYPES[kind])
    feed = {name: array for name, array in arrays.items() if name.startswith("x")}
    weights = {name: array for name, array in (_NUMBERS | arrays).items() if re.search(rf"\b{name}\b", body)}
    body = body.replace("= .", "= com.microsoft.")
    model = model_of(
        "() => (float[] y)", body, opset, **{name: weights[name] for name in weights if name not in feed}
    )
    for name, operand in feed.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(operand.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, None))
    return model, feed


MODELS_AND_FEEDS = list(map(_model_and_feed, _BODIES))
BLOCK_MODELS_AND_FEEDS = [_model_and_feed(body, 21) for body in _BLOCK_BODIES]
