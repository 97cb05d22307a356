# The matrix product over a packed right factor, with a block of the result in the registers.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.lookahead cimport fetch_some
from fastnorm._native.common.product cimport (
    BLOCK_ROWS, BLOCK_VECTORS, NO_TAPS, PANEL, TAPS_LEFT, TAPS_RIGHT, Product, add_term)
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vload, vstore, vzero)
from fastnorm._native.runtime.job cimport outlined


cdef inline void microkernel(int rows, int vectors, int form, const Product* product, idx row,
                             idx first, idx depth, const real* right, real* result,
                             const char* ahead, idx ahead_step) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef const real* left[BLOCK_ROWS]
    cdef const idx* taps = product.taps
    cdef idx pitch = product.pitch, k
    cdef int i, j
    for i in range(rows):
        left[i] = product.left + product.starts[min(row + i, product.rows - 1)]
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    for k in range(first, first + depth):
        add_term(rows, vectors, sums, left, taps[k] if form == TAPS_LEFT else k,
                 right + (taps[k] if form == TAPS_RIGHT else 0))
        if form != TAPS_RIGHT:
            prefetch_far(ahead)
            # With few rows, one fetch for each k would skip lines of a wide panel.
            if vectors * sizeof(vec) > 2 * CACHE_LINE:
                prefetch_far(ahead + (ahead_step >> 1))
            ahead += ahead_step
            right += vectors * LANES
    if first or product.accumulates:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = sums[i * vectors + j] + vload(result + i * pitch + j * LANES)
    for i in range(rows):
        for j in range(vectors):
            vstore(result + i * pitch + j * LANES, sums[i * vectors + j])


cdef inline void multiply_panel(int vectors, int form, const Product* product,
                                idx column) noexcept nogil:
    cdef idx width = vectors * LANES, rows = product.rows, first, depth, row, left_over
    cdef idx ahead_step = ceil_div(width * sizeof(real), ceil_div(rows, BLOCK_ROWS))
    cdef const real* right = product.right + column * (1 if form == TAPS_RIGHT else product.depth)
    cdef const char* ahead
    cdef real* result
    for first from 0 <= first < product.depth by product.depth_block:
        depth = min(product.depth_block, product.depth - first)
        # Filters lie in the order of use, so the blocks of rows share fetching the next piece.
        ahead = <const char*>(right + max(depth, 64) * width)
        if product.next_right and column + width == product.columns:
            ahead = <const char*>product.next_right
        row = 0
        while row < rows:
            result = product.result + row * product.pitch + column
            left_over = rows - row
            if product.lookahead:
                fetch_some(product.lookahead)
            # Two blocks of four rows keep the units busier than six rows and two.
            if left_over > 8 or 4 < left_over <= 6:
                microkernel(6, vectors, form, product, row, first, depth, right, result, ahead, ahead_step)
                row += 6
            elif left_over > 2:
                microkernel(4, vectors, form, product, row, first, depth, right, result, ahead, ahead_step)
                row += 4
            else:
                microkernel(2, vectors, form, product, row, first, depth, right, result, ahead, ahead_step)
                row += 2
            ahead += depth * ahead_step
        if form != TAPS_RIGHT:
            right += depth * width


cdef inline void multiply_panels(const Product* product, int form) noexcept nogil:
    cdef idx column, vectors
    for column from 0 <= column < product.columns by PANEL:
        vectors = (product.columns - column) // LANES
        if vectors >= BLOCK_VECTORS:
            multiply_panel(BLOCK_VECTORS, form, product, column)
        elif BLOCK_VECTORS > 2 and vectors == 3:
            multiply_panel(3, form, product, column)
        elif BLOCK_VECTORS > 2 and vectors == 2:
            multiply_panel(2, form, product, column)
        else:
            multiply_panel(1, form, product, column)


cdef inline outlined multiply_plain(const Product* product) noexcept nogil:
    multiply_panels(product, NO_TAPS)


cdef inline outlined multiply_taps_left(const Product* product) noexcept nogil:
    multiply_panels(product, TAPS_LEFT)


cdef inline outlined multiply_taps_right(const Product* product) noexcept nogil:
    multiply_panels(product, TAPS_RIGHT)


cdef inline outlined multiply(const Product* product, int form) noexcept nogil:
    """Compute ``result = left @ right``."""
    if form == NO_TAPS:
        multiply_plain(product)
    elif form == TAPS_LEFT:
        multiply_taps_left(product)
    else:
        multiply_taps_right(product)
