# What a client of the matrix product fills in. The product itself is in blas/, and comes by its address.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.lookahead cimport Lookahead
from fastnorm._native.simd.vector cimport LANES, REGISTERS, idx, real, vec, vfma, vload, vsplat

cdef enum:
    # The microkernel's block of the result, which fills the vector registers.
    BLOCK_ROWS = 6
    BLOCK_VECTORS = REGISTERS // 8
    PANEL = BLOCK_VECTORS * LANES
    MOST_ROWS = 240
    # The most columns in one product; a multiple of PANEL on every target.
    CHUNK = 64
    # So few terms are summed at a time that a panel of the right factor stays in the first cache.
    MOST_TERMS = 256

# Row i of the left factor is at left + starts[i], and the right factor is packed. But `taps` may give
# the place of each k in a row of the left factor, or the place of each row of the right.
cdef enum:
    NO_TAPS, TAPS_LEFT, TAPS_RIGHT

cdef struct Product:
    const real* left
    const idx* starts
    const idx* taps
    const real* right  # [panel][k][column]; only the last panel may be narrower
    real* result  # [row][column], with room for one more row
    idx rows, depth
    idx columns  # a multiple of LANES
    idx pitch  # between the result's rows
    idx depth_block  # terms summed at a time; fewer round less
    bint accumulates
    Lookahead* lookahead  # may be null
    const real* next_right  # the next product's right factor; null if it lies after this one's

ctypedef void (*Multiply)(const Product* product, int form) noexcept nogil


cdef inline void add_term(int rows, int vectors, vec* sums, const real** left, idx at,
                          const real* right) noexcept nogil:
    """Add left[i][at] times up to four vectors of `right` to each row i of a block of sums.

    This is the inner step of every float microkernel. With constant sizes its arrays are all registers.
    """
    cdef vec factors[4]
    cdef vec value
    cdef int i, j
    for j in range(vectors):
        factors[j] = vload(right + j * LANES)
    for i in range(rows):
        value = vsplat(left[i][at])
        for j in range(vectors):
            sums[i * vectors + j] = vfma(value, factors[j], sums[i * vectors + j])


cdef inline bint takes_six_rows(idx left_over) noexcept nogil:
    """Two blocks of four rows keep the units busier than six rows and two."""
    return left_over > 8 or 4 < left_over <= 6


cdef inline idx steps_of(const Product* product, idx columns) noexcept nogil:
    """Count the microkernel's calls in products of this many columns in all."""
    return (ceil_div(product.rows, BLOCK_ROWS) * ceil_div(product.depth, product.depth_block)
            * ceil_div(columns, PANEL))
