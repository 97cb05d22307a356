# Pooling of planar images by small windows, in registers.
#
# A strip is as many columns of the result as have their windows within one vector or two. Those are
# reduced down the window, and each tap along the row is then a permutation of them.

from libc.math cimport INFINITY

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.image cimport address
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.common.window cimport Window, origin
from fastnorm._native.pool.common cimport LONGEST_SUM, Pooling, add_pool_phase, combine_fast, has_nan
from fastnorm._native.runtime.job cimport Job, add_phase, outlined
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, idx, lane, likely, prefetch, real, vec, vgather_near, vget_lanes, vless, vload,
    vload_some, vput, vsplat, vzero)

cdef enum:
    # The sources of a task, whose strips are taken in turn. The next task's are fetched meanwhile.
    BAND_ELEMENTS = 4096
    # The results of a task, which share the first cache with them.
    BAND_RESULTS = 1536

# They lie in shared scratch, after the counts.
cdef struct Permutations:
    real ramp[LANES]  # 0, 1, 2, ...
    lane taps[LANES][LANES]

cdef struct PlaneBand:
    const Permutations* permutations
    const elem* source  # its first plane
    elem* out  # its first row
    idx planes, top, bottom, right
    idx size  # from there to the next band

cdef struct SourceStrip:
    const elem* source  # in the plane's first row, and maybe in its padding
    idx low[2]  # the lanes of each vector that lie in the image
    idx high[2]
    idx step, stride, ahead


cdef inline bint suits_strips(const Pooling* job) noexcept nogil:
    """Narrower vectors have no permutation by a table, and AVX2 has no masked load of halves.

    With 8 lanes and a stride of 1 or 2, planar.pxd takes wide rows up to 1.8 times as fast.
    """
    cdef idx stride = job.horizontal.stride
    if LANES == 8 and sizeof(vec) < 64 and stride <= 2 and job.out.width > stride * LANES:
        return False
    return (LANES >= (16 if IS_HALF else 8) and job.horizontal.size <= LANES and stride <= LANES
            and job.vertical.size <= LONGEST_SUM)


cdef inline idx counts_bytes(const Pooling* job) noexcept nogil:
    return round_up((job.out.height + job.out.width) * sizeof(real), 64) if job.averages else 0


cdef inline outlined permutations_worker(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const Pooling* job = <Pooling*>context
    cdef Permutations* permutations = <Permutations*>(job.space.shared + counts_bytes(job))
    cdef idx i, tap
    for i in range(LANES):
        permutations.ramp[i] = i
    for tap in range(job.horizontal.size):
        for i in range(LANES):
            permutations.taps[tap][i] = min(i, job.strip_columns - 1) * job.horizontal.stride + tap


cdef inline vec reduce_rows(vec* totals, const SourceStrip* strip, idx top, idx rows, int vectors,
                            bint averages, bint ignores_nan) noexcept nogil:
    """Returns the sum of what it read."""
    cdef const elem* row = strip.source + top * strip.step
    cdef vec value, sums = vsplat(-0.0)
    cdef idx y
    cdef int i
    for i in range(vectors):
        prefetch(row + i * LANES + strip.ahead)
        totals[i] = vget_lanes(row + i * LANES, strip.low[i], strip.high[i])
        sums += totals[i]
    for y in range(1, rows):
        row += strip.step
        for i in range(vectors):
            if vectors > 1 and y < strip.stride:
                prefetch(row + i * LANES + strip.ahead)
            value = vget_lanes(row + i * LANES, strip.low[i], strip.high[i])
            totals[i], sums = combine_fast(totals[i], value, averages, ignores_nan), sums + value
    return sums


cdef inline bint pool_strip(const Pooling* job, const PlaneBand* band, idx x, idx height, idx width,
                            int vectors, bint averages, bint ignores_nan) noexcept nogil:
    """Returns False if it may have dropped a NaN. The next strip may overwrite its last columns."""
    cdef const Permutations* permutations = band.permutations
    cdef idx first = origin(&job.horizontal, x), count = band.right - x, above, plane, y, tap, rows
    cdef vec counts = vload_some(job.column_counts + x, count) if averages else vsplat(1)
    cdef vec ramp = vload(permutations.ramp), sums = vzero(), total, value
    cdef vec totals[2]
    cdef vec padding[2]
    cdef SourceStrip strip
    cdef elem* out
    cdef int i
    strip.step, strip.stride, strip.ahead = job.x.row_step, job.vertical.stride, job.ahead
    for i in range(vectors):
        strip.low[i] = clamp(-first - i * LANES, 0, LANES)
        strip.high[i] = clamp(job.x.width - first - i * LANES, 0, LANES)
        # Padding is read as zeros, and adding this turns just those into what never wins.
        padding[i] = vless(ramp, vsplat(strip.low[i]), vsplat(-INFINITY),
                           vless(ramp, vsplat(strip.high[i]), vsplat(-0.0), vsplat(-INFINITY)))
    for plane in range(band.planes):
        strip.source = band.source + plane * job.x.channel_step + first
        above = origin(&job.vertical, band.top)
        out = band.out + plane * job.out.channel_step + x
        for y in range(band.top, band.bottom):
            if likely(0 <= above <= job.x.height - height):
                sums += reduce_rows(totals, &strip, above, height, vectors, averages, ignores_nan)
            else:
                rows = min(above + height, job.x.height) - max(above, 0)
                sums += reduce_rows(totals, &strip, max(above, 0), rows, vectors, averages, ignores_nan)
            for i in range(0 if averages else vectors):
                totals[i] = totals[i] + padding[i]
            total = vgather_near(<real*>totals, permutations.taps[0], vectors)
            for tap in range(1, width):
                value = vgather_near(<real*>totals, permutations.taps[tap], vectors)
                total = combine_fast(total, value, averages, ignores_nan)
            prefetch(out + band.size)
            vput(out, total / (vsplat(job.row_counts[y]) * counts) if averages else total, count)
            above, out = above + job.vertical.stride, out + job.out.row_step
    return not (ignores_nan and has_nan(sums))


cdef inline outlined pool_strip_with_nan(const Pooling* job, PlaneBand band, idx x) noexcept nogil:
    pool_strip(job, &band, x, job.vertical.size, job.horizontal.size, 2, False, False)


cdef inline void pool_tasks(const Pooling* shared, idx task, idx stop, idx height, idx width, int vectors,
                            bint averages) noexcept nogil:
    """Small planes are taken several at a time."""
    cdef Pooling job = shared[0]
    cdef idx plane, channel, left, x
    cdef PlaneBand band
    band.permutations = <Permutations*>(job.space.shared + counts_bytes(&job))
    while task < stop:
        plane, band.top = task // job.blocks // job.bands, task // job.blocks % job.bands * job.band_rows
        channel, left = plane % job.x.channels, task % job.blocks * job.block_columns
        band.right = min(left + job.block_columns, job.out.width)
        band.bottom = min(band.top + job.band_rows, job.out.height)
        band.planes = min(job.band_planes, job.x.channels - channel, stop - task)
        band.source = address(&job.x, plane // job.x.channels, channel, 0, 0)
        band.out = address(&job.out, plane // job.x.channels, channel, band.top, 0)
        band.size = band.planes * (band.bottom - band.top) * job.out.row_step
        for x from left <= x < band.right by job.strip_columns:
            if not pool_strip(&job, &band, x, height, width, vectors, averages, not averages):
                pool_strip_with_nan(shared, band, x)
        task += band.planes


cdef inline void pool_by_window(const Pooling* job, idx start, idx stop, int vectors,
                                bint averages) noexcept nogil:
    """The usual windows get loops of their own."""
    if job.vertical.size == job.horizontal.size == 2:
        pool_tasks(job, start, stop, 2, 2, vectors, averages)
    elif job.vertical.size == job.horizontal.size == 3:
        pool_tasks(job, start, stop, 3, 3, vectors, averages)
    else:
        pool_tasks(job, start, stop, job.vertical.size, job.horizontal.size, vectors, averages)


cdef inline outlined strips_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Pooling* job = <Pooling*>context
    if job.strip_vectors == 1 and job.averages:
        pool_by_window(job, start, stop, 1, True)
    elif job.strip_vectors == 1:
        pool_by_window(job, start, stop, 1, False)
    elif job.averages:
        pool_by_window(job, start, stop, 2, True)
    else:
        pool_by_window(job, start, stop, 2, False)


cdef inline idx columns_within(const Window* horizontal, int vectors) noexcept nogil:
    return min((vectors * LANES - horizontal.size) // horizontal.stride + 1, LANES)


cdef inline idx row_cost(const Pooling* job, int vectors) noexcept nogil:
    """Before AVX-512, a permutation of two vectors takes three instructions."""
    cdef idx each_tap = 4 if vectors == 2 and sizeof(vec) < 64 else 2
    return (ceil_div(job.out.width, columns_within(&job.horizontal, vectors))
            * (2 * vectors * job.vertical.size + each_tap * job.horizontal.size + 4))


cdef inline void bind_strips(Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    cdef idx width = pool.out.width, stride = pool.horizontal.stride
    pool.strip_vectors = 1 if row_cost(pool, 1) <= row_cost(pool, 2) else 2
    pool.strip_columns = columns_within(&pool.horizontal, pool.strip_vectors)
    pool.block_columns = round_up(even_share(width, BAND_ELEMENTS // stride), pool.strip_columns)
    pool.blocks = ceil_div(width, pool.block_columns)
    cdef idx strips = pool.x.batch * pool.x.channels * pool.blocks
    cdef idx results = min(BAND_ELEMENTS // (stride * pool.vertical.stride), BAND_RESULTS)
    cdef idx rows = max(results // min(pool.block_columns, width), 4)
    rows = min(rows, ceil_div(pool.out.height, cuts_for(strips, job.team)))
    pool.band_rows = even_share(pool.out.height, rows)
    pool.bands = ceil_div(pool.out.height, pool.band_rows)
    pool.band_planes = 1
    if pool.blocks == pool.bands == 1:
        pool.band_planes = clamp(BAND_ELEMENTS // (pool.x.height * pool.x.width), 1,
                                 BAND_RESULTS // (pool.out.height * width))
    pool.ahead = BAND_ELEMENTS // 4
    if pool.blocks == 1:
        rows = pool.band_planes * min(pool.band_rows * pool.vertical.stride, pool.x.height)
        pool.ahead = max(pool.ahead, rows * pool.x.row_step)
    job.shared_bytes = counts_bytes(pool) + sizeof(Permutations)
    add_phase(job, permutations_worker, 1, 1)
    add_pool_phase(job, strips_worker, strips * pool.bands)
