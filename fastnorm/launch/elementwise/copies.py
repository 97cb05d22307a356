"""Getting arrays into the dtype and memory order that a kernel needs, and results to where they go."""

from functools import cache
from typing import TypeVar, overload

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.memory import Order, lies_in
from fastnorm.arrays.region import Region
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, EagerQueue, Queue
from fastnorm.executor.signatures.elementwise import CopyCall
from fastnorm.launch.elementwise.terms import INT64, compute_type, is_element_type

# Below this many elements, NumPy is done before a kernel's arguments are checked.
_SMALL = 4096

_MaybeArray = TypeVar("_MaybeArray")


@cache
def _lanes(to: np.dtype, source: np.dtype) -> tuple[np.dtype, bool] | None:
    """Returns the build that copies between two dtypes, and whether it does so in integers."""
    compute = compute_type("astype", (source,), to)
    if compute is None:
        return None
    if to == source:
        return FLOAT64 if to.itemsize == 8 else FLOAT32, False
    return FLOAT64 if compute.itemsize == 8 else FLOAT32, compute == INT64


def is_plain(array: Array) -> bool:
    """Returns whether a kernel can view the array."""
    return array.ndim <= MOST_AXES and array.flags.aligned and is_element_type(array.dtype)


def viewable(array: _MaybeArray) -> _MaybeArray:
    """The kernels read a dense array as flat memory, so one with too many axes for a view is flattened."""
    if isinstance(array, np.ndarray) and array.ndim > MOST_AXES:
        return array.ravel("K")  # type: ignore[return-value]
    return array


def _suits_kernel(out: np.ndarray, x: Array, are_apart: bool) -> bool:
    return (
        out.size >= _SMALL
        and type(out) is type(x) is np.ndarray
        and is_plain(out)
        and is_plain(x)
        and out.flags.writeable
        and all(stride or length == 1 for stride, length in zip(out.strides, out.shape))
        and x.ndim <= out.ndim
        and (x.shape == out.shape or all(a in (1, b) for a, b in zip(x.shape[::-1], out.shape[::-1])))
        and (are_apart or not np.may_share_memory(out, x))
    )


def copy(queue: Queue, out: Array, x: Array, are_apart: bool = False) -> None:
    """Does ``out[...] = x``, with any strides, broadcasting and change of dtype.

    `are_apart` promises that they share no element, though they may be interleaved in one array.
    """
    if queue is NOW and isinstance(out, np.ndarray) and not _suits_kernel(out, x, are_apart):
        out[...] = x
        return
    if type(x) is np.ndarray and not (x.flags.aligned and x.dtype.isnative):
        x = x.astype(x.dtype.newbyteorder("="))
    if (lanes := _lanes(out.dtype, x.dtype)) is None:
        raise TypeError(f"no kernel copies {x.dtype} to {out.dtype}")
    if 0 not in out.shape:
        build, integer_lanes = lanes
        queue.launch(
            kernels.elementwise[build].copy, CopyCall(out=out, source=x, integer_lanes=integer_lanes)
        )


@overload
def copied(queue: EagerQueue, array: Array, dtype: np.dtype, order: Order | None = None) -> np.ndarray: ...
@overload
def copied(queue: Queue, array: Array, dtype: np.dtype, order: Order | None = None) -> Array: ...
def copied(queue: Queue, array: Array, dtype: np.dtype, order: Order | None = None) -> Array:
    result = queue.empty(array.shape, dtype, order)
    copy(queue, result, array)
    return result


@overload
def dense(queue: EagerQueue, array: np.ndarray, dtype: np.dtype, order: Order) -> np.ndarray: ...
@overload
def dense(queue: Queue, array: Array, dtype: np.dtype, order: Order) -> Array: ...
def dense(queue: Queue, array: Array, dtype: np.dtype, order: Order) -> Array:
    return array if lies_in(array, dtype, order) else copied(queue, array, dtype, order)


def queue_for(queue: Queue, array: Array) -> Queue:
    """A constant is worked on once, and right away."""
    return queue if type(array) is Region else NOW


def contiguous(queue: Queue, array: Array, dtype: np.dtype) -> Array:
    if not isinstance(array, Region):
        return array.astype(dtype, "C", copy=not array.flags.aligned)
    return dense(queue, array, dtype, tuple(range(array.ndim)))


@overload
def in_type(queue: Queue, array: np.ndarray, dtype: np.dtype) -> np.ndarray: ...


@overload
def in_type(queue: Queue, array: Region, dtype: np.dtype) -> Array: ...


def in_type(queue: Queue, array: Array, dtype: np.dtype) -> Array:
    if array.dtype == dtype and array.flags.aligned:
        return array
    return copied(queue_for(queue, array), array, dtype)


def has_dense_rows(array: Array) -> bool:
    return (array.strides[-1] == array.itemsize or array.shape[-1] == 1) and array.flags.aligned


def with_dense_rows(queue: Queue, x: Array) -> Array:
    return x if has_dense_rows(x) else copied(queue, x, x.dtype)


@overload
def deliver(queue: EagerQueue, result: np.ndarray, out: np.ndarray | None) -> np.ndarray: ...
@overload
def deliver(queue: Queue, result: Array, out: Array | None) -> Array: ...
def deliver(queue: Queue, result: Array, out: Array | None) -> Array:
    """Move a result into `out`, unless the kernel could write there itself."""
    if out is None or out is result:
        return result
    copy(queue, out, result)
    return out
