# What attention and its gradient both do to a block of scores, whose rows have whole vectors.

from libc.string cimport memcpy

from fastnorm._native.common.activation cimport ABREAST, exp_negative, exps_negative
from fastnorm._native.common.spans cimport over_rows
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vec, vkeep, vload, vload_some, vsplat, vstore, vsum, vzero)
from fastnorm._native.runtime.job cimport MOST_VIEWS, Program, View, outlined

cdef enum:
    # The queries in a block of causal attention. They decide which hidden values are read, so they are the
    # same for any team. They are a multiple of the microkernel's rows and of every vector's lanes.
    CAUSAL_ROWS = 48


cdef inline void lay_rows(View* view, idx pitch) noexcept nogil:
    cdef int axis
    view.steps[view.rank - 1] = 1
    for axis in range(view.rank - 2, -1, -1):
        view.steps[axis], pitch = pitch, pitch * view.shape[axis]


cdef inline outlined scale_scores(real* scores, idx pitch, idx rows, idx columns, real scale) noexcept nogil:
    cdef idx row, at
    for row in range(rows):
        for at from row * pitch <= at < row * pitch + columns by LANES:
            vstore(scores + at, vload(scores + at) * vsplat(scale))


cdef inline outlined adjust_scores(const Program* program, const View* program_views, real* scores, idx pitch,
                                   idx top, idx rows, idx first, idx columns) noexcept nogil:
    """The program sees the block as the part of a whole array of scores from row `top` and column `first`."""
    cdef View views[MOST_VIEWS]
    memcpy(views, program_views, program.views * sizeof(View))
    lay_rows(views, pitch)
    views[0].data = <char*>(<size_t>scores - (top * pitch + first) * sizeof(real))
    over_rows(program, views, top, rows, first, columns)


cdef inline double exponentiate(real* scores, idx length, real largest) noexcept nogil:
    """Turn a row into unnormalized weights, and return their sum."""
    cdef idx whole = length // (ABREAST * LANES) * (ABREAST * LANES), first, at
    cdef vec values[ABREAST]
    cdef vec total = vzero()
    cdef double sum = 0
    cdef int i
    for first from 0 <= first < whole by 32 * LANES:
        for at from first <= at < min(first + 32 * LANES, whole) by ABREAST * LANES:
            for i in range(ABREAST):
                values[i] = vload(scores + at + i * LANES) - vsplat(largest)
            exps_negative(values, ABREAST)
            for i in range(ABREAST):
                total = total + values[i]
                vstore(scores + at + i * LANES, values[i])
        if first + 32 * LANES < whole:
            sum, total = sum + vsum(total), vzero()
    for at from whole <= at < length by LANES:
        values[0] = vkeep(exp_negative(vload_some(scores + at, length - at) - vsplat(largest)), length - at)
        total = total + values[0]
        vstore(scores + at, values[0])
    return sum + vsum(total)
