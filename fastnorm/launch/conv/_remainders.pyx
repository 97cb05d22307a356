"""What 3x3 weights have beyond their Winograd transform, in a byte each.

Undoing the transform gives a weight but for rounding. Its remainder is the number of floats in between.
"""

from libc.math cimport fabsf
from libc.stdint cimport int8_t, uint32_t

from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, elements_of, scratch_of, set_work
from fastnorm.executor.signatures.winograd cimport RemaindersCall, read_remainders_call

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
    const float* packed  # as blas/winograd_filters.pxd writes it
    Py_ssize_t outputs, channels, points, chunk, panel, padded, blocks
    float scales[9]
    bint restores


cdef inline void estimate(const Remainders* job, const float* packed, Py_ssize_t plane, Py_ssize_t width,
                          Number* estimates) noexcept nogil:
    """Estimates one channel's taps from the values at 0, at +p less -p, and at infinity."""
    cdef Py_ssize_t row = job.points * plane, tap, lane, opposite
    cdef Py_ssize_t[3] places = [0, 1, job.points - 1]
    cdef const float* at
    cdef float scale
    for tap in range(9):
        at, scale = packed + places[tap // 3] * row + places[tap % 3] * plane, job.scales[tap]
        opposite = row if tap // 3 == 1 else plane
        if tap == 4:
            for lane in range(width):
                estimates[lane * PITCH + tap].value = scale * (
                    (at[lane] - at[lane + plane]) - (at[lane + row] - at[lane + row + plane]))
        elif tap % 2:
            for lane in range(width):
                estimates[lane * PITCH + tap].value = scale * (at[lane] - at[lane + opposite])
        else:
            for lane in range(width):
                estimates[lane * PITCH + tap].value = scale * at[lane]


cdef inline void subtract(int8_t* remainders, const Number* weight, const Number* estimates,
                          Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t at
    cdef uint32_t gap
    cdef bint fits
    for at in range(count):
        gap = weight[at].bits - estimates[at].bits
        # A tiny estimate could come out otherwise on a thread that flushes subnormal numbers.
        fits = gap + 127u < 255u and fabsf(estimates[at].value) > <float>1e-15
        remainders[at] = <int8_t>gap if fits else MISSING


cdef inline void add(Number* weight, const int8_t* remainders, const Number* estimates,
                     Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(count):
        weight[at].bits = estimates[at].bits + <uint32_t>remainders[at]


cdef void worker(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Remainders* job = <Remainders*>context
    cdef Py_ssize_t channels = job.channels, index, panel, chunk, width, plane, first, count
    cdef Py_ssize_t channel, lane, at
    cdef Number* estimates = <Number*>scratch_of(&job.space, thread)
    cdef const float* packed
    for index in range(start, stop):
        panel, first = index // job.blocks * job.panel, index % job.blocks * BLOCK
        chunk, count = panel // job.chunk * job.chunk, min(<Py_ssize_t>BLOCK, channels - first)
        width, plane = min(job.panel, job.padded - panel), min(job.chunk, job.padded - chunk) * channels
        packed = job.packed + (chunk * job.points * job.points + panel - chunk) * channels
        for channel in range(count):
            estimate(job, packed + (first + channel) * width, plane, width, estimates + 9 * channel)
        for lane in range(min(width, job.outputs - panel)):
            at = ((panel + lane) * channels + first) * 9
            if job.restores:
                add(job.weight + at, job.remainders + at, estimates + lane * PITCH, 9 * count)
            else:
                subtract(job.remainders + at, job.weight + at, estimates + lane * PITCH, 9 * count)


cdef void bind_remainders(const Call* call, Job* job) noexcept nogil:
    cdef RemaindersCall given = read_remainders_call(call)
    cdef double[3] gains = [given.first_gain, given.middle_gain, given.last_gain]
    cdef Remainders* work = <Remainders*>job.arguments
    cdef int i
    work.weight, work.remainders = <Number*>given.weight.data, <int8_t*>given.remainders.data
    work.packed = <float*>given.packed.data
    work.outputs, work.channels = given.weight.shape[0], given.weight.shape[1]
    work.points, work.chunk, work.panel = given.points, given.chunk, given.panel
    work.restores = given.restores
    work.padded = elements_of(given.packed) // (work.channels * work.points * work.points)
    work.blocks = (work.channels + BLOCK - 1) // BLOCK
    for i in range(9):
        work.scales[i] = 1 / (gains[i // 3] * gains[i % 3])
    set_work(job, call, 4.0 * elements_of(given.weight))
    job.thread_bytes = PITCH * work.panel * sizeof(Number)
    add_phase(job, worker, (work.outputs + work.panel - 1) // work.panel * work.blocks, 1)


missing = MISSING
remainders = <size_t>bind_remainders
