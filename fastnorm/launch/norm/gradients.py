"""The backward pass of every norm."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64, shaped
from fastnorm.arrays.memory import lies_in
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.launch.elementwise.formulas import evaluate
from fastnorm.launch.elementwise.terms import BOOL
from fastnorm.launch.norm.layout import Layout
from fastnorm.launch.norm.normalize import in_result_order, launch_norm, optional

# Sums over rows for the weights' gradients are shared out in slabs of at least this many rows.
_SLAB_ROWS = 32
_MOST_SLABS = 64
# Weights' gradients above this come from terms so large that a sum on the way to dx may have overflowed.
_LARGEST_SAFE_SUM = {FLOAT32: 1e28, FLOAT64: 1e290}
# With a smaller eps, 1 / sqrt(var + eps) may not fit float32.
_SMALLEST_SAFE_EPS = 1e-60
# Taken off the exponent of a float64 gradient whose sums overflow.
_HEADROOM = 128
_LEAST_DEVIATION = {dtype: np.array(math.sqrt(np.finfo(dtype).tiny)) for dtype in (FLOAT32, FLOAT64)}


def _slabs(layout: Layout) -> int:
    outer, _, inner, _ = layout.sizes
    if layout.kernel == "norm_over_axes":
        return min(_MOST_SLABS, -(-outer * inner // _SLAB_ROWS))
    return 1 if layout.kernel == "norm_by_channel" else outer


def _is_usable(mean: Any, var: Any, root_eps: Any, least: Any) -> Any:
    deviation = np.sqrt(abs(var)) + root_eps
    # Far from zero the mean's last place is too coarse; the variance can overflow, or vanish beside eps.
    return (np.maximum(abs(mean) / 8, least) < deviation) & (deviation < math.inf)


def survived_rounding(mean: np.ndarray, var: np.ndarray, eps: float) -> bool:
    """Whether statistics, as their dtype holds them, still normalize every group accurately."""
    usable = evaluate(_is_usable, BOOL, mean, var, np.array(math.sqrt(eps)), _LEAST_DEVIATION[var.dtype])
    return 0 not in usable.tobytes()


def _kernel_gradients(
    layout: Layout,
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray | None,
    eps: float,
    centred: bool,
    mean: np.ndarray | None,
    var: np.ndarray | None,
    frozen: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """dx, and dweight stacked on dbias, in the kernel's orders. `x` is dense."""
    dx = NOW.empty(x.shape, x.dtype, layout.order)
    if not lies_in(grad, x.dtype, layout.order):
        copy(NOW, dx, grad)
        grad = dx
    shape = [layout.weight_shape[axis] for axis in layout.weight_order or range(len(layout.weight_shape))]
    slabs = _slabs(layout) or 1
    # Unlike NumPy's zeros, these start on a cache line.
    slab_sums = NOW.empty((slabs, 2, *shape), COMPUTE_TYPES[x.dtype])
    slab_sums.fill(0)
    arrays = x, dx, weight, None, mean, var, grad, slab_sums.ravel()
    launch_norm(NOW, layout, arrays, (centred, 0, mean is not None, False, frozen, slabs), (eps, 0.0))
    return dx, slab_sums[0] if slabs == 1 else slab_sums[0].copy()


@np.errstate(all="ignore")
def _repair_overflow(
    results: tuple[np.ndarray, ...], layout: Layout, grad: np.ndarray, x: np.ndarray, *others: Any
) -> None:
    """Compute what is not finite again, with room for the sums. All else keeps its bits."""
    if all(np.isfinite(one).all() for one in results):
        return
    shift = _HEADROOM if x.dtype == FLOAT64 else 0
    wide: list[Any] = [one.astype(FLOAT64) if isinstance(one, np.ndarray) else one for one in others]
    grad, x = np.ldexp(grad.astype(FLOAT64), -shift), copied(NOW, x, FLOAT64, layout.order)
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
    weight = optional(NOW, function, "weight", weight, layout)
    grad = shaped(function, "grad", grad, x.shape)
    x = x if layout.ready else copied(NOW, x, x.dtype, layout.order)
    arguments = layout, grad, x, weight, eps, centred, mean, var, frozen
    dx, sums = results = _kernel_gradients(*arguments)
    # Reading all of dx would cost every call another pass.
    if x.size and not (
        eps > _SMALLEST_SAFE_EPS and np.maximum.reduce(abs(sums), None) < _LARGEST_SAFE_SUM[layout.compute]
    ):
        _repair_overflow(results, *arguments)
    dweight, dbias = sums[0], sums[1]
    if layout.weight_order:
        dweight, dbias = (one.transpose(np.argsort(layout.weight_order)) for one in sums)
    return in_result_order(NOW, dx, layout), dweight, dbias
