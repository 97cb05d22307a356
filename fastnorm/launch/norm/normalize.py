"""The steps that every norm takes from a layout to its kernel."""

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import parameter, shaped
from fastnorm.arrays.memory import check_out, lies_in, overlaps, overlaps_askew
from fastnorm.arrays.region import Region
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.executor.signatures.norms import NormCall
from fastnorm.launch.elementwise.activations import NO_ACTIVATION, launch_activation
from fastnorm.launch.elementwise.copies import copied, copy, deliver, dense, viewable
from fastnorm.launch.norm.layout import NormLayout


def required(queue: Queue, function: str, name: str, value: Array, layout: NormLayout) -> Array:
    """Returns a parameter as the kernel reads it. The shape of a Region has been checked already."""
    if isinstance(value, Region):
        return dense(queue, value, layout.compute, layout.weight_order or tuple(range(value.ndim)))
    value = parameter(function, name, value, layout.weight_shape, layout.compute)
    return value if layout.weight_order is None else value.transpose(layout.weight_order).copy()


def optional(queue: Queue, function: str, name: str, value: Array | None, layout: NormLayout) -> Array | None:
    return None if value is None else required(queue, function, name, value, layout)


def in_result_order(queue: Queue, result: Array, layout: NormLayout) -> Array:
    if layout.order == layout.result_order:
        return result
    return copied(queue, result, result.dtype, layout.result_order)


def _launch(queue: Queue, layout: NormLayout, call: NormCall, epilogue: Epilogue | None = None) -> None:
    if not call.x.size:
        return
    binder = kernels.norms_and_images[call.x.dtype].norm
    if epilogue is not None:
        views = [array.transpose(layout.order) for array in (call.out, *epilogue.operands)]
        queue.launch(binder, call, epilogue.program, views)
    elif call.x.ndim > MOST_AXES:
        queue.launch(binder, NormCall._make(map(viewable, call)))
    else:
        queue.launch(binder, call)


def normalize(
    queue: Queue,
    function: str,
    layout: NormLayout,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    out: Array | None,
    centred: bool = True,
    activation: FusedActivation = NO_ACTIVATION,
    mean: Array | None = None,
    var: Array | None = None,
    given: bool = False,
    divides: bool = False,
    epilogue: Epilogue | None = None,
) -> Array:
    """Unless `given`, `mean` and `var` receive the groups' statistics, and there is no epilogue."""
    if weight is not None:
        weight = required(queue, function, "weight", weight, layout)
    if bias is not None:
        bias = required(queue, function, "bias", bias, layout)
    dtype = x.dtype
    if out is not None:
        check_out(function, out, x.shape, dtype)
    if (
        out is None
        or not lies_in(out, dtype, layout.order)
        or overlaps_askew(out, x)
        or overlaps(out, weight, bias, mean, var)
    ):
        result = queue.empty(x.shape, dtype, layout.order)
    else:
        result = out
    if not layout.ready:
        # Gathered where the result goes, a strided input costs no more memory.
        copy(queue, result, x)
        x = result
    call = NormCall(
        x, result, weight, bias, layout.groups, eps, centred, activation, mean, var, given, divides
    )
    _launch(queue, layout, call, epilogue)
    return in_result_order(queue, result, layout) if out is None else deliver(queue, result, out)


def add_and_normalize(
    queue: Queue,
    function: str,
    layout: NormLayout,
    x: Array,
    residual: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    centred: bool,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Returns the norm of the sum, and the sum."""
    weight = optional(queue, function, "weight", weight, layout)
    bias = optional(queue, function, "bias", bias, layout)
    dtype, order = x.dtype, layout.order
    if not isinstance(residual, Region):
        residual = shaped(function, "residual", residual, x.shape)
    residual = dense(queue, residual, dtype, order)
    x = x if layout.ready else copied(queue, x, dtype, order)
    result = out[0] if out and lies_in(out[0], dtype, order) else queue.empty(x.shape, dtype, order)
    total = out[1] if out and lies_in(out[1], dtype, order) else queue.empty(x.shape, dtype, order)
    settings = weight, bias, layout.groups, eps, centred, NO_ACTIVATION
    if layout.groups.inner == 1:
        call = NormCall(x, result, *settings, residual=residual, total=total)
    else:
        launch_activation(queue, x, residual, total, NO_ACTIVATION)
        call = NormCall(total, result, *settings)
    _launch(queue, layout, call)
    if out:
        return deliver(queue, result, out[0]), deliver(queue, total, out[1])
    return in_result_order(queue, result, layout), in_result_order(queue, total, layout)
