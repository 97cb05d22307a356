# The axes that a reduction keeps, or those that it runs over, and its running totals.

from libc.stdlib cimport llabs
from libc.string cimport memcpy

from fastnorm._native.elementwise.tiling cimport next_digit
from fastnorm._native.simd.vector cimport idx, vwiden, vzero, wide
from fastnorm._native.runtime.job cimport MOST_AXES, View, outlined

cdef enum:
    RESULT, SOURCE, MEAN

cdef enum:
    # Results that a task works on side by side.
    WIDEST = 256

# The axes go from the source's innermost out, and there is at least one.
cdef struct Axes:
    int rank
    idx count
    idx shape[MOST_AXES]
    idx steps[MOST_AXES][3]


cdef inline size_t distance(idx step) noexcept nogil:
    """An axis that is broadcast counts as the outermost."""
    return <size_t>llabs(step) - 1


cdef inline outlined choose_axes(Axes* axes, const View** views, int arrays,
                                 idx chosen) noexcept nogil:
    """Sort and merge the axes that have a bit in `chosen`."""
    cdef const View* source = views[<int>SOURCE]
    cdef int order[MOST_AXES]
    cdef int axis, at, array, count = 0, rank = 0
    cdef bint joins
    for axis in range(source.rank):
        if chosen >> axis & 1 and source.shape[axis] != 1:
            at = count
            while at and distance(source.steps[order[at - 1]]) >= distance(source.steps[axis]):
                order[at] = order[at - 1]
                at -= 1
            order[at], count = axis, count + 1
    axes.count = axes.shape[0] = 1
    for array in range(3):
        axes.steps[0][array] = 0
    for at in range(count):
        axis, joins = order[at], rank > 0
        for array in range(arrays):
            axes.steps[rank][array] = views[array].steps[axis] if views[array].shape[axis] != 1 else 0
            joins = joins and axes.steps[rank][array] == axes.steps[rank - 1][array] * axes.shape[rank - 1]
        axes.count *= source.shape[axis]
        if joins:
            axes.shape[rank - 1] *= source.shape[axis]
        else:
            axes.shape[rank], rank = source.shape[axis], rank + 1
    axes.rank = max(rank, 1)


cdef inline idx offset_in(const Axes* axes, int array, idx inner, idx outer) noexcept nogil:
    """`outer` numbers the positions along all axes but the innermost."""
    cdef idx offset = inner * axes.steps[0][array]
    cdef int axis = 1
    while outer:
        offset += next_digit(&outer, axes.shape[axis]) * axes.steps[axis][array]
        axis += 1
    return offset


cdef inline char* block_of(const Axes* kept, const View** views, int array, idx inner,
                           idx outer) noexcept nogil:
    return views[array].data + offset_in(kept, array, inner, outer) * views[array].itemsize


cdef inline bint vectorizes_along(const Axes* kept, const Axes* reduced, idx lanes) noexcept nogil:
    """Whether vectors lie along the reduced axis, and not across it. A short innermost axis is transposed."""
    cdef bint is_long = reduced.shape[0] >= 2 * lanes
    if distance(reduced.steps[0][<int>SOURCE]) < distance(kept.steps[0][<int>SOURCE]):
        return is_long or kept.shape[0] < lanes
    return is_long and kept.shape[0] < lanes


cdef inline wide all_totals(double value) noexcept nogil:
    return vwiden(vzero()) + value


cdef inline wide load_totals(const double* source) noexcept nogil:
    cdef wide totals
    memcpy(&totals, source, sizeof(totals))
    return totals


cdef inline void store_totals(double* to, wide totals) noexcept nogil:
    memcpy(to, &totals, sizeof(totals))


cdef inline wide add_to(double* totals, wide more) noexcept nogil:
    more = load_totals(totals) + more
    store_totals(totals, more)
    return more
