# The binders of the norms, one for each way in which groups lie in a dense array.
#
# Parameters and statistics are dense too, and in the compute type. Only a norm over axes whose INNER
# is 1 takes a residual, and only the others an activation. The reals are eps and the activation's slope.

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.norms.columns cimport Columns, plan_strips
from fastnorm._native.norms.columns_backward cimport bind_backward_columns
from fastnorm._native.norms.columns_forward cimport bind_forward_columns
from fastnorm._native.norms.moments cimport Norm, set_norm_work, streams
from fastnorm._native.norms.runs cimport NEAR, Runs, cut_runs
from fastnorm._native.norms.runs_backward cimport bind_backward_runs
from fastnorm._native.norms.runs_forward cimport bind_forward_runs
from fastnorm._native.simd.vector cimport elem, idx, real
from fastnorm._native.runtime.job cimport Call, Job, View, outlined

cdef enum:
    # The views. The backward pass has its gradient and its slabs' sums as the last two.
    X, OUT, WEIGHTS, BIASES, MEANS, VARIANCES, RESIDUAL, TOTAL, NORM_VIEWS

cdef enum:
    # The numbers. SLABS is 0 for the forward pass.
    OUTER, MIDDLE, INNER, SPAN, CENTRED, ACTIVATION, GIVEN, DIVIDES, FROZEN, SLABS, NORM_NUMBERS

cdef enum:
    # Planes smaller than this fill the vectors better side by side, as columns.
    SHORTEST_PLANE = 32


cdef inline void read_norm(Norm* norm, const Call* call) noexcept nogil:
    cdef const View* views = call.views
    cdef const idx* numbers = call.numbers
    norm.x, norm.out = <elem*>views[X].data, <elem*>views[OUT].data
    norm.weight, norm.bias = <real*>views[WEIGHTS].data, <real*>views[BIASES].data
    norm.mean, norm.var = <real*>views[MEANS].data, <real*>views[VARIANCES].data
    norm.eps, norm.activation = call.reals[0], Activation(numbers[ACTIVATION], call.reals[1])
    norm.centred, norm.given, norm.divides = numbers[CENTRED], numbers[GIVEN], numbers[DIVIDES]
    norm.frozen, norm.slabs = numbers[FROZEN], numbers[SLABS]
    norm.epilogue, norm.epilogue_views = call.program, call.program_views
    if norm.slabs:
        norm.grad, norm.residual = <elem*>views[RESIDUAL].data, NULL
        norm.slab_sums, norm.slab_size = <real*>views[TOTAL].data, 2 * numbers[MIDDLE]
    else:
        norm.grad, norm.residual, norm.total = NULL, <elem*>views[RESIDUAL].data, <elem*>views[TOTAL].data


cdef inline outlined bind_runs(const Call* call, Job* job, idx groups, idx pieces, idx length, idx group_step,
                               idx piece_step, idx period, idx piece_channels) noexcept nogil:
    """A `period` of 0 has the weights run along each row."""
    cdef Runs* runs = <Runs*>job.arguments
    cdef idx elements = groups * pieces * length
    read_norm(&runs.norm, call)
    runs.groups, runs.pieces, runs.length = groups, pieces, length
    runs.group_step, runs.piece_step = group_step, piece_step
    runs.along_row, runs.period, runs.piece_channels = period == 0, period, piece_channels
    runs.norm.stream = streams(call, &runs.norm, elements, length)
    set_norm_work(job, call, &runs.norm, elements)
    cut_runs(runs)
    # Fetching the next group keeps the memory busy in both directions, if the cache can hold it until then.
    cdef idx held = pieces * length * sizeof(elem)
    runs.ahead = group_step if 2 * held <= call.l2_bytes and (runs.norm.grad or not runs.norm.given) else NEAR
    if runs.norm.grad:
        bind_backward_runs(job)
    else:
        bind_forward_runs(job)


cdef inline outlined bind_columns(const Call* call, Job* job, idx outer, idx rows, idx width, idx span,
                                  idx repeat) noexcept nogil:
    """A `repeat` of 0 has the weights run down the rows."""
    cdef Columns* columns = <Columns*>job.arguments
    cdef idx elements = outer * rows * width, least_strips = 1
    read_norm(&columns.norm, call)
    columns.outer, columns.rows, columns.columns, columns.span = outer, rows, width, span
    columns.down_rows, columns.repeat = repeat == 0, max(repeat, 1)
    if set_norm_work(job, call, &columns.norm, elements) > 1 and columns.down_rows and not columns.norm.grad:
        least_strips = ceil_div(2 * job.team, outer)
    plan_strips(columns, least_strips)
    columns.norm.stream = streams(call, &columns.norm, elements, width | columns.strip_columns)
    if columns.norm.grad:
        bind_backward_columns(job)
    else:
        bind_forward_columns(job)


cdef inline outlined bind_over_axes(const Call* call, Job* job) noexcept nogil:
    """[outer][middle][inner], with statistics over the middle and a weight for each of its elements."""
    cdef idx outer = call.numbers[OUTER], count = call.numbers[MIDDLE], inner = call.numbers[INNER]
    if inner == 1:
        bind_runs(call, job, outer, 1, count, count, 0, 0, 1)
    else:
        bind_columns(call, job, outer, count, inner, 1, 0)


cdef inline outlined bind_by_channel(const Call* call, Job* job) noexcept nogil:
    """[outer][channel][inner], with statistics for each channel. It takes an epilogue if they are given."""
    cdef idx outer = call.numbers[OUTER], channels = call.numbers[MIDDLE], inner = call.numbers[INNER]
    if channels == 1:
        outer, inner = 1, outer * inner
    if inner < SHORTEST_PLANE:
        bind_columns(call, job, 1, outer, channels * inner, inner, inner)
    elif call.numbers[SLABS] or not call.numbers[GIVEN]:
        bind_runs(call, job, channels, outer, inner, inner, channels * inner, channels, 1)
    else:
        bind_runs(call, job, outer * channels, 1, inner, inner, 0, channels, 1)


cdef inline void bind_by_group(const Call* call, Job* job, bint planar) noexcept nogil:
    """OUTER samples of MIDDLE channels of INNER values, with statistics over SPAN channels of a sample."""
    cdef idx batch = call.numbers[OUTER], channels = call.numbers[MIDDLE], plane = call.numbers[INNER]
    cdef idx span = call.numbers[SPAN], groups = channels // span
    if channels > 1 and (plane == 1 or not planar):
        bind_columns(call, job, batch, plane, channels, span, 1)
    else:
        bind_runs(call, job, batch * groups, span, plane, span * plane, plane, groups, span)


cdef inline outlined bind_planar_groups(const Call* call, Job* job) noexcept nogil:
    bind_by_group(call, job, True)


cdef inline outlined bind_channels_last_groups(const Call* call, Job* job) noexcept nogil:
    bind_by_group(call, job, False)
