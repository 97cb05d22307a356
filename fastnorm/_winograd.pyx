"""Winograd convolution. Images have the axes (batch, channel, row, pixel).

A thread takes a block of tiles through the input transform, one matrix product for each position
in a tile, and the output transform, so the intermediate values stay in its cache. Lanes run across
channels; a planar image is transposed a strip at a time. With dilation d, the pixels that lie d
apart form d * d independent images, the phases.

Where there are too few tiles for that, the whole team takes all of them through one stage after another.

In a volume, the planes under a filter count as further channels. A task takes its block through a run of
planes, and keeps the transformed ones in a ring of slots, so that each is transformed once. Or else the
depth is transformed too; see winograd_depth.pxd.

Uneven tiles are flagged and not written; see winograd_guard.pxd. Other windows than 3x3 at stride 1 are
transformed along one axis only; see winograd_1d.pxd.
"""

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport split_range
from fastnorm._native.common.image cimport Image
from fastnorm._native.common.lookahead cimport Lookahead, clear_lookahead, spread_over
from fastnorm._native.common.product cimport BLOCK_ROWS, CHUNK, PANEL, Product, steps_of
from fastnorm._native.common.quantized cimport Quantizer, block_of_terms, column_words
from fastnorm._native.common.window cimport Window
from fastnorm._native.conv.output cimport set_work_each
from fastnorm._native.conv.winograd_1d cimport bind_winograd_1d
from fastnorm._native.conv.winograd_1d_gradient cimport bind_gradient_1d
from fastnorm._native.conv.winograd_depth cimport depth_bytes, depth_worker
from fastnorm._native.conv.winograd_gradient cimport bind_gradient
from fastnorm._native.conv.winograd_steps cimport (
    check_tiles, epilogue_on_run, expect_tiles, multiply_chunk, plane_tiles, positions_of, product_of,
    read_layer, ring_task, strip_size, tiles_read_at_once, write_chunk)
from fastnorm._native.conv.winograd_strips cimport (
    MOST_TILES, READ_PIXELS, STRIP_CHANNELS, WRITTEN_PIXELS, Winograd, find_strip, list_runs, odd_lines,
    read_tiles, start_winograd, strips_of, terms_of, write_tiles)
from fastnorm._native.conv.winograd_taps cimport bind_taps
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, filter_matrix
from fastnorm._native.runtime.job cimport Call, Job, add_phase, scratch_of
from fastnorm._native.simd.vector cimport LANES, idx, real
from fastnorm.executor.signatures.winograd cimport GuardedCall, WinogradCall, read_winograd_call

cdef enum:
    MOST_SCRATCH = 12 << 20
    MOST_SHARED = 32 << 20


cdef inline idx taps_size(const Winograd* job) noexcept nogil:
    """The room for the list of taps, in reals. It lies after the strip in a thread's scratch."""
    return 2 * round_up(terms_of(job), STRIP_CHANNELS) if job.stack.window.size > 1 else 0


cdef inline idx slot_of(const Winograd* job, idx layer, idx iteration) noexcept nogil:
    return (layer + iteration) % job.stack.window.size * job.slot_pitch


cdef const idx* list_taps(const Winograd* job, real* strip, idx iteration) noexcept nogil:
    """Lists where each (channel, layer) lies in a tile's slots. An image needs no list."""
    cdef idx layers = job.stack.window.size, layer, slot, channel
    cdef idx* taps = <idx*>(strip + strip_size(job)) if layers > 1 else NULL
    for layer in range(layers if taps else 0):
        slot = slot_of(job, layer, iteration)
        for channel in range(job.x.channels):
            taps[channel * layers + layer] = slot + channel
    return taps


cdef inline void multiply_position(const Winograd* job, Product* product, idx channel, idx position,
                                   const real* inputs, real* products) noexcept nogil:
    product.left = inputs + position * job.input_plane
    product.result = products + position * job.product_plane
    cdef bint overflows = positions_of(job) * job.input_plane * <idx>sizeof(real) > job.l2_bytes // 2
    multiply_chunk(job, product, channel, position, positions_of(job), job.input_plane if overflows else 0)


cdef inline void quantize_position(const Winograd* job, real* inputs, idx position, idx tiles) noexcept nogil:
    inputs += position * job.input_plane
    job.quantizer.rows(inputs, job.input_pitch, inputs, job.input_pitch, tiles, job.x.channels,
                       block_of_terms(job.x.channels), job.balance)


cdef void convolve_block(const Winograd* job, idx first_tile, idx tiles, idx iteration, idx split,
                         real* strip, int* uneven_for) noexcept nogil:
    """After iteration 0, the slots still hold the planes that the iteration before read."""
    cdef idx positions = positions_of(job), layers = job.stack.window.size, layer, position, first, stop
    cdef idx following = first_tile + (plane_tiles(job) if job.iterations else tiles)
    cdef real* inputs = strip + strip_size(job) + taps_size(job)
    cdef real* products = inputs + positions * job.input_plane
    cdef TileRun runs[MOST_TILES]
    cdef Lookahead ahead
    cdef bint is_tall = job.by_strips and job.stage.out.channels <= PANEL // 2
    cdef idx even = check_tiles(job, first_tile, tiles, iteration, strip, uneven_for)
    cdef char* skipped = job.uneven + first_tile if even < tiles else NULL
    # A ring keeps every tile in its slots, since a later iteration may need it.
    cdef bint is_ring = job.iterations != 0
    cdef idx run_count = list_runs(job, first_tile, tiles, tiles_read_at_once(job), runs,
                                   NULL if is_ring else skipped, True)
    cdef Product product = product_of(job, tiles if is_ring else even, list_taps(job, strip, iteration),
                                      &ahead)
    for layer in range(layers - 1 if iteration else 0, layers):
        read_layer(job, runs, run_count, layer, strip, inputs + slot_of(job, layer, iteration))
    if not even:
        return
    for position in range(positions if job.quantizer else 0):
        quantize_position(job, inputs, position, product.rows)
    first, stop = split_range(job.stage.out.channels, CHUNK, split, job.splits)
    run_count = list_runs(job, first_tile, tiles, WRITTEN_PIXELS // job.tile, runs, skipped, not is_ring)
    clear_lookahead(&ahead, job.l2_bytes)
    expect_tiles(job, &ahead, following, clamp(job.tiles - following, 0, tiles), False)
    if stop - first == job.stage.out.channels:
        expect_tiles(job, &ahead, first_tile, tiles, True)
    spread_over(&ahead, positions * steps_of(&product, stop - first) // (2 if is_tall else 1))
    product.lookahead = &ahead if ahead.lines else NULL
    while first < stop:
        for position in range(positions):
            multiply_position(job, &product, first, position, inputs, products)
        write_chunk(job, runs, run_count, first, strip, products, product.columns)
        first += CHUNK


cdef void block_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef int uneven_for[MOST_TILES]
    cdef idx task, first
    for task in range(start, stop):
        first = task % job.blocks * job.block_tiles
        convolve_block(job, first, min(job.block_tiles, job.tiles - first), 0, task // job.blocks,
                       <real*>scratch_of(&job.space, thread), uneven_for)


cdef void ring_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef idx task, first, tiles, planes, each, iteration
    cdef int uneven_for[MOST_TILES]
    for task in range(start, stop):
        first, tiles, planes, each = ring_task(job, task)
        for iteration in range(planes):
            convolve_block(job, first + iteration * each, tiles, iteration, 0,
                           <real*>scratch_of(&job.space, thread), uneven_for)


cdef inline real* shared_products(const Winograd* job, idx chunk) noexcept nogil:
    """The products lie after the transformed inputs."""
    return <real*>job.space.shared + positions_of(job) * (job.input_plane + chunk * job.product_plane)


cdef void input_stage(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef idx task, channel, layer
    cdef int uneven_for[MOST_TILES]
    cdef TileRun tiles
    for task in range(start, stop):
        channel = find_strip(job, task, READ_PIXELS, job.x.channels, &tiles)
        if channel == 0:
            check_tiles(job, tiles.first, tiles.tiles, 0, <real*>scratch_of(&job.space, thread), uneven_for)
        for layer in range(job.stack.window.size):
            read_tiles(job, &tiles, layer, channel, <real*>scratch_of(&job.space, thread),
                       <real*>job.space.shared + slot_of(job, layer, 0))


cdef void quantizing_stage(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef idx position
    for position in range(start, stop):
        quantize_position(job, <real*>job.space.shared, position, job.tiles)


cdef void product_stage(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef idx positions = positions_of(job), task, chunk, first, pitch
    cdef const idx* taps = list_taps(job, <real*>scratch_of(&job.space, thread), 0)
    cdef Product product
    for task in range(start, stop):
        chunk, first = task // job.blocks // positions, task % job.blocks * job.block_tiles
        pitch = round_up(min(CHUNK, job.stage.out.channels - chunk * CHUNK), LANES)
        product = product_of(job, min(job.block_tiles, job.tiles - first), taps, NULL)
        multiply_position(job, &product, chunk * CHUNK, task // job.blocks % positions,
                          <real*>job.space.shared + first * job.input_pitch,
                          shared_products(job, chunk) + first * pitch)


cdef void output_stage(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef idx outputs = job.stage.out.channels, task, channel, chunk, pending = 0, run_count, r
    cdef TileRun tiles
    cdef TileRun runs[MOST_TILES]
    for task in range(start, stop):
        channel = find_strip(job, task, WRITTEN_PIXELS, outputs, &tiles)
        chunk = channel // CHUNK
        run_count = list_runs(job, tiles.first, tiles.tiles, tiles.tiles, runs, job.uneven + tiles.first,
                              False)
        for r in range(run_count):
            runs[r].first += tiles.first
            write_tiles(job, &runs[r], channel, <real*>scratch_of(&job.space, thread),
                        shared_products(job, chunk) + channel % CHUNK,
                        round_up(min(CHUNK, outputs - chunk * CHUNK), LANES))
        pending += STRIP_CHANNELS
        if pending == CHUNK or channel + STRIP_CHANNELS >= outputs or task + 1 == stop:
            for r in range(run_count):
                epilogue_on_run(job, &runs[r], channel + STRIP_CHANNELS - pending, pending)
            pending = 0


cdef inline bint has_few_tiles(const Winograd* job, int team) noexcept nogil:
    """Whether there are too few tiles for each thread to have a block that repays reading all the filters."""
    return job.tiles < team * (12 if terms_of(job) * job.stage.out.channels <= 1 << 14 else 24)


cdef idx block_size(const Winograd* job, int team) noexcept nogil:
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
    cdef idx splits = ceil_div(outputs, CHUNK) if team <= 2 or has_few_tiles(job, team) else 1
    if most * tile_bytes < MOST_SCRATCH // 2:
        blocks = ceil_div(4 * tiles, 5 * most)
    while blocks * splits % team and tiles >= (blocks + 1) * BLOCK_ROWS:
        blocks += 1
    return min(ceil_div(tiles, blocks), MOST_TILES)


cdef idx splits_for(idx columns, idx blocks, int team) noexcept nogil:
    """Returns the number of tasks to cut the columns into, when the blocks would not share out evenly."""
    cdef idx chunks = ceil_div(columns, CHUNK), splits, best = 1
    cdef double cost, lowest = 0
    for splits in range(1, min(chunks, team) + 1):
        # Each task transforms the input again, at about a third of the cost of a chunk.
        cost = ceil_div(blocks * splits, team) * (ceil_div(chunks, splits) + 0.3)
        if splits == 1 or cost < lowest:
            best, lowest = splits, cost
    return best


cdef idx lay_out_planes(Winograd* job, idx tiles, idx chunks) noexcept nogil:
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


cdef idx cut_into_rings(Winograd* job, int team, idx planes_at_once) noexcept nogil:
    """Returns the number of tasks."""
    cdef idx each = plane_tiles(job), depth = job.stage.out.depth
    job.block_tiles = min(round_up(even_share(each, job.block_tiles), 2), job.block_tiles)
    job.blocks = ceil_div(each, job.block_tiles)
    job.segments = ceil_div(8 * team, job.stage.out.batch // depth * job.blocks)
    job.iterations = round_up(ceil_div(depth, min(job.segments, depth)), planes_at_once)
    job.segments, job.splits = ceil_div(depth, job.iterations), 1
    return job.stage.out.batch // depth * job.segments * job.blocks


cdef void bind_convolve(const Call* call, Job* job) noexcept nogil:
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
            add_phase(job, block_worker, winograd.blocks * winograd.splits, 1)
        job.thread_bytes += lay_out_planes(winograd, winograd.block_tiles, 1)
    for i in range(winograd.block_tiles):
        winograd.starts[i] = i * winograd.input_pitch


convolve = <size_t>bind_convolve
convolve_1d = <size_t>bind_winograd_1d
gradient = <size_t>bind_gradient
gradient_1d = <size_t>bind_gradient_1d
gradient_taps = <size_t>bind_taps


def filter_transform(int tile):
    """The matrix that takes 3 taps to tile + 2 points, as a flat list."""
    cdef double matrix[MOST_POINTS * 3]
    filter_matrix(tile + 2, 3, matrix)
    return [matrix[i] for i in range(3 * (tile + 2))]
