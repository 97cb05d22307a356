"""What 3x3 weights have beyond their Winograd form, in a byte each.

Undoing the transform gives a weight but for rounding. Its remainder is the number of floats in between.
"""

from libc.math cimport fabsf
from libc.stdint cimport int8_t, uint32_t

from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, elements_of, scratch_of, set_work

cdef enum:
    # In place of a remainder that no byte holds.
    MISSING = -128
    # A task takes so many channels of a panel. Its outputs' estimates lie an odd number of lines apart.
    BLOCK = 64
    PITCH = 9 * BLOCK + 16

cdef union Number:
    float value
    uint32_t bits

cdef struct Remainders:
    Scratch space
    Number* weight  # [output channel][channel][3][3], as the remainders are
    int8_t* remainders
    const float* form  # as blas/winograd_filters.pxd writes it
    Py_ssize_t outputs, channels, points, chunk, panel, padded, blocks
    float scales[9]
    bint restores


cdef inline void estimate(const Remainders* job, const float* form, Py_ssize_t plane, Py_ssize_t width,
                          Number* near) noexcept nogil:
    """For one channel. Outer taps are the values at 0 and infinity, the middle one that at +p less -p."""
    cdef Py_ssize_t row = job.points * plane, tap, lane, other
    cdef Py_ssize_t[3] places = [0, 1, job.points - 1]
    cdef const float* at
    cdef float scale
    for tap in range(9):
        at, scale = form + places[tap // 3] * row + places[tap % 3] * plane, job.scales[tap]
        other = row if tap // 3 == 1 else plane
        if tap == 4:
            for lane in range(width):
                near[lane * PITCH + tap].value = scale * (
                    (at[lane] - at[lane + plane]) - (at[lane + row] - at[lane + row + plane]))
        elif tap % 2:
            for lane in range(width):
                near[lane * PITCH + tap].value = scale * (at[lane] - at[lane + other])
        else:
            for lane in range(width):
                near[lane * PITCH + tap].value = scale * at[lane]


cdef inline void subtract(int8_t* remainders, const Number* weight, const Number* near,
                          Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t at
    cdef uint32_t gap
    cdef bint fits
    for at in range(count):
        gap = weight[at].bits - near[at].bits
        # A tiny estimate could come out otherwise on a thread that flushes subnormal numbers.
        fits = gap + 127u < 255u and fabsf(near[at].value) > <float>1e-15
        remainders[at] = <int8_t>gap if fits else MISSING


cdef inline void add(Number* weight, const int8_t* remainders, const Number* near,
                     Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(count):
        weight[at].bits = near[at].bits + <uint32_t>remainders[at]


cdef void worker(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Remainders* job = <Remainders*>context
    cdef Py_ssize_t channels = job.channels, index, panel, chunk, width, plane, first, count
    cdef Py_ssize_t channel, lane, at
    cdef Number* near = <Number*>scratch_of(&job.space, thread)
    cdef const float* form
    for index in range(start, stop):
        panel, first = index // job.blocks * job.panel, index % job.blocks * BLOCK
        chunk, count = panel // job.chunk * job.chunk, min(<Py_ssize_t>BLOCK, channels - first)
        width, plane = min(job.panel, job.padded - panel), min(job.chunk, job.padded - chunk) * channels
        form = job.form + (chunk * job.points * job.points + panel - chunk) * channels
        for channel in range(count):
            estimate(job, form + (first + channel) * width, plane, width, near + 9 * channel)
        for lane in range(min(width, job.outputs - panel)):
            at = ((panel + lane) * channels + first) * 9
            if job.restores:
                add(job.weight + at, job.remainders + at, near + lane * PITCH, 9 * count)
            else:
                subtract(job.remainders + at, job.weight + at, near + lane * PITCH, 9 * count)


cdef void bind_remainders(const Call* call, Job* job) noexcept nogil:
    """Views: the dense weights, remainders and form. Numbers: the points, the outputs in a chunk and in
    a panel, and whether to write the weights instead of the remainders. Reals: the gain of each tap."""
    cdef Remainders* own = <Remainders*>job.arguments
    cdef int i
    own.weight, own.remainders = <Number*>call.views[0].data, <int8_t*>call.views[1].data
    own.form = <float*>call.views[2].data
    own.outputs, own.channels = call.views[0].shape[0], call.views[0].shape[1]
    own.points, own.chunk, own.panel, own.restores = (
        call.numbers[0], call.numbers[1], call.numbers[2], call.numbers[3])
    own.padded = elements_of(&call.views[2]) // (own.channels * own.points * own.points)
    own.blocks = (own.channels + BLOCK - 1) // BLOCK
    for i in range(9):
        own.scales[i] = 1 / (call.reals[i // 3] * call.reals[i % 3])
    set_work(job, call, 4.0 * elements_of(&call.views[0]))
    job.thread_bytes = PITCH * own.panel * sizeof(Number)
    add_phase(job, worker, (own.outputs + own.panel - 1) // own.panel * own.blocks, 1)


missing = MISSING
remainders = <size_t>bind_remainders
