# The gradient of Winograd's transformed filters, for tiles of 4.
#
# At each position in a tile it is the product of the transformed inputs, transposed, and the result's
# gradient, taken backwards through the output transform. A Job adds that up over some rows of tiles.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.image cimport Image, address
from fastnorm._native.common.product cimport PANEL, TAPS_LEFT, Product
from fastnorm._native.common.rows cimport fill, transpose_square
from fastnorm._native.conv.winograd_strips cimport (
    MOST_TILES, READ_PIXELS, STRIP_CHANNELS, STRIP_PITCH, STRIP_SIZE, Winograd, find_strip, odd_lines,
    read_tiles, start_winograd, strips_of, terms_of)
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.conv.winograd_transforms cimport transform_gradient
from fastnorm._native.runtime.job cimport Call, Job, add_phase, outlined, scratch_of, set_work
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vget, vload, vstore, vzero
from fastnorm.executor.signatures.winograd cimport WinogradGradientCall, read_winograd_gradient_call

cdef enum:
    TILE = 4
    POINTS = TILE + 2
    POSITIONS = POINTS * POINTS

# The shared scratch has the inputs, then the gradients as [position][panel][tile][channel], then the taps.
cdef struct WinogradGradient:
    Winograd forward  # its result is the gradient, and its filters are the sums: [position][slot][channel]
    idx first_row, rows, tiles, columns, input_strips, gradient_strips  # the strips of one row
    idx row_blocks


cdef inline real* gradients_of(const WinogradGradient* job, idx position, idx panel) noexcept nogil:
    cdef const Winograd* forward = &job.forward
    return (<real*>forward.space.shared + POSITIONS * forward.input_plane + position * forward.product_plane
            + panel * PANEL * job.tiles)


cdef inline idx* taps_of(const WinogradGradient* job) noexcept nogil:
    return <idx*>gradients_of(job, POSITIONS, 0)


cdef inline outlined read_gradient(const WinogradGradient* job, const TileRun* tiles, idx channel,
                                   real* strip) noexcept nogil:
    """Transforms one vector of the gradient's channels."""
    cdef const Image* grad = &job.forward.stage.out
    cdef idx pixels = min(tiles.tiles * TILE, grad.width - tiles.x), left = grad.channels - channel
    cdef idx x, t, i, j
    cdef idx width = min(PANEL, job.columns - channel // PANEL * PANEL), plane = job.forward.product_plane
    cdef real* to = gradients_of(job, 0, channel // PANEL) + tiles.first * width + channel % PANEL
    cdef const elem* source
    cdef real* row
    cdef vec values[TILE]
    for i in range(TILE):
        source, row, x = address(grad, tiles.n, channel, tiles.y + i, tiles.x), strip + i * STRIP_PITCH, 0
        while x < pixels and tiles.y + i < grad.height:
            if grad.planar:
                transpose_square(row + x * LANES, LANES, source + x, grad.channel_step, left, pixels - x)
                x += LANES
            else:
                vstore(row + x * LANES, vget(source + x * grad.pixel_step, left))
                x += 1
        fill(row + x * LANES, (tiles.tiles * TILE - x) * LANES, vzero())
    for x in range(tiles.tiles * TILE):
        for i in range(TILE):
            values[i] = vload(strip + i * STRIP_PITCH + x * LANES)
        transform_gradient(TILE, values, strip + x * LANES, STRIP_PITCH)
    for i in range(POINTS):
        for t in range(tiles.tiles):
            for j in range(TILE):
                values[j] = vload(strip + i * STRIP_PITCH + (t * TILE + j) * LANES)
            transform_gradient(TILE, values, to + i * POINTS * plane + t * width, plane)


cdef inline outlined transforms_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const WinogradGradient* job = <WinogradGradient*>context
    cdef const Winograd* forward = &job.forward
    cdef real* strip = <real*>scratch_of(&forward.space, thread)
    cdef idx strips = job.input_strips + job.gradient_strips, task, row, part, channel, layer, c, t
    cdef TileRun tiles
    for task in range(start, stop):
        row, part = task // strips, task % strips
        if part < job.input_strips:
            part += (job.first_row + row) * job.input_strips
            channel = find_strip(forward, part, READ_PIXELS, forward.x.channels, &tiles)
            tiles.first -= job.first_row * forward.tiles_across
            for layer in range(forward.stack.window.size):
                read_tiles(forward, &tiles, layer, channel, strip,
                           <real*>forward.space.shared + layer * forward.slot_pitch)
            for t in range(tiles.first, tiles.first + (0 if channel else tiles.tiles)):
                taps_of(job)[t] = t * forward.input_pitch
        else:
            part += (job.first_row + row) * job.gradient_strips - job.input_strips
            channel = find_strip(forward, part, READ_PIXELS, job.columns, &tiles)
            tiles.first -= job.first_row * forward.tiles_across
            for c from channel <= c < min(channel + STRIP_CHANNELS, job.columns) by LANES:
                read_gradient(job, &tiles, c, strip)


cdef inline outlined sums_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const WinogradGradient* job = <WinogradGradient*>context
    cdef const Winograd* forward = &job.forward
    cdef idx rows = forward.stack.window.size * forward.slot_pitch, panels = ceil_div(job.columns, PANEL)
    cdef idx task, position, panel, top
    cdef Product product = Product(NULL, &forward.starts[0], taps_of(job), NULL, NULL, 0, job.tiles, 0,
                                   job.columns, even_share(job.tiles, 96), job.first_row != 0, NULL, NULL)
    for task in range(start, stop):
        position, panel = task // job.row_blocks // panels, task // job.row_blocks % panels
        top = task % job.row_blocks * MOST_TILES
        product.left = <real*>forward.space.shared + position * forward.input_plane + top
        product.right = gradients_of(job, position, panel)
        product.result = <real*>forward.filters + (position * rows + top) * job.columns + panel * PANEL
        product.rows, product.columns = min(MOST_TILES, rows - top), min(PANEL, job.columns - panel * PANEL)
        forward.multiply(&product, TAPS_LEFT)


cdef inline outlined bind_gradient(const Call* call, Job* base) noexcept nogil:
    cdef WinogradGradientCall given = read_winograd_gradient_call(call)
    cdef WinogradGradient* job = <WinogradGradient*>base.arguments
    cdef Winograd* forward = &job.forward
    cdef idx i
    start_winograd(call, &given.conv, TILE, base, forward)
    job.first_row, job.rows = given.first_row, given.rows
    job.tiles, job.columns = job.rows * forward.tiles_across, round_up(forward.stage.out.channels, LANES)
    job.input_strips = strips_of(forward, 1, READ_PIXELS, forward.x.channels)
    job.gradient_strips = strips_of(forward, 1, READ_PIXELS, job.columns)
    job.row_blocks = ceil_div(forward.stack.window.size * forward.slot_pitch, MOST_TILES)
    forward.input_plane = odd_lines(job.tiles * forward.input_pitch)
    forward.product_plane = odd_lines(job.tiles * job.columns)
    for i in range(MOST_TILES):
        forward.starts[i] = i
    set_work(base, call, job.tiles * job.columns * 4.0 * (16 + terms_of(forward)))
    base.thread_bytes = STRIP_SIZE * sizeof(real)
    base.shared_bytes = (POSITIONS * (forward.input_plane + forward.product_plane) * sizeof(real)
                         + job.tiles * sizeof(idx))
    add_phase(base, transforms_worker, job.rows * (job.input_strips + job.gradient_strips), 2)
    add_phase(base, sums_worker, POSITIONS * ceil_div(job.columns, PANEL) * job.row_blocks, 1)
