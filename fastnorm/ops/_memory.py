"""Where arrays lie in memory, and where a result goes."""

from typing import Any

import numpy as np

from fastnorm._native._pool import empty
from fastnorm.ops._arguments import Shape, is_masked

# Axes from the outermost in memory to the innermost.
Order = tuple[int, ...]


def memory_order(shape: Shape, strides: Shape) -> Order:
    """Axes of length 1 and broadcast axes, whose strides say nothing, keep their places."""
    telling = [axis for axis, length in enumerate(shape) if length > 1 and strides[axis]]
    ranked = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in telling else axis for axis in range(len(shape)))


def is_dense(shape: Shape, strides: Shape, itemsize: int, order: Order) -> bool:
    step = itemsize
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def lies_in(array: np.ndarray, dtype: np.dtype, order: Order) -> bool:
    return array.dtype == dtype and array.flags.aligned and array.transpose(order).flags.c_contiguous


def empty_like(array: np.ndarray) -> np.ndarray:
    return empty(array.shape, array.dtype, memory_order(array.shape, array.strides))


def copied(array: np.ndarray, dtype: np.dtype, order: Order) -> np.ndarray:
    copy = empty(array.shape, dtype, order)
    copy[...] = array
    return copy


def dense(array: np.ndarray, dtype: np.dtype, order: Order) -> np.ndarray:
    return array if lies_in(array, dtype, order) else copied(array, dtype, order)


def check_out(function: str, out: Any, shape: Shape, dtype: np.dtype) -> None:
    if type(out) is not np.ndarray and (not isinstance(out, np.ndarray) or is_masked(out)):
        raise TypeError(f"{function}: out must be a NumPy array, not {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"{function}: out must have shape {shape}, not {out.shape}")
    if out.dtype != dtype and out.dtype.newbyteorder() != dtype:
        raise TypeError(f"{function}: out must have dtype {dtype}, not {out.dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{function}: out must be writable, not read-only")


def overlaps(out: np.ndarray, *sources: np.ndarray | None) -> bool:
    return any(source is not None and np.may_share_memory(out, source) for source in sources)


def overlaps_askew(out: np.ndarray, source: np.ndarray | None) -> bool:
    """Whether writing an element of `out` could change any element of `source` but its own twin."""
    if source is None or source is out or not np.may_share_memory(out, source):
        return False
    return out.strides != source.strides or out.ctypes.data != source.ctypes.data


def deliver(result: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """Move a result into `out`, unless the kernel could write there itself."""
    if out is None or out is result:
        return result
    out[...] = result
    return out
