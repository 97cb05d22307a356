# A linear layer with weights of 4 or 8 bits. A task sums a tile in scratch, and writes it out.

from libc.string cimport memset

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport Cut, Extent, block_and_split, cut_for_team, split_range
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.common.product cimport BLOCK_ROWS, MOST_TERMS, PANEL, Multiply
from fastnorm._native.common.spans cimport over_rows
from fastnorm._native.simd.integer cimport HAS_BYTE_DOT
from fastnorm._native.simd.vector cimport elem, idx, real
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Program, Scratch, View, add_phase, outlined, scratch_of, set_work)
from fastnorm.blas.nibbles.by_floats cimport FloatRows, sum_by_panels, sum_in_registers
from fastnorm.blas.nibbles.by_integers cimport (
    PANEL_GROUP_WORDS, SLAB_GROUPS, SLAB_WORDS, RoundedRows, round_row, rounded_words, sum_rounded_rows)
from fastnorm.blas.nibbles.byte_rows cimport (
    BYTE_PANEL_WORDS, BYTE_ROW_WORDS, byte_words, round_to_byte_row, sum_byte_rows)
from fastnorm.blas.nibbles.weights cimport (
    MOST_DIRECT_ROWS, MOST_TILE_ROWS, STRIP, TILE_COLUMNS, TILE_PITCH, Weights)
from fastnorm.executor.signatures.integers cimport NibbleLayerCall, read_nibble_layer_call

cdef struct NibbleLayer:
    Scratch space  # the rounded rows are shared; a thread has a panel and then its sums
    NibbleLayerCall call
    const Program* program
    const View* program_views
    Weights weights
    idx rows, columns, block_rows, blocks, splits, panel_words
    bint by_rows
    idx row_words  # of a rounded row, in one slab


cdef inline bint has_byte_rows(const NibbleLayer* job) noexcept nogil:
    return HAS_BYTE_DOT and job.call.row_bits == 8


cdef inline outlined rounding_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const NibbleLayer* job = <NibbleLayer*>context
    cdef const real* x
    cdef real* to
    cdef idx row
    for row in range(start, stop):
        x = <real*>job.call.x.data + row * job.call.x.steps[0]
        to = <real*>job.space.shared + row * job.row_words
        if has_byte_rows(job):
            round_to_byte_row(&job.weights, to, job.rows * job.row_words, x)
        else:
            round_row(&job.weights, to, job.rows * job.row_words, x)


cdef inline void sum_rounded(const NibbleLayer* job, idx top, idx rows, idx column, idx columns, real* sums,
                             real* panel) noexcept nogil:
    cdef RoundedRows left = RoundedRows(<real*>job.space.shared + top * job.row_words, rows,
                                        job.rows * job.row_words)
    cdef idx row
    for row in range(rows):
        memset(sums + row * TILE_PITCH, 0, round_up(columns, STRIP) * sizeof(real))
    if has_byte_rows(job):
        sum_byte_rows(&job.weights, &left, column, columns, sums, panel)
    else:
        sum_rounded_rows(&job.weights, &left, column, columns, sums, panel)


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
    cdef real* sums = panel + job.panel_words
    cdef idx step = job.call.x.steps[0], task, block, split, top, rows, column, end
    cdef FloatRows floats
    for task in range(start, stop):
        block, split = block_and_split(task, job.blocks, job.splits, job.by_rows)
        top = block * job.block_rows
        rows = min(job.block_rows, job.rows - top)
        column, end = split_range(job.columns, PANEL, split, job.splits)
        floats = FloatRows(<real*>job.call.x.data + top * step, rows, step, <Multiply>job.call.multiply)
        if job.call.row_bits < 32:
            sum_rounded(job, top, rows, column, end - column, sums, panel)
        elif job.rows <= MOST_DIRECT_ROWS and job.weights.depth % 8 == 0:
            sum_in_registers(&job.weights, &floats, column, end - column, sums, panel)
        else:
            sum_by_panels(&job.weights, &floats, column, end - column, sums, panel)
        write_nibble_tile(job, sums, top, rows, column, end - column)


cdef inline outlined bind_nibble_layer(const Call* call, Job* base) noexcept nogil:
    cdef NibbleLayer* job = <NibbleLayer*>base.arguments
    job.call, job.program, job.program_views = read_nibble_layer_call(call), call.program, call.program_views
    cdef const NibbleLayerCall* given = &job.call
    cdef idx depth = given.x.shape[1]
    job.rows, job.columns = given.x.shape[0], given.out.shape[1]
    job.weights = Weights(<real*>given.codes.data, given.scales.data, given.zeros.data, given.scales.type,
                          given.bits, given.block_shift, depth, given.scales.shape[1], given.codes.shape[1])
    cdef double each = 1 + depth * given.row_bits / 512.0
    each += call.program.cost if call.program else 0
    cdef int team = set_work(base, call, job.columns * (job.rows * each + depth / 4.0))
    # A slab of a tile's rows stays in the second cache, and so do its sums.
    cdef idx row_bytes = (MOST_TERMS + TILE_PITCH) * sizeof(real)
    cdef idx most = clamp(call.l2_bytes * 7 // 10 // row_bytes, 48, MOST_TILE_ROWS)
    cdef Cut cut = Cut(min(round_up(even_share(job.rows, most), BLOCK_ROWS), job.rows),
                       ceil_div(job.columns, TILE_COLUMNS))
    cdef Extent extent = Extent(1, job.rows, job.rows if job.rows <= MOST_DIRECT_ROWS else 2, 1, job.columns,
                                6, 4)
    # Each block of rows widens the weights again, so they count as floats.
    job.by_rows = cut_for_team(&cut, &extent, team, (depth + job.columns) * sizeof(real),
                               depth * sizeof(real))
    job.block_rows, job.blocks, job.splits = cut.block, ceil_div(job.rows, cut.block), cut.splits
    job.panel_words = MOST_TERMS * PANEL
    if has_byte_rows(job):
        job.panel_words, job.row_words = BYTE_PANEL_WORDS, BYTE_ROW_WORDS
        base.shared_bytes = byte_words(job.rows, depth) * sizeof(real)
    elif given.row_bits < 32:
        job.panel_words, job.row_words = SLAB_GROUPS * PANEL_GROUP_WORDS, SLAB_WORDS
        base.shared_bytes = rounded_words(job.rows, depth) * sizeof(real)
    base.thread_bytes = (job.panel_words + (job.block_rows + 1) * TILE_PITCH) * sizeof(real)
    if given.row_bits < 32:
        base.flushes = True
        add_phase(base, rounding_worker, job.rows, ceil_div(GRAIN, depth))
    add_phase(base, nibble_worker, job.blocks * job.splits, 1)
