# Layer and RMS norm of short rows, whose statistics are worked out a vector of rows at a time.
#
# Each lane's arithmetic is its own, so a row's result does not depend on its neighbours.
# A row whose variance is zero or out of range is left to runs_write.pxd.

from fastnorm._native.norms.moments cimport Affine, Norm, smallest_variance
from fastnorm._native.norms.runs cimport Runs, source_of
from fastnorm._native.norms.runs_write cimport add_run, forward_groups, write_row
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, likely, real, vat_least, vec, vfma, vget, vkeep, vless, vsplat, vsqrt,
    vstore, vsums, vzero)

cdef enum:
    LONGEST_SHORT_ROW = 16 * LANES
    # Rows that share a loop, which is too short to pay for itself on one.
    ROW_UNROLL = 4 - 2 * (LANES == 2)

# Each row's mean is pivot + offset. An rstd of 0 marks a row that is left over.
cdef struct RowMoments:
    real pivot[LANES]
    real offset[LANES]
    real var[LANES]
    real rstd[LANES]


cdef inline bint has_short_rows(const Runs* job) noexcept nogil:
    return job.along_row and job.length <= LONGEST_SHORT_ROW


cdef inline void add_deviations(vec* firsts, vec* seconds, const vec* pivots, const elem** rows, idx at,
                                idx count, bint centred, bint squares) noexcept nogil:
    cdef vec value
    cdef int i
    for i in range(ROW_UNROLL):
        value = vget(rows[i] + at, count)
        if centred and squares:
            value = vkeep(value - pivots[i], count)
        if centred:
            firsts[i] = firsts[i] + value
        if squares:
            seconds[i] = vfma(value, value, seconds[i])


cdef inline void sum_rows(vec* firsts, vec* seconds, const RowMoments* moments, const elem* x, idx rows,
                          idx length, bint centred, bint squares) noexcept nogil:
    """With `squares` it sums x - pivot and its square, and otherwise just x."""
    cdef vec first[ROW_UNROLL]
    cdef vec second[ROW_UNROLL]
    cdef vec pivots[ROW_UNROLL]
    cdef const elem* starts[ROW_UNROLL]
    cdef idx whole = length - <size_t>length % LANES, top, at
    cdef int i
    for top from 0 <= top < LANES by ROW_UNROLL:
        for i in range(ROW_UNROLL):
            starts[i], first[i], second[i] = x + min(top + i, rows - 1) * length, vzero(), vzero()
            pivots[i] = vsplat(moments.pivot[top + i] if squares else 0)
        for at from 0 <= at < whole by LANES:
            add_deviations(first, second, pivots, starts, at, LANES, centred, squares)
        if whole < length:
            add_deviations(first, second, pivots, starts, whole, <size_t>length % LANES, centred, squares)
        for i in range(ROW_UNROLL):
            firsts[top + i], seconds[top + i] = first[i], second[i]


cdef inline void measure_rows(RowMoments* moments, const Norm* norm, const elem* x, idx rows, idx length,
                              bint centred) noexcept nogil:
    cdef vec firsts[LANES]
    cdef vec seconds[LANES]
    cdef vec share = vsplat(1.0 / length), offset = vzero()
    if centred:
        sum_rows(firsts, seconds, moments, x, rows, length, True, False)
    vstore(moments.pivot, vsums(firsts) * share if centred else vzero())
    sum_rows(firsts, seconds, moments, x, rows, length, centred, True)
    if centred:
        offset = vsums(firsts) * share
    cdef vec var = vsums(seconds) * share - offset * offset, spread = var + vsplat(norm.eps)
    cdef vec least = vat_least(vsplat(smallest_variance()), vsplat(4) * offset * offset)
    cdef vec rstd = vless(spread, vsplat(1e300 if IS_DOUBLE else 1e37), vsplat(1) / vsqrt(spread), vzero())
    vstore(moments.offset, offset)
    vstore(moments.var, var)
    vstore(moments.rstd, vless(least, var, rstd, vzero()))


cdef inline outlined measure_short_rows(RowMoments* moments, const Runs* job, idx first,
                                        idx rows) noexcept nogil:
    cdef const elem* x = source_of(&job.norm) + first * job.length
    if job.norm.centred:
        measure_rows(moments, &job.norm, x, rows, job.length, True)
    else:
        measure_rows(moments, &job.norm, x, rows, job.length, False)


cdef inline Affine row_affine(const RowMoments* moments, idx i) noexcept nogil:
    return Affine(vsplat(1), vsplat(-moments.pivot[i]), vsplat(moments.rstd[i]),
                  vsplat(-moments.offset[i] * moments.rstd[i]))


cdef inline outlined forward_short_rows(const Runs* job, idx start, idx stop, int thread) noexcept nogil:
    cdef Norm norm = job.norm
    cdef const elem* x = source_of(&norm)
    cdef RowMoments moments
    cdef idx length = job.length, first, rows, at, i
    for first from start <= first < stop by LANES:
        rows, at = min(LANES, stop - first), first * length
        if norm.residual:
            add_run(norm.total + at, norm.x + at, norm.residual + at, rows * length)
        measure_short_rows(&moments, job, first, rows)
        for i in range(rows):
            if likely(moments.rstd[i] != 0):
                write_row(row_affine(&moments, i), x + at, norm.weight, norm.bias, norm.out + at, length,
                          norm.x + at + 2 * LANES * length, norm.stream)
                if norm.mean:
                    norm.mean[first + i] = moments.pivot[i] + moments.offset[i]
                    norm.var[first + i] = moments.var[i]
            else:
                forward_groups(job, first + i, first + i + 1, thread)
            at += length
