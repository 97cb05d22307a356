# Winograd's product at one position, of transformed inputs that lie as [strip][tile][channel].
#
# That is the order in which they are both written and read, which matters because they overflow the
# L2 cache. And the tiles are at fixed offsets, so a narrow block can be tall and fill the registers.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.lookahead cimport fetch_some
from fastnorm._native.common.product cimport BLOCK_ROWS, BLOCK_VECTORS, PANEL, Product, add_term
from fastnorm._native.conv.winograd_strips cimport STRIP_CHANNELS
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vload, vstore, vzero)

cdef struct PanelCursor:
    const real* left
    const real* right
    real* result
    const char* ahead
    idx depth, strip_pitch, pitch, ahead_step, left_ahead
    bint accumulates


cdef inline void multiply_block(int rows, int vectors, PanelCursor* cursor) noexcept nogil:
    """Multiplies one block, and moves the cursor on to the next."""
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef const real* tiles[BLOCK_ROWS * BLOCK_VECTORS]
    cdef const real* strip = cursor.left
    cdef const real* right = cursor.right
    cdef const real* left
    cdef const real* end
    cdef real* result = cursor.result
    cdef idx remaining = cursor.depth
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    while True:
        left, end = strip, strip + min(remaining, STRIP_CHANNELS)
        if cursor.left_ahead:
            for i in range(rows):
                prefetch_far(strip + cursor.left_ahead + i * STRIP_CHANNELS)
        while True:
            prefetch_far(cursor.ahead)
            # With few tiles, one fetch for each term would skip lines of a wide panel.
            if vectors * sizeof(vec) > 2 * CACHE_LINE:
                prefetch_far(cursor.ahead + (cursor.ahead_step >> 1))
            for i in range(rows):
                tiles[i] = left + i * STRIP_CHANNELS
            add_term(rows, vectors, sums, tiles, 0, right)
            left, right, cursor.ahead = left + 1, right + vectors * LANES, cursor.ahead + cursor.ahead_step
            if left == end:
                break
        strip, remaining = strip + cursor.strip_pitch, remaining - STRIP_CHANNELS
        if remaining <= 0:
            break
    if cursor.accumulates:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = sums[i * vectors + j] + vload(result + j * LANES)
            result += cursor.pitch
    for i in range(rows):
        for j in range(vectors):
            vstore(cursor.result + j * LANES, sums[i * vectors + j])
        cursor.result += cursor.pitch
    cursor.left += rows * STRIP_CHANNELS


cdef inline void multiply_panel(int vectors, const Product* product, idx column, idx strip_pitch,
                                idx left_ahead) noexcept nogil:
    cdef int tall = min(BLOCK_ROWS * BLOCK_VECTORS // vectors, 12)
    cdef idx width = vectors * LANES, first, rows
    cdef PanelCursor cursor
    cursor.strip_pitch, cursor.pitch, cursor.left_ahead = strip_pitch, product.pitch, left_ahead
    cursor.ahead_step = ceil_div(width * sizeof(real), ceil_div(product.rows, tall))
    for first from 0 <= first < product.depth by product.depth_block:
        cursor.depth, cursor.accumulates = min(product.depth_block, product.depth - first), first > 0
        cursor.left = product.left + first // STRIP_CHANNELS * strip_pitch
        cursor.right = product.right + column * product.depth + first * width
        cursor.result = product.result + column
        # Filters lie in the order of use, so the blocks share fetching the next panel.
        cursor.ahead, rows = <const char*>(cursor.right + max(cursor.depth, 64) * width), product.rows
        while rows > 0:
            if product.lookahead:
                fetch_some(product.lookahead)
            if tall > 6 and rows >= tall - 1:
                multiply_block(tall, vectors, &cursor)
                rows -= tall
            elif rows > 8 or 4 < rows <= 6:
                multiply_block(6, vectors, &cursor)
                rows -= 6
            elif rows > 2:
                multiply_block(4, vectors, &cursor)
                rows -= 4
            else:
                multiply_block(2, vectors, &cursor)
                rows -= 2


cdef inline outlined multiply_strips(const Product* product, idx strip_pitch, idx left_ahead) noexcept nogil:
    """The depth's blocks are whole strips. It may read and write one row more than there are.

    Unless `left_ahead` is 0, it fetches the inputs that lie so much further on.
    """
    cdef idx column, vectors
    for column from 0 <= column < product.columns by PANEL:
        vectors = (product.columns - column) // LANES
        if vectors >= BLOCK_VECTORS:
            multiply_panel(BLOCK_VECTORS, product, column, strip_pitch, left_ahead)
        elif BLOCK_VECTORS > 2 and vectors == 3:
            multiply_panel(3, product, column, strip_pitch, left_ahead)
        elif BLOCK_VECTORS > 2 and vectors == 2:
            multiply_panel(2, product, column, strip_pitch, left_ahead)
        else:
            multiply_panel(1, product, column, strip_pitch, left_ahead)
        left_ahead = 0
