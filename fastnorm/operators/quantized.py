"""The operators of quantized models. Only plans have them."""

from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.elementwise import activations as pointwise
from fastnorm.launch.images import caller_axes, kernel_shape
from fastnorm.launch.matmul import integer_weights, integers, nibbles
from fastnorm.launch.matmul.integer_weights import IntegerWeights
from fastnorm.launch.matmul.nibbles import NibbleWeights
from fastnorm.launch.pool.pooling import PoolAxis
from fastnorm.operators.base import Layout, Operator, like
from fastnorm.operators.products import MATMUL
from fastnorm.runtime.precision import demand

# With fewer channels, a row of taps is summed as one.
_FEWEST_IN_A_TAP = 16
# Channels, as in pool_bytes.pxd.
_FEWEST_POOLED = 16
# The integer product reads whole vectors of pairs from each block of 4-bit weights.
_SMALLEST_INTEGER_BLOCK = 32


def _converted(x: Array, scale: Array, zero: Array, dtype: np.dtype) -> Array:
    if broadcast_shapes(x.shape, scale.shape, zero.shape) != x.shape:
        raise ValueError(
            f"scales of shape {scale.shape} and zero points of {zero.shape} do not fit {x.shape}"
        )
    return like(x, dtype)


# The inputs are x, a scale and a zero point. What no product takes in, graph/rules/quantized.py writes out.
QUANTIZE = Operator("quantize", None, lambda x, scale, zero: _converted(x, scale, zero, zero.dtype))
DEQUANTIZE = Operator("dequantize", None, lambda x, scale, zero: _converted(x, scale, zero, FLOAT32))


def _infer(
    x: Array, weight: Array, *_: object, geometry: Geometry | None, dtype: np.dtype, **__: object
) -> Array:
    if geometry is None:
        return like(MATMUL.infer(x, weight), dtype)
    return placeholder(geometry.output_shape("conv2d", kernel_shape("conv2d", x.shape, False)), dtype)


def _prepare(
    _: Array,
    weight: np.ndarray,
    zeros: np.ndarray,
    *,
    geometry: Geometry | None,
    is_small: bool,
    **__: object,
) -> IntegerWeights:
    if geometry is None:
        return integer_weights.exact(weight.T[:, None], zeros, is_small)
    if geometry.groups > 1:
        return integer_weights.depthwise(weight.reshape(len(weight), -1), zeros)
    across = geometry.windows[1]
    joins = geometry.channels < _FEWEST_IN_A_TAP and across.dilation == 1
    depth = geometry.channels * (across.size if joins else 1)
    # So few channels are a photograph's.
    is_small = is_small and geometry.channels > 4
    return integer_weights.exact(caller_axes(weight, True).reshape(len(weight), -1, depth), zeros, is_small)


def _job(
    queue: Queue,
    x: Array,
    _weight: Array,
    _weight_zero: Array,
    x_zero: Array,
    gains: Array | None,
    bias: Array | None,
    residual: Array | None,
    *,
    geometry: Geometry | None,
    is_small: bool,
    dtype: np.dtype,
    rounding: integers.Rounding,
    activation: str | None,
    negative_slope: float,
    prepared: IntegerWeights,
    out: Array,
    epilogue: Epilogue | None = None,
) -> None:
    if geometry:
        x, out = caller_axes(x, True), caller_axes(out, True)
        residual = None if residual is None else caller_axes(residual, True)
        epilogue = epilogue and epilogue._replace(
            operands=[caller_axes(one, True) for one in epilogue.operands]
        )
    fused = pointwise.fused(activation, negative_slope)
    finish = integers.OutputStage(gains, bias, residual, fused, epilogue, rounding)
    integers.convolve(queue, x, x_zero, prepared, geometry.windows if geometry else None, out, finish)


# (x - x_zero) times (weight - weight_zero), by a matrix product or, with a `geometry`, a convolution. Its
# inputs are x, the constants weight and weight_zero, the number x_zero, and gains, a bias and a residual
# or None. As int32 it is the exact sums. Floats and bytes are as jobs.integers has them.
# `is_small` is a guess that most of x is near its lowest value.
INTEGER_PRODUCT = Operator(
    "integer_product",
    None,
    _infer,
    prepare=_prepare,
    job=_job,
    takes_epilogue=True,
    layout=lambda options: Layout.CHANNELS if options["geometry"] else Layout.C_ORDER,
)


def pools_as_bytes(x: Array, axes: Sequence[PoolAxis]) -> bool:
    """Windows that overlap much are quicker as floats, which are pooled an axis at a time."""
    if x.ndim != 4 or x.dtype.itemsize != 1 or x.dtype.kind not in "iu" or x.size == 0:
        return False
    return x.shape[1] >= _FEWEST_POOLED and all(axis.size <= 5 * axis.stride for axis in axes)


BYTE_MAX_POOL = Operator(
    "byte_max_pool",
    None,
    lambda x, axes: like(x, shape=(*x.shape[:2], *(axis.outputs for axis in axes))),
    job=lambda queue, x, axes, out: integers.max_pool(
        queue, caller_axes(x, True), axes, caller_axes(out, True)
    ),
    layout=Layout.CHANNELS,
)


def _prepare_nibbles(
    x: Array, codes: np.ndarray, table: np.ndarray, *, may_quantize: bool, **_: object
) -> IntegerWeights | NibbleWeights:
    quantizes = demand.precision == "fast" or (may_quantize and demand.precision != "high")
    if quantizes and 2 * codes.shape[2] >= _SMALLEST_INTEGER_BLOCK:
        return integer_weights.nibbles(codes, table[0], table[1], x.shape[-1])
    return nibbles.pack(codes, table[0], table[1])


def _nibble_job(
    queue: Queue,
    x: Array,
    _codes: Array,
    _table: Array,
    bias: Array | None,
    *,
    may_quantize: bool,
    activation: str | None,
    negative_slope: float,
    prepared: IntegerWeights | NibbleWeights,
    out: Array,
    epilogue: Epilogue | None = None,
) -> None:
    fused = pointwise.fused(activation, negative_slope)
    if isinstance(prepared, NibbleWeights):
        nibbles.linear(queue, x, prepared, bias, fused, out, epilogue)
    else:
        finish = integers.OutputStage(None, bias, None, fused, epilogue)
        integers.convolve(queue, x, None, prepared, None, out, finish)


# A linear layer with 4-bit weights. Its constant `table` holds the blocks' scales and then zero points.
# `may_quantize` says that the model allows x to be rounded to integers.
NIBBLE_PRODUCT = Operator(
    "nibble_product",
    None,
    lambda x, codes, *_, **__: like(x, shape=(*x.shape[:-1], len(codes))),
    prepare=_prepare_nibbles,
    job=_nibble_job,
    takes_epilogue=True,
    layout=Layout.C_ORDER,
)
