# Softmax, its logarithm and cumulative sums: each line along one axis becomes a line of the result, which may
# be itself.

from libc.math cimport INFINITY, log1p
from libc.stdint cimport uint64_t

from fastnorm._native.common.activation cimport exp_negative
from fastnorm._native.common.counting cimport ceil_div, clamp, round_up
from fastnorm._native.common.rows cimport fill
from fastnorm._native.elementwise.axes cimport (
    RESULT, SOURCE, WIDEST, Axes, add_to, all_totals, block_of, choose_axes, goes_along, load_totals,
    store_totals)
from fastnorm._native.elementwise.functions cimport logarithm_of_one_plus
from fastnorm._native.elementwise.tiles cimport SLACK, Format, format_of_view, read_tile, write_tile
from fastnorm._native.elementwise.walk cimport next_digit
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, LINE_ELEMS, elem, idx, real, vat_least, vec, vkeep, vlargest, vless, vload, vload_some,
    vnarrow, vput, vsplat, vstore, vsum, vwiden, vzero)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, outlined, scratch_of, set_work)

# Rows are dense. The lines are either its rows or its columns.
cdef struct Sheet:
    const real* x
    real* out
    idx rows, columns, x_pitch, out_pitch

ctypedef void (*Transform)(const Sheet* sheet) noexcept nogil

cdef struct Lines:
    Scratch space
    const View* views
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


cdef inline void softmax_row(const real* x, real* out, idx length) noexcept nogil:
    cdef vec largest = vsplat(largest_of(x, length)), total, value, last = vzero()
    cdef idx first, at, whole = length // LANES * LANES
    if whole < length:
        last = vkeep(exp_negative(vload_some(x + whole, length - whole) - largest), length - whole)
    cdef double sum = vsum(last)
    for first from 0 <= first < whole by 16 * LANES:
        total = vzero()
        for at from first <= at < min(first + 16 * LANES, whole) by LANES:
            value = exp_negative(vload(x + at) - largest)
            total = total + value
            vstore(out + at, value)
        sum += vsum(total)
    total = vsplat(1 / sum)
    for at from 0 <= at < whole by LANES:
        vstore(out + at, vload(out + at) * total)
    if whole < length:
        vput(<elem*>(out + whole), last * total, length - whole)


cdef inline outlined softmax_rows(const Sheet* sheet) noexcept nogil:
    cdef idx row
    for row in range(sheet.rows):
        softmax_row(sheet.x + row * sheet.x_pitch, sheet.out + row * sheet.out_pitch, sheet.columns)


cdef inline void clear(double* totals, idx count) noexcept nogil:
    cdef idx at
    for at from 0 <= at < count by LANES:
        store_totals(totals + at, all_totals(0))


cdef inline void largest_of_columns(const Sheet* sheet, real* largest) noexcept nogil:
    cdef const real* x
    cdef idx row, at, width = sheet.columns
    fill(largest, width, vsplat(-INFINITY))
    for row in range(sheet.rows):
        x = sheet.x + row * sheet.x_pitch
        for at from 0 <= at < width by LANES:
            vstore(largest + at, vat_least(vload_some(x + at, width - at), vload(largest + at)))


cdef inline outlined softmax_columns(const Sheet* sheet) noexcept nogil:
    cdef real largest[WIDEST]
    cdef double sums[WIDEST]
    cdef real* scales = largest
    cdef real* out
    cdef const real* x
    cdef idx row, at, width = sheet.columns
    cdef vec value
    largest_of_columns(sheet, largest)
    clear(sums, width)
    for row in range(sheet.rows):
        x, out = sheet.x + row * sheet.x_pitch, sheet.out + row * sheet.out_pitch
        for at from 0 <= at < width by LANES:
            value = exp_negative(vload_some(x + at, width - at) - vload(largest + at))
            add_to(sums + at, vwiden(value))
            vput(<elem*>(out + at), value, width - at)
    for at from 0 <= at < width by LANES:
        vstore(scales + at, vnarrow(all_totals(1) / load_totals(sums + at)))
    for row in range(sheet.rows):
        out = sheet.out + row * sheet.out_pitch
        for at from 0 <= at < width by LANES:
            vput(<elem*>(out + at), vload_some(out + at, width - at) * vload(scales + at), width - at)


cdef inline vec power_less_peak(vec shifted, vec* owed) noexcept nogil:
    """The 1 of a lane's first peak would round small terms away, so it is left out. `owed` starts at 1."""
    cdef vec paid = vless(shifted, vzero(), vzero(), owed[0])
    owed[0] = owed[0] - paid
    return exp_negative(shifted) - paid


cdef inline void log_softmax_row(const real* x, real* out, idx length) noexcept nogil:
    cdef vec largest = vsplat(largest_of(x, length)), owed = vsplat(1), total, last = vsplat(-INFINITY)
    cdef idx first, at, whole = length // LANES * LANES, rest = length - whole
    if rest:
        last = vless(vzero(), vkeep(owed, rest), vload_some(x + whole, rest) - largest, last)
    cdef double sum = vsum(power_less_peak(last, &owed))
    for first from 0 <= first < whole by 16 * LANES:
        total = vzero()
        for at from first <= at < min(first + 16 * LANES, whole) by LANES:
            total = total + power_less_peak(vload(x + at) - largest, &owed)
        sum += vsum(total)
    total = vsplat(log1p(sum + (LANES - 1 - vsum(owed))))
    for at from 0 <= at < whole by LANES:
        vstore(out + at, vload(x + at) - largest - total)
    if rest:
        vput(<elem*>(out + whole), last - total, rest)


cdef inline outlined log_softmax_rows(const Sheet* sheet) noexcept nogil:
    cdef idx row
    for row in range(sheet.rows):
        log_softmax_row(sheet.x + row * sheet.x_pitch, sheet.out + row * sheet.out_pitch, sheet.columns)


cdef inline outlined log_softmax_columns(const Sheet* sheet) noexcept nogil:
    cdef real largest[WIDEST]
    cdef real logarithms[WIDEST]
    cdef real debts[WIDEST]
    cdef double sums[WIDEST]
    cdef real* out
    cdef const real* x
    cdef idx row, at, width = sheet.columns
    cdef vec shifted, owed
    largest_of_columns(sheet, largest)
    clear(sums, width)
    fill(debts, width, vsplat(1))
    for row in range(sheet.rows):
        x = sheet.x + row * sheet.x_pitch
        for at from 0 <= at < width by LANES:
            shifted, owed = vload_some(x + at, width - at) - vload(largest + at), vload(debts + at)
            add_to(sums + at, vwiden(power_less_peak(shifted, &owed)))
            vstore(debts + at, owed)
    if IS_DOUBLE:
        for at in range(round_up(width, LANES)):
            logarithms[at] = log1p(sums[at])
    else:
        for at from 0 <= at < width by LANES:
            vstore(logarithms + at, logarithm_of_one_plus(vnarrow(load_totals(sums + at))))
    for row in range(sheet.rows):
        x, out = sheet.x + row * sheet.x_pitch, sheet.out + row * sheet.out_pitch
        for at from 0 <= at < width by LANES:
            shifted = vload_some(x + at, width - at) - vload(largest + at)
            vput(<elem*>(out + at), shifted - vload(logarithms + at), width - at)


cdef inline outlined cumsum_rows(const Sheet* sheet) noexcept nogil:
    cdef idx row, at
    cdef double total
    for row in range(sheet.rows):
        total = 0
        for at in range(sheet.columns):
            total += sheet.x[row * sheet.x_pitch + at]
            sheet.out[row * sheet.out_pitch + at] = total


cdef inline outlined cumsum_columns(const Sheet* sheet) noexcept nogil:
    cdef double sums[WIDEST]
    cdef idx row, at, width = sheet.columns
    cdef vec value
    clear(sums, width)
    for row in range(sheet.rows):
        for at from 0 <= at < width by LANES:
            value = vload_some(sheet.x + row * sheet.x_pitch + at, width - at)
            value = vnarrow(add_to(sums + at, vwiden(value)))
            vput(<elem*>(sheet.out + row * sheet.out_pitch + at), value, width - at)


cdef inline outlined integer_cumsum_rows(const Sheet* sheet) noexcept nogil:
    cdef idx row, at
    cdef uint64_t total
    for row in range(sheet.rows):
        total = 0
        for at in range(sheet.columns):
            total += (<const uint64_t*>sheet.x)[row * sheet.x_pitch + at]
            (<uint64_t*>sheet.out)[row * sheet.out_pitch + at] = total


cdef inline outlined integer_cumsum_columns(const Sheet* sheet) noexcept nogil:
    cdef const uint64_t* x = <const uint64_t*>sheet.x
    cdef uint64_t* out = <uint64_t*>sheet.out
    cdef idx row, at
    for row in range(sheet.rows):
        for at in range(sheet.columns):
            out[at] = x[at] + (out[at - sheet.out_pitch] if row else 0)
        x, out = x + sheet.x_pitch, out + sheet.out_pitch


cdef inline outlined lines_worker(void* arguments, idx start, idx stop, int thread) noexcept nogil:
    cdef const Lines* job = <Lines*>arguments
    cdef const idx* row_steps = (&job.kept if job.along else &job.line).steps[0]
    cdef const idx* steps = (&job.line if job.along else &job.kept).steps[0]
    cdef real* buffer = <real*>scratch_of(&job.space, thread)
    cdef idx task, inner, outer, width, length = job.line.count
    cdef char* x
    cdef char* out
    cdef Sheet sheet
    for task in range(start, stop):
        outer = task
        inner = next_digit(&outer, job.blocks) * job.width
        width = min(job.width, job.kept.shape[0] - inner)
        x = block_of(&job.kept, job.views, SOURCE, inner, outer)
        out = block_of(&job.kept, job.views, RESULT, inner, outer)
        sheet = Sheet(<real*>x, <real*>out, width if job.along else length, length if job.along else width,
                      row_steps[<int>SOURCE], row_steps[<int>RESULT])
        if not job.reads_in_place:
            read_tile(buffer, x, &job.source, sheet.rows, sheet.columns, sheet.x_pitch, steps[<int>SOURCE],
                      buffer + width * length + SLACK)
            sheet.x, sheet.x_pitch = buffer, sheet.columns
        if not job.writes_in_place:
            sheet.out, sheet.out_pitch = buffer, sheet.columns
        job.transform(&sheet)
        if not job.writes_in_place:
            write_tile(out, buffer, &job.result, sheet.rows, sheet.columns, row_steps[<int>RESULT],
                       steps[<int>RESULT], False)


cdef inline void bind_lines(const Call* call, Job* base, Transform of_rows, Transform of_columns,
                            bint integers) noexcept nogil:
    cdef Lines* job = <Lines*>base.arguments
    choose_axes(&job.line, call.views, 2, 1 << call.numbers[0])
    choose_axes(&job.kept, call.views, 2, ~(1 << call.numbers[0]))
    job.views, job.along = call.views, goes_along(&job.kept, &job.line, LANES)
    job.transform = of_rows if job.along else of_columns
    job.result = format_of_view(&call.views[<int>RESULT], integers)
    job.source = format_of_view(&call.views[<int>SOURCE], integers)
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
    """Views: result, source. Numbers: the axis, and whether the logarithm is wanted."""
    if call.numbers[1]:
        bind_lines(call, job, log_softmax_rows, log_softmax_columns, False)
    else:
        bind_lines(call, job, softmax_rows, softmax_columns, False)


cdef inline outlined bind_cumsum(const Call* call, Job* job) noexcept nogil:
    """Views: result, source. Numbers: the axis, and whether lanes hold integers."""
    cdef bint integers = IS_DOUBLE and call.numbers[1]
    bind_lines(call, job, <Transform>integer_cumsum_rows if integers else <Transform>cumsum_rows,
               <Transform>integer_cumsum_columns if integers else <Transform>cumsum_columns, integers)
