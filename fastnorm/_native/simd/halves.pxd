# Cython's view of halves.h.

from fastnorm._native.simd.vector cimport idx, vec

cdef extern from "simd/halves.h" nogil:
    enum:
        CONVERTS_HALVES

    vec vget_halves(const char* at, idx step, idx count, bint is_bfloat)
    void vput_halves(char* at, vec value, idx count, bint is_bfloat)
