# Rounding, and the transcendental functions of float32 lanes over their whole range.

from libc.math cimport INFINITY, M_2_PI, M_LN2, M_LOG2E, M_SQRT2, NAN

from fastnorm._native.common.activation cimport TERMS, normal_cdf, polynomial
from fastnorm._native.simd.bits cimport (
    vand, vat_most, vexponent_field, vint, vis_equal, vis_unequal, vor, vselect, vsign_bit, vxor)
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, real, vabs, vat_least, vec, vfma, vless, vnarrow, vsplat, vto_exponent, vwiden, vzero, wide)

# Taylor series, highest power first, without the terms that the code spells out.
cdef extern from * nogil:
    """
    static const real EXP_SERIES[] = {1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2};
    static const real LOG_SERIES[] = {2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3};
    static const real SINE_SERIES[] = {1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6};
    static const real COSINE_SERIES[] = {-1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -1.0 / 2, 1.0};
    #define ERF_TERM(divisor) (1.1283791670955126 / (divisor))
    static const real ERF_SERIES[] = {
        ERF_TERM(685440), ERF_TERM(-75600), ERF_TERM(9360), ERF_TERM(-1320), ERF_TERM(216), ERF_TERM(-42),
        ERF_TERM(10), ERF_TERM(-3), ERF_TERM(1)};
    """
    const real* EXP_SERIES
    const real* LOG_SERIES
    const real* SINE_SERIES
    const real* COSINE_SERIES
    const real* ERF_SERIES

cdef enum:
    # `sine` is good for angles up to this.
    LARGEST_ANGLE = 100000


cdef inline vec nearest(vec x) noexcept nogil:
    cdef vec shifter = vsplat(2.0 ** 52 if IS_DOUBLE else 2.0 ** 23)
    return vless(vabs(x), shifter, vor(vabs(x) + shifter - shifter, vsign_bit(x)), x)


cdef inline vec round_down(vec x) noexcept nogil:
    cdef vec whole = nearest(x)
    return vless(x, whole, whole - vsplat(1), whole)


cdef inline vec nearest_small(vec x) noexcept nogil:
    return x + vsplat(1.5 * 2.0 ** 23) - vsplat(1.5 * 2.0 ** 23)


cdef inline vec two_to(vec whole) noexcept nogil:
    return vto_exponent(whole + vsplat(1.5 * 2.0 ** 23 + 127))


cdef inline vec between(real low, vec x, real high) noexcept nogil:
    return vat_most(vsplat(high), vat_least(vsplat(low), x))


cdef inline vec expm1_small(vec x) noexcept nogil:
    return vfma(x * x, polynomial(EXP_SERIES, TERMS(EXP_SERIES), x), x)


cdef inline vec less_ln2s(vec x, vec whole) noexcept nogil:
    return vfma(whole, vsplat(-1.4286068203094173e-06), vfma(whole, vsplat(-0.693145751953125), x))


cdef inline vec scaled_exp(vec rest, vec whole) noexcept nogil:
    """exp(rest) * 2^whole, in two steps that reach the subnormals. Many CPUs are slow to underflow to 0."""
    cdef vec half = nearest_small(whole * vsplat(0.5))
    cdef vec value = vless(whole, vsplat(-151), vzero(), expm1_small(rest) + vsplat(1))
    return value * two_to(half) * two_to(whole - half)


cdef inline vec exponential(vec x) noexcept nogil:
    x = between(-110, x, 89)
    cdef vec whole = nearest_small(x * vsplat(M_LOG2E))
    return scaled_exp(less_ln2s(x, whole), whole)


cdef inline vec exponential_minus_one(vec x) noexcept nogil:
    cdef vec near = between(-20, x, 89), whole = nearest_small(near * vsplat(M_LOG2E))
    cdef vec scale = two_to(whole - vsplat(1))
    cdef vec half = vfma(scale, expm1_small(less_ln2s(near, whole)), scale - vsplat(0.5))
    return vless(vabs(x), vsplat(1e-10), x, half + half)


cdef inline vec hyperbolic_tangent(vec x) noexcept nogil:
    cdef vec grown = exponential_minus_one(vat_most(vsplat(20), vabs(x + x)))
    return vor(grown / (grown + vsplat(2)), vsign_bit(x))


cdef inline vec logistic(vec x) noexcept nogil:
    cdef vec one = vsplat(1), small = exponential(-vabs(x))
    return vless(x, vzero(), small, one) / (one + small)


cdef inline vec split(vec x, vec* exponent) noexcept nogil:
    """x = (1 + result) * 2^exponent, with a small result. The exponent of 0, inf or NaN is its logarithm."""
    cdef vec least = vsplat(2.0 ** -126), root = vsplat(M_SQRT2)
    cdef vec normal = x * vless(x, least, vsplat(2.0 ** 24), vsplat(1))
    cdef vec whole = vexponent_field(normal) - vless(x, least, vsplat(127 + 24), vsplat(127))
    cdef vec mantissa = vor(vand(normal, vint(0x7fffff)), vsplat(1))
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
    return vless(vabs(x), vsplat(1e-10), x, logarithm(total) + vand(lost, vis_equal(lost, lost)))


cdef inline vec power(vec x, vec y) noexcept nogil:
    """The logarithm is taken in float64, since y magnifies its error."""
    cdef vec exponent, one = vsplat(1)
    cdef wide f = vwiden(split(vabs(x), &exponent))
    cdef wide s = f / (f + 2.0), z = s * s
    cdef wide series = 2.0 + z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9 + z * (2.0 / 11)))))
    cdef wide bits = vwiden(y) * (vwiden(exponent) + s * series * 1.4426950408889634)
    cdef vec whole = nearest_small(between(-160, vnarrow(bits), 130))
    cdef vec value = scaled_exp(between(-1, vnarrow((bits - vwiden(whole)) * 0.6931471805599453), 1), whole)
    value = vselect(vand(vis_equal(vabs(x), one), vis_equal(y, y)), one, value)
    cdef vec odd = vis_unequal(nearest(y * vsplat(0.5)), y * vsplat(0.5))
    cdef vec of_fraction = vless(vsplat(-INFINITY), x, vless(x, vzero(), vsplat(NAN), value), value)
    value = vselect(vis_equal(nearest(y), y), vor(value, vand(odd, vsign_bit(x))), of_fraction)
    return vselect(vor(vis_equal(x, one), vis_equal(y, vzero())), one, value)


cdef inline vec error_function(vec x) noexcept nogil:
    cdef vec far = vfma(normal_cdf(vabs(x) * vsplat(-M_SQRT2)), vsplat(-2), vsplat(1))
    cdef vec near = x * polynomial(ERF_SERIES, TERMS(ERF_SERIES), x * x)
    return vless(vabs(x), vsplat(0.8), near, vor(far, vsign_bit(x)))


cdef inline vec sine(vec x, bint cosine) noexcept nogil:
    cdef vec turns = nearest_small(vabs(x) * vsplat(M_2_PI))
    # pi / 2 in two parts; the first is short enough for its product to be exact.
    cdef vec r = vnarrow(vwiden(vabs(x)) - vwiden(turns) * 1.5707963267341256
                         - vwiden(turns) * 6.077100506506192e-11)
    turns = turns + vsplat(cosine)
    cdef vec quarter = turns - vsplat(4) * nearest_small(turns * vsplat(0.25) - vsplat(0.375))
    cdef vec even = vfma(r * r * r, polynomial(SINE_SERIES, TERMS(SINE_SERIES), r * r), r)
    cdef vec odd = polynomial(COSINE_SERIES, TERMS(COSINE_SERIES), r * r)
    cdef vec value = vselect(vis_equal(vabs(quarter - vsplat(2)), vsplat(1)), odd, even)
    value = vless(quarter, vsplat(2), value, -value)
    return value if cosine else vxor(value, vsign_bit(x))
