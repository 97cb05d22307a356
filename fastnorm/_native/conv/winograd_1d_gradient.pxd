# Transforms the inputs and the result's gradient for winograd_sums.pxd, along one axis.

from fastnorm._native.common.counting cimport ceil_div, odd_lines, round_up
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.conv.winograd_1d_blocks cimport (
    Block, Runs, Sheets, block_at, copy_runs, count_of, cut_sheets, input_pixels, list_terms, list_tiles,
    output_runs, start_sheets, transform_block)
from fastnorm._native.conv.winograd_1d_outputs cimport transform_outputs
from fastnorm._native.conv.winograd_sums cimport (
    GradientSums, add_sums, gradients_of, term_places, tile_places)
from fastnorm._native.runtime.job cimport Call, Job, add_phase, outlined, scratch_of, set_work
from fastnorm._native.simd.vector cimport LANES, idx, real
from fastnorm.executor.signatures.winograd cimport WinogradGradient1dCall, read_winograd_gradient1d_call

cdef enum:
    BLOCK_TILES = 24

cdef struct WinogradGradient1d:
    GradientSums sums
    Sheets sheets  # their result is the gradient
    idx first_block


cdef inline idx tiles_before(const WinogradGradient1d* job, idx blocks) noexcept nogil:
    cdef idx tiles = 0, number
    cdef Block block
    for number in range(job.first_block, job.first_block + blocks):
        block = block_at(&job.sheets, number)
        tiles += count_of(&block.size)
    return tiles


cdef inline void transform_gradients(const WinogradGradient1d* job, const Block* block, idx first_tile,
                                     real* copy) noexcept nogil:
    cdef const Sheets* sheets = &job.sheets
    cdef idx outputs = sheets.stage.out.channels, sheet, panel, width
    cdef Runs runs
    for sheet in range(block.size.sheets):
        runs = output_runs(sheets, block, sheet)
        for panel in range(ceil_div(outputs, PANEL)):
            width = min(PANEL, job.sums.columns - panel * PANEL)
            copy_runs(copy, width, &sheets.stage.out, &runs, panel * PANEL,
                      min(PANEL, outputs - panel * PANEL))
            transform_outputs(&sheets.parts, True, gradients_of(&job.sums, 0, panel) + first_tile * width,
                              job.sums.gradient_plane, block.size.rows, block.size.columns * width, copy)
        first_tile += block.size.rows * block.size.columns


cdef inline outlined transforms_1d_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const WinogradGradient1d* job = <WinogradGradient1d*>context
    cdef real* copy = <real*>scratch_of(&job.sums.space, thread)
    cdef idx first_tile = tiles_before(job, start), task, inputs
    cdef Block block
    if start == 0:
        list_terms(&job.sheets, term_places(&job.sums))
    for task in range(start, stop):
        block = block_at(&job.sheets, job.first_block + task)
        inputs = task * job.sums.positions * job.sums.input_plane
        transform_block(&job.sheets, &block, copy, <real*>job.sums.space.shared + inputs)
        list_tiles(&job.sheets, &block, inputs, tile_places(&job.sums) + first_tile)
        transform_gradients(job, &block, first_tile, copy)
        first_tile += count_of(&block.size)


cdef inline outlined bind_gradient_1d(const Call* call, Job* base) noexcept nogil:
    cdef WinogradGradient1dCall given = read_winograd_gradient1d_call(call)
    cdef WinogradGradient1d* job = <WinogradGradient1d*>base.arguments
    cdef GradientSums* sums = &job.sums
    cdef Sheets* sheets = &job.sheets
    start_sheets(call, &given.conv, &given.parts, base, sheets)
    cut_sheets(sheets, BLOCK_TILES)
    # A share has several times the tiles of a block, so none is empty.
    job.first_block = count_of(&sheets.blocks) * given.share // given.shares
    cdef idx blocks = count_of(&sheets.blocks) * (given.share + 1) // given.shares - job.first_block
    sums.multiply, sums.accumulates = sheets.multiply, given.share != 0
    sums.sums, sums.sums_plane = <real*>given.conv.filters.data, given.conv.filters.steps[0]
    sums.positions, sums.terms = given.parts.points, sheets.depth
    sums.tiles, sums.columns = tiles_before(job, blocks), round_up(sheets.stage.out.channels, LANES)
    sums.input_plane, sums.gradient_plane = sheets.input_plane, odd_lines(sums.tiles * sums.columns)
    sums.inputs_size = blocks * sums.positions * sums.input_plane
    set_work(base, call, sums.tiles * sums.columns * (16.0 + sums.terms))
    base.thread_bytes = sizeof(real) * (LANES + max(
        input_pixels(sheets) * sheets.pixel_pitch,
        (count_of(&sheets.block) * given.parts.tile + LANES) * PANEL))
    add_phase(base, transforms_1d_worker, blocks, 1)
    add_sums(base)
