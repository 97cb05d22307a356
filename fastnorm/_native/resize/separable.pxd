# Resize of up to three axes by tables of taps, and its gradient.
#
# Slices are blended as they are read. The horizontal pass is dearer than the vertical one,
# so it runs where there are fewer rows.

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.rows cimport worth_streaming
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.resize.bands cimport (
    MARGIN, ResizeBand, bytes_under_strip, horizontal_then_vertical, vertical_then_horizontal)
from fastnorm._native.resize.filter_taps cimport (
    LINEAR, AxisFilter, Taps, fill_taps, fit_int16, resolve_filter, span_of, taps_bytes, transpose_taps)
from fastnorm._native.resize.half_bicubic cimport (
    BICUBIC_ROWS, halve_bicubic_band, is_bicubic_halving, pairs_pitch)
from fastnorm._native.resize.half_bilinear cimport halve_band, is_linear_halving
from fastnorm._native.resize.half_grey cimport halve_grey_band, has_even_windows
from fastnorm._native.resize.horizontal cimport RowFilter, is_integer, square_samples
from fastnorm._native.resize.horizontal_bytes cimport ByteFilter, Quad, fill_quad, plan_orders
from fastnorm._native.resize.horizontal_permuted cimport (
    PERMUTED_ROWS, Permutation, fill_permutation, table_reals)
from fastnorm._native.resize.vertical_bytes cimport sums_in_shorts
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm._native.simd.vector cimport IS_DOUBLE, LANES, idx, real, stream_fence
from fastnorm.executor.signatures.resize cimport SeparableCall, read_separable_call

# The axes of the views.
cdef enum:
    BATCH, CHANNEL, SLICE, ROW, PIXEL

# As ChannelLayout in executor/signatures/resize.py.
cdef enum:
    PLANAR, FEW_INTERLEAVED, MANY_INTERLEAVED

cdef enum:
    STRIP_BYTES = 6144
    SOURCE_BYTES = 12288  # of a row under a strip
    RING_BYTES = 262144
    MOST_PERMUTED_TAPS = 12
    COLUMN_VECTORS = 256
    TABLE_TASKS = 16

cdef struct Separable:
    Scratch space
    View x, out
    AxisFilter filters[3]
    idx table_offsets[3]
    idx quads_offset, permutations_offset, permuted_offset
    ResizeBand band
    bint backward, vertical_first, halves_grey
    idx start  # bytes from a row's first pixel to the first sample that is read
    idx planes, strip_pixels, strips, band_rows, bands
    idx column_reals, sums_reals, window_taps  # of a thread's scratch


cdef inline Taps* forward_table(const Separable* job, int axis) noexcept nogil:
    return <Taps*>(job.space.shared + job.table_offsets[axis])


cdef inline Taps* table_in_use(const Separable* job, int axis) noexcept nogil:
    cdef const AxisFilter* kind = &job.filters[axis]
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


cdef inline Permutation* permutation_of(const Separable* job, idx vector) noexcept nogil:
    return <Permutation*>(job.space.shared + job.permutations_offset) + vector


cdef inline real* permuted_table_of(const Separable* job, idx vector) noexcept nogil:
    return <real*>(job.space.shared + job.permuted_offset) + vector * table_reals(job.band.permuted_taps)


cdef inline outlined permutations_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx vector
    for vector in range(start, stop):
        fill_permutation(permutation_of(job, vector), permuted_table_of(job, vector), &job.band.horizontal,
                         table_in_use(job, 2), vector * LANES, job.out.shape[PIXEL]
                         * job.band.horizontal.channels)


cdef inline char* place_of(const View* view, idx n, idx plane, idx z, idx y, idx x) noexcept nogil:
    return view.data + view.itemsize * (n * view.steps[BATCH] + plane * view.steps[CHANNEL]
                                        + z * view.steps[SLICE] + y * view.steps[ROW] + x * view.steps[PIXEL])


cdef inline idx share_scratch(const Separable* job, ResizeBand* band, char* memory) noexcept nogil:
    """Divides a thread's scratch among its uses, and returns its size."""
    band.horizontal.ring = <real*>memory
    band.horizontal.sums = band.horizontal.ring + job.column_reals
    band.ring = band.horizontal.sums + job.sums_reals
    band.middle = <char*>(band.ring + band.ring_rows * band.horizontal.pitch) + 3 * MARGIN
    band.window = <const char**>(band.middle + band.group * band.middle_bytes)
    band.weights = <real*>(band.window + 2 * (job.window_taps + 1))
    return <char*>(band.weights + job.window_taps) - memory


cdef inline outlined separable_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef ResizeBand band = job.band
    cdef RowFilter* horizontal = &band.horizontal
    cdef idx task, rest, x, y, z, n, plane
    share_scratch(job, &band, <char*>scratch_of(&job.space, thread))
    band.vertical = &job.filters[1]
    band.unit_weight = 1
    for task in range(start, stop):
        x, rest = task % job.strips * job.strip_pixels, task // job.strips
        y, rest = rest % job.bands * job.band_rows, rest // job.bands
        z, rest = rest % job.out.shape[SLICE], rest // job.out.shape[SLICE]
        plane, n = rest % job.planes, rest // job.planes
        horizontal.slices, horizontal.columns = table_in_use(job, 0)[z], table_in_use(job, 2) + x
        horizontal.pixels = min(job.strip_pixels, job.out.shape[PIXEL] - x)
        band.lowest, band.source_bytes = bytes_under_strip(horizontal)
        if band.permutes:
            band.permutations = permutation_of(job, x * horizontal.channels // LANES)
            band.permuted_table = permuted_table_of(job, x * horizontal.channels // LANES)
        elif band.in_bytes:
            band.bytes.quads = quad_of(job, x)
        band.taps, band.rows = table_in_use(job, 1) + y, min(job.band_rows, job.out.shape[ROW] - y)
        band.source = place_of(&job.x, n, plane, horizontal.slices.first, 0, 0) + job.start
        band.out = place_of(&job.out, n, plane, z, y, x)
        if not IS_DOUBLE and band.bytes.halves_bicubic:
            halve_bicubic_band(&band, y)
        elif not IS_DOUBLE and band.bytes.halves:
            halve_band(&band)
        elif job.halves_grey:
            halve_grey_band(&band, job.filters[2].radius)
        elif job.vertical_first:
            vertical_then_horizontal(&band)
        else:
            horizontal_then_vertical(&band)
    if band.stream:
        stream_fence()


cdef inline void describe_rows(Separable* job, int layout) noexcept nogil:
    cdef RowFilter* horizontal = &job.band.horizontal
    cdef idx channels = 1 if layout == PLANAR else job.x.shape[CHANNEL], size = job.x.itemsize
    cdef idx channel_step = job.x.steps[CHANNEL] if channels > 1 else 1
    cdef idx extent = (channels - 1) * max(channel_step, -channel_step) + 1
    cdef idx pixel_step = job.x.steps[PIXEL] if job.x.shape[PIXEL] > 1 else extent
    cdef idx direction = -1 if pixel_step < 0 else 1
    horizontal.channels, horizontal.size, horizontal.max_value = channels, size, 255 if size == 1 else 65535
    horizontal.clips = is_integer(horizontal) and not job.band.in_bytes and job.filters[2].radius != LINEAR
    horizontal.mirrored, horizontal.slice_bytes = direction < 0, job.x.steps[SLICE] * size
    horizontal.pixel_step, horizontal.channel_step = direction * pixel_step, direction * channel_step
    horizontal.first_channel = extent - 1 if horizontal.channel_step < 0 else 0
    horizontal.samples = (job.x.shape[PIXEL] - 1) * horizontal.pixel_step + extent
    job.start, job.planes = -direction * horizontal.first_channel * size, job.x.shape[CHANNEL] // channels


cdef inline bint is_vertical_first(const Separable* job) noexcept nogil:
    cdef idx lost_rows = job.x.shape[ROW] - job.out.shape[ROW]
    if is_integer(&job.band.horizontal) and job.filters[1].radius != LINEAR:
        # What overshoots is clipped between the passes, so their order is Pillow's.
        return lost_rows > max(0, 2 * (job.x.shape[PIXEL] - job.out.shape[PIXEL]))
    return lost_rows > 0


cdef inline void plan_bytes(Separable* job, Job* base) noexcept nogil:
    cdef ByteFilter* bytes = &job.band.bytes
    cdef const RowFilter* horizontal = &job.band.horizontal
    cdef AxisFilter* along = &job.filters[2]
    fit_int16(&job.filters[1])
    if sums_in_shorts(&job.filters[1]):
        job.filters[1].places = 16
    fit_int16(along)
    bytes.part, bytes.shift = 12 if horizontal.pixel_step == 3 else 16, along.places
    bytes.halves_bicubic = (is_bicubic_halving(along) and is_bicubic_halving(&job.filters[1])
                            and horizontal.pixel_step == horizontal.channels and not (horizontal.mirrored
                                                                                      or job.vertical_first))
    bytes.halves = bytes.halves_bicubic or (is_linear_halving(along) and is_linear_halving(&job.filters[1]))
    plan_orders(bytes, horizontal)
    bytes.quad_bytes, job.quads_offset = sizeof(Quad) + 16 * (along.pitch // 2 + 1), base.shared_bytes
    base.shared_bytes += ceil_div(along.axis.size, 4) * bytes.quad_bytes
    # Beyond its room, a block is written, and a window's pairs are read with weights of zero.
    bytes.room = max(span_of(along, 4, False) // 2 + 2, COLUMN_VECTORS // horizontal.pixel_step)
    job.column_reals = ((bytes.room + along.pitch // 2 + 1) * horizontal.pixel_step + 2 * LANES) * LANES


cdef inline idx plan_permutations(Separable* job, Job* base) noexcept nogil:
    """Returns the number of vectors in a row of results, or 0 if their sources lie too far apart."""
    cdef ResizeBand* band = &job.band
    cdef idx samples = job.out.shape[PIXEL] * band.horizontal.channels, vectors = ceil_div(samples, LANES)
    band.permuted_taps = span_of(&job.filters[2], 1, job.backward)
    band.permutes = (not (band.many_channels or band.in_bytes or job.halves_grey)
                     and band.permuted_taps <= MOST_PERMUTED_TAPS and 2 * band.horizontal.samples <= 7
                     * samples)
    if not band.permutes:
        return 0
    job.permuted_offset = base.shared_bytes
    job.permutations_offset = job.permuted_offset + vectors * table_reals(band.permuted_taps) * sizeof(real)
    base.shared_bytes = job.permutations_offset + vectors * sizeof(Permutation)
    return vectors


cdef inline void plan_strips(Separable* job) noexcept nogil:
    cdef ResizeBand* band = &job.band
    cdef RowFilter* horizontal = &band.horizontal
    cdef const AxisFilter* along = &job.filters[2]
    cdef idx channels = horizontal.channels, width = job.out.shape[PIXEL], square = square_samples(horizontal)
    cdef idx window = span_of(&job.filters[1], 1, job.backward), size = 1 if band.in_bytes else sizeof(real)
    cdef idx source_pixel = horizontal.pixel_step * horizontal.size
    cdef bint single_rows = band.many_channels or band.bytes.halves or job.halves_grey
    band.group = PERMUTED_ROWS if band.permutes else 1 if single_rows else LANES
    band.ring_rows = band.group if job.vertical_first else round_up(window + band.group - 1, band.group)
    job.window_taps = window * span_of(&job.filters[0], 1, job.backward)
    cdef idx pixels = min(STRIP_BYTES, RING_BYTES // band.ring_rows) // (size * channels)
    if job.vertical_first:
        pixels = min(pixels, SOURCE_BYTES * width // (job.x.shape[PIXEL] * source_pixel))
    job.strip_pixels = even_share(width, max(pixels, 8 if band.many_channels else 64))
    job.strip_pixels = round_up(job.strip_pixels, 1 if band.many_channels else 16)
    job.strips = ceil_div(width, job.strip_pixels)
    cdef idx sources = span_of(along, job.strip_pixels, job.backward)
    horizontal.pitch = (ceil_div(job.strip_pixels * channels * size // sizeof(real) + LANES, 16) | 1) * 16
    horizontal.ahead = 4 * MARGIN if job.vertical_first else band.group * band.row_bytes
    band.middle_bytes = (sources * source_pixel // MARGIN + 14 | 1) * MARGIN if job.vertical_first else 0
    job.sums_reals = 0 if band.many_channels else channels * LANES * LANES
    if band.many_channels:
        job.column_reals = round_up(sources * channels + LANES, 16)
    elif band.permutes:
        band.permuted_pitch = round_up(sources * horizontal.pixel_step, 16) + 48
        job.column_reals = PERMUTED_ROWS * band.permuted_pitch + 16 * (2 * band.permuted_taps + 8)
    elif band.bytes.halves_bicubic:
        job.column_reals = BICUBIC_ROWS * pairs_pitch(job.strip_pixels * channels) // sizeof(real)
    elif not band.in_bytes:
        horizontal.ring_pixels = round_up(
            span_of(along, 1, job.backward) + ceil_div(square, horizontal.pixel_step), square)
        job.column_reals = horizontal.ring_pixels * horizontal.pixel_step * LANES


cdef inline void plan_bands(Separable* job, int team) noexcept nogil:
    cdef idx height = job.out.shape[ROW], group = job.band.group
    cdef idx tasks = job.out.shape[BATCH] * job.planes * job.out.shape[SLICE] * job.strips
    # Where the horizontal pass comes first, each band filters a window of rows again.
    cdef idx cheap_cuts = job.x.shape[ROW] // (4 * job.band.ring_rows)
    if job.vertical_first:
        cheap_cuts = height // group
    job.band_rows = ceil_div(height, clamp(cheap_cuts, ceil_div(team, tasks), cuts_for(tasks, team)))
    job.band_rows = round_up(job.band_rows, group if job.vertical_first else 1)
    job.bands = ceil_div(height, job.band_rows)


cdef inline outlined bind_separable(const Call* call, Job* base) noexcept nogil:
    cdef Separable* job = <Separable*>base.arguments
    cdef SeparableCall arguments = read_separable_call(call)
    cdef const View* out = &job.out
    cdef ResizeBand* band = &job.band
    cdef int axis
    job.x, job.out, job.backward = arguments.source[0], arguments.out[0], arguments.backward
    band.many_channels = arguments.layout == MANY_INTERLEAVED
    resolve_filter(&job.filters[0], &arguments.slices, &arguments.filter)
    resolve_filter(&job.filters[1], &arguments.rows, &arguments.filter)
    resolve_filter(&job.filters[2], &arguments.columns, &arguments.filter)
    for axis in range(3):
        job.table_offsets[axis] = base.shared_bytes
        base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.size)
        if job.backward:
            base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.length)
    band.in_bytes = not IS_DOUBLE and job.x.itemsize == 1 and not band.many_channels
    band.row_bytes, band.out_row_bytes = job.x.steps[ROW] * job.x.itemsize, out.steps[ROW] * out.itemsize
    band.out_pixel_step, band.row_advance = out.steps[PIXEL], ceil_div(job.x.shape[ROW], out.shape[ROW])
    job.quads_offset = band.bytes.quad_bytes = band.bytes.halves = band.bytes.halves_bicubic = 0
    describe_rows(job, arguments.layout)
    job.vertical_first = is_vertical_first(job)
    job.halves_grey = (job.vertical_first and has_even_windows(&job.filters[2])
                       and band.horizontal.pixel_step == band.out_pixel_step == 1
                       and not (job.backward or band.in_bytes or band.horizontal.clips
                                or band.horizontal.mirrored))
    if not IS_DOUBLE and band.in_bytes:
        plan_bytes(job, base)
    cdef idx permuted_vectors = plan_permutations(job, base)
    plan_strips(job)
    plan_bands(job, set_work(base, call, elements_of(&job.x) + elements_of(out)))
    base.thread_bytes = share_scratch(job, band, <char*>job)
    cdef idx steps = out.steps[BATCH] | out.steps[SLICE] | out.steps[ROW]
    steps |= out.steps[CHANNEL if arguments.layout == PLANAR else PIXEL]
    band.stream = not is_integer(&band.horizontal) and worth_streaming(call, out.data, elements_of(out),
                                                                       steps)
    add_phase(base, taps_worker, TABLE_TASKS, 1)
    if job.backward:
        add_phase(base, transposing_worker, 3, 1)
    elif band.in_bytes and not band.bytes.halves:
        add_phase(base, quads_worker, ceil_div(out.shape[PIXEL], 4), 64)
    if band.permutes:
        add_phase(base, permutations_worker, permuted_vectors, 64)
    add_phase(base, separable_worker,
              out.shape[BATCH] * job.planes * out.shape[SLICE] * job.bands * job.strips,
              GRAIN // (job.band_rows * job.strip_pixels * band.horizontal.channels))
