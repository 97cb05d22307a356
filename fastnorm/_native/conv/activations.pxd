# Activates a block of sums: the cheap kinds in its registers, and the smooth ones once it is written.

from fastnorm._native.common.activation cimport (
    ABREAST, GELU, HARD_SWISH, IDENTITY, LEAKY_RELU, RELU, RELU6, SILU, Activation, activate,
    smooth_activations)
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vget, vput


cdef inline bint is_smooth(Activation activation) noexcept nogil:
    return activation.kind not in (IDENTITY, RELU, LEAKY_RELU, RELU6, HARD_SWISH)


cdef inline void activate_each(int rows, int vectors, vec* sums, int kind, real slope) noexcept nogil:
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = activate(sums[i * vectors + j], Activation(kind, slope))


cdef inline void activate_cheaply(int rows, int vectors, vec* sums, Activation activation) noexcept nogil:
    """Tests the kind once for all the sums. A smooth activation is left out."""
    if activation.kind == RELU:
        activate_each(rows, vectors, sums, RELU, 0)
    elif activation.kind == RELU6:
        activate_each(rows, vectors, sums, RELU6, 0)
    elif activation.kind == HARD_SWISH:
        activate_each(rows, vectors, sums, HARD_SWISH, 0)
    elif activation.kind == LEAKY_RELU:
        activate_each(rows, vectors, sums, LEAKY_RELU, activation.slope)


cdef inline void activate_rows(int rows, elem* out, idx step, idx lanes, int kind) noexcept nogil:
    cdef vec values[ABREAST]
    cdef int i
    for i in range(rows):
        values[i] = vget(out + i * step, lanes)
    smooth_activations(values, rows, kind)
    for i in range(rows):
        vput(out + i * step, values[i], lanes)


cdef inline void activate_whole(elem* out, idx rows, idx step, idx columns, int kind) noexcept nogil:
    cdef idx row, column
    for row from 0 <= row < rows by ABREAST:
        for column from 0 <= column < columns by LANES:
            activate_rows(ABREAST, out + row * step + column, step, LANES, kind)


cdef inline outlined activate_in_place(elem* out, idx rows, idx step, idx columns, int kind) noexcept nogil:
    """Applies a smooth activation to outputs that are already written. The commonest have their own loops."""
    cdef idx grouped = rows // ABREAST * ABREAST, whole = columns // LANES * LANES, row, column
    if kind == SILU:
        activate_whole(out, grouped, step, whole, SILU)
    elif kind == GELU:
        activate_whole(out, grouped, step, whole, GELU)
    else:
        whole = 0
    for column from whole <= column < columns by LANES:
        for row from 0 <= row < grouped by ABREAST:
            activate_rows(ABREAST, out + row * step + column, step, columns - column, kind)
    for row in range(grouped, rows):
        for column from 0 <= column < columns by LANES:
            activate_rows(1, out + row * step + column, step, columns - column, kind)
