# Softmax over dense rows.

from fastnorm._native.common.activation cimport exp_negative
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, get, idx, vec, vget, vkeep, vlargest, vless, vmax, vput, vsplat, vsum, vzero)
from fastnorm._native.system.job cimport GRAIN, Call, Job, Scratch, add_phase, outlined

cdef struct Softmax:
    Scratch space
    const elem* x
    elem* out
    idx length


cdef inline void softmax_row(const elem* x, elem* out, idx length) noexcept nogil:
    cdef vec largest = vsplat(get(x)), total = vzero(), value
    cdef double sum = 0
    cdef idx at
    for at from 0 <= at < length by LANES:
        # Lanes past the end count as the maximum so far.
        value = vless(vzero(), vkeep(vsplat(1), length - at), vget(x + at, length - at), largest)
        largest = vmax(largest, value)
    largest = vsplat(vlargest(largest))
    for at from 0 <= at < length by LANES:
        value = exp_negative(vget(x + at, length - at) - largest)
        total = total + vkeep(value, length - at)
        if not IS_HALF:
            vput(out + at, value, length - at)
        if (at + LANES) % (16 * LANES) == 0:
            sum, total = sum + vsum(total), vzero()
    total = vsplat(1 / (sum + vsum(total)))
    for at from 0 <= at < length by LANES:
        value = exp_negative(vget(x + at, length - at) - largest) if IS_HALF else vget(out + at, length - at)
        vput(out + at, value * total, length - at)


cdef inline outlined softmax_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Softmax job = (<Softmax*>context)[0]
    cdef idx row
    for row in range(start, stop):
        softmax_row(job.x + row * job.length, job.out + row * job.length, job.length)


cdef inline outlined bind_softmax(const Call* call, Job* job) noexcept nogil:
    """The views are x and the result; the numbers how many rows there are, and their length."""
    cdef Softmax* softmax = <Softmax*>job.arguments
    softmax.x, softmax.out = <elem*>call.views[0].data, <elem*>call.views[1].data
    softmax.length = call.numbers[1]
    set_light_work(job, call, 3.0 * call.numbers[0] * softmax.length)
    add_phase(job, softmax_worker, call.numbers[0], GRAIN // softmax.length)
