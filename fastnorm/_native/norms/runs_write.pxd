# The forward pass over whole groups of runs.

from fastnorm._native.common.activation cimport IDENTITY, LEAKY_RELU, Activation, activate, rectify
from fastnorm._native.norms.moments cimport (
    EPILOGUE_PIECE, Affine, Norm, affine_terms, apply, channel_terms, divide_exactly, run_epilogue,
    splat_terms)
from fastnorm._native.norms.runs cimport (
    ITEM, LONG_GROUP, RunGroup, RunItem, Runs, item_at, lanes_to_align, measure, source_of, start_group)
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.pairs cimport vget_pair, vput_pair
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, LINE_ELEMS, elem, idx, prefetch_far, real, vec, vfma, vget, vload_some, vput, vwrite)

cdef enum:
    GROUP_BATCH = 8


cdef inline outlined add_items(const RunGroup* group, idx start, idx stop) noexcept nogil:
    cdef const Norm* norm = &group.job.norm
    cdef RunItem item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        add_run(norm.total + item.offset, norm.x + item.offset, norm.residual + item.offset, item.length)


cdef inline void add_run(elem* total, const elem* x, const elem* residual, idx length) noexcept nogil:
    cdef idx at
    for at from 0 <= at < length by LANES:
        vput(total + at, vget(x + at, length - at) + vget(residual + at, length - at), length - at)


cdef inline vec row_value(const Affine* affine, const elem* x, const real* weight, const real* bias, idx at,
                          idx count) noexcept nogil:
    cdef vec value = apply(vget(x + at, count), affine)
    if weight and bias:
        return vfma(value, vload_some(weight + at, count), vload_some(bias + at, count))
    if weight:
        return value * vload_some(weight + at, count)
    return value + vload_some(bias + at, count) if bias else value


cdef inline void write_row(Affine affine, const elem* x, const real* weight, const real* bias, elem* out,
                           idx length, const elem* next, bint stream) noexcept nogil:
    cdef idx at = 0, _i
    while at + LINE_ELEMS <= length:
        # Fetching the next group now keeps the memory busy in both directions.
        prefetch_far(next + at)
        for _i in range(LINE_ELEMS // LANES):
            vwrite(out + at, row_value(&affine, x, weight, bias, at, LANES), LANES, stream)
            at += LANES
    while at < length:
        vwrite(out + at, row_value(&affine, x, weight, bias, at, length - at), length - at, stream)
        at += LANES


cdef inline outlined write_row_items(const RunGroup* group, idx start, idx stop) noexcept nogil:
    cdef const Runs* job = group.job
    cdef const Norm* norm = &job.norm
    cdef Affine affine = splat_terms(affine_terms(&group.moments, 1, 0))
    cdef idx first = start * ITEM, length = min(stop * ITEM, job.length) - first
    cdef const elem* x = source_of(norm) + group.offset + first
    cdef const elem* next = norm.x + group.offset + first + min(batch_of(job) * job.length, LONG_GROUP)
    cdef const real* weight = norm.weight + first if norm.weight else NULL
    cdef const real* bias = norm.bias + first if norm.bias else NULL
    cdef elem* out = norm.out + group.offset + first
    if norm.stream:
        write_row(affine, x, weight, bias, out, length, next, True)
    else:
        write_row(affine, x, weight, bias, out, length, next, False)


cdef inline vec plane_value(vec x, const Affine* affine, bint divides) noexcept nogil:
    return divide_exactly(x, affine) if divides else apply(x, affine)


cdef inline void write_rest(const Affine* affine, const elem* x, elem* out, idx at, idx stop,
                            Activation activation, bint divides, bint stream) noexcept nogil:
    cdef vec value
    while at < stop:
        value = plane_value(vget(x + at, stop - at), affine, divides)
        vwrite(out + at, activate(value, activation), stop - at, stream)
        at += LANES


cdef inline idx write_lines(const Affine* affine, const elem* x, elem* out, idx at, idx length, idx ahead,
                            Activation activation, bint divides, bint stream) noexcept nogil:
    """Returns where it stopped."""
    cdef vec pair[2]
    cdef vec value
    cdef idx _i
    while at + LINE_ELEMS <= length:
        prefetch_far(x + at + ahead)
        if IS_HALF and not stream:
            for _i in range(LINE_ELEMS // (2 * LANES)):
                vget_pair(x + at, pair)
                vput_pair(out + at, rectify(plane_value(pair[0], affine, divides), activation),
                          rectify(plane_value(pair[1], affine, divides), activation))
                at += 2 * LANES
            continue
        for _i in range(LINE_ELEMS // LANES):
            value = plane_value(vget(x + at, LANES), affine, divides)
            vwrite(out + at, rectify(value, activation), LANES, stream)
            at += LANES
    return at


cdef inline void write_plane(Affine affine, const elem* x, elem* out, idx length, idx ahead,
                             Activation activation, bint divides, bint stream) noexcept nogil:
    cdef idx at = 0
    if activation.kind <= LEAKY_RELU:
        at = lanes_to_align(out, length)
        write_rest(&affine, x, out, 0, at, activation, divides, False)
        if activation.kind == IDENTITY and not stream:
            at = write_lines(&affine, x, out, at, length, ahead, Activation(IDENTITY, 0), divides, False)
        else:
            at = write_lines(&affine, x, out, at, length, ahead, activation, divides, stream)
    write_rest(&affine, x, out, at, length, activation, divides, stream)


cdef inline outlined write_plane_items(const RunGroup* group, idx start, idx stop) noexcept nogil:
    cdef const Norm* norm = &group.job.norm
    cdef Affine affine
    cdef RunItem item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        affine = splat_terms(channel_terms(&group.moments, norm, item.weight))
        if norm.divides:
            write_plane(affine, norm.x + item.offset, norm.out + item.offset, item.length, group.job.ahead,
                        norm.activation, True, norm.stream)
        else:
            write_plane(affine, norm.x + item.offset, norm.out + item.offset, item.length, group.job.ahead,
                        norm.activation, False, norm.stream)


cdef inline idx batch_of(const Runs* job) noexcept nogil:
    """Short groups are measured several at a time, so that their square roots overlap."""
    cdef idx size = job.pieces * job.length
    return GROUP_BATCH if size <= 256 else 2 if size <= 2048 and job.items == 1 else 1


cdef inline void write_items(RunGroup* group, idx start, idx stop) noexcept nogil:
    if group.job.along_row:
        write_row_items(group, start, stop)
    else:
        write_plane_items(group, start, stop)


cdef inline outlined write_with_epilogue(RunGroup* group, idx start, idx stop) noexcept nogil:
    """A norm with an epilogue has its items one after another in memory."""
    cdef idx step = max(EPILOGUE_PIECE // group.job.length, 1), first, end, offset
    cdef RunItem last
    for first from start <= first < stop by step:
        end = min(first + step, stop)
        write_items(group, first, end)
        offset, last = item_at(group, first).offset, item_at(group, end - 1)
        run_epilogue(&group.job.norm, offset, last.offset + last.length - offset)


cdef inline bint runs_epilogue_by_item(const Runs* job) noexcept nogil:
    return job.norm.epilogue != NULL and job.pieces * job.length > EPILOGUE_PIECE


cdef inline outlined forward_groups(const Runs* job, idx start, idx stop, int thread) noexcept nogil:
    cdef RunGroup groups[GROUP_BATCH]
    cdef idx batch = batch_of(job), first, count, i
    for first from start <= first < stop by batch:
        count = min(batch, stop - first)
        for i in range(count):
            start_group(&groups[i], job, first + i, thread)
            if job.norm.residual:
                add_items(&groups[i], 0, job.items)
            measure(&groups[i])
        for i in range(count):
            if runs_epilogue_by_item(job):
                write_with_epilogue(&groups[i], 0, job.items)
            else:
                write_items(&groups[i], 0, job.items)
