"""Arithmetic, activations, reductions and matrix products."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastnorm import functional
from fastnorm.arrays.arguments import is_float
from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.standard.casts import rounded
from fastnorm.onnx.translations.table import Context, listed, require, standard, translates, where, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Operator
from fastnorm.operators.elementwise import ERF, GELU, GELU_TANH, USUAL_SLOPE
from fastnorm.operators.formulas import softplus
from fastnorm.operators.options import AxisOptions
from fastnorm.operators.products import DETERMINANT
from fastnorm.operators.reductions import CUMPROD, CUMSUM, LOG_CUMSUM_EXP, extremes

_SAME_TYPE = {
    **{
        name: name.lower()
        for name in "Abs Ceil Floor Exp Log Sqrt Reciprocal Sign Sin Cos Tan Sinh Cosh Tanh".split()
    },
    **{f"A{name}": f"arc{name}" for name in "sin cos tan sinh cosh tanh".split()},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{"Log1p": "log1p", "Expm1": "expm1"},
    **{
        "Add": "add",
        "Sub": "subtract",
        "Mul": "multiply",
        "Neg": "negative",
        "Round": "rint",
        "MatMul": "matmul",
    },
    **{"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not"},
}
_TESTS = {
    **{"Equal": "equal", "Less": "less", "Greater": "greater", "IsNaN": "isnan"},
    **{"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
}


def _by_ufunc(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda _, *inputs: ufunc(*inputs)


for _name, _ufunc in (_SAME_TYPE | _TESTS).items():
    translates(_name, keeps_type=_name in _SAME_TYPE)(_by_ufunc(getattr(np, _ufunc)))
translates("Erf")(lambda _, x: apply(ERF, x))
translates("Div")(lambda _, a, b: a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b)
translates("Mod")(lambda _, a, b, *, fmod=0: (np.fmod if fmod else np.remainder)(rounded(a), rounded(b)))
translates("BitShift", direction=("LEFT", "RIGHT"))(
    lambda _, x, bits, *, direction: (np.left_shift if direction == "LEFT" else np.right_shift)(x, bits)
)
translates("Sum")(lambda _, *terms: reduce(np.add, terms))
translates("Mean")(lambda _, *terms: reduce(np.add, map(widened, terms)) / len(terms))
translates("Max")(lambda _, *terms: reduce(np.maximum, terms))
translates("Min")(lambda _, *terms: reduce(np.minimum, terms))
translates("Where", keeps_type=False)(lambda _, condition, a, b: np.where(condition, a, b))


def _holds(dtype: np.dtype, value: Any) -> bool:
    """Whether a value is known to lose nothing in a cast."""
    known = value.value.data
    return value.dtype == dtype or (
        value.size == 1 and known is not None and known.astype(dtype).item() == known.item()
    )


@translates("Pow")
def _pow(_: Context, base: Any, exponent: Any) -> Any:
    if is_float(base.dtype) and _holds(base.dtype, exponent):
        return np.power(base, exponent.astype(base.dtype))
    if is_float(exponent.dtype):
        return np.power(base.astype(float), exponent.astype(float))
    if is_float(base.dtype):
        # Large integers are all even as floats, so the odd part, which decides the sign, goes apart.
        base, odd = base.astype(float), np.fmod(exponent, 2)
        return np.power(base, (exponent - odd).astype(float)) * np.power(base, odd.astype(float))
    # Products wrap alike in every integer type. Of negative powers, only those of 1 and -1 reach 1.
    negative = exponent < 0
    power = np.power(base.astype(np.uint64), np.where(negative, exponent % 2, exponent).astype(np.uint64))
    return np.where(negative & (abs(base) != 1), 0, power.astype(base.dtype))


@translates("Clip")
def _clip(_: Context, x: Any, low: Any = None, high: Any = None) -> Any:
    bounds = [None if bound is None else bound.reshape(()) for bound in (low, high)]
    if is_float(x.dtype):
        # A bound that is left out is the largest finite number, so infinities are clipped too.
        largest = np.nextafter(np.array(np.inf, x.dtype), np.zeros((), x.dtype))
        bounds = [
            np.asarray(limit) if one is None else one for one, limit in zip(bounds, (-largest, largest))
        ]
    return x.clip(*bounds)


@translates("IsInf", keeps_type=False)
def _is_inf(_: Context, x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return np.isinf(rounded(x)) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


def _elu(x: Any, alpha: float, width: float = 1) -> Any:
    tail = np.expm1(np.minimum(x, 0) if width == 1 else np.minimum(x, 0) / width)
    return np.where(x < 0, tail if alpha == 1 else alpha * tail, x)


translates("Relu")(lambda _, x: np.maximum(x, 0))
translates("LeakyRelu")(lambda _, x, *, alpha=0.01: x.leaky_relu(alpha))
translates("PRelu")(lambda _, x, slope: np.where(x < 0, x * slope, x))
translates("ThresholdedRelu")(lambda _, x, *, alpha=1.0: np.where(x > alpha, x, 0))
translates("Sigmoid")(lambda _, x: x.sigmoid())
translates("Swish")(lambda _, x, *, alpha=1.0: x.silu() if alpha == 1 else x * (alpha * x).sigmoid())
translates("HardSigmoid")(lambda _, x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1))
translates("HardSwish")(lambda _, x: x * (x / 6 + 0.5).clip(0, 1))
translates("Elu")(lambda _, x, *, alpha=1.0: _elu(x, alpha))
translates("Celu")(lambda _, x, *, alpha=1.0: _elu(x, alpha, alpha))
translates("Selu")(lambda _, x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * _elu(x, alpha))
translates("Shrink")(
    lambda _, x, *, bias=0.0, lambd=0.5: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))
)
translates("Softplus")(lambda _, x: softplus(x))
translates("Softsign")(lambda _, x: x / (1 + abs(x)))
translates("Mish")(lambda _, x: x * np.tanh(softplus(x)))


@translates("Gelu", approximate=("none", "tanh"))
def _gelu(_: Context, x: Any, *, approximate: str = "none") -> Any:
    return apply(GELU if approximate == "none" else GELU_TANH, x, options=USUAL_SLOPE)


translates("SwiGLU")(lambda context, a, b, *, alpha=1.0: standard("Swish", context, a, alpha=alpha) * b)
translates("GeGLU", approximate=("none", "tanh"))(
    lambda context, a, b, *, approximate="none": _gelu(context, a, approximate=approximate) * b
)


def _log_sum_exp(x: Any, axes: Any, keepdims: bool = True) -> Any:
    x = x.astype(np.result_type(x.dtype, np.float32))
    peak = _extreme("max", x, axes, True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.exp(x - peak).sum(axes, keepdims=keepdims))
    return total + peak.reshape(total.shape)


def along_one_axis(function: Callable[[Context, Any, int], Any]) -> Callable[..., Any]:
    def translate(context: Context, x: Any, *, axis: int | None = None) -> Any:
        if context.opset >= 13:
            return function(context, x, -1 if axis is None else axis)
        # Before opset 13, all axes from `axis` on count as one.
        axis = normalize_axis_index(1 if axis is None else axis, x.ndim)
        return function(context, x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)

    return translate


translates("Softmax")(along_one_axis(lambda _, x, axis: x.softmax(axis)))
translates("LogSoftmax")(along_one_axis(lambda _, x, axis: functional.log_softmax(widened(x), axis)))


def _extreme(name: str, x: Any, axes: Any, keepdims: bool) -> Any:
    if x.size:
        return getattr(x, name)(axes, keepdims=keepdims)
    return np.broadcast_to(
        x._lift(np.array(extremes(x.dtype)[name == "min"], x.dtype)), x.sum(axes, keepdims=keepdims).shape
    )


def mean(x: Any, axes: Any, keepdims: bool) -> Any:
    # NumPy widens float16 by itself, but not bfloat16.
    x = x if x.dtype == np.float16 else widened(x)
    return x.mean(axes, keepdims=keepdims) if x.size else x.sum(axes, keepdims=keepdims)


def _sum_of_squares(x: Any, axes: Any, keepdims: bool) -> Any:
    x = widened(x)
    return (x * x).sum(axes, keepdims=keepdims)


Reduction = Callable[[Any, Any, bool], Any]


def _saturated(total: Tracer, exact: Tracer) -> Tracer:
    """`exact`, or the nearest integer of its type where the float64 `total` shows that it has wrapped."""
    limits = np.iinfo(exact.dtype)
    lowest, highest = np.array([limits.min, limits.max], exact.dtype)
    # Wrapping moves a value by at least the range of its type, and rounding by far less.
    has_wrapped = abs(total - exact.astype(np.float64)) > float(limits.max) / 2
    return where(has_wrapped, where(total < 0, lowest, highest), exact)


def _is_of_lengths(x: Tracer) -> bool:
    """Arithmetic on free lengths takes no step, as long as it stays in integers."""
    return x.value.elements is not None and x.value.data is None


def _saturating(reduction: Reduction) -> Reduction:
    """As in ONNX Runtime, an integer result that its type cannot hold does not wrap."""

    def reduced(x: Tracer, axes: tuple[int, ...], keepdims: bool) -> Tracer:
        if x.dtype.kind not in "iu" or _is_of_lengths(x):
            return reduction(x, axes, keepdims)
        exact = reduction(x, axes, keepdims).astype(x.dtype, copy=False)
        return _saturated(reduction(x.astype(np.float64), axes, keepdims), exact)

    return reduced


def _sum(x: Tracer, axes: tuple[int, ...], keepdims: bool) -> Tracer:
    """Integers are summed in 64 bits. Counting is common, so those sums get no second pass as floats."""
    total = widened(x).sum(axes, keepdims=keepdims)
    if x.dtype.kind not in "iu" or x.dtype.itemsize == 8 or _is_of_lengths(x):
        return total
    return total.clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _as_floats(x: Tracer) -> Tracer:
    return widened(x) if is_float(x.dtype) else x.astype(np.float64)


def _l2_norm(x: Tracer, axes: tuple[int, ...] | int, keepdims: bool) -> Tracer:
    norm = np.sqrt(_sum_of_squares(_as_floats(x), axes, keepdims))
    if is_float(x.dtype):
        return norm
    highest = np.array(np.iinfo(x.dtype).max, x.dtype)
    return where(norm < float(highest), norm.astype(x.dtype), highest)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Mean": mean,
    "Prod": _saturating(lambda x, axes, keep: widened(x).prod(axes, keepdims=keep)),
    "Max": lambda x, axes, keep: _extreme("max", x, axes, keep),
    "Min": lambda x, axes, keep: _extreme("min", x, axes, keep),
    "L1": _saturating(lambda x, axes, keep: abs(widened(x)).sum(axes, keepdims=keep)),
    "L2": _l2_norm,
    "SumSquare": _saturating(_sum_of_squares),
    "LogSum": lambda x, axes, keep: np.log(_as_floats(x).sum(axes, keepdims=keep)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(function: Reduction) -> Callable[..., Any]:
    def translate(
        _: Context,
        x: Any,
        given: Any = None,
        *,
        axes: Any = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Any:
        chosen = listed(axes) or listed(given) or range(0 if noop_with_empty_axes else x.ndim)
        return function(x, normalize_axis_tuple(tuple(chosen), x.ndim), bool(keepdims))

    return translate


def _position(name: str) -> Callable[..., Any]:
    def translate(
        context: Context, x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Any:
        found = getattr(np.flip(x, axis) if select_last_index else x, name)(axis, keepdims=bool(keepdims))
        last = context.number(x.shape[axis] - 1)
        return (last - found if select_last_index else found).astype(np.int64)

    return translate


for _name, _function in _REDUCTIONS.items():
    translates(f"Reduce{_name}")(_reduction(_function))
for _name in ("ArgMax", "ArgMin"):
    translates(_name, keeps_type=False)(_position(_name.lower()))


@translates("LpNormalization", p=(1, 2))
def _lp_normalization(_: Context, x: Any, *, axis: int = -1, p: int = 2) -> Any:
    norm = _REDUCTIONS[f"L{p}"](x, axis, True)
    return x / np.where(norm == 0, np.inf, norm)


@translates("MeanVarianceNormalization")
def _mean_variance_normalization(_: Context, x: Any, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    axes = tuple(axes) or None
    centred = widened(x) - mean(x, axes, True)
    return centred / (np.sqrt(mean(centred * centred, axes, True)) + epsilon)


def _cumulative(operator: Operator[AxisOptions], neutral: int) -> Callable[..., Any]:
    def translate(_: Context, x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
        axis = normalize_axis_index(axis.item(), x.ndim)
        totals = apply(operator, widened(np.flip(x, axis) if reverse else x), options=AxisOptions(axis))
        if exclusive:
            widths = [(int(one == axis), 0) for one in range(x.ndim)]
            totals = np.split(np.pad(totals, widths, constant_values=neutral), [-1], axis)[0]
        return np.flip(totals, axis) if reverse else totals

    return translate


translates("CumSum")(_cumulative(CUMSUM, 0))
translates("CumProd")(_cumulative(CUMPROD, 1))
translates("LogCumSumExp")(
    lambda _, x, *, axis=0: apply(
        LOG_CUMSUM_EXP, x.astype(float), options=AxisOptions(normalize_axis_index(axis, x.ndim))
    )
)


@translates("Det")
def _det(_: Context, x: Any) -> Any:
    require(x.ndim > 1 and x.shape[-1] == x.shape[-2], f"shape {x.shape} is not that of square matrices")
    return apply(DETERMINANT, x)


@translates("Gemm")
def _gemm(
    _: Context,
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    require(b.ndim == 2, f"B must be a matrix, not of shape {b.shape}")
    a, b = (a, b) if alpha == 1 else (widened(a), widened(b))
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None or not beta else product + (c if beta == 1 else beta * c)
