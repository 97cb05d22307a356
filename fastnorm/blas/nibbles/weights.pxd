# Weights of 4 or 8 bits. Each is ``(code - zero) * scale``, with a zero and a scale for each block of terms.
#
# The codes lie as [strip][word][column], with a word's earliest term lowest. The scales and the zero points
# each lie as [strip][block][column].

from fastnorm._native.simd.bits cimport vint
from fastnorm._native.simd.halves cimport vget_halves
from fastnorm._native.simd.integer cimport vget_bytes
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT32, ElementType

cdef enum:
    STRIP_VECTORS = 2
    STRIP = STRIP_VECTORS * LANES  # columns
    # Sums go to a tile in scratch.
    MOST_TILE_ROWS = 240
    TILE_COLUMNS = 256
    TILE_PITCH = TILE_COLUMNS + 16
    # Up to so many rows, the codes are widened in registers. More rows share a widened panel in scratch.
    MOST_DIRECT_ROWS = 4
    FETCHED_AHEAD = 768  # words

cdef struct Weights:
    const real* codes
    const char* scales
    const char* zeros  # null if all are in the middle of the codes' range
    ElementType scale_type
    int bits, block_shift  # a block has 2 ** block_shift terms
    idx depth, blocks, column_words


cdef inline idx start_of(idx column, idx length) noexcept nogil:
    """Return where a column starts, in an array that has `length` elements for each."""
    cdef idx within = <size_t>column % STRIP
    return (column - within) * length + within


cdef inline const real* codes_at(const Weights* weights, idx column, idx term) noexcept nogil:
    return weights.codes + start_of(column, weights.column_words) + (term * weights.bits >> 5) * STRIP


cdef inline idx block_at(const Weights* weights, idx column, idx term) noexcept nogil:
    return start_of(column, weights.blocks) + (term >> weights.block_shift) * STRIP


cdef inline vec scales_at(const Weights* weights, idx block) noexcept nogil:
    if weights.scale_type == FLOAT32:
        return vload(<const real*>weights.scales + block)
    return vget_halves(weights.scales + 2 * block, 1, LANES, weights.scale_type == BFLOAT16)


cdef inline vec zeros_at(int bits, const Weights* weights, idx block) noexcept nogil:
    """Return a vector of integers."""
    return vget_bytes(weights.zeros + block, LANES) if weights.zeros else vint(1 << (bits - 1))
