# Rotary embedding: pairs of each row's first features are rotated, each by an angle of its own.

from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vdoubled, vec, vevens, vload_some, vpartners, vput, vsplat)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm.executor.signatures.indexing cimport RotaryCall, read_rotary_call

cdef struct RotaryJob:
    Scratch space
    const View* views[4]  # the result, x, the cosines and the sines
    int inner  # of axes 1 and 2, the one along which the result's rows are nearer
    bint interleaved
    real scale


cdef inline void rotate_halves(real* out, const real* x, const real* cos, const real* sin,
                               idx pairs, idx offset, vec scale) noexcept nogil:
    """The angles of the second half start at `offset`."""
    cdef vec a, b, c, s
    cdef idx at, left
    for at from 0 <= at < pairs by LANES:
        left = pairs - at
        a, b = vload_some(x + at, left), vload_some(x + pairs + at, left)
        c, s = vload_some(cos + at, left), vload_some(sin + at, left)
        vput(<elem*>(out + at), (a * c - b * s) * scale, left)
        c, s = vload_some(cos + offset + at, left), vload_some(sin + offset + at, left)
        vput(<elem*>(out + pairs + at), (b * c + a * s) * scale, left)


cdef inline void rotate_interleaved(real* out, const real* x, const real* cos, const real* sin,
                                    idx pairs) noexcept nogil:
    cdef vec both, c, s, signs = vsplat(1) - vevens(vsplat(2))
    cdef idx at, left
    for at from 0 <= at < pairs by LANES // 2:
        left = pairs - at
        both = vload_some(x + 2 * at, 2 * left)
        c, s = vdoubled(vload_some(cos + at, left)), vdoubled(vload_some(sin + at, left))
        vput(<elem*>(out + 2 * at), both * c + vpartners(both) * (s * signs), 2 * left)


cdef inline void rotate_line(const RotaryJob* job, idx line, idx start, idx stop) noexcept nogil:
    """Rotates some of the rows along the inner axis."""
    cdef const View** views = <const View**>job.views
    cdef int number, inner = job.inner, outer = 3 - job.inner
    cdef idx row, at, pairs = views[2].shape[3], size = views[0].shape[3], lines = views[0].shape[outer]
    cdef idx offset = size // 2 if pairs == size else 0
    cdef real* firsts[4]
    cdef idx steps[4]
    cdef real* out
    cdef const real* x
    pairs -= offset
    for number in range(4):
        steps[number] = views[number].steps[inner]
        firsts[number] = (<real*>views[number].data + line // lines * views[number].steps[0]
                          + line % lines * views[number].steps[outer])
    for row in range(start, stop):
        out, x = firsts[0] + row * steps[0], firsts[1] + row * steps[1]
        if job.interleaved:
            rotate_interleaved(out, x, firsts[2] + row * steps[2], firsts[3] + row * steps[3], pairs)
        else:
            rotate_halves(out, x, firsts[2] + row * steps[2], firsts[3] + row * steps[3], pairs, offset,
                          vsplat(job.scale))
        for at from 2 * pairs <= at < size by LANES:
            vput(<elem*>(out + at), vload_some(x + at, size - at), size - at)


cdef inline outlined rotate_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const RotaryJob* job = <RotaryJob*>arguments
    cdef idx line, length = job.views[0].shape[job.inner]
    for line in range(start // length, (stop - 1) // length + 1):
        rotate_line(job, line, max(start - line * length, 0), min(stop - line * length, length))


cdef inline outlined bind_rotate(const Call* call, Job* base) noexcept nogil:
    cdef RotaryJob* job = <RotaryJob*>base.arguments
    cdef RotaryCall given = read_rotary_call(call)
    cdef const View* out = given.out
    job.views[0], job.views[1], job.views[2], job.views[3] = out, given.x, given.cos, given.sin
    job.interleaved, job.scale = given.interleaved, given.scale
    job.inner = 1 if out.shape[2] == 1 or (out.shape[1] > 1 and out.steps[1] < out.steps[2]) else 2
    set_work(base, call, elements_of(out))
    add_phase(base, rotate_worker, out.shape[0] * out.shape[1] * out.shape[2], max(GRAIN // out.shape[3], 1))
