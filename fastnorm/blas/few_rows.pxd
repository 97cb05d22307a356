# Products of one to four rows. Memory limits them, so they read the right factor once, as it lies.

from fastnorm._native.common.product cimport BLOCK_VECTORS, PANEL
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vfma, vload, vload_some, vsplat, vstore, vsums, vzero)
from fastnorm._native.runtime.job cimport outlined

cdef enum:
    FEW_ROWS = 4
    # Independent sums, to hide the latency of the multiply-add.
    SUMS = 8
    DOTS = SUMS + LANES // 16 * SUMS  # at least a vector of them
    # Lines of the right factor that are streamed side by side.
    STREAMS = 8
    # How far ahead a panel is fetched. Much further, and it would be another thread's.
    NEAR_BYTES = 2048

# sums += left @ right, where `sums` has whole vectors, and an even number of rows if it has several.
cdef struct Thin:
    const real* left
    const real* right
    real* sums
    idx rows, columns, depth
    idx row_step, left_step  # of the left factor; the second is for k
    idx right_step, column_step
    idx pitch


cdef inline void add_lines(int rows, int vectors, const Thin* thin, idx first, idx depth, idx column,
                           idx lanes, const real* right, idx panel_step, idx ahead) noexcept nogil:
    """Add `depth` lines, each times an element of the left factor, to `vectors` vectors of each row."""
    cdef vec sums[FEW_ROWS][SUMS]
    cdef vec factors[SUMS]
    cdef const real* left[FEW_ROWS]
    cdef const real* source
    cdef real* to = thin.sums + column
    cdef idx left_step = thin.left_step, right_step = thin.right_step, pitch = thin.pitch, k
    cdef int i, j
    for i in range(rows):
        left[i] = thin.left + min(i, thin.rows - 1) * thin.row_step
        for j in range(vectors):
            sums[i][j] = vzero()
    for k in range(first, first + depth):
        for j in range(vectors):
            source = right + k * right_step + j // BLOCK_VECTORS * panel_step + j % BLOCK_VECTORS * LANES
            factors[j] = vload_some(source, lanes)
            if j * sizeof(vec) % CACHE_LINE == 0:
                prefetch_far(source + ahead)
        for i in range(rows):
            for j in range(vectors):
                sums[i][j] = vfma(vsplat(left[i][k * left_step]), factors[j], sums[i][j])
    for i in range(rows):
        for j in range(vectors):
            vstore(to + i * pitch + j * LANES, vload(to + i * pitch + j * LANES) + sums[i][j])


cdef inline void sweep_with(int rows, int vectors, const Thin* thin) noexcept nogil:
    cdef idx ahead = STREAMS * thin.right_step, first, depth, c
    for first from 0 <= first < thin.depth by STREAMS:
        depth, c = min(STREAMS, thin.depth - first), 0
        while c + vectors * LANES <= thin.columns:
            add_lines(rows, vectors, thin, first, depth, c, LANES, thin.right + c, PANEL, ahead)
            c += vectors * LANES
        while c < thin.columns:
            add_lines(rows, 1, thin, first, depth, c, thin.columns - c, thin.right + c, PANEL, ahead)
            c += LANES


cdef inline outlined sweep_lines(const Thin* thin) noexcept nogil:
    """For a right factor whose columns adjoin."""
    if thin.rows == 1:
        sweep_with(1, 4, thin)
    elif thin.rows == 2:
        sweep_with(2, 4, thin)
    else:
        sweep_with(4, 2, thin)


cdef inline outlined sweep_panels(const Thin* thin) noexcept nogil:
    """For one row, and a packed right factor of a multiple of SUMS vectors."""
    cdef idx c
    for c from 0 <= c < thin.columns by SUMS * LANES:
        add_lines(1, SUMS, thin, 0, thin.depth, c, LANES, thin.right + c * thin.depth, PANEL * thin.depth,
                  NEAR_BYTES // sizeof(real))


cdef inline void add_terms(int rows, vec* sums, const real** left, const real** right, idx k,
                           idx lanes) noexcept nogil:
    cdef int width = DOTS // rows, i, j
    cdef vec factor
    for j in range(width):
        factor = vload_some(right[j] + k, lanes)
        for i in range(rows):
            sums[i * width + j] = vfma(vload_some(left[i] + k, lanes), factor, sums[i * width + j])


cdef inline void dots_with(int rows, const Thin* thin) noexcept nogil:
    cdef int width = DOTS // rows, i, j
    cdef vec sums[DOTS]
    cdef real totals[DOTS]
    cdef const real* left[FEW_ROWS]
    cdef const real* right[DOTS]
    cdef idx depth = thin.depth, ahead = width * thin.column_step, c, k
    for i in range(rows):
        left[i] = thin.left + min(i, thin.rows - 1) * thin.row_step
    for c from 0 <= c < thin.columns by width:
        for j in range(width):
            right[j] = thin.right + min(c + j, thin.columns - 1) * thin.column_step
        for i in range(DOTS):
            sums[i] = vzero()
        for k from 0 <= k <= depth - LANES by LANES:
            for j in range(width if rows > 1 else 0):
                prefetch_far(right[j] + ahead + k)
            add_terms(rows, sums, left, right, k, LANES)
        if depth % LANES:
            add_terms(rows, sums, left, right, depth - depth % LANES, depth % LANES)
        for i in range(DOTS // LANES):
            vstore(totals + i * LANES, vsums(sums + i * LANES))
        for i in range(rows):
            for j in range(width):
                thin.sums[i * thin.pitch + c + j] += totals[i * width + j]


cdef inline outlined take_dots(const Thin* thin) noexcept nogil:
    """For factors that both have adjoining terms. Each row of `sums` has room for DOTS more."""
    if thin.rows == 1:
        dots_with(1, thin)
    elif thin.rows == 2:
        dots_with(2, thin)
    else:
        dots_with(4, thin)
