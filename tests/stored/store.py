"""Stores what a release pickles, and its signatures. A stored folder is never changed.

With that release installed: PYTHONPATH=tests/support python tests/stored/store.py FOLDER
"""

import contextlib
import copy
import gzip
import json
import pickle
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import signatures
import stored_code
from arrays import normal
from layers import LAYERS
from onnx_files import model_of
from small_models import BLOCK_MODELS_AND_FEEDS

import fastnorm as fn

X = normal((1, 4, 3, 3))


def calls(*cases):
    """Each callable before its first call and after it, with its arguments and its result."""
    return [
        (pickle.dumps(function), arguments, function(*arguments), pickle.dumps(function))
        for function, *arguments in cases
    ]


def seeded(module):
    module.load_state_dict(
        {key: normal(parameter.shape, seed=key) for key, parameter in module.named_parameters()}, False
    )
    return module


def layer(name, arguments, options, shape):
    made, x = getattr(fn.nn, name)(*arguments, **options), normal(shape)
    if x.ndim == 4 and "3d" not in name:
        x = x[:2, :, :4, :4] if "Norm2d" in name else x[:1]
    seeded(made)(x := np.sign(x))  # moves the running statistics; signs compress well
    return made.eval(), x


def attentions():
    """One has a single projection for its three inputs. The other has one for each, and every option."""
    x, padding = normal((2, 3, 4)), np.array([[False, False, True], [False, True, True]])
    options = {"add_bias_kv": True, "add_zero_attn": True, "kdim": 3, "vdim": 2, "batch_first": True}
    yield seeded(fn.nn.MultiheadAttention(4, 2)), x, x, x
    separate = seeded(fn.nn.MultiheadAttention(4, 2, dropout=0.5, bias=False, **options))
    yield separate.eval(), x, normal((2, 3, 3)), normal((2, 3, 2)), padding


def model(signature, body, **weights):
    return fn.onnx.load(model_of(signature, body, **weights).SerializeToString(), memory_limit=1 << 24)


def models():
    choice = """y = If<then_branch = a () => (float[] p) {
            k = Constant<value = float[1] {2}>() p = Mul(x, k) },
        else_branch = b () => (float[] q) { q = Add(x, w) }>(c)"""
    network = """a = Conv<pads=[1,1,1,1]>(x, w) b = Erf(a) c = Resize<mode="linear">(b, "", s)
        d = Cast<to=10>(c) y = Softmax<axis=1>(d)"""
    lstm = 'y, h = LSTM<hidden_size=2, direction="bidirectional">(x, w, r)'
    for condition in (True, False):
        yield (
            model("(float[3] x, bool c) => (float[] y)", choice, w=normal(3)),
            X[0, 0, 0],
            np.array(condition),
        )
    yield (
        model(
            "(float[n,4,h,w] x) => (float16[] y)", network, w=normal((2, 4, 3, 3)), s=np.float32([1, 1, 2, 2])
        ),
        X,
    )
    yield (
        model("(float[t,1,3] x) => (float[] y, float[] h)", lstm, w=normal((2, 8, 3)), r=normal((2, 8, 2))),
        normal((4, 1, 3)),
    )
    yield model("(float[] x, int64[2] s) => (float[] y)", "y = Reshape(x, s)"), X, np.array([6, 6])


def nested_models():
    """Bodies, local functions and integers, each of which the reader keeps in a form of its own."""
    appends = """e = SequenceEmpty() z, s = Loop<body = b (int64 i, bool c, float[3] a, seq(float[3]) t) =>
        (bool d, float[3] n, seq(float[3]) u) { d = Identity(c) n = Add(a, w) u = SequenceInsert(t, n) }
        >(m, "", x, e) y = ConcatFromSequence<axis=0, new_axis=1>(s)"""
    scan = """z, y = Scan<num_scan_inputs=1, body = b (float[3] a, float[3] r) => (float[3] n, float[3] o) {
        n = Add(a, r) o = Mul(n, w) }>(w, x)"""
    function = """<ir_version: 10, opset_import: ["" : 18, "f" : 1]> g (float[1,4,3,3] x) => (float[] y) {
        a = f.Soft<slope=2.0>(x) y = Softmax(a) }
        <domain: "f", opset_import: ["" : 11]> Soft <slope> (a) => (c) {
        b = LeakyRelu<alpha: float = @slope>(a) c = Softmax(b) }"""
    quantized = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(w, s)
        c = MatMul(a, b) y = com.microsoft.Gelu(c)"""
    w, levels = normal(3), np.arange(-3, 3, dtype=np.int8).reshape(3, 2)
    yield model("(float[3] x, int64 m) => (float[] y, float[] z)", appends, w=w), X[0, 0, 0], np.array(3)
    yield model("(float[t,3] x) => (float[] y, float[] z)", scan, w=w), X[0, 0]
    yield fn.onnx.load(onnx.parser.parse_model(function)), X
    yield (
        model("(float[3,3] x) => (float[] y)", quantized, s=np.float32(0.25), z=np.uint8(9), w=levels),
        X[0, 0],
    )


def block_models(rounding):
    """The models with weights in blocks that round their inputs, at accuracy_level 4, or else the others."""
    for proto, feed in copy.deepcopy(BLOCK_MODELS_AND_FEEDS):
        attributes = {(field.name, field.i) for node in proto.graph.node for field in node.attribute}
        if (("accuracy_level", 4) in attributes) != rounding:
            continue
        # Their levels are below 3, which would leave the signs and the upper bits untested.
        for weight in proto.graph.initializer:
            levels = onnx.numpy_helper.to_array(weight)
            if levels.itemsize == 1:
                limits = ml_dtypes.iinfo(levels.dtype)
                levels = np.random.randint(limits.min, limits.max + 1, levels.shape).astype(levels.dtype)
                weight.CopyFrom(onnx.numpy_helper.from_array(levels, weight.name))
        yield fn.onnx.load(proto), *feed.values()


def narrow_models():
    """Their weights are just many enough to be kept in 16 bits. They repeat, so that they compress well."""
    signature = "(float[1,128] x, int64[2] i) => (float[] y, float[] z)"
    for dtype in (np.float16, ml_dtypes.bfloat16):
        w = np.resize(normal(13).astype(dtype).astype(np.float32), (128, 128))
        yield (
            model(signature, "y = MatMul(x, w) z = Gather(t, i)", w=w, t=-w),
            np.sign(normal((1, 128))),
            np.array([127, 1]),
        )


def at_int8():
    weight = normal((2, 4, 1, 1))
    proto = model_of("(float[n,4,h,w] x) => (float[] y)", "y = Conv(x, k)", k=weight)
    yield fn.compile(seeded(fn.nn.Linear(3, 2)), precision="int8"), X
    yield fn.compile(precision="int8")(stored_code.plain), X
    yield fn.onnx.load(proto, precision="int8"), X
    yield fn.onnx.InferenceSession(proto, precision="int8"), X
    yield fn.PreparedConv2d(weight, precision="int8"), X


def file_sessions():
    """Sessions whose files are gone: of a path, of one with external weights, and of a folder of weights.

    A session keeps its path as it was given, so a relative one stores nothing of where it was made.
    """
    proto = model_of("(float[3] x) => (float[3] y)", "y = Mul(x, w)", w=normal(3))
    options = fn.onnx.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        onnx.save(proto, "whole.onnx")
        onnx.save(proto, "split.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        sessions = (
            fn.onnx.InferenceSession("whole.onnx"),
            fn.onnx.InferenceSession(Path("split.onnx")),
            fn.onnx.InferenceSession(source := Path("split.onnx").read_bytes(), options),
        )
        sample = (
            calls(*((made, X[0, 0, 0]) for made in sessions)),
            source,
            options,
            Path("weights").read_bytes(),
        )
    assert Path(folder).name.encode() not in pickle.dumps(sample)
    return sample


def session():
    proto = model_of("(float[n,3] x, float[3] w) => (float[n,3] y)", "y = Mul(x, w)", w=normal(3))
    onnx.helper.set_model_props(proto, {"labels": "cat dog"})
    options = fn.onnx.SessionOptions(intra_op_num_threads=1)
    options.add_initializer("w", np.float32([1, 2, 3]))
    options.add_free_dimension_override_by_name("n", 3)
    options.add_session_config_entry("session.use_env_allocators", "1")
    return proto.SerializeToString(), options, fn.onnx.InferenceSession(proto, options, precision="high")


def trainings():
    """Each a network and its optimizer in mid-training, their state dicts, and the weights a step later."""

    def step(network, optimizer):
        optimizer.zero_grad()
        fn.nn.CrossEntropyLoss()(network(fn.Tensor(np.array([0, 2, 1]))), [1, 0, 1]).backward()
        optimizer.step()

    for kind, options in (("SGD", {"momentum": 0.9}), ("Adam", {"amsgrad": True}), ("AdamW", {})):
        network = fn.nn.Sequential(fn.nn.Embedding(3, 4), fn.nn.Linear(4, 2))
        optimizer = getattr(fn.optim, kind)(network.parameters(), lr=0.1, **options)
        step(network, optimizer)
        stored = (
            pickle.dumps((network, optimizer)),
            pickle.dumps((network.state_dict(), optimizer.state_dict())),
        )
        step(network, optimizer)
        yield kind, *stored, network.state_dict()


def samples():
    conv = fn.PreparedConv2d(normal((2, 4, 3, 3)), normal(2), padding="same", algorithm="winograd")
    strided = fn.PreparedConv2d(
        normal((2, 1, 2, 1)),
        stride=(2, 1),
        dilation=2,
        channel_axis=-1,
        activation="leaky_relu",
        negative_slope=0.3,
        groups=2,
    )
    block, marked = stored_code.Block(), fn.Tensor(X, requires_grad=True)
    sequence = fn.nn.Sequential(fn.nn.BatchNorm2d(4), fn.nn.ReLU(), fn.nn.Linear(3, 2))
    (marked * marked).sum().backward()
    arrays = [X.astype(dtype) for dtype in ("f2", ml_dtypes.bfloat16, "f4", "f8", "i8", "u1", "?")]
    arrays += [X[:, ::-2].T, X[:0], np.array(X[0, 0, 0, 0])]
    return {
        "layers": calls(*(layer(*recipe) for recipe in LAYERS)),
        "networks": calls(
            (block, X), (stored_code.CompiledBlock(), X), (sequence, X), (sequence[1:], X), (block.forward, X)
        ),
        "prepared": calls((conv, X), (strided, normal((1, 5, 4, 2)))),
        "models": calls(*models(), *nested_models(), *block_models(rounding=False), *narrow_models()),
        "rounding_models": calls(*block_models(rounding=True)),
        "int8": calls(*at_int8()),
        "attentions": calls(*attentions()),
        "file_sessions": file_sessions(),
        "session": session(),
        "trainings": list(trainings()),
        "losses": calls(
            (fn.nn.CrossEntropyLoss(np.float32([1, 2, 3]), label_smoothing=0.1), X[0, 0], [0, 2, 1]),
            (fn.nn.MSELoss(reduction="sum"), X, X * 2),
            (fn.nn.L1Loss(reduction="sum"), X, X * 2),
            (fn.nn.BCELoss(), 1 / (1 + X * X), (X > 0).astype(np.float32)),
            (fn.nn.BCEWithLogitsLoss(reduction="none"), X, (X > 0).astype(np.float32)),
        ),
        "compiled": calls(
            (stored_code.decorated, X),
            *(
                (fn.compile(function), X)
                for function in (stored_code.plain, block, block.forward, conv, fn.layer_norm)
            ),
            (fn.compile(stored_code.plain, exact=True), X),
            (fn.compile(conv, precision="fast"), X),
        ),
        "exact": (fn.compile(stored_code.plain, exact=True), fn.compile(exact=True)),
        "tensors": [(fn.Tensor(array), array, False) for array in arrays]
        + [(marked, X, True), (marked * 1, X, True)],
        "results": (
            X,
            fn.batch_norm_train(X),
            fn.batch_norm_train(fn.Tensor(X)),
            fn.nn.Linear(2, 2).load_state_dict({"bias": np.ones(2), "extra": np.ones(1)}, strict=False),
        ),
        "state": (sequence.eval().state_dict(), X, sequence(X)),
        "names": {
            f"{module.__name__}:{name}": getattr(module, name)
            for module in (fn, fn.nn, fn.nn.utils, fn.optim, fn.onnx)
            for name in module.__all__
            if name not in ("nn", "optim")
        },
    }


if __name__ == "__main__":
    np.random.seed(0)
    (folder := Path(sys.argv[1])).mkdir()
    for name, sample in samples().items():
        (folder / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(sample), mtime=0))
    listed = signatures.functions() | signatures.commands()
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in listed.items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
