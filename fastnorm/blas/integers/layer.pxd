# A convolution of integers, or a linear layer as one of 1x1. Its images are [batch][row][pixel][word].
#
# A task lists where each tap of each of its pixels lies, and padding is one more such place.

from libc.string cimport memset

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport Cut, Extent, refine_cut, split_range
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.common.quantized cimport row_words
from fastnorm._native.common.product cimport BLOCK_ROWS, BLOCK_VECTORS, PANEL
from fastnorm._native.common.spans cimport over_span
from fastnorm._native.common.window cimport Window, origin, window_of
from fastnorm._native.simd.bits cimport vat_most, vint, vint_multiply, vint_subtract, vxor
from fastnorm._native.simd.integer cimport BYTE_DOT_SATURATES, vget_bytes, vput_bytes, vround_low, vto_real
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, elem, idx, prefetch_far, real, vat_least, vec, vfma, vload, vload_some, vput, vsplat,
    vstore, vzero)
from fastnorm._native.runtime.job cimport (
    FLOAT32, INT8, INT32, MOST_AXES, Call, Job, Scratch, View, add_phase, outlined, scratch_of, set_work)
from fastnorm.blas.integers.depthwise cimport multiply_depthwise
from fastnorm.blas.integers.microkernel cimport (
    BYTES, DEPTHWISE, MOST_ROWS, PAIRS, Factors, Format, multiply_integers)
from fastnorm.blas.integers.saturation cimport find_suspects, mend_sums

# The result and the residual are matrices. The sums of the right factor's columns are for rows of bytes.
cdef enum:
    X, RIGHT, OUT, RESIDUAL, BIAS, GAINS, X_ZERO, COLUMN_SUMS

cdef enum:
    FORMAT, SATURATES, DEPTH, BLOCK, COLUMN_SIZE, HEIGHT, WIDTH, ACTIVATION, OUT_ZERO, WINDOWS

# The reals. Bytes are rounded within the first limits; with a residual, mixed and rounded within the second.
cdef enum:
    SLOPE, LOW, HIGH, OWN_GAIN, RESIDUAL_GAIN, OFFSET, MIXED_LOW, MIXED_HIGH

cdef struct Layer:
    Scratch space
    const Call* call
    Window down, across
    idx rows, columns, taps, block_rows, blocks, splits, pitch, tap_pitch
    idx places_at, suspects_at, padding_at, padding_bytes  # in a thread's scratch, after the sums


cdef inline int zero_of(const Layer* job) noexcept nogil:
    """What stands for zero among unsigned bytes."""
    cdef const View* zero = &job.call.views[<int>X_ZERO]
    if job.call.numbers[<int>FORMAT] < BYTES:
        return 0
    return <unsigned char>zero.data[0] ^ (128 if zero.type == INT8 else 0)


cdef inline void list_places(const Layer* job, const real** places, const real* padding, idx first,
                             idx count) noexcept nogil:
    cdef const View* x = &job.call.views[<int>X]
    cdef idx height = job.call.numbers[<int>HEIGHT], width = job.call.numbers[<int>WIDTH]
    cdef idx n = first // width // height, top = first // width % height, left = first % width
    cdef idx stride = job.across.stride, step = x.steps[2] * x.itemsize, row = 0, run, i, j, k, y, at
    cdef size_t length
    cdef const real** place
    cdef const char* line
    while row < count:
        run, place = min(count - row, width - left), places + row
        for i in range(job.down.size):
            y = origin(&job.down, top) + i * job.down.dilation
            length = x.shape[2] if 0 <= y < x.shape[1] else 0
            line = x.data + (n * x.steps[0] + (y if length else 0) * x.steps[1]) * x.itemsize
            for j in range(job.across.size):
                at = origin(&job.across, left) + j * job.across.dilation
                for k in range(run):
                    place[k] = <const real*>(line + at * step) if <size_t>at < length else padding
                    at += stride
                place += job.tap_pitch
        row, n, top, left = row + run, n + (top + 1) // height, (top + 1) % height, 0
    for i in range(job.taps):
        for row in range(count, count + 2):
            places[i * job.tap_pitch + row] = padding


cdef inline vec by_column(const Layer* job, int view, idx first, idx lanes, real otherwise) noexcept nogil:
    cdef const real* values = <real*>job.call.views[view].data
    return vload_some(values + first, lanes) if values else vsplat(otherwise)


cdef inline vec excess_of(const Layer* job, idx first, idx lanes) noexcept nogil:
    return vint_multiply(by_column(job, COLUMN_SUMS, first, lanes, 0), vint(zero_of(job)))


cdef inline void rescale(const Layer* job, real* sums, elem* out, idx rows, idx first,
                         idx columns) noexcept nogil:
    """Exact sums become int32 in `out` or, without it, floats in their own place."""
    cdef idx out_step = job.call.views[<int>OUT].steps[0], pitch = job.pitch, c, row
    cdef vec excess, gain, value
    for c from 0 <= c < columns by LANES:
        excess = excess_of(job, first + c, columns - c)
        gain = by_column(job, GAINS, first + c, columns - c, 1)
        for row in range(rows):
            value = vint_subtract(vload(sums + row * pitch + c), excess)
            if out:
                vput(out + row * out_step + c, value, columns - c)
            else:
                vstore(sums + row * pitch + c, vto_real(value) * gain)


cdef inline void round_to_bytes(bint mixes, int vectors, idx lanes, const Layer* job, const real* sums,
                                idx top, idx rows, idx first) noexcept nogil:
    cdef const View* views = job.call.views
    cdef const double* reals = job.call.reals
    cdef idx step = views[<int>OUT].steps[0], other_step = views[<int>RESIDUAL].steps[0]
    cdef idx pitch = job.pitch, row
    cdef char* out = views[<int>OUT].data + top * step + first
    cdef const char* other = views[<int>RESIDUAL].data + top * other_step + first if mixes else NULL
    cdef vec zero = vint(-job.call.numbers[<int>OUT_ZERO]), value
    cdef vec low = vsplat(reals[<int>LOW]), high = vsplat(reals[<int>HIGH])
    cdef vec offset = vsplat(reals[<int>OFFSET])
    cdef vec own_gain = vsplat(reals[<int>OWN_GAIN]), other_gain = vsplat(reals[<int>RESIDUAL_GAIN])
    cdef vec mixed_low = vsplat(reals[<int>MIXED_LOW]), mixed_high = vsplat(reals[<int>MIXED_HIGH])
    cdef vec flip = vint(128 if mixes and views[<int>RESIDUAL].type == INT8 else 0)
    cdef vec excesses[BLOCK_VECTORS]
    cdef vec gains[BLOCK_VECTORS]
    cdef vec biases[BLOCK_VECTORS]
    cdef vec values[BLOCK_VECTORS]
    cdef int j
    for j in range(vectors):
        excesses[j] = excess_of(job, first + j * LANES, lanes)
        gains[j] = by_column(job, GAINS, first + j * LANES, lanes, 1)
        biases[j] = by_column(job, BIAS, first + j * LANES, lanes, 0)
    for row in range(rows):
        # The processor does not foresee what later panels will need of so many rows.
        prefetch_far(out + row * step + 2 * CACHE_LINE)
        if mixes:
            prefetch_far(other + row * other_step + 2 * CACHE_LINE)
        for j in range(vectors):
            value = vto_real(vint_subtract(vload(sums + row * pitch + j * LANES), excesses[j]))
            values[j] = vfma(value, gains[j], biases[j])
        for j in range(vectors):
            values[j] = vround_low(vat_most(high, vat_least(low, values[j])))
        for j in range(vectors if mixes else 0):
            value = vto_real(vxor(vget_bytes(other + row * other_step + j * LANES, lanes), flip))
            values[j] = vfma(values[j] - vround_low(vzero()), own_gain, vfma(value, other_gain, offset))
        for j in range(vectors if mixes else 0):
            values[j] = vround_low(vat_most(mixed_high, vat_least(mixed_low, values[j])))
        for j in range(vectors):
            vput_bytes(out + row * step + j * LANES, vint_subtract(values[j], zero), lanes)


cdef inline outlined requantize(const Layer* job, const real* sums, idx top, idx rows, idx first,
                                idx columns) noexcept nogil:
    cdef bint mixes = job.call.views[<int>RESIDUAL].data != NULL
    cdef idx whole = columns // PANEL * PANEL, c
    for c from 0 <= c < whole by PANEL:
        if mixes:
            round_to_bytes(True, BLOCK_VECTORS, LANES, job, sums + c, top, rows, first + c)
        else:
            round_to_bytes(False, BLOCK_VECTORS, LANES, job, sums + c, top, rows, first + c)
    for c from whole <= c < columns by LANES:
        if columns - c < LANES:
            round_to_bytes(mixes, 1, columns - c, job, sums + c, top, rows, first + c)
        else:
            round_to_bytes(mixes, 1, LANES, job, sums + c, top, rows, first + c)


cdef inline outlined finish(const Layer* job, real* sums, idx top, idx rows, idx first,
                            idx columns) noexcept nogil:
    cdef const Call* call = job.call
    cdef const View* out = &call.views[<int>OUT]
    cdef const View* residual = &call.views[<int>RESIDUAL]
    cdef char* corner = out.data + (top * out.steps[0] + first) * out.itemsize
    cdef OutputRows piece = OutputRows(sums, NULL, NULL, <elem*>corner, rows, columns, job.pitch, 0, out.steps[0])
    cdef idx starts[MOST_AXES]
    cdef idx counts[MOST_AXES]
    cdef int last
    if out.type == INT32:
        rescale(job, sums, <elem*>corner, rows, first, columns)
    elif out.type != FLOAT32:
        requantize(job, sums, top, rows, first, columns)
    else:
        if call.numbers[<int>FORMAT] >= PAIRS:
            rescale(job, sums, NULL, rows, first, columns)
        if call.views[<int>BIAS].data:
            piece.bias = <real*>call.views[<int>BIAS].data + first
        if residual.data:
            piece.residual_step = residual.steps[0]
            piece.residual = <elem*>residual.data + top * piece.residual_step + first
        write_output_rows(&piece, Activation(call.numbers[<int>ACTIVATION], call.reals[<int>SLOPE]))
    if call.program:
        last = call.program_views.rank - 1
        starts[last], counts[last] = first, columns
        over_span(call.program, call.program_views, starts, counts, (1 << last) - 1, top, top + rows)


cdef inline outlined layer_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Layer* job = <Layer*>context
    cdef const idx* numbers = job.call.numbers
    cdef char* scratch = <char*>scratch_of(&job.space, thread)
    cdef Factors all = Factors(<Format>numbers[<int>FORMAT], <const real**>(scratch + job.places_at), NULL,
                               <real*>scratch, 0, 0, job.pitch, job.taps, job.tap_pitch, numbers[<int>DEPTH],
                               numbers[<int>BLOCK], numbers[<int>COLUMN_SIZE], NULL)
    cdef idx task, top, first, end, row, columns, widest = job.pitch - 16
    cdef idx* suspects = <idx*>(scratch + job.suspects_at)
    cdef bint mends = BYTE_DOT_SATURATES and numbers[<int>SATURATES]
    memset(scratch + job.padding_at, zero_of(job), job.padding_bytes)
    for task in range(start, stop):
        top = task % job.blocks * job.block_rows
        all.rows = min(job.block_rows, job.rows - top)
        list_places(job, all.left, <real*>(scratch + job.padding_at), top, all.rows)
        if mends:
            find_suspects(&all, suspects)
        first, end = split_range(job.columns, PANEL, task // job.blocks, job.splits)
        while first < end:
            columns = min(widest, end - first)
            all.right = <real*>job.call.views[<int>RIGHT].data + first * all.column_size
            all.columns = round_up(columns, LANES)
            if all.format == DEPTHWISE:
                multiply_depthwise(&all, first, columns)
            else:
                multiply_integers(&all)
            if mends:
                mend_sums(&all, suspects)
            for row from 0 <= row < all.rows by 48:
                finish(job, all.result + row * job.pitch, top + row, min(48, all.rows - row), first, columns)
            first += columns


cdef inline outlined bind_layer(const Call* call, Job* base) noexcept nogil:
    """The program's views have the channels as their last axis."""
    cdef Layer* job = <Layer*>base.arguments
    cdef idx depth = call.numbers[<int>DEPTH], size = call.numbers[<int>COLUMN_SIZE]
    job.call, job.down = call, window_of(call.numbers + <int>WINDOWS)
    job.across = window_of(call.numbers + <int>WINDOWS + 4)
    job.rows, job.columns = call.views[<int>OUT].shape[0], call.views[<int>OUT].shape[1]
    job.taps = job.down.size * job.across.size
    cdef idx terms = job.taps * (8 if call.numbers[<int>FORMAT] == DEPTHWISE else depth)
    cdef double each = 1 + terms / 32.0 + (call.program.cost if call.program else 0)
    cdef int team = set_work(base, call, job.columns * (job.rows * each + size))
    # A block's rows are read again for each panel, and so should stay in the second cache.
    cdef idx most = clamp(call.l2_bytes // 3 // (depth * 2 * min(job.taps, 2)), 48, MOST_ROWS // 2)
    cdef Cut cut = Cut(min(round_up(even_share(job.rows, most), BLOCK_ROWS), job.rows), 1)
    cdef Extent extent = Extent(1, job.rows, 2, 1, job.columns, 12, 8)
    refine_cut(&cut, &extent, team)
    # Finer tasks even out threads that run at different speeds.
    job.block_rows, job.blocks = cut.block, ceil_div(job.rows, cut.block)
    job.splits = cut.splits * max(1, min(ceil_div(4 * team, job.blocks * cut.splits),
                                         job.columns // (cut.splits * 4 * PANEL)))
    job.pitch, job.tap_pitch = (64 if job.rows > 8 else 512) + 16, job.block_rows + 2
    job.places_at = (job.block_rows + 2) * job.pitch * sizeof(real)
    job.suspects_at = job.places_at + job.taps * job.tap_pitch * sizeof(real*)
    cdef idx suspects = job.taps * job.tap_pitch if call.numbers[<int>SATURATES] else 0
    job.padding_at = round_up(job.suspects_at + suspects * sizeof(idx), 64)
    job.padding_bytes = row_words(depth, call.numbers[<int>BLOCK]) * sizeof(real)
    base.thread_bytes, base.flushes = job.padding_at + job.padding_bytes, True
    add_phase(base, layer_worker, job.blocks * job.splits, 1)
