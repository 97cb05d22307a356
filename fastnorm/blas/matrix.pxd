# Matrices whose element type is known only at run time. The float32 build widens half types as it reads
# them and rounds as it writes them, so they need neither whole copies nor builds of their own.

from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, vec, vget_spaced, vload, vput)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MOST_AXES, View, outlined

cdef extern from * nogil:
    """
    #if IS_DOUBLE
    #define vget_half_floats(p, step, count, is_bfloat) vzero()
    #define vput_half_floats(p, v, count, is_bfloat) ((void)0)
    #else
    typedef uint16_t mx_halves __attribute__((vector_size(LANES * 2)));
    typedef uint32_t mx_words __attribute__((vector_size(VECTOR_BYTES)));

    #if defined(FN_AVX512)
    #define mx_extend(h) ((mx_words)_mm512_cvtepu16_epi32((__m256i)(h)))
    #define mx_widen(h) _mm512_cvtph_ps((__m256i)(h))
    #define mx_round(v) ((mx_halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
    #elif defined(FN_AVX2)
    #define mx_extend(h) ((mx_words)_mm256_cvtepu16_epi32((__m128i)(h)))
    #define mx_widen(h) _mm256_cvtph_ps((__m128i)(h))
    #define mx_round(v) ((mx_halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
    #elif defined(__aarch64__) && LANES == 4
    #define mx_extend(h) __builtin_convertvector(h, mx_words)
    #define mx_widen(h) vcvt_f32_f16((float16x4_t)(h))
    #define mx_round(v) ((mx_halves)vcvt_f16_f32(v))
    #else
    /* A subnormal float16 is a multiple of 2^-24, which is the spacing of the floats just above 0.5. */
    #define mx_extend(h) __builtin_convertvector(h, mx_words)
    FN_INLINE vec mx_widen(mx_halves h) {
        ivec size = (ivec)(mx_extend(h) & 0x7fff);
        ivec normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
        ivec subnormal = (ivec)((vec)(size + 0x3f000000) - 0.5f);
        return (vec)((mx_words)fn_blend(size < 0x400, subnormal, normal) | mx_extend(h) >> 15 << 31);
    }
    FN_INLINE mx_halves mx_round(vec v) {
        vec size = -vat_least(vsplat(-65536.0f), -vabs(v));
        ivec normal = (ivec)(((mx_words)size - (112 << 23) + 0xfff + ((mx_words)size >> 13 & 1)) >> 13);
        ivec half = fn_blend(size < 0x1p-14f, (ivec)(size + 0.5f) - 0x3f000000, normal) | (v != v);
        return __builtin_convertvector(((mx_words)half & 0x7fff) | (mx_words)v >> 31 << 15, mx_halves);
    }
    #endif

    static __attribute__((noinline, pure)) mx_halves mx_some_halves(const uint16_t *p, idx step, idx count) {
    #define MX_IF_PRESENT(i) (i < count ? p[i * step] : 0)
        return (mx_halves){FN_EACH(MX_IF_PRESENT)};
    }

    FN_INLINE vec vget_half_floats(const char *p, idx step, idx count, int is_bfloat) {
        mx_halves h;
        if (FN_LIKELY(step == 1 && count >= LANES)) memcpy(&h, p, sizeof h);
        else h = mx_some_halves((const uint16_t *)p, step, count);
        return is_bfloat ? (vec)(mx_extend(h) << 16) : (vec)mx_widen(h);
    }

    FN_INLINE void vput_half_floats(char *p, vec v, idx count, int is_bfloat) {
        mx_words nearest_even = (mx_words)v + 0x7fff + ((mx_words)v >> 16 & 1);
        mx_words bfloats = (nearest_even | (mx_words)(v != v)) >> 16;
        mx_halves h = is_bfloat ? __builtin_convertvector(bfloats, mx_halves) : mx_round(v);
        if (FN_LIKELY(count >= LANES)) memcpy(p, &h, sizeof h);
        else for (idx i = 0; i < LANES - 1; i++) if (i < count) ((uint16_t *)p)[i] = h[i];
    }
    #endif
    """
    vec vget_half_floats(const char* at, idx step, idx count, bint is_bfloat)
    void vput_half_floats(char* at, vec value, idx count, bint is_bfloat)

# Steps count elements.
cdef struct Matrix:
    char* data
    int type
    idx row_step, column_step


cdef inline int real_type() noexcept nogil:
    return FLOAT64 if IS_DOUBLE else FLOAT32


cdef inline bint is_half(int type) noexcept nogil:
    return not IS_DOUBLE and (type == FLOAT16 or type == BFLOAT16)


cdef inline idx size_of(int type) noexcept nogil:
    return 2 if is_half(type) else sizeof(real)


cdef inline idx step_along(const View* view, int from_last) noexcept nogil:
    """The step is 0 for an axis that is broadcast."""
    cdef unsigned axis = view.rank - 1 - from_last
    return view.steps[axis] if axis < MOST_AXES and view.shape[axis] != 1 else 0


cdef inline Matrix submatrix(Matrix matrix, idx row, idx column) noexcept nogil:
    matrix.data += (row * matrix.row_step + column * matrix.column_step) * size_of(matrix.type)
    return matrix


cdef inline Matrix transposed(Matrix matrix) noexcept nogil:
    return Matrix(matrix.data, matrix.type, matrix.column_step, matrix.row_step)


cdef inline vec vread(int type, const char* data, idx at, idx step, idx count) noexcept nogil:
    """Read up to `count` elements, which lie `step` apart from data[at] on. Other lanes are zero."""
    if is_half(type):
        return vget_half_floats(data + 2 * at, step, count, type == BFLOAT16)
    return vget_spaced(<const elem*>data + at, step, count)


cdef inline outlined store_rows(Matrix to, const real* sums, idx pitch, idx rows, idx columns) noexcept nogil:
    """Copy rows of whole vectors into a matrix with dense rows."""
    cdef idx _row, c
    for _row in range(rows):
        for c from 0 <= c < columns by LANES:
            if is_half(to.type):
                vput_half_floats(to.data + 2 * c, vload(sums + c), columns - c, to.type == BFLOAT16)
            else:
                vput(<elem*>to.data + c, vload(sums + c), columns - c)
        to, sums = submatrix(to, 1, 0), sums + pitch
