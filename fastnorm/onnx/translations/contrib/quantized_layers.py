"""ONNX Runtime's quantized operators are standard ones between Dequantize and Quantize."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastnorm.onnx.ir import Attribute
from fastnorm.onnx.translations.standard import recurrent  # noqa: F401
from fastnorm.onnx.translations.standard.quantized import requantized, zero_point
from fastnorm.onnx.translations.standard.windows import (
    AUTO_PADS,
    Numbers,
    as_image,
    like_input,
    paddings_of,
    per_axis,
)
from fastnorm.onnx.translations.table import TRANSLATIONS, Context, along, standard, translates
from fastnorm.operators.base import Traced

_LSTM = TRANSLATIONS["LSTM"]


def _dequantized(
    context: Context, x: Traced, scale: Traced | None, zero: Traced | None, *, axis: int = 1
) -> Traced:
    return standard("DequantizeLinear", context, x, scale, zero, axis=axis)


def _quantized(
    context: Context, x: Traced, scale: Traced | None, zero: Traced | None, like: Traced
) -> Traced:
    return standard("QuantizeLinear", context, x, scale, zero_point(context, zero, like.dtype))


def _register_binary(name: str) -> None:
    @translates(f"com.microsoft.QLinear{name}")
    def translate(context: Context, *inputs: Traced) -> Traced:
        a, b = _dequantized(context, *inputs[:3]), _dequantized(context, *inputs[3:6])
        scale, zero = (*inputs[6:], None)[:2]
        return _quantized(context, standard(name, context, a, b), scale, zero, inputs[0])


def _average_pool(
    context: Context,
    x: Traced,
    *,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Traced:
    """Unlike AveragePool, `count_include_pad` here also counts the part of a window beyond the padding."""
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    means = standard(
        "AveragePool", context, x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window
    )
    if not count_include_pad:
        return means
    sizes, steps = per_axis(x, "kernel_shape", kernel_shape, 1), per_axis(x, "strides", strides, 1)
    means, paddings = as_image(means), paddings_of(x, sizes, steps, auto_pad, pads)
    for axis, (size, step, padding) in enumerate(zip(sizes, steps, paddings), 2):
        length = as_image(x).shape[axis] + sum(padding)
        if size > 1 and (ceil_mode or length < size):
            counts = np.minimum(context.number(length) - context.arange(means.shape[axis]) * step, size)
            means = means * along(counts.astype(np.float32) / size, axis, means.ndim)
    return like_input(means, x)


def _register_unary(
    name: str, *names: str, function: Callable[..., Traced] | None = None, **limits: Any
) -> None:
    """`function` takes the place of the standard operator of that name."""
    on_floats = function or partial(standard, name)

    @translates(f"com.microsoft.QLinear{name}", attributes=[*names, *limits], **limits)
    def translate(
        context: Context, x: Traced, *quantization: Traced, opset: int = 0, **attributes: Attribute
    ) -> Traced:
        channels_last = attributes.pop("channels_last", 0)
        # Unlike Softmax's own, this default does not change with the opset.
        attributes = {"axis": -1, **attributes} if name == "Softmax" else attributes
        x_scale, x_zero, scale, zero = (*quantization, None)[:4]
        x = x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if channels_last else x
        floats = _dequantized(context, x, x_scale, x_zero)
        result = _quantized(
            context, on_floats(context._replace(opset=opset or 13), floats, **attributes), scale, zero, x
        )
        return np.moveaxis(result, 1, -1) if channels_last else result


_register_binary("Add")
_register_binary("Mul")
_register_unary("Sigmoid")
_register_unary("LeakyRelu", "alpha")
_register_unary("Softmax", "axis", "opset")
_register_unary("GlobalAveragePool", "channels_last")
_register_unary(
    "AveragePool",
    "ceil_mode",
    "channels_last",
    "count_include_pad",
    "kernel_shape",
    "pads",
    "strides",
    function=_average_pool,
    auto_pad=AUTO_PADS,
)


@translates("com.microsoft.QLinearConcat", keeps_type=False)
def _concat(context: Context, scale: Traced, zero: Traced | None, *parts: Traced, axis: int) -> Traced:
    floats = [_dequantized(context, *parts[first : first + 3]) for first in range(0, len(parts), 3)]
    return _quantized(context, standard("Concat", context, *floats, axis=axis), scale, zero, parts[0])


@translates("com.microsoft.QLinearWhere", keeps_type=False)
def _where(context: Context, condition: Traced, *inputs: Traced) -> Traced:
    a, b = _dequantized(context, *inputs[:3]), _dequantized(context, *inputs[3:6])
    scale, zero = inputs[6:]
    return _quantized(context, np.where(condition, a, b), scale, zero, inputs[0])


def _gate_weights(context: Context, weight: Traced, scale: Traced, zero: Traced) -> Traced:
    """The weights are stored transposed, with one scale for each direction or for each of its columns."""
    directions, _, columns = weight.shape
    scales, zeros = (
        np.broadcast_to(parameter.reshape(directions, -1), (directions, columns)).reshape(-1)
        for parameter in (scale, zero)
    )
    rows = weight.mT.reshape(directions * columns, -1)
    return _dequantized(context, rows, scales, zeros, axis=0).reshape(directions, columns, -1)


# The input and the state stay floats, where ONNX Runtime quantizes them.
@translates("com.microsoft.DynamicQuantizeLSTM", None, True, _LSTM.attributes, **_LSTM.limits)  # type: ignore[arg-type]
def _lstm(
    context: Context, x: Traced, weight: Traced, recurrence: Traced, *inputs: Traced, **attributes: Attribute
) -> tuple[Traced, ...]:
    weights = _gate_weights(context, weight, *inputs[5:7]), _gate_weights(context, recurrence, *inputs[7:])
    return standard("LSTM", context, x, *weights, *inputs[:5], **attributes)


@translates("com.microsoft.QGemm", keeps_type=False)
def _gemm(
    context: Context,
    a: Traced,
    a_scale: Traced,
    a_zero: Traced | None,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced | None,
    bias: Traced | None = None,
    scale: Traced | None = None,
    zero: Traced | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Traced:
    sums = standard("MatMulInteger", context, a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    gains = alpha * a_scale.reshape(()) * b_scale
    if scale is not None:
        return requantized(sums, bias, gains, scale, zero_point(context, zero, a.dtype))
    floats = sums.astype(np.float32) * gains
    return floats if bias is None else floats + bias.astype(np.float32) * gains
