# Halving the width of one channel of floats or uint16, with the bits of horizontal_permuted.pxd.
#
# All whole windows have the same weights, and each pair of lanes holds a pair of taps. So a row that
# has been summed vertically goes straight to the result.

from fastnorm._native.resize.bands cimport MARGIN, ResizeBand, sum_source_rows
from fastnorm._native.resize.filter_taps cimport AxisFilter, Taps
from fastnorm._native.resize.samples cimport clipped, is_integer
from fastnorm._native.runtime.job cimport UINT16, outlined
from fastnorm._native.simd.pixels cimport vhalf_word, vput_samples
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, prefetch_far, real, vec, vevens, vfma, vload, vload_strided, vpartners, vsplat, vwrite)

cdef enum:
    MOST_PAIRS = 6  # Lanczos's


cdef inline bint has_even_windows(const AxisFilter* kind) noexcept nogil:
    return (kind.width == 2 and kind.axis.length == 2 * kind.axis.size >= MARGIN and kind.axis.shift == 0
            and kind.axis.offset == 0.5 and kind.axis.step == 2 * kind.axis.divisor)


cdef inline void put_sums(char* out, idx x, vec sums, idx count, bint shorts, bint stream) noexcept nogil:
    if shorts:
        vput_samples(out + 2 * x, 2, clipped(sums, UINT16), count)
    else:
        vwrite(<elem*>out + x, sums, count, stream)


cdef inline void halve_samples(char* out, const char* row, const real* weights, idx pairs, idx count,
                               bint shorts, bint stream) noexcept nogil:
    """`row` starts with the first window."""
    cdef vec both[MOST_PAIRS]
    cdef vec sums[2]
    cdef const real* taps
    cdef idx x, pair
    cdef int i
    for pair in range(pairs):
        both[pair] = vevens(vsplat(weights[2 * pair])) + vpartners(vevens(vsplat(weights[2 * pair + 1])))
    for x from 0 <= x < count by LANES:
        if not stream:
            prefetch_far(out + (x + count) * (2 if shorts else sizeof(real)))
        sums[0] = sums[1] = vsplat(-0.0)
        for pair in range(pairs):
            taps = <const real*>row + (1 if shorts else 2) * (x + pair)
            for i in range(2):
                if shorts:
                    sums[i] = vfma(vhalf_word(vload(taps), i), vsplat(weights[2 * pair + i]), sums[i])
                else:
                    sums[i] = vfma(vload(taps + i * LANES), both[pair], sums[i])
        if shorts:
            put_sums(out, x, sums[0] + sums[1], count - x, True, False)
        else:
            sums[0], sums[1] = sums[0] + vpartners(sums[0]), sums[1] + vpartners(sums[1])
            put_sums(out, x, vload_strided(<real*>sums, 2), count - x, False, stream)


cdef inline outlined halve_grey_end(char* out, const char* row, Taps taps, idx x, bint shorts) noexcept nogil:
    cdef vec even = vsplat(-0.0), odd = even, value
    cdef idx tap
    for tap in range(taps.first, taps.first + taps.count):
        value = vsplat((<const unsigned short*>row)[tap] if shorts else (<const real*>row)[tap])
        even, odd = odd, vfma(value, vsplat(taps.weights[tap - taps.first]), even)
    put_sums(out, x, even + odd, 1, shorts, False)


cdef inline outlined halve_grey_band(const ResizeBand* band, idx radius) noexcept nogil:
    cdef const Taps* columns = band.horizontal.columns
    cdef idx pixels = band.horizontal.pixels, start = 0, stop = pixels, y, x
    cdef bint shorts = is_integer(band.out_type)
    cdef const char* row = band.middle - band.lowest
    cdef const char* window
    cdef char* out
    while start < stop and columns[start].count < 4 * radius:
        start += 1
    while start < stop and columns[stop - 1].count < 4 * radius:
        stop -= 1
    for y in range(band.rows):
        sum_source_rows(band, band.middle, band.horizontal.slices, band.taps[y])
        out = band.out + y * band.out_row_bytes
        if start < stop:
            window = row + (columns[start].first - 2 * start) * band.horizontal.size
            if shorts:
                halve_samples(out, window, columns[start].weights, 2 * radius, stop, True, False)
            else:
                halve_samples(out, window, columns[start].weights, 2 * radius, stop, False, band.stream)
        for x in range(start):
            halve_grey_end(out, row, columns[x], x, shorts)
        for x in range(stop, pixels):
            halve_grey_end(out, row, columns[x], x, shorts)
