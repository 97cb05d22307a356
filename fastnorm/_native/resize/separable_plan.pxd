# How a filtered resize is cut into tasks, which kernels those use, and what scratch they need.

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, odd_lines, round_up
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.resize.bands cimport MARGIN, ResizeBand
from fastnorm._native.resize.filter_taps cimport LINEAR, AxisFilter, Taps, fit_int16, span_of
from fastnorm._native.resize.half_bicubic cimport BICUBIC_ROWS, is_bicubic_halving, pairs_pitch
from fastnorm._native.resize.half_bilinear cimport is_linear_halving
from fastnorm._native.resize.horizontal cimport RowFilter, square_samples
from fastnorm._native.resize.horizontal_bytes cimport ByteFilter, Quad, plan_orders
from fastnorm._native.resize.horizontal_permuted cimport PERMUTED_ROWS, Permutation, table_reals
from fastnorm._native.resize.samples cimport is_half, is_integer, sample_size
from fastnorm._native.resize.staging cimport COMPACTED, TRANSPOSED, UNSTAGED, Staging
from fastnorm._native.resize.two_taps cimport PIXEL_LANES
from fastnorm._native.resize.vertical_bytes cimport sums_in_shorts
from fastnorm._native.runtime.job cimport Job, Scratch, View
from fastnorm._native.simd.vector cimport LANES, idx, real
from fastnorm.executor.signatures.resize cimport SeparableCall

# The axes of the views.
cdef enum:
    BATCH, CHANNEL, SLICE, ROW, PIXEL

# As ChannelLayout in executor/signatures/resize.py.
cdef enum:
    PLANAR, FEW_INTERLEAVED, MANY_INTERLEAVED

cdef enum:
    STRIP_BYTES = 6144
    SOURCE_BYTES = 12288  # of a row under a strip
    BLENDED_PIXELS = 2048  # two_taps.pxd keeps no rows, and long ones are read ahead best
    RING_BYTES = 262144
    MOST_PERMUTED_TAPS = 12
    COLUMN_VECTORS = 256
    TABLE_TASKS = 16
    TILE_BYTES = 196608
    TILE_ROW_BYTES = 768  # of a transposed tile
    TILE_MARGIN = 256  # the passes read a little beyond their sources

cdef struct Separable:
    Scratch space
    View x, out
    AxisFilter filters[3]
    idx table_offsets[3]
    idx quads_offset, permutations_offset, permuted_offset
    ResizeBand band
    Staging staging
    idx sources_offset  # of the compacted windows' sources, in shared scratch
    idx tile_offset  # in a thread's scratch
    bint backward, vertical_first, halves_grey, blends_pixels
    idx start  # bytes from a row's first pixel to the first sample that is read
    idx planes, strip_pixels, strips, band_rows, bands
    idx column_reals, sums_reals, window_taps  # of a thread's scratch


cdef inline idx share_scratch(const Separable* job, ResizeBand* band, char* memory) noexcept nogil:
    """Divides a thread's scratch among its uses, and returns its size."""
    band.horizontal.ring = <real*>memory
    band.horizontal.sums = band.horizontal.ring + job.column_reals
    band.ring = band.horizontal.sums + job.sums_reals
    band.middle = <char*>(band.ring + band.ring_rows * band.horizontal.pitch) + 3 * MARGIN
    band.window = <const char**>(band.middle + band.group * band.middle_bytes)
    band.weights = <real*>(band.window + 2 * (job.window_taps + 1))
    return <char*>(band.weights + job.window_taps) - memory


cdef inline bint has_sparse_windows(const AxisFilter* kind, idx sample_bytes) noexcept nogil:
    """Compacting pays once the windows start twice their length apart, or for bytes three times."""
    cdef idx least_step = (3 if sample_bytes == 1 else 2) * 2 * kind.radius
    return kind.width == 1 and not kind.copies and kind.axis.length >= least_step * kind.axis.size


cdef inline bint suits_two_taps(const Separable* job, const SeparableCall* call) noexcept nogil:
    """A pixel should fill more than half of the lanes that are written."""
    cdef const View* x = &job.x
    return (job.vertical_first and call.layout == FEW_INTERLEAVED and not (job.backward or call.transposed)
            and job.filters[1].radius == LINEAR and job.filters[1].width == job.filters[2].width == 1
            and x.type == job.out.type == real_type() and x.shape[SLICE] == job.out.shape[SLICE] == 1
            and PIXEL_LANES <= LANES and x.steps[CHANNEL] == 1 and x.shape[PIXEL] > 1
            and PIXEL_LANES // 2 < x.shape[CHANNEL] == job.out.steps[PIXEL] <= x.steps[PIXEL] <= PIXEL_LANES)


cdef inline void choose_staging(Separable* job, Job* base, const SeparableCall* call) noexcept nogil:
    """If the source is staged, `job.x` then describes the rows of the tiles."""
    cdef Staging* staging = &job.staging
    cdef idx channels = 1 if call.layout == PLANAR else job.x.shape[CHANNEL], size = job.x.itemsize
    cdef bint channels_adjoin = channels == 1 or job.x.steps[CHANNEL] in (1, -1)
    staging.mode = TRANSPOSED if call.transposed else UNSTAGED
    staging.pixel_size, staging.row_step = channels * size, job.x.steps[ROW] * size
    staging.pixel_step, staging.taps = job.x.steps[PIXEL] * size, 2 * job.filters[2].radius
    if has_sparse_windows(&job.filters[2], size) and channels_adjoin and job.x.shape[SLICE] == 1:
        if not (job.backward or job.band.many_channels or job.blends_pixels):
            staging.mode, job.sources_offset = COMPACTED, base.shared_bytes
            staging.pieces = 1 if staging.pixel_step == staging.pixel_size else staging.taps
            base.shared_bytes += round_up(job.out.shape[PIXEL] * staging.pieces * sizeof(idx), MARGIN)
            job.filters[2].compacted_taps, job.band.row_advance = staging.taps, 0
            job.x.shape[PIXEL] = job.out.shape[PIXEL] * staging.taps
    if staging.mode != UNSTAGED:
        job.x.steps[PIXEL] = channels


cdef inline void describe_rows(Separable* job, int layout) noexcept nogil:
    cdef RowFilter* horizontal = &job.band.horizontal
    cdef idx channels = 1 if layout == PLANAR else job.x.shape[CHANNEL], size = job.x.itemsize
    cdef idx channel_step = job.x.steps[CHANNEL] if channels > 1 else 1
    cdef idx extent = (channels - 1) * max(channel_step, -channel_step) + 1
    cdef idx pixel_step = job.x.steps[PIXEL] if job.x.shape[PIXEL] > 1 else extent
    cdef idx direction = -1 if pixel_step < 0 else 1
    horizontal.type = real_type() if job.vertical_first and is_half(job.x.type) else job.x.type
    horizontal.channels, horizontal.size = channels, sample_size(horizontal.type)
    horizontal.clips = is_integer(job.x.type) and not job.band.in_bytes and job.filters[2].radius != LINEAR
    horizontal.mirrored, horizontal.slice_bytes = direction < 0, job.x.steps[SLICE] * size
    horizontal.pixel_step, horizontal.channel_step = direction * pixel_step, direction * channel_step
    horizontal.first_channel = extent - 1 if horizontal.channel_step < 0 else 0
    horizontal.samples = (job.x.shape[PIXEL] - 1) * horizontal.pixel_step + extent
    job.start, job.planes = -direction * horizontal.first_channel * size, job.x.shape[CHANNEL] // channels


cdef inline bint is_vertical_first(const Separable* job) noexcept nogil:
    cdef idx lost_rows = job.x.shape[ROW] - job.out.shape[ROW]
    if is_integer(job.x.type) and job.filters[1].radius != LINEAR:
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
                            and horizontal.pixel_step == horizontal.channels
                            and not (horizontal.mirrored or job.vertical_first))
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
    band.permutes = (not (band.many_channels or band.in_bytes or job.halves_grey or job.blends_pixels)
                     and band.permuted_taps <= MOST_PERMUTED_TAPS
                     and 2 * band.horizontal.samples <= 7 * samples)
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
    cdef bint single_rows = band.many_channels or band.bytes.halves or job.halves_grey or job.blends_pixels
    band.group = PERMUTED_ROWS if band.permutes else 1 if single_rows else LANES
    band.ring_rows = band.group if job.vertical_first else round_up(window + band.group - 1, band.group)
    job.window_taps = window * span_of(&job.filters[0], 1, job.backward)
    cdef idx pixels = min(STRIP_BYTES, RING_BYTES // band.ring_rows) // (size * channels)
    if job.blends_pixels:
        pixels = BLENDED_PIXELS
    elif job.vertical_first:
        pixels = min(pixels, SOURCE_BYTES * width // (job.x.shape[PIXEL] * source_pixel))
    pixels = max(pixels, 8 if band.many_channels else 64)
    if job.staging.mode == TRANSPOSED:
        pixels = clamp(TILE_ROW_BYTES * width // (job.x.shape[PIXEL] * job.staging.pixel_size), 16, pixels)
    job.strip_pixels = even_share(width, pixels)
    job.strip_pixels = round_up(job.strip_pixels, 1 if band.many_channels else 16)
    job.strips = ceil_div(width, job.strip_pixels)
    cdef idx sources = span_of(along, job.strip_pixels, job.backward)
    if job.staging.mode != UNSTAGED:
        band.row_bytes = job.staging.pitch = (sources * job.staging.pixel_size // MARGIN + 2 | 1) * MARGIN
    horizontal.pitch = odd_lines(job.strip_pixels * channels * size // sizeof(real) + LANES)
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


cdef inline idx rows_in_tile(const Separable* job) noexcept nogil:
    """Returns about how many rows of the result have their sources in a tile of the usual size."""
    cdef idx rows = TILE_BYTES // job.staging.pitch * job.out.shape[ROW] // job.x.shape[ROW]
    if job.staging.mode == COMPACTED:
        return max(rows, TILE_BYTES // job.staging.pitch // job.filters[1].pitch)
    return rows


cdef inline void add_tile(Separable* job, Job* base) noexcept nogil:
    """A table follows the tile, with an entry for each of its rows or each of the band's."""
    cdef Staging* staging = &job.staging
    staging.rows = span_of(&job.filters[1], job.band_rows, False)
    if staging.mode == COMPACTED:
        staging.rows = min(staging.rows, job.band_rows * job.filters[1].pitch)
    job.tile_offset = round_up(base.thread_bytes, MARGIN) + TILE_MARGIN
    base.thread_bytes = job.tile_offset + staging.rows * staging.pitch + TILE_MARGIN
    base.thread_bytes += max(staging.rows, job.band_rows) * sizeof(Taps)


cdef inline void plan_bands(Separable* job, int team) noexcept nogil:
    cdef idx height = job.out.shape[ROW], group = job.band.group
    cdef idx tasks = job.out.shape[BATCH] * job.planes * job.out.shape[SLICE] * job.strips
    # Where the horizontal pass comes first, each band filters a window of rows again.
    cdef idx cheap_cuts = job.x.shape[ROW] // (4 * job.band.ring_rows)
    if job.vertical_first:
        cheap_cuts = height // group
    job.band_rows = ceil_div(height, clamp(cheap_cuts, ceil_div(team, tasks), cuts_for(tasks, team)))
    if job.staging.mode != UNSTAGED:
        job.band_rows = even_share(height, min(job.band_rows, max(rows_in_tile(job), group)))
    job.band_rows = round_up(job.band_rows, group if job.vertical_first else 1)
    job.bands = ceil_div(height, job.band_rows)
