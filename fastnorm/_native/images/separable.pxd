# Resize of up to three axes by tables of taps, and its gradient.
#
# A task makes a band of a strip of one slice. Slices are blended as they are read, rows are filtered
# into a ring (across.pxd), and each row of the result is a sum of the ring's rows.

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.rows cimport worth_streaming
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.images.across cimport (
    Across, clipped, filter_deep_row, filter_thin_rows, is_integer, square_samples)
from fastnorm._native.images.bytes cimport Bytes, Quad, fill_quad, filter_byte_rows, plan_orders
from fastnorm._native.images.bytes_down cimport sums_in_shorts, write_byte_row
from fastnorm._native.images.halving cimport MARGIN, halve_band, is_halved
from fastnorm._native.images.sources cimport STRETCH_NUMBERS, is_unchanged
from fastnorm._native.images.taps cimport (
    LINEAR, Filter, Taps, fill_taps, fit_int16, read_filter, span_of, taps_bytes, transpose_taps)
from fastnorm._native.simd.pixels cimport vput_samples
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, stream_fence, vec, vfma, vload, vsplat, vwrite)
from fastnorm._native.system.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)

# The axes of the views.
cdef enum:
    BATCH, CHANNEL, SLICE, ROW, PIXEL

# How the channels lie, as in fastnorm.jobs.resampling.
cdef enum:
    PLANAR, THIN, DEEP

cdef enum:
    STRIP_SAMPLES = 1536
    RING_SAMPLES = 65536
    COLUMN_VECTORS = 256
    TABLE_TASKS = 16

cdef struct Separable:
    Scratch space
    View x, out
    Filter filters[3]
    idx table_offsets[3]
    Across across
    Bytes bytes
    idx quads_offset
    bint backward, deep, in_bytes, stream
    bint only_down  # bytes need no pass along the rows
    idx start  # bytes from a row's first pixel to the first sample that is read
    idx planes, strip_pixels, strips, band_rows, bands
    idx group, ring_rows  # rows are filtered `group` at a time
    idx ring_reals, sums_reals


cdef inline Taps* forward_table(const Separable* job, int axis) noexcept nogil:
    return <Taps*>(job.space.shared + job.table_offsets[axis])


cdef inline Taps* table_in_use(const Separable* job, int axis) noexcept nogil:
    cdef const Filter* kind = &job.filters[axis]
    return <Taps*>(<char*>forward_table(job, axis) + job.backward * taps_bytes(kind, kind.axis.size))


cdef inline outlined taps_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx size
    cdef int axis
    for axis in range(3):
        size = job.filters[axis].axis.size
        fill_taps(forward_table(job, axis), <real*>(forward_table(job, axis) + size), &job.filters[axis],
                  size * start // TABLE_TASKS, size * stop // TABLE_TASKS)


cdef inline outlined transposing_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef Taps* to
    cdef int axis
    for axis in range(start, stop):
        to = table_in_use(job, axis)
        transpose_taps(to, <real*>(to + job.filters[axis].axis.length), forward_table(job, axis),
                       &job.filters[axis].axis)


cdef inline Quad* quad_of(const Separable* job, idx x) noexcept nogil:
    return <Quad*>(job.space.shared + job.quads_offset + x // 4 * job.bytes.quad_bytes)


cdef inline outlined quads_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx x
    for x from 4 * start <= x < 4 * stop by 4:
        fill_quad(quad_of(job, x), forward_table(job, 2) + x, job.out.shape[PIXEL] - x, job.bytes.shift)


cdef inline void sum_down(const Separable* job, char* out, const real** rows, Taps taps, idx at, idx count,
                          int vectors, int size) noexcept nogil:
    cdef vec sums[4]
    cdef idx tap
    cdef int i
    for i in range(vectors):
        sums[i] = vsplat(-0.0)
    for tap in range(taps.count):
        for i in range(vectors):
            sums[i] = vfma(vload(rows[tap] + at + i * LANES), vsplat(taps.weights[tap]), sums[i])
    for i in range(vectors):
        if size < 4:
            vput_samples(out + i * LANES * size, size, clipped(sums[i], vsplat(job.across.white)), count)
        else:
            vwrite(<elem*>out + i * LANES, sums[i], count, job.stream)


cdef inline void write_row(const Separable* job, char* out, const real** rows, Taps taps, idx pixels,
                           int size) noexcept nogil:
    cdef idx channels = job.across.channels, step = job.out.steps[PIXEL], first, at
    cdef idx run = pixels * channels if step == channels else channels
    for first from 0 <= first < pixels * channels by run:
        at = 0
        while at + 4 * LANES <= run:
            sum_down(job, out + at * size, rows, taps, first + at, LANES, 4, size)
            at += 4 * LANES
        while at < run:
            sum_down(job, out + at * size, rows, taps, first + at, run - at, 1, size)
            at += LANES
        out += step * size


cdef inline outlined resample_band(const Separable* job, const Across* across, const Bytes* bytes,
                                   const char* source, char* out, const Taps* taps, idx count,
                                   real* ring) noexcept nogil:
    """The ring takes only the rows that some window has. `held` counts them from this window's first."""
    cdef const char* group[LANES]
    cdef const real** window = <const real**>(ring + job.ring_rows * across.pitch)
    cdef const Taps* wanting = taps
    cdef const Taps* end = taps + count
    cdef idx row_bytes = job.x.steps[ROW] * across.size
    cdef idx row = 0, held = 0, oldest = 0, free = 0, passed, i, slot
    while taps < end:
        while held < taps.count:
            for i in range(job.group):
                while wanting < end and max(row, wanting.first) >= wanting.first + wanting.count:
                    wanting += 1
                if wanting < end:
                    row = max(row, wanting.first) + 1
                group[i] = source + (row - 1) * row_bytes
            if job.deep:
                filter_deep_row(across, ring + free * across.pitch, group[0])
            elif IS_DOUBLE or not job.in_bytes:
                filter_thin_rows(across, ring + free * across.pitch, group)
            else:
                filter_byte_rows(bytes, across, ring + free * across.pitch, group)
            held += job.group
            free = 0 if free + job.group == job.ring_rows else free + job.group
        for i in range(taps.count):
            slot = oldest + i
            window[i] = ring + (slot if slot < job.ring_rows else slot - job.ring_rows) * across.pitch
        if not is_integer(across):
            write_row(job, out, window, taps[0], across.pixels, sizeof(real))
        elif job.in_bytes:
            write_byte_row(out, window, taps[0], across.pixels * across.channels, &job.filters[1])
        elif across.size == 1:
            write_row(job, out, window, taps[0], across.pixels, 1)
        else:
            write_row(job, out, window, taps[0], across.pixels, 2)
        passed = min(taps[1].first - taps.first, taps.count) if taps + 1 < end else 0
        held, oldest = held - passed, oldest + passed
        oldest -= job.ring_rows if oldest >= job.ring_rows else 0
        out += job.out.steps[ROW] * across.size
        taps += 1


cdef inline outlined sum_source_rows(const Separable* job, const char* source, char* out, const Taps* taps,
                                     idx rows, idx count, const real** window) noexcept nogil:
    cdef idx y, i
    for y in range(rows):
        for i in range(taps[y].count):
            window[i] = <const real*>(source + (taps[y].first + i) * job.x.steps[ROW])
        write_byte_row(out + y * job.out.steps[ROW], window, taps[y], count, &job.filters[1])


cdef inline char* place_of(const View* view, idx n, idx plane, idx z, idx y, idx x) noexcept nogil:
    return view.data + view.itemsize * (n * view.steps[BATCH] + plane * view.steps[CHANNEL]
                                        + z * view.steps[SLICE] + y * view.steps[ROW] + x * view.steps[PIXEL])


cdef inline outlined separable_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef Across across = job.across
    cdef Bytes bytes = job.bytes
    cdef idx task, rest, x, y, z, n, plane, rows
    cdef const char* source
    cdef char* out
    across.ring = <real*>scratch_of(&job.space, thread)
    across.sums = across.ring + job.ring_reals
    for task in range(start, stop):
        x, rest = task % job.strips * job.strip_pixels, task // job.strips
        y, rest = rest % job.bands * job.band_rows, rest // job.bands
        z, rest = rest % job.out.shape[SLICE], rest // job.out.shape[SLICE]
        plane, n = rest % job.planes, rest // job.planes
        across.slices, across.columns = table_in_use(job, 0)[z], table_in_use(job, 2) + x
        across.pixels = min(job.strip_pixels, job.out.shape[PIXEL] - x)
        bytes.quads, rows = quad_of(job, x), min(job.band_rows, job.out.shape[ROW] - y)
        source = place_of(&job.x, n, plane, across.slices.first, 0, 0) + job.start
        out = place_of(&job.out, n, plane, z, y, x)
        if not IS_DOUBLE and job.in_bytes and bytes.halves:
            halve_band(&bytes, &across, source, job.x.steps[ROW], out, job.out.steps[ROW],
                       table_in_use(job, 1) + y, rows, &job.filters[1])
        elif not IS_DOUBLE and job.only_down and across.pixels * across.channels >= 4 * LANES:
            sum_source_rows(job, source + x * across.channels, out, table_in_use(job, 1) + y, rows,
                            across.pixels * across.channels, <const real**>across.ring)
        else:
            resample_band(job, &across, &bytes, source, out, table_in_use(job, 1) + y, rows,
                          across.sums + job.sums_reals)
    if job.stream:
        stream_fence()


cdef inline void describe_rows(Separable* job, int layout) noexcept nogil:
    cdef Across* across = &job.across
    cdef idx channels = 1 if layout == PLANAR else job.x.shape[CHANNEL], size = job.x.itemsize
    cdef idx channel_step = job.x.steps[CHANNEL] if channels > 1 else 1
    cdef idx extent = (channels - 1) * max(channel_step, -channel_step) + 1
    cdef idx pixel_step = job.x.steps[PIXEL] if job.x.shape[PIXEL] > 1 else extent
    cdef idx direction = -1 if pixel_step < 0 and not job.deep else 1
    across.channels, across.size, across.white = channels, size, 255 if size == 1 else 65535
    across.clips = is_integer(across) and not job.in_bytes and job.filters[2].radius != LINEAR
    across.mirrored, across.slice_bytes = direction < 0, job.x.steps[SLICE] * size
    across.pixel_step, across.channel_step = direction * pixel_step, direction * channel_step
    across.first_channel = extent - 1 if across.channel_step < 0 else 0
    across.samples = (job.x.shape[PIXEL] - 1) * across.pixel_step + extent
    job.start, job.planes = -direction * across.first_channel * size, job.x.shape[CHANNEL] // channels


cdef inline void plan_bytes(Separable* job, Job* base) noexcept nogil:
    cdef Bytes* bytes = &job.bytes
    cdef const Across* across = &job.across
    cdef Filter* along = &job.filters[2]
    fit_int16(&job.filters[1])
    if sums_in_shorts(&job.filters[1]):
        job.filters[1].places = 16
    fit_int16(along)
    bytes.part, bytes.shift = 12 if across.pixel_step == 3 else 16, along.places
    bytes.halves = is_halved(along) and is_halved(&job.filters[1])
    job.only_down = (is_unchanged(&along.axis) and across.pixel_step == across.channels
                     and across.channel_step == 1 and not across.mirrored)
    plan_orders(bytes, across)
    bytes.quad_bytes, job.quads_offset = sizeof(Quad) + 16 * (along.pitch // 2 + 1), base.shared_bytes
    base.shared_bytes += ceil_div(along.axis.size, 4) * bytes.quad_bytes
    # Beyond its room, a block is written, and a window's pairs are read with weights of zero.
    bytes.room = max(span_of(along, 4, False) // 2 + 2, COLUMN_VECTORS // across.pixel_step)
    job.ring_reals = ((bytes.room + along.pitch // 2 + 1) * across.pixel_step + 2 * LANES) * LANES


cdef inline void plan_tasks(Separable* job, int team) noexcept nogil:
    cdef Across* across = &job.across
    cdef idx channels = across.channels, width = job.out.shape[PIXEL], height = job.out.shape[ROW]
    cdef idx window = span_of(&job.filters[1], 1, job.backward), square = square_samples(across)
    cdef idx to_a_real = 4 if job.in_bytes else 1
    job.group = 1 if job.deep else LANES
    across.ahead = job.group * job.x.steps[ROW] * across.size
    job.ring_rows = round_up(window + job.group - 1, job.group)
    cdef idx pixels = min(STRIP_SAMPLES, RING_SAMPLES // job.ring_rows) * to_a_real // channels
    job.strip_pixels = round_up(even_share(width, max(pixels, 4 if job.deep else 64)), 1 if job.deep else 16)
    job.strips = ceil_div(width, job.strip_pixels)
    across.pitch = (ceil_div(job.strip_pixels * channels // to_a_real + LANES, 16) | 1) * 16
    job.sums_reals = 0 if job.deep else channels * LANES * LANES
    if job.deep:
        job.ring_reals = round_up(
            span_of(&job.filters[2], job.strip_pixels, job.backward) * channels + LANES, 16)
    elif job.in_bytes and job.bytes.halves:
        job.ring_reals = round_up(job.strip_pixels * across.pixel_step // 2 + 2 * MARGIN, 16)
    elif not job.in_bytes:
        across.ring_pixels = round_up(
            span_of(&job.filters[2], 1, job.backward) + ceil_div(square, across.pixel_step), square)
        job.ring_reals = across.ring_pixels * across.pixel_step * LANES
    # Each band filters a window of rows again.
    cdef idx tasks = job.out.shape[BATCH] * job.planes * job.out.shape[SLICE] * job.strips
    cdef idx cheap_cuts = job.x.shape[ROW] // (8 * (window + job.group))
    job.band_rows = ceil_div(height, clamp(cheap_cuts, ceil_div(team, tasks), cuts_for(tasks, team)))
    job.bands = ceil_div(height, job.band_rows)


cdef inline outlined bind_separable(const Call* call, Job* base) noexcept nogil:
    """Views: source and result. After the filter come the layout, and whether this is a gradient."""
    cdef Separable* job = <Separable*>base.arguments
    cdef const idx* numbers = call.numbers + 3 * STRETCH_NUMBERS + 3
    cdef const View* out = &job.out
    cdef int axis
    job.x, job.out, job.deep, job.backward = call.views[0], call.views[1], numbers[0] == DEEP, numbers[1]
    for axis in range(3):
        read_filter(&job.filters[axis], call, axis, 3)
        job.table_offsets[axis] = base.shared_bytes
        base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.size)
        if job.backward:
            base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.length)
    job.in_bytes = not IS_DOUBLE and job.x.itemsize == 1 and not job.deep
    job.quads_offset = job.bytes.quad_bytes = job.only_down = 0
    describe_rows(job, numbers[0])
    if not IS_DOUBLE and job.in_bytes:
        plan_bytes(job, base)
    plan_tasks(job, set_work(base, call, elements_of(&job.x) + elements_of(out)))
    job.stream = not is_integer(&job.across) and worth_streaming(
        call, out.data, elements_of(out),
        out.steps[BATCH] | out.steps[SLICE] | out.steps[ROW] | out.steps[PIXEL if numbers[0] else CHANNEL])
    base.thread_bytes = ((job.ring_reals + job.sums_reals + job.ring_rows * job.across.pitch) * sizeof(real)
                         + 2 * (job.ring_rows + 1) * sizeof(real*))
    add_phase(base, taps_worker, TABLE_TASKS, 1)
    if job.backward:
        add_phase(base, transposing_worker, 3, 1)
    elif job.in_bytes and not job.bytes.halves:
        add_phase(base, quads_worker, ceil_div(out.shape[PIXEL], 4), 64)
    add_phase(base, separable_worker,
              out.shape[BATCH] * job.planes * out.shape[SLICE] * job.bands * job.strips,
              GRAIN // (job.band_rows * job.strip_pixels * job.across.channels))
