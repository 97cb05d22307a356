# What every norm shares: a group's mean and variance, right for any finite values.
#
# A pass sums d = x * scale - pivot and d^2. Their difference of squares is accurate only if the
# pivot is near the mean and the squares fit the number format; `finalize` checks both and otherwise
# asks for another pass with a better pivot or scale. Ordinary data needs one pass.

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport copysign, fabs, isfinite, ldexp, sqrt

from fastnorm._native.common.activation cimport LEAKY_RELU, Activation
from fastnorm._native.common.rows cimport worth_streaming
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.runtime.job cimport Call, Job, Program, View, outlined
from fastnorm._native.simd.vector cimport IS_DOUBLE, elem, idx, likely, real, vec, vfma, vsplat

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
    int passes  # 0 once they are final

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
    real* slab_sums  # [slab][dweight, dbias][weight]
    real* dweight
    real* dbias
    char* overflowed
    idx slabs, weights, given_groups
    double least_deviation, largest_safe_sum


cdef inline Moments unmeasured(real pivot) noexcept nogil:
    return Moments(1, pivot, 0, 0, 0, 1)


cdef inline bint finalize(Moments* moments, Sums sums, double count, const Norm* norm) noexcept nogil:
    """Takes the sums of a pass. Returns False if another is needed."""
    cdef double share = 1 / count
    moments.offset = sums.first * share if norm.centred else 0
    moments.var = sums.second * share - moments.offset * moments.offset
    if likely(moments.scale == 1 and 4 * moments.offset * moments.offset < moments.var
              and smallest_variance() < moments.var < 1e300):
        moments.rstd = 1 / sqrt(moments.var + norm.eps)
        moments.passes = 0
        return True
    finalize_hard_case(moments, sums.second, norm.eps)
    return moments.passes == 0


cdef inline double smallest_variance() noexcept nogil:
    """Below this, squares may have underflowed."""
    return ldexp(1, -960 if IS_DOUBLE else -100)


cdef inline outlined finalize_hard_case(Moments* moments, double squares, double eps) noexcept nogil:
    # Both scales are fixed: each brings every input that can need it well into range.
    cdef real shrink = ldexp(1, -560 if IS_DOUBLE else -82), grow = ldexp(1, 600 if IS_DOUBLE else 90)
    cdef real nearer = <real>(moments.pivot + moments.offset)
    moments.passes += 1
    if not isfinite(squares):
        if moments.scale == 1:
            moments.scale, moments.pivot = shrink, 0
            return
    elif (nearer != moments.pivot and not 4 * moments.offset * moments.offset < moments.var
          and moments.passes < MOST_PASSES):
        moments.pivot = nearer
        return
    elif moments.scale == 1 and moments.var + eps < smallest_variance() and fabs(moments.pivot) < 1:
        moments.scale, moments.pivot = grow, moments.pivot * grow
        return
    moments.passes = 0
    if moments.var <= 0:
        # Constant input: any finite rstd gives exactly the bias.
        moments.pivot, moments.offset, moments.var = moments.pivot / moments.scale, 0, 0
        moments.scale = 1
        moments.rstd = min(1 / sqrt(eps), 1e300 if IS_DOUBLE else 1e30) if eps > 0 else 0
    else:
        moments.rstd = 1 / sqrt(moments.var + eps * moments.scale * moments.scale)


cdef inline Moments given_moments(const Norm* norm, idx channel) noexcept nogil:
    cdef real mean = norm.mean[channel]
    cdef double var = norm.var[channel]
    # Halving keeps x - mean from overflowing.
    cdef real scale = 0.5 if fabs(mean) > (1e290 if IS_DOUBLE else 1e30) else 1
    return Moments(scale, mean * scale, 0, var, 1 / (scale * sqrt(var + norm.eps)), 0)


cdef inline void report(const Moments* moments, const Norm* norm, idx group) noexcept nogil:
    if norm.mean:
        norm.mean[group] = (moments.pivot + moments.offset) / moments.scale
        norm.var[group] = moments.var / moments.scale / moments.scale


cdef inline double weight_of(const Norm* norm, idx i) noexcept nogil:
    return norm.weight[i] if norm.weight else 1


cdef inline double bias_of(const Norm* norm, idx i) noexcept nogil:
    return norm.bias[i] if norm.bias else 0


# (x * scale + shift) * gain + offset. Subtracting the pivot first is what keeps it accurate.
cdef struct Affine:
    vec scale, shift, gain, offset


cdef inline vec centre(vec x, const Affine* affine) noexcept nogil:
    return vfma(x, affine.scale, affine.shift)


cdef inline vec apply(vec x, const Affine* affine) noexcept nogil:
    return vfma(centre(x, affine), affine.gain, affine.offset)


cdef inline vec divide_exactly(vec x, const Affine* affine) noexcept nogil:
    """This is channel_norm's formula, with the mean in `shift` and the divisor in `scale`."""
    return (x - affine.shift) / affine.scale * affine.gain + affine.offset


cdef inline (real, real, real, real) affine_terms(const Moments* moments, double weight,
                                                  double bias) noexcept nogil:
    cdef double gain = moments.rstd * weight, largest = DBL_MAX if IS_DOUBLE else FLT_MAX
    if fabs(gain) > largest and isfinite(moments.rstd) and isfinite(weight):
        # Infinity times an x at the mean would be NaN.
        gain = copysign(largest, gain)
    return (moments.scale, -moments.pivot, <real>gain,
            <real>(bias - moments.offset * gain if moments.offset else bias))


cdef inline (real, real, real, real) channel_terms(const Moments* moments, const Norm* norm,
                                                   idx channel) noexcept nogil:
    if norm.divides:
        return norm.var[channel], norm.mean[channel], norm.weight[channel], norm.bias[channel]
    return affine_terms(moments, weight_of(norm, channel), bias_of(norm, channel))


cdef inline Affine splat_terms((real, real, real, real) terms) noexcept nogil:
    return Affine(vsplat(terms[0]), vsplat(terms[1]), vsplat(terms[2]), vsplat(terms[3]))


cdef inline void run_epilogue(const Norm* norm, idx first, idx count) noexcept nogil:
    norm.epilogue.over_range(norm.epilogue, norm.epilogue_views, first, count)


cdef inline int set_norm_work(Job* job, const Call* call, const Norm* norm, idx elements) noexcept nogil:
    cdef double passes = 2 if norm.grad or norm.activation.kind > LEAKY_RELU else 1
    return set_light_work(job, call, elements * (passes + norm.epilogue.cost if norm.epilogue else passes))


cdef inline bint streams(const Call* call, const Norm* norm, idx elements, idx run_length) noexcept nogil:
    return norm.out != norm.x and not norm.epilogue and worth_streaming(call, norm.out, elements, run_length)
