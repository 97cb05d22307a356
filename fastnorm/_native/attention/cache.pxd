# A decoder's cache of keys or values. Each sequence's present is the first rows of its past, the new rows,
# and then zeros.

from libc.stdint cimport int64_t

from fastnorm._native.common.counting cimport ceil_div, clamp
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, elem, idx, prefetch_far, real, vload_some, vwrite, vzero)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm.executor.signatures.products cimport Cache, ExtendCall, read_extend_call

cdef enum:
    # The rows of a task. Attention sums a span at a time, so this is the same for any team.
    SPAN = 128

# The rows of one head of one sequence.
cdef struct Head:
    const real* past
    const real* added
    real* present
    idx past_step, added_step, present_step
    idx start, stop  # of the added rows, in the present
    idx width

cdef struct Extension:
    Scratch space
    ExtendCall call


cdef inline real* head_in(const View* view, idx sequence, idx head) noexcept nogil:
    return <real*>view.data + sequence * view.steps[0] + head * view.steps[1]


cdef inline idx count_of(const View* counts, idx sequence, idx most) noexcept nogil:
    """Without counts, it is the most."""
    return clamp((<int64_t*>counts.data)[sequence * counts.steps[0]], 0, most) if counts.data else most


cdef inline Head head_of(const Cache* cache, const View* starts, idx matrix) noexcept nogil:
    cdef const View* present = cache.present
    cdef idx sequence = matrix // present.shape[1], number = matrix % present.shape[1]
    cdef Head head = Head(NULL, NULL, head_in(present, sequence, number), 0, 0, present.steps[2], 0, 0,
                          present.shape[3])
    if cache.past.data:
        head.past, head.past_step = head_in(cache.past, sequence, number), cache.past.steps[2]
        head.start = head.stop = count_of(starts, sequence, cache.past.shape[2])
    if cache.added.data:
        head.added, head.added_step = head_in(cache.added, sequence, number), cache.added.steps[2]
        head.stop += cache.added.shape[2]
    return head


cdef inline const real* source_of(const Head* head, idx row) noexcept nogil:
    """Return null for a row of zeros."""
    if row < head.start:
        return head.past + row * head.past_step
    return head.added + (row - head.start) * head.added_step if row < head.stop else NULL


cdef inline void fetch_row(const Head* head, idx row) noexcept nogil:
    cdef idx at
    if row < head.start:
        for at from 0 <= at < head.width * <idx>sizeof(real) by CACHE_LINE:
            prefetch_far(<const char*>(head.past + row * head.past_step) + at)


cdef inline void write_row(const Head* head, idx row, bint streams) noexcept nogil:
    cdef const real* source = source_of(head, row)
    cdef elem* target = <elem*>(head.present + row * head.present_step)
    cdef idx at, width = head.width
    for at from 0 <= at < width by LANES:
        vwrite(target + at, vload_some(source + at, width - at) if source else vzero(), width - at, streams)


cdef inline idx spans_of(const Cache* cache) noexcept nogil:
    return ceil_div(cache.present.shape[2], SPAN)


cdef inline idx heads_of(const Cache* cache) noexcept nogil:
    return cache.present.shape[0] * cache.present.shape[1]


cdef inline outlined extending_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const ExtendCall* call = &(<Extension*>context).call
    cdef idx task, row, first, spans = spans_of(&call.cache)
    cdef Head head
    for task in range(start, stop):
        head, first = head_of(&call.cache, call.starts, task // spans), task % spans * SPAN
        for row in range(first, min(first + SPAN, call.cache.present.shape[2])):
            write_row(&head, row, False)


cdef inline outlined bind_extend(const Call* call, Job* job) noexcept nogil:
    (<Extension*>job.arguments).call = read_extend_call(call)
    cdef const Cache* cache = &(<Extension*>job.arguments).call.cache
    set_work(job, call, elements_of(cache.present))
    add_phase(job, extending_worker, heads_of(cache) * spans_of(cache),
              1 + GRAIN // (SPAN * cache.present.shape[3]))
