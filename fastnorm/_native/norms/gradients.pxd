# What the backward passes of all norms share.
#
# The weights' gradients are sums over groups. A slab is a fixed range of groups with sums of its
# own, so that threads never share one and the order never changes.

from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.norms.moments cimport Norm, Sums
from fastnorm._native.simd.vector cimport (
    LANES, idx, likely, real, vadd_to_sum, vec, vfinish_sum, vfma, vload, vload_some, vstart_sum, vstore,
    wide_sum)
from fastnorm._native.runtime.job cimport Job, Scratch, add_phase, outlined

cdef enum:
    # Weights whose slabs one task adds up.
    MERGED_AT_ONCE = 1024
    MERGED_VECTORS = MERGED_AT_ONCE // LANES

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
    cdef wide_sum totals[MERGED_VECTORS]
    cdef real merged[MERGED_AT_ONCE]
    cdef idx size = norm.slab_size, first, count, at, slab
    cdef vec terms
    for first from start * MERGED_AT_ONCE <= first < stop * MERGED_AT_ONCE by MERGED_AT_ONCE:
        count = min(size - first, MERGED_AT_ONCE)
        for slab in range(norm.slabs):
            for at from 0 <= at < count by LANES:
                terms = vload_some(sums + slab * size + first + at, count - at)
                totals[at // LANES] = vadd_to_sum(totals[at // LANES], terms) if slab else vstart_sum(terms)
        for at from 0 <= at < count by LANES:
            vstore(merged + at, vfinish_sum(totals[at // LANES]))
        memcpy(sums + first, merged, count * sizeof(real))


cdef inline void add_merging(Job* job, const Norm* norm) noexcept nogil:
    if norm.slabs > 1:
        add_phase(job, merge_slabs, ceil_div(norm.slab_size, MERGED_AT_ONCE), 1)
