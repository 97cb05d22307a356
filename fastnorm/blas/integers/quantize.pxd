# Floats as 16-bit integers, in the layout of _native/common/quantized.pxd.
#
# No input can overflow a sum. A block of a row is scaled to a length of at most ROW_LENGTH, and a block of a
# column to at most COLUMN_LENGTH. Rounding moves each of at most 256 terms by under 1, and so a length by
# under 16, and the factor's own rounding adds under 1. By Cauchy-Schwarz a sum of any of the products is then
# below 32717 * 65017 < 2^31, and no term of a row passes 32717. A column's scale keeps its terms within
# ROW_LENGTH too. A block that is not finite gets NaN as its scale, whatever its integers are.
#
# Where the product pairs its words, a row's term is added to a column's, so each gets half of that range.

from libc.math cimport INFINITY, NAN, sqrt

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.quantized cimport block_of_terms, words_for
from fastnorm._native.common.product cimport MOST_TERMS, PANEL
from fastnorm._native.common.rows cimport scale_terms
from fastnorm._native.simd.bits cimport vand, vany, vint, vint_subtract, vis_less, vxor
from fastnorm._native.simd.integer cimport vdot_pairs, vpairs, vround_low
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vabs, vat_least, vec, vfma, vload, vload_some, vsplat, vsqrt,
    vstore, vsums, vtranspose, vzero)
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.integers.pairing cimport pairs_among, pairs_words
from fastnorm.blas.paired cimport opaque

cdef enum:
    ROW_LENGTH = 32700
    COLUMN_LENGTH = 65000


cdef inline real largest_term() noexcept nogil:
    return ROW_LENGTH // 2 if pairs_words() else <int>ROW_LENGTH


cdef inline vec is_unsure(vec squares) noexcept nogil:
    """Flag where a float32 sum of squares may have overflowed or vanished."""
    return vxor(vand(vis_less(vsplat(1e-30), squares), vis_less(squares, vsplat(INFINITY))), vint(-1))


cdef inline outlined measure_widely(real* scale, const real* x, idx step, idx terms,
                                    double length) noexcept nogil:
    """A scale is never so small that its reciprocal overflows, but it is 0 for zeros."""
    cdef double squares = 0, largest = 0
    cdef idx k
    for k in range(terms):
        squares += <double>x[k * step] * x[k * step]
        largest = max(largest, x[k * step], -x[k * step])
    scale[0] = 0 if squares == 0 else NAN if not squares < INFINITY else max(
        sqrt(squares) / length, largest / largest_term(), 2e-38)


cdef inline vec inverses_of(const real* scales) noexcept nogil:
    return vsplat(1) / vat_least(vsplat(2e-38), vload(scales))


cdef inline vec pair_of(vec low, vec high, vec inverse) noexcept nogil:
    return vpairs(vfma(low, inverse, vround_low(vzero())), vfma(high, inverse, vround_low(vzero())))


cdef inline outlined measure_unsure_rows(real* scales, const real* sums, const real* x, idx pitch, idx rows,
                                         idx terms) noexcept nogil:
    cdef idx row, k
    cdef vec sizes
    for row in range(rows):
        if not 1e-30 < sums[row] < INFINITY:
            sizes = vzero()
            for k from 0 <= k < terms by LANES:
                sizes = sizes + vabs(vload_some(x + row * pitch + k, terms - k))
            # Zeros are common, and their scale is right already.
            if vany(vis_less(vzero(), sizes)):
                measure_widely(scales + row, x + row * pitch, 1, terms, ROW_LENGTH)


cdef inline void add_squares(vec* squares, const real* x, idx pitch, idx rows, idx count) noexcept nogil:
    """Add the squares of up to two vectors of each row, and fetch those of the next rows."""
    cdef vec term
    cdef int row
    for row in range(LANES):
        if row < rows:
            term = vload_some(x, count)
            squares[row] = vfma(term, term, squares[row])
            term = vload_some(x + LANES, count - LANES) if count > LANES else vzero()
            squares[row] = vfma(term, term, squares[row])
            prefetch_far(x + LANES * pitch)
            if 2 * sizeof(vec) > CACHE_LINE:
                prefetch_far(x + LANES * pitch + LANES)
            x = opaque(x + pitch)


cdef inline void measure_rows(real* scales, const real* x, idx pitch, idx rows, idx terms) noexcept nogil:
    cdef vec squares[LANES]
    cdef real sums[LANES]
    cdef vec total, largest
    cdef idx whole = terms // (2 * LANES) * (2 * LANES), k
    cdef int row
    for row in range(LANES):
        squares[row] = vsplat(row >= rows)
    for k from 0 <= k < whole by 2 * LANES:
        add_squares(squares, x + k, pitch, rows, 2 * LANES)
    if whole < terms:
        add_squares(squares, x + whole, pitch, rows, terms - whole)
    if pairs_words():
        # No term's square is above the sum in its lane.
        vtranspose(squares)
        total = largest = squares[0]
        for row in range(1, LANES):
            total, largest = total + squares[row], vat_least(squares[row], largest)
        total = vat_least(largest * vsplat(4), total)
    else:
        total = vsums(squares)
    vstore(scales, vsqrt(total) * vsplat(1.0 / <double>ROW_LENGTH))
    if vany(is_unsure(total)):
        vstore(sums, total)
        measure_unsure_rows(scales, sums, x, pitch, rows, terms)


cdef inline void round_terms(real* words, idx to_pitch, const real* x, idx pitch, idx rows, idx count,
                             const real* inverses) noexcept nogil:
    """Write a vector of words for each row, from `count` terms."""
    cdef vec high
    cdef int row
    for row in range(LANES):
        if row < rows:
            high = vload_some(x + LANES, count - LANES) if count > LANES else vzero()
            vstore(words, pair_of(vload_some(x, count), high, vsplat(inverses[row])))
            words, x = <real*>opaque(words + to_pitch), opaque(x + pitch)


cdef inline void add_pair_products(vec* totals, const real* words, idx pitch, idx rows, idx pairs,
                                   idx count) noexcept nogil:
    cdef int row
    for row in range(LANES):
        if row < rows:
            totals[row] = vdot_pairs(totals[row], vload_some(words, count), vload(words + pairs))
            words = opaque(words + pitch)


cdef inline vec excesses_of(const real* words, idx pitch, idx rows, idx terms) noexcept nogil:
    """They are negated, so that a paired sum can start from them."""
    cdef vec totals[LANES]
    cdef idx pairs = pairs_among(words_for(terms)), whole = pairs // LANES * LANES, k
    cdef vec total = vzero()
    cdef int row
    for row in range(LANES):
        totals[row] = vzero()
    for k from 0 <= k < whole by LANES:
        add_pair_products(totals, words + k, pitch, rows, pairs, LANES)
    if whole < pairs:
        add_pair_products(totals, words + whole, pitch, rows, pairs, pairs - whole)
    vtranspose(totals)
    for row in range(LANES):
        total = vint_subtract(total, totals[row])
    return total


cdef inline void quantize_block(real* words, idx to_pitch, const real* x, idx pitch, idx rows, idx terms,
                                idx block) noexcept nogil:
    """Quantize one block of up to LANES rows. The inner loops run over the rows, as blocks may be short."""
    cdef real scales[LANES]
    cdef real inverses[LANES]
    cdef real excesses[LANES]
    cdef idx whole = terms // (2 * LANES) * (2 * LANES), k, row
    measure_rows(scales, x, pitch, rows, terms)
    vstore(inverses, inverses_of(scales))
    for k from 0 <= k < whole by 2 * LANES:
        round_terms(words + (k >> 1), to_pitch, x + k, pitch, rows, 2 * LANES, inverses)
    if whole < terms:
        round_terms(words + (whole >> 1), to_pitch, x + whole, pitch, rows, terms - whole, inverses)
    vstore(excesses, excesses_of(words, to_pitch, rows, terms) if pairs_words() else vzero())
    words += block >> 1
    for row in range(rows):
        words[0], (<int*>words)[1] = scales[row], (<int*>excesses)[row]
        words += to_pitch


cdef inline outlined quantize_rows(real* to, idx to_pitch, const real* x, idx pitch, idx rows, idx depth,
                                   idx block, const real* balance) noexcept nogil:
    cdef real balanced[LANES * MOST_TERMS]
    cdef idx step = MOST_TERMS if balance else pitch, top, first, terms
    cdef const real* corner
    cdef real* words
    for top from 0 <= top < rows by LANES:
        words = to + top * to_pitch
        for first from 0 <= first < depth by block:
            terms, corner = min(block, depth - first), x + top * pitch + first
            if balance:
                scale_terms(balanced, step, corner, pitch, min(LANES, rows - top), terms, balance + first)
                corner = balanced
            if rows - top >= LANES:
                quantize_block(words, to_pitch, corner, step, LANES, terms, block)
            else:
                quantize_block(words, to_pitch, corner, step, rows - top, terms, block)
            words += (block >> 1) + LANES


cdef inline void quantize_columns(real* to, const real* x, idx width, idx terms) noexcept nogil:
    """Quantize one vector of a panel's columns, over one block."""
    cdef vec squares = vzero(), largest = vzero(), term, inverse
    cdef real sums[LANES]
    cdef idx k, first, i
    for k in range(terms):
        term = vload(x + k * width)
        squares, largest = vfma(term, term, squares), vat_least(vabs(term), largest)
    vstore(to, vat_least(largest * vsplat(1.0 / largest_term()),
                         vsqrt(squares) * vsplat(1.0 / <double>COLUMN_LENGTH)))
    if vany(is_unsure(squares)):
        vstore(sums, squares)
        for i in range(LANES):
            if to[i] != 0 and not 1e-30 < sums[i] < INFINITY:
                measure_widely(to + i, x + i, width, terms, COLUMN_LENGTH)
    cdef real* words = to + 2 * width
    inverse = inverses_of(to)
    for first from 0 <= first < terms by 2 * LANES:
        for k in range(first, first + LANES):
            vstore(words + (k - (first >> 1)) * width,
                   pair_of(vload(x + k * width) if k < terms else vzero(),
                           vload(x + (k + LANES) * width) if k + LANES < terms else vzero(), inverse))
    cdef idx pairs = pairs_among(words_for(terms))
    cdef vec excess = vzero()
    for k in range(pairs if pairs_words() else 0):
        excess = vdot_pairs(excess, vload(words + k * width), vload(words + (pairs + k) * width))
    vstore(to + width, vint_subtract(vzero(), excess))


cdef inline outlined quantize_panels(real* to, const real* packed, idx columns, idx taps,
                                     idx depth) noexcept nogil:
    cdef idx padded = round_up(columns, LANES), block = block_of_terms(depth), panel, width, first, c, _tap
    for panel from 0 <= panel < padded by PANEL:
        width = min(PANEL, padded - panel)
        for _tap in range(taps):
            for first from 0 <= first < depth by block:
                for c from 0 <= c < width by LANES:
                    quantize_columns(to + c, packed + first * width + c, width, min(block, depth - first))
                to += (block // 2 + 2) * width
            packed += depth * width
