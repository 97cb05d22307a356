# Samples of images at places that the data gives. Pixels are dense rows of channels, here and in results.

from libc.math cimport fabs, floor, fmod, rint

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vload_some, vput, vsplat, vzero
from fastnorm._native.system.job cimport GRAIN, Call, Job, Scratch, View, add_phase, outlined, set_work

# By the pixels that they read along an axis.
cdef enum Mode:
    NEAREST = 1
    LINEAR = 2
    CUBIC = 4

cdef enum Padding:
    ZEROS, BORDER, REFLECTION

cdef enum:
    MOST_RANK = 4
    MOST_TAPS = 256

# A coordinate c lies at (c + shift) * scale - margin, in pixels.
cdef struct Axis:
    idx length, step
    real shift, scale, margin

cdef struct Sampling:
    Scratch space
    const View* views
    Axis axes[MOST_RANK]
    Mode mode
    Padding padding
    bint aligned

cdef struct Tap:
    idx offset
    real weight


cdef inline real near_image(const Sampling* job, real place, idx length) noexcept nogil:
    """A place with the same sample, which is small enough for an integer. NaN lies before the image."""
    if job.padding == REFLECTION and fabs(place) <= 1e38:
        return fmod(place, max(2 * (length - job.aligned), 1))
    return length + 2 if place > 0 else -3


cdef inline idx padded(const Sampling* job, idx at, idx length) noexcept nogil:
    """The pixel that stands for one outside, or -1 for a zero."""
    if job.padding != REFLECTION:
        return clamp(at, 0, length - 1) if job.padding == BORDER else -1
    cdef idx period = max(2 * (length - job.aligned), 1)
    at = (at % period + period) % period
    return at if at < length else period - at - (not job.aligned)


cdef inline bint find_taps(Tap* taps, const Sampling* job, const Axis* axis, real coordinate,
                           Mode mode) noexcept nogil:
    """Returns whether none is a zero of the padding. Such a one gets the offset -1."""
    cdef real place = (coordinate + axis.shift) * axis.scale - axis.margin, one = 1
    if not -3 <= place <= axis.length + 2:
        place = near_image(job, place, axis.length)
    cdef idx at, number, first = <idx>(rint(place) if mode == NEAREST else floor(place))
    cdef real share = place - first, rest = one - share
    cdef bint is_whole = True
    if mode == CUBIC:
        taps[0].weight, taps[3].weight = <real>-0.75 * share * rest * rest, <real>-0.75 * rest * share * share
        taps[1].weight = (<real>1.25 * share - <real>2.25) * share * share + one
        taps[2].weight = (<real>1.25 * rest - <real>2.25) * rest * rest + one
    else:
        taps[0].weight, taps[1].weight = rest if mode == LINEAR else one, share
    for number in range(<idx>mode):
        at = first + number - (mode == CUBIC)
        if <size_t>at >= <size_t>axis.length:
            at = padded(job, at, axis.length)
            is_whole &= at >= 0
        taps[number].offset = at
    return is_whole


cdef inline void mix(real* out, const real* image, idx channels, const Tap* taps, idx count) noexcept nogil:
    cdef idx at, number
    cdef vec total
    for at from 0 <= at < channels by LANES:
        total = vzero()
        for number in range(count):
            total += vload_some(image + taps[number].offset + at, channels - at) * vsplat(taps[number].weight)
        vput(<elem*>(out + at), total, channels - at)


cdef inline idx crossed(Tap* taps, const Tap* old, idx count, const Tap* along, idx step, Mode mode,
                        bint is_whole) noexcept nogil:
    """Each old tap with each along one more axis. Returns how many there are."""
    cdef idx at, number, made = 0
    for at in range(count):
        for number in range(<idx>mode):
            if is_whole or along[number].offset >= 0:
                taps[made] = Tap(old[at].offset + along[number].offset * step,
                                 old[at].weight * along[number].weight)
                made += 1
    return made


cdef inline void sample_points(const Sampling* job, idx start, idx stop, int rank, Mode mode) noexcept nogil:
    cdef View x = job.views[1], places = job.views[2]
    cdef idx task, count, image = start // places.shape[1], point = start % places.shape[1]
    cdef idx channels = x.shape[rank + 1], step = places.steps[2]
    cdef Tap along[MOST_RANK][4]
    cdef Tap taps[2][MOST_TAPS]
    cdef Tap origin = Tap(0, 1)
    cdef const real* coordinates
    cdef const real* pixels
    cdef real* out
    cdef bint is_whole
    cdef int axis
    for task in range(start, stop):
        coordinates = <const real*>places.data + image * places.steps[0] + point * places.steps[1]
        out, pixels = <real*>job.views.data + task * channels, <const real*>x.data + image * x.steps[0]
        is_whole = True
        for axis in range(rank):
            is_whole &= find_taps(along[axis], job, &job.axes[axis], coordinates[axis * step], mode)
        if is_whole and rank == 2:  # the compiler then knows every count
            crossed(taps[0], &origin, 1, along[0], job.axes[0].step, mode, True)
            count = crossed(taps[1], taps[0], mode, along[1], job.axes[1].step, mode, True)
            mix(out, pixels, channels, taps[1], count)
        else:
            taps[0][0], count = origin, 1
            for axis in range(rank):
                count = crossed(taps[1 - axis % 2], taps[axis % 2], count, along[axis], job.axes[axis].step,
                                mode, False)
            mix(out, pixels, channels, taps[rank % 2], count)
        point += 1
        if point == places.shape[1]:
            image, point = image + 1, 0


cdef inline outlined sample_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Sampling* job = <Sampling*>arguments
    cdef int rank = job.views[1].rank - 2
    if rank == 2 and job.mode == LINEAR:
        sample_points(job, start, stop, 2, LINEAR)
    elif rank == 2 and job.mode == CUBIC:
        sample_points(job, start, stop, 2, CUBIC)
    else:
        sample_points(job, start, stop, rank, job.mode)


cdef inline outlined bind_sample(const Call* call, Job* base) noexcept nogil:
    """Views: the dense result; the images; coordinates by image, point and axis. Numbers: the Mode; the
    Padding; whether -1 and 1 are the centres of the outer pixels; whether coordinates count pixels instead.
    """
    cdef Sampling* job = <Sampling*>base.arguments
    cdef const View* x = call.views + 1
    cdef idx length, taps = 1, points = call.views[2].shape[0] * call.views[2].shape[1]
    cdef int axis
    job.views, job.mode, job.padding = call.views, <Mode>call.numbers[0], <Padding>call.numbers[1]
    job.aligned = call.numbers[2]
    for axis in range(x.rank - 2):
        length, taps = x.shape[axis + 1], taps * <idx>job.mode
        job.axes[axis] = Axis(length, x.steps[axis + 1], 1, 0.5 * (length - job.aligned),
                              0.5 * (1 - job.aligned))
        if call.numbers[3]:
            job.axes[axis].shift, job.axes[axis].scale, job.axes[axis].margin = 0, 1, 0
    cdef idx cost = taps * (16 + x.shape[x.rank - 1]) // 2
    set_work(base, call, <double>points * cost)
    add_phase(base, sample_worker, points, max(GRAIN // cost, 1))
