"""Where arrays and Regions lie in memory."""

from typing import Any

import numpy as np

from fastnorm.arrays.arguments import Shape, is_masked
from fastnorm.arrays.lengths import nominal, same
from fastnorm.arrays.region import Region

# Axes from the outermost in memory to the innermost.
Order = tuple[int, ...]


def memory_order(shape: Shape, strides: Shape) -> Order:
    """Axes of length 1 and broadcast axes, whose strides say nothing, keep their places."""
    telling = [axis for axis, length in enumerate(shape) if length not in (0, 1) and strides[axis] != 0]
    ranked = iter(sorted(telling, key=lambda axis: -abs(nominal(strides[axis]))))
    return tuple(next(ranked) if axis in telling else axis for axis in range(len(shape)))


def order_of(array: Any) -> Order:
    return memory_order(array.shape, array.strides)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Shape, itemsize: int, order: Order | None = None) -> Shape:
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step if shape[axis] == 0 else step * shape[axis]
    return tuple(strides)


def is_dense(shape: Shape, strides: Shape, itemsize: int, order: Order) -> bool:
    step = itemsize
    for axis in reversed(order):
        if shape[axis] not in (0, 1) and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def lies_in(array: Any, dtype: np.dtype, order: Order) -> bool:
    if type(array) is Region:
        return array.dtype == dtype and is_dense(array.shape, array.strides, array.itemsize, order)
    return array.dtype == dtype and array.flags.aligned and array.transpose(order).flags.c_contiguous


def check_out(function: str, out: Any, shape: Shape, dtype: np.dtype) -> None:
    if type(out) not in (np.ndarray, Region) and (not isinstance(out, np.ndarray) or is_masked(out)):
        raise TypeError(f"{function}: out must be a NumPy array, not {type(out).__name__}")
    # Free lengths may be equal without being spelt alike.
    if out.shape != shape and not (out.ndim == len(shape) and all(map(same, out.shape, shape))):
        raise ValueError(f"{function}: out must have shape {shape}, not {out.shape}")
    if out.dtype != dtype and out.dtype.newbyteorder() != dtype:
        raise TypeError(f"{function}: out must have dtype {dtype}, not {out.dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{function}: out must be writable, not read-only")


def overlaps(out: Any, *sources: Any) -> bool:
    """In a plan, a result shares memory with an input only by taking its very place."""
    if type(out) is Region:
        return any(source is out for source in sources)
    return any(source is not None and np.may_share_memory(out, source) for source in sources)


def overlaps_askew(out: Any, source: Any) -> bool:
    """Whether writing an element of `out` could change any element of `source` but its own twin."""
    if source is None or source is out or type(out) is Region or not np.may_share_memory(out, source):
        return False
    return out.strides != source.strides or out.ctypes.data != source.ctypes.data


def owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
