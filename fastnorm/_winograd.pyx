"""Winograd convolution: 3x3, stride 1. Images have the axes (batch, channel, row, pixel).

A thread takes a block of tiles through the input transform, one matrix product for each position
in a tile, and the output transform, so the intermediate values stay in its cache. Lanes run across
channels; a planar image is transposed a strip at a time.
"""

cdef enum:
    GATHERS = 0

include "_native/prelude.pxi"
include "_native/activation.pxi"
include "_native/epilogue.pxi"
include "blas/gemm.pxi"
include "_native/winograd_transforms.pxi"
include "_native/winograd_filters.pxi"

cdef enum:
    # A strip is [row][pixel][channel]: a run of tiles, one cache line of channels deep.
    STRIP_CHANNELS = 16
    STRIP_PIXELS = 50
    STRIP_PITCH = (STRIP_PIXELS + LANES + 1) * STRIP_CHANNELS
    MOST_TILES = 96

cdef struct Winograd:
    Image x
    Epilogue last
    const real* filters
    Sgemm sgemm  # null for the microkernel
    int tile
    idx pad_top, pad_left
    idx tiles_down, tiles_across, block_tiles, blocks, splits
    # Transformed inputs and products are both [position][tile][channel].
    idx input_pitch, input_plane, product_plane
    idx starts[MOST_TILES]
    Scratch space

# Tiles side by side in one row of an image.
cdef struct Run:
    idx n, y, x, tiles
    idx first  # within the block


cdef inline idx list_runs(const Winograd* job, idx first, idx count, Run* runs) noexcept nogil:
    cdef idx done = 0, listed = 0, row, column, tiles
    while done < count:
        row, column = (first + done) // job.tiles_across, (first + done) % job.tiles_across
        tiles = even_share(min(count - done, job.tiles_across - column), (STRIP_PIXELS - 2) // job.tile)
        runs[listed] = Run(row // job.tiles_down, row % job.tiles_down * job.tile, column * job.tile,
                           tiles, done)
        listed += 1
        done += tiles
    return listed


cdef inline void transpose_square(real* to, const elem* source, idx step, idx channels,
                                  idx pixels) noexcept nogil:
    cdef vec square[LANES]
    cdef idx i
    for i in range(LANES):
        square[i] = vget(source + i * step, pixels) if i < channels else vzero()
    vtranspose(square)
    for i in range(LANES):
        vstore(to + i * STRIP_CHANNELS, square[i])


cdef void load_strip_row(real* to, const Image* image, const elem* source, idx channels,
                         idx pixels) noexcept nogil:
    cdef idx step = image.channel_step, c, x
    for c from 0 <= c < channels by LANES:
        if not image.planar:
            for x in range(pixels):
                vstore(to + x * STRIP_CHANNELS + c, vget(source + x * image.pixel_step + c, channels - c))
        elif pixels >= LANES and channels - c >= LANES:
            for x from 0 <= x < pixels by LANES:
                x = min(x, pixels - LANES)
                transpose_square(to + x * STRIP_CHANNELS + c, source + c * step + x, step, LANES, LANES)
        else:
            for x from 0 <= x < pixels by LANES:
                transpose_square(to + x * STRIP_CHANNELS + c, source + c * step + x, step, channels - c,
                                 pixels - x)


cdef void load_strip(const Winograd* job, const Run* tiles, idx channel, real* strip) noexcept nogil:
    cdef const Image* image = &job.x
    cdef idx left = tiles.x - job.pad_left, pixels = tiles.tiles * job.tile + 2
    cdef idx start = clamp(-left, 0, pixels), stop = clamp(image.width - left, start, pixels), i, y
    cdef real* row
    for i in range(job.tile + 2):
        row, y = strip + i * STRIP_PITCH, tiles.y - job.pad_top + i
        if not 0 <= y < image.height:
            fill(row, pixels * STRIP_CHANNELS, vzero())
            continue
        fill(row, start * STRIP_CHANNELS, vzero())
        load_strip_row(row + start * STRIP_CHANNELS, image, address(image, tiles.n, channel, y, left + start),
                       min(STRIP_CHANNELS, image.channels - channel), stop - start)
        fill(row + stop * STRIP_CHANNELS, (pixels - stop) * STRIP_CHANNELS, vzero())


cdef inline void transform_strip_in(int tile, real* strip, idx tiles, idx channels, real* to, idx pitch,
                                    idx plane) noexcept nogil:
    cdef vec values[MOST_POINTS]
    cdef idx x, c, t, i, j
    # Down the columns first, in place: neighbouring tiles share two of them.
    for c from 0 <= c < channels by LANES:
        for x in range(tiles * tile + 2):
            for i in range(tile + 2):
                values[i] = vload(strip + i * STRIP_PITCH + x * STRIP_CHANNELS + c)
            transform_input(tile, values, strip + x * STRIP_CHANNELS + c, STRIP_PITCH)
    for i in range(tile + 2):
        for t in range(tiles):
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
    cdef idx channels = min(STRIP_CHANNELS, job.x.channels - channel)
    cdef real* to = inputs + tiles.first * job.input_pitch + channel
    load_strip(job, tiles, channel, strip)
    if job.tile == 2:
        transform_strip_in(2, strip, tiles.tiles, channels, to, job.input_pitch, job.input_plane)
    elif job.tile == 4:
        transform_strip_in(4, strip, tiles.tiles, channels, to, job.input_pitch, job.input_plane)
    else:
        transform_strip_in(6, strip, tiles.tiles, channels, to, job.input_pitch, job.input_plane)


cdef void write_tiles(const Winograd* job, const Run* tiles, idx channel, real* strip,
                      const real* products, idx pitch) noexcept nogil:
    cdef const Image* out = &job.last.out
    cdef idx channels = min(STRIP_CHANNELS, out.channels - channel), i
    products += tiles.first * pitch
    if job.tile == 2:
        transform_strip_out(2, strip, tiles.tiles, channels, products, pitch, job.product_plane)
    elif job.tile == 4:
        transform_strip_out(4, strip, tiles.tiles, channels, products, pitch, job.product_plane)
    else:
        transform_strip_out(6, strip, tiles.tiles, channels, products, pitch, job.product_plane)
    for i in range(min(job.tile, out.height - tiles.y)):
        emit(&job.last, strip + i * STRIP_PITCH, STRIP_CHANNELS, tiles.n, channel, channels, tiles.y + i,
             tiles.x, min(tiles.tiles * job.tile, out.width - tiles.x))


cdef void convolve_block(const Winograd* job, idx block, idx split, real* strip) noexcept nogil:
    cdef idx positions = (job.tile + 2) * (job.tile + 2), channels = job.x.channels
    cdef idx total = job.x.batch * job.tiles_down * job.tiles_across
    cdef idx first_tile = block * job.block_tiles, tiles = min(job.block_tiles, total - first_tile)
    cdef real* inputs = strip + MOST_POINTS * STRIP_PITCH
    cdef real* products = inputs + positions * job.input_plane
    cdef Run runs[MOST_TILES]
    cdef idx run_count = list_runs(job, first_tile, tiles, runs), r, c, position, first, stop
    # The largest tile magnifies rounding most, so its sums are kept short.
    cdef Product product = Product(NULL, &job.starts[0], NULL, NULL, NULL, tiles, channels, 0,
                                   even_share(channels, 96 if job.tile == 6 else 256))
    for c from 0 <= c < channels by STRIP_CHANNELS:
        for r in range(run_count):
            read_tiles(job, &runs[r], c, strip, inputs)
    first, stop = split_range(job.last.out.channels, split, job.splits)
    while first < stop:
        product.columns = round_up(min(CHUNK, stop - first), LANES)
        for position in range(positions):
            product.left = inputs + position * job.input_plane
            product.right = job.filters + (first * positions + position * product.columns) * channels
            product.result = products + position * job.product_plane
            if job.sgemm:
                multiply_with_blas(&product, job.sgemm, job.input_pitch)
            else:
                multiply(&product)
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


def convolve(x, bint planar, filters, int tile, idx block_tiles, tuple padding, size_t sgemm, out,
             bint planar_out, bias, residual, tuple activation):
    """`sgemm` is the address of BLAS's routine, or 0 for the microkernel."""
    cdef Winograd job
    cdef idx i, positions = (tile + 2) * (tile + 2)
    job.x, job.last = image_of(x, planar), epilogue_of(out, planar_out, bias, residual, activation)
    job.filters, job.sgemm, job.tile = <real*>aligned_data(filters), <Sgemm>sgemm, tile
    job.pad_top, job.pad_left = padding
    job.tiles_down, job.tiles_across = ceil_div(job.last.out.height, tile), ceil_div(job.last.out.width, tile)
    job.block_tiles = min(block_tiles, MOST_TILES)
    job.blocks = ceil_div(job.x.batch * job.tiles_down * job.tiles_across, job.block_tiles)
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
        run(winograd_worker, &job, job.blocks * job.splits, 1, team)
