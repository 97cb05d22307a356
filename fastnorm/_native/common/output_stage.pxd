# The output stage of a product: it adds the bias and residual to the sums, activates them and writes them.

from fastnorm._native.common.activation cimport (
    ABREAST, GELU, GELU_TANH, HARD_SWISH, IDENTITY, RELU, RELU6, SILU, Activation, activate,
    smooth_activations)
from fastnorm._native.simd.vector cimport (
    LANES, LINE_ELEMS, elem, idx, prefetch_far, real, vec, vget, vload, vload_some, vput)
from fastnorm._native.runtime.job cimport outlined

cdef struct OutputRows:
    const real* sums  # in whole vectors
    const real* bias  # may be null
    const elem* residual  # may be null
    elem* out
    idx count, columns, pitch, residual_step, out_step


cdef inline OutputRows some_rows(const OutputRows* rows, idx first, idx count) noexcept nogil:
    cdef OutputRows some = rows[0]
    some.sums, some.out, some.count = some.sums + first * some.pitch, some.out + first * some.out_step, count
    if some.residual:
        some.residual += first * some.residual_step
    return some


cdef inline void prefetch_rows(const OutputRows* rows) noexcept nogil:
    cdef idx row, at
    for row in range(rows.count):
        for at from 0 <= at < rows.columns by LINE_ELEMS:
            prefetch_far(rows.out + row * rows.out_step + at)
            if rows.residual:
                prefetch_far(rows.residual + row * rows.residual_step + at)


cdef inline vec total_at(const OutputRows* rows, idx at, idx lanes) noexcept nogil:
    cdef vec value = vload(rows.sums + at)
    if rows.bias:
        value = value + vload_some(rows.bias + at, lanes)
    return value + vget(rows.residual + at, lanes) if rows.residual else value


cdef inline void write_rows_with(OutputRows rows, Activation activation, bint is_smooth) noexcept nogil:
    cdef idx whole = rows.columns // LANES * LANES, at, _row
    cdef idx together = rows.columns // (ABREAST * LANES) * (ABREAST * LANES) if is_smooth else 0
    cdef vec values[ABREAST]
    cdef int i
    for _row in range(rows.count):
        for at from 0 <= at < together by ABREAST * LANES:
            for i in range(ABREAST):
                values[i] = total_at(&rows, at + i * LANES, LANES)
            smooth_activations(values, ABREAST, activation.kind)
            for i in range(ABREAST):
                vput(rows.out + at + i * LANES, values[i], LANES)
        for at from together <= at < whole by LANES:
            vput(rows.out + at, activate(total_at(&rows, at, LANES), activation), LANES)
        if whole < rows.columns:
            vput(rows.out + whole, activate(total_at(&rows, whole, rows.columns - whole), activation),
                 rows.columns - whole)
        rows.sums, rows.out = rows.sums + rows.pitch, rows.out + rows.out_step
        if rows.residual:
            rows.residual += rows.residual_step


cdef inline outlined write_output_rows(const OutputRows* rows, Activation activation) noexcept nogil:
    """The commonest activations get loops of their own."""
    if activation.kind == IDENTITY:
        write_rows_with(rows[0], Activation(IDENTITY, 0), False)
    elif activation.kind == RELU:
        write_rows_with(rows[0], Activation(RELU, 0), False)
    elif activation.kind == RELU6:
        write_rows_with(rows[0], Activation(RELU6, 0), False)
    elif activation.kind == HARD_SWISH:
        write_rows_with(rows[0], Activation(HARD_SWISH, 0), False)
    elif activation.kind == GELU:
        write_rows_with(rows[0], Activation(GELU, 0), True)
    else:
        write_rows_with(rows[0], activation, SILU <= activation.kind <= GELU_TANH)
