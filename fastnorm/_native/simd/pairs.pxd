# Cython's view of pairs.h.

from fastnorm._native.simd.vector cimport elem, lane, vec

cdef extern from "simd/pairs.h" nogil:
    enum:
        PERMUTES

    void vget_pair(const elem*, vec* pair)
    void vput_pair(elem*, vec, vec)
    vec vunzip_unordered(vec, vec, bint odd)
    vec vreorder(vec)
    vec vpermute(vec, const lane* at)
