# Attention of a few queries over a cache, which is read once: each row of the past is used by all the queries
# that share it as it is copied to the present. A task attends to one span of keys, and a second phase weighs
# the spans' results against each other.

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport exp

from fastnorm._native.attention.cache cimport (
    SPAN, Head, count_of, fetch_row, head_in, head_of, heads_of, is_in_place, source_of, spans_of,
    write_row, write_rows)
from fastnorm._native.attention.scores cimport adjust_scores, exponentiate, scale_scores
from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.rows cimport fill
from fastnorm._native.elementwise.lines cimport largest_of
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, IS_DOUBLE, LANES, elem, idx, real, stream_fence, vec, vfma, vload, vload_some, vput, vsplat,
    vstore, vsums, vzero)
from fastnorm._native.runtime.job cimport (
    BFLOAT16, FLOAT16, GRAIN, Call, Job, Program, Scratch, View, add_phase, elements_of, outlined, scratch_of,
    set_work)
from fastnorm.blas.matrix cimport Matrix, is_half, vread, vread_whole
from fastnorm.executor.signatures.products cimport DecodingCall, read_decoding_call

cdef struct Decoding:
    Scratch space
    DecodingCall call
    const Program* program
    const View* program_views
    idx rows  # the queries that share a head of the cache
    idx spans  # that have keys to attend to
    idx tasks  # of a head; the last one also writes the rows after its span
    idx pitch  # of a query's result for one span, which ends in a Weight
    bint is_long

# The sum of a span's exponentials, from whose scores `largest` was taken away.
cdef struct Weight:
    double largest, total

# One task's keys. Those from `stop` on count as zeros.
cdef struct Span:
    idx first, count, stop
    const real* zeros
    real* widened  # room for a vector's worth of rows of a half type
    bint streams


cdef inline real* query_row(const View* view, idx matrix, idx row) noexcept nogil:
    return (head_in(view, matrix // view.shape[1], matrix % view.shape[1])
            + row // view.shape[3] * view.steps[2] + row % view.shape[3] * view.steps[3])


cdef inline real* result_of(const Decoding* job, idx matrix, idx span, idx row) noexcept nogil:
    return <real*>job.space.shared + ((matrix * job.spans + span) * job.rows + row) * job.pitch


cdef inline Weight* weight_of(const Decoding* job, real* result) noexcept nogil:
    return <Weight*>(result + job.pitch) - 1


cdef inline bint may_stream(const Head* head) noexcept nogil:
    """Writing around the caches takes whole lines."""
    cdef size_t places = <size_t>head.present.data | (head.present.row_step | head.width) * sizeof(real)
    return places % CACHE_LINE == 0


cdef inline void widen_row(int type, real* target, const char* source, idx width) noexcept nogil:
    """It writes whole vectors, so rows must be widened in the order in which they lie."""
    cdef idx at, whole = width // LANES * LANES
    for at from 0 <= at < whole by LANES:
        vstore(target + at, vread_whole(type, source, at))
    if whole < width:
        vstore(target + whole, vread(type, source, whole, 1, width - whole))


cdef inline void take_rows(const Head* head, const Span* span, idx at, const real** rows, const Head* ahead,
                           idx first_ahead) noexcept nogil:
    """Copy and find a vector's worth of rows, and fetch as many of those that are needed next."""
    cdef idx i, row
    cdef Matrix source
    for i in range(LANES):
        row, rows[i] = span.first + at + i, span.zeros
        fetch_row(ahead, first_ahead + at + i)
        if at + i < span.count:
            write_row(head, row, span.streams)
            if row < min(span.stop, head.stop):
                source = source_of(head, row)
                rows[i] = <real*>source.data
                if is_half(source.type):
                    rows[i] = span.widened + i * head.width
                    if source.type == BFLOAT16:
                        widen_row(BFLOAT16, <real*>rows[i], source.data, head.width)
                    else:
                        widen_row(FLOAT16, <real*>rows[i], source.data, head.width)


cdef inline void add_products(vec* sums, const real* query, const real** rows, idx at,
                              idx count) noexcept nogil:
    cdef vec terms = vload_some(query + at, count)
    cdef int i
    for i in range(LANES):
        sums[i] = vfma(terms, vload_some(rows[i] + at, count), sums[i])


cdef inline outlined score_span(const Head* keys, const Head* values, const Span* span, const real** queries,
                                idx count, real* scores) noexcept nogil:
    cdef const real* rows[LANES]
    cdef vec sums[LANES]
    cdef idx key, query, at, whole = keys.width // LANES * LANES
    cdef int i
    for key from 0 <= key < span.count by LANES:
        take_rows(keys, span, key, rows, values, span.first)
        for query in range(count):
            for i in range(LANES):
                sums[i] = vzero()
            for at from 0 <= at < whole by LANES:
                add_products(sums, queries[query], rows, at, LANES)
            if whole < keys.width:
                add_products(sums, queries[query], rows, whole, keys.width - whole)
            vstore(scores + query * SPAN + key, vsums(sums))


cdef inline void add_values(real* sums, const vec* weights, const real** rows, idx at,
                            idx count) noexcept nogil:
    cdef vec total = vload(sums + at)
    cdef int i
    for i in range(LANES):
        total = vfma(weights[i], vload_some(rows[i] + at, count), total)
    vstore(sums + at, total)


cdef inline outlined mix_span(const Decoding* job, const Head* keys, const Head* values, const Span* span,
                              const real* scores, real* sums) noexcept nogil:
    cdef const real* rows[LANES]
    cdef vec weights[LANES]
    cdef idx key, query, at, whole = values.width // LANES * LANES
    cdef int i
    for key from 0 <= key < span.count by LANES:
        take_rows(values, span, key, rows, keys, span.first + SPAN)
        for query in range(job.rows):
            for i in range(LANES):
                weights[i] = vsplat(scores[query * SPAN + key + i])
            for at from 0 <= at < whole by LANES:
                add_values(sums + query * job.pitch, weights, rows, at, LANES)
            if whole < values.width:
                add_values(sums + query * job.pitch, weights, rows, whole, values.width - whole)


cdef inline Weight weigh_span(real* scores, idx count) noexcept nogil:
    """Take the softmax, so that no sum of values overflows. Scores of -inf alone get no weight."""
    cdef real largest = max(largest_of(scores, count), <real>(-DBL_MAX if IS_DOUBLE else -FLT_MAX))
    cdef double total = exponentiate(scores, count, largest)
    if total > 0:
        scale_scores(scores, SPAN, 1, count, 1 / total)
    return Weight(largest, total)


cdef inline outlined span_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Decoding* job = <Decoding*>context
    cdef const DecodingCall* call = &job.call
    cdef real* scores = <real*>scratch_of(&job.space, thread)
    cdef real* zeros = scores + job.rows * SPAN
    cdef const real** queries = <const real**>(zeros + (1 + LANES) * zero_words(call))
    cdef idx task, matrix, row, end, spans = job.tasks
    cdef real* sums
    cdef Head keys, values
    cdef Span span
    fill(zeros, zero_words(call), vzero())
    span.widened = zeros + zero_words(call)
    for task in range(start, stop):
        matrix, span.first, span.zeros = task // spans, task % spans * SPAN, zeros
        keys, values = head_of(&call.keys, call.starts, matrix), head_of(&call.values, call.starts, matrix)
        span.count, span.stop = min(SPAN, call.length - span.first), call.length
        span.streams = job.is_long and may_stream(&keys) and may_stream(&values)
        if span.count > 0:
            for row in range(job.rows):
                queries[row] = query_row(call.queries, matrix, row)
            score_span(&keys, &values, &span, queries, job.rows, scores)
            if job.program:
                adjust_scores(job.program, job.program_views, scores, SPAN, matrix * job.rows, job.rows,
                              span.first, span.count)
            sums = result_of(job, matrix, task % spans, 0)
            fill(sums, job.rows * job.pitch, vzero())
            for row in range(job.rows):
                weight_of(job, sums + row * job.pitch)[0] = weigh_span(scores + row * SPAN, span.count)
            span.stop = count_of(call.filled, matrix // call.queries.shape[1], call.length)
            mix_span(job, &keys, &values, &span, scores, sums)
        end = span.first + SPAN if task % spans < spans - 1 else call.keys.present.shape[2]
        write_rows(&keys, max(span.first, call.length), end, span.streams)
        write_rows(&values, max(span.first, call.length), end, span.streams)
    stream_fence()


cdef inline outlined joining_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is one query."""
    cdef const Decoding* job = <Decoding*>context
    cdef idx task, span, at, width = job.call.out.shape[4], step = job.rows * job.pitch
    cdef double largest, total
    cdef Weight* weight
    cdef real* first
    cdef elem* out
    cdef vec sums
    for task in range(start, stop):
        first = result_of(job, task // job.rows, 0, task % job.rows)
        largest, total = -DBL_MAX, 0
        for span in range(job.spans):
            largest = max(largest, weight_of(job, first + span * step).largest)
        for span in range(job.spans):
            weight = weight_of(job, first + span * step)
            weight.total *= exp(weight.largest - largest)
            total += weight.total
        for span in range(job.spans):
            weight_of(job, first + span * step).total /= total
        out = <elem*>query_row(job.call.out, task // job.rows, task % job.rows)
        for at from 0 <= at < width by LANES:
            sums = vzero()
            for span in range(job.spans if total > 0 or not job.call.clears_nans else 0):
                sums = vfma(vsplat(weight_of(job, first + span * step).total),
                            vload(first + span * step + at), sums)
            vput(out + at, sums, width - at)


cdef inline idx zero_words(const DecodingCall* call) noexcept nogil:
    return round_up(max(call.queries.shape[4], call.out.shape[4]), 16)


cdef inline outlined bind_decoding(const Call* call, Job* base) noexcept nogil:
    cdef Decoding* job = <Decoding*>base.arguments
    job.call, job.program, job.program_views = read_decoding_call(call), call.program, call.program_views
    cdef const DecodingCall* given = &job.call
    cdef idx heads = heads_of(&given.keys)
    cdef idx elements = elements_of(given.keys.present) + elements_of(given.values.present)
    job.rows, job.spans = given.queries.shape[2] * given.queries.shape[3], ceil_div(given.length, SPAN)
    cdef bint in_place = is_in_place(&given.keys) and is_in_place(&given.values)
    job.tasks = job.spans if in_place else spans_of(&given.keys)
    if in_place:
        elements = elements // given.keys.present.shape[2] * given.length
    job.pitch = round_up(given.out.shape[4], 16) + 16
    # The other layers' caches and weights will have pushed such a present out before the next token reads it.
    job.is_long = not in_place and elements * <idx>sizeof(real) > call.l2_bytes // 8
    set_work(base, call, elements * (3 + job.rows / 8.0))
    base.shared_bytes = heads * job.spans * job.rows * job.pitch * sizeof(real)
    base.thread_bytes = ((job.rows * SPAN + (1 + LANES) * zero_words(given)) * sizeof(real)
                         + job.rows * sizeof(void*))
    add_phase(base, span_worker, heads * job.tasks, 1)
    add_phase(base, joining_worker, heads * job.rows, 1 + GRAIN // (job.spans * job.pitch))
