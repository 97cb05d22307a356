# Moving runs of elements between arrays and scratch.

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, vec, vget, vload_some, vstore, vtranspose, vzero)
from fastnorm._native.runtime.job cimport FLOAT32, FLOAT64, Call, ElementType


cdef inline ElementType real_type() noexcept nogil:
    return FLOAT64 if IS_DOUBLE else FLOAT32


cdef inline bint worth_streaming(const Call* call, const void* out, idx elements,
                                 idx run_length) noexcept nogil:
    """Whether a result, made of runs of `run_length` elements, would leave the cache before it is read."""
    cdef idx size = sizeof(elem)
    return elements * size >= min(call.l3_bytes // 2, 32 << 20) and (<idx>out | run_length * size) % 16 == 0


cdef inline void fill(real* to, idx count, vec value) noexcept nogil:
    """Fill scratch, in whole vectors."""
    cdef idx i
    for i from 0 <= i < count by LANES:
        vstore(to + i, value)


cdef inline void widen(real* to, const elem* source, idx count) noexcept nogil:
    """Copy into scratch, in whole vectors."""
    cdef idx i
    for i from 0 <= i < count by LANES:
        vstore(to + i, vget(source + i, count - i))


cdef inline void widen_padded(real* to, const elem* row, idx width, idx first, idx count,
                              vec padding) noexcept nogil:
    """Copy row[first : first + count] into scratch, with `padding` outside [0, width)."""
    cdef idx start = clamp(-first, 0, count), stop = clamp(width - first, start, count)
    fill(to, start, padding)
    widen(to + start, row + first + start, stop - start)
    fill(to + stop, count - stop, padding)


cdef inline void scale_terms(real* to, idx to_pitch, const real* x, idx pitch, idx rows, idx terms,
                             const real* factors) noexcept nogil:
    """Copy rows into scratch in whole vectors, with each term times its factor. `to` may be `x`."""
    cdef idx row, k
    for row in range(rows):
        for k from 0 <= k < terms by LANES:
            vstore(to + row * to_pitch + k,
                   vload_some(x + row * pitch + k, terms - k) * vload_some(factors + k, terms - k))


cdef inline void transpose_square(real* to, idx pitch, const elem* source, idx step, idx channels,
                                  idx pixels) noexcept nogil:
    """Copy up to LANES channels of as many pixels into scratch as to[pixel][channel], filling with zeros."""
    cdef vec square[LANES]
    cdef idx i
    for i in range(LANES):
        square[i] = vget(source + i * step, pixels) if i < channels else vzero()
    vtranspose(square)
    for i in range(LANES):
        vstore(to + i * pitch, square[i])
