/* Lanes as bits and as integers, and the selections that vector.h lacks. */
#ifndef FASTNORM_BITS_H
#define FASTNORM_BITS_H

#include "vector.h"

FN_INLINE vec vand(vec a, vec b) { return (vec)((ivec)a & (ivec)b); }
FN_INLINE vec vor(vec a, vec b) { return (vec)((ivec)a | (ivec)b); }
FN_INLINE vec vxor(vec a, vec b) { return (vec)((ivec)a ^ (ivec)b); }
FN_INLINE vec vsign_bit(vec v) { return vand(v, vsplat(-0.0)); }

/* Masks: all ones where the comparison holds. */
FN_INLINE vec vis_less(vec a, vec b) { return (vec)(a < b); }
FN_INLINE vec vis_at_most(vec a, vec b) { return (vec)(a <= b); }
FN_INLINE vec vis_equal(vec a, vec b) { return (vec)(a == b); }
FN_INLINE vec vis_unequal(vec a, vec b) { return (vec)(a != b); }

FN_INLINE vec vselect(vec mask, vec yes, vec no) {
#ifdef FN_AVX2
    return FN_REAL(blendv)(no, yes, mask);
#elif defined(FN_X86) && !defined(FN_AVX512)
    return FN_REAL(or)(FN_REAL(and)(mask, yes), FN_REAL(andnot)(mask, no));
#else
    return (vec)fn_blend((ivec)mask, (ivec)yes, (ivec)no);
#endif
}

FN_INLINE int vany(vec mask) {
#if defined(FN_X86) && !defined(FN_AVX512)
    return FN_REAL(movemask)(mask);
#elif defined(FN_ARM)
    return ((uint64x2_t)vpmaxq_u32((uint32x4_t)mask, (uint32x4_t)mask))[0] != 0;
#else
    lane found = 0;
    for (int i = 0; i < LANES; i++) found |= ((ivec)mask)[i];
    return found != 0;
#endif
}

/* min(ceiling, v); a NaN in v stays. */
FN_INLINE vec vat_most(vec ceiling, vec v) {
#ifdef FN_X86
    return FN_REAL(min)(ceiling, v);
#else
    return vless(ceiling, v, ceiling, v);
#endif
}

/* The minimum; NaN if either is. */
FN_INLINE vec vmin(vec a, vec b) {
#ifdef FN_ARM
    return FN_NEON(vminq)(a, b);
#else
    return vor(vat_most(a, b), vis_unequal(a, a));
#endif
}

/* The exponent field of a positive number, with its bias. */
FN_INLINE vec vexponent_field(vec v) {
    vec shifter = vsplat(IS_DOUBLE ? 0x1p52 : 0x1p23);
    return vor((vec)((fn_unsigned)v >> (IS_DOUBLE ? 52 : 23)), shifter) - shifter;
}

/* Lanes that hold signed integers, which wrap. */
FN_INLINE vec vint(lane x) { return (vec)((ivec){0} + x); }
FN_INLINE vec vint_add(vec a, vec b) { return (vec)((fn_unsigned)a + (fn_unsigned)b); }
FN_INLINE vec vint_subtract(vec a, vec b) { return (vec)((fn_unsigned)a - (fn_unsigned)b); }
FN_INLINE vec vint_multiply(vec a, vec b) { return (vec)((fn_unsigned)a * (fn_unsigned)b); }
FN_INLINE vec vint_is_less(vec a, vec b) { return (vec)((ivec)a < (ivec)b); }
FN_INLINE vec vint_is_equal(vec a, vec b) { return (vec)((ivec)a == (ivec)b); }

#endif
