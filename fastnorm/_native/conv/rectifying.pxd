# Activating a block of sums: the cheap kinds in its registers, and the smooth ones once it is written.

from fastnorm._native.common.activation cimport (
    HARD_SWISH, IDENTITY, LEAKY_RELU, RELU, RELU6, Activation, activate)
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vget, vput
from fastnorm._native.system.job cimport outlined


cdef inline bint is_smooth(Activation activation) noexcept nogil:
    return activation.kind not in (IDENTITY, RELU, LEAKY_RELU, RELU6, HARD_SWISH)


cdef inline void activate_each(int rows, int vectors, vec* sums, int kind, real slope) noexcept nogil:
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = activate(sums[i * vectors + j], Activation(kind, slope))


cdef inline void activate_cheaply(int rows, int vectors, vec* sums, Activation activation) noexcept nogil:
    """With one test of the kind for all of them. A smooth activation is left out."""
    if activation.kind == RELU:
        activate_each(rows, vectors, sums, RELU, 0)
    elif activation.kind == RELU6:
        activate_each(rows, vectors, sums, RELU6, 0)
    elif activation.kind == HARD_SWISH:
        activate_each(rows, vectors, sums, HARD_SWISH, 0)
    elif activation.kind == LEAKY_RELU:
        activate_each(rows, vectors, sums, LEAKY_RELU, activation.slope)


cdef inline outlined activate_in_place(elem* out, idx rows, idx step, idx columns,
                                       Activation activation) noexcept nogil:
    cdef idx i, j
    for i in range(rows):
        for j from 0 <= j < columns by LANES:
            vput(out + i * step + j, activate(vget(out + i * step + j, columns - j), activation), columns - j)
