# Which inputs each output of a filtered resize sums along one axis, and with what weights.
#
# Neither end of the windows ever moves back. A gradient is the same sum by the transposed table.

from libc.math cimport M_PI, NAN, ceil, cos, fabs, floor, sin

from fastnorm._native.common.counting cimport clamp, round_up
from fastnorm._native.resize.coordinates cimport AxisMap, coordinate, is_unchanged, resolve_axis, sources_of
from fastnorm._native.runtime.job cimport Call, Job, Scratch, View, add_phase, outlined
from fastnorm._native.simd.vector cimport IS_DOUBLE, idx, real
from fastnorm.executor.signatures.resize cimport CoordinateRule, Filter, TapsCall, read_taps_call

# A filter's radius.
cdef enum:
    LINEAR = 1
    CUBIC = 2
    LANCZOS = 3

cdef struct AxisFilter:
    AxisMap axis
    int radius
    bint copies  # each output is one input
    bint excludes  # taps beyond the ends are dropped; otherwise they repeat the ends
    double cubic, width
    idx pitch  # of the weights
    idx compacted_taps  # not 0 if the windows are read side by side; see staging.pxd
    int places  # in float32, they are multiples of 2^-places

cdef struct Taps:
    idx first, count
    real* weights


cdef inline idx span_of(const AxisFilter* kind, idx results, bint backward) noexcept nogil:
    """No more than so many sources lie under adjacent results."""
    cdef const AxisMap* axis = &kind.axis
    cdef double step = axis.step / axis.divisor, reach = 2 * kind.radius * kind.width, outside
    if kind.compacted_taps:
        return results * kind.compacted_taps
    if is_unchanged(axis):
        return results
    # Nearest's coordinates are float32, and so off by a share of the length.
    if not backward:
        return <idx>min(<double>axis.length, (results - 1) * step + reach + 2 + (axis.length >> 20))
    outside = max(0.0, -coordinate(axis, 0)) + max(0.0, coordinate(axis, axis.size - 1) - (axis.length - 1))
    return <idx>min(<double>axis.size, (results - 1 + reach + outside) / step + 2 + (axis.size >> 20))


cdef inline outlined resolve_filter(AxisFilter* to, const CoordinateRule* axis,
                                    const Filter* kind) noexcept nogil:
    resolve_axis(&to.axis, axis)
    to.radius, to.excludes, to.cubic = kind.radius, kind.excludes, kind.cubic
    to.compacted_taps = 0
    to.copies = to.axis.nearest or is_unchanged(&to.axis)
    to.width = max(1.0, to.axis.shrinkage) if kind.antialias and not to.copies else 1.0
    to.pitch = 1 if to.copies else span_of(to, 1, False)
    to.places = 23


cdef inline void fit_int16(AxisFilter* kind) noexcept nogil:
    """No weight reaches 2 / width. With 22 places, a sum of bytes still fits an int32."""
    kind.places = 14
    while kind.places < 22 and 2 << (kind.places - 14) <= kind.width:
        kind.places += 1


cdef inline double polynomial(const AxisFilter* kind, double distance) noexcept nogil:
    cdef double a = kind.cubic
    if kind.radius == LINEAR:
        return max(1 - distance, 0.0)
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return a * (distance - 1) * (distance - 2) * (distance - 2) if distance < 2 else 0


cdef inline void normalize(real* weights, idx count, int places) noexcept nogil:
    """In float32 the weights are so rounded that their sum is exactly 1 in any order."""
    cdef double shifter = 0 if IS_DOUBLE else <long long>3 << (51 - places)
    cdef double total = 0, running = 0, before = 0, after
    cdef idx tap
    for tap in range(count):
        total += weights[tap]
    total = 1 / total
    for tap in range(count):
        running += weights[tap]
        after = running * total + shifter - shifter
        weights[tap], before = after - before, after


cdef inline outlined fill_taps(Taps* table, real* weights, const AxisFilter* shared, idx start,
                               idx stop) noexcept nogil:
    cdef AxisFilter kind = shared[0]
    cdef double reach = kind.radius * kind.width, unit = 1 / kind.width, centre, place, weight
    # Lanczos's sines come from rotating an angle tap by tap.
    cdef double step_sine = 0, step_cosine = 0, sine = 0, cosine = 0
    cdef idx last = kind.axis.length - 1, i, low, high, tap, first
    cdef double known_place = NAN
    cdef real* own
    if kind.radius == LANCZOS:
        step_sine, step_cosine = sin(M_PI / 3 * unit), cos(M_PI / 3 * unit)
    for i in range(start, stop):
        own = weights + i * kind.pitch
        if kind.copies:
            table[i], own[0] = Taps(sources_of(&kind.axis, i)[0] if kind.axis.nearest else i, 1, own), 1
            continue
        centre = coordinate(&kind.axis, i)
        # A tap at either end of the filter has no weight, but would still bring in a NaN.
        low, high = <idx>floor(centre - reach) + 1, <idx>ceil(centre + reach) - 1
        first = clamp(low, 0, last)
        table[i] = Taps(first, clamp(high, 0, last) - first + 1, own)
        # Where an axis shrinks by a whole number, all windows inside it have the same weights.
        if first == low and high <= last:
            if centre - low == known_place and table[i].count == table[i - 1].count:
                table[i].weights = table[i - 1].weights
                continue
            known_place = centre - low
        if kind.excludes:
            low, high = first, clamp(high, 0, last)
        if kind.radius == LANCZOS:
            place = (low - centre) * unit
            sine, cosine = sin(M_PI / 3 * place), cos(M_PI / 3 * place)
        for tap in range(low, high + 1):
            place = (tap - centre) * unit
            if kind.radius == LANCZOS:
                weight = 1
                if fabs(place) > 1e-6:
                    weight = 3 * sine * sine * (3 - 4 * sine * sine) / (M_PI * M_PI * place * place)
                sine, cosine = (sine * step_cosine + cosine * step_sine,
                                cosine * step_cosine - sine * step_sine)
            else:
                weight = polynomial(&kind, fabs(place))
            if tap == low or 0 < tap <= last:
                own[clamp(tap, 0, last) - first] = weight
            else:
                own[clamp(tap, 0, last) - first] += weight
        normalize(own, table[i].count, kind.places)


cdef inline outlined transpose_taps(Taps* to, real* weights, const Taps* table,
                                    const AxisMap* axis) noexcept nogil:
    cdef idx first = 0, stop = 0, source, i
    for source in range(axis.length):
        while first < axis.size and table[first].first + table[first].count <= source:
            first += 1
        while stop < axis.size and table[stop].first <= source:
            stop += 1
        to[source] = Taps(first, stop - first, weights)
        for i in range(first, stop):
            weights[i - first] = table[i].weights[source - table[i].first]
        weights += stop - first


cdef inline idx taps_bytes(const AxisFilter* kind, idx results) noexcept nogil:
    """Returns the size of a table and of the weights that come after it."""
    return round_up(results * sizeof(Taps) + kind.axis.size * kind.pitch * sizeof(real), 64)


cdef struct TapListing:
    Scratch space
    AxisFilter kind
    TapsCall call


cdef inline outlined list_taps(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const TapListing* job = <TapListing*>context
    cdef const View* weights = job.call.weights
    cdef Taps* table = <Taps*>job.space.shared
    cdef idx size = job.kind.axis.size, i, tap
    fill_taps(table, <real*>(table + size), &job.kind, 0, size)
    for i in range(size):
        (<idx*>job.call.firsts.data)[i], (<idx*>job.call.counts.data)[i] = table[i].first, table[i].count
        for tap in range(table[i].count if weights.data else 0):
            (<real*>weights.data)[i * weights.steps[0] + tap] = table[i].weights[tap]


cdef inline outlined bind_taps(const Call* call, Job* job) noexcept nogil:
    cdef TapListing* listing = <TapListing*>job.arguments
    listing.call = read_taps_call(call)
    resolve_filter(&listing.kind, &listing.call.axis, &listing.call.filter)
    job.shared_bytes = taps_bytes(&listing.kind, listing.kind.axis.size)
    add_phase(job, list_taps, 1, 1)
