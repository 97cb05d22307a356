# Products of one to four rows. Memory limits them, so they read the right factor once, as it lies.

from fastnorm._native.common.product cimport BLOCK_VECTORS, PANEL
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vfma, vload, vload_some, vsplat, vstore, vsums, vzero)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, outlined
from fastnorm.blas.matrix cimport Matrix, is_half, size_of, vread, vread_whole

cdef enum:
    FEW_ROWS = 4
    # Independent sums, to hide the latency of the multiply-add.
    SUMS = 8
    DOTS = SUMS + LANES // 16 * SUMS  # at least a vector of them
    # Lines of the right factor that are streamed side by side.
    STREAMS = 8
    # Panels that one row takes side by side.
    PANELS = SUMS // BLOCK_VECTORS

# sums += left @ right, where `sums` has whole vectors, and an even number of rows if it has several.
cdef struct FewRows:
    const real* left
    Matrix right  # [k][column]
    real* sums
    idx rows, columns, depth
    idx row_step, left_step  # of the left factor; the second is for k
    idx pitch


cdef inline void add_lines(int type, int rows, int vectors, const FewRows* product, idx first, idx depth,
                           idx column, idx lanes) noexcept nogil:
    """Add `depth` lines, each times an element of the left factor, to `vectors` vectors of each row."""
    cdef vec sums[FEW_ROWS][SUMS]
    cdef vec values[FEW_ROWS]
    cdef vec factor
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
        for i in range(rows):
            values[i] = vsplat(left[i][k * left_step])
        for j in range(vectors):
            at = k * right_step + column + j * LANES
            factor = vread(type, right, at, 1, lanes)
            if j * LANES * size_of(type) % CACHE_LINE == 0:
                prefetch_far(right + (at + STREAMS * right_step) * size_of(type))
            for i in range(rows):
                sums[i][j] = vfma(values[i], factor, sums[i][j])
    for i in range(rows):
        for j in range(vectors):
            vstore(to + i * pitch + j * LANES, vload(to + i * pitch + j * LANES) + sums[i][j])


cdef inline void add_all_lines(int type, int rows, int vectors, const FewRows* product) noexcept nogil:
    cdef idx first, depth, c
    for first from 0 <= first < product.depth by STREAMS:
        depth, c = min(STREAMS, product.depth - first), 0
        while c + vectors * LANES <= product.columns:
            add_lines(type, rows, vectors, product, first, depth, c, LANES)
            c += vectors * LANES
        while c < product.columns:
            add_lines(type, rows, 1, product, first, depth, c, product.columns - c)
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


cdef inline void add_panels(int type, int panels, const FewRows* product, idx panel,
                            const char* next_slab) noexcept nogil:
    """Each panel fetches the one that follows it by PANELS, so memory is kept busy from slab to slab."""
    cdef vec sums[SUMS]
    cdef const char* ahead[PANELS]
    cdef const real* left = product.left
    cdef real* to = product.sums + panel * PANEL
    cdef idx depth = product.depth, line = PANEL * size_of(type), count = product.columns // PANEL, later, k
    cdef const char* right = product.right.data + panel * depth * line
    cdef vec value
    cdef int p, j
    for p in range(panels):
        later = panel + p + min(count, <idx>PANELS)
        ahead[p] = (right + (later - panel) * depth * line if later < count
                    else next_slab + (later - count) * depth * line if next_slab else right)
    for j in range(panels * BLOCK_VECTORS):
        sums[j] = vzero()
    for k in range(depth):
        value = vsplat(left[k])
        for p in range(panels):
            for j in range(BLOCK_VECTORS):
                sums[p * BLOCK_VECTORS + j] = vfma(
                    value, vread_whole(type, right, (p * depth + k) * PANEL + j * LANES),
                    sums[p * BLOCK_VECTORS + j])
                if j * LANES * size_of(type) % CACHE_LINE == 0:
                    prefetch_far(ahead[p] + k * line + j * LANES * size_of(type))
    for j in range(panels * BLOCK_VECTORS):
        vstore(to + j * LANES, vload(to + j * LANES) + sums[j])


cdef inline void panels_of_type(int type, const FewRows* product, const char* next_slab) noexcept nogil:
    cdef idx count = product.columns // PANEL, panel
    for panel from 0 <= panel <= count - PANELS by PANELS:
        add_panels(type, PANELS, product, panel, next_slab)
    for panel in range(count - count % PANELS, count):
        add_panels(type, 1, product, panel, next_slab)


cdef inline outlined gemv_by_panels(const FewRows* product, const char* next_slab) noexcept nogil:
    """There must be one row, and a packed right factor of whole panels. `next_slab` may be null."""
    if not is_half(product.right.type):
        panels_of_type(real_type(), product, next_slab)
    elif product.right.type == FLOAT16:
        panels_of_type(FLOAT16, product, next_slab)
    else:
        panels_of_type(BFLOAT16, product, next_slab)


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
