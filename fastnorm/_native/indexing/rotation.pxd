# Rotary embedding: pairs of each row's first features are rotated, each by an angle of its own.

from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vdoubled, vec, vevens, vload_some, vpartners, vput, vsplat)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm.executor.signatures.indexing cimport RotaryCall, read_rotary_call

cdef enum:
    RESULT, INPUT, COSINES, SINES, ARRAYS

cdef struct RotaryJob:
    Scratch space
    const View* views[ARRAYS]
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
    cdef idx row, at, pairs = views[COSINES].shape[3], size = views[RESULT].shape[3]
    cdef idx lines = views[RESULT].shape[outer]
    cdef idx offset = size // 2 if pairs == size else 0
    cdef real* firsts[ARRAYS]
    cdef idx steps[ARRAYS]
    cdef real* out
    cdef const real* x
    cdef const real* cos
    cdef const real* sin
    pairs -= offset
    for number in range(ARRAYS):
        steps[number] = views[number].steps[inner]
        firsts[number] = (<real*>views[number].data + line // lines * views[number].steps[0]
                          + line % lines * views[number].steps[outer])
    for row in range(start, stop):
        out, x = firsts[RESULT] + row * steps[RESULT], firsts[INPUT] + row * steps[INPUT]
        cos, sin = firsts[COSINES] + row * steps[COSINES], firsts[SINES] + row * steps[SINES]
        if job.interleaved:
            rotate_interleaved(out, x, cos, sin, pairs)
        else:
            rotate_halves(out, x, cos, sin, pairs, offset, vsplat(job.scale))
        for at from 2 * pairs <= at < size by LANES:
            vput(<elem*>(out + at), vload_some(x + at, size - at), size - at)


cdef inline outlined rotate_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const RotaryJob* job = <RotaryJob*>arguments
    cdef idx line, length = job.views[RESULT].shape[job.inner]
    for line in range(start // length, (stop - 1) // length + 1):
        rotate_line(job, line, max(start - line * length, 0), min(stop - line * length, length))


cdef inline outlined bind_rotate(const Call* call, Job* base) noexcept nogil:
    cdef RotaryJob* job = <RotaryJob*>base.arguments
    cdef RotaryCall given = read_rotary_call(call)
    cdef const View* out = given.out
    job.views[RESULT], job.views[INPUT] = out, given.x
    job.views[COSINES], job.views[SINES] = given.cos, given.sin
    job.interleaved, job.scale = given.interleaved, given.scale
    job.inner = 1 if out.shape[2] == 1 or (out.shape[1] > 1 and out.steps[1] < out.steps[2]) else 2
    set_work(base, call, elements_of(out))
    add_phase(base, rotate_worker, out.shape[0] * out.shape[1] * out.shape[2], max(GRAIN // out.shape[3], 1))
