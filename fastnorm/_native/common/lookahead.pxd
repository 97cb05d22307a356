# Memory that a block of work will soon need, fetched a few lines at a time during its products.
#
# The processor does not foresee a convolution's hundreds of short rows, and would otherwise wait
# for each of them while its multipliers stand idle.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.image cimport Image, address, size_of
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport CACHE_LINE, elem, idx, prefetch_far

cdef enum:
    MOST_BOXES = 4

# Counts are of rows and planes; the rest is in bytes.
cdef struct PrefetchBox:
    const char* start
    idx length, rows, row_step, planes, plane_step

cdef struct Lookahead:
    PrefetchBox boxes[MOST_BOXES]
    int count, current
    idx cache_bytes, lines, lines_per_step, row, plane, offset


cdef inline void clear_lookahead(Lookahead* ahead, idx cache_bytes) noexcept nogil:
    ahead.cache_bytes = cache_bytes
    ahead.count = ahead.current = ahead.lines = ahead.lines_per_step = 0
    ahead.row = ahead.plane = ahead.offset = 0


cdef inline outlined expect(Lookahead* ahead, const Image* image, idx n, idx channel, idx channels, idx top,
                            idx rows, idx left, idx columns) noexcept nogil:
    """Add a box of an image, unless the image is small enough to be in a cache already."""
    cdef idx size = sizeof(elem), bottom = min(top + rows, image.height)
    cdef idx right = min(left + columns, image.width)
    top, left = max(top, 0), max(left, 0)
    if (ahead.count == MOST_BOXES or size_of(image) * size <= ahead.cache_bytes or top >= bottom
            or left >= right):
        return
    cdef PrefetchBox box = PrefetchBox(<const char*>address(image, n, channel, top, left),
                                       (right - left) * size, bottom - top, image.row_step * size, channels,
                                       image.channel_step * size)
    if not image.planar and image.pixel_step == channels:
        box.length, box.planes = box.length * channels, 1
    elif not image.planar:
        box.length, box.planes = channels * size, right - left
        box.plane_step = image.pixel_step * size
    box.length += <size_t>box.start % CACHE_LINE
    box.start -= <size_t>box.start % CACHE_LINE
    ahead.boxes[ahead.count] = box
    ahead.count += 1
    ahead.lines += ceil_div(box.length, CACHE_LINE) * box.rows * box.planes


cdef inline void spread_over(Lookahead* ahead, idx steps) noexcept nogil:
    ahead.lines_per_step = ceil_div(ahead.lines, steps)


cdef inline outlined fetch_some(Lookahead* ahead) noexcept nogil:
    cdef idx wanted = ahead.lines_per_step, offset = ahead.offset
    cdef const PrefetchBox* box
    cdef const char* row
    while ahead.current < ahead.count:
        box = &ahead.boxes[ahead.current]
        row = box.start + ahead.plane * box.plane_step + ahead.row * box.row_step
        while offset < box.length:
            if not wanted:
                ahead.offset = offset
                return
            prefetch_far(row + offset)
            offset += CACHE_LINE
            wanted -= 1
        offset = 0
        ahead.row += 1
        if ahead.row == box.rows:
            ahead.row, ahead.plane = 0, ahead.plane + 1
            if ahead.plane == box.planes:
                ahead.plane, ahead.current = 0, ahead.current + 1
