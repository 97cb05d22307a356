# Mutexes, atomic counters, waiting, and hooks around a fork.

ctypedef void (*ForkHook)() noexcept nogil

cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <sched.h>
    #include <time.h>

    #define init_mutex(mutex) pthread_mutex_init(mutex, NULL)
    #define add_relaxed(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_RELAXED)
    #define atomic_read(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
    #define atomic_write(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
    #define atomic_add(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_SEQ_CST)

    #if defined(__x86_64__)
    #define pause_core() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define pause_core() __asm__ volatile("yield")
    #else
    #define pause_core()
    #endif

    static inline void back_off(Py_ssize_t attempts) {
        if (attempts < 256) pause_core();
        else if (attempts < 8192) sched_yield();
        else nanosleep(&(struct timespec){0, 20000}, NULL);
    }
    """
    ctypedef struct Mutex "pthread_mutex_t":
        pass

    void init_mutex(Mutex* mutex)
    void lock_mutex "pthread_mutex_lock"(Mutex* mutex)
    void unlock_mutex "pthread_mutex_unlock"(Mutex* mutex)
    # Any of the hooks may be null.
    void on_fork "pthread_atfork"(ForkHook before, ForkHook in_parent, ForkHook in_child)

    # This one returns the value before the sum, and orders no other access to memory.
    Py_ssize_t add_relaxed(Py_ssize_t* place, Py_ssize_t amount)
    Py_ssize_t atomic_read(Py_ssize_t* place)
    void atomic_write(Py_ssize_t* place, Py_ssize_t value)
    void atomic_add(Py_ssize_t* place, Py_ssize_t amount)

    # It spins at first, then yields, then sleeps: the thread that is waited for may need this very core.
    void back_off(Py_ssize_t attempts)
