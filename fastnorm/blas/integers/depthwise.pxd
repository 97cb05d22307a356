# Exact sums of each channel's own taps. A word of the right factor is one weight, in its low half.

from fastnorm._native.common.product cimport PANEL
from fastnorm._native.simd.integer cimport vadd_scaled_bytes
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vstore, vzero
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.integers.microkernel cimport IntegerProduct

cdef enum:
    # Independent sums. The result has room for two rows past the last.
    CHAINS = 3


cdef inline void sum_channels(idx lanes, idx taps, const IntegerProduct* product, const real* weights,
                              idx width, real* result, idx channel) noexcept nogil:
    cdef idx rows = product.rows, pitch = product.pitch, tap_pitch = product.tap_pitch, row, tap, i
    cdef const char** places = <const char**>product.left
    cdef vec sums[CHAINS]
    cdef vec weight
    for row from 0 <= row < rows by CHAINS:
        for i in range(CHAINS):
            sums[i] = vzero()
        for tap in range(taps):
            weight = vload(weights + tap * width)
            for i in range(CHAINS):
                sums[i] = vadd_scaled_bytes(sums[i], places[tap * tap_pitch + row + i] + channel, lanes,
                                            weight)
        for i in range(CHAINS):
            vstore(result + (row + i) * pitch, sums[i])


cdef inline outlined multiply_depthwise(const IntegerProduct* product, idx first,
                                        idx channels) noexcept nogil:
    cdef idx c, panel, width
    cdef const real* weights
    for c from 0 <= c < channels by LANES:
        panel = c // PANEL * PANEL
        width, weights = min(PANEL, product.columns - panel), product.right + panel * product.taps + c - panel
        if channels - c < LANES:
            sum_channels(channels - c, product.taps, product, weights, width, product.result + c, first + c)
        elif product.taps == 9:
            sum_channels(LANES, 9, product, weights, width, product.result + c, first + c)
        else:
            sum_channels(LANES, product.taps, product, weights, width, product.result + c, first + c)
