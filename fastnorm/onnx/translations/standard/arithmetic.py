"""These are the arithmetic operators, activations, reductions and matrix products."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastnorm import functional
from fastnorm.arrays.arguments import is_float
from fastnorm.graph.translating import as_traced, as_tracer, require, softmax
from fastnorm.onnx.translations.standard.casts import rounded
from fastnorm.onnx.translations.table import (
    Context,
    Function,
    constant_beside,
    known_array,
    listed,
    standard,
    translates,
    widened,
)
from fastnorm.operand.syntax import Axis, apply
from fastnorm.operators.base import Operator, Traced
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
    **{name: name.lower() for name in ("Log1p", "Expm1", "Add", "MatMul")},
    **{"Sub": "subtract", "Mul": "multiply", "Neg": "negative", "Round": "rint"},
    **{"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not"},
}
_TESTS = {
    **{"Equal": "equal", "Less": "less", "Greater": "greater", "IsNaN": "isnan"},
    **{"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
}


def _by_ufunc(ufunc: np.ufunc) -> Function:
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


def _holds(dtype: np.dtype, value: Traced) -> bool:
    """Return whether a value is known to lose nothing in a cast."""
    known = known_array(value)
    return value.dtype == dtype or (
        value.size == 1 and known is not None and known.astype(dtype).item() == known.item()
    )


@translates("Pow")
def _pow(_: Context, base: Traced, exponent: Traced) -> Traced:
    if is_float(base.dtype) and _holds(base.dtype, exponent):
        return np.power(base, exponent.astype(base.dtype))
    if is_float(exponent.dtype):
        return np.power(base.astype(float), exponent.astype(float))
    if is_float(base.dtype):
        # Large integers are all even as floats, so the odd part, which decides the sign, is split off.
        base, odd = base.astype(float), np.fmod(exponent, 2)
        return np.power(base, (exponent - odd).astype(float)) * np.power(base, odd.astype(float))
    # Products wrap alike in every integer type. Of negative powers, only those of 1 and -1 reach 1.
    negative = exponent < 0
    power = np.power(base.astype(np.uint64), np.where(negative, exponent % 2, exponent).astype(np.uint64))
    return np.where(negative & (abs(base) != 1), 0, power.astype(base.dtype))


@translates("Clip")
def _clip(_: Context, x: Traced, low: Traced | None = None, high: Traced | None = None) -> Traced:
    bounds = [None if bound is None else bound.reshape(()) for bound in (low, high)]
    if is_float(x.dtype):
        # A bound that is left out is the largest finite number, so infinities are clipped too.
        largest = np.nextafter(np.array(np.inf, x.dtype), np.zeros((), x.dtype))
        bounds = [
            np.asarray(limit) if bound is None else bound for bound, limit in zip(bounds, (-largest, largest))
        ]
    return as_traced(as_tracer(x).clip(*bounds))


@translates("IsInf", keeps_type=False)
def _is_inf(_: Context, x: Traced, *, detect_negative: int = 1, detect_positive: int = 1) -> Traced:
    return np.isinf(rounded(x)) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


def _elu(x: Traced, alpha: float, width: float = 1) -> Traced:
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
def _gelu(_: Context, x: Traced, *, approximate: str = "none") -> Traced:
    return apply(GELU if approximate == "none" else GELU_TANH, x, options=USUAL_SLOPE)


translates("SwiGLU")(lambda context, a, b, *, alpha=1.0: standard("Swish", context, a, alpha=alpha) * b)
translates("GeGLU", approximate=("none", "tanh"))(
    lambda context, a, b, *, approximate="none": _gelu(context, a, approximate=approximate) * b
)


def _log_sum_exp(x: Traced, axes: Axis, keepdims: bool = True) -> Traced:
    x = x.astype(np.result_type(x.dtype, np.float32))
    peak = _extreme("max", x, axes, True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.exp(x - peak).sum(axes, keepdims=keepdims))
    return total + peak.reshape(total.shape)


def along_one_axis(function: Callable[[Context, Traced, int], Traced]) -> Function:
    def translate(context: Context, x: Traced, *, axis: int | None = None) -> Traced:
        if context.opset >= 13:
            return function(context, x, -1 if axis is None else axis)
        # Before opset 13, all axes from `axis` on count as one.
        axis = normalize_axis_index(1 if axis is None else axis, x.ndim)
        return function(context, x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)

    return translate


translates("Softmax")(along_one_axis(lambda _, x, axis: softmax(x, axis)))
translates("LogSoftmax")(along_one_axis(lambda _, x, axis: functional.log_softmax(widened(x), axis)))


def _extreme(name: str, x: Traced, axes: Axis, keepdims: bool) -> Traced:
    if x.size:
        return getattr(x, name)(axes, keepdims=keepdims)
    return np.broadcast_to(
        constant_beside(x, np.array(extremes(x.dtype)[name == "min"], x.dtype)),
        x.sum(axes, keepdims=keepdims).shape,
    )


def mean(x: Traced, axes: Axis, keepdims: bool) -> Traced:
    # NumPy widens float16 by itself, but not bfloat16.
    x = x if x.dtype == np.float16 else widened(x)
    return x.mean(axes, keepdims=keepdims) if x.size else x.sum(axes, keepdims=keepdims)


def _sum_of_squares(x: Traced, axes: Axis, keepdims: bool) -> Traced:
    x = widened(x)
    return (x * x).sum(axes, keepdims=keepdims)


Reduction = Callable[[Traced, Axis, bool], Traced]


def _saturated(total: Traced, exact: Traced) -> Traced:
    """Return `exact`, or the nearest limit of its type where the float64 `total` shows that it wrapped."""
    limits = np.iinfo(exact.dtype)
    lowest, highest = np.array([limits.min, limits.max], exact.dtype)
    # Wrapping moves a value by at least the range of its type, and rounding by far less.
    has_wrapped = abs(total - exact.astype(np.float64)) > float(limits.max) / 2
    return np.where(has_wrapped, np.where(total < 0, lowest, highest), exact)


def _is_of_lengths(x: Traced) -> bool:
    """Arithmetic on free lengths takes no step, as long as it stays in integers."""
    return as_tracer(x).value.elements is not None and known_array(x) is None


def _saturating(reduction: Reduction) -> Reduction:
    """As in ONNX Runtime, an integer result that its type cannot hold does not wrap."""

    def reduced(x: Traced, axes: Axis, keepdims: bool) -> Traced:
        if x.dtype.kind not in "iu" or _is_of_lengths(x):
            return reduction(x, axes, keepdims)
        exact = reduction(x, axes, keepdims).astype(x.dtype, copy=False)
        return _saturated(reduction(x.astype(np.float64), axes, keepdims), exact)

    return reduced


def _sum(x: Traced, axes: Axis, keepdims: bool) -> Traced:
    """Integers are summed in 64 bits. Counting is common, so those sums get no second pass as floats."""
    total = widened(x).sum(axes, keepdims=keepdims)
    if x.dtype.kind not in "iu" or x.dtype.itemsize == 8 or _is_of_lengths(x):
        return total
    return total.clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _as_floats(x: Traced) -> Traced:
    return widened(x) if is_float(x.dtype) else x.astype(np.float64)


def _l2_norm(x: Traced, axes: Axis, keepdims: bool) -> Traced:
    norm = np.sqrt(_sum_of_squares(_as_floats(x), axes, keepdims))
    if is_float(x.dtype):
        return norm
    highest = np.array(np.iinfo(x.dtype).max, x.dtype)
    return np.where(norm < float(highest), norm.astype(x.dtype), highest)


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


def _reduction(function: Reduction) -> Function:
    def translate(
        _: Context,
        x: Traced,
        given: Traced | None = None,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Traced:
        chosen = listed(axes) or listed(given) or range(0 if noop_with_empty_axes else x.ndim)
        return function(x, normalize_axis_tuple(tuple(chosen), x.ndim), bool(keepdims))

    return translate


def _position(name: str) -> Function:
    def translate(
        context: Context, x: Traced, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Traced:
        found = getattr(np.flip(x, axis) if select_last_index else x, name)(axis, keepdims=bool(keepdims))
        last = context.number(x.shape[axis] - 1)
        return (last - found if select_last_index else found).astype(np.int64)

    return translate


for _name, _function in _REDUCTIONS.items():
    translates(f"Reduce{_name}")(_reduction(_function))
for _name in ("ArgMax", "ArgMin"):
    translates(_name, keeps_type=False)(_position(_name.lower()))


@translates("LpNormalization", p=(1, 2))
def _lp_normalization(_: Context, x: Traced, *, axis: int = -1, p: int = 2) -> Traced:
    norm = _REDUCTIONS[f"L{p}"](x, axis, True)
    return x / np.where(norm == 0, np.inf, norm)


@translates("MeanVarianceNormalization")
def _mean_variance_normalization(
    _: Context, x: Traced, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Traced:
    reduced = tuple(axes) or None
    centred = widened(x) - mean(x, reduced, True)
    return centred / (np.sqrt(mean(centred * centred, reduced, True)) + epsilon)


def _cumulative(operator: Operator[AxisOptions], neutral: int) -> Function:
    def translate(
        _: Context, x: Traced, given_axis: Traced, *, exclusive: int = 0, reverse: int = 0
    ) -> Traced:
        axis = normalize_axis_index(given_axis.item(), x.ndim)
        totals = apply(operator, widened(np.flip(x, axis) if reverse else x), options=AxisOptions(axis))
        if exclusive:
            widths = [(int(index == axis), 0) for index in range(x.ndim)]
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
def _det(_: Context, x: Traced) -> Traced:
    require(x.ndim > 1 and x.shape[-1] == x.shape[-2], f"shape {x.shape} is not that of square matrices")
    return apply(DETERMINANT, x)


@translates("Gemm")
def _gemm(
    _: Context,
    a: Traced,
    b: Traced,
    c: Traced | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Traced:
    require(b.ndim == 2, f"B must be a matrix, not of shape {b.shape}")
    a, b = (a, b) if alpha == 1 else (widened(a), widened(b))
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None or not beta else product + (c if beta == 1 else beta * c)
