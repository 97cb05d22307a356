"""The norms. All take moments over some axes and then an affine pass, so they share one description."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    FLOAT32,
    Shape,
    epsilon,
    flag,
    float_type,
    floats,
    is_real,
    real_array,
    shaped,
)
from fastnorm.arrays.memory import lies_in, order_of
from fastnorm.arrays.region import Region, placeholder
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.elementwise.copies import copied, deliver
from fastnorm.launch.norm import layout as _norm_layout
from fastnorm.launch.norm import running_stats
from fastnorm.launch.norm.gradients import differentiate
from fastnorm.launch.norm.normalize import add_and_normalize, normalize, required
from fastnorm.operators.base import (
    Gradients,
    Hlo,
    Operator,
    along,
    builder,
    count_over,
    float_like,
    other_axes,
    reduced_shape,
)
from fastnorm.operators.elementwise import before_activation, lower_activation, widened
from fastnorm.operators.options import NormOptions, RunningUpdateOptions

Arrays = tuple[np.ndarray, ...]
# A norm gives its output alone, or with its statistics or the sum with its residual.
Results = np.ndarray | Arrays

# These count elements. The backward kernel measures short rows while they are in its registers.
_FEWEST_SAVED, _SMALLEST_SAVED_GROUP = 1 << 17, 257


class Span(Enum):
    """A span says which elements share a mean and a variance."""

    AXES = auto()  # those along the option `axis`
    GROUP = auto()  # a sample's, in a group of channels
    INSTANCE = auto()  # a sample's, in one channel
    BATCH = auto()  # all in one channel


@dataclass(frozen=True)
class Norm:
    """These traits tell the norms apart."""

    name: str
    inputs: tuple[str, ...]
    span: Span
    centres: bool = True
    has_eps: bool = True
    trains: bool = False  # it always returns its statistics


class Grouping(NamedTuple):
    """Seen with the shape `view`, x has its moments taken over `axes`."""

    view: Shape
    axes: tuple[int, ...]
    weight_axes: tuple[int, ...]  # of x itself


def _layout(norm: Norm, x: Array, options: NormOptions, name: str = "") -> _norm_layout.NormLayout:
    """Returns the kernel's layout, and checks the options on the way."""
    name = name or norm.name
    if norm.span is Span.AXES:
        return _norm_layout.over_axes(name, x, options.axis)
    if norm.span is Span.GROUP:
        return _norm_layout.by_group(name, x, options.channel_axis, options.num_groups)
    if norm.span is Span.INSTANCE:
        return _norm_layout.by_instance(name, x, options.channel_axis)
    return _norm_layout.by_channel(name, x, options.channel_axis)


def grouping(norm: Norm, shape: Shape, options: NormOptions) -> Grouping:
    if norm.span is Span.AXES:
        axis = tuple(options.axis) if isinstance(options.axis, list) else options.axis
        axes = _norm_layout.normalized_axes(norm.name, axis, len(shape))
        return Grouping(shape, axes, axes)
    channel = options.channel_axis % len(shape)
    if norm.span is Span.BATCH:
        return Grouping(shape, other_axes(len(shape), [channel]), (channel,))
    groups = options.num_groups if norm.span is Span.GROUP else shape[channel]
    view = (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])
    return Grouping(view, other_axes(len(view), [0, channel]), (channel,))


def _check_shape(name: str, argument: str, value: Array | None, shape: Shape) -> None:
    if type(value) is not Region or value.shape != shape or not is_real(value.dtype):
        shaped(name, argument, cast(Array, value), shape)


def _infer(norm: Norm, options: NormOptions, x: np.ndarray, *parameters: np.ndarray | None) -> Results:
    name, x = norm.name, placeholder(x.shape, float_type(x.dtype))
    layout = _layout(norm, x, options)
    for argument, value in zip(norm.inputs[1:], parameters):
        if value is not None or argument not in ("weight", "bias"):
            _check_shape(name, argument, value, x.shape if argument == "residual" else layout.weight_shape)
    if norm.has_eps:
        epsilon(name, options.eps, zero_allowed=norm.span is not Span.BATCH)
    fused_activation(name, options.activation, options.negative_slope)
    if norm.trains:
        _norm_layout.channel_count(name, x.shape, options.channel_axis)
    elif not options.statistics:
        return (x, x) if "residual" in norm.inputs else x
    view, axes, _ = grouping(norm, x.shape, options)
    statistic = placeholder([view[axis] for axis in other_axes(len(view), axes)], layout.compute)
    return x, statistic, statistic


def _job(
    norm: Norm,
    options: NormOptions,
    queue: Queue,
    x: Array,
    *parameters: Any,
    out: Any = None,
    epilogue: Epilogue | None = None,
) -> Array | tuple[Array, ...]:
    name, centred = norm.name, norm.centres
    if type(x) is not Region:
        x = floats(name, "x", x)
    elif x.dtype != float_type(x.dtype):
        x = copied(queue, x, float_type(x.dtype), order_of(x))
    layout, inputs = _layout(norm, x, options), dict(zip(norm.inputs[1:], parameters))
    settings = inputs.get("weight"), inputs.get("bias"), float(options.eps)
    if "residual" in inputs:
        return add_and_normalize(queue, name, layout, x, inputs["residual"], *settings, centred, out)
    fused = fused_activation(name, options.activation, options.negative_slope)
    launch = partial(normalize, queue, name, layout, x, *settings)
    if "mean" in inputs:
        mean, var = (
            required(queue, name, argument, inputs[argument], layout) for argument in list(inputs)[:2]
        )
        return launch(out, True, fused, mean, var, True, "divisor" in inputs, epilogue)
    if not (options.statistics or norm.trains):
        return launch(out, centred, fused, epilogue=epilogue)
    view, axes, _ = grouping(norm, x.shape, options)
    kept = other_axes(len(view), axes)
    shape, order = tuple(view[axis] for axis in kept), tuple(range(len(kept)))
    if out is None or len(out) == 1:
        out = out and out[0], queue.empty(shape, layout.compute), queue.empty(shape, layout.compute)
    if norm.span is Span.AXES:
        # The kernel numbers the groups as they lie in memory.
        order = tuple(kept.index(axis) for axis in layout.order if axis in kept)
    mean, var = (
        statistic if lies_in(statistic, layout.compute, order) else queue.empty(shape, layout.compute, order)
        for statistic in out[1:]
    )
    output = launch(out[0], centred, fused, mean, var)
    return output, deliver(queue, mean, out[1]), deliver(queue, var, out[2])


def _run(
    norm: Norm, options: NormOptions, x: np.ndarray, *parameters: Any, out: np.ndarray | None = None
) -> Any:
    """The inputs may be anything that converts to an array. Only a norm without a residual takes `out`."""
    name, (eps, axis, _, _, activation, slope, statistics) = norm.name, options
    x = floats(name, "x", x)
    if norm.inputs[1] == "weight" and not (statistics or norm.trains):
        # The commonest norms skip what `_job` sorts out, which takes longer than a small kernel.
        weight, bias, centres = parameters[0], parameters[1] if norm.centres else None, norm.centres
        if norm.span is Span.AXES and type(x) is np.ndarray:
            plain_rows = kernels.norms_and_images[x.dtype].normalize_plain_rows
            if (result := plain_rows(x, weight, bias, axis, eps, centres, out)) is not None:
                return result
        layout, fused = _layout(norm, x, options), fused_activation(name, activation, slope)
        return normalize(NOW, name, layout, x, weight, bias, epsilon(name, eps), out, centres, fused)
    if norm.has_eps:
        epsilon(name, options.eps, zero_allowed=norm.span is not Span.BATCH)
    else:
        parameters = tuple(real_array(name, *pair) for pair in zip(norm.inputs[1:], parameters))
    if norm.trains:
        _norm_layout.channel_count(name, x.shape, options.channel_axis)
    return _job(norm, options, NOW, x, *parameters, out=(out,) if norm.trains else out)


def backward(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray | None,
    *statistics: np.ndarray,
    training: object = True,
) -> Gradients:
    """Returns the gradients of x, the weight and the bias. Only batch norm has a mean and a variance."""
    name = f"{norm.name}_backward"
    x, frozen = floats(name, "x", x), not flag(name, "training", training)
    if statistics and not frozen:
        _norm_layout.channel_count(name, x.shape, options.channel_axis)
    layout, eps = _layout(norm, x, options, name), epsilon(name, options.eps, zero_allowed=not statistics)
    mean = var = None
    if statistics:
        mean, var = (required(NOW, name, *pair, layout) for pair in zip(("mean", "var"), statistics))
    return differentiate(NOW, name, layout, grad, x, weight, eps, norm.centres, mean, var, frozen)


def _affine(
    result: np.ndarray,
    x: Hlo,
    axes: Sequence[int],
    weight: Hlo | None,
    bias: Hlo | None,
    options: NormOptions,
) -> Hlo:
    if weight is not None:
        x = x * along(weight.astype(x.dtype), axes, x.shape)
    if bias is not None:
        x = x + along(bias.astype(x.dtype), axes, x.shape)
    return lower_activation(result, x, options.activation, options.negative_slope)


def _rescaled(x: Hlo, axes: Sequence[int], centres: bool, peak: float, least: float) -> tuple[Hlo, Hlo, Hlo]:
    """Returns the deviations from the mean, scaled to keep their squares in range, the mean, and the scale.

    The scale is at least `least`, and otherwise brings the largest deviation near to `peak`.
    """
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    # Halves cannot overflow in a difference, and one of the values as a pivot leaves a constant group 0.
    pivot = np.where(np.isfinite(first), first * 0.5, 0) if centres else 0
    halves, tiny = x * 0.5 - pivot, float(np.finfo(x.dtype).tiny)
    half_scale = np.clip(abs(halves).max(axes, keepdims=True) / peak, max(least / 2, tiny), 0.5 / tiny / peak)
    scaled = halves / half_scale
    offset = scaled.mean(axes, keepdims=True)
    return scaled - offset if centres else scaled, (pivot + offset * half_scale) * 2, half_scale * 2


def _lower(
    norm: Norm, options: NormOptions, results: Results, x: Hlo, weight: Hlo | None, bias: Hlo | None = None
) -> Results:
    view, axes, weight_axes = grouping(norm, x.shape, options)
    root_eps = math.sqrt(options.eps)
    deviations, mean, scale = _rescaled(widened(x).reshape(view), axes, norm.centres, 1, root_eps)
    var = np.square(deviations).mean(axes, keepdims=True)
    spread = var + np.square(root_eps / scale)
    normalized = (deviations / np.sqrt(np.where(spread == 0, 1, spread))).reshape(x.shape)
    if not isinstance(results, tuple):
        return _affine(results, normalized, weight_axes, weight, bias, options)
    output = _affine(results[0], normalized, weight_axes, weight, bias, options)
    return output, mean.reshape(results[1].shape), (var * scale * scale).reshape(results[1].shape)


def _lower_with_residual(
    norm: Norm, options: NormOptions, results: Arrays, x: Hlo, residual: Hlo, *affine: Hlo | None
) -> tuple[Hlo, Hlo]:
    total = x.astype(results[0].dtype) + residual.astype(results[0].dtype)
    return cast(Hlo, _lower(norm, options, results[0], total, *affine)), total


def _batch_norm_operands(x: Hlo, axis: int, weight: Hlo | None, bias: Hlo | None) -> list[Hlo]:
    return [
        np.broadcast_to(builder(x).constant(default), (x.shape[axis],))
        if parameter is None
        else parameter.astype(x.dtype)
        for parameter, default in ((weight, 1), (bias, 0))
    ]


def _lower_training(
    norm: Norm, options: NormOptions, results: Arrays, x: Hlo, weight: Hlo | None, bias: Hlo | None
) -> Results:
    eps, axis = float(options.eps), options.channel_axis % x.ndim
    # The instruction's epsilon is a float32, and must be nothing beside a variance that was scaled down.
    if results[1].dtype != FLOAT32 or not 1e-30 < eps <= 1:
        return _lower(norm, options, results, x, weight, bias)
    # XLA subtracts the squared mean from the mean square, which is accurate only for centred input.
    x, mean, scale = _rescaled(widened(x), other_axes(x.ndim, [axis]), True, 2.0**40, 1)
    operands = _batch_norm_operands(x, axis, weight, bias)
    y, _, var = builder(x).emit(
        "batch_norm_training", (x, *results[1:]), x, *operands, epsilon=eps, feature_index=axis
    )
    return _affine(results[0], y, (), None, None, options), mean.ravel(), var * scale.ravel() * scale.ravel()


def _lower_inference(
    _: Norm, options: NormOptions, result: np.ndarray, x: Hlo, mean: Hlo, var: Hlo, *affine: Hlo | None
) -> Hlo:
    x, eps, axis = widened(x), float(options.eps), options.channel_axis % x.ndim
    mean, var, attribute = mean.astype(x.dtype), var.astype(x.dtype), float(np.float32(min(eps, 1e38)))
    if x.dtype != FLOAT32 and attribute != eps:
        # The instruction's epsilon is a float32.
        var = var + (eps - attribute)
    operands = *_batch_norm_operands(x, axis, *affine), mean, var
    y = builder(x).emit("batch_norm_inference", x, x, *operands, epsilon=attribute, feature_index=axis)
    return _affine(result, y, (), None, None, options)


def _lower_channel_norm(
    _: Norm, options: NormOptions, result: np.ndarray, x: Hlo, mean: Hlo, divisor: Hlo, weight: Hlo, bias: Hlo
) -> Hlo:
    x, axes = widened(x), [options.channel_axis % x.ndim]
    mean, divisor = (along(statistic.astype(x.dtype), axes, x.shape) for statistic in (mean, divisor))
    return _affine(result, (x - mean) / divisor, axes, weight, bias, options)


def _through_activation(
    norm: Norm,
    gradient: Callable[..., Gradients],
    options: NormOptions,
    grad: Any,
    result: Any,
    *inputs: np.ndarray,
    **saved: object,
) -> Gradients:
    activation, slope = options.activation, options.negative_slope

    def plain() -> Any:
        return _run(norm, options._replace(activation=None), *inputs)

    if isinstance(grad, tuple):
        first = np.zeros_like(result[0]) if grad[0] is None else grad[0]
        grad = before_activation(first, result[0], lambda: plain()[0], activation, slope), *grad[1:]
    else:
        grad = before_activation(grad, result, plain, activation, slope)
    return gradient(norm, options, grad, result, *inputs, **saved)


def _saving(
    norm: Norm, options: NormOptions, x: np.ndarray, *affine: np.ndarray | None
) -> tuple[Array, object]:
    """Keeps the statistics, in the kernel's order, where checking them costs less than measuring again."""
    if x.size >= _FEWEST_SAVED:
        name, (weight, bias) = norm.name, (*affine, None)[:2]
        x, centred = floats(name, "x", x), norm.centres
        layout, (view, axes, _) = _layout(norm, x, options), grouping(norm, x.shape, options)
        if (count := count_over(view, axes)) >= _SMALLEST_SAVED_GROUP:
            mean, var = NOW.empty((2, x.size // count), layout.compute)
            fused = fused_activation(name, options.activation, options.negative_slope)
            eps = epsilon(name, options.eps)
            result = normalize(NOW, name, layout, x, weight, bias, eps, None, centred, fused, mean, var)
            return result, (mean, var)
    return _run(norm, options, x, *affine), None


def _measured_gradient(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    weight: np.ndarray | None,
    *_bias: object,
    saved: tuple[np.ndarray, np.ndarray] | None,
) -> Gradients:
    x, eps = floats(norm.name, "x", x), epsilon(norm.name, options.eps)
    return differentiate(
        NOW, norm.name, _layout(norm, x, options), grad, x, weight, eps, norm.centres, *saved or ()
    )


def _residual_gradient(
    norm: Norm,
    options: NormOptions,
    grads: Sequence[np.ndarray],
    results: Arrays,
    _x: object,
    _residual: object,
    weight: np.ndarray | None,
    *_bias: object,
) -> Gradients:
    dx, *of_affine = backward(norm, options, grads[0], results[1], weight)
    if grads[1] is not None:
        dx += grads[1]
    return dx, dx, *of_affine


def _training_gradient(
    norm: Norm,
    options: NormOptions,
    grads: Sequence[np.ndarray],
    results: Arrays,
    x: np.ndarray,
    weight: np.ndarray | None,
    _: object,
) -> Gradients:
    (grad, of_mean, of_var), (_, mean, var) = grads, results
    dx, dweight, dbias = backward(norm, options, grad, x, weight, mean, var)
    if of_mean is None and of_var is None:
        return dx, dweight, dbias
    axes = grouping(norm, x.shape, options).axes
    count, spread = count_over(x.shape, axes), reduced_shape(x.shape, axes)
    if of_mean is not None:
        dx = dx + of_mean.reshape(spread) / count
    if of_var is not None:
        # The mean was rounded, and a difference from it may not fit the dtype.
        halves = x.astype(float) / 2 - mean.reshape(spread) / 2
        dx = dx + (halves - (halves / count).sum(axes, keepdims=True)) * (4 / count) * of_var.reshape(spread)
    return dx, dweight, dbias


def _inference_gradient(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    weight: np.ndarray | None,
    __: object,
) -> Gradients:
    dx, dweight, dbias = backward(norm, options, grad, x, weight, mean, var, training=False)
    spread = var.astype(float) + options.eps
    gain = np.ones_like(spread) if weight is None else weight.astype(float)
    return dx, lambda: -gain / np.sqrt(spread) * dbias, lambda: -gain / 2 * dweight / spread, dweight, dbias


def _channel_gradient(
    norm: Norm,
    options: NormOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    mean: np.ndarray,
    divisor: np.ndarray,
    weight: np.ndarray,
    __: object,
) -> Gradients:
    # Batch norm divides by a power of two near the divisor, whose own square may not fit the dtype.
    most = np.finfo(COMPUTE_TYPES[grad.dtype]).maxexp // 2 - 32
    divisor, weight = divisor.astype(float), weight.astype(float)
    scale = np.ldexp(1.0, np.frexp(divisor)[1].clip(-most, most))
    rest = scale / divisor
    dx, moment, dbias = backward(
        norm, options._replace(eps=math.ulp(0)), grad, x, weight * rest, mean, scale * scale, training=False
    )
    dweight = moment * rest
    return dx, -weight * (dbias / divisor), -weight * (dweight / divisor), dweight, dbias


def _operator(
    norm: Norm, gradient: Callable[..., Gradients] | None = None, lower: Callable[..., Results] = _lower
) -> Operator[NormOptions]:
    """A norm without a `gradient` of its own computes the statistics of its input and saves them."""
    several = "residual" in norm.inputs or norm.trains
    operator = Operator[NormOptions](
        norm.name,
        partial(_run, norm),
        partial(_infer, norm),
        partial(_through_activation, norm, gradient or _measured_gradient),
        partial(lower, norm),
        job=partial(_job, norm),
        saving=None if gradient else partial(_saving, norm),
        inputs=norm.inputs,
        keeps_inputs=True,
        keeps_result=several,
        overwrites=None if several else "x",
        takes_epilogue=not several,
        takes_activation=True,
    )
    NORMS[operator] = norm
    return operator


NORMS: dict[Operator[NormOptions], Norm] = {}
_AFFINE = "weight", "bias"
LAYER_NORM = _operator(Norm("layer_norm", ("x", *_AFFINE), Span.AXES))
RMS_NORM = _operator(Norm("rms_norm", ("x", "weight"), Span.AXES, centres=False))
GROUP_NORM = _operator(Norm("group_norm", ("x", *_AFFINE), Span.GROUP))
INSTANCE_NORM = _operator(Norm("instance_norm", ("x", *_AFFINE), Span.INSTANCE))
ADD_LAYER_NORM = _operator(
    Norm("add_layer_norm", ("x", "residual", *_AFFINE), Span.AXES),
    _residual_gradient,
    _lower_with_residual,
)
ADD_RMS_NORM = _operator(
    Norm("add_rms_norm", ("x", "residual", "weight"), Span.AXES, centres=False),
    _residual_gradient,
    _lower_with_residual,
)
CHANNEL_NORM = _operator(
    Norm("channel_norm", ("x", "mean", "divisor", *_AFFINE), Span.BATCH, has_eps=False),
    _channel_gradient,
    _lower_channel_norm,
)
BATCH_NORM_TRAIN = _operator(
    Norm("batch_norm_train", ("x", *_AFFINE), Span.BATCH, trains=True),
    _training_gradient,
    _lower_training,
)
BATCH_NORM = _operator(
    Norm("batch_norm", ("x", "mean", "var", *_AFFINE), Span.BATCH),
    _inference_gradient,
    _lower_inference,
)


def _lower_running_update(options: RunningUpdateOptions, results: Arrays, *inputs: Hlo) -> tuple[Hlo, Hlo]:
    momentum, count = options
    old_mean, old_var, mean, var = (statistic.astype(results[0].dtype) for statistic in inputs)
    momentum, correction = float(momentum), 1.0 if count is None else float(count / (count - 1))
    return (1 - momentum) * old_mean + momentum * mean, (1 - momentum) * old_var + momentum * correction * var


def _update_running(options: RunningUpdateOptions, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    old_mean, old_var, mean, var = inputs
    return running_stats.updated(old_mean, old_var, mean, var, *options)


RUNNING_UPDATE = Operator[RunningUpdateOptions](
    "update_running_stats",
    _update_running,
    lambda options, *inputs: tuple(map(float_like, _update_running(options, *inputs))),
    lower=_lower_running_update,
    inputs=("running_mean", "running_var", "mean", "var"),
)
