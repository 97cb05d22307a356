# Finds the uneven tiles, which Winograd's method would get wrong. winograd_fallback.pxd sums those directly.
#
# Every output of a tile errs in proportion to the tile's largest input, whether or not its window holds it.
# So each pixel gets an energy: the sum over the channels of (value * gain)^2, where a channel's gain is the
# size of its weights. A tile is even if its highest energy is finite, and not far above the mean of any box
# of pixels. A box is one tap smaller than the window, so every window holds several, and a filter may have
# zeros along an edge. Padding repeats the energy at the image's edge.
#
# The boxes have gains of their own, which leave out the channels that some output does not read. See
# blas/winograd_coverage.pxd.

from libc.math cimport INFINITY
from libc.string cimport memcmp

from fastnorm._native.common.counting cimport count_below, round_up
from fastnorm._native.common.image cimport Image, address, source_plane
from fastnorm._native.common.window cimport Window, origin
from fastnorm._native.conv.energies cimport is_even, measure_energies, nan_as_infinity
from fastnorm._native.conv.winograd_strips cimport READ_PIXELS, Winograd
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vat_most
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vat_least, vec, vload, vsplat, vstore, vzero

cdef enum:
    BOX = 2
    # A run's inputs in whole vectors, and one more.
    ENERGY_PITCH = (READ_PIXELS + 2 + LANES - 1) // LANES * LANES + LANES

# The inputs of a run along one axis. Those in [start, stop) are on the image, and the others are padding.
cdef struct InputSpan:
    idx first, length, start, stop


cdef inline real widest_ratio(const Winograd* job) noexcept nogil:
    """Limits peak over mean energy, so that an outlier moves an output by under 1e-4 of its inputs."""
    return 6 * 6 if job.tile == 6 or job.quantizer else 16 * 16 if job.tile == 4 else 32 * 32


cdef inline idx guard_size(const Winograd* job) noexcept nogil:
    """The reals for the energies, a row each for the highest and the lowest of a column, and a spare row."""
    return round_up((job.tile + 2 + 3) * ENERGY_PITCH, 16)


cdef inline InputSpan span_of(const Window* window, idx output, idx outputs, idx step,
                              idx length) noexcept nogil:
    cdef idx first = origin(window, output), count = outputs + 2
    return InputSpan(first, count, count_below(0, first, step, count),
                     count_below(length, first, step, count))


cdef inline bint reads_only_padding(const InputSpan* span, idx first, idx last) noexcept nogil:
    """Such an output would get its neighbours' rounding in place of an exact zero."""
    return first + 3 <= span.start or last >= span.stop


cdef inline void find_extremes(real* energies, idx pitch, const InputSpan* down, const InputSpan* across,
                               real* highest, real* lowest) noexcept nogil:
    """For each column: its highest energy, and the lowest sum of a box that starts in it."""
    cdef idx rows = down.stop - down.start, y, x, i
    cdef vec most, least, total
    cdef real* row
    for y in range(rows):
        row = energies + y * pitch
        for x in range(across.start):
            row[x] = row[across.start]
        for x in range(across.stop, across.length):
            row[x] = row[across.stop - 1]
    for x from 0 <= x < across.length by LANES:
        most, least = vzero(), vsplat(INFINITY)
        for y in range(rows):
            row = energies + y * pitch + x
            total = vload(row)
            most = vat_least(most, nan_as_infinity(total))
            for i in range(1, BOX if x + BOX <= across.length else 0):
                total = total + vload(row + i)
            vstore(row, total)
        for y in range(-down.start, down.length - down.start - BOX + 1):
            total = vzero()
            for i in range(y, y + BOX):
                total = total + vload(energies + min(max(i, 0), rows - 1) * pitch + x)
            least = vat_most(least, total)
        vstore(highest + x, most)
        vstore(lowest + x, least)


cdef inline outlined flag_uneven(const Winograd* job, const TileRun* run, idx layer, real* scratch,
                                 int* flags, int flag) noexcept nogil:
    """For one layer of the stack, put `flag` in the place of each uneven tile of the run."""
    cdef const Image* out = &job.stage.out
    cdef idx tile = job.tile, d = job.dilation, pitch = ENERGY_PITCH, t, x
    cdef idx plane = source_plane(&job.stack, &job.x, run.n, layer)
    if plane < 0:
        return
    cdef InputSpan down = span_of(&job.down, run.y, tile, d, job.x.height)
    cdef InputSpan across = span_of(&job.across, run.x, run.tiles * tile, d, job.x.width)
    if across.start == across.stop or down.start == down.stop:
        return
    cdef const elem* corner = address(&job.x, plane, 0, down.first + down.start * d,
                                      across.first + across.start * d)
    cdef real* highest = scratch
    cdef real* lowest = scratch + pitch
    cdef real* spare = lowest + pitch
    cdef real* energies = spare + pitch
    cdef idx rows = down.stop - down.start, pixels = across.stop - across.start
    cdef bint gains_differ = memcmp(job.gains, job.box_gains, job.x.channels * sizeof(real)) != 0
    cdef const real* gains
    cdef int is_for_boxes
    for is_for_boxes in range(2 if gains_differ else 1):
        gains = job.box_gains if is_for_boxes else job.gains
        measure_energies(&job.x, gains, corner, d, rows, pixels, energies + across.start, pitch)
        find_extremes(energies, pitch, &down, &across, spare if is_for_boxes else highest, lowest)
    cdef idx last = count_below(out.width, run.x, d, run.tiles * tile) - 1, left
    cdef bint overhangs = reads_only_padding(&down, 0, count_below(out.height, run.y, d, tile) - 1)
    cdef real ratio = widest_ratio(job) / (BOX * BOX), most, least
    for t in range(run.tiles):
        left, most, least = t * tile, 0, INFINITY
        for x in range(left, left + tile + 2):
            most = max(most, highest[x])
        for x in range(left, left + tile + 1):
            least = min(least, lowest[x])
        if (overhangs or not is_even(most, ratio * least)
                or reads_only_padding(&across, left, min(left + tile - 1, last))):
            flags[run.first + t] = flag
