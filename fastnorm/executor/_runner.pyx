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
cimport fastnorm.executor.walk as walks
from fastnorm.executor.arena cimport Event, Gap, Row, evaluate, lay_out
from fastnorm.executor.walk cimport Operand, Step, Walk, address_of, after, axes_of, go_on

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

cdef struct Numbers:
    Scratch space
    const Call* call

cdef char nowhere[64]

OPERATIONS = {
    "+": <int>binding.ADD, "*": <int>binding.MULTIPLY, "quotient": <int>binding.DIVIDE,
    "scaled": <int>binding.SCALE, "==": <int>binding.IS_ZERO, "!=": <int>binding.IS_NOT_ZERO,
    ">=": <int>binding.IS_NOT_NEGATIVE}
KINDS = {
    "kernel": <int>walks.KERNEL, "python": <int>walks.PYTHON, "skip": <int>walks.SKIP,
    "skip unless": <int>walks.SKIP_UNLESS, "loop": <int>walks.LOOP, "loop end": <int>walks.LOOP_END}


cdef void write_worker(void* arguments, Py_ssize_t _start, Py_ssize_t _stop, int _thread) noexcept nogil:
    cdef const Call* call = (<Numbers*>arguments).call
    cdef int i
    for i in range(call.number_count):
        (<int64_t*>call.views[0].data)[i] = call.numbers[i]


cdef void bind_write(const Call* call, Job* job) noexcept nogil:
    (<Numbers*>job.arguments).call = call
    add_phase(job, write_worker, 1, 1)


# Writes its numbers into a dense array of int64.
write_numbers = <size_t>bind_write


cdef inline const int64_t* words(cnp.ndarray table) noexcept:
    return <const int64_t*>cnp.PyArray_DATA(table)


cdef class Routine:
    """The tables that fastnorm.executor.recorder makes. Any number of threads may run it at once."""

    cdef cnp.ndarray registers, symbols, tape, addresses, events, ports, steps, code, reals
    cdef tuple input_types, output_types
    cdef object functions, origins, kept

    def __init__(self, registers, symbols, tape, addresses, events, ports, steps, code, reals, input_types,
                 output_types, functions, origins, kept):
        """`ports` are the operands of the inputs, then the outputs. Addresses point into what is `kept`."""
        self.registers, self.symbols, self.tape, self.addresses = registers, symbols, tape, addresses
        self.events, self.ports, self.steps, self.code, self.reals = events, ports, steps, code, reals
        self.input_types, self.output_types = input_types, output_types
        self.functions, self.origins, self.kept = functions, origins, kept

    def fits(self, arrays):
        return Run().bind(self, arrays)

    def peak_bytes(self, arrays):
        cdef Run run = Run()
        return run.peak if run.bind(self, arrays) else None

    def run(self, arrays, budget=None, cnp.ndarray seconds=None, int rehearsed_threads=0):
        """Returns the outputs, or None if the routine is not for such arrays.

        It adds each step's time to `seconds`: with `rehearsed_threads`, the least that so many would take.
        """
        cdef Run run = Run()
        if not run.bind(self, arrays):
            return None
        outputs = run.allocate(budget)
        if seconds is not None:
            run.walk.seconds = <double*>cnp.PyArray_DATA(seconds)
            run.walk.rehearsed_threads = rehearsed_threads
        run.finish(budget)
        return outputs


cdef class Run:
    """The memory of one call. Arrays that are lent to Python keep it alive."""

    cdef Routine routine
    cdef Walk walk
    cdef Workspace arena
    cdef object arrays, outputs
    cdef int64_t* offsets
    cdef const Operand* output_ports
    cdef int64_t arena_size
    cdef double peak

    def __dealloc__(self):
        PyMem_Free(self.walk.registers)
        return_workspace(&self.walk.scratch)
        return_workspace(&self.arena)

    cdef bint has_types(self) except -1:
        cdef const Operand* port = <const Operand*>words(self.routine.ports)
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
            port = after(port)
        self.output_ports = port
        return True

    cdef bint read_symbols(self) except -1:
        cdef const Symbol* symbol = <const Symbol*>words(self.routine.symbols)
        cdef cnp.ndarray array
        for _ in range(self.routine.symbols.shape[0]):
            array = <cnp.ndarray>self.arrays[symbol.input]
            if not symbol.is_element:
                self.walk.registers[symbol.register] = array.shape[symbol.place]
            elif symbol.place < cnp.PyArray_SIZE(array):
                self.walk.registers[symbol.register] = array.item(symbol.place)
            else:
                return False
            symbol += 1
        return True

    cdef bint has_shapes(self) except -1:
        cdef const Operand* port = <const Operand*>words(self.routine.ports)
        cdef const int64_t* registers = self.walk.registers
        cdef cnp.ndarray array
        cdef int axis
        for array in self.arrays:
            for axis in range(port.rank):
                if array.shape[axis] != registers[axes_of(port)[axis].length]:
                    return False
                if (array.shape[axis] > 1 and array.strides[axis] != registers[axes_of(port)[axis].stride]
                        and cnp.PyArray_SIZE(array)):
                    return False
            self.walk.addresses[port.buffer] = <char*>cnp.PyArray_DATA(array)
            port = after(port)
        return True

    cdef double bytes_of(self, const Operand* port) noexcept:
        cdef double size = 1 << port.size_bits
        cdef int axis
        for axis in range(port.rank):
            size *= self.walk.registers[axes_of(port)[axis].length]
        return size

    cdef bint bind(self, Routine routine, arrays) except -1:
        cdef Py_ssize_t registers = routine.registers.shape[0], buffers = routine.addresses.shape[0]
        cdef Walk* walk = &self.walk
        self.routine, self.arrays = routine, arrays
        if not self.has_types():
            return False
        walk.registers = <int64_t*>PyMem_Malloc((registers + 4 * buffers + 2) * sizeof(int64_t))
        if not walk.registers:
            raise MemoryError
        walk.addresses = <char**>(walk.registers + registers)
        self.offsets = walk.registers + registers + buffers
        memcpy(walk.registers, words(routine.registers), registers * sizeof(int64_t))
        memcpy(walk.addresses, words(routine.addresses), buffers * sizeof(char*))
        if not (self.read_symbols() and evaluate(<const Row*>words(routine.tape), routine.tape.shape[0],
                                                 walk.registers) and self.has_shapes()):
            return False
        self.peak = self.arena_size = lay_out(<const Event*>words(routine.events), routine.events.shape[0],
                                              walk.registers, self.offsets, <Gap*>(self.offsets + buffers))
        cdef const Operand* port = self.output_ports
        for _ in routine.output_types:
            self.peak, port = self.peak + self.bytes_of(port), after(port)
        walk.steps, walk.step_count = <const Step*>words(routine.steps), routine.steps.shape[0]
        walk.code, walk.reals = words(routine.code), <const double*>words(routine.reals)
        return True

    cdef void read_axes(self, const Operand* operand, cnp.npy_intp* shape, cnp.npy_intp* strides) noexcept:
        cdef int axis
        for axis in range(operand.rank):
            shape[axis] = self.walk.registers[axes_of(operand)[axis].length]
            strides[axis] = self.walk.registers[axes_of(operand)[axis].stride]

    cdef int take_arena_with_margins(self) except -1:
        """No two buffers share memory, and each is followed by some that the sanitizer guards."""
        cdef const Event* events = <const Event*>words(self.routine.events)
        cdef int64_t size, total = 64
        cdef Py_ssize_t at
        for at in range(self.routine.events.shape[0]):
            if not events[at].ends:
                size, self.offsets[events[at].buffer] = self.walk.registers[events[at].size], total
                total += (size + min(size, 1 << 16) + 256) // 64 * 64
        take_workspace(&self.arena, total)
        set_usable(self.arena.data, total, False)
        for at in range(self.routine.events.shape[0]):
            size = self.walk.registers[events[at].size]
            set_usable(self.arena.data + self.offsets[events[at].buffer], size, True)
        return 0

    cdef list allocate(self, budget):
        cdef const Operand* port = self.output_ports
        cdef const Event* event = <const Event*>words(self.routine.events)
        cdef cnp.npy_intp shape[64]
        cdef cnp.npy_intp strides[64]
        cdef cnp.ndarray array
        cdef double room = 2.0 ** 52 if budget is None else min(budget.left(), 2.0 ** 52)
        if self.peak > room:
            raise MemoryError(f"cannot allocate {self.peak:.0f} bytes") if budget is None else budget.refusal(
                int(self.peak))
        self.walk.most_scratch = <Py_ssize_t>(room - self.peak)
        if SANITIZED:
            self.take_arena_with_margins()
        elif self.arena_size:
            take_workspace(&self.arena, self.arena_size)
        for _ in range(self.routine.events.shape[0]):
            self.walk.addresses[event.buffer] = (
                self.arena.data + self.offsets[event.buffer] if self.walk.registers[event.size] else nowhere)
            event += 1
        self.outputs = []
        for dtype in self.routine.output_types:
            self.read_axes(port, shape, strides)
            array = empty_with_strides(dtype, port.rank, shape, strides, self.bytes_of(port))
            self.walk.addresses[port.buffer], port = <char*>cnp.PyArray_DATA(array), after(port)
            self.outputs.append(array)
        return self.outputs

    cdef int call_python(self) except -1:
        cdef const Step* step = self.walk.steps + self.walk.at
        cdef const Operand* operand = <const Operand*>(self.walk.code + step.code)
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
                self.read_axes(operand, shape, strides)
                Py_INCREF(dtype)
                array = array_over(dtype, operand.rank, shape, strides, address_of(&self.walk, operand))
                cnp.set_array_base(array, self)
                arrays.append(array)
            operand = after(operand)
        try:
            function(arrays, [self.walk.registers[(<const int64_t*>operand)[i]] for i in range(step.numbers)])
        except (ValueError, IndexError) as error:
            self.fail(error)
        if self.walk.seconds:
            self.walk.seconds[self.walk.at] += now() - began
        self.walk.at += 1
        return 0

    cdef int fail(self, error) except -1:
        restate = self.routine.origins[self.walk.at]
        raise error if restate is None else restate(error)

    cdef int finish(self, budget) except -1:
        cdef Walk* walk = &self.walk
        while walk.at < walk.step_count:
            with nogil:
                go_on(walk)
            if walk.stop == walks.WANTS_PYTHON:
                self.call_python()
            elif walk.stop == walks.WANTS_SCRATCH:
                if walk.scratch_size > walk.most_scratch and budget is not None:
                    raise budget.refusal(int(self.peak) + walk.scratch_size)
                return_workspace(&walk.scratch)
                take_workspace(&walk.scratch, walk.scratch_size)
            elif walk.stop == walks.OUT_OF_RANGE:
                self.fail(IndexError(f"index {walk.bad_index} is out of range"))
            PyErr_CheckSignals()
        return 0
