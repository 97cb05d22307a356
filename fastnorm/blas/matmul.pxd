# Linear layers and batched products: out = activation(left @ right + bias + residual), and then a program.
#
# NumPy's would do, but its BLAS threads go on spinning and halve the speed of the kernels after it.
# These are the workers; matmul_binder.pxd cuts a product into their tasks.

from fastnorm._native.common.activation cimport IDENTITY, Activation
from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.cutting cimport REMEMBERING, block_and_split, holds_block, split_range
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows, some_rows
from fastnorm._native.common.product cimport CHUNK, MOST_ROWS, PANEL, Product
from fastnorm._native.common.rows cimport fill, real_type, scale_terms
from fastnorm._native.common.spans cimport over_rows
from fastnorm._native.runtime.job cimport Program, Scratch, View, outlined, scratch_of
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vsplat, vzero
from fastnorm.blas.few_rows cimport DOTS, FewRows, gemv_by_dots, gemv_by_lines, gemv_by_panels
from fastnorm.blas.matrix cimport Matrix, is_half, size_of, step_along, store_rows, submatrix
from fastnorm.blas.microkernel cimport Widening, multiply_halves, multiply_plain
from fastnorm.blas.pack cimport Packing, copy_left, pack_piece, pack_right
from fastnorm.blas.paired cimport ScaledRows, multiply_paired, scale_rows, scaled_rows, unscale
from fastnorm.blas.paired_columns cimport BY_COLUMNS
from fastnorm.blas.paired_weights cimport ScaledWeights, scaled_weights

cdef enum:
    # The slab of a product of few rows.
    GEMV_TERMS = 2048
    # This keeps rows of scratch out of each other's cache sets.
    SKEW = 16
    # Outputs that the epilogue takes at a time.
    EPILOGUE_OUTPUTS = 8192
    # With fewer rows, the product waits for the right factor either way.
    FEWEST_PAIRED_ROWS = 24
    # With so many rows, tasks that packed the right factor for themselves would do so three times.
    FEWEST_SHARING_ROWS = 2 * MOST_ROWS + 1

cdef enum:
    LEFT, RIGHT, RESIDUAL, OUT

cdef enum:
    BY_BLOCKS, BY_LINES, BY_DOTS, BY_PAIRS

cdef struct Matmul:
    Scratch space
    const View* views[OUT + 1]
    const real* bias  # may be null
    const Program* program
    const View* program_views
    Activation activation
    bint packed, copies_left
    int packed_type
    bint packs_first  # the team packs the right factor into the shared scratch, for all blocks of rows
    bint sums_in_place  # where a tile allows, its sums go straight to the result
    const real* pair_scales  # null unless the right factor is scaled for the paired product
    int method
    int batch_axes  # the result's other axes, but for its last, are taken together as the rows
    idx rows, columns, depth, slab
    idx row_steps[OUT + 1]  # the right factor's is for k
    idx left_step, column_step  # for k in the left factor, and for a column of the right
    idx block_rows, blocks, splits, pitch
    bint by_rows
    idx left_at, right_at  # where their copies lie in a thread's scratch, after the sums

# A product as a Job of its own. A thread scales a block of rows once for all the panels that it takes next.
cdef struct MatmulJob:
    Matmul matmul
    idx held[REMEMBERING]  # the block in each thread's scratch, or -1

# A task's part of one matrix of the batch.
cdef struct Tile:
    char* corners[OUT + 1]
    idx matrix, top, rows, first, columns
    bint sums_in_place


cdef inline void find_tile(const Matmul* job, idx task, Tile* tile) noexcept nogil:
    cdef const View* out = job.views[OUT]
    cdef idx block = 0, split = 0, stop, place
    cdef int axis, i
    if job.blocks * job.splits > 1:
        block, split = block_and_split(task % (job.blocks * job.splits), job.blocks, job.splits, job.by_rows)
        task //= job.blocks * job.splits
    tile.first, stop = split_range(job.columns, PANEL, split, job.splits)
    tile.matrix, tile.top, tile.columns = task, block * job.block_rows, stop - tile.first
    tile.rows = min(job.block_rows, job.rows - tile.top)
    # The microkernel writes pairs of rows, of whole vectors.
    tile.sums_in_place = job.sums_in_place and tile.rows % 2 == 0 and tile.columns % LANES == 0
    for i in range(OUT + 1):
        tile.corners[i] = job.views[i].data
        if i != RIGHT:
            tile.corners[i] += tile.top * job.row_steps[i] * size_of(job.views[i].type)
    for axis in range(job.batch_axes - 1, -1, -1):
        place, task = task % out.shape[axis], task // out.shape[axis]
        for i in range(OUT + 1):
            tile.corners[i] += (place * step_along(job.views[i], out.rank - 1 - axis)
                                * size_of(job.views[i].type))
    if job.packs_first:
        tile.corners[RIGHT] = job.space.shared


cdef inline void clear_sums(const Matmul* job, const Tile* tile, real* sums) noexcept nogil:
    cdef idx row
    for row in range(tile.rows + (tile.rows == 3)):
        fill(sums + row * job.pitch, tile.columns + (DOTS if job.method == BY_DOTS else 0), vzero())


cdef inline Matrix left_of(const Matmul* job, const Tile* tile) noexcept nogil:
    return Matrix(tile.corners[LEFT], job.views[LEFT].type, job.row_steps[LEFT], job.left_step)


cdef inline Matrix right_of(const Matmul* job, const Tile* tile) noexcept nogil:
    """The right factor must not be packed."""
    cdef Matrix whole = Matrix(tile.corners[RIGHT], job.views[RIGHT].type, job.row_steps[RIGHT],
                               job.column_step)
    return submatrix(whole, 0, tile.first)


cdef inline Matrix left_slab(const Matmul* job, const Tile* tile, real* sums, idx first,
                             idx depth) noexcept nogil:
    """Find the terms from `first` on as reals, in place or in the scratch that follows the sums."""
    cdef Matrix left = submatrix(left_of(job, tile), 0, first)
    if not job.copies_left:
        return left
    copy_left(sums + job.left_at, job.slab + SKEW, left, tile.rows, depth)
    return Matrix(<char*>(sums + job.left_at), real_type(), job.slab + SKEW, 1)


cdef inline outlined sum_few_rows(const Matmul* job, const Tile* tile, real* sums) noexcept nogil:
    cdef FewRows product
    cdef Matrix left
    cdef idx first, depth
    clear_sums(job, tile, sums)
    for first from 0 <= first < job.depth by job.slab:
        depth = min(job.slab, job.depth - first)
        left = left_slab(job, tile, sums, first, depth)
        product = FewRows(<real*>left.data, submatrix(right_of(job, tile), first, 0), sums, tile.rows,
                          tile.columns, depth, left.row_step, left.column_step, job.pitch)
        if job.method == BY_LINES:
            gemv_by_lines(&product)
        else:
            gemv_by_dots(&product)


cdef inline const real* packed_slab(const Matmul* job, const Tile* tile, idx first,
                                    idx column) noexcept nogil:
    cdef idx at = (first * round_up(job.columns, LANES)
                   + (tile.first + column) * min(job.slab, job.depth - first))
    return <real*>(tile.corners[RIGHT] + at * size_of(job.packed_type))


cdef inline ScaledWeights scaled_of(const Matmul* job, const Tile* tile) noexcept nogil:
    return scaled_weights(<real*>tile.corners[RIGHT], job.pair_scales, job.columns, job.depth, job.slab)


cdef inline outlined sum_blocks(const Matmul* job, const Tile* tile, real* sums) noexcept nogil:
    cdef idx starts[MOST_ROWS]
    cdef Product product = Product(NULL, &starts[0], NULL, sums + job.right_at, NULL, tile.rows, 0, 0,
                                   job.pitch, job.slab, False, NULL, NULL)
    # A single row takes these first columns several panels at a time.
    cdef idx wide = tile.columns // PANEL * PANEL if job.packed and tile.rows == 1 else 0
    cdef int type = job.packed_type
    cdef FewRows row = FewRows(NULL, Matrix(NULL, type, PANEL, 1), sums, 1, wide, 0, 0, 1, job.pitch)
    cdef idx first, i, c
    cdef real* result = sums
    if tile.sums_in_place:
        result, product.pitch = <real*>tile.corners[OUT] + tile.first, job.row_steps[OUT]
    for i in range(tile.rows):
        starts[i] = i * (job.slab + SKEW if job.copies_left else job.row_steps[LEFT])
    # Adding to this changes no bit, so it does not matter which columns go which way.
    fill(sums, wide, vsplat(-0.0))
    for first from 0 <= first < job.depth by job.slab:
        product.depth, product.accumulates = min(job.slab, job.depth - first), first > 0
        product.left = <real*>left_slab(job, tile, sums, first, product.depth).data
        if job.pair_scales:
            scale_terms(sums + job.left_at, job.slab + SKEW, product.left, job.slab + SKEW, tile.rows,
                        product.depth, scaled_of(job, tile).balance + first)
        if wide:
            row.left, row.depth = product.left, product.depth
            row.right.data = <char*>packed_slab(job, tile, first, 0)
            gemv_by_panels(&row, <char*>packed_slab(job, tile, first + job.slab, 0)
                           if first + job.slab < job.depth else NULL)
        if job.packed:
            product.right, product.result = packed_slab(job, tile, first, wide), result + wide
            product.columns = round_up(tile.columns - wide, LANES)
            product.next_right = (packed_slab(job, tile, first + job.slab, wide)
                                  if first + job.slab < job.depth else NULL)
            if is_half(type):
                multiply_halves(&product, Widening(type, sums + job.right_at))
            else:
                multiply_plain(&product)
            continue
        for c from 0 <= c < tile.columns by CHUNK:
            pack_right(sums + job.right_at, submatrix(right_of(job, tile), first, c), product.depth,
                       min(CHUNK, tile.columns - c))
            product.result, product.columns = result + c, round_up(min(CHUNK, tile.columns - c), LANES)
            multiply_plain(&product)


cdef inline OutputRows rows_of(const Matmul* job, const Tile* tile, const real* sums, idx column,
                               idx columns) noexcept nogil:
    """Say where some of the tile's columns go, in a result of reals."""
    cdef idx first = tile.first + column
    cdef OutputRows rows = OutputRows(sums + column, NULL, NULL, <elem*>tile.corners[OUT] + first, tile.rows,
                                      columns, job.pitch, job.row_steps[RESIDUAL], job.row_steps[OUT])
    if job.bias:
        rows.bias = job.bias + first
    if job.views[RESIDUAL].data:
        rows.residual = <elem*>tile.corners[RESIDUAL] + first
    return rows


cdef inline void write_pairs(const Matmul* job, const Tile* tile, real* sums, bint is_held) noexcept nogil:
    cdef ScaledWeights right = scaled_of(job, tile)
    cdef idx c
    cdef ScaledRows left = scaled_rows(<real*>tile.corners[LEFT], tile.rows, job.row_steps[LEFT],
                                       ceil_div(job.depth, job.slab), sums + job.left_at)
    cdef OutputRows target
    right.type, right.widened = job.packed_type, sums + job.right_at
    if not is_held:
        scale_rows(&left, &right)
    for c from 0 <= c < tile.columns by PANEL:
        target = rows_of(job, tile, sums, c, min(PANEL, tile.columns - c))
        multiply_paired(&left, &right, tile.first + c, sums + job.block_rows * job.pitch, &target,
                        job.activation)


cdef inline outlined sum_tile(const Matmul* job, const Tile* tile, real* sums) noexcept nogil:
    cdef idx row
    if job.method == BY_BLOCKS:
        sum_blocks(job, tile, sums)
        for row in range(tile.rows if job.pair_scales else 0):
            unscale(sums + row * job.pitch, job.pair_scales + tile.first, tile.columns)
    else:
        sum_few_rows(job, tile, sums)


cdef inline void run_epilogue(const Matmul* job, const Tile* tile, idx start, idx stop) noexcept nogil:
    over_rows(job.program, job.program_views, tile.matrix * job.rows + tile.top + start, stop - start,
              tile.first, tile.columns)


cdef inline outlined write_tile(const Matmul* job, const Tile* tile, real* sums) noexcept nogil:
    cdef idx at_once = 1 + EPILOGUE_OUTPUTS // tile.columns if job.program else tile.rows, start
    cdef OutputRows whole = rows_of(job, tile, sums, 0, tile.columns), rows
    cdef Matrix out = Matrix(tile.corners[OUT], job.views[OUT].type, job.row_steps[OUT], 1)
    if is_half(out.type):
        # The output stage works in place, and its results are then rounded.
        if whole.bias or whole.residual or job.activation.kind != IDENTITY:
            whole.out, whole.out_step = <elem*>sums, job.pitch
            write_output_rows(&whole, job.activation)
        store_rows(submatrix(out, 0, tile.first), sums, job.pitch, tile.rows, tile.columns)
        return
    if tile.sums_in_place:
        whole.sums, whole.pitch = <real*>whole.out, whole.out_step
    for start from 0 <= start < tile.rows by at_once:
        rows = some_rows(&whole, start, min(at_once, tile.rows - start))
        if not tile.sums_in_place or whole.bias or job.activation.kind != IDENTITY:
            write_output_rows(&rows, job.activation)
        run_epilogue(job, tile, start, start + rows.count)


cdef inline outlined packing_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is one chunk of one slab."""
    cdef const Matmul* job = <Matmul*>context
    cdef Matrix right = Matrix(job.views[RIGHT].data, job.views[RIGHT].type, job.row_steps[RIGHT],
                               job.column_step)
    cdef Packing packing = Packing(job.space, right, <real*>job.space.shared, real_type(), job.columns,
                                   job.depth, job.slab)
    cdef idx task, chunks = ceil_div(job.columns, CHUNK)
    for task in range(start, stop):
        pack_piece(&packing, task // chunks * job.slab, task % chunks * CHUNK)


cdef inline outlined matmul_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Matmul* job = <Matmul*>context
    cdef real* sums = <real*>scratch_of(&job.space, thread)
    cdef Tile tile
    cdef idx task
    for task in range(start, stop):
        find_tile(job, task, &tile)
        sum_tile(job, &tile, sums)
        write_tile(job, &tile, sums)


cdef inline outlined paired_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Matmul* job = <Matmul*>context
    cdef idx task
    cdef Tile tile
    for task in range(start, stop):
        find_tile(job, task, &tile)
        write_pairs(job, &tile, <real*>scratch_of(&job.space, thread),
                    holds_block((<MatmulJob*>context).held, thread, task // job.splits))
        if BY_COLUMNS:
            write_tile(job, &tile, <real*>scratch_of(&job.space, thread))
        else:
            run_epilogue(job, &tile, 0, tile.rows)
