# Running an epilogue over a piece of the result that is no box.

from fastnorm._native.simd.vector cimport idx
from fastnorm._native.runtime.job cimport MOST_AXES, Program, View, outlined


cdef inline outlined over_span(const Program* program, const View* views, idx* first, idx* counts,
                               unsigned axes, idx start, idx stop) noexcept nogil:
    """Run it over [start, stop), numbered in C order through the axes whose bits are set in `axes`.

    `first` and `counts` give the range along every other axis.
    """
    cdef idx rest, size, length
    cdef bint whole
    cdef int axis
    while start < stop:
        rest, size, whole = start, 1, True
        for axis in range(views.rank - 1, -1, -1):
            if axes >> axis & 1:
                length = views.shape[axis]
                first[axis], rest = rest % length, rest // length
                counts[axis] = min(length - first[axis], (stop - start) // size) if whole else 1
                whole = whole and counts[axis] == length
                size *= counts[axis]
        program.over_box(program, views, first, counts)
        start += size


cdef inline void over_rows(const Program* program, const View* views, idx top, idx rows, idx column,
                           idx columns) noexcept nogil:
    """Run the program, if there is one, over a tile. All axes but the last count as the rows."""
    cdef idx first[MOST_AXES]
    cdef idx counts[MOST_AXES]
    cdef int last
    if program:
        last = views.rank - 1
        first[last], counts[last] = column, columns
        over_span(program, views, first, counts, (1 << last) - 1, top, top + rows)
