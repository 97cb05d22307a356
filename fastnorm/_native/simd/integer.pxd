# Cython's view of integer.h.

from fastnorm._native.simd.vector cimport idx, vec

cdef extern from "simd/integer.h" nogil:
    enum:
        HAS_PAIR_DOT
        HAS_BYTE_DOT
        BYTE_DOT_IS_SIGNED
        BYTE_DOT_SATURATES

    vec vdot_pairs(vec sum, vec, vec)
    vec vdot_bytes(vec sum, vec, vec signed_bytes)
    vec vdot_lost(vec sum, vec unsigned_bytes, vec signed_bytes)
    unsigned vlarge_bytes(vec)
    vec vword(const void*)
    vec vto_real(vec)
    vec vround_low(vec)
    vec vpairs(vec low, vec high)
    vec vhigh_halves(vec words)
    vec vnibbles(vec words, int place, vec offsets)
    vec vbyte_nibbles(vec, bint high)
    vec vunsigned_bytes(vec, bint odd)
    vec vsigned_bytes(vec, bint odd)
    vec vget_bytes(const void*, idx count)
    void vput_bytes(void*, vec, idx count)
    vec vadd_scaled_bytes(vec sum, const void*, idx count, vec factors)
