# Transforms the inputs and the result's gradient for winograd_sums.pxd, in tiles of 4 by 4.

from fastnorm._native.common.counting cimport odd_lines, round_up
from fastnorm._native.common.image cimport Image, address
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.common.rows cimport fill, transpose_square
from fastnorm._native.conv.winograd_strips cimport (
    READ_PIXELS, STRIP_CHANNELS, STRIP_PITCH, STRIP_SIZE, Winograd, find_strip, read_tiles, start_winograd,
    strips_of, terms_of)
from fastnorm._native.conv.winograd_sums cimport (
    GradientSums, add_sums, gradients_of, term_places, tile_places)
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.conv.winograd_transforms cimport transform_gradient
from fastnorm._native.runtime.job cimport Call, Job, add_phase, outlined, scratch_of, set_work
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vget, vload, vstore, vzero
from fastnorm.executor.signatures.winograd cimport WinogradGradientCall, read_winograd_gradient_call

cdef enum:
    TILE = 4
    POINTS = TILE + 2
    POSITIONS = POINTS * POINTS

cdef struct WinogradGradient:
    GradientSums sums
    Winograd forward  # its result is the gradient
    idx first_row, input_strips, gradient_strips  # the strips of one row


cdef inline outlined read_gradient(const WinogradGradient* job, const TileRun* tiles, idx channel,
                                   real* strip) noexcept nogil:
    """Transforms one vector of the gradient's channels."""
    cdef const Image* grad = &job.forward.stage.out
    cdef idx pixels = min(tiles.tiles * TILE, grad.width - tiles.x), left = grad.channels - channel
    cdef idx x, t, i, j
    cdef idx width = min(PANEL, job.sums.columns - channel // PANEL * PANEL)
    cdef idx plane = job.sums.gradient_plane
    cdef real* to = gradients_of(&job.sums, 0, channel // PANEL) + tiles.first * width + channel % PANEL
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
        transform_gradient(POINTS, TILE, values, strip + x * LANES, STRIP_PITCH)
    for i in range(POINTS):
        for t in range(tiles.tiles):
            for j in range(TILE):
                values[j] = vload(strip + i * STRIP_PITCH + (t * TILE + j) * LANES)
            transform_gradient(POINTS, TILE, values, to + i * POINTS * plane + t * width, plane)


cdef inline outlined transforms_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const WinogradGradient* job = <WinogradGradient*>context
    cdef const Winograd* forward = &job.forward
    cdef real* strip = <real*>scratch_of(&job.sums.space, thread)
    cdef idx strips = job.input_strips + job.gradient_strips, task, row, part, channel, layer, c, t
    cdef TileRun tiles
    for t in range(job.sums.terms if start == 0 else 0):
        term_places(&job.sums)[t] = t
    for task in range(start, stop):
        row, part = task // strips, task % strips
        if part < job.input_strips:
            part += (job.first_row + row) * job.input_strips
            channel = find_strip(forward, part, READ_PIXELS, forward.x.channels, &tiles)
            tiles.first -= job.first_row * forward.tiles_across
            for layer in range(forward.stack.window.size):
                read_tiles(forward, &tiles, layer, channel, strip,
                           <real*>job.sums.space.shared + layer * forward.slot_pitch)
            for t in range(tiles.first, tiles.first + (0 if channel else tiles.tiles)):
                tile_places(&job.sums)[t] = t * forward.input_pitch
        else:
            part += (job.first_row + row) * job.gradient_strips - job.input_strips
            channel = find_strip(forward, part, READ_PIXELS, job.sums.columns, &tiles)
            tiles.first -= job.first_row * forward.tiles_across
            for c from channel <= c < min(channel + STRIP_CHANNELS, job.sums.columns) by LANES:
                read_gradient(job, &tiles, c, strip)


cdef inline outlined bind_gradient(const Call* call, Job* base) noexcept nogil:
    cdef WinogradGradientCall given = read_winograd_gradient_call(call)
    cdef WinogradGradient* job = <WinogradGradient*>base.arguments
    cdef Winograd* forward = &job.forward
    cdef GradientSums* sums = &job.sums
    start_winograd(call, &given.conv, TILE, base, forward)
    sums.multiply, sums.sums = forward.multiply, <real*>forward.filters
    sums.accumulates = given.first_row != 0
    sums.positions, sums.terms = POSITIONS, forward.stack.window.size * forward.slot_pitch
    sums.tiles, sums.columns = given.rows * forward.tiles_across, round_up(forward.stage.out.channels, LANES)
    sums.input_plane = forward.input_plane = odd_lines(sums.tiles * forward.input_pitch)
    sums.inputs_size, sums.gradient_plane = POSITIONS * sums.input_plane, odd_lines(sums.tiles * sums.columns)
    sums.sums_plane, job.first_row = given.conv.filters.steps[0], given.first_row
    job.input_strips = strips_of(forward, 1, READ_PIXELS, forward.x.channels)
    job.gradient_strips = strips_of(forward, 1, READ_PIXELS, sums.columns)
    set_work(base, call, sums.tiles * sums.columns * 4.0 * (16 + terms_of(forward)))
    base.thread_bytes = STRIP_SIZE * sizeof(real)
    add_phase(base, transforms_worker, given.rows * (job.input_strips + job.gradient_strips), 2)
    add_sums(base)
