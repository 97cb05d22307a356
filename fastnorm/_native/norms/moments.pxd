# What every norm shares: a group's mean and variance, right for any finite values.
#
# A pass sums d = x * scale - pivot and d^2. Their difference of squares is accurate only if the
# pivot is near the mean and the squares fit the number format; `settle` checks both and otherwise
# asks for another pass with a better pivot or scale. Ordinary data needs one pass.

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport copysign, fabs, isfinite, ldexp, sqrt

from fastnorm._native.common.activation cimport LEAKY_RELU, Activation
from fastnorm._native.common.rows cimport worth_streaming
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.simd.vector cimport IS_DOUBLE, elem, idx, likely, real, vec, vfma, vsplat
from fastnorm._native.runtime.job cimport Call, Job, Program, View, outlined

cdef enum:
    MOST_PASSES = 8
    # Values averaged for a first pivot, where a second pass would be costly.
    SAMPLES = 64
    # Elements of the result that an epilogue takes at once.
    EPILOGUE_PIECE = 4096

cdef struct Sums:
    double first, second

cdef struct Moments:
    real scale  # a power of two; the other fields describe x * scale
    real pivot  # the mean is pivot + offset
    double offset, var
    double rstd  # 1 / sqrt(var + eps)
    int passes  # 0 once settled

# The arrays and options of one call. Any pointer but x and out may be null.
cdef struct Norm:
    const elem* x
    elem* out  # the result, or the gradient of x
    const real* weight
    const real* bias
    double eps
    bint centred  # false for RMS norm
    Activation activation
    bint stream
    # Written for each group, unless `given`. Then they are read for each channel or, backward, each group.
    real* mean
    real* var
    bint given
    bint divides  # `var` holds channel_norm's divisor
    # Normalize x + residual, and store that sum.
    const elem* residual
    elem* total
    const Program* epilogue
    const View* epilogue_views
    # For the backward pass.
    const elem* grad
    bint frozen  # the statistics do not depend on x
    real* slab_sums  # [slab][dweight, dbias][weight]; zero at the start
    idx slabs, slab_size


cdef inline Moments unmeasured(real pivot) noexcept nogil:
    return Moments(1, pivot, 0, 0, 0, 1)


cdef inline bint settle(Moments* m, Sums sums, double count, const Norm* norm) noexcept nogil:
    """Take the sums of a pass. Returns False if another is needed."""
    cdef double share = 1 / count
    m.offset = sums.first * share if norm.centred else 0
    m.var = sums.second * share - m.offset * m.offset
    if likely(m.scale == 1 and 4 * m.offset * m.offset < m.var
              and smallest_variance() < m.var < 1e300):
        m.rstd = 1 / sqrt(m.var + norm.eps)
        m.passes = 0
        return True
    settle_hard_case(m, sums.second, norm.eps)
    return m.passes == 0


cdef inline double smallest_variance() noexcept nogil:
    """Below this, squares may have underflowed."""
    return ldexp(1, -960 if IS_DOUBLE else -100)


cdef inline outlined settle_hard_case(Moments* m, double squares, double eps) noexcept nogil:
    # Both scales are fixed: each brings every input that can need it well into range.
    cdef real shrink = ldexp(1, -560 if IS_DOUBLE else -82), grow = ldexp(1, 600 if IS_DOUBLE else 90)
    cdef real nearer = <real>(m.pivot + m.offset)
    m.passes += 1
    if not isfinite(squares):
        if m.scale == 1:
            m.scale, m.pivot = shrink, 0
            return
    elif nearer != m.pivot and not 4 * m.offset * m.offset < m.var and m.passes < MOST_PASSES:
        m.pivot = nearer
        return
    elif m.scale == 1 and m.var + eps < smallest_variance() and fabs(m.pivot) < 1:
        m.scale, m.pivot = grow, m.pivot * grow
        return
    m.passes = 0
    if m.var <= 0:
        # Constant input: any finite rstd gives exactly the bias.
        m.pivot, m.offset, m.var = m.pivot / m.scale, 0, 0
        m.scale = 1
        m.rstd = min(1 / sqrt(eps), 1e300 if IS_DOUBLE else 1e30) if eps > 0 else 0
    else:
        m.rstd = 1 / sqrt(m.var + eps * m.scale * m.scale)


cdef inline Moments given_moments(const Norm* norm, idx channel) noexcept nogil:
    cdef real mean = norm.mean[channel]
    cdef double var = norm.var[channel]
    # Halving keeps x - mean from overflowing.
    cdef real scale = 0.5 if fabs(mean) > (1e290 if IS_DOUBLE else 1e30) else 1
    return Moments(scale, mean * scale, 0, var, 1 / (scale * sqrt(var + norm.eps)), 0)


cdef inline void report(const Moments* m, const Norm* norm, idx group) noexcept nogil:
    if norm.mean:
        norm.mean[group] = (m.pivot + m.offset) / m.scale
        norm.var[group] = m.var / m.scale / m.scale


cdef inline double weight_of(const Norm* norm, idx i) noexcept nogil:
    return norm.weight[i] if norm.weight else 1


cdef inline double bias_of(const Norm* norm, idx i) noexcept nogil:
    return norm.bias[i] if norm.bias else 0


# (x * scale + shift) * gain + offset. Subtracting the pivot first is what keeps it accurate.
cdef struct Affine:
    vec scale, shift, gain, offset


cdef inline vec centre(vec x, const Affine* map) noexcept nogil:
    return vfma(x, map.scale, map.shift)


cdef inline vec apply(vec x, const Affine* map) noexcept nogil:
    return vfma(centre(x, map), map.gain, map.offset)


cdef inline vec divide_exactly(vec x, const Affine* map) noexcept nogil:
    """channel_norm's formula, with the mean in `shift` and the divisor in `scale`."""
    return (x - map.shift) / map.scale * map.gain + map.offset


cdef inline (real, real, real, real) affine_terms(const Moments* m, double weight,
                                                  double bias) noexcept nogil:
    cdef double gain = m.rstd * weight, largest = DBL_MAX if IS_DOUBLE else FLT_MAX
    if fabs(gain) > largest and isfinite(m.rstd) and isfinite(weight):
        # Infinity times an x at the mean would be NaN.
        gain = copysign(largest, gain)
    return m.scale, -m.pivot, <real>gain, <real>(bias - m.offset * gain if m.offset else bias)


cdef inline (real, real, real, real) channel_terms(const Moments* m, const Norm* norm,
                                                   idx channel) noexcept nogil:
    if norm.divides:
        return norm.var[channel], norm.mean[channel], norm.weight[channel], norm.bias[channel]
    return affine_terms(m, weight_of(norm, channel), bias_of(norm, channel))


cdef inline Affine splat_terms((real, real, real, real) terms) noexcept nogil:
    return Affine(vsplat(terms[0]), vsplat(terms[1]), vsplat(terms[2]), vsplat(terms[3]))


cdef inline void run_epilogue(const Norm* norm, idx first, idx count) noexcept nogil:
    norm.epilogue.over_range(norm.epilogue, norm.epilogue_views, first, count)


cdef inline int set_norm_work(Job* job, const Call* call, const Norm* norm, idx elements) noexcept nogil:
    cdef double passes = 2 if norm.grad or norm.activation.kind > LEAKY_RELU else 1
    return set_light_work(job, call, elements * (passes + norm.epilogue.cost if norm.epilogue else passes))


cdef inline bint streams(const Call* call, const Norm* norm, idx elements, idx run_length) noexcept nogil:
    return norm.out != norm.x and not norm.epilogue and worth_streaming(call, norm.out, elements, run_length)
