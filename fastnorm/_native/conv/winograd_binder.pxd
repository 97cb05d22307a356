# Chooses how a Winograd convolution is shared out, and lays out the scratch for the workers of winograd.pxd.

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, odd_lines, round_up
from fastnorm._native.common.image cimport Image
from fastnorm._native.common.product cimport BLOCK_ROWS, CHUNK
from fastnorm._native.common.quantized cimport Quantizer, column_words
from fastnorm._native.common.window cimport Window
from fastnorm._native.conv.output cimport set_work_each
from fastnorm._native.conv.winograd cimport (
    block_worker, input_stage, output_stage, product_stage, quantizing_stage, ring_worker, taps_size)
from fastnorm._native.conv.winograd_depth cimport depth_bytes, depth_worker
from fastnorm._native.conv.winograd_steps cimport plane_tiles, positions_of, strip_size
from fastnorm._native.conv.winograd_strips cimport (
    MOST_TILES, READ_PIXELS, STRIP_CHANNELS, WRITTEN_PIXELS, Winograd, start_winograd, strips_of, terms_of)
from fastnorm._native.runtime.job cimport Call, Job, add_phase, outlined
from fastnorm._native.simd.vector cimport LANES, idx, real
from fastnorm.executor.signatures.winograd cimport GuardedCall, WinogradCall, read_winograd_call

cdef enum:
    MOST_SCRATCH = 12 << 20
    MOST_SHARED = 32 << 20


cdef inline bint has_few_tiles(const Winograd* job, int team) noexcept nogil:
    """Whether there are too few tiles for each thread to have a block that repays reading all the filters."""
    return job.tiles < team * (12 if terms_of(job) * job.stage.out.channels <= 1 << 14 else 24)


cdef inline idx block_size(const Winograd* job, int team) noexcept nogil:
    cdef idx channels = terms_of(job), outputs = job.stage.out.channels, tiles = job.tiles
    cdef idx tile_bytes = sizeof(real) * positions_of(job) * (channels + min(outputs, CHUNK))
    # Half the cache, unless so few tiles would leave the products waiting for the filters.
    cdef idx most = max(job.l2_bytes // 2 // tile_bytes // BLOCK_ROWS,
                        4 if channels * outputs <= 1 << 16 else 6)
    if positions_of(job) * channels * outputs * <idx>sizeof(real) <= job.l2_bytes // 2:
        # The filters stay in the cache beside a small block, and then nothing waits.
        most = max(job.l2_bytes // 4 // tile_bytes // BLOCK_ROWS // 2 * 2, 2)
    most = clamp(min(most * BLOCK_ROWS, MOST_SCRATCH // tile_bytes), 1, MOST_TILES)
    cdef idx blocks = ceil_div(tiles, most)
    if blocks >= 8 * team:
        return most
    # A few blocks: make them equal, and as many as share out evenly. The outputs may be split too.
    cdef idx splits = ceil_div(outputs, CHUNK) if has_few_tiles(job, team) else 1
    if most * tile_bytes < MOST_SCRATCH // 2:
        blocks = ceil_div(4 * tiles, 5 * most)
    while blocks * splits % team and tiles >= (blocks + 1) * BLOCK_ROWS:
        blocks += 1
    return min(ceil_div(tiles, blocks), MOST_TILES)


cdef inline idx splits_for(idx columns, idx blocks, int team) noexcept nogil:
    """Returns the number of tasks to cut the columns into, when the blocks would not share out evenly."""
    cdef idx chunks = ceil_div(columns, CHUNK), splits, best = 1
    cdef double cost, lowest = 0
    for splits in range(1, min(chunks, team) + 1):
        # Each task transforms the input again, at about a third of the cost of a chunk.
        cost = ceil_div(blocks * splits, team) * (ceil_div(chunks, splits) + 0.3)
        if splits == 1 or cost < lowest:
            best, lowest = splits, cost
    return best


cdef inline idx lay_out_planes(Winograd* job, idx tiles, idx chunks) noexcept nogil:
    """Returns the bytes that the transformed inputs and the products take."""
    job.input_plane = odd_lines(tiles * job.input_pitch)
    if job.by_strips:
        job.strip_pitch = odd_lines(tiles * STRIP_CHANNELS)
        job.input_plane = odd_lines(job.slot_pitch // STRIP_CHANNELS * job.strip_pitch)
    job.product_plane = odd_lines((tiles + 2) * min(CHUNK, round_up(job.stage.out.channels, LANES)))
    return positions_of(job) * (job.input_plane + chunks * job.product_plane) * sizeof(real)


cdef inline bint suits_rings(const Winograd* job) noexcept nogil:
    """With too few tiles in a plane, a block within one would not repay reading the filters."""
    cdef const Window* deep = &job.stack.window
    return (deep.size > 1 and deep.stride == deep.dilation == 1
            and plane_tiles(job) >= min(job.block_tiles, 24))


cdef inline idx cut_into_rings(Winograd* job, int team, idx planes_at_once) noexcept nogil:
    """Returns the number of tasks."""
    cdef idx each = plane_tiles(job), depth = job.stage.out.depth
    job.block_tiles = min(round_up(even_share(each, job.block_tiles), 2), job.block_tiles)
    job.blocks = ceil_div(each, job.block_tiles)
    job.segments = ceil_div(8 * team, job.stage.out.batch // depth * job.blocks)
    job.iterations = round_up(ceil_div(depth, min(job.segments, depth)), planes_at_once)
    job.segments, job.splits = ceil_div(depth, job.iterations), 1
    return job.stage.out.batch // depth * job.segments * job.blocks


cdef inline outlined bind_convolve(const Call* call, Job* job) noexcept nogil:
    cdef WinogradCall given = read_winograd_call(call)
    cdef GuardedCall guarded = given.guarded
    cdef Winograd* winograd = <Winograd*>job.arguments
    cdef const Image* out = &winograd.stage.out
    start_winograd(call, &guarded.conv, given.tile, job, winograd)
    winograd.gains, winograd.balance = <const real*>guarded.gains.data, <const real*>given.balance.data
    winograd.box_gains = winograd.gains + guarded.gains.steps[0]
    winograd.uneven, winograd.any_uneven = guarded.uneven.data, guarded.any_uneven.data
    winograd.sgemm, winograd.quantizer = <size_t>guarded.sgemm, <const Quantizer*>given.quantizer
    if winograd.quantizer:
        winograd.multiply = winograd.quantizer.multiply
        winograd.filter_depth = column_words(terms_of(winograd))
    if given.in_depth:
        winograd.terms = winograd.filter_depth = winograd.x.channels
        winograd.input_pitch = winograd.slot_pitch
    if not (winograd.sgemm or winograd.quantizer or winograd.terms > winograd.x.channels):
        winograd.by_strips, winograd.input_pitch = True, STRIP_CHANNELS
    cdef idx tiles = winograd.tiles, rows = tiles // winograd.tiles_across, i
    cdef idx chunks = ceil_div(out.channels, CHUNK)
    cdef int team = set_work_each(job, call, &winograd.stage, 4 + terms_of(winograd) / 4.0)
    job.thread_bytes = (strip_size(winograd) + taps_size(winograd)) * sizeof(real)
    # BLAS may round differently for another block size, and the bits must not follow the threads.
    if given.in_depth:
        winograd.block_tiles = block_size(winograd, 2 if winograd.sgemm else team)
        add_phase(job, depth_worker, cut_into_rings(winograd, team, 2), 1)
        lay_out_planes(winograd, winograd.block_tiles, 1)
        job.thread_bytes += depth_bytes(winograd)
    elif (team > 2 and not winograd.sgemm and has_few_tiles(winograd, team)
            and lay_out_planes(winograd, tiles, chunks) <= MOST_SHARED):
        # A product writes past a block of rows that is not whole, so only the last may be one.
        winograd.block_tiles = round_up(even_share(tiles, MOST_TILES), BLOCK_ROWS)
        winograd.blocks = ceil_div(tiles, winograd.block_tiles)
        job.shared_bytes = lay_out_planes(winograd, tiles, chunks)
        add_phase(job, input_stage, strips_of(winograd, rows, READ_PIXELS, winograd.x.channels), 2)
        if winograd.quantizer:
            add_phase(job, quantizing_stage, positions_of(winograd), 1)
        add_phase(job, product_stage, chunks * positions_of(winograd) * winograd.blocks, 1)
        add_phase(job, output_stage, strips_of(winograd, rows, WRITTEN_PIXELS, out.channels), 2)
    else:
        winograd.block_tiles = block_size(winograd, 2 if winograd.sgemm else team)
        if suits_rings(winograd):
            add_phase(job, ring_worker, cut_into_rings(winograd, team, 1), 1)
        else:
            winograd.blocks = ceil_div(tiles, winograd.block_tiles)
            winograd.splits = splits_for(out.channels, winograd.blocks, team)
            winograd.by_rows = not has_few_tiles(winograd, team)
            add_phase(job, block_worker, winograd.blocks * winograd.splits, 1)
        job.thread_bytes += lay_out_planes(winograd, winograd.block_tiles, 1)
    for i in range(winograd.block_tiles):
        winograd.starts[i] = i * winograd.input_pitch
