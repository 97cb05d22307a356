# Cython's view of bytes.h.

from fastnorm._native.simd.vector cimport real, vec

cdef extern from "simd/bytes.h" nogil:
    vec vbutterfly(vec, int distance)
    real vpeak(vec)
    vec vfour_bytes(vec, vec, vec, vec)
    vec vadd_byte_pairs(vec sum, vec unsigned_bytes, vec signed_bytes)
    vec vadd_both_halves(vec sum, vec halves)
