# Max and average pooling. Planar images are reduced down the columns into a row, then along it.

cdef enum:
    ROW_REALS = 2048

cdef struct Pooling:
    Image x, out
    Window down, across
    bint averages
    # An average's divisor is the product of these, for its row and its column.
    const real* row_counts
    const real* column_counts
    idx block_columns, blocks
    Scratch space


cdef inline vec neutral(bint averages) noexcept nogil:
    return vzero() if averages else vsplat(-INFINITY)


cdef inline vec combine(vec a, vec b, bint averages) noexcept nogil:
    return a + b if averages else vmax(a, b)


cdef inline vec reduce_vectors(const elem* x, idx vectors, idx step, idx count, bint averages) noexcept nogil:
    cdef vec total = vget(x, count)
    cdef idx i
    if averages and vectors > 64:
        return long_sum(x, vectors, step, count)
    for i in range(1, vectors):
        total = combine(total, vget(x + i * step, count), averages)
    return total


cdef vec long_sum(const elem* x, idx vectors, idx step, idx count) noexcept nogil:
    cdef wide total = vwiden(vget(x, count))
    cdef idx i
    for i in range(1, vectors):
        total = total + vwiden(vget(x + i * step, count))
    return vnarrow(total)


cdef real reduce_window(const real* row, idx size, bint averages) noexcept nogil:
    cdef vec largest = vsplat(row[0])
    cdef double total = 0
    cdef idx at
    for at from 0 <= at < size by LANES:
        if averages:
            total += vsum(vkeep(vload(row + at), size - at))
        else:
            largest = vmax(largest, vload(row + min(at, size - LANES)))
    return total if averages else vlargest(largest)


cdef inline void pool_row(const Pooling* job, real* row, idx n, idx channel, idx y, idx left,
                          bint averages) noexcept nogil:
    cdef Window across = job.across
    cdef idx columns = min(job.block_columns, job.out.width - left), top, bottom, x, tap
    cdef idx first = origin(&across, left), span = reach(&across, columns)
    cdef idx start = clamp(-first, 0, span), stop = clamp(job.x.width - first, start, span)
    top, bottom = taps_inside(&job.down, y, job.x.height)
    cdef const elem* source = address(&job.x, n, channel, origin(&job.down, y) + top, first)
    cdef elem* out = address(&job.out, n, channel, y, left)
    cdef vec total
    cdef real value
    fill(row, start, neutral(averages))
    for x from start <= x < stop by LANES:
        vstore(row + x, reduce_vectors(source + x, bottom - top, job.x.row_step, stop - x, averages))
    fill(row + stop, span - stop, neutral(averages))
    if across.size >= 4 * LANES or (across.size >= LANES and job.out.width < LANES):
        for x in range(columns):
            value = reduce_window(row + x * across.stride, across.size, averages)
            put(out + x, value / (job.row_counts[y] * job.column_counts[left + x]) if averages else value)
        return
    for x from 0 <= x < columns by LANES:
        total = vload_strided(row + x * across.stride, across.stride if columns > 1 else 1)
        for tap in range(1, across.size):
            total = combine(
                total, vload_strided(row + x * across.stride + tap, across.stride if columns > 1 else 1),
                averages)
        if averages:
            total /= vsplat(job.row_counts[y]) * vload_some(job.column_counts + left + x, columns - x)
        vput(out + x, total, columns - x)


cdef void pool_plane_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef Pooling job = (<Pooling*>context)[0]
    cdef real* row = <real*>scratch_of(&job.space, thread)
    # Tasks count through (plane, row, block) as pixels do through (image, row, column).
    cdef Image tasks = job.out
    tasks.width = job.blocks
    cdef idx plane = start // job.blocks // tasks.height, y = start // job.blocks % tasks.height
    cdef idx block = start % job.blocks, _task, n
    for _task in range(start, stop):
        n = plane // job.x.channels
        if job.averages:
            pool_row(&job, row, n, plane - n * job.x.channels, y, block * job.block_columns, True)
        else:
            pool_row(&job, row, n, plane - n * job.x.channels, y, block * job.block_columns, False)
        plane, y, block = next_pixel(&tasks, plane, y, block)


cdef inline void pool_pixel(const Pooling* job, idx n, idx y, idx x, idx first, idx stop,
                            bint averages) noexcept nogil:
    cdef idx top, bottom, left, right, c, i
    top, bottom = taps_inside(&job.down, y, job.x.height)
    left, right = taps_inside(&job.across, x, job.x.width)
    cdef const elem* corner = address(&job.x, n, 0, origin(&job.down, y) + top, origin(&job.across, x) + left)
    cdef elem* out = address(&job.out, n, 0, y, x)
    cdef vec total
    for c from first <= c < stop by LANES:
        total = neutral(averages)
        for i in range(bottom - top):
            total = combine(total, reduce_vectors(corner + i * job.x.row_step + c, right - left,
                                                  job.x.pixel_step, stop - c, averages), averages)
        if averages:
            total = total / vsplat(job.row_counts[y] * job.column_counts[x])
        vput(out + c, total, stop - c)


cdef void pool_pixel_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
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


cdef pool_image(Pooling job):
    cdef idx taps = min(job.down.size, job.x.height) * min(job.across.size, job.x.width), tasks
    cdef double work = <double>size_of(&job.out) * (1 + taps / 2.0)
    cdef int team = team_for(work)
    cdef Worker worker = pool_plane_worker if job.x.planar else pool_pixel_worker
    if job.x.planar:
        job.block_columns = ROW_REALS // job.across.stride // LANES * LANES or 1
        job.blocks = ceil_div(job.out.width, job.block_columns)
        tasks = job.x.batch * job.x.channels * job.out.height * job.blocks
        _memory = reserve(&job.space, (reach(&job.across, job.block_columns) + 2 * LANES) * sizeof(real),
                          team)
    else:
        job.block_columns = 128
        job.blocks = ceil_div(job.x.channels, job.block_columns)
        tasks = job.x.batch * job.out.height * job.out.width * job.blocks
    with nogil:
        run(worker, &job, tasks, <idx>(GRAIN * tasks / work), team)
