# A convolution of integers, or a linear layer as one of 1x1. Its images are [batch][row][pixel][word],
# and a volume's planes count among the batch.
#
# A task lists where each tap of each of its pixels lies, and padding is one more such place.
#
# Floats under a 1x1 window are quantized here. A thread that keeps to its own rows quantizes them itself,
# and they never leave its cache.

from libc.string cimport memset

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport (
    REMEMBERING, Cut, Extent, block_and_split, cut_finely, forget_blocks, holds_block, split_range)
from fastnorm._native.common.quantized cimport row_words
from fastnorm._native.common.product cimport BLOCK_VECTORS, MOST_ROWS, PANEL
from fastnorm._native.common.spans cimport over_rows
from fastnorm._native.common.window cimport origin
from fastnorm._native.simd.bits cimport vat_most, vint, vint_multiply, vint_subtract, vxor
from fastnorm._native.simd.integer cimport (
    BYTE_DOT_SATURATES, HAS_BYTE_DOT, vget_bytes, vput_bytes, vround_low, vto_real)
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, elem, idx, prefetch_far, real, vat_least, vec, vfma, vload, vload_some, vput, vsplat,
    vstore, vzero)
from fastnorm._native.runtime.job cimport (
    FLOAT32, GRAIN, INT8, INT32, Call, Job, Program, Scratch, View, add_phase, outlined, scratch_of, set_work)
from fastnorm.blas.integers.depthwise cimport multiply_depthwise
from fastnorm.blas.integers.factors cimport quantize_pixels
from fastnorm.blas.integers.formats cimport DEPTHWISE, INT16, Format, has_signed_rows, traits_of
from fastnorm.blas.integers.microkernel cimport IntegerProduct, multiply_integers
from fastnorm.blas.integers.offsets cimport add_offsets, sum_each_row
from fastnorm.blas.integers.one_row cimport is_one_row, multiply_one_row
from fastnorm.blas.integers.output cimport FloatOutput, write_floats
from fastnorm.blas.integers.runs cimport choose_run, most_long_groups, multiply_by_runs
from fastnorm.blas.integers.saturation cimport find_suspects, mend_sums
from fastnorm.executor.signatures.integers cimport IntegerLayerCall, Requantization, read_integer_layer_call

cdef enum:
    # Every microkernel takes such a block of rows with none left over.
    ROW_MULTIPLE = 4

cdef struct Layer:
    Scratch space
    IntegerLayerCall call
    const Program* program
    const View* program_views
    idx rows, columns, taps, block_rows, blocks, splits, pitch, tap_pitch
    idx row_words
    idx places_at, suspects_at, padding_at, own_rows_at  # in a thread's scratch, after the sums
    bint by_rows
    idx held[REMEMBERING]


cdef inline int zero_of(const Layer* job) noexcept nogil:
    """Return what stands for zero among the rows' bytes."""
    cdef const View* zero = job.call.input_zero
    if not traits_of(job.call.format).has_byte_rows:
        return 0
    cdef int unsigned_zero = <unsigned char>zero.data[0] ^ (128 if zero.type == INT8 else 0)
    return unsigned_zero - (128 if has_signed_rows(job.call.format) else 0)


cdef inline idx plane_under(const Layer* job, idx n, idx layer) noexcept nogil:
    """Find which image a layer of the window reads for the result's image `n`, or -1 in the padding."""
    cdef const IntegerLayerCall* call = &job.call
    cdef idx z = origin(&call.deep, n % call.out_planes) + layer * call.deep.dilation
    return n // call.out_planes * call.planes + z if 0 <= z < call.planes else -1


cdef inline void list_places(const Layer* job, const real** places, const real* padding, idx first,
                             idx count) noexcept nogil:
    cdef const View* x = job.call.image
    cdef idx height = job.call.height, width = job.call.width
    cdef idx n = first // width // height, top = first // width % height, left = first % width
    cdef idx stride = job.call.across.stride, step = x.steps[2] * x.itemsize, row = 0, run, i, j, k, y, at
    cdef idx layer, plane
    cdef size_t length
    cdef const real** place
    cdef const char* line
    while row < count:
        run, place = min(count - row, width - left), places + row
        for layer in range(job.call.deep.size):
            plane = plane_under(job, n, layer)
            for i in range(job.call.down.size):
                y = origin(&job.call.down, top) + i * job.call.down.dilation
                length = x.shape[2] if plane >= 0 and 0 <= y < x.shape[1] else 0
                line = x.data + (plane * x.steps[0] + y * x.steps[1] if length else 0) * x.itemsize
                for j in range(job.call.across.size):
                    at = origin(&job.call.across, left) + j * job.call.across.dilation
                    for k in range(run):
                        place[k] = <const real*>(line + at * step) if <size_t>at < length else padding
                        at += stride
                    place += job.tap_pitch
        row, n, top, left = row + run, n + (top + 1) // height, (top + 1) % height, 0
    for i in range(job.taps):
        for row in range(count, count + 2):
            places[i * job.tap_pitch + row] = padding


cdef inline outlined quantizing_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Layer* job = <Layer*>context
    quantize_pixels(<real*>job.space.shared + start * job.row_words, job.call.image, start, stop,
                    job.call.block, job.call.balance)


cdef inline void list_quantized(const Layer* job, const real** places, real* own_rows, idx first,
                                idx count) noexcept nogil:
    cdef const real* rows = own_rows if job.by_rows else <real*>job.space.shared + first * job.row_words
    cdef idx row
    if job.by_rows:
        quantize_pixels(own_rows, job.call.image, first, first + count, job.call.block, job.call.balance)
    for row in range(count + 2):
        places[row] = rows + min(row, count - 1) * job.row_words


cdef inline vec by_column(const View* view, idx first, idx lanes, real otherwise) noexcept nogil:
    cdef const real* values = <real*>view.data
    return vload_some(values + first, lanes) if values else vsplat(otherwise)


cdef inline vec excess_of(const Layer* job, idx first, idx lanes) noexcept nogil:
    return vint_multiply(by_column(job.call.column_sums, first, lanes, 0), vint(zero_of(job)))


cdef inline void rescale(const Layer* job, real* sums, elem* out, idx rows, idx first,
                         idx columns) noexcept nogil:
    """Exact sums become int32 in `out` or, without it, floats in their own place."""
    cdef idx out_step = job.call.out.steps[0], pitch = job.pitch, c, row
    cdef vec excess, gain, value
    for c from 0 <= c < columns by LANES:
        excess = excess_of(job, first + c, columns - c)
        gain = by_column(job.call.gains, first + c, columns - c, 1)
        for row in range(rows):
            value = vint_subtract(vload(sums + row * pitch + c), excess)
            if out:
                vput(out + row * out_step + c, value, columns - c)
            else:
                vstore(sums + row * pitch + c, vto_real(value) * gain)


cdef inline void round_to_bytes(bint mixes, int vectors, idx lanes, const Layer* job, const real* sums,
                                idx top, idx rows, idx first) noexcept nogil:
    cdef const Requantization* rule = &job.call.requantization
    cdef idx step = job.call.out.steps[0], residual_step = job.call.residual.steps[0], pitch = job.pitch, row
    cdef char* out = job.call.out.data + top * step + first
    cdef const char* residual = job.call.residual.data + top * residual_step + first if mixes else NULL
    cdef vec zero = vint(-rule.zero), low = vsplat(rule.low), high = vsplat(rule.high), value
    cdef vec own_gain = vsplat(rule.own_gain), residual_gain = vsplat(rule.residual_gain)
    cdef vec offset = vsplat(rule.offset), mixed_low = vsplat(rule.mixed_low)
    cdef vec mixed_high = vsplat(rule.mixed_high)
    cdef vec flip = vint(128 if mixes and job.call.residual.type == INT8 else 0)
    cdef vec excesses[BLOCK_VECTORS]
    cdef vec gains[BLOCK_VECTORS]
    cdef vec biases[BLOCK_VECTORS]
    cdef vec values[BLOCK_VECTORS]
    cdef int j
    for j in range(vectors):
        excesses[j] = excess_of(job, first + j * LANES, lanes)
        gains[j] = by_column(job.call.gains, first + j * LANES, lanes, 1)
        biases[j] = by_column(job.call.bias, first + j * LANES, lanes, 0)
    for row in range(rows):
        # The processor does not foresee what later panels will need of so many rows.
        prefetch_far(out + row * step + 2 * CACHE_LINE)
        if mixes:
            prefetch_far(residual + row * residual_step + 2 * CACHE_LINE)
        for j in range(vectors):
            value = vto_real(vint_subtract(vload(sums + row * pitch + j * LANES), excesses[j]))
            values[j] = vfma(value, gains[j], biases[j])
        for j in range(vectors):
            values[j] = vround_low(vat_most(high, vat_least(low, values[j])))
        for j in range(vectors if mixes else 0):
            value = vto_real(vxor(vget_bytes(residual + row * residual_step + j * LANES, lanes), flip))
            values[j] = vfma(values[j] - vround_low(vzero()), own_gain, vfma(value, residual_gain, offset))
        for j in range(vectors if mixes else 0):
            values[j] = vround_low(vat_most(mixed_high, vat_least(mixed_low, values[j])))
        for j in range(vectors):
            vput_bytes(out + row * step + j * LANES, vint_subtract(values[j], zero), lanes)


cdef inline outlined requantize(const Layer* job, const real* sums, idx top, idx rows, idx first,
                                idx columns) noexcept nogil:
    cdef bint mixes = job.call.residual.data != NULL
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


cdef inline outlined write_sums(const Layer* job, real* sums, idx top, idx rows, idx first,
                                idx columns) noexcept nogil:
    cdef const IntegerLayerCall* call = &job.call
    cdef const View* out = call.out
    cdef char* corner = out.data + (top * out.steps[0] + first) * out.itemsize
    cdef Activation activation = Activation(call.activation.kind, call.activation.slope)
    if out.type == INT32:
        rescale(job, sums, <elem*>corner, rows, first, columns)
    elif out.type != FLOAT32:
        requantize(job, sums, top, rows, first, columns)
    else:
        if not traits_of(call.format).has_scales:
            rescale(job, sums, NULL, rows, first, columns)
        write_floats(FloatOutput(out, call.bias, call.residual, activation, call.format == INT16), sums,
                     job.pitch, top, rows, first, columns)
    over_rows(job.program, job.program_views, top, rows, first, columns)


cdef inline outlined layer_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Layer* job = <Layer*>context
    cdef char* scratch = <char*>scratch_of(&job.space, thread)
    cdef IntegerProduct product = IntegerProduct(
        <Format>job.call.format, <const real**>(scratch + job.places_at), NULL, <real*>scratch, 0, 0,
        job.pitch, job.taps, job.tap_pitch, job.call.depth, job.call.block, job.call.column_words, NULL)
    cdef idx task, block, split, top, first, end, row, columns, widest = job.pitch - 16
    cdef idx* suspects = <idx*>(scratch + job.suspects_at)
    cdef bint mends = BYTE_DOT_SATURATES and job.call.saturates
    cdef bint has_offsets = HAS_BYTE_DOT and not BYTE_DOT_SATURATES and job.call.offsets.data
    cdef int run = 0
    memset(scratch + job.padding_at, zero_of(job), job.row_words * sizeof(real))
    for task in range(start, stop):
        block, split = block_and_split(task, job.blocks, job.splits, job.by_rows)
        top = block * job.block_rows
        product.rows = min(job.block_rows, job.rows - top)
        if not holds_block(<idx*>job.held, thread, block):
            if job.call.quantizes:
                list_quantized(job, product.left, <real*>(scratch + job.own_rows_at), top, product.rows)
            else:
                list_places(job, product.left, <real*>(scratch + job.padding_at), top, product.rows)
        if BYTE_DOT_SATURATES:
            run = choose_run(&product, suspects, job.call.long_run_limit, job.call.short_run_limit)
        if mends and not run:
            find_suspects(&product, suspects)
        if has_offsets:
            sum_each_row(product, <real*>job.call.ones.data, widest)
        first, end = split_range(job.columns, PANEL, split, job.splits)
        while first < end:
            columns = min(widest, end - first)
            product.right = <real*>job.call.panels.data + first * product.column_words
            product.columns = round_up(columns, LANES)
            if product.format == DEPTHWISE:
                multiply_depthwise(&product, first, columns)
            elif run:
                multiply_by_runs(&product, suspects, run)
            elif is_one_row(&product):
                multiply_one_row(&product)
            else:
                multiply_integers(&product)
            if mends and not run:
                mend_sums(&product, suspects)
            if has_offsets:
                add_offsets(&product, <real*>job.call.offsets.data + first, columns, widest)
            for row from 0 <= row < product.rows by 48:
                write_sums(job, product.result + row * job.pitch, top + row, min(48, product.rows - row),
                           first, columns)
            first += columns


cdef inline outlined bind_layer(const Call* call, Job* base) noexcept nogil:
    cdef Layer* job = <Layer*>base.arguments
    job.call, job.program, job.program_views = read_integer_layer_call(call), call.program, call.program_views
    cdef idx depth = job.call.depth, size = job.call.column_words
    job.rows, job.columns = job.call.out.shape[0], job.call.out.shape[1]
    job.taps = job.call.deep.size * job.call.down.size * job.call.across.size
    cdef idx terms = job.taps * (8 if job.call.format == DEPTHWISE else depth)
    cdef double each = 1 + terms / 32.0 + (call.program.cost if call.program else 0)
    cdef int team = set_work(base, call, job.columns * (job.rows * each + size))
    # A block's rows are read again for each panel, and so should stay in the second cache.
    cdef idx most = clamp(call.l2_bytes // 3 // (depth * 2 * min(job.taps, 2)), 48, MOST_ROWS // 2)
    cdef Cut cut = Cut(min(round_up(even_share(job.rows, most), ROW_MULTIPLE), job.rows), 1)
    cdef Extent extent = Extent(1, job.rows, ROW_MULTIPLE, 1, job.columns, 12, 8)
    cdef const View* image = job.call.image
    cdef idx row_bytes = image.shape[3] * image.itemsize + job.columns * job.call.out.itemsize
    job.by_rows = cut_finely(&cut, &extent, team, row_bytes, size * sizeof(real),
                             (4 if job.rows > 1 else 32) * PANEL)
    job.block_rows, job.blocks, job.splits = cut.block, ceil_div(job.rows, cut.block), cut.splits
    forget_blocks(job.held, team)
    job.pitch, job.tap_pitch = (64 if job.rows > 8 else 512) + 16, job.block_rows + 2
    job.places_at = (job.block_rows + 2) * job.pitch * sizeof(real)
    job.suspects_at = job.places_at + job.taps * job.tap_pitch * sizeof(real*)
    cdef idx suspects = job.taps * job.tap_pitch if job.call.saturates else 0
    if job.call.short_run_limit:
        suspects = max(suspects, most_long_groups(job.block_rows, size))
    job.padding_at = round_up(job.suspects_at + suspects * sizeof(idx), 64)
    job.row_words = row_words(depth, job.call.block)
    job.own_rows_at = round_up(job.padding_at + job.row_words * sizeof(real), 64)
    base.thread_bytes, base.flushes = job.own_rows_at, True
    if job.call.quantizes and job.by_rows:
        base.thread_bytes += job.block_rows * job.row_words * sizeof(real)
    elif job.call.quantizes:
        base.shared_bytes = job.rows * job.row_words * sizeof(real)
        add_phase(base, quantizing_worker, job.rows, round_up(GRAIN // depth + 1, LANES))
    add_phase(base, layer_worker, job.blocks * job.splits, 1)
