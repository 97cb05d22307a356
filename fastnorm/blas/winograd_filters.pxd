# Winograd's filter transform, in float64. It gives [chunk][position][panel][channel][output channel].

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport CHUNK, PANEL
from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, filter_matrix
from fastnorm._native.runtime.job cimport (
    Call, Job, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm._native.simd.vector cimport LANES, idx, real, vload, vnarrow, vstore, vwiden, wide
from fastnorm.blas.pack cimport pack_rows
from fastnorm.executor.signatures.winograd cimport FilterTransformCall, read_filter_transform_call

cdef struct FilterJob:
    Scratch space
    const real* weight  # [output channel][channel][3][3]
    real* filters
    idx outputs, channels, points, panel
    double matrix[MOST_POINTS * 3]


cdef inline wide weigh(const double* row, const wide* taps, idx step) noexcept nogil:
    return taps[0] * row[0] + taps[step] * row[1] + taps[2 * step] * row[2]


cdef inline outlined filter_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const FilterJob* job = <FilterJob*>context
    cdef real* packed = <real*>scratch_of(&job.space, thread)
    cdef idx padded = round_up(job.outputs, LANES), points = job.points, channels = job.channels
    cdef idx index, output, chunk, panel, width, plane, channel, i, j, lanes
    cdef wide taps[9]
    cdef wide rows[3]
    cdef real* to
    for index in range(start, stop):
        panel, chunk = index * job.panel, index * job.panel // CHUNK * CHUNK
        width, plane = min(job.panel, padded - panel), min(CHUNK, padded - chunk) * channels
        for lanes from 0 <= lanes < width by LANES:
            output = panel + lanes
            pack_rows(packed + lanes, width, job.weight + output * channels * 9, channels * 9,
                      job.outputs - output, channels * 9)
        to = job.filters + (chunk * points * points + panel - chunk) * channels
        for channel in range(channels):
            for lanes from 0 <= lanes < width by LANES:
                for i in range(9):
                    taps[i] = vwiden(vload(packed + (channel * 9 + i) * width + lanes))
                for i in range(points):
                    for j in range(3):
                        rows[j] = weigh(job.matrix + 3 * i, taps + j, 3)
                    for j in range(points):
                        vstore(to + (i * points + j) * plane + channel * width + lanes,
                               vnarrow(weigh(job.matrix + 3 * j, rows, 1)))


cdef inline outlined bind_transform_filters(const Call* call, Job* job) noexcept nogil:
    cdef FilterTransformCall given = read_filter_transform_call(call)
    cdef FilterJob* transform = <FilterJob*>job.arguments
    cdef const View* weight = given.weight
    transform.weight, transform.filters = <real*>weight.data, <real*>given.packed.data
    transform.outputs, transform.channels = weight.shape[0], weight.shape[1]
    transform.points, transform.panel = given.tile + 2, CHUNK if given.for_blas else PANEL
    filter_matrix(given.tile, transform.matrix)
    set_work(job, call, 4.0 * elements_of(given.packed))
    job.thread_bytes = transform.channels * 9 * transform.panel * sizeof(real)
    add_phase(job, filter_worker, ceil_div(transform.outputs, transform.panel), 1)
