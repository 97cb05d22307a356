# The gradient of a linear or nearest resize of a few signals, which would not repay tables of taps.
#
# A task has a range of the sources to itself, and walks the outputs that read it. The sums start at
# zero, and are in the compute type, so only the float32 and float64 builds are called.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.resize.coordinates cimport AxisMap, Sources, fill_sources, resolve_axis, sources_of
from fastnorm._native.runtime.job cimport Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work
from fastnorm._native.simd.vector cimport IS_HALF, idx, real
from fastnorm.executor.signatures.resize cimport SignalGradientCall, read_signal_gradient_call

cdef enum:
    TASK_SOURCES = 2048
    # Outputs whose sources are worked out at once.
    BATCH = 512

cdef struct Signals:
    Scratch space
    View dx, grad
    AxisMap axis

# The sources that a task may write.
cdef struct SourceRange:
    real* dx
    idx step, start, stop


cdef inline idx first_to_reach(const AxisMap* axis, idx source) noexcept nogil:
    """Returns the first output that reads this source or a later one."""
    cdef idx low = 0, high = axis.size, middle
    while low < high:
        middle = (low + high) // 2
        if sources_of(axis, middle)[1] < source:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline void add_within(SourceRange share, idx source, real term) noexcept nogil:
    if share.start <= source < share.stop:
        share.dx[source * share.step] += term


cdef inline void scatter_gradient(SourceRange share, const real* grad, idx step, Sources table, idx count,
                                  bint nearest) noexcept nogil:
    cdef real before = 0, after = 0, unity = 1
    cdef idx i
    for i in range(count):
        if nearest:
            before += grad[i * step]
        else:
            before += grad[i * step] * (unity - table.fraction[i])
            after += grad[i * step] * table.fraction[i]
        if i + 1 == count or table.before[i + 1] != table.before[i]:
            add_within(share, table.before[i], before)
            if not nearest:
                add_within(share, table.after[i], after)
            before = after = 0


cdef inline real* signal_of(const View* view, idx n, idx channel) noexcept nogil:
    return <real*>view.data + n * view.steps[0] + channel * view.steps[1]


cdef inline outlined signals_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Signals* job = <Signals*>context
    cdef idx befores[BATCH]
    cdef idx afters[BATCH]
    cdef real fractions[BATCH]
    cdef Sources table = Sources(&befores[0], &afters[0], &fractions[0])
    cdef idx step = job.grad.steps[2], task, lowest, end, first, count, n, channel
    cdef SourceRange share
    for task in range(start, stop):
        share = SourceRange(NULL, job.dx.steps[2], task * TASK_SOURCES, (task + 1) * TASK_SOURCES)
        lowest, end = first_to_reach(&job.axis, share.start), first_to_reach(&job.axis, share.stop + 1)
        for first from lowest <= first < end by BATCH:
            count = min(BATCH, end - first)
            fill_sources(table, &job.axis, first, count)
            for n in range(job.dx.shape[0]):
                for channel in range(job.dx.shape[1]):
                    share.dx = signal_of(&job.dx, n, channel)
                    scatter_gradient(share, signal_of(&job.grad, n, channel) + first * step, step, table,
                                     count, job.axis.nearest)


cdef inline outlined bind_signals_backward(const Call* call, Job* job) noexcept nogil:
    cdef Signals* signals = <Signals*>job.arguments
    cdef SignalGradientCall arguments = read_signal_gradient_call(call)
    if IS_HALF:
        return
    signals.dx, signals.grad = arguments.dx[0], arguments.grad[0]
    resolve_axis(&signals.axis, &arguments.axis)
    set_work(job, call, 8.0 * elements_of(&signals.grad))
    add_phase(job, signals_worker, ceil_div(signals.axis.length, TASK_SOURCES), 1)
