# The bytes that an array's elements lie among.

cimport numpy as cnp

cdef struct Extent:
    char* start
    char* stop


cdef inline Extent extent_of(cnp.ndarray array) noexcept:
    cdef Extent extent = Extent(cnp.PyArray_BYTES(array), cnp.PyArray_BYTES(array))
    cdef Py_ssize_t span
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        span = max(cnp.PyArray_DIM(array, axis) - 1, 0) * cnp.PyArray_STRIDE(array, axis)
        extent.start += min(span, 0)
        extent.stop += max(span, 0)
    extent.stop += cnp.PyArray_ITEMSIZE(array)
    return extent


cdef inline bint extents_meet(cnp.ndarray a, cnp.ndarray b) noexcept:
    cdef Extent first = extent_of(a), second = extent_of(b)
    return first.start < second.stop and second.start < first.stop
