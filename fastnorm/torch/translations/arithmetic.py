"""Elementwise operators. Their operands are cast to the type that PyTorch computes in, not NumPy's."""

import math

import numpy as np
import torch
from torch import fx

from fastnorm import _imports
from fastnorm.arrays.arguments import is_float, is_half
from fastnorm.graph.trace import Tracer
from fastnorm.graph.translating import require
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.elementwise import GELU, GELU_TANH, USUAL_SLOPE
from fastnorm.torch._compat import hint
from fastnorm.torch._tensors import DTYPES
from fastnorm.torch.translations.table import (
    TRANSLATIONS,
    AtenCall,
    TensorOrNumber,
    Translation,
    rounded,
    translates,
)

_SAME_NAME = "abs ceil cos exp expm1 floor log1p maximum minimum reciprocal sin sqrt tanh trunc"
_UFUNCS = {name: name for name in _SAME_NAME.split()} | {
    "neg": "negative",
    "clamp_min clamp_min.Tensor": "maximum",
    "clamp_max clamp_max.Tensor": "minimum",
    "bitwise_not": "invert",
    **{f"bitwise_{name}.Tensor bitwise_{name}.Scalar": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"logical_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")},
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _by_ufunc(ufunc: np.ufunc) -> Translation:
    return lambda call, *inputs: ufunc(*map(call.promoted, inputs))


def _comparison(ufunc: np.ufunc) -> Translation:
    def translate(call: AtenCall, a: TensorOrNumber, b: TensorOrNumber) -> Traced:
        examples = fx.node.map_arg(call.node.args, lambda node: hint(node.meta["val"]))
        dtype = DTYPES[torch.result_type(*examples)]
        return ufunc(call.promoted(a, dtype), call.promoted(b, dtype))

    return translate


for _names, _ufunc in _UFUNCS.items():
    translates(_names)(_by_ufunc(getattr(np, _ufunc)))
for _name, _test in _COMPARISONS.items():
    translates(f"{_name}.Tensor {_name}.Scalar")(_comparison(_test))
for _name in ("silu", "sigmoid"):
    translates(_name)(lambda call, x, name=_name: getattr(call.operand(x), name)())

translates("round")(lambda call, x: np.rint(x) if is_float(x.dtype) else x)
translates("isnan")(lambda _, x: np.isnan(x))
translates("isinf")(lambda _, x: np.isinf(x))
translates("sign sgn")(lambda call, x: call.operand(x > 0) - call.operand(x < 0))
translates("rsqrt")(lambda call, x: 1 / np.sqrt(call.operand(x)))
translates("log")(lambda call, x: np.log(x) if x.dtype == np.float64 else _logarithm(call, x, math.e))
translates("log2")(lambda call, x: _logarithm(call, x, 2))
translates("log10")(lambda call, x: _logarithm(call, x, 10))
translates("erf")(lambda call, x: _imports.load("scipy.special").erf(call.operand(x)))
translates("leaky_relu")(lambda call, x, slope: call.operand(x).leaky_relu(slope))
translates("_prelu_kernel")(lambda _, x, slope: np.where(x < 0, x * slope, x))
translates("hardsigmoid")(lambda call, x: (call.operand(x) + 3).clip(0, 6) / 6)
translates("hardswish")(lambda call, x: call.operand(x) * (call.operand(x) + 3).clip(0, 6) / 6)
translates("where.self")(lambda call, test, a, b: np.where(test, call.operand(a), call.operand(b)))
translates("masked_fill.Scalar masked_fill.Tensor")(
    lambda call, x, mask, value: np.where(mask, call.filler(value), call.operand(x))
)
translates("_to_copy")(lambda call, x: rounded(x, call.dtype))
TRANSLATIONS["prims.convert_element_type.default"] = lambda call, x, _: rounded(x, call.dtype)


def _logarithm(call: AtenCall, x: Traced, base: float) -> Traced:
    """Models take a logarithm's floor for a bucket. Rounded from float64, it is exact at powers."""
    require(call.dtype != np.float64, "it would not be exact at powers in float64")
    wide = call.operand(call.operand(x), np.dtype(float))
    return call.operand(np.log(wide) * (1 / math.log(base)))


def _is_one(value: TensorOrNumber) -> bool:
    return type(value) in (int, float) and value == 1


def _factor(call: AtenCall, value: TensorOrNumber) -> Traced:
    """PyTorch does not round a single factor or divisor to a half type."""
    return call.promoted(value) if isinstance(value, Tracer) and value.ndim else call.operand(value)


@translates("mul.Tensor mul.Scalar")
def _multiply(call: AtenCall, x: TensorOrNumber, factor: TensorOrNumber) -> Traced:
    return call.promoted(x) if _is_one(factor) else call.promoted(x) * _factor(call, factor)


@translates("div.Tensor div.Scalar true_divide.Tensor")
def _true_divide(call: AtenCall, x: TensorOrNumber, divisor: TensorOrNumber) -> Traced:
    return call.promoted(x) if _is_one(divisor) else call.promoted(x) / _factor(call, divisor)


translates("add.Tensor add.Scalar")(lambda call, a, b, alpha: call.promoted(a) + _multiply(call, b, alpha))
translates("sub.Tensor sub.Scalar")(lambda call, a, b, alpha: call.promoted(a) - _multiply(call, b, alpha))
translates("rsub.Tensor rsub.Scalar")(lambda call, a, b, alpha: call.promoted(b) - _multiply(call, a, alpha))


@translates("relu")
def _relu(call: AtenCall, x: Traced) -> Traced:
    return np.maximum(call.operand(x), 0)


@translates("gelu")
def _gelu(call: AtenCall, x: Traced, *, approximate: str) -> Traced:
    return apply(GELU if approximate == "none" else GELU_TANH, call.operand(x), options=USUAL_SLOPE)


@translates("clamp clamp.Tensor hardtanh")
def _clamp(call: AtenCall, x: Traced, low: TensorOrNumber | None, high: TensorOrNumber | None) -> Traced:
    x = call.operand(x)
    x = x if low is None else np.maximum(x, call.operand(low))
    return x if high is None else np.minimum(x, call.operand(high))


@translates("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(call: AtenCall, x: TensorOrNumber, exponent: TensorOrNumber) -> Traced:
    base = call.promoted(x)
    if type(exponent) in (int, float) and exponent in (2, 3):
        return base * base if exponent == 2 else base * base * base
    require(is_float(call.dtype), "it is a power of integers")
    if type(exponent) in (int, float) and exponent == -2:
        return 1 / (base * base)
    if type(exponent) is float and abs(exponent) == 0.5 and call.dtype != np.float16:
        return np.sqrt(base) if exponent > 0 else 1 / np.sqrt(base)
    return np.power(base, call.promoted(exponent))


def _division_operands(call: AtenCall, a: TensorOrNumber, b: TensorOrNumber) -> tuple[Traced, Traced]:
    require(is_float(call.dtype) or not (isinstance(b, Tracer) or b == 0), "an integer divisor may be zero")
    return call.promoted(a), call.promoted(b)


translates("remainder.Scalar remainder.Tensor")(
    lambda call, a, b: np.remainder(*_division_operands(call, a, b))
)
translates("fmod.Scalar fmod.Tensor")(lambda call, a, b: np.fmod(*_division_operands(call, a, b)))


@translates("div.Tensor_mode div.Scalar_mode")
def _divide(call: AtenCall, a: TensorOrNumber, b: TensorOrNumber, *, rounding_mode: str | None) -> Traced:
    if not rounding_mode:
        return _true_divide(call, a, b)
    require(not is_half(call.dtype), "PyTorch rounds its steps to a half type")
    a, b = _division_operands(call, a, b)
    if rounding_mode == "floor":
        return a // b
    return np.trunc(a / b) if is_float(call.dtype) else (a - np.fmod(a, b)) // b


translates("floor_divide")(lambda call, a, b: _divide(call, a, b, rounding_mode="floor"))
