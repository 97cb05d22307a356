# From the sums of winograd_sums.pxd to the gradient of the filters' taps, with a check on its rounding.
#
# A tap's gradient errs in proportion to the largest of the sums that it is made from. If it is far smaller
# than that, then huge inputs that it does not read have cancelled in it, and it is in doubt. Some taps are
# small by chance, so the doubts are counted for each input channel and for each output channel.
# All the taps of a filter are hardly ever small by chance, so one such filter puts its channel in doubt.

from libc.math cimport INFINITY

from fastnorm._native.common.rows cimport fill
from fastnorm._native.conv.winograd_gradient cimport POINTS
from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, filter_matrix
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, elements_of, outlined, set_work
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vabs, vat_least, vec, vfma, vless, vload, vsplat, vstore, vsum, vzero)
from fastnorm.executor.signatures.winograd cimport GradientTapsCall, read_gradient_taps_call

cdef struct GradientTaps:
    Scratch space
    const real* sums  # [position][layer][slot][output]
    real* taps  # [tap][layer][channel][output]
    real* channel_doubts  # [layer][channel], of the tap that has the most
    real* output_doubts  # [slab][tap][output]
    idx layers, slot, channels, columns, slabs, plane, points, tap_count
    bint is_square
    real matrix[MOST_POINTS][MOST_POINTS]
    real reach[MOST_POINTS]  # the largest factor that each point has in a tap


cdef inline vec transform_line(const GradientTaps* job, idx points, idx count, const real* sums,
                               vec* taps) noexcept nogil:
    """Returns the largest term of any tap."""
    cdef vec largest = vzero(), value
    cdef int j, k
    for k in range(count):
        taps[k] = vzero()
    for j in range(points):
        value = vload(sums + j * job.plane)
        largest = vat_least(largest, vabs(value) * vsplat(job.reach[j]))
        for k in range(count):
            taps[k] = vfma(value, vsplat(job.matrix[j][k]), taps[k])
    return largest


cdef inline vec transform_sums(const GradientTaps* job, const real* sums, vec* taps) noexcept nogil:
    cdef vec largest = vzero(), in_row
    cdef vec row[3]
    cdef int i, k
    if not job.is_square:
        return transform_line(job, job.points, job.tap_count, sums, taps)
    for k in range(9):
        taps[k] = vzero()
    for i in range(POINTS):
        in_row = transform_line(job, POINTS, 3, sums + i * POINTS * job.plane, row)
        largest = vat_least(largest, in_row * vsplat(job.reach[i]))
        for k in range(9):
            taps[k] = vfma(row[k % 3], vsplat(job.matrix[i][k // 3]), taps[k])
    return largest


cdef inline void finish_channel(const GradientTaps* job, idx row, real* output_doubts) noexcept nogil:
    cdef const real* sums = job.sums + (row // job.channels * job.slot + row % job.channels) * job.columns
    cdef idx plane = job.layers * job.channels * job.columns, c
    cdef vec taps[9]
    cdef vec doubts[9]
    cdef vec floor, size, doubt, largest
    cdef real most = 0
    cdef int k
    for k in range(job.tap_count):
        doubts[k] = vzero()
    for c from 0 <= c < job.columns by LANES:
        floor, largest = transform_sums(job, sums + c, taps) * vsplat(1.0 / 256), vzero()
        for k in range(job.tap_count):
            vstore(job.taps + k * plane + row * job.columns + c, taps[k])
            size = vabs(taps[k])
            largest = vat_least(largest, size)
            # What is not finite is never left to chance.
            doubt = vless(size, vsplat(INFINITY), vless(size, floor, vsplat(1), vzero()), vsplat(INFINITY))
            doubts[k] = doubts[k] + doubt
            vstore(output_doubts + k * job.columns + c, vload(output_doubts + k * job.columns + c) + doubt)
        doubts[0] = vless(largest, floor, vsplat(INFINITY), doubts[0])
    for k in range(job.tap_count):
        most = max(most, vsum(doubts[k]))
    job.channel_doubts[row] = most


cdef inline outlined taps_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const GradientTaps* job = <GradientTaps*>context
    cdef idx rows = job.layers * job.channels, size = job.tap_count * job.columns, slab, row
    for slab in range(start, stop):
        fill(job.output_doubts + slab * size, size, vzero())
        for row in range(rows * slab // job.slabs, rows * (slab + 1) // job.slabs):
            finish_channel(job, row, job.output_doubts + slab * size)


cdef inline outlined bind_taps(const Call* call, Job* base) noexcept nogil:
    cdef GradientTapsCall given = read_gradient_taps_call(call)
    cdef GradientTaps* job = <GradientTaps*>base.arguments
    cdef double matrix[MOST_POINTS * MOST_POINTS]
    cdef int i, k
    job.sums, job.taps = <real*>given.sums.data, <real*>given.taps.data
    job.channel_doubts, job.output_doubts = <real*>given.channel_doubts.data, <real*>given.output_doubts.data
    job.layers, job.slot, job.columns = given.sums.shape[1], given.sums.shape[2], given.sums.shape[3]
    job.channels, job.slabs = given.taps.shape[2], given.output_doubts.shape[0]
    job.plane, job.tap_count, job.is_square = given.sums.steps[0], given.taps.shape[0], given.is_square
    job.points = <idx>POINTS if job.is_square else given.sums.shape[0]
    cdef int along_axis = 3 if job.is_square else job.tap_count
    filter_matrix(job.points, along_axis, matrix)
    for i in range(job.points):
        job.reach[i] = 0
        for k in range(along_axis):
            job.matrix[i][k] = matrix[along_axis * i + k]
            job.reach[i] = max(job.reach[i], job.matrix[i][k], -job.matrix[i][k])
    set_work(base, call, elements_of(given.sums))
    base.flushes = True
    add_phase(base, taps_worker, job.slabs, 1)
