# Threads of our own, for when OpenMP has none to give. A crew serves one caller at a time.

from libc.stdlib cimport calloc, free

from fastnorm._native.platform.clock cimport now
from fastnorm._native.platform.memory cimport has_address_space
from fastnorm._native.platform.threads cimport (
    Condition, Mutex, Thread, atomic_read, atomic_replace, atomic_write, back_off, destroy_condition,
    destroy_mutex, init_condition, init_mutex, join_thread, lock_mutex, notify, start_thread, unlock_mutex,
    wait_for)

ctypedef void (*Errand)(void* context, int thread) noexcept nogil

cdef enum:
    MOST_THREADS = 256
    # Idle threads that spin for long starve NumPy's matmul; ones that never spin are slow to wake.
    SPIN_MICROSECONDS = 50
    # The usual stack is 8 MiB with glibc, and only 128 KiB with musl.
    STACK = 2 << 20

cdef enum:
    IDLE, CALLED, WORKING, RETIRED

cdef struct Helper:
    Py_ssize_t state, is_asleep
    Errand errand
    void* context
    int number  # in its team, where the caller is 0
    Mutex mutex
    Condition wakeup
    Thread thread
    char padding[64]

cdef struct Crew:
    int size
    int most_asked  # of which the system may have refused some
    Crew* next_idle
    Helper* helpers[MOST_THREADS]


cdef inline void doze(Helper* helper) noexcept nogil:
    lock_mutex(&helper.mutex)
    atomic_write(&helper.is_asleep, True)
    if atomic_read(&helper.state) == IDLE:
        wait_for(&helper.wakeup, &helper.mutex)
    atomic_write(&helper.is_asleep, False)
    unlock_mutex(&helper.mutex)


cdef inline void tell(Helper* helper, Py_ssize_t state) noexcept nogil:
    """Either the helper sees the state before it sleeps, or this sees that it sleeps."""
    atomic_write(&helper.state, state)
    if atomic_read(&helper.is_asleep):
        lock_mutex(&helper.mutex)
        unlock_mutex(&helper.mutex)
        notify(&helper.wakeup)


cdef inline void serve(void* context) noexcept nogil:
    """A helper that wakes too late for one errand spins all the same, since another is likely."""
    cdef Helper* helper = <Helper*>context
    cdef Py_ssize_t state, attempts = 0
    cdef double idle_since = 0
    while True:
        state = atomic_read(&helper.state)
        if state == RETIRED:
            return
        if state == CALLED and atomic_replace(&helper.state, CALLED, WORKING):
            helper.errand(helper.context, helper.number)
            atomic_write(&helper.state, IDLE)
        elif now() - idle_since < 1e-6 * <double>SPIN_MICROSECONDS:
            back_off(attempts)
            attempts += 1
            continue
        else:
            doze(helper)
        attempts, idle_since = 0, now()


cdef inline void free_helper(Helper* helper) noexcept nogil:
    destroy_condition(&helper.wakeup)
    destroy_mutex(&helper.mutex)
    free(helper)


cdef inline bint grow_crew(Crew* crew, int size, size_t stack) noexcept nogil:
    """Return False if the system refused a thread. Those that did start stay."""
    cdef Helper* helper
    while crew.size < size:
        helper = <Helper*>calloc(1, sizeof(Helper))
        if helper == NULL:
            return False
        helper.number = crew.size + 1
        init_mutex(&helper.mutex)
        init_condition(&helper.wakeup)
        if not start_thread(&helper.thread, serve, helper, stack):
            free_helper(helper)
            return False
        crew.helpers[crew.size] = helper
        crew.size += 1
    return True


cdef inline void shrink_crew(Crew* crew, int size) noexcept nogil:
    cdef int place
    for place in range(size, crew.size):
        tell(crew.helpers[place], RETIRED)
    while crew.size > size:
        crew.size -= 1
        join_thread(&crew.helpers[crew.size].thread)
        free_helper(crew.helpers[crew.size])


cdef inline void hire_helpers(Crew* crew, int size) noexcept nogil:
    """Where memory or threads run out, take only half, since the rest of the program needs some too."""
    cdef int before = crew.size
    if size <= crew.most_asked:
        return
    crew.most_asked = size
    while size > before and not has_address_space(2 * (size - before) * <size_t>STACK):
        size -= 1
    if not grow_crew(crew, size, STACK):
        shrink_crew(crew, (before + crew.size) // 2)


cdef inline bint has_room_for(int threads, size_t stack) noexcept nogil:
    """Only starting threads shows whether a user's limit and a cgroup's allow them.

    Memory is asked about first, since glibc would keep the stacks of a trial that failed.
    """
    cdef Crew trial
    trial.size = 0
    cdef bint started = has_address_space(threads * stack) and grow_crew(&trial, threads, stack)
    shrink_crew(&trial, 0)
    return started


cdef inline void call_helpers(Crew* crew, int count, Errand errand, void* context) noexcept nogil:
    cdef int place
    for place in range(count):
        crew.helpers[place].errand, crew.helpers[place].context = errand, context
        tell(crew.helpers[place], CALLED)


cdef inline void recall_helpers(Crew* crew, int count) noexcept nogil:
    """Wait for those that have begun the errand, and call it off for the others."""
    cdef Py_ssize_t attempts = 0
    cdef int place
    for place in range(count):
        if not atomic_replace(&crew.helpers[place].state, CALLED, IDLE):
            while atomic_read(&crew.helpers[place].state) != IDLE:
                back_off(attempts)
                attempts += 1
