# The horizontal pass of a filtered resize, from the source into rows of reals.
#
# With many channels the lanes run along those. With few, each lane has a row of its own: squares of the
# source are transposed into a ring of columns, summed there, and transposed back.

from libc.string cimport memcpy

from fastnorm._native.common.rows cimport real_type
from fastnorm._native.resize.filter_taps cimport Taps
from fastnorm._native.resize.samples cimport (
    clipped, is_half, is_integer, load_samples, sample_size)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, ElementType, outlined
from fastnorm._native.simd.pixels cimport vget_samples, vhalf_word
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch_far, real, vec, vfma, vload, vsplat, vstore, vtranspose, vzero)

# Steps count samples, except where they are in bytes.
cdef struct RowFilter:
    ElementType type  # of the rows that it reads
    idx channels, size  # a sample's bytes
    bint clips  # integers are clipped between the passes too, as in Pillow
    idx pixel_step, channel_step, slice_bytes
    # A row is read as `samples` adjacent samples, backwards if `mirrored`. The steps are in that order.
    idx samples, first_channel
    bint mirrored
    idx ring_pixels, pitch
    # The rest is a task's own.
    const Taps* columns
    idx pixels
    Taps slices  # a source row is this sum of rows
    real* ring
    real* sums
    idx ahead  # bytes from a row to one that is read soon


cdef inline idx square_samples(const RowFilter* job) noexcept nogil:
    return LANES * sizeof(real) // job.size if is_integer(job.type) else LANES


cdef inline void add_taps(vec* even, vec* odd, const real* source, idx step, idx apart, const real* weights,
                          idx count, int vectors) noexcept nogil:
    """Two sums hide the latency. They change places after an odd count, so that another call can go on."""
    cdef idx tap
    cdef int i
    for tap from 0 <= tap < count - 1 by 2:
        for i in range(vectors):
            even[i] = vfma(vload(source + i * apart), vsplat(weights[tap]), even[i])
            odd[i] = vfma(vload(source + step + i * apart), vsplat(weights[tap + 1]), odd[i])
        source += 2 * step
    if count & 1:
        for i in range(vectors):
            even[i], odd[i] = odd[i], vfma(vload(source + i * apart), vsplat(weights[count - 1]), even[i])


cdef inline void sum_windows(real* to, idx to_step, const real* ring, idx step, idx apart, idx origin,
                             idx ring_pixels, const Taps* taps, idx pixels, int vectors) noexcept nogil:
    """The ring starts with the pixel `origin`, and again `ring_pixels` later."""
    cdef vec even[4]
    cdef vec odd[4]
    cdef idx at, count
    cdef int i
    for _ in range(pixels):
        while taps.first - origin >= ring_pixels:
            origin += ring_pixels
        at = taps.first - origin
        count = min(taps.count, ring_pixels - at)
        for i in range(vectors):
            even[i] = odd[i] = vsplat(-0.0)
        add_taps(even, odd, ring + at * step, step, apart, taps.weights, count, vectors)
        if count < taps.count:
            add_taps(even, odd, ring, step, apart, taps.weights + count, taps.count - count, vectors)
        for i in range(vectors):
            vstore(to + i * LANES, even[i] + odd[i])
        to += to_step
        taps += 1


cdef inline outlined sum_vectors(real* to, idx to_step, const real* ring, idx step, idx apart, idx origin,
                                 idx ring_pixels, const Taps* taps, idx pixels, idx vectors) noexcept nogil:
    """Each pixel has so many vectors. The last go first, as what spills from them is then overwritten."""
    cdef idx some
    while vectors > 0:
        some = (vectors - 1) % 4 + 1
        vectors -= some
        if some == 4:
            sum_windows(to + vectors * LANES, to_step, ring + vectors * apart, step, apart, origin,
                        ring_pixels, taps, pixels, 4)
        elif some == 3:
            sum_windows(to + vectors * LANES, to_step, ring + vectors * apart, step, apart, origin,
                        ring_pixels, taps, pixels, 3)
        elif some == 2:
            sum_windows(to + vectors * LANES, to_step, ring + vectors * apart, step, apart, origin,
                        ring_pixels, taps, pixels, 2)
        else:
            sum_windows(to + vectors * LANES, to_step, ring + vectors * apart, step, apart, origin,
                        ring_pixels, taps, pixels, 1)


cdef inline outlined copy_edges(vec* edges, const char** copies, const char** rows, idx offset, idx start,
                                idx stop) noexcept nogil:
    cdef int i
    for i in range(LANES):
        edges[i], copies[i] = vzero(), <char*>&edges[i]
        memcpy(<char*>&edges[i] + start - offset, rows[i] + start, stop - start)


cdef inline bint read_edges(const RowFilter* job, vec* edges, const char** copies, const char** rows,
                            idx offset) noexcept nogil:
    """If a vector at `offset` bytes reaches beyond the rows, copies what lies within and returns True."""
    cdef idx low = (1 - job.samples) * job.size if job.mirrored else 0, high = low + job.samples * job.size
    cdef idx end = offset + sizeof(vec)
    if low <= offset and end <= high:
        return False
    copy_edges(edges, copies, rows, offset, max(low, offset), min(high, end))
    return True


cdef inline outlined read_shorts(const RowFilter* job, real* to, const char** rows, idx first) noexcept nogil:
    cdef vec square[LANES]
    cdef vec edges[LANES]
    cdef const char* copies[LANES]
    cdef idx offset = 2 * (1 - first - 2 * LANES if job.mirrored else first), step = LANES
    cdef int i
    if read_edges(job, edges, copies, rows, offset):
        rows, offset = copies, 0
    for i in range(LANES):
        square[i] = vload(<const real*>(rows[i] + offset))
        prefetch_far(rows[i] + offset + job.ahead)
    vtranspose(square)
    if job.mirrored:
        to, step = to + (2 * LANES - 1) * LANES, -LANES
    for i in range(LANES):
        vstore(to + 2 * i * step, vhalf_word(square[i], False))
        vstore(to + (2 * i + 1) * step, vhalf_word(square[i], True))


cdef inline void add_square(vec* square, const char** rows, idx offset, real weight, ElementType type,
                            idx count) noexcept nogil:
    cdef int i
    for i in range(LANES):
        square[i] = vfma(load_samples(rows[i] + offset, type, count), vsplat(weight), square[i])


cdef inline outlined read_reals(const RowFilter* job, real* to, const char** rows, idx first) noexcept nogil:
    cdef vec square[LANES]
    cdef idx count = job.samples - first, offset = first * job.size, tap
    cdef int i
    for i in range(LANES):
        square[i] = vsplat(-0.0)
        prefetch_far(rows[i] + offset + job.ahead)
    for tap in range(job.slices.count):
        if is_half(job.type):
            add_square(square, rows, offset, job.slices.weights[tap],
                       FLOAT16 if job.type == FLOAT16 else BFLOAT16, count)
        elif count >= LANES:
            add_square(square, rows, offset, job.slices.weights[tap], real_type(), LANES)
        else:
            add_square(square, rows, offset, job.slices.weights[tap], real_type(), count)
        offset += job.slice_bytes
    vtranspose(square)
    for i in range(LANES):
        vstore(to + i * LANES, square[i])


cdef inline outlined write_squares(const RowFilter* job, real* to, idx count) noexcept nogil:
    cdef vec square[LANES]
    cdef idx pitch = job.pitch, at
    cdef int i
    for at from 0 <= at < count by LANES:
        for i in range(LANES):
            square[i] = vload(job.sums + (at + i) * LANES)
        if job.clips:
            for i in range(LANES):
                square[i] = clipped(square[i], job.type)
        vtranspose(square)
        for i in range(LANES):
            vstore(to + i * pitch + at, square[i])


cdef inline outlined filter_few_channels(const RowFilter* job, real* to, const char** rows) noexcept nogil:
    """Filters LANES rows at once."""
    cdef const Taps* taps = job.columns
    cdef idx step = job.pixel_step, channels = job.channels, square = square_samples(job)
    cdef idx origin = taps.first, read = origin * step, slot = 0, room = job.ring_pixels * step
    cdef idx x = 0, summed = 0, ready, most
    while x < job.pixels:
        while read < (taps[x].first + taps[x].count) * step:
            if read + square <= taps[x].first * step or read >= job.samples:
                pass
            elif is_integer(job.type):
                read_shorts(job, job.ring + slot * LANES, rows, read)
            else:
                read_reals(job, job.ring + slot * LANES, rows, read)
            read += square
            slot = 0 if slot + square == room else slot + square
        while taps[x].first - origin >= job.ring_pixels:
            origin += job.ring_pixels
        ready, most = 1, min(LANES - summed, job.pixels - x)
        while ready < most and (taps[x + ready].first + taps[x + ready].count) * step <= read:
            ready += 1
        sum_vectors(job.sums + summed * channels * LANES, channels * LANES,
                    job.ring + job.first_channel * LANES, step * LANES, job.channel_step * LANES, origin,
                    job.ring_pixels, taps + x, ready, channels)
        x, summed = x + ready, summed + ready
        if ready == most:
            write_squares(job, to + (x - summed) * channels, summed * channels)
            summed = 0


cdef inline void blend_slices(const RowFilter* job, real* to, const char* source, idx count,
                              ElementType type) noexcept nogil:
    cdef Taps slices = job.slices
    cdef idx slice_bytes = job.slice_bytes, at, tap
    cdef vec total
    for at from 0 <= at < count by LANES:
        total = vsplat(-0.0)
        for tap in range(slices.count):
            total = vfma(load_samples(source + tap * slice_bytes + at * sample_size(type), type, count - at),
                         vsplat(slices.weights[tap]), total)
        vstore(to + at, total)


cdef inline outlined read_run(const RowFilter* job, real* to, const char* source, idx count) noexcept nogil:
    cdef idx at
    if is_integer(job.type):
        for at from 0 <= at < count by LANES:
            vstore(to + at, vget_samples(source + at * job.size, job.size, count - at))
    elif is_half(job.type):
        blend_slices(job, to, source, count, FLOAT16 if job.type == FLOAT16 else BFLOAT16)
    else:
        blend_slices(job, to, source, count, real_type())


cdef inline outlined filter_many_channels(const RowFilter* job, real* to, const char* row) noexcept nogil:
    """The ring holds all the pixels that the task needs."""
    cdef const Taps* last = job.columns + job.pixels - 1
    cdef idx channels = job.channels, origin = job.columns.first, sources = last.first + last.count - origin
    cdef idx run = max(sources, 1) if job.pixel_step == channels else 1, at
    for at from 0 <= at < sources by run:
        read_run(job, job.ring + at * channels, row + (origin + at) * job.pixel_step * job.size,
                 run * channels)
    sum_vectors(to, channels, job.ring, channels, LANES, origin, sources + 1, job.columns, job.pixels,
                (channels + LANES - 1) // LANES)


cdef inline void clip_row(const RowFilter* job, real* row) noexcept nogil:
    cdef idx at
    for at from 0 <= at < job.pixels * job.channels by LANES:
        vstore(row + at, clipped(vload(row + at), job.type))
