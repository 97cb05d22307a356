# Embedding bags: each row of the result is a sum of the rows of a table that a run of indices names.

from libc.stdint cimport int64_t, uint64_t

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, elem, idx, prefetch_far, real, vec, vfma, vload_some, vput, vsplat, vzero)
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, View, add_phase, outlined, set_work

cdef enum:
    OUT, TABLE, INDICES, STARTS, ENDS, WEIGHTS

cdef enum:
    # Rows that are fetched together, and summed apart from the rest.
    HANDFUL = 64

cdef struct Bags:
    Scratch space
    const View* views
    bint averages, wraps


cdef inline int64_t number_at(const View* view, idx at) noexcept nogil:
    return (<const int64_t*>view.data)[at * view.steps[0]]


cdef inline idx bound_of(const View* bounds, idx bag, idx length) noexcept nogil:
    """As in a slice."""
    cdef int64_t given = number_at(bounds, bag)
    return clamp(given + length if given < 0 else given, 0, length)


cdef inline bint is_in_line(const Bags* job, idx bag, idx length) noexcept nogil:
    """Whether its bounds could be those of bags that share out all the indices."""
    cdef int64_t start = number_at(&job.views[<int>STARTS], bag), end = number_at(&job.views[<int>ENDS], bag)
    return (0 <= start <= end <= length and (bag > 0 or start == 0)
            and (bag < job.views.shape[0] - 1 or end == length))


cdef inline bint find_rows(const Bags* job, idx first, idx count, const real** rows) noexcept nogil:
    """Returns False if an index is out of range."""
    cdef const View* table = &job.views[<int>TABLE]
    cdef int64_t given, index
    cdef idx at, line
    for at in range(count):
        given = number_at(&job.views[<int>INDICES], first + at)
        index = given + table.shape[0] if given < 0 and job.wraps else given
        if <uint64_t>index >= <uint64_t>table.shape[0]:
            job.space.bad_index[0] = given
            return False
        rows[at] = <const real*>table.data + index * table.steps[0]
        for line in range(min(table.shape[1] * <idx>sizeof(real) // CACHE_LINE + 1, 4)):
            prefetch_far(<const char*>rows[at] + line * CACHE_LINE)
    return True


cdef inline outlined bags_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Bags* job = <Bags*>arguments
    cdef const View* weights = &job.views[<int>WEIGHTS]
    cdef const real* rows[HANDFUL]
    cdef idx width = job.views.shape[1], length = job.views[<int>INDICES].shape[0]
    cdef idx bag, begin, end, first, count, column, at
    cdef real weight = 1
    cdef real* out
    cdef vec total
    for bag in range(start, stop):
        if not (job.wraps or is_in_line(job, bag, length)):
            job.space.bad_index[0] = number_at(&job.views[<int>ENDS], bag) or -1
            return
        out = <real*>job.views.data + bag * job.views.steps[0]
        begin = bound_of(&job.views[<int>STARTS], bag, length)
        end = max(bound_of(&job.views[<int>ENDS], bag, length), begin)
        for first from begin <= first < max(end, begin + 1) by HANDFUL:
            count = min(HANDFUL, end - first)
            if not find_rows(job, first, count, rows):
                return
            for column from 0 <= column < width by LANES:
                total = vzero()
                for at in range(count):
                    if weights.data:
                        weight = (<const real*>weights.data)[(first + at) * weights.steps[0]]
                    total = vfma(vsplat(weight), vload_some(rows[at] + column, width - column), total)
                if first > begin:
                    total = total + vload_some(out + column, width - column)
                if job.averages and count and first + count == end:
                    total = total / vsplat(end - begin)
                vput(<elem*>(out + column), total, width - column)


cdef inline outlined bind_bags(const Call* call, Job* base) noexcept nogil:
    """Views: the result and the table, with dense rows; indices, starts and ends, of int64; a weight for each
    index, or none. Numbers: whether it takes means, and whether a negative index counts from the end.
    If it does not, as in PyTorch, the bags must also share out the indices in order.
    """
    cdef Bags* job = <Bags*>base.arguments
    cdef idx bags = call.views.shape[0]
    cdef double work = 2.0 * (bags + call.views[<int>INDICES].shape[0]) * (call.views.shape[1] + 16)
    job.views, job.averages, job.wraps = call.views, call.numbers[0], call.numbers[1]
    set_work(base, call, work)
    add_phase(base, bags_worker, bags, <idx>(GRAIN / work * bags) + 1)
