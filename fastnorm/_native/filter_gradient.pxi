# The gradient of a convolution's filters: direct.pxi's product with pixels and taps exchanged.
#
# A task sums one chunk of output channels over one slab, a fixed range of blocks of pixels.

cdef struct FilterGradient:
    Image x, grad
    Patch patch
    const idx* taps
    real* sums  # [slab][group][chunk][channel, tap; and a spare row][CHUNK or fewer output channels]
    idx depth, groups, group_outputs, chunks, pitch, slabs, blocks_down, blocks_across
    Scratch space


cdef void pack_gradient(const Image* grad, real* panel, idx width, const elem* row, idx channels,
                        idx pixels) noexcept nogil:
    """Copy a run of pixels into panel[pixel][width]. It may spill into the next LANES pixels."""
    cdef idx c, x
    for c from 0 <= c < width by LANES:
        if grad.planar:
            for x from 0 <= x < pixels by LANES:
                transpose_square(panel + x * width + c, width, row + c * grad.channel_step + x,
                                 grad.channel_step, channels - c, pixels - x)
        else:
            for x in range(pixels):
                vstore(panel + x * width + c, vget(row + x * grad.pixel_step + c, channels - c))


cdef void add_block(const FilterGradient* job, idx block, idx group, idx chunk, real* sums,
                    real* panels) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef idx n = block // job.blocks_across // job.blocks_down
    cdef idx top = block // job.blocks_across % job.blocks_down * patch.y.outputs
    cdef idx left = block % job.blocks_across * patch.x.outputs
    cdef idx rows = min(patch.y.outputs, job.grad.height - top)
    cdef idx columns = min(patch.x.outputs, job.grad.width - left), pixels = rows * columns
    cdef idx count = min(CHUNK, job.group_outputs - chunk * CHUNK), first, width, y
    cdef idx* starts = <idx*>(panels + block_capacity(patch) * CHUNK)
    cdef real* copy = <real*>(starts + block_capacity(patch))
    copy_patch(copy, patch, &job.x, n, group * patch.channels, top, left)
    list_pixels(starts, patch, rows, columns)
    for first from 0 <= first < count by PANEL:
        width = min(PANEL, round_up(count - first, LANES))
        for y in range(rows):
            pack_gradient(
                &job.grad, panels + first * pixels + y * columns * width, width,
                address(&job.grad, n, group * job.group_outputs + chunk * CHUNK + first, top + y, left),
                count - first, columns)
    cdef Product product = Product(copy, job.taps, starts, panels, sums, job.depth, pixels,
                                   round_up(count, LANES), job.pitch, even_share(pixels, 96), True, NULL)
    multiply_taps_left(&product)


cdef void filter_gradient_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const FilterGradient* job = <FilterGradient*>context
    cdef idx blocks = job.x.batch * job.blocks_down * job.blocks_across, task, slab, block
    for task in range(start, stop):
        slab = task // job.chunks // job.groups
        for block in range(blocks * slab // job.slabs, blocks * (slab + 1) // job.slabs):
            add_block(job, block, task // job.chunks % job.groups, task % job.chunks,
                      job.sums + task * (job.depth + 1) * job.pitch, <real*>scratch_of(&job.space, thread))


cdef sum_filter_gradient(Image x, Image grad, Window down, Window across, sums):
    cdef FilterGradient job
    job.x, job.grad, job.sums = x, grad, <real*>data_of(sums)
    job.slabs, job.groups, job.chunks, job.depth, job.pitch = sums.shape
    job.depth -= 1
    job.group_outputs = grad.channels // job.groups
    job.patch = choose_patch(down, across, grad.height, grad.width, x.channels // job.groups, x.planar)
    job.blocks_down = ceil_div(grad.height, job.patch.y.outputs)
    job.blocks_across = ceil_div(grad.width, job.patch.x.outputs)
    cdef int team = team_for(<double>size_of(&grad) * (1 + job.depth / 16.0))
    taps = list_taps(&job.patch)
    job.taps = <idx*>aligned_data(taps)
    _memory = reserve(&job.space, block_bytes(&job.patch), team)
    with nogil:
        run_flushing(filter_gradient_worker, &job, job.slabs * job.groups * job.chunks, 1, team)
