# Any convolution as a matrix product whose left factor is read in place from a small patch.

cdef enum:
    # Few enough for a panel of the filters to stay in the first cache.
    DIRECT_DEPTH = 256

cdef struct Direct:
    Image x
    Epilogue last
    Patch patch
    bint in_place  # the input serves as its own patch
    const real* filters  # [group][panel][channel, tap][output channel]
    const idx* taps  # for each (channel, tap), its place in the patch
    idx depth, groups, group_outputs
    idx blocks_down, blocks_across, splits
    Scratch space


cdef inline idx block_capacity(const Patch* patch) noexcept nogil:
    return round_up(patch.y.outputs * patch.x.outputs + LANES, 16)


cdef void direct_block(const Direct* job, idx n, idx top, idx left, idx group, idx split,
                       real* products) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef const Image* out = &job.last.out
    cdef idx rows = min(patch.y.outputs, out.height - top), columns = min(patch.x.outputs, out.width - left)
    cdef idx* starts = <idx*>(products + block_capacity(patch) * CHUNK)
    cdef real* copy = <real*>(starts + block_capacity(patch))
    cdef idx y, x, first, count, stop
    cdef Product product = Product(
        copy, starts, job.taps, NULL, products, rows * columns, job.depth, 0,
        even_share(job.depth, DIRECT_DEPTH))
    if job.in_place:
        product.left = <const real*>address(
            &job.x, n, group * patch.channels, origin(&patch.y.window, top), origin(&patch.x.window, left))
    else:
        copy_patch(copy, patch, &job.x, n, group * patch.channels, top, left)
    for y in range(rows):
        for x in range(columns):
            starts[y * columns + x] = y * patch.y.output_pitch + x * patch.x.output_pitch

    if columns * out.pixel_step == out.row_step and (
            job.last.residual.data == NULL
            or columns * job.last.residual.pixel_step == job.last.residual.row_step):
        rows, columns = 1, rows * columns
    first, stop = split_range(job.group_outputs, split, job.splits)
    while first < stop:
        count = min(CHUNK, stop - first)
        product.columns = round_up(count, LANES)
        product.right = job.filters + (group * round_up(job.group_outputs, LANES) + first) * job.depth
        multiply(&product)
        for y in range(rows):
            emit(&job.last, products + y * columns * product.columns, product.columns, n,
                 group * job.group_outputs + first, count, top + y, left, columns)
        first += CHUNK


cdef void direct_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Direct* job = <Direct*>context
    cdef idx blocks = job.x.batch * job.blocks_down * job.blocks_across, task, block, part
    for task in range(start, stop):
        # Blocks vary fastest, so that a thread keeps to the same filters.
        part, block = task // blocks, task % blocks
        direct_block(
            job, block // job.blocks_across // job.blocks_down,
            block // job.blocks_across % job.blocks_down * job.patch.y.outputs,
            block % job.blocks_across * job.patch.x.outputs,
            part // job.splits, part % job.splits, <real*>scratch_of(&job.space, thread))


cdef void read_in_place(Patch* patch, const Image* x) noexcept nogil:
    patch.y.output_pitch = patch.y.window.stride * x.row_step
    patch.y.tap_pitch = patch.y.window.dilation * x.row_step
    patch.x.output_pitch = patch.x.window.stride * x.pixel_step
    patch.x.tap_pitch = patch.x.window.dilation * x.pixel_step
    patch.size = 0


cdef void list_taps(idx* taps, const Patch* patch) noexcept nogil:
    cdef idx channel, y, x
    for channel in range(patch.channels):
        for y in range(patch.y.window.size):
            for x in range(patch.x.window.size):
                taps[0] = channel * patch.channel_pitch + y * patch.y.tap_pitch + x * patch.x.tap_pitch
                taps += 1


cdef inline bint needs_padding(const Window* window, idx outputs, idx length) noexcept nogil:
    return window.padding > 0 or reach(window, outputs) > length


cdef inline bint has_adjoining_rows(const Image* image) noexcept nogil:
    return image.data == NULL or image.row_step == image.width * image.pixel_step


cdef inline bint is_pointwise(const Window* window, idx outputs, idx length) noexcept nogil:
    return window.size == window.stride == 1 and outputs == length


cdef inline void join_rows(Image* image) noexcept nogil:
    image.height, image.width = 1, image.height * image.width


cdef convolve_directly(Image x, const real* filters, Epilogue last, Window down, Window across, idx groups):
    cdef Direct job
    if (is_pointwise(&down, last.out.height, x.height) and is_pointwise(&across, last.out.width, x.width)
            and has_adjoining_rows(&x) and has_adjoining_rows(&last.out)
            and has_adjoining_rows(&last.residual)):
        join_rows(&x)
        join_rows(&last.out)
    cdef idx channels = x.channels // groups, height = last.out.height, width = last.out.width
    job.x, job.last, job.filters = x, last, filters
    job.groups, job.group_outputs = groups, last.out.channels // groups
    job.depth = channels * down.size * across.size
    cdef int team = team_for(<double>size_of(&last.out) * (1 + job.depth / 16.0))

    # The largest block whose patch leaves room in the cache for the filters, down to a size
    # that still repays reading them.
    cdef idx pixels = 192, rows, columns
    while True:
        columns = width if width <= pixels else round_up(even_share(width, pixels), 16)
        rows = even_share(height, pixels // columns)
        job.patch = plan_patch(down, across, rows, min(columns, width), channels, x.planar)
        if job.patch.size * <idx>sizeof(real) <= (L2 // 3 if pixels > 48 else 8 << 20) or pixels == 1:
            break
        pixels //= 2
        if pixels < 16:
            job.patch = plan_patch(down, across, 1, 1, channels, x.planar)
            break
    job.in_place = not (IS_HALF or x.planar or needs_padding(&down, height, x.height)
                        or needs_padding(&across, width, x.width))
    if job.in_place:
        read_in_place(&job.patch, &x)
    job.blocks_down = ceil_div(height, job.patch.y.outputs)
    job.blocks_across = ceil_div(width, job.patch.x.outputs)
    cdef idx blocks = x.batch * job.blocks_down * job.blocks_across * groups
    job.splits = splits_for(job.group_outputs, blocks, team)

    taps = scratch(job.depth * sizeof(idx))
    job.taps = <idx*>aligned_data(taps)
    list_taps(<idx*>job.taps, &job.patch)
    _memory = reserve(&job.space, job.patch.size * sizeof(real)
                      + block_capacity(&job.patch) * (CHUNK * sizeof(real) + sizeof(idx)), team)
    with nogil:
        run(direct_worker, &job, blocks * job.splits, 1, team)
