"""NumPy's functions on the threaded kernels, where those give NumPy's bits in NumPy's memory order."""

from typing import Any

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.memory import order_of, overlaps_askew
from fastnorm.launch.elementwise.copies import is_plain
from fastnorm.launch.elementwise.formulas import evaluate
from fastnorm.launch.elementwise.reductions import can_reduce, reduced
from fastnorm.launch.elementwise.terms import BOOL, INT64

# Below this many elements, NumPy's one thread is done first.
MANY = 1 << 16
# IEEE 754 leaves these no choice of result.
ARITHMETIC = {np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.square, np.reciprocal}
ARITHMETIC |= {np.negative, np.absolute, np.floor, np.ceil, np.trunc, np.rint}
COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}


def _is_dense(x: np.ndarray) -> bool:
    return x.flags.c_contiguous or x.transpose(order_of(x)).flags.c_contiguous


def _follows(x: np.ndarray, whole: np.ndarray) -> bool:
    """Whether it broadcasts to `whole`, and has its axes in the same order in memory."""
    if not x.ndim or (x.shape, x.strides) == (whole.shape, whole.strides):
        return True
    if x.ndim > whole.ndim or any(a not in (1, b) for a, b in zip(x.shape[::-1], whole.shape[::-1])):
        return False
    return x[(None,) * (whole.ndim - x.ndim)].transpose(order_of(whole)).flags.c_contiguous


def _suits(inputs: tuple[np.ndarray, ...], floats: tuple[np.ndarray, ...]) -> bool:
    whole, dtype = max(inputs, key=np.size), floats[0].dtype
    return (
        dtype in (FLOAT32, FLOAT64)
        and all(one.dtype == dtype for one in floats)
        and _is_dense(whole)
        and all(type(one) is np.ndarray and is_plain(one) and _follows(one, whole) for one in inputs)
    )


def _is_spoilt(x: np.ndarray, out: np.ndarray) -> bool:
    return overlaps_askew(out, x) if x.shape == out.shape else np.may_share_memory(x, out)


def of_elements(ufunc: np.ufunc, *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """For ARITHMETIC and COMPARISONS."""
    if (inputs[0].size >= MANY or inputs[-1].size >= MANY) and _suits(inputs, inputs):
        dtype = BOOL if ufunc in COMPARISONS else inputs[0].dtype
        if out is None:
            return evaluate(ufunc, dtype, *inputs)
        fits = out.dtype == dtype and out.shape == np.broadcast_shapes(*(one.shape for one in inputs))
        if fits and not any(_is_spoilt(one, out) for one in inputs):
            return evaluate(ufunc, out, *inputs)
    return ufunc(*inputs, out=out)


def where(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    inputs = condition, a, b
    if max(condition.size, a.size, b.size) >= MANY and condition.dtype == BOOL and _suits(inputs, (a, b)):
        return evaluate(np.where, a.dtype, *inputs)
    return np.where(*inputs)


def reduction(name: str, x: np.ndarray, axes: tuple[int, ...], **options: Any) -> np.ndarray:
    """With ``keepdims``. The bits of a sum of floats depend on NumPy's order, so those stay NumPy's."""
    if x.size >= MANY and x.dtype in (FLOAT32, FLOAT64) and name in ("max", "min") and _is_dense(x):
        found = reduced(name, x, axes, x.dtype)
        # Which of the two zeros NumPy picks depends on its order too.
        if found.all():
            return found
    elif x.size >= MANY and x.dtype.kind in "bi" and name == "sum" and can_reduce(name, x) and _is_dense(x):
        return reduced(name, x, axes, INT64)
    return getattr(x, name)(axes, keepdims=True, **options)
