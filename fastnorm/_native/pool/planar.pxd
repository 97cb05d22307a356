# Pooling of planar images: down the columns into a band of rows, and then along those.

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.image cimport address
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.common.window cimport Window, origin, reach
from fastnorm._native.pool.common cimport Pooling, add_pool_phase, combine, identity, reduce_vectors
from fastnorm._native.runtime.job cimport Job, outlined, scratch_of
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, put, real, vec, vkeep, vlargest, vload, vload_some, vload_strided, vmax, vput, vsplat,
    vstore, vsum)

cdef enum:
    ROW_REALS = 2048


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


cdef inline void reduce_vertically(real* row, const elem* source, idx rows, idx step, idx length,
                                   bint averages) noexcept nogil:
    cdef idx x = 0
    while x + LANES <= length:
        vstore(row + x, reduce_vectors(source + x, rows, step, LANES, averages))
        x += LANES
    if x < length:
        vstore(row + x, reduce_vectors(source + x, rows, step, length - x, averages))


cdef inline void reduce_horizontally(elem* out, const real* row, idx size, idx stride, idx columns,
                                     real row_count, const real* column_counts, bint averages) noexcept nogil:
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
    cdef Window vertical = job.vertical
    cdef idx columns = min(job.block_columns, job.out.width - left), step = job.x.row_step
    cdef idx rows = min(job.band_rows, job.out.height - top), pitch = job.pitch, above, below, y, x
    cdef idx first = origin(&job.horizontal, left), span = reach(&job.horizontal, columns)
    cdef idx start = clamp(-first, 0, span), stop = clamp(job.x.width - first, start, span)
    cdef idx n = plane // job.x.channels, channel = plane % job.x.channels
    cdef const elem* source = address(&job.x, n, channel, 0, first + start)
    cdef elem* out = address(&job.out, n, channel, top, left)
    cdef const real* counts = job.column_counts + left if averages else NULL
    cdef real* row
    cdef real value
    for y in range(rows):
        row, above = band + y * pitch, max(origin(&vertical, top + y), 0)
        below = min(origin(&vertical, top + y) + vertical.size, job.x.height)
        fill(row, start, identity(averages))
        if below - above == size:
            reduce_vertically(row + start, source + above * step, size, step, stop - start, averages)
        else:
            reduce_vertically(row + start, source + above * step, below - above, step, stop - start, averages)
        fill(row + stop, span - stop, identity(averages))
    for y in range(rows):
        row = band + y * pitch
        if size >= 4 * LANES or (size >= LANES and job.out.width < LANES):
            for x in range(columns):
                reduce_window(&value, row + x * stride, size, averages)
                put(out + x, value / (job.row_counts[top + y] * counts[x]) if averages else value)
        else:
            reduce_horizontally(out, row, size, stride, columns, job.row_counts[top + y] if averages else 0,
                                counts, averages)
        out += job.out.row_step


cdef inline void pool_any_band(const Pooling* job, real* band, idx plane, idx top, idx left,
                               bint averages) noexcept nogil:
    """The usual windows get loops of their own."""
    cdef idx size = job.horizontal.size
    cdef idx stride = job.horizontal.stride if min(job.block_columns, job.out.width) > 1 else 1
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


cdef inline void bind_planes(Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    pool.block_columns = ROW_REALS // pool.horizontal.stride // LANES * LANES or 1
    pool.blocks = ceil_div(pool.out.width, pool.block_columns)
    pool.pitch = reach(&pool.horizontal, min(pool.block_columns, round_up(pool.out.width, LANES)))
    pool.pitch = round_up(pool.pitch + 2 * LANES, 16)
    cdef idx strips = pool.x.batch * pool.x.channels * pool.blocks
    cdef idx rows = ceil_div(pool.out.height, cuts_for(strips, job.team))
    pool.band_rows = even_share(pool.out.height, min(2 * ROW_REALS // pool.pitch, rows))
    pool.bands = ceil_div(pool.out.height, pool.band_rows)
    job.thread_bytes = pool.band_rows * pool.pitch * sizeof(real)
    add_pool_phase(job, pool_plane_worker, strips * pool.bands)
