# Winograd's filter transform, in float64. It gives [chunk][position][panel][channel][output channel].
#
# Where a volume's depth is transformed too, each position has four points in depth.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport CHUNK, PANEL
from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, filter_matrix
from fastnorm._native.runtime.job cimport (
    Call, Job, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm._native.simd.vector cimport LANES, idx, real, vload, vnarrow, vstore, vwiden, wide
from fastnorm.blas.pack cimport pack_whole_panel
from fastnorm.executor.signatures.winograd cimport FilterTransformCall, read_filter_transform_call

cdef enum:
    # The vectors of filters that are transformed together. A vector's positions lie far apart and share
    # their cache sets, so each position gets whole lines, and only one row of positions is written at a time.
    BATCH = 8

cdef struct FilterJob:
    Scratch space
    const real* weight  # [output channel][channel][layer, if `in_depth`][3][3]
    real* filters
    idx outputs, channels, points, panel
    bint in_depth
    double matrix[MOST_POINTS * 3]
    double depth_matrix[4 * 3]


cdef inline void at_pair(const double* row, const wide* taps, wide* plus, wide* minus) noexcept nogil:
    """Evaluates three taps at a point +p, whose row of the matrix this is, and at -p."""
    cdef wide even = taps[0] * row[0] + taps[2] * row[2], odd = taps[1] * row[1]
    plus[0], minus[0] = even + odd, even - odd


cdef inline void transform_batch(const FilterJob* job, const real** sources, idx count, idx width, real* to,
                                 idx plane) noexcept nogil:
    """Each source has its nine taps `width` apart. The results adjoin at each position."""
    cdef wide rows[MOST_POINTS][BATCH][3]
    cdef wide taps[3]
    cdef wide plus, minus
    cdef idx last = job.points - 1, v, i, j
    cdef double first_gain = job.matrix[0]
    for v in range(count):
        for j in range(3):
            for i in range(3):
                taps[i] = vwiden(vload(sources[v] + (3 * i + j) * width))
            rows[0][v][j], rows[last][v][j] = taps[0] * first_gain, taps[2]
            for i in range(1, last, 2):
                at_pair(job.matrix + 3 * i, taps, &rows[i][v][j], &rows[i + 1][v][j])
    for i in range(job.points):
        for v in range(count):
            vstore(to + v * LANES, vnarrow(rows[i][v][0] * first_gain))
            vstore(to + last * plane + v * LANES, vnarrow(rows[i][v][2]))
        for j in range(1, last, 2):
            for v in range(count):
                at_pair(job.matrix + 3 * j, &rows[i][v][0], &plus, &minus)
                vstore(to + j * plane + v * LANES, vnarrow(plus))
                vstore(to + (j + 1) * plane + v * LANES, vnarrow(minus))
        to += job.points * plane


cdef inline void transform_panel(const FilterJob* job, const real* packed, idx width, real* to,
                                 idx plane) noexcept nogil:
    cdef const real* sources[BATCH]
    cdef idx count = 0, channel, lanes
    for channel in range(job.channels):
        for lanes from 0 <= lanes < width by LANES:
            sources[count] = packed + channel * 9 * width + lanes
            count += 1
            if count == BATCH or (channel + 1 == job.channels and lanes + LANES == width):
                transform_batch(job, sources, count, width, to, plane)
                to, count = to + count * LANES, 0


cdef inline void mix_layers(real* to, const real* packed, idx channels, idx size,
                            const double* factors) noexcept nogil:
    """Evaluates each channel's three layers, of `size` reals each, at one point."""
    cdef const real* layers
    cdef idx channel, at
    for channel in range(channels):
        for at from 0 <= at < size by LANES:
            layers = packed + 3 * channel * size + at
            vstore(to + channel * size + at,
                   vnarrow(vwiden(vload(layers)) * factors[0] + vwiden(vload(layers + size)) * factors[1]
                           + vwiden(vload(layers + 2 * size)) * factors[2]))


cdef inline outlined filter_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const FilterJob* job = <FilterJob*>context
    cdef idx channels = job.channels, terms = channels * (27 if job.in_depth else 9)
    cdef idx padded = round_up(job.outputs, LANES), depth_points = 4 if job.in_depth else 1
    cdef idx index, chunk, panel, width, plane, point
    cdef real* packed = <real*>scratch_of(&job.space, thread)
    cdef real* mixed = packed + terms * job.panel if job.in_depth else packed
    cdef real* to
    for index in range(start, stop):
        panel, chunk = index * job.panel, index * job.panel // CHUNK * CHUNK
        width, plane = min(job.panel, padded - panel), min(CHUNK, padded - chunk) * channels
        pack_whole_panel(packed, width, job.weight + panel * terms, job.outputs - panel, terms)
        to = job.filters + (chunk * job.points * job.points * depth_points + panel - chunk) * channels
        for point in range(depth_points):
            if job.in_depth:
                mix_layers(mixed, packed, channels, 9 * width, job.depth_matrix + 3 * point)
            transform_panel(job, mixed, width, to + point * plane, depth_points * plane)


cdef inline outlined bind_transform_filters(const Call* call, Job* job) noexcept nogil:
    cdef FilterTransformCall given = read_filter_transform_call(call)
    cdef FilterJob* transform = <FilterJob*>job.arguments
    cdef const View* weight = given.weight
    transform.weight, transform.filters = <real*>weight.data, <real*>given.packed.data
    transform.outputs, transform.channels = weight.shape[0], weight.shape[1]
    transform.points, transform.panel = given.tile + 2, CHUNK if given.for_blas else PANEL
    filter_matrix(transform.points, 3, transform.matrix)
    transform.in_depth = weight.rank == 5
    filter_matrix(4, 3, transform.depth_matrix)
    set_work(job, call, 4.0 * elements_of(given.packed))
    job.thread_bytes = transform.channels * (36 if transform.in_depth else 9) * transform.panel * sizeof(real)
    add_phase(job, filter_worker, ceil_div(transform.outputs, transform.panel), 1)
