# What the kernels of max and average pooling share.

from libc.math cimport INFINITY

from fastnorm._native.common.image cimport Image, image_of
from fastnorm._native.common.window cimport Window
from fastnorm._native.pool.windows cimport fill_counts, trimmed_window
from fastnorm._native.runtime.job cimport GRAIN, Job, Scratch, Worker, add_phase, outlined
from fastnorm._native.simd.bits cimport vany, vis_unequal
from fastnorm._native.simd.vector cimport (
    elem, idx, real, vadd_to_sum, vat_least, vec, vfinish_sum, vget, vmax, vsplat, vstart_sum, vzero,
    wide_sum)
from fastnorm.executor.signatures.pools cimport PoolAxis, PoolCall

cdef enum:
    # A sum of more terms would lose digits, and is taken in float64.
    LONGEST_SUM = 64

cdef struct Pooling:
    Scratch space
    Image x, out
    PoolAxis axes[2]
    Window vertical, horizontal
    bint averages, counts_padding
    # An average's divisor is the product of these, for its row and its column.
    real* row_counts
    real* column_counts
    idx block_columns, blocks, band_rows, bands, pitch
    idx run_pixels, runs  # see channels_last.pxd
    idx strip_columns, strip_vectors, band_planes, ahead  # see planar_small.pxd
    idx interior_start, interior_stop  # see planar_direct.pxd


cdef inline vec identity(bint averages) noexcept nogil:
    return vzero() if averages else vsplat(-INFINITY)


cdef inline vec combine(vec a, vec b, bint averages) noexcept nogil:
    return a + b if averages else vmax(a, b)


cdef inline vec combine_fast(vec a, vec b, bint averages, bint ignores_nan) noexcept nogil:
    """A maximum that may drop a NaN is a third of the work. Its caller finds one by summing the values."""
    return vat_least(a, b) if ignores_nan else combine(a, b, averages)


cdef inline bint has_nan(vec sums) noexcept nogil:
    return vany(vis_unequal(sums, sums))


cdef inline vec reduce_vectors(const elem* x, idx vectors, idx step, idx count, bint averages) noexcept nogil:
    cdef vec total = vget(x, count), sum
    cdef idx i
    if averages and vectors > LONGEST_SUM:
        long_sum(&sum, x, vectors, step, count)
        return sum
    for i in range(1, vectors):
        total = combine(total, vget(x + i * step, count), averages)
    return total


cdef inline outlined long_sum(vec* sum, const elem* x, idx vectors, idx step, idx count) noexcept nogil:
    cdef wide_sum total = vstart_sum(vget(x, count))
    cdef idx i
    for i in range(1, vectors):
        total = vadd_to_sum(total, vget(x + i * step, count))
    sum[0] = vfinish_sum(total)


cdef inline outlined counts_worker(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef Pooling* job = <Pooling*>context
    job.row_counts = <real*>job.space.shared
    job.column_counts = job.row_counts + job.out.height
    fill_counts(job.row_counts, &job.axes[0], job.counts_padding)
    fill_counts(job.column_counts, &job.axes[1], job.counts_padding)


cdef inline outlined start_pooling(const PoolCall* call, Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    pool.x, pool.out = image_of(call.x, call.planar), image_of(call.out, call.planar)
    pool.axes[0], pool.axes[1] = call.rows, call.columns
    pool.vertical, pool.horizontal = trimmed_window(&call.rows), trimmed_window(&call.columns)
    pool.averages, pool.counts_padding = call.averages, call.counts_padding
    if pool.averages:
        job.shared_bytes = (pool.out.height + pool.out.width) * sizeof(real)
        add_phase(job, counts_worker, 1, 1)


cdef inline void add_pool_phase(Job* job, Worker worker, idx tasks) noexcept nogil:
    add_phase(job, worker, tasks, <idx>(GRAIN * tasks / job.work))
