"""A capped pool of workspaces, and of aligned buffers that NumPy gets through an allocator (NEP 49).

A fresh large buffer costs a page fault for each page, often more than the kernel that fills it.
A mutex guards the idle lists, since a free-threaded Python has no GIL to do it.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.string cimport memmove, memset

from fastnorm._native.platform.memory cimport (
    allocate_block, allocate_zeroed_block, ask_for_huge_pages, commit_pages, discard_pages, free_block,
    release_pages, reserve_pages, resize_block, trim_heap)
from fastnorm._native.platform.sanitizer cimport SANITIZED
from fastnorm._native.platform.threads cimport (
    Mutex, add_relaxed, init_mutex, lock_mutex, on_fork, unlock_mutex)

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* (*malloc)(void*, size_t) noexcept
        void* (*calloc)(void*, size_t, size_t) noexcept
        void* (*realloc)(void*, void*, size_t) noexcept
        void (*free)(void*, void*, size_t) noexcept

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)
    cnp.npy_intp PyDataType_ELSIZE(cnp.dtype)

cdef enum:
    # A training step frees hundreds of arrays, and the next step needs them all again.
    SLOTS = 1024
    CACHE_LINE = 64
    PAGE = 4096
    HUGE_PAGE = 2 << 20
    # Below this, malloc reuses memory well and is quicker.
    SMALLEST_POOLED = 32 << 10
    SMALLEST_RESERVATION = 64 << 20

cdef struct IdleBuffer:
    void* data
    size_t size

# In both lists, the oldest comes first.
cdef IdleBuffer idle[SLOTS]
cdef int idle_count = 0
cdef Workspace idle_spaces[SLOTS]
cdef int idle_space_count = 0
cdef size_t idle_bytes = 0
cdef size_t limit = 0
cdef bint poisoning = False
cdef Mutex mutex


cdef void lock() noexcept nogil:
    lock_mutex(&mutex)


cdef void unlock() noexcept nogil:
    unlock_mutex(&mutex)


init_mutex(&mutex)
on_fork(lock, unlock, unlock)


cdef size_t size_class(size_t size) noexcept:
    """Round up by at most an eighth, so that near sizes share buffers."""
    cdef size_t step = CACHE_LINE
    if SANITIZED:  # the slack would hide a stray write
        return max(size, <size_t>1)
    while step <= size // 16:
        step *= 2
    return (max(size, <size_t>1) + step - 1) // step * step


cdef void* remove(int slot) noexcept:
    global idle_count, idle_bytes
    cdef void* data = idle[slot].data
    idle_bytes -= idle[slot].size
    idle_count -= 1
    memmove(idle + slot, idle + slot + 1, (idle_count - slot) * sizeof(IdleBuffer))
    return data


cdef Workspace remove_space(int slot) noexcept:
    global idle_space_count, idle_bytes
    cdef Workspace space = idle_spaces[slot]
    idle_bytes -= space.used
    idle_space_count -= 1
    memmove(idle_spaces + slot, idle_spaces + slot + 1, (idle_space_count - slot) * sizeof(Workspace))
    return space


cdef void unmap(Workspace space) noexcept:
    if SANITIZED:
        free_block(space.data)
    else:
        release_pages(space.data, space.reserved)


cdef bint reserve(Workspace* space, size_t size) noexcept:
    cdef void* data = allocate_block(size, PAGE) if SANITIZED else reserve_pages(size)
    if data:
        space[0] = Workspace(<char*>data, size, 0)
        ask_for_huge_pages(data, size)
    return data != NULL


cdef bint suits_better(size_t used, size_t best_used, size_t size) noexcept:
    """The best workspace is the smallest that needs no new page, or else the one that needs the fewest."""
    return size <= used < best_used if best_used >= size else used > best_used


cdef int take_workspace(Workspace* space, size_t size) except -1:
    cdef int slot, best = -1
    lock()
    for slot in reversed(range(idle_space_count)):
        if idle_spaces[slot].reserved >= size and (
                best < 0 or suits_better(idle_spaces[slot].used, idle_spaces[best].used, size)):
            best = slot
    if best >= 0:
        space[0] = remove_space(best)
    unlock()
    cdef size_t ample = max(<size_t>SMALLEST_RESERVATION, size // HUGE_PAGE * 4 * HUGE_PAGE)
    if best < 0 and (SANITIZED or not reserve(space, ample)):
        shrink(0)
        if not reserve(space, size):
            raise MemoryError(f"cannot allocate {size} bytes")
    if not grow_workspace(space, size):
        shrink(0)
        if not grow_workspace(space, size):
            return_workspace(space)
            raise MemoryError(f"cannot allocate {size} bytes")
    return 0


cdef bint grow_workspace(Workspace* space, size_t size) noexcept nogil:
    """Return False if it has no room for `size` bytes."""
    if size > space.reserved or (size > space.used and not commit_pages(space.data, size)):
        return False
    space.used = max(space.used, size)
    poison(space.data, size)
    return True


cdef void return_workspace(Workspace* space) noexcept:
    global idle_space_count, idle_bytes
    if space.data and (SANITIZED or space.used > limit):
        unmap(space[0])
    elif space.data:
        lock()
        trim(limit - space.used)
        idle_spaces[idle_space_count] = space[0]
        idle_space_count += 1
        idle_bytes += space.used
        unlock()
    space[0] = Workspace(NULL, 0, 0)


cdef void poison(void* data, size_t size) noexcept nogil:
    if poisoning:
        memset(data, 0xff, size)


cdef void trim(size_t most_bytes) noexcept:
    while idle_count and (idle_bytes > most_bytes or idle_count == SLOTS):
        free_block(remove(0))
    while idle_space_count and (idle_bytes > most_bytes or idle_space_count == SLOTS):
        unmap(remove_space(0))


cdef void shrink(size_t most_bytes) noexcept:
    lock()
    trim(most_bytes)
    unlock()


cdef void free_outgrown(size_t size) noexcept:
    """Free a buffer that is just too small. A cache that grows would leave one behind in every size."""
    cdef int slot
    for slot in range(idle_count):
        if size - size // 8 <= idle[slot].size < size:
            free_block(remove(slot))
            return


cdef void* acquire(void* _context, size_t wanted) noexcept:
    cdef void* data = NULL
    cdef int slot
    cdef size_t size = size_class(wanted)
    lock()
    for slot in reversed(range(idle_count)):
        if idle[slot].size == size:
            data = remove(slot)
            break
    else:
        free_outgrown(size)
    unlock()
    if data:
        return data
    cdef size_t alignment = HUGE_PAGE if size >= HUGE_PAGE else PAGE
    data = allocate_block(size, alignment)
    if not data:
        shrink(0)
        data = allocate_block(size, alignment)
    if data and size >= HUGE_PAGE:
        ask_for_huge_pages(data, wanted)  # a huge page in the slack would be mostly wasted
    return data


cdef void give_back(void* _context, void* data, size_t size) noexcept:
    global idle_count, idle_bytes
    size = size_class(size)
    # ndarray.resize may have shrunk the buffer or moved it off its alignment.
    if data == NULL or size > limit or size < SMALLEST_POOLED or <size_t>data % PAGE:
        free_block(data)
        return
    lock()
    trim(limit - size)
    idle[idle_count] = IdleBuffer(data, size)
    idle_count += 1
    idle_bytes += size
    unlock()


cdef void* acquire_zeroed(void* _context, size_t count, size_t size) noexcept:
    return allocate_zeroed_block(size_class(count * size))


cdef void* change_size(void* _context, void* data, size_t size) noexcept:
    return resize_block(data, size_class(size))


cdef PyDataMem_Handler handler
memmove(handler.name, b"fastnorm", 9)
handler.version = 1
handler.allocator.malloc = acquire
handler.allocator.calloc = acquire_zeroed
handler.allocator.realloc = change_size
handler.allocator.free = give_back
cdef object pool_allocator = PyCapsule_New(&handler, "mem_handler", NULL)


cdef extern from "numpy/arrayobject.h":
    """
    static PyObject *new_array(PyArray_Descr *dtype, int rank, npy_intp *shape, npy_intp *strides) {
        Py_INCREF(dtype);
        return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, NULL, 0, NULL);
    }
    """
    cnp.ndarray new_array(cnp.dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides)


cpdef cnp.ndarray empty(tuple shape, cnp.dtype dtype, tuple order=None):
    """Return a new array that owns its data. `order` lists its axes from the outermost in memory."""
    cdef cnp.npy_intp lengths[64]
    cdef cnp.npy_intp strides[64]
    cdef int rank = len(shape), position, axis
    cdef double size = PyDataType_ELSIZE(dtype)
    if rank > 64:
        raise ValueError(f"an array has at most 64 axes, not {rank}")
    for position in reversed(range(rank)):
        axis = position if order is None else order[position]
        strides[axis] = <cnp.npy_intp>size
        size *= max(<double>shape[axis], 1.0)
        if size > 2.0 ** 52:
            raise MemoryError(f"cannot allocate an array of shape {shape}")
        lengths[axis] = shape[axis]
    return empty_with_strides(dtype, rank, lengths, strides, size)


cdef cnp.ndarray empty_with_strides(cnp.dtype dtype, int rank, cnp.npy_intp* lengths, cnp.npy_intp* strides,
                                    double size):
    """The strides must leave no gaps in its `size` bytes."""
    cdef cnp.ndarray array
    if size < <double>SMALLEST_POOLED:
        array = new_array(dtype, rank, lengths, strides)
    else:
        previous = PyDataMem_SetHandler(pool_allocator)
        try:
            array = new_array(dtype, rank, lengths, strides)
        finally:
            PyDataMem_SetHandler(previous)
    poison(cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
    return array


def set_limit(size_t most_bytes):
    global limit
    limit = most_bytes
    shrink(limit)


def release():
    shrink(0)
    trim_heap()  # or the heap would keep the pages of the smaller buffers


def held_bytes():
    return idle_bytes


def set_poisoning(bint enabled):
    """For tests: fill every new buffer with NaN, so that a value never written shows."""
    global poisoning
    poisoning = enabled


def discard(cnp.ndarray array):
    """Give back the whole pages of a dense array. It can still be written, and its elements are lost."""
    discard_pages(cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))


cdef class Tally:
    """A count of bytes that threads and finalizers may change at once, with no lock for a fork to strand."""

    cdef readonly Py_ssize_t total

    def add(self, Py_ssize_t size):
        add_relaxed(&self.total, size)
