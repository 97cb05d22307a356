"""Quantized operators against int64 and float64 arithmetic, on every instruction set."""

import itertools
import pickle

import numpy as np
import pytest
from arrays import FLOAT32, assert_same_bits, assert_within
from fresh_data import fresh_normal, fresh_rng
from hard_data import exact_in_bytes
from machines import each_integer_isa, int16_on_any_cpu  # noqa: F401
from onnx_files import model_of
from oracles import conv2d
from plans import steps

import fastnorm as fn
from fastnorm.executor import kernels
from fastnorm.launch.matmul.nibbles import takes_byte_rows

pytestmark = pytest.mark.usefixtures("each_integer_isa", "int16_on_any_cpu")
PAIRS = list(itertools.product(["uint8", "int8"], repeat=2))


def integers(shape, dtype, seed=0):
    """Half of them are at the ends of the range, where vpmaddubsw would saturate."""
    rng, info = fresh_rng(seed), np.iinfo(dtype)
    ends, others = rng.choice([info.min, info.max], shape), rng.integers(info.min, info.max, shape)
    return np.where(rng.random(shape) < 0.5, ends, others).astype(dtype)


def zero_points(dtype):
    """With the first, AVX2 multiplies bytes and mends the sums. With the second it widens them."""
    return np.array(np.iinfo(dtype).min + 3, dtype), np.array(np.iinfo(dtype).max - 20, dtype)


def loaded(inputs, output, body, precision="default", **weights):
    model = model_of(f"({inputs}) => ({output} y)", body, 21, **weights)
    return fn.onnx.load(model.SerializeToString(), precision=precision)


def levels(floats, zero):
    return (np.rint(floats) + int(zero)).clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)


def assert_levels(found, exact):
    """Float32 may round a value at half a level the other way."""
    assert_within(found, exact, 1)
    assert (found != exact).mean() < 0.01 and len(np.unique(found)) > 20


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 17), (64, 100), (301, 65), (4099, 33)])
def test_matrix_sums_are_exact(left, right, depth, columns):
    weight = integers((depth, columns), right)
    all_zeros = np.zeros((), right), np.array(128).astype(right), integers((columns,), right, 3)
    for x_zero, zeros in itertools.product(zero_points(left), all_zeros):
        body = "y = MatMulInteger(x, w, a, b)"
        constant = loaded(f"{left}[n, m, {depth}] x", "int32", body, w=weight, a=x_zero, b=zeros)
        given = loaded(f"{left}[n, m, k] x, {right}[k, c] w", "int32", body, a=x_zero, b=zeros)
        for rows in ((1, 1), (2, 5), (1, 130), (3, 0)):
            x = integers((*rows, depth), left, 1)
            exact = (x.astype(int) - x_zero) @ (weight.astype(int) - zeros)
            assert_same_bits(constant(x), exact.astype(np.int32))
        assert_same_bits(given(x := integers((2, 5, depth), left), weight), constant(x))


@pytest.mark.parametrize("weights", [(64, 64), (-64, -64), (64, 65), (-65, -64), (127, 127), (-128, -128)])
@pytest.mark.parametrize("zero", zero_points("uint8"))
def test_neighbours_at_the_edge_of_saturating(weights, zero):
    weight, x = np.zeros((68, 200), np.int8), np.zeros((300, 68), np.uint8)
    weight[66:, -1] = weights
    x[::60, 66:] = (128, 128), (128, 129), (255, 1), (255, 2), (255, 255)
    model = loaded("uint8[n, 68] x", "int32", "y = MatMulInteger(x, w, a)", w=weight, a=zero)
    assert_same_bits(model(x), ((x.astype(int) - zero) @ weight).astype(np.int32))


@pytest.mark.parametrize("share", [0.02, 0.2])
def test_a_convolution_with_a_few_high_bytes(share):
    weight, x = integers((70, 22, 3, 3), "int8"), integers((2, 22, 9, 14), "uint8")
    x[fresh_rng(1).random(x.shape) > share**0.5] = 0
    model = loaded("uint8[2, 22, 9, 14] x", "int32", "y = ConvInteger<pads=[1, 1, 1, 1]>(x, w)", w=weight)
    assert_same_bits(model(x), conv2d(x.astype(float), weight, None, padding=1).astype(np.int32))


@pytest.mark.parametrize("share", [0, 0.01, 0.05, 0.5])
@pytest.mark.parametrize("level", [15, 17, 31, 33])
@pytest.mark.parametrize(("size", "width"), [(1, 41), (3, 13), (3, 1)])
def test_runs_at_the_edge_of_overflowing_int16(size, width, level, share):
    """Against weights of -128, runs of 8 words hold bytes of 16, and runs of 4 words hold those of 32."""
    weight, x = integers((80, 64, size, size), "int8"), np.full((1, 64, 13, width), level - 1, np.uint8)
    weight[3], weight[70] = -128, 127
    rng = fresh_rng(level)
    is_high = (rng.random((1, 4, 13, width)) < share).repeat(16, 1)
    x[is_high] = rng.choice([level + 1, 2 * level, 255], x.shape)[is_high]
    body = f"y = ConvInteger<pads={[size // 2] * 4}>(x, w)"
    model = loaded(f"uint8{list(x.shape)} x", "int32", body, w=weight)
    assert_same_bits(model(x), conv2d(x.astype(float), weight, None, padding=size // 2).astype(np.int32))


def assert_tiled(model, x):
    module = kernels.integers[FLOAT32]
    assert ("F(2,3)" in model.explain({"x": x})) == (module.byte_dot_saturates or not module.has_byte_dot)


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(("channels", "outputs", "padding"), [(32, 192, 1), (43, 64, 0), (512, 64, 2)])
def test_winograd_sums_are_exact(left, right, channels, outputs, padding):
    """Constant extremes give the largest sums."""
    weight, zero = integers((outputs, channels, 3, 3), right), np.array(np.iinfo(left).min, left)
    weight_zero = np.array(np.iinfo(right).max if channels == 512 else 0, right)
    weight[0] = np.iinfo(right).min
    body = f"y = ConvInteger<pads={[padding] * 4}>(x, w, a, b)"
    model = loaded(f"{left}[n, {channels}, h, v] x", "int32", body, w=weight, a=zero, b=weight_zero)
    for threads, (batch, height, width) in enumerate([(2, 13, 14), (1, 3, 3), (3, 4, 7), (1, 3, 67)], 1):
        fn.set_num_threads(threads)
        x = integers((batch, channels, height, width), left, 1)
        x[0, :, :4, :4] = np.iinfo(left).max
        exact = conv2d(x.astype(float) - zero, weight.astype(float) - weight_zero, None, padding=padding)
        assert_same_bits(model(x), exact.astype(np.int32))
    assert_tiled(model, x)


@pytest.mark.parametrize("output", ["float", "uint8"])
def test_winograd_with_a_residual_and_what_follows_it(output):
    x, weight = integers((2, 64, 13, 15), "uint8"), integers((64, 64, 3, 3), "int8")
    numbers = {"s": np.float32(0.02), "t": np.float32(1e-4), "z": np.uint8(120), "o": np.float32(0.03)}
    body = """a = DequantizeLinear(x, s, z)  f = DequantizeLinear(w, t)  c = Conv<pads=[1, 1, 1, 1]>(a, f)
        r = Add(c, a)  """ + ("y = Tanh(r)" if output == "float" else "y = QuantizeLinear(r, o, z)")
    model, floats = loaded("uint8[2, 64, 13, 15] x", output, body, w=weight, **numbers), (x - 120.0) * 0.02
    exact = conv2d(floats, weight * 1e-4, None, padding=1) + floats
    if output == "float":
        assert_within(model(x), np.tanh(exact), 1e-5)
    else:
        assert_levels(model(x), levels(exact / 0.03, numbers["z"]))
    assert_tiled(model, x)


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(
    ("channels", "size", "stride", "dilation", "groups"),
    [
        (3, 7, 2, 1, 1),
        (5, 3, 1, 2, 1),
        (18, 3, 1, 1, 1),
        (64, 1, 2, 1, 1),
        (40, 3, 2, 1, 40),
        (150, 5, 1, 2, 150),
        (3, 1, 1, 1, 3),
        (80, 3, 1, 1, 2),
    ],
)
def test_convolution_sums_are_exact(left, right, channels, size, stride, dilation, groups):
    outputs = groups if groups == channels else 40
    weight = integers((outputs, channels // groups, size, size), right)
    window = f"strides=[{stride}, {stride}], dilations=[{dilation}, {dilation}], group={groups}"
    body = f"y = ConvInteger<pads={[size // 2] * 4}, {window}>(x, w, a, b)"
    for zero, zeros in itertools.product(
        zero_points(left), (np.zeros((), right), integers((outputs,), right, 3))
    ):
        model = loaded(f"{left}[n, {channels}, h, v] x", "int32", body, w=weight, a=zero, b=zeros)
        for batch, height, width in ((2, 9, 14), (1, 5, 6)):
            x = integers((batch, channels, height, width), left, 1)
            factors = x.astype(float) - zero, weight.astype(float) - zeros.reshape(-1, 1, 1, 1)
            exact = conv2d(*factors, None, stride=stride, padding=size // 2, dilation=dilation, groups=groups)
            assert_same_bits(model(x), exact.astype(np.int32))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_residual_block_between_conversions_is_one_step(dtype):
    weight, bias = integers((24, 24, 3, 3), "int8"), np.arange(-12, 12, dtype=np.int32) * 900
    scales, zero = np.linspace(1e-3, 2e-3, 24, dtype="f"), np.array(100, dtype)
    body = """floats = DequantizeLinear(x, s, z)
        filters = DequantizeLinear<axis=0>(w, ws)
        shifts = DequantizeLinear<axis=0>(b, bs)
        sums = Conv<pads=[1, 1, 1, 1]>(floats, filters, shifts)
        rounded = QuantizeLinear(sums, t, z)
        again = DequantizeLinear(rounded, t, z)
        both = Add(again, floats)
        positive = Relu(both)
        y = QuantizeLinear(positive, u, low)"""
    s, t, u, low = np.float32(0.113), np.float32(1.07), np.float32(0.31), np.array(3, dtype)
    grids = {"s": s, "t": t, "u": u, "z": zero, "low": low, "ws": scales, "bs": scales * s}
    model = loaded(f"{dtype}[n, 24, h, v] x", dtype, body, w=weight, b=bias, **grids)
    x = integers((2, 24, 11, 9), dtype, 1)
    floats = (x - 100.0) * s
    sums = conv2d(floats, weight * scales.reshape(-1, 1, 1, 1).astype(float), bias * scales * s, padding=1)
    exact = levels(np.maximum((levels(sums / t, zero) - 100) * t + floats, 0) / u, low)
    assert (model(x) != exact).mean() < 0.01 and len(np.unique(exact)) > 50
    assert [step for step in steps(model.explain({"x": x})) if step != "copy"] == ["integer_product"]
    assert_same_bits(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_qlinear_operators(left, right):
    zero, weight_zero, scales = np.array(60, left), np.array(5, right), np.linspace(0.01, 0.02, 20, dtype="f")
    grids = {"s": np.float32(0.5), "z": zero, "ws": scales, "wz": weight_zero, "t": np.float32(20)}
    x, weight = integers((2, 33, 8, 33), left, 1), integers((20, 33, 1, 1), right)
    floats, filters = (x - 60.0) * 0.5, (weight - 5.0) * scales.reshape(-1, 1, 1, 1)
    inputs, given = f"{left}[n, 33, 8, 33] x", "x, s, z, w, ws, wz, t, z"
    bias = np.arange(20, dtype=np.int32) * 1000
    model = loaded(inputs, left, f"y = QLinearConv({given}, b)", w=weight, b=bias, **grids)
    assert_levels(model(x), levels(conv2d(floats, filters, bias * 0.5 * scales) / 20, zero))
    model = loaded(inputs, left, f"y = QLinearMatMul({given})", w=weight[:, :, 0, 0].T, **grids)
    assert_levels(model(x), levels(floats @ filters[:, :, 0, 0].T / 20, zero))


def test_a_dynamically_quantized_layer():
    weight, bias = integers((96, 50), "int8"), fresh_normal((50,))
    body = """bytes, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(bytes, w, zero)
        floats = Cast<to=1>(sums)
        gain = Mul(scale, ws)
        scaled = Mul(floats, gain)
        y = Add(scaled, b)"""
    model = loaded("float[n, 96] x", "float", body, w=weight, ws=np.float32(0.01), b=bias)
    # On these grids quantizing loses nothing.
    for low, step in ((-100, 0.25), (0, 2), (-255, 2**-20), (0, 0)):
        x = (integers((30, 96), "uint8") + float(low)) * step
        exact = x @ (weight * 0.01) + bias
        assert_within(model(x.astype("f")), exact, 1e-6 * abs(exact).max())
    assert steps(model.explain({"x": x.astype("f")}))[-1] == "integer_product"


@pytest.mark.parametrize("precision", ["high", "default", "fast"])
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("depth", "block"), [(32, 32), (100, 16), (200, 32), (304, 128), (1100, 512)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_weights(depth, block, has_zeros, level, precision):
    rng, blocks, columns = fresh_rng(depth), -(-depth // block), 270
    codes, zeros = (
        rng.integers(16, size=(columns, blocks, block)),
        rng.integers(16, size=(columns, blocks + 1)),
    )
    scales, bias = fresh_normal((columns, blocks)), fresh_normal((columns,))

    def packed(halves):
        return (halves[..., :-1:2] | halves[..., 1::2] << 4).astype(np.uint8)

    options = f"K={depth}, N={columns}, bits=4, block_size={block}, accuracy_level={level}"
    body = f"""y = com.microsoft.MatMulNBits<{options}>(x, w, s, {"z" if has_zeros else '""'}, "", b)"""
    weights = {"w": packed(codes), "s": scales.ravel(), "z": packed(zeros).ravel(), "b": bias}
    model = loaded(f"float[n, {depth}] x", "float", body, precision, **weights)
    weight = (codes - (zeros[:, :blocks, None] if has_zeros else 8)) * scales[..., None].astype(float)
    weight = weight.reshape(columns, -1)[:, :depth]
    quantizes = block > 16 and (
        precision == "fast" or (level, precision, block <= 256) == (4, "default", True)
    )
    in_bytes = quantizes and level == 4 and block <= 256 and takes_byte_rows(4)
    for rows in (1, 2, 3, 4, 5, 251):
        x = exact_in_bytes(fresh_normal((rows, depth))) if in_bytes else fresh_normal((rows, depth))
        norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
        terms = abs(x) @ abs(weight.T) + abs(bias)
        assert_within(model(x), x @ weight.T + bias, 1e-4 * norms if quantizes else 1e-6 * terms)
    text = model.explain({"x": x})
    assert steps(text) == ["nibble_product"]
    assert ("int8" in text, "int16" in text) == (in_bytes, quantizes and not in_bytes)


def four_bit_layer(codes, scales, level=0, after="y = Identity(p)", precision="default"):
    columns, depth = codes.shape
    options = f"K={depth}, N={columns}, bits=4, block_size=32, accuracy_level={level}"
    body = f"p = com.microsoft.MatMulNBits<{options}>(x, w, s)  {after}"
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8).reshape(columns, -1, 16)
    return loaded(f"float[n, m, {depth}] x", "float", body, precision, w=packed, s=np.float32(scales))


@pytest.mark.parametrize(("level", "precision"), [(4, "default"), (0, "int8")])
@pytest.mark.parametrize("rows", [1, 2, 4, 9])
def test_rows_of_bytes_err_by_half_a_step_and_never_overflow(level, precision, rows):
    if not takes_byte_rows(4):
        pytest.skip("the rows have 16 bits here")
    codes, x = fresh_rng(0).integers(16, size=(40, 832)), fresh_normal((1, rows, 832))
    codes[0], codes[1] = 15, 0
    model, weight = four_bit_layer(codes, [1] * 40 * 26, level, precision=precision), (codes - 8.0).T
    assert "int8" in model.explain({"x": x})
    half_steps = abs(x).reshape(rows, -1, 32).max(-1).repeat(32, -1) / 254
    assert_within(model(x), x @ weight, half_steps @ abs(weight))
    assert 1e-3 < np.linalg.norm(model(x) - x @ weight) / np.linalg.norm(x @ weight) < 1e-2
    for level_of_all in (127, -127):
        x[:] = level_of_all
        np.testing.assert_allclose(model(x), x @ weight, 1e-6)


@pytest.mark.parametrize("level", [0, 1, 2, 3])
@pytest.mark.parametrize("rows", [1, 4, 9])
@pytest.mark.parametrize("precision", ["default", "fast"])
def test_a_huge_input_whose_four_bit_weight_is_zero(level, rows, precision):
    codes, x = np.full((3, 32), 9), np.full((1, rows, 32), 0.25, "f")
    codes[:, 5], x[..., 5] = 8, 3e4
    assert (four_bit_layer(codes, [1, 1, 1], level, precision=precision)(x) == 7.75).all()


@pytest.mark.parametrize("kind", ["trained", "one sign", "an unread feature", "a faint feature", "sparse"])
def test_fast_quantizes_only_for_four_bit_weights_that_look_trained(kind):
    codes, x = fresh_rng(0).integers(16, size=(200, 64)), fresh_normal((1, 9, 64))
    if kind == "one sign":
        codes |= 8
    elif kind == "sparse":
        codes[fresh_normal(codes.shape) < 1.2] = 8
    elif kind != "trained":
        codes[:, 5], codes[0, 5] = 8, 8 + (kind == "a faint feature")
    model = four_bit_layer(codes, [1] * 400, 1, precision="fast")
    assert ("int16" in model.explain({"x": x})) == (kind == "trained")


@pytest.mark.parametrize("rows", [1, 2, 4, 9])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 3e38])
def test_four_bit_sums_are_finite_where_plain_ones_are(rows, special):
    codes, x = fresh_rng(0).integers(16, size=(40, 64)), fresh_normal((1, rows, 64))
    x[0, 0, 37] = special
    with np.errstate(invalid="ignore"):
        exact = (x[:, :, None].astype(float) * ((codes - 8) / 64)).sum(-1)
    np.testing.assert_allclose(four_bit_layer(codes, [1 / 64] * 80)(x), exact, 1e-5, 1e-5)


def test_four_bit_weights_take_an_epilogue_and_outlast_packing():
    codes, scales = fresh_rng(0).integers(16, size=(520, 512)), fresh_normal((520, 16)) / 50
    model = four_bit_layer(codes, scales.ravel(), after="r = Relu(p)  y = Mul(r, r)")
    for shape in ((2, 7), (1, 1), (1, 300)):
        x = fresh_normal((*shape, 512))
        exact = np.maximum(x @ ((codes - 8) * scales.astype(float).repeat(32, 1)).T, 0) ** 2
        # Squaring multiplies the product's error by twice the product.
        assert_within(model(x), exact, 2e-5 * (1 + 2 * exact**0.5))
    assert steps(model.explain({"x": x}))[0].startswith("nibble_product")
    assert_same_bits(pickle.loads(pickle.dumps(model))(x), model(x))


def test_four_bit_weights_whose_terms_name_their_blocks():
    rng, scales, x = fresh_rng(0), fresh_normal((5, 2)), fresh_normal((3, 64))
    codes, order = rng.integers(16, size=(5, 64)), rng.integers(2, size=64).astype(np.int32)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8).reshape(5, 2, 16)
    body = "y = com.microsoft.MatMulNBits<K=64, N=5, bits=4, block_size=32>(x, w, s, z, g)"
    model = loaded("float[n, 64] x", "float", body, w=packed, s=scales, z=np.full(5, 0x93, "u1"), g=order)
    assert_within(model(x), x @ ((codes - np.array([3, 9])[order]) * scales[:, order]).T, 1e-4)


@pytest.mark.parametrize("bits", [2, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_weights_of_other_widths(bits, has_zeros):
    rng, scales, x = fresh_rng(bits), fresh_normal((5, 3)), fresh_normal((4, 90))
    codes, zeros = rng.integers(2**bits, size=(5, 3, 32)), rng.integers(2**bits, size=(5, 4))

    def packed(fields):
        by_byte = fields.reshape(*fields.shape[:-1], -1, 8 // bits)
        return (by_byte << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    body = f"y = com.microsoft.MatMulNBits<K=90, N=5, bits={bits}, block_size=32>(x, w, s{', z' * has_zeros})"
    model = loaded("float[n, 90] x", "float", body, w=packed(codes), s=scales, z=packed(zeros)[:, :3])
    weight = (codes - (zeros[:, :3, None] if has_zeros else 2 ** (bits - 1))) * scales[..., None]
    exact = x @ weight.reshape(5, -1)[:, :90].T
    assert_within(model(x), exact, 2e-6 * abs(exact).max())


def test_long_sums_of_dequantized_values_do_not_overflow():
    body = "a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  y = MatMul(a, b)"
    model = loaded("uint8[n, 40000] x", "float", body, w=np.full((40000, 3), 255, "u1"), s=np.float32(1))
    np.testing.assert_allclose(model(np.full((2, 40000), 255, "u1")), 40000 * 255.0**2, 1e-4)


def test_an_addend_with_more_axes_is_no_bias():
    x, weight, addend = (
        integers((3, 4, 2, 2), "uint8"),
        integers((3, 4, 1, 1), "int8"),
        fresh_normal((1, 3, 1, 1, 1)),
    )
    body = "a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  c = Conv(a, b)  y = Add(c, d)"
    model = loaded("uint8[3, 4, 2, 2] x", "float", body, w=weight, s=np.float32(2**-7), d=addend)
    assert_within(model(x), conv2d(x / 128, weight / 128) + addend, 1e-5)


def test_onnx_runtimes_own_conversions_and_where():
    body = """bytes = com.microsoft.QuantizeLinear(x, s, z)
        chosen = com.microsoft.QLinearWhere(mask, bytes, s, z, w, t, z, s, z)
        y = com.microsoft.DequantizeLinear(chosen, s, z)"""
    grids = {"s": np.float32(0.5), "t": np.float32(2), "z": np.uint8(100)}
    model = loaded("float[3] x", "float", body, mask=[True, False, True], w=np.uint8([0, 97, 0]), **grids)
    assert model(np.float32([1.4, 1, -70])).tolist() == [1.5, -6, -50]


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_of_bytes_is_along_the_last_axis(opset):
    body = f"y = com.microsoft.QLinearSoftmax<opset={opset}>(x, s, z, s, z)"
    model = loaded("uint8[2, 3, 4] x", "uint8", body, s=np.float32(2**-8), z=np.uint8(0))
    assert (model(np.zeros((2, 3, 4), np.uint8)) == 64).all()


@pytest.mark.parametrize("grid", [(2,), (2, 20)])
def test_an_lstm_with_weights_of_bytes(grid):
    stored, floats = {"b": fresh_normal((2, 40))}, {}
    for seed, (name, depth) in enumerate([("w", 7), ("r", 5)]):
        codes, zeros = integers((2, depth, 20), "int8", seed), integers(grid, "int8", seed + 2)
        scales = fresh_normal(grid, seed=name) / 300
        stored |= {name: codes, f"{name}s": scales, f"{name}z": zeros}
        floats[name] = ((codes.astype("f") - zeros.reshape(2, 1, -1)) * scales.reshape(2, 1, -1)).mT
    names, x = ", ".join(['"Sigmoid", "Tanh", "Tanh"'] * 2), fresh_normal((6, 3, 7))
    call = f'LSTM<hidden_size=5, direction="bidirectional", activations=[{names}]>(x, w, r, b'
    body = f'y = com.microsoft.DynamicQuantize{call}, "", "", "", "", ws, wz, rs, rz)'
    plain = loaded("float[t, n, 7] x", "float", f"y = {call})", b=stored["b"], **floats)
    assert_within(loaded("float[t, n, 7] x", "float", body, **stored)(x), plain(x), 1e-6)


def test_scales_that_do_not_fit_are_named():
    model = loaded("uint8[2, 3] x", "float", "y = DequantizeLinear(x, s)", s=np.ones(4, "f"))
    with pytest.raises(ValueError, match=r"DequantizeLinear.*does not fit axis 1"):
        model(np.zeros((2, 3), np.uint8))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("channels", [16, 37, 150])
def test_max_pooling_stays_in_bytes(dtype, channels):
    pool = "MaxPool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], ceil_mode=1>"
    between = f"a = DequantizeLinear(x, s, z) b = {pool}(a) y = QuantizeLinear(b, s, z)"
    inputs, zero = f"{dtype}[n, {channels}, h, w] x", np.array(7, dtype)
    for body in (f"y = {pool}(x)", between):
        model = loaded(inputs, dtype, body, s=np.float32(0.3), z=zero)
        for plane in ((9, 11), (8, 3)):
            x = integers((2, channels, *plane), dtype) // 2
            padded = np.pad(x.astype(int), [(0, 0), (0, 0), (1, 2), (0, 1)], constant_values=-999)
            exact = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2].max((4, 5))
            assert_same_bits(model(x), exact.astype(dtype))
        assert steps(model.explain({"x": x})) == ["byte_max_pool"]


@pytest.mark.parametrize(("scale", "output_scale"), [(-0.5, -0.5), (0.5, 2.0)])
def test_max_pooling_between_other_scales(scale, output_scale):
    body = "a = DequantizeLinear(x, s, z) b = MaxPool<kernel_shape=[1, 4]>(a) y = QuantizeLinear(b, t, z)"
    x, zero = integers((1, 20, 5, 4), "uint8"), np.array(7, "uint8")
    model = loaded(
        "uint8[1, 20, 5, 4] x", "uint8", body, s=np.float32(scale), t=np.float32(output_scale), z=zero
    )
    assert_same_bits(
        model(x), levels(((x - 7.0) * scale).max(3, keepdims=True) / output_scale, zero).astype("uint8")
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("outputs", "groups"), [(5, 1), (4, 4), (6, 2)])
def test_convolutions_of_volumes(dtype, outputs, groups):
    weight, zero = integers((outputs, 4 // groups, 3, 2, 3), "int8"), np.array(100, dtype)
    window = f"<pads=[1, 0, 1, 2, 1, 0], strides=[2, 1, 2], dilations=[2, 1, 1], group={groups}>"
    inputs, bias = f"{dtype}[n, 4, d, h, v] x", np.arange(outputs, dtype=np.int32) * 999
    sums = loaded(inputs, "int32", f"y = ConvInteger{window}(x, w, z)", w=weight, z=zero)
    grids = {"s": np.float32(0.02), "z": zero, "wz": np.int8(0), "t": np.float32(1)}
    body = f"y = QLinearConv{window}(x, s, z, w, s, wz, t, z, b)"
    rounded = loaded(inputs, dtype, body, w=weight, b=bias, **grids)
    for shape in ((2, 4, 7, 6, 9), (1, 4, 10, 8, 8)):
        x = integers(shape, dtype, 1)
        padded = np.pad(x.astype(int) - 100, [(0, 0), (0, 0), (1, 2), (0, 1), (1, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 2, 3), (2, 3, 4))
        parts = zip(np.split(windows[:, :, ::2, :, ::2, ::2], groups, 1), np.split(weight, groups))
        exact = np.concatenate([np.einsum("ncdhvijk,ocijk->nodhv", *pair) for pair in parts], 1)
        assert_same_bits(sums(x), exact.astype(np.int32))
        assert_levels(rounded(x), levels((exact + bias.reshape(-1, 1, 1, 1)) * 0.02**2, zero))
    text = sums.explain({"x": x})
    assert "in NumPy" not in text and ("integer_product" in text) == (groups != 2)


@pytest.mark.parametrize("channels_last", [0, 1])
def test_an_average_of_bytes_counts_all_of_a_window_that_overhangs(channels_last):
    window = "kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1"
    body = f"y = com.microsoft.QLinearAveragePool<{window}, channels_last={channels_last}>(x, s, z, s, z)"
    model = loaded("uint8[n, a, b, c] x", "uint8", body, s=np.float32(1), z=np.uint8(10))
    axes = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    exact = np.tile(np.uint8([[70, 40], [50, 30]]), (1, 5, 1, 1))
    assert_same_bits(model(np.full((1, 5, 4, 3), 70, "u1").transpose(axes)), exact.transpose(axes))


def test_sums_that_fit_float16_only_once_they_are_scaled():
    sums, x = "p = MatMulInteger(x, w)  h = Cast<to=10>(p)", np.full((2, 8), 200, "u1")
    weights = {"w": np.full((8, 3), 100, "u1"), "s": np.float16(0.001)}
    assert_within(
        loaded("uint8[n, 8] x", "float16", f"{sums} y = Mul(h, s)", **weights)(x), np.full((2, 3), 160.0), 0.2
    )
    unscaled = loaded("uint8[n, 8] x", "float", f"{sums} t = Transpose(h) y = Cast<to=1>(t)", **weights)
    assert np.isinf(unscaled(x)).all()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_values_that_have_no_level(dtype):
    model = loaded("float[n] x", dtype, "y = QuantizeLinear(x, s, z)", s=np.float32(1), z=np.array(7, dtype))
    info = np.iinfo(dtype)
    assert model(np.float32([np.nan, -np.inf, np.inf])).tolist() == [info.min, info.min, info.max]


def test_a_huge_bias_is_added_to_the_exact_sum():
    weights = {"w": np.full((1, 1001, 1, 1), 255, "u1"), "b": np.int32([3 - 1001 * 255**2])}
    body = "y = QLinearConv(x, s, z, w, s, z, s, z, b)"
    model = loaded("uint8[1, 1001, 1, 1] x", "uint8", body, s=np.float32(1), z=np.uint8(0), **weights)
    assert model(weights["w"]).item() == 3


def test_scales_whose_product_underflows():
    body = "a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  y = MatMul(a, b)"
    model = loaded("uint8[n, 300] x", "float", body, w=np.full((300, 3), 100, "u1"), s=np.float32(1e-20))
    np.testing.assert_allclose(model(np.full((2, 300), 200, "u1")), 6e-34, 1e-5)


def test_wide_integers_are_subtracted_and_summed_exactly():
    model = loaded("int32[n] x", "float", "y = DequantizeLinear(x, s, z)", s=np.float32(1), z=np.int32(2**24))
    assert model(np.int32([2**24 + 1])).item() == 1
    model, x = loaded("uint8[n] x", "int32", "y = MatMulInteger(x, x)"), np.full(40000, 255, "u1")
    assert model(x).item() == 40000 * 255**2 - 2**32
