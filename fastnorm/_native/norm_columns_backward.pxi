# The gradients of the norms in norm_columns.pxi. Here a slab is a fixed range of strips.

cdef inline void write_gradient_band(const Strip* strip, Band band, bint down_rows) noexcept nogil:
    cdef Norm norm = strip.job.norm
    cdef const real* tables = strip.tables
    cdef idx pitch = strip.job.pitch, row, c, at, count
    cdef vec weight, dy, normalized, dweight, dbias
    cdef Affine map
    for row in range(band.rows):
        at = band.offset + row * band.step
        dweight = dbias = vzero()
        weight = vsplat(weight_of(&norm, band.first_row + row) if down_rows else 1)
        for c from 0 <= c < band.width by LANES:
            count, map = band.width - c, terms_at(tables + c, pitch)
            dy = vget(norm.grad + at + c, count)
            normalized = vzero() if norm.frozen else apply(vget(norm.x + at + c, count), &map)
            if down_rows:
                dweight, dbias = vfma(dy, vkeep(normalized, count), dweight), dbias + dy
            else:
                weight = vload(tables + WEIGHT * pitch + c)
            vwrite(norm.out + at + c,
                   input_gradient(dy * weight, normalized, vload(tables + MEAN * pitch + c),
                                  vload(tables + MEAN_PRODUCT * pitch + c), vload(tables + RSTD * pitch + c)),
                   count, norm.stream)
        if down_rows:
            strip.slab_sums[band.first_row + row] += vsum(dweight)
            strip.slab_sums[strip.job.rows + band.first_row + row] += vsum(dbias)


cdef void write_gradient_parts(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Strip* strip = <Strip*>context
    cdef Band bands[2]
    cdef idx part, i
    for part in range(start, stop):
        for i in range(bands_of(strip, part, bands)):
            if strip.job.down_rows:
                write_gradient_band(strip, bands[i], True)
            else:
                write_gradient_band(strip, bands[i], False)
    if strip.job.norm.stream:
        stream_fence()


cdef Sums weigh_columns(const Strip* strip, idx first) noexcept nogil:
    """Record each channel's sums as its weight's gradients, and return the group's weighted sums."""
    cdef const Columns* job = strip.job
    cdef idx channels = job.columns // job.repeat, c, channel
    cdef Sums total = Sums(0, 0), sums
    for c from first <= c < first + job.span by job.repeat:
        channel, sums = channel_of(strip, c), sums_of(strip, c, job.repeat)
        strip.slab_sums[channel], strip.slab_sums[channels + channel] = sums.second, sums.first
        total.first += sums.first * weight_of(&job.norm, channel)
        total.second += sums.second * weight_of(&job.norm, channel)
    return total


cdef void backward_strip(Strip* strip) noexcept nogil:
    cdef const Columns* job = strip.job
    cdef idx group, first, c
    cdef Sums means
    cdef real weight
    measure_strip(strip)
    set_normalizing_terms(strip)
    sum_columns(strip, True)
    for group in range(strip.columns // job.span):
        first = group * job.span
        means = gradient_means(sums_of(strip, first, 1) if job.down_rows else weigh_columns(strip, first),
                               job.rows * job.span, &job.norm)
        for c in range(first, first + job.span):
            weight = 1 if job.down_rows else weight_of(&job.norm, channel_of(strip, c))
            set_terms(strip, WEIGHT, c, (weight, <real>means.first, <real>means.second,
                                         <real>(strip.moments[group].rstd * strip.moments[group].scale)))
    each_part(write_gradient_parts, strip)


cdef void backward_strip_slabs(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef Strip strip
    cdef idx index
    for index in range(start * job.slab_strips, min(stop * job.slab_strips, job.outer * job.strips)):
        strip = strip_at(job, index, thread)
        if job.down_rows:
            strip.slab_sums = job.norm.slab_sums + index // job.slab_strips * 2 * job.rows
        else:
            strip.slab_sums = job.norm.slab_sums + index // job.strips * 2 * (job.columns // job.repeat)
        backward_strip(&strip)


cdef void differentiate_columns(Columns* job, idx slabs) except *:
    cdef idx strips = job.outer * job.strips
    job.slab_strips = ceil_div(strips, slabs) if job.down_rows else 1
    share_out_strips(job, backward_strip_slabs, ceil_div(strips, job.slab_strips))
