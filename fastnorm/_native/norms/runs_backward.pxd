# The gradients of the norms in runs.pxd.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.sharing cimport shares_evenly
from fastnorm._native.norms.correlation cimport correlate, weights_along
from fastnorm._native.norms.gradients cimport add_to, gradient_means, input_gradient
from fastnorm._native.norms.moments cimport Affine, Norm, Sums, affine_terms, apply, splat_terms, weight_of
from fastnorm._native.norms.runs cimport (
    LONG_GROUP, PREFETCH_DISTANCE, RunGroup, RunItem, Runs, each_item, item_at, lanes_to_align, pairwise_sum,
    scratch_for, start_group)
from fastnorm._native.norms.short_rows cimport RowMoments, has_short_rows, measure_short_rows
from fastnorm._native.norms.short_rows_backward cimport backward_short_rows
from fastnorm._native.runtime.job cimport GRAIN, Job, add_phase, outlined
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, LINE_ELEMS, elem, idx, prefetch_far, real, stream_fence, vec, vget, vload, vload_some,
    vsplat, vwrite, vzero)

cdef enum:
    # Rows summed in scratch before they join their slab's sums.
    ROW_BATCH = 32

# What the gradient of one run is made from.
cdef struct RunGradient:
    Affine affine
    vec mean, mean_product, rstd, weight
    const elem* x
    const elem* grad
    elem* out
    # These are set if the weights run along the row. `weights` may be null.
    const real* weights
    real* dweight
    real* dbias


cdef inline void write_vector(const RunGradient* run, idx at, idx count, bint along_row, bint frozen,
                              bint stream) noexcept nogil:
    cdef vec dy = vget(run.grad + at, count), weight = run.weight
    cdef vec normalized = vzero() if frozen else apply(vget(run.x + at, count), &run.affine)
    if along_row:
        add_to(run.dweight + at, dy * normalized, count)
        add_to(run.dbias + at, dy, count)
        if run.weights:
            weight = vload_some(run.weights + at, count)
    vwrite(run.out + at, input_gradient(dy * weight, normalized, run.mean, run.mean_product, run.rstd), count,
           stream)


cdef inline void write_gradient(const RunGroup* group, RunItem item, bint along_row,
                                bint stream) noexcept nogil:
    cdef const Norm* norm = &group.job.norm
    cdef RunGradient run
    run.affine = splat_terms(affine_terms(&group.moments, 1, 0))
    run.mean, run.mean_product = vsplat(group.means.first), vsplat(group.means.second)
    run.rstd = vsplat(group.moments.rstd * group.moments.scale)
    run.weight, run.weights = vsplat(1 if along_row else weight_of(norm, item.weight)), NULL
    run.x, run.grad, run.out = norm.x + item.offset, norm.grad + item.offset, norm.out + item.offset
    if along_row:
        run.weights, run.dweight = weights_along(group.job, item), group.row_sums + item.weight
        run.dbias = run.dweight + group.job.length
    cdef idx at = 0 if along_row else lanes_to_align(run.out, item.length), ahead = group.job.ahead, _i
    cdef bint frozen = not along_row and norm.frozen
    if at:
        write_vector(&run, 0, at, along_row, frozen, False)
    while at + LINE_ELEMS <= item.length:
        prefetch_far(run.x + at + ahead)
        prefetch_far(run.grad + at + ahead)
        for _i in range(LINE_ELEMS // LANES):
            write_vector(&run, at, LANES, along_row, frozen, stream)
            at += LANES
    while at < item.length:
        write_vector(&run, at, item.length - at, along_row, frozen, stream)
        at += LANES


cdef inline outlined write_gradient_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const RunGroup* group = <RunGroup*>context
    cdef idx i
    for i in range(start, stop):
        if not group.job.along_row:
            write_gradient(group, item_at(group, i), False, group.job.norm.stream)
        elif group.job.norm.stream:
            write_gradient(group, item_at(group, i), True, True)
        else:
            write_gradient(group, item_at(group, i), True, False)
    if group.job.norm.stream and group.job.inner_team > 1:
        stream_fence()


cdef inline Sums weighted_channel_sums(const RunGroup* group, idx index) noexcept nogil:
    """Records each channel's sums as its weight's gradients, and returns the group's weighted sums."""
    cdef const Runs* job = group.job
    cdef idx channels = job.period * job.piece_channels, items = job.items // job.piece_channels, i, channel
    cdef real* dweight = job.norm.slab_sums + index // job.period * 2 * channels
    cdef Sums total = Sums(0, 0), sums
    for i in range(job.piece_channels):
        channel, sums = group.channel + i, pairwise_sum(group.item_sums + i * items, items)
        dweight[channel], dweight[channels + channel] = sums.second, sums.first
        total.first += sums.first * weight_of(&job.norm, channel)
        total.second += sums.second * weight_of(&job.norm, channel)
    return total


cdef inline outlined backward_group(const Runs* job, idx index, real* row_sums, int thread) noexcept nogil:
    cdef RunGroup group
    cdef Sums sums
    start_group(&group, job, index, thread)
    correlate(&group)
    sums = pairwise_sum(group.item_sums, job.items) if job.along_row else weighted_channel_sums(&group, index)
    group.means = gradient_means(sums, job.pieces * job.length, &job.norm)
    group.row_sums = row_sums
    each_item(write_gradient_items, &group)


cdef inline outlined backward_rows(const Runs* job, idx start, idx stop, real* sums,
                                   int thread) noexcept nogil:
    cdef RowMoments moments
    cdef idx row, i
    if has_short_rows(job):
        for row from start <= row < stop by LANES:
            measure_short_rows(&moments, job, row, min(LANES, stop - row))
            backward_short_rows(job, &moments, row, min(LANES, stop - row), sums)
            for i in range(min(LANES, stop - row)):
                if moments.rstd[i] == 0:
                    backward_group(job, row + i, sums, thread)
    else:
        for row in range(start, stop):
            backward_group(job, row, sums, thread)


cdef inline outlined backward_row_slab(const Runs* job, idx slab, int thread) noexcept nogil:
    cdef idx start = slab * job.slab_groups, stop = min(start + job.slab_groups, job.groups)
    cdef idx size = 2 * job.length, first, at
    cdef real* slab_sums = job.norm.slab_sums + slab * size
    cdef real* batch_sums = <real*>(<Sums*>scratch_for(job, thread) + round_up(2 * job.items, 4))
    backward_rows(job, start, min(start + ROW_BATCH, stop), slab_sums, thread)
    for first from start + ROW_BATCH <= first < stop by ROW_BATCH:
        fill(batch_sums, size, vzero())
        backward_rows(job, first, min(first + ROW_BATCH, stop), batch_sums, thread)
        for at from 0 <= at < size by LANES:
            add_to(slab_sums + at, vload(batch_sums + at), size - at)


cdef inline outlined backward_slabs(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef idx slab
    for slab in range(start, stop):
        if job.along_row:
            backward_row_slab(job, slab, thread)
        else:
            backward_group(job, slab, NULL, thread)
    if job.norm.stream:
        stream_fence()


cdef inline idx slab_count(const Runs* job) noexcept nogil:
    return ceil_div(job.groups, job.slab_groups)


cdef inline outlined backward_all_slabs(void* context, idx _start, idx _stop, int thread) noexcept nogil:
    backward_slabs(context, 0, slab_count(<Runs*>context), thread)


cdef inline void bind_backward_runs(Job* job) noexcept nogil:
    cdef Runs* runs = <Runs*>job.arguments
    cdef idx size = runs.pieces * runs.length, scratch = 2 * runs.items * sizeof(Sums)
    runs.slab_groups = ceil_div(runs.groups, runs.norm.slabs) if runs.along_row else 1
    if runs.slab_groups > ROW_BATCH:
        scratch += 2 * runs.length * sizeof(real) + 2 * CACHE_LINE
    cdef idx slabs = slab_count(runs)
    if size > 2 * LONG_GROUP and runs.items > slabs and not shares_evenly(slabs, job.team):
        runs.ahead = PREFETCH_DISTANCE
        runs.inner_team, job.inner_tasks, job.shared_bytes = job.team, runs.items, scratch
        add_phase(job, backward_all_slabs, 1, 1)
    else:
        job.thread_bytes = scratch
        add_phase(job, backward_slabs, slabs, GRAIN // (size * runs.slab_groups))
