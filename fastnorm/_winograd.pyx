"""Winograd convolution: 3x3, stride 1. Images have the axes (batch, channel, row, pixel).

A thread takes a block of tiles through the input transform, one matrix product for each position
in a tile, and the output transform, so the intermediate values stay in its cache. Lanes run across
channels; a planar image is transposed a strip at a time. With dilation d, the pixels that lie d
apart form d * d independent images, the phases.
"""

include "_native/prelude.pxi"
include "_native/flushing.pxi"
include "_native/activation.pxi"
include "_native/epilogue.pxi"
include "_native/lookahead.pxi"
include "blas/gemm.pxi"
include "_native/winograd_transforms.pxi"
include "_native/winograd_filters.pxi"

cdef enum:
    # A strip is [row][pixel][channel]: a run of tiles, one cache line of channels deep.
    STRIP_CHANNELS = 16
    STRIP_PIXELS = 64
    # Whole vectors, and whole tiles of any size.
    WRITTEN_PIXELS = 48
    STRIP_PITCH = (STRIP_PIXELS + LANES + 1) * STRIP_CHANNELS
    MOST_TILES = 96

cdef struct Winograd:
    Image x
    Epilogue last
    const real* filters
    Sgemm sgemm  # null for the microkernel
    int tile
    idx pad_top, pad_left
    idx dilation
    idx tiles_down, tiles_across, tiles, block_tiles, blocks, splits
    # Transformed inputs and products are both [position][tile][channel].
    idx input_pitch, input_plane, product_plane
    idx starts[MOST_TILES]
    Scratch space

# Tiles side by side in one row of an image, from the output (y, x) on.
cdef struct Run:
    idx n, y, x, tiles
    idx first  # within the block


cdef inline idx list_runs(const Winograd* job, idx first, idx count, idx most, Run* runs) noexcept nogil:
    cdef idx done = 0, listed = 0, d = job.dilation, row, column, tiles, phase
    while done < count:
        row, column = (first + done) // job.tiles_across, (first + done) % job.tiles_across
        tiles = min(count - done, job.tiles_across - column, most)
        phase = row // job.tiles_down
        runs[listed] = Run(phase // d // d, phase // d % d + row % job.tiles_down * job.tile * d,
                           phase % d + column * job.tile * d, tiles, done)
        listed += 1
        done += tiles
    return listed


cdef inline void transform_column(int tile, const elem* source, idx row_step, idx top, idx bottom, idx step,
                                  idx count, real* to) noexcept nogil:
    """Transform one vector down the rows [top, bottom) of a tile; the other rows are padding."""
    cdef vec values[MOST_POINTS]
    cdef idx i
    if likely(step == 1 and count >= LANES and bottom - top == tile + 2):
        for i in range(tile + 2):
            values[i] = vget(source + i * row_step, LANES)
    else:
        for i in range(tile + 2):
            values[i] = vget_spaced(source + i * row_step, step, count) if top <= i < bottom else vzero()
    transform_input(tile, values, to, STRIP_PITCH)


cdef void transpose_strip(real* strip, idx rows, idx pixels, idx channels) noexcept nogil:
    cdef vec square[LANES]
    cdef idx row, x, c, i
    cdef real* corner
    for row in range(rows):
        for x from 0 <= x < pixels by LANES:
            for c from 0 <= c < channels by LANES:
                corner = strip + row * STRIP_PITCH + x * STRIP_CHANNELS + c
                for i in range(LANES):
                    square[i] = vload(corner + i * STRIP_CHANNELS)
                vtranspose(square)
                for i in range(LANES):
                    vstore(corner + i * STRIP_CHANNELS, square[i])


cdef inline void transform_columns_in(int tile, const Winograd* job, const Run* tiles, idx channel,
                                      idx channels, real* strip) noexcept nogil:
    """Fill the strip, transformed down its columns, which neighbouring tiles share."""
    cdef Image image = job.x
    cdef idx left = tiles.x - job.pad_left, y = tiles.y - job.pad_top, width = tiles.tiles * tile + 2
    cdef idx d = job.dilation, start = count_below(0, left, d, width), x, c, i
    cdef idx pixels = count_below(image.width, left, d, width) - start
    cdef idx top = count_below(0, y, d, tile + 2), bottom = count_below(image.height, y, d, tile + 2)
    cdef const elem* source = address(&image, tiles.n, channel, y, left + start * d)
    cdef real* to = strip + start * STRIP_CHANNELS
    if image.planar:
        # Lanes run along the row, so that each plane is read in order; the squares are turned after.
        for c in range(round_up(channels, LANES)):
            for x from 0 <= x < pixels by LANES:
                transform_column(tile, source + c * image.channel_step + x * d, image.row_step * d, top,
                                 bottom if c < channels else top, d, pixels - x,
                                 to + (x + c % LANES) * STRIP_CHANNELS + c // LANES * LANES)
        transpose_strip(to, tile + 2, pixels, channels)
    else:
        for x in range(pixels):
            for c from 0 <= c < channels by LANES:
                transform_column(tile, source + x * d * image.pixel_step + c, image.row_step * d, top, bottom,
                                 1, channels - c, to + x * STRIP_CHANNELS + c)
    for i in range(tile + 2 if pixels < width else 0):
        fill(strip + i * STRIP_PITCH, start * STRIP_CHANNELS, vzero())
        fill(to + i * STRIP_PITCH + pixels * STRIP_CHANNELS, (width - start - pixels) * STRIP_CHANNELS,
             vzero())


cdef inline void transform_strip_in(int tile, const Winograd* job, const Run* tiles, idx channel, real* strip,
                                    real* inputs) noexcept nogil:
    cdef vec values[MOST_POINTS]
    cdef idx channels = min(STRIP_CHANNELS, job.x.channels - channel), count = tiles.tiles, c, t, i, j
    cdef idx pitch = job.input_pitch, plane = job.input_plane
    cdef real* to = inputs + tiles.first * pitch + channel
    transform_columns_in(tile, job, tiles, channel, channels, strip)
    for i in range(tile + 2):
        for t in range(count):
            for c from 0 <= c < channels by LANES:
                for j in range(tile + 2):
                    values[j] = vload(strip + i * STRIP_PITCH + (t * tile + j) * STRIP_CHANNELS + c)
                transform_input(tile, values, to + i * (tile + 2) * plane + t * pitch + c, plane)


cdef inline void transform_strip_out(int tile, real* strip, idx tiles, idx channels, const real* products,
                                     idx pitch, idx plane) noexcept nogil:
    cdef idx x, c, t, i
    cdef real* column
    for i in range(tile + 2):
        for t in range(tiles):
            for c from 0 <= c < channels by LANES:
                transform_output(tile, products + i * (tile + 2) * plane + t * pitch + c, plane,
                                 strip + i * STRIP_PITCH + t * tile * STRIP_CHANNELS + c, STRIP_CHANNELS)
    for c from 0 <= c < channels by LANES:
        for x in range(tiles * tile):
            column = strip + x * STRIP_CHANNELS + c
            transform_output(tile, column, STRIP_PITCH, column, STRIP_PITCH)


cdef void read_tiles(const Winograd* job, const Run* tiles, idx channel, real* strip,
                     real* inputs) noexcept nogil:
    if job.tile == 2:
        transform_strip_in(2, job, tiles, channel, strip, inputs)
    elif job.tile == 4:
        transform_strip_in(4, job, tiles, channel, strip, inputs)
    else:
        transform_strip_in(6, job, tiles, channel, strip, inputs)


cdef void write_tiles(const Winograd* job, const Run* tiles, idx channel, real* strip,
                      const real* products, idx pitch) noexcept nogil:
    cdef const Image* out = &job.last.out
    cdef idx channels = min(STRIP_CHANNELS, out.channels - channel), d = job.dilation, i
    products += tiles.first * pitch
    if job.tile == 2:
        transform_strip_out(2, strip, tiles.tiles, channels, products, pitch, job.product_plane)
    elif job.tile == 4:
        transform_strip_out(4, strip, tiles.tiles, channels, products, pitch, job.product_plane)
    else:
        transform_strip_out(6, strip, tiles.tiles, channels, products, pitch, job.product_plane)
    for i in range(count_below(out.height, tiles.y, d, job.tile)):
        emit(&job.last, strip + i * STRIP_PITCH, STRIP_CHANNELS, tiles.n, channel, channels, tiles.y + i * d,
             tiles.x, count_below(out.width, tiles.x, d, tiles.tiles * job.tile), d)


cdef void expect_tiles(const Winograd* job, Lookahead* ahead, idx first, idx count,
                       bint output) noexcept nogil:
    cdef idx tile = job.tile, n, y, column, tiles, _row
    for _row in range(MOST_REGIONS // 2 if job.dilation == 1 else 0):
        n, y = first // job.tiles_across // job.tiles_down, first // job.tiles_across % job.tiles_down * tile
        column = first % job.tiles_across
        tiles = min(count, job.tiles_across - column)
        if tiles and output:
            expect(ahead, &job.last.out, n, 0, job.last.out.channels, y, tile, column * tile, tiles * tile)
        elif tiles:
            expect(ahead, &job.x, n, 0, job.x.channels, y - job.pad_top, tile + 2,
                   column * tile - job.pad_left,
                   tiles * tile + 2)
        first, count = first + tiles, count - tiles


cdef void multiply_packed(const Product* product) noexcept nogil:
    multiply(product, NO_TAPS)


cdef void convolve_block(const Winograd* job, idx block, idx split, real* strip) noexcept nogil:
    cdef idx positions = (job.tile + 2) * (job.tile + 2), channels = job.x.channels
    cdef idx first_tile = block * job.block_tiles, tiles = min(job.block_tiles, job.tiles - first_tile)
    cdef real* inputs = strip + MOST_POINTS * STRIP_PITCH
    cdef real* products = inputs + positions * job.input_plane
    cdef Run runs[MOST_TILES]
    cdef Lookahead ahead
    cdef idx run_count = list_runs(job, first_tile, tiles, (STRIP_PIXELS - 2) // job.tile, runs)
    cdef idx r, c, position, first, stop
    # The largest tile magnifies rounding most, so its sums are kept short.
    cdef Product product = Product(NULL, &job.starts[0], NULL, NULL, NULL, tiles, channels, 0, 0,
                                   even_share(channels, 96 if job.tile == 6 else 256), False, &ahead)
    for c from 0 <= c < channels by STRIP_CHANNELS:
        for r in range(run_count):
            read_tiles(job, &runs[r], c, strip, inputs)
    first, stop = split_range(job.last.out.channels, split, job.splits)
    run_count = list_runs(job, first_tile, tiles, WRITTEN_PIXELS // job.tile, runs)
    clear_lookahead(&ahead)
    expect_tiles(job, &ahead, first_tile + tiles, min(tiles, job.tiles - first_tile - tiles), False)
    if stop - first == job.last.out.channels:
        expect_tiles(job, &ahead, first_tile, tiles, True)
    spread_over(&ahead, positions * steps_of(&product, stop - first))
    while first < stop:
        product.columns = product.pitch = round_up(min(CHUNK, stop - first), LANES)
        for position in range(positions):
            product.left = inputs + position * job.input_plane
            product.right = job.filters + (first * positions + position * product.columns) * channels
            product.result = products + position * job.product_plane
            if job.sgemm:
                multiply_with_blas(&product, job.sgemm, job.input_pitch)
            else:
                multiply_packed(&product)
        for c from 0 <= c < product.columns by STRIP_CHANNELS:
            for r in range(run_count):
                write_tiles(job, &runs[r], first + c, strip, products + c, product.columns)
        first += CHUNK


cdef void winograd_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef idx task
    for task in range(start, stop):
        convolve_block(job, task % job.blocks, task // job.blocks, <real*>scratch_of(&job.space, thread))


cdef inline idx odd_lines(idx reals) noexcept nogil:
    """An odd number of cache lines, so that rows at this pitch spread over the cache's sets."""
    return (ceil_div(reals, STRIP_CHANNELS) | 1) * STRIP_CHANNELS


def transform_filters(weight, int tile, bint for_blas):
    """Prepare contiguous float32 weights for `convolve` with the same tile and back end."""
    return transformed_filters(<real*>data_of(weight), len(weight), len(weight[0]), tile,
                               CHUNK if for_blas else PANEL)


def convolve(x, bint planar, filters, int tile, idx block_tiles, tuple windows, size_t sgemm, out,
             bint planar_out, bias, residual, tuple activation):
    """`sgemm` is the address of BLAS's routine, or 0 for the microkernel."""
    cdef Winograd job
    cdef idx i, positions = (tile + 2) * (tile + 2)
    job.x, job.last = image_of(x, planar), epilogue_of(out, planar_out, bias, residual, activation)
    job.filters, job.sgemm, job.tile = <real*>aligned_data(filters), <Sgemm>sgemm, tile
    job.pad_top, job.pad_left, job.dilation = windows[0].padding, windows[1].padding, windows[0].dilation
    job.tiles_down = ceil_div(job.last.out.height, tile * job.dilation)
    job.tiles_across = ceil_div(job.last.out.width, tile * job.dilation)
    job.tiles = job.x.batch * job.dilation * job.dilation * job.tiles_down * job.tiles_across
    job.block_tiles = min(block_tiles, MOST_TILES)
    job.blocks = ceil_div(job.tiles, job.block_tiles)
    cdef int team = team_for(<double>size_of(&job.last.out) * (4 + job.x.channels / 4.0))
    job.splits = splits_for(job.last.out.channels, job.blocks, team)
    job.input_pitch = round_up(job.x.channels, STRIP_CHANNELS)
    if job.input_pitch % 256 == 0:
        job.input_pitch += STRIP_CHANNELS
    job.input_plane = odd_lines(job.block_tiles * job.input_pitch)
    job.product_plane = odd_lines((job.block_tiles + 1) * min(CHUNK, round_up(job.last.out.channels, LANES)))
    for i in range(job.block_tiles):
        job.starts[i] = i * job.input_pitch
    _memory = reserve(
        &job.space,
        (MOST_POINTS * STRIP_PITCH + positions * (job.input_plane + job.product_plane)) * sizeof(real), team)
    with nogil:
        run_flushing(winograd_worker, &job, job.blocks * job.splits, 1, team)
