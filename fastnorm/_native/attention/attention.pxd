# softmax(program(queries @ keys * scale)) @ values. A task takes a block of queries through all three,
# so that its scores never leave the cache.

from libc.math cimport INFINITY
from libc.string cimport memchr

from fastnorm._native.attention.masks cimport (
    Mask, Shown, largest_packed, largest_size, shown_by_row, shown_to_block, weighty_keys)
from fastnorm._native.attention.scores cimport adjust_scores, exponentiate, scale_scores
from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport CHUNK, MOST_ROWS, NO_TAPS, PANEL, Product
from fastnorm._native.common.quantized cimport Quantizer, block_of_terms, column_words, row_words
from fastnorm._native.common.rows cimport fill
from fastnorm._native.elementwise.lines cimport largest_of
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vec, vfma, vload_some, vsplat, vstore, vsum, vzero)
from fastnorm._native.runtime.job cimport BOOL, Program, Scratch, View, outlined, scratch_of
from fastnorm.blas.matmul cimport (
    LEFT, RIGHT, Matmul, Tile, find_tile, packed_slab, right_of, sum_tile, write_tile)
from fastnorm.blas.matrix cimport Matrix, step_along, submatrix
from fastnorm.blas.microkernel cimport multiply_plain
from fastnorm.blas.pack cimport Packing, pack_chunk, pack_right
from fastnorm.blas.survey cimport has_uneven_terms

cdef struct Attention:
    Scratch space
    Matmul scoring, mixing  # queries @ keys, and weights @ values
    View scores, no_residual  # neither has data
    const Program* program
    const View* program_views
    real scale
    bint is_causal, clears_nans
    bint skips  # last keys that weigh nothing are looked for
    Mask mask
    const Quantizer* quantizer  # null unless the products are of integers
    idx key_words, matrix_words  # of a matrix's keys, and with its values, in the shared scratch
    idx shown_at  # the bytes there before a Shown for each of the mask's own rows
    idx uneven_at  # the bytes before a flag for each quantized chunk, which is set if it is too uneven
    idx mixing_at  # in a thread's scratch

# How many of the first keys a block of queries needs.
cdef struct Reach:
    idx visible  # all, unless attention is causal
    idx scored, weighty
    real floor  # keys without a score weigh nothing if every row has a score above this


cdef inline idx chunks_of(const Attention* job) noexcept nogil:
    return ceil_div(job.scoring.columns, CHUNK) + ceil_div(job.mixing.columns, CHUNK)


cdef inline bint has_own_keys(const Attention* job, int axis) noexcept nogil:
    """Say whether the keys or the values differ along this axis of the batch."""
    cdef int from_last = job.scores.rank - 1 - axis
    return (step_along(job.scoring.views[<int>RIGHT], from_last) != 0
            or step_along(job.mixing.views[<int>RIGHT], from_last) != 0)


cdef inline idx part_of(const Attention* job, idx matrix) noexcept nogil:
    """Matrices with the same keys and values share one packed part."""
    cdef idx part = 0, count = 1, length
    cdef int axis
    for axis in range(job.scoring.batch_axes - 1, -1, -1):
        length = job.scores.shape[axis]
        if has_own_keys(job, axis):
            part, count = part + matrix % length * count, count * length
        matrix //= length
    return part


cdef inline idx first_matrix_of(const Attention* job, idx part) noexcept nogil:
    cdef idx matrix = 0, count = 1, length
    cdef int axis
    for axis in range(job.scoring.batch_axes - 1, -1, -1):
        length = job.scores.shape[axis]
        if has_own_keys(job, axis):
            matrix, part = matrix + part % length * count, part // length
        count *= length
    return matrix


cdef inline real* shared_part(const Attention* job, idx matrix) noexcept nogil:
    return <real*>job.space.shared + part_of(job, matrix) * job.matrix_words


cdef inline outlined packing_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    """A task is a chunk of the columns of one part's keys, or of its values."""
    cdef const Attention* job = <Attention*>context
    cdef real* floats = <real*>scratch_of(&job.space, thread)
    cdef const Matmul* product
    cdef idx task, matrix, column, columns
    cdef real* to
    cdef Packing packing
    cdef Tile tile
    for task in range(start, stop):
        product, column = &job.scoring, task % chunks_of(job) * CHUNK
        matrix = first_matrix_of(job, task // chunks_of(job))
        to = shared_part(job, matrix)
        if column >= product.columns:
            product, column, to = &job.mixing, column - round_up(product.columns, CHUNK), to + job.key_words
        find_tile(product, matrix * product.blocks, &tile)
        if job.quantizer:
            columns = min(CHUNK, product.columns - column)
            pack_right(floats, submatrix(right_of(product, &tile), 0, column), product.depth, columns)
            job.space.shared[job.uneven_at + task] = has_uneven_terms(floats, columns, product.depth)
            job.quantizer.panels(to + column * column_words(product.depth), floats, columns, 1, product.depth)
            continue
        packing.source, packing.packed, packing.slab = right_of(product, &tile), to, product.slab
        packing.columns, packing.depth = product.columns, product.depth
        pack_chunk(&packing, column)


cdef inline outlined multiply(const Attention* job, const Matmul* matmul, Tile* tile, real* sums,
                              real* quantized, idx pitch, idx right_at) noexcept nogil:
    """A right factor that was packed is at `right_at`. With integers, the rows go to `quantized`."""
    if matmul.packed or job.quantizer:
        tile.corners[<int>RIGHT] = <char*>(shared_part(job, tile.matrix) + right_at)
    if not job.quantizer:
        sum_tile(matmul, tile, sums)
        return
    cdef idx starts[MOST_ROWS]
    cdef idx row
    cdef Product product = Product(
        quantized, &starts[0], NULL, <real*>tile.corners[<int>RIGHT], sums, tile.rows, matmul.depth,
        round_up(tile.columns, LANES), matmul.pitch, 0, False, NULL, NULL)
    for row in range(tile.rows):
        starts[row] = row * pitch
    job.quantizer.rows(quantized, pitch, <real*>tile.corners[<int>LEFT], matmul.row_steps[<int>LEFT],
                       tile.rows, matmul.depth, block_of_terms(matmul.depth), NULL)
    job.quantizer.multiply(&product, NO_TAPS)


cdef inline idx query_words(const Attention* job) noexcept nogil:
    return row_words(job.scoring.depth, block_of_terms(job.scoring.depth))


cdef inline double largest_right(const Attention* job, const Matmul* product, const Tile* tile, idx right_at,
                                 idx term, idx column) noexcept nogil:
    """Bound the sizes of the keys or values, from this term and column on."""
    if product.packed:
        return largest_packed(product, shared_part(job, tile.matrix) + right_at, term, column)
    cdef Matrix rest = submatrix(right_of(product, tile), term, column)
    return largest_size(<real*>rest.data, product.depth - term, rest.row_step, product.columns - column,
                        rest.column_step)


cdef inline outlined mask_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Attention* job = <Attention*>context
    cdef idx row
    for row in range(start, stop):
        (<Shown*>(job.space.shared + job.shown_at))[row] = shown_by_row(&job.mask, row)


cdef inline outlined find_reach(const Attention* job, const Tile* tile, Reach* reach) noexcept nogil:
    """A mask that is added hides only scores that are finite, and small beside it."""
    cdef const Matmul* product = &job.scoring
    cdef Shown shown = shown_to_block(job.mask.view, <Shown*>(job.space.shared + job.shown_at),
                                      tile.matrix * product.rows + tile.top, tile.rows)
    cdef double bound
    if shown.keys < tile.columns and job.mask.view.type != BOOL:
        bound = product.depth * largest_right(job, product, tile, 0, 0, shown.keys) * largest_size(
            <real*>tile.corners[<int>LEFT], tile.rows, product.row_steps[<int>LEFT], product.depth,
            product.left_step)
        if not (bound < 1e30 and 4 * job.mask.gain * bound < -shown.highest):
            return
    reach.scored, reach.floor = shown.keys, shown.highest / 2


cdef inline idx keys_seen(const Attention* job, const Tile* tile, idx row) noexcept nogil:
    return min(tile.top + row + 1, tile.columns) if job.is_causal else tile.columns


cdef inline outlined weigh(const Attention* job, const Tile* tile, real* scores, real* shares,
                           Reach* reach) noexcept nogil:
    """Take the softmax but for its division. The results are fewer than the weights, so they take `shares`.

    It finds no key weighty if a row needs the scores that were left out.
    """
    cdef real largest = largest_of(scores, keys_seen(job, tile, 0)), next_largest = 0
    cdef idx row, count
    for row in range(tile.rows):
        if tile.columns < reach.visible and not largest > reach.floor:
            reach.weighty = 0
            return
        # The search runs a row ahead, so that nothing waits for it.
        if row + 1 < tile.rows:
            next_largest = largest_of(scores + job.scoring.pitch, keys_seen(job, tile, row + 1))
        count = weighty_keys(scores, tile.columns, largest) if job.skips else keys_seen(job, tile, row)
        shares[row], reach.weighty = 1 / exponentiate(scores, count, largest), max(count, reach.weighty)
        if count < tile.columns:
            # The weights end in a whole vector, whose further lanes are zero already.
            fill(scores + round_up(count, LANES), tile.columns - round_up(count, LANES), vzero())
        if job.clears_nans and shares[row] != shares[row]:
            fill(scores, tile.columns, vzero())
            shares[row] = 0
        scores, largest = scores + job.scoring.pitch, next_largest


cdef inline vec scale_row(real* row, idx length, real factor) noexcept nogil:
    """Return zeros if the row is finite."""
    cdef vec value, faults = vzero()
    cdef idx at
    for at from 0 <= at < length by LANES:
        value = vload_some(row + at, length - at)
        faults = faults + (value - value)
        # Keys that weigh nothing could change the sign of a zero.
        vstore(row + at, vfma(value, vsplat(factor), vzero()))
    return faults


cdef inline outlined mix_first(const Attention* job, Tile* tile, real* sums, idx keys) noexcept nogil:
    """Sum over the first keys only, in the same slabs as for all keys."""
    cdef Matmul matmul = job.mixing
    if not matmul.packed:
        matmul.depth = keys
        sum_tile(&matmul, tile, sums)
        return
    cdef idx starts[MOST_ROWS]
    cdef Product product = Product(NULL, &starts[0], NULL, NULL, NULL, tile.rows, 0, 0, matmul.pitch,
                                   matmul.slab, False, NULL, NULL)
    cdef idx row, first, column
    tile.corners[<int>RIGHT] = <char*>(shared_part(job, tile.matrix) + job.key_words)
    for row in range(tile.rows):
        starts[row] = row * job.scoring.pitch
    for first from 0 <= first < keys by matmul.slab:
        product.left, product.accumulates = <real*>tile.corners[<int>LEFT] + first, first > 0
        product.depth = min(matmul.slab, keys - first)
        for column from 0 <= column < tile.columns by PANEL:
            product.right, product.result = packed_slab(&matmul, tile, first, column), sums + column
            product.columns = round_up(min(PANEL, tile.columns - column), LANES)
            multiply_plain(&product)


cdef inline void clear_unscored(const Attention* job, real* weights, idx rows, Reach* reach) noexcept nogil:
    cdef idx length = reach.visible, row
    for row in range(rows if reach.scored < length else 0):
        fill(weights + row * job.scoring.pitch + reach.scored, length - reach.scored, vzero())
    reach.scored = reach.weighty = length


cdef inline outlined mix(const Attention* job, Tile* tile, real* weights, real* sums, real* shares,
                         Reach* reach) noexcept nogil:
    """A row that overflows is summed again, with its weights divided first."""
    cdef idx pitch = job.mixing.pitch, row
    cdef vec faults
    cdef int attempt
    tile.corners[<int>LEFT] = <char*>weights
    # A value that is not finite spoils the sum even if it weighs nothing.
    if reach.weighty < reach.visible and (job.quantizer or largest_right(
            job, &job.mixing, tile, job.key_words, reach.weighty, 0) == INFINITY):
        clear_unscored(job, weights, tile.rows, reach)
    for attempt in range(2):
        if reach.weighty < job.mixing.depth:
            mix_first(job, tile, sums, reach.weighty)
        else:
            multiply(job, &job.mixing, tile, sums, weights, job.scoring.pitch, job.key_words)
        faults = vzero()
        for row in range(tile.rows):
            faults = faults + scale_row(sums + row * pitch, tile.columns, shares[row])
        # Quantizing has overwritten the weights.
        if attempt or job.quantizer or vsum(faults) == 0:
            return
        clear_unscored(job, weights, tile.rows, reach)
        for row in range(tile.rows):
            if vsum(scale_row(sums + row * pitch, tile.columns, 1)) != 0:
                scale_row(weights + row * job.scoring.pitch, reach.visible, shares[row])
                shares[row] = 1


cdef inline bint needs_floats(const Attention* job, idx matrix) noexcept nogil:
    """Say whether a matrix's keys or values are too uneven for the integers that the Job would use."""
    return job.quantizer != NULL and memchr(
        job.space.shared + job.uneven_at + part_of(job, matrix) * chunks_of(job), 1, chunks_of(job)) != NULL


cdef inline outlined attention_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Attention* job = <Attention*>context
    cdef Attention in_floats
    cdef real* scores = <real*>scratch_of(&job.space, thread)
    cdef real* sums = scores + job.mixing_at
    cdef real shares[MOST_ROWS]
    cdef idx task, visible
    cdef Tile tile
    cdef Reach reach
    for task in range(start, stop):
        job = <Attention*>context
        find_tile(&job.scoring, task, &tile)
        if needs_floats(job, tile.matrix):
            in_floats = job[0]
            in_floats.quantizer, job = NULL, &in_floats
        visible = min(tile.top + tile.rows, tile.columns) if job.is_causal else tile.columns
        reach = Reach(visible, visible, 0, 0)
        if job.mask.view:
            find_reach(job, &tile, &reach)
        while not reach.weighty:
            # Packed keys are read in whole panels.
            tile.columns = min(round_up(reach.scored, PANEL), job.scoring.columns)
            multiply(job, &job.scoring, &tile, scores, scores + job.mixing_at, query_words(job), 0)
            tile.columns = reach.scored
            if job.scale != 1:
                scale_scores(scores, job.scoring.pitch, tile.rows, tile.columns, job.scale)
            if job.program:
                adjust_scores(job.program, job.program_views, scores, job.scoring.pitch,
                              tile.matrix * job.scoring.rows + tile.top, tile.rows, 0, tile.columns)
            weigh(job, &tile, scores, shares, &reach)
            if not reach.weighty:
                reach.scored = visible
        find_tile(&job.mixing, task, &tile)
        mix(job, &tile, scores, sums, shares, &reach)
        write_tile(&job.mixing, &tile, sums)
