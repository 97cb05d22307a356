# The matrix product over a packed right factor, with a block of the result in the registers.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.lookahead cimport fetch_some
from fastnorm._native.common.product cimport (
    BLOCK_ROWS, BLOCK_VECTORS, NO_TAPS, PANEL, TAPS_LEFT, TAPS_RIGHT, Product, add_term, takes_six_rows)
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vload, vstore, vzero)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, outlined
from fastnorm.blas.matrix cimport is_half, size_of, vread_whole

# A right factor of a half type. The first block of rows widens each piece of a panel in its registers, and
# leaves it in `widened` for the other blocks.
cdef struct Widening:
    int type
    real* widened  # room for `depth_block` rows of a panel

# Some terms of a panel, and the memory to fetch while they are summed.
cdef struct Piece:
    idx first, depth
    const char* right
    real* widened
    const char* ahead
    idx ahead_step


cdef inline void microkernel(int type, int rows, int vectors, int form, const Product* product, idx row,
                             Piece piece, real* result) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef const real* left[BLOCK_ROWS]
    cdef const idx* taps = product.taps
    cdef const char* ahead = piece.ahead
    cdef const char* halves = piece.right
    cdef real* right = piece.widened if is_half(type) else <real*>piece.right
    cdef idx pitch = product.pitch, first = piece.first, ahead_step = piece.ahead_step, k
    cdef int i, j
    for i in range(rows):
        left[i] = product.left + product.starts[min(row + i, product.rows - 1)]
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    for k in range(first, first + piece.depth):
        for j in range(vectors if is_half(type) else 0):
            vstore(right + j * LANES, vread_whole(type, halves, j * LANES))
        add_term(rows, vectors, sums, left, taps[k] if form == TAPS_LEFT else k,
                 right + (taps[k] if form == TAPS_RIGHT else 0))
        if form != TAPS_RIGHT:
            prefetch_far(ahead)
            # With few rows, one fetch for each k would skip lines of a wide panel.
            if vectors * LANES * size_of(type) > 2 * CACHE_LINE:
                prefetch_far(ahead + (ahead_step >> 1))
            ahead += ahead_step
            right, halves = right + vectors * LANES, halves + vectors * LANES * size_of(type)
    if first or product.accumulates:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = sums[i * vectors + j] + vload(result + i * pitch + j * LANES)
    for i in range(rows):
        for j in range(vectors):
            vstore(result + i * pitch + j * LANES, sums[i * vectors + j])


cdef inline idx multiply_block(int type, int vectors, int form, const Product* product, idx row, idx column,
                               Piece piece) noexcept nogil:
    """Return how many rows it took."""
    cdef real* result = product.result + row * product.pitch + column
    cdef idx left_over = product.rows - row
    if takes_six_rows(left_over):
        microkernel(type, 6, vectors, form, product, row, piece, result)
        return 6
    if left_over > 2:
        microkernel(type, 4, vectors, form, product, row, piece, result)
        return 4
    microkernel(type, 2, vectors, form, product, row, piece, result)
    return 2


cdef inline void multiply_panel(int vectors, int form, const Product* product, idx column,
                                const Widening* widening) noexcept nogil:
    cdef idx width = vectors * LANES, size = 2 if widening else sizeof(real), first, row
    cdef const char* right = (<const char*>product.right
                              + column * (1 if form == TAPS_RIGHT else product.depth) * size)
    cdef Piece piece
    piece.ahead_step = ceil_div(width * size, ceil_div(product.rows, BLOCK_ROWS))
    piece.widened = widening.widened if widening else NULL
    for first from 0 <= first < product.depth by product.depth_block:
        piece.first, piece.depth, piece.right = first, min(product.depth_block, product.depth - first), right
        # Filters lie in the order of use, so the blocks of rows share fetching the next piece.
        piece.ahead = right + max(piece.depth, 64) * width * size
        if product.next_right and column + width == product.columns:
            piece.ahead = <const char*>product.next_right
        row = 0
        if widening:
            if widening.type == FLOAT16:
                row = multiply_block(FLOAT16, vectors, form, product, 0, column, piece)
            else:
                row = multiply_block(BFLOAT16, vectors, form, product, 0, column, piece)
            piece.right, piece.ahead = <char*>piece.widened, piece.ahead + piece.depth * piece.ahead_step
        while row < product.rows:
            if product.lookahead:
                fetch_some(product.lookahead)
            row += multiply_block(real_type(), vectors, form, product, row, column, piece)
            piece.ahead += piece.depth * piece.ahead_step
        if form != TAPS_RIGHT:
            right += piece.depth * width * size


cdef inline void multiply_panels(const Product* product, int form, const Widening* widening) noexcept nogil:
    cdef idx column, vectors
    for column from 0 <= column < product.columns by PANEL:
        vectors = (product.columns - column) // LANES
        if vectors >= BLOCK_VECTORS:
            multiply_panel(BLOCK_VECTORS, form, product, column, widening)
        elif BLOCK_VECTORS > 2 and vectors == 3:
            multiply_panel(3, form, product, column, widening)
        elif BLOCK_VECTORS > 2 and vectors == 2:
            multiply_panel(2, form, product, column, widening)
        else:
            multiply_panel(1, form, product, column, widening)


cdef inline outlined multiply_plain(const Product* product) noexcept nogil:
    multiply_panels(product, NO_TAPS, NULL)


cdef inline outlined multiply_halves(const Product* product, Widening widening) noexcept nogil:
    """This is `multiply_plain`, with the same bits, for a right factor of a half type."""
    multiply_panels(product, NO_TAPS, &widening)


cdef inline outlined multiply_taps_left(const Product* product) noexcept nogil:
    multiply_panels(product, TAPS_LEFT, NULL)


cdef inline outlined multiply_taps_right(const Product* product) noexcept nogil:
    multiply_panels(product, TAPS_RIGHT, NULL)


cdef inline outlined multiply(const Product* product, int form) noexcept nogil:
    """Compute ``result = left @ right``."""
    if form == NO_TAPS:
        multiply_plain(product)
    elif form == TAPS_LEFT:
        multiply_taps_left(product)
    else:
        multiply_taps_right(product)
