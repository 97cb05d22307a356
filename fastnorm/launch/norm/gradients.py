"""The backward pass of every norm."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64, shaped
from fastnorm.arrays.memory import lies_in
from fastnorm.arrays.region import Region
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.norms import Arrangement, NormGradientCall, NormGroups
from fastnorm.launch.elementwise.copies import copied, copy, viewable
from fastnorm.launch.norm.layout import NormLayout
from fastnorm.launch.norm.normalize import in_result_order, optional

Gradients = tuple[Array, Array, Array]

# Sums over rows for the weights' gradients are shared out in slabs of at least this many rows.
_SLAB_ROWS = 32
_MOST_SLABS = 64
# Weights' gradients above this come from terms so large that a sum on the way to dx may have overflowed.
_LARGEST_SAFE_SUM = {FLOAT32: 1e28, FLOAT64: 1e290}
# With a smaller eps, 1 / sqrt(var + eps) may not fit float32.
_SMALLEST_SAFE_EPS = 1e-60
# This is taken off the exponent of a float64 gradient whose sums overflow.
_HEADROOM = 128
_LEAST_DEVIATION = {dtype: math.sqrt(np.finfo(dtype).tiny) for dtype in (FLOAT32, FLOAT64)}
_ZERO = np.zeros((), FLOAT32)


class _Backward(NamedTuple):
    layout: NormLayout
    eps: float
    centred: bool
    frozen: bool


def _slabs(groups: NormGroups) -> int:
    if groups.arrangement == Arrangement.OVER_AXES:
        return min(_MOST_SLABS, -(-groups.outer * groups.inner // _SLAB_ROWS))
    return 1 if groups.arrangement == Arrangement.BY_CHANNEL else groups.outer


def _launch(
    queue: Queue, options: _Backward, grad: Array, x: Array, parameters: Sequence[Array | None]
) -> tuple[Gradients, Array]:
    """Returns the gradients in the kernel's orders, and a flag that is set if a sum may have overflowed.

    `x` is dense. The parameters are the weight, the mean and the variance.
    """
    layout, compute, (weight, mean, var) = options.layout, COMPUTE_TYPES[x.dtype], parameters
    dx, overflowed = queue.empty(x.shape, x.dtype, layout.order), queue.flag()
    dweight = queue.empty(layout.weight_shape, compute, layout.weight_order)
    dbias = queue.empty(layout.weight_shape, compute, layout.weight_order)
    if not x.size:
        copy(queue, dweight, _ZERO)
        copy(queue, dbias, _ZERO)
        return (dx, dweight, dbias), overflowed
    if not lies_in(grad, x.dtype, layout.order):
        copy(queue, dx, grad)
        grad = dx
    call = NormGradientCall(
        dx=viewable(dx),
        dweight=viewable(dweight),
        dbias=viewable(dbias),
        overflowed=overflowed,
        slab_sums=queue.empty((_slabs(layout.groups), 2, layout.groups.middle), compute),
        grad=viewable(grad),
        x=viewable(x),
        weight=viewable(weight),
        mean=mean,
        var=var,
        groups=layout.groups,
        eps=options.eps,
        centred=options.centred,
        frozen=options.frozen,
        least_deviation=_LEAST_DEVIATION[layout.compute],
        # Reading all of dx would cost every call another pass.
        largest_safe_sum=_LARGEST_SAFE_SUM[layout.compute] if options.eps > _SMALLEST_SAFE_EPS else 0.0,
    )
    queue.launch(kernels.norms_and_images[x.dtype].norm_gradient, call)
    return (dx, dweight, dbias), overflowed


@np.errstate(all="ignore")
def _repair_overflow(options: _Backward, arrays: Sequence[Array | None]) -> None:
    """Computes again what is not finite, with room for the sums. All else keeps its bits."""
    *results, grad, x = map(np.asarray, arrays[:5])
    if all(np.isfinite(result).all() for result in results):
        return
    shift = _HEADROOM if x.dtype == FLOAT64 else 0
    parameters = [None if array is None else np.asarray(array, FLOAT64) for array in arrays[5:]]
    wide_grad, wide_x = np.ldexp(grad.astype(FLOAT64), -shift), copied(NOW, x, FLOAT64, options.layout.order)
    for result, again in zip(results, _launch(NOW, options, wide_grad, wide_x, parameters)[0]):
        np.copyto(result, np.ldexp(np.asarray(again), shift), "unsafe", ~np.isfinite(result))


def differentiate(
    queue: Queue,
    function: str,
    layout: NormLayout,
    grad: Array,
    x: Array,
    weight: Array | None,
    eps: float,
    centred: bool = True,
    mean: Array | None = None,
    var: Array | None = None,
    frozen: bool = False,
) -> Gradients:
    """Returns the gradients of x, the weight and the bias.

    `mean` and `var` are dense, in the kernel's order of groups. Unless they are `frozen`, the kernel
    measures x again if their rounding has made them too coarse.
    """
    parameters = optional(queue, function, "weight", weight, layout), mean, var
    if not isinstance(grad, Region):
        grad = shaped(function, "grad", grad, x.shape)
    x = x if layout.ready else copied(queue, x, x.dtype, layout.order)
    options = _Backward(layout, eps, centred, frozen)
    (dx, dweight, dbias), overflowed = _launch(queue, options, grad, x, parameters)
    arrays = dx, dweight, dbias, grad, x, *parameters
    queue.rarely(overflowed, lambda _: partial(_repair_overflow, options), arrays, _ZERO)
    return in_result_order(queue, dx, layout), dweight, dbias
