# The gradient of the maximum over 2x2 windows that just cover an image.
#
# Each source is written once, so nothing has to be zero first. As in gradient.pxd, the first of equal
# maxima takes the whole gradient, and only the float32 and float64 builds are called.

from fastnorm._native.common.image cimport Image, address, image_of, size_of
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, add_phase, outlined
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, idx, vdoubled, vec, vevens, vget, vless, vmax, vpartners, vput, vzero)
from fastnorm.executor.signatures.pools cimport PoolGradientCall, read_pool_gradient_call

cdef struct MaxGradient2x2:
    Scratch space
    Image x, grad, dx


cdef inline vec row_share(vec row, vec largest, vec grad) noexcept nogil:
    """Lanes are pixels. An odd one gets the gradient only if its partner has lost."""
    return vless(row, largest, vzero(), vless(vpartners(row), largest, grad, vevens(grad)))


cdef inline outlined planes_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef MaxGradient2x2 job = (<MaxGradient2x2*>context)[0]
    cdef idx task, n, channel, y, at, count
    cdef const elem* x
    cdef elem* dx
    cdef vec top, bottom, best_above, largest, grad
    for task in range(start, stop):
        n, channel = task // job.x.channels, task % job.x.channels
        for y in range(job.grad.height):
            for at from 0 <= at < job.x.width by LANES:
                count = min(job.x.width - at, LANES)
                x, dx = address(&job.x, n, channel, 2 * y, at), address(&job.dx, n, channel, 2 * y, at)
                top, bottom = vget(x, count), vget(x + job.x.row_step, count)
                grad = vdoubled(vget(address(&job.grad, n, channel, y, at >> 1), count >> 1))
                best_above = vmax(top, vpartners(top))
                largest = vmax(best_above, vmax(bottom, vpartners(bottom)))
                vput(dx, row_share(top, largest, grad), count)
                grad = vless(best_above, largest, grad, vzero())
                vput(dx + job.dx.row_step, row_share(bottom, largest, grad), count)


cdef inline outlined rows_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef MaxGradient2x2 job = (<MaxGradient2x2*>context)[0]
    cdef idx task, n, y, x, first, count, i
    cdef vec values[4]
    cdef vec largest, grad
    for task in range(start, stop):
        n, y = task // job.grad.height, task % job.grad.height
        for x in range(job.grad.width):
            for first from 0 <= first < job.x.channels by LANES:
                count = job.x.channels - first
                for i in range(4):
                    values[i] = vget(address(&job.x, n, first, 2 * y + i // 2, 2 * x + i % 2), count)
                largest = vmax(vmax(values[0], values[1]), vmax(values[2], values[3]))
                grad = vget(address(&job.grad, n, first, y, x), count)
                for i in range(4):
                    vput(address(&job.dx, n, first, 2 * y + i // 2, 2 * x + i % 2),
                         vless(values[i], largest, vzero(), grad), count)
                    grad = vless(values[i], largest, grad, vzero())


cdef inline outlined bind_max_2x2_gradient(const Call* call, Job* job) noexcept nogil:
    cdef MaxGradient2x2* pool = <MaxGradient2x2*>job.arguments
    cdef PoolGradientCall arguments = read_pool_gradient_call(call)
    cdef bint planar = arguments.forward.planar
    if IS_HALF:
        return
    pool.x, pool.grad = image_of(arguments.forward.x, planar), image_of(arguments.forward.out, planar)
    pool.dx = image_of(arguments.dx, planar)
    cdef idx size = size_of(&pool.x)
    cdef idx tasks = pool.x.batch * (pool.x.channels if planar else pool.grad.height)
    set_light_work(job, call, 2.0 * size)
    if planar:
        add_phase(job, planes_worker, tasks, GRAIN // (size // tasks))
    else:
        add_phase(job, rows_worker, tasks, GRAIN // (size // tasks))
