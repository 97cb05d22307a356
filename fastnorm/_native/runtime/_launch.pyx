"""Binds one Job to NumPy arrays, and runs it."""

cimport numpy as cnp

cimport fastnorm._native.runtime.job as jobs
from fastnorm._native.runtime._pool cimport Workspace, poison, return_workspace, take_workspace
from fastnorm._native.runtime._team cimport allowed, deserves_team, perform, scratch_bytes, with_team
from fastnorm._native.runtime.job cimport Job, Program, View, bind

from fastnorm._native.platform._cpu import L2_BYTES, L3_BYTES

cnp.import_array()

cdef struct Launch:
    Job job
    char* scratch
    long long bad_index

cdef Py_ssize_t l2_bytes = L2_BYTES, l3_bytes = L3_BYTES

globals().update(MOST_AXES=jobs.MOST_AXES, MOST_VIEWS=jobs.MOST_VIEWS, MOST_NUMBERS=jobs.MOST_NUMBERS)


cdef ElementType type_of(cnp.dtype dtype) except *:
    cdef int width = (dtype.itemsize > 1) + (dtype.itemsize > 2) + (dtype.itemsize > 4)
    if dtype.kind == b"f":
        return jobs.FLOAT32 if width == 2 else jobs.FLOAT64 if width == 3 else jobs.FLOAT16
    if dtype.kind == b"i" or dtype.kind == b"u":
        return <ElementType>(width + <int>(jobs.INT8 if dtype.kind == b"i" else jobs.UINT8))
    return jobs.BOOL if dtype.kind == b"b" else jobs.BFLOAT16


def element_type(cnp.dtype dtype):
    """Return the number by which kernels know a dtype."""
    return <int>type_of(dtype)


cdef void start_call(Call* call) noexcept nogil:
    call.threads, call.l2_bytes, call.l3_bytes, call.program = allowed(), l2_bytes, l3_bytes, NULL


cdef void perform_launch(void* context) noexcept nogil:
    cdef Launch* launch = <Launch*>context
    launch.bad_index = perform(&launch.job, launch.scratch)


cdef int run_call(Binder binder, const Call* call) except -1:
    cdef Launch launch
    cdef char small[SMALL_SCRATCH + 64]
    cdef Workspace space = Workspace(NULL, 0, 0)
    bind(binder, call, &launch.job)
    cdef Py_ssize_t size = scratch_bytes(&launch.job)
    if size > SMALL_SCRATCH:
        take_workspace(&space, size)
        launch.scratch = space.data
    else:
        launch.scratch = small + (-<size_t>&small[0]) % 64
        poison(launch.scratch, size)
    with nogil:
        if launch.job.team > 1 and deserves_team(launch.job.work):
            with_team(perform_launch, &launch, launch.job.work)
        else:
            perform_launch(&launch)
    return_workspace(&space)
    if launch.bad_index:
        raise IndexError(f"index {launch.bad_index} is out of range")
    return 0


cdef int view_array(View* view, cnp.ndarray array) except -1:
    cdef int axis
    if array is None:
        view.data, view.rank = NULL, 0
        return 0
    if array.ndim > jobs.MOST_AXES:
        raise ValueError(f"a kernel takes at most {jobs.MOST_AXES} axes, not {array.ndim}")
    view.data, view.type, view.rank = <char*>cnp.PyArray_DATA(array), type_of(array.descr), array.ndim
    view.itemsize = cnp.PyArray_ITEMSIZE(array)
    for axis in range(view.rank):
        view.shape[axis], view.steps[axis] = array.shape[axis], array.strides[axis] // view.itemsize
    return 0


cdef int add_fields(record, tuple kinds, list arrays, list numbers, list reals) except -1:
    cdef Py_ssize_t i
    if len(record) != len(kinds):
        raise TypeError(f"{record!r} does not fit its signature")
    for i in range(len(kinds)):
        kind, value = kinds[i], record[i]
        if type(kind) is tuple:
            add_fields(value, kind, arrays, numbers, reals)
        elif kind == "view":
            arrays.append(value)
        elif kind == "real":
            reals.append(value)
        elif kind == "views":
            arrays.extend(value)
        elif kind == "numbers":
            numbers.extend(value)
        else:
            numbers.append(value)
    return 0


cpdef tuple flatten(call, program_views=()):
    """The arrays, numbers and reals of a signature, in the order in which its generated reader takes them."""
    cdef list arrays = [], numbers = [], reals = []
    add_fields(call, call.kinds, arrays, numbers, reals)
    arrays.extend(program_views)
    return arrays, numbers, reals


def launch(size_t binder, call, cnp.ndarray program=None, program_views=()):
    arrays, numbers, reals = flatten(call, program_views)
    launch_flat(binder, arrays, numbers, reals, program)


def launch_flat(size_t kernel, arrays, numbers=(), reals=(), cnp.ndarray program=None):
    """It takes what `flatten` gives. `kernel` is the address of a binder, which trusts its arguments."""
    cdef View views[jobs.MOST_VIEWS]
    cdef Py_ssize_t whole[jobs.MOST_NUMBERS]
    cdef double fractional[jobs.MOST_NUMBERS]
    cdef Call call
    cdef int i
    start_call(&call)
    call.views, call.numbers, call.reals = views, whole, fractional
    call.view_count, call.number_count = len(arrays), len(numbers)
    assert call.view_count <= jobs.MOST_VIEWS and max(call.number_count, len(reals)) <= jobs.MOST_NUMBERS
    for i, array in enumerate(arrays):
        view_array(&views[i], array)
    for i, number in enumerate(numbers):
        whole[i] = number
    for i, number in enumerate(reals):
        fractional[i] = number
    if program is not None:
        call.program = <const Program*>cnp.PyArray_DATA(program)
        call.program_views = views + call.view_count - call.program.views
    run_call(<Binder>kernel, &call)
