# Layer and RMS norm of short rows, whose statistics are worked out a vector of rows at a time.
#
# Each lane's arithmetic is its own, so a row's result does not depend on its neighbours.
# A row whose variance is zero or out of range is left to runs_write.pxd.

from fastnorm._native.norms.moments cimport Affine, Norm, smallest_variance
from fastnorm._native.norms.runs cimport Runs, source_of
from fastnorm._native.norms.runs_write cimport add_run, forward_groups, write_row
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, likely, real, vat_least, vec, vfma, vget, vkeep, vless, vsplat, vsqrt,
    vstore, vsums, vzero)
from fastnorm._native.system.job cimport outlined

cdef enum:
    LONGEST_SHORT_ROW = 16 * LANES

# For each row. The mean is pivot + offset; an rstd of 0 marks a row that is left over.
cdef struct RowMoments:
    real pivot[LANES]
    real offset[LANES]
    real var[LANES]
    real rstd[LANES]


cdef inline bint has_short_rows(const Runs* job) noexcept nogil:
    return job.along_row and job.length <= LONGEST_SHORT_ROW


cdef inline void measure_rows(RowMoments* m, const Norm* norm, const elem* x, idx rows, idx length,
                              bint centred) noexcept nogil:
    cdef vec firsts[LANES]
    cdef vec seconds[LANES]
    cdef vec share = vsplat(1.0 / length), offset = vzero(), first, second, pivot, value
    cdef const elem* row
    cdef idx i, at
    for i in range(LANES if centred else 0):
        row, first = x + min(i, rows - 1) * length, vzero()
        for at from 0 <= at < length by LANES:
            first = first + vget(row + at, length - at)
        firsts[i] = first
    vstore(m.pivot, vsums(firsts) * share if centred else vzero())
    for i in range(LANES):
        row, first, second, pivot = x + min(i, rows - 1) * length, vzero(), vzero(), vsplat(m.pivot[i])
        for at from 0 <= at < length by LANES:
            value = vget(row + at, length - at)
            if centred:
                value = vkeep(value - pivot, length - at)
                first = first + value
            second = vfma(value, value, second)
        firsts[i], seconds[i] = first, second
    if centred:
        offset = vsums(firsts) * share
    cdef vec var = vsums(seconds) * share - offset * offset, spread = var + vsplat(norm.eps)
    cdef vec least = vat_least(vsplat(smallest_variance()), vsplat(4) * offset * offset)
    cdef vec rstd = vless(spread, vsplat(1e300 if IS_DOUBLE else 1e37), vsplat(1) / vsqrt(spread), vzero())
    vstore(m.offset, offset)
    vstore(m.var, var)
    vstore(m.rstd, vless(least, var, rstd, vzero()))


cdef inline outlined measure_short_rows(RowMoments* m, const Runs* job, idx first, idx rows) noexcept nogil:
    cdef const elem* x = source_of(&job.norm) + first * job.length
    if job.norm.centred:
        measure_rows(m, &job.norm, x, rows, job.length, True)
    else:
        measure_rows(m, &job.norm, x, rows, job.length, False)


cdef inline Affine row_map(const RowMoments* m, idx i) noexcept nogil:
    return Affine(vsplat(1), vsplat(-m.pivot[i]), vsplat(m.rstd[i]), vsplat(-m.offset[i] * m.rstd[i]))


cdef inline outlined forward_short_rows(const Runs* job, idx start, idx stop, int thread) noexcept nogil:
    cdef Norm norm = job.norm
    cdef const elem* x = source_of(&norm)
    cdef RowMoments m
    cdef idx length = job.length, first, rows, at, i
    for first from start <= first < stop by LANES:
        rows, at = min(LANES, stop - first), first * length
        if norm.residual:
            add_run(norm.total + at, norm.x + at, norm.residual + at, rows * length)
        measure_short_rows(&m, job, first, rows)
        for i in range(rows):
            if likely(m.rstd[i] != 0):
                write_row(row_map(&m, i), x + at, norm.weight, norm.bias, norm.out + at, length,
                          norm.x + at + 2 * LANES * length, norm.stream)
                if norm.mean:
                    norm.mean[first + i], norm.var[first + i] = m.pivot[i] + m.offset[i], m.var[i]
            else:
                forward_groups(job, first + i, first + i + 1, thread)
            at += length
