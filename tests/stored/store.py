"""Stores what a release pickles, and its signatures. A stored folder is never changed.

With that release installed: PYTHONPATH=tests/support python tests/stored/store.py FOLDER
"""

import gzip
import json
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import signatures
import stored_code
from arrays import normal
from layers import LAYERS
from onnx_files import model_of

import fastnorm as fn

X = normal((1, 4, 3, 3))


def calls(*cases):
    """Each callable before its first call and after it, with its arguments and its result."""
    return [
        (pickle.dumps(function), arguments, function(*arguments), pickle.dumps(function))
        for function, *arguments in cases
    ]


def layer(name, arguments, options, shape):
    made, x = getattr(fn.nn, name)(*arguments, **options), normal(shape)
    x = x[:2, :, :4, :4] if x.ndim == 4 and "Norm2d" in name else x[:1] if x.ndim == 4 else x
    made.load_state_dict({key: normal(one.shape, seed=key) for key, one in made.named_parameters()}, False)
    made(x := np.sign(x))  # moves the running statistics; signs compress well
    return made.eval(), x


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
    arrays = [X.astype(one) for one in ("f2", ml_dtypes.bfloat16, "f4", "f8", "i8", "u1", "?")]
    arrays += [X[:, ::-2].T, X[:0], np.array(X[0, 0, 0, 0])]
    return {
        "layers": calls(*(layer(*one) for one in LAYERS)),
        "networks": calls(
            (block, X), (stored_code.CompiledBlock(), X), (sequence, X), (sequence[1:], X), (block.forward, X)
        ),
        "prepared": calls((conv, X), (strided, normal((1, 5, 4, 2)))),
        "models": calls(*models()),
        "compiled": calls(
            (stored_code.decorated, X),
            *((fn.compile(one), X) for one in (stored_code.plain, block, block.forward, conv, fn.layer_norm)),
            (fn.compile(stored_code.plain, exact=True), X),
        ),
        "exact": (fn.compile(stored_code.plain, exact=True), fn.compile(exact=True)),
        "tensors": [(fn.Tensor(one), one, False) for one in arrays]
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
            for module in (fn, fn.nn, fn.onnx)
            for name in module.__all__
            if name != "nn"
        },
    }


if __name__ == "__main__":
    np.random.seed(0)
    (folder := Path(sys.argv[1])).mkdir()
    for name, sample in samples().items():
        (folder / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(sample), mtime=0))
    listed = signatures.functions() | signatures.commands()
    lines = (f"{json.dumps(name)}: {json.dumps(one)}" for name, one in listed.items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
