"""Binds a recorded list of Jobs to the arrays of one call, and runs it."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastnorm._native.runtime._pool cimport (
    Workspace, empty, empty_with_strides, return_workspace, take_workspace)
from fastnorm._native.platform.clock cimport now
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase
from fastnorm._native.platform.sanitizer cimport SANITIZED, set_usable
cimport fastnorm.executor.arena as binding
cimport fastnorm.executor.interpreter as interpreter
from fastnorm.executor.arena cimport Gap, Instruction, LifetimeEvent, evaluate, lay_out
from fastnorm.executor.interpreter cimport (
    EncodedArray, EncodedStep, Interpreter, address_of, axes_of, next_array, resume)
from fastnorm.executor.signatures.runner cimport WriteNumbersCall, read_write_numbers_call

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    """
    #define array_over(dtype, rank, shape, strides, data) \
        PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, data, NPY_ARRAY_WRITEABLE, NULL)
    """
    cnp.ndarray array_over(cnp.dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data)

# A register that takes an axis's length, or an element, of an input.
cdef struct Symbol:
    int64_t register, input, place, is_element

cdef struct WriteNumbersJob:
    Scratch space
    WriteNumbersCall call

cdef enum:
    # A long cache's presents lie side by side in chunks of this size. Unlike each alone, a chunk has huge
    # pages, which cost an eighth as much to touch first, and a longer cache can use it again.
    CHUNK = 32 << 20

# Empty buffers have this address, since null marks an array that was left out.
cdef char nowhere[64]

OPERATIONS = {
    "+": <int>binding.ADD, "*": <int>binding.MULTIPLY, "quotient": <int>binding.DIVIDE,
    "scaled": <int>binding.SCALE, "==": <int>binding.IS_ZERO, "!=": <int>binding.IS_NOT_ZERO,
    ">=": <int>binding.IS_NOT_NEGATIVE}
STEP_KINDS = {
    "kernel": <int>interpreter.KERNEL, "python": <int>interpreter.PYTHON, "skip": <int>interpreter.SKIP,
    "skip unless": <int>interpreter.SKIP_UNLESS, "loop": <int>interpreter.LOOP,
    "loop end": <int>interpreter.LOOP_END}


cdef void write_numbers_worker(void* arguments, Py_ssize_t _start, Py_ssize_t _stop,
                               int _thread) noexcept nogil:
    cdef const WriteNumbersCall* call = &(<WriteNumbersJob*>arguments).call
    cdef Py_ssize_t i
    for i in range(call.values_count):
        (<int64_t*>call.out.data)[i] = call.values[i]


cdef void bind_write_numbers(const Call* call, Job* job) noexcept nogil:
    (<WriteNumbersJob*>job.arguments).call = read_write_numbers_call(call)
    add_phase(job, write_numbers_worker, 1, 1)


write_numbers = <size_t>bind_write_numbers


cdef inline const int64_t* words(cnp.ndarray table) noexcept:
    return <const int64_t*>cnp.PyArray_DATA(table)


cdef cnp.ndarray array_owned_by(owner, cnp.dtype dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides,
                                void* data):
    Py_INCREF(dtype)
    cdef cnp.ndarray array = array_over(dtype, rank, shape, strides, data)
    cnp.set_array_base(array, owner)
    return array


cdef inline bint overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    """Both must be dense, in any order of their axes."""
    cdef size_t a_start = <size_t>cnp.PyArray_DATA(a), b_start = <size_t>cnp.PyArray_DATA(b)
    return max(a_start, b_start) < min(a_start + cnp.PyArray_NBYTES(a), b_start + cnp.PyArray_NBYTES(b))


cdef inline bint coincide(cnp.ndarray a, cnp.ndarray b) noexcept:
    return (cnp.PyArray_DATA(a) == cnp.PyArray_DATA(b) and cnp.PyArray_SAMESHAPE(a, b)
            and cnp.PyArray_IS_C_CONTIGUOUS(a) and cnp.PyArray_IS_C_CONTIGUOUS(b)
            and cnp.PyArray_EquivArrTypes(a, b))


cdef class Routine:
    """The tables that fastnorm.executor.recorder makes. Any number of threads may run it at once."""

    cdef cnp.ndarray registers, symbols, instructions, addresses, events, ports, steps, code, reals
    cdef tuple input_types, output_types
    cdef object functions, restaters, kept_alive

    def __init__(self, registers, symbols, instructions, addresses, events, ports, steps, code, reals,
                 input_types, output_types, functions, restaters, kept_alive):
        """`ports` encode the inputs, then the outputs. `addresses` point into what is `kept_alive`."""
        self.registers, self.symbols, self.instructions = registers, symbols, instructions
        self.addresses, self.events, self.ports = addresses, events, ports
        self.steps, self.code, self.reals = steps, code, reals
        self.input_types, self.output_types = input_types, output_types
        self.functions, self.restaters, self.kept_alive = functions, restaters, kept_alive

    def fits(self, arrays):
        return Invocation().bind(self, arrays)

    def peak_bytes(self, arrays):
        cdef Invocation invocation = Invocation()
        return invocation.peak if invocation.bind(self, arrays) else None

    def run(self, arrays, budget=None, cnp.ndarray seconds=None, int simulated_threads=0, list targets=None,
            dict presents=None, check=None):
        """Return the outputs, or None if the routine is not for such arrays.

        It adds each step's time to `seconds`: with `simulated_threads`, the least that so many would take.
        `targets` has an array or None for each output. `presents` has the places of a decoder's caches among
        the outputs, each with that of the input whose memory it may have, or -1. `check` is called at the
        start and in each pause, and may raise.
        """
        cdef Invocation invocation = Invocation()
        if not invocation.bind(self, arrays):
            return None
        invocation.presents = presents
        outputs = invocation.allocate(budget, invocation.usable_targets(targets) if targets else None)
        if seconds is not None:
            invocation.state.seconds = <double*>cnp.PyArray_DATA(seconds)
            invocation.state.simulated_threads = simulated_threads
        invocation.run_steps(budget, check)
        return outputs


cdef class Invocation:
    """The memory of one call. Arrays that are lent to Python keep it alive."""

    cdef Routine routine
    cdef Interpreter state
    cdef Workspace arena
    cdef object arrays, outputs
    cdef dict presents
    cdef cnp.ndarray chunk
    cdef Py_ssize_t chunk_used
    cdef int64_t* offsets
    cdef const EncodedArray* output_ports
    cdef int64_t arena_size
    cdef double peak

    def __dealloc__(self):
        PyMem_Free(self.state.registers)
        return_workspace(&self.state.scratch)
        return_workspace(&self.arena)

    cdef bint has_types(self) except -1:
        cdef const EncodedArray* port = <const EncodedArray*>words(self.routine.ports)
        cdef cnp.ndarray array
        if len(self.arrays) != len(self.routine.input_types):
            return False
        for given, dtype in zip(self.arrays, self.routine.input_types):
            if not cnp.PyArray_CheckExact(given):
                return False
            array = <cnp.ndarray>given
            if array.ndim != port.rank or not cnp.PyArray_ISALIGNED(array):
                return False
            if array.descr is not dtype and array.descr != dtype:
                return False
            port = next_array(port)
        self.output_ports = port
        return True

    cdef bint read_symbols(self) except -1:
        cdef const Symbol* symbol = <const Symbol*>words(self.routine.symbols)
        cdef cnp.ndarray array
        for _ in range(self.routine.symbols.shape[0]):
            array = <cnp.ndarray>self.arrays[symbol.input]
            if not symbol.is_element:
                self.state.registers[symbol.register] = array.shape[symbol.place]
            elif symbol.place < cnp.PyArray_SIZE(array):
                self.state.registers[symbol.register] = array.item(symbol.place)
            else:
                return False
            symbol += 1
        return True

    cdef bint has_axes(self, cnp.ndarray array, const EncodedArray* port) noexcept:
        cdef const int64_t* registers = self.state.registers
        cdef int axis
        for axis in range(port.rank):
            if array.shape[axis] != registers[axes_of(port)[axis].length]:
                return False
            if (array.shape[axis] > 1 and array.strides[axis] != registers[axes_of(port)[axis].stride]
                    and cnp.PyArray_SIZE(array)):
                return False
        return True

    cdef bint has_shapes(self) except -1:
        cdef const EncodedArray* port = <const EncodedArray*>words(self.routine.ports)
        cdef cnp.ndarray array
        for array in self.arrays:
            if not self.has_axes(array, port):
                return False
            self.state.addresses[port.buffer] = <char*>cnp.PyArray_DATA(array)
            port = next_array(port)
        return True

    cdef double bytes_of(self, const EncodedArray* port) noexcept:
        cdef double size = 1 << port.size_bits
        cdef int axis
        for axis in range(port.rank):
            size *= self.state.registers[axes_of(port)[axis].length]
        return size

    cdef bint bind(self, Routine routine, arrays) except -1:
        cdef Py_ssize_t registers = routine.registers.shape[0], buffers = routine.addresses.shape[0]
        cdef Interpreter* state = &self.state
        self.routine, self.arrays = routine, arrays
        if not self.has_types():
            return False
        state.registers = <int64_t*>PyMem_Malloc((registers + 4 * buffers + 2) * sizeof(int64_t))
        if not state.registers:
            raise MemoryError
        state.addresses = <char**>(state.registers + registers)
        self.offsets = state.registers + registers + buffers
        memcpy(state.registers, words(routine.registers), registers * sizeof(int64_t))
        memcpy(state.addresses, words(routine.addresses), buffers * sizeof(char*))
        cdef const Instruction* instructions = <const Instruction*>words(routine.instructions)
        if not (self.read_symbols() and evaluate(instructions, routine.instructions.shape[0], state.registers)
                and self.has_shapes()):
            return False
        self.peak = self.arena_size = lay_out(
            <const LifetimeEvent*>words(routine.events), routine.events.shape[0], state.registers,
            self.offsets, <Gap*>(self.offsets + buffers))
        cdef const EncodedArray* port = self.output_ports
        for _ in routine.output_types:
            self.peak, port = self.peak + self.bytes_of(port), next_array(port)
        state.steps, state.step_count = <const EncodedStep*>words(routine.steps), routine.steps.shape[0]
        state.code, state.reals = words(routine.code), <const double*>words(routine.reals)
        return True

    cdef void read_axes(self, const EncodedArray* encoded, cnp.npy_intp* shape,
                        cnp.npy_intp* strides) noexcept:
        cdef int axis
        for axis in range(encoded.rank):
            shape[axis] = self.state.registers[axes_of(encoded)[axis].length]
            strides[axis] = self.state.registers[axes_of(encoded)[axis].stride]

    cdef int take_arena_with_margins(self) except -1:
        """No two buffers share memory, and each is followed by some that the sanitizer guards."""
        cdef const LifetimeEvent* events = <const LifetimeEvent*>words(self.routine.events)
        cdef int64_t size, total = 64
        cdef Py_ssize_t at
        for at in range(self.routine.events.shape[0]):
            if not events[at].ends:
                size, self.offsets[events[at].buffer] = self.state.registers[events[at].size], total
                total += (size + min(size, 1 << 16) + 256) // 64 * 64
        take_workspace(&self.arena, total)
        set_usable(self.arena.data, total, False)
        for at in range(self.routine.events.shape[0]):
            size = self.state.registers[events[at].size]
            set_usable(self.arena.data + self.offsets[events[at].buffer], size, True)
        return 0

    cdef bint is_apart(self, list targets, Py_ssize_t place) except -1:
        """Whether a target shares no memory with another, or with an input but the one that it appends to."""
        cdef cnp.ndarray target = targets[place], other
        cdef Py_ssize_t at, appended = self.presents.get(place, -1) if self.presents else -1
        for at, other in enumerate(targets):
            if at != place and other is not None and overlap(target, other):
                return False
        for at, other in enumerate(self.arrays):
            if overlap(target, other) and not (at == appended and coincide(target, other)):
                return False
        return True

    cdef dict usable_targets(self, list targets):
        """Return, by their places, the targets that the steps can write. There are none unless all fit."""
        cdef const EncodedArray* port = self.output_ports
        cdef cnp.ndarray target
        cdef dict usable = {}
        for place, (target, dtype) in enumerate(zip(targets, self.routine.output_types, strict=True)):
            if target is not None:
                if target.ndim != port.rank or target.descr != dtype or not self.has_axes(target, port):
                    return {}
                if cnp.PyArray_ISBEHAVED(target) and self.is_apart(targets, place):
                    usable[place] = target
            port = next_array(port)
        return usable

    cdef bint suits_chunk(self, Py_ssize_t place, const EncodedArray* port) except -1:
        return place in self.presents and self.bytes_of(port) <= CHUNK // 4

    cdef double chunked_bytes(self) except -1:
        cdef const EncodedArray* port = self.output_ports
        cdef double total = 0
        for place in range(len(self.routine.output_types)):
            total += self.bytes_of(port) if self.suits_chunk(place, port) else 0
            port = next_array(port)
        return total

    cdef cnp.ndarray in_chunk(self, cnp.dtype dtype, const EncodedArray* port, cnp.npy_intp* shape,
                              cnp.npy_intp* strides):
        cdef Py_ssize_t size = (<Py_ssize_t>self.bytes_of(port) + 63) // 64 * 64
        if self.chunk is None or self.chunk_used + size > CHUNK:
            self.chunk, self.chunk_used = empty((CHUNK,), cnp.PyArray_DescrFromType(cnp.NPY_UINT8)), 0
        cdef char* data = <char*>cnp.PyArray_DATA(self.chunk) + self.chunk_used
        self.chunk_used += size
        return array_owned_by(self.chunk, dtype, port.rank, shape, strides, data)

    cdef list allocate(self, budget, dict targets):
        cdef const EncodedArray* port = self.output_ports
        cdef const LifetimeEvent* event = <const LifetimeEvent*>words(self.routine.events)
        cdef cnp.npy_intp shape[64]
        cdef cnp.npy_intp strides[64]
        cdef cnp.ndarray array
        cdef Py_ssize_t place
        cdef double room = 2.0 ** 52 if budget is None else min(budget.left(), 2.0 ** 52)
        cdef bint chunks = self.presents and self.chunked_bytes() >= CHUNK // 2
        for array in targets.values() if targets else ():
            self.peak -= cnp.PyArray_NBYTES(array)
        if self.peak > room:
            if budget is None:
                raise MemoryError(f"cannot allocate {self.peak:.0f} bytes")
            raise budget.refusal(int(self.peak))
        self.state.most_scratch = <Py_ssize_t>(room - self.peak)
        if SANITIZED:
            self.take_arena_with_margins()
        elif self.arena_size:
            take_workspace(&self.arena, self.arena_size)
        for _ in range(self.routine.events.shape[0]):
            self.state.addresses[event.buffer] = (
                self.arena.data + self.offsets[event.buffer] if self.state.registers[event.size] else nowhere)
            event += 1
        self.outputs = []
        for dtype in self.routine.output_types:
            place = len(self.outputs)
            self.read_axes(port, shape, strides)
            if targets and place in targets:
                array = targets[place]
            elif chunks and self.suits_chunk(place, port):
                array = self.in_chunk(dtype, port, shape, strides)
            else:
                array = empty_with_strides(dtype, port.rank, shape, strides, self.bytes_of(port))
            self.state.addresses[port.buffer], port = <char*>cnp.PyArray_DATA(array), next_array(port)
            self.outputs.append(array)
        return self.outputs

    cdef int call_python(self) except -1:
        cdef const EncodedStep* step = self.state.steps + self.state.at
        cdef const EncodedArray* encoded = <const EncodedArray*>(self.state.code + step.code)
        cdef cnp.npy_intp shape[64]
        cdef cnp.npy_intp strides[64]
        cdef char* data
        cdef double began = now()
        function, dtypes = self.routine.functions[step.target]
        arrays = []
        for dtype in dtypes:
            if dtype is None:
                arrays.append(None)
            else:
                self.read_axes(encoded, shape, strides)
                data = address_of(&self.state, encoded)
                arrays.append(array_owned_by(self, dtype, encoded.rank, shape, strides, data))
            encoded = next_array(encoded)
        numbers = [self.state.registers[(<const int64_t*>encoded)[i]] for i in range(step.numbers)]
        try:
            function(arrays, numbers)
        except (ValueError, IndexError) as error:
            self.fail(error)
        if self.state.seconds:
            self.state.seconds[self.state.at] += now() - began
        self.state.at += 1
        return 0

    cdef int fail(self, error) except -1:
        restate = self.routine.restaters[self.state.at]
        raise error if restate is None else restate(error)

    cdef int run_steps(self, budget, check) except -1:
        cdef Interpreter* state = &self.state
        while state.at < state.step_count:
            if check is not None:
                check()
            with nogil:
                resume(state)
            if state.stop == interpreter.WANTS_PYTHON:
                self.call_python()
            elif state.stop == interpreter.WANTS_SCRATCH:
                if state.scratch_size > state.most_scratch and budget is not None:
                    raise budget.refusal(int(self.peak) + state.scratch_size)
                return_workspace(&state.scratch)
                take_workspace(&state.scratch, state.scratch_size)
            elif state.stop == interpreter.OUT_OF_RANGE:
                self.fail(IndexError(f"index {state.bad_index} is out of range"))
            PyErr_CheckSignals()
        return 0
