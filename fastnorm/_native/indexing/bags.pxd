# Embedding bags: each row of the result is a sum of the rows of a table that a run of indices names.

from libc.stdint cimport int64_t, uint64_t

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, elem, idx, prefetch_far, real, vec, vfma, vload_some, vput, vsplat, vzero)
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, View, add_phase, outlined, set_work
from fastnorm.executor.signatures.indexing cimport EmbeddingBagCall, read_embedding_bag_call

cdef enum:
    # Rows that are fetched together, and summed apart from the rest.
    ROW_BATCH = 64

cdef struct EmbeddingBagJob:
    Scratch space
    EmbeddingBagCall call


cdef inline int64_t number_at(const View* view, idx at) noexcept nogil:
    return (<const int64_t*>view.data)[at * view.steps[0]]


cdef inline idx bound_of(const View* bounds, idx bag, idx length) noexcept nogil:
    """A bound wraps and is clamped, as that of a slice is."""
    cdef int64_t given = number_at(bounds, bag)
    return clamp(given + length if given < 0 else given, 0, length)


cdef inline bint fits_partition(const EmbeddingBagJob* job, idx bag, idx length) noexcept nogil:
    """Returns whether the bag's bounds could belong to a partition of all the indices."""
    cdef int64_t start = number_at(job.call.starts, bag), end = number_at(job.call.ends, bag)
    return (0 <= start <= end <= length and (bag > 0 or start == 0)
            and (bag < job.call.out.shape[0] - 1 or end == length))


cdef inline bint find_rows(const EmbeddingBagJob* job, idx first, idx count,
                           const real** rows) noexcept nogil:
    """Returns False if an index is out of range."""
    cdef const View* table = job.call.table
    cdef int64_t given, index
    cdef idx at, line
    for at in range(count):
        given = number_at(job.call.indices, first + at)
        index = given + table.shape[0] if given < 0 and job.call.wraps else given
        if <uint64_t>index >= <uint64_t>table.shape[0]:
            job.space.bad_index[0] = given
            return False
        rows[at] = <const real*>table.data + index * table.steps[0]
        for line in range(min(table.shape[1] * <idx>sizeof(real) // CACHE_LINE + 1, 4)):
            prefetch_far(<const char*>rows[at] + line * CACHE_LINE)
    return True


cdef inline outlined bags_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const EmbeddingBagJob* job = <EmbeddingBagJob*>arguments
    cdef const View* weights = job.call.weights
    cdef const real* rows[ROW_BATCH]
    cdef idx width = job.call.out.shape[1], length = job.call.indices.shape[0]
    cdef idx bag, begin, end, first, count, column, at
    cdef real weight = 1
    cdef real* out
    cdef vec total
    for bag in range(start, stop):
        if not (job.call.wraps or fits_partition(job, bag, length)):
            job.space.bad_index[0] = number_at(job.call.ends, bag) or -1
            return
        out = <real*>job.call.out.data + bag * job.call.out.steps[0]
        begin = bound_of(job.call.starts, bag, length)
        end = max(bound_of(job.call.ends, bag, length), begin)
        for first from begin <= first < max(end, begin + 1) by ROW_BATCH:
            count = min(ROW_BATCH, end - first)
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
                if job.call.averages and count and first + count == end:
                    total = total / vsplat(end - begin)
                vput(<elem*>(out + column), total, width - column)


cdef inline outlined bind_bags(const Call* call, Job* base) noexcept nogil:
    cdef EmbeddingBagJob* job = <EmbeddingBagJob*>base.arguments
    job.call = read_embedding_bag_call(call)
    cdef idx bags = job.call.out.shape[0]
    cdef double work = 2.0 * (bags + job.call.indices.shape[0]) * (job.call.out.shape[1] + 16)
    set_work(base, call, work)
    add_phase(base, bags_worker, bags, <idx>(GRAIN / work * bags) + 1)
