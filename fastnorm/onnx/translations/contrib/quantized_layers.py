"""ONNX Runtime's operators on bytes. Each is a standard one between Dequantize and Quantize."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.standard import recurrent  # noqa: F401
from fastnorm.onnx.translations.standard.quantized import requantized
from fastnorm.onnx.translations.standard.windows import (
    AUTO_PADS,
    Numbers,
    as_image,
    like_input,
    paddings_of,
    per_axis,
)
from fastnorm.onnx.translations.table import TRANSLATIONS, Context, standard, translates

_LSTM = TRANSLATIONS["LSTM"]


def _floats(context: Context, x: Tracer, scale: Any, zero: Any, axis: int = 1) -> Any:
    return standard("DequantizeLinear", context, x, scale, zero, axis=axis)


def _bytes(context: Context, x: Tracer, scale: Any, zero: Any, like: Tracer) -> Any:
    zero = context.full((), np.zeros((), like.dtype)) if zero is None else zero
    return standard("QuantizeLinear", context, x, scale, zero)


def _of_two(name: str) -> None:
    @translates(f"com.microsoft.QLinear{name}")
    def translate(context: Context, *inputs: Any) -> Any:
        a, b = _floats(context, *inputs[:3]), _floats(context, *inputs[3:6])
        scale, zero = (*inputs[6:], None)[:2]
        return _bytes(context, standard(name, context, a, b), scale, zero, inputs[0])


def _average_pool(
    context: Context,
    x: Tracer,
    *,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tracer:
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
            means = means * (counts.astype(np.float32) / size).reshape(-1, *[1] * (means.ndim - 1 - axis))
    return like_input(means, x)


def _of_one(
    name: str, *attributes: str, function: Callable[..., Tracer] | None = None, **limits: Any
) -> None:
    """`function` takes the place of the standard operator of that name."""
    on_floats = function or partial(standard, name)

    @translates(f"com.microsoft.QLinear{name}", attributes=[*attributes, *limits], **limits)
    def translate(context: Context, x: Tracer, *grids: Any, opset: int = 0, **given: Any) -> Any:
        channels_last = given.pop("channels_last", 0)
        # Unlike Softmax's own, this default does not change with the opset.
        given = {"axis": -1, **given} if name == "Softmax" else given
        x_scale, x_zero, scale, zero = (*grids, None)[:4]
        x = x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if channels_last else x
        floats = _floats(context, x, x_scale, x_zero)
        result = _bytes(
            context, on_floats(context._replace(opset=opset or 13), floats, **given), scale, zero, x
        )
        return np.moveaxis(result, 1, -1) if channels_last else result


_of_two("Add")
_of_two("Mul")
_of_one("Sigmoid")
_of_one("LeakyRelu", "alpha")
_of_one("Softmax", "axis", "opset")
_of_one("GlobalAveragePool", "channels_last")
_of_one(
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
def _concat(context: Context, scale: Tracer, zero: Tracer | None, *parts: Any, axis: int) -> Any:
    floats = [_floats(context, *parts[first : first + 3]) for first in range(0, len(parts), 3)]
    return _bytes(context, standard("Concat", context, *floats, axis=axis), scale, zero, parts[0])


@translates("com.microsoft.QLinearWhere", keeps_type=False)
def _where(context: Context, condition: Tracer, *inputs: Any) -> Any:
    a, b = _floats(context, *inputs[:3]), _floats(context, *inputs[3:6])
    scale, zero = inputs[6:]
    return _bytes(context, np.where(condition, a, b), scale, zero, inputs[0])


def _gate_weights(context: Context, weight: Tracer, scale: Any, zero: Any) -> Any:
    """They are stored transposed, with one scale for each direction or for each of its columns."""
    ways, _, columns = weight.shape
    scales, zeros = (
        np.broadcast_to(one.reshape(ways, -1), (ways, columns)).reshape(-1) for one in (scale, zero)
    )
    rows = weight.mT.reshape(ways * columns, -1)
    return _floats(context, rows, scales, zeros, axis=0).reshape(ways, columns, -1)


# The input and the state stay floats, where ONNX Runtime rounds them to bytes.
@translates("com.microsoft.DynamicQuantizeLSTM", None, True, _LSTM.attributes, **_LSTM.limits)  # type: ignore[arg-type]
def _lstm(context: Context, x: Tracer, weight: Tracer, recurrence: Tracer, *inputs: Any, **given: Any) -> Any:
    weights = _gate_weights(context, weight, *inputs[5:7]), _gate_weights(context, recurrence, *inputs[7:])
    return standard("LSTM", context, x, *weights, *inputs[:5], **given)


@translates("com.microsoft.QGemm", keeps_type=False)
def _gemm(
    context: Context,
    a: Tracer,
    a_scale: Tracer,
    a_zero: Tracer | None,
    b: Tracer,
    b_scale: Tracer,
    b_zero: Tracer | None,
    bias: Tracer | None = None,
    scale: Tracer | None = None,
    zero: Tracer | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    sums = standard("MatMulInteger", context, a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    gains = alpha * a_scale.reshape(()) * b_scale
    if scale is not None:
        zero = context.full((), np.zeros((), a.dtype)) if zero is None else zero
        return requantized(sums, bias, gains, scale, zero)
    floats = sums.astype(np.float32) * gains
    return floats if bias is None else floats + bias.astype(np.float32) * gains
