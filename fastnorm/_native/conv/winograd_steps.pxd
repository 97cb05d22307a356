# The steps that a block of Winograd's tiles goes through: the guard, the transforms and the products.

from fastnorm._native.common.counting cimport even_share, round_up
from fastnorm._native.common.image cimport Image, source_plane
from fastnorm._native.common.lookahead cimport MOST_BOXES, Lookahead, expect
from fastnorm._native.common.product cimport CHUNK, MOST_TERMS, NO_TAPS, PANEL, TAPS_LEFT, Product
from fastnorm._native.conv.output cimport epilogue_on_box
from fastnorm._native.conv.winograd_guard cimport flag_uneven, guard_size
from fastnorm._native.conv.winograd_products cimport multiply_strips
from fastnorm._native.conv.winograd_strips cimport (
    MOST_TILES, READ_PIXELS, SHORT_RUN, STRIP_CHANNELS, STRIP_SIZE, Winograd, list_runs, read_tiles,
    write_tiles)
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport LANES, idx, real
from fastnorm.blas.sgemm cimport Sgemm, multiply_with_blas


cdef inline idx positions_of(const Winograd* job) noexcept nogil:
    return (job.tile + 2) * (job.tile + 2)


cdef inline idx strip_size(const Winograd* job) noexcept nogil:
    """The room for a strip, in reals. The guard uses the same room before the transforms do."""
    return max(<idx>STRIP_SIZE, guard_size(job))


cdef inline Product product_of(const Winograd* job, idx tiles, const idx* taps,
                               Lookahead* ahead) noexcept nogil:
    # The largest tile magnifies rounding most, so its sums are kept short.
    cdef idx block = even_share(job.terms, 96 if job.tile == 6 else MOST_TERMS)
    return Product(NULL, &job.starts[0], taps, NULL, NULL, tiles, job.terms, 0, 0,
                   round_up(block, STRIP_CHANNELS), False, ahead, NULL)


cdef inline void multiply_chunk(const Winograd* job, Product* product, idx channel, idx position,
                                idx positions, idx left_ahead) noexcept nogil:
    """Multiplies one position for the chunk of output channels from `channel` on."""
    product.columns = product.pitch = round_up(min(CHUNK, job.stage.out.channels - channel), LANES)
    product.right = job.filters + job.filter_depth * (channel * positions + position * product.columns)
    if job.by_strips:
        multiply_strips(product, job.strip_pitch, left_ahead)
    elif job.sgemm:
        multiply_with_blas(product, <Sgemm>job.sgemm, job.input_pitch)
    else:
        job.multiply(product, TAPS_LEFT if product.taps else NO_TAPS)


cdef inline void epilogue_on_run(const Winograd* job, const TileRun* tiles, idx channel,
                                 idx channels) noexcept nogil:
    """Runs the epilogue, if there is one. The dilation is then 1."""
    cdef const Image* out = &job.stage.out
    if job.stage.program:
        epilogue_on_box(&job.stage, tiles.n, channel, min(channels, out.channels - channel), tiles.y,
                        min(job.tile, out.height - tiles.y), tiles.x,
                        min(tiles.tiles * job.tile, out.width - tiles.x))


cdef inline outlined expect_tiles(const Winograd* job, Lookahead* ahead, idx first, idx count,
                                  bint output) noexcept nogil:
    cdef idx tile = job.tile, n, y, column, tiles, _row
    for _row in range(MOST_BOXES // 2 if job.dilation == 1 else 0):
        n, y = first // job.tiles_across // job.tiles_down, first // job.tiles_across % job.tiles_down * tile
        column = first % job.tiles_across
        tiles = min(count, job.tiles_across - column)
        if tiles and output:
            expect(ahead, &job.stage.out, n, 0, job.stage.out.channels, y, tile, column * tile, tiles * tile)
        elif tiles and (n := source_plane(&job.stack, &job.x, n, job.stack.window.size - 1)) >= 0:
            expect(ahead, &job.x, n, 0, job.x.channels, y - job.down.padding, tile + 2,
                   column * tile - job.across.padding, tiles * tile + 2)
        first, count = first + tiles, count - tiles


cdef inline idx plane_tiles(const Winograd* job) noexcept nogil:
    return job.tiles // job.stage.out.batch


cdef inline idx check_tiles(const Winograd* job, idx first_tile, idx tiles, idx iteration, real* scratch,
                            int* uneven_for) noexcept nogil:
    """Flags the uneven tiles, and returns how many are even.

    `uneven_for` counts for how many iterations each tile will go on reading a plane in which it is uneven.
    """
    cdef TileRun runs[MOST_TILES]
    cdef idx layers = job.stack.window.size, even = 0, layer, r, t
    cdef idx run_count = list_runs(job, first_tile, tiles, READ_PIXELS // job.tile, runs, NULL, False)
    for t in range(tiles):
        uneven_for[t] = max(uneven_for[t] - 1, 0) if iteration else 0
    for layer in range(layers - 1 if iteration else 0, layers):
        for r in range(run_count):
            flag_uneven(job, &runs[r], layer, scratch, uneven_for, layer + 1)
    for t in range(tiles):
        job.uneven[first_tile + t] = uneven_for[t] != 0
        even += uneven_for[t] == 0
    if even < tiles:
        job.any_uneven[0] = True
    return even


cdef inline void write_chunk(const Winograd* job, const TileRun* runs, idx run_count, idx first, real* strip,
                             const real* products, idx columns) noexcept nogil:
    cdef idx c, r
    for c from 0 <= c < columns by STRIP_CHANNELS:
        for r in range(run_count):
            write_tiles(job, &runs[r], first + c, strip, products + c, columns)
    for r in range(run_count):
        epilogue_on_run(job, &runs[r], first, CHUNK)


cdef inline void read_layer(const Winograd* job, const TileRun* runs, idx run_count, idx layer, real* strip,
                            real* inputs) noexcept nogil:
    cdef idx c, r
    for c from 0 <= c < job.x.channels by STRIP_CHANNELS:
        for r in range(run_count):
            read_tiles(job, &runs[r], layer, c, strip, inputs)


cdef inline idx tiles_read_at_once(const Winograd* job) noexcept nogil:
    return (<idx>READ_PIXELS if job.x.planar else <idx>SHORT_RUN) // job.tile


cdef inline (idx, idx, idx, idx) ring_task(const Winograd* job, idx task) noexcept nogil:
    """Returns its first tile and how many there are, its planes, and the tiles of a whole plane."""
    cdef idx depth = job.stage.out.depth, each = plane_tiles(job), first = task % job.blocks * job.block_tiles
    cdef idx top = task // job.blocks % job.segments * job.iterations
    cdef idx plane = task // job.blocks // job.segments * depth + top
    return plane * each + first, min(job.block_tiles, each - first), min(job.iterations, depth - top), each


cdef inline bint has_tall_blocks(const Winograd* job) noexcept nogil:
    """The product then takes twice the tiles in a step, and so has half the steps to look ahead in."""
    return job.by_strips and job.stage.out.channels <= PANEL // 2
