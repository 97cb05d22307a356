# Takes runs of Winograd tiles from an image through the input transform, and back through the output's.

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, count_below, round_up
from fastnorm._native.common.image cimport Image, Stack, address, size_of, source_plane, stack_of
from fastnorm._native.common.product cimport Multiply
from fastnorm._native.common.quantized cimport Quantizer
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.window cimport Window
from fastnorm._native.conv.activations cimport activate_cheaply, activate_in_place, is_smooth
from fastnorm._native.conv.output cimport ConvOutput, emit, residual_at, start_convolution
from fastnorm._native.conv.winograd_tiles cimport TileRun, count_alike, run_at
from fastnorm._native.conv.winograd_transforms cimport (
    MOST_POINTS, transform_input, transform_output, untransform)
from fastnorm._native.runtime.job cimport Call, Job, Scratch, outlined
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, idx, likely, prefetch_far, real, vec, vget, vget_spaced, vload, vput, vstore,
    vtranspose, vzero)
from fastnorm.executor.signatures.convolution cimport ConvCall

cdef enum:
    # A strip is [row][pixel][channel]: a run of tiles, one cache line of channels deep.
    STRIP_CHANNELS = 16
    STRIP_PIXELS = 64
    READ_PIXELS = STRIP_PIXELS - 2
    # A channels-last run is short, so that its strip stays in the L1 cache.
    SHORT_RUN = 24
    # Whole vectors, and whole tiles of any size.
    WRITTEN_PIXELS = 48
    STRIP_PITCH = (STRIP_PIXELS + LANES + 1) * STRIP_CHANNELS
    STRIP_SIZE = 8 * STRIP_PITCH  # a row for each point of the largest tile
    MOST_TILES = 96

cdef struct Winograd:
    Scratch space
    Image x
    Stack stack
    ConvOutput stage
    const real* filters
    const real* gains  # for winograd_guard.pxd, with zeros up to a whole strip
    const real* box_gains
    char* uneven  # a flag for each tile, which is then left for winograd_fallback.pxd
    char* any_uneven
    Multiply multiply
    const Quantizer* quantizer  # null unless the products are of int16
    const real* balance  # for the quantizer, a factor for each channel; may be null
    idx terms  # of each product
    idx filter_depth  # words in a column of the filters
    size_t sgemm  # BLAS's product, if that is to be used instead
    idx l2_bytes
    bint is_large  # the input overflows the L2 cache
    int tile
    Window down, across
    idx dilation
    idx tiles_down, tiles_across, tiles, block_tiles, blocks, splits
    bint by_rows
    idx iterations, segments  # a volume's planes form `segments` runs of `iterations` planes each
    # Transformed inputs are [position][strip][tile][channel] for winograd_products.pxd. For other products
    # they are [position][tile][slot][channel], with a slot for each tap of the stack.
    # Products are [position][tile][channel].
    bint by_strips
    idx slot_pitch, strip_pitch, input_pitch, input_plane, product_plane
    idx starts[MOST_TILES]


cdef inline idx list_runs(const Winograd* job, idx first, idx count, idx most, TileRun* runs,
                          const char* skipped, bint closes_gaps) noexcept nogil:
    """Leaves out the tiles that have a flag in `skipped`, if that is given."""
    cdef idx done = 0, kept = 0, listed = 0, row, column, tiles
    while done < count:
        row, column = (first + done) // job.tiles_across, (first + done) % job.tiles_across
        tiles = min(count - done, job.tiles_across - column, most)
        if skipped:
            tiles = count_alike(skipped + done, tiles)
        if not (skipped and skipped[done]):
            runs[listed] = run_at(job.tile, job.dilation, job.tiles_down, row, column, tiles,
                                  kept if closes_gaps else done)
            listed, kept = listed + 1, kept + tiles
        done += tiles
    return listed


cdef inline idx terms_of(const Winograd* job) noexcept nogil:
    return job.x.channels * job.stack.window.size


cdef inline idx strips_of(const Winograd* job, idx rows, idx pixels, idx channels) noexcept nogil:
    """Counts the strips that cover these rows of tiles, in runs of at most `pixels`."""
    return rows * ceil_div(job.tiles_across, pixels // job.tile) * ceil_div(channels, STRIP_CHANNELS)


cdef inline idx find_strip(const Winograd* job, idx number, idx pixels, idx channels,
                           TileRun* tiles) noexcept nogil:
    """Sets the tiles of the strip with this number, and returns its first channel."""
    cdef idx deep = ceil_div(channels, STRIP_CHANNELS), most = pixels // job.tile
    cdef idx across = ceil_div(job.tiles_across, most), column = number // deep % across * most
    cdef idx first = number // deep // across * job.tiles_across + column
    list_runs(job, first, min(most, job.tiles_across - column), most, tiles, NULL, False)
    tiles.first = first
    return number % deep * STRIP_CHANNELS


cdef inline outlined start_winograd(const Call* call, const ConvCall* conv, idx tile, Job* base,
                                    Winograd* job) noexcept nogil:
    """Sets the Job up for the packed float product. A binder may then choose another."""
    cdef const Image* out = &job.stage.out
    cdef Window down = conv.windows.down, across = conv.windows.across
    cdef idx d = down.dilation
    start_convolution(call, conv, base, &job.x, &job.stage)
    job.is_large = size_of(&job.x) * <idx>sizeof(elem) > 2 * call.l2_bytes
    job.stack, job.iterations = stack_of(conv.windows.deep, &job.x, out), 0
    job.filters, job.l2_bytes = <const real*>conv.filters.data, call.l2_bytes
    job.multiply, job.terms, job.filter_depth = <Multiply>conv.multiply, terms_of(job), terms_of(job)
    job.sgemm, job.quantizer = 0, NULL
    job.tile, job.dilation, job.down, job.across = tile, d, down, across
    job.tiles_down, job.tiles_across = ceil_div(out.height, tile * d), ceil_div(out.width, tile * d)
    job.tiles = out.batch * d * d * job.tiles_down * job.tiles_across
    job.slot_pitch = round_up(job.x.channels, STRIP_CHANNELS)
    job.input_pitch = job.stack.window.size * job.slot_pitch
    if job.input_pitch % 256 == 0:
        job.input_pitch += STRIP_CHANNELS
    job.by_strips, job.strip_pitch = False, STRIP_CHANNELS


cdef inline void transform_column(int tile, const elem* source, idx row_step, idx top, idx bottom, idx step,
                                  idx count, real* to) noexcept nogil:
    """Transform one vector down the rows [top, bottom) of a tile; the other rows are padding."""
    cdef vec values[MOST_POINTS]
    cdef vec spaced[MOST_POINTS]
    cdef idx i
    if likely(step == 1 and count >= LANES and bottom - top == tile + 2):
        for i in range(tile + 2):
            values[i] = vget(source + i * row_step, LANES)
    elif likely(step == 1 and bottom - top == tile + 2):
        for i in range(tile + 2):
            values[i] = vget(source + i * row_step, count)
    elif step == 1:
        for i in range(tile + 2):
            values[i] = vget(source + i * row_step, count) if top <= i < bottom else vzero()
    else:
        for i in range(tile + 2):
            spaced[i] = vget_spaced(source + i * row_step, step, count) if top <= i < bottom else vzero()
        # A copy, because that loop is too long to unroll and would keep `values` out of registers.
        for i in range(tile + 2):
            values[i] = spaced[i]
    transform_input(tile + 2, values, to, STRIP_PITCH)


cdef inline outlined transpose_strip(real* strip, idx rows, idx pixels, idx channels) noexcept nogil:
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


cdef inline void transform_columns_in(int tile, const Winograd* job, const TileRun* tiles, idx layer,
                                      idx channel, idx channels, real* strip) noexcept nogil:
    """Fill the strip, transformed down its columns, which neighbouring tiles share."""
    cdef Image image = job.x
    cdef idx width = tiles.tiles * tile + 2, d = job.dilation, row_step = image.row_step * d, x, c, i
    cdef idx y = tiles.y - job.down.padding, left = tiles.x - job.across.padding
    cdef idx start = count_below(0, left, d, width), pixels = count_below(image.width, left, d, width) - start
    cdef idx top = count_below(0, y, d, tile + 2), bottom = count_below(image.height, y, d, tile + 2)
    cdef idx plane = source_plane(&job.stack, &job.x, tiles.n, layer)
    if plane < 0:
        plane = pixels = 0
    cdef const elem* source = address(&image, plane, channel, y, left + start * d)
    cdef real* to = strip + start * STRIP_CHANNELS
    cdef bint fetches_next = job.is_large and channel + STRIP_CHANNELS < image.channels
    if image.planar:
        # Lanes run along the row, so that each plane is read in order; the squares are transposed after.
        for c in range(round_up(channels, LANES)):
            for x from 0 <= x < pixels by LANES:
                transform_column(tile, source + c * image.channel_step + x * d, row_step, top,
                                 bottom if c < channels else top, d, pixels - x,
                                 to + (x + c % LANES) * STRIP_CHANNELS + c // LANES * LANES)
        transpose_strip(to, tile + 2, pixels, channels)
    else:
        for x in range(pixels):
            if fetches_next:
                for i in range(tile + 2):
                    prefetch_far(source + x * d * image.pixel_step + i * row_step + channels)
            for c from 0 <= c < channels by LANES:
                transform_column(tile, source + x * d * image.pixel_step + c, row_step, top, bottom, 1,
                                 channels - c, to + x * STRIP_CHANNELS + c)
    for i in range(tile + 2 if pixels < width else 0):
        fill(strip + i * STRIP_PITCH, start * STRIP_CHANNELS, vzero())
        fill(to + i * STRIP_PITCH + pixels * STRIP_CHANNELS, (width - start - pixels) * STRIP_CHANNELS,
             vzero())


cdef inline void transform_strip_in(int tile, const Winograd* job, const TileRun* tiles, idx layer,
                                    idx channel, real* strip, real* inputs) noexcept nogil:
    cdef vec values[MOST_POINTS]
    cdef idx channels = min(STRIP_CHANNELS, job.x.channels - channel), count = tiles.tiles, c, t, i, j
    cdef idx pitch = job.input_pitch, plane = job.input_plane
    cdef real* to = inputs + tiles.first * pitch + channel // STRIP_CHANNELS * job.strip_pitch
    transform_columns_in(tile, job, tiles, layer, channel, channels, strip)
    for i in range(tile + 2):
        for t in range(count):
            for c from 0 <= c < channels by LANES:
                for j in range(tile + 2):
                    values[j] = vload(strip + i * STRIP_PITCH + (t * tile + j) * STRIP_CHANNELS + c)
                transform_input(tile + 2, values, to + i * (tile + 2) * plane + t * pitch + c, plane)


cdef inline void store_columns(int tile, const Winograd* job, const TileRun* tiles, idx channel,
                               const real* strip) noexcept nogil:
    """Transform a vector of channels down the strip's columns, straight into a channels-last result."""
    cdef const ConvOutput* stage = &job.stage
    cdef Activation activation = stage.activation
    cdef idx d = job.dilation, rows = count_below(stage.out.height, tiles.y, d, tile), x
    cdef idx step = d * stage.out.pixel_step, row_step = d * stage.out.row_step
    cdef idx residual_step = d * stage.residual.pixel_step, residual_row_step = d * stage.residual.row_step
    cdef elem* out = address(&stage.out, tiles.n, channel, tiles.y, tiles.x)
    cdef const elem* residual = residual_at(stage, tiles.n, channel, tiles.y, tiles.x)
    cdef vec bias = vload(stage.bias + channel)
    cdef vec values[MOST_POINTS]
    cdef int i
    for x in range(count_below(stage.out.width, tiles.x, d, tiles.tiles * tile)):
        untransform(tile + 2, tile, strip + x * STRIP_CHANNELS, STRIP_PITCH, values)
        for i in range(tile):
            values[i] = values[i] + bias
        if residual:
            for i in range(tile):
                if likely(i < rows):
                    values[i] = values[i] + vget(residual + x * residual_step + i * residual_row_step, LANES)
        activate_cheaply(tile, 1, values, activation)
        for i in range(tile):
            if likely(i < rows):
                vput(out + x * step + i * row_step, values[i], LANES)


cdef inline void transform_strip_out(int tile, const Winograd* job, const TileRun* run, idx channel,
                                     real* strip, const real* products, idx pitch) noexcept nogil:
    cdef const Image* out = &job.stage.out
    cdef idx channels = min(STRIP_CHANNELS, out.channels - channel), plane = job.product_plane
    cdef idx tiles = run.tiles, d = job.dilation, x, c, t, i
    cdef real* column
    for i in range(tile + 2):
        for t in range(tiles):
            for c from 0 <= c < channels by LANES:
                transform_output(tile + 2, tile, products + i * (tile + 2) * plane + t * pitch + c, plane,
                                 strip + i * STRIP_PITCH + t * tile * STRIP_CHANNELS + c, STRIP_CHANNELS)
    if not (out.planar or channels % LANES or (IS_HALF and is_smooth(job.stage.activation))):
        for c from 0 <= c < channels by LANES:
            store_columns(tile, job, run, channel + c, strip + c)
        for i in range(count_below(out.height, run.y, d, tile) if is_smooth(job.stage.activation) else 0):
            activate_in_place(address(out, run.n, channel, run.y + i * d, run.x),
                              count_below(out.width, run.x, d, tiles * tile), d * out.pixel_step, channels,
                              job.stage.activation.kind)
        return
    for c from 0 <= c < channels by LANES:
        for x in range(tiles * tile):
            column = strip + x * STRIP_CHANNELS + c
            transform_output(tile + 2, tile, column, STRIP_PITCH, column, STRIP_PITCH)
    for i in range(count_below(out.height, run.y, d, tile)):
        emit(&job.stage, strip + i * STRIP_PITCH, STRIP_CHANNELS, run.n, channel, channels, run.y + i * d,
             run.x, count_below(out.width, run.x, d, tiles * tile), d)


cdef inline outlined read_tiles(const Winograd* job, const TileRun* tiles, idx layer, idx channel,
                                real* strip, real* inputs) noexcept nogil:
    """`inputs` is the start of the slot for this layer of the stack."""
    if job.tile == 2:
        transform_strip_in(2, job, tiles, layer, channel, strip, inputs)
    elif job.tile == 4:
        transform_strip_in(4, job, tiles, layer, channel, strip, inputs)
    else:
        transform_strip_in(6, job, tiles, layer, channel, strip, inputs)


cdef inline outlined write_tiles(const Winograd* job, const TileRun* tiles, idx channel, real* strip,
                                 const real* products, idx pitch) noexcept nogil:
    products += tiles.first * pitch
    if job.tile == 2:
        transform_strip_out(2, job, tiles, channel, strip, products, pitch)
    elif job.tile == 4:
        transform_strip_out(4, job, tiles, channel, strip, products, pitch)
    else:
        transform_strip_out(6, job, tiles, channel, strip, products, pitch)
