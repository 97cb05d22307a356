# The geometry of a window that slides along one axis, for convolution and pooling.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.simd.vector cimport idx
from fastnorm.executor.signatures.base cimport Window


cdef inline idx reach(const Window* window, idx outputs) noexcept nogil:
    """The length of input that adjacent outputs span."""
    return (outputs - 1) * window.stride + (window.size - 1) * window.dilation + 1


cdef inline idx origin(const Window* window, idx output) noexcept nogil:
    return output * window.stride - window.padding


cdef inline (idx, idx) taps_inside(const Window* window, idx output, idx length) noexcept nogil:
    """The range of an output's taps that fall on the input and not on padding."""
    cdef idx first = origin(window, output), start = 0, stop = window.size
    if first < 0:
        start = ceil_div(-first, window.dilation)
    if first + reach(window, 1) > length:
        stop = ceil_div(max(length - first, 0), window.dilation)
    return start, stop


cdef inline (idx, idx) covered(const Window* window, idx output, idx length) noexcept nogil:
    """Returns the first input under an undilated window, and how many there are."""
    cdef idx first = max(origin(window, output), 0)
    return first, min(origin(window, output) + window.size, length) - first
