# Norms whose groups are made of contiguous runs: rows, and the planes of channels-first arrays.
#
# A group is `pieces` runs of `length` elements. Long runs are cut into items, whose sums are
# merged in a fixed order, so it makes no difference which thread takes an item.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.norms.moments cimport (
    SAMPLES, Affine, Moments, Norm, Sums, apply, centre, finalize, given_moments, report, unmeasured)
from fastnorm._native.runtime._team cimport run
from fastnorm._native.runtime.job cimport GRAIN, Scratch, Worker, outlined, scratch_of
from fastnorm._native.simd.vector cimport (
    LANES, LINE_ELEMS, elem, get, idx, prefetch_far, real, vec, vfma, vget, vkeep, vload_some, vsplat, vsum,
    vzero)

cdef enum:
    # Each lane adds 16 terms before the sum moves to a double.
    TILE = 64 * LANES
    ITEM = 8192
    # A second pass over more elements than this is costly.
    LONG_GROUP = 16384
    # Elements that the memory delivers while one is awaited.
    PREFETCH_DISTANCE = 512

cdef struct Runs:
    Scratch space
    Norm norm
    idx groups, pieces, length, group_step, piece_step
    # The weights run along a row, or else a piece has the one weight at
    # (group % period) * piece_channels + piece * (piece_channels > 1).
    bint along_row
    idx period, piece_channels
    idx cuts, items, slab_groups
    idx ahead  # from what is being written to the sources that are fetched meanwhile
    int inner_team  # above 1 if one task takes all groups, and shares out the items of each

cdef struct RunGroup:
    const Runs* job
    idx index, offset, channel
    Moments moments
    Sums* item_sums
    # For the backward pass.
    Sums means
    real* row_sums

cdef struct RunItem:
    idx offset, length
    idx weight  # index of its first weight


cdef inline void cut_runs(Runs* job) noexcept nogil:
    job.cuts = 1 if job.length <= ITEM else ceil_div(job.length, ITEM)
    job.items, job.inner_team = job.pieces * job.cuts, 1


cdef inline void* scratch_for(const Runs* job, int thread) noexcept nogil:
    return <void*>job.space.shared if job.inner_team > 1 else scratch_of(&job.space, thread)


cdef inline void start_group(RunGroup* group, const Runs* job, idx index, int thread) noexcept nogil:
    group.job, group.index, group.offset = job, index, index * job.group_step
    group.channel = 0 if job.along_row else index % job.period * job.piece_channels
    group.item_sums = <Sums*>scratch_for(job, thread)


cdef inline RunItem item_at(const RunGroup* group, idx index) noexcept nogil:
    cdef const Runs* job = group.job
    cdef idx piece = index, first = 0
    if job.cuts > 1:
        piece, first = index // job.cuts, index % job.cuts * ITEM
    return RunItem(group.offset + piece * job.piece_step + first, min(ITEM, job.length - first),
                   first if job.along_row else group.channel + (piece if job.piece_channels > 1 else 0))


cdef inline void each_item(Worker worker, RunGroup* group) noexcept nogil:
    cdef const Runs* job = group.job
    if job.inner_team > 1:
        run(worker, group, job.items, GRAIN // job.length, job.inner_team)
    else:
        worker(group, 0, job.items, 0)


cdef inline outlined add_pairwise(Sums* total, const Sums* sums, idx count) noexcept nogil:
    cdef Sums sum = sums[0], upper
    cdef idx i
    if count > 8:
        add_pairwise(&sum, sums, count // 2)
        add_pairwise(&upper, sums + count // 2, count - count // 2)
        total[0] = Sums(sum.first + upper.first, sum.second + upper.second)
        return
    for i in range(1, count):
        sum = Sums(sum.first + sums[i].first, sum.second + sums[i].second)
    total[0] = sum


cdef inline Sums pairwise_sum(const Sums* sums, idx count) noexcept nogil:
    cdef Sums total
    if count == 1:
        return sums[0]
    add_pairwise(&total, sums, count)
    return total


cdef inline void add_terms(vec* first, vec* second, const Affine* affine, const elem* x, const elem* grad,
                           const real* weight, idx at, idx count, bint backward) noexcept nogil:
    cdef vec u, v
    if backward:
        u, v = vget(grad + at, count), vkeep(apply(vget(x + at, count), affine), count)
        if weight:
            u = u * vload_some(weight + at, count)
    else:
        u = v = vkeep(centre(vget(x + at, count), affine), count)
    first[0] = first[0] + u
    second[0] = vfma(u, v, second[0])


cdef inline Sums sum_run(Affine affine, const elem* x, const elem* grad, const real* weight, idx length,
                         idx ahead, bint backward) noexcept nogil:
    """Sums d and d^2 or, backward, grad * weight and that times the normalized x."""
    cdef Sums sums = Sums(0, 0)
    cdef vec first[4]
    cdef vec second[4]
    cdef idx at = 0, stop, i
    while at < length:
        stop = min(at + TILE, length)
        for i in range(4):
            first[i] = second[i] = vzero()
        while at + 4 * LANES <= stop:
            for i in range(4):
                if ahead and i * LANES % LINE_ELEMS == 0:
                    prefetch_far(x + at + i * LANES + ahead)
                    if backward:
                        prefetch_far(grad + at + i * LANES + ahead)
                add_terms(first + i, second + i, &affine, x, grad, weight, at + i * LANES, LANES, backward)
            at += 4 * LANES
        while at < stop:
            add_terms(first, second, &affine, x, grad, weight, at, stop - at, backward)
            at += LANES
        sums.first += vsum((first[0] + first[1]) + (first[2] + first[3]))
        sums.second += vsum((second[0] + second[1]) + (second[2] + second[3]))
    return sums


cdef inline const elem* source_of(const Norm* norm) noexcept nogil:
    return <const elem*>norm.total if norm.residual else norm.x


cdef inline Sums measure_run(const Moments* moments, const elem* x, idx length, idx ahead) noexcept nogil:
    cdef Affine affine = Affine(vsplat(moments.scale), vsplat(-moments.pivot), vzero(), vzero())
    return sum_run(affine, x, NULL, NULL, length, ahead, False)


cdef inline idx next_item(const Runs* job) noexcept nogil:
    """Returns how far ahead to fetch, or 0. The processor cannot foresee a jump to the next piece."""
    return job.piece_step if job.cuts == 1 and job.piece_step > job.length else 0


cdef inline outlined measure_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef RunGroup* group = <RunGroup*>context
    cdef RunItem item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        group.item_sums[i] = measure_run(&group.moments, source_of(&group.job.norm) + item.offset,
                                         item.length, next_item(group.job))


cdef inline outlined sample_pivot(RunGroup* group) noexcept nogil:
    cdef const Runs* job = group.job
    cdef const elem* x = source_of(&job.norm) + group.offset
    cdef idx step = (job.pieces * job.length // SAMPLES - 1) | 1, at = 0, _i
    cdef idx pieces = step // job.length, rest = step % job.length
    cdef double mean = 0
    for _i in range(SAMPLES):
        mean += get(x + at) / <double>SAMPLES
        x, at = x + pieces * job.piece_step, at + rest
        if at >= job.length:
            x, at = x + job.piece_step, at - job.length
    group.moments.pivot = mean


cdef inline void start_moments(RunGroup* group) noexcept nogil:
    group.moments = unmeasured(0)
    if group.job.pieces * group.job.length > LONG_GROUP and group.job.norm.centred:
        sample_pivot(group)


cdef inline void finish_measuring(RunGroup* group) noexcept nogil:
    cdef const Runs* job = group.job
    cdef idx count = job.pieces * job.length
    cdef Sums sums
    while group.moments.passes:
        if job.items == 1:
            sums = measure_run(&group.moments, source_of(&job.norm) + group.offset, count, 0)
        else:
            each_item(measure_items, group)
            sums = pairwise_sum(group.item_sums, job.items)
        finalize(&group.moments, sums, count, &job.norm)


cdef inline void measure(RunGroup* group) noexcept nogil:
    cdef const Norm* norm = &group.job.norm
    if norm.given:
        group.moments = given_moments(norm, group.channel)
    else:
        start_moments(group)
        finish_measuring(group)
        report(&group.moments, norm, group.index)


cdef inline idx lanes_to_align(const elem* out, idx length) noexcept nogil:
    """Returns how many elements of a long run go first, so that no later vector straddles two lines."""
    return -(<size_t>out // sizeof(elem)) % LANES if length >= 16 * LANES else 0
