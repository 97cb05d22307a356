# The last pass of a convolution: bias, residual and activation, and the way into the result's layout.

cdef struct Epilogue:
    Image out
    Image residual  # in the layout of `out`; may be null
    const real* bias
    Activation activation


cdef Epilogue epilogue_of(out, bint planar, bias, residual, tuple activation):
    return Epilogue(image_of(out, planar), image_of(residual, planar), <const real*>data_of(bias),
                    activation_of(activation))


cdef inline const elem* residual_at(const Epilogue* last, idx n, idx channel, idx y, idx x) noexcept nogil:
    return address(&last.residual, n, channel, y, x) if last.residual.data else NULL


cdef inline void finish(elem* out, const elem* residual, idx at, vec value, idx count,
                        Activation activation) noexcept nogil:
    if residual:
        value = value + vget(residual + at, count)
    vput(out + at, activate(value, activation), count)


cdef void emit_pixels(const Epilogue* last, const real* block, idx pitch, idx n, idx first_channel,
                      idx channels, idx y, idx x, idx pixels, idx spacing) noexcept nogil:
    cdef Activation activation = last.activation
    cdef const real* bias = last.bias + first_channel
    cdef elem* out = address(&last.out, n, first_channel, y, x)
    cdef const elem* residual = residual_at(last, n, first_channel, y, x)
    cdef idx c, _pixel
    for _pixel in range(pixels):
        for c from 0 <= c < channels by LANES:
            finish(out, residual, c, vload(block + c) + vload_some(bias + c, channels - c), channels - c,
                   activation)
        block += pitch
        out += spacing * last.out.pixel_step
        if residual:
            residual += spacing * last.residual.pixel_step


cdef void emit_planes(const Epilogue* last, const real* block, idx pitch, idx n, idx first_channel,
                      idx channels, idx y, idx x, idx pixels, idx spacing) noexcept nogil:
    cdef Activation activation = last.activation
    cdef idx step = last.out.channel_step, residual_step = last.residual.channel_step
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
            if min(channels - c, pixels - p) >= LANES and activation.kind <= LEAKY_RELU and spacing == 1:
                if residual:
                    for i in range(LANES):
                        square[i] = square[i] + vget(residual + i * residual_step + p, LANES)
                for i in range(LANES):
                    vput(out + i * step + p, rectify(square[i], activation), LANES)
            else:
                # A copy, because a variable index would keep `square` out of registers.
                for i in range(LANES):
                    spilled[i] = square[i]
                finish_square(last, out + p * spacing, residual + p * spacing if residual else NULL, spilled,
                              min(channels - c, LANES), pixels - p, spacing)


cdef void finish_square(const Epilogue* last, elem* out, const elem* residual, const vec* rows, idx count,
                        idx pixels, idx spacing) noexcept nogil:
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
