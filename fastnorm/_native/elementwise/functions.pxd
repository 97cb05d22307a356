# Rounding, and the transcendental functions over their whole range, each within a few ulps.

from libc.math cimport INFINITY, M_2_PI, M_LN2, M_LOG2E, M_SQRT2, NAN

from fastnorm._native.common.activation cimport TERMS, normal_cdf, polynomial
from fastnorm._native.simd.bits cimport (
    vand, vany, vat_most, vexponent_field, vint, vis_equal, vis_less, vis_unequal, vor, vselect,
    vsign_bit, vxor)
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, lane, likely, real, vabs, vat_least, vec, vfma, vless, vnarrow, vsplat, vto_exponent, vwiden,
    vzero, wide)

# Taylor series, highest power first, without the terms that the code spells out.
cdef extern from * nogil:
    """
    #if IS_DOUBLE
    #define FLOAT64_ONLY(...) __VA_ARGS__,
    #else
    #define FLOAT64_ONLY(...)
    #endif
    static const real EXP_SERIES[] = {
        FLOAT64_ONLY(1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880,
                     1.0 / 40320)
        1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2};
    static const real LOG_SERIES[] = {
        FLOAT64_ONLY(2.0 / 25, 2.0 / 23, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11)
        2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3};
    static const real SINE_SERIES[] = {
        FLOAT64_ONLY(1.0 / 355687428096000, -1.0 / 1307674368000, 1.0 / 6227020800, -1.0 / 39916800)
        1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6};
    static const real COSINE_SERIES[] = {
        FLOAT64_ONLY(1.0 / 20922789888000, -1.0 / 87178291200, 1.0 / 479001600)
        -1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -1.0 / 2, 1.0};
    #define ERF_TERM(divisor) (1.1283791670955126 / (divisor))
    static const real ERF_SERIES[] = {
        FLOAT64_ONLY(ERF_TERM(-40537905408000), ERF_TERM(2528170444800), ERF_TERM(-168129561600),
                     ERF_TERM(11975040000), ERF_TERM(-918086400), ERF_TERM(76204800), ERF_TERM(-6894720))
        ERF_TERM(685440), ERF_TERM(-75600), ERF_TERM(9360), ERF_TERM(-1320), ERF_TERM(216), ERF_TERM(-42),
        ERF_TERM(10), ERF_TERM(-3), ERF_TERM(1)};
    #define MANTISSA_BITS (IS_DOUBLE ? 52 : 23)
    #define EXPONENT_BIAS (IS_DOUBLE ? 1023 : 127)
    #define WHOLE_FROM (IS_DOUBLE ? 0x1p52 : 0x1p23)
    #define LEAST_NORMAL (IS_DOUBLE ? 0x1p-1022 : 0x1p-126)
    #define NEGLIGIBLE (IS_DOUBLE ? 1e-20 : 1e-10)
    #define EXP_UNDERFLOWS (IS_DOUBLE ? -750 : -110)
    #define EXP_OVERFLOWS (IS_DOUBLE ? 710 : 89)
    #define EXP_SATURATES (IS_DOUBLE ? 40 : 20)
    #if defined(__AVX2__) || defined(__aarch64__)
    #define VFMA_IS_FUSED 1
    #else
    #define VFMA_IS_FUSED 0
    #endif
    """
    const real* EXP_SERIES
    const real* LOG_SERIES
    const real* SINE_SERIES
    const real* COSINE_SERIES
    const real* ERF_SERIES
    const int MANTISSA_BITS, EXPONENT_BIAS
    const real WHOLE_FROM  # every float from here on is a whole number
    const real LEAST_NORMAL
    const real NEGLIGIBLE  # beside 1
    const real EXP_UNDERFLOWS, EXP_OVERFLOWS
    const real EXP_SATURATES  # 1 is lost beside the exponential of this
    const bint VFMA_IS_FUSED

cdef enum:
    # `sine` is good for angles up to this.
    LARGEST_ANGLE = 100000


cdef inline vec nearest(vec x) noexcept nogil:
    cdef vec shifter = vsplat(WHOLE_FROM)
    return vless(vabs(x), shifter, vor(vabs(x) + shifter - shifter, vsign_bit(x)), x)


cdef inline vec round_down(vec x) noexcept nogil:
    cdef vec whole = nearest(x)
    return vless(x, whole, whole - vsplat(1), whole)


cdef inline vec nearest_small(vec x) noexcept nogil:
    return x + vsplat(1.5 * WHOLE_FROM) - vsplat(1.5 * WHOLE_FROM)


cdef inline vec two_to(vec whole) noexcept nogil:
    return vto_exponent(whole + vsplat(1.5 * WHOLE_FROM + EXPONENT_BIAS))


cdef inline vec between(real low, vec x, real high) noexcept nogil:
    return vat_most(vsplat(high), vat_least(vsplat(low), x))


cdef inline vec expm1_small(vec x) noexcept nogil:
    """The even and the odd terms are summed side by side, since one chain would leave the units idle."""
    cdef vec square = x * x, odd = vsplat(EXP_SERIES[0]), even = vsplat(EXP_SERIES[1])
    cdef int term
    for term in range(2, TERMS(EXP_SERIES), 2):
        odd = vfma(odd, square, vsplat(EXP_SERIES[term]))
        even = vfma(even, square, vsplat(EXP_SERIES[term + 1]))
    return vfma(square, vfma(odd, x, even), x)


cdef inline vec less_ln2s(vec x, vec whole) noexcept nogil:
    return vfma(whole, vsplat(-1.4286068203094173e-06), vfma(whole, vsplat(-0.693145751953125), x))


cdef inline vec scaled_exp(vec rest, vec whole) noexcept nogil:
    """exp(rest) * 2^whole, in two steps that reach the subnormals. Many CPUs are slow to underflow to 0."""
    cdef vec half = nearest_small(whole * vsplat(0.5))
    cdef vec lowest = vsplat(-EXPONENT_BIAS - MANTISSA_BITS - 1)
    cdef vec value = vless(whole, lowest, vzero(), expm1_small(rest) + vsplat(1))
    return value * two_to(half) * two_to(whole - half)


cdef inline vec exponential(vec x) noexcept nogil:
    cdef vec whole = nearest_small(x * vsplat(M_LOG2E))
    # Where no lane is near the ends of the range, fewer steps give the same bits.
    if likely(not vany(vis_less(vsplat(EXPONENT_BIAS - 2), vabs(whole)))):
        return (expm1_small(less_ln2s(x, whole)) + vsplat(1)) * two_to(whole)
    x = between(EXP_UNDERFLOWS, x, EXP_OVERFLOWS)
    whole = nearest_small(x * vsplat(M_LOG2E))
    return scaled_exp(less_ln2s(x, whole), whole)


cdef inline vec exponential_minus_one(vec x) noexcept nogil:
    cdef vec near = between(-EXP_SATURATES, x, EXP_OVERFLOWS), whole = nearest_small(near * vsplat(M_LOG2E))
    cdef vec scale = two_to(whole - vsplat(1))
    cdef vec half = vfma(scale, expm1_small(less_ln2s(near, whole)), scale - vsplat(0.5))
    return vless(vabs(x), vsplat(NEGLIGIBLE), x, half + half)


cdef inline vec hyperbolic_tangent(vec x) noexcept nogil:
    cdef vec twice = vat_most(vsplat(EXP_SATURATES), vabs(x + x))
    cdef vec whole = nearest_small(twice * vsplat(M_LOG2E)), scale = two_to(whole)
    cdef vec grown = vfma(scale, expm1_small(less_ln2s(twice, whole)), scale - vsplat(1))
    return vor(grown / (grown + vsplat(2)), vsign_bit(x))


cdef inline vec logistic(vec x) noexcept nogil:
    cdef vec one = vsplat(1), small = exponential(-vabs(x))
    return vless(x, vzero(), small, one) / (one + small)


cdef inline vec split(vec x, vec* exponent) noexcept nogil:
    """x = (1 + result) * 2^exponent, with a small result. The exponent of 0, inf or NaN is its logarithm."""
    cdef vec least = vsplat(LEAST_NORMAL), root = vsplat(M_SQRT2)
    cdef vec normal = x * vless(x, least, vsplat(WHOLE_FROM), vsplat(1))
    cdef vec bias = vless(x, least, vsplat(EXPONENT_BIAS + MANTISSA_BITS), vsplat(EXPONENT_BIAS))
    cdef vec whole = vexponent_field(normal) - bias
    cdef vec mantissa = vor(vand(normal, vint((<lane>1 << MANTISSA_BITS) - 1)), vsplat(1))
    whole = vless(x, vsplat(INFINITY), vless(root, mantissa, whole + vsplat(1), whole), x)
    exponent[0] = vselect(vis_equal(x, vzero()), vsplat(-INFINITY), whole)
    return vless(root, mantissa, mantissa * vsplat(0.5), mantissa) - vsplat(1)


cdef inline vec logarithm(vec x) noexcept nogil:
    cdef vec exponent
    cdef vec f = split(x, &exponent), s = f / (f + vsplat(2))
    cdef vec value = f - s * (f - s * s * polynomial(LOG_SERIES, TERMS(LOG_SERIES), s * s))
    return vless(x, vzero(), vsplat(NAN), vfma(exponent, vsplat(M_LN2), value))


cdef inline vec logarithm_of_one_plus(vec x) noexcept nogil:
    cdef vec total = x + vsplat(1), lost = (x - (total - vsplat(1))) / total
    return vless(vabs(x), vsplat(NEGLIGIBLE), x, logarithm(total) + vand(lost, vis_equal(lost, lost)))


cdef inline vec product_error(vec a, vec b) noexcept nogil:
    """Returns what rounding takes from a * b. Without an FMA, this is Dekker's product."""
    if VFMA_IS_FUSED:
        return vfma(a, b, -(a * b))
    cdef vec high_bits = vint(-(<lane>1 << (MANTISSA_BITS // 2 + 1)))
    cdef vec a_high = vand(a, high_bits), b_high = vand(b, high_bits)
    cdef vec a_low = a - a_high, b_low = b - b_high
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


cdef inline vec extended_logarithm(vec x, vec* low) noexcept nogil:
    """The logarithm of float64 lanes is the result plus `low`, to about 64 bits."""
    cdef vec exponent, two = vsplat(2), two_thirds = vsplat(2.0 / 3)
    cdef vec f = split(x, &exponent), divisor = f + two, inverse = vsplat(1) / divisor, s = f * inverse
    cdef vec s_low = (f - s * divisor - product_error(s, divisor) - s * (f - (divisor - two))) * inverse
    cdef vec square = s * s, square_low = vfma(s + s, s_low, product_error(s, s))
    cdef vec cube = square * s, cube_low = vfma(square_low, s, vfma(square, s_low, product_error(square, s)))
    # The constant is what 2 / 3 loses in float64.
    cdef vec rest = vfma(square, polynomial(LOG_SERIES, TERMS(LOG_SERIES) - 1, square),
                         vsplat(3.700743415417188e-17))
    cdef vec series = two_thirds + rest, series_low = rest - (series - two_thirds), tail = cube * series
    cdef vec tail_low = vfma(cube, series_low, vfma(cube_low, series, product_error(cube, series)))
    cdef vec of_mantissa = s + s + tail, of_exponent = exponent * vsplat(0.6931471803691238)
    cdef vec total = of_exponent + of_mantissa
    low[0] = vfma(exponent, vsplat(1.9082149292705877e-10),
                  (of_mantissa - (total - of_exponent)) + (tail - (of_mantissa - (s + s)))
                  + vfma(two, s_low, tail_low))
    return total


cdef inline vec float64_power(vec x, vec y) noexcept nogil:
    cdef vec low
    cdef vec high = extended_logarithm(x, &low), product = between(EXP_UNDERFLOWS, y * high, EXP_OVERFLOWS)
    cdef vec whole = nearest_small(product * vsplat(M_LOG2E))
    low = vand(vfma(y, low, product_error(y, high)), vis_equal(product, y * high))
    return scaled_exp(less_ln2s(product, whole) + low, whole)


cdef inline vec float32_power(vec x, vec y) noexcept nogil:
    cdef vec exponent
    cdef wide f = vwiden(split(x, &exponent))
    cdef wide s = f / (f + 2.0), z = s * s
    cdef wide series = 2.0 + z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9 + z * (2.0 / 11)))))
    cdef wide bits = vwiden(y) * (vwiden(exponent) + s * series * 1.4426950408889634)
    cdef vec whole = nearest_small(between(-160, vnarrow(bits), 130))
    return scaled_exp(between(-1, vnarrow((bits - vwiden(whole)) * 0.6931471805599453), 1), whole)


cdef inline vec power(vec x, vec y) noexcept nogil:
    """The logarithm is taken with extra precision, since y magnifies its error."""
    cdef vec one = vsplat(1), value = float64_power(vabs(x), y) if IS_DOUBLE else float32_power(vabs(x), y)
    value = vselect(vand(vis_equal(vabs(x), one), vis_equal(y, y)), one, value)
    cdef vec odd = vis_unequal(nearest(y * vsplat(0.5)), y * vsplat(0.5))
    cdef vec of_fraction = vless(vsplat(-INFINITY), x, vless(x, vzero(), vsplat(NAN), value), value)
    value = vselect(vis_equal(nearest(y), y), vor(value, vand(odd, vsign_bit(x))), of_fraction)
    return vselect(vor(vis_equal(x, one), vis_equal(y, vzero())), one, value)


cdef inline vec error_function(vec x) noexcept nogil:
    cdef vec far = vfma(normal_cdf(vabs(x) * vsplat(-M_SQRT2)), vsplat(-2), vsplat(1))
    cdef vec near = x * polynomial(ERF_SERIES, TERMS(ERF_SERIES), x * x)
    return vless(vabs(x), vsplat(0.8), near, vor(far, vsign_bit(x)))


cdef inline vec reduced_angle(vec angle, vec quadrants) noexcept nogil:
    """Subtracts multiples of pi / 2. That comes in parts, all but the last of which have exact products."""
    if not IS_DOUBLE:
        return vnarrow(vwiden(angle) - vwiden(quadrants) * 1.5707963267341256
                       - vwiden(quadrants) * 6.077100506506192e-11)
    angle = vfma(quadrants, vsplat(-1.5707963267341256), angle)
    angle = vfma(quadrants, vsplat(-6.077100506303966e-11), angle)
    angle = vfma(quadrants, vsplat(-2.0222662487111665e-21), angle)
    return vfma(quadrants, vsplat(-8.4784276603689e-32), angle)


cdef inline vec sine(vec x, bint cosine) noexcept nogil:
    cdef vec quadrants = nearest_small(vabs(x) * vsplat(M_2_PI)), r = reduced_angle(vabs(x), quadrants)
    quadrants = quadrants + vsplat(cosine)
    cdef vec quarter = quadrants - vsplat(4) * nearest_small(quadrants * vsplat(0.25) - vsplat(0.375))
    cdef vec even = vfma(r * r * r, polynomial(SINE_SERIES, TERMS(SINE_SERIES), r * r), r)
    cdef vec odd = polynomial(COSINE_SERIES, TERMS(COSINE_SERIES), r * r)
    cdef vec value = vselect(vis_equal(vabs(quarter - vsplat(2)), vsplat(1)), odd, even)
    value = vless(quarter, vsplat(2), value, -value)
    return value if cosine else vxor(value, vsign_bit(x))
