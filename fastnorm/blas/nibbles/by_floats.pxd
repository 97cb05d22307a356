# Sums of floats times weights of 4 or 8 bits.

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.product cimport MOST_TERMS, NO_TAPS, PANEL, Multiply, Product
from fastnorm._native.simd.bits cimport vand, vany, vint, vis_unequal, vor
from fastnorm._native.simd.integer cimport vhigh_halves, vto_real
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch, prefetch_far, real, vec, vfma, vload, vsplat, vstore, vzero)
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.nibbles.weights cimport (
    MOST_DIRECT_ROWS, MOST_TILE_ROWS, STRIP, TILE_PITCH, Weights, block_at, codes_at, scales_at, zeros_at)

cdef struct FloatRows:
    const real* data
    idx count, step
    Multiply multiply


cdef inline void read_offsets(int bits, const Weights* weights, idx block, vec* offsets) noexcept nogil:
    """Find what `widen_code` subtracts at each place of a half word."""
    cdef vec zero = vto_real(zeros_at(bits, weights, block))
    cdef int place
    for place in range(16 // bits):
        offsets[place] = zero + vsplat(1 << (23 - bits * place))


cdef inline vec widen_code(int bits, vec words, int term, const vec* offsets) noexcept nogil:
    """Return a code less its zero point, exactly.

    The mask keeps the code where it lies, under the exponent that makes its lowest bit worth 1.
    """
    cdef int place = term % (16 // bits), shift = bits * place
    cdef vec half = vor(words if term == place else vhigh_halves(words), vint(0x7F800000))
    return vand(half, vint((150 - shift) << 23 | ((1 << bits) - 1) << shift)) - offsets[place]


cdef inline bint sum_directly(int bits, int rows, const Weights* weights, const FloatRows* left, idx column,
                              real* result) noexcept nogil:
    """Sum one vector of columns, scaling each block's sum. Return whether all the sums are finite."""
    cdef int chains = MOST_DIRECT_ROWS // rows, term, at, i, j
    cdef const real* words = codes_at(weights, column, 0)
    cdef const real* x = left.data
    cdef idx row_step = left.step, size = <idx>1 << weights.block_shift, first, k
    cdef idx block = block_at(weights, column, 0)
    cdef vec sums[MOST_DIRECT_ROWS]
    cdef vec totals[MOST_DIRECT_ROWS]
    cdef vec offsets[4]
    cdef vec scale, codes, weight, check = vzero()
    # Each vector of a strip fetches its share of the next strip, so that memory is never idle.
    cdef const real* ahead = words + (STRIP + column % STRIP) * weights.column_words
    for i in range(rows):
        totals[i] = vzero()
    for first from 0 <= first < weights.depth by size:
        scale = scales_at(weights, block)
        read_offsets(bits, weights, block, offsets)
        block += STRIP
        for i in range(rows * chains):
            sums[i] = vzero()
        for k from first <= k < min(first + size, weights.depth) by 32 // bits:
            codes = vload(words)
            prefetch(ahead)
            words, ahead = words + STRIP, ahead + LANES
            for term in range(32 // bits):
                weight = widen_code(bits, codes, term, offsets)
                for i in range(rows):
                    at = i * chains + term % chains
                    sums[at] = vfma(vsplat(x[i * row_step + k + term]), weight, sums[at])
        for i in range(rows):
            for j in range(1, chains):
                sums[i * chains] = sums[i * chains] + sums[i * chains + j]
            totals[i] = vfma(sums[i * chains], scale, totals[i])
    for i in range(rows):
        vstore(result + i * TILE_PITCH, totals[i])
        check = vfma(totals[i], vzero(), check)
    return not vany(vis_unequal(check, check))


cdef inline bint sum_few_rows(int bits, const Weights* weights, const FloatRows* left, idx column,
                              real* result) noexcept nogil:
    if left.count == 1:
        return sum_directly(bits, 1, weights, left, column, result)
    if left.count == 2:
        return sum_directly(bits, 2, weights, left, column, result)
    if left.count == 3:
        return sum_directly(bits, 3, weights, left, column, result)
    return sum_directly(bits, 4, weights, left, column, result)


cdef inline void dequantize_vector(int bits, const Weights* weights, idx column, idx first, idx depth,
                                   real* to, idx width) noexcept nogil:
    """Write `depth` terms of one vector of columns into a panel, rounded up to whole words."""
    cdef const real* words = codes_at(weights, column, first)
    cdef idx size = <idx>1 << weights.block_shift, block = block_at(weights, column, first), count, _k
    cdef idx within = first % size
    cdef vec offsets[4]
    cdef vec scale, codes
    cdef int term
    while depth > 0:
        scale, count = scales_at(weights, block), min(size - within, depth)
        read_offsets(bits, weights, block, offsets)
        for _k from 0 <= _k < count by 32 // bits:
            codes = vload(words)
            prefetch_far(words + PANEL * weights.column_words)
            for term in range(32 // bits):
                vstore(to + term * width, widen_code(bits, codes, term, offsets) * scale)
            words, to = words + STRIP, to + 32 // bits * width
        block, within, depth = block + STRIP, 0, depth - count


cdef inline outlined sum_by_panels(const Weights* weights, const FloatRows* left, idx column, idx columns,
                                   real* result, real* panel) noexcept nogil:
    cdef idx starts[MOST_TILE_ROWS]
    cdef Product product = Product(NULL, &starts[0], NULL, panel, NULL, left.count, 0, 0, TILE_PITCH,
                                   MOST_TERMS, False, NULL, panel)
    cdef idx first, c, i, width
    for i in range(left.count):
        starts[i] = i * left.step
    for first from 0 <= first < weights.depth by MOST_TERMS:
        product.left, product.accumulates = left.data + first, first > 0
        product.depth = min(<idx>MOST_TERMS, weights.depth - first)
        for c from 0 <= c < columns by PANEL:
            width = round_up(min(<idx>PANEL, columns - c), LANES)
            product.result, product.columns = result + c, width
            for i from 0 <= i < width by LANES:
                if weights.bits == 4:
                    dequantize_vector(4, weights, column + c + i, first, product.depth, panel + i, width)
                else:
                    dequantize_vector(8, weights, column + c + i, first, product.depth, panel + i, width)
            left.multiply(&product, NO_TAPS)


cdef inline outlined sum_in_registers(const Weights* weights, const FloatRows* left, idx column, idx columns,
                                      real* result, real* panel) noexcept nogil:
    cdef bint is_finite
    cdef idx c
    for c from 0 <= c < columns by LANES:
        if weights.bits == 4:
            is_finite = sum_few_rows(4, weights, left, column + c, result + c)
        else:
            is_finite = sum_few_rows(8, weights, left, column + c, result + c)
        # A sum may overflow before it is scaled, where that of the scaled weights would not.
        if not is_finite:
            sum_by_panels(weights, left, column + c, LANES, result + c, panel)
