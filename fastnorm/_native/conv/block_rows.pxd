# The simple passes of a mobile block, over pixels that are in the first cache.

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vfma, vget, vput, vsplat, vstore, vzero

cdef enum:
    # Independent sums, to hide the latency of the multiply-add.
    PARTS = 8

cdef struct Layer:
    const real* filters  # null for a layer that is left out
    const real* bias
    Activation activation
    real gain, shift  # applied after the activation


cdef inline bint rescales(const Layer* layer) noexcept nogil:
    return layer.gain != 1 or layer.shift != 0


cdef inline outlined rescale(const Layer* layer, elem* pixels, idx count, idx step,
                             idx channels) noexcept nogil:
    cdef vec gain = vsplat(layer.gain), shift = vsplat(layer.shift)
    cdef idx whole = channels // LANES * LANES, c, _pixel
    cdef elem* at
    for c from 0 <= c < whole by LANES:
        at = pixels + c
        for _pixel in range(count):
            vput(at, vget(at, LANES) * gain + shift, LANES)
            at += step
    at = pixels + whole
    for _pixel in range(count if whole < channels else 0):
        vput(at, vget(at, channels - whole) * gain + shift, channels - whole)
        at += step


cdef inline void copy_panels(real* to, const elem* source, idx count, idx step, idx channels) noexcept nogil:
    """Copy a panel's channels of each of `count` pixels, and fill up with zeros."""
    cdef idx c, _pixel
    for _pixel in range(count):
        if channels == PANEL:
            for c from 0 <= c < PANEL by LANES:
                vstore(to + c, vget(source + c, LANES))
        else:
            for c from 0 <= c < channels by LANES:
                vstore(to + c, vget(source + c, channels - c))
        to, source = to + PANEL, source + step


cdef inline void average_channels(elem* mean, const elem* pixels, idx count, idx step,
                                  idx lanes) noexcept nogil:
    cdef vec parts[PARTS]
    # Each value is divided first, so that no sum overflows.
    cdef vec share = vsplat(1.0 / count)
    cdef int i
    for i in range(PARTS):
        parts[i] = vzero()
    while count > 0:
        for i in range(PARTS):
            if i < count:
                parts[i] = vfma(vget(pixels, lanes), share, parts[i])
            pixels += step
        count -= PARTS
    for i in range(PARTS - 1, 0, -1):
        parts[(i - 1) // 2] = parts[(i - 1) // 2] + parts[i]
    vput(mean, parts[0], lanes)


cdef inline outlined average_row(elem* mean, const elem* pixels, idx count, idx step,
                                 idx channels) noexcept nogil:
    cdef idx whole = channels // LANES * LANES, c
    for c from 0 <= c < whole by LANES:
        average_channels(mean + c, pixels + c, count, step, LANES)
    if whole < channels:
        average_channels(mean + whole, pixels + whole, count, step, channels - whole)
