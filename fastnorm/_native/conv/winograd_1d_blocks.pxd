# Blocks of tiles for Winograd's method along one axis, and their way through the input transform.
#
# The transform runs down the columns of a *sheet*. An image is its own sheet. A signal with dilation d is
# folded into a sheet that is d pixels wide, so that each column is one of its interleaved signals.
# A tile is some outputs down one column.

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, odd_lines, round_up
from fastnorm._native.common.image cimport Image, Stack, address, source_plane, stack_of
from fastnorm._native.common.product cimport BLOCK_ROWS, Multiply
from fastnorm._native.common.rows cimport fill, transpose_square
from fastnorm._native.common.window cimport Window, origin, reach
from fastnorm._native.conv.output cimport ConvOutput, start_convolution
from fastnorm._native.conv.patch cimport PatchAxis, copy_pixel_row
from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, transform_input
from fastnorm._native.runtime.job cimport Call, Job, outlined
from fastnorm._native.simd.vector cimport IS_HALF, LANES, idx, real, vec, vload, vzero
from fastnorm.executor.signatures.convolution cimport ConvCall
from fastnorm.executor.signatures.winograd cimport Parts

# Some sheets, rows of tiles and columns.
cdef struct Box:
    idx sheets, rows, columns

cdef struct Block:
    Box first, size

cdef struct Sheets:
    Image x
    Stack stack
    ConvOutput stage
    Multiply multiply
    Parts parts
    bint is_signal
    Window down, across  # over a sheet
    Box whole, block, blocks  # all the tiles, those of the largest block, and how many blocks cover them
    # A product's terms are (part, layer, tap across, channel). At the last point it has only the long parts.
    idx depth, last_depth
    # Transformed inputs are [point][part, layer][sheet][row of tiles][input column][channel].
    idx pixel_pitch, part_plane, input_plane

# Rows of a sheet, as `count` runs of an image's pixels. Each starts (down, across) after the one before.
cdef struct Runs:
    idx n, y, x, count, length, down, across


cdef inline idx count_of(const Box* box) noexcept nogil:
    return box.sheets * box.rows * box.columns


cdef inline outlined start_sheets(const Call* call, const ConvCall* conv, const Parts* parts, Job* base,
                                  Sheets* job) noexcept nogil:
    cdef const Image* out = &job.stage.out
    cdef Window across = conv.windows.across
    start_convolution(call, conv, base, &job.x, &job.stage)
    job.stack, job.multiply = stack_of(conv.windows.deep, &job.x, out), <Multiply>conv.multiply
    job.parts, job.is_signal = parts[0], conv.windows.down.size == 1
    if job.is_signal:
        job.down, job.across = Window(across.size, across.stride, 1, 0), Window(1, 1, 1, across.padding)
        job.whole = Box(out.batch * out.height, ceil_div(out.width, parts.tile * across.dilation),
                        across.dilation)
    else:
        job.down, job.across = conv.windows.down, across
        job.whole = Box(out.batch, ceil_div(out.height, parts.tile), out.width)
    cdef idx each = job.stack.window.size * job.across.size * job.x.channels
    job.depth, job.last_depth = parts.firsts_count * each, parts.long * each
    # Multiples of 256 would put a product's rows in the same few cache sets.
    job.pixel_pitch = job.x.channels + (16 if job.x.channels % 256 == 0 else 0)


cdef inline outlined cut_sheets(Sheets* job, idx tiles) noexcept nogil:
    """Chooses blocks of about so many tiles, and lays their transformed inputs out."""
    cdef Box* block = &job.block
    block.columns = even_share(job.whole.columns, tiles)
    # Blocks hold whole blocks of the microkernel, and planes are transposed in whole squares.
    cdef idx multiple = 8 if job.x.planar or job.stage.out.planar else <int>BLOCK_ROWS
    block.columns = min(round_up(block.columns, multiple), job.whole.columns)
    block.rows = even_share(job.whole.rows, (tiles + tiles // 4) // block.columns)
    if block.rows < job.whole.rows and block.columns == 1:
        block.rows = tiles
    block.sheets = even_share(job.whole.sheets, tiles // (block.rows * block.columns))
    job.blocks = Box(ceil_div(job.whole.sheets, block.sheets), ceil_div(job.whole.rows, block.rows),
                     ceil_div(job.whole.columns, block.columns))
    job.part_plane = round_up(
        block.sheets * block.rows * reach(&job.across, block.columns) * job.pixel_pitch + LANES - 1, 16)
    job.input_plane = odd_lines(job.parts.firsts_count * job.stack.window.size * job.part_plane)


cdef inline Block block_at(const Sheets* job, idx number) noexcept nogil:
    cdef idx band = number // job.blocks.columns
    cdef Box first = Box(band // job.blocks.rows * job.block.sheets, band % job.blocks.rows * job.block.rows,
                         number % job.blocks.columns * job.block.columns)
    return Block(first, Box(min(job.block.sheets, job.whole.sheets - first.sheets),
                            min(job.block.rows, job.whole.rows - first.rows),
                            min(job.block.columns, job.whole.columns - first.columns)))


cdef inline Runs runs_of(const Sheets* job, idx sheet, idx top, idx rows, idx left,
                         idx columns) noexcept nogil:
    cdef idx height = job.stage.out.height, fold = job.whole.columns
    if not job.is_signal:
        return Runs(sheet, top, left, rows, columns, 1, 0)
    if columns == fold:
        rows, columns = 1, rows * columns
    return Runs(sheet // height, sheet % height, top * fold + left, rows, columns, 0, fold)


cdef inline Runs output_runs(const Sheets* job, const Block* block, idx sheet) noexcept nogil:
    return runs_of(job, block.first.sheets + sheet, block.first.rows * job.parts.tile,
                   block.size.rows * job.parts.tile, block.first.columns, block.size.columns)


cdef inline Runs input_runs(const Sheets* job, const Block* block, idx sheet, idx layer) noexcept nogil:
    """Their image is -1 if the layer is padding."""
    cdef Runs runs = runs_of(
        job, block.first.sheets + sheet, origin(&job.down, block.first.rows * job.parts.tile),
        reach(&job.down, block.size.rows * job.parts.tile), origin(&job.across, block.first.columns),
        reach(&job.across, block.size.columns))
    runs.n = source_plane(&job.stack, &job.x, runs.n, layer)
    return runs


cdef inline (idx, idx, idx, idx) clip_run(const Runs* runs, idx run, const Image* image) noexcept nogil:
    """Returns where a run starts, and the range of its pixels that lie on the image."""
    cdef idx y = runs.y + run * runs.down, x = runs.x + run * runs.across
    if runs.n < 0 or not 0 <= y < image.height:
        return y, x, 0, 0
    return y, x, clamp(-x, 0, runs.length), clamp(image.width - x, 0, runs.length)


cdef inline idx input_pixels(const Sheets* job) noexcept nogil:
    """The room for what a block reads of one sheet, in pixels. Copies are made in whole squares of LANES."""
    return reach(&job.down, job.block.rows * job.parts.tile) * reach(&job.across, job.block.columns) + LANES


cdef inline outlined copy_runs(real* to, idx pitch, const Image* image, const Runs* runs, idx channel,
                               idx channels) noexcept nogil:
    """Copies into to[pixel][channel], with zeros off the image. Each store may spill into the next."""
    cdef PatchAxis axis = PatchAxis(Window(1, 1, 1, 0), runs.length, 1, runs.length, 1, pitch, pitch, pitch)
    cdef idx last = (channels - 1) // LANES * LANES, run, y, x, start, stop, c, p
    for run in range(runs.count):
        y, x, start, stop = clip_run(runs, run, image)
        if start == stop:
            fill(to, runs.length * pitch, vzero())
        elif image.planar:
            fill(to, start * pitch, vzero())
            # The last channels go first, since they spill into the first ones of the next pixel.
            for c from last >= c >= 0 by LANES:
                for p from start <= p < stop by LANES:
                    transpose_square(to + p * pitch + c, pitch, address(image, runs.n, channel + c, y, x + p),
                                     image.channel_step, channels - c, stop - p)
            fill(to + stop * pitch, (runs.length - stop) * pitch, vzero())
        else:
            copy_pixel_row(to, address(image, runs.n, channel, y, 0), image, &axis, x, channels)
        to += runs.length * pitch


cdef inline const real* read_runs(const Sheets* job, const Runs* runs, real* copy) noexcept nogil:
    """Returns the pixels as a dense sheet, in place if they already lie so."""
    cdef const Image* x = &job.x
    if (not (IS_HALF or x.planar or x.channels % LANES) and x.pixel_step == job.pixel_pitch
            and runs.count == 1 and runs.n >= 0 and 0 <= runs.x <= x.width - runs.length):
        return <const real*>address(x, runs.n, 0, runs.y, runs.x)
    copy_runs(copy, job.pixel_pitch, x, runs, 0, x.channels)
    return copy


cdef inline void transform_rows(int points, const Sheets* job, const real* sheet, idx rows, idx row_size,
                                real* to) noexcept nogil:
    cdef vec values[MOST_POINTS]
    cdef idx step = job.down.stride * row_size, plane = job.input_plane, last, part, row, at
    cdef const real* source
    cdef real* target
    cdef int i
    for part in range(job.parts.firsts_count):
        # A short part has no use for its last point, whose input may lie past the sheet.
        last = (points - 1) * step if part < job.parts.long else 0
        for row in range(rows):
            source = sheet + job.parts.firsts[part] * row_size + row * job.parts.tile * step
            target = to + part * job.stack.window.size * job.part_plane + row * row_size
            for at from 0 <= at < row_size by LANES:
                for i in range(points - 1):
                    values[i] = vload(source + i * step + at)
                values[points - 1] = vload(source + last + at)
                transform_input(points, values, target + at, plane)


cdef inline outlined transform_block(const Sheets* job, const Block* block, real* copy,
                                     real* inputs) noexcept nogil:
    cdef idx rows = block.size.rows, row_size = reach(&job.across, block.size.columns) * job.pixel_pitch
    cdef idx sheet, layer
    cdef const real* source
    cdef real* to
    cdef Runs runs
    for sheet in range(block.size.sheets):
        for layer in range(job.stack.window.size):
            runs = input_runs(job, block, sheet, layer)
            source = read_runs(job, &runs, copy)
            to = inputs + layer * job.part_plane + sheet * rows * row_size
            if job.parts.points == 6:
                transform_rows(6, job, source, rows, row_size, to)
            elif job.parts.points == 8:
                transform_rows(8, job, source, rows, row_size, to)
            else:
                transform_rows(10, job, source, rows, row_size, to)


cdef inline outlined list_terms(const Sheets* job, idx* places) noexcept nogil:
    """Lists where each term lies in the transformed inputs, from a tile's place on."""
    cdef idx plane, tap, pixel, channel
    for plane in range(job.parts.firsts_count * job.stack.window.size):
        for tap in range(job.across.size):
            pixel = plane * job.part_plane + tap * job.across.dilation * job.pixel_pitch
            for channel in range(job.x.channels):
                places[channel] = pixel + channel
            places += job.x.channels


cdef inline void list_tiles(const Sheets* job, const Block* block, idx start, idx* places) noexcept nogil:
    cdef idx columns = block.size.columns, width = reach(&job.across, columns), row, column
    for row in range(block.size.sheets * block.size.rows):
        for column in range(columns):
            places[column] = start + (row * width + column * job.across.stride) * job.pixel_pitch
        places += columns
