# Cython's view of tiles.h.

from fastnorm._native.simd.vector cimport vec

cdef extern from "simd/tiles.h" nogil:
    enum:
        BYTE_STEP

    vec vcleared()
    vec vget_tile(const void* upper, const void* lower)
    vec vtile_columns(vec first, vec second, bint which)
    void vdot_tile(vec* a, vec* b, vec tile, vec first, vec second)
    vec vtile_row(vec a, vec b, bint lower)
    vec vsplit_into_tile(vec low, vec high, bint alternates)
    vec vsubtract_bytes(vec, vec)
