# Activations on their own, their gradients, and softmax. Arrays are dense and in one order.

cdef struct Pointwise:
    const elem* x
    const elem* other  # added to x, or the gradient; may be null
    elem* out
    idx size
    Activation activation


cdef void activation_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Pointwise job = (<Pointwise*>context)[0]
    cdef idx at, end = min(stop * GRAIN, job.size)
    cdef vec value
    for at from start * GRAIN <= at < end by LANES:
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


cdef void activation_gradient_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Pointwise job = (<Pointwise*>context)[0]
    cdef idx at, end = min(stop * GRAIN, job.size)
    cdef vec grad
    for at from start * GRAIN <= at < end by LANES:
        grad = vget(job.other + at, end - at)
        vput(job.out + at, activation_gradient(grad, vget(job.x + at, end - at), job.activation), end - at)


cdef map_elements(Worker worker, x, other, out, tuple activation):
    cdef Pointwise job = Pointwise(<elem*>data_of(x), <elem*>data_of(other), <elem*>data_of(out), x.size,
                                   activation_of(activation))
    cdef int team = team_for(job.size * (3.0 if job.activation.kind > LEAKY_RELU else 1))
    with nogil:
        run(worker, &job, ceil_div(job.size, GRAIN), 1, team)


cdef struct Softmax:
    const elem* x
    elem* out
    idx length


cdef inline void softmax_row(const elem* x, elem* out, idx length) noexcept nogil:
    cdef vec largest = vsplat(get(x)), total = vzero(), value
    cdef double sum = 0
    cdef idx at
    for at from 0 <= at < length by LANES:
        # Lanes past the end count as the maximum so far.
        value = vless(vzero(), vkeep(vsplat(1), length - at), vget(x + at, length - at), largest)
        largest = vmax(largest, value)
    largest = vsplat(vlargest(largest))
    for at from 0 <= at < length by LANES:
        value = exp_negative(vget(x + at, length - at) - largest)
        total = total + vkeep(value, length - at)
        if not IS_HALF:
            vput(out + at, value, length - at)
        if (at + LANES) % (16 * LANES) == 0:
            sum, total = sum + vsum(total), vzero()
    total = vsplat(1 / (sum + vsum(total)))
    for at from 0 <= at < length by LANES:
        value = exp_negative(vget(x + at, length - at) - largest) if IS_HALF else vget(out + at, length - at)
        vput(out + at, value * total, length - at)


cdef void softmax_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef Softmax job = (<Softmax*>context)[0]
    cdef idx row
    for row in range(start, stop):
        softmax_row(job.x + row * job.length, job.out + row * job.length, job.length)
