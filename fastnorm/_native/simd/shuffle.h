/* Moving values between lanes. */

/* Lane i of the result is lane f(i) of a followed by b. */
#ifdef __clang__
#define FN_SHUFFLE(a, b, f) __builtin_shufflevector(a, b, FN_EACH(f))
#else
#define FN_SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ivec){FN_EACH(f)})
#endif

/* Folds the lanes in halves, so the order of a sum is fixed. */
#define FN_ACROSS_8(i) ((i ^ 8) % LANES)
#define FN_ACROSS_4(i) ((i ^ 4) % LANES)
#define FN_ACROSS_2(i) ((i ^ 2) % LANES)
#define FN_ACROSS_1(i) (i ^ 1)
#define FN_FOLD(v, combine)                                     \
    if (LANES > 8) v = combine(v, FN_SHUFFLE(v, v, FN_ACROSS_8)); \
    if (LANES > 4) v = combine(v, FN_SHUFFLE(v, v, FN_ACROSS_4)); \
    if (LANES > 2) v = combine(v, FN_SHUFFLE(v, v, FN_ACROSS_2)); \
    return combine(v, FN_SHUFFLE(v, v, FN_ACROSS_1))[0]

FN_INLINE vec fn_add(vec a, vec b) { return a + b; }
FN_INLINE real vfirst(vec v) { return v[0]; }
FN_INLINE real vsum(vec v) { FN_FOLD(v, fn_add); }
FN_INLINE real vlargest(vec v) { FN_FOLD(v, vmax); }

#define FN_EVEN(i) (2 * i)
#define FN_ODD(i) (2 * i + 1)

/* The even or the odd lanes of a followed by b. */
FN_INLINE vec vunzip(vec a, vec b, int odd) { return odd ? FN_SHUFFLE(a, b, FN_ODD) : FN_SHUFFLE(a, b, FN_EVEN); }

/* For lanes in pairs: each one's partner; the even lanes, with zeros between; the first half, each lane twice. */
#define FN_EVEN_OR_OTHER(i) (i + i % 2 * LANES)
#define FN_HALVED(i) (i / 2)
FN_INLINE vec vpartners(vec v) { return FN_SHUFFLE(v, v, FN_ACROSS_1); }
FN_INLINE vec vevens(vec v) { return FN_SHUFFLE(v, vzero(), FN_EVEN_OR_OTHER); }
FN_INLINE vec vdoubled(vec v) { return FN_SHUFFLE(v, v, FN_HALVED); }

/* Lane i is the sum of rows[i], of which there are LANES. They are overwritten. */
FN_INLINE vec vsums(vec *rows) {
#if defined(FN_AVX2) && !IS_DOUBLE
    /* The same order, but only the last round crosses the two halves. */
#pragma GCC unroll 6
    for (int i = 0; i < 6; i++) {
        vec a = rows[i < 4 ? 2 * i : 2 * i - 8], b = rows[i < 4 ? 2 * i + 1 : 2 * i - 7];
        rows[i % 4] = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
    }
    return _mm256_blend_ps(rows[0], rows[1], 0xf0) + _mm256_permute2f128_ps(rows[0], rows[1], 0x21);
#elif defined(FN_ARM) && !IS_DOUBLE
    return vpaddq_f32(vpaddq_f32(rows[0], rows[1]), vpaddq_f32(rows[2], rows[3]));
#endif
#pragma GCC unroll 4
    for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        int pairs = LANES >> round;
#pragma GCC unroll 8
        for (int i = 0; i < pairs; i++) {
            vec a = rows[2 * i], b = rows[2 * i + 1];
            rows[i] = vunzip(a, b, 0) + vunzip(a, b, 1);
        }
    }
    return rows[0];
}

/* p[0], p[step], p[2 * step], ... With step 2 it also reads the value after the last. */
FN_INLINE vec vload_strided(const real *p, idx step) {
#define FN_STEPPED(i) p[i * step]
    if (step == 1) return vload(p);
    if (step == 2) return vunzip(vload(p), vload(p + LANES), 0);
    return (vec){FN_EACH(FN_STEPPED)};
}

/* p[at[0]], p[at[1]], ... Scalar loads beat the gather instructions on AMD and on patched Intel. */
FN_INLINE vec vgather(const real *p, const lane *at) {
#define FN_AT(i) p[at[i]]
    return (vec){FN_EACH(FN_AT)};
}

/* vgather of p and of p + 1. */
FN_INLINE void vgather_pairs(const real *p, const lane *at, vec *firsts, vec *seconds) {
#if defined(FN_AVX2) && !IS_DOUBLE
    typedef double __attribute__((aligned(4), may_alias)) pair;
#define FN_PAIR_AT(i) _mm256_set1_pd(*(const pair *)(p + at[i]))
#define FN_FOUR_PAIRS(i) \
    (vec)_mm256_blend_pd(_mm256_blend_pd(FN_PAIR_AT(i), FN_PAIR_AT(i + 1), 2), \
                         _mm256_blend_pd(FN_PAIR_AT(i + 4), FN_PAIR_AT(i + 5), 8), 12)
    vec a = FN_FOUR_PAIRS(0), b = FN_FOUR_PAIRS(2);
    *firsts = _mm256_shuffle_ps(a, b, 0x88), *seconds = _mm256_shuffle_ps(a, b, 0xdd);
#else
    *firsts = vgather(p, at), *seconds = vgather(p + 1, at);
#endif
}

/* Whether that beats vgather_near of four vectors. */
#if defined(FN_AVX2) && !IS_DOUBLE && !IS_HALF
#define GATHERS_PAIRS 1
#else
#define GATHERS_PAIRS 0
#endif

#if defined(FN_ARM) && !IS_DOUBLE
FN_INLINE vec fn_order_words(vec v, ivec order) {
    return (vec)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)((order & 3) * 0x04040404 + 0x03020100));
}
#endif

/* vgather where the first `vectors` vectors at p are readable and hold every index: 1, 2 or 4. */
FN_INLINE vec vgather_near(const real *p, const lane *at, int vectors) {
#if defined(FN_AVX512) || (defined(FN_AVX2) && !IS_DOUBLE)
    ivec index;
    memcpy(&index, at, sizeof index);
#ifdef FN_AVX512
#define FN_FROM_ONE(q) FN_REAL(permutexvar)((__m512i)index, vload(q))
#define FN_FROM_TWO(q) FN_REAL(permutex2var)(vload(q), (__m512i)index, vload(q + LANES))
#define FN_BY_BIT(bit, clear, set) (vec)fn_blend((index & (bit)) == 0, (ivec)(clear), (ivec)(set))
#else
#define FN_FROM_ONE(q) _mm256_permutevar8x32_ps(vload(q), (__m256i)index)
#define FN_FROM_TWO(q) FN_BY_BIT(LANES, FN_FROM_ONE(q), FN_FROM_ONE(q + LANES))
#define FN_BY_BIT(bit, clear, set) _mm256_blendv_ps(clear, set, (vec)_mm256_slli_epi32((__m256i)index, __builtin_clz(bit)))
#endif
    if (vectors == 1) return FN_FROM_ONE(p);
    return vectors == 2 ? (vec)FN_FROM_TWO(p) : (vec)FN_BY_BIT(2 * LANES, FN_FROM_TWO(p), FN_FROM_TWO(p + 2 * LANES));
#elif defined(FN_ARM) && !IS_DOUBLE
    /* A table of several vectors is no quicker than gathering. */
    return vectors == 1 ? fn_order_words(vload(p), vld1q_s32(at)) : vgather(p, at);
#else
    return vgather(p, at);
#endif
}

/* Transposes LANES vectors in place. */
FN_INLINE void vtranspose(vec *rows) {
    vec next[LANES];
#if defined(FN_AVX2) && !IS_DOUBLE
    /* AVX2 crosses its two halves slowly, so only the last round does. */
    vec quads[8];
    for (int i = 0; i < 8; i += 2) {
        next[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        next[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        quads[2 * i] = _mm256_shuffle_ps(next[from], next[from + 2], 0x44);
        quads[2 * i + 1] = _mm256_shuffle_ps(next[from], next[from + 2], 0xee);
    }
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
#else
#define FN_ZIP_LOW(i) (i / 2 + i % 2 * LANES)
#define FN_ZIP_HIGH(i) (FN_ZIP_LOW(i) + LANES / 2)
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = FN_SHUFFLE(rows[i], rows[i + LANES / 2], FN_ZIP_LOW);
            next[2 * i + 1] = FN_SHUFFLE(rows[i], rows[i + LANES / 2], FN_ZIP_HIGH);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
#endif
}
