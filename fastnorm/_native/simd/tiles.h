/* Arm's products of tiles of signed bytes, two rows by two words. For float32 builds only. */
#ifndef FASTNORM_TILES_H
#define FASTNORM_TILES_H

#include "integer.h"

/* The words of a row that the quickest product of bytes takes at once. */
#if BYTE_DOT_IS_SIGNED && defined(__ARM_FEATURE_MATMUL_INT8)
#define BYTE_STEP 2
#else
#define BYTE_STEP 1
#endif

#if BYTE_DOT_IS_SIGNED
/* GCC would copy one vzero to many registers. Newer cores clear a register for free, but do not copy one so. */
FN_INLINE vec vcleared(void) {
    vec zero;
    __asm__ volatile("movi %0.2d, #0" : "=w"(zero));
    return zero;
}

/* Two words from each of two rows, at any address. */
FN_INLINE vec vget_tile(const void *upper, const void *lower) {
    double first, second;
    vec tile;
    memcpy(&first, upper, sizeof first), memcpy(&second, lower, sizeof second);
    /* The compilers would load into a lane, which also needs an address of its own. */
    __asm__("zip1 %0.2d, %1.2d, %2.2d" : "=w"(tile) : "w"(first), "w"(second));
    return tile;
}

/* The two vectors that vdot_tile takes, from a vector of each column's first word and one of its second. */
FN_INLINE vec vtile_columns(vec first, vec second, int which) {
    if (BYTE_STEP == 1) return which ? second : first;
    return which ? vzip2q_f32(first, second) : vzip1q_f32(first, second);
}

/* Adds the product of a tile and a vector of columns to two vectors of sums, in the order that vtile_row undoes.
 * It is in assembly for the reason that FN_ADD_TO is. */
FN_INLINE void vdot_tile(vec *a, vec *b, vec tile, vec first, vec second) {
#if BYTE_STEP == 2
    FN_IN_ORDER("smmla %0.4s, %1.16b, %2.16b" : "+w"(*a) : "w"(tile), "w"(first));
    FN_IN_ORDER("smmla %0.4s, %1.16b, %2.16b" : "+w"(*b) : "w"(tile), "w"(second));
#else
#define FN_SDOT(sum, columns, word) FN_IN_ORDER("sdot %0.4s, %1.16b, %2.4b[" #word "]" : "+w"(sum) : "w"(columns), "w"(tile))
    FN_SDOT(*a, first, 0);
    FN_SDOT(*b, first, 2);
    FN_SDOT(*a, second, 1);
    FN_SDOT(*b, second, 3);
#endif
}

/* The sums of a tile's upper or lower row. */
FN_INLINE vec vtile_row(vec a, vec b, int lower) {
    if (BYTE_STEP == 1) return lower ? b : a;
    return (vec)(lower ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b) : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

/* A tile of two vectors of what vround_low makes of values up to 32639. Each is 256 times a byte of the upper
 * row, plus one of the lower. With `alternates`, the first word has the even ones. */
FN_INLINE vec vsplit_into_tile(vec low, vec high, int alternates) {
    static const uint8x16_t in_order = {1, 5, 9, 13, 3, 7, 11, 15, 0, 4, 8, 12, 2, 6, 10, 14};
    static const uint8x16_t evens_first = {1, 9, 3, 11, 5, 13, 7, 15, 0, 8, 2, 10, 4, 12, 6, 14};
    uint16x8_t raised = (uint16x8_t)vpairs(low, high) + 128;
    return (vec)vqtbl1q_u8((uint8x16_t)(raised ^ 128), alternates ? evens_first : in_order);
}

FN_INLINE vec vsubtract_bytes(vec a, vec b) { return (vec)((uint8x16_t)a - (uint8x16_t)b); }
#else
/* These are never reached. */
#define vcleared vzero
#define vget_tile(upper, lower) vzero()
#define vtile_columns(first, second, which) ((void)(second), first)
#define vdot_tile(a, b, tile, first, second) ((void)(tile), (void)(first), (void)(second))
#define vtile_row(a, b, lower) ((void)(b), a)
#define vsplit_into_tile(low, high, alternates) (low)
#define vsubtract_bytes(a, b) ((void)(b), a)
#endif

#endif
