"""Reductions, softmax and cumulative sums, in any layout. Callers have checked the axes.

A Job here writes an `out` that has the source's rank and NumPy's dtype for the result, or a wider float.
"""

from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64, float_type
from fastnorm.arrays.memory import order_of, overlaps_askew
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.elementwise import CumsumCall, ElementwiseKernels, ReduceCall, SoftmaxCall
from fastnorm.launch.elementwise import formulas
from fastnorm.launch.elementwise.copies import copied, deliver, is_plain
from fastnorm.launch.elementwise.terms import BOOL, INT64, UINT64, lanes_for

# Each reduction has a fold of the kernel, which may be of the negated values.
_FOLDS = {
    "sum": ("sum", False),
    "mean": ("sum", False),
    "var": ("variance", False),
    "prod": ("product", False),
    "max": ("max", False),
    "min": ("max", True),
    "argmax": ("argmax", False),
    "argmin": ("argmax", True),
}
# Below this many terms, NumPy's sum in float64 takes less time than a launch.
_FEW_TERMS = 2048


def _build(lanes: np.dtype) -> ElementwiseKernels:
    return kernels.elementwise[FLOAT64 if lanes.itemsize == 8 else FLOAT32]


def _lanes(fold: str, source: np.dtype, result: np.dtype) -> np.dtype:
    if not fold.endswith("max"):
        return lanes_for(result)
    # Floats compare fastest, and hold the smaller integers exactly.
    return float_type(source) if source.kind in "biu" and source.itemsize < 8 else lanes_for(source)


def can_reduce(name: str, x: Array) -> bool:
    return is_plain(x) and 0 not in x.shape and not (x.dtype == UINT64 and _FOLDS[name][0].endswith("max"))


def reduce(queue: Queue, name: str, x: Array, axes: Sequence[int], out: Array, ddof: float = 0) -> None:
    """Runs NumPy's function of that name, with ``keepdims``. argmax and argmin take one axis."""
    fold, negates = _FOLDS[name]
    lanes, means = _lanes(fold, x.dtype, out.dtype), None
    if name == "var":
        means = queue.empty(out.shape, lanes, order_of(out))
        reduce(queue, "mean", x, axes, means)
    module = _build(lanes)
    call = ReduceCall(
        out=out,
        source=x,
        means=means,
        axis_mask=sum(1 << axis % x.ndim for axis in axes),
        fold=module.FOLDS[fold],
        negates=negates,
        integer_lanes=lanes == INT64,
        averages=name in ("mean", "var"),
        ddof=float(ddof),
    )
    queue.launch(module.reduce, call)


def _is_number(total: np.ndarray) -> np.ndarray:
    return total - total == 0


def is_finite(queue: Queue, x: Array) -> Array:
    """Returns one bool, which is false if `x` holds a NaN or an infinity, and also if its sum overflows."""
    total, answer = (queue.empty((1,) * x.ndim, dtype) for dtype in (COMPUTE_TYPES[x.dtype], BOOL))
    reduce(queue, "sum", x, range(x.ndim), total)
    formulas.launch(queue, _is_number, answer, total)
    return answer


def reduced(name: str, x: np.ndarray, axes: Sequence[int], dtype: np.dtype, ddof: float = 0) -> np.ndarray:
    """Reduces into a new array that lies in memory as `x` does. `can_reduce` must hold."""
    shape = list(x.shape)
    for axis in axes:
        shape[axis] = 1
    out = NOW.empty(tuple(shape), dtype, None if x.flags.c_contiguous else order_of(x))
    reduce(NOW, name, x, axes, out, ddof)
    return out


def total(x: np.ndarray, axes: Sequence[int], *, is_replayed: bool = False) -> np.ndarray:
    """Returns an accurate sum of floats in any layout, which keeps the axes. Half floats give float32.

    The call cache can replay only the kernel's sum.
    """
    dtype = FLOAT32 if x.itemsize == 2 else x.dtype
    if (x.size < _FEW_TERMS and not is_replayed) or not can_reduce("sum", x):
        return np.asarray(x.sum(tuple(axes), FLOAT64, keepdims=True), dtype)
    return reduced("sum", x, axes, dtype)


def cumsum(queue: Queue, x: Array, axis: int, out: Array) -> None:
    """Floats are summed in float64. `out` may be `x`, and is not of bools."""
    lanes = lanes_for(out.dtype)
    queue.launch(_build(lanes).cumsum, CumsumCall(out=out, source=x, axis=axis, integer_lanes=lanes == INT64))


def softmax(queue: Queue, x: Array, axis: int, out: Array, logarithm: bool = False) -> None:
    """`out` may be `x`."""
    call = SoftmaxCall(out=out, source=x, axis=axis, logarithm=logarithm)
    queue.launch(_build(lanes_for(out.dtype)).softmax, call)


def softmax_now(
    x: np.ndarray,
    axis: int,
    out: np.ndarray | None = None,
    logarithm: bool = False,
    dtype: np.dtype | None = None,
) -> np.ndarray:
    """Takes any real array at all. The result lies in memory as `x` does."""
    dtype, result = float_type(x.dtype) if dtype is None else dtype, out
    if result is None or result.dtype != dtype or not is_plain(result) or overlaps_askew(result, x):
        result = NOW.empty(x.shape, dtype, None if x.flags.c_contiguous else order_of(x))
    if x.size and is_plain(x):
        softmax(NOW, x, axis, result, logarithm)
    elif x.size:
        lines = copied(NOW, x, dtype).reshape(-1, x.shape[axis], x[(0,) * (axis + 1)].size)
        softmax(NOW, lines, 1, lines, logarithm)
        result[...] = lines.reshape(x.shape)
    return deliver(NOW, result, out)
