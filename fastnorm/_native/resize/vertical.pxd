# The vertical pass of a filtered resize: a run of the result is a sum of runs, in reals.

from fastnorm._native.resize.filter_taps cimport Taps
from fastnorm._native.resize.horizontal cimport clipped
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.pixels cimport vget_samples, vput_samples
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, IS_DOUBLE, LANES, elem, idx, prefetch_far, real, vec, vfma, vload_some, vsplat, vwrite)

# The next window lies so many rows and bytes further on. Its new rows are fetched meanwhile.
cdef struct Advance:
    idx rows, bytes


cdef inline void sum_vertically(char* out, int size, const char** rows, int row_size, Taps taps, idx at,
                                idx count, int vectors, Advance advance, bint stream) noexcept nogil:
    cdef vec sums[4]
    cdef const char* place
    cdef vec value
    cdef idx tap
    cdef int i
    for i in range(vectors):
        sums[i] = vsplat(-0.0)
    for tap in range(max(taps.count - advance.rows, 0), taps.count):
        for i from 0 <= i < vectors * LANES * row_size by CACHE_LINE:
            prefetch_far(rows[tap] + at * row_size + advance.bytes + i)
    for tap in range(taps.count):
        for i in range(vectors):
            place = rows[tap] + (at + i * LANES) * row_size
            value = vget_samples(place, row_size, count) if row_size < 4 else vload_some(<real*>place, count)
            sums[i] = vfma(value, vsplat(taps.weights[tap]), sums[i])
    for i in range(vectors):
        if size < 4:
            vput_samples(out + i * LANES * size, size, clipped(sums[i], vsplat((1 << 8 * size) - 1)), count)
        else:
            vwrite(<elem*>out + i * LANES, sums[i], count, stream)


cdef inline void sum_runs(char* out, int size, const char** rows, int row_size, Taps taps, idx count, idx run,
                          idx step, bint is_common, Advance advance, bint stream) noexcept nogil:
    cdef idx first, at
    for first from 0 <= first < count by run:
        at = 0
        while is_common and at + 4 * LANES <= run:
            sum_vertically(out + at * size, size, rows, row_size, taps, first + at, LANES, 4, advance, stream)
            at += 4 * LANES
        while at < run:
            sum_vertically(out + at * size, size, rows, row_size, taps, first + at, run - at, 1, advance,
                           stream)
            at += LANES
        out += step * size


cdef inline outlined write_runs(char* out, int size, const char** rows, int row_size, Taps taps, idx count,
                                idx run, idx step, Advance advance, bint stream) noexcept nogil:
    """Writes `count` samples, in runs that start `step` apart. The sizes are the bytes of a sample."""
    if IS_DOUBLE or size == 4:
        sum_runs(out, sizeof(real), rows, sizeof(real), taps, count, run, step, True, advance, stream)
    elif row_size == 2:
        sum_runs(out, 2, rows, 2, taps, count, run, step, True, advance, False)
    else:
        sum_runs(out, 1 + (size == 2), rows, 1 if row_size == 1 else 4, taps, count, run, step, False,
                 advance, False)
