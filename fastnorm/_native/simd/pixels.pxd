# Cython's view of pixels.h.

from fastnorm._native.simd.vector cimport idx, vec

cdef extern from "simd/pixels.h" nogil:
    vec vinterleave_rows(const char*, idx step, int size)
    vec vhalf_word(vec words, bint high)
    vec vget_samples(const void*, int size, idx count)
    void vput_samples(void*, int size, vec, idx count)

    vec vunsigned_bytes(vec, bint odd)
    vec vpairs(vec low, vec high)
    vec vhigh_pairs(vec low, vec high)
    vec vdot_pairs(vec sum, vec, vec)
    vec vorder_words(vec, vec order)
    vec vorder_bytes(vec, vec order)
    vec vjoin_bytes(const vec* sums, int shift)
    vec vadd_share(vec sum, vec, bint odd, vec weight)
    vec vjoin_shares(vec even, vec odd)
    vec vhalve_linear(vec, vec)
    vec vaverage_bytes(vec, vec)
    vec vnarrow_shorts(vec, vec)
    vec vhalve_cubic(const vec* pairs)
