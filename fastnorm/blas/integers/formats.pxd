# The layouts of integer weights, and a table of their traits. Nothing depends on their order.
#
# A step multiplies one word of each row, or two as in byte_tiles.pxd. The microkernel is inlined with a
# constant format, so the table is folded away there.

from fastnorm._native.simd.integer cimport BYTE_DOT_IS_SIGNED

cdef enum Format:
    INT16  # as in _native/common/quantized.pxd
    PAIRS  # a word holds two terms of int16
    BYTES  # a word holds four signed bytes
    SPLIT_BYTES  # BYTES again, but the even and the odd ones are widened, and so never saturate
    DEPTHWISE  # a word holds one weight, in its low half

cdef struct Traits:
    bint has_scales  # blocks of terms have scales and sum to floats; otherwise the sums are exact int32
    bint has_byte_rows  # the left factor has bytes; otherwise it has pairs of int16
    int passes_per_word  # how often a word of the weights is unpacked


cdef inline Traits traits_of(int format) noexcept nogil:
    if format == INT16:
        return Traits(has_scales=True, has_byte_rows=False, passes_per_word=1)
    if format == PAIRS:
        return Traits(has_scales=False, has_byte_rows=False, passes_per_word=1)
    if format == SPLIT_BYTES:
        return Traits(has_scales=False, has_byte_rows=True, passes_per_word=2)
    # BYTES and DEPTHWISE.
    return Traits(has_scales=False, has_byte_rows=True, passes_per_word=1)


cdef inline bint has_signed_rows(int format) noexcept nogil:
    return BYTE_DOT_IS_SIGNED and format == BYTES
