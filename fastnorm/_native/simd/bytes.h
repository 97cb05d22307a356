/* What the quicker products of bytes add to integer.h. For float32 builds only. */
#ifndef FASTNORM_BYTES_H
#define FASTNORM_BYTES_H

#include "integer.h"

/* A lane and its partner `distance` away become their sum, in the lower, and their difference. */
FN_INLINE vec vbutterfly(vec v, int distance) {
#define FN_SIGN_OF_LANE(i) (i & distance ? -1 : 1)
    vec partners = distance == 1   ? FN_SHUFFLE(v, v, FN_ACROSS_1)
                   : distance == 2 ? FN_SHUFFLE(v, v, FN_ACROSS_2)
                   : distance == 4 ? FN_SHUFFLE(v, v, FN_ACROSS_4)
                                   : FN_SHUFFLE(v, v, FN_ACROSS_8);
    return vfma(v, (vec){FN_EACH(FN_SIGN_OF_LANE)}, partners);
}

/* As vlargest, but sooner, since it may miss a NaN. */
FN_INLINE real vpeak(vec v) { FN_FOLD(v, vat_least); }

/* Each lane's four bytes, lowest first, from what vround_low makes of values from 0 to 255. */
FN_INLINE vec vfour_bytes(vec a, vec b, vec c, vec d) {
#ifdef FN_ARM
    return vpairs((vec)vtrn1q_u8((uint8x16_t)a, (uint8x16_t)b), (vec)vtrn1q_u8((uint8x16_t)c, (uint8x16_t)d));
#else
    return (vec)(((fn_unsigned)a & 255) | (fn_unsigned)b << 24 >> 16 | (fn_unsigned)c << 16 | (fn_unsigned)d << 24);
#endif
}

/* These serve AVX2 without VNNI alone. Elsewhere, as with vdot_lost, they are never reached. */
#if BYTE_DOT_SATURATES
/* Each int16 is the sum of the two products of its unsigned and signed bytes, and saturates. */
FN_INLINE vec vbyte_pairs(vec a, vec b) { return (vec)_mm256_maddubs_epi16((fn_whole)a, (fn_whole)b); }

/* Adds those to int16, which may wrap. */
FN_INLINE vec vadd_byte_pairs(vec sum, vec a, vec b) { return FN_ADD_TO("vpaddw", sum, vbyte_pairs(a, b), sum); }

/* Each uint16 is the sum of the squares of its positive bytes, or of its negative ones. */
FN_INLINE vec vpair_energies(vec v, int negative) {
    __m256i zero = _mm256_setzero_si256();
    __m256i part = negative ? _mm256_min_epi8((fn_whole)v, zero) : _mm256_max_epi8((fn_whole)v, zero);
    return (vec)_mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8(part), part));
}

/* A bit for each four lanes of unsigned bytes. It is set if, over their run of 4 or 8 lanes, the squares in
   either half of the lanes may add up to more than twice `limit`, which is at most 32000. */
FN_INLINE unsigned vlong_groups(vec a, int run, int limit) {
    __m256i halved = _mm256_min_epu8(_mm256_avg_epu8((fn_whole)a, _mm256_setzero_si256()), _mm256_set1_epi8(127));
    __m256i sums = _mm256_maddubs_epi16((fn_whole)a, halved);
    sums = _mm256_adds_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
    sums = _mm256_adds_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));
    if (run == 8) sums = _mm256_adds_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
    unsigned over = _mm256_movemask_epi8(_mm256_cmpgt_epi16(sums, _mm256_set1_epi16(limit)));
    return FN_LIKELY(!over) ? 0 : ((over & 0xffff) != 0) | (over >> 16 != 0) << 1;
}
#else
#define vbyte_pairs(a, b) ((void)(a), b)
#define vadd_byte_pairs(sum, a, b) ((void)(a), (void)(b), sum)
#define vpair_energies(v, negative) ((void)(negative), v)
#define vlong_groups(a, run, limit) ((void)(a), 3u)
#endif

/* Adds a lane's two int16 to it. */
FN_INLINE vec vadd_both_halves(vec sum, vec halves) { return vdot_pairs(sum, halves, vint(0x10001)); }

#endif
