# Bicubic resize of uint8 to half the height and half the width, with the bits of horizontal_bytes.pxd.
#
# Its eight weights are whole 256ths, so one instruction multiplies and adds pairs of bytes. For that the
# samples are signed, and each int16 holds those of two adjacent pixels or, after the first pass, rows.

from libc.string cimport memcpy

from fastnorm._native.common.counting cimport clamp, round_up
from fastnorm._native.resize.bands cimport MARGIN, ResizeBand
from fastnorm._native.resize.filter_taps cimport CUBIC, AxisFilter, Taps
from fastnorm._native.resize.horizontal cimport RowFilter
from fastnorm._native.resize.horizontal_bytes cimport block_bytes
from fastnorm._native.resize.vertical_bytes cimport write_byte_row
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vint, vxor
from fastnorm._native.simd.pixels cimport (
    vhalve_cubic, vjoin_shares, vnarrow_shorts, vorder_bytes, vorder_words, vunsigned_bytes)
from fastnorm._native.simd.vector cimport idx, prefetch_far, real, vec, vload, vstore, vzero

cdef enum:
    BICUBIC_TAPS = 8
    # Rows of pairs: four that are filtered, and room for them as eight plain ones.
    BICUBIC_ROWS = 8


cdef inline bint is_bicubic_halving(const AxisFilter* kind) noexcept nogil:
    return kind.radius == CUBIC and kind.width == 2 and kind.axis.length == 2 * kind.axis.size >= MARGIN


cdef inline idx pairs_pitch(idx samples) noexcept nogil:
    return round_up(2 * samples, MARGIN) + 3 * MARGIN


cdef inline vec flip_signs(vec bytes) noexcept nogil:
    return vxor(bytes, vint(-0x7f7f7f80))


cdef inline void pair_pixels(const ResizeBand* band, char* to, const char* row, idx first,
                             idx count) noexcept nogil:
    """Pairs the samples from `first` on, as far as the row has them."""
    cdef vec spreading = vload(<const real*>band.bytes.spreading)
    cdef vec closing = vload(<const real*>band.bytes.closing)
    cdef vec pairing = vload(<const real*>band.bytes.pairing), samples, last
    cdef idx block = block_bytes(&band.bytes), rest = band.horizontal.samples - first, at
    cdef bint has_gaps = block < <idx>sizeof(vec)
    for at from 0 <= at < min(count, rest) by block:
        if at + <idx>sizeof(vec) <= rest:
            samples = vload(<const real*>(row + first + at))
        else:
            last = vzero()
            memcpy(&last, row + first + at, rest - at)
            samples = last
        if has_gaps:
            samples = vorder_words(vorder_bytes(vorder_words(samples, spreading), pairing), closing)
        else:
            samples = vorder_bytes(samples, pairing)
        vstore(<real*>(to + at), flip_signs(samples))


cdef inline vec along_row(const char* pairs, idx step) noexcept nogil:
    cdef vec taps[4]
    cdef int i
    for i in range(4):
        taps[i] = vload(<const real*>(pairs + i * step))
    return vhalve_cubic(taps)


cdef inline void filter_end(const ResizeBand* band, char* to, const char* row, Taps taps) noexcept nogil:
    """Filters a pixel whose window is cut short."""
    cdef const RowFilter* horizontal = &band.horizontal
    cdef int weights[BICUBIC_TAPS]
    cdef int shift = band.bytes.shift, total
    cdef idx channel, tap
    for tap in range(taps.count):
        weights[tap] = <int>(taps.weights[tap] * (1 << shift))
    row += taps.first * horizontal.channels + horizontal.first_channel
    for channel in range(horizontal.channels):
        total = 1 << (shift - 1)
        for tap in range(taps.count):
            total += weights[tap] * <unsigned char>row[tap * horizontal.channels
                                                       + channel * horizontal.channel_step]
        to[2 * channel] = clamp(total >> shift, 0, 255) - 128


cdef inline outlined filter_two_rows(const ResizeBand* band, char* to, char* spare, idx pitch,
                                     idx top) noexcept nogil:
    cdef const Taps* columns = band.horizontal.columns
    cdef idx pixels = band.horizontal.pixels, step = 2 * band.horizontal.channels, at, x
    cdef idx start = 0 if columns.count == BICUBIC_TAPS else 2, stop = pixels
    cdef const char* rows[2]
    cdef int i
    while stop and columns[stop - 1].count < BICUBIC_TAPS:
        stop -= 1
    for i in range(2):
        rows[i] = band.source + clamp(top + i, 0, band.vertical.axis.length - 1) * band.row_bytes
        if start < stop:
            pair_pixels(band, spare + i * pitch + start * step, rows[i], columns[start].first * step // 2,
                        (stop - start + 3) * step)
    cdef const char* following = rows[1] + band.row_bytes + band.lowest
    cdef idx row_bytes = band.row_bytes
    for at from 0 <= at < stop * step by sizeof(vec):
        prefetch_far(following + at)
        prefetch_far(following + row_bytes + at)
        vstore(<real*>(to + at),
               vjoin_shares(along_row(spare + at, step), along_row(spare + pitch + at, step)))
    for i in range(2):
        for x in range(min(start, stop)):
            filter_end(band, to + x * step + i, rows[i], columns[x])
        for x in range(stop, pixels):
            filter_end(band, to + x * step + i, rows[i], columns[x])


cdef inline vec plain_bytes(vec low, vec high, bint odd) noexcept nogil:
    return flip_signs(vnarrow_shorts(vunsigned_bytes(low, odd), vunsigned_bytes(high, odd)))


cdef inline void sum_pairs_vertically(char* out, char** ring, idx count) noexcept nogil:
    cdef vec taps[8]
    cdef vec result, last
    cdef idx whole = sizeof(vec), at
    cdef int i
    for at from 0 <= at < count by whole:
        for i in range(8):
            taps[i] = vload(<const real*>(ring[i % 4] + 2 * at + i // 4 * whole))
        result = plain_bytes(vhalve_cubic(taps), vhalve_cubic(taps + 4), True)
        if at + whole <= count:
            vstore(<real*>(out + at), result)
        else:
            last = result
            memcpy(out + at, &last, count - at)


cdef inline void sum_end_vertically(const ResizeBand* band, char* out, char** ring, char* spare, idx pitch,
                                    Taps taps, idx top) noexcept nogil:
    """Sums a row whose window is cut short. The ring starts with the row `top`."""
    cdef idx count = band.horizontal.pixels * band.horizontal.channels, tap, row, at
    cdef const char* pairs
    for tap in range(taps.count):
        row, band.window[tap] = taps.first + tap - top, spare + tap * pitch // 2
        for at from 0 <= at < count by sizeof(vec):
            pairs = ring[row // 2] + 2 * at
            vstore(<real*>(band.window[tap] + at),
                   plain_bytes(vload(<const real*>pairs), vload(<const real*>(pairs + sizeof(vec))), row % 2))
    write_byte_row(out, band.window, taps, count, band.vertical)


cdef inline outlined halve_bicubic_band(const ResizeBand* band, idx first_row) noexcept nogil:
    cdef idx count = band.horizontal.pixels * band.horizontal.channels, pitch = pairs_pitch(count), y, top
    cdef char* spare = <char*>band.horizontal.ring + 4 * pitch
    cdef char* ring[4]
    cdef int i
    for i in range(4):
        ring[i] = <char*>band.horizontal.ring + i * pitch
    for y in range(-3, band.rows):
        ring[0], ring[1], ring[2], ring[3] = ring[1], ring[2], ring[3], ring[0]
        top = 2 * (first_row + y) - 3
        filter_two_rows(band, ring[3], spare, pitch, top + 6)
        if y >= 0 and band.taps[y].count == BICUBIC_TAPS:
            sum_pairs_vertically(band.out + y * band.out_row_bytes, ring, count)
        elif y >= 0:
            sum_end_vertically(band, band.out + y * band.out_row_bytes, ring, spare, pitch, band.taps[y], top)
