/* What the product of rotated bytes adds to integer.h. For float32 builds only. */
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
    return (vec)(((fn_unsigned)a & 255) | (fn_unsigned)b << 24 >> 16 | (fn_unsigned)c << 16 | (fn_unsigned)d << 24);
}

/* vadd_byte_pairs adds to each int16 the two products of its unsigned and signed bytes. The products' own sum
   must fit, but the total may wrap. vadd_both_halves adds a lane's two int16 to it. */
#if BYTE_DOT_SATURATES
FN_INLINE vec vadd_byte_pairs(vec sum, vec a, vec b) {
    return FN_ADD_TO("vpaddw", sum, (vec)_mm256_maddubs_epi16((fn_whole)a, (fn_whole)b), sum);
}
#else
FN_INLINE vec vadd_byte_pairs(vec sum, vec a, vec b) {
    fn_unsigned_shorts even = (fn_unsigned_shorts)vunsigned_bytes(a, 0) * (fn_unsigned_shorts)vsigned_bytes(b, 0);
    fn_unsigned_shorts odd = (fn_unsigned_shorts)vunsigned_bytes(a, 1) * (fn_unsigned_shorts)vsigned_bytes(b, 1);
    return (vec)((fn_unsigned_shorts)sum + even + odd);
}
#endif
FN_INLINE vec vadd_both_halves(vec sum, vec halves) { return vdot_pairs(sum, halves, vint(0x10001)); }

#endif
