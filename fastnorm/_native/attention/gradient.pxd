# The gradients of attention. A task takes one matrix of the batch, or a share of its queries. It computes
# each block's weights again and uses them up while they are in the cache:
#
#     P = softmax(mask(Q K' scale))     dV += P' dO     dS = P (dO V' - sum(P dO V'))
#     dQ = dS K scale                   dK += dS' Q scale

from libc.math cimport INFINITY

from fastnorm._native.attention.scores cimport CAUSAL_ROWS, adjust_scores, exponentiate, scale_scores
from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.product cimport MOST_TERMS, PANEL, Product
from fastnorm._native.common.rows cimport fill
from fastnorm._native.elementwise.lines cimport largest_of
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vec, vfma, vkeep, vload, vload_some, vsplat, vstore, vsum, vzero)
from fastnorm._native.runtime.job cimport (
    Call, Job, Program, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm.blas.matmul cimport SKEW
from fastnorm.blas.matrix cimport Matrix, size_of, step_along, store_rows, submatrix, transposed
from fastnorm.blas.microkernel cimport multiply_plain, multiply_taps_left
from fastnorm.blas.pack cimport copy_left, pack_right
from fastnorm.executor.signatures.products cimport AttentionGradientCall, read_attention_gradient_call

cdef enum:
    MOST_QUERIES = 2 * CAUSAL_ROWS
    # Keys whose gradients are summed at a time. The microkernel adds to one row more after an odd number.
    KEYS_AT_ONCE = 96

# Where the operands that belong to the keys, or to the values, lie in a thread's scratch.
cdef struct Side:
    idx depth, pitch  # the features, and those in whole vectors
    idx transposed_at  # the keys or values, packed with a column for each key
    idx sums_at  # their gradient
    idx rows_at, packed_at  # the block of queries or of the result's gradient, as a left and a right factor

cdef struct AttentionGradient:
    Scratch space
    AttentionGradientCall call
    const Program* program
    const View* program_views
    Side of_keys, of_values
    idx queries, keys, matrices, shares, block_rows
    idx pitch  # of the weights, which begin the scratch, and of their gradient
    idx gradient_at, packed_keys_at, query_sums_at


cdef inline Matrix matrix_at(const AttentionGradient* job, const View* view, idx matrix) noexcept nogil:
    cdef const View* whole = job.call.out_gradient
    cdef char* data = view.data
    cdef int axis
    for axis in range(whole.rank - 3, -1, -1):
        data += matrix % whole.shape[axis] * step_along(view, whole.rank - 1 - axis) * size_of(view.type)
        matrix //= whole.shape[axis]
    return Matrix(data, view.type, step_along(view, 1), step_along(view, 0))


cdef inline Matrix dense_matrix(const View* view, idx number) noexcept nogil:
    cdef idx rows = view.shape[view.rank - 2], columns = view.shape[view.rank - 1]
    return submatrix(Matrix(view.data, view.type, columns, 1), number * rows, 0)


cdef inline outlined start_side(const Side* side, real* scratch, Matrix source, idx keys) noexcept nogil:
    pack_right(scratch + side.transposed_at, transposed(source), side.depth, keys)
    fill(scratch + side.sums_at, (keys + 1) * side.pitch, vzero())


cdef inline outlined multiply_by_keys(const AttentionGradient* job, const Side* side, real* scratch,
                                      Matrix block, idx rows, idx keys, real* result) noexcept nogil:
    """Compute Q K' or dO V' for the first `keys`, and keep the block as a right factor too."""
    cdef idx starts[MOST_QUERIES]
    cdef idx row
    for row in range(rows):
        starts[row] = row * side.pitch
    copy_left(scratch + side.rows_at, side.pitch, block, rows, side.depth)
    pack_right(scratch + side.packed_at, block, rows, side.depth)
    cdef Product product = Product(
        scratch + side.rows_at, &starts[0], NULL, scratch + side.transposed_at, result, rows, side.depth,
        min(round_up(keys, PANEL), round_up(job.keys, LANES)), job.pitch, MOST_TERMS, False, NULL, NULL)
    multiply_plain(&product)


cdef inline outlined add_transposed(const AttentionGradient* job, const Side* side, real* scratch,
                                    const real* left, idx rows, idx keys) noexcept nogil:
    """Add dS' Q or P' dO to the side's sums."""
    cdef idx starts[KEYS_AT_ONCE]
    cdef idx taps[MOST_QUERIES]
    cdef Product product = Product(NULL, &starts[0], &taps[0], scratch + side.packed_at, NULL, 0, rows,
                                   side.pitch, side.pitch, rows, True, NULL, NULL)
    cdef idx i, first
    for i in range(KEYS_AT_ONCE):
        starts[i] = i
    for i in range(rows):
        taps[i] = i * job.pitch
    for first from 0 <= first < keys by KEYS_AT_ONCE:
        product.left, product.rows = left + first, min(<idx>KEYS_AT_ONCE, keys - first)
        product.result = scratch + side.sums_at + first * side.pitch
        multiply_taps_left(&product)
    # No block has reached the row after an odd number of keys, so only the microkernel has added to it.
    if keys % 2:
        fill(scratch + side.sums_at + keys * side.pitch, side.pitch, vzero())


cdef inline outlined sum_query_gradient(const AttentionGradient* job, real* scratch, idx rows,
                                        idx keys) noexcept nogil:
    cdef idx starts[MOST_QUERIES]
    cdef idx pitch = job.of_keys.pitch, row, column
    cdef Product product = Product(scratch + job.gradient_at, &starts[0], NULL, NULL, NULL, rows, keys, 0,
                                   pitch, MOST_TERMS, False, NULL, NULL)
    for row in range(rows):
        starts[row] = row * job.pitch
    # The panels are deeper than this product, so each needs a call of its own.
    for column from 0 <= column < pitch by PANEL:
        product.right = scratch + job.packed_keys_at + column * job.keys
        product.result, product.columns = scratch + job.query_sums_at + column, min(PANEL, pitch - column)
        multiply_plain(&product)


cdef inline bint are_all_hidden(const real* scores, idx count) noexcept nogil:
    """The largest score does not tell, since it passes over NaNs."""
    cdef idx at
    for at in range(count):
        if scores[at] != -INFINITY:
            return False
    return True


cdef inline void differentiate_row(real* weights, real* gradient, idx seen, idx keys, bint is_masked,
                                   real scale) noexcept nogil:
    """Turn scores into weights, and the weights' gradient into the scores' times `scale`.

    The keys from `seen` on get zeros, as do all keys if the mask hides them all.
    """
    cdef real largest = largest_of(weights, seen)
    if is_masked and largest == -INFINITY and are_all_hidden(weights, seen):
        seen = 0
    cdef vec share = vsplat(1 / exponentiate(weights, seen, largest)), even = vzero(), odd = vzero(), weight
    cdef idx at
    for at from 0 <= at < seen by LANES:
        weight = vload(weights + at) * share
        vstore(weights + at, weight)
        even, odd = odd, vfma(weight, vload_some(gradient + at, seen - at), even)
    cdef vec mean = vsplat(vsum(even + odd))
    for at from 0 <= at < seen by LANES:
        vstore(gradient + at,
               vkeep(vload(weights + at) * (vload(gradient + at) - mean) * vsplat(scale), seen - at))
    at = round_up(seen, LANES)
    fill(weights + at, keys - at, vzero())
    fill(gradient + at, keys - at, vzero())


cdef inline outlined differentiate_block(const AttentionGradient* job, real* scratch, idx matrix, idx top,
                                         idx rows) noexcept nogil:
    cdef const AttentionGradientCall* call = &job.call
    cdef idx keys = min(top + rows, job.keys) if call.is_causal else job.keys, row
    cdef real* weights = scratch
    cdef real* gradient = scratch + job.gradient_at
    cdef bint keeps_scores = call.score_gradient.data != NULL
    multiply_by_keys(job, &job.of_keys, scratch, submatrix(matrix_at(job, call.queries, matrix), top, 0),
                     rows, keys, weights)
    scale_scores(weights, job.pitch, rows, keys, call.scale)
    if job.program:
        adjust_scores(job.program, job.program_views, weights, job.pitch, matrix * job.queries + top, rows,
                      0, keys)
    multiply_by_keys(job, &job.of_values, scratch,
                     submatrix(matrix_at(job, call.out_gradient, matrix), top, 0), rows, keys, gradient)
    for row in range(rows):
        differentiate_row(weights + row * job.pitch, gradient + row * job.pitch,
                          min(top + row + 1, keys) if call.is_causal else keys, keys, job.program != NULL,
                          1 if keeps_scores else call.scale)
    if keeps_scores:
        store_rows(submatrix(dense_matrix(call.score_gradient, matrix), top, 0), gradient, job.pitch, rows,
                   keys)
        scale_scores(gradient, job.pitch, rows, keys, call.scale)
    add_transposed(job, &job.of_values, scratch, weights, rows, keys)
    add_transposed(job, &job.of_keys, scratch, gradient, rows, keys)
    sum_query_gradient(job, scratch, rows, keys)
    store_rows(submatrix(dense_matrix(call.query_gradient, matrix), top, 0), scratch + job.query_sums_at,
               job.of_keys.pitch, rows, job.of_keys.depth)


cdef inline outlined gradient_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    """The shares take the blocks of queries in rotation, which evens out causal attention."""
    cdef const AttentionGradient* job = <AttentionGradient*>context
    cdef const AttentionGradientCall* call = &job.call
    cdef real* scratch = <real*>scratch_of(&job.space, thread)
    cdef idx task, matrix, top
    for task in range(start, stop):
        matrix, top = task % job.matrices, task // job.matrices * job.block_rows
        start_side(&job.of_keys, scratch, matrix_at(job, call.keys, matrix), job.keys)
        start_side(&job.of_values, scratch, matrix_at(job, call.values, matrix), job.keys)
        pack_right(scratch + job.packed_keys_at, matrix_at(job, call.keys, matrix), job.keys,
                   job.of_keys.depth)
        while top < job.queries:
            differentiate_block(job, scratch, matrix, top, min(job.block_rows, job.queries - top))
            top += job.shares * job.block_rows
        store_rows(dense_matrix(call.key_gradient, task), scratch + job.of_keys.sums_at, job.of_keys.pitch,
                   job.keys, job.of_keys.depth)
        store_rows(dense_matrix(call.value_gradient, task), scratch + job.of_values.sums_at,
                   job.of_values.pitch, job.keys, job.of_values.depth)


cdef inline idx reserve(idx* used, idx size) noexcept nogil:
    """Take so many reals of scratch, and return where they begin."""
    used[0] += round_up(size, 16)
    return used[0] - round_up(size, 16)


cdef inline void lay_out_side(const AttentionGradient* job, Side* side, const View* source,
                              idx* used) noexcept nogil:
    side.depth = source.shape[source.rank - 1]
    side.pitch = round_up(side.depth, LANES)
    side.transposed_at = reserve(used, side.depth * round_up(job.keys, LANES))
    side.sums_at = reserve(used, (job.keys + 1) * side.pitch)
    side.rows_at = reserve(used, job.block_rows * side.pitch)
    side.packed_at = reserve(used, job.block_rows * side.pitch)


cdef inline outlined bind_attention_gradient(const Call* call, Job* base) noexcept nogil:
    cdef AttentionGradient* job = <AttentionGradient*>base.arguments
    job.call, job.program = read_attention_gradient_call(call), call.program
    job.program_views, job.shares = call.program_views, job.call.key_gradient.shape[0]
    cdef const View* whole = job.call.out_gradient
    job.queries, job.keys = whole.shape[whole.rank - 2], job.call.keys.shape[job.call.keys.rank - 2]
    job.matrices = elements_of(whole) // (job.queries * whole.shape[whole.rank - 1])
    job.block_rows = min(CAUSAL_ROWS if job.call.is_causal or job.keys > 512 else MOST_QUERIES, job.queries)
    job.pitch = round_up(job.keys, 16) + SKEW
    cdef idx used = (job.block_rows + 1) * job.pitch
    job.gradient_at = reserve(&used, (job.block_rows + 1) * job.pitch)
    lay_out_side(job, &job.of_keys, job.call.keys, &used)
    lay_out_side(job, &job.of_values, job.call.values, &used)
    job.packed_keys_at = reserve(&used, job.keys * job.of_keys.pitch)
    job.query_sums_at = reserve(&used, (job.block_rows + 1) * job.of_keys.pitch)
    base.thread_bytes = used * sizeof(real)
    cdef double terms = (3 * job.of_keys.depth + 2 * job.of_values.depth) / 16.0
    set_work(base, call, <double>job.matrices * job.queries * job.keys * (5 + terms))
    add_phase(base, gradient_worker, job.shares * job.matrices, 1)
