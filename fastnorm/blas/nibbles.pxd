# A linear layer with 4-bit weights, summed in floats.
#
# The weights lie as [vector of columns][block][word][lane]. A block's words are its scale, its zero point
# unless all of those are 8, and then its codes, eight to a word with the earliest lowest.

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport Cut, Extent, refine_cut, split_range
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.common.product cimport BLOCK_ROWS, MOST_TERMS, NO_TAPS, PANEL, Multiply, Product
from fastnorm._native.common.spans cimport over_rows
from fastnorm._native.simd.bits cimport vand, vany, vint, vis_unequal, vor
from fastnorm._native.simd.integer cimport vhigh_halves
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, prefetch, prefetch_far, real, vec, vfma, vload, vsplat, vstore, vzero)
from fastnorm._native.runtime.job cimport (
    Call, Job, Program, Scratch, View, add_phase, outlined, scratch_of, set_work)
from fastnorm.executor.signatures.integers cimport NibbleLayerCall, read_nibble_layer_call

cdef enum:
    # Up to so many rows, the codes are widened in registers. More rows share a panel of floats in scratch.
    MOST_DIRECT_ROWS = 4
    MOST_TILE_ROWS = 240
    TILE_COLUMNS = 256
    TILE_PITCH = TILE_COLUMNS + 16
    FETCHED_AHEAD = 512  # words

cdef struct NibbleLayer:
    Scratch space
    NibbleLayerCall call
    const Program* program
    const View* program_views
    const real* x
    const real* weights
    idx rows, columns, depth, row_step
    idx block, head, block_words, column_words  # a block has `head` words before its codes
    idx block_rows, blocks, splits


cdef inline void read_offsets(const NibbleLayer* job, const real* block, vec* offsets) noexcept nogil:
    """Find what `widen_code` subtracts at each of the four places of a half word."""
    cdef vec zero = vload(block + LANES) if job.head == 2 else vsplat(8)
    cdef int place
    for place in range(4):
        offsets[place] = zero + vsplat(1 << (23 - 4 * place))


cdef inline vec widen_code(vec words, int term, const vec* offsets) noexcept nogil:
    """Return a code less its zero point, exactly.

    The mask keeps the code where it lies, under the exponent that makes its lowest bit worth 1.
    """
    cdef int place = term % 4
    cdef vec half = vor(words if term < 4 else vhigh_halves(words), vint(0x7F800000))
    return vand(half, vint((150 - 4 * place) << 23 | 15 << 4 * place)) - offsets[place]


cdef inline bint sum_directly(int rows, const NibbleLayer* job, idx column, real* result) noexcept nogil:
    """Sum one vector of columns, scaling each block's sum. Return whether all the sums are finite."""
    cdef int chains = MOST_DIRECT_ROWS // rows, term, at, i, j
    cdef const real* words = job.weights + column * job.column_words
    cdef const real* x = job.x
    cdef idx row_step = job.row_step, first, k
    cdef vec sums[MOST_DIRECT_ROWS]
    cdef vec totals[MOST_DIRECT_ROWS]
    cdef vec offsets[4]
    cdef vec scale, codes, weight, check = vzero()
    for i in range(rows):
        totals[i] = vzero()
    for first from 0 <= first < job.depth by job.block:
        scale = vload(words)
        prefetch(words + FETCHED_AHEAD)
        read_offsets(job, words, offsets)
        words += job.head * LANES
        for i in range(rows * chains):
            sums[i] = vzero()
        for k from first <= k < min(first + job.block, job.depth) by 8:
            codes = vload(words)
            prefetch(words + FETCHED_AHEAD)
            words += LANES
            for term in range(8):
                weight = widen_code(codes, term, offsets)
                for i in range(rows):
                    at = i * chains + term % chains
                    sums[at] = vfma(vsplat(x[i * row_step + k + term]), weight, sums[at])
        for i in range(rows):
            for j in range(1, chains):
                sums[i * chains] = sums[i * chains] + sums[i * chains + j]
            totals[i] = vfma(sums[i * chains], scale, totals[i])
    for i in range(rows):
        vstore(result + i * TILE_PITCH, totals[i])
        check = vfma(totals[i], vzero(), check)
    return not vany(vis_unequal(check, check))


cdef inline void dequantize_vector(const NibbleLayer* job, idx column, idx first, idx depth, real* to,
                                   idx width) noexcept nogil:
    """Write `depth` terms of one vector of columns into a panel, rounded up to whole words."""
    cdef const real* block = job.weights + column * job.column_words
    cdef const real* words
    cdef idx within = first % job.block, count, _k
    cdef vec offsets[4]
    cdef vec scale, codes
    cdef int term
    block += first // job.block * job.block_words * LANES
    while depth > 0:
        scale, words = vload(block), block + (job.head + within // 8) * LANES
        read_offsets(job, block, offsets)
        count = min(job.block - within, depth)
        for _k from 0 <= _k < count by 8:
            codes = vload(words)
            prefetch_far(words + PANEL * job.column_words)
            for term in range(8):
                vstore(to + term * width, widen_code(codes, term, offsets) * scale)
            words, to = words + LANES, to + 8 * width
        block, within, depth = block + job.block_words * LANES, 0, depth - count


cdef inline outlined sum_by_panels(const NibbleLayer* job, idx top, idx rows, idx column, idx columns,
                                   real* result, real* panel) noexcept nogil:
    cdef Multiply multiply = <Multiply>job.call.multiply
    cdef idx starts[MOST_TILE_ROWS]
    cdef Product product = Product(NULL, &starts[0], NULL, panel, NULL, rows, 0, 0, TILE_PITCH, MOST_TERMS,
                                   False, NULL, panel)
    cdef idx first, c, i
    for i in range(rows):
        starts[i] = (top + i) * job.row_step
    for first from 0 <= first < job.depth by MOST_TERMS:
        product.left, product.accumulates = job.x + first, first > 0
        product.depth = min(<idx>MOST_TERMS, job.depth - first)
        for c from 0 <= c < columns by PANEL:
            product.result, product.columns = result + c, round_up(min(<idx>PANEL, columns - c), LANES)
            for i from 0 <= i < product.columns by LANES:
                dequantize_vector(job, column + c + i, first, product.depth, panel + i, product.columns)
            multiply(&product, NO_TAPS)


cdef inline outlined sum_few_nibble_rows(const NibbleLayer* job, idx column, idx columns, real* result,
                                         real* panel) noexcept nogil:
    cdef bint is_finite
    cdef idx c
    for c from 0 <= c < columns by LANES:
        if job.rows == 1:
            is_finite = sum_directly(1, job, column + c, result + c)
        elif job.rows == 2:
            is_finite = sum_directly(2, job, column + c, result + c)
        elif job.rows == 3:
            is_finite = sum_directly(3, job, column + c, result + c)
        else:
            is_finite = sum_directly(4, job, column + c, result + c)
        # A sum may overflow before it is scaled, where that of the scaled weights would not.
        if not is_finite:
            sum_by_panels(job, 0, job.rows, column + c, LANES, result + c, panel)


cdef inline void write_nibble_tile(const NibbleLayer* job, const real* sums, idx top, idx rows, idx column,
                                   idx columns) noexcept nogil:
    cdef const View* out = job.call.out
    cdef elem* corner = <elem*>out.data + top * out.steps[0] + column
    cdef OutputRows tile = OutputRows(sums, NULL, NULL, corner, rows, columns, TILE_PITCH, 0, out.steps[0])
    if job.call.bias.data:
        tile.bias = <real*>job.call.bias.data + column
    write_output_rows(&tile, Activation(job.call.activation.kind, job.call.activation.slope))
    over_rows(job.program, job.program_views, top, rows, column, columns)


cdef inline outlined nibble_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const NibbleLayer* job = <NibbleLayer*>context
    cdef real* panel = <real*>scratch_of(&job.space, thread)
    cdef real* sums = panel + MOST_TERMS * PANEL
    cdef idx task, top, rows, column, end
    for task in range(start, stop):
        top = task % job.blocks * job.block_rows
        rows = min(job.block_rows, job.rows - top)
        column, end = split_range(job.columns, PANEL, task // job.blocks, job.splits)
        if job.rows <= MOST_DIRECT_ROWS and job.depth % 8 == 0:
            sum_few_nibble_rows(job, column, end - column, sums, panel)
        else:
            sum_by_panels(job, top, rows, column, end - column, sums, panel)
        write_nibble_tile(job, sums, top, rows, column, end - column)


cdef inline outlined bind_nibble_layer(const Call* call, Job* base) noexcept nogil:
    cdef NibbleLayer* job = <NibbleLayer*>base.arguments
    job.call, job.program, job.program_views = read_nibble_layer_call(call), call.program, call.program_views
    job.x, job.weights = <real*>job.call.x.data, <real*>job.call.weights.data
    job.rows, job.depth, job.row_step = job.call.x.shape[0], job.call.x.shape[1], job.call.x.steps[0]
    job.columns, job.block, job.head = job.call.out.shape[1], job.call.block, 1 + job.call.has_zeros
    job.block_words = job.head + job.block // 8
    job.column_words = ceil_div(job.depth, job.block) * job.block_words
    cdef double each = 1 + job.depth / 16.0 + (call.program.cost if call.program else 0)
    cdef int team = set_work(base, call, job.columns * (job.rows * each + job.depth / 4.0))
    # A slab of a tile's rows stays in the second cache, and so do its sums.
    cdef idx row_bytes = (MOST_TERMS + TILE_PITCH) * sizeof(real)
    cdef idx most = clamp(call.l2_bytes * 7 // 10 // row_bytes, 48, MOST_TILE_ROWS)
    cdef Cut cut = Cut(min(round_up(even_share(job.rows, most), BLOCK_ROWS), job.rows),
                       ceil_div(job.columns, TILE_COLUMNS))
    cdef Extent extent = Extent(1, job.rows, job.rows if job.rows <= MOST_DIRECT_ROWS else 2, 1, job.columns,
                                6, 4)
    refine_cut(&cut, &extent, team)
    job.block_rows, job.blocks, job.splits = cut.block, ceil_div(job.rows, cut.block), cut.splits
    base.thread_bytes = (MOST_TERMS * PANEL + (job.block_rows + 1) * TILE_PITCH) * sizeof(real)
    add_phase(base, nibble_worker, job.blocks * job.splits, 1)
