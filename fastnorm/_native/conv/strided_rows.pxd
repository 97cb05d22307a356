# Copies every so many pixels of a padded row into scratch.

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.common.rows cimport widen_padded
from fastnorm._native.simd.vector cimport (
    LANES, elem, get, idx, likely, real, vec, vget, vget_lanes, vget_spaced, vload_strided, vstore, vzero)


cdef inline vec padded_vector(const elem* row, idx width, idx x) noexcept nogil:
    if likely(0 <= x <= width - LANES):
        return vget(row + x, LANES)
    return vget_lanes(row + x, clamp(-x, 0, LANES), clamp(width - x, 0, LANES))


cdef inline void widen_spaced(real* to, const elem* row, idx pixel_step, idx width, idx first, idx spacing,
                              idx count) noexcept nogil:
    """Copies pixels first, first + spacing, ..., with zeros outside [0, width). It writes whole vectors."""
    cdef vec pair[2]
    cdef idx i, j, x
    if pixel_step == spacing == 1:
        widen_padded(to, row, width, first, count, vzero())
    elif pixel_step == 1 and spacing == 2:
        for i from 0 <= i < count by LANES:
            pair[0] = padded_vector(row, width, first + 2 * i)
            pair[1] = padded_vector(row, width, first + 2 * i + LANES)
            vstore(to + i, vload_strided(<real*>pair, 2))
    else:
        for i from 0 <= i < count by LANES:
            x = first + i * spacing
            if 0 <= x < width - (LANES - 1) * spacing:
                vstore(to + i, vget_spaced(row + x * pixel_step, spacing * pixel_step, LANES))
                continue
            for j in range(i, min(i + LANES, count)):
                x = first + j * spacing
                to[j] = get(row + x * pixel_step) if 0 <= x < width else 0
