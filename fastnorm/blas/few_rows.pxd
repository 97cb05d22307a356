# Products of one to four rows. Memory limits them, so they read the right factor once, as it lies.

from fastnorm._native.common.product cimport BLOCK_VECTORS, PANEL
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vfma, vload, vload_some, vsplat, vstore, vsums, vzero)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, outlined
from fastnorm.blas.matrix cimport Matrix, is_half, real_type, size_of, vread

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
cdef struct FewRows:
    const real* left
    Matrix right  # [k][column]
    real* sums
    idx rows, columns, depth
    idx row_step, left_step  # of the left factor; the second is for k
    idx pitch


cdef inline void add_lines(int type, int rows, int vectors, const FewRows* product, idx first, idx depth,
                           idx column, idx lanes, idx start, idx panel_step, idx ahead,
                           int run) noexcept nogil:
    """Add `depth` lines, each times an element of the left factor, to `vectors` vectors of each row.

    Each `run` of vectors lies side by side.
    """
    cdef vec sums[FEW_ROWS][SUMS]
    cdef vec factors[SUMS]
    cdef const real* left[FEW_ROWS]
    cdef const char* right = product.right.data
    cdef real* to = product.sums + column
    cdef idx left_step = product.left_step, right_step = product.right.row_step, pitch = product.pitch
    cdef idx k, at
    cdef int i, j
    for i in range(rows):
        left[i] = product.left + min(i, product.rows - 1) * product.row_step
        for j in range(vectors):
            sums[i][j] = vzero()
    for k in range(first, first + depth):
        for j in range(vectors):
            at = start + k * right_step + j // BLOCK_VECTORS * panel_step + j % BLOCK_VECTORS * LANES
            factors[j] = vread(type, right, at, 1, lanes)
            if j % run * LANES * size_of(type) % CACHE_LINE == 0:
                prefetch_far(right + (at + ahead) * size_of(type))
        for i in range(rows):
            for j in range(vectors):
                sums[i][j] = vfma(vsplat(left[i][k * left_step]), factors[j], sums[i][j])
    for i in range(rows):
        for j in range(vectors):
            vstore(to + i * pitch + j * LANES, vload(to + i * pitch + j * LANES) + sums[i][j])


cdef inline void add_all_lines(int type, int rows, int vectors, const FewRows* product) noexcept nogil:
    cdef idx ahead = STREAMS * product.right.row_step, first, depth, c
    for first from 0 <= first < product.depth by STREAMS:
        depth, c = min(STREAMS, product.depth - first), 0
        while c + vectors * LANES <= product.columns:
            add_lines(type, rows, vectors, product, first, depth, c, LANES, c, PANEL, ahead, vectors)
            c += vectors * LANES
        while c < product.columns:
            add_lines(type, rows, 1, product, first, depth, c, product.columns - c, c, PANEL, ahead, 1)
            c += LANES


cdef inline void lines_of_type(int type, const FewRows* product) noexcept nogil:
    if product.rows == 1:
        add_all_lines(type, 1, 4, product)
    elif product.rows == 2:
        add_all_lines(type, 2, 4, product)
    else:
        add_all_lines(type, 4, 2, product)


cdef inline outlined gemv_by_lines(const FewRows* product) noexcept nogil:
    """The right factor's columns must adjoin."""
    if not is_half(product.right.type):
        lines_of_type(real_type(), product)
    elif product.right.type == FLOAT16:
        lines_of_type(FLOAT16, product)
    else:
        lines_of_type(BFLOAT16, product)


cdef inline void panels_of_type(int type, const FewRows* product) noexcept nogil:
    cdef idx depth = product.depth, c
    for c from 0 <= c < product.columns by SUMS * LANES:
        add_lines(type, 1, SUMS, product, 0, depth, c, LANES, c * depth, PANEL * depth,
                  NEAR_BYTES // size_of(type), BLOCK_VECTORS)


cdef inline outlined gemv_by_panels(const FewRows* product) noexcept nogil:
    """There must be one row, and a packed right factor of a multiple of SUMS vectors."""
    if not is_half(product.right.type):
        panels_of_type(real_type(), product)
    elif product.right.type == FLOAT16:
        panels_of_type(FLOAT16, product)
    else:
        panels_of_type(BFLOAT16, product)


cdef inline void add_terms(int type, int rows, vec* sums, const real** left, const char** right, idx k,
                           idx lanes) noexcept nogil:
    cdef int width = DOTS // rows, i, j
    cdef vec factor
    for j in range(width):
        factor = vread(type, right[j], k, 1, lanes)
        for i in range(rows):
            sums[i * width + j] = vfma(vload_some(left[i] + k, lanes), factor, sums[i * width + j])


cdef inline void add_all_dots(int type, int rows, const FewRows* product) noexcept nogil:
    cdef int width = DOTS // rows, i, j
    cdef vec sums[DOTS]
    cdef real totals[DOTS]
    cdef const real* left[FEW_ROWS]
    cdef const char* right[DOTS]
    cdef idx depth = product.depth, column_bytes = product.right.column_step * size_of(type), c, k
    for i in range(rows):
        left[i] = product.left + min(i, product.rows - 1) * product.row_step
    for c from 0 <= c < product.columns by width:
        for j in range(width):
            right[j] = product.right.data + min(c + j, product.columns - 1) * column_bytes
        for i in range(DOTS):
            sums[i] = vzero()
        for k from 0 <= k <= depth - LANES by LANES:
            for j in range(width if rows > 1 else 0):
                prefetch_far(right[j] + width * column_bytes + k * size_of(type))
            add_terms(type, rows, sums, left, right, k, LANES)
        if depth % LANES:
            add_terms(type, rows, sums, left, right, depth - depth % LANES, depth % LANES)
        for i in range(DOTS // LANES):
            vstore(totals + i * LANES, vsums(sums + i * LANES))
        for i in range(rows):
            for j in range(width):
                product.sums[i * product.pitch + c + j] += totals[i * width + j]


cdef inline void dots_of_type(int type, const FewRows* product) noexcept nogil:
    if product.rows == 1:
        add_all_dots(type, 1, product)
    elif product.rows == 2:
        add_all_dots(type, 2, product)
    else:
        add_all_dots(type, 4, product)


cdef inline outlined gemv_by_dots(const FewRows* product) noexcept nogil:
    """The terms of both factors must adjoin, and each row of `sums` must have room for DOTS more."""
    if not is_half(product.right.type):
        dots_of_type(real_type(), product)
    elif product.right.type == FLOAT16:
        dots_of_type(FLOAT16, product)
    else:
        dots_of_type(BFLOAT16, product)
