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
from fastnorm._native.common.rows cimport fill
from fastnorm._native.common.window cimport Window, origin
from fastnorm._native.conv.winograd_strips cimport READ_PIXELS, Winograd, part_origin, parts_of
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vat_most
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, likely, real, vat_least, vec, vfma, vget, vget_spaced, vless, vload, vsplat, vstore,
    vsums, vzero)

cdef enum:
    # Channels of a planar image, or pixels of another, that are measured side by side.
    ABREAST = 4

# The inputs of a run along one axis. Those in [start, stop) are on the image, and the others are padding.
cdef struct InputSpan:
    idx first, length, start, stop


cdef inline real widest_ratio(const Winograd* job) noexcept nogil:
    """Limits peak over mean energy, so that an outlier moves an output by under 1e-4 of its inputs."""
    return 6 * 6 if job.tile == 6 or job.quantizer else 16 * 16 if job.tile == 4 else 32 * 32


cdef inline idx inputs_of(const Window* window, idx outputs) noexcept nogil:
    """The length that the transforms read. It includes the zeros that fill up the last part of a window."""
    return part_origin(window, parts_of(window) - 1, outputs + 1) - origin(window, 0) + 1


cdef inline idx energy_pitch(const Winograd* job) noexcept nogil:
    return round_up(inputs_of(&job.across, READ_PIXELS), LANES) + LANES


cdef inline idx guard_size(const Winograd* job) noexcept nogil:
    """The reals for the energies, a row each for the highest and the lowest of a column, and a spare row."""
    return round_up((inputs_of(&job.down, job.tile) + 3) * energy_pitch(job), 16)


cdef inline InputSpan span_of(const Window* window, idx output, idx outputs, idx step,
                              idx length) noexcept nogil:
    cdef idx first = origin(window, output), count = inputs_of(window, outputs)
    return InputSpan(first, count, count_below(0, first, step, count), count_below(length, first, step,
                                                                                   count))


cdef inline bint reads_only_padding(const Window* window, const InputSpan* span, idx first,
                                    idx last) noexcept nogil:
    """Such an output would get its neighbours' rounding in place of an exact zero."""
    return first * window.stride + window.size <= span.start or last * window.stride >= span.stop


cdef inline void add_planes(real* to, const elem** planes, idx at, const vec* gains, idx step,
                            idx pixels) noexcept nogil:
    cdef vec total = vload(to), value
    cdef int i
    for i in range(ABREAST):
        value = vget_spaced(planes[i] + at, step, pixels) * gains[i]
        total = vfma(value, value, total)
    vstore(to, total)


cdef inline outlined measure_planes(const Winograd* job, const real* channel_gains, const elem* corner,
                                    idx rows, idx pixels, real* to, idx pitch) noexcept nogil:
    cdef const elem* planes[ABREAST]
    cdef vec gains[ABREAST]
    cdef idx d = job.dilation, row_step = d * job.x.row_step, c, y, x
    cdef idx whole = pixels // LANES * LANES if d == 1 else 0
    cdef int i
    fill(to, (rows - 1) * pitch + pixels, vzero())
    for c from 0 <= c < job.part_channels by ABREAST:
        for i in range(ABREAST):
            planes[i] = corner + min(c + i, job.part_channels - 1) * job.x.channel_step
            gains[i] = vsplat(channel_gains[c + i])
        for y in range(rows):
            for x from 0 <= x < whole by LANES:
                add_planes(to + y * pitch + x, planes, y * row_step + x, gains, 1, LANES)
            for x from whole <= x < pixels by LANES:
                add_planes(to + y * pitch + x, planes, y * row_step + x * d, gains, d, pixels - x)


cdef inline void add_channels(vec* totals, const elem** pixels, const real* gains, idx c,
                              idx channels) noexcept nogil:
    cdef vec gain = vload(gains + c), value
    cdef int i
    for i in range(ABREAST):
        value = vget(pixels[i] + c, channels) * gain
        totals[i] = vfma(value, value, totals[i])


cdef inline outlined measure_pixels(const Winograd* job, const real* channel_gains, const elem* corner,
                                    idx rows, idx pixels, real* to, idx pitch) noexcept nogil:
    cdef const elem* sources[ABREAST]
    cdef vec totals[ABREAST]
    cdef vec square[LANES]
    cdef idx channels = job.part_channels, whole = channels // LANES * LANES, y, x, p, c
    cdef idx step = job.dilation * job.x.pixel_step
    cdef int i
    for y in range(rows):
        for x from 0 <= x < pixels by LANES:
            for p from 0 <= p < LANES by ABREAST:
                for i in range(ABREAST):
                    sources[i], totals[i] = corner + min(x + p + i, pixels - 1) * step, vzero()
                if likely(x + p < pixels):
                    for c from 0 <= c < whole by LANES:
                        add_channels(totals, sources, channel_gains, c, LANES)
                    if whole < channels:
                        add_channels(totals, sources, channel_gains, whole, channels - whole)
                for i in range(ABREAST):
                    square[p + i] = totals[i]
            vstore(to + y * pitch + x, vsums(square))
        corner += job.dilation * job.x.row_step


cdef inline void find_extremes(const Winograd* job, real* energies, idx pitch, const InputSpan* down,
                               const InputSpan* across, real* highest, real* lowest) noexcept nogil:
    """For each column: its highest energy, and the lowest sum of a box that starts in it."""
    cdef idx rows = down.stop - down.start, height = job.down.size - 1, width = job.across.size - 1, y, x, i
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
            most = vat_least(most, vless(total, vsplat(INFINITY), total, vsplat(INFINITY)))
            for i in range(1, width if x + width <= across.length else 0):
                total = total + vload(row + i)
            vstore(row, total)
        for y in range(-down.start, down.length - down.start - height + 1):
            total = vzero()
            for i in range(y, y + height):
                total = total + vload(energies + min(max(i, 0), rows - 1) * pitch + x)
            least = vat_most(least, total)
        vstore(highest + x, most)
        vstore(lowest + x, least)


cdef inline outlined flag_uneven(const Winograd* job, const TileRun* run, idx layer, real* scratch,
                                 int* flags, int flag) noexcept nogil:
    """For one layer of the stack, put `flag` in the place of each uneven tile of the run."""
    cdef const Image* out = &job.stage.out
    cdef idx tile = job.tile, d = job.dilation, pitch = energy_pitch(job), t, x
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
    cdef bint gains_differ = memcmp(job.gains, job.box_gains, job.part_channels * sizeof(real)) != 0
    cdef const real* gains
    cdef int is_for_boxes
    for is_for_boxes in range(2 if gains_differ else 1):
        gains = job.box_gains if is_for_boxes else job.gains
        if job.x.planar:
            measure_planes(job, gains, corner, rows, pixels, energies + across.start, pitch)
        else:
            measure_pixels(job, gains, corner, rows, pixels, energies + across.start, pitch)
        find_extremes(job, energies, pitch, &down, &across, spare if is_for_boxes else highest, lowest)
    cdef idx inputs = inputs_of(&job.across, tile), boxes = inputs - job.across.size + 2, left
    cdef idx last = count_below(out.width, run.x, d, run.tiles * tile) - 1
    cdef bint overhangs = reads_only_padding(&job.down, &down, 0, count_below(out.height, run.y, d, tile) - 1)
    cdef real ratio = widest_ratio(job) / ((job.down.size - 1) * (job.across.size - 1)), most, least
    for t in range(run.tiles):
        left, most, least = t * tile * job.across.stride, 0, INFINITY
        for x in range(left, left + inputs):
            most = max(most, highest[x])
        for x in range(left, left + boxes):
            least = min(least, lowest[x])
        if (not (most < 1e35 and most <= ratio * least) or overhangs or reads_only_padding(&job.across,
                                                                                           &across, t * tile,
                                                                                           min(t * tile + tile
                                                                                               - 1, last))):
            flags[run.first + t] = flag
