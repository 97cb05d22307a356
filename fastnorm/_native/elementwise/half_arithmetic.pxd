# One arithmetic operation on dense arrays of a half type, converted in registers.
#
# The machine converts through buffers, which doubles the time of so short a program.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.sharing cimport set_light_work
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, add_phase, elements_of, outlined
from fastnorm._native.simd.bits cimport vmin
from fastnorm._native.simd.vector cimport LANES, elem, get, idx, vec, vget, vmax, vput, vsplat
from fastnorm.executor.signatures.activations cimport HalfArithmeticCall, read_half_arithmetic_call

cdef enum:
    HALF_ADD, HALF_MULTIPLY, HALF_SUBTRACT, HALF_DIVIDE, HALF_SUBTRACT_FROM, HALF_DIVIDE_INTO
    HALF_MAXIMUM, HALF_MINIMUM

cdef enum:
    HALF_TASK = 4096  # elements

cdef struct HalfArithmeticJob:
    Scratch space
    HalfArithmeticCall call


cdef inline vec half_operation(int operation, vec x, vec y) noexcept nogil:
    if operation == HALF_ADD:
        return x + y
    elif operation == HALF_MULTIPLY:
        return x * y
    elif operation == HALF_SUBTRACT:
        return x - y
    elif operation == HALF_DIVIDE:
        return x / y
    elif operation == HALF_MAXIMUM:
        return vmax(x, y)
    elif operation == HALF_MINIMUM:
        return vmin(x, y)
    return y - x if operation == HALF_SUBTRACT_FROM else y / x


cdef inline void half_run(int operation, elem* out, const elem* x, const elem* y, bint is_scalar,
                          idx count) noexcept nogil:
    cdef vec scalar = vsplat(get(y))
    cdef idx at, whole = count // LANES * LANES
    for at from 0 <= at < whole by LANES:
        vput(out + at, half_operation(operation, vget(x + at, LANES),
                                      scalar if is_scalar else vget(y + at, LANES)), LANES)
    if whole < count:
        count -= whole
        vput(out + whole, half_operation(operation, vget(x + whole, count),
                                         scalar if is_scalar else vget(y + whole, count)), count)


cdef inline outlined half_arithmetic_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef HalfArithmeticCall call = (<HalfArithmeticJob*>context).call
    cdef idx period = elements_of(call.y), count
    cdef idx at = start * HALF_TASK, end = min(stop * HALF_TASK, elements_of(call.x))
    cdef idx offset = at % period
    cdef const elem* x
    cdef const elem* y
    cdef elem* out
    while at < end:
        count = end - at if period == 1 else min(end - at, period - offset)
        out, x, y = <elem*>call.out.data + at, <elem*>call.x.data + at, <elem*>call.y.data + offset
        if call.operation == HALF_ADD:
            half_run(HALF_ADD, out, x, y, period == 1, count)
        elif call.operation == HALF_MULTIPLY:
            half_run(HALF_MULTIPLY, out, x, y, period == 1, count)
        elif call.operation == HALF_SUBTRACT:
            half_run(HALF_SUBTRACT, out, x, y, period == 1, count)
        elif call.operation == HALF_MAXIMUM:
            half_run(HALF_MAXIMUM, out, x, y, period == 1, count)
        elif call.operation == HALF_MINIMUM:
            half_run(HALF_MINIMUM, out, x, y, period == 1, count)
        else:
            half_run(call.operation, out, x, y, period == 1, count)
        at, offset = at + count, 0


cdef inline outlined bind_half_arithmetic(const Call* call, Job* base) noexcept nogil:
    cdef HalfArithmeticJob* job = <HalfArithmeticJob*>base.arguments
    job.call = read_half_arithmetic_call(call)
    cdef idx size = elements_of(job.call.x)
    set_light_work(base, call, size)
    add_phase(base, half_arithmetic_worker, ceil_div(size, HALF_TASK), GRAIN // HALF_TASK)
