# Moving a tile of an array, of any type and steps, to and from a dense buffer of lanes.
#
# Lanes hold reals or, in the float64 build, int64. A buffer has SLACK lanes to spare at its end.

from fastnorm._native.common.rows cimport fill, real_type, transpose_square, widen
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vec, vget, vload, vput, vsplat, vstore, vtranspose, vwrite, vzero)
from fastnorm._native.runtime.job cimport INT64, UINT64, ElementType, View, outlined

cdef extern from "simd/convert.h" nogil:
    ctypedef void (*Conversion)(void* to, const void* source, idx step, idx count) noexcept nogil
    const Conversion READERS[2][13]
    const Conversion WRITERS[2][13]

cdef enum:
    SLACK = 16

cdef struct Format:
    Conversion read, write
    idx itemsize
    bint native  # its elements are lanes as they stand


cdef inline Format format_of(ElementType type, idx itemsize, bint integers) noexcept nogil:
    cdef bint native = type in (INT64, UINT64) if integers else type == real_type()
    return Format(READERS[integers][<int>type], WRITERS[integers][<int>type], itemsize, native)


cdef inline Format format_of_view(const View* view, bint integers) noexcept nogil:
    return format_of(view.type, view.itemsize, integers)


cdef inline outlined transpose_tile(real* to, const real* source, idx rows, idx columns,
                                    idx column_step) noexcept nogil:
    """Columns go from last to first, since the ragged ones spill over into the next row."""
    cdef vec square[LANES]
    cdef idx row, column = (columns - 1) // LANES * LANES, i
    cdef const real* corner
    while column >= 0:
        for row from 0 <= row < rows by LANES:
            corner = source + column * column_step + row
            if column + LANES <= columns and row + LANES <= rows:
                transpose_square(to + row * columns + column, columns, <const elem*>corner, column_step,
                                 LANES, LANES)
                continue
            for i in range(LANES):
                square[i] = vzero()
                if column + i < columns:
                    square[i] = vget(<const elem*>(corner + i * column_step), rows - row)
            vtranspose(square)
            for i in range(LANES):
                if row + i < rows:
                    vstore(to + (row + i) * columns + column, square[i])
        column -= LANES


cdef inline outlined read_tile(real* to, const char* source, const Format* format, idx rows, idx columns,
                               idx row_step, idx column_step, real* staging) noexcept nogil:
    """`staging` is another buffer, as large."""
    cdef idx row, column
    cdef const real* lanes = <const real*>source
    if rows > 1 and row_step == columns * column_step:
        rows, columns = 1, rows * columns
    if column_step == 0:
        format.read(staging, source, row_step, rows)
        for row in range(rows):
            fill(to + row * columns, columns, vsplat(staging[row]))
    elif column_step == 1 and format.native:
        for row in range(rows):
            widen(to + row * columns, <const elem*>(lanes + row * row_step), columns)
    elif rows > 1 and row_step == 1 and column_step != 1:
        if format.native:
            transpose_tile(to, lanes, rows, columns, column_step)
            return
        if column_step == rows:
            format.read(staging, source, 1, rows * columns)
        else:
            for column in range(columns):
                format.read(staging + column * rows, source + column * column_step * format.itemsize, 1, rows)
        transpose_tile(to, staging, rows, columns, rows)
    else:
        for row in range(rows):
            format.read(to + row * columns, source + row * row_step * format.itemsize, column_step, columns)


cdef inline outlined write_tile(char* to, const real* source, const Format* format, idx rows, idx columns,
                                idx row_step, idx column_step, bint stream) noexcept nogil:
    cdef idx row, at
    cdef elem* out
    cdef bint streams
    if rows > 1 and row_step == columns * column_step:
        rows, columns = 1, rows * columns
    for row in range(rows):
        out = <elem*>(to + row * row_step * format.itemsize)
        if column_step == 1 and format.native:
            streams = stream and (<size_t>out | columns * sizeof(real)) % 64 == 0
            for at from 0 <= at <= columns - LANES by LANES:
                vwrite(out + at, vload(source + at), LANES, streams)
            at = columns // LANES * LANES
            if at < columns:
                vput(out + at, vload(source + at), columns - at)
        else:
            format.write(out, source, column_step, columns)
        source += columns
