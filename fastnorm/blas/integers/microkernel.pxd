# The product of rows and panels of integers, with a block of the result in the registers.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.lookahead cimport Lookahead, fetch_some
from fastnorm._native.common.quantized cimport block_of_terms, column_words, words_for
from fastnorm._native.common.product cimport BLOCK_ROWS, BLOCK_VECTORS, PANEL, Product
from fastnorm._native.simd.bits cimport vint_subtract
from fastnorm._native.simd.integer cimport (
    BYTE_DOT_SATURATES, HAS_BYTE_DOT, vdot_bytes, vdot_pairs, vnibbles, vsigned_bytes, vto_real,
    vunsigned_bytes, vword)
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch_far, real, vec, vfma, vload, vsplat, vstore, vzero)
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.paired cimport PAIRED_ROWS, fetch_ahead, opaque, paired_rows

# Zen adds integers in twice as many units as multiply them. Without VNNI, the sums keep those busy already.
cdef extern from * nogil:
    """
    #if defined(FN_VNNI) && defined(FN_AVX512)
    #define pairs_words() __builtin_cpu_is("amd")
    #else
    #define pairs_words() 0
    #endif
    static const real NO_SUMS[REGISTERS / 8 * LANES] __attribute__((aligned(CACHE_LINE)));
    #define vadd_halves(a, b) ((vec)((fn_shorts)(a) + (fn_shorts)(b)))
    """
    bint pairs_words()
    const real* NO_SUMS
    vec vadd_halves(vec, vec)

# The first two have units, and give floats. NIBBLES are the right factor's: after its units a block has
# their offsets, and then four steps in each word. The others give exact sums of int32, the last three
# of rows of unsigned bytes. SPLIT_BYTES takes the factors of BYTES, and widens the even and the odd ones.
cdef enum Format:
    INT16, NIBBLES, PAIRS, BYTES, SPLIT_BYTES, DEPTHWISE

cdef enum:
    MOST_ROWS = 240
    FEWEST_PAIRED_ROWS = 12

cdef struct Factors:
    Format format
    const real** left  # [tap][row], with two more rows that can be read
    const real* right  # [panel][tap][block][word][column]
    real* result  # [row][column], with room for two more rows
    idx rows, columns, pitch, taps, tap_pitch
    idx depth, block, column_size  # the last counts a column's words
    Lookahead* lookahead  # may be null

# What the microkernel sums: `steps` words from `left_at` on, of each of `taps` taps.
cdef struct Piece:
    const real** left
    const real* right
    real* result
    const char* ahead
    idx left_at, steps, taps, ahead_step
    bint accumulates


cdef inline void add_step(int format, int rows, int vectors, vec* sums, const real** left, idx at,
                          const vec* factors, bint odd) noexcept nogil:
    cdef vec word
    cdef int i, j
    for i in range(rows):
        word = vword(left[i] + at)
        if format == SPLIT_BYTES:
            word = vunsigned_bytes(word, odd)
        for j in range(vectors):
            if format == BYTES:
                sums[i * vectors + j] = vdot_bytes(sums[i * vectors + j], word, factors[j])
            else:
                sums[i * vectors + j] = vdot_pairs(sums[i * vectors + j], word, factors[j])


cdef inline void store_sums(int format, int rows, int vectors, const Factors* all, const Piece* piece,
                            idx row, const vec* sums, const real** left) noexcept nogil:
    cdef idx pitch = all.pitch, units_at = all.block >> 1
    cdef real* result = piece.result + row * pitch
    cdef const real* units = piece.right
    # The first block adds zeros. With a branch, the compiler would keep the sums in memory.
    cdef const real* earlier = result if piece.accumulates else <real*>NO_SUMS
    cdef idx earlier_pitch = pitch if piece.accumulates else 0
    cdef vec value, unit
    cdef int i, j
    for i in range(rows):
        if format < PAIRS:
            unit = vsplat(left[i][units_at])
        for j in range(vectors):
            value = sums[i * vectors + j]
            if format < PAIRS:
                value = vfma(vto_real(value) * vload(units + j * LANES), unit, vload(earlier + j * LANES))
            vstore(result + j * LANES, value)
        result, earlier = result + pitch, earlier + earlier_pitch


cdef inline void microkernel(int format, int rows, int vectors, const Factors* all, const Piece* piece,
                             idx row) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef vec factors[BLOCK_VECTORS]
    cdef const real* left[BLOCK_ROWS]
    cdef idx width = vectors * LANES, steps = piece.steps, ahead_step = piece.ahead_step, tap, k
    cdef const real* head = piece.right
    cdef const real* right = head + (2 * width if format < PAIRS else 0)
    cdef const char* ahead = piece.ahead
    cdef int i, j, place
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    for tap in range(piece.taps if format >= PAIRS else 1):
        for i in range(rows):
            left[i] = piece.left[tap * all.tap_pitch + row + i] + piece.left_at
        for k from 0 <= k < steps by (4 if format == NIBBLES else 1):
            for place in range(4 if format == NIBBLES else 2 if format == SPLIT_BYTES else 1):
                for j in range(vectors):
                    factors[j] = vload(right + j * LANES)
                    if format == NIBBLES:
                        factors[j] = vnibbles(factors[j], place, vload(head + width + j * LANES))
                    elif format == SPLIT_BYTES:
                        factors[j] = vsigned_bytes(factors[j], place)
                add_step(format, rows, vectors, sums, left, k + place * (format == NIBBLES), factors, place)
            prefetch_far(ahead)
            if vectors * sizeof(vec) > 128:
                prefetch_far(ahead + (ahead_step >> 1))
            right, ahead = right + width, ahead + ahead_step
    store_sums(format, rows, vectors, all, piece, row, sums, left)


cdef inline void paired_microkernel(int rows, int vectors, const Factors* all, const Piece* piece,
                                    idx row) noexcept nogil:
    """As in blas/paired.pxd. Sums of integers may wrap on the way, and still end as the plain ones do."""
    cdef vec sums[PAIRED_ROWS * BLOCK_VECTORS]
    cdef vec ones[BLOCK_VECTORS]
    cdef vec others[BLOCK_VECTORS]
    cdef const real* left[PAIRED_ROWS]
    cdef idx width = vectors * LANES, steps = piece.steps, third = steps // 3, k
    cdef idx ahead_step = piece.ahead_step
    cdef const real* right = piece.right + 2 * width
    cdef const real* second = opaque(right + third * width)
    cdef const real* plain = opaque(right + 2 * third * width)
    cdef const char* ahead = piece.ahead
    cdef vec one, other
    cdef int i, j
    for i in range(rows):
        left[i] = piece.left[row + i] + piece.left_at
        one = vint_subtract(vzero(), vword(left[i] + (all.block >> 1) + 1))
        for j in range(vectors):
            sums[i * vectors + j] = vint_subtract(one, vload(piece.right + width + j * LANES))
    for k in range(third):
        for j in range(vectors):
            ones[j], others[j] = vload(right + j * LANES), vload(second + j * LANES)
        for i in range(rows):
            one, other = vword(left[i] + k), vword(left[i] + (third + k))
            for j in range(vectors):
                sums[i * vectors + j] = vdot_pairs(sums[i * vectors + j], vadd_halves(one, others[j]),
                                                   vadd_halves(other, ones[j]))
        fetch_ahead(ahead, ahead_step)
        for j in range(vectors):
            ones[j] = vload(plain + j * LANES)
        add_step(INT16, rows, vectors, sums, left, 2 * third + k, ones, False)
        right, second, plain, ahead = right + width, second + width, plain + width, ahead + ahead_step
    for k in range(3 * third, steps):
        for j in range(vectors):
            ones[j] = vload(plain + j * LANES)
        add_step(INT16, rows, vectors, sums, left, k, ones, False)
        plain += width
    store_sums(INT16, rows, vectors, all, piece, row, sums, left)


cdef inline void sum_paired_rows(int vectors, const Factors* all, Piece* piece) noexcept nogil:
    cdef idx row = 0
    piece.ahead_step = ceil_div(3 * vectors * sizeof(vec), ceil_div(all.rows, PAIRED_ROWS))
    while row < all.rows:
        if all.lookahead:
            fetch_some(all.lookahead)
        if paired_rows(all.rows - row) == 5:
            paired_microkernel(5, vectors, all, piece, row)
            row += 5
        else:
            paired_microkernel(4, vectors, all, piece, row)
            row += 4
        piece.ahead += piece.steps // 3 * piece.ahead_step


cdef inline void sum_rows(int format, int vectors, const Factors* all, Piece* piece) noexcept nogil:
    """The blocks of rows share fetching the next piece."""
    cdef idx row = 0, left_over, words = piece.taps * piece.steps // (4 if format == NIBBLES else 1)
    piece.ahead_step = ceil_div(vectors * sizeof(vec), ceil_div(all.rows, BLOCK_ROWS))
    while row < all.rows:
        left_over = all.rows - row
        if all.lookahead:
            fetch_some(all.lookahead)
        if left_over > 8 or 4 < left_over <= 6:
            microkernel(format, 6, vectors, all, piece, row)
            row += 6
        elif left_over > 1:
            microkernel(format, 4, vectors, all, piece, row)
            row += 4
        else:
            microkernel(format, 1, vectors, all, piece, row)
            row += 1
        piece.ahead += words * piece.ahead_step


cdef inline void sum_panel(int format, const Factors* all, Piece* piece, idx width) noexcept nogil:
    if width == PANEL:
        sum_rows(format, BLOCK_VECTORS, all, piece)
    elif BLOCK_VECTORS > 2 and width == 3 * LANES:
        sum_rows(format, 3, all, piece)
    elif BLOCK_VECTORS > 2 and width == 2 * LANES:
        sum_rows(format, 2, all, piece)
    else:
        sum_rows(format, 1, all, piece)


# Each form has a function of its own, which leaves the compiler more registers for it.
cdef inline outlined sum_narrow(const Factors* all, Piece* piece, idx width) noexcept nogil:
    sum_panel(INT16, all, piece, width)


cdef inline outlined sum_paired(const Factors* all, Piece* piece, idx width) noexcept nogil:
    if width == PANEL:
        sum_paired_rows(BLOCK_VECTORS, all, piece)
    elif BLOCK_VECTORS > 2 and width == 3 * LANES:
        sum_paired_rows(3, all, piece)
    else:
        sum_paired_rows(2, all, piece)


cdef inline outlined sum_nibbles(const Factors* all, Piece* piece, idx width) noexcept nogil:
    sum_panel(NIBBLES, all, piece, width)


cdef inline outlined sum_exactly(const Factors* all, Piece* piece, idx width) noexcept nogil:
    if HAS_BYTE_DOT and all.format == BYTES:
        sum_panel(BYTES, all, piece, width)
    elif BYTE_DOT_SATURATES and all.format == SPLIT_BYTES:
        sum_panel(SPLIT_BYTES, all, piece, width)
    else:
        sum_panel(PAIRS, all, piece, width)


cdef inline void sum_block(const Factors* all, Piece* piece, idx width) noexcept nogil:
    if all.format == NIBBLES:
        sum_nibbles(all, piece, width)
    elif pairs_words() and all.rows >= FEWEST_PAIRED_ROWS and width > LANES:
        sum_paired(all, piece, width)
    else:
        sum_narrow(all, piece, width)


cdef inline outlined multiply_integers(const Factors* all) noexcept nogil:
    """Panel by panel, so that the right factor is read in the order in which it lies."""
    cdef idx size = all.block // 2 + 2 if all.format == INT16 else all.block // 8 + 2
    cdef idx column, width, tap, first
    cdef Piece piece = Piece(all.left, all.right, NULL, NULL, 0, all.column_size // all.taps, all.taps, 0,
                             False)
    for column from 0 <= column < all.columns by PANEL:
        width, piece.result = min(PANEL, all.columns - column), all.result + column
        if all.format >= PAIRS:
            piece.ahead = <const char*>(piece.right + all.column_size * width)
            sum_exactly(all, &piece, width)
            piece.right += all.column_size * width
            continue
        piece.taps, piece.accumulates = 1, False
        for tap in range(all.taps):
            piece.left, piece.left_at = all.left + tap * all.tap_pitch, 0
            for first from 0 <= first < all.depth by all.block:
                piece.steps = words_for(min(all.block, all.depth - first))
                piece.ahead = <const char*>(piece.right + max(size, 64) * width)
                sum_block(all, &piece, width)
                piece.right, piece.accumulates = piece.right + size * width, True
                piece.left_at += all.block // 2 + LANES


cdef inline outlined multiply_int16(const Product* product, int _form) noexcept nogil:
    """In place of the product of floats. The result needs room for two more rows."""
    cdef const real* left[MOST_ROWS + BLOCK_ROWS]
    cdef idx row
    for row in range(product.rows + 2):
        left[row] = product.left + product.starts[min(row, product.rows - 1)]
    cdef Factors all = Factors(INT16, &left[0], product.right, product.result, product.rows, product.columns,
                               product.pitch, 1, 0, product.depth, block_of_terms(product.depth),
                               column_words(product.depth), product.lookahead)
    multiply_integers(&all)
