# Any convolution as a matrix product whose left factor is read in place from a small patch.

cdef enum:
    # Few enough for a panel of the filters to stay in the first cache.
    DIRECT_DEPTH = 256

cdef struct Direct:
    Image x
    Epilogue last
    Patch patch
    bint in_place  # the input serves as its own patch
    const real* filters  # [group][panel][channel, tap][output channel]; unpacked for direct_rows.pxi
    const idx* taps  # for each (channel, tap), its place in the patch
    idx depth, groups, group_outputs
    idx blocks_down, blocks_across, splits
    Scratch space

# A task's block of output pixels, and its share of the output channels.
cdef struct Place:
    idx n, top, left, rows, columns, group, split


cdef inline idx block_capacity(const Patch* patch) noexcept nogil:
    return round_up(patch.y.outputs * patch.x.outputs + LANES, 16)


cdef inline idx block_bytes(const Patch* patch) noexcept nogil:
    """For a chunk of channels of each pixel, the pixels' places, and the patch."""
    return block_capacity(patch) * (CHUNK * sizeof(real) + sizeof(idx)) + patch.size * sizeof(real)


cdef Patch choose_patch(Window down, Window across, idx height, idx width, idx channels,
                        bint planar) noexcept nogil:
    """The largest that leaves room in the cache for the filters, but not too small to repay reading them."""
    cdef idx pixels = 192, columns
    cdef Patch patch
    while pixels >= 16:
        columns = width if width <= pixels else min(round_up(even_share(width, pixels), 16), width)
        patch = plan_patch(down, across, even_share(height, pixels // columns), columns, channels, planar)
        if patch.size * <idx>sizeof(real) <= (L2 // 3 if pixels > 48 else 8 << 20):
            return patch
        pixels //= 2
    return plan_patch(down, across, 1, 1, channels, planar)


cdef inline Place place_of(const Direct* job, idx task) noexcept nogil:
    # Blocks vary fastest, so that a thread keeps to the same filters.
    cdef idx blocks = job.x.batch * job.blocks_down * job.blocks_across
    cdef idx part = task // blocks, block = task % blocks
    cdef idx top = block // job.blocks_across % job.blocks_down * job.patch.y.outputs
    cdef idx left = block % job.blocks_across * job.patch.x.outputs
    return Place(block // job.blocks_across // job.blocks_down, top, left,
                 min(job.patch.y.outputs, job.last.out.height - top),
                 min(job.patch.x.outputs, job.last.out.width - left), part // job.splits, part % job.splits)


cdef inline const real* read_patch(const Direct* job, Place at, real* copy) noexcept nogil:
    cdef const Patch* patch = &job.patch
    if job.in_place:
        return <const real*>address(&job.x, at.n, at.group * patch.channels, origin(&patch.y.window, at.top),
                                    origin(&patch.x.window, at.left))
    copy_patch(copy, patch, &job.x, at.n, at.group * patch.channels, at.top, at.left)
    return copy


cdef void expect_around(const Direct* job, Lookahead* ahead, Place at, idx first, idx stop,
                        idx steps) noexcept nogil:
    """Look ahead to this block's outputs and to the next block's inputs."""
    cdef const PatchAxis* down = &job.patch.y
    cdef const PatchAxis* across = &job.patch.x
    cdef idx top = at.top, left = at.left + across.outputs
    if left >= job.last.out.width:
        top, left = top + down.outputs, 0
    clear_lookahead(ahead)
    expect(ahead, &job.last.out, at.n, at.group * job.group_outputs + first, stop - first, at.top, at.rows,
           at.left, at.columns)
    if down.segments == across.segments == 1:
        expect(ahead, &job.x, at.n, at.group * job.patch.channels, job.patch.channels,
               origin(&down.window, top), reach(&down.window, down.outputs), origin(&across.window, left),
               reach(&across.window, across.outputs))
    spread_over(ahead, steps)


cdef void multiply_taps_left(const Product* product) noexcept nogil:
    multiply(product, TAPS_LEFT)


cdef inline bint spans_rows(const Image* image, idx columns) noexcept nogil:
    """Whether runs of this many pixels in neighbouring rows adjoin."""
    return image.data == NULL or image.row_step == columns * image.pixel_step


cdef void direct_block(const Direct* job, Place at, real* products) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef idx* starts = <idx*>(products + block_capacity(patch) * CHUNK)
    cdef idx rows = at.rows, columns = at.columns, y, first, count, stop
    cdef Lookahead ahead
    cdef Product product = Product(
        read_patch(job, at, <real*>(starts + block_capacity(patch))), starts, job.taps, NULL, products,
        rows * columns, job.depth, 0, 0, even_share(job.depth, DIRECT_DEPTH), False, &ahead)
    list_pixels(starts, patch, rows, columns)
    first, stop = split_range(job.group_outputs, at.split, job.splits)
    expect_around(job, &ahead, at, first, stop, steps_of(&product, stop - first))
    if spans_rows(&job.last.out, columns) and spans_rows(&job.last.residual, columns):
        rows, columns = 1, rows * columns
    while first < stop:
        count = min(CHUNK, stop - first)
        product.columns = product.pitch = round_up(count, LANES)
        product.right = job.filters + (at.group * round_up(job.group_outputs, LANES) + first) * job.depth
        multiply_taps_left(&product)
        for y in range(rows):
            emit(&job.last, products + y * columns * product.columns, product.columns, at.n,
                 at.group * job.group_outputs + first, count, at.top + y, at.left, columns, 1)
        first += CHUNK


cdef void direct_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Direct* job = <Direct*>context
    cdef idx task
    for task in range(start, stop):
        direct_block(job, place_of(job, task), <real*>scratch_of(&job.space, thread))


cdef void read_in_place(Patch* patch, const Image* x) noexcept nogil:
    patch.y.output_pitch = patch.y.window.stride * x.row_step
    patch.y.tap_pitch = patch.y.window.dilation * x.row_step
    patch.x.output_pitch = patch.x.window.stride * x.pixel_step
    patch.x.tap_pitch = patch.x.window.dilation * x.pixel_step
    patch.channel_pitch, patch.size = x.channel_step, 0


cdef inline bint needs_padding(const Window* window, idx outputs, idx length) noexcept nogil:
    return window.padding > 0 or reach(window, outputs) > length


cdef inline bint is_pointwise(const Window* window, idx outputs, idx length) noexcept nogil:
    return window.size == window.stride == 1 and window.padding == 0 and outputs == length


cdef void start_direct(Direct* job, Window down, Window across) noexcept:
    cdef Image* x = &job.x
    cdef Image* out = &job.last.out
    job.group_outputs = out.channels // job.groups
    job.depth = x.channels // job.groups * down.size * across.size
    if (is_pointwise(&down, out.height, x.height) and is_pointwise(&across, out.width, x.width)
            and spans_rows(x, x.width) and spans_rows(out, x.width) and spans_rows(&job.last.residual,
                                                                                   x.width)):
        x.width = out.width = x.height * x.width
        x.height = out.height = 1


cdef share_out_blocks(Direct* job, Worker worker, idx scratch_bytes):
    cdef int team = team_for(<double>size_of(&job.last.out) * (1 + job.depth / 16.0))
    job.blocks_down = ceil_div(job.last.out.height, job.patch.y.outputs)
    job.blocks_across = ceil_div(job.last.out.width, job.patch.x.outputs)
    cdef idx blocks = job.x.batch * job.blocks_down * job.blocks_across * job.groups
    job.splits = splits_for(job.group_outputs, blocks, team)
    taps = list_taps(&job.patch)
    job.taps = <idx*>aligned_data(taps)
    _memory = reserve(&job.space, scratch_bytes, team)
    with nogil:
        run_flushing(worker, job, blocks * job.splits, 1, team)


cdef convolve_across_channels(Direct* job, Window down, Window across):
    cdef const Image* x = &job.x
    cdef idx height = job.last.out.height, width = job.last.out.width
    job.patch = choose_patch(down, across, height, width, x.channels // job.groups, x.planar)
    job.in_place = not (IS_HALF or x.planar or needs_padding(&down, height, x.height)
                        or needs_padding(&across, width, x.width))
    if job.in_place:
        read_in_place(&job.patch, x)
    share_out_blocks(job, direct_worker, block_bytes(&job.patch))
