# Softmax, its logarithm and cumulative sums: each line along one axis becomes a line of the result, which may
# be itself.

from libc.math cimport INFINITY, log1p
from libc.stdint cimport uint64_t

from fastnorm._native.common.activation cimport ABREAST, exp_negative, exps_negative
from fastnorm._native.common.counting cimport ceil_div, clamp
from fastnorm._native.common.rows cimport fill
from fastnorm._native.elementwise.axes cimport (
    RESULT, SOURCE, WIDEST, Axes, add_to, all_totals, block_of, choose_axes, vectorizes_along, load_totals,
    store_totals)
from fastnorm._native.elementwise.functions cimport logarithm_of_one_plus
from fastnorm._native.elementwise.tiles cimport SLACK, Format, format_of_view, read_tile, write_tile
from fastnorm._native.elementwise.tiling cimport next_digit
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, LINE_ELEMS, elem, idx, prefetch, real, vat_least, vec, vkeep, vlargest, vless, vload,
    vload_some, vnarrow, vput, vsplat, vstore, vsum, vwiden, vzero)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, outlined, scratch_of, set_work)
from fastnorm.executor.signatures.elementwise cimport (
    CumsumCall, SoftmaxCall, read_cumsum_call, read_softmax_call)

# A block's rows are dense. The lines are either its rows or its columns.
cdef struct LineBlock:
    const real* x
    real* out
    idx rows, columns, x_pitch, out_pitch

ctypedef void (*Transform)(const LineBlock* block) noexcept nogil

cdef struct LinesJob:
    Scratch space
    const View* views[2]
    Transform transform
    bint along, reads_in_place, writes_in_place
    Axes kept, line
    Format source, result
    idx width, blocks


cdef inline real largest_of(const real* x, idx length) noexcept nogil:
    """A NaN may be missed, since it spoils the sum anyway."""
    cdef vec even = vsplat(-INFINITY), odd = even, value
    cdef idx at, whole = length // (2 * LANES) * (2 * LANES)
    for at from 0 <= at < whole by 2 * LANES:
        even, odd = vat_least(vload(x + at), even), vat_least(vload(x + at + LANES), odd)
    for at from whole <= at < length by LANES:
        value = vless(vzero(), vkeep(vsplat(1), length - at), vload_some(x + at, length - at), even)
        even = vat_least(value, even)
    return vlargest(vat_least(even, odd))


cdef inline vec first_peak(vec shifted, vec* pending) noexcept nogil:
    """The 1 of a lane's first peak would round small terms away, so it is left out. `pending` starts at 1."""
    cdef vec peak = vless(shifted, vzero(), vzero(), pending[0])
    pending[0] = pending[0] - peak
    return peak


cdef inline vec add_exponentials(vec total, const real* x, real* out, idx pitch, vec largest, vec* pending,
                                 int vectors) noexcept nogil:
    """A softmax, which has no `pending`, also stores them. Meanwhile the next row is fetched."""
    cdef vec values[ABREAST]
    cdef int i
    for i in range(vectors):
        values[i] = vload(x + i * LANES) - largest
        if i * LANES % LINE_ELEMS == 0:
            prefetch(x + pitch + i * LANES)
            if pending:
                prefetch(out + i * LANES)
    exps_negative(values, vectors)
    for i in range(vectors):
        if pending:
            values[i] = values[i] - first_peak(vload(x + i * LANES) - largest, pending)
        else:
            vstore(out + i * LANES, values[i])
        total = total + values[i]
    return total


cdef inline double sum_exponentials(double sum, const real* x, real* out, idx length, idx pitch, vec largest,
                                    vec* pending) noexcept nogil:
    """`length` is a multiple of LANES. A lane sums at most 16 terms before they go into the float64 sum."""
    cdef idx at = 0, end
    cdef vec total
    while at < length:
        total, end = vzero(), min(at + 16 * LANES, length)
        while at + ABREAST * LANES <= end:
            total = add_exponentials(total, x + at, out + at, pitch, largest, pending, ABREAST)
            at += ABREAST * LANES
        while at < end:
            total = add_exponentials(total, x + at, out + at, pitch, largest, pending, 1)
            at += LANES
        sum += vsum(total)
    return sum


cdef inline void softmax_row(const real* x, real* out, idx length, idx pitch) noexcept nogil:
    cdef vec largest = vsplat(largest_of(x, length)), last = vzero()
    cdef idx at, whole = length // LANES * LANES
    if whole < length:
        last = vkeep(exp_negative(vload_some(x + whole, length - whole) - largest), length - whole)
    cdef vec scale = vsplat(1 / sum_exponentials(vsum(last), x, out, whole, pitch, largest, NULL))
    for at from 0 <= at < whole by LANES:
        vstore(out + at, vload(out + at) * scale)
    if whole < length:
        vput(<elem*>(out + whole), last * scale, length - whole)


cdef inline outlined softmax_rows(const LineBlock* block) noexcept nogil:
    cdef idx row
    for row in range(block.rows):
        softmax_row(block.x + row * block.x_pitch, block.out + row * block.out_pitch, block.columns,
                    block.x_pitch)


cdef inline void clear(double* totals, idx count) noexcept nogil:
    cdef idx at
    for at from 0 <= at < count by LANES:
        store_totals(totals + at, all_totals(0))


cdef inline void largest_of_columns(const LineBlock* block, real* largest) noexcept nogil:
    cdef const real* x
    cdef idx row, at, width = block.columns
    fill(largest, width, vsplat(-INFINITY))
    for row in range(block.rows):
        x = block.x + row * block.x_pitch
        for at from 0 <= at < width by LANES:
            vstore(largest + at, vat_least(vload_some(x + at, width - at), vload(largest + at)))


cdef inline outlined softmax_columns(const LineBlock* block) noexcept nogil:
    cdef real largest[WIDEST]
    cdef double sums[WIDEST]
    cdef real* scales = largest
    cdef real* out
    cdef const real* x
    cdef idx row, at, width = block.columns
    cdef vec value
    largest_of_columns(block, largest)
    clear(sums, width)
    for row in range(block.rows):
        x, out = block.x + row * block.x_pitch, block.out + row * block.out_pitch
        for at from 0 <= at < width by LANES:
            value = exp_negative(vload_some(x + at, width - at) - vload(largest + at))
            add_to(sums + at, vwiden(value))
            vput(<elem*>(out + at), value, width - at)
    for at from 0 <= at < width by LANES:
        vstore(scales + at, vnarrow(all_totals(1) / load_totals(sums + at)))
    for row in range(block.rows):
        out = block.out + row * block.out_pitch
        for at from 0 <= at < width by LANES:
            vput(<elem*>(out + at), vload_some(out + at, width - at) * vload(scales + at), width - at)


cdef inline vec exp_without_peak(vec shifted, vec* pending) noexcept nogil:
    return exp_negative(shifted) - first_peak(shifted, pending)


cdef inline void log_softmax_row(const real* x, real* out, idx length, idx pitch) noexcept nogil:
    cdef vec largest = vsplat(largest_of(x, length)), pending = vsplat(1), total, last = vsplat(-INFINITY)
    cdef idx at, whole = length // LANES * LANES, rest = length - whole
    if rest:
        last = vless(vzero(), vkeep(pending, rest), vload_some(x + whole, rest) - largest, last)
    cdef double sum = vsum(exp_without_peak(last, &pending))
    sum = sum_exponentials(sum, x, out, whole, pitch, largest, &pending)
    total = vsplat(log1p(sum + (LANES - 1 - vsum(pending))))
    for at from 0 <= at < whole by LANES:
        vstore(out + at, vload(x + at) - largest - total)
    if rest:
        vput(<elem*>(out + whole), last - total, rest)


cdef inline outlined log_softmax_rows(const LineBlock* block) noexcept nogil:
    cdef idx row
    for row in range(block.rows):
        log_softmax_row(block.x + row * block.x_pitch, block.out + row * block.out_pitch, block.columns,
                        block.x_pitch)


cdef inline outlined log_softmax_columns(const LineBlock* block) noexcept nogil:
    cdef real largest[WIDEST]
    cdef real logarithms[WIDEST]
    cdef real pendings[WIDEST]
    cdef double sums[WIDEST]
    cdef real* out
    cdef const real* x
    cdef idx row, at, width = block.columns
    cdef vec shifted, pending
    largest_of_columns(block, largest)
    clear(sums, width)
    fill(pendings, width, vsplat(1))
    for row in range(block.rows):
        x = block.x + row * block.x_pitch
        for at from 0 <= at < width by LANES:
            shifted, pending = vload_some(x + at, width - at) - vload(largest + at), vload(pendings + at)
            add_to(sums + at, vwiden(exp_without_peak(shifted, &pending)))
            vstore(pendings + at, pending)
    for at from 0 <= at < width by LANES:
        vstore(logarithms + at, logarithm_of_one_plus(vnarrow(load_totals(sums + at))))
    for row in range(block.rows):
        x, out = block.x + row * block.x_pitch, block.out + row * block.out_pitch
        for at from 0 <= at < width by LANES:
            shifted = vload_some(x + at, width - at) - vload(largest + at)
            vput(<elem*>(out + at), shifted - vload(logarithms + at), width - at)


cdef inline outlined cumsum_rows(const LineBlock* block) noexcept nogil:
    cdef idx row, at
    cdef double total
    for row in range(block.rows):
        total = 0
        for at in range(block.columns):
            total += block.x[row * block.x_pitch + at]
            block.out[row * block.out_pitch + at] = total


cdef inline outlined cumsum_columns(const LineBlock* block) noexcept nogil:
    cdef double sums[WIDEST]
    cdef idx row, at, width = block.columns
    cdef vec value
    clear(sums, width)
    for row in range(block.rows):
        for at from 0 <= at < width by LANES:
            value = vload_some(block.x + row * block.x_pitch + at, width - at)
            value = vnarrow(add_to(sums + at, vwiden(value)))
            vput(<elem*>(block.out + row * block.out_pitch + at), value, width - at)


cdef inline outlined integer_cumsum_rows(const LineBlock* block) noexcept nogil:
    cdef idx row, at
    cdef uint64_t total
    for row in range(block.rows):
        total = 0
        for at in range(block.columns):
            total += (<const uint64_t*>block.x)[row * block.x_pitch + at]
            (<uint64_t*>block.out)[row * block.out_pitch + at] = total


cdef inline outlined integer_cumsum_columns(const LineBlock* block) noexcept nogil:
    cdef const uint64_t* x = <const uint64_t*>block.x
    cdef uint64_t* out = <uint64_t*>block.out
    cdef idx row, at
    for row in range(block.rows):
        for at in range(block.columns):
            out[at] = x[at] + (out[at - block.out_pitch] if row else 0)
        x, out = x + block.x_pitch, out + block.out_pitch


cdef inline outlined lines_worker(void* arguments, idx start, idx stop, int thread) noexcept nogil:
    cdef const LinesJob* job = <LinesJob*>arguments
    cdef const idx* row_steps = (&job.kept if job.along else &job.line).steps[0]
    cdef const idx* steps = (&job.line if job.along else &job.kept).steps[0]
    cdef real* buffer = <real*>scratch_of(&job.space, thread)
    cdef idx task, inner, outer, width, length = job.line.count
    cdef char* x
    cdef char* out
    cdef LineBlock block
    for task in range(start, stop):
        outer = task
        inner = next_digit(&outer, job.blocks) * job.width
        width = min(job.width, job.kept.shape[0] - inner)
        x = block_of(&job.kept, <const View**>job.views, SOURCE, inner, outer)
        out = block_of(&job.kept, <const View**>job.views, RESULT, inner, outer)
        block = LineBlock(<real*>x, <real*>out, width if job.along else length,
                          length if job.along else width, row_steps[<int>SOURCE], row_steps[<int>RESULT])
        if not job.reads_in_place:
            read_tile(buffer, x, &job.source, block.rows, block.columns, block.x_pitch, steps[<int>SOURCE],
                      buffer + width * length + SLACK)
            block.x, block.x_pitch = buffer, block.columns
        if not job.writes_in_place:
            block.out, block.out_pitch = buffer, block.columns
        job.transform(&block)
        if not job.writes_in_place:
            write_tile(out, buffer, &job.result, block.rows, block.columns, row_steps[<int>RESULT],
                       steps[<int>RESULT], False)


cdef inline void bind_lines(const Call* call, Job* base, const View* out, const View* source, idx axis,
                            Transform of_rows, Transform of_columns, bint integers) noexcept nogil:
    cdef LinesJob* job = <LinesJob*>base.arguments
    job.views[<int>RESULT], job.views[<int>SOURCE] = out, source
    choose_axes(&job.line, job.views, 2, 1 << axis)
    choose_axes(&job.kept, job.views, 2, ~(1 << axis))
    job.along = vectorizes_along(&job.kept, &job.line, LANES)
    job.transform = of_rows if job.along else of_columns
    job.result, job.source = format_of_view(out, integers), format_of_view(source, integers)
    cdef const idx* steps = (&job.line if job.along else &job.kept).steps[0]
    cdef idx length = job.line.count, fitting = 4096 // length
    job.reads_in_place = job.source.native and steps[<int>SOURCE] == 1
    job.writes_in_place = job.result.native and steps[<int>RESULT] == 1
    if not job.along:
        fitting = clamp(fitting // LINE_ELEMS * LINE_ELEMS, 4 * LINE_ELEMS, WIDEST)
    job.width = clamp(fitting, 1, job.kept.shape[0])
    job.blocks = ceil_div(job.kept.shape[0], job.width)
    cdef idx tasks = job.blocks * (job.kept.count // job.kept.shape[0])
    base.team = <int>min(set_work(base, call, 3.0 * job.kept.count * length), tasks)
    if not (job.reads_in_place and job.writes_in_place):
        base.thread_bytes = 2 * (job.width * length + SLACK) * sizeof(real)
    add_phase(base, lines_worker, tasks, max(GRAIN // (3 * job.width * length), 1))


cdef inline outlined bind_softmax(const Call* call, Job* job) noexcept nogil:
    cdef SoftmaxCall given = read_softmax_call(call)
    bind_lines(call, job, given.out, given.source, given.axis,
               <Transform>log_softmax_rows if given.logarithm else <Transform>softmax_rows,
               <Transform>log_softmax_columns if given.logarithm else <Transform>softmax_columns, False)


cdef inline outlined bind_cumsum(const Call* call, Job* job) noexcept nogil:
    cdef CumsumCall given = read_cumsum_call(call)
    cdef bint integers = IS_DOUBLE and given.integer_lanes
    bind_lines(call, job, given.out, given.source, given.axis,
               <Transform>integer_cumsum_rows if integers else <Transform>cumsum_rows,
               <Transform>integer_cumsum_columns if integers else <Transform>cumsum_columns, integers)
