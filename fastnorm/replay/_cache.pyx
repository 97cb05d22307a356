"""Looks a call up by its key, and replays the Jobs that were recorded for it."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject_Call
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from fastnorm._native.runtime._launch cimport run_call, start_call, type_of
from fastnorm._native.runtime._pool cimport Workspace, empty_with_strides, return_workspace, take_workspace
from fastnorm._native.runtime.job cimport MOST_AXES, MOST_VIEWS, Binder, Call, Program, View, elements_of
from fastnorm.replay.keys cimport (
    TAPED_TENSOR, TENSOR, Key, add_aliasing, add_array, add_option, add_simple, add_word, has_room, hash_of)
from fastnorm.tensor._eager cimport is_tensor

from types import MethodType

import numpy as np

from fastnorm import blas
from fastnorm.runtime import isa
from fastnorm.runtime.precision import demand
from fastnorm.tensor.modes import modes

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    """
    #define array_over(dtype, rank, shape, strides, data, flags) \
        PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, data, flags, NULL)
    """
    cnp.ndarray array_over(cnp.dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data, int)

cdef enum:
    # Recording takes as long as a dozen small calls, so a key has to come up this often first.
    FIRST_PATIENCE = 4
    LONGEST_PATIENCE = 4096
    # Calls to sit out after a recording failed or was dropped.
    PAUSE = 4096
    MOST_REPLAYS = 128
    # A replay is dropped when its guards have failed so many more times than they held.
    MOST_FAILURES = 8
    COUNTERS = 2048

# A Job's view lies in one of a call's values, which are numbered from 0, or in one of these.
cpdef enum Place:
    CONSTANT = -1
    WORKSPACE = -2

cdef struct Counter:
    uint64_t hash
    int calls

# Threads may race for these, which at worst makes a recording early or late.
cdef Counter counters[COUNTERS]
cdef uint64_t lottery = 0
cdef int64_t generation = 0, function_count = 0

cdef object tensor_modes = modes, ambient = demand
# A call of isa.extended() would take as long as the rest of a key.
cdef dict isa_state = vars(isa), blas_state = vars(blas)


def forget():
    """No recording made so far is used again. Tests call this when they replace a part of fastnorm."""
    global generation
    generation += 1


cdef Counter* counter_of(uint64_t hash) noexcept:
    """A key has two places. It takes one by lot, so that two keys cannot evict each other for ever."""
    global lottery
    cdef Counter* first = &counters[hash % <uint64_t>COUNTERS]
    cdef Counter* second = &counters[(hash >> 32) % <uint64_t>COUNTERS]
    if first.hash == hash or second.hash == hash:
        return first if first.hash == hash else second
    lottery = lottery * 6364136223846793005ULL + 1
    first = first if lottery >> 63 else second
    first[0] = Counter(hash, 0)
    return first


cdef class Maker:
    """Makes one of a call's values from the earlier ones. None of them reads an element."""

    cdef make(self, list values):
        raise NotImplementedError


cdef class Constant(Maker):
    cdef object value

    def __init__(self, value):
        self.value = value

    cdef make(self, list values):
        return self.value


cdef class Composed(Maker):
    """The result of a function of earlier values."""

    cdef object function
    cdef tuple places

    def __init__(self, function, places):
        self.function, self.places = function, tuple(places)

    cdef make(self, list values):
        cdef tuple parts = tuple([values[<Py_ssize_t>place] for place in self.places])
        return parts if self.function is tuple else self.function(*parts)


cdef class ArrayLike(Maker):
    """An array with the layout of `model`: a new one, or a view at `offset` in the value at `base`."""

    cdef cnp.dtype dtype
    cdef cnp.npy_intp shape[64]
    cdef cnp.npy_intp strides[64]
    cdef Py_ssize_t base, offset, size
    cdef int rank, flags

    def __init__(self, cnp.ndarray model not None, Py_ssize_t base=-1, Py_ssize_t offset=0):
        self.dtype, self.rank, self.size = model.descr, model.ndim, cnp.PyArray_NBYTES(model)
        self.base, self.offset = base, offset
        self.flags = cnp.PyArray_FLAGS(model) & cnp.NPY_ARRAY_WRITEABLE
        for axis in range(self.rank):
            self.shape[axis], self.strides[axis] = model.shape[axis], model.strides[axis]

    cdef make(self, list values):
        if self.base < 0:
            return empty_with_strides(self.dtype, self.rank, self.shape, self.strides, self.size)
        cdef cnp.ndarray base = <cnp.ndarray>values[self.base]
        cdef char* data = cnp.PyArray_BYTES(base) + self.offset
        Py_INCREF(self.dtype)
        view = array_over(self.dtype, self.rank, self.shape, self.strides, data, self.flags)
        cnp.set_array_base(view, base)
        return view


@cython.final
cdef class RecordedJob:
    """A binder and its Call. Each of `views` is None, or an array with its place and its offset there.

    Without a binder it is a guard: every bool of its one dense view must equal its one number.
    """

    cdef Binder binder
    cdef Py_ssize_t places[MOST_VIEWS]
    cdef int view_count
    cdef cnp.ndarray views, numbers, reals, program

    def __init__(self, size_t binder, views, numbers, reals, cnp.ndarray program):
        cdef cnp.ndarray array
        cdef View* view
        cdef int i, axis
        assert len(views) <= MOST_VIEWS
        self.binder, self.view_count, self.program = <Binder>binder, len(views), program
        self.numbers, self.reals = np.array(numbers, np.intp), np.array(reals, np.float64)
        self.views = np.zeros(self.view_count * sizeof(View), np.uint8)
        for i in range(self.view_count):
            view, self.places[i] = <View*>cnp.PyArray_DATA(self.views) + i, CONSTANT
            if views[i] is not None:
                array, self.places[i], offset = views[i]
                assert array.ndim <= MOST_AXES
                view.data, view.type, view.rank = <char*><Py_ssize_t>offset, type_of(array.descr), array.ndim
                view.itemsize = cnp.PyArray_ITEMSIZE(array)
                for axis in range(view.rank):
                    view.shape[axis] = array.shape[axis]
                    view.steps[axis] = array.strides[axis] // view.itemsize

    cdef bint run(self, list values, char* workspace) except -1:
        """Returns False if it is a guard that fails."""
        cdef View views[MOST_VIEWS]
        cdef Call call
        cdef char* base
        cdef Py_ssize_t i, place
        memcpy(views, cnp.PyArray_DATA(self.views), self.view_count * sizeof(View))
        for i in range(self.view_count):
            place = self.places[i]
            if place != CONSTANT:
                base = workspace if place == WORKSPACE else cnp.PyArray_BYTES(<cnp.ndarray>values[place])
                views[i].data = base + <Py_ssize_t>views[i].data
        call.numbers = <const Py_ssize_t*>cnp.PyArray_DATA(self.numbers)
        if not self.binder:
            for i in range(elements_of(views)):
                if (views[0].data[i] != 0) != call.numbers[0]:
                    return False
            return True
        start_call(&call)
        call.views, call.view_count, call.number_count = views, self.view_count, self.numbers.shape[0]
        call.reals = <const double*>cnp.PyArray_DATA(self.reals)
        if self.program is not None:
            call.program = <const Program*>cnp.PyArray_DATA(self.program)
            call.program_views = views + self.view_count - call.program.views
        run_call(self.binder, &call)
        return True


@cython.final
cdef class Replay:
    """All that one call did. Any number of threads may run it at once.

    The call's values are its arrays, each taped Tensor's followed by its source, and then what the `makers`
    make. The one at `result` is returned. The Jobs' addresses point into the `constants`.
    """

    cdef tuple makers, jobs, constants
    cdef Py_ssize_t result, workspace_bytes
    cdef bint gives_scalar
    cdef bytes key
    cdef int failures

    def __init__(self, makers, jobs, constants, workspace_bytes, result, gives_scalar):
        self.makers, self.jobs, self.constants = tuple(makers), tuple(jobs), tuple(constants)
        self.workspace_bytes, self.result, self.gives_scalar = workspace_bytes, result, gives_scalar

    cpdef run(self, list values):
        """Returns None if a guard fails."""
        cdef Workspace workspace = Workspace(NULL, 0, 0)
        for maker in self.makers:
            values.append((<Maker>maker).make(values))
        if self.workspace_bytes:
            take_workspace(&workspace, self.workspace_bytes)
        try:
            for job in self.jobs:
                if not (<RecordedJob>job).run(values, workspace.data):
                    return None
        except IndexError:
            # The function itself will say which index is out of range.
            return None
        finally:
            return_workspace(&workspace)
        return values[self.result][()] if self.gives_scalar else values[self.result]

    cdef bint has_key(self, const Key* key) noexcept:
        cdef Py_ssize_t size = key.size * sizeof(int64_t)
        return len(self.key) == size and not memcmp(PyBytes_AS_STRING(self.key), key.words, size)


cdef bint add_argument(Key* key, list values, value) except -1:
    if not has_room(key):
        return False
    if cnp.PyArray_CheckExact(value):
        values.append(value)
        return add_array(key, <cnp.ndarray>value)
    if not is_tensor(value):
        return add_option(key, value)
    array, source = value._array, value._source
    if tensor_modes.watch is not None or not cnp.PyArray_CheckExact(array):
        return False
    values.append(array)
    if source is not None and tensor_modes.recording:
        values.append(source)
        add_word(key, TAPED_TENSOR)
    else:
        add_word(key, TENSOR)
    return add_array(key, <cnp.ndarray>array)


cdef bint add_call(Key* key, list values, tuple arguments, dict keywords) except -1:
    add_word(key, len(arguments))
    add_simple(key, isa_state["_extended"])
    add_simple(key, blas_state["_forced"])
    add_simple(key, ambient.precision)
    for value in arguments:
        if not add_argument(key, values, value):
            return False
    if not keywords:
        return True
    for name, value in keywords.items():
        if not (has_room(key) and add_simple(key, name) and add_argument(key, values, value)):
            return False
    out = keywords.get("out")
    return out is None or (cnp.PyArray_CheckExact(out) and add_aliasing(key, values, <cnp.ndarray>out))


cdef class CachedFunction:
    """``record(function, arguments, keywords)`` returns the function's result, and a Replay or None."""

    cdef dict __dict__
    cdef object __weakref__
    cdef object function, record
    cdef dict replays  # by the hashes of their keys
    cdef int64_t number
    cdef int patience
    cdef readonly Py_ssize_t hits

    def __init__(self, function, record):
        global function_count
        function_count += 1
        self.function, self.record, self.number = function, record, function_count
        self.replays, self.patience = {}, FIRST_PATIENCE

    def __call__(self, *arguments, **keywords):
        cdef Key key
        cdef Replay replay
        cdef Counter* counter
        cdef list values = []
        key.size = 0
        add_word(&key, self.number)
        add_word(&key, generation)
        if not add_call(&key, values, arguments, keywords):
            # A Tensor is written in place only if nothing else refers to its array.
            values = None
            return PyObject_Call(self.function, arguments, keywords)
        cdef uint64_t hash = hash_of(&key)
        short_hash = <Py_ssize_t>(hash >> 8)
        replay = <Replay>self.replays.get(short_hash)
        if replay is not None and replay.has_key(&key):
            result = replay.run(values)
            if result is not None:
                self.hits += 1
                replay.failures = max(replay.failures - 1, 0)
                return result
            replay.failures += 1
            if replay.failures > MOST_FAILURES:
                self.replays.pop(short_hash, None)
            return PyObject_Call(self.function, arguments, keywords)
        values = None
        counter = counter_of(hash)
        counter.calls += 1
        if counter.calls < self.patience:
            return PyObject_Call(self.function, arguments, keywords)
        counter.calls = -PAUSE
        result, replay = self.record(self.function, arguments, keywords)
        if replay is not None:
            replay.key = PyBytes_FromStringAndSize(<char*>key.words, key.size * sizeof(int64_t))
            if len(self.replays) >= MOST_REPLAYS:
                self.replays.clear()
                self.patience = min(2 * self.patience, LONGEST_PATIENCE)
            self.replays[short_hash], counter.calls = replay, 0
        return result

    def __get__(self, instance, _owner):
        """As a class's attribute it binds like any function, and so ``inspect`` takes it for a routine."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self):
        return self.__qualname__

    def __repr__(self):
        return repr(self.function)
