# The workers of Winograd convolution. winograd_binder.pxd cuts the tiles into their tasks.
#
# A thread takes a block of tiles through the input transform, one matrix product for each position
# in a tile, and the output transform, so the intermediate values stay in its cache. Lanes run across
# channels; a planar image is transposed a strip at a time. With dilation d, the pixels that lie d
# apart form d * d independent images, the phases.
#
# Where there are too few tiles for that, the whole team takes all of them through one stage after another.
#
# In a volume, the planes under a filter count as further channels. A task takes its block through a run of
# planes, and keeps the transformed ones in a ring of slots, so that each is transformed once. Or else the
# depth is transformed too; see winograd_depth.pxd.
#
# Uneven tiles are flagged and not written; see winograd_guard.pxd. Other windows than 3x3 at stride 1 are
# transformed along one axis only; see winograd_1d.pxd.

from fastnorm._native.common.counting cimport clamp, round_up
from fastnorm._native.common.cutting cimport block_and_split, split_range
from fastnorm._native.common.lookahead cimport Lookahead, clear_lookahead, spread_over
from fastnorm._native.common.product cimport CHUNK, Product, steps_of
from fastnorm._native.common.quantized cimport block_of_terms
from fastnorm._native.conv.winograd_steps cimport (
    check_tiles, epilogue_on_run, expect_tiles, has_tall_blocks, multiply_chunk, plane_tiles, positions_of,
    product_of, read_layer, ring_task, strip_size, tiles_read_at_once, write_chunk)
from fastnorm._native.conv.winograd_strips cimport (
    MOST_TILES, READ_PIXELS, STRIP_CHANNELS, WRITTEN_PIXELS, Winograd, find_strip, list_runs, read_tiles,
    terms_of, write_tiles)
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.runtime.job cimport outlined, scratch_of
from fastnorm._native.simd.vector cimport LANES, idx, real


cdef inline idx taps_size(const Winograd* job) noexcept nogil:
    """The room for the list of taps, in reals. It lies after the strip in a thread's scratch."""
    return 2 * round_up(terms_of(job), STRIP_CHANNELS) if job.stack.window.size > 1 else 0


cdef inline idx slot_of(const Winograd* job, idx layer, idx iteration) noexcept nogil:
    return (layer + iteration) % job.stack.window.size * job.slot_pitch


cdef inline const idx* list_taps(const Winograd* job, real* strip, idx iteration) noexcept nogil:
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


cdef inline outlined convolve_block(const Winograd* job, idx first_tile, idx tiles, idx iteration, idx split,
                                    real* strip, int* uneven_for) noexcept nogil:
    """After iteration 0, the slots still hold the planes that the iteration before read."""
    cdef idx positions = positions_of(job), layers = job.stack.window.size, layer, position, first, stop
    cdef idx following = first_tile + (plane_tiles(job) if job.iterations else tiles)
    cdef real* inputs = strip + strip_size(job) + taps_size(job)
    cdef real* products = inputs + positions * job.input_plane
    cdef TileRun runs[MOST_TILES]
    cdef Lookahead ahead
    cdef bint is_tall = has_tall_blocks(job)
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


cdef inline outlined block_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef int uneven_for[MOST_TILES]
    cdef idx task, block, split, first
    for task in range(start, stop):
        block, split = block_and_split(task, job.blocks, job.splits, job.by_rows)
        first = block * job.block_tiles
        convolve_block(job, first, min(job.block_tiles, job.tiles - first), 0, split,
                       <real*>scratch_of(&job.space, thread), uneven_for)


cdef inline outlined ring_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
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


cdef inline outlined input_stage(void* context, idx start, idx stop, int thread) noexcept nogil:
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


cdef inline outlined quantizing_stage(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef idx position
    for position in range(start, stop):
        quantize_position(job, <real*>job.space.shared, position, job.tiles)


cdef inline outlined product_stage(void* context, idx start, idx stop, int thread) noexcept nogil:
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


cdef inline outlined output_stage(void* context, idx start, idx stop, int thread) noexcept nogil:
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
