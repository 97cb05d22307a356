# Convolution of a channels-last image in groups of 4 or 8 channels, which each lie within one vector.
#
# Channel c of a group adds to its outputs c ^ 0, c ^ 1, ... Each of those is summed in c's own lane, as in a
# depthwise convolution, and only the totals change lanes.

from libc.string cimport memset

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.image cimport Image, address
from fastnorm._native.common.window cimport Window, origin, taps_inside, window_of
from fastnorm._native.conv.depthwise cimport held
from fastnorm._native.conv.epilogue cimport (
    FILTERS_VIEW, OWN_NUMBERS, WINDOW_ACROSS, WINDOW_DOWN, Epilogue, emit, follow_box, set_work_each,
    start_convolution)
from fastnorm._native.simd.vector cimport (
    LANES, REGISTERS, elem, idx, likely, real, vec, vfma, vget, vload, vstore, vzero)
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, add_phase, outlined

cdef extern from * nogil:
    """
    /* Lane i changes places with lane i ^ distance. */
    #define swapped(v, distance) FN_SHUFFLE(v, v, FN_ACROSS_##distance)
    """
    vec swapped(vec, int distance)

cdef enum:
    # Sums of each pixel in one pass over the taps.
    SHIFTS = 4
    RUN = REGISTERS // 4 - 2
    # The filters are [block][pass][tap][shift][channel of the block].
    BLOCK = 16
    # A task is a band of channels of one row. Its filters stay in the first cache.
    BAND = 64
    BAND_VECTORS = BAND // LANES
    # Pixels that are written together: whole runs, and whole squares for `emit`.
    PIECE = 48

cdef struct Groups:
    Scratch space
    Image x
    Epilogue last
    Window down, across
    const real* filters
    idx width, bands

cdef struct Run:
    const elem* source  # the first row that is not padding, at the first output's first tap
    idx rows, left  # and that tap's column


cdef inline void add_taps(const Groups* job, Run run, const real* weights, idx lanes,
                          vec* sums) noexcept nogil:
    cdef idx stride = job.across.stride, step = stride * job.x.pixel_step, row, tap, column
    cdef vec factors[SHIFTS]
    cdef const elem* source
    cdef vec value
    cdef int i, j
    for i in range(RUN):
        for j in range(SHIFTS):
            sums[i * SHIFTS + j] = vzero()
    for row in range(run.rows):
        for tap in range(job.across.size):
            column = tap * job.across.dilation
            source = run.source + row * job.down.dilation * job.x.row_step + column * job.x.pixel_step
            for j in range(SHIFTS):
                factors[j] = vload(weights + j * BLOCK)
            weights += SHIFTS * BLOCK
            for i in range(RUN):
                if likely(<size_t>(run.left + column + i * stride) < <size_t>job.x.width):
                    value = held(vget(source + i * step, lanes))
                    for j in range(SHIFTS):
                        sums[i * SHIFTS + j] = vfma(value, factors[j], sums[i * SHIFTS + j])


cdef inline void sum_run(const Groups* job, Run run, const real* weights, idx lanes,
                         real* to) noexcept nogil:
    cdef vec sums[RUN * SHIFTS]
    cdef vec total
    cdef idx shift
    cdef int i
    for shift from 0 <= shift < job.width by SHIFTS:
        add_taps(job, run, weights + shift * job.down.size * job.across.size * BLOCK, lanes, sums)
        for i in range(RUN):
            total = sums[i * SHIFTS + 2] + swapped(sums[i * SHIFTS + 3], 1)
            total = sums[i * SHIFTS] + swapped(sums[i * SHIFTS + 1], 1) + swapped(total, 2)
            vstore(to + i * BAND, vload(to + i * BAND) + swapped(total, 4) if shift else total)


cdef inline outlined sum_piece(const Groups* job, idx n, idx channel, idx y, idx first, idx pixels,
                               real* to) noexcept nogil:
    """Of one vector of channels."""
    cdef idx top, bottom, x, taps = job.down.size * job.across.size, lanes = job.x.channels - channel
    top, bottom = taps_inside(&job.down, y, job.x.height)
    cdef const real* weights = (job.filters + channel // BLOCK * BLOCK * job.width * taps
                                + top * job.across.size * SHIFTS * BLOCK + channel % BLOCK)
    cdef Run run = Run(NULL, bottom - top, 0)
    for x from 0 <= x < pixels by RUN:
        run.left = origin(&job.across, first + x)
        run.source = address(&job.x, n, channel, origin(&job.down, y) + top * job.down.dilation, run.left)
        if lanes >= LANES:
            sum_run(job, run, weights, LANES, to + x * BAND)
        else:
            sum_run(job, run, weights, lanes, to + x * BAND)


cdef inline outlined groups_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Groups* job = <Groups*>context
    cdef const Image* out = &job.last.out
    cdef vec sums[PIECE * BAND_VECTORS]
    cdef idx task, row, n, y, x, first, channels, c, pixels
    memset(sums, 0, sizeof(sums))
    for task in range(start, stop):
        row, first = task // job.bands, task % job.bands * BAND
        n, y, channels = row // out.height, row % out.height, min(BAND, out.channels - first)
        for x from 0 <= x < out.width by PIECE:
            pixels = min(PIECE, out.width - x)
            for c from 0 <= c < channels by LANES:
                sum_piece(job, n, first + c, y, x, pixels, <real*>sums + c)
            emit(&job.last, <real*>sums, BAND, n, first, channels, y, x, pixels, 1)
        if job.last.program:
            follow_box(&job.last, n, first, channels, y, 1, 0, out.width)


cdef inline outlined bind_narrow_groups(const Call* call, Job* job) noexcept nogil:
    """Its own number is that of the groups."""
    cdef Groups* groups = <Groups*>job.arguments
    cdef const Image* out = &groups.last.out
    start_convolution(call, job, &groups.x, &groups.last)
    groups.down = window_of(call.numbers + WINDOW_DOWN)
    groups.across = window_of(call.numbers + WINDOW_ACROSS)
    groups.filters = <const real*>call.views[FILTERS_VIEW].data
    groups.width, groups.bands = out.channels // call.numbers[OWN_NUMBERS], ceil_div(out.channels, BAND)
    set_work_each(job, call, &groups.last, 1.5 + groups.width * groups.down.size * groups.across.size / 16.0)
    add_phase(job, groups_worker, out.batch * out.height * groups.bands, GRAIN // (4 * BAND * out.width))
