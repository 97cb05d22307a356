"""Weights that a half type holds exactly are kept in it, and give the bits that they give in float32."""

import pickle

import hard_data
import numpy as np
import onnx
import pytest
from arrays import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits
from fresh_data import fresh_normal, fresh_rng
from machines import assert_same_values, each_isa  # noqa: F401
from onnx_files import model_of

import fastnorm as fn
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.launch.matmul import formats
from fastnorm.launch.matmul.narrowing import half_type_of
from fastnorm.launch.matmul.packing import pack_weights
from fastnorm.launch.matmul.products import linear
from fastnorm.onnx.reader import weights as reader

each_half = pytest.mark.parametrize("half", [BFLOAT16, FLOAT16], ids=str)


def trained(shape, half, seed="weight"):
    return (0.05 * fresh_normal(shape, seed=seed)).astype(half).astype(FLOAT32)


def is_taken(half):
    return half == BFLOAT16 or kernels.products[FLOAT32].converts_halves


def product(x, packed, outputs):
    out = NOW.empty((len(x), outputs), FLOAT32)
    linear(NOW, x, packed, None, None, (0, 0.0), out)
    return out


@each_half
@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.usefixtures("each_isa")
def test_the_bits_are_those_of_float32(half, pairs):
    rng = fresh_rng(0)
    for rows in (1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 23, 24, 50, 131, 251):
        depth, outputs = rng.choice([47, 96, 256, 257, 700]), rng.choice([8, 33, 56, 150, 300])
        x, weight = hard_data.in_unlike_units(
            rng, hard_data.inputs(rng, (rows, depth)), trained((outputs, depth), FLOAT32), decades=1
        )
        x[np.abs(x) > 1e30], x[np.abs(x) < 1e-20] = 0, 0
        weight, bias = weight.astype(half).astype(FLOAT32), fresh_normal((outputs,))
        plain = pack_weights(weight, bias, FLOAT32, pairs)
        for source in (weight, np.asfortranarray(weight.astype(half))):
            packed = pack_weights(source, bias, FLOAT32, pairs, half)
            assert 2 * packed.weight.nbytes == plain.weight.nbytes
            assert (packed.pair_scales is None) == (plain.pair_scales is None)
            assert_same_values(
                product(x, packed, outputs), product(x, plain, outputs), (rows, depth, outputs)
            )
            packed.unpacker()(back := np.empty_like(source))
            assert_same_bits(back, source)


@each_half
@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.usefixtures("each_isa", "paired_everywhere")
def test_a_compiled_function(half, rows):
    x, weight = fresh_normal((rows, 300)), trained((300, 130), half)
    for given in (weight, weight.astype(half)):
        compiled = fn.compile(lambda x, given=given: x @ given)
        assert (f"weights in {half}" in compiled.explain(x)) == is_taken(half)
        hard_data.assert_as_right_as_float32(compiled(x), np.matmul, x, weight, slack=2)


@each_half
@pytest.mark.usefixtures("each_isa")
def test_every_value_is_tested(half):
    weight = trained((331, 311), half)
    weight[5, :3] = -0.0, np.inf, 2.0**-24
    assert half_type_of(weight) is (half if is_taken(half) else None)
    for place in (0, 255, 256, 16383, 16384, 50001, weight.size - 1):
        for wider in (np.float32(1 + 2.0**-23), np.float32(1 + 2.0**-11), np.float32(1e-45)):
            changed = weight.copy()
            changed.flat[place] = wider
            assert half_type_of(changed) is half_type_of(changed.T) is None
    weight[-1, -2:] = 1e5, 1 + 2.0**-10  # too large for float16, and too fine for bfloat16
    assert half_type_of(weight) is None


def decoder(table, query, key, extra=""):
    body = f"""rows = Gather(table, tokens) q = MatMul(rows, query) k = Gemm<transB = 1>(rows, key)
        mixed = MatMul(q, query) hidden = Add(mixed, k) head = Transpose(table)
        y = MatMul(hidden, head) {extra}"""
    outputs = "float[] y, float[] z" if extra else "float[] y"
    return model_of(f"(int64[n] tokens) => ({outputs})", body, table=table, query=query, key=key)


def opened(model, folder):
    onnx.save(model, folder / "m.onnx")
    return fn.onnx.load(folder / "m.onnx")


def weight_types(model):
    return {name: weight.dtype for name, weight in model._engine.graph.weights.items()}


@pytest.fixture
def decoder_weights(monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK", 300 << 10)
    return trained((1000, 200), BFLOAT16), trained((200, 200), BFLOAT16), trained((200, 200), FLOAT16)


@pytest.mark.parametrize("tokens", [[999], [3, -1, 0], range(40)])
@pytest.mark.usefixtures("paired_everywhere")
def test_a_file_is_read_in_16_bits(decoder_weights, tokens, tmp_path, monkeypatch):
    tokens, (table, query, key) = np.array(tokens), decoder_weights
    model = opened(decoder(*decoder_weights), tmp_path)
    key_type = FLOAT16 if is_taken(FLOAT16) else FLOAT32
    assert weight_types(model) == {"table": BFLOAT16, "query": BFLOAT16, "key": key_type}
    assert "weights in bfloat16" in model.explain({"tokens": tokens})
    found, rows = model(tokens), table[tokens].astype(float)
    np.testing.assert_allclose(found, (rows @ query @ query + rows @ key.T) @ table.T, atol=1e-6)
    assert_same_bits(pickle.loads(pickle.dumps(model))(tokens), found)
    for module in (formats, reader):
        monkeypatch.setattr(module, "half_type_of", lambda _: None)
    wide = opened(decoder(*decoder_weights), tmp_path)
    assert "weights in" not in wide.explain({"tokens": tokens})
    assert_same_bits(found, wide(tokens))


@pytest.mark.parametrize("place", [0, 123_456, -1])
def test_one_wider_value_keeps_a_weight_in_float32(decoder_weights, place, tmp_path):
    table = decoder_weights[0]
    table.flat[place] = 0.1
    model = opened(decoder(*decoder_weights, "z = Gather(table, tokens)"), tmp_path)
    assert weight_types(model)["table"] == FLOAT32
    assert_same_bits(model.run(["z"], {"tokens": np.arange(1000)})[0], table)


def test_a_weight_that_other_operators_read_is_in_float32(decoder_weights, tmp_path):
    model = opened(decoder(*decoder_weights, "z = Neg(head)"), tmp_path)
    assert weight_types(model)["table"] == FLOAT32
    assert_same_bits(model.run(None, {"tokens": np.arange(2)})[1], -decoder_weights[0].T)


@pytest.mark.parametrize("first", [True, False])
def test_the_branches_of_an_if_read_16_bits(first, tmp_path):
    table, tokens = trained((2000, 200), BFLOAT16), np.array([7, 1999])
    body = """y = If(first) <then_branch = a () => (float[] rows) { rows = Gather(table, tokens) },
        else_branch = b () => (float[] sums) { sums = MatMul(x, table) }>"""
    signature = "(bool first, int64[2] tokens, float[2, 2000] x) => (float[] y)"
    model, x = opened(model_of(signature, body, table=table), tmp_path), fresh_normal((2, 2000))
    assert weight_types(model) == {"table": BFLOAT16}
    found = model(np.array(first), tokens, x)
    assert found.dtype == FLOAT32
    np.testing.assert_allclose(found, table[tokens] if first else x.astype(float) @ table, atol=1e-5)


def test_a_float16_file(tmp_path):
    x, weight = fresh_normal((3, 200), FLOAT16), trained((200, 200), FLOAT16).astype(FLOAT16)
    body = "hidden = MatMul(x, w) positive = Relu(hidden) y = MatMul(positive, w)"
    model = opened(model_of("(float16[3, 200] x) => (float16[] y)", body, w=weight), tmp_path)
    assert model.explain({"x": x}).count("weights in float16") == 2 * is_taken(FLOAT16)
    assert model(x).dtype == FLOAT16
    np.testing.assert_allclose(model(x), np.maximum(x.astype(float) @ weight, 0) @ weight, 1e-3, 1e-5)


def test_merged_layers_of_any_types_give_their_weights_back(tmp_path):
    """`b` is merged twice, so it must outlast the first merge. `c` is dropped before the last."""
    kinds = {"a": BFLOAT16, "b": BFLOAT16, "c": FLOAT16, "d": FLOAT32, "e": BFLOAT16}
    weights, x = (
        {name: trained((300, 300), kind, name) for name, kind in kinds.items()},
        fresh_normal((2, 300)),
    )
    body = """xa = MatMul(x, a) xb = MatMul(x, b) xc = MatMul(x, c) first = Concat<axis = 0>(xa, xb, xc)
        fd = MatMul(first, d) fe = MatMul(first, e) z = Concat<axis = 0>(fd, fe)
        zb = MatMul(z, b) ze = MatMul(z, e) y = Concat<axis = 0>(zb, ze)"""
    model = opened(model_of("(float[2, 300] x) => (float[] y, float[] z)", body, **weights), tmp_path)

    def layer(rows, names):
        return np.concatenate([rows @ weights[name].astype(float) for name in names])

    z = layer(layer(x, "abc"), "de")
    assert model.explain({"x": x}).count("linear") == 3
    np.testing.assert_allclose(model.run(["y"], {"x": x})[0], layer(z, "be"), atol=1e-5)
    np.testing.assert_allclose(model.run(["z"], {"x": x})[0], z, atol=1e-5)
    for name, weight in model._engine.whole_graph().weights.items():
        assert_same_bits(weight.astype(FLOAT32), weights[name])
