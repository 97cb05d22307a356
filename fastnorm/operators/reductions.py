"""Reductions, which keep their axes with length 1, softmax and cumulative sums."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise import large_arrays, reductions
from fastnorm.launch.elementwise.formulas import evaluate
from fastnorm.operators.base import (
    Gradients,
    Hlo,
    Operator,
    Traced,
    builder,
    count_over,
    float_like,
    like,
    other_axes,
    reduced_shape,
    wide,
)
from fastnorm.operators.elementwise import widened
from fastnorm.operators.options import Axes, AxisOptions, ReduceOptions


def _reduce_job(name: str, queue: Queue, x: Array, axes: Axes, out: Array, ddof: float = 0) -> object:
    if not reductions.can_reduce(name, x):
        return NotImplemented
    reductions.reduce(queue, name, x, axes, out, ddof)
    return None


def _reduction(
    function: Callable[..., object],
    gradient: Callable[..., Gradients] | None,
    lower: Callable[..., Hlo],
    *,
    keeps_values: bool = False,
) -> Operator[ReduceOptions]:
    name = function.__name__

    def run(options: ReduceOptions, x: np.ndarray) -> np.ndarray:
        return large_arrays.reduction(name, x, options.axes, options.ddof)

    def in_numpy(options: ReduceOptions, x: np.ndarray) -> np.ndarray:
        return large_arrays.in_numpy(name, x, options.axes, options.ddof)

    def infer(options: ReduceOptions, x: np.ndarray) -> np.ndarray:
        dtype = large_arrays.reduction(name, np.zeros(1, x.dtype), (0,)).dtype
        return placeholder(reduced_shape(x.shape, options.axes), dtype)

    def job(options: ReduceOptions, queue: Queue, x: Array, out: Array) -> object:
        return _reduce_job(name, queue, x, options.axes, out, options.ddof)

    return Operator(
        name,
        run,
        infer,
        gradient,
        lower,
        job=job,
        on_lengths=in_numpy,
        in_numpy=in_numpy,
        keeps_inputs=keeps_values,
        keeps_result=keeps_values,
    )


def _reduce(instruction: str, x: Hlo, axes: Axes, start: float) -> Hlo:
    dropped = placeholder([x.shape[axis] for axis in other_axes(x.ndim, axes)], x.dtype)
    total = builder(x).emit(
        "reduce", dropped, x, builder(x).constant(start), body=instruction, dimensions=axes
    )
    return total.reshape(reduced_shape(x.shape, axes))


def _lower_total(instruction: str, start: int, options: ReduceOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axes, x = options.axes, x.astype(result.dtype)
    return _reduce(instruction, widened(x) if is_float(x.dtype) else x, axes, start).astype(result.dtype)


def _lower_mean(options: ReduceOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axes, ddof = options
    total = _reduce("add", widened(x.astype(result.dtype)), axes, 0)
    return (total / max(count_over(x.shape, axes) - float(ddof), 0)).astype(result.dtype)


def _lower_var(options: ReduceOptions, result: np.ndarray, x: Hlo) -> Hlo:
    x = widened(x.astype(result.dtype))
    return _lower_mean(options, result, np.square(x - x.mean(options.axes, keepdims=True)))


def extremes(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _lower_extreme(instruction: str, options: ReduceOptions, _: np.ndarray, x: Hlo) -> Hlo:
    axes = options.axes
    if not count_over(x.shape, axes):
        raise ValueError(f"stablehlo: shape {x.shape} has no {instruction} over its empty axes {axes}")
    return _reduce(instruction, x, axes, extremes(x.dtype)[instruction == "minimum"])


def _var_rule(x: Traced, mean: Traced, factor: Traced) -> Traced:
    return factor * (x - mean)


def _var_gradient(options: ReduceOptions, grad: np.ndarray, var: np.ndarray, x: np.ndarray) -> Gradients:
    count, grad = count_over(x.shape, options.axes), wide(grad)
    # Where all values are equal, the root in `std` sends infinity. PyTorch's gradient there is 0.
    # A half type's variance may also be 0 by underflow.
    is_flat = (var == 0) & ~np.isfinite(grad) if x.itemsize == 2 else var == 0
    factor = np.asarray(2 * np.where(is_flat, 0, grad) / (count - options.ddof))
    mean = np.asarray(reductions.total(x, options.axes) / count)
    return (evaluate(_var_rule, x.dtype, x, mean, factor),)


def _prod_gradient(options: ReduceOptions, grad: np.ndarray, _: np.ndarray, x: np.ndarray) -> Gradients:
    """Multiplies the values before each element by those after it. Division would fail at zeros."""
    axes, kept = options.axes, other_axes(x.ndim, options.axes)
    moved = wide(x).transpose(*kept, *axes)
    rows = moved.reshape(count_over(x.shape, kept), count_over(x.shape, axes))
    cofactors = np.ones_like(rows)
    cofactors[:, 1:] = rows[:, :-1].cumprod(1)
    cofactors[:, :-1] *= rows[:, :0:-1].cumprod(1)[:, ::-1]
    return (grad * cofactors.reshape(moved.shape).transpose(np.argsort([*kept, *axes])),)


def _extreme_gradient(
    options: ReduceOptions, grad: np.ndarray, result: np.ndarray, x: np.ndarray
) -> Gradients:
    chosen, grad = np.asarray(large_arrays.of_elements(np.equal, x, result)), wide(grad)
    share = grad / large_arrays.reduction("sum", chosen, options.axes).astype(grad.dtype)
    return (large_arrays.where(chosen, np.asarray(share, x.dtype), np.zeros((), x.dtype)),)


SUM = _reduction(
    np.sum,
    lambda options, grad, _, x: (np.broadcast_to(grad, x.shape),),
    partial(_lower_total, "add", 0),
)
MEAN = _reduction(
    np.mean,
    lambda options, grad, _, x: (
        np.broadcast_to((wide(grad) / count_over(x.shape, options.axes)).astype(x.dtype), x.shape),
    ),
    _lower_mean,
)
VAR = _reduction(np.var, _var_gradient, _lower_var, keeps_values=True)
MAX = _reduction(np.max, _extreme_gradient, partial(_lower_extreme, "maximum"), keeps_values=True)
MIN = _reduction(np.min, _extreme_gradient, partial(_lower_extreme, "minimum"), keeps_values=True)
PROD = _reduction(np.prod, _prod_gradient, partial(_lower_total, "multiply", 1), keeps_values=True)


def _position(function: Callable[..., object], extreme: str) -> Operator[AxisOptions]:
    def lower(options: AxisOptions, result: np.ndarray, x: Hlo) -> Hlo:
        axis = options.axis
        indices = builder(x).emit("iota", placeholder(x.shape, result.dtype), iota_dimension=axis)
        found = (x == getattr(x, extreme)(axis, keepdims=True)) | (x != x)
        return np.where(found, indices, x.shape[axis]).min(axis, keepdims=True)

    return Operator[AxisOptions](
        function.__name__,
        lambda options, x: large_arrays.arg_extreme(function.__name__, x, options.axis),
        lambda options, x: placeholder(reduced_shape(x.shape, [options.axis]), np.intp),
        lower=lower,
        in_numpy=lambda options, x: getattr(x, function.__name__)(options.axis, keepdims=True),
        job=lambda options, queue, x, out: _reduce_job(function.__name__, queue, x, (options.axis,), out),
    )


ARGMAX, ARGMIN = _position(np.argmax, "max"), _position(np.argmin, "min")


def _lower_softmax(options: AxisOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axis = options.axis
    if not x.size:
        return x.astype(result.dtype)
    x = widened(x)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(result.dtype)


def _softmax_rule(y: Traced, grad: Traced, mean: Traced) -> Traced:
    return y * (grad - mean)


def _softmax_gradient(options: AxisOptions, grad: np.ndarray, y: np.ndarray, _: np.ndarray) -> Gradients:
    axis = options.axis
    products = evaluate(np.multiply, COMPUTE_TYPES[y.dtype], y, grad)
    out = products if products.dtype == y.dtype else y.dtype
    return (evaluate(_softmax_rule, out, y, grad, reductions.total(products, (axis,))),)


SOFTMAX = Operator[AxisOptions](
    "softmax",
    lambda options, x, out=None: reductions.softmax_now(x, options.axis, out),
    lambda options, x: float_like(x),
    _softmax_gradient,
    _lower_softmax,
    job=lambda options, queue, x, out: reductions.softmax(queue, x, options.axis, out),
    keeps_result=True,
    overwrites="x",
    strided=True,
)


def _lower_log_softmax(options: AxisOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axis = options.axis
    if x.size:
        x = widened(x)
        x = x - x.max(axis, keepdims=True)
        x = x - np.log(np.exp(x).sum(axis, keepdims=True))
    return x.astype(result.dtype)


def _log_softmax_rule(grad: Traced, y: Traced, sums: Traced) -> Traced:
    return grad - np.exp(y) * sums


LOG_SOFTMAX = replace(
    SOFTMAX,
    name="log_softmax",
    run=lambda options, x, out=None: reductions.softmax_now(x, options.axis, out, logarithm=True),
    gradient=lambda options, g, y, _: (
        evaluate(_log_softmax_rule, y.dtype, g, y, reductions.total(g, (options.axis,))),
    ),
    lower=_lower_log_softmax,
    job=lambda options, queue, x, out: reductions.softmax(queue, x, options.axis, out, logarithm=True),
)


def _cumsum_gradient(options: AxisOptions, grad: np.ndarray, _: np.ndarray, x: np.ndarray) -> Gradients:
    axis = options.axis
    backwards, sums = np.flip(grad, axis), NOW.empty(grad.shape, grad.dtype)
    if not reductions.can_reduce("sum", grad):
        return (np.flip(wide(backwards).cumsum(axis), axis),)
    reductions.cumsum(NOW, backwards, axis, np.flip(sums, axis))
    return (sums,)


def _lower_cumsum(options: AxisOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axis = options.axis
    if not x.size:
        return x
    x = widened(x) if is_float(x.dtype) else x
    window = reduced_shape(x.shape, other_axes(x.ndim, [axis]))
    padding = np.array([(length - 1, 0) for length in window])
    sums = builder(x).emit(
        "reduce_window", x, x, builder(x).constant(0), body="add", window_dimensions=window, padding=padding
    )
    return sums.astype(result.dtype)


CUMSUM = Operator[AxisOptions](
    "cumsum",
    lambda options, x: large_arrays.cumsum(x, options.axis),
    lambda options, x: like(x),
    _cumsum_gradient,
    _lower_cumsum,
    in_numpy=lambda options, x: np.cumsum(x, options.axis, x.dtype),
    job=lambda options, queue, x, out: (
        NotImplemented if x.dtype == bool else reductions.cumsum(queue, x, options.axis, out)
    ),
    overwrites="x",
)


def _accumulation(ufunc: np.ufunc) -> Operator[AxisOptions]:
    return Operator[AxisOptions](
        f"{ufunc.__name__}.accumulate",
        lambda options, x: ufunc.accumulate(x, options.axis, x.dtype),
        lambda _, x: like(x),
    )


CUMPROD, LOG_CUMSUM_EXP = _accumulation(np.multiply), _accumulation(np.logaddexp)
