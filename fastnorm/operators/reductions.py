"""Reductions, which keep their axes with length 1, softmax and cumulative sums."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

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
    count_over,
    float_like,
    like,
    other_axes,
    reduced_shape,
    wide,
)
from fastnorm.operators.elementwise import widened

Axes = tuple[int, ...]


def _reduce_job(name: str, queue: Queue, x: Array, axes: Axes, out: Array, ddof: float = 0) -> Any:
    if not reductions.can_reduce(name, x):
        return NotImplemented
    return reductions.reduce(queue, name, x, axes, out, ddof)


def _reduction(
    function: Callable[..., Any],
    gradient: Callable[..., Gradients] | None,
    lower: Callable[..., Hlo],
    keeps: bool,
) -> Operator:
    name = function.__name__

    run = partial(large_arrays.reduction, name)

    def infer(x: np.ndarray, axes: Axes, **_: object) -> np.ndarray:
        return placeholder(reduced_shape(x.shape, axes), run(np.zeros(1, x.dtype), (0,)).dtype)

    return Operator(
        name,
        run,
        infer,
        gradient,
        lower,
        job=partial(_reduce_job, name),
        on_lengths=run,
        keeps_inputs=keeps,
        keeps_result=keeps,
    )


def _reduce(instruction: str, x: Hlo, axes: Axes, start: Any) -> Hlo:
    dropped = placeholder([x.shape[axis] for axis in other_axes(x.ndim, axes)], x.dtype)
    total = x.emit("reduce", dropped, x, x.constant(start), body=instruction, dimensions=axes)
    return total.reshape(reduced_shape(x.shape, axes))


def _lower_total(instruction: str, start: int, result: np.ndarray, x: Hlo, axes: Axes) -> Hlo:
    x = x.astype(result.dtype)
    return _reduce(instruction, widened(x) if is_float(x.dtype) else x, axes, start).astype(result.dtype)


def _lower_mean(result: np.ndarray, x: Hlo, axes: Axes, ddof: float = 0) -> Hlo:
    total = _reduce("add", widened(x.astype(result.dtype)), axes, 0)
    return (total / max(count_over(x.shape, axes) - float(ddof), 0)).astype(result.dtype)


def _lower_var(result: np.ndarray, x: Hlo, axes: Axes, ddof: float) -> Hlo:
    x = widened(x.astype(result.dtype))
    return _lower_mean(result, np.square(x - x.mean(axes, keepdims=True)), axes, ddof)


def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _lower_extreme(instruction: str, _: np.ndarray, x: Hlo, axes: Axes) -> Hlo:
    if not count_over(x.shape, axes):
        raise ValueError(f"stablehlo: shape {x.shape} has no {instruction} over its empty axes {axes}")
    return _reduce(instruction, x, axes, extremes(x.dtype)[instruction == "minimum"])


def _var_gradient(grad: np.ndarray, var: np.ndarray, x: np.ndarray, axes: Axes, ddof: float) -> Gradients:
    # Where all values are equal, the root in `std` sends infinity. PyTorch's gradient there is 0.
    x, grad = wide(x), np.where(var == 0, 0, wide(grad))
    return (2 * grad * (x - x.mean(axes, keepdims=True)) / (count_over(x.shape, axes) - ddof),)


def _prod_gradient(grad: np.ndarray, _: np.ndarray, x: np.ndarray, axes: Axes) -> Gradients:
    """The product of the values before each one, times that of those after. Division would fail at zeros."""
    kept = other_axes(x.ndim, axes)
    moved = wide(x).transpose(*kept, *axes)
    rows = moved.reshape(count_over(x.shape, kept), count_over(x.shape, axes))
    others = np.ones_like(rows)
    others[:, 1:] = rows[:, :-1].cumprod(1)
    others[:, :-1] *= rows[:, :0:-1].cumprod(1)[:, ::-1]
    return (grad * others.reshape(moved.shape).transpose(np.argsort([*kept, *axes])),)


def _extreme_gradient(grad: np.ndarray, result: np.ndarray, x: np.ndarray, axes: Axes) -> Gradients:
    chosen, grad = x == result, wide(grad)
    return (np.where(chosen, grad / chosen.sum(axes, keepdims=True).astype(grad.dtype), 0),)


SUM = _reduction(
    np.sum, lambda grad, _, x, axes: (np.broadcast_to(grad, x.shape),), partial(_lower_total, "add", 0), False
)
MEAN = _reduction(
    np.mean,
    lambda grad, _, x, axes: (
        np.broadcast_to((wide(grad) / count_over(x.shape, axes)).astype(x.dtype), x.shape),
    ),
    _lower_mean,
    False,
)
VAR = _reduction(np.var, _var_gradient, _lower_var, True)
MAX = _reduction(np.max, _extreme_gradient, partial(_lower_extreme, "maximum"), True)
MIN = _reduction(np.min, _extreme_gradient, partial(_lower_extreme, "minimum"), True)
PROD = _reduction(np.prod, _prod_gradient, partial(_lower_total, "multiply", 1), True)


def _position(function: Callable[..., Any], extreme: str) -> Operator:
    def lower(result: np.ndarray, x: Hlo, axis: int) -> Hlo:
        places = x.emit("iota", placeholder(x.shape, result.dtype), iota_dimension=axis)
        found = (x == getattr(x, extreme)(axis, keepdims=True)) | (x != x)
        return np.where(found, places, x.shape[axis]).min(axis, keepdims=True)

    return Operator(
        function.__name__,
        lambda x, axis: function(x, axis, keepdims=True),
        lambda x, axis: placeholder(reduced_shape(x.shape, [axis]), np.intp),
        lower=lower,
        job=lambda queue, x, axis, out: _reduce_job(function.__name__, queue, x, (axis,), out),
    )


ARGMAX, ARGMIN = _position(np.argmax, "max"), _position(np.argmin, "min")


def _lower_softmax(result: np.ndarray, x: Hlo, axis: int) -> Hlo:
    if not x.size:
        return x.astype(result.dtype)
    x = widened(x)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(result.dtype)


def _softmax_rule(y: Any, grad: Any, mean: Any) -> Any:
    return y * (grad - mean)


def _softmax_gradient(grad: np.ndarray, y: np.ndarray, _: np.ndarray, axis: int) -> Gradients:
    products = evaluate(np.multiply, COMPUTE_TYPES[y.dtype], y, grad)
    return (evaluate(_softmax_rule, products, y, grad, reductions.total(products, (axis,))),)


SOFTMAX = Operator(
    "softmax",
    reductions.softmax_now,
    lambda x, axis: float_like(x),
    _softmax_gradient,
    _lower_softmax,
    job=reductions.softmax,
    keeps_result=True,
    overwrites=(0,),
    strided=True,
)


def _lower_log_softmax(result: np.ndarray, x: Hlo, axis: int) -> Hlo:
    if x.size:
        x = widened(x)
        x = x - x.max(axis, keepdims=True)
        x = x - np.log(np.exp(x).sum(axis, keepdims=True))
    return x.astype(result.dtype)


def _log_softmax_rule(grad: Any, y: Any, sums: Any) -> Any:
    return grad - np.exp(y) * sums


LOG_SOFTMAX = replace(
    SOFTMAX,
    name="log_softmax",
    run=partial(reductions.softmax_now, logarithm=True),
    gradient=lambda g, y, _, axis: (
        evaluate(_log_softmax_rule, y.dtype, g, y, reductions.total(g, (axis,))),
    ),
    lower=_lower_log_softmax,
    job=partial(reductions.softmax, logarithm=True),
)


def _cumsum_gradient(grad: np.ndarray, _: np.ndarray, x: np.ndarray, axis: int) -> Gradients:
    backwards, sums = np.flip(grad, axis), np.empty_like(grad, order="C")
    if not reductions.can_reduce("sum", grad):
        return (np.flip(wide(backwards).cumsum(axis), axis),)
    reductions.cumsum(NOW, backwards, axis, np.flip(sums, axis))
    return (sums,)


def _lower_cumsum(result: np.ndarray, x: Hlo, axis: int) -> Hlo:
    if not x.size:
        return x
    x = widened(x) if is_float(x.dtype) else x
    window = reduced_shape(x.shape, other_axes(x.ndim, [axis]))
    padding = np.array([(length - 1, 0) for length in window])
    sums = x.emit("reduce_window", x, x, x.constant(0), body="add", window_dimensions=window, padding=padding)
    return sums.astype(result.dtype)


CUMSUM = Operator(
    "cumsum",
    lambda x, axis: np.cumsum(x, axis, x.dtype),
    lambda x, axis: like(x),
    _cumsum_gradient,
    _lower_cumsum,
    job=lambda queue, x, axis, out: (
        NotImplemented if x.dtype == bool else reductions.cumsum(queue, x, axis, out)
    ),
    overwrites=(0,),
)
