# A convolution's output stage: it adds the bias and the residual, activates, stores, and runs the epilogue.

from fastnorm._native.common.activation cimport Activation, activate
from fastnorm._native.common.image cimport Image, address, image_of, size_of
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.common.spans cimport over_span
from fastnorm._native.conv.activations cimport activate_cheaply, is_smooth
from fastnorm._native.runtime.job cimport Call, Job, Program, View, outlined, set_work
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, vec, vget, vget_spaced, vload, vload_some, vput, vput_spaced,
    vtranspose)
from fastnorm.executor.signatures.convolution cimport ConvCall

cdef struct ConvOutput:
    Image out
    Image residual  # in the layout of `out`; may be null
    const real* bias
    Activation activation
    const Program* program  # the epilogue; may be null
    const View* program_views


cdef inline outlined start_convolution(const Call* call, const ConvCall* conv, Job* job, Image* x,
                                       ConvOutput* stage) noexcept nogil:
    x[0] = image_of(conv.x, conv.x_is_planar)
    stage.out = image_of(conv.out, conv.out_is_planar)
    stage.residual = image_of(conv.residual, conv.out_is_planar)
    stage.bias = <const real*>conv.bias.data
    stage.activation = Activation(conv.activation.kind, conv.activation.slope)
    stage.program, stage.program_views = call.program, call.program_views
    # Trained weights often hold subnormal values, and on many processors each costs over a hundred cycles.
    # float64 is chosen for exactness.
    job.flushes = not IS_DOUBLE


cdef inline int set_work_each(Job* job, const Call* call, const ConvOutput* stage,
                              double cost) noexcept nogil:
    """`cost` is that of one output."""
    return set_work(job, call, size_of(&stage.out) * (cost + (stage.program.cost if stage.program else 0)))


cdef inline outlined epilogue_on_box(const ConvOutput* stage, idx n, idx channel, idx channels, idx top,
                                     idx rows, idx left, idx columns) noexcept nogil:
    """Runs the epilogue, which must be there, over outputs that have just been written."""
    cdef idx[5] first = [n // stage.out.depth, channel, n % stage.out.depth, 0, 0]
    cdef idx[5] counts = [1, channels, 1, 0, 0]
    cdef int y = stage.program_views.rank - 2
    first[y], first[y + 1], counts[y], counts[y + 1] = top, left, rows, columns
    stage.program.over_box(stage.program, stage.program_views, first, counts)


cdef inline outlined epilogue_on_pixels(const ConvOutput* stage, idx channel, idx channels, idx start,
                                        idx stop) noexcept nogil:
    """Runs the epilogue over pixels that are numbered through the whole batch."""
    cdef idx first[5]
    cdef idx counts[5]
    first[1], counts[1] = channel, channels
    over_span(stage.program, stage.program_views, first, counts, 0b11101, start, stop)


cdef inline outlined epilogue_on_rows(const ConvOutput* stage, idx start, idx stop) noexcept nogil:
    """Runs the epilogue over rows that are numbered through all planes, but not those of a volume."""
    cdef idx first[4]
    cdef idx counts[4]
    first[3], counts[3] = 0, stage.out.width
    over_span(stage.program, stage.program_views, first, counts, 0b0111, start, stop)


cdef inline const elem* residual_at(const ConvOutput* stage, idx n, idx channel, idx y, idx x) noexcept nogil:
    return address(&stage.residual, n, channel, y, x) if stage.residual.data else NULL


cdef inline void store_output(elem* out, const elem* residual, idx at, vec value, idx count,
                              Activation activation) noexcept nogil:
    if residual:
        value = value + vget(residual + at, count)
    vput(out + at, activate(value, activation), count)


cdef inline void emit_pixels(const ConvOutput* stage, const real* block, idx pitch, idx n, idx first_channel,
                             idx channels, idx y, idx x, idx pixels, idx spacing) noexcept nogil:
    cdef OutputRows rows = OutputRows(block, stage.bias + first_channel,
                                      residual_at(stage, n, first_channel, y, x),
                                      address(&stage.out, n, first_channel, y, x), pixels, channels, pitch,
                                      spacing * stage.residual.pixel_step, spacing * stage.out.pixel_step)
    write_output_rows(&rows, stage.activation)


cdef inline void write_square(const ConvOutput* stage, elem* out, const elem* residual, vec* square,
                              idx pixels) noexcept nogil:
    cdef idx step = stage.out.channel_step, residual_step = stage.residual.channel_step, i
    if residual:
        for i in range(LANES):
            square[i] = square[i] + vget(residual + i * residual_step, pixels)
    activate_cheaply(LANES, 1, square, stage.activation)
    for i in range(LANES):
        vput(out + i * step, square[i], pixels)


cdef inline outlined emit_planes(const ConvOutput* stage, const real* block, idx pitch, idx n,
                                 idx first_channel, idx channels, idx y, idx x, idx pixels,
                                 idx spacing) noexcept nogil:
    cdef bint is_plain = spacing == 1 and not is_smooth(stage.activation)
    cdef vec square[LANES]
    cdef vec spilled[LANES]
    cdef vec bias
    cdef elem* out
    cdef const elem* residual
    cdef idx c, p, i
    for c from 0 <= c < channels by LANES:
        bias = vload_some(stage.bias + first_channel + c, channels - c)
        out = address(&stage.out, n, first_channel + c, y, x)
        residual = residual_at(stage, n, first_channel + c, y, x)
        for p from 0 <= p < pixels by LANES:
            for i in range(LANES):
                square[i] = vload(block + (p + i) * pitch + c) + bias
            vtranspose(square)
            if is_plain and min(channels - c, pixels - p) >= LANES:
                write_square(stage, out + p, residual + p if residual else NULL, square, LANES)
            elif is_plain and channels - c >= LANES and sizeof(vec) == 64:  # AVX-512 has quick masked stores
                write_square(stage, out + p, residual + p if residual else NULL, square, pixels - p)
            else:
                # A copy, because a variable index would keep `square` out of registers.
                for i in range(LANES):
                    spilled[i] = square[i]
                store_square(stage, out + p * spacing, residual + p * spacing if residual else NULL, spilled,
                             min(channels - c, LANES), pixels - p, spacing)


cdef inline outlined store_square(const ConvOutput* stage, elem* out, const elem* residual, const vec* rows,
                                  idx count, idx pixels, idx spacing) noexcept nogil:
    cdef Activation activation = stage.activation
    cdef idx step = stage.out.channel_step, residual_step = stage.residual.channel_step, i
    cdef vec value
    for i in range(count):
        value = rows[i] + vget_spaced(residual + i * residual_step, spacing, pixels) if residual else rows[i]
        if spacing == 1:
            vput(out + i * step, activate(value, activation), pixels)
        else:
            vput_spaced(out + i * step, spacing, activate(value, activation), pixels)


cdef inline void emit(const ConvOutput* stage, const real* block, idx pitch, idx n, idx first_channel,
                      idx channels, idx y, idx x, idx pixels, idx spacing) noexcept nogil:
    """Write a run of pixels from block[pixel][channel], which is readable in whole squares of LANES."""
    if stage.out.planar:
        emit_planes(stage, block, pitch, n, first_channel, channels, y, x, pixels, spacing)
    else:
        emit_pixels(stage, block, pitch, n, first_channel, channels, y, x, pixels, spacing)
