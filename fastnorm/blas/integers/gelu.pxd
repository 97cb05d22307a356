# GELU for the sums of 16-bit products, at under half the usual cost.
#
# The normal distribution's tail beyond a is P(a)^-16 / 2, to 1.5e-7 (Abramowitz and Stegun, 7.1.28). So a
# result errs by about 1e-6 of its input, far less than the input does, though tiny ones lose their digits.

from fastnorm._native.common.output_stage cimport OutputRows, total_at
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    LANES, LINE_ELEMS, idx, prefetch_far, real, vabs, vat_least, vec, vfma, vput, vsplat, vzero)

cdef enum:
    # So many vectors take each step in turn, which hides its latency.
    TOGETHER = 4
    # The processor does not foresee writes to a few lines of each of many rows.
    ROWS_AHEAD = 4

# P, with the half and the square root of 2 folded in; highest power first.
cdef extern from * nogil:
    """
    static const real TAIL_ROOT[] = {
        5.62129966e-06, 5.1055209e-05, 3.9686137e-05, 0.00342273924, 0.0220769985, 0.052075163, 1.04427378
    };
    """
    const real* TAIL_ROOT


cdef inline void write_vectors(const OutputRows* row, idx at, int count, idx lanes) noexcept nogil:
    cdef vec x[TOGETHER]
    cdef vec sizes[TOGETHER]
    cdef vec powers[TOGETHER]
    cdef int i, step, _squaring
    for i in range(count):
        x[i] = total_at(row, at + i * LANES, lanes)
        sizes[i], powers[i] = vabs(x[i]), vsplat(TAIL_ROOT[0])
    for step in range(1, 7):
        for i in range(count):
            powers[i] = vfma(powers[i], sizes[i], vsplat(TAIL_ROOT[step]))
    for _squaring in range(4):
        for i in range(count):
            powers[i] = powers[i] * powers[i]
    for i in range(count):
        vput(row.out + at + i * LANES, vat_least(vzero(), x[i]) - sizes[i] / powers[i], lanes)


cdef inline outlined write_rough_gelu(const OutputRows* rows) noexcept nogil:
    """An infinity becomes NaN, as it does in the product."""
    cdef OutputRows row = rows[0]
    cdef idx whole = row.columns // (TOGETHER * LANES) * (TOGETHER * LANES), at, line, _row
    for _row in range(row.count):
        for at from 0 <= at < whole by TOGETHER * LANES:
            write_vectors(&row, at, TOGETHER, LANES)
            for line from at <= line < at + TOGETHER * LANES by LINE_ELEMS:
                prefetch_far(row.out + ROWS_AHEAD * row.out_step + line)
        for at from whole <= at < row.columns by LANES:
            write_vectors(&row, at, 1, row.columns - at)
        row.sums, row.out = row.sums + row.pitch, row.out + row.out_step
        if row.residual:
            row.residual += row.residual_step
