# Cython's view of bytes.h.

from fastnorm._native.simd.vector cimport real, vec

cdef extern from "simd/bytes.h" nogil:
    vec vbutterfly(vec, int distance)
    real vpeak(vec)
    vec vfour_bytes(vec, vec, vec, vec)
    vec vpair_energies(vec signed_bytes, bint negative)
    unsigned vlong_groups(vec unsigned_bytes, int run, int limit)
    vec vbyte_pairs(vec unsigned_bytes, vec signed_bytes)
    vec vadd_byte_pairs(vec sum, vec unsigned_bytes, vec signed_bytes)
    vec vadd_both_halves(vec sum, vec halves)
