# Depthwise 3x3 convolution of planes at stride 1, read straight from the image.
#
# A vector walks down a plane. At each step it loads three inputs from across its path, and adds them to the
# three outputs that they touch.

from fastnorm._native.common.activation cimport IDENTITY, RELU, Activation, activate
from fastnorm._native.common.counting cimport ceil_div, clamp, count_below
from fastnorm._native.common.image cimport Image, address, size_of
from fastnorm._native.common.window cimport Window, origin
from fastnorm._native.conv.depthwise cimport Depthwise, add_depthwise_phase, in_register, start_depthwise
from fastnorm._native.conv.output cimport residual_at, set_work_each
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, outlined
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, likely, vec, vfma, vget, vget_lanes, vput, vsplat)

cdef enum:
    # Rows of a plane walked at once, few enough to be in the L1 cache for the next vector.
    WALK_ROWS = 64

cdef struct Walk:
    const elem* source  # the first input of the first output
    idx step, across
    idx start, stop  # the steps whose inputs are not padding
    idx low[3]  # the lanes of each of a step's loads that are not padding
    idx high[3]
    elem* out
    const elem* residual
    idx out_step, residual_step, outputs, lanes


cdef inline vec take_step(const Walk* walk, const elem* source, const vec* weights, vec* sums, vec bias,
                          bint whole) noexcept nogil:
    """Returns a finished sum. weights[3 * i + j] is for load j, at step i from the output's own."""
    cdef vec oldest = sums[0], middle = sums[1], newest = bias, value
    cdef int j
    for j in range(3):
        if whole:
            value = in_register(vget(source + j * walk.across, LANES))
        else:
            value = vget_lanes(source + j * walk.across, walk.low[j], walk.high[j])
        newest = vfma(value, weights[j], newest)
        middle = vfma(value, weights[3 + j], middle)
        oldest = vfma(value, weights[6 + j], oldest)
    sums[0], sums[1] = middle, newest
    return oldest


cdef inline void stride_on(int kind, const Walk* walk, idx first, idx stop, const vec* weights, vec* sums,
                           vec bias, bint whole) noexcept nogil:
    """Takes steps that neither meet padding nor add a residual, and so test nothing."""
    cdef const elem* source = walk.source + first * walk.step
    cdef elem* out = walk.out + (first - 2) * walk.out_step
    cdef idx _step
    for _step in range(first, stop):
        vput(out, activate(take_step(walk, source, weights, sums, bias, whole), Activation(kind, 0)),
             LANES if whole else walk.lanes)
        source, out = source + walk.step, out + walk.out_step


cdef inline void walk_with(const Walk* walk, const vec* weights, vec bias, Activation activation,
                           bint whole) noexcept nogil:
    cdef vec sums[2]
    cdef vec value
    cdef idx i = 0, first = max(walk.start, 2)
    cdef bint is_plain = not walk.residual and activation.kind <= RELU and first < walk.stop
    sums[0] = sums[1] = bias
    while i < walk.outputs + 2:
        if is_plain and i == first:
            if activation.kind == RELU:
                stride_on(RELU, walk, first, walk.stop, weights, sums, bias, whole)
            else:
                stride_on(IDENTITY, walk, first, walk.stop, weights, sums, bias, whole)
            i = walk.stop
            continue
        if likely(walk.start <= i < walk.stop):
            value = take_step(walk, walk.source + i * walk.step, weights, sums, bias, whole)
        else:
            value, sums[0], sums[1] = sums[0], sums[1], bias
        if likely(i >= 2):
            if walk.residual:
                value = value + vget(walk.residual + (i - 2) * walk.residual_step, walk.lanes)
            vput(walk.out + (i - 2) * walk.out_step, activate(value, activation),
                 LANES if whole else walk.lanes)
        i += 1


cdef inline void take_walk(const Walk* walk, const vec* weights, vec bias,
                           Activation activation) noexcept nogil:
    if min(walk.lanes, walk.high[0], walk.high[2]) >= LANES and walk.low[0] == 0:
        walk_with(walk, weights, bias, activation, True)
    else:
        walk_with(walk, weights, bias, activation, False)


cdef inline void set_path(Walk* walk, const Window* window, idx first, idx outputs,
                          idx length) noexcept nogil:
    """The walk gives every output of its phase from `first` up to `outputs`."""
    walk.outputs = count_below(outputs, first, window.dilation, outputs)
    walk.start = count_below(0, origin(window, first), window.dilation, walk.outputs + 2)
    walk.stop = count_below(length, origin(window, first), window.dilation, walk.outputs + 2)


cdef inline outlined walk_planes(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Depthwise job = (<Depthwise*>context)[0]
    cdef const Image* out = &job.stage.out
    cdef idx d = job.down.dilation, task, n, channel, top, bottom, y, x, j
    cdef vec weights[9]
    cdef Walk walk
    walk.step, walk.across = d * job.x.row_step, job.across.dilation
    walk.out_step, walk.residual_step = d * out.row_step, d * job.stage.residual.row_step
    for task in range(start, stop):
        n, channel = task // job.blocks_down // out.channels, task // job.blocks_down % out.channels
        top = task % job.blocks_down * WALK_ROWS
        bottom = min(top + WALK_ROWS, out.height)
        for j in range(9):
            weights[j] = vsplat(job.filters[9 * channel + j])
        for y in range(top, min(top + d, bottom)):
            set_path(&walk, &job.down, y, bottom, job.x.height)
            for x from 0 <= x < out.width by LANES:
                for j in range(3):
                    walk.low[j] = clamp(-origin(&job.across, x) - j * walk.across, 0, LANES)
                    walk.high[j] = clamp(job.x.width - origin(&job.across, x) - j * walk.across, 0, LANES)
                walk.source = address(&job.x, n, channel, origin(&job.down, y), origin(&job.across, x))
                walk.out, walk.lanes = address(out, n, channel, y, x), out.width - x
                walk.residual = residual_at(&job.stage, n, channel, y, x)
                take_walk(&walk, weights, vsplat(job.stage.bias[channel]), job.stage.activation)


cdef inline outlined bind_depthwise_3x3(const Call* call, Job* job) noexcept nogil:
    cdef Depthwise* depthwise = start_depthwise(call, job)
    cdef const Image* out = &depthwise.stage.out
    set_work_each(job, call, &depthwise.stage, 2)
    depthwise.block_rows, depthwise.blocks_down = WALK_ROWS, ceil_div(out.height, WALK_ROWS)
    depthwise.task_pixels = out.width
    cdef idx tasks = out.batch * out.channels * depthwise.blocks_down
    add_depthwise_phase(job, walk_planes, tasks, GRAIN * tasks // size_of(out))
