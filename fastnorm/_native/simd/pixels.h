/* Samples of 1 or 2 bytes. Float64 builds compile this, but never call it. */
#ifndef FASTNORM_PIXELS_H
#define FASTNORM_PIXELS_H

#if defined(FN_FLOAT64)
#include "bits.h"
#define vhalf_word(words, high) (words)
#define vget_samples(p, size, count) vzero()
#define vput_samples(p, size, v, count) (void)(v)
#define vunsigned_bytes(v, odd) (v)
#define vjoin_bytes(sums, shift) (sums)[0]
#define vdot_pairs(sum, a, b) ((sum) + (a) * (b))
#define vpairs vor
#define vhigh_pairs vor
#define vorder_words vor
#define vorder_bytes vor
#define vinterleave_rows(p, step, size) vzero()
#define vhalve_linear vor
#define vadd_share(sum, v, odd, weight) ((sum) + (v) * (weight))
#define vjoin_shares vor
#define vaverage_bytes vor
#define vnarrow_shorts vor
#else
#include "integer.h"

typedef uint16_t fn_samples __attribute__((vector_size(2 * LANES)));

/* The low or the high uint16 of each lane, as a real. */
FN_INLINE vec vhalf_word(vec words, int high) {
    return vto_real((vec)(high ? (fn_unsigned)words >> 16 : (fn_unsigned)words & 0xffff));
}

FN_INLINE fn_samples fn_load_shorts(const void *p, idx count) {
    fn_samples samples, tail = {0};
    if (FN_LIKELY(count >= LANES)) memcpy(&samples, p, sizeof samples);
    else memcpy(&tail, p, 2 * count), samples = tail;
    return samples;
}

FN_INLINE void fn_store_shorts(void *p, fn_samples samples, idx count) {
    if (FN_LIKELY(count >= LANES)) memcpy(p, &samples, sizeof samples);
    else memcpy(p, (fn_samples[]){samples}, 2 * count);
}

/* Up to `count` uint16, as integer lanes. */
FN_INLINE vec fn_get_shorts(const void *p, idx count) {
#if defined(FN_AVX512)
    return (vec)_mm512_cvtepu16_epi32((__m256i)fn_load_shorts(p, count));
#elif defined(FN_AVX2)
    return (vec)_mm256_cvtepu16_epi32((__m128i)fn_load_shorts(p, count));
#elif defined(FN_ARM)
    return (vec)vmovl_u16(fn_load_shorts(p, count));
#else
    return (vec)__builtin_convertvector(fn_load_shorts(p, count), ivec);
#endif
}

/* Up to `count` samples of `size` bytes, as reals; other lanes are zero. */
FN_INLINE vec vget_samples(const void *p, int size, idx count) {
    return vto_real(size == 1 ? vget_bytes(p, count) : fn_get_shorts(p, count));
}

/* Rounds up to `count` lanes, which must be in range. */
FN_INLINE void vput_samples(void *p, int size, vec v, idx count) {
    if (size == 1) return vput_bytes(p, vround_low(v), count);
    fn_store_shorts(p, __builtin_convertvector((ivec)vround_low(v), fn_samples), count);
}

/* Lane i holds sample i of each of 4 / size rows, which lie `step` bytes apart. */
FN_INLINE vec vinterleave_rows(const char *p, idx step, int size) {
    fn_unsigned words = {0};
    for (int row = 0; row < 4 / size; row++) {
        vec samples = size == 1 ? vget_bytes(p + row * step, LANES) : fn_get_shorts(p + row * step, LANES);
        words |= (fn_unsigned)samples << 8 * size * row;
    }
    return (vec)words;
}

/* The high halves of the lanes of both. */
FN_INLINE vec vhigh_pairs(vec low, vec high) {
#ifdef FN_ARM
    return (vec)vtrn2q_u16((uint16x8_t)low, (uint16x8_t)high);
#else
    return (vec)(((fn_unsigned)low >> 16) | ((fn_unsigned)high & 0xffff0000));
#endif
}

/* Lane i is lane order[i]. */
FN_INLINE vec vorder_words(vec v, vec order) {
#if defined(FN_ARM)
    return fn_order_words(v, (ivec)order);
#elif defined(__clang__)
#define FN_ORDERED(i) ((ivec)v)[((ivec)order)[i]]
    return (vec)(ivec){FN_EACH(FN_ORDERED)};
#else
    return (vec)__builtin_shuffle((ivec)v, (ivec)order);
#endif
}

/* Within each 16 bytes, byte i is byte order[i]. */
FN_INLINE vec vorder_bytes(vec v, vec order) {
#if defined(FN_AVX2) || defined(FN_AVX512)
    return (vec)FN_X86(shuffle_epi8)((fn_whole)v, (fn_whole)order);
#elif defined(FN_ARM)
    return (vec)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)order);
#else
    uint8_t from[VECTOR_BYTES], at[VECTOR_BYTES], to[VECTOR_BYTES];
    memcpy(from, &v, sizeof v), memcpy(at, &order, sizeof v);
#pragma GCC unroll 1
    for (int i = 0; i < VECTOR_BYTES; i++) to[i] = from[i / 16 * 16 + at[i]];
    return vload((real *)to);
#endif
}

/* Byte k of each lane is that lane of sums[k] >> shift, clipped. */
FN_INLINE vec vjoin_bytes(const vec *sums, int shift) {
#if defined(FN_AVX2) || defined(FN_AVX512)
#define FN_SHIFTED(k) FN_X86(srav_epi32)((fn_whole)sums[k], (fn_whole)vint(shift))
#define FN_ACROSS_BYTES(i) 0x0c080400 + i % 4 * 0x01010101
    fn_whole low = FN_X86(packs_epi32)(FN_SHIFTED(0), FN_SHIFTED(1));
    fn_whole high = FN_X86(packs_epi32)(FN_SHIFTED(2), FN_SHIFTED(3));
    return vorder_bytes((vec)FN_X86(packus_epi16)(low, high), (vec)(ivec){FN_EACH(FN_ACROSS_BYTES)});
#elif defined(FN_ARM)
#define FN_CLIPPED(a, b) vqmovn_u16(vqmovun_high_s32(vqmovun_s32((ivec)sums[a] >> shift), (ivec)sums[b] >> shift))
    uint8x16_t joined = vcombine_u8(FN_CLIPPED(0, 1), FN_CLIPPED(2, 3));
    return vorder_bytes((vec)joined, (vec)((ivec){0, 1, 2, 3} * 0x01010101 + 0x0c080400));
#else
    fn_unsigned joined = {0};
    for (int k = 0; k < 4; k++) {
        ivec whole = (ivec)sums[k] >> shift;
        joined |= (fn_unsigned)(((whole & (whole > 0)) | (whole > 255)) & 255) << 8 * k;
    }
    return (vec)joined;
#endif
}

/* Of the two bytes in each int16 of both, (first + 3 second + 3 third + fourth) / 8, rounded down. */
FN_INLINE vec vhalve_linear(vec a, vec b) {
#if defined(FN_AVX2) || defined(FN_AVX512)
    fn_ushorts sum = (fn_ushorts)FN_X86(maddubs_epi16)((fn_whole)a, FN_X86(set1_epi16)(0x0301))
                     + (fn_ushorts)FN_X86(maddubs_epi16)((fn_whole)b, FN_X86(set1_epi16)(0x0103));
#else
    fn_ushorts x = (fn_ushorts)a, y = (fn_ushorts)b, sum = (x & 255) + 3 * ((x >> 8) + (y & 255)) + (y >> 8);
#endif
    return (vec)(sum >> 3);
}

/* Byte by byte, rounded up. */
FN_INLINE vec vaverage_bytes(vec a, vec b) {
#ifdef FN_X86
    return (vec)FN_X86(avg_epu8)((fn_whole)a, (fn_whole)b);
#elif defined(FN_ARM)
    return (vec)vrhaddq_u8((uint8x16_t)a, (uint8x16_t)b);
#else
    return (vec)((fn_unsigned)vor(a, b) - ((fn_unsigned)vxor(a, b) >> 1 & 0x7f7f7f7f));
#endif
}

/* Adds weight / 65536 of the even or the odd bytes to sums that have 8 binary places in each uint16. */
FN_INLINE vec vadd_share(vec sum, vec v, int odd, vec weight) {
    fn_ushorts value = odd ? (fn_ushorts)v & 0xff00 : (fn_ushorts)v << 8;
#ifdef FN_X86
    return (vec)((fn_ushorts)sum + (fn_ushorts)FN_X86(mulhi_epu16)((fn_whole)value, (fn_whole)weight));
#elif defined(FN_ARM)
    uint32x4_t low = vmull_u16(vget_low_u16(value), vget_low_u16((uint16x8_t)weight));
    return (vec)((fn_ushorts)sum + vuzp2q_u16((uint16x8_t)low, (uint16x8_t)vmull_high_u16(value, (uint16x8_t)weight)));
#else
    fn_unsigned both = (fn_unsigned)value, factor = (fn_unsigned)weight & 0xffff;
    return (vec)((fn_ushorts)sum + (fn_ushorts)vhigh_pairs((vec)((both & 0xffff) * factor), (vec)((both >> 16) * factor)));
#endif
}

/* The whole parts of such sums, as bytes. */
FN_INLINE vec vjoin_shares(vec even, vec odd) { return (vec)((fn_ushorts)even >> 8 | ((fn_ushorts)odd & 0xff00)); }

/* The int16 of a and then of b, which are below 256, as bytes. */
FN_INLINE vec vnarrow_shorts(vec a, vec b) {
#ifdef FN_X86
#define FN_UNZIPPED(i) (i % (LANES / 2) / 2 * 4 + i / (LANES / 2) * 2 + i % 2)
    vec zipped = (vec)FN_X86(packus_epi16)((fn_whole)a, (fn_whole)b);
    return FN_SHUFFLE(zipped, zipped, FN_UNZIPPED);
#elif defined(FN_ARM)
    return (vec)vuzp1q_u8((uint8x16_t)a, (uint8x16_t)b);
#else
    typedef uint8_t half __attribute__((vector_size(VECTOR_BYTES / 2)));
    half both[2] = {__builtin_convertvector((fn_ushorts)a, half), __builtin_convertvector((fn_ushorts)b, half)};
    return vload((real *)both);
#endif
}
#endif

#ifdef FN_FLOAT64
#define vhalve_cubic(pairs) (pairs)[0]
#else
/* The two signed bytes of each int16, weighted and added. */
FN_INLINE fn_shorts fn_weigh_bytes(vec pairs, short first, short second) {
#if defined(FN_AVX2) || defined(FN_AVX512)
    return (fn_shorts)FN_X86(maddubs_epi16)(FN_X86(set1_epi16)(first | second << 8), (fn_whole)pairs);
#else
    return ((fn_shorts)((fn_ushorts)pairs << 8) >> 8) * first + ((fn_shorts)pairs >> 8) * second;
#endif
}

/* Four vectors of such pairs by (-3, -9, 29, 111, 111, 29, -9, -3) / 256, rounded and clipped.
 * The results are the high bytes. */
FN_INLINE vec vhalve_cubic(const vec *pairs) {
    fn_shorts a = fn_weigh_bytes(pairs[1], 29, 111) - fn_weigh_bytes(pairs[0], 3, 9) + 128;
    fn_shorts b = fn_weigh_bytes(pairs[2], 111, 29) - fn_weigh_bytes(pairs[3], 9, 3);
#ifdef FN_X86
    return (vec)FN_X86(adds_epi16)((fn_whole)a, (fn_whole)b);
#elif defined(FN_ARM)
    return (vec)vqaddq_s16(a, b);
#else
    fn_shorts sum = (fn_shorts)((fn_ushorts)a + (fn_ushorts)b), overflows = ((sum ^ a) & (sum ^ b)) >> 15;
    return (vec)((sum & ~overflows) | ((a >> 15 ^ 0x7fff) & overflows));
#endif
}
#endif

#endif
