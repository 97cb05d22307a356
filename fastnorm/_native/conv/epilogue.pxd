# The last pass of a convolution: bias, residual, activation, the way into the result's layout, and a program.

from fastnorm._native.common.activation cimport Activation, activate
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.common.image cimport Image, address, image_of, size_of
from fastnorm._native.common.spans cimport over_span
from fastnorm._native.conv.rectifying cimport activate_cheaply, is_smooth
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, vec, vget, vget_spaced, vload, vload_some, vput, vput_spaced,
    vtranspose)
from fastnorm._native.runtime.job cimport Call, Job, Program, View, outlined, set_work

cdef struct Epilogue:
    Image out
    Image residual  # in the layout of `out`; may be null
    const real* bias
    Activation activation
    const Program* program  # may be null
    const View* program_views

# Every convolution is called with these views and numbers, and with the activation's slope.
cdef enum:
    X_VIEW, FILTERS_VIEW, BIAS_VIEW, RESIDUAL_VIEW, OUT_VIEW, OWN_VIEWS

cdef enum:
    X_PLANAR = 0
    OUT_PLANAR = 1
    ACTIVATION_KIND = 2
    WINDOW_DEEP = 3
    WINDOW_DOWN = 7
    WINDOW_ACROSS = 11
    OWN_NUMBERS = 15


cdef inline outlined start_convolution(const Call* call, Job* job, Image* x, Epilogue* last) noexcept nogil:
    cdef bint planar = call.numbers[OUT_PLANAR]
    x[0] = image_of(&call.views[X_VIEW], call.numbers[X_PLANAR])
    last.out = image_of(&call.views[OUT_VIEW], planar)
    last.residual = image_of(&call.views[RESIDUAL_VIEW], planar)
    last.bias = <const real*>call.views[BIAS_VIEW].data
    last.activation = Activation(call.numbers[ACTIVATION_KIND], call.reals[0])
    last.program, last.program_views = call.program, call.program_views
    # Trained weights often hold subnormal values, and on many processors each costs over a hundred cycles.
    # float64 is chosen for exactness.
    job.flushes = not IS_DOUBLE


cdef inline int set_work_each(Job* job, const Call* call, const Epilogue* last, double cost) noexcept nogil:
    """`cost` is that of one output."""
    return set_work(job, call, size_of(&last.out) * (cost + (last.program.cost if last.program else 0)))


cdef inline outlined follow_box(const Epilogue* last, idx n, idx channel, idx channels, idx top, idx rows,
                                idx left, idx columns) noexcept nogil:
    """Run the program, which must be there, over outputs that have just been written."""
    cdef idx[5] first = [n // last.out.depth, channel, n % last.out.depth, 0, 0]
    cdef idx[5] counts = [1, channels, 1, 0, 0]
    cdef int y = last.program_views.rank - 2
    first[y], first[y + 1], counts[y], counts[y + 1] = top, left, rows, columns
    last.program.over_box(last.program, last.program_views, first, counts)


cdef inline outlined follow_pixels(const Epilogue* last, idx channel, idx channels, idx start,
                                   idx stop) noexcept nogil:
    """The same for pixels that are numbered through the whole batch."""
    cdef idx first[5]
    cdef idx counts[5]
    first[1], counts[1] = channel, channels
    over_span(last.program, last.program_views, first, counts, 0b11101, start, stop)


cdef inline outlined follow_rows(const Epilogue* last, idx start, idx stop) noexcept nogil:
    """The same for rows that are numbered through all planes, but not those of a volume."""
    cdef idx first[4]
    cdef idx counts[4]
    first[3], counts[3] = 0, last.out.width
    over_span(last.program, last.program_views, first, counts, 0b0111, start, stop)


cdef inline const elem* residual_at(const Epilogue* last, idx n, idx channel, idx y, idx x) noexcept nogil:
    return address(&last.residual, n, channel, y, x) if last.residual.data else NULL


cdef inline void finish(elem* out, const elem* residual, idx at, vec value, idx count,
                        Activation activation) noexcept nogil:
    if residual:
        value = value + vget(residual + at, count)
    vput(out + at, activate(value, activation), count)


cdef inline void emit_pixels(const Epilogue* last, const real* block, idx pitch, idx n, idx first_channel,
                             idx channels, idx y, idx x, idx pixels, idx spacing) noexcept nogil:
    cdef OutputRows rows = OutputRows(block, last.bias + first_channel, residual_at(last, n, first_channel, y, x),
                          address(&last.out, n, first_channel, y, x), pixels, channels, pitch,
                          spacing * last.residual.pixel_step, spacing * last.out.pixel_step)
    write_output_rows(&rows, last.activation)


cdef inline void write_square(const Epilogue* last, elem* out, const elem* residual, vec* square,
                              idx pixels) noexcept nogil:
    cdef idx step = last.out.channel_step, residual_step = last.residual.channel_step, i
    if residual:
        for i in range(LANES):
            square[i] = square[i] + vget(residual + i * residual_step, pixels)
    activate_cheaply(LANES, 1, square, last.activation)
    for i in range(LANES):
        vput(out + i * step, square[i], pixels)


cdef inline outlined emit_planes(const Epilogue* last, const real* block, idx pitch, idx n, idx first_channel,
                                 idx channels, idx y, idx x, idx pixels, idx spacing) noexcept nogil:
    cdef bint is_plain = spacing == 1 and not is_smooth(last.activation)
    cdef vec square[LANES]
    cdef vec spilled[LANES]
    cdef vec bias
    cdef elem* out
    cdef const elem* residual
    cdef idx c, p, i
    for c from 0 <= c < channels by LANES:
        bias = vload_some(last.bias + first_channel + c, channels - c)
        out = address(&last.out, n, first_channel + c, y, x)
        residual = residual_at(last, n, first_channel + c, y, x)
        for p from 0 <= p < pixels by LANES:
            for i in range(LANES):
                square[i] = vload(block + (p + i) * pitch + c) + bias
            vtranspose(square)
            if is_plain and min(channels - c, pixels - p) >= LANES:
                write_square(last, out + p, residual + p if residual else NULL, square, LANES)
            elif is_plain and channels - c >= LANES and sizeof(vec) == 64:  # AVX-512 has quick masked stores
                write_square(last, out + p, residual + p if residual else NULL, square, pixels - p)
            else:
                # A copy, because a variable index would keep `square` out of registers.
                for i in range(LANES):
                    spilled[i] = square[i]
                finish_square(last, out + p * spacing, residual + p * spacing if residual else NULL, spilled,
                              min(channels - c, LANES), pixels - p, spacing)


cdef inline outlined finish_square(const Epilogue* last, elem* out, const elem* residual, const vec* rows,
                                   idx count, idx pixels, idx spacing) noexcept nogil:
    cdef Activation activation = last.activation
    cdef idx step = last.out.channel_step, residual_step = last.residual.channel_step, i
    cdef vec value
    for i in range(count):
        value = rows[i] + vget_spaced(residual + i * residual_step, spacing, pixels) if residual else rows[i]
        if spacing == 1:
            vput(out + i * step, activate(value, activation), pixels)
        else:
            vput_spaced(out + i * step, spacing, activate(value, activation), pixels)


cdef inline void emit(const Epilogue* last, const real* block, idx pitch, idx n, idx first_channel,
                      idx channels, idx y, idx x, idx pixels, idx spacing) noexcept nogil:
    """Write a run of pixels from block[pixel][channel], which is readable in whole squares of LANES."""
    if last.out.planar:
        emit_planes(last, block, pitch, n, first_channel, channels, y, x, pixels, spacing)
    else:
        emit_pixels(last, block, pitch, n, first_channel, channels, y, x, pixels, spacing)
