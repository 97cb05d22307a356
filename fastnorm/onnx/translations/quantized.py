"""Quantizing, dequantizing, and products of integers."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.arrays.arguments import FLOAT32, is_float
from fastnorm.graph.rules.norms import UNACTIVATED
from fastnorm.graph.rules.quantized import integer_product
from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.shapes import element_type
from fastnorm.onnx.translations.table import Context, require, translates
from fastnorm.onnx.translations.windows import FLAT_CONV, ConvAttributes, as_image, conv_geometry, like_input
from fastnorm.operand.syntax import apply
from fastnorm.operators.quantized import DEQUANTIZE, NIBBLE_PRODUCT, QUANTIZE
from fastnorm.runtime.precision import demand


def _is_type(kinds: str) -> Any:
    return lambda code: not code or ((dtype := element_type(code)) is not None and dtype.kind in kinds)


def _zero(context: Context, zero: Any, dtype: Any) -> Any:
    return context.full((), np.zeros((), dtype)) if zero is None else zero


def _along(parameter: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """One number, one for each index of the axis, or one for each block of them."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis_index(axis, x.ndim)
    if not block_size:
        require(
            parameter.shape == x.shape[axis : axis + 1], f"shape {parameter.shape} does not fit axis {axis}"
        )
        return parameter.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))
    require(block_size > 0 and parameter.ndim == x.ndim, f"shape {parameter.shape} does not fit blocks")
    repeated = np.repeat(parameter, min(block_size, x.shape[axis]), axis)
    return repeated[(*[slice(None)] * axis, slice(x.shape[axis]))]


def _quantized(x: Any, scale: Any, zero: Any) -> Any:
    require(
        zero.dtype.kind in "iu" and zero.dtype.itemsize <= 2, f"quantizing to {zero.dtype} is not supported"
    )
    return apply(QUANTIZE, x.astype(FLOAT32, copy=False), scale.astype(FLOAT32, copy=False), zero)


# Saturation concerns only 8-bit floats, which are refused.
@translates("com.microsoft.QuantizeLinear", keeps_type=False, output_dtype=(0,), precision=(0,))
@translates("QuantizeLinear", keeps_type=False, output_dtype=_is_type("iu"), precision=(0, 1))
def _quantize(
    context: Context,
    x: Tracer,
    scale: Tracer,
    zero: Tracer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    zero = _zero(context, zero, element_type(output_dtype) if output_dtype else np.uint8)
    return _quantized(x, _along(scale, x, axis, block_size), _along(zero, x, axis, block_size))


@translates("com.microsoft.DequantizeLinear", keeps_type=False, output_dtype=(0,))
@translates("DequantizeLinear", keeps_type=False, output_dtype=_is_type("fV"))
def _dequantize(
    context: Context,
    x: Tracer,
    scale: Tracer,
    zero: Tracer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    require(x.dtype.kind in "iu" and is_float(scale.dtype), f"dequantizing {x.dtype} is not supported")
    scales, zeros = (_along(one, x, axis, block_size) for one in (scale, _zero(context, zero, x.dtype)))
    floats = apply(DEQUANTIZE, x, scales.astype(FLOAT32, copy=False), zeros)
    return floats.astype(element_type(output_dtype) if output_dtype else scale.dtype, copy=False)


@translates("DynamicQuantizeLinear", keeps_type=False)
def _dynamic_quantize(context: Context, x: Tracer) -> Any:
    ends = x if x.size else context.full((), np.zeros((), x.dtype))
    low, high = np.minimum(ends.min(), 0), np.maximum(ends.max(), 0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = np.rint(-low / scale).clip(0, 255).astype(np.uint8)
    return _quantized(x, scale, zero), scale, zero


def _by_row(parameter: Any) -> Any:
    """Of the left factor, whose vector has a number for each row."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


@translates("MatMulInteger", keeps_type=False)
def _matmul_integer(
    context: Context, a: Tracer, b: Tracer, a_zero: Tracer | None = None, b_zero: Tracer | None = None
) -> Any:
    b_zero = _zero(context, b_zero, b.dtype)
    b_zero = b_zero.reshape(()) if b_zero.size == 1 else b_zero
    return integer_product(a, _by_row(_zero(context, a_zero, a.dtype)), b, b_zero, None)


def _requantized(sums: Any, bias: Any, gains: Any, scale: Any, zero: Any) -> Any:
    require(scale.size == zero.size == 1, "a result with several scales is not supported")
    gains = gains / scale.astype(FLOAT32).reshape(())
    levels = sums.astype(FLOAT32) * gains
    levels = levels if bias is None else levels + bias.astype(FLOAT32) * gains
    return _quantized(levels, gains._lift(np.ones((), FLOAT32)), zero.reshape(()))


@translates("QLinearMatMul", keeps_type=False)
def _qlinear_matmul(
    context: Context,
    a: Tracer,
    a_scale: Tracer,
    a_zero: Tracer | None,
    b: Tracer,
    b_scale: Tracer,
    b_zero: Tracer | None,
    scale: Tracer,
    zero: Tracer | None,
) -> Any:
    b_scale = b_scale.reshape(()) if b_scale.size == 1 else b_scale
    gains = _by_row(a_scale).astype(FLOAT32) * b_scale.astype(FLOAT32)
    return _requantized(_matmul_integer(context, a, b, a_zero, b_zero), None, gains, scale, zero)


def _sums(
    context: Context, x: Tracer, weight: Tracer, zero: Tracer | None, weight_zero: Any, **attributes: Any
) -> Any:
    geometry = conv_geometry(x, weight, ConvAttributes(**attributes))
    zero, filters = _zero(context, zero, x.dtype), as_image(weight)
    require(zero.size == 1, "x must have one zero point")
    zeros = _along(_zero(context, weight_zero, weight.dtype), filters, 0)
    return integer_product(as_image(x), zero.reshape(()), filters, zeros, geometry)


@translates("ConvInteger", keeps_type=False, **FLAT_CONV)
def _conv_integer(
    context: Context,
    x: Tracer,
    weight: Tracer,
    zero: Tracer | None = None,
    weight_zero: Tracer | None = None,
    **attributes: Any,
) -> Any:
    return like_input(_sums(context, x, weight, zero, weight_zero, **attributes), x)


@translates("QLinearConv", keeps_type=False, **FLAT_CONV)
def _qlinear_conv(
    context: Context,
    x: Tracer,
    x_scale: Tracer,
    x_zero: Tracer | None,
    weight: Tracer,
    weight_scale: Tracer,
    weight_zero: Tracer | None,
    scale: Tracer,
    zero: Tracer | None,
    bias: Tracer | None = None,
    **attributes: Any,
) -> Any:
    sums = _sums(context, x, weight, x_zero, weight_zero, **attributes)
    gains = x_scale.reshape(()) * _along(weight_scale, sums, 1)
    return like_input(
        _requantized(sums, None if bias is None else _along(bias, sums, 1), gains, scale, zero), x
    )


def _fields(packed: Any, bits: int, count: int) -> Any:
    """Along the last axis, the lowest bits of each byte first."""
    fields = [packed // 2**shift % 2**bits for shift in range(0, 8, bits)] if bits < 8 else [packed]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)[..., :count]


# The accuracy level says how coarse x may become, and 16 bits with a scale for each block are finer than any.
@translates("com.microsoft.MatMulNBits", bits=(2, 4, 8), block_size=[2**power for power in range(4, 17)])
def _matmul_nbits(
    context: Context,
    x: Any,
    codes: Any,
    scales: Any,
    zeros: Any = None,
    order: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Any:
    require(is_float(x.dtype), f"A must be of floats, not {x.dtype}")
    require(order is None, "g_idx is not supported")
    require(x.shape[-1:] == (K,) and codes.dtype == np.uint8, f"A must have {K} columns, and B be of uint8")
    blocks = -(-K // block_size)
    codes, scales = (
        codes.reshape(N, blocks, block_size * bits // 8),
        scales.reshape(N, blocks).astype(FLOAT32),
    )
    is_whole = zeros is None or zeros.dtype == np.uint8
    if zeros is None:
        zeros = context.full((N, blocks), np.full((), 2 ** (bits - 1), FLOAT32))
    zeros = (_fields(zeros.reshape(N, -1), bits, blocks) if zeros.dtype == np.uint8 else zeros).astype(
        FLOAT32
    )
    known = [one.value.data for one in (codes, scales, zeros)]
    suits_kernel = is_whole and block_size >= 32 and x.dtype.itemsize <= 4 and demand.precision != "high"
    if suits_kernel and bits == 4 and K and all(one is not None for one in known):
        table = context.trace.made(np.stack([known[1], known[2].reshape(N, blocks)]))
        return apply(
            NIBBLE_PRODUCT, x, codes, table, None if bias is None else bias.reshape(N), **UNACTIVATED
        )
    weight = _fields(codes, bits, block_size).astype(FLOAT32) - zeros.reshape(N, blocks, 1)
    product = x @ (weight * scales[..., None]).reshape(N, -1)[:, :K].T
    return product if bias is None else product + bias
