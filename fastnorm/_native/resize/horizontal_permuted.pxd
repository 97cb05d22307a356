# The horizontal pass of few channels, where each vector of results has its sources within a few vectors.
#
# The lanes then run along the row, and each tap is one permutation. The bits are those of horizontal.pxd.

from fastnorm._native.resize.filter_taps cimport Taps
from fastnorm._native.resize.horizontal cimport RowFilter
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    LANES, idx, lane, real, vec, vfma, vgather, vgather_near, vless, vload, vsplat, vstore)

cdef enum:
    PERMUTED_ROWS = 4

# How one vector of results is gathered. Its table has a vector of first sources, a vector of counts, and
# a vector of weights for each tap.
cdef struct Permutation:
    idx base  # the sample from which the sources count
    int spread  # they lie within so many vectors
    int most  # taps


cdef inline idx table_reals(idx taps) noexcept nogil:
    return (2 + taps) * LANES


cdef inline void fill_permutation(Permutation* to, real* table, const RowFilter* horizontal,
                                  const Taps* columns, idx start, idx samples) noexcept nogil:
    """Beyond the row's `samples` results, the last repeats."""
    cdef idx sources[LANES]
    cdef const Taps* taps[LANES]
    cdef idx x = start // horizontal.channels, channel = start % horizontal.channels, highest = 0, i, tap
    for i in range(LANES):
        taps[i] = columns + x
        sources[i] = (taps[i].first * horizontal.pixel_step + horizontal.first_channel
                      + channel * horizontal.channel_step)
        sources[i] *= -1 if horizontal.mirrored else 1
        if i == 0:
            to[0], highest = Permutation(sources[0], 0, 0), sources[0]
        to.base, highest = min(to.base, sources[i]), max(highest, sources[i])
        to.most = max(to.most, taps[i].count)
        if start + i + 1 < samples:
            channel = channel + 1 if channel + 1 < horizontal.channels else 0
            x += channel == 0
    to.spread = (highest - to.base) // LANES + 1
    for i in range(LANES):
        (<lane*>table)[i], table[LANES + i] = sources[i] - to.base, taps[i].count
        for tap in range(to.most):
            table[(2 + tap) * LANES + i] = taps[i].weights[tap] if tap < taps[i].count else 0


cdef inline void gather_rows(real* to, idx pitch, const real** rows, idx step, const real* table,
                             Permutation plan, int spread) noexcept nogil:
    cdef vec even[PERMUTED_ROWS]
    cdef vec odd[PERMUTED_ROWS]
    cdef lane sources[LANES]
    cdef vec value, total, weights, counts = vload(table + LANES)
    cdef idx at = plan.base
    cdef int tap, i
    vstore(<real*>sources, vload(table))
    for i in range(PERMUTED_ROWS):
        even[i] = odd[i] = vsplat(-0.0)
    for tap in range(plan.most):
        weights = vload(table + (2 + tap) * LANES)
        for i in range(PERMUTED_ROWS):
            value = vgather_near(rows[i] + at, sources, spread) if spread else vgather(rows[i] + at, sources)
            total = vless(vsplat(tap), counts, vfma(value, weights, even[i]), even[i])
            even[i], odd[i] = odd[i], total
        at += step
    for i in range(PERMUTED_ROWS):
        vstore(to + i * pitch, even[i] + odd[i])


cdef inline outlined filter_permuted_rows(const RowFilter* job, real* to, const real** rows,
                                          const Permutation* plan, const real* table,
                                          idx taps) noexcept nogil:
    """The rows hold reals, and are readable for all taps and four vectors beyond the task's sources."""
    cdef idx step = -job.pixel_step if job.mirrored else job.pixel_step, pitch = job.pitch
    cdef idx results = job.pixels * job.channels, at
    for at from 0 <= at < results by LANES:
        if plan.spread == 1:
            gather_rows(to + at, pitch, rows, step, table, plan[0], 1)
        elif plan.spread == 2:
            gather_rows(to + at, pitch, rows, step, table, plan[0], 2)
        elif plan.spread <= 4:
            gather_rows(to + at, pitch, rows, step, table, plan[0], 4)
        else:
            gather_rows(to + at, pitch, rows, step, table, plan[0], 0)
        plan, table = plan + 1, table + table_reals(taps)
