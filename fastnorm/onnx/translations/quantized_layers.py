"""ONNX Runtime's operators on bytes. Each is a standard one between Dequantize and Quantize."""

from typing import Any

import numpy as np

from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations import recurrent  # noqa: F401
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


def _of_one(name: str, *attributes: str, **limits: Any) -> None:
    @translates(f"com.microsoft.QLinear{name}", attributes=[*attributes, *limits], **limits)
    def translate(context: Context, x: Tracer, *grids: Any, opset: int = 0, **given: Any) -> Any:
        given.pop("channels_last", None)
        # Unlike Softmax's own, this default does not change with the opset.
        given = {"axis": -1, **given} if name == "Softmax" else given
        x_scale, x_zero, scale, zero = (*grids, None)[:4]
        floats = standard(
            name, context._replace(opset=opset or 13), _floats(context, x, x_scale, x_zero), **given
        )
        return _bytes(context, floats, scale, zero, x)


_of_two("Add")
_of_two("Mul")
_of_one("Sigmoid")
_of_one("LeakyRelu", "alpha")
_of_one("Softmax", "axis", "opset")
_of_one("GlobalAveragePool", channels_last=(0,))
_of_one(
    "AveragePool",
    "auto_pad",
    "ceil_mode",
    "count_include_pad",
    "kernel_shape",
    "pads",
    "strides",
    channels_last=(0,),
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
    floats = sums.astype(np.float32) * gains
    floats = floats if bias is None else floats + bias.astype(np.float32) * gains
    return floats if scale is None else _bytes(context, floats, scale, zero, a)
