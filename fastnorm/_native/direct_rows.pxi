# Direct convolution of planar images at stride 1, with the lanes along the rows.
#
# It needs no transposing, and wastes no lanes on few output channels. The patch is taken as one long
# row, so the places between its rows are computed too, and dropped.

cdef inline idx flat_length(const Patch* patch, idx rows, idx columns) noexcept nogil:
    return round_up((rows - 1) * patch.y.output_pitch + columns, LANES)


cdef void multiply_taps_right(const Product* product) noexcept nogil:
    multiply(product, TAPS_RIGHT)


cdef void emit_rows(const Epilogue* last, const real* block, idx pitch, idx n, idx channel, idx top,
                    idx rows, idx left, idx columns) noexcept nogil:
    cdef Activation activation = last.activation
    cdef vec bias = vsplat(last.bias[channel])
    cdef const elem* residual
    cdef elem* out
    cdef idx y, x
    for y in range(rows):
        out = address(&last.out, n, channel, top + y, left)
        residual = residual_at(last, n, channel, top + y, left)
        for x from 0 <= x < columns by LANES:
            finish(out, residual, x, vload(block + y * pitch + x) + bias, columns - x, activation)


cdef void rows_block(const Direct* job, Place at, real* products) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef idx pitch = flat_length(patch, patch.y.outputs, patch.x.outputs), i, first, stop, channel
    cdef idx starts[CHUNK]
    cdef Lookahead ahead
    cdef Product product = Product(
        NULL, &starts[0], job.taps, read_patch(job, at, products + (CHUNK + 1) * pitch + LANES), products, 0,
        job.depth, flat_length(patch, at.rows, at.columns), pitch, even_share(job.depth, DIRECT_DEPTH), False,
        &ahead)
    for i in range(CHUNK):
        starts[i] = i * job.depth
    first, stop = split_range(job.group_outputs, at.split, job.splits)
    product.rows = stop - first
    expect_around(job, &ahead, at, first, stop, steps_of(&product, product.columns))
    while first < stop:
        channel, product.rows = at.group * job.group_outputs + first, min(CHUNK, stop - first)
        product.left = job.filters + channel * job.depth
        multiply_taps_right(&product)
        for i in range(product.rows):
            emit_rows(&job.last, products + i * pitch, patch.y.output_pitch, at.n, channel + i, at.top,
                      at.rows, at.left, at.columns)
        first += CHUNK


cdef void rows_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Direct* job = <Direct*>context
    cdef idx task
    for task in range(start, stop):
        rows_block(job, place_of(job, task), <real*>scratch_of(&job.space, thread))


cdef convolve_along_rows(Direct* job, Window down, Window across):
    cdef idx channels = job.x.channels // job.groups, height = job.last.out.height, width = job.last.out.width
    # As many as stay in the cache, but few enough that a small image still makes several blocks.
    cdef idx pixels = min(L2 // 4 // (channels * down.size * <idx>sizeof(real)), height * width // 12)
    pixels = clamp(pixels // 64, 1, 16) * 64
    cdef idx columns = min(round_up(even_share(width, pixels), 64), width)
    job.patch = plan_patch(down, across, even_share(height, pixels // columns), columns, channels, True)
    # In place, no vector may pass the end of a row, and the channels must spread over the cache's sets.
    job.in_place = (not IS_HALF and height == 1 and width % LANES == 0 and job.depth == channels
                    and not needs_padding(&down, height, job.x.height)
                    and not needs_padding(&across, width, job.x.width)
                    and job.x.channel_step * sizeof(real) % 512 != 0)
    if job.in_place:
        read_in_place(&job.patch, &job.x)
    cdef idx pitch = flat_length(&job.patch, job.patch.y.outputs, job.patch.x.outputs)
    share_out_blocks(job, rows_worker, ((CHUNK + 1) * pitch + LANES + job.patch.size) * sizeof(real))
