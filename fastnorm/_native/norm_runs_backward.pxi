# The gradients of the norms in norm_runs.pxi.
#
# The weights' gradients are sums over groups. A slab is a fixed range of groups with sums of its
# own, so that threads never share one and the order never changes.

cdef enum:
    # Rows summed in scratch before they join their slab's sums.
    ROW_BATCH = 32


cdef void correlate_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Group* group = <Group*>context
    cdef const Norm* norm = &group.job.norm
    cdef Affine map = splat_terms(affine_terms(&group.moments, 1, 0))
    cdef Item item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        group.item_sums[i] = sum_run(
            map, norm.x + item.offset, norm.grad + item.offset,
            norm.weight + item.weight if group.job.along_row and norm.weight else NULL, item.length,
            next_item(group.job), True)


cdef inline void write_gradient(const Group* group, Item item, bint along_row) noexcept nogil:
    cdef const Norm* norm = &group.job.norm
    cdef Affine map = splat_terms(affine_terms(&group.moments, 1, 0))
    cdef vec mean = vsplat(group.means.first), mean_product = vsplat(group.means.second)
    cdef vec rstd = vsplat(group.moments.rstd * group.moments.scale)
    cdef vec weight = vsplat(1 if along_row else weight_of(norm, item.weight)), dy, normalized
    cdef const real* weights = norm.weight + item.weight if along_row and norm.weight else NULL
    cdef real* dweight = group.row_sums + item.weight if along_row else NULL
    cdef real* dbias = dweight + group.job.length if along_row else NULL
    cdef const elem* x = norm.x + item.offset
    cdef const elem* grad = norm.grad + item.offset
    cdef elem* out = norm.out + item.offset
    cdef idx at, count, ahead = min(group.job.length, ITEM) if along_row else 16 * LINE_ELEMS
    cdef bint stream = norm.stream, frozen = not along_row and norm.frozen
    for at from 0 <= at < item.length by LANES:
        count = item.length - at
        prefetch_far(x + at + ahead)
        prefetch_far(grad + at + ahead)
        dy = vget(grad + at, count)
        normalized = vzero() if frozen else apply(vget(x + at, count), &map)
        if along_row:
            add_to(dweight + at, dy * normalized, count)
            add_to(dbias + at, dy, count)
            if weights:
                weight = vload_some(weights + at, count)
        vwrite(out + at, input_gradient(dy * weight, normalized, mean, mean_product, rstd), count, stream)


cdef void write_gradient_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Group* group = <Group*>context
    cdef idx i
    for i in range(start, stop):
        if group.job.along_row:
            write_gradient(group, item_at(group, i), True)
        else:
            write_gradient(group, item_at(group, i), False)
    if group.job.norm.stream and group.job.inner_team > 1:
        stream_fence()


cdef Sums weigh_channels(const Group* group, idx index) noexcept nogil:
    """Record each channel's sums as its weight's gradients, and return the group's weighted sums."""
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


cdef inline Sums gradient_means(Sums sums, double count, const Norm* norm) noexcept nogil:
    if norm.frozen:
        return Sums(0, 0)
    return Sums(sums.first / count if norm.centred else 0, sums.second / count)


cdef void backward_group(const Runs* job, idx index, real* row_sums, int thread) noexcept nogil:
    cdef Group group
    cdef Sums sums
    start_group(&group, job, index, thread)
    measure(&group)
    each_item(correlate_items, &group)
    sums = pairwise_sum(group.item_sums, job.items) if job.along_row else weigh_channels(&group, index)
    group.means = gradient_means(sums, job.pieces * job.length, &job.norm)
    group.row_sums = row_sums
    each_item(write_gradient_items, &group)


cdef void backward_rows(const Runs* job, idx start, idx stop, real* sums, int thread) noexcept nogil:
    cdef idx row
    if has_short_rows(job):
        for row from start <= row < stop by LANES:
            backward_short_rows(job, row, min(LANES, stop - row), sums, thread)
    else:
        for row in range(start, stop):
            backward_group(job, row, sums, thread)


cdef void merge_slabs(real* sums, idx slabs, idx size) noexcept nogil:
    """Put their sum in the first."""
    cdef wide total
    cdef idx at, slab
    cdef real merged[LANES]
    for at from 0 <= at < size by LANES:
        total = vwiden(vload_some(sums + at, size - at))
        for slab in range(1, slabs):
            total = total + vwiden(vload_some(sums + slab * size + at, size - at))
        vstore(merged, vnarrow(total))
        memcpy(sums + at, merged, min(size - at, LANES) * sizeof(real))


cdef void backward_row_slab(const Runs* job, idx slab, int thread) noexcept nogil:
    cdef idx start = slab * job.slab_groups, stop = min(start + job.slab_groups, job.groups)
    cdef idx size = 2 * job.length, first, at
    cdef real* slab_sums = job.norm.slab_sums + slab * size
    cdef real* batch_sums = <real*>(<Sums*>scratch_of(&job.space, thread) + round_up(job.items, 4))
    backward_rows(job, start, min(start + ROW_BATCH, stop), slab_sums, thread)
    for first from start + ROW_BATCH <= first < stop by ROW_BATCH:
        fill(batch_sums, size, vzero())
        backward_rows(job, first, min(first + ROW_BATCH, stop), batch_sums, thread)
        for at from 0 <= at < size by LANES:
            add_to(slab_sums + at, vload(batch_sums + at), size - at)


cdef void backward_slabs(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef idx slab
    for slab in range(start, stop):
        if job.along_row:
            backward_row_slab(job, slab, thread)
        else:
            backward_group(job, slab, NULL, thread)
    if job.norm.stream:
        stream_fence()


cdef void differentiate_runs(Runs* job, idx slabs) except *:
    cdef idx extra_bytes = 0
    if not job.along_row:
        share_out_runs(job, backward_slabs, job.groups, 0)
        return
    job.slab_groups = ceil_div(job.groups, slabs)
    if job.slab_groups > ROW_BATCH:
        extra_bytes = 2 * job.length * sizeof(real) + 2 * CACHE_LINE
    share_out_runs(job, backward_slabs, ceil_div(job.groups, job.slab_groups), extra_bytes)
