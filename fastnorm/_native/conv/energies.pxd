# Measures pixels for Winograd's guards. An energy is the sum over the channels of (value * gain)^2.

from libc.math cimport INFINITY

from fastnorm._native.common.image cimport Image
from fastnorm._native.common.rows cimport fill
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, likely, real, vec, vfma, vget, vget_spaced, vless, vload, vsplat, vstore, vsums, vzero)

cdef enum:
    # Channels of a planar image, or pixels of another, that are measured side by side.
    ABREAST = 4


cdef inline void add_planes(real* to, const elem** planes, idx at, const vec* gains, idx step,
                            idx pixels) noexcept nogil:
    cdef vec total = vload(to), value
    cdef int i
    for i in range(ABREAST):
        value = vget_spaced(planes[i] + at, step, pixels) * gains[i]
        total = vfma(value, value, total)
    vstore(to, total)


cdef inline outlined measure_planes(const Image* image, const real* channel_gains, const elem* corner, idx d,
                                    idx rows, idx pixels, real* to, idx pitch) noexcept nogil:
    cdef const elem* planes[ABREAST]
    cdef vec gains[ABREAST]
    cdef idx row_step = d * image.row_step, c, y, x
    cdef idx whole = pixels // LANES * LANES if d == 1 else 0
    cdef int i
    fill(to, (rows - 1) * pitch + pixels, vzero())
    for c from 0 <= c < image.channels by ABREAST:
        for i in range(ABREAST):
            planes[i] = corner + min(c + i, image.channels - 1) * image.channel_step
            gains[i] = vsplat(channel_gains[c + i])
        for y in range(rows):
            for x from 0 <= x < whole by LANES:
                add_planes(to + y * pitch + x, planes, y * row_step + x, gains, 1, LANES)
            for x from whole <= x < pixels by LANES:
                add_planes(to + y * pitch + x, planes, y * row_step + x * d, gains, d, pixels - x)


cdef inline void add_channels(vec* totals, const elem** pixels, const real* gains, idx c,
                              idx channels) noexcept nogil:
    cdef vec gain = vload(gains + c), value
    cdef int i
    for i in range(ABREAST):
        value = vget(pixels[i] + c, channels) * gain
        totals[i] = vfma(value, value, totals[i])


cdef inline outlined measure_pixels(const Image* image, const real* channel_gains, const elem* corner, idx d,
                                    idx rows, idx pixels, real* to, idx pitch) noexcept nogil:
    cdef const elem* sources[ABREAST]
    cdef vec totals[ABREAST]
    cdef vec square[LANES]
    cdef idx channels = image.channels, whole = channels // LANES * LANES, y, x, p, c
    cdef idx step = d * image.pixel_step
    cdef int i
    for y in range(rows):
        for x from 0 <= x < pixels by LANES:
            for p from 0 <= p < LANES by ABREAST:
                for i in range(ABREAST):
                    sources[i], totals[i] = corner + min(x + p + i, pixels - 1) * step, vzero()
                if likely(x + p < pixels):
                    for c from 0 <= c < whole by LANES:
                        add_channels(totals, sources, channel_gains, c, LANES)
                    if whole < channels:
                        add_channels(totals, sources, channel_gains, whole, channels - whole)
                for i in range(ABREAST):
                    square[p + i] = totals[i]
            vstore(to + y * pitch + x, vsums(square))
        corner += d * image.row_step


cdef inline void measure_energies(const Image* image, const real* gains, const elem* corner, idx d, idx rows,
                                  idx pixels, real* to, idx pitch) noexcept nogil:
    """Measures rows of pixels that lie `d` apart both ways. Each row is written in whole vectors."""
    if image.planar:
        measure_planes(image, gains, corner, d, rows, pixels, to, pitch)
    else:
        measure_pixels(image, gains, corner, d, rows, pixels, to, pitch)


cdef inline vec nan_as_infinity(vec energies) noexcept nogil:
    return vless(energies, vsplat(INFINITY), energies, vsplat(INFINITY))


cdef inline bint is_even(real peak, real limit) noexcept nogil:
    """A higher peak could overflow in a transform."""
    return peak < 1e35 and peak <= limit
