# Cython's view of pixels.h.

from fastnorm._native.simd.vector cimport idx, vec

cdef extern from "simd/pixels.h" nogil:
    vec vhalf_word(vec words, bint high)
    vec vget_samples(const void*, int size, idx count)
    void vput_samples(void*, int size, vec, idx count)

    vec vevery_other_byte(vec, bint odd)
    vec vpairs(vec low, vec high)
    vec vhigh_pairs(vec low, vec high)
    vec vdot_pairs(vec sum, vec, vec)
    vec vorder_words(vec, vec order)
    vec vorder_bytes(vec, vec order)
    vec vjoin_bytes(const vec* sums, int shift)
    vec vadd_share(vec sum, vec, bint odd, vec weight)
    vec vjoin_shares(vec even, vec odd)
    vec vtent(vec, vec)
    vec vaverage_bytes(vec, vec)
    vec vnarrow_shorts(vec, vec)

cdef extern from * nogil:
    """
#ifdef FN_FLOAT64
#define vspline(pairs) (pairs)[0]
#else
/* The two signed bytes of each int16, weighted and added. */
FN_INLINE fn_shorts fn_weigh_bytes(vec pairs, short first, short second) {
#if defined(FN_AVX2) || defined(FN_AVX512)
    return (fn_shorts)FN_X86(maddubs_epi16)(FN_X86(set1_epi16)(first | second << 8), (fn_whole)pairs);
#else
    return ((fn_shorts)((fn_words16)pairs << 8) >> 8) * first + ((fn_shorts)pairs >> 8) * second;
#endif
}

/* Four vectors of such pairs by (-3, -9, 29, 111, 111, 29, -9, -3) / 256, rounded and clipped.
 * The results are the high bytes. */
FN_INLINE vec vspline(const vec *pairs) {
    fn_shorts a = fn_weigh_bytes(pairs[1], 29, 111) - fn_weigh_bytes(pairs[0], 3, 9) + 128;
    fn_shorts b = fn_weigh_bytes(pairs[2], 111, 29) - fn_weigh_bytes(pairs[3], 9, 3);
#ifdef FN_X86
    return (vec)FN_X86(adds_epi16)((fn_whole)a, (fn_whole)b);
#else
    fn_shorts sum = (fn_shorts)((fn_words16)a + (fn_words16)b), overflows = ((sum ^ a) & (sum ^ b)) >> 15;
    return (vec)((sum & ~overflows) | ((a >> 15 ^ 0x7fff) & overflows));
#endif
}
#endif
    """
    vec vspline(const vec* pairs)
