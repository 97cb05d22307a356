# The first pass of a gradient over runs: each item's sums of grad * weight, and of that times the
# normalized x. Where the moments are not given, ordinary data yields them in the same pass.

from libc.math cimport fabs

from fastnorm._native.norms.moments cimport (
    Affine, Norm, Sums, affine_terms, finalize, given_moments, splat_terms)
from fastnorm._native.norms.runs cimport (
    RunGroup, RunItem, Runs, each_item, finish_measuring, item_at, next_item, pairwise_sum, start_moments,
    sum_run)
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, REGISTERS, elem, idx, likely, real, vec, vfma, vget, vkeep, vload_some, vsplat, vsum,
    vzero)

cdef enum:
    # Sets of four sums, which fill half the registers. Each lane adds 16 terms, as in runs.pxd.
    ACCUMULATOR_SETS = REGISTERS // 8


cdef inline const real* weights_along(const Runs* job, RunItem item) noexcept nogil:
    return job.norm.weight + item.weight if job.along_row and job.norm.weight else NULL


cdef inline outlined correlate_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef RunGroup* group = <RunGroup*>context
    cdef const Norm* norm = &group.job.norm
    cdef Affine affine = splat_terms(affine_terms(&group.moments, 1, 0))
    cdef RunItem item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        group.item_sums[i] = sum_run(affine, norm.x + item.offset, norm.grad + item.offset,
                                     weights_along(group.job, item), item.length, next_item(group.job), True)


cdef inline void add_moments_and_products(vec* sums, vec pivot, const elem* x, const elem* grad,
                                          const real* weight, idx at, idx count) noexcept nogil:
    cdef vec d = vkeep(vget(x + at, count) - pivot, count), g = vget(grad + at, count)
    if weight:
        g = g * vload_some(weight + at, count)
    sums[0], sums[1], sums[2], sums[3] = sums[0] + d, vfma(d, d, sums[1]), sums[2] + g, vfma(g, d, sums[3])


cdef inline (Sums, Sums) sum_moments_and_products(vec pivot, const elem* x, const elem* grad,
                                                  const real* weight, idx length) noexcept nogil:
    """Returns the sums of d and d^2, and of g and g * d, where d is x - pivot and g is grad * weight."""
    cdef double totals[4]
    cdef vec sums[4 * ACCUMULATOR_SETS]
    cdef idx at = 0, stop, i
    totals[0] = totals[1] = totals[2] = totals[3] = 0
    while at < length:
        stop = min(at + 16 * ACCUMULATOR_SETS * LANES, length)
        for i in range(4 * ACCUMULATOR_SETS):
            sums[i] = vzero()
        while at + ACCUMULATOR_SETS * LANES <= stop:
            for i in range(ACCUMULATOR_SETS):
                add_moments_and_products(sums + 4 * i, pivot, x, grad, weight, at + i * LANES, LANES)
            at += ACCUMULATOR_SETS * LANES
        while at < stop:
            add_moments_and_products(sums, pivot, x, grad, weight, at, stop - at)
            at += LANES
        for i in range(4 * ACCUMULATOR_SETS - 8):
            sums[i] += sums[i + 8]
        for i in range(4):
            totals[i] += vsum(sums[i] + sums[i + 4])
    return Sums(totals[0], totals[1]), Sums(totals[2], totals[3])


cdef inline outlined sum_items(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """The items' sums for the moments are stored after those for the gradient."""
    cdef RunGroup* group = <RunGroup*>context
    cdef const Runs* job = group.job
    cdef const elem* x
    cdef const elem* grad
    cdef vec pivot = vsplat(group.moments.pivot)
    cdef Sums* sums = group.item_sums
    cdef RunItem item
    cdef idx i
    for i in range(start, stop):
        item = item_at(group, i)
        x, grad = job.norm.x + item.offset, job.norm.grad + item.offset
        if weights_along(job, item):
            sums[job.items + i], sums[i] = sum_moments_and_products(pivot, x, grad, weights_along(job, item),
                                                                    item.length)
        else:
            sums[job.items + i], sums[i] = sum_moments_and_products(pivot, x, grad, NULL, item.length)


cdef inline void normalize_sums(RunGroup* group) noexcept nogil:
    """An item whose products may have left the range of the reals is summed again, from the normalized x."""
    cdef double least = 1e-280 if IS_DOUBLE else 1e-25
    cdef Sums* sums
    cdef idx i
    for i in range(group.job.items):
        sums = group.item_sums + i
        if likely(least < fabs(sums.second) < 1 / least):
            sums.second = (sums.second - group.moments.offset * sums.first) * group.moments.rstd
        else:
            correlate_items(group, i, i + 1, 0)


cdef inline void correlate(RunGroup* group) noexcept nogil:
    """Sets the group's moments and its items' sums, of which there must be room for twice as many."""
    cdef const Runs* job = group.job
    cdef Sums sums
    if job.norm.given:
        group.moments = given_moments(&job.norm, group.index)
    else:
        start_moments(group)
        each_item(sum_items, group)
        sums = pairwise_sum(group.item_sums + job.items, job.items)
        if finalize(&group.moments, sums, job.pieces * job.length, &job.norm) and group.moments.var > 0:
            normalize_sums(group)
            return
        finish_measuring(group)
    each_item(correlate_items, group)
