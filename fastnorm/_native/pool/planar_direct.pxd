# Pooling of planar images straight from the source, where no column would be reduced twice.
#
# That is so if the windows are one row high, as in signals, or lie side by side with a stride of 1 or 2.
# The interior is the outputs whose vectors stay within a row. The others are taken one by one.

from fastnorm._native.common.counting cimport ceil_div, count_below, even_share, round_up
from fastnorm._native.common.image cimport address
from fastnorm._native.common.sharing cimport cuts_for
from fastnorm._native.common.window cimport covered, origin
from fastnorm._native.pool.common cimport (
    LONGEST_SUM, Pooling, add_pool_phase, combine, identity, reduce_vectors)
from fastnorm._native.runtime.job cimport Job, outlined
from fastnorm._native.simd.pairs cimport vreorder, vunzip_unordered
from fastnorm._native.simd.vector cimport (
    LANES, elem, get, idx, prefetch, put, real, vec, vfirst, vget_spaced, vload, vput, vsplat)

cdef enum:
    # Two short rows at a time are no stream that the processor would follow.
    AHEAD = 1024
    BLOCK_COLUMNS = 4096


cdef inline bint suits_direct(Pooling* job) noexcept nogil:
    """It also finds the interior. At a stride of 2, taps are read in pairs."""
    cdef idx size = job.horizontal.size, stride = job.horizontal.stride, padding = job.horizontal.padding
    cdef idx read = round_up(size, 2) if stride == 2 else size
    job.interior_start = ceil_div(padding, stride)
    job.interior_stop = count_below(job.x.width + padding - read + 1, 0, stride, job.out.width)
    cdef idx interior = job.interior_stop - job.interior_start
    return (interior >= max(LANES, 8 * (job.out.width - interior)) and job.vertical.size <= LONGEST_SUM
            and (size < 4 * LANES if job.vertical.size == 1 else size <= stride <= 2))


cdef inline vec pool_vector(const elem* x, idx rows, idx step, idx size, idx stride,
                            bint averages) noexcept nogil:
    cdef vec total = identity(averages), left, right, evens
    cdef idx tap
    if stride == 2:
        prefetch(x + AHEAD)
        prefetch(x + (rows - 1) * step + AHEAD)
        for tap from 0 <= tap < size by 2:
            left = reduce_vectors(x + tap, rows, step, LANES, averages)
            right = reduce_vectors(x + tap + LANES, rows, step, LANES, averages)
            evens = vunzip_unordered(left, right, 0)
            total = combine(total, evens, averages) if tap else evens
            if tap + 1 < size:
                total = combine(total, vunzip_unordered(left, right, 1), averages)
        return vreorder(total)
    for tap in range(size):
        if stride == 1:
            left = reduce_vectors(x + tap, rows, step, LANES, averages)
        else:
            left = vget_spaced(x + tap, stride, LANES)
        total = combine(total, left, averages) if tap else left
    return total


cdef inline outlined pool_edge(const Pooling* job, elem* out, const elem* row, idx rows, real row_count,
                               idx start, idx stop) noexcept nogil:
    cdef vec total, column
    cdef idx x, first, tap, y
    for x in range(start, stop):
        total, first = identity(job.averages), origin(&job.horizontal, x)
        for tap in range(max(first, 0), min(first + job.horizontal.size, job.x.width)):
            column = vsplat(get(row + tap))
            for y in range(1, rows):
                column = combine(column, vsplat(get(row + y * job.x.row_step + tap)), job.averages)
            total = combine(total, column, job.averages)
        put(out + x, vfirst(total) / (row_count * job.column_counts[x]) if job.averages else vfirst(total))


cdef inline void pool_interior(const Pooling* job, elem* out, const elem* row, real row_count, idx x,
                               idx stop, idx rows, idx size, idx stride, bint averages) noexcept nogil:
    """The last vector overlaps the one before."""
    cdef const real* counts = job.column_counts
    cdef idx step = job.x.row_step, last = stop - LANES
    cdef vec total
    row -= job.horizontal.padding
    while True:
        total = pool_vector(row + x * stride, rows, step, size, stride, averages)
        vput(out + x, total / (vsplat(row_count) * vload(counts + x)) if averages else total, LANES)
        if x == last:
            return
        x = min(x + LANES, last)


cdef inline void pool_direct_bands(const Pooling* shared, idx start, idx stop, bint averages) noexcept nogil:
    """The usual windows get loops of their own."""
    cdef Pooling job = shared[0]
    cdef idx size = job.horizontal.size, stride = job.horizontal.stride
    cdef idx interior = job.interior_stop - job.interior_start
    cdef idx task, block, plane, top, left, right, y, above, rows
    cdef const elem* source
    cdef const elem* row
    cdef elem* out
    cdef real count
    for task in range(start, stop):
        block, plane = task % job.blocks, task // job.blocks // job.bands
        top = task // job.blocks % job.bands * job.band_rows
        left = job.interior_start + interior * block // job.blocks
        right = job.interior_start + interior * (block + 1) // job.blocks
        source = address(&job.x, plane // job.x.channels, plane % job.x.channels, 0, 0)
        out = address(&job.out, plane // job.x.channels, plane % job.x.channels, top, 0)
        for y in range(top, min(top + job.band_rows, job.out.height)):
            above, rows = covered(&job.vertical, y, job.x.height)
            row, count = source + above * job.x.row_step, job.row_counts[y] if averages else 0
            if rows == size == stride == 2:
                pool_interior(&job, out, row, count, left, right, 2, 2, 2, averages)
            elif rows == 1 and stride == 1:
                pool_interior(&job, out, row, count, left, right, 1, size, 1, averages)
            elif rows == 1 and stride == 2 and size == 3:
                pool_interior(&job, out, row, count, left, right, 1, 3, 2, averages)
            elif rows == 1 and stride == 2:
                pool_interior(&job, out, row, count, left, right, 1, size, 2, averages)
            else:
                pool_interior(&job, out, row, count, left, right, rows, size, stride, averages)
            if block == 0 and left:
                pool_edge(shared, out, row, rows, count, 0, left)
            if right == job.interior_stop < job.out.width:
                pool_edge(shared, out, row, rows, count, right, job.out.width)
            out += job.out.row_step


cdef inline outlined direct_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    if (<Pooling*>context).averages:
        pool_direct_bands(<Pooling*>context, start, stop, True)
    else:
        pool_direct_bands(<Pooling*>context, start, stop, False)


cdef inline void bind_direct(Job* job) noexcept nogil:
    cdef Pooling* pool = <Pooling*>job.arguments
    pool.blocks = ceil_div(pool.interior_stop - pool.interior_start, BLOCK_COLUMNS)
    cdef idx strips = pool.x.batch * pool.x.channels * pool.blocks
    pool.band_rows = even_share(pool.out.height, ceil_div(pool.out.height, cuts_for(strips, job.team)))
    pool.bands = ceil_div(pool.out.height, pool.band_rows)
    add_pool_phase(job, direct_worker, strips * pool.bands)
