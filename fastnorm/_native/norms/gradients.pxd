# What the backward passes of all norms share.
#
# The weights' gradients are sums over groups. A slab is a fixed range of groups with sums of its
# own, so that threads never share one and the order never changes.

from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy, memset

from fastnorm._native.norms.moments cimport Norm, Sums
from fastnorm._native.runtime.job cimport Scratch, outlined
from fastnorm._native.simd.vector cimport (
    LANES, idx, likely, real, vabs, vadd_to_sum, vec, vfinish_sum, vfma, vless, vload, vload_some, vsplat,
    vstart_sum, vstore, vsum, vzero, wide_sum)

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
    """Takes grad * weight, the normalized x, and the group's means of the first and of their product."""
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


cdef inline bint survived_rounding(const Norm* norm) noexcept nogil:
    """Whether the given statistics, as their type holds them, still normalize every group accurately."""
    cdef double root_eps = sqrt(norm.eps), deviation
    cdef idx group
    for group in range(norm.given_groups):
        deviation = sqrt(fabs(norm.var[group])) + root_eps
        # Far from zero the mean's last place is too coarse; the variance can overflow, or vanish beside eps.
        if not (fabs(norm.mean[group]) / 8 < deviation and norm.least_deviation < deviation < INFINITY):
            return False
    return True


cdef inline outlined clear_slabs(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """The first task also drops given statistics that are not accurate enough."""
    cdef Norm* norm = &(<NormArguments*>context).norm
    memset(norm.slab_sums + 2 * start * norm.weights, 0, 2 * (stop - start) * norm.weights * sizeof(real))
    if start == 0 and norm.given and not norm.frozen and not survived_rounding(norm):
        norm.given, norm.mean, norm.var = False, NULL, NULL


cdef inline outlined merge_slabs(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """Even tasks add up a part of dweight, and odd tasks a part of dbias."""
    cdef const Norm* norm = &(<NormArguments*>context).norm
    cdef wide_sum totals[MERGED_VECTORS]
    cdef real merged[MERGED_AT_ONCE]
    cdef const real* sums
    cdef idx task, first, count, at, slab
    cdef vec terms, limit = vsplat(norm.largest_safe_sum), unsafe = vzero()
    for task in range(start, stop):
        first = task // 2 * MERGED_AT_ONCE
        count = min(norm.weights - first, MERGED_AT_ONCE)
        for slab in range(norm.slabs):
            sums = norm.slab_sums + (2 * slab + task % 2) * norm.weights + first
            for at from 0 <= at < count by LANES:
                terms = vload_some(sums + at, count - at)
                totals[at // LANES] = vadd_to_sum(totals[at // LANES], terms) if slab else vstart_sum(terms)
        for at from 0 <= at < count by LANES:
            terms = vfinish_sum(totals[at // LANES])
            unsafe = vless(vabs(terms), limit, unsafe, vsplat(1))
            vstore(merged + at, terms)
        memcpy((norm.dbias if task % 2 else norm.dweight) + first, merged, count * sizeof(real))
    if vsum(unsafe):
        norm.overflowed[0] = True
