# The gradients of the norms in columns.pxd. Here a slab is a fixed range of strips.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.sharing cimport shares_evenly
from fastnorm._native.norms.columns cimport (
    MEAN, MEAN_PRODUCT, RSTD, WEIGHT, ColumnStrip, Columns, RowBand, bands_of, channel_of, each_part,
    measure_strip, place_strip, set_normalizing_terms, set_terms, strip_bytes, sum_strip, sums_of, terms_at)
from fastnorm._native.norms.gradients cimport gradient_means, input_gradient
from fastnorm._native.norms.moments cimport Affine, Norm, Sums, apply, weight_of
from fastnorm._native.runtime.job cimport GRAIN, Job, add_phase, outlined, scratch_of
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, stream_fence, vec, vfma, vget, vkeep, vload, vsplat, vsum, vwrite, vzero)


cdef inline void write_gradient_band(const ColumnStrip* strip, RowBand band,
                                     bint weight_per_row) noexcept nogil:
    cdef Norm norm = strip.job.norm
    cdef const real* tables = strip.tables
    cdef idx pitch = strip.job.pitch, row, c, at, count
    cdef vec weight, dy, normalized, dweight, dbias
    cdef Affine affine
    for row in range(band.rows):
        at = band.offset + row * band.step
        dweight = dbias = vzero()
        weight = vsplat(weight_of(&norm, band.first_row + row) if weight_per_row else 1)
        for c from 0 <= c < band.width by LANES:
            count, affine = band.width - c, terms_at(tables + c, pitch)
            dy = vget(norm.grad + at + c, count)
            normalized = vzero() if norm.frozen else apply(vget(norm.x + at + c, count), &affine)
            if weight_per_row:
                dweight, dbias = vfma(dy, vkeep(normalized, count), dweight), dbias + dy
            else:
                weight = vload(tables + WEIGHT * pitch + c)
            vwrite(norm.out + at + c,
                   input_gradient(dy * weight, normalized, vload(tables + MEAN * pitch + c),
                                  vload(tables + MEAN_PRODUCT * pitch + c), vload(tables + RSTD * pitch + c)),
                   count, norm.stream)
        if weight_per_row:
            strip.slab_sums[band.first_row + row] += vsum(dweight)
            strip.slab_sums[strip.job.rows + band.first_row + row] += vsum(dbias)


cdef inline outlined write_gradient_parts(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const ColumnStrip* strip = <ColumnStrip*>context
    cdef RowBand bands[2]
    cdef idx part, i
    for part in range(start, stop):
        for i in range(bands_of(strip, part, bands)):
            if strip.job.weight_per_row:
                write_gradient_band(strip, bands[i], True)
            else:
                write_gradient_band(strip, bands[i], False)
    if strip.job.norm.stream:
        stream_fence()


cdef inline Sums weighted_column_sums(const ColumnStrip* strip, idx first) noexcept nogil:
    """Records each channel's sums as its weight's gradients, and returns the group's weighted sums."""
    cdef const Columns* job = strip.job
    cdef idx channels = job.columns // job.repeat, c, channel
    cdef Sums total = Sums(0, 0), sums
    for c from first <= c < first + job.span by job.repeat:
        channel, sums = channel_of(strip, c), sums_of(strip, c, job.repeat)
        strip.slab_sums[channel], strip.slab_sums[channels + channel] = sums.second, sums.first
        total.first += sums.first * weight_of(&job.norm, channel)
        total.second += sums.second * weight_of(&job.norm, channel)
    return total


cdef inline outlined backward_strip(ColumnStrip* strip) noexcept nogil:
    cdef const Columns* job = strip.job
    cdef idx group, first, c
    cdef Sums sums, means
    cdef real weight
    measure_strip(strip)
    set_normalizing_terms(strip)
    sum_strip(strip, True)
    for group in range(strip.columns // job.span):
        first = group * job.span
        sums = sums_of(strip, first, 1) if job.weight_per_row else weighted_column_sums(strip, first)
        means = gradient_means(sums, job.rows * job.span, &job.norm)
        for c in range(first, first + job.span):
            weight = 1 if job.weight_per_row else weight_of(&job.norm, channel_of(strip, c))
            set_terms(strip, WEIGHT, c, (weight, <real>means.first, <real>means.second,
                                         <real>(strip.moments[group].rstd * strip.moments[group].scale)))
    each_part(write_gradient_parts, strip)


cdef inline outlined backward_strip_slabs(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef void* memory = <void*>job.space.shared if job.inner_team > 1 else scratch_of(&job.space, thread)
    cdef ColumnStrip strip
    cdef idx index
    for index in range(start * job.slab_strips, min(stop * job.slab_strips, job.outer * job.strips)):
        place_strip(&strip, job, index, memory)
        if job.weight_per_row:
            strip.slab_sums = job.norm.slab_sums + index // job.slab_strips * 2 * job.rows
        else:
            strip.slab_sums = job.norm.slab_sums + index // job.strips * 2 * (job.columns // job.repeat)
        backward_strip(&strip)


cdef inline idx slab_count(const Columns* job) noexcept nogil:
    return ceil_div(job.outer * job.strips, job.slab_strips)


cdef inline outlined backward_all_slabs(void* context, idx _start, idx _stop, int thread) noexcept nogil:
    backward_strip_slabs(context, 0, slab_count(<Columns*>context), thread)


cdef inline void bind_backward_columns(Job* job) noexcept nogil:
    cdef Columns* columns = <Columns*>job.arguments
    cdef idx strips = columns.outer * columns.strips
    columns.slab_strips = ceil_div(strips, columns.norm.slabs) if columns.weight_per_row else 1
    cdef idx slabs = slab_count(columns), size = columns.slab_strips * columns.rows * columns.strip_columns
    if columns.parts > slabs and not shares_evenly(slabs, job.team):
        columns.inner_team, job.inner_tasks, job.shared_bytes = job.team, columns.parts, strip_bytes(columns)
        add_phase(job, backward_all_slabs, 1, 1)
    else:
        job.thread_bytes = strip_bytes(columns)
        add_phase(job, backward_strip_slabs, slabs, GRAIN // size)
