# Which inputs each output of a filtered resize sums along one axis, and with what weights.
#
# Neither end of the windows ever moves back. A gradient is the same sum by the transposed table.

from libc.math cimport M_PI, NAN, ceil, cos, fabs, floor, sin

from fastnorm._native.common.counting cimport clamp, round_up
from fastnorm._native.resize.coordinates cimport (
    STRETCH_NUMBERS, STRETCH_REALS, Stretch, coordinate, is_unchanged, read_stretch, sources_of)
from fastnorm._native.simd.vector cimport IS_DOUBLE, idx, real
from fastnorm._native.runtime.job cimport Call, Job, Scratch, View, add_phase, outlined

# A filter's radius.
cdef enum:
    LINEAR = 1
    CUBIC = 2
    LANCZOS = 3

cdef struct Filter:
    Stretch axis
    int radius
    bint picks  # each output is one input
    bint excludes  # taps beyond the ends are dropped; otherwise they repeat the ends
    double cubic, width
    idx pitch  # of the weights
    int places  # in float32, they are multiples of 2^-places

cdef struct Taps:
    idx first, count
    real* weights


cdef inline idx span_of(const Filter* kind, idx results, bint backward) noexcept nogil:
    """No more than so many sources lie under adjacent results."""
    cdef const Stretch* axis = &kind.axis
    cdef double step = axis.step / axis.divisor, reach = 2 * kind.radius * kind.width, outside
    if is_unchanged(axis):
        return results
    # Nearest's coordinates are float32, and so off by a share of the length.
    if not backward:
        return <idx>min(<double>axis.length, (results - 1) * step + reach + 2 + (axis.length >> 20))
    outside = max(0.0, -coordinate(axis, 0)) + max(0.0, coordinate(axis, axis.size - 1) - (axis.length - 1))
    return <idx>min(<double>axis.size, (results - 1 + reach + outside) / step + 2 + (axis.size >> 20))


cdef inline outlined read_filter(Filter* to, const Call* call, int axis, int axes) noexcept nogil:
    """After all the stretches come the numbers and reals of fastnorm.launch.resize.axes.Filter."""
    cdef const idx* numbers = call.numbers + axes * STRETCH_NUMBERS
    read_stretch(&to.axis, call, axis)
    to.radius, to.excludes, to.cubic = numbers[0], numbers[2], call.reals[axes * STRETCH_REALS]
    to.picks = to.axis.nearest or is_unchanged(&to.axis)
    to.width = max(1.0, to.axis.shrinkage) if numbers[1] and not to.picks else 1.0
    to.pitch = 1 if to.picks else span_of(to, 1, False)
    to.places = 23


cdef inline void fit_int16(Filter* kind) noexcept nogil:
    """No weight reaches 2 / width. With 22 places, a sum of bytes still fits an int32."""
    kind.places = 14
    while kind.places < 22 and 2 << (kind.places - 14) <= kind.width:
        kind.places += 1


cdef inline double polynomial(const Filter* kind, double distance) noexcept nogil:
    cdef double a = kind.cubic
    if kind.radius == LINEAR:
        return max(1 - distance, 0.0)
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return a * (distance - 1) * (distance - 2) * (distance - 2) if distance < 2 else 0


cdef inline void normalize(real* weights, idx count, int places) noexcept nogil:
    """In float32 they are so rounded that their sum is exactly 1 in any order."""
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


cdef inline outlined fill_taps(Taps* table, real* weights, const Filter* shared, idx start,
                               idx stop) noexcept nogil:
    cdef Filter kind = shared[0]
    cdef double reach = kind.radius * kind.width, unit = 1 / kind.width, centre, place, weight
    # Lanczos's sines come from turning an angle tap by tap.
    cdef double turn_sine = sin(M_PI / 3 * unit), turn_cosine = cos(M_PI / 3 * unit), sine = 0, cosine = 0
    cdef idx last = kind.axis.length - 1, i, low, high, tap, first
    cdef double known_place = NAN
    cdef real* own
    for i in range(start, stop):
        own = weights + i * kind.pitch
        if kind.picks:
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
                sine, cosine = (sine * turn_cosine + cosine * turn_sine,
                                cosine * turn_cosine - sine * turn_sine)
            else:
                weight = polynomial(&kind, fabs(place))
            if tap == low or 0 < tap <= last:
                own[clamp(tap, 0, last) - first] = weight
            else:
                own[clamp(tap, 0, last) - first] += weight
        normalize(own, table[i].count, kind.places)


cdef inline outlined transpose_taps(Taps* to, real* weights, const Taps* table,
                                    const Stretch* axis) noexcept nogil:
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


cdef inline idx taps_bytes(const Filter* kind, idx results) noexcept nogil:
    """Of a table and the weights that follow it."""
    return round_up(results * sizeof(Taps) + kind.axis.size * kind.pitch * sizeof(real), 64)


cdef struct TapListing:
    Scratch space
    Filter kind
    const View* views


cdef inline outlined list_taps(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const TapListing* job = <TapListing*>context
    cdef const View* weights = &job.views[2]
    cdef Taps* table = <Taps*>job.space.shared
    cdef idx size = job.kind.axis.size, i, tap
    fill_taps(table, <real*>(table + size), &job.kind, 0, size)
    for i in range(size):
        (<idx*>job.views[0].data)[i], (<idx*>job.views[1].data)[i] = table[i].first, table[i].count
        for tap in range(table[i].count if weights.data else 0):
            (<real*>weights.data)[i * weights.steps[0] + tap] = table[i].weights[tap]


cdef inline outlined bind_taps(const Call* call, Job* job) noexcept nogil:
    """Writes one axis's firsts, its counts and, unless that view is left out, its weights."""
    cdef TapListing* listing = <TapListing*>job.arguments
    read_filter(&listing.kind, call, 0, 1)
    listing.views = call.views
    job.shared_bytes = taps_bytes(&listing.kind, listing.kind.axis.size)
    add_phase(job, list_taps, 1, 1)
