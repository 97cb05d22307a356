/* vget and vput for float16 and bfloat16 in a float32 build. Float64 builds compile this, but never call it. */
#ifndef FASTNORM_HALVES_H
#define FASTNORM_HALVES_H

#include "vector.h"

/* Whether the processor itself converts float16. */
#if !IS_DOUBLE && (defined(FN_AVX512) || defined(FN_AVX2) || defined(FN_ARM))
#define CONVERTS_HALVES 1
#else
#define CONVERTS_HALVES 0
#endif

#if IS_DOUBLE
#define vget_halves(p, step, count, is_bfloat) vzero()
#define vput_halves(p, v, count, is_bfloat) ((void)0)
#else
typedef uint16_t hf_halves __attribute__((vector_size(LANES * 2)));
typedef uint32_t hf_words __attribute__((vector_size(VECTOR_BYTES)));

#if defined(FN_AVX512)
#define hf_extend(h) ((hf_words)_mm512_cvtepu16_epi32((__m256i)(h)))
#define hf_widen(h) _mm512_cvtph_ps((__m256i)(h))
#define hf_round(v) ((hf_halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#elif defined(FN_AVX2)
#define hf_widen(h) _mm256_cvtph_ps((__m128i)(h))
/* The load itself fills both halves of the register, which leaves one shuffle to do. */
#define HF_HIGH(i) (int)(0x01008080u + i * 0x02020000u)
#define hf_widen_bfloats(h) \
    _mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)(h)), (__m256i)(ivec){FN_EACH(HF_HIGH)})
#define hf_round(v) ((hf_halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#elif defined(FN_ARM)
#define hf_widen_bfloats(h) vshll_n_u16(h, 16)
#define hf_widen(h) vcvt_f32_f16((float16x4_t)(h))
#define hf_round(v) ((hf_halves)vcvt_f16_f32(v))
#else
/* A subnormal float16 is a multiple of 2^-24, which is the spacing of the floats just above 0.5. */
#define hf_extend(h) __builtin_convertvector(h, hf_words)
FN_INLINE vec hf_widen(hf_halves h) {
    ivec size = (ivec)(hf_extend(h) & 0x7fff);
    ivec normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    ivec subnormal = (ivec)((vec)(size + 0x3f000000) - 0.5f);
    return (vec)((hf_words)fn_blend(size < 0x400, subnormal, normal) | hf_extend(h) >> 15 << 31);
}
FN_INLINE hf_halves hf_round(vec v) {
    vec size = -vat_least(vsplat(-65536.0f), -vabs(v));
    ivec normal = (ivec)(((hf_words)size - (112 << 23) + 0xfff + ((hf_words)size >> 13 & 1)) >> 13);
    ivec half = fn_blend(size < 0x1p-14f, (ivec)(size + 0.5f) - 0x3f000000, normal) | (v != v);
    return __builtin_convertvector(((hf_words)half & 0x7fff) | (hf_words)v >> 31 << 15, hf_halves);
}
#endif

#ifndef hf_widen_bfloats
#define hf_widen_bfloats(h) (hf_extend(h) << 16)
#endif

static __attribute__((noinline, pure)) hf_halves hf_some_halves(const uint16_t *p, idx step, idx count) {
#define HF_IF_PRESENT(i) (i < count ? p[i * step] : 0)
    return (hf_halves){FN_EACH(HF_IF_PRESENT)};
}

FN_INLINE vec vget_halves(const char *p, idx step, idx count, int is_bfloat) {
    hf_halves h;
    if (FN_LIKELY(step == 1 && count >= LANES)) memcpy(&h, p, sizeof h);
    else h = hf_some_halves((const uint16_t *)p, step, count);
    return is_bfloat ? (vec)hf_widen_bfloats(h) : (vec)hf_widen(h);
}

FN_INLINE void vput_halves(char *p, vec v, idx count, int is_bfloat) {
    hf_words nearest_even = (hf_words)v + 0x7fff + ((hf_words)v >> 16 & 1);
    hf_words bfloats = (nearest_even | (hf_words)(v != v)) >> 16;
    hf_halves h = is_bfloat ? __builtin_convertvector(bfloats, hf_halves) : hf_round(v);
    if (FN_LIKELY(count >= LANES)) memcpy(p, &h, sizeof h);
    else for (idx i = 0; i < LANES - 1; i++) if (i < count) ((uint16_t *)p)[i] = h[i];
}
#endif

#endif
