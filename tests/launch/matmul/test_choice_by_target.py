"""Each target takes the integer products that it is quick at, and no others."""

import platform

import numpy as np
import pytest
from arrays import assert_same_bits, normal
from machines import each_integer_isa  # noqa: F401
from onnx_files import model_of

import fastnorm as fn
from fastnorm.runtime import isa

pytestmark = pytest.mark.usefixtures("each_integer_isa")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
EXACT_BYTE_DOTS = "avx2_vnni", "avx512_vnni", "dotprod", "i8mm"


def integers_in(text):
    return next((name for name in ("int8", "int16") if name in text.replace("uint8", "")), None)


@pytest.fixture
def has_byte_dot():
    # Apple's compilers take it for granted, even in the baseline.
    is_apple = IS_ARM and platform.system() == "Darwin"
    return isa.extended() in EXACT_BYTE_DOTS or is_apple


@pytest.mark.skipif(not IS_ARM, reason="int16 is quick here")
@pytest.mark.parametrize("precision", ["fast", "int8"])
def test_arm_rounds_floats_only_to_bytes(precision, has_byte_dot):
    weight = normal((128, 128, 3, 3), seed="weight")
    point = weight[..., :1, :1].copy()
    for function, shape, suits_bytes in (
        (lambda x: x @ point[..., 0, 0], (20, 128), True),
        (lambda x: fn.conv2d(x, point), (1, 128, 12, 12), True),
        (lambda x: fn.conv2d(x, weight, padding=1), (1, 128, 12, 12), False),
    ):
        text = fn.compile(function, precision=precision).explain(normal(shape))
        assert integers_in(text) == ("int8" if suits_bytes and has_byte_dot and precision == "int8" else None)


@pytest.mark.parametrize("bits", [4, 8])
def test_rows_are_rounded_for_blocks_of_weights_where_that_is_quicker(bits, has_byte_dot):
    codes = np.random.default_rng(0).integers(256, size=(32, 2, 4 * bits), dtype=np.uint8)
    body = f"y = com.microsoft.MatMulNBits<K=64, N=32, bits={bits}, block_size=32, accuracy_level=4>(x, w, s)"
    model = model_of("(float[n, 64] x) => (float y)", body, 21, w=codes, s=normal((32, 2)))
    text = fn.onnx.load(model.SerializeToString()).explain({"x": normal((9, 64))})
    assert bool(integers_in(text)) == (has_byte_dot or not IS_ARM)


def test_unsigned_weights_with_zero_points_stay_bytes(has_byte_dot):
    rng = np.random.default_rng(0)
    x, weight, zeros = (rng.integers(256, size=size, dtype=np.uint8) for size in ((7, 50), (50, 600), 600))
    model = model_of("(uint8[n, 50] x) => (int32 y)", 'y = MatMulInteger(x, w, "", z)', 21, w=weight, z=zeros)
    model = fn.onnx.load(model.SerializeToString())
    assert_same_bits(model(x), (x @ (weight.astype(int) - zeros)).astype(np.int32))
    assert integers_in(model.explain({"x": x})) == ("int8" if has_byte_dot else "int16")
