# Interprets a routine's steps without the GIL, and stops whenever it needs Python.

from libc.stdint cimport int64_t

from fastnorm._native.platform.clock cimport now
from fastnorm._native.platform.sanitizer cimport SANITIZED
from fastnorm._native.runtime._launch cimport SMALL_SCRATCH, start_call
from fastnorm._native.runtime._pool cimport Workspace, grow_workspace, poison
from fastnorm._native.runtime._team cimport deserves_team, perform, scratch_bytes, simulate, with_team
from fastnorm._native.runtime.job cimport (
    MOST_NUMBERS, MOST_VIEWS, Binder, Call, ElementType, Job, Program, View, bind, outlined)

cdef enum StepKind:
    KERNEL, PYTHON, SKIP, SKIP_UNLESS, LOOP, LOOP_END

cdef enum StopReason:
    FINISHED, WANTS_TEAM, WANTS_PYTHON, WANTS_SCRATCH, WANTS_SIGNALS, OUT_OF_RANGE

cdef enum:
    # The work between two looks at the clock, and the least that a step counts as.
    WORK_BETWEEN_LOOKS = 1 << 21
    LEAST_WORK = 1024

# At `code` stand its arrays, each followed by its axes, and then the registers of its numbers.
cdef struct EncodedStep:
    int64_t kind
    int64_t target  # a binder, the number of a Python function, or the step to go on with
    int64_t program, reals, code, arrays, numbers

# `offset` and `advance` are registers, as are the axes' fields. All count bytes.
cdef struct EncodedArray:
    int64_t buffer, offset, advance, type, size_bits, rank

cdef struct EncodedAxis:
    int64_t length, stride

cdef struct Interpreter:
    const EncodedStep* steps
    const int64_t* code
    const double* reals
    int64_t* registers
    char** addresses
    Py_ssize_t at, step_count
    int64_t iteration, iterations  # of the loop that it is in
    StopReason stop
    long long bad_index
    bint has_team
    double work, next_pause
    Workspace scratch
    Py_ssize_t scratch_size, most_scratch
    Py_ssize_t thread_bytes  # how far apart the threads' scratch lies
    double* seconds  # of each step; may be null
    int simulated_threads  # if not 0, `seconds` are what so many threads would take at best


cdef inline char* address_of(const Interpreter* state, const EncodedArray* array) noexcept nogil:
    return (state.addresses[array.buffer] + state.registers[array.offset]
            + state.iteration * state.registers[array.advance])


cdef inline const EncodedAxis* axes_of(const EncodedArray* array) noexcept nogil:
    return <const EncodedAxis*>(array + 1)


cdef inline const EncodedArray* next_array(const EncodedArray* array) noexcept nogil:
    return <const EncodedArray*>(axes_of(array) + array.rank)


cdef inline void fill_call(const Interpreter* state, const EncodedStep* step, Call* call, View* view,
                           Py_ssize_t* numbers) noexcept nogil:
    cdef const EncodedArray* array = <const EncodedArray*>(state.code + step.code)
    cdef const int64_t* registers = state.registers
    cdef int i, _number
    call.view_count, call.number_count, call.reals = step.arrays, step.numbers, state.reals + step.reals
    for _number in range(step.arrays):
        view.data, view.type, view.rank = address_of(state, array), <ElementType>array.type, array.rank
        view.itemsize = 1 << array.size_bits
        for i in range(array.rank):
            view.shape[i] = registers[axes_of(array)[i].length]
            view.steps[i] = registers[axes_of(array)[i].stride] >> array.size_bits
        array, view = next_array(array), view + 1
    for i in range(step.numbers):
        numbers[i] = registers[(<const int64_t*>array)[i]]
    call.program = <const Program*><size_t>step.program
    if step.program:
        call.program_views = view - call.program.views


cdef inline Py_ssize_t step_after(Interpreter* state, const EncodedStep* step) noexcept nogil:
    """Return the place of the step that follows a jump or a loop's head or end."""
    cdef const EncodedArray* array = <const EncodedArray*>(state.code + step.code)
    cdef bint jumps = True
    if step.kind == SKIP_UNLESS:
        jumps = not address_of(state, array)[0]
    elif step.kind == LOOP:
        state.iterations = state.registers[state.code[step.code]]
        jumps = state.iterations <= 0
    elif step.kind == LOOP_END:
        jumps = state.iteration + 1 < state.iterations
        state.iteration = state.iteration + 1 if jumps else 0
    return step.target if jumps else state.at + 1


cdef inline void keep_scratch_in_place(Interpreter* state, Job* job) noexcept nogil:
    """Space the threads' scratch as in the steps before, so that each part stays in its own core's cache."""
    cdef Py_ssize_t needed = job.thread_bytes
    job.thread_bytes = state.thread_bytes = max(needed, state.thread_bytes)
    if scratch_bytes(job) > state.most_scratch:
        job.thread_bytes = needed


cdef inline StopReason take_steps(Interpreter* state) noexcept nogil:
    cdef View views[MOST_VIEWS]
    cdef Py_ssize_t numbers[MOST_NUMBERS]
    cdef char small[SMALL_SCRATCH + 64]
    cdef char* scratch
    cdef const EncodedStep* step
    cdef Call call
    cdef Job job
    cdef double began = 0
    start_call(&call)
    call.views, call.numbers, call.threads = views, numbers, state.simulated_threads or call.threads
    while state.at < state.step_count:
        step = state.steps + state.at
        if step.kind == PYTHON:
            return WANTS_PYTHON
        if step.kind != KERNEL:
            state.at = step_after(state, step)
            continue
        if state.seconds:
            began = now()
        fill_call(state, step, &call, views, numbers)
        bind(<Binder><size_t>step.target, &call, &job)
        if job.team > 1 and not (state.has_team or state.simulated_threads) and deserves_team(job.work):
            state.work = job.work
            return WANTS_TEAM
        if job.team > 1 and 0 < job.thread_bytes <= 2 * call.l2_bytes and not SANITIZED:
            keep_scratch_in_place(state, &job)
        state.scratch_size = scratch_bytes(&job)
        if state.scratch_size <= SMALL_SCRATCH:
            scratch = small + (-<size_t>&small[0]) % 64
            poison(scratch, state.scratch_size)
        elif state.scratch_size <= state.most_scratch and grow_workspace(&state.scratch, state.scratch_size):
            scratch = state.scratch.data
        else:
            return WANTS_SCRATCH
        if state.simulated_threads:
            began = now() - began
            state.seconds[state.at] += began + simulate(&job, scratch)
        else:
            state.bad_index = perform(&job, scratch)
            if state.bad_index:
                return OUT_OF_RANGE
            if state.seconds:
                state.seconds[state.at] += now() - began
        state.at += 1
        state.work += job.work + <double>LEAST_WORK
        if state.work > <double>WORK_BETWEEN_LOOKS:
            state.work = 0
            if not state.next_pause:
                state.next_pause = now() + 0.05
            elif now() > state.next_pause:
                state.next_pause = 0
                return WANTS_SIGNALS
    return FINISHED


cdef inline outlined run_steps(void* context) noexcept nogil:
    (<Interpreter*>context).stop = take_steps(<Interpreter*>context)


cdef inline StopReason resume(Interpreter* state) noexcept nogil:
    """The team is woken by the first step that wants it, and then stays awake."""
    state.has_team = False
    run_steps(state)
    if state.stop == WANTS_TEAM:
        state.has_team = True
        with_team(run_steps, state, state.work)
    return state.stop
