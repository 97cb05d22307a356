# The product of one block of rotated rows and one of a panel, with some rows of the result in the registers.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.product cimport BLOCK_ROWS, BLOCK_VECTORS, PANEL, takes_six_rows
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vand, vint, vor
from fastnorm._native.simd.bytes cimport vadd_byte_pairs
from fastnorm._native.simd.integer cimport (
    BYTE_DOT_IS_SIGNED, BYTE_DOT_SATURATES, vdot_bytes, vdot_pairs, vto_real, vword)
from fastnorm._native.simd.tiles cimport BYTE_STEP
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vfma, vload, vsplat, vstore, vzero)
from fastnorm.blas.integers.byte_tiles cimport add_tiles, untile
from fastnorm.blas.paired cimport opaque
from fastnorm.blas.rotated.layout cimport (
    LEAST_MULTIPLIER, MULTIPLIER_BITS, ROW_PITCH, RUN_WORDS, SCALE_AT, block_words)

cdef struct ByteBlock:
    const real* left  # with two more rows that can be read
    const real* right
    real* result  # with room for two more rows
    const real** earlier  # for each row, what its sums are added to from `earlier_at` on
    idx rows, words, pitch, earlier_at


cdef inline void add_step(int rows, vec* sums, const real* left, const real* right) noexcept nogil:
    cdef vec weights[BLOCK_VECTORS]
    cdef vec word
    cdef int i, j
    for j in range(BLOCK_VECTORS):
        weights[j] = vload(right + j * LANES)
    for i in range(rows):
        word = vword(left + i * ROW_PITCH)
        for j in range(BLOCK_VECTORS):
            if BYTE_DOT_SATURATES:
                sums[i * BLOCK_VECTORS + j] = vadd_byte_pairs(sums[i * BLOCK_VECTORS + j], word, weights[j])
            else:
                sums[i * BLOCK_VECTORS + j] = vdot_bytes(sums[i * BLOCK_VECTORS + j], word, weights[j])


cdef inline vec excess_at(const real* words) noexcept nogil:
    return vand(vload(words), vint(~MULTIPLIER_BITS)) if BYTE_DOT_SATURATES else vload(words)


cdef inline void end_run(int rows, real* totals, const vec* sums, const real* excesses) noexcept nogil:
    """Add sums in int16, times their multipliers."""
    cdef vec multipliers
    cdef int i, j, at
    for j in range(BLOCK_VECTORS):
        multipliers = vor(vand(vload(excesses + j * LANES), vint(MULTIPLIER_BITS)),
                          vint(LEAST_MULTIPLIER * 0x10001))
        for i in range(rows):
            at = i * BLOCK_VECTORS + j
            vstore(totals + at * LANES, vdot_pairs(vload(totals + at * LANES), sums[at], multipliers))


cdef inline void start_run(int rows, vec* sums, const real* excesses) noexcept nogil:
    cdef int i, j
    for i in range(rows):
        for j in range(BLOCK_VECTORS):
            sums[i * BLOCK_VECTORS + j] = vzero() if BYTE_DOT_IS_SIGNED else excess_at(excesses + j * LANES)


cdef inline void add_half_run(int rows, vec* sums, const real* left, const real* right) noexcept nogil:
    """The compiler would not unroll a loop over these."""
    add_step(rows, sums, left, right)
    add_step(rows, sums, left + 1, right + PANEL)
    add_step(rows, sums, left + 2, right + 2 * PANEL)
    add_step(rows, sums, left + 3, right + 3 * PANEL)


cdef inline void sum_by_tiles(int rows, vec* sums, const real* left, const real* right, idx words,
                              const char* ahead, idx ahead_step) noexcept nogil:
    """It has an array of its own, since the compiler would keep `sums` in memory."""
    cdef vec tiled[BLOCK_ROWS * BLOCK_VECTORS]
    cdef const real* starts[BLOCK_ROWS]
    cdef idx k
    cdef int i
    for i in range(rows):
        starts[i] = left + i * ROW_PITCH
    start_run(rows, tiled, NULL)
    for k from 0 <= k < words by 2:
        add_tiles(rows, BLOCK_VECTORS, tiled, starts, k, right + k * PANEL)
        prefetch_far(ahead)
        ahead += ahead_step
    untile(rows, BLOCK_VECTORS, sums, tiled)


cdef inline void microkernel(int rows, const ByteBlock* block, idx row, const char* ahead,
                             idx lines) noexcept nogil:
    """Each RUN_WORDS steps fetch `lines` cache lines from `ahead` on."""
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef vec room[BLOCK_ROWS * BLOCK_VECTORS]
    # Sums in int16 take all the registers, so their totals are kept in memory.
    cdef real* totals = <real*>opaque(<real*>&room[0])
    cdef const real* left = block.left + row * ROW_PITCH
    cdef const real* right = block.right + PANEL
    cdef const real* earlier
    cdef vec scale, total
    cdef idx words = block.words, k, _line
    cdef int i, j
    if BYTE_DOT_SATURATES:
        for i in range(rows * BLOCK_VECTORS):
            vstore(totals + i * LANES, vzero())
    else:
        start_run(rows, sums, right)
        right += PANEL
    if BYTE_STEP == 2:
        sum_by_tiles(rows, sums, left, right, words, ahead, lines * (2 * CACHE_LINE // RUN_WORDS))
    for k from 0 <= k < (words if BYTE_STEP == 1 else 0) by RUN_WORDS:
        if BYTE_DOT_SATURATES:
            start_run(rows, sums, right)
            right += PANEL
        add_half_run(rows, sums, left + k, right)
        add_half_run(rows, sums, left + k + 4, right + 4 * PANEL)
        totals = <real*>opaque(totals)
        if BYTE_DOT_SATURATES:
            end_run(rows, totals, sums, opaque(right) - PANEL)
        right += RUN_WORDS * PANEL
        for _line in range(lines):
            prefetch_far(ahead)
            ahead += CACHE_LINE
    totals = <real*>opaque(totals)
    for i in range(rows):
        scale, earlier = vsplat(left[i * ROW_PITCH + SCALE_AT]), block.earlier[row + i] + block.earlier_at
        for j in range(BLOCK_VECTORS):
            total = (vload(totals + (i * BLOCK_VECTORS + j) * LANES) if BYTE_DOT_SATURATES
                     else sums[i * BLOCK_VECTORS + j])
            total = vto_real(total) * vload(block.right + j * LANES)
            vstore(block.result + (row + i) * block.pitch + j * LANES,
                   vfma(total, scale, vload(earlier + j * LANES)))


cdef inline outlined multiply_block(const ByteBlock* given) noexcept nogil:
    """The groups of rows share fetching the next weights."""
    cdef ByteBlock block = given[0]
    cdef idx size = block_words(4 * block.words) * PANEL, runs = block.words // RUN_WORDS, row = 0, left_over
    cdef idx lines = ceil_div(size * sizeof(real), CACHE_LINE * runs * ceil_div(block.rows, BLOCK_ROWS))
    cdef const char* ahead = <const char*>(block.right + size)
    while row < block.rows:
        left_over = block.rows - row
        if takes_six_rows(left_over):
            microkernel(6, &block, row, ahead, lines)
            row += 6
        elif left_over > 1:
            microkernel(4, &block, row, ahead, lines)
            row += 4
        else:
            microkernel(BYTE_STEP, &block, row, ahead, lines)
            row += 1
        ahead += runs * lines * CACHE_LINE
