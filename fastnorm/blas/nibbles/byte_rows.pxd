# Sums of rows that are rounded to bytes, times weights of 4 bits.
#
# As in by_integers.pxd, each group of 32 terms has a scale of its own and exact sums, and the rows lie as
# [slab][row][group]. A group has its even terms, its odd terms, its scale, and then its negated sum, which
# the zero points multiply. If they are all the middle code, it has that product instead.
#
# AVX2 sums either half of a group in int16, which holds 16 * 15 * 127.

from libc.math cimport NAN
from libc.string cimport memcpy, memset

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.product cimport BLOCK_ROWS
from fastnorm._native.runtime.job cimport FLOAT32, outlined
from fastnorm._native.simd.bits cimport vint, vint_multiply
from fastnorm._native.simd.bytes cimport vadd_both_halves, vadd_byte_pairs, vbyte_pairs, vpeak
from fastnorm._native.simd.integer cimport (
    BYTE_DOT_IS_SIGNED, BYTE_DOT_SATURATES, vbyte_nibbles, vdot_bytes, vput_bytes, vround_low, vto_real,
    vword)
from fastnorm._native.simd.tiles cimport BYTE_STEP, vcleared, vsubtract_bytes, vtile_columns
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch, prefetch_far, real, vabs, vat_least, vec, vfma, vload, vsplat, vstore, vsum, vunzip,
    vzero)
from fastnorm.blas.integers.byte_tiles cimport add_tiles, untile
from fastnorm.blas.nibbles.by_integers cimport GROUP, RoundedRows
from fastnorm.blas.nibbles.weights cimport (
    FETCHED_AHEAD, MOST_DIRECT_ROWS, STRIP, STRIP_VECTORS, TILE_PITCH, Weights, block_at, codes_at, scales_at,
    zeros_at)
from fastnorm.blas.paired cimport opaque

cdef enum:
    STEPS = GROUP // 4
    # These are the places of a group's scale and sum in a row, and of its scales and zero points in a panel.
    SCALE_PLACE = STEPS
    ZERO_PLACE = STEPS + 1
    PLACES = STEPS + 2
    # A strip's panel of so many groups stays in the first cache.
    PANEL_GROUPS = 192 // LANES
    PANEL_TERMS = PANEL_GROUPS * GROUP
    BYTE_ROW_WORDS = PANEL_GROUPS * PLACES
    BYTE_PANEL_WORDS = BYTE_ROW_WORDS * STRIP
    LARGEST_BYTE = 127


cdef inline idx byte_words(idx rows, idx depth) noexcept nogil:
    """The last block of rows may read past them."""
    return (ceil_div(depth, PANEL_TERMS) * rows + BLOCK_ROWS) * BYTE_ROW_WORDS


cdef inline void round_terms(real* to, const real* x, int zero) noexcept nogil:
    """A group that is not finite gets NaN as its scale."""
    cdef vec sizes = vzero(), sums = vzero(), low, high
    cdef int k
    for k from 0 <= k < GROUP by LANES:
        sizes = vat_least(vabs(vload(x + k)), sizes)
    cdef real scale = max(vpeak(sizes) * <real>(1.0 / <double>LARGEST_BYTE), <real>2e-38)
    cdef vec inverse = vsplat(1) / vsplat(scale)
    for k from 0 <= k < GROUP by 2 * LANES:
        low, high = vround_low(vload(x + k) * inverse), vround_low(vload(x + k + LANES) * inverse)
        sums = sums + ((vround_low(vzero()) - low) + (vround_low(vzero()) - high))
        vput_bytes(<char*>to + k // 2, vunzip(low, high, False), LANES)
        vput_bytes(<char*>to + (GROUP + k) // 2, vunzip(low, high, True), LANES)
    cdef real total = vsum(sums)
    cdef int whole = <int>total * zero if total == total else 0
    to[<int>SCALE_PLACE] = scale if total == total else NAN
    memcpy(to + ZERO_PLACE, &whole, sizeof(int))


cdef inline outlined round_to_byte_row(const Weights* weights, real* to, idx slab_step,
                                       const real* x) noexcept nogil:
    cdef real last[GROUP]
    cdef const real* terms
    cdef size_t group
    for group in range(<size_t>ceil_div(weights.depth, GROUP)):
        terms = x + group * GROUP
        if group == <size_t>weights.depth // GROUP:
            memset(last, 0, sizeof(last))
            terms = <real*>memcpy(last, terms, weights.depth % GROUP * sizeof(real))
        round_terms(to + group // PANEL_GROUPS * slab_step + group % PANEL_GROUPS * PLACES, terms,
                    1 if weights.zeros else 8)


cdef inline vec codes_of_step(const real* words, int step) noexcept nogil:
    """The low halves of a group's bytes go with the even terms."""
    return vbyte_nibbles(vload(words + step % (STEPS // 2) * STRIP), step // (STEPS // 2))


cdef inline void add_byte_step(bint is_panel, int rows, int step, vec* sums, const real* left,
                               const real* right) noexcept nogil:
    cdef vec codes[STRIP_VECTORS]
    cdef vec word
    cdef int i, j, at
    for j in range(STRIP_VECTORS):
        codes[j] = (vload(right + step * STRIP + j * LANES) if is_panel
                    else codes_of_step(right + j * LANES, step))
    for i in range(rows):
        word = vword(left + i * BYTE_ROW_WORDS + step)
        for j in range(STRIP_VECTORS):
            at = i * STRIP_VECTORS + j
            if BYTE_DOT_SATURATES:
                sums[at] = vadd_byte_pairs(sums[at], codes[j], word) if step else vbyte_pairs(codes[j], word)
            elif BYTE_DOT_IS_SIGNED:
                sums[at] = vdot_bytes(sums[at], word, codes[j])
            else:
                sums[at] = vdot_bytes(sums[at], codes[j], word)


cdef inline void add_byte_steps(bint is_panel, int rows, vec* sums, const real* left,
                                const real* right) noexcept nogil:
    """The compiler would not unroll a loop over these."""
    add_byte_step(is_panel, rows, 0, sums, left, right)
    add_byte_step(is_panel, rows, 4, sums, left, right)
    add_byte_step(is_panel, rows, 1, sums, left, right)
    add_byte_step(is_panel, rows, 5, sums, left, right)
    add_byte_step(is_panel, rows, 2, sums, left, right)
    add_byte_step(is_panel, rows, 6, sums, left, right)
    add_byte_step(is_panel, rows, 3, sums, left, right)
    add_byte_step(is_panel, rows, 7, sums, left, right)


cdef inline void add_byte_tiles(int rows, vec* sums, const real* left, const real* panel) noexcept nogil:
    cdef const real* starts[BLOCK_ROWS]
    cdef int step, i
    for i in range(rows):
        starts[i] = left + i * BYTE_ROW_WORDS
    for step from 0 <= step < STEPS by 2:
        add_tiles(rows, STRIP_VECTORS, sums, starts, step, panel + step * STRIP)
    untile(rows, STRIP_VECTORS, sums, sums)


cdef inline vec offset_of(const real* left, const real* zeros) noexcept nogil:
    """Return what the zero points add to a group's sums."""
    return vint_multiply(vload(zeros), vword(left + ZERO_PLACE)) if zeros else vword(left + ZERO_PLACE)


cdef inline void add_byte_group(bint is_panel, int rows, const real* left, const real* right,
                                const real* scales, const real* zeros, real* result) noexcept nogil:
    """`right` has a strip's codes or a panel, and `zeros` may be null."""
    cdef vec sums[BLOCK_ROWS * STRIP_VECTORS]
    cdef vec total, scale
    cdef const real* row
    cdef real* to
    cdef int i, j
    for i in range(0 if BYTE_DOT_SATURATES else rows):
        for j in range(STRIP_VECTORS):
            sums[i * STRIP_VECTORS + j] = vcleared() if is_panel and BYTE_DOT_IS_SIGNED else offset_of(
                left + i * BYTE_ROW_WORDS, zeros + j * LANES if zeros else NULL)
    if is_panel and BYTE_STEP == 2:
        add_byte_tiles(rows, sums, left, right)
    else:
        add_byte_steps(is_panel, rows, sums, left, right)
    # Or else the compiler keeps a second copy of the result on the stack.
    result = <real*>opaque(result)
    for i in range(rows):
        row = left + i * BYTE_ROW_WORDS
        scale = vsplat(row[<int>SCALE_PLACE])
        for j in range(STRIP_VECTORS):
            total, to = sums[i * STRIP_VECTORS + j], result + i * TILE_PITCH + j * LANES
            if BYTE_DOT_SATURATES:
                total = vadd_both_halves(offset_of(row, zeros + j * LANES if zeros else NULL), total)
            vstore(to, vfma(vto_real(total) * vload(scales + j * LANES), scale, vload(to)))


cdef inline void read_block(const Weights* weights, idx block, real* scales, real* zeros) noexcept nogil:
    cdef int j
    for j from 0 <= j < STRIP by LANES:
        vstore(scales + j, scales_at(weights, block + j))
        vstore(zeros + j, zeros_at(4, weights, block + j))


cdef inline void add_from_codes(int rows, Weights weights, const RoundedRows* left, idx column, idx columns,
                                real* result) noexcept nogil:
    """It reads the codes in the order in which they lie. No store can alias its own copy of `weights`."""
    cdef vec scales[STRIP_VECTORS]
    cdef vec zeros[STRIP_VECTORS]
    cdef idx scale_size = 4 if weights.scale_type == FLOAT32 else 2, c, first, k, block, line
    cdef const real* words
    cdef const real* terms
    for c from 0 <= c < columns by STRIP:
        words = codes_at(&weights, column + c, 0)
        for first from 0 <= first < weights.depth by PANEL_TERMS:
            terms = left.data + first // PANEL_TERMS * left.slab_step
            for k from first <= k < min(first + PANEL_TERMS, weights.depth) by GROUP:
                block = block_at(&weights, column + c, k)
                prefetch(weights.scales + (block + FETCHED_AHEAD // 4) * scale_size)
                for line from 0 <= line < STEPS // 2 * STRIP by 16:
                    prefetch(words + FETCHED_AHEAD + line)
                read_block(&weights, block, <real*>&scales[0], <real*>&zeros[0])
                add_byte_group(False, rows, terms, words, <real*>&scales[0],
                               <real*>&zeros[0] if weights.zeros else NULL, result + c)
                terms, words = terms + PLACES, words + STEPS // 2 * STRIP


cdef inline void split_codes(const Weights* weights, idx column, idx first, idx groups,
                             real* panel) noexcept nogil:
    """Write a slab of one strip as a panel, in which each code has a byte. A signed one is less its zero."""
    cdef const real* words = codes_at(weights, column, first)
    cdef vec codes, later, zeros
    cdef idx group, line
    cdef int step, i, j
    for group in range(groups):
        read_block(weights, block_at(weights, column, first + group * GROUP), panel + SCALE_PLACE * STRIP,
                   panel + ZERO_PLACE * STRIP)
        for line from 0 <= line < STEPS // 2 * STRIP by 16:
            prefetch_far(words + weights.column_words * STRIP + line)
        for step from 0 <= step < STEPS by BYTE_STEP:
            for j from 0 <= j < STRIP by LANES:
                codes, later = codes_of_step(words + j, step), codes_of_step(words + j, step + BYTE_STEP - 1)
                if BYTE_DOT_IS_SIGNED:
                    zeros = vint_multiply(vload(panel + ZERO_PLACE * STRIP + j), vint(0x01010101))
                    codes, later = vsubtract_bytes(codes, zeros), vsubtract_bytes(later, zeros)
                for i in range(BYTE_STEP):
                    vstore(panel + step * STRIP + j * BYTE_STEP + i * LANES, vtile_columns(codes, later, i))
        words, panel = words + STEPS // 2 * STRIP, panel + PLACES * STRIP


cdef inline void add_from_panel(int rows, bint has_zeros, const real* left, const real* panel, idx groups,
                                real* result) noexcept nogil:
    cdef idx _group
    for _group in range(groups):
        add_byte_group(True, rows, left, panel, panel + SCALE_PLACE * STRIP,
                       panel + ZERO_PLACE * STRIP if has_zeros else NULL, result)
        left, panel = left + PLACES, panel + PLACES * STRIP


cdef inline outlined add_rows_from_panel(idx rows, bint has_zeros, const real* left, const real* panel,
                                         idx groups, real* result) noexcept nogil:
    cdef idx taken
    while rows > 0:
        taken = BLOCK_ROWS if rows > 4 else 2
        if taken == 2:
            add_from_panel(2, has_zeros, left, panel, groups, result)
        elif has_zeros and not BYTE_DOT_IS_SIGNED:
            add_from_panel(BLOCK_ROWS, True, left, panel, groups, result)
        else:
            add_from_panel(BLOCK_ROWS, False, left, panel, groups, result)
        rows, left, result = rows - taken, left + taken * BYTE_ROW_WORDS, result + taken * TILE_PITCH


cdef inline outlined sum_byte_rows(const Weights* weights, const RoundedRows* left, idx column, idx columns,
                                   real* result, real* panel) noexcept nogil:
    """The result must be zeros, and needs room for one more row, whose sums are of no use."""
    cdef idx first, groups, c
    if left.count == 1:
        add_from_codes(1, weights[0], left, column, columns, result)
    elif left.count == 2:
        add_from_codes(2, weights[0], left, column, columns, result)
    elif left.count <= MOST_DIRECT_ROWS:
        add_from_codes(MOST_DIRECT_ROWS, weights[0], left, column, columns, result)
    else:
        for first from 0 <= first < weights.depth by PANEL_TERMS:
            groups = min(<idx>PANEL_GROUPS, ceil_div(weights.depth - first, GROUP))
            for c from 0 <= c < columns by STRIP:
                split_codes(weights, column + c, first, groups, panel)
                add_rows_from_panel(left.count, weights.zeros != NULL,
                                    left.data + first // PANEL_TERMS * left.slab_step, panel, groups,
                                    result + c)
