# Arithmetic on sizes.

from fastnorm._native.simd.vector cimport idx


cdef inline idx ceil_div(idx a, idx b) noexcept nogil:
    return (a + b - 1) // b


cdef inline idx round_up(idx a, idx multiple) noexcept nogil:
    return ceil_div(a, multiple) * multiple


cdef inline idx clamp(idx a, idx low, idx high) noexcept nogil:
    return max(low, min(a, high))


cdef inline idx count_below(idx limit, idx first, idx step, idx most) noexcept nogil:
    """How many of first, first + step, ... are below the limit."""
    return clamp(limit - first if step == 1 else ceil_div(limit - first, step), 0, most)


cdef inline idx even_share(idx total, idx most) noexcept nogil:
    """The size of the fewest, nearly equal parts of at most `most`."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


cdef inline idx odd_lines(idx reals) noexcept nogil:
    """Round up to an odd multiple of 16, so that rows at this pitch spread over the cache's sets."""
    return (ceil_div(reals, 16) | 1) * 16
