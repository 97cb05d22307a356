# The product of rows and panels of integers, with a block of the result in the registers.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.lookahead cimport Lookahead, fetch_some
from fastnorm._native.common.quantized cimport block_of_terms, column_words, words_for
from fastnorm._native.common.product cimport (
    BLOCK_ROWS, BLOCK_VECTORS, MOST_ROWS, PANEL, Product, takes_six_rows)
from fastnorm._native.simd.bits cimport vint_add
from fastnorm._native.simd.integer cimport (
    BYTE_DOT_SATURATES, HAS_BYTE_DOT, vdot_bytes, vdot_pairs, vsigned_bytes, vto_real,
    vunsigned_bytes, vword)
from fastnorm._native.simd.tiles cimport BYTE_STEP
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch_far, real, vec, vfma, vload, vsplat, vstore, vzero)
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.integers.byte_tiles cimport add_tiles, untile
from fastnorm.blas.integers.formats cimport BYTES, INT16, PAIRS, SPLIT_BYTES, Format, Traits, traits_of
from fastnorm.blas.integers.pairing cimport pairs_among, pairs_words, vadd_halves
from fastnorm.blas.paired cimport PAIRED_ROWS, fetch_ahead, opaque, paired_rows

cdef extern from * nogil:
    """
    static const real NO_SUMS[REGISTERS / 8 * LANES] __attribute__((aligned(CACHE_LINE)));
    """
    const real* NO_SUMS

cdef enum:
    FEWEST_PAIRED_ROWS = 12

cdef struct IntegerProduct:
    Format format
    const real** left  # [tap][row], with two more rows that can be read
    const real* right  # [panel][tap][block][word][column]
    real* result  # [row][column], with room for two more rows
    idx rows, columns, pitch, taps, tap_pitch
    idx depth, block, column_words
    Lookahead* lookahead  # may be null

# What the microkernel sums: `steps` words from `left_at` on, of each of `taps` taps.
cdef struct IntegerBlock:
    const real** left
    const real* right
    real* result
    const char* ahead
    idx left_at, steps, taps, ahead_step
    bint accumulates


cdef inline void add_step(int format, int rows, int vectors, vec* sums, const real** left, idx at,
                          const vec* weights, bint odd) noexcept nogil:
    cdef vec word
    cdef int i, j
    for i in range(rows):
        word = vword(left[i] + at)
        if format == SPLIT_BYTES:
            word = vunsigned_bytes(word, odd)
        for j in range(vectors):
            if format == BYTES:
                sums[i * vectors + j] = vdot_bytes(sums[i * vectors + j], word, weights[j])
            else:
                sums[i * vectors + j] = vdot_pairs(sums[i * vectors + j], word, weights[j])


cdef inline void store_sums(int format, int rows, int vectors, const IntegerProduct* product,
                            const IntegerBlock* block, idx row, const vec* sums,
                            const real** left) noexcept nogil:
    cdef idx pitch = product.pitch, scale_at = product.block >> 1
    cdef real* result = block.result + row * pitch
    cdef const real* scales = block.right
    # The first block adds zeros. With a branch, the compiler would keep the sums in memory.
    cdef const real* earlier = result if block.accumulates else <real*>NO_SUMS
    cdef idx earlier_pitch = pitch if block.accumulates else 0
    cdef vec value, scale
    cdef int i, j
    for i in range(rows):
        if traits_of(format).has_scales:
            scale = vsplat(left[i][scale_at])
        for j in range(vectors):
            value = sums[i * vectors + j]
            if traits_of(format).has_scales:
                value = vfma(vto_real(value) * vload(scales + j * LANES), scale, vload(earlier + j * LANES))
            vstore(result + j * LANES, value)
        result, earlier = result + pitch, earlier + earlier_pitch


cdef inline void microkernel(int format, int rows, int vectors, const IntegerProduct* product,
                             const IntegerBlock* block, idx row) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef vec weights[BLOCK_VECTORS]
    cdef const real* left[BLOCK_ROWS]
    cdef idx width = vectors * LANES, steps = block.steps, ahead_step = block.ahead_step, tap, k
    cdef Traits traits = traits_of(format)
    cdef const real* right = block.right + (2 * width if traits.has_scales else 0)
    cdef const char* ahead = block.ahead
    cdef int i, j, place
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    for tap in range(1 if traits.has_scales else block.taps):
        for i in range(rows):
            left[i] = block.left[tap * product.tap_pitch + row + i] + block.left_at
        for k in range(steps):
            for place in range(traits.passes_per_word):
                for j in range(vectors):
                    weights[j] = vload(right + j * LANES)
                    if format == SPLIT_BYTES:
                        weights[j] = vsigned_bytes(weights[j], place)
                add_step(format, rows, vectors, sums, left, k, weights, place)
            prefetch_far(ahead)
            if vectors * sizeof(vec) > 128:
                prefetch_far(ahead + (ahead_step >> 1))
            right, ahead = right + width, ahead + ahead_step
    store_sums(format, rows, vectors, product, block, row, sums, left)


cdef inline void tiled_microkernel(int rows, int vectors, const IntegerProduct* product,
                                   const IntegerBlock* block, idx row) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef const real* left[BLOCK_ROWS]
    cdef idx steps = block.steps, ahead_step = block.ahead_step, tap, k
    cdef const real* right = block.right
    cdef const char* ahead = block.ahead
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    for tap in range(block.taps):
        for i in range(rows):
            left[i] = block.left[tap * product.tap_pitch + row + i]
        for k from 0 <= k < steps by 2:
            add_tiles(rows, vectors, sums, left, k, right)
            prefetch_far(ahead)
            right, ahead = right + 2 * vectors * LANES, ahead + 2 * ahead_step
    untile(rows, vectors, sums, sums)
    store_sums(BYTES, rows, vectors, product, block, row, sums, left)


cdef inline void sum_tiled_rows(int vectors, const IntegerProduct* product,
                                IntegerBlock* block) noexcept nogil:
    cdef idx row = 0, left_over, taken
    block.ahead_step = ceil_div(vectors * sizeof(vec), ceil_div(product.rows, BLOCK_ROWS))
    while row < product.rows:
        left_over = product.rows - row
        taken = 6 if takes_six_rows(left_over) else 4 if left_over > 2 else 2
        if taken == 6:
            tiled_microkernel(6, vectors, product, block, row)
        elif taken == 4:
            tiled_microkernel(4, vectors, product, block, row)
        else:
            tiled_microkernel(2, vectors, product, block, row)
        row += taken
        block.ahead += block.taps * block.steps * block.ahead_step


cdef inline void sum_tiled_panel(const IntegerProduct* product, IntegerBlock* block,
                                 idx width) noexcept nogil:
    """It is apart from `sum_panel`, where a further branch makes GCC spill in the loops of x86."""
    if width == PANEL:
        sum_tiled_rows(BLOCK_VECTORS, product, block)
    elif width == 3 * LANES:
        sum_tiled_rows(3, product, block)
    elif width == 2 * LANES:
        sum_tiled_rows(2, product, block)
    else:
        sum_tiled_rows(1, product, block)


cdef inline void start_paired_sums(int rows, int vectors, const IntegerProduct* product,
                                   const IntegerBlock* block, idx row, vec* sums,
                                   const real** left) noexcept nogil:
    cdef vec excess
    cdef int i, j
    for i in range(rows):
        left[i] = block.left[row + i] + block.left_at
        excess = vword(left[i] + (product.block >> 1) + 1)
        for j in range(vectors):
            sums[i * vectors + j] = vint_add(excess, vload(block.right + (vectors + j) * LANES))


cdef inline void paired_microkernel(int rows, int vectors, const IntegerProduct* product,
                                    const IntegerBlock* block, idx row) noexcept nogil:
    cdef vec sums[PAIRED_ROWS * BLOCK_VECTORS]
    cdef vec b1[BLOCK_VECTORS]
    cdef vec b2[BLOCK_VECTORS]
    cdef const real* left[PAIRED_ROWS]
    cdef idx width = vectors * LANES, steps = block.steps, third = pairs_among(steps), k
    cdef idx ahead_step = block.ahead_step
    cdef const real* right = block.right + 2 * width
    cdef const real* second = opaque(right + third * width)
    cdef const real* plain = opaque(right + 2 * third * width)
    cdef const char* ahead = block.ahead
    cdef vec a1, a2
    cdef int i, j
    start_paired_sums(rows, vectors, product, block, row, sums, left)
    for k in range(third):
        for j in range(vectors):
            b1[j], b2[j] = vload(right + j * LANES), vload(second + j * LANES)
        for i in range(rows):
            a1, a2 = vword(left[i] + k), vword(left[i] + (third + k))
            for j in range(vectors):
                sums[i * vectors + j] = vdot_pairs(sums[i * vectors + j], vadd_halves(a1, b2[j]),
                                                   vadd_halves(a2, b1[j]))
        fetch_ahead(ahead, ahead_step)
        for j in range(vectors):
            b1[j] = vload(plain + j * LANES)
        add_step(INT16, rows, vectors, sums, left, 2 * third + k, b1, False)
        right, second, plain, ahead = right + width, second + width, plain + width, ahead + ahead_step
    for k in range(3 * third, steps):
        for j in range(vectors):
            b1[j] = vload(plain + j * LANES)
        add_step(INT16, rows, vectors, sums, left, k, b1, False)
        plain += width
    store_sums(INT16, rows, vectors, product, block, row, sums, left)


cdef inline void sum_paired_rows(int vectors, const IntegerProduct* product,
                                 IntegerBlock* block) noexcept nogil:
    cdef idx row = 0
    block.ahead_step = ceil_div(3 * vectors * sizeof(vec), ceil_div(product.rows, PAIRED_ROWS))
    while row < product.rows:
        if product.lookahead:
            fetch_some(product.lookahead)
        if paired_rows(product.rows - row) == 5:
            paired_microkernel(5, vectors, product, block, row)
            row += 5
        else:
            paired_microkernel(4, vectors, product, block, row)
            row += 4
        block.ahead += pairs_among(block.steps) * block.ahead_step


cdef inline void sum_rows(int format, int vectors, const IntegerProduct* product,
                          IntegerBlock* block) noexcept nogil:
    """The blocks of rows share fetching the next piece."""
    cdef idx row = 0, left_over, words = block.taps * block.steps
    block.ahead_step = ceil_div(vectors * sizeof(vec), ceil_div(product.rows, BLOCK_ROWS))
    while row < product.rows:
        left_over = product.rows - row
        if product.lookahead:
            fetch_some(product.lookahead)
        if takes_six_rows(left_over):
            microkernel(format, 6, vectors, product, block, row)
            row += 6
        elif left_over > 1:
            microkernel(format, 4, vectors, product, block, row)
            row += 4
        else:
            microkernel(format, 1, vectors, product, block, row)
            row += 1
        block.ahead += words * block.ahead_step


cdef inline void sum_panel(int format, const IntegerProduct* product, IntegerBlock* block,
                           idx width) noexcept nogil:
    if width == PANEL:
        sum_rows(format, BLOCK_VECTORS, product, block)
    elif BLOCK_VECTORS > 2 and width == 3 * LANES:
        sum_rows(format, 3, product, block)
    elif BLOCK_VECTORS > 2 and width == 2 * LANES:
        sum_rows(format, 2, product, block)
    else:
        sum_rows(format, 1, product, block)


# Each format has a function of its own, which leaves the compiler more registers for it.
cdef inline outlined sum_int16(const IntegerProduct* product, IntegerBlock* block, idx width) noexcept nogil:
    sum_panel(INT16, product, block, width)


cdef inline outlined sum_paired(const IntegerProduct* product, IntegerBlock* block, idx width) noexcept nogil:
    if width == PANEL:
        sum_paired_rows(BLOCK_VECTORS, product, block)
    elif BLOCK_VECTORS > 2 and width == 3 * LANES:
        sum_paired_rows(3, product, block)
    else:
        sum_paired_rows(2, product, block)


cdef inline outlined sum_exactly(const IntegerProduct* product, IntegerBlock* block,
                                 idx width) noexcept nogil:
    if BYTE_STEP == 2 and product.format == BYTES:
        sum_tiled_panel(product, block, width)
    elif HAS_BYTE_DOT and product.format == BYTES:
        sum_panel(BYTES, product, block, width)
    elif BYTE_DOT_SATURATES and product.format == SPLIT_BYTES:
        sum_panel(SPLIT_BYTES, product, block, width)
    else:
        sum_panel(PAIRS, product, block, width)


cdef inline void sum_block(const IntegerProduct* product, IntegerBlock* block, idx width) noexcept nogil:
    if pairs_words() and product.rows >= FEWEST_PAIRED_ROWS and width > LANES:
        sum_paired(product, block, width)
    else:
        sum_int16(product, block, width)


cdef inline outlined multiply_integers(const IntegerProduct* product) noexcept nogil:
    """It goes panel by panel, so that the right factor is read in the order in which it lies."""
    cdef idx size = product.block // 2 + 2
    cdef idx column, width, tap, first
    cdef IntegerBlock block = IntegerBlock(product.left, product.right, NULL, NULL, 0,
                                           product.column_words // product.taps, product.taps, 0, False)
    for column from 0 <= column < product.columns by PANEL:
        width, block.result = min(PANEL, product.columns - column), product.result + column
        if not traits_of(product.format).has_scales:
            block.ahead = <const char*>(block.right + product.column_words * width)
            sum_exactly(product, &block, width)
            block.right += product.column_words * width
            continue
        block.taps, block.accumulates = 1, False
        for tap in range(product.taps):
            block.left, block.left_at = product.left + tap * product.tap_pitch, 0
            for first from 0 <= first < product.depth by product.block:
                block.steps = words_for(min(product.block, product.depth - first))
                block.ahead = <const char*>(block.right + max(size, 64) * width)
                sum_block(product, &block, width)
                block.right, block.accumulates = block.right + size * width, True
                block.left_at += product.block // 2 + LANES


cdef inline outlined multiply_int16(const Product* floats, int _form) noexcept nogil:
    """It stands in for the product of floats. The result needs room for two more rows."""
    cdef const real* left[MOST_ROWS + BLOCK_ROWS]
    cdef idx row
    for row in range(floats.rows + 2):
        left[row] = floats.left + floats.starts[min(row, floats.rows - 1)]
    cdef IntegerProduct product = IntegerProduct(
        INT16, &left[0], floats.right, floats.result, floats.rows, floats.columns, floats.pitch, 1, 0,
        floats.depth, block_of_terms(floats.depth), column_words(floats.depth), floats.lookahead)
    multiply_integers(&product)
