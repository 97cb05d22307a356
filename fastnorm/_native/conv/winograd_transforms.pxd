# The one-dimensional transforms of F(2, 3), F(4, 3) and F(6, 3) (Lavin and Gray, 2016).
#
# Each evaluates polynomials at 0, then at pairs +p and -p, then at infinity. Row p of the input
# transform holds the coefficients of the product of (x - q) over the other finite points q; row i
# of the output transform holds the points' i-th powers. The scale is left to the filter transform.

from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport idx, real, vec, vfma, vload, vsplat, vstore

cdef enum:
    MOST_POINTS = 8


cdef inline double point(int tile, int pair) noexcept nogil:
    """For tiles of 4, these have a quarter of the rounding error of the usual 1 and 2."""
    if tile == 2:
        return 1
    if tile == 4:
        return 0.625 if pair == 0 else 1.5
    return 0.5625 if pair == 0 else 1 if pair == 1 else 1.75


cdef inline double squared(int tile, int pair) noexcept nogil:
    return point(tile, pair) * point(tile, pair)


cdef inline vec add_multiple(vec total, double factor, vec value) noexcept nogil:
    if factor == 1:
        return total + value
    if factor == -1:
        return total - value
    return vfma(vsplat(factor), value, total)


cdef inline vec without_roots(int tile, int skipped, const vec* d) noexcept nogil:
    """Weigh d[0], d[2], ... by the coefficients of the product of (x^2 - p^2), but for one pair."""
    cdef int pairs = tile // 2, degree = pairs if skipped < 0 else pairs - 1, pair, i
    cdef double coefficients[4]
    for i in range(4):
        coefficients[i] = i == 0
    for pair in range(pairs):
        if pair != skipped:
            for i in range(3, 0, -1):
                coefficients[i] -= squared(tile, pair) * coefficients[i - 1]
    cdef vec total = d[2 * degree]
    for i in range(1, 4):
        if i <= degree:
            total = add_multiple(total, coefficients[i], d[2 * (degree - i)])
    return total


cdef inline void transform_input(int tile, const vec* d, real* to, idx pitch) noexcept nogil:
    """tile + 2 inputs give as many values."""
    cdef vec odd, even
    cdef int pair
    vstore(to, without_roots(tile, -1, d))
    for pair in range(tile // 2):
        odd, even = without_roots(tile, pair, d + 1), without_roots(tile, pair, d + 2)
        vstore(to + (2 * pair + 1) * pitch, add_multiple(even, point(tile, pair), odd))
        vstore(to + (2 * pair + 2) * pitch, add_multiple(even, -point(tile, pair), odd))
    vstore(to + (tile + 1) * pitch, without_roots(tile, -1, d + 1))


cdef inline void untransform(int tile, const real* source, idx source_pitch, vec* outputs) noexcept nogil:
    """tile + 2 products give `tile` outputs."""
    cdef vec plus, minus, term
    cdef double power
    cdef int pair, i
    outputs[0], outputs[tile - 1] = vload(source), vload(source + (tile + 1) * source_pitch)
    for pair in range(tile // 2):
        plus = vload(source + (2 * pair + 1) * source_pitch)
        minus = vload(source + (2 * pair + 2) * source_pitch)
        power = 1
        for i in range(tile):
            term = plus - minus if i % 2 else plus + minus
            if pair == 0 and 0 < i < tile - 1:
                outputs[i] = term * vsplat(power)
            else:
                outputs[i] = add_multiple(outputs[i], power, term)
            power *= point(tile, pair)


cdef inline void transform_output(int tile, const real* source, idx source_pitch, real* to,
                                  idx pitch) noexcept nogil:
    """`to` may be `source`."""
    cdef vec outputs[MOST_POINTS]
    cdef int i
    untransform(tile, source, source_pitch, outputs)
    for i in range(tile):
        vstore(to + i * pitch, outputs[i])


cdef inline void transform_gradient(int tile, const vec* d, real* to, idx pitch) noexcept nogil:
    """The transpose of the output transform: `tile` values give tile + 2."""
    cdef vec even, odd
    cdef int pair, i
    vstore(to, d[0])
    for pair in range(tile // 2):
        even, odd = d[tile - 2], d[tile - 1]
        for i in range(tile - 4, -1, -2):
            even = add_multiple(d[i], squared(tile, pair), even)
            odd = add_multiple(d[i + 1], squared(tile, pair), odd)
        vstore(to + (2 * pair + 1) * pitch, add_multiple(even, point(tile, pair), odd))
        vstore(to + (2 * pair + 2) * pitch, add_multiple(even, -point(tile, pair), odd))
    vstore(to + (tile + 1) * pitch, d[tile - 1])


cdef inline outlined filter_matrix(int tile, double* matrix) noexcept nogil:
    """Fill matrix[point][tap]: the point's powers over the product of its distances to the others."""
    cdef double points[MOST_POINTS]
    cdef double scale
    cdef int i, j
    points[0] = 0
    for i in range(tile):
        points[i + 1] = point(tile, i // 2) * (-1 if i % 2 else 1)
    for i in range(tile + 1):
        scale = 1
        for j in range(tile + 1):
            if j != i:
                scale *= points[i] - points[j]
        for j in range(3):
            matrix[3 * i + j] = points[i] ** j / scale
    for j in range(3):
        matrix[3 * (tile + 1) + j] = j == 2
