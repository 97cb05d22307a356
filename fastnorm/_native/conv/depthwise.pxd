# Convolution of each channel with its own filter. Lanes run along the row or across the channels.

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.image cimport Image, Stack, address, next_pixel, size_of
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.window cimport Window, origin, taps_inside
from fastnorm._native.conv.output cimport (
    ConvOutput, epilogue_on_box, epilogue_on_pixels, epilogue_on_rows, residual_at, set_work_each,
    start_convolution, store_output)
from fastnorm._native.conv.patch cimport Patch, add_tap_list, copy_patch, plan_patch
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, Worker, add_phase, outlined, scratch_of
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vec, vfma, vget, vload_some, vload_strided, vsplat, vzero)
from fastnorm.executor.signatures.convolution cimport ConvCall, read_conv_call

cdef extern from * nogil:
    """
    /* Keeps a vector in a register, which the compiler would otherwise load again for each use. */
    #if defined(FN_AVX512) || defined(FN_AVX2)
    FN_INLINE vec in_register(vec v) { __asm__("" : "+v"(v)); return v; }
    #else
    #define in_register(v) (v)
    #endif
    """
    vec in_register(vec)

cdef enum:
    # Independent sums, to hide the latency of the multiply-add.
    CHAINS = 4
    PLANE_PATCH = 4096
    # The outputs that are written between two runs of the epilogue.
    PIECE = 4096

cdef struct Depthwise:
    Scratch space
    Patch patch
    Image x
    ConvOutput stage
    Window down, across
    const real* filters  # planar: [channel][tap]; otherwise [tap][channel]
    Worker worker
    idx block_rows, blocks_down, blocks_across  # of a plane
    idx task_pixels, splits  # if the channels are last
    idx piece  # the tasks between two runs of the epilogue
    bint is_large  # the input overflows the L2 cache


cdef inline void convolve_plane(const Depthwise* job, const real* patch, idx step, idx n, idx channel,
                                idx top, idx left) noexcept nogil:
    cdef const ConvOutput* stage = &job.stage
    cdef Activation activation = stage.activation
    cdef idx rows = min(job.patch.y.outputs, stage.out.height - top)
    cdef idx columns = min(job.patch.x.outputs, stage.out.width - left)
    cdef idx tap_count = job.down.size * job.across.size, y, x, i, tap, row
    cdef const real* weights = job.filters + channel * tap_count
    cdef const idx* taps = <idx*>job.space.shared
    cdef const real* source[CHAINS]
    cdef elem* out[CHAINS]
    cdef const elem* residual[CHAINS]
    cdef vec sums[CHAINS]
    cdef vec weight
    # The chains lie in neighbouring rows or, if there is only one, side by side.
    cdef idx spread = LANES if rows == 1 else 0, last_vector = (columns - 1) // LANES * LANES
    cdef idx at[CHAINS]
    for y from 0 <= y < rows by CHAINS:
        for i in range(CHAINS):
            row = min(y + i, rows - 1)
            source[i] = patch + row * job.patch.y.output_pitch
            out[i] = address(&stage.out, n, channel, top + row, left)
            residual[i] = residual_at(stage, n, channel, top + row, left)
        for x from 0 <= x < columns by LANES + (CHAINS - 1) * spread:
            for i in range(CHAINS):
                sums[i], at[i] = vsplat(stage.bias[channel]), min(x + i * spread, last_vector)
            for tap in range(tap_count):
                weight = vsplat(weights[tap])
                for i in range(CHAINS):
                    sums[i] = vfma(vload_strided(source[i] + at[i] * step + taps[tap], step), weight, sums[i])
            for i in range(CHAINS):
                if x + i * spread < columns if spread else y + i < rows:
                    store_output(out[i], residual[i], at[i], sums[i], columns - at[i], activation)


cdef inline outlined depthwise_plane_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Depthwise* job = <Depthwise*>context
    cdef real* patch = <real*>scratch_of(&job.space, thread)
    cdef idx step = job.patch.x.output_pitch, task, plane, n, channel, top, left
    # Lanes past a row's end read whatever follows; stale subnormals there would be slow.
    fill(patch, job.patch.size, vzero())
    for task in range(start, stop):
        plane = task // job.blocks_across // job.blocks_down
        n, channel = plane // job.stage.out.channels, plane % job.stage.out.channels
        top = task // job.blocks_across % job.blocks_down * job.patch.y.outputs
        left = task % job.blocks_across * job.patch.x.outputs
        copy_patch(patch, &job.patch, &job.x, n, channel, top, left)
        if step == 1:
            convolve_plane(job, patch, 1, n, channel, top, left)
        else:
            convolve_plane(job, patch, step, n, channel, top, left)


cdef inline void convolve_channels(const Depthwise* job, const elem* corner, const real* weights,
                                   idx rows, idx columns, elem* out, const elem* residual, idx c,
                                   int vectors, idx count) noexcept nogil:
    """Sum rows x columns taps for `vectors` vectors of `count` channels each, from channel c on."""
    cdef idx channels = job.x.channels, y, x, i
    cdef const elem* source
    cdef const real* weight
    cdef vec sums[CHAINS]
    for i in range(vectors):
        sums[i] = vload_some(job.stage.bias + c + i * LANES, count)
    for y in range(rows):
        for x in range(columns):
            source = (corner + c + y * job.down.dilation * job.x.row_step
                      + x * job.across.dilation * job.x.pixel_step)
            weight = weights + c + (y * job.across.size + x) * channels
            for i in range(vectors):
                sums[i] = vfma(vget(source + i * LANES, count), vload_some(weight + i * LANES, count),
                               sums[i])
    for i in range(vectors):
        store_output(out, residual, c + i * LANES, sums[i], count, job.stage.activation)


cdef inline outlined depthwise_pixel_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Depthwise job = (<Depthwise*>context)[0]
    cdef idx height = job.stage.out.height, width = job.stage.out.width, channels = job.x.channels
    cdef idx n = start // width // height, y = start // width % height, x = start % width
    cdef idx top, bottom, left, right, c, _pixel
    cdef const elem* corner
    cdef const real* weights
    cdef const elem* residual
    cdef elem* out
    for _pixel in range(start, stop):
        top, bottom = taps_inside(&job.down, y, job.x.height)
        left, right = taps_inside(&job.across, x, job.x.width)
        corner = address(&job.x, n, 0, origin(&job.down, y) + top * job.down.dilation,
                         origin(&job.across, x) + left * job.across.dilation)
        weights = job.filters + (top * job.across.size + left) * channels
        out, residual = address(&job.stage.out, n, 0, y, x), residual_at(&job.stage, n, 0, y, x)
        c = 0
        while c + CHAINS * LANES <= channels:
            convolve_channels(&job, corner, weights, bottom - top, right - left, out, residual, c,
                              CHAINS, LANES)
            c += CHAINS * LANES
        while c < channels:
            convolve_channels(&job, corner, weights, bottom - top, right - left, out, residual, c,
                              1, channels - c)
            c += LANES
        n, y, x = next_pixel(&job.stage.out, n, y, x)


cdef inline idx first_row(const Depthwise* job, idx task) noexcept nogil:
    return task // job.blocks_down * job.stage.out.height + task % job.blocks_down * job.block_rows


cdef inline outlined worker_with_epilogue(void* context, idx start, idx stop, int thread) noexcept nogil:
    """Alternates between the Job's own worker and its epilogue."""
    cdef const Depthwise* job = <Depthwise*>context
    cdef const Image* out = &job.stage.out
    cdef idx end, row, left
    while start < stop:
        end = min(start + job.piece, stop)
        job.worker(context, start, end, thread)
        if not out.planar:
            epilogue_on_pixels(&job.stage, 0, out.channels, start * job.task_pixels, end * job.task_pixels)
        elif job.blocks_across == 1:
            epilogue_on_rows(&job.stage, first_row(job, start), first_row(job, end))
        else:
            row = first_row(job, start // job.blocks_across)
            left = start % job.blocks_across * job.patch.x.outputs
            epilogue_on_box(&job.stage, row // out.height // out.channels, row // out.height % out.channels,
                            1, row % out.height, min(job.block_rows, out.height - row % out.height), left,
                            min(job.patch.x.outputs, out.width - left))
        start = end


cdef inline Depthwise* start_depthwise(const Call* call, Job* job) noexcept nogil:
    cdef Depthwise* depthwise = <Depthwise*>job.arguments
    cdef ConvCall conv = read_conv_call(call)
    start_convolution(call, &conv, job, &depthwise.x, &depthwise.stage)
    depthwise.patch.stack = Stack(Window(1, 1, 1, 0), 0)
    depthwise.down = conv.windows.down
    depthwise.across = conv.windows.across
    depthwise.filters, depthwise.blocks_across = <const real*>conv.filters.data, 1
    return depthwise


cdef inline void add_depthwise_phase(Job* job, Worker worker, idx tasks, idx grain) noexcept nogil:
    cdef Depthwise* depthwise = <Depthwise*>job.arguments
    cdef const Image* out = &depthwise.stage.out
    if depthwise.stage.program:
        depthwise.piece = 1 if depthwise.blocks_across > 1 else 1 + PIECE * tasks // size_of(out)
        depthwise.worker, worker = worker, worker_with_epilogue
    add_phase(job, worker, tasks, grain)


cdef inline outlined bind_depthwise(const Call* call, Job* job) noexcept nogil:
    cdef Depthwise* depthwise = start_depthwise(call, job)
    cdef const Image* out = &depthwise.stage.out
    cdef Patch* patch = &depthwise.patch
    cdef Window down = depthwise.down, across = depthwise.across
    cdef idx height = out.height, width = out.width
    set_work_each(job, call, &depthwise.stage, 1 + down.size * across.size / 4.0)
    if not out.planar:
        depthwise.task_pixels = 1
        add_depthwise_phase(job, depthwise_pixel_worker, out.batch * height * width, GRAIN // out.channels)
        return
    cdef idx widest = 1024 if height == 1 else 256, rows = min(height, 256)
    cdef idx columns = min(width, round_up(even_share(width, widest), LANES))
    plan_patch(patch, down, across, rows, columns, 1, True, False)
    while patch.size > PLANE_PATCH and rows > 2 * CHAINS:
        rows = round_up(ceil_div(rows, 2), CHAINS)
        plan_patch(patch, down, across, rows, columns, 1, True, False)
    if patch.size * sizeof(real) > 8 << 20:
        plan_patch(patch, down, across, 1, min(width, LANES), 1, True, False)
    depthwise.block_rows, depthwise.blocks_down = patch.y.outputs, ceil_div(height, patch.y.outputs)
    depthwise.blocks_across = ceil_div(width, patch.x.outputs)
    job.thread_bytes = patch.size * sizeof(real)
    add_tap_list(job)
    add_depthwise_phase(job, depthwise_plane_worker,
                        out.batch * out.channels * depthwise.blocks_down * depthwise.blocks_across,
                        GRAIN // patch.size)
