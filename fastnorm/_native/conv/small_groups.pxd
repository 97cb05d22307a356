# Convolution of a channels-last image in groups of 4 or 8 channels, which each lie within one vector.
#
# Channel c of a group adds to its outputs c ^ 0, c ^ 1, ... Each of those is summed in c's own lane, as in a
# depthwise convolution, and only the totals change lanes.

from libc.string cimport memset

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.image cimport Image, address
from fastnorm._native.common.window cimport Window, origin, taps_inside
from fastnorm._native.conv.depthwise cimport in_register
from fastnorm._native.conv.output cimport ConvOutput, emit, epilogue_on_box, set_work_each, start_convolution
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, add_phase, elements_of, outlined, set_work)
from fastnorm._native.simd.vector cimport (
    LANES, REGISTERS, elem, idx, likely, real, vec, vfma, vget, vload, vstore, vzero)
from fastnorm.executor.signatures.convolution cimport (
    ConvCall, GroupPackingCall, read_conv_call, read_group_packing_call)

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
    # A task is a band of channels of one row. Its filters stay in the L1 cache.
    BAND = 64
    BAND_VECTORS = BAND // LANES
    # Pixels that are written together: whole runs, and whole squares for `emit`.
    PIECE = 48

cdef struct Groups:
    Scratch space
    Image x
    ConvOutput stage
    Window down, across
    const real* filters
    idx width, bands

cdef struct GroupPacking:
    Scratch space
    const real* weight  # [output][channel of its group][tap]
    real* filters
    idx channels, width, taps

cdef struct GroupRun:
    const elem* source  # the first row that is not padding, at the first output's first tap
    idx rows, left  # and that tap's column


cdef inline void add_taps(const Groups* job, GroupRun run, const real* weights, idx lanes,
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
                    value = in_register(vget(source + i * step, lanes))
                    for j in range(SHIFTS):
                        sums[i * SHIFTS + j] = vfma(value, factors[j], sums[i * SHIFTS + j])


cdef inline void sum_run(const Groups* job, GroupRun run, const real* weights, idx lanes,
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
    """Sums some pixels of a row for one vector of channels."""
    cdef idx top, bottom, x, taps = job.down.size * job.across.size, lanes = job.x.channels - channel
    top, bottom = taps_inside(&job.down, y, job.x.height)
    cdef const real* weights = (job.filters + channel // BLOCK * BLOCK * job.width * taps
                                + top * job.across.size * SHIFTS * BLOCK + channel % BLOCK)
    cdef GroupRun run = GroupRun(NULL, bottom - top, 0)
    for x from 0 <= x < pixels by RUN:
        run.left = origin(&job.across, first + x)
        run.source = address(&job.x, n, channel, origin(&job.down, y) + top * job.down.dilation, run.left)
        if lanes >= LANES:
            sum_run(job, run, weights, LANES, to + x * BAND)
        else:
            sum_run(job, run, weights, lanes, to + x * BAND)


cdef inline outlined groups_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Groups* job = <Groups*>context
    cdef const Image* out = &job.stage.out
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
            emit(&job.stage, <real*>sums, BAND, n, first, channels, y, x, pixels, 1)
        if job.stage.program:
            epilogue_on_box(&job.stage, n, first, channels, y, 1, 0, out.width)


cdef inline outlined bind_small_groups(const Call* call, Job* job) noexcept nogil:
    cdef Groups* groups = <Groups*>job.arguments
    cdef const Image* out = &groups.stage.out
    cdef ConvCall conv = read_conv_call(call)
    start_convolution(call, &conv, job, &groups.x, &groups.stage)
    groups.down = conv.windows.down
    groups.across = conv.windows.across
    groups.filters = <const real*>conv.filters.data
    groups.width, groups.bands = out.channels // conv.groups, ceil_div(out.channels, BAND)
    set_work_each(job, call, &groups.stage, 1.5 + groups.width * groups.down.size * groups.across.size / 16.0)
    add_phase(job, groups_worker, out.batch * out.height * groups.bands, GRAIN // (4 * BAND * out.width))


cdef inline outlined pack_groups_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is a block of channels. Channel c gets the weights that it has for the outputs c ^ shift."""
    cdef const GroupPacking* job = <GroupPacking*>context
    cdef idx width = job.width, taps = job.taps, channel, shift, tap
    cdef const real* source
    cdef real* to
    for channel in range(start * BLOCK, stop * BLOCK):
        for shift in range(width):
            source = job.weight + ((channel ^ shift) * width + channel % width) * taps
            to = (job.filters + (channel // BLOCK * width + shift // SHIFTS * SHIFTS) * taps * BLOCK
                  + shift % SHIFTS * BLOCK + channel % BLOCK)
            for tap in range(taps):
                to[tap * SHIFTS * BLOCK] = source[tap] if channel < job.channels else 0


cdef inline outlined bind_pack_small_groups(const Call* call, Job* job) noexcept nogil:
    cdef GroupPackingCall given = read_group_packing_call(call)
    cdef GroupPacking* packing = <GroupPacking*>job.arguments
    packing.weight, packing.filters = <real*>given.weight.data, <real*>given.packed.data
    packing.channels, packing.width = given.weight.shape[0], given.weight.shape[1]
    packing.taps = given.weight.shape[2]
    set_work(job, call, elements_of(given.weight))
    add_phase(job, pack_groups_worker, ceil_div(packing.channels, BLOCK), 1)
