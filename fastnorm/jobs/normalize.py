"""The steps that every norm takes from a layout to its kernel."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm._native.system._pool import empty
from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    FLOAT32,
    FLOAT64,
    NO_ACTIVATION,
    FusedActivation,
    parameter,
    shaped,
)
from fastnorm.arrays.transitional import check_out, copied, deliver, dense, lies_in, overlaps, overlaps_askew
from fastnorm.jobs.norm_layout import RUNS, Layout
from fastnorm.runtime.isa import kernels

# Weights' gradients above this come from terms so large that a sum on the way to dx may have overflowed.
_LARGEST_SAFE_SUM = {FLOAT32: 1e28, FLOAT64: 1e290}
# With a smaller eps, 1 / sqrt(var + eps) may not fit float32.
_SMALLEST_SAFE_EPS = 1e-60
# Taken off the exponent of a float64 gradient whose sums overflow.
_HEADROOM = 128


def required(function: str, name: str, value: ArrayLike, layout: Layout) -> np.ndarray:
    return parameter(function, name, value, layout.weight_shape, layout.compute)


def optional(function: str, name: str, value: ArrayLike | None, layout: Layout) -> np.ndarray | None:
    """A weight or a bias as the kernel reads it."""
    if value is None:
        return None
    value = parameter(function, name, value, layout.weight_shape, layout.compute)
    return value if layout.weight_order is None else value.transpose(layout.weight_order).copy()


def in_result_order(result: np.ndarray, layout: Layout) -> np.ndarray:
    return (
        result if layout.order == layout.result_order else copied(result, result.dtype, layout.result_order)
    )


def normalize(
    function: str,
    layout: Layout,
    x: np.ndarray,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: float,
    out: np.ndarray | None,
    centred: bool = True,
    activation: FusedActivation | None = None,
    mean: np.ndarray | None = None,
    var: np.ndarray | None = None,
    given: bool = False,
    divides: bool = False,
) -> np.ndarray:
    weight, bias = optional(function, "weight", weight, layout), optional(function, "bias", bias, layout)
    dtype = x.dtype
    if out is not None:
        check_out(function, out, x.shape, dtype)
    if (
        out is None
        or not lies_in(out, dtype, layout.order)
        or overlaps_askew(out, x)
        or overlaps(out, weight, bias, mean, var)
    ):
        result = empty(x.shape, dtype, layout.order)
    else:
        result = out
    if not layout.ready:
        # Gathered where the result goes, a strided input costs no more memory.
        result[...] = x
        x = result
    if x.size:
        kernels[dtype].normalize(
            layout.grouping, x, result, weight, bias, eps, centred, activation, mean, var, given, divides
        )
    return in_result_order(result, layout) if out is None else deliver(result, out)


def add_and_normalize(
    function: str,
    layout: Layout,
    x: np.ndarray,
    residual: ArrayLike,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: float,
    centred: bool,
) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = optional(function, "weight", weight, layout), optional(function, "bias", bias, layout)
    residual = dense(shaped(function, "residual", residual, x.shape), x.dtype, layout.order)
    x = x if layout.ready else copied(x, x.dtype, layout.order)
    result, total = empty(x.shape, x.dtype, layout.order), empty(x.shape, x.dtype, layout.order)
    kernel = kernels[x.dtype]
    if x.size and layout.grouping[0] == RUNS:
        kernel.normalize(
            layout.grouping, x, result, weight, bias, eps, centred, residual=residual, total=total
        )
    elif x.size:
        kernel.add_and_activate(x, residual, total, NO_ACTIVATION)
        kernel.normalize(layout.grouping, total, result, weight, bias, eps, centred)
    return in_result_order(result, layout), in_result_order(total, layout)


def _kernel_gradients(
    layout: Layout, grad: np.ndarray, x: np.ndarray, weight: np.ndarray | None, *options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """dx, and dweight stacked on dbias, in the kernel's orders. `x` is dense."""
    dx = empty(x.shape, x.dtype, layout.order)
    if not lies_in(grad, x.dtype, layout.order):
        dx[...] = grad
        grad = dx
    shape = [layout.weight_shape[axis] for axis in layout.weight_order or range(len(layout.weight_shape))]
    slab_sums = np.zeros((max(layout.slabs, 1), 2, *shape), COMPUTE_TYPES[x.dtype])
    if x.size:
        kernels[x.dtype].normalize_backward(layout.grouping, grad, x, dx, slab_sums, weight, *options)
    return dx, slab_sums[0] if layout.slabs == 1 else slab_sums[0].copy()


@np.errstate(all="ignore")
def _repair_overflow(
    results: tuple[np.ndarray, ...], layout: Layout, grad: np.ndarray, x: np.ndarray, *others: Any
) -> None:
    """Compute what is not finite again, with room for the sums. All else keeps its bits."""
    if all(np.isfinite(one).all() for one in results):
        return
    shift = _HEADROOM if x.dtype == FLOAT64 else 0
    wide = [one.astype(FLOAT64) if isinstance(one, np.ndarray) else one for one in others]
    grad, x = np.ldexp(grad.astype(FLOAT64), -shift), copied(x, FLOAT64, layout.order)
    for result, again in zip(results, _kernel_gradients(layout, grad, x, *wide)):
        np.copyto(result, np.ldexp(again, shift), "unsafe", ~np.isfinite(result))


def differentiate(
    function: str,
    layout: Layout,
    grad: ArrayLike,
    x: np.ndarray,
    weight: ArrayLike | None,
    eps: float,
    centred: bool = True,
    mean: np.ndarray | None = None,
    var: np.ndarray | None = None,
    frozen: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    weight = optional(function, "weight", weight, layout)
    grad = shaped(function, "grad", grad, x.shape)
    x = x if layout.ready else copied(x, x.dtype, layout.order)
    arguments = layout, grad, x, weight, eps, centred, mean, var, frozen
    dx, sums = results = _kernel_gradients(*arguments)
    # Reading all of dx would cost every call another pass.
    if x.size and not (eps > _SMALLEST_SAFE_EPS and np.abs(sums).max() < _LARGEST_SAFE_SUM[layout.compute]):
        _repair_overflow(results, *arguments)
    dweight, dbias = sums[0], sums[1]
    if layout.weight_order:
        dweight, dbias = (one.transpose(np.argsort(layout.weight_order)) for one in sums)
    return in_result_order(dx, layout), dweight, dbias
