# How a pooling window moves along one axis, and what an average divides by.

from fastnorm._native.common.window cimport Window
from fastnorm._native.simd.vector cimport idx, real
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined

cdef enum:
    SWEEP_NUMBERS = 6

# As fastnorm.launch.pool.pooling.Sweep.
cdef struct Sweep:
    idx length, size, stride, padding, padding_after, outputs

cdef struct Counting:
    Scratch space
    Sweep axis
    bint counts_padding
    real* to


cdef inline Sweep sweep_of(const idx* fields) noexcept nogil:
    return Sweep(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])


cdef inline Window trimmed_window(const Sweep* axis) noexcept nogil:
    """Without the taps that fall on padding for every output, so a huge window costs no scratch."""
    cdef idx padding = min(axis.padding, (axis.outputs - 1) * axis.stride)
    return Window(min(axis.size - axis.padding, axis.length) + padding, axis.stride, 1, padding)


cdef inline outlined fill_counts(real* to, const Sweep* axis, bint counts_padding) noexcept nogil:
    cdef idx low = -axis.padding * counts_padding, high = axis.length + axis.padding_after * counts_padding
    cdef idx i, start
    for i in range(axis.outputs):
        start = i * axis.stride - axis.padding
        to[i] = min(start + axis.size, high) - max(start, low)


cdef inline outlined list_worker(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const Counting* job = <Counting*>context
    fill_counts(job.to, &job.axis, job.counts_padding)


cdef inline outlined bind_divisors(const Call* call, Job* job) noexcept nogil:
    """Writes one axis's counts to a dense array. After the sweep, a number says whether padding counts."""
    cdef Counting* counting = <Counting*>job.arguments
    counting.axis, counting.counts_padding = sweep_of(call.numbers), call.numbers[SWEEP_NUMBERS]
    counting.to = <real*>call.views[0].data
    add_phase(job, list_worker, 1, 1)
