# Threads of our own, for when OpenMP has none to give. A crew serves one caller at a time.

from libc.stdlib cimport calloc, free

from fastnorm._native.platform.clock cimport now
from fastnorm._native.platform.threads cimport (
    Condition, Mutex, Thread, atomic_read, atomic_replace, atomic_write, back_off, destroy_condition,
    destroy_mutex, init_condition, init_mutex, join_thread, lock_mutex, notify, start_thread, unlock_mutex,
    wait_for)

ctypedef void (*Errand)(void* context, int thread) noexcept nogil

cdef enum:
    MOST_THREADS = 256
    # Idle threads that spin for long starve NumPy's matmul; ones that never spin are slow to wake.
    SPIN_MICROSECONDS = 50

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


cdef inline bint grow_crew(Crew* crew, int size, size_t least_stack) noexcept nogil:
    """Return False if the system refused a thread. Those that did start stay."""
    cdef Helper* helper
    while crew.size < size:
        helper = <Helper*>calloc(1, sizeof(Helper))
        if helper == NULL:
            return False
        helper.number = crew.size + 1
        init_mutex(&helper.mutex)
        init_condition(&helper.wakeup)
        if not start_thread(&helper.thread, serve, helper, least_stack):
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
