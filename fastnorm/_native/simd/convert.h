/* Runs of any element type to and from reals and int64, converted as NumPy converts them.
 * These loops alone are left to the compiler to vectorize: it knows each target's widening moves. */
#ifndef FASTNORM_CONVERT_H
#define FASTNORM_CONVERT_H

#include "vector.h"

#ifdef __clang__
#define FN_RUN static __attribute__((noinline, unused)) void
#define FN_VECTORIZE _Pragma("clang loop vectorize(enable)")
#else
#define FN_RUN static __attribute__((noinline, unused, optimize("tree-vectorize", "no-trapping-math"))) void
#define FN_VECTORIZE
#endif

#define FN_BITS(x) (((union { float value; uint32_t bits; }){.value = (x)}).bits)
#define FN_FLOAT(x) (((union { uint32_t bits; float value; }){.bits = (x)}).value)

#define FN_SAME_VALUE(x) (x)
#define FN_TRUTH(x) ((x) != 0)
#define FN_BY_INT32(x) ((int32_t)(x))
#define FN_BY_INT64(x) ((int64_t)(x))
#define FN_FROM_BFLOAT(x) FN_FLOAT((uint32_t)(x) << 16)
#define FN_TO_BFLOAT(x) ((x) != (x) ? 0x7fc0 : (FN_BITS(x) + 0x7fff + (FN_BITS(x) >> 16 & 1)) >> 16)

/* As in memory.h, subnormal halves go through the floats just above 0.5. */
#define FN_HALF_SIZE(h) \
    ((h) < 0x400 ? FN_BITS(FN_FLOAT((h) + 0x3f000000) - 0.5f) : ((h) << 13) + ((h) < 0x7c00 ? 112u << 23 : 224u << 23))
#define FN_FROM_HALF(x) FN_FLOAT(FN_HALF_SIZE((x) & 0x7fffu) | (uint32_t)(x) >> 15 << 31)

FN_INLINE uint16_t fn_to_half(real x) {
    uint32_t bits = FN_BITS(x), size = bits & 0x7fffffff;
    /* A double is first rounded to odd, so that it is not rounded to nearest twice. */
    if (IS_DOUBLE && (float)x != x) size = (size - (FN_FLOAT(size) > __builtin_fabs(x))) | 1;
    uint32_t half = size > 0x7f800000    ? 0x7e00
                    : size >= 0x47800000 ? 0x7c00
                    : size < 0x38800000  ? FN_BITS(FN_FLOAT(size) + 0.5f) - 0x3f000000
                                         : (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    return half | bits >> 31 << 15;
}

#if defined(__F16C__) && !IS_DOUBLE
#define FN_READ_HALVES \
    for (; i + 8 <= count; i += 8) _mm256_storeu_ps(t + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(f + i))));
#define FN_WRITE_HALVES \
    for (; i + 8 <= count; i += 8) _mm_storeu_si128((__m128i *)(t + i), _mm256_cvtps_ph(_mm256_loadu_ps(f + i), 0));
#elif defined(FN_ARM) && !IS_DOUBLE
#define FN_READ_HALVES for (; i + 4 <= count; i += 4) vstore(t + i, vcvt_f32_f16((float16x4_t)vld1_u16(f + i)));
#define FN_WRITE_HALVES for (; i + 4 <= count; i += 4) vst1_u16(t + i, (uint16x4_t)vcvt_f16_f32(vload(f + i)));
#else
#define FN_READ_HALVES
#define FN_WRITE_HALVES
#endif

/* `step` is that of the array; the other side is dense. */
typedef void (*Conversion)(void *to, const void *from, idx step, idx count);

#define FN_CONVERSION(name, To, From, convert, head, to_step, from_step)                   \
    FN_RUN name(void *to, const void *from, idx step, idx count) {                         \
        To *restrict t = to;                                                               \
        const From *restrict f = from;                                                     \
        idx i = 0;                                                                         \
        if (step == 1) {                                                                   \
            head                                                                           \
            FN_VECTORIZE for (idx whole = (count - i) & -32, j = 0; j < whole; j++, i++) t[i] = convert(f[i]); \
        }                                                                                  \
        for (; i < count; i++) {                                                           \
            __asm__(""); /* keeps this loop scalar, and the build short */                 \
            t[i * to_step] = convert(f[i * from_step]);                                    \
        }                                                                                  \
    }
#define FN_PAIR(name, Held, Stored, read, write)                  \
    FN_CONVERSION(fn_read_##name, Held, Stored, read, , 1, step) \
    FN_CONVERSION(fn_write_##name, Stored, Held, write, , step, 1)

FN_PAIR(bool, real, uint8_t, FN_TRUTH, FN_TRUTH)
FN_PAIR(int8, real, int8_t, FN_SAME_VALUE, FN_BY_INT32)
FN_PAIR(int16, real, int16_t, FN_SAME_VALUE, FN_BY_INT32)
FN_PAIR(int32, real, int32_t, FN_SAME_VALUE, FN_BY_INT32)
FN_PAIR(int64, real, int64_t, FN_SAME_VALUE, FN_BY_INT64)
FN_PAIR(uint8, real, uint8_t, FN_SAME_VALUE, FN_BY_INT32)
FN_PAIR(uint16, real, uint16_t, FN_SAME_VALUE, FN_BY_INT32)
FN_PAIR(uint32, real, uint32_t, FN_SAME_VALUE, FN_BY_INT64)
FN_PAIR(uint64, real, uint64_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(bfloat16, real, uint16_t, FN_FROM_BFLOAT, FN_TO_BFLOAT)
FN_PAIR(float32, real, float, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(float64, real, double, FN_SAME_VALUE, FN_SAME_VALUE)
FN_CONVERSION(fn_read_float16, real, uint16_t, FN_FROM_HALF, FN_READ_HALVES, 1, step)
FN_CONVERSION(fn_write_float16, uint16_t, real, fn_to_half, FN_WRITE_HALVES, step, 1)

/* In the order of ElementType. */
#define FN_FOR_REALS(way)                                                                                    \
    {way##bool,   way##int8,   way##int16,   way##int32,    way##int64,   way##uint8,  way##uint16, \
     way##uint32, way##uint64, way##float16, way##bfloat16, way##float32, way##float64}

#if IS_DOUBLE
/* Integers meet floats only as 0 and 1, from a bool. */
#define FN_HALF_ONE(x) ((x) ? 0x3c00 : 0)
#define FN_BFLOAT_ONE(x) ((x) ? 0x3f80 : 0)
FN_PAIR(whole_bool, int64_t, uint8_t, FN_TRUTH, FN_TRUTH)
FN_PAIR(whole_int8, int64_t, int8_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(whole_int16, int64_t, int16_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(whole_int32, int64_t, int32_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(whole_uint8, int64_t, uint8_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(whole_uint16, int64_t, uint16_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(whole_uint32, int64_t, uint32_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_PAIR(whole_int64, int64_t, int64_t, FN_SAME_VALUE, FN_SAME_VALUE)
FN_CONVERSION(fn_write_whole_float16, uint16_t, int64_t, FN_HALF_ONE, , step, 1)
FN_CONVERSION(fn_write_whole_bfloat16, uint16_t, int64_t, FN_BFLOAT_ONE, , step, 1)
FN_CONVERSION(fn_write_whole_float32, float, int64_t, FN_BY_INT32, , step, 1)
FN_CONVERSION(fn_write_whole_float64, double, int64_t, FN_BY_INT32, , step, 1)
#define FN_FOR_INTEGERS(way, ...) \
    {way##bool, way##int8, way##int16, way##int32, way##int64, way##uint8, way##uint16, way##uint32, way##int64, __VA_ARGS__}
#else
#define FN_FOR_INTEGERS(...) {0}
#endif

/* By whether the lanes hold integers, which only those of 64 bits can, and then by ElementType. */
static const Conversion READERS[2][13] = {FN_FOR_REALS(fn_read_), FN_FOR_INTEGERS(fn_read_whole_, 0)};
static const Conversion WRITERS[2][13] = {
    FN_FOR_REALS(fn_write_), FN_FOR_INTEGERS(fn_write_whole_, fn_write_whole_float16, fn_write_whole_bfloat16,
                                             fn_write_whole_float32, fn_write_whole_float64)};

#endif
