# Depthwise convolution of a channels-last image, with windows 3, 5 or 7 wide at a stride of 1 or 2.
#
# The sums of a run of pixels stay in registers, so that each input is loaded once for a row of the window.

from fastnorm._native.common.activation cimport IDENTITY, RELU, RELU6, Activation, activate
from fastnorm._native.common.counting cimport clamp, even_share
from fastnorm._native.common.image cimport Image, address, size_of
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.common.window cimport origin, taps_inside
from fastnorm._native.conv.depthwise cimport Depthwise, add_depthwise_phase, in_register, start_depthwise
from fastnorm._native.conv.output cimport residual_at, set_work_each
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, outlined
from fastnorm._native.simd.vector cimport (
    LANES, LINE_ELEMS, REGISTERS, elem, idx, likely, prefetch, real, vec, vfma, vget, vload, vload_some, vput,
    vstore, vzero)

cdef extern from * nogil:
    """
    /* Hides that a mask never changes. The compiler would keep each of its bits in memory of its own. */
    FN_INLINE unsigned long long afresh(unsigned long long mask) {
        __asm__ volatile("" : "+r"(mask));
        return mask;
    }
    """
    unsigned long long afresh(unsigned long long)

cdef enum:
    # Common widths are multiples of 7.
    RUN = 7 * (REGISTERS // 16)
    WIDEST_WINDOW = 7
    # A ninth of the most that a run reads. GCC 12 unrolls no longer loop over the widest window.
    COLUMNS = 4
    # The channels that go through the output stage together.
    BAND = 128
    BAND_VECTORS = BAND // LANES

cdef struct PixelRun:
    const elem* source  # the first row that is not padding, at the first output's first tap
    const real* weights
    idx rows, row_step, pixel_step, channels
    unsigned long long present  # a bit for each column that is not padding
    # What the next run is the first to read, and this one's outputs. The processor foresees neither.
    const elem* coming  # null if the image is in a cache
    elem* out
    idx count, out_step
    const real* bias
    int kind  # of the activation
    bint is_direct  # the output stage works on the sums in their registers


cdef inline void add_columns(int size, int stride, int first, vec* sums, const vec* weights,
                             const elem* source, idx step, unsigned long long present,
                             idx lanes) noexcept nogil:
    cdef vec value
    cdef int column, tap, output
    source += first * step
    for column in range(first, first + COLUMNS):
        if column < (RUN - 1) * stride + size and likely(present >> column & 1):
            value = in_register(vget(source, lanes))
            for tap in range(size):
                output = min((column - tap) // stride, RUN - 1)
                if column >= tap and output * stride == column - tap:
                    sums[output] = vfma(value, weights[tap], sums[output])
        source += step


cdef inline void add_third(int size, int stride, int first, vec* sums, const vec* weights,
                           const elem* source, idx step, unsigned long long present,
                           idx lanes) noexcept nogil:
    add_columns(size, stride, first, sums, weights, source, step, present, lanes)
    add_columns(size, stride, first + COLUMNS, sums, weights, source, step, present, lanes)
    add_columns(size, stride, first + 2 * COLUMNS, sums, weights, source, step, present, lanes)


cdef inline void add_row(int size, int stride, vec* sums, const vec* weights, const elem* source, idx step,
                         unsigned long long present, idx lanes) noexcept nogil:
    """Add one row of the window to a run's sums."""
    present = afresh(present)
    add_third(size, stride, 0, sums, weights, source, step, present, lanes)
    add_third(size, stride, 3 * COLUMNS, sums, weights, source, step, present, lanes)
    add_third(size, stride, 6 * COLUMNS, sums, weights, source, step, present, lanes)


cdef inline void fetch_share(const elem* start, int pixels, idx channel) noexcept nogil:
    """Each vector of channels fetches its share of some pixels, in the order of memory."""
    cdef int i
    for i from 0 <= i < pixels * LANES by LINE_ELEMS:
        prefetch(start + channel * pixels + i)


cdef inline void write_run(const PixelRun* run, const vec* sums, idx channel, int kind) noexcept nogil:
    cdef vec bias = vload(run.bias + channel)
    cdef elem* out = run.out + channel
    cdef int i
    for i in range(RUN):
        if likely(i < run.count):
            vput(out, activate(sums[i] + bias, Activation(kind, 0)), LANES)
        out += run.out_step


cdef inline void sum_run(int size, int stride, const PixelRun* run, idx channel, bint is_whole,
                         real* to) noexcept nogil:
    cdef vec sums[RUN]
    cdef vec weights[WIDEST_WINDOW]
    cdef const elem* source
    cdef unsigned long long present = run.present
    cdef idx row, step = run.pixel_step, lanes = LANES if is_whole else run.channels % LANES
    cdef int i, tap
    if run.coming:
        for i in range(stride):
            fetch_share(run.coming - i * run.row_step, RUN * stride, channel)
        fetch_share(run.out, RUN, channel)
    for i in range(RUN):
        sums[i] = vzero()
    for row in range(run.rows):
        source = run.source + row * run.row_step + channel
        for tap in range(size):
            weights[tap] = vload_some(run.weights + (row * size + tap) * run.channels + channel, lanes)
        add_row(size, stride, sums, weights, source, step, present, lanes)
    if not (is_whole and run.is_direct):
        for i in range(RUN):
            vstore(to + i * BAND, sums[i])
    elif run.kind == IDENTITY:
        write_run(run, sums, channel, IDENTITY)
    elif run.kind == RELU:
        write_run(run, sums, channel, RELU)
    else:
        write_run(run, sums, channel, RELU6)


cdef inline void convolve_rows(int size, int stride, const Depthwise* job, idx start,
                               idx stop) noexcept nogil:
    cdef const Image* out = &job.stage.out
    cdef const Image* image = &job.x
    cdef vec sums[RUN * BAND_VECTORS]
    cdef PixelRun run = PixelRun(NULL, NULL, 0, job.down.dilation * image.row_step, image.pixel_step,
                                 image.channels, 0, NULL, NULL, 0, out.pixel_step, job.stage.bias,
                                 job.stage.activation.kind, False)
    cdef OutputRows rows = OutputRows(<real*>sums, NULL, NULL, NULL, 0, 0, BAND,
                                      job.stage.residual.pixel_step, out.pixel_step)
    cdef idx row, n, y, x, top, bottom, left, first, c, whole, pixels = even_share(out.width, RUN)
    run.is_direct = run.kind in (IDENTITY, RELU, RELU6) and not (
        job.stage.residual.data or image.channels % LANES)
    for row in range(start, stop):
        n, y = row // out.height, row % out.height
        top, bottom = taps_inside(&job.down, y, image.height)
        run.rows, run.weights = bottom - top, job.filters + top * size * image.channels
        for x from 0 <= x < out.width by pixels:
            rows.count, left = min(pixels, out.width - x), origin(&job.across, x)
            run.present = ((1ULL << clamp(image.width - left, 0, (rows.count - 1) * stride + size)) - 1
                           & ~((1ULL << clamp(-left, 0, 63)) - 1))
            run.source = address(image, n, 0, origin(&job.down, y) + top * job.down.dilation, left)
            if job.is_large:
                run.coming = (run.source + (run.rows - 1) * run.row_step
                              + ((rows.count - 1) * stride + size) * run.pixel_step)
            run.out, run.count = address(out, n, 0, y, x), rows.count
            for first from 0 <= first < image.channels by BAND:
                rows.columns = min(BAND, image.channels - first)
                whole = rows.columns // LANES * LANES
                for c from 0 <= c < whole by LANES:
                    sum_run(size, stride, &run, first + c, True, <real*>sums + c)
                if whole < rows.columns:
                    sum_run(size, stride, &run, first + whole, False, <real*>sums + whole)
                if run.is_direct:
                    continue
                rows.bias, rows.out = job.stage.bias + first, address(out, n, first, y, x)
                rows.residual = residual_at(&job.stage, n, first, y, x)
                write_output_rows(&rows, job.stage.activation)


cdef inline void with_stride(int stride, const Depthwise* job, idx start, idx stop) noexcept nogil:
    if job.across.size == 3:
        convolve_rows(3, stride, job, start, stop)
    elif job.across.size == 5:
        convolve_rows(5, stride, job, start, stop)
    else:
        convolve_rows(7, stride, job, start, stop)


cdef inline outlined runs_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Depthwise* job = <Depthwise*>context
    if job.across.stride == 1:
        with_stride(1, job, start, stop)
    else:
        with_stride(2, job, start, stop)


cdef inline outlined bind_depthwise_runs(const Call* call, Job* job) noexcept nogil:
    cdef Depthwise* depthwise = start_depthwise(call, job)
    cdef const Image* out = &depthwise.stage.out
    cdef idx tasks = out.batch * out.height
    set_work_each(job, call, &depthwise.stage, 1.5 + depthwise.down.size * depthwise.across.size / 8.0)
    depthwise.task_pixels = out.width
    depthwise.is_large = size_of(&depthwise.x) * <idx>sizeof(elem) > call.l2_bytes // 2
    add_depthwise_phase(job, runs_worker, tasks, GRAIN * tasks // size_of(out))
