# Any convolution as a matrix product whose left factor is read in place from a small patch.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.cutting cimport Cut, Extent, block_and_split, cut_for_team, split_range
from fastnorm._native.common.image cimport Image, address, size_of, source_plane, stack_of
from fastnorm._native.common.lookahead cimport Lookahead, clear_lookahead, expect, spread_over
from fastnorm._native.common.product cimport (
    CHUNK, MOST_TERMS, NO_TAPS, PANEL, TAPS_LEFT, TAPS_RIGHT, Multiply, Product, steps_of)
from fastnorm._native.common.window cimport Window, origin, reach
from fastnorm._native.conv.output cimport (
    ConvOutput, emit, epilogue_on_box, epilogue_on_pixels, residual_at, set_work_each, start_convolution)
from fastnorm._native.conv.patch cimport (
    Patch, PatchAxis, add_tap_list, block_bytes, block_capacity, choose_patch, copy_patch, list_pixels,
    plan_patch)
from fastnorm._native.conv.shallow cimport Shallow, blocks_of, is_shallow, write_plain, write_taps_left
from fastnorm._native.runtime.job cimport Call, Job, Scratch, Worker, add_phase, outlined, scratch_of
from fastnorm._native.simd.vector cimport IS_HALF, LANES, elem, idx, real
from fastnorm.executor.signatures.convolution cimport ConvCall, read_conv_call

cdef struct Direct:
    Scratch space
    Patch patch
    Image x
    ConvOutput stage
    bint in_place  # the input serves as its own patch
    bint folded  # each plane is taken as one row
    bint is_large  # the arrays overflow the L3 cache; only then does looking ahead repay a shallow product
    int indirection
    Multiply multiply
    const real* filters  # [group][panel][channel, tap][output channel]; unpacked for direct_rows.pxd
    idx depth, groups, group_outputs
    idx blocks_down, blocks_across, splits
    bint by_rows
    idx l2_bytes

# A task's block of output pixels, and its share of the output channels.
cdef struct OutputBlock:
    idx n, top, left, rows, columns, group, split


cdef inline OutputBlock block_of(const Direct* job, idx task) noexcept nogil:
    cdef idx blocks = job.stage.out.batch * job.blocks_down * job.blocks_across
    cdef idx block, part
    block, part = block_and_split(task, blocks, job.groups * job.splits, job.by_rows)
    cdef idx top = block // job.blocks_across % job.blocks_down * job.patch.y.outputs
    cdef idx left = block % job.blocks_across * job.patch.x.outputs
    return OutputBlock(block // job.blocks_across // job.blocks_down, top, left,
                       min(job.patch.y.outputs, job.stage.out.height - top),
                       min(job.patch.x.outputs, job.stage.out.width - left), part // job.splits,
                       part % job.splits)


cdef inline const real* read_patch(const Direct* job, OutputBlock at, real* copy) noexcept nogil:
    cdef const Patch* patch = &job.patch
    if job.in_place:
        return <const real*>address(&job.x, at.n, at.group * patch.channels, origin(&patch.y.window, at.top),
                                    origin(&patch.x.window, at.left))
    copy_patch(copy, patch, &job.x, at.n, at.group * patch.channels, at.top, at.left)
    return copy


cdef inline outlined expect_around(const Direct* job, Lookahead* ahead, OutputBlock at, idx first, idx stop,
                                   idx steps) noexcept nogil:
    """Look ahead to this block's outputs and to the next block's inputs."""
    cdef const PatchAxis* down = &job.patch.y
    cdef const PatchAxis* across = &job.patch.x
    cdef idx top = at.top, left = at.left + across.outputs
    if left >= job.stage.out.width:
        top, left = top + down.outputs, 0
    clear_lookahead(ahead, job.l2_bytes)
    expect(ahead, &job.stage.out, at.n, at.group * job.group_outputs + first, stop - first, at.top, at.rows,
           at.left, at.columns)
    cdef idx source = source_plane(&job.patch.stack, &job.x, at.n, job.patch.stack.window.size - 1)
    if down.segments == across.segments == 1 and source >= 0:
        expect(ahead, &job.x, source, at.group * job.patch.channels, job.patch.channels,
               origin(&down.window, top), reach(&down.window, down.outputs), origin(&across.window, left),
               reach(&across.window, across.outputs))
    spread_over(ahead, steps)


cdef inline void epilogue_on_block(const Direct* job, OutputBlock at, idx channel,
                                   idx channels) noexcept nogil:
    cdef idx start = at.n * job.stage.out.width + at.left
    if job.stage.program and job.folded:
        epilogue_on_pixels(&job.stage, channel, channels, start, start + at.columns)
    elif job.stage.program:
        epilogue_on_box(&job.stage, at.n, channel, channels, at.top, at.rows, at.left, at.columns)


cdef inline bint spans_rows(const Image* image, idx columns) noexcept nogil:
    """Whether runs of this many pixels in neighbouring rows adjoin."""
    return image.data == NULL or image.row_step == columns * image.pixel_step


cdef inline outlined direct_block(const Direct* job, OutputBlock at, real* products) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef idx* starts = <idx*>(products + block_capacity(patch) * CHUNK)
    cdef idx rows = at.rows, columns = at.columns, y, first, count, stop
    cdef Lookahead ahead
    cdef Product product = Product(
        read_patch(job, at, <real*>(starts + block_capacity(patch))), starts, <idx*>job.space.shared, NULL,
        products, rows * columns, job.depth, 0, 0, even_share(job.depth, MOST_TERMS), False, &ahead, NULL)
    list_pixels(starts, patch, rows, columns)
    first, stop = split_range(job.group_outputs, PANEL, at.split, job.splits)
    expect_around(job, &ahead, at, first, stop, steps_of(&product, stop - first))
    if spans_rows(&job.stage.out, columns) and spans_rows(&job.stage.residual, columns):
        rows, columns = 1, rows * columns
    while first < stop:
        count = min(CHUNK, stop - first)
        product.columns = product.pitch = round_up(count, LANES)
        product.right = job.filters + (at.group * round_up(job.group_outputs, LANES) + first) * job.depth
        job.multiply(&product, job.indirection)
        for y in range(rows):
            emit(&job.stage, products + y * columns * product.columns, product.columns, at.n,
                 at.group * job.group_outputs + first, count, at.top + y, at.left, columns, 1)
        epilogue_on_block(job, at, at.group * job.group_outputs + first, count)
        first += CHUNK


cdef inline outlined shallow_block(const Direct* job, OutputBlock at, real* scratch) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef const ConvOutput* stage = &job.stage
    cdef idx* starts = <idx*>scratch
    cdef idx rows = at.rows, columns = at.columns, first, stop, y
    first, stop = split_range(job.group_outputs, PANEL, at.split, job.splits)
    cdef idx channel = at.group * job.group_outputs + first
    cdef Shallow product = Shallow(
        read_patch(job, at, <real*>(starts + block_capacity(patch))), NULL, <idx*>job.space.shared,
        job.filters + (at.group * round_up(job.group_outputs, LANES) + first) * job.depth,
        stage.bias + channel, NULL, NULL, 0, job.depth, stop - first, stage.residual.pixel_step,
        stage.out.pixel_step, stage.activation, NULL)
    cdef Lookahead ahead
    if job.is_large:
        product.lookahead = &ahead
        expect_around(job, &ahead, at, first, stop, blocks_of(rows * columns, stop - first))
    list_pixels(starts, patch, rows, columns)
    if spans_rows(&stage.out, columns) and spans_rows(&stage.residual, columns):
        rows, columns = 1, rows * columns
    for y in range(rows):
        product.starts, product.rows = starts + y * columns, columns
        product.out = address(&stage.out, at.n, channel, at.top + y, at.left)
        product.residual = residual_at(stage, at.n, channel, at.top + y, at.left)
        if job.indirection == NO_TAPS:
            write_plain(&product)
        else:
            write_taps_left(&product)
    epilogue_on_block(job, at, channel, stop - first)


cdef inline outlined direct_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Direct* job = <Direct*>context
    cdef idx task
    for task in range(start, stop):
        if is_shallow(job.depth) and not job.stage.out.planar:
            shallow_block(job, block_of(job, task), <real*>scratch_of(&job.space, thread))
        else:
            direct_block(job, block_of(job, task), <real*>scratch_of(&job.space, thread))


cdef inline outlined read_in_place(Patch* patch, const Image* x) noexcept nogil:
    patch.y.output_pitch = patch.y.window.stride * x.row_step
    patch.y.tap_pitch = patch.y.window.dilation * x.row_step
    patch.x.output_pitch = patch.x.window.stride * x.pixel_step
    patch.x.tap_pitch = patch.x.window.dilation * x.pixel_step
    patch.channel_pitch, patch.size = x.channel_step, 0


cdef inline bint needs_padding(const Window* window, idx outputs, idx length) noexcept nogil:
    return window.padding > 0 or reach(window, outputs) > length


cdef inline bint is_pointwise(const Window* window, idx outputs, idx length) noexcept nogil:
    return window.size == window.stride == 1 and window.padding == 0 and outputs == length


cdef inline outlined start_direct(const Call* call, const ConvCall* conv, Job* job) noexcept nogil:
    cdef Window down = conv.windows.down, across = conv.windows.across
    cdef Direct* direct = <Direct*>job.arguments
    cdef Image* x = &direct.x
    cdef Image* out = &direct.stage.out
    start_convolution(call, conv, job, x, &direct.stage)
    direct.filters, direct.l2_bytes = <const real*>conv.filters.data, call.l2_bytes
    direct.groups, direct.multiply = conv.groups, <Multiply>conv.multiply
    direct.group_outputs = out.channels // direct.groups
    direct.patch.stack = stack_of(conv.windows.deep, x, out)
    direct.depth = x.channels // direct.groups * direct.patch.stack.window.size * down.size * across.size
    direct.folded = (is_pointwise(&down, out.height, x.height) and is_pointwise(&across, out.width, x.width)
                     and spans_rows(x, x.width) and spans_rows(out, x.width)
                     and spans_rows(&direct.stage.residual, x.width))
    direct.is_large = (size_of(x) + size_of(out)) * <idx>sizeof(elem) > call.l3_bytes // 2
    if direct.folded:
        x.width = out.width = x.height * x.width
        x.height = out.height = 1
    set_work_each(job, call, &direct.stage, 1 + direct.depth / 16.0)


cdef inline outlined cut_blocks(Direct* job, int team, idx width_multiple) noexcept nogil:
    """Make the patch smaller, or split the output channels, until every thread has as much to do."""
    cdef Patch* patch = &job.patch
    cdef idx height = job.stage.out.height, width = job.stage.out.width
    cdef idx images = job.stage.out.batch * job.groups
    cdef idx rows = patch.y.outputs, columns = patch.x.outputs
    cdef Cut cut = Cut(rows if rows > 1 else columns, 1)
    cdef Extent extent = Extent(images * height, width, width_multiple, 1, job.group_outputs, 6, 4)
    if rows > 1:
        extent.products, extent.length = images * ceil_div(width, columns), height
        extent.multiple, extent.rows_each = 1, columns
    if not job.in_place:
        extent.left_cost += 16.0 * patch.size / (rows * columns * job.depth)
    job.by_rows = cut_for_team(&cut, &extent, team, (patch.channels + job.group_outputs) * sizeof(elem),
                               job.depth * sizeof(real)) and job.groups == 1
    if rows > 1:
        rows = cut.block
    else:
        columns = cut.block
    plan_patch(patch, patch.y.window, patch.x.window, rows, columns, patch.channels, job.x.planar,
               job.indirection == TAPS_RIGHT)
    if job.in_place:
        read_in_place(patch, &job.x)
    job.blocks_down, job.blocks_across = ceil_div(height, rows), ceil_div(width, columns)
    job.splits = cut.splits


cdef inline void add_blocks(Job* job, Worker worker) noexcept nogil:
    cdef const Direct* direct = <Direct*>job.arguments
    cdef idx blocks = direct.stage.out.batch * direct.blocks_down * direct.blocks_across
    if direct.indirection != NO_TAPS:
        add_tap_list(job)
    add_phase(job, worker, blocks * direct.groups * direct.splits, 1)


cdef inline outlined bind_direct(const Call* call, Job* job) noexcept nogil:
    cdef ConvCall conv = read_conv_call(call)
    cdef Window down = conv.windows.down, across = conv.windows.across
    cdef Direct* direct = <Direct*>job.arguments
    cdef const Image* x = &direct.x
    start_direct(call, &conv, job)
    cdef idx height = direct.stage.out.height, width = direct.stage.out.width
    choose_patch(&direct.patch, down, across, height, width, x.channels // direct.groups, x.planar,
                 call.l2_bytes)
    direct.in_place = not (IS_HALF or x.planar or direct.patch.stack.outputs
                           or needs_padding(&down, height, x.height)
                           or needs_padding(&across, width, x.width))
    direct.indirection = NO_TAPS if direct.depth == direct.patch.channels and not x.planar else TAPS_LEFT
    cut_blocks(direct, job.team, LANES if x.planar or direct.stage.out.planar else 2)
    job.thread_bytes = block_bytes(&direct.patch)
    add_blocks(job, direct_worker)
