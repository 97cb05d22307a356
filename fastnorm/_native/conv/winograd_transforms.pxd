# Generates the one-dimensional transforms of F(m, r), which makes m outputs of r taps (Lavin and Gray, 2016).
#
# It takes m + r - 1 points: 0, then pairs +p and -p, then infinity. Row p of the input transform holds the
# coefficients of the product of (x - q) over the other finite points q; row i of the output transform holds
# the points' i-th powers. The scale is left to the filter transform. Once a function is inlined with a
# constant count of points, the compiler works the coefficients out.

from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport idx, real, vec, vfma, vload, vsplat, vstore

cdef enum:
    MOST_POINTS = 10


cdef inline double point(int points, int pair) noexcept nogil:
    """These round least in a search of short fractions. With 6 points, the usual 1 and 2 err 4 times more."""
    if points == 4:
        return 1
    if points == 6:
        return 0.625 if pair == 0 else 1.5
    if points == 8:
        return 0.5625 if pair == 0 else 1 if pair == 1 else 1.75
    return 0.4375 if pair == 0 else 0.8125 if pair == 1 else 1.25 if pair == 2 else 2.25


cdef inline vec add_multiple(vec total, double factor, vec value) noexcept nogil:
    if factor == 1:
        return total + value
    if factor == -1:
        return total - value
    return vfma(vsplat(factor), value, total)


cdef inline double squared(int points, int pair, int skipped) noexcept nogil:
    return point(points, pair) * point(points, pair) if pair != skipped and pair < points // 2 - 1 else 0


cdef inline vec without_roots(int points, int skipped, const vec* d) noexcept nogil:
    """Weigh d[0], d[2], ... by the coefficients of the product of (x^2 - p^2), but for one pair.

    They are written out, because GCC 12 does not fold loops that make them.
    """
    cdef double a = squared(points, 0, skipped), b = squared(points, 1, skipped)
    cdef double c = squared(points, 2, skipped), e = squared(points, 3, skipped)
    cdef int last = points - (2 if skipped < 0 else 4)
    cdef vec total = d[last]
    if last >= 2:
        total = add_multiple(total, -(a + b + c + e), d[last - 2])
    if last >= 4:
        total = add_multiple(total, a * b + (a + b) * (c + e) + c * e, d[last - 4])
    if last >= 6:
        total = add_multiple(total, -(a * b * (c + e) + (a + b) * c * e), d[last - 6])
    if last >= 8:
        total = add_multiple(total, a * b * c * e, d[last - 8])
    return total


cdef inline void store_pair(int points, int pair, vec even, vec odd, real* to, idx pitch) noexcept nogil:
    vstore(to + (2 * pair + 1) * pitch, add_multiple(even, point(points, pair), odd))
    vstore(to + (2 * pair + 2) * pitch, add_multiple(even, -point(points, pair), odd))


cdef inline void transform_input(int points, const vec* d, real* to, idx pitch) noexcept nogil:
    """`points` inputs give as many values. Only the value at infinity reads the last input."""
    vstore(to, without_roots(points, -1, d))
    store_pair(points, 0, without_roots(points, 0, d + 2), without_roots(points, 0, d + 1), to, pitch)
    if points >= 6:
        store_pair(points, 1, without_roots(points, 1, d + 2), without_roots(points, 1, d + 1), to, pitch)
    if points >= 8:
        store_pair(points, 2, without_roots(points, 2, d + 2), without_roots(points, 2, d + 1), to, pitch)
    if points >= 10:
        store_pair(points, 3, without_roots(points, 3, d + 2), without_roots(points, 3, d + 1), to, pitch)
    vstore(to + (points - 1) * pitch, without_roots(points, -1, d + 1))


cdef inline void untransform(int points, int tile, const real* source, idx source_pitch,
                             vec* outputs) noexcept nogil:
    """`points` products give `tile` outputs."""
    cdef vec plus, minus, term
    cdef double power
    cdef int pair, i
    outputs[0], outputs[tile - 1] = vload(source), vload(source + (points - 1) * source_pitch)
    for pair in range(points // 2 - 1):
        plus = vload(source + (2 * pair + 1) * source_pitch)
        minus = vload(source + (2 * pair + 2) * source_pitch)
        power = 1
        for i in range(tile):
            term = plus - minus if i % 2 else plus + minus
            if pair == 0 and 0 < i < tile - 1:
                outputs[i] = term * vsplat(power)
            else:
                outputs[i] = add_multiple(outputs[i], power, term)
            power *= point(points, pair)


cdef inline void transform_output(int points, int tile, const real* source, idx source_pitch, real* to,
                                  idx pitch) noexcept nogil:
    """`to` may be `source`."""
    cdef vec outputs[MOST_POINTS]
    cdef int i
    untransform(points, tile, source, source_pitch, outputs)
    for i in range(tile):
        vstore(to + i * pitch, outputs[i])


cdef inline void transform_gradient(int points, int tile, const vec* d, real* to, idx pitch) noexcept nogil:
    """The transpose of the output transform: `tile` values give `points`."""
    cdef vec even, odd
    cdef int last_even = (tile - 1) // 2 * 2, last_odd = tile // 2 * 2 - 1, pair, i
    vstore(to, d[0])
    for pair in range(points // 2 - 1):
        even, odd = d[last_even], d[last_odd]
        for i in range(last_even - 2, -1, -2):
            even = add_multiple(d[i], squared(points, pair, -1), even)
        for i in range(last_odd - 2, 0, -2):
            odd = add_multiple(d[i], squared(points, pair, -1), odd)
        store_pair(points, pair, even, odd, to, pitch)
    vstore(to + (points - 1) * pitch, d[tile - 1])


cdef inline double place_of(int points, int number) noexcept nogil:
    return point(points, (number - 1) // 2) * (1 if number % 2 else -1) if number else 0


cdef inline outlined filter_matrix(int points, int taps, double* matrix) noexcept nogil:
    """Fill matrix[point][tap]: the point's powers over the product of its distances to the others."""
    cdef double scale
    cdef int i, j
    for i in range(points - 1):
        scale = 1
        for j in range(points - 1):
            if j != i:
                scale *= place_of(points, i) - place_of(points, j)
        for j in range(taps):
            matrix[taps * i + j] = place_of(points, i) ** j / scale
    for j in range(taps):
        matrix[taps * (points - 1) + j] = j == taps - 1
