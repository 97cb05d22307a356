"""Getting arrays into the dtype and memory order that a kernel needs, and results to where they go."""

import numpy as np

from fastnorm.arrays.memory import Order, lies_in
from fastnorm.jobs.queue import Array, Queue


def copy(queue: Queue, out: Array, x: Array) -> None:
    """``out[...] = x``, with any strides, broadcasting and change of dtype."""
    out[...] = x


def copied(queue: Queue, array: Array, dtype: np.dtype, order: Order | None = None) -> Array:
    result = queue.empty(array.shape, dtype, order)
    copy(queue, result, array)
    return result


def dense(queue: Queue, array: Array, dtype: np.dtype, order: Order) -> Array:
    return array if lies_in(array, dtype, order) else copied(queue, array, dtype, order)


def deliver(queue: Queue, result: Array, out: Array | None) -> Array:
    """Move a result into `out`, unless the kernel could write there itself."""
    if out is None or out is result:
        return result
    copy(queue, out, result)
    return out
