# The last pass over a product's sums: bias, residual and activation, into rows of the result.

from fastnorm._native.common.activation cimport HARD_SWISH, IDENTITY, RELU, RELU6, Activation, activate
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vget, vload, vload_some, vput
from fastnorm._native.system.job cimport outlined

cdef struct Rows:
    const real* sums  # in whole vectors
    const real* bias  # may be null
    const elem* residual  # may be null
    elem* out
    idx count, columns, pitch, residual_step, out_step


cdef inline void finish_vector(const Rows* rows, idx at, idx lanes, Activation activation) noexcept nogil:
    cdef vec value = vload(rows.sums + at)
    if rows.bias:
        value = value + vload_some(rows.bias + at, lanes)
    if rows.residual:
        value = value + vget(rows.residual + at, lanes)
    vput(rows.out + at, activate(value, activation), lanes)


cdef inline void finish_with(Rows rows, Activation activation) noexcept nogil:
    cdef idx whole = rows.columns // LANES * LANES, at, _row
    for _row in range(rows.count):
        for at from 0 <= at < whole by LANES:
            finish_vector(&rows, at, LANES, activation)
        if whole < rows.columns:
            finish_vector(&rows, whole, rows.columns - whole, activation)
        rows.sums, rows.out = rows.sums + rows.pitch, rows.out + rows.out_step
        if rows.residual:
            rows.residual += rows.residual_step


cdef inline outlined finish_rows(const Rows* rows, Activation activation) noexcept nogil:
    """The cheapest activations get loops of their own."""
    if activation.kind == IDENTITY:
        finish_with(rows[0], Activation(IDENTITY, 0))
    elif activation.kind == RELU:
        finish_with(rows[0], Activation(RELU, 0))
    elif activation.kind == RELU6:
        finish_with(rows[0], Activation(RELU6, 0))
    elif activation.kind == HARD_SWISH:
        finish_with(rows[0], Activation(HARD_SWISH, 0))
    else:
        finish_with(rows[0], activation)
