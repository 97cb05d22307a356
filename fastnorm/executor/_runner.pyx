"""Binds a recorded list of Jobs to the arrays of one call, and runs it."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastnorm._native.runtime._pool cimport Workspace, empty_with_strides, return_workspace, take_workspace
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

    def run(self, arrays, budget=None, cnp.ndarray seconds=None, int simulated_threads=0):
        """Return the outputs, or None if the routine is not for such arrays.

        It adds each step's time to `seconds`: with `simulated_threads`, the least that so many would take.
        """
        cdef Invocation invocation = Invocation()
        if not invocation.bind(self, arrays):
            return None
        outputs = invocation.allocate(budget)
        if seconds is not None:
            invocation.state.seconds = <double*>cnp.PyArray_DATA(seconds)
            invocation.state.simulated_threads = simulated_threads
        invocation.run_steps(budget)
        return outputs


cdef class Invocation:
    """The memory of one call. Arrays that are lent to Python keep it alive."""

    cdef Routine routine
    cdef Interpreter state
    cdef Workspace arena
    cdef object arrays, outputs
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

    cdef bint has_shapes(self) except -1:
        cdef const EncodedArray* port = <const EncodedArray*>words(self.routine.ports)
        cdef const int64_t* registers = self.state.registers
        cdef cnp.ndarray array
        cdef int axis
        for array in self.arrays:
            for axis in range(port.rank):
                if array.shape[axis] != registers[axes_of(port)[axis].length]:
                    return False
                if (array.shape[axis] > 1 and array.strides[axis] != registers[axes_of(port)[axis].stride]
                        and cnp.PyArray_SIZE(array)):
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

    cdef list allocate(self, budget):
        cdef const EncodedArray* port = self.output_ports
        cdef const LifetimeEvent* event = <const LifetimeEvent*>words(self.routine.events)
        cdef cnp.npy_intp shape[64]
        cdef cnp.npy_intp strides[64]
        cdef cnp.ndarray array
        cdef double room = 2.0 ** 52 if budget is None else min(budget.left(), 2.0 ** 52)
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
            self.read_axes(port, shape, strides)
            array = empty_with_strides(dtype, port.rank, shape, strides, self.bytes_of(port))
            self.state.addresses[port.buffer], port = <char*>cnp.PyArray_DATA(array), next_array(port)
            self.outputs.append(array)
        return self.outputs

    cdef int call_python(self) except -1:
        cdef const EncodedStep* step = self.state.steps + self.state.at
        cdef const EncodedArray* encoded = <const EncodedArray*>(self.state.code + step.code)
        cdef cnp.npy_intp shape[64]
        cdef cnp.npy_intp strides[64]
        cdef cnp.ndarray array
        cdef double began = now()
        function, dtypes = self.routine.functions[step.target]
        arrays = []
        for dtype in dtypes:
            if dtype is None:
                arrays.append(None)
            else:
                self.read_axes(encoded, shape, strides)
                Py_INCREF(dtype)
                array = array_over(dtype, encoded.rank, shape, strides, address_of(&self.state, encoded))
                cnp.set_array_base(array, self)
                arrays.append(array)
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

    cdef int run_steps(self, budget) except -1:
        cdef Interpreter* state = &self.state
        while state.at < state.step_count:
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
