# softmax(program(queries @ keys)) @ values. A task takes a block of queries through all three, so that its
# scores never leave the cache.

from libc.math cimport INFINITY
from libc.string cimport memchr, memcpy

from fastnorm._native.common.activation cimport ABREAST, exp_negative, exps_negative
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.quantized cimport Quantizer, block_of_terms, column_words, row_words
from fastnorm._native.common.product cimport BLOCK_ROWS, CHUNK, NO_TAPS, PANEL, Product
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.spans cimport over_span
from fastnorm._native.elementwise.lines cimport largest_of
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vec, vfma, vkeep, vload, vload_some, vsplat, vstore, vsum, vzero)
from fastnorm._native.runtime.job cimport (
    BOOL, GRAIN, MOST_AXES, MOST_VIEWS, Call, Job, Program, Scratch, View, add_phase, outlined, scratch_of,
    set_work)
from fastnorm._native.attention.masks cimport (
    Hiding, Shown, largest_packed, largest_size, own_rows, shown_by_row, shown_to_block, weighty_keys)
from fastnorm.blas.matmul cimport (
    BIAS, BY_BLOCKS, LEFT, MOST_ROWS, OUT, RIGHT, SKEW, Matmul, Tile, choose_method, find_tile, gather_rows,
    lay_out_scratch, packed_slab, step_along, sum_tile, write_tile)
from fastnorm.blas.microkernel cimport multiply_plain
from fastnorm.blas.pack cimport Packing, pack_chunk, pack_right
from fastnorm.blas.survey cimport has_uneven_terms

cdef enum:
    QUERIES, KEYS, VALUES, RESULT

cdef enum:
    # Queries and keys. With fewer, narrowing costs what it saves.
    FEWEST_QUANTIZED = 96
    # Queries in a block. With fewer, checking the keys that are left out costs what it saves.
    FEWEST_SKIPPING = 12

cdef struct Attention:
    Scratch space
    Matmul scoring, mixing
    View scoring_views[BIAS + 1]
    View mixing_views[BIAS + 1]
    const Program* program
    const View* program_views
    bint clears_nans, skips
    Hiding hiding
    const Quantizer* narrowing  # if the products are of integers
    idx key_words, matrix_words  # of a matrix's keys, and with its values, in the shared scratch
    idx shown_at  # the bytes there before a Shown for each of the mask's own rows
    idx uneven_at  # and before a flag for each chunk that is narrowed, which is set if it should not be
    idx mixing_at  # in a thread's scratch

# How many of the first keys a block of queries needs.
cdef struct Reach:
    idx scored, weighty
    real floor  # those without a score weigh nothing if every row has a score above this


cdef inline void lay_rows(View* view, idx pitch) noexcept nogil:
    cdef int axis
    view.steps[view.rank - 1] = 1
    for axis in range(view.rank - 2, -1, -1):
        view.steps[axis], pitch = pitch, pitch * view.shape[axis]


cdef inline outlined adjust_scores(const Attention* job, const Tile* tile, real* scores) noexcept nogil:
    """The program sees the block as its part of a whole array of scores."""
    cdef View views[MOST_VIEWS]
    cdef idx first[MOST_AXES]
    cdef idx counts[MOST_AXES]
    cdef idx before = tile.matrix * job.scoring.rows + tile.top
    cdef int last = job.program_views.rank - 1
    memcpy(views, job.program_views, job.program.views * sizeof(View))
    lay_rows(views, job.scoring.pitch)
    views[0].data = <char*>(<size_t>scores - before * job.scoring.pitch * sizeof(real))
    first[last], counts[last] = 0, tile.columns
    over_span(job.program, views, first, counts, (1 << last) - 1, before, before + tile.rows)


cdef inline idx chunks_of(const Attention* job) noexcept nogil:
    return ceil_div(job.scoring.columns, CHUNK) + ceil_div(job.mixing.columns, CHUNK)


cdef inline bint has_own_keys(const Attention* job, int axis) noexcept nogil:
    """Or its own values: whether they are not both broadcast along this axis of the batch."""
    cdef int from_last = job.scoring_views[<int>OUT].rank - 1 - axis
    return (step_along(&job.scoring_views[<int>RIGHT], from_last) != 0
            or step_along(&job.mixing_views[<int>RIGHT], from_last) != 0)


cdef inline idx part_of(const Attention* job, idx matrix) noexcept nogil:
    """Matrices with the same keys and values share one packed part."""
    cdef idx part = 0, count = 1, length
    cdef int axis
    for axis in range(job.scoring.batch_axes - 1, -1, -1):
        length = job.scoring_views[<int>OUT].shape[axis]
        if has_own_keys(job, axis):
            part, count = part + matrix % length * count, count * length
        matrix //= length
    return part


cdef inline idx first_matrix_of(const Attention* job, idx part) noexcept nogil:
    cdef idx matrix = 0, count = 1, length
    cdef int axis
    for axis in range(job.scoring.batch_axes - 1, -1, -1):
        length = job.scoring_views[<int>OUT].shape[axis]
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
        if job.narrowing:
            columns = min(CHUNK, product.columns - column)
            pack_right(floats, tile.corners[<int>RIGHT] + column * product.column_step,
                       product.row_steps[<int>RIGHT], product.column_step, product.depth, columns)
            job.space.shared[job.uneven_at + task] = has_uneven_terms(floats, columns, product.depth)
            job.narrowing.panels(to + column * column_words(product.depth), floats, columns, 1, product.depth)
            continue
        packing.source, packing.packed, packing.slab = tile.corners[<int>RIGHT], to, product.slab
        packing.columns, packing.depth = product.columns, product.depth
        packing.column_step, packing.depth_step = product.column_step, product.row_steps[<int>RIGHT]
        pack_chunk(&packing, column)


cdef inline outlined multiply(const Attention* job, const Matmul* matmul, Tile* tile, real* sums,
                              real* narrowed, idx pitch, idx right_at) noexcept nogil:
    """A right factor that was packed is at `right_at`. With integers, the rows go to `narrowed`."""
    if matmul.packed or job.narrowing:
        tile.corners[<int>RIGHT] = shared_part(job, tile.matrix) + right_at
    if not job.narrowing:
        sum_tile(matmul, tile, sums)
        return
    cdef idx starts[MOST_ROWS]
    cdef idx row
    cdef Product product = Product(
        narrowed, &starts[0], NULL, tile.corners[<int>RIGHT], sums, tile.rows, matmul.depth,
        round_up(tile.columns, LANES), matmul.pitch, 0, False, NULL, NULL)
    for row in range(tile.rows):
        starts[row] = row * pitch
    job.narrowing.rows(narrowed, pitch, tile.corners[<int>LEFT], matmul.row_steps[<int>LEFT], tile.rows,
                       matmul.depth, block_of_terms(matmul.depth), NULL)
    job.narrowing.multiply(&product, NO_TAPS)


cdef inline idx query_words(const Attention* job) noexcept nogil:
    return row_words(job.scoring.depth, block_of_terms(job.scoring.depth))


cdef inline double largest_right(const Attention* job, const Matmul* product, const Tile* tile, idx right_at,
                                 idx term, idx column) noexcept nogil:
    """A bound on the sizes of the keys or values, from this term and column on."""
    cdef idx step = product.row_steps[<int>RIGHT]
    if product.packed:
        return largest_packed(product, shared_part(job, tile.matrix) + right_at, term, column)
    return largest_size(tile.corners[<int>RIGHT] + term * step + column * product.column_step,
                        product.depth - term, step, product.columns - column, product.column_step)


cdef inline outlined mask_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Attention* job = <Attention*>context
    cdef idx row
    for row in range(start, stop):
        (<Shown*>(job.space.shared + job.shown_at))[row] = shown_by_row(&job.hiding, row)


cdef inline outlined find_reach(const Attention* job, const Tile* tile, Reach* reach) noexcept nogil:
    """A mask that is added hides only scores that are finite, and small beside it."""
    cdef const Matmul* product = &job.scoring
    cdef Shown shown = shown_to_block(job.hiding.mask, <Shown*>(job.space.shared + job.shown_at),
                                      tile.matrix * product.rows + tile.top, tile.rows)
    cdef double bound
    if shown.keys < tile.columns and job.hiding.mask.type != BOOL:
        bound = product.depth * largest_right(job, product, tile, 0, 0, shown.keys) * largest_size(
            tile.corners[<int>LEFT], tile.rows, product.row_steps[<int>LEFT], product.depth,
            product.left_step)
        if not (bound < 1e30 and 4 * job.hiding.gain * bound < -shown.highest):
            return
    reach.scored, reach.floor = shown.keys, shown.highest / 2


cdef inline double exponentiate(real* scores, idx length, real largest) noexcept nogil:
    """Into weights, whose sum it returns. The row has whole vectors."""
    cdef idx whole = length // (ABREAST * LANES) * (ABREAST * LANES), first, at
    cdef vec values[ABREAST]
    cdef vec total = vzero()
    cdef double sum = 0
    cdef int i
    for first from 0 <= first < whole by 32 * LANES:
        for at from first <= at < min(first + 32 * LANES, whole) by ABREAST * LANES:
            for i in range(ABREAST):
                values[i] = vload(scores + at + i * LANES) - vsplat(largest)
            exps_negative(values, ABREAST)
            for i in range(ABREAST):
                total = total + values[i]
                vstore(scores + at + i * LANES, values[i])
        if first + 32 * LANES < whole:
            sum, total = sum + vsum(total), vzero()
    for at from whole <= at < length by LANES:
        values[0] = vkeep(exp_negative(vload_some(scores + at, length - at) - vsplat(largest)), length - at)
        total = total + values[0]
        vstore(scores + at, values[0])
    return sum + vsum(total)


cdef inline outlined weigh(const Attention* job, const Tile* tile, real* scores, real* shares,
                           Reach* reach) noexcept nogil:
    """Softmax but for its last step: the results are fewer than the weights, so they take the `shares`.

    Finds no key weighty if a row needs the scores that were left out.
    """
    cdef real largest = largest_of(scores, tile.columns), following = 0
    cdef idx row, count
    for row in range(tile.rows):
        if tile.columns < job.scoring.columns and not largest > reach.floor:
            reach.weighty = 0
            return
        # A row ahead, so that nothing waits for it.
        if row + 1 < tile.rows:
            following = largest_of(scores + job.scoring.pitch, tile.columns)
        count = weighty_keys(scores, tile.columns, largest) if job.skips else tile.columns
        shares[row], reach.weighty = 1 / exponentiate(scores, count, largest), max(count, reach.weighty)
        if count < tile.columns:
            fill(scores + count, tile.columns - count, vzero())
        if job.clears_nans and shares[row] != shares[row]:
            fill(scores, tile.columns, vzero())
            shares[row] = 0
        scores, largest = scores + job.scoring.pitch, following


cdef inline vec scale_row(real* row, idx length, real factor) noexcept nogil:
    """Returns zeros if the row is finite."""
    cdef vec value, faults = vzero()
    cdef idx at
    for at from 0 <= at < length by LANES:
        value = vload_some(row + at, length - at)
        faults = faults + (value - value)
        # Keys that weigh nothing could change the sign of a zero.
        vstore(row + at, vfma(value, vsplat(factor), vzero()))
    return faults


cdef inline outlined mix_first(const Attention* job, Tile* tile, real* sums, idx keys) noexcept nogil:
    """In the same slabs as for all keys."""
    cdef Matmul matmul = job.mixing
    if not matmul.packed:
        matmul.depth = keys
        sum_tile(&matmul, tile, sums)
        return
    cdef idx starts[MOST_ROWS]
    cdef Product product = Product(NULL, &starts[0], NULL, NULL, NULL, tile.rows, 0, 0, matmul.pitch,
                                   matmul.slab, False, NULL, NULL)
    cdef idx row, first, column
    tile.corners[<int>RIGHT] = shared_part(job, tile.matrix) + job.key_words
    for row in range(tile.rows):
        starts[row] = row * job.scoring.pitch
    for first from 0 <= first < keys by matmul.slab:
        product.left, product.accumulates = tile.corners[<int>LEFT] + first, first > 0
        product.depth = min(matmul.slab, keys - first)
        for column from 0 <= column < tile.columns by PANEL:
            product.right, product.result = packed_slab(&matmul, tile, first, column), sums + column
            product.columns = round_up(min(PANEL, tile.columns - column), LANES)
            multiply_plain(&product)


cdef inline void clear_unscored(const Attention* job, real* weights, idx rows, Reach* reach) noexcept nogil:
    cdef idx length = job.scoring.columns, row
    for row in range(rows if reach.scored < length else 0):
        fill(weights + row * job.scoring.pitch + reach.scored, length - reach.scored, vzero())
    reach.scored = reach.weighty = length


cdef inline outlined mix(const Attention* job, Tile* tile, real* weights, real* sums, real* shares,
                         Reach* reach) noexcept nogil:
    """A row that overflows is summed again, with its weights divided first."""
    cdef idx pitch = job.mixing.pitch, row
    cdef vec faults
    cdef int attempt
    tile.corners[<int>LEFT] = weights
    # A value that is not finite spoils the sum even if it weighs nothing.
    if reach.weighty < job.mixing.depth and (job.narrowing or largest_right(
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
        # Narrowing has overwritten the weights.
        if attempt or job.narrowing or vsum(faults) == 0:
            return
        clear_unscored(job, weights, tile.rows, reach)
        for row in range(tile.rows):
            if vsum(scale_row(sums + row * pitch, tile.columns, 1)) != 0:
                scale_row(weights + row * job.scoring.pitch, job.scoring.columns, shares[row])
                shares[row] = 1


cdef inline bint needs_floats(const Attention* job, idx matrix) noexcept nogil:
    """Whether its keys or values are too uneven for the integers that the Job would use."""
    return job.narrowing != NULL and memchr(
        job.space.shared + job.uneven_at + part_of(job, matrix) * chunks_of(job), 1, chunks_of(job)) != NULL


cdef inline outlined attention_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Attention* job = <Attention*>context
    cdef Attention in_floats
    cdef real* scores = <real*>scratch_of(&job.space, thread)
    cdef real* sums = scores + job.mixing_at
    cdef real shares[MOST_ROWS]
    cdef idx task
    cdef Tile tile
    cdef Reach reach
    for task in range(start, stop):
        job = <Attention*>context
        find_tile(&job.scoring, task, &tile)
        if needs_floats(job, tile.matrix):
            in_floats = job[0]
            in_floats.narrowing, job = NULL, &in_floats
        reach = Reach(tile.columns, 0, 0)
        if job.hiding.mask:
            find_reach(job, &tile, &reach)
        while not reach.weighty:
            tile.columns = reach.scored
            multiply(job, &job.scoring, &tile, scores, scores + job.mixing_at, query_words(job), 0)
            if job.program:
                adjust_scores(job, &tile, scores)
            weigh(job, &tile, scores, shares, &reach)
            if not reach.weighty:
                reach.scored = job.scoring.columns
        find_tile(&job.mixing, task, &tile)
        mix(job, &tile, scores, sums, shares, &reach)
        write_tile(&job.mixing, &tile, sums)


cdef inline void start_product(Matmul* product, View* views, const View* left, const View* right,
                               const View* out) noexcept nogil:
    cdef int i
    for i in range(BIAS + 1):
        views[i].data, views[i].rank = NULL, 0
    views[<int>LEFT], views[<int>RIGHT], views[<int>OUT] = left[0], right[0], out[0]
    product.views, product.program, product.packed, product.units = views, NULL, False, NULL
    product.activation.kind = 0


cdef inline idx cut_alike(Matmul* product, idx block_rows) noexcept nogil:
    """Returns the reals of its scratch."""
    product.block_rows, product.blocks, product.splits = block_rows, ceil_div(product.rows, block_rows), 1
    product.pitch = round_up(product.columns, 16) + SKEW
    return lay_out_scratch(product) + product.pitch


cdef inline void choose_packing(Attention* job, size_t narrowing, idx blocks) noexcept nogil:
    """Keys and values are packed beforehand to become integers, or if many blocks of queries read them."""
    cdef idx depth = job.scoring.depth, length = job.scoring.columns
    cdef idx keys = round_up(length, LANES), outputs = round_up(job.mixing.columns, LANES)
    job.narrowing, job.matrix_words = NULL, 0
    if narrowing and job.scoring.left_step == 1 and min(job.scoring.rows, length) >= FEWEST_QUANTIZED:
        job.narrowing, job.key_words = <const Quantizer*>narrowing, keys * column_words(depth)
        job.matrix_words = job.key_words + outputs * column_words(length)
    elif blocks > 2 and job.scoring.method == job.mixing.method == BY_BLOCKS:
        job.scoring.packed = job.mixing.packed = True
        job.key_words, job.matrix_words = keys * depth, keys * depth + outputs * length


cdef inline void choose_skipping(Attention* job, const Call* call, idx block_rows) noexcept nogil:
    cdef const View* mask = call.program_views + call.numbers[2]
    job.skips = job.program != NULL and block_rows >= FEWEST_SKIPPING and job.scoring.columns > CHUNK
    job.hiding = Hiding(NULL, call.numbers[3], call.reals[0], call.reals[1])
    if job.skips and call.numbers[2] and mask.steps[mask.rank - 1] == 1:
        job.hiding.mask = mask


cdef inline outlined bind_attention(const Call* call, Job* base) noexcept nogil:
    """Views: queries, transposed keys, values, and the result, whose columns adjoin.

    Numbers: whether weights that are NaN become zero, and the address of a Quantizer or 0.
    The other numbers, and the reals, are a Hiding, whose mask is one of the program's views or 0.
    The program's first view gives only a shape.
    """
    cdef Attention* job = <Attention*>base.arguments
    cdef const View* keys = &call.views[<int>KEYS]
    cdef View scores = call.views[<int>RESULT]
    cdef idx length = keys.shape[keys.rank - 1]
    scores.data, scores.shape[scores.rank - 1] = NULL, length
    lay_rows(&scores, round_up(length, 16) + SKEW)
    job.program, job.program_views, job.clears_nans = call.program, call.program_views, call.numbers[0]
    start_product(&job.scoring, job.scoring_views, &call.views[<int>QUERIES], keys, &scores)
    start_product(&job.mixing, job.mixing_views, &scores, &call.views[<int>VALUES], &call.views[<int>RESULT])
    gather_rows(&job.scoring, 0)
    gather_rows(&job.mixing, job.scoring.batch_axes)
    cdef idx matrices = gather_rows(&job.scoring, job.mixing.batch_axes), rows = job.scoring.rows
    choose_method(&job.scoring)
    choose_method(&job.mixing)
    cdef double terms = (job.scoring.depth + job.mixing.columns) / 16.0
    cdef int team = set_work(base, call, <double>matrices * length * (rows * (3 + terms) + 8 * terms))
    # The scores share the second cache with the keys and values.
    cdef idx most = clamp(call.l2_bytes // 3 // (length * <idx>sizeof(real)), 5 * BLOCK_ROWS, MOST_ROWS)
    cdef idx blocks = ceil_div(rows, most)
    while (matrices * blocks < 8 * team and matrices * blocks % team
           and rows >= (blocks + 1) * 2 * BLOCK_ROWS):
        blocks += 1
    cdef idx block_rows = min(round_up(even_share(rows, ceil_div(rows, blocks)), BLOCK_ROWS), rows)
    choose_skipping(job, call, block_rows)
    # Where each query has a mask of its own, it is most often causal, and fewer queries see fewer keys.
    if job.hiding.mask != NULL and step_along(job.hiding.mask, 1) and 2 * CHUNK < length < 4 * block_rows:
        block_rows = min(block_rows, CHUNK)
    choose_packing(job, call.numbers[1], ceil_div(rows, block_rows))
    job.mixing_at = cut_alike(&job.scoring, block_rows)
    cdef idx words = job.mixing_at + cut_alike(&job.mixing, block_rows)
    if job.narrowing:
        words = max(words + block_rows * query_words(job), max(job.scoring.depth, length) * CHUNK)
    cdef idx parts = part_of(job, matrices - 1) + 1
    base.thread_bytes, base.shared_bytes = words * sizeof(real), parts * job.matrix_words * sizeof(real)
    if job.narrowing:
        job.uneven_at = base.shared_bytes
        base.shared_bytes += parts * chunks_of(job)
    if job.hiding.mask:
        job.shown_at = round_up(base.shared_bytes, sizeof(Shown))
        base.shared_bytes = job.shown_at + own_rows(job.hiding.mask) * sizeof(Shown)
        add_phase(base, mask_worker, own_rows(job.hiding.mask), 1 + GRAIN // length)
    if job.matrix_words:
        add_phase(base, packing_worker, parts * chunks_of(job), 1)
    add_phase(base, attention_worker, matrices * job.scoring.blocks, 1)
