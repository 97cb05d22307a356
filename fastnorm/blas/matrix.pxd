# Matrices whose element type is known only at run time. The float32 build widens half types as it reads
# them and rounds as it writes them, so they need neither whole copies nor builds of their own.

from fastnorm._native.simd.halves cimport vget_halves, vput_halves
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, vec, vget_spaced, vload, vput)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, MOST_AXES, View, outlined

# Steps count elements.
cdef struct Matrix:
    char* data
    int type
    idx row_step, column_step


cdef inline bint is_half(int type) noexcept nogil:
    return not IS_DOUBLE and (type == FLOAT16 or type == BFLOAT16)


cdef inline idx size_of(int type) noexcept nogil:
    return 2 if is_half(type) else sizeof(real)


cdef inline idx step_along(const View* view, int from_last) noexcept nogil:
    """The step is 0 for an axis that is broadcast."""
    cdef unsigned axis = view.rank - 1 - from_last
    return view.steps[axis] if axis < MOST_AXES and view.shape[axis] != 1 else 0


cdef inline Matrix submatrix(Matrix matrix, idx row, idx column) noexcept nogil:
    matrix.data += (row * matrix.row_step + column * matrix.column_step) * size_of(matrix.type)
    return matrix


cdef inline Matrix transposed(Matrix matrix) noexcept nogil:
    return Matrix(matrix.data, matrix.type, matrix.column_step, matrix.row_step)


cdef inline vec vread(int type, const char* data, idx at, idx step, idx count) noexcept nogil:
    """Read up to `count` elements, which lie `step` apart from data[at] on. Other lanes are zero."""
    if is_half(type):
        return vget_halves(data + 2 * at, step, count, type == BFLOAT16)
    return vget_spaced(<const elem*>data + at, step, count)


cdef inline vec vread_whole(int type, const void* data, idx at) noexcept nogil:
    return vread(type, <const char*>data, at, 1, LANES)


cdef inline outlined store_rows(Matrix to, const real* sums, idx pitch, idx rows, idx columns) noexcept nogil:
    """Copy rows of whole vectors into a matrix with dense rows."""
    cdef idx _row, c
    for _row in range(rows):
        for c from 0 <= c < columns by LANES:
            if is_half(to.type):
                vput_halves(to.data + 2 * c, vload(sums + c), columns - c, to.type == BFLOAT16)
            else:
                vput(<elem*>to.data + c, vload(sums + c), columns - c)
        to, sums = submatrix(to, 1, 0), sums + pitch
