cimport numpy as cnp

from fastnorm._native.runtime.job cimport Binder, Call, ElementType

cdef enum:
    # Scratch that is taken from the stack.
    SMALL_SCRATCH = 16384

cdef ElementType type_of(cnp.dtype dtype) except *
cdef void start_call(Call* call) noexcept nogil
cdef int run_call(Binder binder, const Call* call) except -1
