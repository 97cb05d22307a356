# The gradient of pooling, which adds each output's gradient back onto its sources.
#
# A task has one plane, or one block of channels, to itself. The first of equal maxima takes the whole
# gradient, as the first tap does in a window with a NaN. The sums are in the compute type.

from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX
from libc.string cimport memset

from fastnorm._native.common.counting cimport clamp, count_below, round_up
from fastnorm._native.common.image cimport Image, address, image_of, size_of
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.window cimport covered, origin, reach
from fastnorm._native.pool.channels_last cimport cut_channels
from fastnorm._native.pool.common cimport Pooling, add_pool_phase, start_pooling
from fastnorm._native.runtime.job cimport Call, Job, outlined, scratch_of, set_work
from fastnorm._native.simd.bits cimport vand, vint, vint_is_less, vis_equal, vis_less, vor, vselect
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, idx, lane, real, vec, vget, vget_spaced, vless, vload, vload_some, vload_strided,
    vmax, vput, vsplat, vstore, vzero)
from fastnorm.executor.signatures.pools cimport PoolGradientCall, read_pool_gradient_call

cdef struct PoolGradient:
    Pooling forward  # `out` holds the gradient of the result
    Image dx

# A row of a plane's outputs. `x` and `dx` point to the first of the rows that its windows cover.
cdef struct GradientRow:
    const elem* x
    const elem* grad
    elem* dx
    idx rows


cdef inline void add_vector(elem* to, vec term, idx count) noexcept nogil:
    vput(to, vget(to, count) + term, count)


cdef inline void scatter_pixel(const PoolGradient* job, idx n, idx y, idx x, idx first, idx stop,
                               bint averages) noexcept nogil:
    """The lanes run along the channels from `first` to `stop`."""
    cdef const Pooling* pool = &job.forward
    cdef idx top, rows, left, columns, i, j, at
    top, rows = covered(&pool.vertical, y, job.dx.height)
    left, columns = covered(&pool.horizontal, x, job.dx.width)
    cdef const elem* source = address(&pool.x, n, 0, top, left)
    cdef const elem* grads = address(&pool.out, n, 0, y, x)
    cdef elem* dx = address(&job.dx, n, 0, top, left)
    cdef vec grad, largest, value, share
    for at from first <= at < stop by LANES:
        grad, largest = vget(grads + at, stop - at), vsplat(-INFINITY)
        if averages:
            grad = grad / vsplat(pool.row_counts[y] * pool.column_counts[x])
        for i in range(0 if averages else rows):
            for j in range(columns):
                largest = vmax(largest, vget(source + i * pool.x.row_step + j * pool.x.pixel_step + at,
                                             stop - at))
        for i in range(rows):
            for j in range(columns):
                share = grad
                if not averages:
                    value = vget(source + i * pool.x.row_step + j * pool.x.pixel_step + at, stop - at)
                    share, grad = vless(value, largest, vzero(), grad), vless(value, largest, grad, vzero())
                add_vector(dx + i * job.dx.row_step + j * job.dx.pixel_step + at, share, stop - at)


cdef inline outlined channel_blocks_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """Rows are cleared just before the first window that covers them."""
    cdef PoolGradient job = (<PoolGradient*>context)[0]
    cdef const Pooling* pool = &job.forward
    cdef idx task, n, first, end, cleared, needed, y, x
    for task in range(start, stop):
        n, first, cleared = task // pool.blocks, task % pool.blocks * pool.block_columns, 0
        end = min(first + pool.block_columns, job.dx.channels)
        for y in range(pool.out.height):
            needed = min(origin(&pool.vertical, y) + pool.vertical.size, job.dx.height)
            while cleared < (needed if y + 1 < pool.out.height else job.dx.height):
                for x in range(job.dx.width if pool.blocks > 1 else 1):
                    memset(address(&job.dx, n, first, cleared, x), 0,
                           (end - first) * (1 if pool.blocks > 1 else job.dx.width) * sizeof(elem))
                cleared += 1
            for x in range(pool.out.width):
                if pool.averages:
                    scatter_pixel(&job, n, y, x, first, end, True)
                else:
                    scatter_pixel(&job, n, y, x, first, end, False)


cdef inline void scatter_averages(const PoolGradient* job, GradientRow row, real row_count,
                                  real* scratch) noexcept nogil:
    """The shares are spread along one row, which is then added to each row that the windows cover."""
    cdef const Pooling* pool = &job.forward
    cdef idx outputs = pool.out.width, width = job.dx.width, stride = pool.horizontal.stride
    cdef idx tap, shift, x, stop, y
    cdef real* shares = scratch
    cdef real* sums = scratch + pool.pitch
    cdef vec divisors
    for x from 0 <= x < outputs by LANES:
        divisors = vsplat(row_count) * vload_some(pool.column_counts + x, outputs - x)
        vstore(shares + x, vget(row.grad + x, outputs - x) / divisors)
    fill(sums, width, vzero())
    for tap in range(pool.horizontal.size):
        shift = tap - pool.horizontal.padding
        x, stop = count_below(0, shift, stride, outputs), count_below(width, shift, stride, outputs)
        while stride == 1 and x + LANES <= stop:
            vstore(sums + x + shift, vload(sums + x + shift) + vload(shares + x))
            x += LANES
        while x < stop:
            sums[x * stride + shift] += shares[x]
            x += 1
    for y in range(row.rows):
        for x from 0 <= x < width by LANES:
            add_vector(row.dx + y * job.dx.row_step + x, vload(sums + x), width - x)


cdef inline void find_column_maxima(const Pooling* pool, GradientRow row, real* maxima,
                                    real* places) noexcept nogil:
    """Stores each column's maximum, and its row as an integer. The padding has a row that never wins."""
    cdef idx span = reach(&pool.horizontal, pool.out.width), start = pool.horizontal.padding, x, y
    cdef idx width = clamp(span - start, 0, pool.x.width)
    cdef vec largest, place, value
    fill(maxima, start, vsplat(-INFINITY))
    fill(places, start, vint(INT32_MAX))
    for x from 0 <= x < width by LANES:
        largest, place = vget(row.x + x, width - x), vint(0)
        for y in range(1, row.rows):
            value = vget(row.x + y * pool.x.row_step + x, width - x)
            place, largest = vless(largest, value, vint(y), place), vmax(largest, value)
        vstore(maxima + start + x, largest)
        vstore(places + start + x, place)
    fill(maxima + start + width, span - start - width, vsplat(-INFINITY))
    fill(places + start + width, span - start - width, vint(INT32_MAX))


cdef inline vec taps_at(const real* columns, idx stride, idx count) noexcept nogil:
    return vload_strided(columns, stride) if stride <= 2 else vget_spaced(<const elem*>columns, stride, count)


cdef inline void scatter_maxima(const PoolGradient* job, GradientRow row, real* scratch) noexcept nogil:
    cdef const Pooling* pool = &job.forward
    cdef idx outputs = pool.out.width, stride = pool.horizontal.stride, step = job.dx.row_step
    cdef idx x, tap, i, first
    cdef real* places = scratch + pool.pitch
    cdef real maxima[LANES]
    cdef lane rows[LANES]
    cdef lane taps[LANES]
    cdef vec largest, best_row, best_tap, value, place, wins
    find_column_maxima(pool, row, scratch, places)
    for x from 0 <= x < outputs by LANES:
        largest, best_row, best_tap = vsplat(-INFINITY), vint(INT32_MAX), vint(0)
        for tap in range(pool.horizontal.size):
            value = taps_at(scratch + x * stride + tap, stride, outputs - x)
            place = taps_at(places + x * stride + tap, stride, outputs - x)
            wins = vor(vis_less(largest, value),
                       vand(vis_equal(largest, value), vint_is_less(place, best_row)))
            best_row, best_tap = vselect(wins, place, best_row), vselect(wins, vint(tap), best_tap)
            largest = vmax(largest, value)
        vstore(maxima, largest)
        vstore(<real*>rows, best_row)
        vstore(<real*>taps, best_tap)
        for i in range(min(LANES, outputs - x)):
            first = origin(&pool.horizontal, x + i)
            if maxima[i] != maxima[i]:
                (<real*>row.dx)[max(first, 0)] += (<const real*>row.grad)[x + i]
            elif rows[i] != INT32_MAX:
                (<real*>row.dx)[rows[i] * step + first + taps[i]] += (<const real*>row.grad)[x + i]


cdef inline outlined plane_gradients_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef PoolGradient job = (<PoolGradient*>context)[0]
    cdef const Pooling* pool = &job.forward
    cdef real* scratch = <real*>scratch_of(&pool.space, thread)
    cdef idx task, n, channel, y, top, rows
    cdef GradientRow row
    for task in range(start, stop):
        n, channel = task // job.dx.channels, task % job.dx.channels
        memset(address(&job.dx, n, channel, 0, 0), 0, job.dx.height * job.dx.width * sizeof(elem))
        for y in range(pool.out.height):
            top, rows = covered(&pool.vertical, y, job.dx.height)
            row = GradientRow(address(&pool.x, n, channel, top, 0), address(&pool.out, n, channel, y, 0),
                              address(&job.dx, n, channel, top, 0), rows)
            if pool.averages:
                scatter_averages(&job, row, pool.row_counts[y], scratch)
            elif rows > 0:
                scatter_maxima(&job, row, scratch)


cdef inline outlined bind_pool_gradient(const Call* call, Job* job) noexcept nogil:
    """dx is dense."""
    cdef PoolGradient* gradient = <PoolGradient*>job.arguments
    cdef Pooling* pool = &gradient.forward
    cdef PoolGradientCall arguments = read_pool_gradient_call(call)
    if IS_HALF:
        return
    start_pooling(&arguments.forward, job)
    gradient.dx = image_of(arguments.dx, pool.x.planar)
    set_work(job, call, 4.0 * size_of(&gradient.dx))
    if pool.x.planar:
        pool.pitch = max(reach(&pool.horizontal, pool.out.width), pool.x.width + pool.horizontal.padding)
        pool.pitch = round_up(pool.pitch + 2 * LANES, 16)
        job.thread_bytes = 2 * pool.pitch * sizeof(real)
        add_pool_phase(job, plane_gradients_worker, pool.x.batch * pool.x.channels)
    else:
        add_pool_phase(job, channel_blocks_worker, cut_channels(pool, pool.x.batch, job.team))
