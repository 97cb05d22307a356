# A patch: the padded input that a block of outputs reads, copied into scratch in its own layout.

from fastnorm._native.common.counting cimport even_share, round_up
from fastnorm._native.common.image cimport Image, Stack, address, source_plane
from fastnorm._native.common.product cimport CHUNK
from fastnorm._native.common.rows cimport fill, widen, widen_padded
from fastnorm._native.common.window cimport Window, origin, reach
from fastnorm._native.conv.strided_rows cimport widen_spaced
from fastnorm._native.runtime.job cimport Job, Scratch, add_phase, outlined
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vzero

# One axis of a patch. It holds the whole span of the input or, where stride or dilation would
# leave most of that unread, one segment for each tap.
cdef struct PatchAxis:
    Window window
    idx outputs
    idx segments, length, source_step
    idx pitch  # reals between neighbouring positions
    idx output_pitch, tap_pitch

cdef struct Patch:
    PatchAxis y, x
    Stack stack  # set before the patch is planned
    idx channels, channel_pitch, layer_pitch  # there is a layer for each tap of the stack
    idx size  # in reals, with room for whole vectors past the end

# How the arguments of a Job that reads patches begin.
cdef struct PatchJob:
    Scratch space
    Patch patch


cdef inline PatchAxis patch_axis(Window window, idx outputs, idx pitch, bint parts_strides) noexcept nogil:
    cdef idx span = reach(&window, outputs)
    if span <= window.size * outputs and not (parts_strides and window.stride > 1):
        return PatchAxis(window, outputs, 1, span, 1, pitch, window.stride * pitch, window.dilation * pitch)
    return PatchAxis(window, outputs, window.size, outputs, window.stride, pitch, pitch, outputs * pitch)


cdef inline idx extent(const PatchAxis* axis) noexcept nogil:
    return axis.segments * axis.length * axis.pitch


cdef inline idx off_power_of_two(idx pitch) noexcept nogil:
    """Multiples of 128 would put every row in the same few cache sets."""
    return pitch + 16 if pitch % 128 == 0 else pitch


cdef inline outlined plan_patch(Patch* patch, Window y, Window x, idx rows, idx columns, idx channels,
                                bint planar, bint along_rows) noexcept nogil:
    """For lanes `along_rows`, each tap's inputs must adjoin."""
    patch.channels = channels
    patch.x = patch_axis(x, columns, 1 if planar else off_power_of_two(channels), along_rows)
    patch.y = patch_axis(y, rows, extent(&patch.x), False)
    patch.channel_pitch = off_power_of_two(extent(&patch.y)) if planar else 1
    patch.layer_pitch = channels * patch.channel_pitch if planar else extent(&patch.y)
    patch.size = patch.stack.window.size * patch.layer_pitch
    patch.size = round_up(patch.size + (2 + (patch.x.output_pitch if planar else 0)) * LANES, 16)


cdef inline outlined choose_patch(Patch* patch, Window down, Window across, idx height, idx width,
                                  idx channels, bint planar, idx l2_bytes) noexcept nogil:
    """Plans the largest patch that leaves room in the cache for the filters, yet repays reading them."""
    cdef idx pixels = 192, columns, widest
    # Rows that share inputs are copied together, unless that would leave their runs of memory short.
    cdef bint is_squat = planar or channels < 16 or down.size <= down.stride or height == 1
    while pixels >= 16:
        widest = pixels if is_squat else min(pixels, 64)
        columns = width if width <= widest else min(round_up(even_share(width, widest), 16), width)
        plan_patch(patch, down, across, even_share(height, pixels // columns), columns, channels, planar,
                   False)
        if patch.size * <idx>sizeof(real) <= (l2_bytes // 3 if pixels > 48 else 8 << 20):
            return
        pixels //= 2
    plan_patch(patch, down, across, 1, 1, channels, planar, False)


cdef inline idx block_capacity(const Patch* patch) noexcept nogil:
    return round_up(patch.y.outputs * patch.x.outputs + LANES, 16)


cdef inline idx block_bytes(const Patch* patch) noexcept nogil:
    """The scratch for a chunk of channels of each pixel, the pixels' places, and the patch."""
    return block_capacity(patch) * (CHUNK * sizeof(real) + sizeof(idx)) + patch.size * sizeof(real)


cdef inline void copy_planar_row(real* to, const elem* row, idx width, const PatchAxis* axis,
                                 idx first) noexcept nogil:
    cdef idx _segment
    for _segment in range(axis.segments):
        widen_spaced(to, row, 1, width, first, axis.source_step, axis.length)
        to += axis.length
        first += axis.window.dilation


cdef inline void copy_pixel_row(real* to, const elem* row, const Image* image, const PatchAxis* axis,
                                idx first, idx channels) noexcept nogil:
    cdef idx segment, i, x
    if axis.segments == 1 and axis.source_step == 1 and image.pixel_step == axis.pitch == channels:
        widen_padded(to, row, image.width * channels, first * channels, axis.length * channels, vzero())
        return
    for segment in range(axis.segments):
        for i in range(axis.length):
            x = first + segment * axis.window.dilation + i * axis.source_step
            if 0 <= x < image.width:
                widen(to, row + x * image.pixel_step, channels)
            else:
                fill(to, channels, vzero())
            to += axis.pitch


cdef inline outlined copy_layer(real* to, const Patch* patch, const Image* image, idx n, idx first_channel,
                                idx top, idx left) noexcept nogil:
    cdef PatchAxis rows = patch.y, columns = patch.x
    cdef idx first_y = origin(&rows.window, top), first_x = origin(&columns.window, left)
    cdef idx plane, segment, i, y
    cdef real* row
    cdef const elem* source
    for plane in range(patch.channels if image.planar else 1):
        row = to + plane * patch.channel_pitch
        source = address(image, n, first_channel + plane, 0, 0)
        for segment in range(rows.segments):
            for i in range(rows.length):
                y = first_y + segment * rows.window.dilation + i * rows.source_step
                if not 0 <= y < image.height:
                    fill(row, rows.pitch, vzero())
                elif image.planar:
                    copy_planar_row(row, source + y * image.row_step, image.width, &columns, first_x)
                else:
                    copy_pixel_row(row, source + y * image.row_step, image, &columns, first_x, patch.channels)
                row += rows.pitch


cdef inline void copy_patch(real* to, const Patch* patch, const Image* image, idx n, idx first_channel,
                            idx top, idx left) noexcept nogil:
    """Copy the patch for the block of outputs at (top, left). Each store may spill into the next."""
    cdef idx layer, source
    for layer in range(patch.stack.window.size):
        source = source_plane(&patch.stack, image, n, layer)
        if source < 0:
            fill(to + layer * patch.layer_pitch, patch.layer_pitch, vzero())
        else:
            copy_layer(to + layer * patch.layer_pitch, patch, image, source, first_channel, top, left)


cdef inline idx terms_of(const Patch* patch) noexcept nogil:
    return patch.channels * patch.stack.window.size * patch.y.window.size * patch.x.window.size


cdef inline outlined list_taps(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const Patch* patch = &(<PatchJob*>context).patch
    cdef idx* taps = <idx*>(<PatchJob*>context).space.shared
    cdef idx channel, layer, corner, y, x
    for channel in range(patch.channels):
        for layer in range(patch.stack.window.size):
            corner = channel * patch.channel_pitch + layer * patch.layer_pitch
            for y in range(patch.y.window.size):
                for x in range(patch.x.window.size):
                    taps[0] = corner + y * patch.y.tap_pitch + x * patch.x.tap_pitch
                    taps += 1


cdef inline void add_tap_list(Job* job) noexcept nogil:
    """Adds a phase that writes, for each (channel, tap), its place in the patch into the shared scratch."""
    job.shared_bytes = terms_of(&(<PatchJob*>job.arguments).patch) * sizeof(idx)
    add_phase(job, list_taps, 1, 1)


cdef inline void list_rows(idx* starts, idx rows, idx row_step, idx columns, idx pixel_step) noexcept nogil:
    cdef idx y, x
    for y in range(rows):
        for x in range(columns):
            starts[y * columns + x] = y * row_step + x * pixel_step


cdef inline void list_pixels(idx* starts, const Patch* patch, idx rows, idx columns) noexcept nogil:
    list_rows(starts, rows, patch.y.output_pitch, columns, patch.x.output_pitch)
