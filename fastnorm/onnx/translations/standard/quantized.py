"""These operators quantize, dequantize and multiply integers."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import FLOAT32, is_float
from fastnorm.graph.rules.quantized import integer_product
from fastnorm.graph.translating import require
from fastnorm.onnx.element_types import element_type
from fastnorm.onnx.translations.standard.windows import (
    AUTO_PADS,
    ConvAttributes,
    as_image,
    conv_geometry,
    conv_windows,
    like_input,
    paddings_of,
)
from fastnorm.onnx.translations.table import Context, along, constant_beside, known_array, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.quantized import DEQUANTIZE, QUANTIZE

# This is in quantization steps of the result. Float32 holds such a bias to within a 256th of a step.
_LARGEST_FLOAT_BIAS = 2**16


def _is_type(kinds: str) -> Callable[[int], bool]:
    return lambda code: not code or ((dtype := element_type(code)) is not None and dtype.kind in kinds)


def zero_point(context: Context, zero: Traced | None, dtype: DTypeLike | None) -> Traced:
    """A zero point that is left out is 0."""
    return context.zeros((), dtype) if zero is None else zero


def _spread(parameter: Traced, x: Traced, axis: int, block_size: int = 0) -> Traced:
    """Broadcast a scale or zero point that is given per tensor, per axis or per block against x."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis_index(axis, x.ndim)
    if not block_size:
        require(
            parameter.shape == x.shape[axis : axis + 1], f"shape {parameter.shape} does not fit axis {axis}"
        )
        return along(parameter, axis, x.ndim)
    require(block_size > 0, f"block_size must not be negative, and is {block_size}")
    grid = *x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :]
    require(
        parameter.shape == grid,
        f"blocks of {block_size} need scales and zero points of shape {grid}, not {parameter.shape}",
    )
    repeated = np.repeat(parameter, min(block_size, x.shape[axis]), axis)
    return repeated[(*[slice(None)] * axis, slice(x.shape[axis]))]


def _quantized(x: Traced, scale: Traced, zero: Traced) -> Traced:
    require(
        zero.dtype.kind in "iu" and zero.dtype.itemsize <= 2, f"quantizing to {zero.dtype} is not supported"
    )
    return apply(QUANTIZE, x.astype(FLOAT32, copy=False), scale.astype(FLOAT32, copy=False), zero)


# Saturation concerns only 8-bit floats, which are refused.
@translates("com.microsoft.QuantizeLinear", keeps_type=False, output_dtype=(0,), precision=(0,))
@translates("QuantizeLinear", keeps_type=False, output_dtype=_is_type("iu"), precision=(0, 1))
def _quantize(
    context: Context,
    x: Traced,
    scale: Traced,
    zero: Traced | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Traced:
    zero = zero_point(context, zero, element_type(output_dtype) if output_dtype else np.uint8)
    return _quantized(x, _spread(scale, x, axis, block_size), _spread(zero, x, axis, block_size))


@translates("com.microsoft.DequantizeLinear", keeps_type=False, output_dtype=(0,))
@translates("DequantizeLinear", keeps_type=False, output_dtype=_is_type("fV"))
def _dequantize(
    context: Context,
    x: Traced,
    scale: Traced,
    zero: Traced | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Traced:
    require(x.dtype.kind in "iu" and is_float(scale.dtype), f"dequantizing {x.dtype} is not supported")
    scales, zeros = (
        _spread(parameter, x, axis, block_size) for parameter in (scale, zero_point(context, zero, x.dtype))
    )
    floats = apply(DEQUANTIZE, x, scales.astype(FLOAT32, copy=False), zeros)
    return floats.astype(element_type(output_dtype) if output_dtype else scale.dtype, copy=False)


@translates("DynamicQuantizeLinear", keeps_type=False)
def _dynamic_quantize(context: Context, x: Traced) -> tuple[Traced, Traced, Traced]:
    ends = x if x.size else context.zeros((), x.dtype)
    low, high = np.minimum(ends.min(), 0), np.maximum(ends.max(), 0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = np.rint(-low / scale).clip(0, 255).astype(np.uint8)
    return _quantized(x, scale, zero), scale, zero


def _by_row(parameter: Traced) -> Traced:
    """Reshape a parameter of the left factor, where a vector has a number for each row."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


@translates("MatMulInteger", keeps_type=False)
def _matmul_integer(
    context: Context, a: Traced, b: Traced, a_zero: Traced | None = None, b_zero: Traced | None = None
) -> Traced:
    b_zero = zero_point(context, b_zero, b.dtype)
    b_zero = b_zero.reshape(()) if b_zero.size == 1 else b_zero
    return integer_product(a, _by_row(zero_point(context, a_zero, a.dtype)), b, b_zero, None)


def _may_add_as_floats(bias: Traced, multipliers: Traced) -> bool:
    """A float bias fuses into the product. But rounding a huge one would move a sum that it cancels."""
    levels = known_array(bias.astype(FLOAT32) * multipliers)
    return levels is not None and bool((abs(levels) < _LARGEST_FLOAT_BIAS).all())


def requantized(
    sums: Traced, bias: Traced | None, multipliers: Traced, scale: Traced, zero: Traced
) -> Traced:
    """Quantize ``(sums + bias) * multipliers``, where the sums and the bias are integers."""
    require(scale.size == zero.size == 1, "a result with several scales is not supported")
    multipliers = multipliers / scale.astype(FLOAT32).reshape(())
    if bias is not None and _may_add_as_floats(bias, multipliers):
        levels = sums.astype(FLOAT32) * multipliers + bias.astype(FLOAT32) * multipliers
    else:
        levels = (sums if bias is None else sums + bias).astype(FLOAT32) * multipliers
    return _quantized(levels, constant_beside(multipliers, np.ones((), FLOAT32)), zero.reshape(()))


@translates("QLinearMatMul", keeps_type=False)
def _qlinear_matmul(
    context: Context,
    a: Traced,
    a_scale: Traced,
    a_zero: Traced | None,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced | None,
    scale: Traced,
    zero: Traced,
) -> Traced:
    b_scale = b_scale.reshape(()) if b_scale.size == 1 else b_scale
    multipliers = _by_row(a_scale).astype(FLOAT32) * b_scale.astype(FLOAT32)
    return requantized(_matmul_integer(context, a, b, a_zero, b_zero), None, multipliers, scale, zero)


def _sums_by_planes(
    x: Traced, weight: Traced, zero: Traced, weight_zero: Traced, given: ConvAttributes
) -> Traced:
    """Convolve with one axis fewer for each tap along the first spatial axis, and add up the results."""
    strides, dilations, spans = conv_windows(x, weight, given)
    first, *inner_paddings = paddings_of(x, spans, strides, given.auto_pad, given.pads)
    pads = [pair[side] for side in (0, 1) for pair in inner_paddings]
    inner = ConvAttributes("NOTSET", dilations[1:], given.group, None, pads, strides[1:])
    if given.auto_pad.startswith("SAME"):
        inner = inner._replace(auto_pad=given.auto_pad, pads=None)
    batch, channels, depth, *plane = x.shape
    before, after = (np.broadcast_to(zero, (batch, channels, count, *plane)) for count in first)
    padded, room = np.concatenate([before, x, after], 2), depth + sum(first) - spans[0] + 1
    require(room > 0 and weight.size, f"weights of shape {weight.shape} do not fit shape {x.shape}")
    outputs = (room - 1) // strides[0] + 1

    def of_tap(tap: int) -> Traced:
        planes = padded[:, :, tap * dilations[0] : tap * dilations[0] + room : strides[0]].swapaxes(1, 2)
        images = planes.reshape(batch * outputs, channels, *plane)
        return _image_sums(images, weight[:, :, tap], zero, weight_zero, inner)

    sums = reduce(operator.add, map(of_tap, range(weight.shape[2])))
    return sums.reshape(batch, outputs, *sums.shape[1:]).swapaxes(1, 2)


def _image_sums(
    x: Traced, weight: Traced, zero: Traced, weight_zero: Traced, given: ConvAttributes
) -> Traced:
    """The result for a 1-D input is an image of one row."""
    if x.ndim > 4:
        return _sums_by_planes(x, weight, zero, weight_zero, given)
    geometry, filters = conv_geometry(x, weight, given), as_image(weight)
    return integer_product(as_image(x), zero, filters, _spread(weight_zero, filters, 0), geometry)


def _sums(
    context: Context,
    x: Traced,
    weight: Traced,
    zero: Traced | None,
    weight_zero: Traced | None,
    **attributes: Any,
) -> Traced:
    zero, weight_zero = zero_point(context, zero, x.dtype), zero_point(context, weight_zero, weight.dtype)
    require(zero.size == 1, "x must have one zero point")
    return _image_sums(x, weight, zero.reshape(()), weight_zero, ConvAttributes(**attributes))


@translates("ConvInteger", keeps_type=False, attributes=ConvAttributes._fields, auto_pad=AUTO_PADS)
def _conv_integer(
    context: Context,
    x: Traced,
    weight: Traced,
    zero: Traced | None = None,
    weight_zero: Traced | None = None,
    **attributes: Any,
) -> Traced:
    return like_input(_sums(context, x, weight, zero, weight_zero, **attributes), x)


@translates("QLinearConv", keeps_type=False, attributes=ConvAttributes._fields, auto_pad=AUTO_PADS)
def _qlinear_conv(
    context: Context,
    x: Traced,
    x_scale: Traced,
    x_zero: Traced | None,
    weight: Traced,
    weight_scale: Traced,
    weight_zero: Traced | None,
    scale: Traced,
    zero: Traced,
    bias: Traced | None = None,
    **attributes: Any,
) -> Traced:
    sums = _sums(context, x, weight, x_zero, weight_zero, **attributes)
    multipliers = x_scale.reshape(()) * _spread(weight_scale, sums, 1)
    bias = None if bias is None else _spread(bias, sums, 1)
    return like_input(requantized(sums, bias, multipliers, scale, zero), x)
