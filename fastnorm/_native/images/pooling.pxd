# Max and average pooling. Planar images are reduced down the columns into a band of rows, then along them.

from libc.math cimport INFINITY

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.image cimport Image, address, image_of, next_pixel, size_of
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.sharing cimport cuts_for, set_light_work
from fastnorm._native.common.window cimport Window, origin, reach
from fastnorm._native.images.sweeps cimport SWEEP_NUMBERS, Sweep, fill_counts, sweep_of, trimmed_window
from fastnorm._native.simd.vector cimport (
    LANES, LINE_ELEMS, elem, idx, put, real, vec, vget, vkeep, vlargest, vload, vload_some, vload_strided,
    vmax, vnarrow, vput, vsplat, vstore, vsum, vwiden, vzero, wide)
from fastnorm._native.system.job cimport GRAIN, Call, Job, Scratch, add_phase, outlined, scratch_of

cdef enum:
    ROW_REALS = 2048
    # Vectors of one pixel that are reduced together.
    PIXEL_VECTORS = 4

cdef struct Pooling:
    Scratch space
    Image x, out
    Sweep axes[2]
    Window down, across
    bint averages, counts_padding
    # An average's divisor is the product of these, for its row and its column.
    real* row_counts
    real* column_counts
    idx block_columns, blocks, band_rows, bands, pitch


cdef inline vec neutral(bint averages) noexcept nogil:
    return vzero() if averages else vsplat(-INFINITY)


cdef inline vec combine(vec a, vec b, bint averages) noexcept nogil:
    return a + b if averages else vmax(a, b)


cdef inline vec reduce_vectors(const elem* x, idx vectors, idx step, idx count, bint averages) noexcept nogil:
    cdef vec total = vget(x, count), sum
    cdef idx i
    if averages and vectors > 64:
        long_sum(&sum, x, vectors, step, count)
        return sum
    for i in range(1, vectors):
        total = combine(total, vget(x + i * step, count), averages)
    return total


cdef inline outlined long_sum(vec* sum, const elem* x, idx vectors, idx step, idx count) noexcept nogil:
    cdef wide total = vwiden(vget(x, count))
    cdef idx i
    for i in range(1, vectors):
        total = total + vwiden(vget(x + i * step, count))
    sum[0] = vnarrow(total)


cdef inline outlined reduce_window(real* value, const real* row, idx size, bint averages) noexcept nogil:
    cdef vec largest = vsplat(row[0])
    cdef double total = 0
    cdef idx at
    for at from 0 <= at < size by LANES:
        if averages:
            total += vsum(vkeep(vload(row + at), size - at))
        else:
            largest = vmax(largest, vload(row + min(at, size - LANES)))
    value[0] = total if averages else vlargest(largest)


cdef inline void reduce_down(real* row, const elem* source, idx rows, idx step, idx length,
                             bint averages) noexcept nogil:
    cdef idx x = 0
    while x + LANES <= length:
        vstore(row + x, reduce_vectors(source + x, rows, step, LANES, averages))
        x += LANES
    if x < length:
        vstore(row + x, reduce_vectors(source + x, rows, step, length - x, averages))


cdef inline void reduce_across(elem* out, const real* row, idx size, idx stride, idx columns, real row_count,
                               const real* column_counts, bint averages) noexcept nogil:
    cdef vec total
    cdef idx x, tap
    for x from 0 <= x < columns by LANES:
        total = vload_strided(row + x * stride, stride)
        for tap in range(1, size):
            total = combine(total, vload_strided(row + x * stride + tap, stride), averages)
        if averages:
            total /= vsplat(row_count) * vload_some(column_counts + x, columns - x)
        vput(out + x, total, columns - x)


cdef inline void pool_band(const Pooling* job, real* band, idx plane, idx top, idx left, idx size, idx stride,
                           bint averages) noexcept nogil:
    """A whole band is stored before it is read, or the unaligned loads would wait for the stores."""
    cdef Window down = job.down
    cdef idx columns = min(job.block_columns, job.out.width - left), step = job.x.row_step
    cdef idx rows = min(job.band_rows, job.out.height - top), pitch = job.pitch, above, below, y, x
    cdef idx first = origin(&job.across, left), span = reach(&job.across, columns)
    cdef idx start = clamp(-first, 0, span), stop = clamp(job.x.width - first, start, span)
    cdef idx n = plane // job.x.channels, channel = plane % job.x.channels
    cdef const elem* source = address(&job.x, n, channel, 0, first + start)
    cdef elem* out = address(&job.out, n, channel, top, left)
    cdef const real* counts = job.column_counts + left if averages else NULL
    cdef real* row
    cdef real value
    for y in range(rows):
        row, above = band + y * pitch, max(origin(&down, top + y), 0)
        below = min(origin(&down, top + y) + down.size, job.x.height)
        fill(row, start, neutral(averages))
        if below - above == size:
            reduce_down(row + start, source + above * step, size, step, stop - start, averages)
        else:
            reduce_down(row + start, source + above * step, below - above, step, stop - start, averages)
        fill(row + stop, span - stop, neutral(averages))
    for y in range(rows):
        row = band + y * pitch
        if size >= 4 * LANES or (size >= LANES and job.out.width < LANES):
            for x in range(columns):
                reduce_window(&value, row + x * stride, size, averages)
                put(out + x, value / (job.row_counts[top + y] * counts[x]) if averages else value)
        else:
            reduce_across(out, row, size, stride, columns, job.row_counts[top + y] if averages else 0, counts,
                          averages)
        out += job.out.row_step


cdef inline void pool_any_band(const Pooling* job, real* band, idx plane, idx top, idx left,
                               bint averages) noexcept nogil:
    """The usual windows get loops of their own."""
    cdef idx size = job.across.size
    cdef idx stride = job.across.stride if min(job.block_columns, job.out.width) > 1 else 1
    if size == stride == 2:
        pool_band(job, band, plane, top, left, 2, 2, averages)
    elif size == 3 and stride == 2:
        pool_band(job, band, plane, top, left, 3, 2, averages)
    elif size == 3 and stride == 1:
        pool_band(job, band, plane, top, left, 3, 1, averages)
    else:
        pool_band(job, band, plane, top, left, size, stride, averages)


cdef inline outlined pool_plane_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef Pooling job = (<Pooling*>context)[0]
    cdef real* band = <real*>scratch_of(&job.space, thread)
    cdef idx task, plane, top, left
    for task in range(start, stop):
        plane, top = task // job.blocks // job.bands, task // job.blocks % job.bands * job.band_rows
        left = task % job.blocks * job.block_columns
        if job.averages:
            pool_any_band(&job, band, plane, top, left, True)
        else:
            pool_any_band(&job, band, plane, top, left, False)


cdef inline void pool_vectors(const Pooling* job, elem* out, const elem* corner, idx rows, idx columns,
                              real divisor, int vectors, idx count, bint averages) noexcept nogil:
    cdef vec totals[PIXEL_VECTORS]
    cdef const elem* tap
    cdef idx y, x, row_step = job.x.row_step, pixel_step = job.x.pixel_step
    cdef int i
    for i in range(vectors):
        totals[i] = neutral(averages)
    for y in range(rows):
        for x in range(columns):
            tap = corner + y * row_step + x * pixel_step
            for i in range(vectors):
                totals[i] = combine(totals[i], vget(tap + i * LANES, count), averages)
    for i in range(vectors):
        vput(out + i * LANES, totals[i] / vsplat(divisor) if averages else totals[i], count)


cdef inline outlined average_widely(const Pooling* job, elem* out, const elem* corner, idx rows, idx columns,
                                    real divisor, idx count) noexcept nogil:
    """For windows so large that their sums would lose digits."""
    cdef wide total = vwiden(vzero())
    cdef idx y
    for y in range(rows):
        total += vwiden(reduce_vectors(corner + y * job.x.row_step, columns, job.x.pixel_step, count, True))
    vput(out, vnarrow(total) / vsplat(divisor), count)


cdef inline void pool_pixel(const Pooling* job, idx n, idx y, idx x, idx first, idx stop,
                            bint averages) noexcept nogil:
    cdef idx top = max(origin(&job.down, y), 0), left = max(origin(&job.across, x), 0)
    cdef idx rows = min(origin(&job.down, y) + job.down.size, job.x.height) - top
    cdef idx columns = min(origin(&job.across, x) + job.across.size, job.x.width) - left
    cdef const elem* corner = address(&job.x, n, 0, top, left)
    cdef elem* out = address(&job.out, n, 0, y, x)
    cdef real divisor = job.row_counts[y] * job.column_counts[x] if averages else 0
    while first < stop:
        if averages and rows * columns > 64:
            average_widely(job, out + first, corner + first, rows, columns, divisor, stop - first)
        elif first + PIXEL_VECTORS * LANES <= stop:
            pool_vectors(job, out + first, corner + first, rows, columns, divisor, PIXEL_VECTORS, LANES,
                         averages)
            first += (PIXEL_VECTORS - 1) * LANES
        else:
            pool_vectors(job, out + first, corner + first, rows, columns, divisor, 1, stop - first, averages)
        first += LANES


cdef inline outlined pool_pixel_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is a block of one pixel's channels."""
    cdef Pooling job = (<Pooling*>context)[0]
    cdef idx pixel = start // job.blocks, first = start % job.blocks * job.block_columns, last, _task
    cdef idx n = pixel // job.out.width // job.out.height, y = pixel // job.out.width % job.out.height
    cdef idx x = pixel % job.out.width
    for _task in range(start, stop):
        last = min(first + job.block_columns, job.x.channels)
        if job.averages:
            pool_pixel(&job, n, y, x, first, last, True)
        else:
            pool_pixel(&job, n, y, x, first, last, False)
        first = last
        if first == job.x.channels:
            first = 0
            n, y, x = next_pixel(&job.out, n, y, x)


cdef inline outlined counts_worker(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef Pooling* job = <Pooling*>context
    job.row_counts = <real*>job.space.shared
    job.column_counts = job.row_counts + job.out.height
    fill_counts(job.row_counts, &job.axes[0], job.counts_padding)
    fill_counts(job.column_counts, &job.axes[1], job.counts_padding)


cdef inline outlined start_pooling(const Call* call, Job* job) noexcept nogil:
    """The views are x and the result. The numbers are two sweeps, then: planar, averages, padding counts."""
    cdef Pooling* pool = <Pooling*>job.arguments
    cdef const idx* flags = call.numbers + 2 * SWEEP_NUMBERS
    pool.x, pool.out = image_of(&call.views[0], flags[0]), image_of(&call.views[1], flags[0])
    pool.axes[0], pool.axes[1] = sweep_of(call.numbers), sweep_of(call.numbers + SWEEP_NUMBERS)
    pool.down, pool.across = trimmed_window(&pool.axes[0]), trimmed_window(&pool.axes[1])
    pool.averages, pool.counts_padding = flags[1], flags[2]
    if pool.averages:
        job.shared_bytes = (pool.out.height + pool.out.width) * sizeof(real)
        add_phase(job, counts_worker, 1, 1)


cdef inline idx plan_planes(Pooling* job, int team) noexcept nogil:
    """Returns the number of tasks, as does plan_pixels."""
    job.block_columns = ROW_REALS // job.across.stride // LANES * LANES or 1
    job.blocks = ceil_div(job.out.width, job.block_columns)
    job.pitch = reach(&job.across, min(job.block_columns, round_up(job.out.width, LANES)))
    job.pitch = round_up(job.pitch + 2 * LANES, 16)
    cdef idx strips = job.x.batch * job.x.channels * job.blocks
    cdef idx rows = ceil_div(job.out.height, cuts_for(strips, team))
    job.band_rows = even_share(job.out.height, min(2 * ROW_REALS // job.pitch, rows))
    job.bands = ceil_div(job.out.height, job.band_rows)
    return strips * job.bands


cdef inline idx plan_pixels(Pooling* job, int team) noexcept nogil:
    cdef idx pixels = job.x.batch * job.out.height * job.out.width
    job.block_columns = min(128, round_up(ceil_div(job.x.channels, cuts_for(pixels, team)), LINE_ELEMS))
    job.blocks = ceil_div(job.x.channels, job.block_columns)
    return pixels * job.blocks


cdef inline outlined bind_pool(const Call* call, Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    start_pooling(call, job)
    cdef idx taps = min(pool.down.size, pool.x.height) * min(pool.across.size, pool.x.width), tasks
    cdef int team = set_light_work(job, call, <double>size_of(&pool.out) * (1 + taps / 2.0))
    if pool.x.planar:
        tasks = plan_planes(pool, team)
        job.thread_bytes = pool.band_rows * pool.pitch * sizeof(real)
        add_phase(job, pool_plane_worker, tasks, <idx>(GRAIN * tasks / job.work))
    else:
        tasks = plan_pixels(pool, team)
        add_phase(job, pool_pixel_worker, tasks, <idx>(GRAIN * tasks / job.work))
