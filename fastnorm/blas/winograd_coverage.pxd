# Finds the channels that some output hardly reads, which Winograd's guard must not count on.
#
# The guard lets a tile's peak be a multiple of its boxes' energy. A loud channel adds to that energy, but
# not to the terms of an output whose weights for it are zero. So each channel gets a second gain, for the
# boxes, which follows the live output that reads it least. In trained networks the two are mostly equal.

from libc.math cimport INFINITY

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.runtime.job cimport Call, Job, add_phase, outlined
from fastnorm._native.simd.bits cimport vat_most
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vabs, vec, vfma, vless, vload, vsplat, vstore, vsum, vzero)
from fastnorm.blas.survey cimport Survey, dead_size, output_sizes, slab_at, start_survey, width_at
from fastnorm.executor.signatures.products cimport CoverageCall, read_coverage_call

cdef enum:
    # A channel counts in full if every output gives it at least its mean share of the weights over this.
    # Among the 3x3 layers of seven trained networks, only ResNet-50's first has channels that do not.
    TOLERANCE = 16
    # The channels that one task takes through all the outputs.
    CHANNELS_AT_ONCE = 16

cdef struct Coverage:
    Survey survey
    real* box_gains


cdef inline real lowest_lane(vec values) noexcept nogil:
    cdef vec spilled
    cdef real lowest = INFINITY
    cdef int lane
    vstore(<real*>&spilled, values)
    for lane in range(LANES):
        lowest = min(lowest, (<real*>&spilled)[lane])
    return lowest


cdef inline outlined find_box_gains(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Survey* job = <Survey*>context
    cdef real* box_gains = (<Coverage*>context).box_gains
    cdef vec totals[CHANNELS_AT_ONCE]
    cdef vec least[CHANNELS_AT_ONCE]
    cdef vec dead = vsplat(dead_size(job)), live, size, factor, ignored, kernel
    cdef const real* weights
    cdef idx task, first, count, output, width, c, _tap
    cdef real mean, enough
    for task in range(start, stop):
        first, live = task * CHANNELS_AT_ONCE, vzero()
        count = min(<idx>CHANNELS_AT_ONCE, job.features - first)
        for c in range(count):
            totals[c], least[c] = vzero(), vsplat(INFINITY)
        for output from 0 <= output < job.padded by LANES:
            size, width = vload(output_sizes(job) + output), width_at(job, output)
            factor = vless(dead, size, vsplat(1) / size, vzero())
            ignored = vless(dead, size, vzero(), vsplat(INFINITY))
            live = live + vless(dead, size, vsplat(1), vzero())
            weights = slab_at(job, 0, output) + first * job.taps * width
            for c in range(count):
                kernel = vzero()
                for _tap in range(job.taps):
                    kernel, weights = kernel + vabs(vload(weights)), weights + width
                totals[c] = vfma(kernel, factor, totals[c])
                least[c] = vat_most(least[c], vfma(kernel, factor, ignored))
        for c in range(count):
            mean, enough = vsum(totals[c]) / vsum(live), lowest_lane(least[c]) * <int>TOLERANCE
            box_gains[first + c] = job.gains[first + c] * (min(enough / mean, <real>1) if mean > 0 else 0)
        for c in range(count, CHANNELS_AT_ONCE):
            box_gains[first + c] = 0


cdef inline outlined bind_coverage(const Call* call, Job* base) noexcept nogil:
    cdef CoverageCall given = read_coverage_call(call)
    start_survey(call, &given.survey, base)
    (<Coverage*>base.arguments).box_gains = <real*>given.box_gains.data
    add_phase(base, find_box_gains, ceil_div(given.survey.filters.features, CHANNELS_AT_ONCE), 1)
