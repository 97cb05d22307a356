# Factors quantized to int16, for clients of the product. The code is in blas/integers/, and comes by address.
#
# Terms are cut into blocks, each with a scale of its own. A word of 32 bits pairs the terms k and k + LANES.
# A row's block holds its words and then, in a whole vector, its scale and its excess (see blas/paired.pxd).
# A panel's block starts with the scales and the excesses.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.product cimport MOST_TERMS, Multiply
from fastnorm._native.simd.vector cimport LANES, idx, real

cdef struct Quantizer:
    Multiply multiply  # of quantized rows and panels
    # `to` may be `x`, if the pitch is the same and has room. `balance` is null, or a factor for each term.
    void (*rows)(real* to, idx to_pitch, const real* x, idx pitch, idx rows, idx depth,
                 idx block, const real* balance) noexcept nogil
    # It quantizes a matrix that is packed as [panel][tap][k][column].
    void (*panels)(real* to, const real* packed, idx columns, idx taps, idx depth) noexcept nogil


cdef inline idx block_of_terms(idx depth) noexcept nogil:
    return round_up(even_share(depth, MOST_TERMS), 2 * LANES)


cdef inline idx words_for(idx terms) noexcept nogil:
    return ceil_div(terms, 2 * LANES) * LANES


cdef inline idx row_words(idx depth, idx block) noexcept nogil:
    return ceil_div(depth, block) * (block // 2 + LANES)


cdef inline idx column_words(idx depth) noexcept nogil:
    cdef idx block = block_of_terms(depth)
    return ceil_div(depth, block) * (block // 2 + 2)
