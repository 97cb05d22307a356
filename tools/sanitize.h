/* Included first in every file of a sanitized build. AddressSanitizer does not see masked or streaming
 * accesses, which are just those at the ends of arrays; so each first reads its bytes plainly. */
#ifdef __AVX2__
#define _GNU_SOURCE 1
#include <immintrin.h>

__attribute__((noinline, unused)) static void touch_lanes(const void *p, unsigned long long mask, int size) {
    for (int lane = 0; mask; lane++, mask >>= 1)
        if (mask & 1) (void)((const volatile char *)p)[lane * size + size - 1];
}

#define MASKED_LOAD(f, size, mask, p) (touch_lanes(p, mask, size), (f)(mask, p))
#define MASKED_STORE(f, size, p, mask, v) (touch_lanes(p, mask, size), (f)(p, mask, v))

#define _mm_maskz_loadu_epi8(...) MASKED_LOAD(_mm_maskz_loadu_epi8, 1, __VA_ARGS__)
#define _mm256_maskz_loadu_epi16(...) MASKED_LOAD(_mm256_maskz_loadu_epi16, 2, __VA_ARGS__)
#define _mm512_maskz_loadu_ps(...) MASKED_LOAD(_mm512_maskz_loadu_ps, 4, __VA_ARGS__)
#define _mm512_maskz_loadu_pd(...) MASKED_LOAD(_mm512_maskz_loadu_pd, 8, __VA_ARGS__)
#define _mm_mask_storeu_epi8(...) MASKED_STORE(_mm_mask_storeu_epi8, 1, __VA_ARGS__)
#define _mm256_mask_storeu_epi16(...) MASKED_STORE(_mm256_mask_storeu_epi16, 2, __VA_ARGS__)
#define _mm512_mask_storeu_ps(...) MASKED_STORE(_mm512_mask_storeu_ps, 4, __VA_ARGS__)
#define _mm512_mask_storeu_pd(...) MASKED_STORE(_mm512_mask_storeu_pd, 8, __VA_ARGS__)
#define _mm256_maskload_ps(p, m) (touch_lanes(p, _mm256_movemask_ps((__m256)(m)), 4), _mm256_maskload_ps(p, m))
#define _mm256_maskload_pd(p, m) (touch_lanes(p, _mm256_movemask_pd((__m256d)(m)), 8), _mm256_maskload_pd(p, m))

#define _mm_stream_si128 _mm_store_si128
#define _mm256_stream_ps _mm256_store_ps
#define _mm256_stream_pd _mm256_store_pd
#define _mm512_stream_ps _mm512_store_ps
#define _mm512_stream_pd _mm512_store_pd
#endif
