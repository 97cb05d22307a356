# Pooling of planar images by windows of 2x2 that neither overlap nor reach the padding.

from fastnorm._native.common.counting cimport ceil_div, even_share
from fastnorm._native.common.image cimport address
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.pool.common cimport Pooling, add_pool_phase, combine
from fastnorm._native.pool.windows cimport Sweep
from fastnorm._native.simd.vector cimport LANES, elem, idx, prefetch, vec, vget, vput, vsplat, vunzip
from fastnorm._native.runtime.job cimport Job, outlined

cdef enum:
    # Two short rows at a time are no stream that the processor would follow.
    AHEAD = 1024


cdef inline bint halves(const Sweep* axis) noexcept nogil:
    return axis.size == axis.stride == 2 and axis.padding == 0 and 2 * axis.outputs <= axis.length


cdef inline bint suits_quads(const Pooling* job) noexcept nogil:
    return halves(&job.axes[0]) and halves(&job.axes[1]) and job.out.width >= LANES


cdef inline void pool_quads(elem* out, const elem* above, const elem* below, bint averages) noexcept nogil:
    prefetch(above + AHEAD)
    prefetch(below + AHEAD)
    cdef vec left = combine(vget(above, LANES), vget(below, LANES), averages)
    cdef vec right = combine(vget(above + LANES, LANES), vget(below + LANES, LANES), averages)
    cdef vec total = combine(vunzip(left, right, 0), vunzip(left, right, 1), averages)
    vput(out, total * vsplat(0.25) if averages else total, LANES)


cdef inline void pool_bands(const Pooling* shared, idx start, idx stop, bint averages) noexcept nogil:
    """The last vector of a row overlaps the one before."""
    cdef Pooling job = shared[0]
    cdef idx last = job.out.width - LANES, step = job.x.row_step, task, plane, top, _y, x
    cdef const elem* row
    cdef elem* out
    for task in range(start, stop):
        plane, top = task // job.bands, task % job.bands * job.band_rows
        row = address(&job.x, plane // job.x.channels, plane % job.x.channels, 2 * top, 0)
        out = address(&job.out, plane // job.x.channels, plane % job.x.channels, top, 0)
        for _y in range(min(job.band_rows, job.out.height - top)):
            for x from 0 <= x < last by LANES:
                pool_quads(out + x, row + 2 * x, row + step + 2 * x, averages)
            pool_quads(out + last, row + 2 * last, row + step + 2 * last, averages)
            row, out = row + 2 * step, out + job.out.row_step


cdef inline outlined quads_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    if (<Pooling*>context).averages:
        pool_bands(<Pooling*>context, start, stop, True)
    else:
        pool_bands(<Pooling*>context, start, stop, False)


cdef inline void bind_quads(Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    cdef idx planes = pool.x.batch * pool.x.channels
    pool.band_rows = even_share(pool.out.height, ceil_div(pool.out.height, cuts_for(planes, job.team)))
    pool.bands = ceil_div(pool.out.height, pool.band_rows)
    add_pool_phase(job, quads_worker, planes * pool.bands)
