# Convolution of a channels-last image into a few channels, as a network's last layer is.
#
# Lanes across the outputs would be idle, so they run across the input channels and are summed at the end.

from fastnorm._native.common.activation cimport activate
from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.image cimport Image, Stack, address, size_of, source_plane, stack_of
from fastnorm._native.common.window cimport Window, origin, reach, taps_inside
from fastnorm._native.conv.depthwise cimport in_register
from fastnorm._native.conv.output cimport (
    ConvOutput, epilogue_on_box, residual_at, set_work_each, start_convolution)
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined
from fastnorm._native.simd.vector cimport (
    LANES, LINE_ELEMS, elem, idx, prefetch_far, real, vec, vfma, vget, vget_spaced, vload_some, vput,
    vput_spaced, vsplat, vsums, vzero)
from fastnorm.executor.signatures.convolution cimport ConvCall, read_conv_call

cdef enum:
    # The block of sums that is in the registers.
    RUN_PIXELS = LANES // 2
    RUN_OUTPUTS = 3
    TASK_PIXELS = 256

cdef struct FewOutputs:
    Scratch space
    Image x
    ConvOutput stage
    Stack stack
    Window down, across
    const real* filters  # [output][tap][channel]
    idx depth, tasks_across
    bint is_large  # the input overflows the L2 cache


cdef inline void add_vector(int outputs, vec* sums, const elem* source, idx step, const real* filters,
                            idx depth, idx lanes) noexcept nogil:
    """Adds one vector of one tap's channels."""
    cdef vec weights[RUN_OUTPUTS]
    cdef vec value
    cdef int i, j
    for j in range(outputs):
        weights[j] = vload_some(filters + j * depth, lanes)
    for i in range(RUN_PIXELS):
        value = in_register(vget(source + i * step, lanes))
        for j in range(outputs):
            sums[j * RUN_PIXELS + i] = vfma(value, weights[j], sums[j * RUN_PIXELS + i])


cdef inline void add_row(int outputs, bint is_inside, const FewOutputs* job, vec* sums, const elem* row,
                         idx left, const real* filters) noexcept nogil:
    """Adds a row of the window. A run that is not inside the image has one output."""
    cdef idx channels = job.x.channels, stride = job.across.stride, step = stride * job.x.pixel_step
    cdef idx whole = channels // LANES * LANES, rest = channels & (LANES - 1), depth = job.depth, c, i, _tap
    cdef const elem* source = row + left * job.x.pixel_step
    cdef vec weight
    for _tap in range(job.across.size):
        if is_inside:
            for c from 0 <= c < whole by LANES:
                add_vector(outputs, sums, source + c, step, filters + c, depth, LANES)
            if rest:
                add_vector(outputs, sums, source + whole, step, filters + whole, depth, rest)
        else:
            for c from 0 <= c < channels by LANES:
                weight = vload_some(filters + c, channels - c)
                for i in range(RUN_PIXELS):
                    if 0 <= left + i * stride < job.x.width:
                        sums[i] = vfma(vget(source + i * step + c, channels - c), weight, sums[i])
        left, filters = left + job.across.dilation, filters + channels
        source += job.across.dilation * job.x.pixel_step


cdef inline void sum_run(int outputs, bint is_inside, const FewOutputs* job, idx n, idx output, idx y, idx x,
                         vec* to) noexcept nogil:
    """Sums a run into to[output][pixel], in rows of LANES."""
    cdef vec sums[RUN_OUTPUTS * RUN_PIXELS]
    cdef idx row_terms = job.across.size * job.x.channels, layer, plane, top, bottom, row
    cdef int i, j
    # Written so that the compiler sees no memset or memcpy, which would keep the sums in memory.
    for j in range(outputs):
        for i in range(RUN_PIXELS):
            sums[j * RUN_PIXELS + i] = in_register(vzero())
    top, bottom = taps_inside(&job.down, y, job.x.height)
    for layer in range(job.stack.window.size):
        plane = source_plane(&job.stack, &job.x, n, layer)
        for row in range(top, bottom if plane >= 0 else top):
            add_row(outputs, is_inside, job, sums,
                    address(&job.x, plane, 0, origin(&job.down, y) + row * job.down.dilation, 0),
                    origin(&job.across, x),
                    job.filters + output * job.depth + (layer * job.down.size + row) * row_terms)
    for j in range(outputs):
        for i in range(RUN_PIXELS):
            to[j * LANES + i] = in_register(sums[j * RUN_PIXELS + i])


cdef inline outlined sum_outputs(const FewOutputs* job, idx n, idx output, idx count, idx y, idx x,
                                 vec* to) noexcept nogil:
    cdef idx j
    if not 0 <= origin(&job.across, x) <= job.x.width - reach(&job.across, RUN_PIXELS):
        for j in range(count):
            sum_run(1, False, job, n, output + j, y, x, to + j * LANES)
    elif count == 1:
        sum_run(1, True, job, n, output, y, x, to)
    elif count == 2:
        sum_run(2, True, job, n, output, y, x, to)
    else:
        sum_run(3, True, job, n, output, y, x, to)


cdef inline void write_pixels(const ConvOutput* stage, vec value, idx n, idx output, idx y,
                              idx x) noexcept nogil:
    cdef idx pixels = stage.out.width - x
    value = value + vsplat(stage.bias[output])
    if stage.residual.data:
        value = value + vget_spaced(residual_at(stage, n, output, y, x), stage.residual.pixel_step, pixels)
    value = activate(value, stage.activation)
    if stage.out.pixel_step == 1:
        vput(address(&stage.out, n, output, y, x), value, pixels)
    else:
        vput_spaced(address(&stage.out, n, output, y, x), stage.out.pixel_step, value, pixels)


cdef inline void fetch_ahead(const FewOutputs* job, idx n, idx y, idx x) noexcept nogil:
    """Prefetches what the next vector of pixels is the first to read, whose order misleads the processor."""
    cdef idx plane = source_plane(&job.stack, &job.x, n, job.stack.window.size - 1), i
    cdef idx bottom = origin(&job.down, y) + (job.down.size - 1) * job.down.dilation
    cdef const elem* start = address(&job.x, plane, 0, bottom, origin(&job.across, x + 2 * LANES))
    for i from 0 <= i < LANES * job.x.channels by LINE_ELEMS:
        prefetch_far(start + i)


cdef inline outlined few_outputs_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const FewOutputs* job = <FewOutputs*>context
    cdef const Image* out = &job.stage.out
    cdef vec sums[RUN_OUTPUTS * LANES]
    cdef idx task, n, y, x, left, right, output, count, j
    for task in range(start, stop):
        n, y = task // job.tasks_across // out.height, task // job.tasks_across % out.height
        left = task % job.tasks_across * TASK_PIXELS
        right = min(left + TASK_PIXELS, out.width)
        for x from left <= x < right by LANES:
            if job.is_large:
                fetch_ahead(job, n, y, x)
            for output from 0 <= output < out.channels by RUN_OUTPUTS:
                count = min(RUN_OUTPUTS, out.channels - output)
                sum_outputs(job, n, output, count, y, x, sums)
                sum_outputs(job, n, output, count, y, x + RUN_PIXELS, sums + <idx>RUN_PIXELS)
                for j in range(count):
                    write_pixels(&job.stage, vsums(sums + j * LANES), n, output + j, y, x)
        if job.stage.program:
            epilogue_on_box(&job.stage, n, 0, out.channels, y, 1, left, right - left)


cdef inline outlined bind_few_outputs(const Call* call, Job* job) noexcept nogil:
    cdef FewOutputs* few = <FewOutputs*>job.arguments
    cdef const Image* out = &few.stage.out
    cdef ConvCall conv = read_conv_call(call)
    start_convolution(call, &conv, job, &few.x, &few.stage)
    few.stack = stack_of(conv.windows.deep, &few.x, out)
    few.down, few.across = conv.windows.down, conv.windows.across
    few.filters = <const real*>conv.filters.data
    few.depth = few.x.channels * few.stack.window.size * few.down.size * few.across.size
    few.tasks_across = ceil_div(out.width, TASK_PIXELS)
    few.is_large = (size_of(&few.x) * <idx>sizeof(elem) > 2 * call.l2_bytes
                    and few.across.stride * few.x.pixel_step == few.x.channels)
    set_work_each(job, call, &few.stage, 1 + few.depth / 8.0)
    add_phase(job, few_outputs_worker, out.batch * out.height * few.tasks_across, 1)
