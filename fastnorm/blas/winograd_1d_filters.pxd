# The filter transform for Winograd's method along one axis, in float64.
#
# It gives [chunk][point][panel][part, layer, tap across, channel][output]. See winograd_1d.pxd.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport CHUNK, PANEL
from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, filter_matrix
from fastnorm._native.runtime.job cimport (
    Call, Job, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm._native.simd.vector cimport LANES, idx, real, vload, vnarrow, vstore, vwiden, vzero, wide
from fastnorm.blas.pack cimport pack_whole_panel
from fastnorm.executor.signatures.winograd cimport FilterTransform1dCall, Parts, read_filter_transform1d_call

cdef struct FilterJob1d:
    Scratch space
    const real* weight
    real* filters
    Parts parts
    idx outputs, channels, layers, taps_down, taps_across, stride, panel
    double matrix[MOST_POINTS * MOST_POINTS]


cdef inline void transform_part(const FilterJob1d* job, const real* source, idx step, bint is_long, real* to,
                                idx plane, real* last) noexcept nogil:
    """Transforms a vector of outputs' taps, which lie `step` apart."""
    cdef wide taps[MOST_POINTS]
    cdef wide even, odd
    cdef idx size = job.parts.points - job.parts.tile + 1, count = size - (not is_long), point, i
    cdef const double* row
    taps[1] = vwiden(vzero())
    for i in range(count):
        taps[i] = vwiden(vload(source + i * step))
    vstore(to, vnarrow(taps[0] * job.matrix[0]))
    for point in range(1, job.parts.points - 1, 2):
        row = job.matrix + point * size
        even, odd = taps[0] * row[0], taps[1] * row[1]
        for i in range(2, count, 2):
            even = even + taps[i] * row[i]
        for i in range(3, count, 2):
            odd = odd + taps[i] * row[i]
        vstore(to + point * plane, vnarrow(even + odd))
        vstore(to + (point + 1) * plane, vnarrow(even - odd))
    if is_long:
        vstore(last, vnarrow(taps[size - 1]))


cdef inline outlined filter_1d_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const FilterJob1d* job = <FilterJob1d*>context
    cdef real* packed = <real*>scratch_of(&job.space, thread)
    cdef idx across = job.taps_across, taps = job.layers * job.taps_down * across, terms = job.channels * taps
    cdef idx each = job.layers * across * job.channels, finite = job.parts.points - 1
    cdef idx depth = job.parts.firsts_count * each, last_depth = job.parts.long * each
    cdef idx padded = round_up(job.outputs, LANES)
    cdef idx index, panel, chunk, width, plane, step, lanes, part, layer, x, c
    cdef const real* source
    cdef real* to
    cdef real* last
    for index in range(start, stop):
        panel, chunk = index * job.panel, index * job.panel // CHUNK * CHUNK
        width, plane = min(job.panel, padded - panel), min(CHUNK, padded - chunk) * depth
        pack_whole_panel(packed, width, job.weight + panel * terms, job.outputs - panel, terms)
        to = job.filters + chunk * (finite * depth + last_depth)
        to, last = to + (panel - chunk) * depth, to + finite * plane + (panel - chunk) * last_depth
        step = job.stride * across * width
        for part in range(job.parts.firsts_count):
            for layer in range(job.layers):
                for x in range(across):
                    source = packed + ((layer * job.taps_down + job.parts.firsts[part]) * across + x) * width
                    for c in range(job.channels):
                        for lanes from 0 <= lanes < width by LANES:
                            transform_part(job, source + c * taps * width + lanes, step,
                                           part < job.parts.long,
                                           to + lanes, plane, last + lanes)
                        to, last = to + width, last + width


cdef inline outlined bind_transform_filters_1d(const Call* call, Job* base) noexcept nogil:
    cdef FilterTransform1dCall given = read_filter_transform1d_call(call)
    cdef FilterJob1d* job = <FilterJob1d*>base.arguments
    cdef const View* weight = given.weight
    job.weight, job.filters, job.parts = <real*>given.weight.data, <real*>given.packed.data, given.parts
    job.outputs, job.channels, job.layers = weight.shape[0], weight.shape[1], weight.shape[2]
    job.taps_down, job.taps_across, job.stride = weight.shape[3], weight.shape[4], given.stride
    job.panel = CHUNK if given.for_blas else PANEL
    filter_matrix(job.parts.points, job.parts.points - job.parts.tile + 1, job.matrix)
    set_work(base, call, 4.0 * elements_of(given.packed))
    base.thread_bytes = elements_of(given.weight) // job.outputs * job.panel * sizeof(real)
    add_phase(base, filter_1d_worker, ceil_div(job.outputs, job.panel), 1)
