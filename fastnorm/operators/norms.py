"""The norms. All take moments over some axes and then an affine pass, so they share one description.

With the option ``statistics``, a norm that measures its input also returns the mean and the variance,
one value for each group in C order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    FLOAT32,
    Shape,
    epsilon,
    float_type,
    floats,
    is_real,
    shaped,
)
from fastnorm.arrays.memory import lies_in, order_of
from fastnorm.arrays.region import Region, placeholder
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.elementwise.copies import copied, deliver
from fastnorm.launch.norm import batch_norms, group_norms, layer_norms
from fastnorm.launch.norm import layout as _norm_layout
from fastnorm.launch.norm.gradients import differentiate, survived_rounding
from fastnorm.launch.norm.normalize import add_and_normalize, normalize, required
from fastnorm.operators.base import (
    Gradients,
    Hlo,
    Operator,
    Options,
    along,
    count_over,
    float_like,
    other_axes,
    reduced_shape,
)
from fastnorm.operators.elementwise import before_activation, lower_activation, widened

_ACTIVATION = ("activation", "negative_slope")
# Elements. The backward kernel measures short rows while they are in its registers.
_FEWEST_SAVED, _SMALLEST_SAVED_GROUP = 1 << 17, 257


class Grouping(NamedTuple):
    """Seen with the shape `view`, x has its moments taken over `axes`."""

    view: Shape
    axes: tuple[int, ...]
    weight_axes: tuple[int, ...]  # of x itself


def _layout(name: str, x: np.ndarray, options: Options) -> _norm_layout.Layout:
    """The kernel's layout. Asking for it checks the options."""
    if "axis" in options:
        return _norm_layout.over_axes(name, x, options["axis"])
    if name == "group_norm":
        return _norm_layout.by_group(name, x, options["channel_axis"], options["num_groups"])
    if name == "instance_norm":
        return _norm_layout.by_instance(name, x, options["channel_axis"])
    return _norm_layout.by_channel(name, x, options["channel_axis"])


def grouping(name: str, shape: Shape, options: Options) -> Grouping:
    if "axis" in options:
        axis = options["axis"]
        axes = _norm_layout.normalized_axes(name, tuple(axis) if isinstance(axis, list) else axis, len(shape))
        return Grouping(shape, axes, axes)
    channel = options["channel_axis"] % len(shape)
    if name not in ("group_norm", "instance_norm"):
        return Grouping(shape, other_axes(len(shape), [channel]), (channel,))
    groups = options.get("num_groups", shape[channel])
    view = (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])
    return Grouping(view, other_axes(len(view), [0, channel]), (channel,))


def _check_shape(name: str, argument: str, value: Array, shape: Shape) -> None:
    if type(value) is not Region or value.shape != shape or not is_real(value.dtype):
        shaped(name, argument, value, shape)


def _infer(name: str, names: Sequence[str], x: np.ndarray, *others: Any, **options: Any) -> Any:
    x = placeholder(x.shape, float_type(x.dtype))
    layout = _layout(name, x, options)
    for argument, value in zip(names, others):
        if value is not None or argument not in ("weight", "bias"):
            _check_shape(name, argument, value, x.shape if argument == "residual" else layout.weight_shape)
    epsilon(name, options.get("eps", 1.0), zero_allowed="batch" not in name)
    fused_activation(name, options.get("activation"), options.get("negative_slope", 0.0))
    if name == "batch_norm_train":
        _norm_layout.channel_count(name, x.shape, options["channel_axis"])
    elif not options.get("statistics"):
        return (x, x) if "residual" in names else x
    view, axes, _ = grouping(name, x.shape, options)
    statistic = placeholder([view[axis] for axis in other_axes(len(view), axes)], layout.compute)
    return x, statistic, statistic


def _job(
    name: str,
    queue: Queue,
    x: Array,
    *others: Array | None,
    out: Any = None,
    epilogue: Epilogue | None = None,
    statistics: bool = False,
    **options: Any,
) -> Any:
    if type(x) is not Region:
        x = floats(name, "x", x)
    elif x.dtype != float_type(x.dtype):
        x = copied(queue, x, float_type(x.dtype), order_of(x))
    layout, inputs = _layout(name, x, options), dict(zip(INPUT_NAMES[name][1:], others))
    settings = inputs.get("weight"), inputs.get("bias"), float(options.get("eps", 0.0))
    centred = "rms" not in name
    if "residual" in inputs:
        return add_and_normalize(queue, name, layout, x, inputs["residual"], *settings, centred, out)
    fused = fused_activation(name, options.get("activation"), options.get("negative_slope", 0.0))
    norm = partial(normalize, queue, name, layout, x, *settings)
    if "mean" in inputs:
        mean, var = (required(queue, name, one, inputs[one], layout) for one in list(inputs)[:2])
        return norm(out, True, fused, mean, var, True, "divisor" in inputs, epilogue)
    if not statistics and name != "batch_norm_train":
        return norm(out, centred, fused, epilogue=epilogue)
    view, axes, _ = grouping(name, x.shape, options)
    kept = other_axes(len(view), axes)
    shape, order = tuple(view[axis] for axis in kept), tuple(range(len(kept)))
    out = out or (None, np.empty(shape, layout.compute), np.empty(shape, layout.compute))
    if "axis" in options:
        # The kernel numbers the groups as they lie in memory.
        order = tuple(kept.index(axis) for axis in layout.order if axis in kept)
    mean, var = (
        one if lies_in(one, layout.compute, order) else queue.empty(shape, layout.compute, order)
        for one in out[1:]
    )
    output = norm(out[0], centred, fused, mean, var)
    return output, deliver(queue, mean, out[1]), deliver(queue, var, out[2])


def _runner(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: np.ndarray, *others: Any, statistics: bool = False, **options: Any) -> Any:
        if statistics:
            return _job(function.__name__, NOW, x, *others, statistics=True, **options)
        if "num_groups" in options:
            return function(x, options.pop("num_groups"), *others, **options)
        return function(x, *others, **options)

    return run


def _affine(result: np.ndarray, x: Hlo, axes: Sequence[int], weight: Hlo, bias: Hlo, options: Options) -> Hlo:
    if weight is not None:
        x = x * along(weight.astype(x.dtype), axes, x.shape)
    if bias is not None:
        x = x + along(bias.astype(x.dtype), axes, x.shape)
    return lower_activation(result, x, options.get("activation"), options.get("negative_slope", 0.0))


def _rescaled(x: Hlo, axes: Sequence[int], centres: bool, peak: float, least: float) -> tuple[Hlo, Hlo, Hlo]:
    """The deviations from the mean in units that keep their squares in range, the mean, and the unit.

    The unit is at least `least`, and otherwise brings the largest deviation near to `peak`.
    """
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    # Halves cannot overflow in a difference, and one of the values as a pivot leaves a constant group 0.
    pivot = np.where(np.isfinite(first), first * 0.5, 0) if centres else 0
    halves, tiny = x * 0.5 - pivot, float(np.finfo(x.dtype).tiny)
    half_unit = np.clip(abs(halves).max(axes, keepdims=True) / peak, max(least / 2, tiny), 0.5 / tiny / peak)
    scaled = halves / half_unit
    offset = scaled.mean(axes, keepdims=True)
    return scaled - offset if centres else scaled, (pivot + offset * half_unit) * 2, half_unit * 2


def _lower(name: str, results: Any, x: Hlo, weight: Hlo, bias: Hlo = None, **options: Any) -> Any:
    view, axes, weight_axes = grouping(name, x.shape, options)
    root_eps = math.sqrt(options["eps"])
    deviations, mean, unit = _rescaled(widened(x).reshape(view), axes, "rms" not in name, 1, root_eps)
    var = np.square(deviations).mean(axes, keepdims=True)
    spread = var + np.square(root_eps / unit)
    normalized = (deviations / np.sqrt(np.where(spread == 0, 1, spread))).reshape(x.shape)
    if not isinstance(results, tuple):
        return _affine(results, normalized, weight_axes, weight, bias, options)
    output = _affine(results[0], normalized, weight_axes, weight, bias, options)
    return output, mean.reshape(results[1].shape), (var * unit * unit).reshape(results[1].shape)


def _lower_with_residual(name: str, results: Any, x: Hlo, residual: Hlo, *affine: Hlo, **options: Any) -> Any:
    total = x.astype(results[0].dtype) + residual.astype(results[0].dtype)
    return _lower(name, results[0], total, *affine, **options), total


def _batch_norm_operands(x: Hlo, axis: int, weight: Hlo, bias: Hlo) -> list[Hlo]:
    return [
        np.broadcast_to(x.constant(default), (x.shape[axis],)) if one is None else one.astype(x.dtype)
        for one, default in ((weight, 1), (bias, 0))
    ]


def _lower_training(results: Any, x: Hlo, weight: Hlo, bias: Hlo, **options: Any) -> Any:
    eps, axis = float(options["eps"]), options["channel_axis"] % x.ndim
    # The instruction's epsilon is a float32, and must be nothing beside a variance that was scaled down.
    if results[1].dtype != FLOAT32 or not 1e-30 < eps <= 1:
        return _lower("batch_norm_train", results, x, weight, bias, **options)
    # XLA subtracts the squared mean from the mean square, which is accurate only for centred input.
    x, mean, unit = _rescaled(widened(x), other_axes(x.ndim, [axis]), True, 2.0**40, 1)
    operands = _batch_norm_operands(x, axis, weight, bias)
    y, _, var = x.emit(
        "batch_norm_training", (x, *results[1:]), x, *operands, epsilon=eps, feature_index=axis
    )
    return _affine(results[0], y, (), None, None, options), mean.ravel(), var * unit.ravel() * unit.ravel()


def _lower_inference(result: np.ndarray, x: Hlo, mean: Hlo, var: Hlo, *affine: Hlo, **options: Any) -> Hlo:
    x, eps, axis = widened(x), float(options["eps"]), options["channel_axis"] % x.ndim
    mean, var, attribute = mean.astype(x.dtype), var.astype(x.dtype), float(np.float32(min(eps, 1e38)))
    if x.dtype != FLOAT32 and attribute != eps:
        # The instruction's epsilon is a float32.
        var = var + (eps - attribute)
    operands = *_batch_norm_operands(x, axis, *affine), mean, var
    y = x.emit("batch_norm_inference", x, x, *operands, epsilon=attribute, feature_index=axis)
    return _affine(result, y, (), None, None, options)


def _lower_channel_norm(
    result: np.ndarray, x: Hlo, mean: Hlo, divisor: Hlo, *affine: Hlo, **options: Any
) -> Hlo:
    x, axes = widened(x), [options["channel_axis"] % x.ndim]
    mean, divisor = (along(one.astype(x.dtype), axes, x.shape) for one in (mean, divisor))
    return _affine(result, (x - mean) / divisor, axes, affine[0], affine[1], options)


def _through_activation(
    function: Callable[..., Any], gradient: Callable[..., Gradients]
) -> Callable[..., Gradients]:
    def whole(grad: Any, result: Any, *inputs: Any, **options: Any) -> Gradients:
        activation, slope = (options.pop(name, None) for name in _ACTIVATION)
        given = {name: one for name, one in options.items() if name != "saved"}
        plain = partial(_runner(function), *inputs, **given)
        if not isinstance(grad, tuple):
            return gradient(
                before_activation(grad, result, plain, activation, slope), result, *inputs, **options
            )
        first = np.zeros_like(result[0]) if grad[0] is None else grad[0]
        first = before_activation(first, result[0], lambda: plain()[0], activation, slope)
        return gradient((first, *grad[1:]), result, *inputs, **options)

    return whole


def _saving(function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Keeps the statistics, in the kernel's order, where checking them costs less than measuring again."""
    name = function.__name__

    def saving(x: np.ndarray, weight: Any, bias: Any = None, **options: Any) -> tuple[Any, Any]:
        if x.size >= _FEWEST_SAVED:
            x, centred = floats(name, "x", x), "rms" not in name
            layout, (view, axes, _) = _layout(name, x, options), grouping(name, x.shape, options)
            if (count := count_over(view, axes)) >= _SMALLEST_SAVED_GROUP:
                mean, var = np.empty((2, x.size // count), layout.compute)
                fused = fused_activation(name, options.get("activation"), options.get("negative_slope", 0.0))
                eps = epsilon(name, options["eps"])
                result = normalize(NOW, name, layout, x, weight, bias, eps, None, centred, fused, mean, var)
                return result, (mean, var) if survived_rounding(mean, var, eps) else None
        return _runner(function)(x, weight, *[bias] * (name != "rms_norm"), **options), None

    return saving


def _measured_gradient(
    name: str,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    weight: Any,
    *__: object,
    saved: Any = None,
    **options: Any,
) -> Gradients:
    x, eps = floats(name, "x", x), epsilon(name, options["eps"])
    return differentiate(
        name, _layout(name, x, options), grad, x, weight, eps, "rms" not in name, *saved or ()
    )


def _with_residual(backward: Callable[..., Any]) -> Callable[..., Gradients]:
    def gradient(
        grads: Any, results: Any, _x: Any, _residual: Any, weight: Any, *_: object, **options: Any
    ) -> Gradients:
        dx, *of_affine = backward(grads[0], results[1], weight, **options)
        if grads[1] is not None:
            dx += grads[1]
        return dx, dx, *of_affine

    return gradient


def _training_gradient(
    grads: Any, results: Any, x: np.ndarray, weight: Any, _: object, **options: Any
) -> Gradients:
    (grad, of_mean, of_var), (_, mean, var) = grads, results
    dx, dweight, dbias = batch_norms.batch_norm_backward(grad, x, mean, var, weight, **options)
    if of_mean is None and of_var is None:
        return dx, dweight, dbias
    axes = grouping("batch_norm_train", x.shape, options).axes
    count, spread = count_over(x.shape, axes), reduced_shape(x.shape, axes)
    if of_mean is not None:
        dx = dx + of_mean.reshape(spread) / count
    if of_var is not None:
        # The mean was rounded, and a difference from it may not fit the dtype.
        halves = x.astype(float) / 2 - mean.reshape(spread) / 2
        dx = dx + (halves - (halves / count).sum(axes, keepdims=True)) * (4 / count) * of_var.reshape(spread)
    return dx, dweight, dbias


def _inference_gradient(
    grad: np.ndarray, _: object, x: np.ndarray, mean: Any, var: Any, weight: Any, __: object, **options: Any
) -> Gradients:
    dx, dweight, dbias = batch_norms.batch_norm_backward(
        grad, x, mean, var, weight, training=False, **options
    )
    spread = var.astype(float) + options["eps"]
    gain = np.ones_like(spread) if weight is None else weight.astype(float)
    return dx, lambda: -gain / np.sqrt(spread) * dbias, lambda: -gain / 2 * dweight / spread, dweight, dbias


def _channel_gradient(
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    mean: Any,
    divisor: Any,
    weight: Any,
    __: object,
    **options: Any,
) -> Gradients:
    # Batch norm divides by a power of two near the divisor, whose own square may not fit the dtype.
    most = np.finfo(COMPUTE_TYPES[grad.dtype]).maxexp // 2 - 32
    divisor, weight = divisor.astype(float), weight.astype(float)
    unit = np.ldexp(1.0, np.frexp(divisor)[1].clip(-most, most))
    rest = unit / divisor
    dx, moment, dbias = batch_norms.batch_norm_backward(
        grad, x, mean, unit * unit, weight * rest, eps=math.ulp(0), training=False, **options
    )
    dweight = moment * rest
    return dx, -weight * (dbias / divisor), -weight * (dweight / divisor), dweight, dbias


def _norm(
    function: Callable[..., Any],
    inputs: str,
    gradient: Callable[..., Gradients] | None = None,
    lower: Callable[..., Any] | None = None,
) -> Operator:
    """Without a `gradient` of its own, it measures its input and saves what it found."""
    name, names = function.__name__, inputs.split()
    several = "residual" in names or name == "batch_norm_train"
    INPUT_NAMES[name] = ("x", *names)
    BY_FUNCTION[function] = operator = Operator(
        name,
        _runner(function),
        partial(_infer, name, names),
        _through_activation(function, gradient or partial(_measured_gradient, name)),
        lower or partial(_lower_with_residual if several else _lower, name),
        job=partial(_job, name),
        saving=None if gradient else _saving(function),
        keeps_inputs=True,
        keeps_result=several,
        overwrites=() if several else (0,),
        takes_epilogue=not several,
    )
    return operator


INPUT_NAMES: dict[str, tuple[str, ...]] = {}
# From the function on arrays. A public function finds its operator here.
BY_FUNCTION: dict[Callable[..., Any], Operator] = {}
LAYER_NORM = _norm(layer_norms.layer_norm, "weight bias")
RMS_NORM = _norm(layer_norms.rms_norm, "weight")
GROUP_NORM = _norm(group_norms.group_norm, "weight bias")
INSTANCE_NORM = _norm(group_norms.instance_norm, "weight bias")
ADD_LAYER_NORM = _norm(
    layer_norms.add_layer_norm, "residual weight bias", _with_residual(layer_norms.layer_norm_backward)
)
ADD_RMS_NORM = _norm(
    layer_norms.add_rms_norm, "residual weight", _with_residual(layer_norms.rms_norm_backward)
)
CHANNEL_NORM = _norm(
    batch_norms.channel_norm, "mean divisor weight bias", _channel_gradient, _lower_channel_norm
)
BATCH_NORM_TRAIN = _norm(
    batch_norms.batch_norm_train,
    "weight bias",
    _training_gradient,
    _lower_training,
)
BATCH_NORM = _norm(
    batch_norms.batch_norm,
    "mean var weight bias",
    _inference_gradient,
    _lower_inference,
)


def _lower_running_update(results: Any, *inputs: Hlo, momentum: float, count: int | None) -> tuple[Hlo, Hlo]:
    old_mean, old_var, mean, var = (one.astype(results[0].dtype) for one in inputs)
    momentum, correction = float(momentum), 1.0 if count is None else float(count / (count - 1))
    return (1 - momentum) * old_mean + momentum * mean, (1 - momentum) * old_var + momentum * correction * var


RUNNING_UPDATE = Operator(
    "update_running_stats",
    batch_norms.update_running_stats,
    lambda *inputs, **options: tuple(map(float_like, batch_norms.update_running_stats(*inputs, **options))),
    lower=_lower_running_update,
)
