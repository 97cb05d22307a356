# The output transform of Winograd's method along one axis, and its transpose for gradients.

from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, transform_gradient, transform_output
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload
from fastnorm.executor.signatures.winograd cimport Parts


cdef inline void transform_tiles(int points, int tile, bint is_gradient, real* at_points, idx plane, idx rows,
                                 idx row_size, real* pixels) noexcept nogil:
    cdef vec values[MOST_POINTS]
    cdef idx _row, at
    cdef int i
    for _row in range(rows):
        for at from 0 <= at < (row_size if is_gradient else 0) by LANES:
            for i in range(tile):
                values[i] = vload(pixels + i * row_size + at)
            transform_gradient(points, tile, values, at_points + at, plane)
        for at from 0 <= at < (0 if is_gradient else row_size) by LANES:
            transform_output(points, tile, at_points + at, plane, pixels + at, row_size)
        at_points, pixels = at_points + row_size, pixels + tile * row_size


cdef inline outlined transform_outputs(const Parts* parts, bint is_gradient, real* at_points, idx plane,
                                       idx rows, idx row_size, real* pixels) noexcept nogil:
    """Takes rows of tiles from their points to their pixels, or a gradient the other way.

    The forms are those that launch/conv/winograd_parts.py chooses from.
    """
    if parts.points == 6 and parts.tile == 4:
        transform_tiles(6, 4, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 6 and parts.tile == 5:
        transform_tiles(6, 5, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 8 and parts.tile == 4:
        transform_tiles(8, 4, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 8 and parts.tile == 5:
        transform_tiles(8, 5, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 8 and parts.tile == 6:
        transform_tiles(8, 6, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 8 and parts.tile == 7:
        transform_tiles(8, 7, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 10 and parts.tile == 4:
        transform_tiles(10, 4, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 10 and parts.tile == 5:
        transform_tiles(10, 5, is_gradient, at_points, plane, rows, row_size, pixels)
    elif parts.points == 10 and parts.tile == 6:
        transform_tiles(10, 6, is_gradient, at_points, plane, rows, row_size, pixels)
