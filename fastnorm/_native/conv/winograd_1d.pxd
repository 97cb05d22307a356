# Winograd's method along one axis: that of a signal, or down the rows of an image.
#
# A stride makes the window a sum over phases, and a long window is a sum of parts. Those, and the taps along
# the other axes, count as further channels. A task takes a block of tiles through the guard, the input
# transform, one matrix product for each point, and the output transform, all in its own cache.

from libc.string cimport memchr, memcpy

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, odd_lines, round_up
from fastnorm._native.common.cutting cimport Cut, Extent, block_and_split, cut_for_team, split_range
from fastnorm._native.common.image cimport Image
from fastnorm._native.common.lookahead cimport Lookahead, clear_lookahead, expect, spread_over
from fastnorm._native.common.product cimport (
    BLOCK_ROWS, CHUNK, MOST_TERMS, NO_TAPS, PANEL, TAPS_LEFT, Product, steps_of)
from fastnorm._native.conv.output cimport emit, epilogue_on_box, set_work_each
from fastnorm._native.conv.winograd_1d_blocks cimport (
    Block, Runs, Sheets, block_at, clip_run, count_of, cut_sheets, input_pixels, input_runs, list_terms,
    list_tiles, output_runs, start_sheets, transform_block)
from fastnorm._native.conv.winograd_1d_guard cimport flag_block, guard_size
from fastnorm._native.conv.winograd_1d_outputs cimport transform_outputs
from fastnorm._native.conv.winograd_tiles cimport count_alike
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined, scratch_of
from fastnorm._native.simd.vector cimport LANES, idx, real, vload, vstore, vzero
from fastnorm.blas.sgemm cimport Sgemm, multiply_with_blas
from fastnorm.executor.signatures.winograd cimport GuardedCall, Winograd1dCall, read_winograd1d_call

cdef enum:
    MOST_TILES = 96
    MOST_SCRATCH = 6 << 20

cdef struct Winograd1d:
    Scratch space
    Sheets sheets
    const real* filters  # [chunk][point][panel][term][output]
    const real* gains
    const real* box_gains
    char* uneven
    char* any_uneven
    Sgemm sgemm  # null unless BLAS multiplies
    idx splits, l2_bytes
    bint by_rows
    # The products are [point][tile][output]. The staging area holds what one step at a time needs.
    idx product_plane, staging_size

cdef struct Workspace:
    real* staging
    real* inputs
    real* products
    idx* terms
    idx* tiles
    char* flags


cdef inline Workspace workspace_at(const Winograd1d* job, real* start) noexcept nogil:
    cdef Workspace work
    work.staging, work.inputs = start, start + job.staging_size
    work.products = work.inputs + job.sheets.parts.points * job.sheets.input_plane
    work.terms = <idx*>(work.products + job.sheets.parts.points * job.product_plane)
    work.tiles = work.terms + job.sheets.depth
    work.flags = <char*>(work.tiles + count_of(&job.sheets.block))
    return work


cdef inline outlined multiply_gathered(const Winograd1d* job, Product product, real* dense) noexcept nogil:
    """BLAS needs its left factor as a plain matrix."""
    cdef idx channels = job.sheets.x.channels, row, term, c
    for row in range(product.rows):
        for term from 0 <= term < product.depth by channels:
            for c from 0 <= c < channels by LANES:
                vstore(dense + row * product.depth + term + c,
                       vload(product.left + product.starts[row] + product.taps[term] + c))
    product.left = dense
    multiply_with_blas(&product, job.sgemm, product.depth)


cdef inline void multiply_points(const Winograd1d* job, const Workspace* work, Product* product,
                                 idx first) noexcept nogil:
    cdef const Sheets* sheets = &job.sheets
    cdef idx last = sheets.parts.points - 1, point
    product.right = job.filters + first * (last * sheets.depth + sheets.last_depth)
    for point in range(last + 1):
        product.depth = sheets.depth if point < last else sheets.last_depth
        product.depth_block = even_share(product.depth, MOST_TERMS)
        product.left = work.inputs + point * sheets.input_plane
        product.result = work.products + point * job.product_plane
        if job.sgemm:
            multiply_gathered(job, product[0], work.staging)
        else:
            sheets.multiply(product, NO_TAPS if product.depth == sheets.x.channels else TAPS_LEFT)
        product.right += product.depth * product.columns


cdef inline bint is_flagged(const Sheets* job, const Block* block, const char* flags, idx at) noexcept nogil:
    cdef idx columns = block.size.columns
    return flags[at // columns * job.parts.tile * columns + at % columns]


cdef inline idx keep_even_tiles(const Sheets* job, const Block* block, const Workspace* work) noexcept nogil:
    """Strikes the uneven tiles off the list for the products, and returns how many are left."""
    cdef idx even = 0, tile
    for tile in range(count_of(&block.size)):
        work.tiles[even] = work.tiles[tile]
        even += not is_flagged(job, block, work.flags, tile)
    return even


cdef inline outlined spread_products(const Winograd1d* job, const Block* block, const Workspace* work,
                                     idx even, idx pitch) noexcept nogil:
    """Moves the even tiles' products to their own places, and gives the others zeros."""
    cdef idx tile = count_of(&block.size), point, c
    cdef real* products
    cdef bint is_even
    while tile > even:
        tile -= 1
        is_even = not is_flagged(&job.sheets, block, work.flags, tile)
        even -= is_even
        for point in range(job.sheets.parts.points):
            products = work.products + point * job.product_plane
            for c from 0 <= c < pitch by LANES:
                vstore(products + tile * pitch + c,
                       vload(products + even * pitch + c) if is_even else vzero())


cdef inline outlined write_runs(const Sheets* job, const Runs* runs, const real* sums, idx pitch, idx channel,
                                idx channels, const char* skipped) noexcept nogil:
    """Leaves out the pixels that have a flag in `skipped`, if that is given."""
    cdef idx run, y, x, start, stop, at, count
    for run in range(runs.count):
        y, x, start, stop = clip_run(runs, run, &job.stage.out)
        while start < stop:
            at = run * runs.length + start
            count = count_alike(skipped + at, stop - start) if skipped else stop - start
            if not (skipped and skipped[at]):
                emit(&job.stage, sums + at * pitch, pitch, runs.n, channel, channels, y, x + start, count, 1)
                if job.stage.program:
                    epilogue_on_box(&job.stage, runs.n, channel, channels, y, 1, x + start, count)
            start += count


cdef inline outlined report_flags(const Winograd1d* job, const Block* block,
                                  const char* flags) noexcept nogil:
    cdef const Image* out = &job.sheets.stage.out
    cdef idx sheet, run, y, x, _start, stop
    cdef Runs runs
    for sheet in range(block.size.sheets):
        runs = output_runs(&job.sheets, block, sheet)
        for run in range(runs.count):
            y, x, _start, stop = clip_run(&runs, run, out)
            if stop:
                memcpy(job.uneven + (runs.n * out.height + y) * out.width + x, flags, stop)
                if memchr(flags, True, stop):
                    job.any_uneven[0] = True
            flags += runs.length


cdef inline void expect_runs(Lookahead* ahead, const Image* image, Runs runs, idx channel,
                             idx channels) noexcept nogil:
    if image.data != NULL and runs.n >= 0 and (runs.count == 1 or runs.down):
        expect(ahead, image, runs.n, channel, channels, runs.y, runs.count, runs.x, runs.length)


cdef inline outlined expect_around(const Winograd1d* job, Lookahead* ahead, idx number, idx first,
                                   idx stop) noexcept nogil:
    """Looks ahead to this block's outputs and to the next block's inputs."""
    cdef const Sheets* sheets = &job.sheets
    cdef Block block = block_at(sheets, number)
    clear_lookahead(ahead, job.l2_bytes)
    expect_runs(ahead, &sheets.stage.out, output_runs(sheets, &block, 0), first, stop - first)
    if sheets.stage.residual.data != sheets.stage.out.data:
        expect_runs(ahead, &sheets.stage.residual, output_runs(sheets, &block, 0), first, stop - first)
    if number + 1 < count_of(&sheets.blocks):
        block = block_at(sheets, number + 1)
        expect_runs(ahead, &sheets.x, input_runs(sheets, &block, 0, sheets.stack.window.size - 1), 0,
                    sheets.x.channels)


cdef inline outlined convolve_tiles(const Winograd1d* job, const Workspace* work, idx number,
                                    idx split) noexcept nogil:
    cdef const Sheets* sheets = &job.sheets
    cdef Block block = block_at(sheets, number)
    cdef idx tile = sheets.parts.tile, each = block.size.rows * block.size.columns
    cdef idx tiles = block.size.sheets * each, first, stop, channels, sheet
    cdef Lookahead ahead
    cdef Runs runs
    flag_block(sheets, &block, job.gains, job.box_gains, work.staging, work.flags)
    if split == 0:
        report_flags(job, &block, work.flags)
    if not memchr(work.flags, False, tiles * tile):
        return
    cdef bint skips = memchr(work.flags, True, tiles * tile) != NULL
    transform_block(sheets, &block, work.staging, work.inputs)
    list_tiles(sheets, &block, 0, work.tiles)
    cdef idx even = keep_even_tiles(sheets, &block, work) if skips else tiles
    cdef Product product = Product(NULL, work.tiles, work.terms, NULL, NULL, even, sheets.depth, 0, 0,
                                   even_share(sheets.depth, MOST_TERMS), False, NULL, NULL)
    first, stop = split_range(sheets.stage.out.channels, CHUNK, split, job.splits)
    expect_around(job, &ahead, number, first, stop)
    spread_over(&ahead, (sheets.parts.points - 1) * steps_of(&product, stop - first))
    product.lookahead = &ahead if ahead.lines else NULL
    while first < stop:
        channels = min(CHUNK, stop - first)
        product.columns = product.pitch = round_up(channels, LANES)
        multiply_points(job, work, &product, first)
        spread_products(job, &block, work, even, product.pitch)
        for sheet in range(block.size.sheets):
            transform_outputs(&sheets.parts, False, work.products + sheet * each * product.pitch,
                              job.product_plane, block.size.rows, block.size.columns * product.pitch,
                              work.staging)
            runs = output_runs(sheets, &block, sheet)
            write_runs(sheets, &runs, work.staging, product.pitch, first, channels,
                       work.flags + sheet * each * tile if skips else NULL)
        first += CHUNK


cdef inline outlined winograd_1d_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd1d* job = <Winograd1d*>context
    cdef Workspace work = workspace_at(job, <real*>scratch_of(&job.space, thread))
    cdef idx blocks = count_of(&job.sheets.blocks), task, block, split
    list_terms(&job.sheets, work.terms)
    for task in range(start, stop):
        block, split = block_and_split(task, blocks, job.splits, job.by_rows)
        convolve_tiles(job, &work, block, split)


cdef inline outlined cut_tasks(Winograd1d* job, int team) noexcept nogil:
    cdef Sheets* sheets = &job.sheets
    cdef idx outputs = sheets.stage.out.channels, point_bytes = sheets.parts.points * sizeof(real)
    cdef idx read = sheets.depth // sheets.across.size * sheets.across.stride
    cdef idx tile_bytes = point_bytes * (read + min(outputs, CHUNK))
    # A block is small if the filters stay in the cache beside it. Otherwise it has to repay fetching them.
    cdef idx fewest = 24 if point_bytes * sheets.depth * outputs <= job.l2_bytes // 2 else 48
    cdef idx most = clamp(job.l2_bytes // 8 // tile_bytes // BLOCK_ROWS * BLOCK_ROWS, fewest, MOST_TILES)
    cdef Cut cut = Cut(clamp(MOST_SCRATCH // tile_bytes, 1, most), 1)
    # The outputs are split by whole chunks, so each counts as one panel.
    cdef Extent extent = Extent(1, count_of(&sheets.whole), 2, 1, ceil_div(outputs, CHUNK) * PANEL, 12,
                                0.25 * PANEL)
    job.by_rows = cut_for_team(&cut, &extent, team, sheets.parts.tile * (read + outputs) * sizeof(real),
                               point_bytes * sheets.depth)
    cut_sheets(sheets, cut.block)
    job.splits = cut.splits


cdef inline outlined bind_winograd_1d(const Call* call, Job* base) noexcept nogil:
    cdef Winograd1dCall whole = read_winograd1d_call(call)
    cdef GuardedCall given = whole.guarded
    cdef Winograd1d* job = <Winograd1d*>base.arguments
    cdef Sheets* sheets = &job.sheets
    start_sheets(call, &given.conv, &whole.parts, base, sheets)
    job.filters, job.sgemm = <const real*>given.conv.filters.data, <Sgemm>given.sgemm
    job.gains = <const real*>given.gains.data
    job.box_gains, job.l2_bytes = job.gains + given.gains.steps[0], call.l2_bytes
    job.uneven, job.any_uneven = given.uneven.data, given.any_uneven.data
    cdef int team = set_work_each(base, call, &sheets.stage, 3 + sheets.depth / 8.0)
    # BLAS may round differently for another block size, and the bits must not follow the threads.
    cut_tasks(job, 2 if job.sgemm else team)
    cdef idx tiles = count_of(&sheets.block), columns = min(CHUNK, round_up(sheets.stage.out.channels, LANES))
    job.product_plane = odd_lines((tiles + 1) * columns)
    job.staging_size = round_up(LANES + max(
        guard_size(sheets), input_pixels(sheets) * sheets.pixel_pitch,
        (tiles * sheets.parts.tile + LANES) * columns, tiles * sheets.depth if job.sgemm else 0), 16)
    cdef idx reals = job.staging_size + sheets.parts.points * (sheets.input_plane + job.product_plane)
    base.thread_bytes = (reals * sizeof(real) + (sheets.depth + tiles) * sizeof(idx)
                         + tiles * sheets.parts.tile)
    add_phase(base, winograd_1d_worker, count_of(&sheets.blocks) * job.splits, 1)
