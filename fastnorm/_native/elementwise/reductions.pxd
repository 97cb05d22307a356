# Reductions over any axes. A task folds one part of the terms of one block of results.
#
# Blocks and parts follow the shape and steps alone, so the bits do not follow the threads.

from libc.math cimport INFINITY, ldexp
from libc.stdint cimport INT64_MIN, int64_t
from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div, clamp, round_up
from fastnorm._native.elementwise.axes cimport (
    MEAN, RESULT, SOURCE, WIDEST, Axes, add_to, all_totals, block_of, choose_axes, vectorizes_along,
    load_totals, offset_in)
from fastnorm._native.elementwise.folds cimport (
    MAX, ARGMAX, MOST_RESULTS, PRODUCT, VARIANCE, SUM, Fold, Totals, fold_tile, merge_integer, merge_float,
    merge_vector, set_totals, sum_halves)
from fastnorm._native.elementwise.tiles cimport SLACK, Format, format_of_view, read_tile, write_tile
from fastnorm._native.elementwise.tiling cimport next_digit, rounded_down
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, IS_DOUBLE, LANES, idx, prefetch_far, real, vat_least, vec, vnarrow, vsplat, vstore, vzero,
    wide)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, outlined, scratch_of, set_work)
from fastnorm.blas.matrix cimport is_half
from fastnorm.executor.signatures.elementwise cimport ReduceCall, read_reduce_call

cdef enum:
    TILE = 4096
    ENOUGH_TASKS = 256
    LEAST_PART = 8192  # elements
    # Of a part of columns, whose totals are stored and merged at the cost of a dozen rows.
    LEAST_ROWS = 128
    MOST_TILE_ROWS = 64

cdef struct ReductionJob:
    Scratch space
    const View* views[3]
    Fold fold
    bint negates, integers, along, buffered, sums_halves
    Axes kept, reduced
    Format source, result, mean
    idx width, blocks  # along the innermost kept axis
    idx tile_terms  # of the innermost reduced axis, in a tile
    idx parts, part_terms  # the terms of a result are split between so many tasks
    double divisor


cdef inline outlined begin(const ReductionJob* job, Totals* totals, idx inner, idx position) noexcept nogil:
    cdef double first = -INFINITY if job.fold >= MAX else 1 if job.fold == PRODUCT else 0
    cdef idx i
    totals.fold, totals.negates, totals.integers = job.fold, job.negates, job.integers
    totals.width = min(job.width, job.kept.shape[0] - inner)
    for i from 0 <= i < totals.width by LANES:
        set_totals(&totals.first[i], vsplat(first))
        set_totals(&totals.second[i], vzero())
        vstore(&totals.means[i], vzero())
    for i in range(totals.width if job.fold == ARGMAX else 0):
        totals.second[i] = position
    if IS_DOUBLE and job.integers:
        for i in range(totals.width):
            (<int64_t*>totals.first)[i] = INT64_MIN if job.fold >= MAX else <int64_t>first


cdef inline outlined finish(const ReductionJob* job, Totals* totals, idx inner, idx outer) noexcept nogil:
    cdef char* out = block_of(&job.kept, <const View**>job.views, RESULT, inner, outer)
    cdef idx i, step = job.kept.steps[0][<int>RESULT]
    cdef real* values = totals.means
    cdef wide total
    cdef vec value
    if job.fold == ARGMAX:
        for i in range(totals.width):
            (<int64_t*>out)[i * step] = <int64_t>totals.second[i]
        return
    for i in range(totals.width if job.fold == PRODUCT else 0):
        if totals.second[i]:
            totals.first[i] = ldexp(totals.first[i], <int>min(max(totals.second[i], -4096.0), 4096.0))
    if IS_DOUBLE and job.integers:
        for i in range(totals.width):
            (<int64_t*>values)[i] = (<int64_t*>totals.first)[i] ^ -<int64_t>job.negates
    else:
        for i from 0 <= i < totals.width by LANES:
            total = load_totals(&totals.first[i])
            if job.fold == VARIANCE:
                # This corrects for the rounding of the mean.
                total = load_totals(&totals.second[i]) - total / all_totals(job.reduced.count) * total
            value = vnarrow(total if job.divisor == 1 else total / all_totals(job.divisor))
            value = vat_least(vzero(), value) if job.fold == VARIANCE else value
            vstore(values + i, -value if job.negates else value)
    write_tile(out, values, &job.result, 1, totals.width, 0, step, False)


cdef inline void prefetch_rows(const char* tile, idx rows, idx pitch, idx size) noexcept nogil:
    """Fetches the tile below this one. The processor does not foresee short runs that lie far apart."""
    cdef idx row, at
    for row in range(rows, 2 * rows):
        for at from 0 <= at < size by CACHE_LINE:
            prefetch_far(tile + row * pitch + at)


cdef inline void fold_part(const ReductionJob* job, Totals* totals, const char* x, idx position, idx stop,
                           real* buffer) noexcept nogil:
    cdef idx kept_step = job.kept.steps[0][<int>SOURCE], step = job.reduced.steps[0][<int>SOURCE]
    cdef idx outer = position, length, pitch = kept_step if job.along else step
    cdef idx inner = next_digit(&outer, job.reduced.shape[0])
    cdef const char* tile
    while position < stop:
        length = min(job.tile_terms, job.reduced.shape[0] - inner, stop - position)
        totals.ahead = 0 if job.buffered or position + length == stop else length * step
        tile = x + offset_in(&job.reduced, SOURCE, inner, outer) * job.source.itemsize
        if job.buffered:
            if not job.along and kept_step == 1:
                prefetch_rows(tile, length, step * job.source.itemsize, totals.width * job.source.itemsize)
            pitch = length if job.along else totals.width
            read_tile(buffer, tile, &job.source, totals.width if job.along else length, pitch,
                      kept_step if job.along else step, step if job.along else kept_step,
                      buffer + TILE + SLACK)
        if not IS_DOUBLE and job.sums_halves:
            sum_halves(totals, job.views[<int>SOURCE].type, tile, length, pitch)
        else:
            fold_tile(totals, job.along, buffer if job.buffered else <real*>tile, length, pitch, position)
        position, inner = position + length, inner + length
        if inner == job.reduced.shape[0]:
            inner, outer = 0, outer + 1


cdef inline double* partial_totals(const ReductionJob* job, idx task) noexcept nogil:
    return <double*>job.space.shared + task * 2 * round_up(job.width, LANES)


cdef inline outlined fold_worker(void* arguments, idx start, idx stop, int thread) noexcept nogil:
    cdef const ReductionJob* job = <ReductionJob*>arguments
    cdef Totals totals
    cdef idx task, outer, inner, position, size = round_up(job.width, LANES)
    for task in range(start, stop):
        outer = task
        inner = next_digit(&outer, job.blocks) * job.width
        position = next_digit(&outer, job.parts) * job.part_terms
        begin(job, &totals, inner, position)
        if job.fold == VARIANCE:
            job.mean.read(totals.means,
                          block_of(&job.kept, <const View**>job.views, MEAN, inner, outer),
                          job.kept.steps[0][<int>MEAN], totals.width)
        fold_part(job, &totals, block_of(&job.kept, <const View**>job.views, SOURCE, inner, outer), position,
                  min(position + job.part_terms, job.reduced.count), <real*>scratch_of(&job.space, thread))
        if job.parts == 1:
            finish(job, &totals, inner, outer)
        else:
            memcpy(partial_totals(job, task), totals.first, size * sizeof(double))
            memcpy(partial_totals(job, task) + size, totals.second, size * sizeof(double))


cdef inline outlined merge_worker(void* arguments, Py_ssize_t start, Py_ssize_t stop,
                                  int _thread) noexcept nogil:
    cdef const ReductionJob* job = <ReductionJob*>arguments
    cdef Totals totals
    cdef idx task, outer, block, part, i, size = round_up(job.width, LANES)
    cdef const double* partial
    for task in range(start, stop):
        outer = task
        block = next_digit(&outer, job.blocks)
        begin(job, &totals, block * job.width, 0)
        for part in range(job.parts):
            partial = partial_totals(job, (outer * job.parts + part) * job.blocks + block)
            if IS_DOUBLE and job.integers:
                for i in range(totals.width):
                    merge_integer(&totals, i, (<const int64_t*>partial)[i], partial[size + i])
            elif job.fold == SUM:
                for i from 0 <= i < totals.width by LANES:
                    add_to(&totals.first[i], load_totals(partial + i))
            elif job.fold == MAX:
                for i from 0 <= i < totals.width by LANES:
                    merge_vector(MAX, &totals, i, LANES, vnarrow(load_totals(partial + i)), vzero(), NULL, 0,
                                 0, 0)
            else:
                for i in range(totals.width):
                    merge_float(&totals, i, partial[i], partial[size + i])
        finish(job, &totals, block * job.width, outer)


cdef inline void size_tiles(ReductionJob* job) noexcept nogil:
    cdef idx results = job.kept.shape[0], terms = job.reduced.shape[0]
    cdef bint is_tall
    if not job.along:
        is_tall = terms >= 8 * LEAST_ROWS and not job.buffered
        job.width = min(results, <idx>MOST_RESULTS if is_tall else <idx>WIDEST)
        job.tile_terms = min(terms, clamp(TILE // job.width, 16, MOST_TILE_ROWS))
        if terms <= MOST_TILE_ROWS and not job.buffered:
            job.tile_terms = terms
    elif job.reduced.steps[0][<int>SOURCE] == 1 or results >= LANES:
        job.tile_terms = min(terms, 256 * LANES)
        job.width = min(results, TILE // job.tile_terms, WIDEST)
    else:
        job.width, job.tile_terms = results, min(terms, 256 * LANES, rounded_down(TILE // results, 4 * LANES))


cdef inline outlined bind_reduction(const Call* call, Job* base) noexcept nogil:
    cdef ReductionJob* job = <ReductionJob*>base.arguments
    cdef ReduceCall given = read_reduce_call(call)
    job.views[<int>RESULT], job.views[<int>SOURCE] = given.out, given.source
    job.views[<int>MEAN] = given.means
    job.fold, job.negates, job.integers = <Fold>given.fold, given.negates, given.integer_lanes
    cdef int arrays = 3 if job.fold == VARIANCE else 2
    choose_axes(&job.reduced, job.views, arrays, given.axis_mask)
    choose_axes(&job.kept, job.views, arrays, ~given.axis_mask)
    job.divisor = max(job.reduced.count - given.ddof, 0.0) if given.averages else 1.0
    job.result = format_of_view(given.out, job.integers)
    job.source = format_of_view(given.source, job.integers)
    if job.fold == VARIANCE:
        job.mean = format_of_view(given.means, False)
    job.along = vectorizes_along(&job.kept, &job.reduced, LANES)
    cdef const Axes* inner = &job.reduced if job.along else &job.kept
    cdef bint is_dense = inner.steps[0][<int>SOURCE] == 1
    job.sums_halves = job.fold == SUM and job.along and is_dense and is_half(given.source.type)
    job.buffered = not (job.sums_halves or (job.source.native and is_dense))
    size_tiles(job)
    job.blocks = ceil_div(job.kept.shape[0], job.width)
    cdef idx blocks = job.blocks * (job.kept.count // job.kept.shape[0]), terms = job.reduced.count
    job.parts, job.part_terms = 1, terms
    if blocks < ENOUGH_TASKS and terms * job.width >= 2 * LEAST_PART:
        job.part_terms = round_up(max(terms * blocks // ENOUGH_TASKS, LEAST_PART // job.width,
                                      1 if job.along else <idx>LEAST_ROWS), job.tile_terms)
        job.parts = ceil_div(terms, job.part_terms)
    cdef double cost = 2.0 if job.integers else 1.0 if job.fold == PRODUCT else 0.5
    set_work(base, call, job.kept.count * terms * cost)
    base.thread_bytes = 2 * (TILE + SLACK) * sizeof(real) if job.buffered else 0
    add_phase(base, fold_worker, blocks * job.parts, max(GRAIN // (job.width * job.part_terms), 1))
    if job.parts > 1:
        base.shared_bytes = blocks * job.parts * 2 * round_up(job.width, LANES) * sizeof(double)
        add_phase(base, merge_worker, blocks, 1)
