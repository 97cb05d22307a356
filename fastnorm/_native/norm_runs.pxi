# Norms whose groups are made of contiguous runs: rows, and the planes of channels-first arrays.
#
# A group is `pieces` runs of `length` elements. Long runs are cut into items, whose sums are
# merged in a fixed order, so it makes no difference which thread takes an item.

cdef enum:
    # Each lane adds 16 terms before the sum moves to a double.
    TILE = 64 * LANES
    ITEM = 16384
    GROUP_BATCH = 8

cdef struct Runs:
    Norm norm
    idx groups, pieces, length, group_step, piece_step
    # The weights run along a row, or else a piece has the one weight at
    # (group % period) * piece_channels + piece * (piece_channels > 1).
    bint along_row
    idx period, piece_channels
    idx cuts, items, slab_groups
    int inner_team
    Scratch space

cdef struct Group:
    const Runs* job
    idx index, offset, channel
    Moments moments
    Sums* item_sums
    # For the backward pass.
    Sums means
    real* row_sums

cdef struct Item:
    idx offset, length
    idx weight  # index of its first weight


cdef inline void start_group(Group* group, const Runs* job, idx index, int thread) noexcept nogil:
    group.job, group.index, group.offset = job, index, index * job.group_step
    group.channel = 0 if job.along_row else index % job.period * job.piece_channels
    group.item_sums = <Sums*>scratch_of(&job.space, thread)


cdef inline Item item_at(const Group* group, idx index) noexcept nogil:
    cdef const Runs* job = group.job
    cdef idx piece = index, first = 0
    if job.cuts > 1:
        piece, first = index // job.cuts, index % job.cuts * ITEM
    return Item(group.offset + piece * job.piece_step + first, min(ITEM, job.length - first),
                first if job.along_row else group.channel + (piece if job.piece_channels > 1 else 0))


cdef inline void each_item(Worker worker, Group* group) noexcept nogil:
    cdef const Runs* job = group.job
    if job.inner_team > 1:
        run(worker, group, job.items, GRAIN // job.length, job.inner_team)
    else:
        worker(group, 0, job.items, 0)


cdef Sums pairwise_sum(const Sums* sums, idx count) noexcept nogil:
    cdef Sums total = sums[0], other
    cdef idx i
    if count > 8:
        total, other = pairwise_sum(sums, count // 2), pairwise_sum(sums + count // 2, count - count // 2)
        return Sums(total.first + other.first, total.second + other.second)
    for i in range(1, count):
        total = Sums(total.first + sums[i].first, total.second + sums[i].second)
    return total


cdef inline void add_terms(vec* first, vec* second, const Affine* map, const elem* x, const elem* grad,
                           const real* weight, idx at, idx count, bint backward) noexcept nogil:
    cdef vec u, v
    if backward:
        u, v = vget(grad + at, count), vkeep(apply(vget(x + at, count), map), count)
        if weight:
            u = u * vload_some(weight + at, count)
    else:
        u = v = vkeep(centre(vget(x + at, count), map), count)
    first[0] = first[0] + u
    second[0] = vfma(u, v, second[0])


cdef inline Sums sum_run(Affine map, const elem* x, const elem* grad, const real* weight, idx length,
                         idx ahead, bint backward) noexcept nogil:
    """Forward: the sums of d and d^2. Backward: of grad * weight, and of that times the normalized x."""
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
                add_terms(first + i, second + i, &map, x, grad, weight, at + i * LANES, LANES, backward)
            at += 4 * LANES
        while at < stop:
            add_terms(first, second, &map, x, grad, weight, at, stop - at, backward)
            at += LANES
        sums.first += vsum((first[0] + first[1]) + (first[2] + first[3]))
        sums.second += vsum((second[0] + second[1]) + (second[2] + second[3]))
    return sums


cdef inline const elem* source_of(const Norm* norm) noexcept nogil:
    return <const elem*>norm.total if norm.residual else norm.x


cdef inline Sums measure_run(const Moments* m, const elem* x, idx length, idx ahead) noexcept nogil:
    cdef Affine map = Affine(vsplat(m.scale), vsplat(-m.pivot), vzero(), vzero())
    return sum_run(map, x, NULL, NULL, length, ahead, False)


cdef inline idx next_item(const Runs* job) noexcept nogil:
    """How far ahead to fetch, or 0. The processor cannot foresee a jump to the next piece."""
    return job.piece_step if job.cuts == 1 and job.piece_step > job.length else 0


cdef void measure_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Group* group = <Group*>context
    cdef Item item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        group.item_sums[i] = measure_run(&group.moments, source_of(&group.job.norm) + item.offset,
                                         item.length, next_item(group.job))


cdef real sampled_mean(const Group* group) noexcept nogil:
    cdef const Runs* job = group.job
    cdef const elem* x = source_of(&job.norm) + group.offset
    cdef idx count = job.pieces * job.length, i, at
    cdef double mean = 0
    for i in range(SAMPLES):
        at = i * ((count // SAMPLES - 1) | 1) % count
        mean += get(x + at // job.length * job.piece_step + at % job.length) / <double>SAMPLES
    return mean


cdef inline void measure(Group* group) noexcept nogil:
    cdef const Runs* job = group.job
    cdef const Norm* norm = &job.norm
    cdef idx count = job.pieces * job.length
    cdef Sums sums
    if norm.given:
        group.moments = given_moments(norm, group.channel)
        return
    group.moments = unmeasured(sampled_mean(group) if count > ITEM and norm.centred else 0)
    while True:
        if job.items == 1:
            sums = measure_run(&group.moments, source_of(norm) + group.offset, count, 0)
        else:
            each_item(measure_items, group)
            sums = pairwise_sum(group.item_sums, job.items)
        if settle(&group.moments, sums, count, norm):
            break
    report(&group.moments, norm, group.index)


cdef void add_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Group* group = <Group*>context
    cdef const Norm* norm = &group.job.norm
    cdef Item item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        add_run(norm.total + item.offset, norm.x + item.offset, norm.residual + item.offset, item.length)


cdef inline void add_run(elem* total, const elem* x, const elem* other, idx length) noexcept nogil:
    cdef idx at
    for at from 0 <= at < length by LANES:
        vput(total + at, vget(x + at, length - at) + vget(other + at, length - at), length - at)


cdef inline vec row_value(const Affine* map, const elem* x, const real* weight, const real* bias, idx at,
                          idx count) noexcept nogil:
    cdef vec value = apply(vget(x + at, count), map)
    if weight and bias:
        return vfma(value, vload_some(weight + at, count), vload_some(bias + at, count))
    if weight:
        return value * vload_some(weight + at, count)
    return value + vload_some(bias + at, count) if bias else value


cdef inline void write_row(Affine map, const elem* x, const real* weight, const real* bias, elem* out,
                           idx length, const elem* next, bint stream) noexcept nogil:
    cdef idx at = 0, i
    while at + LINE_ELEMS <= length:
        # Fetching the next group now keeps the memory busy in both directions.
        prefetch_far(next + at)
        for i in range(LINE_ELEMS // LANES):
            vwrite(out + at, row_value(&map, x, weight, bias, at, LANES), LANES, stream)
            at += LANES
    while at < length:
        vwrite(out + at, row_value(&map, x, weight, bias, at, length - at), length - at, stream)
        at += LANES


cdef void write_row_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Group* group = <Group*>context
    cdef const Runs* job = group.job
    cdef const Norm* norm = &job.norm
    cdef Affine map = splat_terms(affine_terms(&group.moments, 1, 0))
    cdef idx first = start * ITEM, length = min(stop * ITEM, job.length) - first
    cdef const elem* x = source_of(norm) + group.offset + first
    cdef const elem* next = norm.x + group.offset + first + min(batch_of(job) * job.length, ITEM)
    cdef const real* weight = norm.weight + first if norm.weight else NULL
    cdef const real* bias = norm.bias + first if norm.bias else NULL
    cdef elem* out = norm.out + group.offset + first
    if norm.stream:
        write_row(map, x, weight, bias, out, length, next, True)
        if job.inner_team > 1:
            stream_fence()
    else:
        write_row(map, x, weight, bias, out, length, next, False)


cdef inline void write_plane(Affine map, const elem* x, elem* out, idx length, Activation activation,
                             bint divides, bint stream) noexcept nogil:
    cdef idx at = 0, i
    cdef vec value
    if activation.kind <= LEAKY_RELU:
        while at + LINE_ELEMS <= length:
            prefetch(x + at + 16 * LINE_ELEMS)
            for i in range(LINE_ELEMS // LANES):
                value = vget(x + at, LANES)
                value = divide_exactly(value, &map) if divides else apply(value, &map)
                vwrite(out + at, rectify(value, activation), LANES, stream)
                at += LANES
    while at < length:
        value = vget(x + at, length - at)
        value = divide_exactly(value, &map) if divides else apply(value, &map)
        vwrite(out + at, activate(value, activation), length - at, stream)
        at += LANES


cdef void write_plane_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Group* group = <Group*>context
    cdef const Norm* norm = &group.job.norm
    cdef Affine map
    cdef Item item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        map = splat_terms(channel_terms(&group.moments, norm, item.weight))
        if norm.divides:
            write_plane(map, norm.x + item.offset, norm.out + item.offset, item.length, norm.activation,
                        True, norm.stream)
        else:
            write_plane(map, norm.x + item.offset, norm.out + item.offset, item.length, norm.activation,
                        False, norm.stream)
    if norm.stream and group.job.inner_team > 1:
        stream_fence()


cdef inline idx batch_of(const Runs* job) noexcept nogil:
    """Short groups are measured several at a time, so that their square roots overlap."""
    return GROUP_BATCH if job.pieces * job.length <= 256 else 1


cdef void forward_groups(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef Group groups[GROUP_BATCH]
    cdef idx batch = batch_of(job), first, count, i
    for first from start <= first < stop by batch:
        count = min(batch, stop - first)
        for i in range(count):
            start_group(&groups[i], job, first + i, thread)
            if job.norm.residual:
                each_item(add_items, &groups[i])
            measure(&groups[i])
        for i in range(count):
            each_item(write_row_items if job.along_row else write_plane_items, &groups[i])
    if job.norm.stream:
        stream_fence()


cdef void share_out_runs(Runs* job, Worker worker, idx units, idx extra_bytes) except *:
    """Run a worker over `units` groups or slabs, with the threads either across or inside them."""
    cdef idx elements = job.groups * job.pieces * job.length
    cdef int team = team_for(elements * (2 if job.norm.grad or job.norm.activation.kind > LEAKY_RELU else 1))
    job.cuts = ceil_div(job.length, ITEM)
    job.items = job.pieces * job.cuts
    job.inner_team = team_inside(units, job.items if elements // job.groups > 2 * ITEM else 1, team)
    if job.inner_team > 1:
        team = 1
    job.norm.stream = job.norm.out != job.norm.x and worth_streaming(job.norm.out, elements, job.length)
    job.space = Scratch(NULL, 0)
    if job.items > 1 or job.norm.grad:
        _memory = reserve(&job.space, job.items * sizeof(Sums) + extra_bytes, team)
    with nogil:
        run(worker, job, units, GRAIN * units // elements, team)
