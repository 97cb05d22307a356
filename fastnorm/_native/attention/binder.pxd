# Attention's binder cuts the queries into blocks, chooses what is packed first and lays out the scratch.

from fastnorm._native.attention.attention cimport (
    Attention, attention_worker, chunks_of, mask_worker, packing_worker, part_of, query_words)
from fastnorm._native.attention.masks cimport Mask, Shown, own_rows
from fastnorm._native.attention.scores cimport CAUSAL_ROWS, lay_rows
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.product cimport BLOCK_ROWS, CHUNK, MOST_ROWS
from fastnorm._native.common.quantized cimport Quantizer, column_words
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.simd.vector cimport LANES, idx, real
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, View, add_phase, outlined, set_work
from fastnorm.blas.matmul cimport BY_BLOCKS, SKEW, Matmul
from fastnorm.blas.matmul_binder cimport choose_method, gather_rows, lay_out_scratch, start_matmul
from fastnorm.blas.matrix cimport step_along
from fastnorm.executor.signatures.products cimport AttentionCall, Hiding, read_attention_call

cdef enum:
    # With fewer queries or keys, quantizing costs what it saves.
    FEWEST_QUANTIZED = 96
    # With fewer queries in a block, checking the keys that are left out costs what it saves.
    FEWEST_SKIPPING = 12


cdef inline idx cut_alike(Matmul* product, idx block_rows) noexcept nogil:
    """Return the reals of the product's scratch."""
    product.block_rows, product.blocks, product.splits = block_rows, ceil_div(product.rows, block_rows), 1
    product.pitch = round_up(product.columns, 16) + SKEW
    return lay_out_scratch(product) + product.pitch


cdef inline void choose_packing(Attention* job, const Quantizer* quantizer, idx blocks) noexcept nogil:
    """Keys and values are packed beforehand to become integers, or if many blocks of queries read them."""
    cdef idx depth = job.scoring.depth, length = job.scoring.columns
    cdef idx keys = round_up(length, LANES), outputs = round_up(job.mixing.columns, LANES)
    job.quantizer, job.matrix_words = NULL, 0
    if quantizer != NULL and job.scoring.left_step == 1 and min(job.scoring.rows, length) >= FEWEST_QUANTIZED:
        job.quantizer, job.key_words = quantizer, keys * column_words(depth)
        job.matrix_words = job.key_words + outputs * column_words(length)
    elif blocks > 2 and job.scoring.method == job.mixing.method == BY_BLOCKS:
        job.scoring.packed = job.mixing.packed = True
        job.key_words, job.matrix_words = keys * depth, keys * depth + outputs * length


cdef inline void choose_skipping(Attention* job, const Hiding* hiding, idx block_rows) noexcept nogil:
    cdef const View* mask = job.program_views + hiding.mask
    job.skips = (job.program != NULL and not job.is_causal and block_rows >= FEWEST_SKIPPING
                 and job.scoring.columns > CHUNK)
    job.mask = Mask(NULL, hiding.by_true, hiding.score, hiding.gain)
    if job.skips and hiding.mask and mask.steps[mask.rank - 1] == 1:
        job.mask.view = mask


cdef inline idx start_products(Attention* job, const AttentionCall* given) noexcept nogil:
    """Both products take the same batch axes as their rows. Return how many matrices remain."""
    cdef View* scores = &job.scores
    cdef idx length = given.keys.shape[given.keys.rank - 1]
    scores[0] = given.out[0]
    scores.data, scores.type, scores.shape[scores.rank - 1] = NULL, real_type(), length
    lay_rows(scores, round_up(length, 16) + SKEW)
    job.no_residual.data, job.no_residual.type, job.no_residual.rank = NULL, scores.type, 0
    start_matmul(&job.scoring, given.queries, given.keys, &job.no_residual, scores)
    start_matmul(&job.mixing, scores, given.values, &job.no_residual, given.out)
    # In causal attention a row's number must be its query's.
    gather_rows(&job.scoring, scores.rank if given.is_causal else 0)
    gather_rows(&job.mixing, job.scoring.batch_axes)
    cdef idx matrices = gather_rows(&job.scoring, job.mixing.batch_axes)
    choose_method(&job.scoring)
    choose_method(&job.mixing)
    return matrices


cdef inline outlined bind_attention(const Call* call, Job* base) noexcept nogil:
    cdef AttentionCall given = read_attention_call(call)
    cdef Attention* job = <Attention*>base.arguments
    job.program, job.program_views = call.program, call.program_views
    job.scale, job.is_causal, job.clears_nans = given.scale, given.is_causal, given.clears_nans
    cdef idx matrices = start_products(job, &given), rows = job.scoring.rows, length = job.scoring.columns
    cdef double terms = (job.scoring.depth + job.mixing.columns) / 16.0
    cdef int team = set_work(base, call, <double>matrices * length * (rows * (3 + terms) + 8 * terms))
    # The scores share the second cache with the keys and values.
    cdef idx most = clamp(call.l2_bytes // 3 // (length * <idx>sizeof(real)), 5 * BLOCK_ROWS, MOST_ROWS)
    cdef idx blocks = ceil_div(rows, most)
    while (matrices * blocks < 8 * team and matrices * blocks % team
           and rows >= (blocks + 1) * 2 * BLOCK_ROWS):
        blocks += 1
    cdef idx block_rows = min(round_up(even_share(rows, ceil_div(rows, blocks)), BLOCK_ROWS), rows)
    if job.is_causal:
        block_rows = min(<idx>CAUSAL_ROWS, rows)
    choose_skipping(job, &given.hiding, block_rows)
    # Where each query has a mask of its own, it is most often causal, and fewer queries see fewer keys.
    if job.mask.view != NULL and step_along(job.mask.view, 1) and 2 * CHUNK < length < 4 * block_rows:
        block_rows = min(block_rows, CHUNK)
    choose_packing(job, <const Quantizer*>given.quantizer, ceil_div(rows, block_rows))
    job.mixing_at = cut_alike(&job.scoring, block_rows)
    cdef idx words = job.mixing_at + cut_alike(&job.mixing, block_rows)
    if job.quantizer:
        words = max(words + block_rows * query_words(job), max(job.scoring.depth, length) * CHUNK)
    cdef idx parts = part_of(job, matrices - 1) + 1
    base.thread_bytes, base.shared_bytes = words * sizeof(real), parts * job.matrix_words * sizeof(real)
    if job.quantizer:
        job.uneven_at = base.shared_bytes
        base.shared_bytes += parts * chunks_of(job)
    if job.mask.view:
        job.shown_at = round_up(base.shared_bytes, sizeof(Shown))
        base.shared_bytes = job.shown_at + own_rows(job.mask.view) * sizeof(Shown)
        add_phase(base, mask_worker, own_rows(job.mask.view), 1 + GRAIN // length)
    if job.matrix_words:
        add_phase(base, packing_worker, parts * chunks_of(job), 1)
    add_phase(base, attention_worker, matrices * job.scoring.blocks, 1)
