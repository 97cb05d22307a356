# The gradient of a depthwise convolution's filters, for planar images.
#
# A tap's gradient is the dot product of the result's gradient and a shifted view of the input's patch.
# A task sums one channel over one slab, a fixed range of blocks of pixels.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.image cimport Image, address, image_of, size_of, stack_of
from fastnorm._native.conv.patch cimport Patch, add_tap_list, copy_patch, plan_patch, terms_of
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined, scratch_of, set_work
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, vec, vfma, vget, vload_some, vsum, vzero)
from fastnorm.executor.signatures.convolution cimport FilterGradientCall, read_filter_gradient_call

cdef enum:
    # The taps that are summed side by side, which hides the latency of the multiply-add.
    TAPS_AT_ONCE = 5
    # The inputs of a block, which stay in the L1 cache for all its taps.
    BLOCK_INPUTS = 2048

cdef struct DepthwiseGradient:
    Scratch space
    Patch patch
    Image x, grad
    real* sums  # [slab][channel][tap]
    idx slabs, blocks_down, blocks_across


cdef inline void add_products(vec* totals, const real** inputs, idx at, const elem* grad,
                              idx lanes) noexcept nogil:
    cdef vec value = vget(grad, lanes)
    cdef int i
    for i in range(TAPS_AT_ONCE):
        totals[i] = vfma(vload_some(inputs[i] + at, lanes), value, totals[i])


cdef inline outlined add_plane_block(const DepthwiseGradient* job, idx block, idx channel, real* sums,
                                     real* copy) noexcept nogil:
    cdef const Patch* patch = &job.patch
    cdef const idx* taps = <idx*>job.space.shared
    cdef idx n = block // job.blocks_across // job.blocks_down, count = terms_of(patch), first, y, x
    cdef idx top = block // job.blocks_across % job.blocks_down * patch.y.outputs
    cdef idx left = block % job.blocks_across * patch.x.outputs
    cdef idx columns = min(patch.x.outputs, job.grad.width - left), whole = columns // LANES * LANES
    cdef idx rows = min(patch.y.outputs, job.grad.height - top), pitch = patch.y.output_pitch
    cdef const elem* grad
    cdef const real* inputs[TAPS_AT_ONCE]
    cdef vec totals[TAPS_AT_ONCE]
    cdef int i
    copy_patch(copy, patch, &job.x, n, channel, top, left)
    for first from 0 <= first < count by TAPS_AT_ONCE:
        for i in range(TAPS_AT_ONCE):
            inputs[i], totals[i] = copy + taps[min(first + i, count - 1)], vzero()
        grad = address(&job.grad, n, channel, top, left)
        for y in range(rows):
            for x from 0 <= x < whole by LANES:
                add_products(totals, inputs, y * pitch + x, grad + x, LANES)
            if whole < columns:
                add_products(totals, inputs, y * pitch + whole, grad + whole, columns - whole)
            grad += job.grad.row_step
        for i in range(TAPS_AT_ONCE):
            if first + i < count:
                sums[first + i] += vsum(totals[i])


cdef inline outlined depthwise_gradient_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const DepthwiseGradient* job = <DepthwiseGradient*>context
    cdef idx blocks = job.grad.batch * job.blocks_down * job.blocks_across, task, slab, block
    for task in range(start, stop):
        slab = task // job.x.channels
        for block in range(blocks * slab // job.slabs, blocks * (slab + 1) // job.slabs):
            add_plane_block(job, block, task % job.x.channels, job.sums + task * terms_of(&job.patch),
                            <real*>scratch_of(&job.space, thread))


cdef inline outlined bind_depthwise_gradient(const Call* call, Job* job) noexcept nogil:
    cdef FilterGradientCall given = read_filter_gradient_call(call)
    cdef DepthwiseGradient* gradient = <DepthwiseGradient*>job.arguments
    cdef Image x = image_of(given.x, True), grad = image_of(given.grad, True)
    cdef Patch* patch = &gradient.patch
    cdef idx columns = min(grad.width, round_up(even_share(grad.width, 512), 16))
    cdef idx row_inputs = columns * given.windows.down.stride * given.windows.across.stride
    cdef idx rows = even_share(grad.height, ceil_div(BLOCK_INPUTS, row_inputs))
    gradient.x, gradient.grad, gradient.sums = x, grad, <real*>given.sums.data
    patch.stack = stack_of(given.windows.deep, &x, &grad)
    plan_patch(patch, given.windows.down, given.windows.across, rows, columns, 1, True, True)
    if patch.size * sizeof(real) > 8 << 20:
        rows, columns = 1, min(grad.width, 16)
        plan_patch(patch, given.windows.down, given.windows.across, rows, columns, 1, True, True)
    gradient.slabs = given.sums.shape[0]
    gradient.blocks_down, gradient.blocks_across = ceil_div(grad.height, rows), ceil_div(grad.width, columns)
    set_work(job, call, size_of(&grad) * (1 + terms_of(patch) / 4.0))
    job.thread_bytes, job.flushes = patch.size * sizeof(real), not IS_DOUBLE
    add_tap_list(job)
    add_phase(job, depthwise_gradient_worker, gradient.slabs * x.channels, 1)
