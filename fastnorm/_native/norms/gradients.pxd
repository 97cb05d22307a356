# What the backward passes of all norms share.
#
# The weights' gradients are sums over groups. A slab is a fixed range of groups with sums of its
# own, so that threads never share one and the order never changes.

from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.norms.moments cimport Norm, Sums
from fastnorm._native.simd.vector cimport (
    LANES, idx, likely, real, vec, vfma, vload, vload_some, vnarrow, vstore, vwiden, wide)
from fastnorm._native.system.job cimport Job, Scratch, add_phase, outlined

cdef enum:
    # Weights whose slabs one task adds up.
    MERGED_AT_ONCE = 1024

# How the arguments of every norm begin.
cdef struct NormArguments:
    Scratch space
    Norm norm


cdef inline vec input_gradient(vec weighted, vec normalized, vec mean, vec mean_product,
                               vec rstd) noexcept nogil:
    """From grad * weight, the normalized x, and the group's means of the first and of their product."""
    return (weighted - vfma(normalized, mean_product, mean)) * rstd


cdef inline void add_to(real* sums, vec value, idx count) noexcept nogil:
    cdef real padded[LANES]
    cdef idx i
    if likely(count >= LANES):
        vstore(sums, vload(sums) + value)
    else:
        vstore(padded, value)
        for i in range(count):
            sums[i] += padded[i]


cdef inline Sums gradient_means(Sums sums, double count, const Norm* norm) noexcept nogil:
    if norm.frozen:
        return Sums(0, 0)
    return Sums(sums.first / count if norm.centred else 0, sums.second / count)


cdef inline outlined merge_slabs(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """Put their sum in the first."""
    cdef const Norm* norm = &(<NormArguments*>context).norm
    cdef real* sums = norm.slab_sums
    cdef wide total
    cdef idx size = norm.slab_size, at, slab
    cdef real merged[LANES]
    for at from start * MERGED_AT_ONCE <= at < min(stop * MERGED_AT_ONCE, size) by LANES:
        total = vwiden(vload_some(sums + at, size - at))
        for slab in range(1, norm.slabs):
            total = total + vwiden(vload_some(sums + slab * size + at, size - at))
        vstore(merged, vnarrow(total))
        memcpy(sums + at, merged, min(size - at, LANES) * sizeof(real))


cdef inline void add_merging(Job* job, const Norm* norm) noexcept nogil:
    if norm.slabs > 1:
        add_phase(job, merge_slabs, ceil_div(norm.slab_size, MERGED_AT_ONCE), 1)
