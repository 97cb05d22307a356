# A 1x1 convolution of x * gate, where the gate has one factor for each channel of each image.
#
# Each thread multiplies a copy of the filters by the gate instead, since they are fewer than the pixels.
# If that would take a weight below the normal floats, where it counts as 0, the pixels are multiplied.

from libc.float cimport FLT_MIN

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.image cimport address
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.conv.direct cimport (
    Direct, OutputBlock, bind_direct, block_of, direct_worker, read_in_place)
from fastnorm._native.conv.patch cimport block_capacity
from fastnorm._native.runtime.job cimport Call, Job, View, outlined, scratch_of
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, elem, idx, real, vabs, vec, vlargest, vless, vload, vload_strided, vmax, vsplat,
    vstore, vzero)
from fastnorm.executor.signatures.convolution cimport read_gated_call

cdef enum:
    # Threads that can remember whose filters they have.
    FILTER_KEEPERS = 256

cdef struct Gated:
    Direct direct
    const View* gate  # with the axes (batch, channel)
    idx copy_at  # the copy's place in a thread's scratch, in bytes
    idx images[FILTER_KEEPERS]  # whose gate each thread's copy has


cdef inline bint gate_filters(const Gated* job, idx n, real* to) noexcept nogil:
    """Returns whether every weight survives."""
    cdef const real* gate = <const real*>job.gate.data + n * job.gate.steps[0]
    cdef const real* filters = job.direct.filters
    cdef idx columns = round_up(job.direct.group_outputs, LANES), step = job.gate.steps[1]
    cdef idx depth = job.direct.depth, first, width, k, c
    cdef vec factor, least, weights, gated, lost = vzero()
    for first from 0 <= first < columns by PANEL:
        width = min(columns - first, PANEL)
        for k in range(depth):
            factor, least = vsplat(gate[k * step]), vsplat(FLT_MIN if gate[k * step] > 0 else 0)
            for c from 0 <= c < width by LANES:
                weights = vload(filters + c)
                gated = weights * factor
                vstore(to + c, gated)
                lost = vmax(lost, vless(vabs(gated), least, vabs(weights), vzero()))
            to, filters = to + width, filters + width
    return not vlargest(lost) > 0


cdef inline outlined gate_pixels(const Gated* job, Direct* own, OutputBlock at, real* to) noexcept nogil:
    """Makes `own` read the block from a gated copy, which is dense."""
    cdef const real* gate = <const real*>job.gate.data + at.n * job.gate.steps[0]
    cdef idx depth = own.depth, step = job.gate.steps[1], y, x, k
    cdef const real* pixel
    own.x.batch_step, own.x.row_step, own.x.pixel_step = 0, at.columns * depth, depth
    own.x.data, own.is_large = <elem*>(to - at.top * own.x.row_step - at.left * depth), False
    read_in_place(&own.patch, &own.x)
    for y in range(at.rows):
        for x in range(at.columns):
            pixel = <const real*>address(&job.direct.x, at.n, 0, at.top + y, at.left + x)
            for k from 0 <= k <= depth - LANES by LANES:
                vstore(to + k, vload(pixel + k) * vload_strided(gate + k * step, step))
            for k in range(depth - depth % LANES, depth):
                to[k] = pixel[k] * gate[k * step]
            to += depth


cdef inline outlined gated_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef Gated* job = <Gated*>context
    cdef real* copy = <real*>(<char*>scratch_of(&job.direct.space, thread) + job.copy_at)
    cdef idx held = job.images[thread] if thread < FILTER_KEEPERS else -1, lossy = -1, task
    cdef Direct own
    cdef OutputBlock at
    for task in range(start, stop):
        own, at = job.direct, block_of(&job.direct, task)
        if at.n != held and at.n != lossy:
            held = at.n if gate_filters(job, at.n, copy) else -1
            lossy = -1 if held == at.n else at.n
        if at.n == held:
            own.filters = copy
        else:
            gate_pixels(job, &own, at, copy)
        direct_worker(&own, task, task + 1, thread)
    if thread < FILTER_KEEPERS:
        job.images[thread] = held


cdef inline outlined bind_gated(const Call* call, Job* job) noexcept nogil:
    cdef Gated* gated = <Gated*>job.arguments
    cdef int thread
    bind_direct(call, job)
    cdef idx lines = max(round_up(gated.direct.group_outputs, LANES), block_capacity(&gated.direct.patch))
    gated.gate, gated.copy_at = read_gated_call(call).gate, round_up(job.thread_bytes, CACHE_LINE)
    job.thread_bytes = gated.copy_at + lines * gated.direct.depth * sizeof(real)
    for thread in range(min(job.team, FILTER_KEEPERS)):
        gated.images[thread] = -1
    job.phases[job.phase_count - 1].worker = gated_worker
