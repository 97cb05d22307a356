# How a pooling window moves along one axis, and what an average divides by.

from fastnorm._native.common.window cimport Window
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined
from fastnorm._native.simd.vector cimport idx, real
from fastnorm.executor.signatures.pools cimport DivisorsCall, PoolAxis, read_divisors_call

cdef struct DivisorListing:
    Scratch space
    DivisorsCall call


cdef inline Window trimmed_window(const PoolAxis* axis) noexcept nogil:
    """Drops the taps that fall on padding for every output, so that a huge window costs no scratch."""
    cdef idx padding = min(axis.padding, (axis.outputs - 1) * axis.stride)
    return Window(min(axis.size - axis.padding, axis.length) + padding, axis.stride, 1, padding)


cdef inline outlined fill_counts(real* to, const PoolAxis* axis, bint counts_padding) noexcept nogil:
    cdef idx low = -axis.padding * counts_padding, high = axis.length + axis.padding_after * counts_padding
    cdef idx i, start
    for i in range(axis.outputs):
        start = i * axis.stride - axis.padding
        to[i] = min(start + axis.size, high) - max(start, low)


cdef inline outlined list_worker(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const DivisorListing* job = <DivisorListing*>context
    fill_counts(<real*>job.call.counts.data, &job.call.axis, job.call.counts_padding)


cdef inline outlined bind_divisors(const Call* call, Job* job) noexcept nogil:
    (<DivisorListing*>job.arguments).call = read_divisors_call(call)
    add_phase(job, list_worker, 1, 1)
