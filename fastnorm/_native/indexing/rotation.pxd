# Rotary embedding: pairs of each row's first features are turned, each by an angle of its own.

from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vdoubled, vec, vevens, vload_some, vpartners, vput, vsplat)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)

cdef struct Rotation:
    Scratch space
    const View* views
    int inner  # of axes 1 and 2, the one along which the result's rows are nearer
    bint interleaved
    real scale


cdef inline void turn_halves(real* out, const real* x, const real* cos, const real* sin,
                             idx pairs, idx later, vec scale) noexcept nogil:
    """The angles of the second half come so much `later`."""
    cdef vec a, b, c, s
    cdef idx at, left
    for at from 0 <= at < pairs by LANES:
        left = pairs - at
        a, b = vload_some(x + at, left), vload_some(x + pairs + at, left)
        c, s = vload_some(cos + at, left), vload_some(sin + at, left)
        vput(<elem*>(out + at), (a * c - b * s) * scale, left)
        c, s = vload_some(cos + later + at, left), vload_some(sin + later + at, left)
        vput(<elem*>(out + pairs + at), (b * c + a * s) * scale, left)


cdef inline void turn_neighbours(real* out, const real* x, const real* cos, const real* sin,
                                 idx pairs) noexcept nogil:
    cdef vec both, c, s, signs = vsplat(1) - vevens(vsplat(2))
    cdef idx at, left
    for at from 0 <= at < pairs by LANES // 2:
        left = pairs - at
        both = vload_some(x + 2 * at, 2 * left)
        c, s = vdoubled(vload_some(cos + at, left)), vdoubled(vload_some(sin + at, left))
        vput(<elem*>(out + 2 * at), both * c + vpartners(both) * (s * signs), 2 * left)


cdef inline void turn_line(const Rotation* job, idx line, idx start, idx stop) noexcept nogil:
    """Some of the rows along the inner axis."""
    cdef const View* views = job.views
    cdef int number, inner = job.inner, outer = 3 - job.inner
    cdef idx row, at, pairs = views[2].shape[3], size = views.shape[3], lines = views.shape[outer]
    cdef idx later = size // 2 if pairs == size else 0
    cdef real* firsts[4]
    cdef idx steps[4]
    cdef real* out
    cdef const real* x
    pairs -= later
    for number in range(4):
        steps[number] = views[number].steps[inner]
        firsts[number] = (<real*>views[number].data + line // lines * views[number].steps[0]
                          + line % lines * views[number].steps[outer])
    for row in range(start, stop):
        out, x = firsts[0] + row * steps[0], firsts[1] + row * steps[1]
        if job.interleaved:
            turn_neighbours(out, x, firsts[2] + row * steps[2], firsts[3] + row * steps[3], pairs)
        else:
            turn_halves(out, x, firsts[2] + row * steps[2], firsts[3] + row * steps[3], pairs, later,
                        vsplat(job.scale))
        for at from 2 * pairs <= at < size by LANES:
            vput(<elem*>(out + at), vload_some(x + at, size - at), size - at)


cdef inline outlined rotate_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Rotation* job = <Rotation*>arguments
    cdef idx line, length = job.views.shape[job.inner]
    for line in range(start // length, (stop - 1) // length + 1):
        turn_line(job, line, max(start - line * length, 0), min(stop - line * length, length))


cdef inline outlined bind_rotate(const Call* call, Job* base) noexcept nogil:
    """Views, of four axes with dense rows: the result; x; the cosines; the sines. Numbers: whether a pair
    is two neighbours, or else one feature from each half of those that are turned.

    Halves may have an angle for each feature, not each pair. They are then multiplied by the one real.
    """
    cdef Rotation* job = <Rotation*>base.arguments
    cdef const View* out = call.views
    job.views, job.interleaved, job.scale = call.views, call.numbers[0], call.reals[0]
    job.inner = 1 if out.shape[2] == 1 or (out.shape[1] > 1 and out.steps[1] < out.steps[2]) else 2
    set_work(base, call, elements_of(out))
    add_phase(base, rotate_worker, out.shape[0] * out.shape[1] * out.shape[2], max(GRAIN // out.shape[3], 1))
