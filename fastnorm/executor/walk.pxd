# The walk through a routine's steps, without the GIL. It stops whenever it needs Python.

from libc.stdint cimport int64_t

from fastnorm._native.platform.clock cimport now
from fastnorm._native.runtime._launch cimport SMALL_SCRATCH, start_call
from fastnorm._native.runtime._pool cimport Workspace, grow_workspace, poison
from fastnorm._native.runtime._team cimport deserves_team, perform, scratch_bytes, simulate, with_team
from fastnorm._native.runtime.job cimport (
    MOST_NUMBERS, MOST_VIEWS, Binder, Call, ElementType, Job, Program, View, bind, outlined)

cdef enum Kind:
    KERNEL, PYTHON, SKIP, SKIP_UNLESS, LOOP, LOOP_END

cdef enum Stop:
    FINISHED, WANTS_TEAM, WANTS_PYTHON, WANTS_SCRATCH, WANTS_SIGNALS, OUT_OF_RANGE

cdef enum:
    # Work between looks at the clock, and what a step counts as at the least.
    WORK_BETWEEN_LOOKS = 1 << 21
    LEAST_WORK = 1024

# At `code` stand its operands, each followed by its axes, and then the registers of its numbers.
cdef struct Step:
    int64_t kind
    int64_t target  # a binder, the number of a Python function, or the step to go on with
    int64_t program, reals, code, operands, numbers

# `offset` and `advance` are registers, as are the axes' fields. All count bytes.
cdef struct Operand:
    int64_t buffer, offset, advance, type, size_bits, rank

cdef struct Axis:
    int64_t length, stride

cdef struct Walk:
    const Step* steps
    const int64_t* code
    const double* reals
    int64_t* registers
    char** addresses
    Py_ssize_t at, step_count
    int64_t turn, turns  # of the loop that it is in
    Stop stop
    long long bad_index
    bint has_team
    double work, next_pause
    Workspace scratch
    Py_ssize_t scratch_size, most_scratch
    double* seconds  # of each step; may be null
    int rehearsed_threads  # if not 0, `seconds` are what so many threads would take at best


cdef inline char* address_of(const Walk* walk, const Operand* operand) noexcept nogil:
    return (walk.addresses[operand.buffer] + walk.registers[operand.offset]
            + walk.turn * walk.registers[operand.advance])


cdef inline const Axis* axes_of(const Operand* operand) noexcept nogil:
    return <const Axis*>(operand + 1)


cdef inline const Operand* after(const Operand* operand) noexcept nogil:
    return <const Operand*>(axes_of(operand) + operand.rank)


cdef inline void fill_call(const Walk* walk, const Step* step, Call* call, View* view,
                           Py_ssize_t* numbers) noexcept nogil:
    cdef const Operand* operand = <const Operand*>(walk.code + step.code)
    cdef const int64_t* registers = walk.registers
    cdef int i, _number
    call.view_count, call.number_count, call.reals = step.operands, step.numbers, walk.reals + step.reals
    for _number in range(step.operands):
        view.data, view.type, view.rank = address_of(walk, operand), <ElementType>operand.type, operand.rank
        view.itemsize = 1 << operand.size_bits
        for i in range(operand.rank):
            view.shape[i] = registers[axes_of(operand)[i].length]
            view.steps[i] = registers[axes_of(operand)[i].stride] >> operand.size_bits
        operand, view = after(operand), view + 1
    for i in range(step.numbers):
        numbers[i] = registers[(<const int64_t*>operand)[i]]
    call.program = <const Program*><size_t>step.program
    if step.program:
        call.program_views = view - call.program.views


cdef inline Py_ssize_t follow(Walk* walk, const Step* step) noexcept nogil:
    """The step after one that only steers."""
    cdef const Operand* operand = <const Operand*>(walk.code + step.code)
    cdef bint jumps = True
    if step.kind == SKIP_UNLESS:
        jumps = not address_of(walk, operand)[0]
    elif step.kind == LOOP:
        walk.turns = walk.registers[walk.code[step.code]]
        jumps = walk.turns <= 0
    elif step.kind == LOOP_END:
        jumps = walk.turn + 1 < walk.turns
        walk.turn = walk.turn + 1 if jumps else 0
    return step.target if jumps else walk.at + 1


cdef inline Stop take_steps(Walk* walk) noexcept nogil:
    cdef View views[MOST_VIEWS]
    cdef Py_ssize_t numbers[MOST_NUMBERS]
    cdef char small[SMALL_SCRATCH + 64]
    cdef char* scratch
    cdef const Step* step
    cdef Call call
    cdef Job job
    cdef double began = 0
    start_call(&call)
    call.views, call.numbers, call.threads = views, numbers, walk.rehearsed_threads or call.threads
    while walk.at < walk.step_count:
        step = walk.steps + walk.at
        if step.kind == PYTHON:
            return WANTS_PYTHON
        if step.kind != KERNEL:
            walk.at = follow(walk, step)
            continue
        if walk.seconds:
            began = now()
        fill_call(walk, step, &call, views, numbers)
        bind(<Binder><size_t>step.target, &call, &job)
        if job.team > 1 and not (walk.has_team or walk.rehearsed_threads) and deserves_team(job.work):
            walk.work = job.work
            return WANTS_TEAM
        walk.scratch_size = scratch_bytes(&job)
        if walk.scratch_size <= SMALL_SCRATCH:
            scratch = small + (-<size_t>&small[0]) % 64
            poison(scratch, walk.scratch_size)
        elif walk.scratch_size <= walk.most_scratch and grow_workspace(&walk.scratch, walk.scratch_size):
            scratch = walk.scratch.data
        else:
            return WANTS_SCRATCH
        if walk.rehearsed_threads:
            began = now() - began
            walk.seconds[walk.at] += began + simulate(&job, scratch)
        else:
            walk.bad_index = perform(&job, scratch)
            if walk.bad_index:
                return OUT_OF_RANGE
            if walk.seconds:
                walk.seconds[walk.at] += now() - began
        walk.at += 1
        walk.work += job.work + <double>LEAST_WORK
        if walk.work > <double>WORK_BETWEEN_LOOKS:
            walk.work = 0
            if not walk.next_pause:
                walk.next_pause = now() + 0.05
            elif now() > walk.next_pause:
                walk.next_pause = 0
                return WANTS_SIGNALS
    return FINISHED


cdef inline outlined walk_on(void* context) noexcept nogil:
    (<Walk*>context).stop = take_steps(<Walk*>context)


cdef inline Stop go_on(Walk* walk) noexcept nogil:
    """The team is woken by the first step that wants it, and then stays awake."""
    walk.has_team = False
    walk_on(walk)
    if walk.stop == WANTS_TEAM:
        walk.has_team = True
        with_team(walk_on, walk, walk.work)
    return walk.stop
