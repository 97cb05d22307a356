# Depthwise 3x3 convolution of a channels-last image, at a stride of 1 or 2.
#
# A vector of channels walks along a band of several rows, with the weights in registers. Each input that it
# loads goes into all the band's outputs that it touches.

from fastnorm._native.common.activation cimport Activation, activate
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share
from fastnorm._native.common.cutting cimport split_range
from fastnorm._native.common.image cimport Image, address, size_of
from fastnorm._native.common.window cimport origin
from fastnorm._native.conv.activations cimport activate_cheaply, activate_in_place, is_smooth
from fastnorm._native.conv.depthwise cimport Depthwise, in_register, start_depthwise
from fastnorm._native.conv.depthwise_runs cimport bind_depthwise_runs
from fastnorm._native.conv.output cimport epilogue_on_box, residual_at, set_work_each
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, add_phase, outlined
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, REGISTERS, elem, idx, likely, vec, vfma, vget, vload_some, vput, vzero)

cdef enum:
    BAND_ROWS = 4
    # A walk is short, so that the lines beside its own are still at hand for the next vector.
    WALK_PIXELS = 14
    WALK_ELEMENTS = 1024
    LINE_CHANNELS = 16

cdef struct Band:
    const elem* source  # the first input of the first output
    const elem* residual
    elem* out
    idx row_step, pixel_step, out_row_step, out_pixel_step, residual_row_step, residual_pixel_step
    idx top, bottom, start, stop  # the inputs that are not padding
    idx rows, pixels  # of outputs
    Activation activation


cdef inline void add_column(int stride, const Band* band, const elem* source, bint is_inside, idx lanes,
                            const vec* weights, vec* first, vec* second, vec* third) noexcept nogil:
    """Adds a column to the sums whose windows have it first, second and third. Any of them may be null."""
    cdef vec values[2 * BAND_ROWS + 1]
    cdef int i, tap
    for i in range((BAND_ROWS // stride - 1) * stride + 3):
        values[i] = in_register(vget(source, lanes)) if is_inside or band.top <= i < band.bottom else vzero()
        source += band.row_step
    for tap in range(3):
        for i in range(BAND_ROWS // stride):
            if first:
                first[i] = vfma(values[i * stride + tap], weights[3 * tap], first[i])
            if second:
                second[i] = vfma(values[i * stride + tap], weights[3 * tap + 1], second[i])
            if third:
                third[i] = vfma(values[i * stride + tap], weights[3 * tap + 2], third[i])


cdef inline void write_column(int rows, const Band* band, vec* sums, idx pixel, idx channel, bint is_plain,
                              idx lanes) noexcept nogil:
    cdef elem* out = band.out + pixel * band.out_pixel_step + channel
    cdef const elem* residual = band.residual + pixel * band.residual_pixel_step + channel
    cdef vec spilled[BAND_ROWS]
    cdef int i
    if is_plain:
        activate_cheaply(rows, 1, sums, band.activation)
        for i in range(rows):
            if likely(i < band.rows):
                vput(out + i * band.out_row_step, sums[i], lanes)
        return
    for i in range(rows):
        spilled[i] = sums[i]
    for i in range(band.rows):
        if band.residual:
            spilled[i] = spilled[i] + vget(residual + i * band.residual_row_step, lanes)
        vput(out + i * band.out_row_step, activate(spilled[i], band.activation), lanes)


cdef inline void walk_band(int stride, const Band* band, const Depthwise* job, idx channel, bint is_inside,
                           bint is_plain, idx lanes) noexcept nogil:
    cdef vec weights[9]
    cdef vec oldest[BAND_ROWS]
    cdef vec middle[BAND_ROWS]
    cdef vec newest[BAND_ROWS]
    cdef vec bias = vload_some(job.stage.bias + channel, lanes)
    cdef const elem* source = band.source + channel
    cdef idx column, behind = 2 // stride
    cdef int i, rows = BAND_ROWS // stride
    for i in range(9):
        weights[i] = vload_some(job.filters + i * job.x.channels + channel, lanes)
    for i in range(rows):
        oldest[i] = middle[i] = bias
    for column in range(band.pixels + behind):
        for i in range(rows):
            newest[i] = bias
        if stride == 2 and likely(column and band.start <= 2 * column - 1 < band.stop):
            add_column(stride, band, source - band.pixel_step, is_inside, lanes, weights, NULL, oldest, NULL)
        if likely(band.start <= stride * column < band.stop):
            add_column(stride, band, source, is_inside, lanes, weights, newest,
                       &middle[0] if stride == 1 else NULL, oldest)
        if likely(column >= behind):
            write_column(rows, band, oldest, column - behind, channel, is_plain, lanes)
        for i in range(rows):
            oldest[i], middle[i] = middle[i] if stride == 1 else newest[i], newest[i]
        source += stride * band.pixel_step


cdef inline void walk_channels(int stride, const Band* given, const Depthwise* job, idx first,
                               idx stop) noexcept nogil:
    cdef Band band = given[0]
    cdef idx start = first, row
    cdef bint is_plain = not band.residual and not (IS_HALF and is_smooth(band.activation))
    if is_plain and band.top == 0 and band.bottom == (BAND_ROWS // stride - 1) * stride + 3:
        while first + LANES <= stop:
            walk_band(stride, &band, job, first, True, True, LANES)
            first += LANES
    while first + LANES <= stop:
        walk_band(stride, &band, job, first, False, is_plain, LANES)
        first += LANES
    if first < stop:
        walk_band(stride, &band, job, first, False, is_plain, stop - first)
    for row in range(band.rows if is_plain and is_smooth(band.activation) else 0):
        activate_in_place(band.out + row * band.out_row_step + start, band.pixels, band.out_pixel_step,
                          stop - start, band.activation.kind)


cdef inline outlined walk_every_pixel(const Band* band, const Depthwise* job, idx first,
                                      idx stop) noexcept nogil:
    walk_channels(1, band, job, first, stop)


cdef inline outlined walk_every_other(const Band* band, const Depthwise* job, idx first,
                                      idx stop) noexcept nogil:
    walk_channels(2, band, job, first, stop)


cdef inline outlined bands_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Depthwise* job = <Depthwise*>context
    cdef const Image* out = &job.stage.out
    cdef const Image* image = &job.x
    cdef idx stride = job.down.stride, task, n, y, x, top, left, first, last
    cdef Band band = Band(NULL, NULL, NULL, image.row_step, image.pixel_step, out.row_step, out.pixel_step,
                          job.stage.residual.row_step, job.stage.residual.pixel_step, 0, 0, 0, 0, 0, 0,
                          job.stage.activation)
    for task in range(start, stop):
        first, last = split_range(out.channels, LINE_CHANNELS, task % job.splits, job.splits)
        n, y = task // job.splits // job.blocks_down, task // job.splits % job.blocks_down * job.block_rows
        band.rows, top = min(job.block_rows, out.height - y), origin(&job.down, y)
        band.top, band.bottom = max(-top, 0), clamp(image.height - top, 0, (job.block_rows - 1) * stride + 3)
        for x from 0 <= x < out.width by job.task_pixels:
            band.pixels, left = min(job.task_pixels, out.width - x), origin(&job.across, x)
            band.start, band.stop = -left, image.width - left
            band.source, band.out = address(image, n, 0, top, left), address(out, n, 0, y, x)
            band.residual = residual_at(&job.stage, n, 0, y, x)
            if stride == 1:
                walk_every_pixel(&band, job, first, last)
            else:
                walk_every_other(&band, job, first, last)
            if job.stage.program:
                epilogue_on_box(&job.stage, n, first, last - first, y, band.rows, x, band.pixels)


cdef inline outlined bind_depthwise_bands(const Call* call, Job* job) noexcept nogil:
    if REGISTERS < 32:  # the weights would not stay in them
        bind_depthwise_runs(call, job)
        return
    cdef Depthwise* depthwise = start_depthwise(call, job)
    cdef const Image* out = &depthwise.stage.out
    cdef int team = set_work_each(job, call, &depthwise.stage, 2)
    depthwise.block_rows = BAND_ROWS // depthwise.down.stride
    depthwise.blocks_down = ceil_div(out.height, depthwise.block_rows)
    depthwise.task_pixels = even_share(out.width, max(WALK_PIXELS, WALK_ELEMENTS // out.channels))
    cdef idx tasks = out.batch * depthwise.blocks_down
    depthwise.splits = clamp(ceil_div(4 * team, tasks), 1, ceil_div(out.channels, 4 * LINE_CHANNELS))
    tasks *= depthwise.splits
    add_phase(job, bands_worker, tasks, GRAIN * tasks // size_of(out))
