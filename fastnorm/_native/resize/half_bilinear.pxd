# Bilinear resize of uint8 to half the height and half the width, whose weights are (1, 3, 3, 1) / 8.
#
# Four rows are averaged into one, which stays in the first cache while it is halved without transposing.
# The averages round up, by 0.6 of a level on the whole, and so the second pass rounds down.

from libc.string cimport memcpy

from fastnorm._native.resize.bands cimport MARGIN, ResizeBand, sum_source_rows
from fastnorm._native.resize.filter_taps cimport LINEAR, AxisFilter, Taps
from fastnorm._native.resize.horizontal cimport RowFilter
from fastnorm._native.resize.horizontal_bytes cimport ByteFilter, block_bytes
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.pixels cimport (
    vaverage_bytes, vhalve_linear, vnarrow_shorts, vorder_bytes, vorder_words)
from fastnorm._native.simd.vector cimport LANES, idx, prefetch_far, real, vec, vload, vstore


cdef inline bint is_linear_halving(const AxisFilter* kind) noexcept nogil:
    return kind.radius == LINEAR and kind.width == 2 and kind.axis.length == 2 * kind.axis.size >= MARGIN


cdef inline vec vector_at(const char* place) noexcept nogil:
    return vload(<const real*>place)


cdef inline void average_rows(char* to, const char* top, idx step, idx count) noexcept nogil:
    """Between the first vector and the last, `to` is written at whole vectors."""
    cdef idx whole = sizeof(vec), at = 0, following = whole - <size_t>to % whole
    cdef vec inner, outer
    while True:
        prefetch_far(top + at + 4 * step)
        prefetch_far(top + at + 5 * step)
        inner = vaverage_bytes(vector_at(top + at + step), vector_at(top + at + 2 * step))
        outer = vaverage_bytes(vector_at(top + at), vector_at(top + at + 3 * step))
        vstore(<real*>(to + at), vaverage_bytes(inner, vaverage_bytes(inner, outer)))
        if at == count - whole:
            return
        at, following = min(following, count - whole), following + whole


cdef inline void halve_row(const ByteFilter* job, const RowFilter* horizontal, char* to, const char* source,
                           bint reorders) noexcept nogil:
    """`source` is the pixel before the first that is halved."""
    cdef vec spreading = vload(<const real*>job.spreading), pairing = vload(<const real*>job.pairing)
    cdef vec closing = vload(<const real*>job.closing), packing = vload(<const real*>job.packing)
    cdef vec result, last
    cdef vec pairs[4]
    cdef idx block = block_bytes(job), pair = 2 * horizontal.pixel_step
    cdef idx count = horizontal.pixels * horizontal.channels
    cdef idx made = job.made * LANES // 4, at
    cdef int i
    if horizontal.mirrored:
        source, block, pair = source + 1 - block, -block, -pair
    for at from 0 <= at < count by made:
        for i in range(4):
            pairs[i] = vector_at(source + i // 2 * block + i % 2 * pair)
            pairs[i] = vorder_bytes(vorder_words(pairs[i], spreading) if reorders else pairs[i], pairing)
        result = vnarrow_shorts(vhalve_linear(pairs[0], pairs[1]), vhalve_linear(pairs[2], pairs[3]))
        if reorders:
            result = vorder_words(vorder_bytes(result, packing), closing)
        if at + <idx>sizeof(vec) <= count:
            vstore(<real*>(to + at), result)
        else:
            last = result
            memcpy(to + at, &last, min(count - at, made))
        source += 2 * block


cdef inline void halve_end(const RowFilter* horizontal, char* to, const char* row, Taps taps) noexcept nogil:
    """A pixel at the end of a row has three taps."""
    cdef idx direction = -1 if horizontal.mirrored else 1, channel, tap, sample
    cdef real total
    for channel in range(horizontal.channels):
        total = 0.25
        sample = (taps.first * horizontal.pixel_step + horizontal.first_channel
                  + channel * horizontal.channel_step)
        for tap in range(3):
            total += (taps.weights[tap]
                      * <unsigned char>row[direction * (sample + tap * horizontal.pixel_step)])
        to[channel] = <unsigned char>total


cdef inline outlined halve_band(const ResizeBand* band) noexcept nogil:
    cdef const RowFilter* horizontal = &band.horizontal
    cdef const Taps* first = horizontal.columns
    cdef const Taps* last = first + horizontal.pixels - 1
    cdef idx before = (first.first if first.first else -1) * horizontal.pixel_step, lowest = band.lowest, y
    cdef const char* top
    cdef char* middle
    cdef char* out
    for y in range(band.rows):
        top = band.source + band.taps[y].first * band.row_bytes + lowest
        out = band.out + y * band.out_row_bytes
        middle = band.middle + <size_t>top % MARGIN
        if band.taps[y].count == 4:
            average_rows(middle, top, band.row_bytes, band.source_bytes)
        else:
            sum_source_rows(band, middle, horizontal.slices, band.taps[y])
        middle -= lowest
        if horizontal.mirrored or band.bytes.made < 16:
            halve_row(&band.bytes, horizontal, out, middle + (-before if horizontal.mirrored else before),
                      True)
        else:
            halve_row(&band.bytes, horizontal, out, middle + before, False)
        if first.count == 3:
            halve_end(horizontal, out, middle, first[0])
        if last.count == 3:
            halve_end(horizontal, out + (horizontal.pixels - 1) * horizontal.channels, middle, last[0])
