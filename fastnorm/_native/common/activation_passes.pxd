# Activations on their own, and their gradients. Arrays are dense and in one order.

from fastnorm._native.common.activation cimport (
    ABREAST, GELU, GELU_TANH, LEAKY_RELU, RELU, SIGMOID, SILU, Activation, activate, exps_negative,
    normal_cdfs, smooth_activations, tanh_gate)
from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, Worker, add_phase, elements_of, outlined)
from fastnorm._native.simd.vector cimport LANES, elem, idx, vabs, vec, vfma, vget, vless, vput, vsplat, vzero
from fastnorm.executor.signatures.activations cimport (
    ActivationBackwardCall, ActivationCall, read_activation_backward_call, read_activation_call)
from fastnorm.executor.signatures.base cimport FusedActivation

cdef enum:
    ACTIVATION_TASK = 2048  # elements

cdef struct ActivationJob:
    Scratch space
    const elem* x
    const elem* operand  # the addend, which may be null, or the output's gradient
    elem* out
    idx size
    Activation activation


cdef inline vec preactivation(const ActivationJob* job, idx at, idx count) noexcept nogil:
    cdef vec value = vget(job.x + at, count)
    return value + vget(job.operand + at, count) if job.operand else value


cdef inline outlined activation_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef ActivationJob job = (<ActivationJob*>context)[0]
    cdef idx at = start * ACTIVATION_TASK, end = min(stop * ACTIVATION_TASK, job.size)
    cdef vec values[ABREAST]
    cdef int i
    while SILU <= job.activation.kind <= GELU_TANH and at + ABREAST * LANES <= end:
        for i in range(ABREAST):
            values[i] = preactivation(&job, at + i * LANES, LANES)
        smooth_activations(values, ABREAST, job.activation.kind)
        for i in range(ABREAST):
            vput(job.out + at + i * LANES, values[i], LANES)
        at += ABREAST * LANES
    # ReLU is so cheap that choosing the activation for each vector would slow it down.
    while job.activation.kind == RELU and not job.operand and at + ABREAST * LANES <= end:
        for i in range(ABREAST):
            values[i] = activate(vget(job.x + at + i * LANES, LANES), Activation(RELU, 0))
        for i in range(ABREAST):
            vput(job.out + at + i * LANES, values[i], LANES)
        at += ABREAST * LANES
    while at < end:
        vput(job.out + at, activate(preactivation(&job, at, end - at), job.activation), end - at)
        at += LANES


cdef inline void gelu_gradients(vec* grads, const vec* x, int count) noexcept nogil:
    cdef vec cdfs[ABREAST]
    cdef vec bells[ABREAST]
    cdef int i
    for i in range(count):
        cdfs[i], bells[i] = x[i], x[i] * x[i] * vsplat(-0.5)
    exps_negative(bells, count)
    normal_cdfs(cdfs, count)
    for i in range(count):
        grads[i] = grads[i] * vfma(x[i] * vsplat(0.3989422804014327), bells[i], cdfs[i])


cdef inline void gated_gradients(vec* grads, const vec* x, int count, int kind) noexcept nogil:
    """For the activations that are made of a sigmoid, whose value and complement share one division."""
    cdef vec one = vsplat(1), large, small, factor
    cdef vec powers[ABREAST]
    cdef int i
    for i in range(count):
        powers[i] = -vabs(tanh_gate(x[i], 1) if kind == GELU_TANH else x[i])
    exps_negative(powers, count)
    for i in range(count):
        large = one / (one + powers[i])
        small = powers[i] * large
        factor = vless(x[i], vzero(), large, small)
        if kind == GELU_TANH:
            factor = vless(vabs(x[i]), vsplat(20), vfma(tanh_gate(x[i], 3), factor, one), one)
        elif kind != SIGMOID:
            factor = vfma(x[i], factor, one)
        grads[i] = grads[i] * vless(x[i], vzero(), small, large) * factor


cdef inline void write_gradients(const ActivationJob* job, idx at, int vectors, idx count) noexcept nogil:
    """Each of the vectors has `count` elements."""
    cdef vec grads[ABREAST]
    cdef vec x[ABREAST]
    cdef int i, kind = job.activation.kind
    for i in range(vectors):
        grads[i], x[i] = vget(job.operand + at + i * LANES, count), vget(job.x + at + i * LANES, count)
    if kind == GELU:
        gelu_gradients(grads, x, vectors)
    elif kind != RELU and kind != LEAKY_RELU:
        gated_gradients(grads, x, vectors, kind)
    else:
        for i in range(vectors):
            grads[i] = vless(vzero(), x[i], grads[i],
                             vzero() if kind == RELU else grads[i] * vsplat(job.activation.slope))
    for i in range(vectors):
        vput(job.out + at + i * LANES, grads[i], count)


cdef inline outlined activation_gradient_worker(void* context, idx start, idx stop,
                                                int _thread) noexcept nogil:
    cdef ActivationJob job = (<ActivationJob*>context)[0]
    cdef idx at = start * ACTIVATION_TASK, end = min(stop * ACTIVATION_TASK, job.size)
    while at + ABREAST * LANES <= end:
        write_gradients(&job, at, ABREAST, LANES)
        at += ABREAST * LANES
    while at < end:
        write_gradients(&job, at, 1, end - at)
        at += LANES


cdef inline void bind_activation_job(const Call* call, Job* base, Worker worker, const View* x,
                                     const View* operand, const View* out,
                                     FusedActivation activation) noexcept nogil:
    cdef ActivationJob* job = <ActivationJob*>base.arguments
    job.x, job.operand, job.out = <elem*>x.data, <elem*>operand.data, <elem*>out.data
    job.size, job.activation = elements_of(x), Activation(activation.kind, activation.slope)
    set_light_work(base, call, job.size * (3.0 if job.activation.kind > LEAKY_RELU else 1))
    add_phase(base, worker, ceil_div(job.size, ACTIVATION_TASK), GRAIN // ACTIVATION_TASK)


cdef inline outlined bind_activation(const Call* call, Job* job) noexcept nogil:
    cdef ActivationCall given = read_activation_call(call)
    bind_activation_job(call, job, activation_worker, given.x, given.addend, given.out, given.activation)


cdef inline outlined bind_activation_backward(const Call* call, Job* job) noexcept nogil:
    cdef ActivationBackwardCall given = read_activation_backward_call(call)
    bind_activation_job(call, job, activation_gradient_worker, given.x, given.grad_output, given.grad_input,
                        given.activation)
