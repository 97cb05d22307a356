# Resize of up to three axes by tables of taps, and its gradient.
#
# Slices are blended as they are read. The pass along the rows is dearer than that down the columns,
# so it runs where there are fewer rows.

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.rows cimport worth_streaming
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.resize.horizontal cimport Across, is_integer, square_samples
from fastnorm._native.resize.tasks cimport MARGIN, Band, across_then_down, bytes_under_strip, down_then_across
from fastnorm._native.resize.horizontal_bytes cimport Bytes, Quad, fill_quad, plan_orders
from fastnorm._native.resize.vertical_bytes cimport sums_in_shorts
from fastnorm._native.resize.half_grey cimport halve_grey_band, has_even_windows
from fastnorm._native.resize.horizontal_permuted cimport NEAR_ROWS, Gathering, fill_gathering, table_reals
from fastnorm._native.resize.coordinates cimport STRETCH_NUMBERS
from fastnorm._native.resize.half_bicubic cimport SPLINE_ROWS, halve_by_splines, is_halved_by_splines, pairs_pitch
from fastnorm._native.resize.filter_taps cimport (
    LINEAR, Filter, Taps, fill_taps, fit_int16, read_filter, span_of, taps_bytes, transpose_taps)
from fastnorm._native.resize.half_bilinear cimport halve_band, is_halved
from fastnorm._native.simd.vector cimport IS_DOUBLE, LANES, idx, real, stream_fence
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)

# The axes of the views.
cdef enum:
    BATCH, CHANNEL, SLICE, ROW, PIXEL

# How the channels lie, as in fastnorm.launch.resize.resampling.
cdef enum:
    PLANAR, THIN, DEEP

cdef enum:
    STRIP_BYTES = 6144
    SOURCE_BYTES = 12288  # of a row under a strip
    RING_BYTES = 262144
    NEAR_TAPS = 12
    COLUMN_VECTORS = 256
    TABLE_TASKS = 16

cdef struct Separable:
    Scratch space
    View x, out
    Filter filters[3]
    idx table_offsets[3]
    idx quads_offset, gatherings_offset, near_offset
    Band band
    bint backward, down_first, halves_grey
    idx start  # bytes from a row's first pixel to the first sample that is read
    idx planes, strip_pixels, strips, band_rows, bands
    idx column_reals, sums_reals, window_taps  # of a thread's scratch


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
    return <Quad*>(job.space.shared + job.quads_offset + x // 4 * job.band.bytes.quad_bytes)


cdef inline outlined quads_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx x
    for x from 4 * start <= x < 4 * stop by 4:
        fill_quad(quad_of(job, x), forward_table(job, 2) + x, job.out.shape[PIXEL] - x, job.band.bytes.shift)


cdef inline Gathering* gathering_of(const Separable* job, idx vector) noexcept nogil:
    return <Gathering*>(job.space.shared + job.gatherings_offset) + vector


cdef inline real* near_table_of(const Separable* job, idx vector) noexcept nogil:
    return <real*>(job.space.shared + job.near_offset) + vector * table_reals(job.band.near_taps)


cdef inline outlined gatherings_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx vector
    for vector in range(start, stop):
        fill_gathering(gathering_of(job, vector), near_table_of(job, vector), &job.band.across,
                       table_in_use(job, 2), vector * LANES, job.out.shape[PIXEL] * job.band.across.channels)


cdef inline char* place_of(const View* view, idx n, idx plane, idx z, idx y, idx x) noexcept nogil:
    return view.data + view.itemsize * (n * view.steps[BATCH] + plane * view.steps[CHANNEL]
                                        + z * view.steps[SLICE] + y * view.steps[ROW] + x * view.steps[PIXEL])


cdef inline idx share_scratch(const Separable* job, Band* band, char* memory) noexcept nogil:
    """Returns its size."""
    band.across.ring = <real*>memory
    band.across.sums = band.across.ring + job.column_reals
    band.ring = band.across.sums + job.sums_reals
    band.middle = <char*>(band.ring + band.ring_rows * band.across.pitch) + 3 * MARGIN
    band.window = <const char**>(band.middle + band.group * band.middle_bytes)
    band.weights = <real*>(band.window + 2 * (job.window_taps + 1))
    return <char*>(band.weights + job.window_taps) - memory


cdef inline outlined separable_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef Band band = job.band
    cdef Across* across = &band.across
    cdef idx task, rest, x, y, z, n, plane
    share_scratch(job, &band, <char*>scratch_of(&job.space, thread))
    band.down = &job.filters[1]
    band.one = 1
    for task in range(start, stop):
        x, rest = task % job.strips * job.strip_pixels, task // job.strips
        y, rest = rest % job.bands * job.band_rows, rest // job.bands
        z, rest = rest % job.out.shape[SLICE], rest // job.out.shape[SLICE]
        plane, n = rest % job.planes, rest // job.planes
        across.slices, across.columns = table_in_use(job, 0)[z], table_in_use(job, 2) + x
        across.pixels = min(job.strip_pixels, job.out.shape[PIXEL] - x)
        band.lowest, band.source_bytes = bytes_under_strip(across)
        if band.near:
            band.gatherings = gathering_of(job, x * across.channels // LANES)
            band.near_table = near_table_of(job, x * across.channels // LANES)
        elif band.in_bytes:
            band.bytes.quads = quad_of(job, x)
        band.taps, band.rows = table_in_use(job, 1) + y, min(job.band_rows, job.out.shape[ROW] - y)
        band.source = place_of(&job.x, n, plane, across.slices.first, 0, 0) + job.start
        band.out = place_of(&job.out, n, plane, z, y, x)
        if not IS_DOUBLE and band.bytes.splines:
            halve_by_splines(&band, y)
        elif not IS_DOUBLE and band.bytes.halves:
            halve_band(&band)
        elif job.halves_grey:
            halve_grey_band(&band, job.filters[2].radius)
        elif job.down_first:
            down_then_across(&band)
        else:
            across_then_down(&band)
    if band.stream:
        stream_fence()


cdef inline void describe_rows(Separable* job, int layout) noexcept nogil:
    cdef Across* across = &job.band.across
    cdef idx channels = 1 if layout == PLANAR else job.x.shape[CHANNEL], size = job.x.itemsize
    cdef idx channel_step = job.x.steps[CHANNEL] if channels > 1 else 1
    cdef idx extent = (channels - 1) * max(channel_step, -channel_step) + 1
    cdef idx pixel_step = job.x.steps[PIXEL] if job.x.shape[PIXEL] > 1 else extent
    cdef idx direction = -1 if pixel_step < 0 else 1
    across.channels, across.size, across.white = channels, size, 255 if size == 1 else 65535
    across.clips = is_integer(across) and not job.band.in_bytes and job.filters[2].radius != LINEAR
    across.mirrored, across.slice_bytes = direction < 0, job.x.steps[SLICE] * size
    across.pixel_step, across.channel_step = direction * pixel_step, direction * channel_step
    across.first_channel = extent - 1 if across.channel_step < 0 else 0
    across.samples = (job.x.shape[PIXEL] - 1) * across.pixel_step + extent
    job.start, job.planes = -direction * across.first_channel * size, job.x.shape[CHANNEL] // channels


cdef inline bint goes_down_first(const Separable* job) noexcept nogil:
    cdef idx lost_rows = job.x.shape[ROW] - job.out.shape[ROW]
    if is_integer(&job.band.across) and job.filters[1].radius != LINEAR:
        # What overshoots is clipped between the passes, so their order is Pillow's.
        return lost_rows > max(0, 2 * (job.x.shape[PIXEL] - job.out.shape[PIXEL]))
    return lost_rows > 0


cdef inline void plan_bytes(Separable* job, Job* base) noexcept nogil:
    cdef Bytes* bytes = &job.band.bytes
    cdef const Across* across = &job.band.across
    cdef Filter* along = &job.filters[2]
    fit_int16(&job.filters[1])
    if sums_in_shorts(&job.filters[1]):
        job.filters[1].places = 16
    fit_int16(along)
    bytes.part, bytes.shift = 12 if across.pixel_step == 3 else 16, along.places
    bytes.splines = (is_halved_by_splines(along) and is_halved_by_splines(&job.filters[1])
                     and across.pixel_step == across.channels and not (across.mirrored or job.down_first))
    bytes.halves = bytes.splines or (is_halved(along) and is_halved(&job.filters[1]))
    plan_orders(bytes, across)
    bytes.quad_bytes, job.quads_offset = sizeof(Quad) + 16 * (along.pitch // 2 + 1), base.shared_bytes
    base.shared_bytes += ceil_div(along.axis.size, 4) * bytes.quad_bytes
    # Beyond its room, a block is written, and a window's pairs are read with weights of zero.
    bytes.room = max(span_of(along, 4, False) // 2 + 2, COLUMN_VECTORS // across.pixel_step)
    job.column_reals = ((bytes.room + along.pitch // 2 + 1) * across.pixel_step + 2 * LANES) * LANES


cdef inline idx plan_near(Separable* job, Job* base) noexcept nogil:
    """Returns the number of vectors in a row of results, or 0 if their sources lie too far apart."""
    cdef Band* band = &job.band
    cdef idx samples = job.out.shape[PIXEL] * band.across.channels, vectors = ceil_div(samples, LANES)
    band.near_taps = span_of(&job.filters[2], 1, job.backward)
    band.near = (not (band.deep or band.in_bytes or job.halves_grey) and band.near_taps <= NEAR_TAPS
                 and 2 * band.across.samples <= 7 * samples)
    if not band.near:
        return 0
    job.near_offset = base.shared_bytes
    job.gatherings_offset = job.near_offset + vectors * table_reals(band.near_taps) * sizeof(real)
    base.shared_bytes = job.gatherings_offset + vectors * sizeof(Gathering)
    return vectors


cdef inline void plan_strips(Separable* job) noexcept nogil:
    cdef Band* band = &job.band
    cdef Across* across = &band.across
    cdef const Filter* along = &job.filters[2]
    cdef idx channels = across.channels, width = job.out.shape[PIXEL], square = square_samples(across)
    cdef idx window = span_of(&job.filters[1], 1, job.backward), size = 1 if band.in_bytes else sizeof(real)
    cdef idx source_pixel = across.pixel_step * across.size
    band.group = NEAR_ROWS if band.near else 1 if band.deep or band.bytes.halves or job.halves_grey else LANES
    band.ring_rows = band.group if job.down_first else round_up(window + band.group - 1, band.group)
    job.window_taps = window * span_of(&job.filters[0], 1, job.backward)
    cdef idx pixels = min(STRIP_BYTES, RING_BYTES // band.ring_rows) // (size * channels)
    if job.down_first:
        pixels = min(pixels, SOURCE_BYTES * width // (job.x.shape[PIXEL] * source_pixel))
    job.strip_pixels = even_share(width, max(pixels, 8 if band.deep else 64))
    job.strip_pixels = round_up(job.strip_pixels, 1 if band.deep else 16)
    job.strips = ceil_div(width, job.strip_pixels)
    cdef idx sources = span_of(along, job.strip_pixels, job.backward)
    across.pitch = (ceil_div(job.strip_pixels * channels * size // sizeof(real) + LANES, 16) | 1) * 16
    across.ahead = 4 * MARGIN if job.down_first else band.group * band.row_bytes
    band.middle_bytes = (sources * source_pixel // MARGIN + 14 | 1) * MARGIN if job.down_first else 0
    job.sums_reals = 0 if band.deep else channels * LANES * LANES
    if band.deep:
        job.column_reals = round_up(sources * channels + LANES, 16)
    elif band.near:
        band.near_pitch = round_up(sources * across.pixel_step, 16) + 48
        job.column_reals = NEAR_ROWS * band.near_pitch + 16 * (2 * band.near_taps + 8)
    elif band.bytes.splines:
        job.column_reals = SPLINE_ROWS * pairs_pitch(job.strip_pixels * channels) // sizeof(real)
    elif not band.in_bytes:
        across.ring_pixels = round_up(
            span_of(along, 1, job.backward) + ceil_div(square, across.pixel_step), square)
        job.column_reals = across.ring_pixels * across.pixel_step * LANES


cdef inline void plan_bands(Separable* job, int team) noexcept nogil:
    cdef idx height = job.out.shape[ROW], group = job.band.group
    cdef idx tasks = job.out.shape[BATCH] * job.planes * job.out.shape[SLICE] * job.strips
    # Where the pass along the rows comes first, each band filters a window of rows again.
    cdef idx cheap_cuts = height // group if job.down_first else job.x.shape[ROW] // (4 * job.band.ring_rows)
    job.band_rows = ceil_div(height, clamp(cheap_cuts, ceil_div(team, tasks), cuts_for(tasks, team)))
    job.band_rows = round_up(job.band_rows, group if job.down_first else 1)
    job.bands = ceil_div(height, job.band_rows)


cdef inline outlined bind_separable(const Call* call, Job* base) noexcept nogil:
    """Views: source and result. After the filter come the layout, and whether this is a gradient."""
    cdef Separable* job = <Separable*>base.arguments
    cdef const idx* numbers = call.numbers + 3 * STRETCH_NUMBERS + 3
    cdef const View* out = &job.out
    cdef int axis
    cdef Band* band = &job.band
    job.x, job.out, band.deep, job.backward = call.views[0], call.views[1], numbers[0] == DEEP, numbers[1]
    for axis in range(3):
        read_filter(&job.filters[axis], call, axis, 3)
        job.table_offsets[axis] = base.shared_bytes
        base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.size)
        if job.backward:
            base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.length)
    band.in_bytes = not IS_DOUBLE and job.x.itemsize == 1 and not band.deep
    band.row_bytes, band.out_row_bytes = job.x.steps[ROW] * job.x.itemsize, out.steps[ROW] * out.itemsize
    band.out_pixel_step, band.row_advance = out.steps[PIXEL], ceil_div(job.x.shape[ROW], out.shape[ROW])
    job.quads_offset = band.bytes.quad_bytes = band.bytes.halves = band.bytes.splines = 0
    describe_rows(job, numbers[0])
    job.down_first = goes_down_first(job)
    job.halves_grey = (job.down_first and has_even_windows(&job.filters[2])
                       and band.across.pixel_step == band.out_pixel_step == 1
                       and not (job.backward or band.in_bytes or band.across.clips or band.across.mirrored))
    if not IS_DOUBLE and band.in_bytes:
        plan_bytes(job, base)
    cdef idx near_vectors = plan_near(job, base)
    plan_strips(job)
    plan_bands(job, set_work(base, call, elements_of(&job.x) + elements_of(out)))
    base.thread_bytes = share_scratch(job, band, <char*>job)
    band.stream = not is_integer(&band.across) and worth_streaming(
        call, out.data, elements_of(out),
        out.steps[BATCH] | out.steps[SLICE] | out.steps[ROW] | out.steps[PIXEL if numbers[0] else CHANNEL])
    add_phase(base, taps_worker, TABLE_TASKS, 1)
    if job.backward:
        add_phase(base, transposing_worker, 3, 1)
    elif band.in_bytes and not band.bytes.halves:
        add_phase(base, quads_worker, ceil_div(out.shape[PIXEL], 4), 64)
    if band.near:
        add_phase(base, gatherings_worker, near_vectors, 64)
    add_phase(base, separable_worker,
              out.shape[BATCH] * job.planes * out.shape[SLICE] * job.bands * job.strips,
              GRAIN // (job.band_rows * job.strip_pixels * band.across.channels))
