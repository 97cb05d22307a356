# Direct convolution of planar images, with the lanes along the rows.
#
# It needs no transposing, and wastes no lanes on few output channels. Unless the product is shallow, the
# patch is taken as one long row, so the places between its rows are computed too, and dropped.

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport clamp, even_share, round_up
from fastnorm._native.common.cutting cimport split_range
from fastnorm._native.common.image cimport Image, address
from fastnorm._native.common.lookahead cimport Lookahead
from fastnorm._native.common.product cimport CHUNK, MOST_TERMS, PANEL, TAPS_RIGHT, Product, steps_of
from fastnorm._native.common.window cimport Window
from fastnorm._native.conv.direct cimport (
    Direct, OutputBlock, add_blocks, block_of, cut_blocks, epilogue_on_block, expect_around, needs_padding,
    read_patch, start_direct)
from fastnorm._native.conv.output cimport ConvOutput, residual_at, store_output
from fastnorm._native.conv.patch cimport Patch, plan_patch
from fastnorm._native.conv.shallow cimport Shallow, blocks_of, is_shallow, write_taps_right
from fastnorm._native.runtime.job cimport Call, Job, outlined, scratch_of
from fastnorm._native.simd.vector cimport IS_HALF, LANES, elem, idx, real, vec, vload, vsplat
from fastnorm.executor.signatures.convolution cimport ConvCall, read_conv_call

cdef enum:
    # Each is a stream of writes, of which the processor follows only so many.
    PLANES_AT_ONCE = 18


cdef inline idx flat_length(const Patch* patch, idx rows, idx columns) noexcept nogil:
    return round_up((rows - 1) * patch.y.output_pitch + columns, LANES)


cdef inline outlined emit_rows(const ConvOutput* stage, const real* block, idx pitch, idx n, idx channel,
                               idx top, idx rows, idx left, idx columns) noexcept nogil:
    cdef Activation activation = stage.activation
    cdef vec bias = vsplat(stage.bias[channel])
    cdef const elem* residual
    cdef elem* out
    cdef idx y, x
    for y in range(rows):
        out = address(&stage.out, n, channel, top + y, left)
        residual = residual_at(stage, n, channel, top + y, left)
        for x from 0 <= x < columns by LANES:
            store_output(out, residual, x, vload(block + y * pitch + x) + bias, columns - x, activation)


cdef inline outlined rows_block(const Direct* job, OutputBlock at, real* products) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef idx pitch = flat_length(patch, patch.y.outputs, patch.x.outputs), i, first, stop, channel
    cdef idx starts[CHUNK]
    cdef Lookahead ahead
    cdef Product product = Product(
        NULL, &starts[0], <idx*>job.space.shared, read_patch(job, at, products + (CHUNK + 1) * pitch + LANES),
        products, 0, job.depth, flat_length(patch, at.rows, at.columns), pitch,
        even_share(job.depth, MOST_TERMS), False, &ahead, NULL)
    for i in range(CHUNK):
        starts[i] = i * job.depth
    first, stop = split_range(job.group_outputs, PANEL, at.split, job.splits)
    product.rows = stop - first
    expect_around(job, &ahead, at, first, stop, steps_of(&product, product.columns))
    while first < stop:
        channel, product.rows = at.group * job.group_outputs + first, min(CHUNK, stop - first)
        product.left = job.filters + channel * job.depth
        job.multiply(&product, TAPS_RIGHT)
        for i in range(product.rows):
            emit_rows(&job.stage, products + i * pitch, patch.y.output_pitch, at.n, channel + i, at.top,
                      at.rows, at.left, at.columns)
        epilogue_on_block(job, at, channel, product.rows)
        first += CHUNK


cdef inline outlined shallow_rows(const Direct* job, OutputBlock at, real* scratch) noexcept nogil:
    cdef const ConvOutput* stage = &job.stage
    cdef const real* patch = read_patch(job, at, scratch)
    cdef idx starts[PLANES_AT_ONCE]
    cdef Shallow product = Shallow(NULL, &starts[0], <idx*>job.space.shared, NULL, NULL, NULL, NULL, 0,
                                   job.depth, at.columns, stage.residual.channel_step, stage.out.channel_step,
                                   stage.activation, NULL)
    cdef Lookahead ahead
    cdef idx first, stop, channel, i, y
    for i in range(PLANES_AT_ONCE):
        starts[i] = i * job.depth
    first, stop = split_range(job.group_outputs, PANEL, at.split, job.splits)
    if job.is_large:
        product.lookahead = &ahead
        expect_around(job, &ahead, at, first, stop, at.rows * blocks_of(stop - first, at.columns))
    while first < stop:
        channel, product.rows = at.group * job.group_outputs + first, min(PLANES_AT_ONCE, stop - first)
        product.left, product.bias = job.filters + channel * job.depth, stage.bias + channel
        for y in range(at.rows):
            product.right = patch + y * job.patch.y.output_pitch
            product.out = address(&stage.out, at.n, channel, at.top + y, at.left)
            product.residual = residual_at(stage, at.n, channel, at.top + y, at.left)
            write_taps_right(&product)
        epilogue_on_block(job, at, channel, product.rows)
        first += PLANES_AT_ONCE


cdef inline outlined rows_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Direct* job = <Direct*>context
    cdef idx task
    cdef idx columns = job.patch.x.outputs
    cdef bint is_strided = job.patch.y.window.stride * job.patch.x.window.stride > 1
    # Short rows that are taken one by one, or very few outputs, would leave too much of a block idle.
    cdef bint fills_blocks = job.group_outputs > 2 and 8 * columns >= 7 * round_up(columns, LANES)
    for task in range(start, stop):
        if is_shallow(job.depth) and (fills_blocks or is_strided):
            shallow_rows(job, block_of(job, task), <real*>scratch_of(&job.space, thread))
        else:
            rows_block(job, block_of(job, task), <real*>scratch_of(&job.space, thread))


cdef inline outlined bind_direct_rows(const Call* call, Job* job) noexcept nogil:
    cdef ConvCall conv = read_conv_call(call)
    cdef Window down = conv.windows.down, across = conv.windows.across
    cdef Direct* direct = <Direct*>job.arguments
    cdef const Image* x = &direct.x
    cdef Patch* patch = &direct.patch
    start_direct(call, &conv, job)
    cdef idx channels = x.channels // direct.groups
    cdef idx height = direct.stage.out.height, width = direct.stage.out.width
    # As many as stay in the cache, but few enough that a small image still makes several blocks.
    cdef idx copies = direct.depth // across.size if across.stride == 1 else direct.depth
    cdef idx pixels = call.l2_bytes // 4 // (copies * <idx>sizeof(real))
    pixels = clamp(min(pixels, height * width // 12) // 64, 1, 16) * 64
    cdef idx columns = min(round_up(even_share(width, pixels), 64), width)
    plan_patch(patch, down, across, even_share(height, pixels // columns), columns, channels, True, True)
    # In place, no vector may pass the end of a row, and the channels must spread over the cache's sets.
    direct.in_place = (not IS_HALF and height == 1 and width % LANES == 0 and direct.depth == channels
                       and across.stride == 1
                       and not patch.stack.outputs and not needs_padding(&down, height, x.height)
                       and not needs_padding(&across, width, x.width)
                       and x.channel_step * sizeof(real) % 512 != 0)
    direct.indirection = TAPS_RIGHT
    cut_blocks(direct, job.team, PANEL)
    cdef idx pitch = flat_length(patch, patch.y.outputs, patch.x.outputs)
    job.thread_bytes = ((CHUNK + 1) * pitch + LANES + patch.size) * sizeof(real)
    add_blocks(job, rows_worker)
