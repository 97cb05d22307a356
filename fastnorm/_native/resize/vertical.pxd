# The vertical pass of a filtered resize: a run of the result is a sum of runs, in reals.

from fastnorm._native.common.rows cimport real_type
from fastnorm._native.resize.filter_taps cimport Taps
from fastnorm._native.resize.samples cimport (
    is_half, is_integer, load_samples, sample_size, store_samples)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, FLOAT32, UINT16, UINT8, ElementType, outlined
from fastnorm._native.simd.vector cimport CACHE_LINE, LANES, idx, prefetch_far, vec, vfma, vsplat

# `count` samples are written, in runs that start `step` samples apart.
cdef struct VerticalSum:
    char* out
    const char** rows
    Taps taps
    idx count, run, step
    # The next window lies so many rows and bytes further on. Its new rows are fetched meanwhile.
    idx next_rows, next_bytes
    bint stream


cdef inline void sum_vertically(const VerticalSum* job, char* out, ElementType out_type, ElementType row_type,
                                idx at, idx count, int vectors) noexcept nogil:
    cdef vec sums[4]
    cdef vec value
    cdef idx size = sample_size(row_type), tap
    cdef int i
    for i in range(vectors):
        sums[i] = vsplat(-0.0)
    for tap in range(max(job.taps.count - job.next_rows, 0), job.taps.count):
        for i from 0 <= i < vectors * LANES * size by CACHE_LINE:
            prefetch_far(job.rows[tap] + at * size + job.next_bytes + i)
    for tap in range(job.taps.count):
        for i in range(vectors):
            value = load_samples(job.rows[tap] + (at + i * LANES) * size, row_type, count)
            sums[i] = vfma(value, vsplat(job.taps.weights[tap]), sums[i])
    for i in range(vectors):
        store_samples(out + i * LANES * sample_size(out_type), out_type, sums[i], count, job.stream)


cdef inline void sum_runs(VerticalSum job, ElementType out_type, ElementType row_type,
                          bint unrolls) noexcept nogil:
    cdef idx size = sample_size(out_type), first, at
    for first from 0 <= first < job.count by job.run:
        at = 0
        while unrolls and at + 4 * LANES <= job.run:
            sum_vertically(&job, job.out + at * size, out_type, row_type, first + at, LANES, 4)
            at += 4 * LANES
        while at < job.run:
            sum_vertically(&job, job.out + at * size, out_type, row_type, first + at, job.run - at, 1)
            at += LANES
        job.out += job.step * size


cdef inline outlined write_runs(const VerticalSum* job, ElementType out_type,
                                ElementType row_type) noexcept nogil:
    """One side holds reals, unless both hold the same integers."""
    if is_integer(out_type):
        if row_type == UINT16:
            sum_runs(job[0], UINT16, UINT16, True)
        elif out_type == UINT16:
            sum_runs(job[0], UINT16, FLOAT32, True)
        else:
            sum_runs(job[0], UINT8, UINT8 if row_type == UINT8 else FLOAT32, False)
    elif is_half(out_type):
        sum_runs(job[0], FLOAT16 if out_type == FLOAT16 else BFLOAT16, FLOAT32, True)
    elif is_half(row_type):
        sum_runs(job[0], FLOAT32, FLOAT16 if row_type == FLOAT16 else BFLOAT16, True)
    else:
        sum_runs(job[0], real_type(), real_type(), True)
