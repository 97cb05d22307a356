"""Weights of 4 and 8 bits in blocks, against float64 arithmetic, on every instruction set."""

import pickle

import numpy as np
import onnx
import pytest
from arrays import assert_same_bits, assert_within
from fresh_data import fresh_normal, fresh_rng
from hard_data import exact_in_bytes
from machines import each_integer_isa, int16_on_any_cpu  # noqa: F401
from ml_dtypes import bfloat16, iinfo, int4, uint4
from onnx_files import model_of
from plans import steps

import fastnorm as fn

pytestmark = pytest.mark.usefixtures("each_integer_isa", "int16_on_any_cpu")
TYPES = [int4, uint4, np.int8, np.uint8]


def loaded(inputs, body, output="float", **weights):
    return fn.onnx.load(model_of(f"({inputs}) => ({output} y)", body, 21, **weights).SerializeToString())


def packed(fields, bits):
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % (8 // bits))])
    return (fields.reshape(len(fields), -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def in_bytes(columns, depth, block, bits, has_zeros, scale_type="f"):
    """Return the weights of ONNX Runtime's operators, and the matrix that they stand for."""
    rng, blocks = fresh_rng(depth), -(-depth // block)
    codes, zeros = (rng.integers(2**bits, size=(columns, count)) for count in (blocks * block, blocks))
    scales = fresh_normal((columns, blocks)).astype(scale_type).astype("f")
    weights = {"w": packed(codes, bits), "s": scales} | ({"z": packed(zeros, bits)} if has_zeros else {})
    levels = codes - (zeros.repeat(block, 1) if has_zeros else 2 ** (bits - 1))
    return weights, (levels * scales.astype(float).repeat(block, 1))[:, :depth]


def layer(columns, depth, block, bits, level, has_zeros=False, scale_type="f"):
    weights, matrix = in_bytes(columns, depth, block, bits, has_zeros, scale_type)
    options = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    body = f"y = com.microsoft.MatMulNBits<{options}>(x, {', '.join(weights)})"
    return loaded(f"float[n, {depth}] x", body, **weights), matrix


def in_tensors(shape, axis, block, dtype, has_zeros):
    """Return the inputs of a blocked DequantizeLinear, and its result."""
    rng, info = fresh_rng(0), iinfo(dtype)
    grid = [-(-length // block) if at == axis else length for at, length in enumerate(shape)]
    codes, zeros = (rng.integers(int(info.min), int(info.max) + 1, size) for size in (shape, grid))
    weights = {"w": codes.astype(dtype), "s": fresh_normal(tuple(grid))}
    weights |= {"z": zeros.astype(dtype)} if has_zeros else {}
    place = np.arange(shape[axis]) // block
    return weights, (codes - has_zeros * zeros.take(place, axis)) * weights["s"].astype(float).take(
        place, axis
    )


def assert_product(found, x, matrix, rounds=False):
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(matrix, axis=0))
    assert_within(found, x @ matrix, 2e-5 * norms if rounds else 1e-6 * (abs(x) @ abs(matrix)))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("depth", "block"), [(100, 16), (203, 32), (1096, 128)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_eight_bit_weights(depth, block, has_zeros, level):
    model, matrix = layer(275, depth, block, 8, level, has_zeros)
    rounds = level == 4 and block > 16
    for rows in (1, 2, 3, 4, 5, 9, 251):
        assert_product(model(x := fresh_normal((rows, depth))), x, matrix.T, rounds)
    text = model.explain({"x": x})
    assert steps(text) == ["nibble_product"] and ("int16" in text) == rounds
    assert_same_bits(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("scale_type", [np.float16, bfloat16])
def test_scales_that_a_half_type_holds(scale_type, level):
    model, matrix = layer(1101, 512, 32, 4, level, scale_type=scale_type)
    for rows in (1, 7):
        assert_product(model(x := exact_in_bytes(fresh_normal((rows, 512)))), x, matrix.T, level == 4)


def test_a_layer_of_float16():
    weights, matrix = in_bytes(20, 64, 32, 4, False, np.float16)
    body = "y = com.microsoft.MatMulNBits<K=64, N=20, bits=4, block_size=32>(x, w, s)"
    model = loaded("float16[n, 64] x", body, "float16", w=weights["w"], s=weights["s"].astype(np.float16))
    x = fresh_normal((3, 64)).astype(np.float16)
    np.testing.assert_allclose(found := model(x), x @ matrix.T, 1e-3, 1e-3)
    assert found.dtype == np.float16 and "nibble_product" in model.explain({"x": x})


@pytest.mark.parametrize("scale_type", ["f", bfloat16])
def test_scales_are_held_once_and_outlast_packing(scale_type):
    model, matrix = layer(4099, 512, 32, 4, 0, scale_type=scale_type)
    assert_product(model(x := fresh_normal((2, 512))), x, matrix.T)
    assert len(model._engine.shelf._dropped) == 2
    assert_same_bits(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_rounded_row_does_not_depend_on_its_batch(bits):
    model, matrix = layer(70, 1100, 64, bits, 4, True)
    x = fresh_normal((11, 1100))
    x[0, ::97] *= 1e3
    x[1], x[2], x[3], x[4] = 0, x[2] * 1e-25, x[3] * 1e30, 7
    x = exact_in_bytes(x) if bits == 4 else x
    x[5, 1099], x[6, 40] = np.nan, -np.inf
    whole = model(x)
    assert np.isnan(whole[5:7]).all()
    assert_product(whole[:5], x[:5].astype(float), matrix.T, True)
    for count in (1, 2, 3, 4):
        parts = [model(x[first : first + count]) for first in range(0, len(x), count)]
        np.testing.assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_gather_from_bytes(bits, has_zeros):
    weights, table = in_bytes(50, 96, 32, bits, has_zeros)
    body = f"y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(w, i, s{', z' * has_zeros})"
    model = loaded("int64[n, m] i", body, **weights)
    for indices in (np.array([[3, -1, 3], [0, 49, -50]]), np.array([[7]]), np.zeros((2, 0), np.int64)):
        np.testing.assert_array_equal(model(indices), table[indices].astype("f"))
    with pytest.raises((IndexError, ValueError), match="50"):
        model(np.array([[50]]))


def test_a_table_that_the_output_layer_shares():
    weights, table = in_bytes(2100, 128, 32, 4, False)
    body = """t = Reshape(w, shape)
        e = com.microsoft.GatherBlockQuantized<block_size=32>(t, i, s)
        y = com.microsoft.MatMulNBits<K=128, N=2100, bits=4, block_size=32>(e, w, s)"""
    model = loaded("int64[n] i", body, w=weights["w"].reshape(-1, 4, 16), s=weights["s"], shape=[2100, 64])
    for indices in (np.arange(0, 2100, 99), np.array([2099])):
        # A row meets itself, in 128 terms of one sign, whose roundings need not cancel.
        bound = 128 * 2.0**-24 * (abs(table[indices]) @ abs(table.T))
        assert_within(model(indices), table[indices] @ table.T, bound)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("shape", [(96, 40), (75, 33), (301, 1101)])
def test_dequantized_blocks_stay_narrow_before_a_product(dtype, has_zeros, shape):
    weights, matrix = in_tensors(shape, 0, 32, dtype, has_zeros)
    body = f"m = DequantizeLinear<axis=0, block_size=32>({', '.join(weights)})  y = MatMul(x, m)"
    model = loaded(f"float[n, {shape[0]}] x", body, **weights)
    assert_product(model(x := fresh_normal((3, shape[0]))), x, matrix)
    assert steps(model.explain({"x": x})) == ["nibble_product"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
def test_a_dequantized_table_stays_narrow(dtype, has_zeros, is_external, tmp_path):
    weights, table = in_tensors((3001, 96), 1, 32, dtype, has_zeros)
    body = f"""m = DequantizeLinear<block_size=32>({", ".join(weights)})
        e = Gather(m, i)  t = Transpose(m)  y = MatMul(e, t)"""
    proto, indices = model_of("(int64[n] i) => (float y)", body, 21, **weights), np.array([5, -1, 0])
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=is_external)
    model = fn.onnx.load(path)
    assert_product(model(indices), table[indices], table.T)
    assert steps(model.explain({"i": indices}))[-1] == "nibble_product"
    stored = pickle.dumps(model)
    assert len(stored) < table.size * (iinfo(dtype).bits + 2) / 8
    assert_same_bits(pickle.loads(stored)(indices), model(indices))


@pytest.mark.parametrize("dtype", [int4, uint4])
@pytest.mark.parametrize(
    ("gathered", "quantized", "shape"), [(0, 1, (9, 32)), (0, 1, (9, 35)), (1, 0, (35, 9))]
)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_gather_from_four_bit_tensors(dtype, gathered, quantized, shape, has_zeros):
    weights, table = in_tensors(shape, quantized, 16, dtype, has_zeros)
    options, indices = (
        f"block_size=16, gather_axis={gathered}, quantize_axis={quantized}",
        np.array([8, 0, -2]),
    )
    body = f"y = com.microsoft.GatherBlockQuantized<{options}>(w, i, s{', z' * has_zeros})"
    found = loaded("int64[n] i", body, **weights)(indices)
    np.testing.assert_array_equal(found, table.take(indices, gathered).astype("f"))


def test_the_branches_of_an_if_read_narrow_weights():
    weights, matrix = in_tensors((64, 20), 0, 32, int4, True)
    body = """m = DequantizeLinear<axis=0, block_size=32>(w, s, z)
        y = If(c) <then_branch = yes () => (float a) { a = MatMul(x, m) },
                   else_branch = no () => (float b) {
                       own = DequantizeLinear<axis=0, block_size=32>(w, s, z)
                       p = MatMul(x, own)  b = Neg(p) }>"""
    model, x = loaded("float[2, 64] x, bool c", body, **weights), fresh_normal((2, 64))
    assert_product(model(x, np.array(True)), x, matrix)
    assert_product(model(x, np.array(False)), -x, matrix)
    assert "nibble_product" in model.explain({"x": x, "c": np.array(True)})


def test_other_four_bit_weights_are_widened_or_refused():
    weights = {"w": np.array([-8, 7, -1], int4), "s": np.float32(2), "z": np.array(-3, int4)}
    model = loaded("float[3] x", "d = DequantizeLinear(w, s, z)  y = Add(x, d)", **weights)
    assert model(np.ones(3, "f")).tolist() == [-9, 21, 5]
    for body in ("q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)", "y = Identity(w)"):
        with pytest.raises(ValueError, match=r"not supported.*INT4"):
            loaded("float[3] x", body, **weights)


def test_four_bit_data_that_is_cut_short_is_refused():
    weights, _ = in_tensors((64, 20), 0, 32, int4, False)
    body = "m = DequantizeLinear<axis=0, block_size=32>(w, s)  y = MatMul(x, m)"
    proto = model_of("(float[2, 64] x) => (float y)", body, 21, **weights)
    proto.graph.initializer[0].raw_data = proto.graph.initializer[0].raw_data[:-1]
    with pytest.raises(ValueError, match="the data of 'w' does not fit its shape"):
        fn.onnx.load(proto.SerializeToString())


@pytest.mark.parametrize("dtype", [int4, np.uint8])
@pytest.mark.parametrize("block", [16, 64, 2**40])
def test_a_block_size_that_does_not_fit_the_scales_is_refused(dtype, block):
    weights, _ = in_tensors((64, 20), 0, 32, dtype, False)
    body = f"m = DequantizeLinear<axis=0, block_size={block}>(w, s)  y = MatMul(x, m)"
    with pytest.raises(ValueError, match=rf"blocks of {block} need scales .* not \(2, 20\)"):
        loaded("float[2, 64] x", body, **weights)(fresh_normal((2, 64)))


@pytest.mark.parametrize(
    ("name", "wrong", "words"),
    [
        ("w", np.ones((3, 2, 32), "u1"), r"B must have shape \(3, 2, 16\)"),
        ("s", np.ones(3, "f"), r"scales must have shape \(3, 2\)"),
        ("z", np.ones((3, 2), "u1"), r"zero_points must have shape \(3, 1\)"),
        ("z", np.ones(3, "f"), r"zero_points must have shape \(3, 2\)"),
        ("g", np.zeros(1, "i4"), "g_idx must have 64 values"),
        ("g", np.zeros(64, bool), "indices must be integers"),
        ("b", np.ones(1, "f"), r"bias must have shape \(3,\)"),
    ],
)
def test_an_input_that_does_not_fit_the_blocks_is_named(name, wrong, words):
    weights = in_bytes(3, 64, 32, 4, True)[0] | {"g": np.zeros(64, "i4"), "b": np.ones(3, "f"), name: wrong}
    body = "y = com.microsoft.MatMulNBits<K=64, N=3, block_size=32>(x, w, s, z, g, b)"
    with pytest.raises(ValueError, match=words):
        loaded("float[2, 64] x", body, **weights)(fresh_normal((2, 64)))
