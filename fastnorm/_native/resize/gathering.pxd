# Copies pixels of any size from a list of offsets.

from libc.string cimport memcpy

from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport idx


cdef inline void gather_sized(char* to, idx to_step, const char* row, const idx* offsets, idx count,
                              idx size) noexcept nogil:
    cdef idx x = 0
    cdef int i
    while x + 4 <= count:
        for i in range(4):
            memcpy(to + (x + i) * to_step, row + offsets[x + i], size)
        x += 4
    while x < count:
        memcpy(to + x * to_step, row + offsets[x], size)
        x += 1


cdef inline outlined gather_pixels(char* to, idx to_step, const char* row, const idx* offsets, idx count,
                                   idx size) noexcept nogil:
    """Copies `size` bytes from each offset. The usual sizes get loops of their own."""
    if size == 1:
        gather_sized(to, to_step, row, offsets, count, 1)
    elif size == 2:
        gather_sized(to, to_step, row, offsets, count, 2)
    elif size == 3:
        gather_sized(to, to_step, row, offsets, count, 3)
    elif size == 4:
        gather_sized(to, to_step, row, offsets, count, 4)
    elif size == 6:
        gather_sized(to, to_step, row, offsets, count, 6)
    elif size == 8:
        gather_sized(to, to_step, row, offsets, count, 8)
    elif size == 12:
        gather_sized(to, to_step, row, offsets, count, 12)
    elif size == 16:
        gather_sized(to, to_step, row, offsets, count, 16)
    elif size == 24:
        gather_sized(to, to_step, row, offsets, count, 24)
    elif size == 32:
        gather_sized(to, to_step, row, offsets, count, 32)
    elif size == 48:
        gather_sized(to, to_step, row, offsets, count, 48)
    else:
        gather_sized(to, to_step, row, offsets, count, size)
