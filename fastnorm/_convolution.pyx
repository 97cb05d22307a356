"""Direct and depthwise convolution, and matrix products.

Images have the axes (batch, channel, row, pixel).
"""

include "_native/prelude.pxi"
include "_native/flushing.pxi"
include "_native/activation.pxi"
include "_native/window.pxi"
include "_native/patch.pxi"
include "_native/epilogue.pxi"
include "_native/lookahead.pxi"
include "blas/gemm.pxi"
include "_native/direct.pxi"
include "_native/direct_rows.pxi"
include "_native/depthwise.pxi"
include "_native/depthwise_3x3.pxi"
include "_native/filter_gradient.pxi"
include "_native/matmul.pxi"

cdef struct Packing:
    const real* weight  # [group][output channel][channel, tap]
    real* filters
    idx outputs, depth


cdef void packing_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Packing* job = <Packing*>context
    cdef idx padded = round_up(job.outputs, LANES), vector, group, output, panel
    for vector in range(start, stop):
        group, output = vector * LANES // padded, vector * LANES % padded
        panel = output // PANEL * PANEL
        pack_rows(job.filters + (group * padded + panel) * job.depth + output - panel,
                  min(PANEL, padded - panel), job.weight + (group * job.outputs + output) * job.depth,
                  job.depth, job.outputs - output, job.depth)


def pack_filters(weight, idx groups):
    """Lay contiguous weights out for `direct`."""
    cdef Packing job
    job.outputs, job.depth = len(weight) // groups, weight[0].size
    cdef idx size = groups * round_up(job.outputs, LANES) * job.depth
    filters = scratch(size * sizeof(real))
    job.weight, job.filters = <real*>data_of(weight), <real*>aligned_data(filters)
    with nogil:
        run(packing_worker, &job, groups * ceil_div(job.outputs, LANES), 1, team_for(size))
    return filters


def direct(x, bint planar, filters, bint along_rows, tuple windows, idx groups, out, bint planar_out, bias,
           residual, tuple activation):
    """`filters` come from `pack_filters`, or are the contiguous weights if `along_rows`."""
    cdef Window down = window_of(windows[0]), across = window_of(windows[1])
    cdef Direct job
    job.x, job.last = image_of(x, planar), epilogue_of(out, planar_out, bias, residual, activation)
    job.groups = groups
    start_direct(&job, down, across)
    if along_rows:
        job.filters = <real*>data_of(filters)
        convolve_along_rows(&job, down, across)
    else:
        job.filters = <real*>aligned_data(filters)
        convolve_across_channels(&job, down, across)


def depthwise(x, bint planar, filters, tuple windows, out, bias, residual, tuple activation):
    cdef Depthwise job
    job.x, job.last = image_of(x, planar), epilogue_of(out, planar, bias, residual, activation)
    job.filters, job.down, job.across = <real*>data_of(filters), window_of(windows[0]), window_of(windows[1])
    if job.down.size == job.across.size == 3 and job.down.stride == job.across.stride == 1:
        convolve_depthwise_3x3(&job)
    else:
        convolve_depthwise(job)


def filter_gradient(x, bint planar, grad, bint planar_grad, tuple windows, sums):
    """Add to `sums`, which FilterGradient describes."""
    sum_filter_gradient(image_of(x, planar), image_of(grad, planar_grad), window_of(windows[0]),
                        window_of(windows[1]), sums)


def matmul(left, right, out):
    """All three have the same two batch axes. The rows of `out` are dense, as is one axis of `right`."""
    multiply_batches(matrices_of(left), matrices_of(right), matrices_of(out))
