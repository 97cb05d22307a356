/* Loads and stores. vload and vstore move reals; vget and vput move elems, converting in registers. */

typedef elem packed __attribute__((vector_size(LANES * sizeof(elem))));

FN_INLINE vec vload(const real *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

FN_INLINE void vstore(real *p, vec v) { memcpy(p, &v, sizeof v); }

/* Copies less than a vector without a library call, which would spill every register. */
FN_INLINE void fn_copy_short(void *to, const void *from, size_t bytes) {
    char *t = to;
    const char *f = from;
#define FN_COPY_ENDS(n) (memcpy(t, f, n), memcpy(t + bytes - n, f + bytes - n, n))
    if (sizeof(packed) > 32 && bytes >= 32) FN_COPY_ENDS(32);
    else if (sizeof(packed) > 16 && bytes >= 16) FN_COPY_ENDS(16);
    else if (sizeof(packed) > 8 && bytes >= 8) FN_COPY_ENDS(8);
    else if (sizeof(elem) < 8 && bytes >= 4) FN_COPY_ENDS(4);
    else if (IS_HALF) memcpy(t, f, 2);
}

/* Up to `count` reals, at least one; other lanes are zero. */
FN_INLINE vec vload_some(const real *p, idx count) {
    if (FN_LIKELY(count >= LANES)) return vload(p);
#if defined(FN_AVX512)
    return FN_REAL(maskz_loadu)((1u << count) - 1, p);
#elif defined(FN_AVX2)
    return FN_REAL(maskload)(p, (__m256i)fn_first(count));
#else
#define FN_IF_PRESENT(i) (i == 0 || (i < LANES - 1 && i < count) ? p[i] : 0)
    return (vec){FN_EACH(FN_IF_PRESENT)};
#endif
}

#if !IS_HALF
FN_INLINE vec fn_unpack(packed h) { return (vec)h; }
FN_INLINE packed fn_pack(vec v) { return (packed)v; }
#elif defined(FN_BFLOAT16)
FN_INLINE vec fn_unpack(packed h) { return (vec)(fn_extend(h) << 16); }
FN_INLINE packed fn_pack(vec v) { return fn_round_bfloat16(v); }
#else
FN_INLINE vec fn_unpack(packed h) { return fn_widen_float16(h); }
FN_INLINE packed fn_pack(vec v) { return fn_round_float16(v); }
#endif

/* Up to `count` elems, at least one; other lanes are zero. */
FN_INLINE vec vget(const elem *p, idx count) {
#if IS_HALF
    packed h = {0};
    if (FN_LIKELY(count >= LANES)) {
        memcpy(&h, p, sizeof h);
        return fn_unpack(h);
    }
#ifdef FN_AVX512
    return fn_unpack((packed)_mm256_maskz_loadu_epi16((1u << count) - 1, p));
#else
    packed tail = {0};
    fn_copy_short(&tail, p, count * sizeof(elem));
    return fn_unpack(tail);
#endif
#else
    return vload_some(p, count);
#endif
}

/* Up to `count` elems, at least one. AVX2's masked store is not used: it is very slow on AMD. */
FN_INLINE void vput(elem *p, vec v, idx count) {
    packed h = fn_pack(v);
    if (FN_LIKELY(count >= LANES)) {
        memcpy(p, &h, sizeof h);
        return;
    }
#if defined(FN_AVX512) && IS_HALF
    _mm256_mask_storeu_epi16(p, (1u << count) - 1, (__m256i)h);
#elif defined(FN_AVX512)
    FN_REAL(mask_storeu)(p, (1u << count) - 1, v);
#else
    packed tail = h;
    fn_copy_short(p, &tail, count * sizeof(elem));
#endif
}

/* vput that bypasses the cache if `stream` is set; p must then be a multiple of 16. */
FN_INLINE void vwrite(elem *p, vec v, idx count, int stream) {
#ifdef FN_X86
    if (sizeof(packed) >= 16 && stream && FN_LIKELY(count >= LANES)) {
        if (!IS_HALF && (uintptr_t)p % VECTOR_BYTES == 0) {
            FN_REAL(stream)((real *)p, v);
            return;
        }
        union { packed whole; __m128i part[(sizeof(packed) + 15) / 16]; } h = {fn_pack(v)};
        for (size_t i = 0; i < sizeof(packed) / 16; i++) _mm_stream_si128((__m128i *)p + i, h.part[i]);
        return;
    }
#endif
    vput(p, v, count);
}

/* Makes streamed writes visible to other threads. */
FN_INLINE void stream_fence(void) {
#ifdef FN_X86
    _mm_sfence();
#endif
}

FN_INLINE real get(const elem *p) { return fn_unpack((packed){*p})[0]; }
FN_INLINE void put(elem *p, real x) { *p = fn_pack(vsplat(x))[0]; }

/* The elems p[low .. high) in their own lanes; other lanes are zero. Both are from 0 to LANES. */
FN_INLINE vec vget_lanes(const elem *p, idx low, idx high) {
#if defined(FN_AVX512) && IS_HALF
    return fn_unpack((packed)_mm256_maskz_loadu_epi16(((1u << high) - 1) >> low << low, p));
#elif defined(FN_AVX512)
    return FN_REAL(maskz_loadu)(((1u << high) - 1) >> low << low, p);
#elif defined(FN_AVX2) && !IS_HALF
    return FN_REAL(maskload)(p, (__m256i)(fn_first(high) & ~fn_first(low)));
#else
#define FN_IF_WITHIN(i) (low <= i && i < high ? p[i] : 0)
    return fn_unpack((packed){FN_EACH(FN_IF_WITHIN)});
#endif
}

/* vget and vput for elems that lie `step` apart. */
FN_INLINE vec vget_spaced(const elem *p, idx step, idx count) {
    if (FN_LIKELY(step == 1)) return vget(p, count);
#define FN_SPACED(i) (i < count ? p[i * step] : 0)
    return fn_unpack((packed){FN_EACH(FN_SPACED)});
}

FN_INLINE void vput_spaced(elem *p, idx step, vec v, idx count) {
    packed h = fn_pack(v);
    for (idx i = 0; i < LANES && i < count; i++) p[i * step] = h[i];
}
