# Makes sums of bytes exact where their product saturates, as it does on AVX2 without VNNI.
#
# Only two neighbours that add up to more than 256 can saturate, and after a ReLU there are few of those.

from fastnorm._native.common.product cimport PANEL
from fastnorm._native.simd.integer cimport vdot_lost, vlarge_bytes, vword
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vload_some, vstore
from fastnorm._native.system.job cimport outlined
from fastnorm.blas.integers.microkernel cimport Factors

cdef extern from * nogil:
    int lowest_bit "__builtin_ctz"(unsigned)


cdef inline void mend_step(const Factors* all, real* sums, vec word, idx step) noexcept nogil:
    cdef const real* right
    cdef idx panel, width, c
    for panel from 0 <= panel < all.columns by PANEL:
        width = min(PANEL, all.columns - panel)
        right = all.right + panel * all.column_size + step * width
        for c from 0 <= c < width by LANES:
            vstore(sums + panel + c, vdot_lost(vload(sums + panel + c), word, vload(right + c)))


cdef inline outlined mend_sums(const Factors* all, idx* suspects) noexcept nogil:
    """`suspects` starts with its count. Those in which no bytes are large are struck off it."""
    cdef idx steps = all.column_size // all.taps, kept = 0, i, tap, row, k, at
    cdef const real* left
    cdef unsigned large
    cdef bint stays
    for i in range(1, suspects[0] + 1):
        tap, row = suspects[i] >> 8, suspects[i] & 255
        left, stays = all.left[tap * all.tap_pitch + row], False
        for k from 0 <= k < steps by LANES:
            large = vlarge_bytes(vload_some(left + k, steps - k))
            while large:
                at, large, stays = k + lowest_bit(large), large & large - 1, True
                mend_step(all, all.result + row * all.pitch, vword(left + at), tap * steps + at)
        suspects[kept + 1] = suspects[i]
        kept += stays
    suspects[0] = kept


cdef inline void suspect_all(const Factors* all, idx* suspects) noexcept nogil:
    """Each is a tap and, in its low byte, a row."""
    cdef idx tap, row
    suspects[0] = all.taps * all.rows
    for tap in range(all.taps):
        for row in range(all.rows):
            suspects[1 + tap * all.rows + row] = tap << 8 | row
