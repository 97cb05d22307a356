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
#if defined(FN_AVX2)
/* The load itself fills both halves of the register, which leaves one shuffle to do. */
#define HF_HIGH(i) (int)(0x01008080u + i * 0x02020000u)
#define hf_widen_bfloats(h) \
    _mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)(h)), (__m256i)(ivec){FN_EACH(HF_HIGH)})
#elif defined(FN_ARM)
#define hf_widen_bfloats(h) vshll_n_u16(h, 16)
#else
#define hf_widen_bfloats(h) (fn_extend(h) << 16)
#endif

static __attribute__((noinline, pure)) fn_halves hf_some_halves(const uint16_t *p, idx step, idx count) {
#define HF_IF_PRESENT(i) (i < count ? p[i * step] : 0)
    return (fn_halves){FN_EACH(HF_IF_PRESENT)};
}

FN_INLINE vec vget_halves(const char *p, idx step, idx count, int is_bfloat) {
    fn_halves h;
    if (FN_LIKELY(step == 1 && count >= LANES)) memcpy(&h, p, sizeof h);
    else h = hf_some_halves((const uint16_t *)p, step, count);
    return is_bfloat ? (vec)hf_widen_bfloats(h) : fn_widen_float16(h);
}

FN_INLINE void vput_halves(char *p, vec v, idx count, int is_bfloat) {
    fn_halves h = is_bfloat ? fn_round_bfloat16(v) : fn_round_float16(v);
    if (FN_LIKELY(count >= LANES)) memcpy(p, &h, sizeof h);
    else for (idx i = 0; i < LANES - 1; i++) if (i < count) ((uint16_t *)p)[i] = h[i];
}
#endif

#endif
