# The activations that kernels fuse into their last pass.

from fastnorm._native.simd.bits cimport vat_most
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, REGISTERS, likely, real, vabs, vat_least, vec, vfma, vless, vrelu, vsplat, vto_exponent,
    vzero)

cdef enum:
    IDENTITY, RELU, LEAKY_RELU, SILU, GELU, SIGMOID, GELU_TANH, RELU6, HARD_SWISH

cdef enum:
    # The functions named in the plural work on up to so many vectors in place, a step of each in turn. One
    # vector's chain of steps is longer than the processor looks ahead, and would leave it half idle.
    ABREAST = REGISTERS // 8

cdef struct Activation:
    int kind
    real slope

# With t = 1 / (1 + a / 4), the normal distribution's tail beyond a is
# exp(-a^2 / 2) * t * P(t - 1/2). These are Chebyshev fits of P, highest power first, good to
# 2e-8 for a <= 14 and to 3e-17 for a <= 39; past that the exponential is zero.
cdef extern from * nogil:
    """
    static const real NORMAL_TAIL[] = {
    #if IS_DOUBLE
        -0.0011521926588516777, 0.003087661159319877, -0.0009536561958983414, -0.00494692518758364,
        0.004702232270523042, 0.004348902024750654, -0.008281420940963517, -0.002571232191159359,
        0.012112650405959201, 0.0007338142534807293, -0.01799307711607577, -0.000488554912131091,
        0.02958009900761498, 0.008534039262542729, -0.052186188978941526, -0.05567507799056408,
        0.06032151170484696, 0.2415862995655013, 0.3730437159195472, 0.3871374007422045,
        0.3039483209859455, 0.18882128260393788
    #else
        0.028784736, -0.052369154, -0.058703554, 0.060767171, 0.24173042, 0.37301961, 0.38713505,
        0.30394860, 0.18882129
    #endif
    };
    static const real INVERSE_FACTORIAL[] = {
    #if IS_DOUBLE
        1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040,
    #endif
        1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2, 1.0, 1.0
    };
    #define TERMS(table) ((int)(sizeof(table) / sizeof(real)))
    """
    const real* NORMAL_TAIL
    const real* INVERSE_FACTORIAL
    int TERMS(const real*)


cdef inline void polynomials(const real* coefficients, int terms, vec* x, int count) noexcept nogil:
    cdef vec values[ABREAST]
    cdef int i, term
    for i in range(count):
        values[i] = vsplat(coefficients[0])
    for term in range(1, terms):
        for i in range(count):
            values[i] = vfma(values[i], x[i], vsplat(coefficients[term]))
    for i in range(count):
        x[i] = values[i]


cdef inline vec polynomial(const real* coefficients, int terms, vec x) noexcept nogil:
    polynomials(coefficients, terms, &x, 1)
    return x


cdef inline void exps_negative(vec* x, int count) noexcept nogil:
    """exp(x) for x <= 0; zero where it would be subnormal."""
    cdef vec lowest = vsplat(-708.0 if IS_DOUBLE else -87.0)
    # Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    cdef vec rounder = vsplat(1.5 * 2.0 ** 52 + 1023 if IS_DOUBLE else 1.5 * 2.0 ** 23 + 127)
    cdef vec shifted[ABREAST]
    cdef vec rests[ABREAST]
    cdef int i
    for i in range(count):
        shifted[i] = vfma(x[i], vsplat(1.4426950408889634), rounder)
    # ln 2 in two parts; the first is short enough for its product to be exact.
    for i in range(count):
        rests[i] = vfma(shifted[i] - rounder, vsplat(-0.693145751953125), x[i])
    for i in range(count):
        rests[i] = vfma(shifted[i] - rounder, vsplat(-1.4286068203094173e-06), rests[i])
    polynomials(INVERSE_FACTORIAL, TERMS(INVERSE_FACTORIAL), rests, count)
    for i in range(count):
        x[i] = vless(x[i], lowest, vzero(), rests[i] * vto_exponent(shifted[i]))


cdef inline vec exp_negative(vec x) noexcept nogil:
    exps_negative(&x, 1)
    return x


cdef inline void sigmoids(vec* x, int count) noexcept nogil:
    cdef vec one = vsplat(1)
    cdef vec small[ABREAST]
    cdef int i
    for i in range(count):
        small[i] = -vabs(x[i])
    exps_negative(small, count)
    for i in range(count):
        x[i] = vless(x[i], vzero(), small[i], one) / (one + small[i])


cdef inline vec sigmoid(vec x) noexcept nogil:
    sigmoids(&x, 1)
    return x


cdef inline void normal_cdfs(vec* x, int count) noexcept nogil:
    cdef vec one = vsplat(1), tail
    cdef vec t[ABREAST]
    cdef vec fits[ABREAST]
    cdef vec bells[ABREAST]
    cdef int i
    for i in range(count):
        t[i], bells[i] = one / vfma(vabs(x[i]), vsplat(0.25), one), x[i] * x[i] * vsplat(-0.5)
    exps_negative(bells, count)
    for i in range(count):
        fits[i] = t[i] - vsplat(0.5)
    polynomials(NORMAL_TAIL, TERMS(NORMAL_TAIL), fits, count)
    for i in range(count):
        tail = t[i] * fits[i] * bells[i]
        x[i] = vless(x[i], vzero(), tail, one - tail)


cdef inline vec normal_cdf(vec x) noexcept nogil:
    normal_cdfs(&x, 1)
    return x


cdef inline vec tanh_gate(vec x, real cubic) noexcept nogil:
    """2 u, where GELU's tanh form is x * sigmoid(2 u). With `cubic` 3, x times its derivative."""
    return x * vfma(x * x, vsplat(cubic * 1.5957691216057308 * 0.044715), vsplat(1.5957691216057308))


cdef inline void smooth_activations(vec* x, int count, int kind) noexcept nogil:
    cdef vec gates[ABREAST]
    cdef int i
    for i in range(count):
        gates[i] = tanh_gate(x[i], 1) if kind == GELU_TANH else x[i]
    if kind == GELU:
        normal_cdfs(gates, count)
    else:
        sigmoids(gates, count)
    # The floor makes -inf give zero, not NaN.
    for i in range(count):
        x[i] = gates[i] if kind == SIGMOID else gates[i] * vat_least(vsplat(-1000), x[i])


cdef inline vec smooth_activation(vec x, int kind) noexcept nogil:
    smooth_activations(&x, 1, kind)
    return x


cdef inline vec rectify(vec x, Activation activation) noexcept nogil:
    """Apply the activation if it is a cheap one."""
    if activation.kind == RELU:
        return vrelu(x)
    if activation.kind == LEAKY_RELU:
        return vless(x, vzero(), x * vsplat(activation.slope), x)
    return x


cdef inline vec activate(vec x, Activation activation) noexcept nogil:
    if likely(activation.kind <= LEAKY_RELU):
        return rectify(x, activation)
    if activation.kind == RELU6:
        return vat_most(vsplat(6), vat_least(vzero(), x))
    if activation.kind == HARD_SWISH:
        return x * vat_most(vsplat(1), vat_least(vzero(), vfma(x, vsplat(1.0 / 6), vsplat(0.5))))
    return smooth_activation(x, activation.kind)
