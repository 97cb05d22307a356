/* Shortcuts through pairs: of vectors whose lanes may be in any order, and of a double's two words. */
#ifndef FASTNORM_PAIRS_H
#define FASTNORM_PAIRS_H

#include "bits.h"

/* 2 * LANES elems, in an order that vput_pair undoes. A bfloat16 in a word's upper half needs no moving. */
FN_INLINE void vget_pair(const elem *p, vec *pair) {
#ifdef FN_BFLOAT16
    fn_unsigned words;
    memcpy(&words, p, sizeof words);
    pair[0] = (vec)(words << 16), pair[1] = (vec)(words & 0xffff0000);
#else
    pair[0] = vget(p, LANES), pair[1] = vget(p + LANES, LANES);
#endif
}

FN_INLINE void vput_pair(elem *p, vec first, vec second) {
#ifdef FN_BFLOAT16
    fn_unsigned low = (fn_unsigned)first, high = (fn_unsigned)second;
    low += 0x7fff + (low >> 16 & 1), high += 0x7fff + (high >> 16 & 1);
#ifdef FN_AVX2
    if (!FN_LIKELY(!vany(_mm256_cmp_ps(first, second, _CMP_UNORD_Q))))
        low |= (fn_unsigned)(first != first), high |= (fn_unsigned)(second != second);
    fn_unsigned words = (fn_unsigned)_mm256_blend_epi16((__m256i)(low >> 16), (__m256i)high, 0xaa);
#else
    fn_unsigned words = (low | (fn_unsigned)(first != first)) >> 16 | ((high | (fn_unsigned)(second != second)) & 0xffff0000);
#endif
    memcpy(p, &words, sizeof words);
#else
    vput(p, first, LANES), vput(p + LANES, second, LANES);
#endif
}

/* vunzip, in an order that vreorder undoes. AVX2 crosses its two halves slowly, so only that does. */
#if defined(FN_AVX2) && IS_DOUBLE
FN_INLINE vec vunzip_unordered(vec a, vec b, int odd) { return odd ? _mm256_unpackhi_pd(a, b) : _mm256_unpacklo_pd(a, b); }
FN_INLINE vec vreorder(vec v) { return _mm256_permute4x64_pd(v, 0xd8); }
#elif defined(FN_AVX2)
FN_INLINE vec vunzip_unordered(vec a, vec b, int odd) { return odd ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88); }
FN_INLINE vec vreorder(vec v) { return (vec)_mm256_permute4x64_pd((__m256d)v, 0xd8); }
#else
FN_INLINE vec vunzip_unordered(vec a, vec b, int odd) { return vunzip(a, b, odd); }
FN_INLINE vec vreorder(vec v) { return v; }
#endif

/* vgather_near of one vector, and whether that is a permutation. */
#if defined(FN_AVX2) || defined(FN_AVX512) || (defined(FN_ARM) && !IS_DOUBLE)
#define PERMUTES 1
#else
#define PERMUTES 0
#endif

FN_INLINE vec vpermute(vec v, const lane *at) {
#if defined(FN_AVX2) && IS_DOUBLE
    ivec index;
    memcpy(&index, at, sizeof index);
    ivec words = (ivec)_mm256_shuffle_epi32((__m256i)(index + index), 0xa0) | (lane)1 << 32;
    return (vec)_mm256_permutevar8x32_ps((__m256)v, (__m256i)words);
#else
    return vgather_near((const real *)&v, at, 1);
#endif
}

#endif
