/* Conversions between floats and float16 or bfloat16, in registers. */

#if !IS_DOUBLE
typedef uint16_t fn_halves __attribute__((vector_size(LANES * 2)));

FN_INLINE fn_unsigned fn_extend(fn_halves h) {
#if defined(FN_AVX512)
    return (fn_unsigned)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(FN_AVX2)
    return (fn_unsigned)_mm256_cvtepu16_epi32((__m128i)h);
#elif defined(FN_ARM)
    return vmovl_u16(h);
#else
    return __builtin_convertvector(h, fn_unsigned);
#endif
}

FN_INLINE fn_halves fn_truncate(fn_unsigned u) {
#if defined(FN_AVX512)
    return (fn_halves)_mm512_cvtepi32_epi16((__m512i)u);
#elif defined(FN_AVX2)
    return (fn_halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)u), _mm256_extracti128_si256((__m256i)u, 1));
#elif defined(FN_ARM)
    return vmovn_u32(u);
#else
    return __builtin_convertvector(u, fn_halves);
#endif
}

FN_INLINE fn_halves fn_round_bfloat16(vec v) {
    fn_unsigned bits = (fn_unsigned)v;
    fn_unsigned nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    return fn_truncate((nearest_even | (fn_unsigned)(v != v)) >> 16);
}

#if defined(FN_AVX512)
FN_INLINE vec fn_widen_float16(fn_halves h) { return _mm512_cvtph_ps((__m256i)h); }
FN_INLINE fn_halves fn_round_float16(vec v) { return (fn_halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(FN_AVX2)
FN_INLINE vec fn_widen_float16(fn_halves h) { return _mm256_cvtph_ps((__m128i)h); }
FN_INLINE fn_halves fn_round_float16(vec v) { return (fn_halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(FN_ARM)
FN_INLINE vec fn_widen_float16(fn_halves h) { return vcvt_f32_f16((float16x4_t)h); }
FN_INLINE fn_halves fn_round_float16(vec v) { return (fn_halves)vcvt_f16_f32(v); }

#else
/* float16 without hardware conversion. Its subnormals are multiples of 2^-24, the spacing of
 * floats just above 0.5, so adding 0.5 rounds to them and subtracting it decodes them. */
enum { FN_HALF_BITS = 0x3f000000, FN_REBIAS = (127 - 15) << 23 };

FN_INLINE vec fn_widen_float16(fn_halves h) {
    fn_unsigned bits = fn_extend(h);
    ivec size = (ivec)(bits & 0x7fff);
    ivec normal = (size << 13) + FN_REBIAS + ((size >= 0x7c00) & FN_REBIAS);
    ivec subnormal = (ivec)((vec)(size + FN_HALF_BITS) - 0.5f);
    return (vec)((fn_unsigned)fn_blend(size < 0x400, subnormal, normal) | (bits >> 15 << 31));
}

FN_INLINE fn_halves fn_round_float16(vec v) {
    vec size = -vat_least(vsplat(-65536.0f), -vabs(v));
    fn_unsigned bits = (fn_unsigned)size;
    ivec normal = (ivec)((bits - FN_REBIAS + 0xfff + ((bits >> 13) & 1)) >> 13);
    ivec subnormal = (ivec)(size + 0.5f) - FN_HALF_BITS;
    fn_unsigned half = (fn_unsigned)(fn_blend(size < 0x1p-14f, subnormal, normal) | (v != v)) & 0x7fff;
    return fn_truncate(half | ((fn_unsigned)v >> 31 << 15));
}
#endif
#endif
