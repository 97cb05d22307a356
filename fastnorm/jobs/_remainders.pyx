"""What 3x3 weights have beyond their Winograd form, in a byte each.

Undoing the transform gives a weight but for rounding. Its remainder is the number of floats in between.
"""

from libc.math cimport fabs
from libc.stdint cimport int8_t, int32_t, int64_t

from fastnorm._native.system.job cimport Call, Job, Scratch, add_phase, elements_of, scratch_of, set_work

# In place of a remainder that no byte holds.
cdef enum:
    MISSING = -128

cdef union Number:
    float value
    int32_t bits

cdef struct Remainders:
    Scratch space
    Number* weight  # [output channel][channel][3][3], as the remainders are
    int8_t* remainders
    const float* form  # as blas/winograd_filters.pxd writes it
    Py_ssize_t outputs, channels, points, chunk, panel, padded
    float scales[9]
    bint restores


cdef inline void estimate(const Remainders* job, const float* form, Py_ssize_t plane, Py_ssize_t width,
                          Number* near) noexcept nogil:
    """near[tap][lane]. The outer taps are the values at 0 and infinity, the middle one that at +p less -p."""
    cdef Py_ssize_t row = job.points * plane, tap, lane, other
    cdef Py_ssize_t[3] places = [0, 1, job.points - 1]
    cdef const float* at
    cdef float scale
    for tap in range(9):
        at, scale = form + places[tap // 3] * row + places[tap % 3] * plane, job.scales[tap]
        other = row if tap // 3 == 1 else plane
        for lane in range(width):
            if tap == 4:
                near[lane].value = scale * (
                    (at[lane] - at[lane + plane]) - (at[lane + row] - at[lane + row + plane]))
            else:
                near[lane].value = scale * (at[lane] - at[lane + other] if tap % 2 else at[lane])
        near += width


cdef inline void one_filter(const Remainders* job, const Number* near, Py_ssize_t width,
                            Py_ssize_t first) noexcept nogil:
    cdef Number* weight = job.weight + first
    cdef int8_t* remainders = job.remainders + first
    cdef int64_t gap
    cdef int tap
    for tap in range(9):
        if job.restores:
            weight[tap].bits = <int32_t>(<int64_t>near.bits + remainders[tap])
        else:
            gap = <int64_t>weight[tap].bits - near.bits
            # A tiny estimate could come out otherwise on a thread that flushes subnormal numbers.
            remainders[tap] = <int8_t>gap if -128 < gap < 128 and fabs(near.value) > 1e-15 else MISSING
        near += width


cdef void worker(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Remainders* job = <Remainders*>context
    cdef Py_ssize_t channels = job.channels, index, panel, chunk, width, plane, channel, lane
    cdef Number* near = <Number*>scratch_of(&job.space, thread)
    cdef const float* form
    for index in range(start, stop):
        panel, chunk = index * job.panel, index * job.panel // job.chunk * job.chunk
        width, plane = min(job.panel, job.padded - panel), min(job.chunk, job.padded - chunk) * channels
        form = job.form + (chunk * job.points * job.points + panel - chunk) * channels
        for channel in range(channels):
            estimate(job, form + channel * width, plane, width, near)
            for lane in range(min(width, job.outputs - panel)):
                one_filter(job, near + lane, width, ((panel + lane) * channels + channel) * 9)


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
    for i in range(9):
        own.scales[i] = 1 / (call.reals[i // 3] * call.reals[i % 3])
    set_work(job, call, 4.0 * elements_of(&call.views[0]))
    job.thread_bytes = 9 * own.panel * sizeof(Number)
    add_phase(job, worker, (own.outputs + own.panel - 1) // own.panel, 1)


missing = MISSING
remainders = <size_t>bind_remainders
