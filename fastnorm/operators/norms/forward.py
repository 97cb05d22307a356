"""Runs a norm, at once or as a step of a plan."""

from functools import partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import epsilon, float_type, floats, real_array
from fastnorm.arrays.memory import lies_in, order_of
from fastnorm.arrays.region import Region
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.elementwise.copies import copied, deliver
from fastnorm.launch.norm.layout import channel_count
from fastnorm.launch.norm.normalize import add_and_normalize, normalize, required
from fastnorm.operators.base import other_axes
from fastnorm.operators.norms.description import Norm, Span, grouping, layout_of
from fastnorm.operators.options import NormOptions


def job(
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
    layout, inputs = layout_of(norm, x, options), dict(zip(norm.inputs[1:], parameters))
    settings = inputs.get("weight"), inputs.get("bias"), float(options.eps)
    if "residual" in inputs:
        return add_and_normalize(queue, name, layout, x, inputs["residual"], *settings, centred, out)
    fused = fused_activation(name, options.activation, options.negative_slope)
    launch = partial(normalize, queue, name, layout, x, *settings)
    if "mean" in inputs:
        mean = required(queue, name, "mean", parameters[0], layout)
        var = required(queue, name, norm.inputs[2], parameters[1], layout)
        return launch(out, True, fused, mean, var, True, "divisor" in inputs, epilogue)
    if not (options.statistics or norm.trains):
        return launch(out, centred, fused, epilogue=epilogue)
    if norm.span is Span.BATCH and out is not None and len(out) == 1:
        # New statistics of each channel lie as the kernel writes them.
        mean, var = (queue.empty(layout.weight_shape, layout.compute) for _ in range(2))
        return launch(out[0], centred, fused, mean, var), mean, var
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


def run(
    norm: Norm, options: NormOptions, x: np.ndarray, *parameters: Any, out: np.ndarray | None = None
) -> Any:
    """The inputs may be anything that converts to an array. Only a norm without a residual takes `out`."""
    name, (eps, axis, _, _, activation, slope, statistics) = norm.name, options
    x = floats(name, "x", x)
    if norm.inputs[1] == "weight" and not (statistics or norm.trains):
        # The commonest norms skip what `job` sorts out, which takes longer than a small kernel.
        weight, bias, centres = parameters[0], parameters[1] if norm.centres else None, norm.centres
        if norm.span is Span.AXES and type(x) is np.ndarray:
            plain_rows = kernels.norms_and_images[x.dtype].normalize_plain_rows
            if (result := plain_rows(x, weight, bias, axis, eps, centres, out)) is not None:
                return result
        layout, fused = layout_of(norm, x, options), fused_activation(name, activation, slope)
        return normalize(NOW, name, layout, x, weight, bias, epsilon(name, eps), out, centres, fused)
    if norm.has_eps:
        epsilon(name, options.eps, zero_allowed=norm.span is not Span.BATCH)
    else:
        parameters = tuple(real_array(name, *pair) for pair in zip(norm.inputs[1:], parameters))
    if norm.trains:
        channel_count(name, x.shape, options.channel_axis)
    return job(norm, options, NOW, x, *parameters, out=(out,) if norm.trains else out)
