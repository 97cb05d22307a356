# Sums of rows that are rounded to int16, times weights of 4 or 8 bits.
#
# Each group of 32 terms of a row has a scale of its own, and its sums are exact. So a row's result does not
# depend on its batch. The rows lie as [slab][row][group]. A group has its pairs of terms, in the order of
# `pair_place`, then its scale, and then the negated sum of its terms, which the zero points multiply.
# Where the dot product is of signed bytes, it has the tiles of split_rows.pxd in place of the pairs.

from libc.math cimport NAN
from libc.string cimport memcpy, memset

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.product cimport BLOCK_ROWS
from fastnorm._native.simd.bits cimport vint_add, vint_multiply, vint_subtract
from fastnorm._native.simd.integer cimport (
    BYTE_DOT_IS_SIGNED, vdot_pairs, vnibbles, vpairs, vround_low, vto_real, vunsigned_bytes, vword)
from fastnorm._native.simd.tiles cimport vsplit_into_tile
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch, prefetch_far, real, vabs, vat_least, vec, vfma, vlargest, vload, vsplat, vstore,
    vsum, vunzip, vzero)
from fastnorm._native.runtime.job cimport FLOAT32, outlined
from fastnorm.blas.integers.pairing cimport vsubtract_halves
from fastnorm.blas.nibbles.split_rows cimport OFFSETS_AT, add_group, middle_of, write_columns
from fastnorm.blas.nibbles.weights cimport (
    FETCHED_AHEAD, MOST_DIRECT_ROWS, STRIP, STRIP_VECTORS, TILE_PITCH, Weights, block_at, codes_at, scales_at,
    zeros_at)

cdef enum:
    GROUP = 32
    GROUP_PAIRS = GROUP // 2
    GROUP_WORDS = GROUP_PAIRS + 2
    # A strip's panel of so many groups stays in the first cache. Each has its pairs and then its scales.
    SLAB_GROUPS = 128 // LANES
    SLAB_TERMS = SLAB_GROUPS * GROUP
    SLAB_WORDS = SLAB_GROUPS * GROUP_WORDS
    PANEL_GROUP_WORDS = (GROUP_PAIRS + 1) * STRIP
    LARGEST_TERM = 32766 - 128 * BYTE_DOT_IS_SIGNED

cdef struct RoundedRows:
    const real* data
    idx count, slab_step


cdef inline idx rounded_words(idx rows, idx depth) noexcept nogil:
    """The last block of rows may read past them."""
    return (ceil_div(depth, SLAB_TERMS) * rows + BLOCK_ROWS) * SLAB_WORDS


cdef inline size_t pair_place(int bits, size_t word, int place) noexcept nogil:
    """Return where a row has the terms for the codes at `place` in both halves of a group's `word`."""
    cdef size_t words = LANES * bits // 16  # of codes, for one vector of pairs
    return word // words * LANES + place * words + word % words


cdef inline vec pair_of_codes(int bits, vec words, int place) noexcept nogil:
    return vnibbles(words, place, vzero()) if bits == 4 else vunsigned_bytes(words, place)


cdef inline void round_group(int bits, real* to, const real* x) noexcept nogil:
    """A group that is not finite gets NaN as its scale."""
    cdef vec sizes = vzero(), sums = vzero(), low, high
    cdef int k, _round
    for k from 0 <= k < GROUP by LANES:
        sizes = vat_least(vabs(vload(x + k)), sizes)
    cdef real scale = max(vlargest(sizes) * <real>(1.0 / <double>LARGEST_TERM), <real>2e-38)
    cdef vec inverse = vsplat(1) / vsplat(scale)
    for k from 0 <= k < GROUP by 2 * LANES:
        low, high = vround_low(vload(x + k) * inverse), vround_low(vload(x + k + LANES) * inverse)
        sums = sums + ((vround_low(vzero()) - low) + (vround_low(vzero()) - high))
        if BYTE_DOT_IS_SIGNED:
            vstore(to + k // 2, vsplit_into_tile(low, high, bits == 4))
            continue
        # The terms of a pair are half a word of codes apart.
        for _round in range(3 if bits == 4 else 2):
            low, high = vunzip(low, high, False), vunzip(low, high, True)
        vstore(to + k // 2, vpairs(low, high))
    cdef real total = vsum(sums)
    cdef int whole = <int>total if total == total else 0
    to[GROUP_PAIRS] = scale if total == total else NAN
    memcpy(to + GROUP_PAIRS + 1, &whole, sizeof(int))


cdef inline outlined round_row(const Weights* weights, real* to, idx slab_step, const real* x) noexcept nogil:
    cdef real last[GROUP]
    cdef const real* terms
    cdef real* words
    cdef size_t group
    for group in range(<size_t>ceil_div(weights.depth, GROUP)):
        terms = x + group * GROUP
        words = to + group // SLAB_GROUPS * slab_step + group % SLAB_GROUPS * GROUP_WORDS
        if group == <size_t>weights.depth // GROUP:
            memset(last, 0, sizeof(last))
            terms = <real*>memcpy(last, terms, weights.depth % GROUP * sizeof(real))
        if weights.bits == 4:
            round_group(4, words, terms)
        else:
            round_group(8, words, terms)


cdef inline void add_pairs(int rows, vec* sums, const real* left, const vec* pairs) noexcept nogil:
    cdef vec terms
    cdef int i, j
    for i in range(rows):
        terms = vword(left + i * SLAB_WORDS)
        for j in range(STRIP_VECTORS):
            sums[i * STRIP_VECTORS + j] = vdot_pairs(sums[i * STRIP_VECTORS + j], terms, pairs[j])


cdef inline void add_scaled(int rows, real* result, const vec* sums, const real* left,
                            const vec* scales) noexcept nogil:
    cdef real* to
    cdef vec scale
    cdef int i, j
    for i in range(rows):
        scale = vsplat(left[i * SLAB_WORDS + GROUP_PAIRS])
        for j in range(STRIP_VECTORS):
            to = result + i * TILE_PITCH + j * LANES
            vstore(to, vfma(vto_real(sums[i * STRIP_VECTORS + j]) * scales[j], scale, vload(to)))


cdef inline void add_codes(int bits, int rows, const Weights* weights, const real* left, idx column,
                           idx first, real* result) noexcept nogil:
    """Add a slab of one strip, straight from its codes."""
    cdef vec sums[MOST_DIRECT_ROWS * STRIP_VECTORS]
    cdef vec vectors[STRIP_VECTORS]
    cdef const real* words = codes_at(weights, column, first)
    cdef idx scale_size = 4 if weights.scale_type == FLOAT32 else 2, k, block
    cdef int word, place, i, j
    for k from first <= k < min(first + SLAB_TERMS, weights.depth) by GROUP:
        block = block_at(weights, column, k)
        prefetch(weights.scales + (block + FETCHED_AHEAD // 4) * scale_size)
        for j in range(STRIP_VECTORS):
            vectors[j] = zeros_at(bits, weights, block + j * LANES)
            if BYTE_DOT_IS_SIGNED:
                vectors[j] = vint_subtract(vectors[j], middle_of(bits))
            for i in range(rows):
                sums[i * STRIP_VECTORS + j] = vint_multiply(vectors[j],
                                                            vword(left + i * SLAB_WORDS + GROUP_PAIRS + 1))
        if BYTE_DOT_IS_SIGNED:
            for j from 0 <= j < bits * STRIP by 16:
                prefetch(words + FETCHED_AHEAD + j)
            add_group(bits, rows, sums, left, SLAB_WORDS, words)
            words += bits * STRIP
        for word in range(0 if BYTE_DOT_IS_SIGNED else bits):
            for j from 0 <= j < STRIP by 16:
                prefetch(words + FETCHED_AHEAD + j)
            for place in range(16 // bits):
                for j in range(STRIP_VECTORS):
                    vectors[j] = pair_of_codes(bits, vload(words + j * LANES), place)
                add_pairs(rows, sums, left + pair_place(bits, word, place), vectors)
            words += STRIP
        for j in range(STRIP_VECTORS):
            vectors[j] = scales_at(weights, block + j * LANES)
        add_scaled(rows, result, sums, left, vectors)
        left += GROUP_WORDS


cdef inline void add_strips(int bits, int rows, Weights weights, const RoundedRows* left, idx column,
                            idx columns, real* result) noexcept nogil:
    """It reads the codes in the order in which they lie. No store can alias its own copy of `weights`."""
    cdef const real* slab
    cdef idx c, first
    for c from 0 <= c < columns by STRIP:
        slab = left.data
        for first from 0 <= first < weights.depth by SLAB_TERMS:
            add_codes(bits, rows, &weights, slab, column + c, first, result + c)
            slab += left.slab_step


cdef inline void add_few_rows(int bits, const Weights* weights, const RoundedRows* left, idx column,
                              idx columns, real* result) noexcept nogil:
    if left.count == 1:
        add_strips(bits, 1, weights[0], left, column, columns, result)
    elif left.count == 2:
        add_strips(bits, 2, weights[0], left, column, columns, result)
    else:
        add_strips(bits, 4, weights[0], left, column, columns, result)


cdef inline void widen_strip(int bits, const Weights* weights, idx column, idx first, idx groups,
                             real* panel) noexcept nogil:
    """Write a slab's codes less their zero points, as pairs of int16 or as bytes."""
    cdef const real* words = codes_at(weights, column, first)
    cdef vec zeros, codes
    cdef idx group, block
    cdef int word, place, j
    for group in range(groups):
        block = block_at(weights, column, first + group * GROUP)
        for j from 0 <= j < STRIP by LANES:
            vstore(panel + GROUP_PAIRS * STRIP + j, scales_at(weights, block + j))
            zeros = zeros_at(bits, weights, block + j)
            if BYTE_DOT_IS_SIGNED:
                write_columns(bits, panel, words, zeros, j)
            for word in range(bits):
                codes = vload(words + word * STRIP + j)
                prefetch_far(words + (weights.column_words + word) * STRIP + j)
                for place in range(0 if BYTE_DOT_IS_SIGNED else 16 // bits):
                    vstore(panel + pair_place(bits, word, place) * STRIP + j,
                           vsubtract_halves(pair_of_codes(bits, codes, place), vpairs(zeros, zeros)))
        words, panel = words + bits * STRIP, panel + PANEL_GROUP_WORDS


cdef inline void add_offsets(int rows, vec* sums, const real* left, const real* offsets) noexcept nogil:
    cdef vec term
    cdef int i
    for i in range(rows * STRIP_VECTORS):
        term = vword(left + i // STRIP_VECTORS * SLAB_WORDS + GROUP_PAIRS + 1)
        sums[i] = vint_add(sums[i], vint_multiply(vload(offsets + i % STRIP_VECTORS * LANES), term))


cdef inline void add_panel(int rows, const real* left, const real* panel, idx groups, bint has_offsets,
                           real* result) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * STRIP_VECTORS]
    cdef vec vectors[STRIP_VECTORS]
    cdef idx _group, k
    cdef int step, j
    for _group in range(groups):
        for j in range(rows * STRIP_VECTORS):
            sums[j] = vzero()
        if BYTE_DOT_IS_SIGNED:
            add_group(0, rows, sums, left, SLAB_WORDS, panel)
            if has_offsets:
                add_offsets(rows, sums, left, panel + OFFSETS_AT)
        for k from 0 <= k < (0 if BYTE_DOT_IS_SIGNED else GROUP_PAIRS) by 2:
            for step in range(2):
                for j in range(STRIP_VECTORS):
                    vectors[j] = vload(panel + (k + step) * STRIP + j * LANES)
                add_pairs(rows, sums, left + k + step, vectors)
        for j in range(STRIP_VECTORS):
            vectors[j] = vload(panel + GROUP_PAIRS * STRIP + j * LANES)
        add_scaled(rows, result, sums, left, vectors)
        left, panel = left + GROUP_WORDS, panel + PANEL_GROUP_WORDS


cdef inline outlined add_panel_rows(idx rows, const real* left, const real* panel, idx groups,
                                    bint has_offsets, real* result) noexcept nogil:
    while rows > 4:
        add_panel(BLOCK_ROWS, left, panel, groups, has_offsets, result)
        rows, left = rows - BLOCK_ROWS, left + BLOCK_ROWS * SLAB_WORDS
        result += BLOCK_ROWS * TILE_PITCH
    while rows > 0:
        add_panel(2, left, panel, groups, has_offsets, result)
        rows, left, result = rows - 2, left + 2 * SLAB_WORDS, result + 2 * TILE_PITCH


cdef inline outlined add_many_rows(const Weights* weights, const RoundedRows* left, idx column, idx columns,
                                   real* result, real* panel) noexcept nogil:
    cdef const real* slab = left.data
    cdef idx first, groups, c
    for first from 0 <= first < weights.depth by SLAB_TERMS:
        groups = min(<idx>SLAB_GROUPS, ceil_div(weights.depth - first, GROUP))
        for c from 0 <= c < columns by STRIP:
            if weights.bits == 4:
                widen_strip(4, weights, column + c, first, groups, panel)
            else:
                widen_strip(8, weights, column + c, first, groups, panel)
            add_panel_rows(left.count, slab, panel, groups, weights.bits == 8 and weights.zeros, result + c)
        slab += left.slab_step


cdef inline outlined sum_rounded_rows(const Weights* weights, const RoundedRows* left, idx column,
                                      idx columns, real* result, real* panel) noexcept nogil:
    """The result must be zeros, and needs room for one more row, whose sums are of no use."""
    if left.count > MOST_DIRECT_ROWS:
        add_many_rows(weights, left, column, columns, result, panel)
    elif weights.bits == 4:
        add_few_rows(4, weights, left, column, columns, result)
    else:
        add_few_rows(8, weights, left, column, columns, result)
