# A 1x1 convolution of x * gate, where the gate has one factor for each channel of each image.
#
# Each thread multiplies a copy of the filters by the gate instead, since they are fewer than the pixels.

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.conv.direct cimport Direct, bind_direct, block_of, direct_worker
from fastnorm._native.runtime.job cimport Call, Job, View, outlined, scratch_of
from fastnorm._native.simd.vector cimport CACHE_LINE, LANES, idx, real, vec, vload, vsplat, vstore
from fastnorm.executor.signatures.convolution cimport read_gated_call

cdef enum:
    # Threads that can remember whose filters they have.
    FILTER_KEEPERS = 256

cdef struct Gated:
    Direct direct
    const View* gate  # with the axes (batch, channel)
    idx filters_at  # the copy's place in a thread's scratch, in bytes
    idx images[FILTER_KEEPERS]  # whose gate each thread's copy has


cdef inline void gate_filters(const Gated* job, idx n, real* to) noexcept nogil:
    cdef const real* gate = <const real*>job.gate.data + n * job.gate.steps[0]
    cdef const real* filters = job.direct.filters
    cdef idx columns = round_up(job.direct.group_outputs, LANES), step = job.gate.steps[1]
    cdef idx depth = job.direct.depth, first, width, k, c
    cdef vec factor
    for first from 0 <= first < columns by PANEL:
        width = min(columns - first, PANEL)
        for k in range(depth):
            factor = vsplat(gate[k * step])
            for c from 0 <= c < width by LANES:
                vstore(to + c, vload(filters + c) * factor)
            to, filters = to + width, filters + width


cdef inline outlined gated_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef Gated* job = <Gated*>context
    cdef Direct own = job.direct
    cdef real* filters = <real*>(<char*>scratch_of(&own.space, thread) + job.filters_at)
    cdef idx held = job.images[thread] if thread < FILTER_KEEPERS else -1, task
    own.filters = filters
    for task in range(start, stop):
        if block_of(&own, task).n != held:
            held = block_of(&own, task).n
            gate_filters(job, held, filters)
        direct_worker(&own, task, task + 1, thread)
    if thread < FILTER_KEEPERS:
        job.images[thread] = held


cdef inline outlined bind_gated(const Call* call, Job* job) noexcept nogil:
    cdef Gated* gated = <Gated*>job.arguments
    cdef int thread
    bind_direct(call, job)
    gated.gate, gated.filters_at = read_gated_call(call).gate, round_up(job.thread_bytes, CACHE_LINE)
    job.thread_bytes = gated.filters_at + (round_up(gated.direct.group_outputs, LANES) * gated.direct.depth
                                           * sizeof(real))
    for thread in range(min(job.team, FILTER_KEEPERS)):
        gated.images[thread] = -1
    job.phases[job.phase_count - 1].worker = gated_worker
