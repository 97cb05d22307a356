# The gradient of a convolution's filters: direct.pxd's product with pixels and taps exchanged.
#
# A task sums one chunk of output channels over one slab, a fixed range of blocks of pixels.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.image cimport Image, address, image_of, size_of, stack_of
from fastnorm._native.common.product cimport CHUNK, PANEL, TAPS_LEFT, Multiply, Product
from fastnorm._native.common.rows cimport transpose_square
from fastnorm._native.conv.patch cimport (
    Patch, add_tap_list, block_bytes, block_capacity, choose_patch, copy_patch, list_pixels)
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined, scratch_of, set_work
from fastnorm._native.simd.vector cimport IS_DOUBLE, LANES, elem, idx, real, vget, vstore
from fastnorm.executor.signatures.convolution cimport FilterGradientCall, read_filter_gradient_call

cdef struct FilterGradient:
    Scratch space
    Patch patch
    Image x, grad
    Multiply multiply
    real* sums  # [slab][group][chunk][channel, tap; and a spare row][CHUNK or fewer output channels]
    idx depth, groups, group_outputs, chunks, pitch, slabs, blocks_down, blocks_across


cdef inline outlined pack_gradient(const Image* grad, real* panel, idx width, const elem* row, idx channels,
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


cdef inline outlined add_block(const FilterGradient* job, idx block, idx group, idx chunk, real* sums,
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
    cdef Product product = Product(copy, <idx*>job.space.shared, starts, panels, sums, job.depth, pixels,
                                   round_up(count, LANES), job.pitch, even_share(pixels, 96), True, NULL,
                                   NULL)
    job.multiply(&product, TAPS_LEFT)


cdef inline outlined filter_gradient_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const FilterGradient* job = <FilterGradient*>context
    cdef idx blocks = job.grad.batch * job.blocks_down * job.blocks_across, task, slab, block
    for task in range(start, stop):
        slab = task // job.chunks // job.groups
        for block in range(blocks * slab // job.slabs, blocks * (slab + 1) // job.slabs):
            add_block(job, block, task // job.chunks % job.groups, task % job.chunks,
                      job.sums + task * (job.depth + 1) * job.pitch, <real*>scratch_of(&job.space, thread))


cdef inline outlined bind_filter_gradient(const Call* call, Job* job) noexcept nogil:
    cdef FilterGradientCall given = read_filter_gradient_call(call)
    cdef FilterGradient* gradient = <FilterGradient*>job.arguments
    cdef Image x = image_of(given.x, given.x_is_planar), grad = image_of(given.grad, given.grad_is_planar)
    cdef const idx* shape = &given.sums.shape[0]
    gradient.x, gradient.grad, gradient.sums = x, grad, <real*>given.sums.data
    gradient.slabs, gradient.groups, gradient.chunks = shape[0], shape[1], shape[2]
    gradient.depth, gradient.pitch = shape[3] - 1, shape[4]
    gradient.group_outputs, gradient.multiply = grad.channels // gradient.groups, <Multiply>given.multiply
    gradient.patch.stack = stack_of(given.windows.deep, &x, &grad)
    choose_patch(&gradient.patch, given.windows.down, given.windows.across, grad.height,
                 grad.width, x.channels // gradient.groups, x.planar, call.l2_bytes)
    gradient.blocks_down = ceil_div(grad.height, gradient.patch.y.outputs)
    gradient.blocks_across = ceil_div(grad.width, gradient.patch.x.outputs)
    set_work(job, call, size_of(&grad) * (1 + gradient.depth / 16.0))
    job.thread_bytes, job.flushes = block_bytes(&gradient.patch), not IS_DOUBLE
    add_tap_list(job)
    add_phase(job, filter_gradient_worker, gradient.slabs * gradient.groups * gradient.chunks, 1)
