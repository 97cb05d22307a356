# Convolution of each channel with its own filter. Lanes run along the row or across the channels.

cdef enum:
    # Independent sums, to hide the latency of the multiply-add.
    CHAINS = 4
    PLANE_PATCH = 4096

cdef struct Depthwise:
    Image x
    Epilogue last
    Window down, across
    const real* filters  # planar: [channel][tap]; otherwise [tap][channel]
    Patch patch
    const idx* taps
    idx blocks_down, blocks_across
    Scratch space


cdef inline void convolve_plane(const Depthwise* job, const real* patch, idx step, idx n, idx channel,
                                idx top, idx left) noexcept nogil:
    cdef const Epilogue* last = &job.last
    cdef Activation activation = last.activation
    cdef idx rows = min(job.patch.y.outputs, last.out.height - top)
    cdef idx columns = min(job.patch.x.outputs, last.out.width - left)
    cdef idx tap_count = job.down.size * job.across.size, y, x, i, tap
    cdef const real* weights = job.filters + channel * tap_count
    cdef const idx* taps = job.taps
    cdef const real* source[CHAINS]
    cdef elem* out[CHAINS]
    cdef const elem* residual[CHAINS]
    cdef vec sums[CHAINS]
    cdef vec weight
    for y from 0 <= y < rows by CHAINS:
        for i in range(CHAINS):
            source[i] = patch + min(y + i, rows - 1) * job.patch.y.output_pitch
            out[i] = address(&last.out, n, channel, top + y + i, left)
            residual[i] = residual_at(last, n, channel, top + y + i, left)
        for x from 0 <= x < columns by LANES:
            for i in range(CHAINS):
                sums[i] = vsplat(last.bias[channel])
            for tap in range(tap_count):
                weight = vsplat(weights[tap])
                for i in range(CHAINS):
                    sums[i] = vfma(vload_strided(source[i] + x * step + taps[tap], step), weight, sums[i])
            for i in range(CHAINS):
                if y + i < rows:
                    finish(out[i], residual[i], x, sums[i], columns - x, activation)


cdef void depthwise_plane_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Depthwise* job = <Depthwise*>context
    cdef real* patch = <real*>scratch_of(&job.space, thread)
    cdef idx step = job.patch.x.output_pitch, task, plane, n, channel, top, left
    # Lanes past a row's end read whatever follows; stale subnormals there would be slow.
    fill(patch, job.patch.size, vzero())
    for task in range(start, stop):
        plane = task // job.blocks_across // job.blocks_down
        n, channel = plane // job.last.out.channels, plane % job.last.out.channels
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
        sums[i] = vload_some(job.last.bias + c + i * LANES, count)
    for y in range(rows):
        for x in range(columns):
            source = (corner + c + y * job.down.dilation * job.x.row_step
                      + x * job.across.dilation * job.x.pixel_step)
            weight = weights + c + (y * job.across.size + x) * channels
            for i in range(vectors):
                sums[i] = vfma(vget(source + i * LANES, count), vload_some(weight + i * LANES, count),
                               sums[i])
    for i in range(vectors):
        finish(out, residual, c + i * LANES, sums[i], count, job.last.activation)


cdef void depthwise_pixel_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Depthwise job = (<Depthwise*>context)[0]
    cdef idx height = job.last.out.height, width = job.last.out.width, channels = job.x.channels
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
        out, residual = address(&job.last.out, n, 0, y, x), residual_at(&job.last, n, 0, y, x)
        c = 0
        while c + CHAINS * LANES <= channels:
            convolve_channels(&job, corner, weights, bottom - top, right - left, out, residual, c,
                              CHAINS, LANES)
            c += CHAINS * LANES
        while c < channels:
            convolve_channels(&job, corner, weights, bottom - top, right - left, out, residual, c,
                              1, channels - c)
            c += LANES
        n, y, x = next_pixel(&job.last.out, n, y, x)


cdef convolve_depthwise(Depthwise job):
    cdef Image x = job.x
    cdef Window down = job.down, across = job.across
    cdef idx height = job.last.out.height, width = job.last.out.width, tap_count = down.size * across.size
    cdef int team = team_for(<double>size_of(&job.last.out) * (1 + tap_count / 4.0))
    if not x.planar:
        with nogil:
            run_flushing(depthwise_pixel_worker, &job, x.batch * height * width, GRAIN // x.channels, team)
        return
    cdef idx columns = min(width, round_up(even_share(width, 256), LANES)), rows = min(height, 256)
    job.patch = plan_patch(down, across, rows, columns, 1, True)
    while job.patch.size > PLANE_PATCH and rows > 2 * CHAINS:
        rows = round_up(ceil_div(rows, 2), CHAINS)
        job.patch = plan_patch(down, across, rows, columns, 1, True)
    if job.patch.size * sizeof(real) > 8 << 20:
        job.patch = plan_patch(down, across, 1, min(width, LANES), 1, True)
    job.blocks_down = ceil_div(height, job.patch.y.outputs)
    job.blocks_across = ceil_div(width, job.patch.x.outputs)
    taps = list_taps(&job.patch)
    job.taps = <idx*>aligned_data(taps)
    _memory = reserve(&job.space, job.patch.size * sizeof(real), team)
    with nogil:
        run_flushing(depthwise_plane_worker, &job, x.batch * x.channels * job.blocks_down * job.blocks_across,
                     GRAIN // job.patch.size, team)
