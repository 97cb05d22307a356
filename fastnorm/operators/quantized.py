"""The operators of quantized models. Only plans have them."""

from collections.abc import Callable, Sequence

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.launch.elementwise.activations import fused
from fastnorm.launch.images import caller_axes, kernel_shape
from fastnorm.launch.matmul import integer_weights, integer_winograd, integers
from fastnorm.launch.matmul.formats import NIBBLE_FORMATS, LinearWeights, pack_linear
from fastnorm.launch.matmul.integer_weights import IntegerWeights
from fastnorm.launch.matmul.nibble_blocks import NibbleBlocks
from fastnorm.launch.matmul.nibbles import NibbleWeights
from fastnorm.launch.pool.bytes import max_pool_bytes
from fastnorm.launch.pool.pooling import PoolAxis
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.options import BytePoolOptions, IntegerProductOptions, NibbleProductOptions
from fastnorm.operators.products import product_like

# With fewer channels, a row of taps is summed as one.
_FEWEST_IN_A_TAP = 16
# The kernel that pools bytes needs this many channels.
_FEWEST_POOLED = 16


def _converted(x: Array, scale: Array, zero: Array, dtype: np.dtype) -> Array:
    if broadcast_shapes(x.shape, scale.shape, zero.shape) != x.shape:
        raise ValueError(
            f"scales of shape {scale.shape} and zero points of {zero.shape} do not fit {x.shape}"
        )
    return like(x, dtype)


# Those that are not fused into a product are decomposed by graph/rules/quantized.py.
QUANTIZE = Operator[None](
    "quantize",
    only_in_plans,
    lambda _, x, scale, zero: _converted(x, scale, zero, zero.dtype),
    inputs=("x", "scale", "zero"),
)
DEQUANTIZE = Operator[None](
    "dequantize",
    only_in_plans,
    lambda _, x, scale, zero: _converted(x, scale, zero, FLOAT32),
    inputs=QUANTIZE.inputs,
)


def _infer(options: IntegerProductOptions, x: np.ndarray, weight: np.ndarray, *_: object) -> np.ndarray:
    geometry, dtype = options.geometry, options.dtype
    if geometry is None:
        return like(product_like(x, weight), dtype)
    return placeholder(geometry.output_shape("conv2d", kernel_shape("conv2d", x.shape, False)), dtype)


def _prepare(
    options: IntegerProductOptions, x: Array, weight: np.ndarray, zeros: np.ndarray
) -> IntegerWeights:
    geometry, is_small = options.geometry, options.is_small
    if geometry is None:
        return integer_weights.exact(weight.T[:, None], zeros, is_small)
    if geometry.groups > 1:
        return integer_weights.depthwise(weight.reshape(len(weight), -1), zeros)
    if integer_winograd.pays(geometry.windows, geometry.channels, geometry.outputs, x.shape):
        return integer_winograd.transformed(weight, zeros)
    across = geometry.windows[1]
    joins = geometry.channels < _FEWEST_IN_A_TAP and across.dilation == 1
    depth = geometry.channels * (across.size if joins else 1)
    # An input with so few channels is an image, whose values are not small.
    is_small = is_small and geometry.channels > 4
    return integer_weights.exact(caller_axes(weight, True).reshape(len(weight), -1, depth), zeros, is_small)


def _job(
    options: IntegerProductOptions,
    queue: Queue,
    x: Array,
    _weight: Array,
    _weight_zero: Array,
    x_zero: Array,
    gains: Array | None,
    bias: Array | None,
    residual: Array | None,
    *,
    prepared: IntegerWeights,
    out: Array,
    epilogue: Epilogue | None = None,
) -> None:
    geometry, rounding = options.geometry, options.rounding
    if geometry:
        x, out = caller_axes(x, True), caller_axes(out, True)
        residual = None if residual is None else caller_axes(residual, True)
        epilogue = epilogue and epilogue._replace(
            operands=[caller_axes(operand, True) for operand in epilogue.operands]
        )
    activation = fused(options.activation, options.negative_slope)
    output_stage = integers.OutputStage(gains, bias, residual, activation, epilogue, rounding)
    integers.convolve(queue, x, x_zero, prepared, geometry.windows if geometry else None, out, output_stage)


# This multiplies (x - x_zero) by (weight - weight_zero), as matrices or, with a `geometry`, as a convolution.
# The weight and weight_zero are constants, x_zero is a number, and the last three inputs may be None.
# An int32 result holds the exact sums. launch.matmul.integers describes results of floats and bytes.
INTEGER_PRODUCT = Operator[IntegerProductOptions](
    "integer_product",
    only_in_plans,
    _infer,
    prepare=_prepare,
    job=_job,
    inputs=("x", "weight", "weight_zero", "x_zero", "gains", "bias", "residual"),
    packs=("weight", "weight_zero"),
    takes_activation=True,
    takes_epilogue=True,
    layout=lambda options: Layout.CHANNELS if options.geometry else Layout.C_ORDER,
)


def pools_as_bytes(x: Array, axes: Sequence[PoolAxis]) -> bool:
    """Windows that overlap much are quicker as floats, which are pooled an axis at a time."""
    if x.ndim != 4 or x.dtype.itemsize != 1 or x.dtype.kind not in "iu" or x.size == 0:
        return False
    return x.shape[1] >= _FEWEST_POOLED and all(axis.size <= 5 * axis.stride for axis in axes)


BYTE_MAX_POOL = Operator[BytePoolOptions](
    "byte_max_pool",
    only_in_plans,
    lambda options, x: like(x, shape=(*x.shape[:2], *(axis.outputs for axis in options.axes))),
    job=lambda options, queue, x, out: max_pool_bytes(queue, x, options.axes, out),
    layout=Layout.CHANNELS,
)


def _prepare_nibbles(
    options: NibbleProductOptions, x: Array, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None
) -> LinearWeights:
    blocks = NibbleBlocks(codes, scales, zeros, options.bits, x.shape[-1], options.may_quantize)
    return pack_linear(NIBBLE_FORMATS, blocks)


def _scales_unpacker(prepared: LinearWeights) -> dict[str, Callable[[np.ndarray], None]]:
    packed = prepared.packed
    return {"scales": packed.unpack_scales} if isinstance(packed, NibbleWeights) else {}


def _nibble_job(
    options: NibbleProductOptions,
    queue: Queue,
    x: Array,
    _codes: Array,
    _scales: Array,
    _zeros: Array | None,
    bias: Array | None,
    *,
    prepared: LinearWeights,
    out: Array,
    epilogue: Epilogue | None = None,
) -> None:
    activation = fused(options.activation, options.negative_slope)
    prepared.multiply(queue, x, out, integers.OutputStage(None, bias, None, activation, epilogue))


# This linear layer has constant weights of 4 or 8 bits, as NibbleBlocks describes them.
NIBBLE_PRODUCT = Operator[NibbleProductOptions](
    "nibble_product",
    only_in_plans,
    lambda _, x, codes, *others: like(x, shape=(*x.shape[:-1], len(codes))),
    prepare=_prepare_nibbles,
    job=_nibble_job,
    inputs=("x", "codes", "scales", "zeros", "bias"),
    packs=("codes", "scales", "zeros"),
    unpackers=_scales_unpacker,
    takes_activation=True,
    takes_epilogue=True,
    layout=Layout.C_ORDER,
)
