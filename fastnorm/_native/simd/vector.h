/* The vector vocabulary. The compiler's target picks the width, and -DFN_<dtype> the types:
 *   elem  one value as an array stores it
 *   real  one value as kernels compute with it
 *   vec   LANES reals; GCC and Clang give it + - * /
 * Nothing here reads or writes past the count that it is given. */
#ifndef FASTNORM_SIMD_H
#define FASTNORM_SIMD_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define FN_INLINE static inline __attribute__((always_inline, unused))

#if defined(FN_TWIN) /* AVX-512's width and registers in plain C, to test them on any CPU */
#define VECTOR_BYTES 64
#elif defined(__AVX512F__)
#define FN_AVX512
#define VECTOR_BYTES 64
#define FN_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define FN_AVX2
#define VECTOR_BYTES 32
#define FN_X86(name) _mm256_##name
#elif defined(__SSE2__)
#define VECTOR_BYTES 16
#define FN_X86(name) _mm_##name
#elif defined(__aarch64__)
#define FN_ARM
#define VECTOR_BYTES 16
#else
#define VECTOR_BYTES 16
#endif

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#ifdef FN_FLOAT64
typedef double real;
typedef int64_t lane;
#define IS_DOUBLE 1
#define LANES (VECTOR_BYTES / 8)
#define FN_REAL(name) FN_X86(name##_pd)
#define FN_NEON(name) name##_f64
#else
typedef float real;
typedef int32_t lane;
#define IS_DOUBLE 0
#define LANES (VECTOR_BYTES / 4)
#define FN_REAL(name) FN_X86(name##_ps)
#define FN_NEON(name) name##_f32
#endif

#if defined(FN_FLOAT16) || defined(FN_BFLOAT16)
typedef uint16_t elem;
#define IS_HALF 1
#else
typedef real elem;
#define IS_HALF 0
#endif

#define CACHE_LINE 64
#define LINE_ELEMS ((int)(CACHE_LINE / sizeof(elem)))

typedef ptrdiff_t idx;
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef double wide __attribute__((vector_size(LANES * 8)));
#if IS_DOUBLE
typedef uint64_t fn_unsigned __attribute__((vector_size(VECTOR_BYTES)));
#else
typedef uint32_t fn_unsigned __attribute__((vector_size(VECTOR_BYTES)));
#endif

/* Expands f(i) for each lane i. */
#if LANES == 2
#define FN_EACH(f) f(0), f(1)
#elif LANES == 4
#define FN_EACH(f) f(0), f(1), f(2), f(3)
#elif LANES == 8
#define FN_EACH(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define FN_EACH(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#endif

#define FN_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define prefetch(address) __builtin_prefetch(address, 0, 3)
#define prefetch_far(address) __builtin_prefetch(address, 0, 2)

FN_INLINE vec vsplat(real x) {
#define FN_SAME(i) x
    return (vec){FN_EACH(FN_SAME)};
}

FN_INLINE vec vzero(void) { return (vec){0}; }

/* All ones in the first `count` lanes; count is at most LANES. */
FN_INLINE ivec fn_first(idx count) {
#define FN_INDEX(i) i
    return (ivec)((ivec){FN_EACH(FN_INDEX)} < (lane)count);
}

/* Zeroes every lane from `count` on. */
FN_INLINE vec vkeep(vec v, idx count) {
    return FN_LIKELY(count >= LANES) ? v : (vec)((ivec)v & fn_first(count));
}

FN_INLINE ivec fn_blend(ivec mask, ivec yes, ivec no) { return (mask & yes) | (~mask & no); }

/* a < b ? yes : no */
FN_INLINE vec vless(vec a, vec b, vec yes, vec no) {
#ifdef FN_AVX2
    return FN_REAL(blendv)(no, yes, (vec)(a < b));
#elif defined(FN_X86) && !defined(FN_AVX512)
    /* GCC 12 fails on some SSE2 blends of doubles that are written with operators. */
    vec less = FN_REAL(cmplt)(a, b);
    return FN_REAL(or)(FN_REAL(and)(less, yes), FN_REAL(andnot)(less, no));
#else
    return (vec)fn_blend((ivec)(a < b), (ivec)yes, (ivec)no);
#endif
}

/* a * b + c, rounded once where the CPU can. */
FN_INLINE vec vfma(vec a, vec b, vec c) {
#if defined(__AVX2__)
    return FN_REAL(fmadd)(a, b, c);
#elif defined(FN_ARM)
    return FN_NEON(vfmaq)(c, a, b);
#else
    return a * b + c;
#endif
}

/* max(floor, v); a NaN in v stays. */
FN_INLINE vec vat_least(vec floor, vec v) {
#ifdef FN_X86
    return FN_REAL(max)(floor, v);
#else
    return vless(v, floor, floor, v);
#endif
}

/* The maximum; NaN if either is. */
FN_INLINE vec vmax(vec a, vec b) {
#ifdef FN_ARM
    return FN_NEON(vmaxq)(a, b);
#else
    return (vec)((ivec)vat_least(a, b) | (ivec)(a != a));
#endif
}

/* Both zeros give +0; NaN stays. */
FN_INLINE vec vrelu(vec v) { return (vec)((ivec)v & ~(ivec)(v <= vzero())); }

FN_INLINE vec vsqrt(vec v) {
#if defined(FN_X86)
    return FN_REAL(sqrt)(v);
#elif defined(FN_ARM)
    return FN_NEON(vsqrtq)(v);
#else
    for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrt(v[i]);
    return v;
#endif
}

FN_INLINE vec vabs(vec v) { return (vec)((ivec)v & ~(ivec)vsplat(-0.0)); }

/* Moves each lane's lowest bits into its exponent field. */
FN_INLINE vec vto_exponent(vec v) {
    typedef uint32_t bits32 __attribute__((vector_size(VECTOR_BYTES)));
    typedef uint64_t bits64 __attribute__((vector_size(VECTOR_BYTES)));
    return IS_DOUBLE ? (vec)((bits64)v << 52) : (vec)((bits32)v << 23);
}

FN_INLINE wide vwiden(vec v) { return __builtin_convertvector(v, wide); }
FN_INLINE vec vnarrow(wide v) { return __builtin_convertvector(v, vec); }

/* A running sum in float64. Across a loop, GCC moves a `wide` through general registers. */
typedef double fn_doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef struct { fn_doubles low, high; } wide_sum;

FN_INLINE wide_sum vstart_sum(vec v) {
    union { wide whole; wide_sum halves; } terms = {.halves = {{0}, {0}}};
    terms.whole = vwiden(v);
    return terms.halves;
}

FN_INLINE wide_sum vadd_to_sum(wide_sum sum, vec v) {
    wide_sum terms = vstart_sum(v);
    return (wide_sum){sum.low + terms.low, sum.high + terms.high};
}

FN_INLINE vec vfinish_sum(wide_sum sum) {
    union { wide_sum halves; wide whole; } terms = {sum};
    return vnarrow(terms.whole);
}

#include "half_formats.h"
#include "memory.h"
#include "shuffle.h"

#endif
