# The gradients of pooling and resize, which add each output's gradient back onto its sources.
#
# A task has one plane, or one vector of channels, to itself. The sums start at zero, and are in the
# compute type, so only the float32 and float64 builds are called.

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


cdef void unpool_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Unpooling job = (<Unpooling*>context)[0]
    cdef idx task
    for task in range(start, stop):
        if job.dx.planar:
            unpool(&job, channels_at(&job.dx, task), True)
        else:
            unpool(&job, channels_at(&job.dx, task), False)


cdef struct Unresizing:
    Image grad, dx
    Sources rows, columns


cdef inline void unresize_row(const Unresizing* job, Channels at, idx y, idx to, real weight,
                              bint planar) noexcept nogil:
    cdef vec grad, share
    cdef idx x
    for x in range(job.grad.width):
        grad = read_at(&job.grad, at, y, x, planar) * vsplat(weight)
        if job.columns.fraction:
            share = grad * vsplat(job.columns.fraction[x])
            add_at(&job.dx, at, to, job.columns.after[x], share, planar)
            grad = grad - share
        add_at(&job.dx, at, to, job.columns.before[x], grad, planar)


cdef inline void unresize(const Unresizing* job, Channels at, bint planar) noexcept nogil:
    cdef real fraction
    cdef idx y
    for y in range(job.grad.height):
        fraction = job.rows.fraction[y] if job.rows.fraction else 0
        unresize_row(job, at, y, job.rows.before[y], 1 - fraction, planar)
        if fraction:
            unresize_row(job, at, y, job.rows.after[y], fraction, planar)


cdef void unresize_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Unresizing job = (<Unresizing*>context)[0]
    cdef idx task
    for task in range(start, stop):
        if job.dx.planar:
            unresize(&job, channels_at(&job.dx, task), True)
        else:
            unresize(&job, channels_at(&job.dx, task), False)
