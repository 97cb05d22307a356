# How rotated bytes lie, and the bounds that keep their sums exact.
#
# Terms are padded to whole chunks and cut into blocks, each with a scale. A word holds four terms. A row's
# bytes are unsigned, and ROW_LARGEST stands for zero; the weights come with the excess that undoes that.
# Where the dot product is signed, so are the rows, and the excess is 0.
#
#   rows     [block][row][ROW_PITCH], each with its words first and its scale at SCALE_AT
#   weights  [panel][block][word][column]: the scale, and then for each run its excess and its words
#
# Where a step takes two words, those of a column lie together, as in blas/integers/byte_tiles.pxd.
#
# With a dot product of bytes, a run is a whole block, whose sum is far below 2^31. AVX2 has none, and is
# quick only while its sums stay in int16. There a run has RUN_WORDS words, and either half of its words is a
# group of 16 terms. A group is scaled to a length of at most GROUP_LENGTH, to which rounding adds at most 2,
# so by Cauchy-Schwarz no sum passes 181^2 < 2^15. Two neighbouring weights add up to at most PAIR_LARGEST,
# and 1 from rounding, so that their products never saturate: 2 * 112 * 146 < 2^15.
#
# Each group of weights gets nearly all of that length, since its sum is multiplied by an integer of its own
# as it is widened. An excess is a multiple of 16, so its low bits can hold those of that multiplier.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.simd.integer cimport BYTE_DOT_SATURATES
from fastnorm._native.simd.vector cimport idx

cdef enum:
    CHUNK = 64
    MOST_CHUNKS = 4
    SCALE_AT = MOST_CHUNKS * CHUNK // 4
    RUN_WORDS = 8
    GROUP_LENGTH = 179
    PAIR_LARGEST = 145
    WEIGHT_LARGEST = 127
    LEAST_MULTIPLIER = 16
    MOST_MULTIPLIER = 31
    MULTIPLIER_BITS = 0xf000f

cdef extern from * nogil:
    """
    #define ROW_LARGEST (BYTE_DOT_SATURATES ? 112 : 127)
    #define ROW_PITCH (64 + LANES)
    """
    enum:
        ROW_LARGEST
        ROW_PITCH


cdef inline idx block_for(idx depth) noexcept nogil:
    return even_share(ceil_div(depth, CHUNK), MOST_CHUNKS) * CHUNK


cdef inline idx words_in(idx terms) noexcept nogil:
    return round_up(terms, CHUNK) >> 2


cdef inline idx block_words(idx terms) noexcept nogil:
    """Count the words in one block of a column."""
    return 1 + words_in(terms) + (words_in(terms) // RUN_WORDS if BYTE_DOT_SATURATES else 1)


cdef inline idx column_words(idx depth) noexcept nogil:
    cdef idx block = block_for(depth), whole = (depth - 1) // block
    return whole * block_words(block) + block_words(depth - whole * block)
