# Which inputs each output of a resize lies between, along one axis.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined
from fastnorm._native.simd.vector cimport idx, real
from fastnorm.executor.signatures.resize cimport CoordinateRule, SourcesCall, read_sources_call

# Output i lies at the coordinate (i + offset) * step / divisor - offset + shift.
cdef struct AxisMap:
    idx length, size
    double step, divisor, offset, shift
    # Nearest adds `nudge` to the coordinate, and rounds that up or down.
    bint nearest, rounds_up
    double nudge
    double shrinkage  # by which antialiasing widens a filter
    bint corners

cdef struct Sources:
    idx* before
    idx* after
    real* fraction  # the weight of `after`; null for nearest


cdef inline outlined resolve_axis(AxisMap* to, const CoordinateRule* rule) noexcept nogil:
    cdef double length = rule.length, size = rule.size, scale = rule.scale
    cdef bint divides = rule.divides, corners = rule.corners
    to[0] = AxisMap(rule.length, rule.size, 1, 1, rule.offset, rule.shift, rule.nearest, rule.rounds_up,
                    rule.nudge, 1, corners)
    if divides:
        to.divisor = scale if scale else size / length
    if to.divisor == 1 if divides else length == size:
        to.offset = to.shift = 0
    elif size == 1 and (corners or rule.lone_is_first):
        to.step = to.offset = 0
    elif corners and divides:
        to.step, to.divisor = length - 1, size - 1
    elif corners:
        to.step = (length - 1) / (size - 1)
    elif not divides:
        to.step = 1 / scale if scale else length / size
    elif rule.symmetric:
        # Measured from the middle, a coordinate that lies on a pixel comes out exact.
        to.offset, to.shift = (1 - size) / 2, (length - size) / 2
    to.shrinkage = (1 / scale if scale else length / size) if divides else to.step


cdef inline double coordinate(const AxisMap* axis, idx output) noexcept nogil:
    return (output + axis.offset) * axis.step / axis.divisor - axis.offset + axis.shift


cdef inline bint is_unchanged(const AxisMap* axis) noexcept nogil:
    return axis.length == axis.size and (axis.step == axis.divisor or axis.length == 1)


cdef inline outlined fill_sources(Sources to, const AxisMap* shared_axis, idx first,
                                  idx count) noexcept nogil:
    """Writes the sources of the outputs from `first` on to the start of `to`."""
    cdef AxisMap axis = shared_axis[0]
    cdef float offset = axis.offset, step = axis.step, divisor = axis.divisor, shift = axis.shift
    cdef float nudge = axis.nudge, zero = 0, rough
    cdef double place, last = axis.length - 1
    cdef idx i, index
    for i in range(count):
        if axis.nearest:
            # As in PyTorch, a float32 product decides which side of a whole number a coordinate falls on.
            rough = (<float>(first + i) + offset) * step / divisor - offset + shift
            rough = max(zero, rough) + nudge
            place = min(last, <double>rough)
            index = <idx>place
            to.before[i] = to.after[i] = index + (axis.rounds_up and index < place)
        elif is_unchanged(&axis):
            # A neighbour's NaN must not come in with a weight of 0. Halves also keep an infinity, but
            # they would change the bits that are promised with align_corners.
            to.before[i], to.after[i], to.fraction[i] = first + i, first + i, 0 if axis.corners else 0.5
        else:
            place = max(0.0, coordinate(&axis, first + i))
            index = <idx>min(last, place)
            to.before[i], to.after[i], to.fraction[i] = index, min(index + 1, axis.length - 1), place - index


cdef inline (idx, idx) sources_of(const AxisMap* axis, idx output) noexcept nogil:
    cdef idx before, after
    cdef real fraction
    fill_sources(Sources(&before, &after, &fraction), axis, output, 1)
    return before, after


cdef inline idx table_bytes(const AxisMap* axes) noexcept nogil:
    return (axes[0].size + axes[1].size) * (2 * sizeof(idx) + sizeof(real))


cdef inline Sources table_of(const Scratch* space, const AxisMap* axes, int axis, idx first) noexcept nogil:
    """Returns an axis's table in shared scratch, from the output `first` on."""
    cdef idx total = axes[0].size + axes[1].size, at = first + axis * axes[0].size
    cdef idx* indices = <idx*>space.shared
    cdef real* fractions = NULL if axes[axis].nearest else <real*>(indices + 2 * total) + at
    return Sources(indices + at, indices + total + at, fractions)


cdef inline void fill_tables(const Scratch* space, const AxisMap* axes, idx start, idx stop,
                             idx tasks) noexcept nogil:
    cdef idx first
    cdef int axis
    for axis in range(2):
        first = axes[axis].size * start // tasks
        fill_sources(table_of(space, axes, axis, first), &axes[axis], first,
                     axes[axis].size * stop // tasks - first)


cdef inline idx table_tasks(const AxisMap* axes) noexcept nogil:
    return ceil_div(axes[0].size + axes[1].size, 512)


cdef struct SourceListing:
    Scratch space
    AxisMap axis
    Sources to


cdef inline outlined list_worker(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const SourceListing* job = <SourceListing*>context
    fill_sources(job.to, &job.axis, 0, job.axis.size)


cdef inline outlined bind_sources(const Call* call, Job* job) noexcept nogil:
    cdef SourceListing* listing = <SourceListing*>job.arguments
    cdef SourcesCall arguments = read_sources_call(call)
    resolve_axis(&listing.axis, &arguments.axis)
    listing.to = Sources(<idx*>arguments.before.data, <idx*>arguments.after.data,
                         <real*>arguments.fractions.data)
    add_phase(job, list_worker, 1, 1)
