# Plain bilinear of a few interleaved channels that loses rows: both passes at once, a pixel to a vector.
#
# No middle row is stored, so the time is that of reading the source. The bits are those of the two passes.

from fastnorm._native.resize.bands cimport ResizeBand
from fastnorm._native.resize.filter_taps cimport Taps
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.pairs cimport vpermute
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, lane, likely, real, vec, vfma, vload_some, vput, vsplat)

cdef enum:
    PIXEL_LANES = 4  # the most samples from a pixel to the next

cdef struct SourceRows:
    const real* above
    const real* below
    vec upper_weight, lower_weight
    lane next_pixel[LANES]  # for each lane, the one that has its channel a pixel further on


cdef inline vec blend_rows(const SourceRows* rows, idx at, idx readable, bint has_two) noexcept nogil:
    cdef vec value = vload_some(rows.above + at, readable) * rows.upper_weight
    return vfma(vload_some(rows.below + at, readable), rows.lower_weight, value) if has_two else value


cdef inline vec blend_pixel(const SourceRows* rows, const Taps* column, idx step, idx readable,
                            bint has_two) noexcept nogil:
    """So many samples are readable from the window's first."""
    cdef idx at = column.first * step
    cdef vec left = blend_rows(rows, at, readable, has_two), right
    if not likely(column.count == 2):
        return left * vsplat(column.weights[0])
    if LANES >= 2 * PIXEL_LANES:
        right = vpermute(left, rows.next_pixel)
    else:
        right = blend_rows(rows, at + step, readable - step, has_two)
    return left * vsplat(column.weights[0]) + right * vsplat(column.weights[1])


cdef inline void blend_row(const ResizeBand* band, const SourceRows* rows, elem* out, idx whole,
                           bint has_two) noexcept nogil:
    """The first `whole` pixels, an even number, may read and write beyond themselves."""
    cdef const Taps* columns = band.horizontal.columns
    cdef idx step = band.horizontal.pixel_step, channels = band.horizontal.channels, x
    cdef int i
    for x from 0 <= x < whole by 2:
        for i in range(2):
            vput(out + (x + i) * channels, blend_pixel(rows, columns + x + i, step, 2 * LANES, has_two),
                 PIXEL_LANES)
    for x in range(whole, band.horizontal.pixels):
        vput(out + x * channels, blend_pixel(
            rows, columns + x, step, band.horizontal.samples - columns[x].first * step, has_two), channels)


cdef inline outlined blend_band(const ResizeBand* band) noexcept nogil:
    cdef idx step = band.horizontal.pixel_step, whole = band.horizontal.pixels - 1, y
    cdef const Taps* taps
    cdef elem* out
    cdef SourceRows rows
    cdef int i
    while whole and (band.horizontal.columns[whole - 1].first + 1) * step + LANES > band.horizontal.samples:
        whole -= 1
    whole -= whole % 2
    for i in range(LANES):
        rows.next_pixel[i] = (i + step) % LANES
    for y in range(band.rows):
        taps, out = band.taps + y, <elem*>(band.out + y * band.out_row_bytes)
        rows.above = <const real*>(band.source + taps.first * band.row_bytes)
        rows.below = <const real*>(band.source + (taps.first + taps.count - 1) * band.row_bytes)
        rows.upper_weight, rows.lower_weight = vsplat(taps.weights[0]), vsplat(taps.weights[taps.count - 1])
        if taps.count == 2:
            blend_row(band, &rows, out, whole, True)
        else:
            blend_row(band, &rows, out, whole, False)
