# Activations on their own, and their gradients. Arrays are dense and in one order.

from fastnorm._native.common.activation cimport (
    GELU, GELU_TANH, LEAKY_RELU, RELU, SIGMOID, Activation, activate, exp_negative, normal_cdf, sigmoid,
    tanh_gate)
from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.simd.vector cimport LANES, elem, idx, vabs, vec, vfma, vget, vless, vput, vsplat, vzero
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, Worker, add_phase, outlined

cdef enum:
    PIECE = 2048

cdef struct Pointwise:
    Scratch space
    const elem* x
    const elem* other  # added to x, or the gradient; may be null
    elem* out
    idx size
    Activation activation


cdef inline outlined activation_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Pointwise job = (<Pointwise*>context)[0]
    cdef idx at, end = min(stop * PIECE, job.size)
    cdef vec value
    for at from start * PIECE <= at < end by LANES:
        value = vget(job.x + at, end - at)
        if job.other:
            value = value + vget(job.other + at, end - at)
        vput(job.out + at, activate(value, job.activation), end - at)


cdef inline vec activation_gradient(vec grad, vec x, Activation activation) noexcept nogil:
    cdef vec gate, rest
    if activation.kind == RELU:
        return vless(vzero(), x, grad, vzero())
    if activation.kind == LEAKY_RELU:
        return vless(vzero(), x, grad, grad * vsplat(activation.slope))
    if activation.kind == GELU:
        return grad * vfma(x * vsplat(0.3989422804014327), exp_negative(x * x * vsplat(-0.5)), normal_cdf(x))
    if activation.kind == GELU_TANH:
        gate, rest = sigmoid(tanh_gate(x, 1)), sigmoid(-tanh_gate(x, 1))
        return grad * gate * vless(vabs(x), vsplat(20), vfma(tanh_gate(x, 3), rest, vsplat(1)), vsplat(1))
    gate, rest = sigmoid(x), sigmoid(-x)
    return grad * gate * (rest if activation.kind == SIGMOID else vfma(x, rest, vsplat(1)))


cdef inline outlined activation_gradient_worker(void* context, idx start, idx stop,
                                                int _thread) noexcept nogil:
    cdef Pointwise job = (<Pointwise*>context)[0]
    cdef idx at, end = min(stop * PIECE, job.size)
    cdef vec grad
    for at from start * PIECE <= at < end by LANES:
        grad = vget(job.other + at, end - at)
        vput(job.out + at, activation_gradient(grad, vget(job.x + at, end - at), job.activation), end - at)


cdef inline void bind_pass(const Call* call, Job* job, Worker worker) noexcept nogil:
    """The views are x, the other and the result; the numbers their size and the activation."""
    cdef Pointwise* pointwise = <Pointwise*>job.arguments
    pointwise.x, pointwise.other = <elem*>call.views[0].data, <elem*>call.views[1].data
    pointwise.out, pointwise.size = <elem*>call.views[2].data, call.numbers[0]
    pointwise.activation = Activation(call.numbers[1], call.reals[0])
    set_light_work(job, call, pointwise.size * (3.0 if pointwise.activation.kind > LEAKY_RELU else 1))
    add_phase(job, worker, ceil_div(pointwise.size, PIECE), GRAIN // PIECE)


cdef inline outlined bind_activation(const Call* call, Job* job) noexcept nogil:
    bind_pass(call, job, activation_worker)


cdef inline outlined bind_activation_backward(const Call* call, Job* job) noexcept nogil:
    bind_pass(call, job, activation_gradient_worker)
