# A decoder's cache of keys or values. Each sequence's present is the first rows of its past, the new rows,
# and then zeros. A present that is its past's own memory just gains the new rows.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div, clamp
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.simd.halves cimport vput_halves
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, elem, idx, prefetch_far, real, vec, vload_some, vwrite, vzero)
from fastnorm._native.runtime.job cimport (
    BFLOAT16, GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm.blas.matrix cimport Matrix, is_half, size_of, submatrix, vread
from fastnorm.executor.signatures.products cimport Cache, ExtendCall, read_extend_call

cdef enum:
    # The rows of a task. Attention sums a span at a time, so this is the same for any team.
    SPAN = 128

# The rows of one head of one sequence.
cdef struct Head:
    Matrix past, added, present
    idx start, stop  # of the added rows, in the present
    idx width
    bint in_place

cdef struct Extension:
    Scratch space
    ExtendCall call


cdef inline real* head_in(const View* view, idx sequence, idx head) noexcept nogil:
    return <real*>view.data + sequence * view.steps[0] + head * view.steps[1]


cdef inline idx count_of(const View* counts, idx sequence, idx most) noexcept nogil:
    """Without counts, it is the most."""
    return clamp((<int64_t*>counts.data)[sequence * counts.steps[0]], 0, most) if counts.data else most


cdef inline Matrix rows_in(const View* view, idx sequence, idx head) noexcept nogil:
    cdef idx offset = sequence * view.steps[0] + head * view.steps[1]
    return Matrix(<char*>view.data + offset * view.itemsize, view.type, view.steps[2], 1)


cdef inline bint is_in_place(const Cache* cache) noexcept nogil:
    return cache.past.data == cache.present.data and cache.past.shape[2] == cache.present.shape[2]


cdef inline Head head_of(const Cache* cache, const View* starts, idx matrix) noexcept nogil:
    cdef const View* present = cache.present
    cdef idx sequence = matrix // present.shape[1], number = matrix % present.shape[1]
    cdef Matrix none = Matrix(NULL, real_type(), 0, 1)
    cdef Head head = Head(none, none, rows_in(present, sequence, number), 0, 0, present.shape[3],
                          is_in_place(cache))
    if cache.past.data:
        head.past = rows_in(cache.past, sequence, number)
        head.start = head.stop = count_of(starts, sequence, cache.past.shape[2])
    if cache.added.data:
        head.added = rows_in(cache.added, sequence, number)
        head.stop += cache.added.shape[2]
    return head


cdef inline Matrix source_of(const Head* head, idx row) noexcept nogil:
    """A row of zeros has no data."""
    if row < head.start:
        return submatrix(head.past, row, 0)
    return submatrix(head.added, row - head.start, 0) if row < head.stop else Matrix(NULL, real_type(), 0, 1)


cdef inline void fetch_row(const Head* head, idx row) noexcept nogil:
    cdef idx at
    if row < head.start:
        for at from 0 <= at < head.width * size_of(head.past.type) by CACHE_LINE:
            prefetch_far(submatrix(head.past, row, 0).data + at)


cdef inline void copy_row(Matrix target, Matrix source, idx width, bint streams) noexcept nogil:
    cdef idx at
    cdef vec values
    if source.data and not (is_half(source.type) or is_half(target.type)):
        for at from 0 <= at < width by LANES:
            values = vload_some(<real*>source.data + at, width - at)
            vwrite(<elem*>target.data + at, values, width - at, streams)
        return
    if source.data and source.type == target.type:
        memcpy(target.data, source.data, 2 * width)
        return
    for at from 0 <= at < width by LANES:
        values = vread(source.type, source.data, at, 1, width - at) if source.data else vzero()
        if is_half(target.type):
            vput_halves(target.data + 2 * at, values, width - at, target.type == BFLOAT16)
        else:
            vwrite(<elem*>target.data + at, values, width - at, streams)


cdef inline void write_row(const Head* head, idx row, bint streams) noexcept nogil:
    if not head.in_place or head.start <= row < head.stop:
        copy_row(submatrix(head.present, row, 0), source_of(head, row), head.width, streams)


cdef inline void write_rows(const Head* head, idx first, idx stop, bint streams) noexcept nogil:
    cdef idx row
    if head.in_place:
        first, stop = max(first, head.start), min(stop, head.stop)
    for row in range(first, stop):
        write_row(head, row, streams)


cdef inline idx spans_of(const Cache* cache) noexcept nogil:
    return ceil_div(cache.present.shape[2], SPAN)


cdef inline idx heads_of(const Cache* cache) noexcept nogil:
    return cache.present.shape[0] * cache.present.shape[1]


cdef inline outlined extending_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const ExtendCall* call = &(<Extension*>context).call
    cdef idx task, first, spans = spans_of(&call.cache)
    cdef Head head
    for task in range(start, stop):
        head, first = head_of(&call.cache, call.starts, task // spans), task % spans * SPAN
        write_rows(&head, first, min(first + SPAN, call.cache.present.shape[2]), False)


cdef inline outlined bind_extend(const Call* call, Job* job) noexcept nogil:
    (<Extension*>job.arguments).call = read_extend_call(call)
    cdef const Cache* cache = &(<Extension*>job.arguments).call.cache
    set_work(job, call, elements_of(cache.present))
    add_phase(job, extending_worker, heads_of(cache) * spans_of(cache),
              1 + GRAIN // (SPAN * cache.present.shape[3]))
