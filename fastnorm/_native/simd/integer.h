/* Lanes of 32 bits that hold a pair of int16, four bytes or eight nibbles. For float32 builds only. */
#ifndef FASTNORM_INTEGER_H
#define FASTNORM_INTEGER_H

#include "bits.h"

#ifdef FN_X86
#include <immintrin.h>
#endif

typedef int16_t fn_shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t fn_ushorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t fn_bytes __attribute__((vector_size(LANES)));
#ifdef FN_X86
typedef long long fn_whole __attribute__((vector_size(VECTOR_BYTES), may_alias));
#endif

/* Whether vdot_pairs is quicker than two vfma. NEON needs four instructions for it. */
#ifdef FN_ARM
#define HAS_PAIR_DOT 0
#else
#define HAS_PAIR_DOT 1
#endif

/* In assembly, since with the intrinsics GCC keeps each sum twice, as floats and as integers, and spills. */
#define FN_ADD_TO(code, sum, a, b) ({ __asm__(code " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); sum; })
#if defined(__AVX512VNNI__) && defined(FN_AVX512)
#define FN_VNNI ""
#elif defined(__AVXVNNI__)
#define FN_VNNI "%{vex%} "
#endif

/* Adds to each lane the two products of its int16. */
FN_INLINE vec vdot_pairs(vec sum, vec a, vec b) {
#if defined(FN_VNNI)
    return FN_ADD_TO(FN_VNNI "vpdpwssd", sum, a, b);
#elif defined(FN_AVX2) || defined(FN_AVX512)
    return FN_ADD_TO("vpaddd", sum, (vec)FN_X86(madd_epi16)((fn_whole)a, (fn_whole)b), sum);
#elif defined(FN_X86)
    return vint_add(sum, (vec)FN_X86(madd_epi16)((fn_whole)a, (fn_whole)b));
#elif defined(FN_ARM)
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return vint_add(sum, (vec)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b)));
#else
    ivec low = ((ivec)((fn_unsigned)a << 16) >> 16) * ((ivec)((fn_unsigned)b << 16) >> 16);
    return vint_add(vint_add(sum, (vec)low), (vec)(((ivec)a >> 16) * ((ivec)b >> 16)));
#endif
}

/* The same for unsigned bytes in `a` and signed ones in `b`. On AVX2 without VNNI, each two products saturate.
 * If BYTE_DOT_IS_SIGNED, both are signed, and all lanes of `a` must be alike. */
#ifdef FN_VNNI
#define HAS_BYTE_DOT 1
FN_INLINE vec vdot_bytes(vec sum, vec a, vec b) { return FN_ADD_TO(FN_VNNI "vpdpbusd", sum, a, b); }
#elif defined(FN_AVX2)
#define HAS_BYTE_DOT 1
#define BYTE_DOT_SATURATES 1
static const ivec FN_ONES = {0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001};

/* The ones stay in memory, since the microkernel has no register left for them. */
FN_INLINE vec vdot_bytes(vec sum, vec a, vec b) {
    vec halves = (vec)_mm256_maddubs_epi16((fn_whole)a, (fn_whole)b);
    __asm__("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+x"(sum), "+x"(halves) : "m"(FN_ONES));
    return sum;
}

/* Adds what vdot_bytes loses, which fits in int16. */
FN_INLINE vec vdot_lost(vec sum, vec a, vec b) {
    __m256i even = _mm256_maddubs_epi16((fn_whole)((fn_unsigned)a & 0x00ff00ff), (fn_whole)b);
    __m256i odd = _mm256_maddubs_epi16((fn_whole)((fn_unsigned)a & 0xff00ff00), (fn_whole)b);
    __m256i lost = _mm256_sub_epi16(_mm256_add_epi16(even, odd), _mm256_adds_epi16(even, odd));
    return vdot_pairs(sum, (vec)lost, (vec)FN_ONES);
}

/* A bit for each lane in which two bytes add up to more than 256. No others can saturate. */
FN_INLINE unsigned vlarge_bytes(vec a) {
    fn_shorts sums = (fn_shorts)_mm256_maddubs_epi16((fn_whole)a, _mm256_set1_epi8(1));
    return _mm256_movemask_ps((vec)((ivec)(sums > 256) != 0));
}
#elif defined(FN_ARM) && defined(__ARM_FEATURE_DOTPROD)
#define HAS_BYTE_DOT 1
#define BYTE_DOT_IS_SIGNED 1
/* Clang would finish one sum after another, and spill the factors. */
#ifdef __clang__
#define FN_IN_ORDER __asm__ volatile
#else
#define FN_IN_ORDER __asm__
#endif

/* It reads one lane of `a`, since a load that fills them all would take a turn of the multipliers. */
FN_INLINE vec vdot_bytes(vec sum, vec a, vec b) {
    FN_IN_ORDER("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(b), "w"(a[0]));
    return sum;
}
#else
#define HAS_BYTE_DOT 0
#define vdot_bytes(sum, a, b) ((void)(a), (void)(b), sum)
#endif

#ifndef BYTE_DOT_IS_SIGNED
#define BYTE_DOT_IS_SIGNED 0
#endif

#ifndef BYTE_DOT_SATURATES
#define BYTE_DOT_SATURATES 0
#define vdot_lost(sum, a, b) ((void)(b), sum)
#define vlarge_bytes(a) ((void)(a), 0u)
#endif

/* Four bytes, at any address, in every lane. */
FN_INLINE vec vword(const void *p) {
    lane word;
    memcpy(&word, p, sizeof word);
    return vint(word);
}

FN_INLINE vec vto_real(vec integers) { return __builtin_convertvector((ivec)integers, vec); }

/* The nearest integer, for up to 2^22, in the low bits; the high bits are of no use. */
FN_INLINE vec vround_low(vec v) { return v + vsplat(0x1.8p23); }

/* The low halves of the lanes of both. */
FN_INLINE vec vpairs(vec low, vec high) {
#ifdef FN_ARM
    return (vec)vtrn1q_u16((uint16x8_t)low, (uint16x8_t)high);
#else
    return (vec)(((fn_unsigned)low & 0xffff) | ((fn_unsigned)high << 16));
#endif
}

/* The high half of each lane, moved into its low half. */
FN_INLINE vec vhigh_halves(vec words) { return (vec)((fn_unsigned)words >> 16); }

/* The nibble at `place` of each int16, less `offsets`. */
FN_INLINE vec vnibbles(vec words, int place, vec offsets) {
    return (vec)((fn_shorts)(((fn_unsigned)words >> 4 * place) & 0x000f000f) - (fn_shorts)offsets);
}

/* The low or the high nibble of each byte. */
FN_INLINE vec vbyte_nibbles(vec v, int high) {
#ifdef FN_ARM
    if (high) return (vec)((uint8x16_t)v >> 4);
#endif
    return (vec)(((fn_unsigned)v >> 4 * high) & 0x0f0f0f0f);
}

/* The even or the odd bytes, as int16. */
FN_INLINE vec vunsigned_bytes(vec v, int odd) {
    return (vec)(odd ? (fn_ushorts)v >> 8 : (fn_ushorts)v & 255);
}

FN_INLINE vec vsigned_bytes(vec v, int odd) {
    /* Or else the microkernel keeps what it loaded for the even ones, and runs out of registers. */
    __asm__ volatile("" ::: "memory");
    return (vec)((fn_shorts)((fn_ushorts)v << (odd ? 0 : 8)) >> 8);
}

#ifdef FN_ARM
/* GCC would move each byte by itself, through the general registers. */
FN_INLINE uint8x16_t fn_load_bytes(const void *p, idx count) {
    uint32_t word = 0;
    if (FN_LIKELY(count >= LANES)) memcpy(&word, p, LANES);
    else for (idx i = 0; i < count; i++) word |= (uint32_t)((const uint8_t *)p)[i] << 8 * i;
    return (uint8x16_t)vdupq_n_u32(word);
}

FN_INLINE vec vget_bytes(const void *p, idx count) {
    return (vec)vqtbl1q_u8(fn_load_bytes(p, count), (uint8x16_t)((ivec){0, 1, 2, 3} - 256));
}

FN_INLINE void vput_bytes(void *p, vec v, idx count) {
    uint32_t word = ((fn_unsigned)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)vint(0x0c080400)))[0];
    if (FN_LIKELY(count >= LANES)) memcpy(p, &word, LANES);
    else for (idx i = 0; i < count; i++) ((uint8_t *)p)[i] = word >> 8 * i;
}

FN_INLINE vec vadd_scaled_bytes(vec sum, const void *p, idx count, vec factors) {
    int16x8_t terms = (int16x8_t)vmovl_u8(vget_low_u8(fn_load_bytes(p, count)));
    return (vec)vmlal_s16((int32x4_t)sum, vget_low_s16(terms), vmovn_s32((int32x4_t)factors));
}
#else
/* Up to `count` unsigned bytes, as integers; other lanes are zero. */
FN_INLINE vec vget_bytes(const void *p, idx count) {
    fn_bytes bytes = {0};
    if (FN_LIKELY(count >= LANES)) memcpy(&bytes, p, LANES);
#if defined(FN_AVX512)
    else if (count > 0) bytes = (fn_bytes)_mm_maskz_loadu_epi8((1u << count) - 1, p);
#else
    else for (idx i = 0; i < count; i++) bytes[i] = ((const uint8_t *)p)[i];
#endif
#if defined(FN_AVX512)
    return (vec)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(FN_AVX2)
    return (vec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes));
#else
    return (vec)__builtin_convertvector(bytes, ivec);
#endif
}

/* The lowest byte of up to `count` lanes. */
FN_INLINE void vput_bytes(void *p, vec v, idx count) {
#if defined(FN_AVX512)
    fn_bytes bytes = (fn_bytes)_mm512_cvtepi32_epi8((__m512i)v);
#elif defined(FN_AVX2)
    __m256i low = (__m256i)((ivec)v & 255);
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    fn_bytes bytes = (fn_bytes)_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
#else
    fn_bytes bytes = __builtin_convertvector((ivec)v, fn_bytes);
#endif
    if (FN_LIKELY(count >= LANES)) memcpy(p, &bytes, LANES);
#if defined(FN_AVX512)
    else if (count > 0) _mm_mask_storeu_epi8(p, (1u << count) - 1, (__m128i)bytes);
#else
    else for (idx i = 0; i < count; i++) ((uint8_t *)p)[i] = bytes[i];
#endif
}

/* Adds what vget_bytes gives, times the int16 in the low half of each lane of `factors`. */
FN_INLINE vec vadd_scaled_bytes(vec sum, const void *p, idx count, vec factors) {
    return vdot_pairs(sum, vget_bytes(p, count), factors);
}
#endif

#endif
