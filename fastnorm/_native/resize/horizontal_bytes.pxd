# The horizontal pass of a filtered resize of uint8 with up to four channels, in integers.
#
# Weights are int16, and each product instruction takes a pair of adjacent taps. Each lane has a row of
# its own, as in horizontal.pxd. As in Pillow, the results are rounded and clipped to bytes.

from libc.stdint cimport int16_t, int32_t
from libc.string cimport memmove, memset

from fastnorm._native.resize.filter_taps cimport Taps
from fastnorm._native.resize.horizontal cimport RowFilter, read_edges, write_squares
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vint
from fastnorm._native.simd.pixels cimport vdot_pairs, vjoin_bytes, vorder_bytes, vorder_words, vunsigned_bytes
from fastnorm._native.simd.vector cimport LANES, idx, prefetch_far, real, vec, vload, vstore, vtranspose

# Four adjacent outputs. Its `pairs` times four pairs of weights follow it.
cdef struct Quad:
    int32_t first[4]  # in pairs of pixels
    int32_t pairs, end

# Each 16 bytes of a vector take `part` bytes of a row, which is a whole number of pairs of pixels.
cdef struct ByteFilter:
    idx part, quad_bytes, room
    int shift  # the weights' binary places
    bint halves  # see half_bilinear.pxd
    bint halves_bicubic  # see half_bicubic.pxd; `halves` is then set too
    idx made  # the bytes that halving makes of two parts
    int32_t spreading[16]
    int32_t closing[16]
    char pairing[64]
    char packing[64]
    const Quad* quads  # a task's own


cdef inline idx block_bytes(const ByteFilter* job) noexcept nogil:
    return job.part * LANES // 4


cdef inline outlined plan_orders(ByteFilter* job, const RowFilter* rows) noexcept nogil:
    """`pairing` also puts pixels and channels in order. It gives a lane two pairs, interleaved or in turn."""
    cdef int step = rows.pixel_step, words = job.part // 4, parts = LANES // 4, i, pair, second, sample
    cdef int pixels = job.part // (2 * step), channels = rows.channels, made = pixels * channels // 2
    job.made = 4 * made
    for i in range(LANES):
        job.spreading[i] = (parts - 1 - i // 4 if rows.mirrored else i // 4) * words + i % 4
        job.closing[i] = (i // made * 4 + i % made) % LANES
    for i in range(16):
        pair, second = (i // 2, i % 2) if job.halves else (i // 4 * 2 + i % 2, i // 2 % 2)
        sample = (pair // step * 2 + second) * step + rows.first_channel + pair % step * rows.channel_step
        job.pairing[i] = (job.part - 1 - sample if rows.mirrored else sample) & 15
        job.packing[i] = (i // channels // pixels * 8 + i // channels % pixels * step + i % channels) & 15
    for i in range(16, 4 * LANES):
        job.pairing[i], job.packing[i] = job.pairing[i - 16], job.packing[i - 16]


cdef inline void fill_quad(Quad* quad, const Taps* taps, idx outputs, int shift) noexcept nogil:
    """With fewer than four outputs left, the last repeats."""
    cdef int16_t* weights = <int16_t*>(quad + 1)
    cdef Taps window
    cdef idx i, tap, at
    quad.pairs = 0
    for i in range(4):
        window = taps[min(i, outputs - 1)]
        quad.first[i], quad.end = window.first // 2, (window.first + window.count + 1) // 2
        quad.pairs = max(quad.pairs, quad.end - quad.first[i])
    memset(weights, 0, quad.pairs * 8 * sizeof(int16_t))
    for i in range(4):
        window = taps[min(i, outputs - 1)]
        for tap in range(window.count):
            at = tap + (window.first & 1)
            weights[(at >> 1) * 8 + 2 * i + (at & 1)] = <int16_t>(window.weights[tap] * (1 << shift))


cdef inline void spread_pairs(const ByteFilter* job, real* to, const char** rows, idx offset, idx ahead,
                              int words) noexcept nogil:
    cdef vec square[LANES]
    cdef vec spreading = vload(<const real*>job.spreading), pairing = vload(<const real*>job.pairing)
    cdef int i
    for i in range(LANES):
        square[i] = vorder_bytes(vorder_words(vload(<const real*>(rows[i] + offset)), spreading), pairing)
        prefetch_far(rows[i] + offset + ahead)
    vtranspose(square)
    for i in range(LANES):
        if i % 4 < words:
            vstore(to, vunsigned_bytes(square[i], False))
            vstore(to + LANES, vunsigned_bytes(square[i], True))
            to += 2 * LANES


cdef inline outlined read_pairs(const ByteFilter* job, const RowFilter* horizontal, real* to,
                                const char** rows, idx first) noexcept nogil:
    cdef vec edges[LANES]
    cdef const char* copies[LANES]
    cdef idx offset = 1 - first - block_bytes(job) if horizontal.mirrored else first
    if read_edges(horizontal, edges, copies, rows, offset):
        rows, offset = copies, 0
    if job.part == 12:
        spread_pairs(job, to, rows, offset, horizontal.ahead, 3)
    else:
        spread_pairs(job, to, rows, offset, horizontal.ahead, 4)


cdef inline void sum_quad(real* to, const real* columns, idx origin, idx step, const Quad* quad, int shift,
                          int channels) noexcept nogil:
    cdef const int32_t* weights = <const int32_t*>(quad + 1)
    cdef const real* sources[4]
    cdef vec sums[16]
    cdef idx at
    cdef int i, channel
    for i in range(4):
        sources[i] = columns + (quad.first[i] - origin) * step
        for channel in range(channels):
            sums[i * channels + channel] = vint(1 << (shift - 1))
    for at from 0 <= at < quad.pairs * step by step:
        for i in range(4):
            for channel in range(channels):
                sums[i * channels + channel] = vdot_pairs(
                    sums[i * channels + channel], vint(weights[i]), vload(sources[i] + at + channel * LANES))
        weights += 4
    for i in range(channels):
        vstore(to + i * LANES, vjoin_bytes(sums + 4 * i, shift))


cdef inline void filter_quads(const ByteFilter* job, const RowFilter* horizontal, real* to, const char** rows,
                              int channels) noexcept nogil:
    """The columns hold the pairs from `origin` up to `read`. When they are full, those in use move down."""
    cdef const Quad* quad = job.quads
    cdef real* columns = horizontal.ring
    cdef real* sums = horizontal.sums
    cdef idx samples = horizontal.pixel_step, step = samples * LANES
    cdef idx block = block_bytes(job) // (2 * samples)
    cdef idx origin = quad.first[0], read = origin, summed = 0, left
    cdef idx room = job.room, quad_bytes = job.quad_bytes
    cdef int shift = job.shift
    for left in range((horizontal.pixels + 3) // 4 - 1, -1, -1):
        if quad.first[0] >= read:
            origin = read = quad.first[0]
        elif quad.end - origin > room:
            memmove(columns, columns + (quad.first[0] - origin) * step,
                    (read - quad.first[0]) * step * sizeof(real))
            origin = quad.first[0]
        while read < quad.end:
            read_pairs(job, horizontal, columns + (read - origin) * step, rows, 2 * read * samples)
            read += block
        sum_quad(sums + summed * LANES, columns, origin, step, quad, shift, channels)
        quad, summed = <const Quad*>(<const char*>quad + quad_bytes), summed + channels
        if summed == channels * LANES or not left:
            write_squares(horizontal, to, summed)
            to, summed = to + summed, 0


cdef inline outlined filter_byte_rows(const ByteFilter* job, const RowFilter* horizontal, real* to,
                                      const char** rows) noexcept nogil:
    """Filters LANES rows at once."""
    if horizontal.channels == 1:
        filter_quads(job, horizontal, to, rows, 1)
    elif horizontal.channels == 2:
        filter_quads(job, horizontal, to, rows, 2)
    elif horizontal.channels == 3:
        filter_quads(job, horizontal, to, rows, 3)
    else:
        filter_quads(job, horizontal, to, rows, 4)
