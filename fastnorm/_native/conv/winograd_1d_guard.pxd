# The guard of winograd_guard.pxd, for tiles that are one column wide.
#
# A row of a tile counts with the energy of all its taps across. A box is half a window tall, so that a tile
# always has one without any given row. The caller sees to it that no output reads only padding.

from libc.math cimport INFINITY
from libc.string cimport memcmp, memset

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.image cimport address
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.window cimport reach
from fastnorm._native.conv.energies cimport is_even, measure_energies, nan_as_infinity
from fastnorm._native.conv.winograd_1d_blocks cimport (
    Block, Runs, Sheets, clip_run, count_of, input_pixels, input_runs)
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vat_most
from fastnorm._native.simd.vector cimport LANES, idx, real, vat_least, vec, vload, vsplat, vstore, vzero


cdef inline real widest_ratio(int points) noexcept nogil:
    """Limits peak over mean energy. With 6, 8 and 10 points, rounding grows 3, 5 and 12 times."""
    return 32 * 32 if points == 6 else 16 * 16 if points == 8 else 8 * 8


cdef inline idx energies_size(const Sheets* job) noexcept nogil:
    return round_up(input_pixels(job) + reach(&job.across, 1), 16)


cdef inline idx guard_size(const Sheets* job) noexcept nogil:
    """The reals for the energies of the peaks and of the boxes, and for the extremes of a row of tiles."""
    return 2 * (energies_size(job) + round_up(reach(&job.across, job.block.columns), 16))


cdef inline outlined measure_sheet(const Sheets* job, const Runs* runs, idx width, const real* gains,
                                   real* to) noexcept nogil:
    """Padding above and below repeats the energy at the edge. Padding to the sides has none."""
    cdef idx size = runs.count * runs.length, first = size, end = 0, run, y, x, start, stop, at, i
    cdef vec total
    for run in range(runs.count):
        y, x, start, stop = clip_run(runs, run, &job.x)
        at = run * runs.length
        fill(to + at, start, vzero())
        if start < stop:
            measure_energies(&job.x, gains, address(&job.x, runs.n, 0, y, x + start), 1, 1, stop - start,
                             to + at + start, 0)
            first, end = min(first, at + start), at + stop
        fill(to + at + stop, runs.length - stop, vzero())
    for i in range(min(first, size - width) - 1, -1, -1):
        to[i] = to[i + width]
    for i in range(max(end, width), size):
        to[i] = to[i - width]
    for at from 0 <= at < size by LANES:
        total = vload(to + at)
        for i in range(1, job.across.size):
            total = total + vload(to + at + i * job.across.dilation)
        vstore(to + at, nan_as_infinity(total))


cdef inline void sum_boxes(real* to, const real* energies, idx size, idx width, idx height) noexcept nogil:
    """`to` may be `energies`."""
    cdef idx at, i
    cdef vec total
    for at from 0 <= at < size - (height - 1) * width by LANES:
        total = vload(energies + at)
        for i in range(1, height):
            total = total + vload(energies + at + i * width)
        vstore(to + at, total)


cdef inline outlined flag_sheet(const Sheets* job, const Block* block, const Runs* runs, const real* gains,
                                const real* box_gains, real* peaks, char* flags) noexcept nogil:
    cdef idx columns = block.size.columns, width = reach(&job.across, columns), tile = job.parts.tile
    cdef idx span = reach(&job.down, tile), height = (job.down.size + 1) // 2, row, at, column, i
    cdef real* boxes = peaks + energies_size(job)
    cdef real* highest = boxes + energies_size(job)
    cdef real* lowest = highest + round_up(width, 16)
    cdef real ratio = widest_ratio(job.parts.points) / height
    cdef vec most, least
    measure_sheet(job, runs, width, gains, peaks)
    if box_gains:
        measure_sheet(job, runs, width, box_gains, boxes)
    sum_boxes(boxes, boxes if box_gains else peaks, runs.count * runs.length, width, height)
    for row in range(block.size.rows):
        for column from 0 <= column < width by LANES:
            most, least, at = vzero(), vsplat(INFINITY), row * tile * job.down.stride * width + column
            for i in range(span):
                most = vat_least(most, vload(peaks + at + i * width))
            for i in range(span - height + 1):
                least = vat_most(least, vload(boxes + at + i * width))
            vstore(highest + column, most)
            vstore(lowest + column, least)
        for column in range(columns):
            at = column * job.across.stride
            if not is_even(highest[at], ratio * lowest[at]):
                for i in range(row * tile, (row + 1) * tile):
                    flags[i * columns + column] = True


cdef inline void flag_block(const Sheets* job, const Block* block, const real* gains, const real* box_gains,
                            real* scratch, char* flags) noexcept nogil:
    """Gives each output of the block a flag, which is set if its tile is uneven."""
    cdef idx each = block.size.rows * job.parts.tile * block.size.columns, sheet, layer
    cdef bint gains_differ = memcmp(gains, box_gains, job.x.channels * sizeof(real)) != 0
    cdef Runs runs
    memset(flags, 0, count_of(&block.size) * job.parts.tile)
    for sheet in range(block.size.sheets):
        for layer in range(job.stack.window.size):
            runs = input_runs(job, block, sheet, layer)
            if runs.n >= 0:
                flag_sheet(job, block, &runs, gains, box_gains if gains_differ else NULL, scratch,
                           flags + sheet * each)
