"""A model keeps one form of its large weights, and loses none by that."""

import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import oracles
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of
from systems import needs_posix

import fastnorm as fn
from fastnorm.onnx.execution import stages as _stages

A, B, C, TABLE = (normal((384, 384), seed=seed) / 20 for seed in "abct")
FILTERS = normal((96, 64, 3, 3)) / 24
BODY = """
    e = Gather(table, ids)  q = MatMul(e, a)  k = MatMul(e, b)  s = Mul(q, k)  t = MatMul(s, c)
    tied = Transpose(table)  y = MatMul(t, tied)  raw = Neg(c)  z = Conv<strides=[3, 3]>(image, filters)
"""
FEED = {"ids": np.arange(30), "image": normal((1, 64, 9, 9))}


@pytest.fixture(params=[False, True], ids=["one file", "external"])
def path(request, tmp_path):
    signature = "(int64[n] ids, float[1, 64, h, w] image) => (float y, float z, float raw, float q)"
    model = model_of(signature, BODY, a=A, b=B, c=C, table=TABLE, filters=FILTERS)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=request.param, location="weights")
    return tmp_path / "model.onnx"


def expected():
    e = TABLE[:30].astype(float)
    return {
        "y": (e @ A * (e @ B)) @ C @ TABLE.T,
        "z": oracles.conv2d(FEED["image"], FILTERS, stride=3),
        "raw": -C,
        "q": e @ A,
    }


def check(model, *names):
    for found, name in zip(model.run(list(names), FEED), names):
        np.testing.assert_allclose(found, expected()[name], 0, 2e-5 * abs(expected()[name]).max())


def test_weights_that_were_packed_serve_further_plans_and_pickles(path):
    model = fn.onnx.load(path)
    for file in path.parent.iterdir():
        file.write_bytes(b"")
    check(model, "y", "z")
    held = model._engine.graph.weights
    assert all((held[name] == 0).mean() > 0.9 for name in ("a", "b", "c", "filters"))
    assert_same_bits(held["table"], TABLE)
    for loaded in (pickle.loads(pickle.dumps(model)), copy.copy(model), model):
        for names in (["q"], ["raw"], ["z", "y"], ["y", "z"]):
            check(loaded, *names)


def test_a_weight_stays_packed_until_a_further_plan_reads_it(path, monkeypatch):
    model, seen, prepare = fn.onnx.load(path), [], _stages.Stage.__init__
    check(model, "y", "z")
    filters = model._engine.graph.weights["filters"]

    def watched(*arguments):
        seen.append((filters == 0).mean() > 0.9)
        prepare(*arguments)

    monkeypatch.setattr(_stages.Stage, "__init__", watched)
    check(model, "q")
    assert seen == [True]


def test_threads_prepare_beside_those_that_run(path):
    model, calls = fn.onnx.load(path), [["y"], ["z"], ["q"], ["raw"], ["q", "y"], ["z", "raw"]] * 4
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda names: check(model, *names), calls))


def test_half_weights_come_back_as_they_were():
    weight = normal((800, 700), np.dtype(np.float16))
    data = model_of("(float16[n, 800] x) => (float16 y)", "y = MatMul(x, w)", w=weight).SerializeToString()
    model = fn.onnx.load(data)
    model(weight.T[:20])
    assert_same_bits(pickle.loads(pickle.dumps(model))._engine.graph.weights["w"], weight)


def test_a_large_file_that_is_damaged():
    weight = normal((600, 600))
    proto = model_of("(float[n, 600] x) => (float y)", "y = MatMul(x, w)", w=weight)
    data = proto.SerializeToString()
    for damaged in (data[:-1000], data[:-3], b"\xff" * len(data), bytes(len(data)), data[100:]):
        with pytest.raises(ValueError, match="truncated, damaged or not an ONNX model"):
            fn.onnx.load(damaged)
    proto.graph.initializer[0].dims[0] = 601
    with pytest.raises(ValueError, match="'w' does not fit its shape"):
        fn.onnx.load(proto.SerializeToString())


@needs_posix
def test_a_large_file_that_comes_through_a_pipe(tmp_path):
    weight = normal((600, 600))
    data = model_of("(float[n, 600] x) => (float y)", "y = MatMul(x, w)", w=weight).SerializeToString()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data]).start()
    assert_same_bits(fn.onnx.load(pipe, precision="high")(np.eye(600, dtype="f")), weight)


@pytest.mark.parametrize("side", [8, 32, 96])
@pytest.mark.parametrize("kind", ["normal", "odd", "sparse", "not finite"])
def test_weights_come_back_from_their_winograd_form(kind, side):
    weight = normal((211, 150, 3, 3)) / 40
    if kind == "odd":
        weight.reshape(-1)[::53] = np.resize([0, -0.0, 1e-42, 1e-20, 1e-10, -30, 1e-38], 5375)
    if kind == "sparse":
        weight[weight < 0.03] = 0
    if kind == "not finite":
        weight[3, 4, 1] = np.nan, np.inf, 3e38
    signature = f"(float[1, 150, {side}, {side}] x) => (float y, float raw)"
    body = "y = Conv<pads=[1, 1, 1, 1]>(x, w)  raw = Identity(w)"
    model = fn.onnx.load(model_of(signature, body, w=weight).SerializeToString())
    feed = {"x": normal((1, 150, side, side))}
    (y,) = model.run(["y"], feed)
    if kind in ("normal", "odd"):
        assert (model._engine.graph.weights["w"] == 0).mean() > 0.9
    assert_same_bits(pickle.loads(pickle.dumps(model)).run(["y"], feed)[0], y)
    assert model.run(["raw"], feed)[0].tobytes() == weight.tobytes()


@pytest.mark.parametrize("last", ["u = l.f(b)", "u = Identity(b)"])
def test_a_constant_that_calls_of_a_function_share_is_pickled_whole_and_once(last):
    weight, x = normal((256, 256)) / 16, normal((3, 256))
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18, "l" : 1]> g (float[n, 256] x, bool c) => (float[] y) {{
            a = l.f(x) b = l.f(a)
            y = If(c)<then_branch = t () => (float[] u) {{ {last} }},
                else_branch = e () => (float[] v) {{ v = Neg(b) }}>
        }}
        <domain: "l", opset_import: ["" : 18]> f (a) => (b) {{
            w = Constant<value = float[1] {{1}}>() b = MatMul(a, w)
        }}""")
    tensor = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, weight.shape, weight.ravel().tolist())
    proto.functions[0].node[0].attribute[0].t.CopyFrom(tensor)
    model, exact = fn.onnx.load(proto), x.astype(float) @ weight @ weight
    exact = exact @ weight if "l.f" in last else exact
    np.testing.assert_allclose(model(x, np.array(True)), exact, atol=1e-4)
    stored = pickle.dumps(model)
    assert len(stored) < 1.5 * weight.nbytes
    np.testing.assert_allclose(pickle.loads(stored)(x, np.array(True)), exact, atol=1e-4)
