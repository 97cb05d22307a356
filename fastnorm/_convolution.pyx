"""Direct and depthwise convolution. Images have the axes (batch, channel, row, pixel)."""

cdef enum:
    GATHERS = 1

include "_native/prelude.pxi"
include "_native/activation.pxi"
include "_native/window.pxi"
include "_native/patch.pxi"
include "_native/epilogue.pxi"
include "blas/gemm.pxi"
include "_native/direct.pxi"
include "_native/depthwise.pxi"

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
                  job.outputs - output, job.depth)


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


def direct(x, bint planar, filters, tuple windows, idx groups, out, bint planar_out, bias, residual,
           tuple activation):
    convolve_directly(image_of(x, planar), <real*>aligned_data(filters),
                      epilogue_of(out, planar_out, bias, residual, activation),
                      window_of(windows[0]), window_of(windows[1]), groups)


def depthwise(x, bint planar, filters, tuple windows, out, bias, residual, tuple activation):
    convolve_depthwise(image_of(x, planar), <real*>data_of(filters),
                       epilogue_of(out, planar, bias, residual, activation),
                       window_of(windows[0]), window_of(windows[1]))
