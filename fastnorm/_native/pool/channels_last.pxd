# Pooling of channels-last images, with the lanes along the channels.
#
# Where windows overlap much, a run of them is reduced down the columns into scratch, and then along the row.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.image cimport address, next_pixel
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.common.window cimport covered, origin, reach
from fastnorm._native.pool.common cimport (
    LONGEST_SUM, Pooling, add_pool_phase, combine, combine_fast, has_nan, identity, reduce_vectors)
from fastnorm._native.runtime.job cimport Job, outlined, scratch_of
from fastnorm._native.simd.vector cimport (
    LANES, LINE_ELEMS, elem, idx, real, vadd_to_sum, vec, vfinish_sum, vget, vload, vput, vsplat, vstart_sum,
    vstore, vzero, wide_sum)

cdef enum:
    # Vectors of one pixel that are reduced together.
    PIXEL_VECTORS = 4
    BLOCK_CHANNELS = 128
    RUN_REALS = 4096


cdef inline idx last_vector(idx first, idx stop) noexcept nogil:
    """The last vector of channels overlaps the one before, since a partial one is slow to load and store."""
    return max(first, stop - LANES)


cdef inline void pool_vectors(const Pooling* job, elem* out, const elem* corner, idx rows, idx columns,
                              real divisor, int vectors, idx count, bint averages) noexcept nogil:
    cdef vec totals[PIXEL_VECTORS]
    cdef const elem* tap
    cdef idx y, x, row_step = job.x.row_step, pixel_step = job.x.pixel_step
    cdef int i
    for i in range(vectors):
        totals[i] = identity(averages)
    for y in range(rows):
        for x in range(columns):
            tap = corner + y * row_step + x * pixel_step
            for i in range(vectors):
                totals[i] = combine(totals[i], vget(tap + i * LANES, count), averages)
    for i in range(vectors):
        vput(out + i * LANES, totals[i] / vsplat(divisor) if averages else totals[i], count)


cdef inline outlined average_in_float64(const Pooling* job, elem* out, const elem* corner, idx rows,
                                        idx columns, real divisor, idx count) noexcept nogil:
    """The sum of a large window would otherwise lose digits."""
    cdef wide_sum total = vstart_sum(vzero())
    cdef idx _y
    for _y in range(rows):
        total = vadd_to_sum(total, reduce_vectors(corner, columns, job.x.pixel_step, count, True))
        corner += job.x.row_step
    vput(out, vfinish_sum(total) / vsplat(divisor), count)


cdef inline void pool_pixel(const Pooling* job, idx n, idx y, idx x, idx first, idx stop,
                            bint averages) noexcept nogil:
    cdef idx top, rows, left, columns
    top, rows = covered(&job.vertical, y, job.x.height)
    left, columns = covered(&job.horizontal, x, job.x.width)
    cdef const elem* corner = address(&job.x, n, 0, top, left)
    cdef elem* out = address(&job.out, n, 0, y, x)
    cdef real divisor = job.row_counts[y] * job.column_counts[x] if averages else 0
    cdef idx last = last_vector(first, stop)
    while first < stop:
        if averages and rows * columns > LONGEST_SUM:
            average_in_float64(job, out + first, corner + first, rows, columns, divisor, stop - first)
        elif first + PIXEL_VECTORS * LANES <= stop:
            pool_vectors(job, out + first, corner + first, rows, columns, divisor, PIXEL_VECTORS, LANES,
                         averages)
            first += (PIXEL_VECTORS - 1) * LANES
        else:
            first = min(first, last)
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


cdef inline vec reduce_column(real* to, const elem* source, idx rows, idx step, int vectors, idx count,
                              bint averages, bint ignores_nan) noexcept nogil:
    """Returns the sum of what it read."""
    cdef vec totals[PIXEL_VECTORS]
    cdef vec sums[PIXEL_VECTORS]
    cdef vec value
    cdef idx y
    cdef int i
    for i in range(vectors):
        totals[i] = sums[i] = vget(source + i * LANES, count)
    for y in range(1, rows):
        for i in range(vectors):
            value = vget(source + y * step + i * LANES, count)
            totals[i], sums[i] = combine_fast(totals[i], value, averages, ignores_nan), sums[i] + value
    for i in range(vectors):
        vstore(to + i * LANES, totals[i])
    return sums[0] if vectors == 1 else (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline void reduce_columns(elem* out, const real* source, idx columns, idx step, real divisor,
                                int vectors, idx count, bint averages, bint ignores_nan) noexcept nogil:
    cdef vec totals[PIXEL_VECTORS]
    cdef idx x
    cdef int i
    for i in range(vectors):
        totals[i] = vload(source + i * LANES)
    for x in range(1, columns):
        for i in range(vectors):
            totals[i] = combine_fast(totals[i], vload(source + x * step + i * LANES), averages, ignores_nan)
    for i in range(vectors):
        vput(out + i * LANES, totals[i] / vsplat(divisor) if averages else totals[i], count)


cdef inline bint pool_run(const Pooling* job, real* columns, idx n, idx y, idx first, idx channel,
                          bint averages, bint ignores_nan) noexcept nogil:
    """Returns False if it may have dropped a NaN."""
    cdef idx stop = min(first + job.run_pixels, job.out.width), pitch = job.pitch, _x, x, at, start, taps
    cdef idx channels = min(job.block_columns, job.x.channels - channel)
    cdef idx whole = channels - channels % (PIXEL_VECTORS * LANES), top, rows
    top, rows = covered(&job.vertical, y, job.x.height)
    cdef idx left = max(origin(&job.horizontal, first), 0), step = job.x.row_step
    cdef const elem* source = address(&job.x, n, channel, top, left)
    cdef elem* out = address(&job.out, n, channel, y, first)
    cdef idx last = last_vector(0, channels), channel_at
    cdef real* column = columns
    cdef real divisor
    cdef vec sums = vzero()
    for _x in range(left, min(origin(&job.horizontal, stop - 1) + job.horizontal.size, job.x.width)):
        for at from 0 <= at < whole by PIXEL_VECTORS * LANES:
            sums += reduce_column(column + at, source + at, rows, step, PIXEL_VECTORS, LANES, averages,
                                  ignores_nan)
        for at from whole <= at < channels by LANES:
            channel_at = min(at, last)
            sums += reduce_column(column + at, source + channel_at, rows, step, 1, channels - channel_at,
                                  averages, ignores_nan)
        column, source = column + pitch, source + job.x.pixel_step
    for x in range(first, stop):
        start, taps = covered(&job.horizontal, x, job.x.width)
        column = columns + (start - left) * pitch
        divisor = job.row_counts[y] * job.column_counts[x] if averages else 0
        for at from 0 <= at < whole by PIXEL_VECTORS * LANES:
            reduce_columns(out + at, column + at, taps, pitch, divisor, PIXEL_VECTORS, LANES, averages,
                           ignores_nan)
        for at from whole <= at < channels by LANES:
            channel_at = min(at, last)
            reduce_columns(out + channel_at, column + at, taps, pitch, divisor, 1, channels - channel_at,
                           averages, ignores_nan)
        out += job.out.pixel_step
    return not (ignores_nan and has_nan(sums))


cdef inline outlined pool_run_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    """A task is a block of the channels of a run of pixels."""
    cdef Pooling job = (<Pooling*>context)[0]
    cdef real* columns = <real*>scratch_of(&job.space, thread)
    cdef idx task, row, n, y, first, channel
    for task in range(start, stop):
        channel, first = task % job.blocks * job.block_columns, task // job.blocks % job.runs * job.run_pixels
        row = task // job.blocks // job.runs
        n, y = row // job.out.height, row % job.out.height
        if job.averages:
            pool_run(&job, columns, n, y, first, channel, True, False)
        elif not pool_run(&job, columns, n, y, first, channel, False, True):
            pool_run(&job, columns, n, y, first, channel, False, False)


cdef inline idx cut_channels(Pooling* job, idx pieces, int team) noexcept nogil:
    """Returns the number of tasks."""
    cdef idx share = round_up(ceil_div(job.x.channels, cuts_for(pieces, team)), LINE_ELEMS)
    job.block_columns = min(BLOCK_CHANNELS, share)
    job.blocks = ceil_div(job.x.channels, job.block_columns)
    return pieces * job.blocks


cdef inline void bind_pixels(Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    cdef idx rows = pool.x.batch * pool.out.height, size = pool.horizontal.size
    cdef idx height = pool.vertical.size
    cdef bint overlaps_much = 2 * height * size >= 3 * ((height + 1) * pool.horizontal.stride + size)
    if pool.out.width == 1 or max(size, height) > LONGEST_SUM or not overlaps_much:
        add_pool_phase(job, pool_pixel_worker, cut_channels(pool, rows * pool.out.width, job.team))
        return
    pool.pitch = round_up(min(pool.x.channels, BLOCK_CHANNELS), LINE_ELEMS)
    pool.run_pixels = even_share(pool.out.width,
                                 max(RUN_REALS // pool.pitch, 2 * size) // pool.horizontal.stride)
    pool.runs = ceil_div(pool.out.width, pool.run_pixels)
    job.thread_bytes = reach(&pool.horizontal, pool.run_pixels) * pool.pitch * sizeof(real)
    add_pool_phase(job, pool_run_worker, cut_channels(pool, rows * pool.runs, job.team))
