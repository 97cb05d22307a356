# An array with the axes (batch, channel, row, pixel), planar or channels-last.
#
# A volume has the axes (batch, channel, plane, row, pixel), and is taken as a batch of all its planes.

from libc.string cimport memset

from fastnorm._native.common.window cimport Window, origin
from fastnorm._native.runtime.job cimport View
from fastnorm._native.simd.vector cimport elem, idx, likely

cdef struct Image:
    elem* data
    idx batch, channels, height, width
    idx batch_step, channel_step, row_step, pixel_step
    bint planar  # pixel_step is 1; otherwise channel_step is
    idx depth, gap  # the planes of a volume, and how much further than batch_step the next volume starts

# Which planes a plane of a convolution's result reads: one for each tap of the window.
cdef struct Stack:
    Window window
    idx outputs  # the result's depth; 0 if each plane reads just its twin


cdef inline Image image_of(const View* view, bint planar) noexcept nogil:
    """An array that was left out gives a null image."""
    cdef Image image
    if not view.data:
        memset(&image, 0, sizeof(image))
        return image
    cdef int y = view.rank - 2
    image = Image(<elem*>view.data, view.shape[0], view.shape[1], view.shape[y], view.shape[y + 1],
                  view.steps[0], view.steps[1] if planar else 1, view.steps[y],
                  1 if planar else view.steps[y + 1], planar, 1, 0)
    if view.rank == 5:
        image.depth, image.batch, image.batch_step = view.shape[2], image.batch * view.shape[2], view.steps[2]
        image.gap = view.steps[0] - image.depth * image.batch_step if view.shape[0] > 1 else 0
    return image


cdef inline elem* address(const Image* image, idx n, idx channel, idx y, idx x) noexcept nogil:
    return (image.data + n * image.batch_step + (0 if likely(not image.gap) else n // image.depth * image.gap)
            + channel * image.channel_step + y * image.row_step + x * image.pixel_step)


cdef inline Stack stack_of(Window window, const Image* x, const Image* out) noexcept nogil:
    cdef bint is_flat = window.size == window.stride == 1 and window.padding == 0 and x.depth == out.depth
    return Stack(window, 0 if is_flat else out.depth)


cdef inline idx source_plane(const Stack* stack, const Image* x, idx n, idx tap) noexcept nogil:
    """Returns the plane's number in x's batch, or -1 for padding."""
    if not stack.outputs:
        return n
    cdef idx plane = origin(&stack.window, n % stack.outputs) + tap * stack.window.dilation
    return n // stack.outputs * x.depth + plane if 0 <= plane < x.depth else -1


cdef inline idx size_of(const Image* image) noexcept nogil:
    return image.batch * image.channels * image.height * image.width


cdef inline (idx, idx, idx) next_pixel(const Image* image, idx n, idx y, idx x) noexcept nogil:
    if x + 1 < image.width:
        return n, y, x + 1
    if y + 1 < image.height:
        return n, y + 1, 0
    return n + 1, 0, 0
