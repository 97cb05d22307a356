# Makes sums of bytes exact where their product saturates, as it does on AVX2 without VNNI.
#
# Only two neighbours that add up to more than 256 can saturate, and after a ReLU there are few of those.

from fastnorm._native.common.product cimport PANEL
from fastnorm._native.simd.integer cimport vdot_lost, vlarge_bytes, vword
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vload_some, vstore
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.integers.formats cimport BYTES, SPLIT_BYTES
from fastnorm.blas.integers.microkernel cimport IntegerProduct

cdef extern from * nogil:
    int lowest_bit "__builtin_ctz"(unsigned)
    int count_bits "__builtin_popcount"(unsigned)

cdef enum:
    # Mending more words than one in so many is slower than SPLIT_BYTES, which never saturates.
    WORDS_PER_MENDED = 8


cdef inline void mend_step(const IntegerProduct* product, real* sums, vec word, idx step) noexcept nogil:
    cdef const real* right
    cdef idx panel, width, c
    for panel from 0 <= panel < product.columns by PANEL:
        width = min(PANEL, product.columns - panel)
        right = product.right + panel * product.column_words + step * width
        for c from 0 <= c < width by LANES:
            vstore(sums + panel + c, vdot_lost(vload(sums + panel + c), word, vload(right + c)))


cdef inline outlined mend_sums(const IntegerProduct* product, const idx* suspects) noexcept nogil:
    cdef idx steps = product.column_words // product.taps, i, tap, row, k, at
    cdef const real* left
    cdef unsigned large
    for i in range(1, suspects[0] + 1):
        tap, row = suspects[i] >> 8, suspects[i] & 255
        left = product.left[tap * product.tap_pitch + row]
        for k from 0 <= k < steps by LANES:
            large = vlarge_bytes(vload_some(left + k, steps - k))
            while large:
                at, large = k + lowest_bit(large), large & large - 1
                mend_step(product, product.result + row * product.pitch, vword(left + at), tap * steps + at)


cdef inline outlined find_suspects(IntegerProduct* product, idx* suspects) noexcept nogil:
    """List their count, and then each suspect's tap and, in the low byte, its row. Also set the format."""
    cdef idx steps = product.column_words // product.taps, words = 0, before, tap, row, k
    cdef const real* left
    product.format, suspects[0] = BYTES, 0
    for tap in range(product.taps):
        for row in range(product.rows):
            left, before = product.left[tap * product.tap_pitch + row], words
            for k from 0 <= k < steps by LANES:
                words += count_bits(vlarge_bytes(vload_some(left + k, steps - k)))
            suspects[suspects[0] + 1] = tap << 8 | row
            suspects[0] += words > before
        if words * WORDS_PER_MENDED > product.rows * product.column_words:
            product.format, suspects[0] = SPLIT_BYTES, 0
            return
