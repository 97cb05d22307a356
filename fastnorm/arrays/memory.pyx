# cython: boundscheck=True, wraparound=True, cdivision=False
"""Where arrays and Regions lie in memory."""

import numpy as np

from fastnorm.arrays.arguments import is_masked
from fastnorm.arrays.lengths import nominal, same
from fastnorm.arrays.region import Region

cimport numpy as cnp

from fastnorm.arrays.extents cimport extents_meet

cnp.import_array()

# Axes from the outermost in memory to the innermost.
Order = tuple[int, ...]


cpdef tuple memory_order(shape, strides):
    """Axes of length 1 and broadcast axes, whose strides say nothing, keep their places."""
    cdef list order = list(range(len(shape))), significant = [], ranked = []
    for axis in order:
        if shape[axis] not in (0, 1) and (stride := strides[axis]) != 0:
            significant.append(axis)
            ranked.append((-abs(stride if type(stride) is int else nominal(stride)), axis))
    ranked.sort()
    for place in range(len(ranked)):
        order[significant[place]] = ranked[place][1]
    return tuple(order)


def order_of(array):
    return memory_order(array.shape, array.strides)


def channels_last(rank):
    return (0, *range(2, rank), 1)


def dense_strides(shape, itemsize, order=None):
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step if shape[axis] == 0 else step * shape[axis]
    return tuple(strides)


cpdef bint is_dense(shape, strides, itemsize, order) except -1:
    step = itemsize
    for axis in reversed(order):
        if shape[axis] not in (0, 1) and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def sizes_around(shape, order, middle):
    """Return the sizes outside and inside the `middle` axes in memory, or None if others lie among them."""
    cdef bint has_begun = False, has_ended = False
    outer = inner = <object>1
    for axis in order:
        if shape[axis] in (0, 1):
            continue
        if axis in middle:
            if has_ended:
                return None
            has_begun = True
        elif has_begun:
            inner, has_ended = inner * shape[axis], True
        else:
            outer = outer * shape[axis]
    return outer, inner


def lies_in(array, dtype, order):
    if type(array) is Region:
        return array.dtype == dtype and is_dense(array.shape, array.strides, array.itemsize, order)
    return array.dtype == dtype and array.flags.aligned and array.transpose(order).flags.c_contiguous


def check_out(function, out, shape, dtype):
    if type(out) not in (np.ndarray, Region) and (not isinstance(out, np.ndarray) or is_masked(out)):
        raise TypeError(f"{function}: out must be a NumPy array, not {type(out).__name__}")
    # Free lengths may be equal without being spelt alike.
    if out.shape != shape and not (out.ndim == len(shape) and all(map(same, out.shape, shape))):
        raise ValueError(f"{function}: out must have shape {shape}, not {out.shape}")
    if out.dtype != dtype and out.dtype.newbyteorder() != dtype:
        raise TypeError(f"{function}: out must have dtype {dtype}, not {out.dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{function}: out must be writable, not read-only")


cdef bint may_share_memory(a, b) except -1:
    """NumPy's own takes longer to find its implementation than to run it."""
    if not (cnp.PyArray_CheckExact(a) and cnp.PyArray_CheckExact(b)):
        return np.may_share_memory(a, b)
    return extents_meet(a, b) and cnp.PyArray_SIZE(a) != 0 and cnp.PyArray_SIZE(b) != 0


def overlaps(out, *sources):
    """In a plan, a result shares memory with an input only by taking its very place."""
    for source in sources:
        if source is out if type(out) is Region else source is not None and may_share_memory(out, source):
            return True
    return False


def overlaps_askew(out, source):
    """Whether writing an element of `out` could change an element of `source` at another index."""
    if source is None or source is out or type(out) is Region or not may_share_memory(out, source):
        return False
    return out.strides != source.strides or start_of(out) != start_of(source)


def start_of(cnp.ndarray array not None):
    """Return ``array.ctypes.data``, without its cost."""
    return <size_t>cnp.PyArray_DATA(array)


def owner_of(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
