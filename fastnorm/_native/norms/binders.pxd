# The binders of the norms, which see the groups of a dense array either as runs or as columns.

from libc.string cimport memset

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.norms.columns cimport Columns, plan_strips
from fastnorm._native.norms.columns_backward cimport bind_backward_columns
from fastnorm._native.norms.columns_forward cimport bind_forward_columns
from fastnorm._native.norms.gradients cimport MERGED_AT_ONCE, NormArguments, clear_slabs, merge_slabs
from fastnorm._native.norms.moments cimport Norm, set_norm_work, streams
from fastnorm._native.norms.runs cimport PREFETCH_DISTANCE, Runs, cut_runs
from fastnorm._native.norms.runs_backward cimport bind_backward_runs
from fastnorm._native.norms.runs_forward cimport bind_forward_runs
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, add_phase, elements_of, outlined
from fastnorm._native.simd.vector cimport elem, idx, real
from fastnorm.executor.signatures.norms cimport (
    NormCall, NormGradientCall, NormGroups, read_norm_call, read_norm_gradient_call)

# As Arrangement in executor/signatures/norms.py.
cdef enum:
    OVER_AXES, BY_CHANNEL, PLANAR_GROUPS, CHANNELS_LAST_GROUPS

cdef enum:
    # Planes smaller than this fill the vectors better side by side, as columns.
    SHORTEST_PLANE = 32


cdef inline outlined bind_runs(const Call* call, Job* job, idx groups, idx pieces, idx length, idx group_step,
                               idx piece_step, idx period, idx piece_channels) noexcept nogil:
    """A `period` of 0 means that the weights run along each row."""
    cdef Runs* runs = <Runs*>job.arguments
    cdef idx elements = groups * pieces * length
    runs.groups, runs.pieces, runs.length = groups, pieces, length
    runs.group_step, runs.piece_step = group_step, piece_step
    runs.along_row, runs.period, runs.piece_channels = period == 0, period, piece_channels
    runs.norm.stream = streams(call, &runs.norm, elements, length)
    set_norm_work(job, call, &runs.norm, elements)
    cut_runs(runs)
    # Fetching the next group keeps the memory busy in both directions, if the cache can hold it until then.
    cdef idx held = pieces * length * sizeof(elem)
    cdef bint reads_twice = runs.norm.grad != NULL or not runs.norm.given
    runs.ahead = group_step if reads_twice and 2 * held <= call.l2_bytes else PREFETCH_DISTANCE
    if runs.norm.grad:
        bind_backward_runs(job)
    else:
        bind_forward_runs(job)


cdef inline outlined bind_columns(const Call* call, Job* job, idx outer, idx rows, idx width, idx span,
                                  idx repeat) noexcept nogil:
    """A `repeat` of 0 means that each row has one weight."""
    cdef Columns* columns = <Columns*>job.arguments
    cdef idx elements = outer * rows * width, least_strips = 1
    columns.outer, columns.rows, columns.columns, columns.span = outer, rows, width, span
    columns.weight_per_row, columns.repeat = repeat == 0, max(repeat, 1)
    cdef int team = set_norm_work(job, call, &columns.norm, elements)
    if team > 1 and columns.weight_per_row and not columns.norm.grad:
        least_strips = ceil_div(2 * job.team, outer)
    plan_strips(columns, least_strips)
    columns.norm.stream = streams(call, &columns.norm, elements, width | columns.strip_columns)
    if columns.norm.grad:
        bind_backward_columns(job)
    else:
        bind_forward_columns(job)


cdef inline outlined bind_groups(const Call* call, Job* job, const NormGroups* groups) noexcept nogil:
    """The Job's arguments hold their Norm already."""
    cdef const Norm* norm = &(<NormArguments*>job.arguments).norm
    cdef idx outer = groups.outer, middle = groups.middle, inner = groups.inner, span = groups.span
    if groups.arrangement == OVER_AXES:
        if inner == 1:
            bind_runs(call, job, outer, 1, middle, middle, 0, 0, 1)
        else:
            bind_columns(call, job, outer, middle, inner, 1, 0)
    elif groups.arrangement == BY_CHANNEL:
        if middle == 1:
            outer, inner = 1, outer * inner
        if inner < SHORTEST_PLANE:
            bind_columns(call, job, 1, outer, middle * inner, inner, inner)
        elif norm.grad or not norm.given:
            bind_runs(call, job, middle, outer, inner, inner, middle * inner, middle, 1)
        else:
            bind_runs(call, job, outer * middle, 1, inner, inner, 0, middle, 1)
    elif middle > 1 and (inner == 1 or groups.arrangement == CHANNELS_LAST_GROUPS):
        bind_columns(call, job, outer, inner, middle, span, 1)
    else:
        bind_runs(call, job, outer * (middle // span), span, inner, span * inner, inner, middle // span, span)


cdef inline Norm* blank_norm(Job* job) noexcept nogil:
    return <Norm*>memset(&(<NormArguments*>job.arguments).norm, 0, sizeof(Norm))


cdef inline outlined bind_norm(const Call* call, Job* job) noexcept nogil:
    cdef NormCall arguments = read_norm_call(call)
    cdef Norm* norm = blank_norm(job)
    norm.x, norm.out = <elem*>arguments.x.data, <elem*>arguments.out.data
    norm.weight, norm.bias = <real*>arguments.weight.data, <real*>arguments.bias.data
    norm.mean, norm.var = <real*>arguments.mean.data, <real*>arguments.var.data
    norm.residual, norm.total = <elem*>arguments.residual.data, <elem*>arguments.total.data
    norm.eps = arguments.eps
    norm.activation = Activation(arguments.activation.kind, arguments.activation.slope)
    norm.centred, norm.given, norm.divides = arguments.centred, arguments.given, arguments.divides
    norm.epilogue, norm.epilogue_views = call.program, call.program_views
    bind_groups(call, job, &arguments.groups)


cdef inline outlined bind_norm_gradient(const Call* call, Job* job) noexcept nogil:
    cdef NormGradientCall arguments = read_norm_gradient_call(call)
    cdef Norm* norm = blank_norm(job)
    norm.x, norm.grad = <elem*>arguments.x.data, <elem*>arguments.grad.data
    norm.out, norm.weight = <elem*>arguments.dx.data, <real*>arguments.weight.data
    norm.mean, norm.var = <real*>arguments.mean.data, <real*>arguments.var.data
    norm.eps, norm.centred, norm.frozen = arguments.eps, arguments.centred, arguments.frozen
    norm.given, norm.given_groups = norm.mean != NULL, elements_of(arguments.mean)
    norm.slab_sums, norm.slabs = <real*>arguments.slab_sums.data, arguments.slab_sums.shape[0]
    norm.dweight, norm.dbias = <real*>arguments.dweight.data, <real*>arguments.dbias.data
    norm.weights, norm.overflowed = arguments.groups.middle, arguments.overflowed.data
    norm.least_deviation, norm.largest_safe_sum = arguments.least_deviation, arguments.largest_safe_sum
    add_phase(job, clear_slabs, norm.slabs, GRAIN // norm.weights)
    bind_groups(call, job, &arguments.groups)
    add_phase(job, merge_slabs, 2 * ceil_div(norm.weights, MERGED_AT_ONCE), 1)
