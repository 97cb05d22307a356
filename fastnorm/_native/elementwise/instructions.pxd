# The machine's instructions. They work on an accumulator of CHUNK lanes, which stays in registers.
#
# Their other arguments are slots, each the address of a chunk: first those of the views, then the
# constants, then the temporaries. Truth is 1 or 0, in the program's compute type.

from libc cimport math
from libc.stdint cimport int64_t, uint8_t, uint64_t

cimport fastnorm._native.common.activation as activation
cimport fastnorm._native.elementwise.functions as functions
from fastnorm._native.elementwise.tiles cimport READERS, WRITERS
from fastnorm._native.simd.bits cimport (
    vand, vany, vat_most, vint, vint_add, vint_is_equal, vint_is_less, vint_multiply, vint_subtract,
    vis_at_most, vis_equal, vis_less, vis_unequal, vmin, vor, vselect, vxor)
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, elem, idx, real, vabs, vat_least, vec, vless, vload, vmax, vrelu, vsplat, vsqrt, vstore,
    vwrite, vzero)
from fastnorm._native.runtime.job cimport Binder, Program, outlined

cdef extern from *:
    """
    #define CHUNK (8 * LANES)
    """
    enum:
        CHUNK

cdef enum:
    VECTORS = 8  # in a chunk
    NO_SLOT = 255
    MOST_ARRAYS = 16
    MOST_INSTRUCTIONS = 256
    MOST_CONSTANTS = 40
    MOST_TEMPORARIES = 40

cdef enum Operation:
    # These are done in registers.
    FINISH, ADD, SUBTRACT, SUBTRACT_FROM, MULTIPLY, DIVIDE, DIVIDE_INTO, MAXIMUM, MINIMUM, AT_LEAST, AT_MOST
    RELU, SQUARE, SQRT, AND, OR, XOR, LESS, LESS_EQUAL, EQUAL, NOT_EQUAL
    REPLACE_IF_LESS, KEEP_IF_LESS  # if a < b, take c; or take c unless a < b
    # These are done in memory, by a call.
    CAST  # to the ElementType `b`, and back
    SILU, GELU, SIGMOID, GELU_TANH, RINT, FLOOR
    EXP, EXPM1, LOG, LOG1P, TANH, ERF, EXPIT, SIN, COS, POWER
    INT_ADD, INT_SUBTRACT, INT_MULTIPLY, INT_EQUAL, INT_LESS, INT_REPLACE_IF_LESS
    INT_FLOOR_DIVIDE, INT_REMAINDER, INT_FMOD, INT_LEFT_SHIFT, INT_RIGHT_SHIFT

cdef struct Instruction:
    uint8_t operation
    uint8_t load, keep  # where the accumulator comes from beforehand, and goes afterwards; or NO_SLOT
    uint8_t a, b, c

# A chunk for each constant follows it, from the next cache line on.
cdef struct Code:
    Program head
    Binder bind
    int constants, temporaries
    bint integers
    int reads  # a bit for each view
    Instruction instructions[MOST_INSTRUCTIONS]


cdef inline real* constants_of(const Code* code) noexcept nogil:
    return <real*>(<char*>code + (sizeof(Code) + 63) // 64 * 64)


cdef inline vec sine_of_any(int operation, const real* angles) noexcept nogil:
    cdef vec x = vload(angles), value = functions.sine(x, operation == COS)
    cdef real lanes[LANES]
    cdef int i
    if not vany(vis_less(vsplat(functions.LARGEST_ANGLE), vabs(x))):
        return value
    vstore(lanes, value)
    for i in range(LANES):
        if math.fabs(angles[i]) > functions.LARGEST_ANGLE:
            lanes[i] = math.cos(angles[i]) if operation == COS else math.sin(angles[i])
    return vload(lanes)


cdef inline vec in_vectors(int operation, const real* lanes, const real* a) noexcept nogil:
    cdef vec x = vload(lanes)
    if operation == SILU:
        return activation.smooth_activation(x, activation.SILU)
    elif operation == GELU:
        return activation.smooth_activation(x, activation.GELU)
    elif operation == SIGMOID:
        return activation.sigmoid(x)
    elif operation == GELU_TANH:
        return activation.smooth_activation(x, activation.GELU_TANH)
    elif operation == RINT:
        return functions.nearest(x)
    elif operation == FLOOR:
        return functions.round_down(x)
    elif operation == EXP:
        return functions.exponential(x)
    elif operation == EXPM1:
        return functions.exponential_minus_one(x)
    elif operation == LOG:
        return functions.logarithm(x)
    elif operation == LOG1P:
        return functions.logarithm_of_one_plus(x)
    elif operation == TANH:
        return functions.hyperbolic_tangent(x)
    elif operation == ERF:
        return functions.error_function(x)
    elif operation == EXPIT:
        return functions.logistic(x)
    elif operation == POWER:
        return functions.power(x, vload(a))
    return sine_of_any(operation, lanes)


cdef inline void map_vectors(int operation, real* x, const real* a, idx count) noexcept nogil:
    cdef idx i
    for i from 0 <= i < count by LANES:
        vstore(x + i, in_vectors(operation, x + i, a + i))


cdef inline vec of_integers(int operation, vec x, vec a, const real* b, const real* c) noexcept nogil:
    if operation == INT_ADD:
        return vint_add(x, a)
    elif operation == INT_SUBTRACT:
        return vint_subtract(x, a)
    elif operation == INT_MULTIPLY:
        return vint_multiply(x, a)
    elif operation == INT_EQUAL:
        return vand(vint_is_equal(x, a), vint(1))
    elif operation == INT_LESS:
        return vand(vint_is_less(x, a), vint(1))
    return vselect(vint_is_less(a, vload(b)), vload(c), x)


cdef inline int64_t of_scalar_integers(int operation, int64_t x, int64_t y) noexcept nogil:
    if operation == INT_LEFT_SHIFT:
        return <int64_t>(<uint64_t>x << y) if 0 <= y < 64 else 0
    if operation == INT_RIGHT_SHIFT:
        return x >> (y if 0 <= y < 64 else 63)
    if y == 0 or y == -1:
        return <int64_t>(<uint64_t>x * <uint64_t>y) if operation == INT_FLOOR_DIVIDE else 0
    cdef int64_t rest = x % y
    cdef bint overshot = rest != 0 and (rest < 0) != (y < 0)
    if operation == INT_FLOOR_DIVIDE:
        return x // y - overshot
    return rest + y if overshot and operation == INT_REMAINDER else rest


cdef inline outlined run_in_memory(const Instruction* instruction, real* x, real** slots, bint integers,
                                   idx count) noexcept nogil:
    cdef int operation = instruction.operation
    cdef const real* a = slots[instruction.a]
    cdef double narrow[CHUNK]
    cdef idx i
    if operation == CAST:
        WRITERS[integers][instruction.b](narrow, x, 1, count)
        READERS[integers][instruction.b](x, narrow, 1, count)
    elif IS_DOUBLE and operation >= INT_FLOOR_DIVIDE:
        for i in range(count):
            (<int64_t*>x)[i] = of_scalar_integers(operation, (<int64_t*>x)[i], (<const int64_t*>a)[i])
    elif IS_DOUBLE and operation >= INT_ADD:
        for i from 0 <= i < count by LANES:
            vstore(x + i, of_integers(operation, vload(x + i), vload(a + i), slots[instruction.b] + i,
                                      slots[instruction.c] + i))
    # A loop for each function keeps its constants in registers.
    elif operation == SILU:
        map_vectors(SILU, x, a, count)
    elif operation == GELU:
        map_vectors(GELU, x, a, count)
    elif operation == SIGMOID:
        map_vectors(SIGMOID, x, a, count)
    elif operation == GELU_TANH:
        map_vectors(GELU_TANH, x, a, count)
    elif operation == RINT:
        map_vectors(RINT, x, a, count)
    elif operation == FLOOR:
        map_vectors(FLOOR, x, a, count)
    elif operation == EXP:
        map_vectors(EXP, x, a, count)
    elif operation == EXPM1:
        map_vectors(EXPM1, x, a, count)
    elif operation == LOG:
        map_vectors(LOG, x, a, count)
    elif operation == LOG1P:
        map_vectors(LOG1P, x, a, count)
    elif operation == TANH:
        map_vectors(TANH, x, a, count)
    elif operation == ERF:
        map_vectors(ERF, x, a, count)
    elif operation == EXPIT:
        map_vectors(EXPIT, x, a, count)
    elif operation == POWER:
        map_vectors(POWER, x, a, count)
    else:
        map_vectors(SIN if operation == SIN else COS, x, a, count)


cdef inline vec in_registers(Operation operation, vec x, vec a) noexcept nogil:
    if operation == ADD:
        return x + a
    elif operation == SUBTRACT:
        return x - a
    elif operation == SUBTRACT_FROM:
        return a - x
    elif operation == MULTIPLY:
        return x * a
    elif operation == DIVIDE:
        return x / a
    elif operation == DIVIDE_INTO:
        return a / x
    elif operation == MAXIMUM:
        return vmax(x, a)
    elif operation == MINIMUM:
        return vmin(x, a)
    elif operation == AT_LEAST:
        return vat_least(a, x)
    elif operation == AT_MOST:
        return vat_most(a, x)
    elif operation == RELU:
        return vrelu(x)
    elif operation == SQUARE:
        return x * x
    elif operation == SQRT:
        return vsqrt(x)
    elif operation == AND:
        return vand(x, a)
    elif operation == OR:
        return vor(x, a)
    elif operation == XOR:
        return vxor(x, a)
    elif operation == LESS:
        return vand(vis_less(x, a), vsplat(1))
    elif operation == LESS_EQUAL:
        return vand(vis_at_most(x, a), vsplat(1))
    elif operation == EQUAL:
        return vand(vis_equal(x, a), vsplat(1))
    return vand(vis_unequal(x, a), vsplat(1))


cdef inline void each(Operation operation, vec* x, const real* a) noexcept nogil:
    cdef int i
    for i in range(VECTORS):
        x[i] = in_registers(operation, x[i], vload(a + i * LANES))


cdef inline void choose(bint replaces, vec* x, const real* a, const real* b, const real* c) noexcept nogil:
    cdef int i
    cdef vec choice
    for i in range(VECTORS):
        choice = vload(c + i * LANES)
        x[i] = vless(vload(a + i * LANES), vload(b + i * LANES), choice if replaces else x[i],
                     x[i] if replaces else choice)


cdef inline void load(vec* x, const real* source) noexcept nogil:
    cdef int i
    for i in range(VECTORS):
        x[i] = vload(source + i * LANES)


cdef inline void store(real* to, const vec* x, bint stream) noexcept nogil:
    cdef int i
    for i in range(VECTORS):
        vwrite(<elem*>(to + i * LANES), x[i], LANES, stream)


cdef inline void run_chunk(const Code* code, real** slots, idx count, bint stream) noexcept nogil:
    cdef const Instruction* instruction = &code.instructions[0]
    cdef vec x[VECTORS]
    cdef vec spilled[VECTORS]
    cdef const real* a
    cdef int operation, i
    for i in range(VECTORS):
        x[i] = vzero()
    while True:
        operation, a = instruction.operation, slots[instruction.a]
        if instruction.load != NO_SLOT:
            load(x, slots[instruction.load])
        if operation == FINISH:
            break
        elif operation == ADD:
            each(ADD, x, a)
        elif operation == SUBTRACT:
            each(SUBTRACT, x, a)
        elif operation == SUBTRACT_FROM:
            each(SUBTRACT_FROM, x, a)
        elif operation == MULTIPLY:
            each(MULTIPLY, x, a)
        elif operation == DIVIDE:
            each(DIVIDE, x, a)
        elif operation == DIVIDE_INTO:
            each(DIVIDE_INTO, x, a)
        elif operation == MAXIMUM:
            each(MAXIMUM, x, a)
        elif operation == MINIMUM:
            each(MINIMUM, x, a)
        elif operation == AT_LEAST:
            each(AT_LEAST, x, a)
        elif operation == AT_MOST:
            each(AT_MOST, x, a)
        elif operation == RELU:
            each(RELU, x, a)
        elif operation == SQUARE:
            each(SQUARE, x, a)
        elif operation == SQRT:
            each(SQRT, x, a)
        elif operation == AND:
            each(AND, x, a)
        elif operation == OR:
            each(OR, x, a)
        elif operation == XOR:
            each(XOR, x, a)
        elif operation == LESS:
            each(LESS, x, a)
        elif operation == LESS_EQUAL:
            each(LESS_EQUAL, x, a)
        elif operation == EQUAL:
            each(EQUAL, x, a)
        elif operation == NOT_EQUAL:
            each(NOT_EQUAL, x, a)
        elif operation == REPLACE_IF_LESS:
            choose(True, x, a, slots[instruction.b], slots[instruction.c])
        elif operation == KEEP_IF_LESS:
            choose(False, x, a, slots[instruction.b], slots[instruction.c])
        else:
            store(<real*>spilled, x, False)
            run_in_memory(instruction, <real*>spilled, slots, code.integers, count)
            load(x, <real*>spilled)
        if instruction.keep != NO_SLOT:
            store(slots[instruction.keep], x, False)
        instruction += 1
    if stream:
        store(slots[0], x, True)
    else:
        store(slots[0], x, False)


cdef inline void repeat_operation(Operation operation, const Instruction* instruction, real** slots,
                                  const idx* advances, const idx* skips, idx rows,
                                  idx columns) noexcept nogil:
    """Run a whole program of one operation on two views, with their addresses in registers."""
    cdef int first = instruction.load, second = instruction.a
    cdef const real* a = slots[first]
    cdef const real* b = slots[second]
    cdef real* out = slots[0]
    cdef idx a_advance = advances[first], b_advance = advances[second], _row, _at
    cdef vec x[VECTORS]
    for _row in range(rows):
        for _at from 0 <= _at < columns by CHUNK:
            load(x, a)
            each(operation, x, b)
            store(out, x, False)
            a, b, out = a + a_advance, b + b_advance, out + CHUNK
        a, b, out = a + skips[first], b + skips[second], out + skips[0]
    slots[0], slots[first], slots[second] = out, <real*>a, <real*>b


cdef inline bint run_single_operation(const Code* code, real** slots, const idx* advances, const idx* skips,
                                      idx rows, idx columns) noexcept nogil:
    """A Tensor's arithmetic has programs so short that stepping through them would take half the time."""
    cdef const Instruction* instruction = &code.instructions[0]
    if not (ADD <= instruction.operation <= MULTIPLY and instruction[1].operation == FINISH
            and instruction[1].load == NO_SLOT and code.head.views == 3 and advances[0] == CHUNK
            and 0 < instruction.load < 3 and instruction.a == 3 - instruction.load):
        return False
    if instruction.operation == ADD:
        repeat_operation(ADD, instruction, slots, advances, skips, rows, columns)
    elif instruction.operation == MULTIPLY:
        repeat_operation(MULTIPLY, instruction, slots, advances, skips, rows, columns)
    elif instruction.operation == SUBTRACT:
        repeat_operation(SUBTRACT, instruction, slots, advances, skips, rows, columns)
    else:
        return False
    return True


cdef inline outlined execute(const Code* code, real** slots, const idx* advances, const idx* skips, idx rows,
                             idx columns, bint stream) noexcept nogil:
    """A view's slot moves by its advance after each chunk, and also by its skip after each row."""
    cdef idx _row, left
    cdef int view, views = code.head.views
    if not stream and run_single_operation(code, slots, advances, skips, rows, columns):
        return
    for _row in range(rows):
        left = columns
        while left > 0:
            run_chunk(code, slots, min(left, CHUNK), stream)
            left -= CHUNK
            for view in range(views):
                slots[view] += advances[view]
        for view in range(views):
            slots[view] += skips[view]
