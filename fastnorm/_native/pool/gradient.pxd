# The gradient of pooling, which adds each output's gradient back onto its sources.
#
# A task has one plane, or one vector of channels, to itself. The sums start at zero, and are in the
# compute type, so only the float32 and float64 builds are called.

from libc.math cimport INFINITY

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.image cimport Image, address, image_of, size_of
from fastnorm._native.common.window cimport origin, taps_inside
from fastnorm._native.pool.common cimport Pooling, start_pooling
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, get, idx, put, vec, vfirst, vget, vless, vmax, vput, vsplat, vzero)
from fastnorm._native.runtime.job cimport Call, Job, add_phase, outlined, set_work

cdef struct Channels:
    idx n, first, count


cdef inline idx channel_tasks(const Image* image) noexcept nogil:
    return image.batch * ceil_div(image.channels, 1 if image.planar else LANES)


cdef inline Channels channels_at(const Image* image, idx task) noexcept nogil:
    cdef idx width = 1 if image.planar else LANES, per_image = ceil_div(image.channels, width)
    cdef idx first = task % per_image * width
    return Channels(task // per_image, first, min(width, image.channels - first))


cdef inline vec read_at(const Image* image, Channels at, idx y, idx x, bint planar) noexcept nogil:
    cdef const elem* place = address(image, at.n, at.first, y, x)
    return vsplat(get(place)) if planar else vget(place, at.count)


cdef inline void add_at(const Image* image, Channels at, idx y, idx x, vec term, bint planar) noexcept nogil:
    cdef elem* place = address(image, at.n, at.first, y, x)
    if planar:
        put(place, get(place) + vfirst(term))
    else:
        vput(place, vget(place, at.count) + term, at.count)


cdef struct Unpooling:
    Pooling forward  # `out` holds the gradient of the result
    Image dx


cdef inline void unpool(const Unpooling* job, Channels at, bint planar) noexcept nogil:
    cdef const Pooling* pool = &job.forward
    cdef idx y, x, top, bottom, left, right, i, j, row, column
    cdef vec grad, largest, value
    for y in range(pool.out.height):
        top, bottom = taps_inside(&pool.down, y, job.dx.height)
        row = origin(&pool.down, y)
        for x in range(pool.out.width):
            left, right = taps_inside(&pool.across, x, job.dx.width)
            column = origin(&pool.across, x)
            grad, largest = read_at(&pool.out, at, y, x, planar), vsplat(-INFINITY)
            if pool.averages:
                grad = grad / vsplat(pool.row_counts[y] * pool.column_counts[x])
            else:
                for i in range(row + top, row + bottom):
                    for j in range(column + left, column + right):
                        largest = vmax(largest, read_at(&pool.x, at, i, j, planar))
            for i in range(row + top, row + bottom):
                for j in range(column + left, column + right):
                    if pool.averages:
                        add_at(&job.dx, at, i, j, grad, planar)
                    else:
                        # The first of equal maxima takes the whole gradient.
                        value = read_at(&pool.x, at, i, j, planar)
                        add_at(&job.dx, at, i, j, vless(value, largest, vzero(), grad), planar)
                        grad = vless(value, largest, grad, vzero())


cdef inline outlined unpool_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Unpooling job = (<Unpooling*>context)[0]
    cdef idx task
    for task in range(start, stop):
        if job.dx.planar:
            unpool(&job, channels_at(&job.dx, task), True)
        else:
            unpool(&job, channels_at(&job.dx, task), False)


cdef inline outlined bind_pool_backward(const Call* call, Job* job) noexcept nogil:
    """As bind_pool, with the gradient as the result, and dx as a third view."""
    cdef Unpooling* unpooling = <Unpooling*>job.arguments
    if IS_HALF:
        return
    start_pooling(call, job)
    unpooling.dx = image_of(&call.views[2], unpooling.forward.x.planar)
    set_work(job, call, 8.0 * size_of(&unpooling.dx))
    add_phase(job, unpool_worker, channel_tasks(&unpooling.dx), 1)
