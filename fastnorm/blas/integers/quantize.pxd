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
from fastnorm._native.simd.bits cimport vand, vany, vint, vint_add, vis_less, vxor
from fastnorm._native.simd.integer cimport vdot_pairs, vpairs, vround_low
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch_far, real, vabs, vat_least, vec, vfma, vload, vload_some, vsplat, vsqrt, vstore,
    vsums, vtranspose, vzero)
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.integers.microkernel cimport pairs_words

cdef enum:
    ROW_LENGTH = 32700
    COLUMN_LENGTH = 65000
    ROWS_AHEAD = 4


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
    return vpairs(vround_low(low * inverse), vround_low(high * inverse))


cdef inline void measure_rows(real* scales, const real* x, idx pitch, idx rows, idx terms) noexcept nogil:
    """Find the scales of up to LANES rows."""
    cdef vec squares[LANES]
    cdef real sums[LANES]
    cdef vec even, odd, term, sizes = vzero()
    cdef idx whole = terms // (2 * LANES) * (2 * LANES), row, k
    for row in range(LANES):
        even, odd = vsplat(row >= rows), vzero()
        for k from 0 <= k < (whole if row < rows else 0) by 2 * LANES:
            term = vload(x + row * pitch + k)
            even = vfma(term, term, even)
            term = vload(x + row * pitch + k + LANES)
            odd = vfma(term, term, odd)
            prefetch_far(x + (row + ROWS_AHEAD) * pitch + k)
            prefetch_far(x + (row + ROWS_AHEAD) * pitch + k + LANES)
        for k from whole <= k < (terms if row < rows else 0) by LANES:
            term = vload_some(x + row * pitch + k, terms - k)
            even = vfma(term, term, even)
        squares[row] = even + odd
    if pairs_words():
        # No term's square is above the sum in its lane.
        vtranspose(squares)
        even, odd = squares[0], squares[0]
        for row in range(1, LANES):
            even, odd = even + squares[row], vat_least(squares[row], odd)
        term = even
        vstore(scales, vat_least(vsqrt(odd) * vsplat(2), vsqrt(term)) * vsplat(1.0 / <double>ROW_LENGTH))
    else:
        term = vsums(squares)
        vstore(scales, vsqrt(term) * vsplat(1.0 / <double>ROW_LENGTH))
    if vany(is_unsure(term)):
        vstore(sums, term)
        for row in range(rows):
            if not 1e-30 < sums[row] < INFINITY:
                sizes = vzero()
                for k from 0 <= k < terms by LANES:
                    sizes = sizes + vabs(vload_some(x + row * pitch + k, terms - k))
                # Zeros are common, and their scale is right already.
                if vany(vis_less(vzero(), sizes)):
                    measure_widely(scales + row, x + row * pitch, 1, terms, ROW_LENGTH)


cdef inline void add_excesses(real* words, idx pitch, idx rows, idx terms, idx place) noexcept nogil:
    """Write the excesses of up to LANES rows, at `place` in each."""
    cdef vec excesses[LANES]
    cdef real totals[LANES]
    cdef idx third = words_for(terms) // 3, row, k
    cdef vec total
    for row in range(LANES):
        total = vzero()
        for k from 0 <= k < (third if row < rows else 0) by LANES:
            total = vdot_pairs(total, vload_some(words + row * pitch + k, third - k),
                               vload(words + row * pitch + third + k))
        excesses[row] = total
    vtranspose(excesses)
    total = excesses[0]
    for row in range(1, LANES):
        total = vint_add(total, excesses[row])
    vstore(totals, total)
    for row in range(rows):
        (<int*>words)[row * pitch + place] = (<int*>totals)[row]


cdef inline outlined quantize_rows(real* to, idx to_pitch, const real* x, idx pitch, idx rows, idx depth,
                                   idx block, const real* balance) noexcept nogil:
    cdef real balanced[LANES * MOST_TERMS]
    cdef real scales[LANES]
    cdef real inverses[LANES]
    cdef idx top, first, terms, whole, row, k, at
    cdef idx step = MOST_TERMS if balance else pitch
    cdef const real* corner
    cdef const real* source
    cdef real* words
    cdef vec inverse
    for top from 0 <= top < rows by LANES:
        at = 0
        for first from 0 <= first < depth by block:
            terms = min(block, depth - first)
            whole = terms // (2 * LANES) * (2 * LANES)
            corner = x + top * pitch + first
            if balance:
                scale_terms(balanced, step, corner, pitch, min(LANES, rows - top), terms, balance + first)
                corner = balanced
            measure_rows(scales, corner, step, min(LANES, rows - top), terms)
            vstore(inverses, inverses_of(scales))
            for row in range(min(LANES, rows - top)):
                source, words = corner + row * step, to + (top + row) * to_pitch + at
                inverse = vsplat(inverses[row])
                for k from 0 <= k < whole by 2 * LANES:
                    vstore(words + (k >> 1), pair_of(vload(source + k), vload(source + k + LANES), inverse))
                if whole < terms:
                    vstore(words + (whole >> 1), pair_of(
                        vload_some(source + whole, terms - whole),
                        vload_some(source + whole + LANES, terms - whole - LANES)
                        if whole + LANES < terms else vzero(), inverse))
                words[block >> 1] = scales[row]
            if pairs_words():
                add_excesses(to + top * to_pitch + at, to_pitch, min(LANES, rows - top), terms,
                             (block >> 1) + 1)
            at += (block >> 1) + LANES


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
    cdef idx third = words_for(terms) // 3
    cdef vec excess = vzero()
    for k in range(third if pairs_words() else 0):
        excess = vdot_pairs(excess, vload(words + k * width), vload(words + (third + k) * width))
    vstore(to + width, excess)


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
