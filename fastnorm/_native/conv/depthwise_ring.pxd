# Depthwise convolution of one panel of channels, whose last few rows lie in a ring in the first cache.
#
# A ring's pixels adjoin. So they never crowd into a few cache sets, as those of a wide image do, and each
# load has a constant offset. The sums are those of depthwise_runs.pxd, bit for bit.

from fastnorm._native.common.activation cimport IDENTITY, Activation
from fastnorm._native.common.counting cimport clamp
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.conv.activations cimport activate_cheaply, activate_in_place, is_smooth
from fastnorm._native.conv.depthwise_runs cimport RUN, WIDEST_WINDOW, add_row
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport LANES, elem, idx, likely, real, vec, vload, vput, vzero

# What one row of outputs is made from.
cdef struct RingRow:
    const real* lines[WIDEST_WINDOW]  # the window's rows that are not padding, as [pixel][PANEL]
    idx rows, width  # how many lines there are, and their pixels
    idx left  # the first output's first tap, which is negative in the padding
    const real* weights  # [tap][PANEL], from the first line's taps on
    const real* bias
    Activation activation
    elem* out
    idx pixels, channels, out_step


cdef inline outlined write_part(const RingRow* row, const vec* sums, idx x, idx channel) noexcept nogil:
    """Write a run's last channels, which do not fill a vector."""
    cdef OutputRows rows = OutputRows(<const real*>sums, NULL, NULL, row.out + x * row.out_step + channel,
                                      min(row.pixels - x, RUN), row.channels - channel, LANES, 0,
                                      row.out_step)
    write_output_rows(&rows, Activation(IDENTITY, 0))


cdef inline void convolve_run(int size, int stride, const RingRow* row, idx x, idx channel,
                              unsigned long long present) noexcept nogil:
    cdef vec sums[RUN]
    cdef vec spilled[RUN]
    cdef vec weights[WIDEST_WINDOW]
    cdef const real* taps = row.weights + channel
    cdef idx offset = (row.left + x * stride) * PANEL + channel, step = row.out_step, line
    cdef idx count = row.pixels - x
    cdef elem* out = row.out + x * step + channel
    cdef int i
    for i in range(RUN):
        sums[i] = vzero()
    for line in range(row.rows):
        for i in range(size):
            weights[i] = vload(taps + i * PANEL)
        add_row(size, stride, sums, weights, <const elem*>(row.lines[line] + offset), PANEL, present, LANES)
        taps += size * PANEL
    for i in range(RUN):
        sums[i] = sums[i] + vload(row.bias + channel)
    activate_cheaply(RUN, 1, sums, row.activation)
    if likely(channel + LANES <= row.channels):
        for i in range(RUN):
            if likely(i < count):
                vput(out, sums[i], LANES)
            out += step
    else:
        for i in range(RUN):
            spilled[i] = sums[i]
        write_part(row, spilled, x, channel)


cdef inline void convolve_runs(int size, int stride, const RingRow* row) noexcept nogil:
    cdef idx x, channel, left, span = (RUN - 1) * stride + size
    cdef unsigned long long present
    for x from 0 <= x < row.pixels by RUN:
        left = row.left + x * stride
        present = (1ULL << clamp(row.width - left, 0, span)) - 1 & ~((1ULL << clamp(-left, 0, span)) - 1)
        for channel from 0 <= channel < row.channels by LANES:
            convolve_run(size, stride, row, x, channel, present)


cdef inline void convolve_at_stride(idx size, int stride, const RingRow* row) noexcept nogil:
    if size == 3:
        convolve_runs(3, stride, row)
    elif size == 5:
        convolve_runs(5, stride, row)
    else:
        convolve_runs(7, stride, row)


cdef inline outlined convolve_ring(const RingRow* row, idx size, idx stride) noexcept nogil:
    if stride == 1:
        convolve_at_stride(size, 1, row)
    else:
        convolve_at_stride(size, 2, row)
    if is_smooth(row.activation):
        activate_in_place(row.out, row.pixels, row.out_step, row.channels, row.activation.kind)
