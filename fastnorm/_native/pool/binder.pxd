# The binder of max and average pooling, which picks a kernel by layout and window.

from fastnorm._native.common.image cimport size_of
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.pool.channels_last cimport bind_pixels
from fastnorm._native.pool.common cimport Pooling, start_pooling
from fastnorm._native.pool.planar cimport bind_planes
from fastnorm._native.pool.planar_direct cimport bind_direct, suits_direct
from fastnorm._native.pool.planar_small cimport bind_strips, suits_strips
from fastnorm._native.runtime.job cimport Call, Job, outlined
from fastnorm._native.simd.vector cimport idx
from fastnorm.executor.signatures.pools cimport PoolCall, read_pool_call


cdef inline outlined bind_pool(const Call* call, Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    cdef PoolCall arguments = read_pool_call(call)
    start_pooling(&arguments, job)
    cdef idx taps = min(pool.vertical.size, pool.x.height) * min(pool.horizontal.size, pool.x.width)
    set_light_work(job, call, <double>size_of(&pool.out) * (1 + taps / 2.0))
    if not pool.x.planar:
        bind_pixels(job)
    elif suits_direct(pool):
        bind_direct(job)
    elif suits_strips(pool):
        bind_strips(job)
    else:
        bind_planes(job)
