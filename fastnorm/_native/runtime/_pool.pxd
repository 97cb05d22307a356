cimport numpy as cnp

# Address space, of which only what has been used takes memory. So it can grow without moving.
cdef struct Workspace:
    char* data
    size_t reserved, used

cdef int take_workspace(Workspace* space, size_t size) except -1
cdef bint grow_workspace(Workspace* space, size_t size) noexcept nogil
cdef void return_workspace(Workspace* space) noexcept
cdef void poison(void* data, size_t size) noexcept nogil
cpdef cnp.ndarray empty(tuple shape, cnp.dtype dtype, tuple order=*)
cdef cnp.ndarray empty_with_strides(cnp.dtype dtype, int rank, cnp.npy_intp* lengths, cnp.npy_intp* strides,
                                    double size)
