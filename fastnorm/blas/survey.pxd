# Whether a fast algorithm may be used on some weights, and how large each input feature's weights are.
#
# Fast algorithms err in proportion to a whole row or tile of inputs. That is harmless only if every output
# weighs every input about equally, once the features are balanced by their gains. Trained weights do. Filter
# banks, masks and tables of integers do not.

from libc.math cimport INFINITY, NAN

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport CHUNK, PANEL
from fastnorm._native.simd.bits cimport (
    vand, vany, vat_most, vint_subtract, vis_equal, vis_less, vis_unequal, vor)
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vabs, vec, vfma, vless, vload, vsplat, vstore, vsum, vzero)
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined, set_work
from fastnorm.executor.signatures.products cimport SurveyCall, SurveyLimits, read_survey_call

cdef enum:
    # The terms that one task sums over all the outputs. A slab is a multiple of it, or the whole depth.
    TERMS_AT_ONCE = 16

cdef struct Survey:
    Scratch space  # shared: a size for each output, and then one for each term
    const real* packed  # [slab][panel][feature, tap][output]
    real* gains
    real* negatives  # may be null
    real* sizes  # may be null
    real* zeros  # may be null
    idx padded, features, taps, depth, slab, gains_length
    idx read  # the terms that any output reads
    SurveyLimits limits


cdef inline real* output_sizes(const Survey* job) noexcept nogil:
    return <real*>job.space.shared


cdef inline real* term_sizes(const Survey* job) noexcept nogil:
    return <real*>job.space.shared + job.padded


cdef inline idx width_at(const Survey* job, idx output) noexcept nogil:
    return min(PANEL, job.padded - output // PANEL * PANEL)


cdef inline const real* slab_at(const Survey* job, idx first, idx output) noexcept nogil:
    return (job.packed + first * job.padded + output // PANEL * PANEL * min(job.slab, job.depth - first)
            + output % PANEL)


cdef inline vec weighted_size(const Survey* job, idx output, const real* factors) noexcept nogil:
    """Sum a vector of outputs' absolute weights, each times its term's factor if there are any."""
    cdef idx width = width_at(job, output), first, k
    cdef const real* weights
    cdef vec total = vzero(), resting = vzero()
    for first from 0 <= first < job.depth by job.slab:
        weights = slab_at(job, first, output)
        for k in range(first, min(first + job.slab, job.depth)):
            # Two sums alternate, so that neither waits for the other.
            total, resting = resting, vfma(vabs(vload(weights)), vsplat(factors[k] if factors else 1), total)
            weights += width
    return total + resting


cdef inline outlined size_outputs(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Survey* job = <Survey*>context
    cdef idx vector
    for vector in range(start, stop):
        vstore(output_sizes(job) + vector * LANES, weighted_size(job, vector * LANES, NULL))


cdef inline real dead_size(const Survey* job) noexcept nogil:
    """Outputs no larger than this are left out. Weight decay leaves some, but they are never the most."""
    cdef vec total = vzero(), balance = vzero(), size
    cdef idx output
    for output from 0 <= output < job.padded by LANES:
        total = total + vload(output_sizes(job) + output)
    cdef real limit = vsum(total) / job.padded * job.limits.dead_share
    for output from 0 <= output < job.padded by LANES:
        size = vload(output_sizes(job) + output)
        balance = balance + vless(vsplat(limit), size, vsplat(1), vless(vzero(), size, vsplat(-1), vzero()))
    return max(limit if vsum(balance) > 0 else 0, <real>1e-30)


cdef inline outlined size_terms(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """Each output counts equally, whatever its own size."""
    cdef const Survey* job = <Survey*>context
    cdef vec totals[TERMS_AT_ONCE]
    cdef vec dead = vsplat(dead_size(job)), size, factor
    cdef const real* weights
    cdef idx task, first, count, within, output, width, k
    for task in range(start, stop):
        first = task * TERMS_AT_ONCE
        count, within = min(<idx>TERMS_AT_ONCE, job.depth - first), first % job.slab
        for k in range(count):
            totals[k] = vzero()
        for output from 0 <= output < job.padded by LANES:
            size, width = vload(output_sizes(job) + output), width_at(job, output)
            factor = vless(dead, size, vsplat(1) / size, vzero())
            weights = slab_at(job, first - within, output) + within * width
            for k in range(count):
                totals[k] = vfma(vabs(vload(weights + k * width)), factor, totals[k])
        for k in range(count):
            term_sizes(job)[first + k] = vsum(totals[k])


cdef inline outlined find_gains(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    """It also turns each term's size into the factor that balances it, which is 0 if no output reads it."""
    cdef Survey* job = <Survey*>context
    cdef real* terms = term_sizes(job)
    cdef real largest = 1e-30, gain, factor
    cdef idx feature, k
    for feature in range(job.features):
        gain = 0
        for k in range(feature * job.taps, (feature + 1) * job.taps):
            gain += terms[k]
        job.gains[feature], largest = gain, max(largest, gain)
    for feature in range(job.features):
        gain = job.gains[feature] / largest
        factor = 1 / gain if gain > 1e-36 else 0
        job.read += job.taps if factor else 0
        for k in range(feature * job.taps, (feature + 1) * job.taps):
            terms[k] = factor
        job.gains[feature] = max(gain, <real>job.limits.smallest_gain) * job.limits.largest_gain
    for feature in range(job.features, job.gains_length):
        job.gains[feature] = 0


cdef inline vec has_fraction(vec size) noexcept nogil:
    """Flag sizes that are no multiple of 1/256. Users rely on sums of such multiples being exact."""
    cdef vec whole = vsplat(1 << 15), part = vat_most(whole, size)
    return vis_unequal(part + whole - whole, part)


cdef inline vec fractional_outputs(const Survey* job, idx output, vec asked) noexcept nogil:
    """Flag the outputs that have such a weight. Trained ones show it at once, which ends the search."""
    cdef idx width = width_at(job, output), first, k
    cdef vec found = vzero()
    for first from 0 <= first < job.depth by job.slab:
        for k in range(min(job.slab, job.depth - first)):
            found = vor(found, has_fraction(vabs(vload(slab_at(job, first, output) + k * width))))
            if not vany(vand(asked, vis_equal(found, vzero()))):
                return found
    return found


cdef inline outlined judge_outputs(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Survey* job = <Survey*>context
    cdef const real* factors = term_sizes(job)
    cdef const real* weights
    cdef vec dead = vsplat(dead_size(job)), size, limit, weight, small, negative, zeros
    # A flag is the integer -1, so subtracting it from this float32's bits counts in one step.
    cdef vec origin = vsplat(1 << 23), alive, is_whole
    cdef idx read = job.read, output, width, first, k
    cdef vec most_small = vsplat(job.depth - read + min(4, read // 16) + job.limits.negligible_share * read)
    for output from start * LANES <= output < stop * LANES by LANES:
        size, width = vload(output_sizes(job) + output), width_at(job, output)
        limit = weighted_size(job, output, factors) * vsplat(1e-3 / max(read, 1))
        small = negative = zeros = origin
        for first from 0 <= first < job.depth by job.slab:
            weights = slab_at(job, first, output)
            for k in range(first, min(first + job.slab, job.depth)):
                weight, weights = vload(weights), weights + width
                small = vint_subtract(small, vis_less(vabs(weight) * vsplat(factors[k]), limit))
                negative = vint_subtract(negative, vis_less(weight, vzero()))
                zeros = vint_subtract(zeros, vis_equal(weight, vzero()))
        small, negative, zeros = small - origin, negative - origin, zeros - origin
        if job.negatives:
            vstore(job.negatives + output, negative)
        if job.zeros:
            vstore(job.zeros + output, zeros)
        if job.sizes:
            vstore(job.sizes + output, size)
        alive = vis_less(dead, size)
        is_whole = vis_equal(fractional_outputs(job, output, alive), vzero())
        if (vany(vand(alive, vor(vis_less(most_small, small), is_whole)))
                or vany(vless(size, vsplat(1e15), vzero(), vsplat(-1)))):
            job.gains[0] = NAN


cdef inline void start_survey(const Call* call, const SurveyCall* given, Job* base) noexcept nogil:
    """Fill in the Job, up to the phase that sizes the outputs."""
    cdef Survey* job = <Survey*>base.arguments
    job.packed, job.gains = <real*>given.filters.weights.data, <real*>given.gains.data
    job.negatives, job.gains_length = <real*>given.negatives.data, given.gains.shape[0]
    job.sizes, job.zeros = <real*>given.sizes.data, <real*>given.zeros.data
    job.padded, job.slab = round_up(given.filters.outputs, LANES), given.filters.slab
    job.features, job.taps = given.filters.features, given.filters.taps
    job.depth, job.read, job.limits = job.features * job.taps, 0, given.limits
    set_work(base, call, <double>job.padded * job.depth)
    base.shared_bytes, base.flushes = (job.padded + job.depth) * sizeof(real), True
    add_phase(base, size_outputs, job.padded // LANES, PANEL // LANES)


cdef inline outlined bind_survey(const Call* call, Job* base) noexcept nogil:
    cdef SurveyCall given = read_survey_call(call)
    cdef const Survey* job = <Survey*>base.arguments
    start_survey(call, &given, base)
    add_phase(base, size_terms, ceil_div(job.depth, TERMS_AT_ONCE), 4)
    add_phase(base, find_gains, 1, 1)
    add_phase(base, judge_outputs, job.padded // LANES, 2 * PANEL // LANES)


cdef inline bint has_uneven_terms(const real* packed, idx columns, idx depth) noexcept nogil:
    """Whether the terms differ widely in size, in a chunk of a factor that is new at every call.

    A few columns would differ by chance.
    """
    cdef idx padded = round_up(columns, LANES), panel, width, k, c
    cdef real largest = 0, smallest = INFINITY, size
    cdef vec total
    for k in range(depth if columns >= CHUNK // 2 else 0):
        total = vzero()
        for panel from 0 <= panel < padded by PANEL:
            width = min(PANEL, padded - panel)
            for c from 0 <= c < width by LANES:
                total = total + vabs(vload(packed + panel * depth + k * width + c))
        size = vsum(total)
        largest, smallest = max(largest, size if size == size else INFINITY), min(smallest, size)
    return largest > 128 * smallest
