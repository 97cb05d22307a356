# Activates a block of sums: the cheap kinds in its registers, and the smooth ones once it is written.

from fastnorm._native.common.activation cimport (
    ABREAST, HARD_SWISH, IDENTITY, LEAKY_RELU, RELU, RELU6, Activation, activate, smooth_activations)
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


cdef inline void activate_rows(int rows, elem* out, idx step, idx columns, int kind) noexcept nogil:
    cdef vec values[ABREAST]
    cdef idx column
    cdef int i
    for column from 0 <= column < columns by LANES:
        for i in range(rows):
            values[i] = vget(out + i * step + column, columns - column)
        smooth_activations(values, rows, kind)
        for i in range(rows):
            vput(out + i * step + column, values[i], columns - column)


cdef inline outlined activate_in_place(elem* out, idx rows, idx step, idx columns, int kind) noexcept nogil:
    """Applies a smooth activation to outputs that are already written."""
    while rows >= ABREAST:
        activate_rows(ABREAST, out, step, columns, kind)
        rows, out = rows - ABREAST, out + ABREAST * step
    while rows:
        activate_rows(1, out, step, columns, kind)
        rows, out = rows - 1, out + step
