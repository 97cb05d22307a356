# An array with the axes (batch, channel, row, pixel), planar or channels-last.

from libc.string cimport memset

from fastnorm._native.simd.vector cimport elem, idx
from fastnorm._native.system.job cimport View

cdef struct Image:
    elem* data
    idx batch, channels, height, width
    idx batch_step, channel_step, row_step, pixel_step
    bint planar  # pixel_step is 1; otherwise channel_step is


cdef inline Image image_of(const View* view, bint planar) noexcept nogil:
    """An array that was left out gives a null image."""
    cdef Image image
    if not view.data:
        memset(&image, 0, sizeof(image))
        return image
    return Image(<elem*>view.data, view.shape[0], view.shape[1], view.shape[2], view.shape[3], view.steps[0],
                 view.steps[1] if planar else 1, view.steps[2], 1 if planar else view.steps[3], planar)


cdef inline elem* address(const Image* image, idx n, idx channel, idx y, idx x) noexcept nogil:
    return (image.data + n * image.batch_step + channel * image.channel_step
            + y * image.row_step + x * image.pixel_step)


cdef inline idx size_of(const Image* image) noexcept nogil:
    return image.batch * image.channels * image.height * image.width


cdef inline (idx, idx, idx) next_pixel(const Image* image, idx n, idx y, idx x) noexcept nogil:
    if x + 1 < image.width:
        return n, y, x + 1
    if y + 1 < image.height:
        return n, y + 1, 0
    return n + 1, 0, 0
