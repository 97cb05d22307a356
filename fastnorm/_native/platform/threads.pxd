# Threads, mutexes, atomic counters, waiting, and hooks around a fork.

ctypedef void (*ForkHook)() noexcept nogil
ctypedef void (*ThreadMain)(void* context) noexcept nogil

cdef extern from * nogil:
    """
    #define add_relaxed(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_RELAXED)
    #define atomic_read(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
    #define atomic_write(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
    #define atomic_add(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_SEQ_CST)
    #define atomic_replace(place, old, value) __sync_bool_compare_and_swap(place, old, value)

    #if defined(__x86_64__)
    #define pause_core() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define pause_core() __asm__ volatile("yield")
    #else
    #define pause_core()
    #endif

    #ifdef _WIN32
    #define WIN32_LEAN_AND_MEAN
    #include <process.h>
    #include <windows.h>

    typedef SRWLOCK Mutex;
    #define init_mutex InitializeSRWLock
    #define destroy_mutex(mutex)
    #define lock_mutex AcquireSRWLockExclusive
    #define unlock_mutex ReleaseSRWLockExclusive
    typedef CONDITION_VARIABLE Condition;
    #define init_condition InitializeConditionVariable
    #define destroy_condition(condition)
    #define wait_for(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
    #define notify WakeConditionVariable
    #define on_fork(before, in_parent, in_child)
    #define yield_core() SwitchToThread()
    /* Any longer sleep may last for 16 ms. */
    #define nap() Sleep(0)

    typedef struct { void (*main)(void *); void *context; HANDLE handle; } Thread;
    static unsigned __stdcall enter_thread(void *thread) {
        ((Thread *)thread)->main(((Thread *)thread)->context);
        return 0;
    }
    static int start_thread(Thread *thread, void (*main)(void *), void *context, size_t stack) {
        thread->main = main, thread->context = context;
        thread->handle = (HANDLE)_beginthreadex(
            NULL, (unsigned)stack, enter_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
        return thread->handle != NULL;
    }
    #define usual_stack() (4 << 20)
    static void join_thread(Thread *thread) {
        WaitForSingleObject(thread->handle, INFINITE);
        CloseHandle(thread->handle);
    }

    #else
    #include <pthread.h>
    #include <sched.h>
    #include <signal.h>
    #include <time.h>

    typedef pthread_mutex_t Mutex;
    #define init_mutex(mutex) pthread_mutex_init(mutex, NULL)
    #define destroy_mutex pthread_mutex_destroy
    #define lock_mutex pthread_mutex_lock
    #define unlock_mutex pthread_mutex_unlock
    typedef pthread_cond_t Condition;
    #define init_condition(condition) pthread_cond_init(condition, NULL)
    #define destroy_condition pthread_cond_destroy
    #define wait_for pthread_cond_wait
    #define notify pthread_cond_signal
    #define on_fork pthread_atfork
    #define yield_core() sched_yield()
    #define nap() nanosleep(&(struct timespec){0, 20000}, NULL)

    #ifdef __linux__
    #include <sys/syscall.h>
    #include <unistd.h>
    #define own_task() syscall(SYS_gettid)
    #define task_exists(task) (syscall(SYS_tgkill, getpid(), task, 0) == 0)
    #else
    #define own_task() 0
    #define task_exists(task) 0
    #endif

    typedef struct { void (*main)(void *); void *context; pthread_t handle; long task; } Thread;
    static void *enter_thread(void *thread) {
        ((Thread *)thread)->task = own_task();
        ((Thread *)thread)->main(((Thread *)thread)->context);
        return NULL;
    }
    static int start_thread(Thread *thread, void (*main)(void *), void *context, size_t stack) {
        pthread_attr_t attributes;
        sigset_t blocked, before;
        thread->main = main, thread->context = context;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, stack);
        /* Ctrl-C must go to one of Python's threads, or it would not end their waits. */
        sigemptyset(&blocked);
        sigaddset(&blocked, SIGINT);
        pthread_sigmask(SIG_BLOCK, &blocked, &before);
        int error = pthread_create(&thread->handle, &attributes, enter_thread, thread);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&attributes);
        return !error;
    }
    static size_t usual_stack(void) {
        pthread_attr_t attributes;
        size_t size = 0;
        pthread_attr_init(&attributes);
        pthread_attr_getstacksize(&attributes, &size);
        pthread_attr_destroy(&attributes);
        return size;
    }
    static void join_thread(Thread *thread) {
        pthread_join(thread->handle, NULL);
        /* Linux counts a thread against its limits for a moment longer. */
        for (int naps = 0; naps < 10000 && task_exists(thread->task); naps++) nap();
    }
    #endif

    static inline void back_off(Py_ssize_t attempts) {
        if (attempts < 256) pause_core();
        else if (attempts < 8192) yield_core();
        else nap();
    }
    """
    ctypedef struct Thread:
        pass
    ctypedef struct Mutex:
        pass
    ctypedef struct Condition:
        pass

    # It returns False if the system refuses. The Thread must stay where it is until it is joined.
    bint start_thread(Thread* thread, ThreadMain main, void* context, size_t stack)
    void join_thread(Thread* thread)
    size_t usual_stack()

    void init_mutex(Mutex* mutex)
    void destroy_mutex(Mutex* mutex)
    void lock_mutex(Mutex* mutex)
    void unlock_mutex(Mutex* mutex)
    void init_condition(Condition* condition)
    void destroy_condition(Condition* condition)
    # It may return without having been notified.
    void wait_for(Condition* condition, Mutex* mutex)
    void notify(Condition* condition)
    # Any of the hooks may be null.
    void on_fork(ForkHook before, ForkHook in_parent, ForkHook in_child)

    # This one returns the value before the sum, and orders no other access to memory.
    Py_ssize_t add_relaxed(Py_ssize_t* place, Py_ssize_t amount)
    Py_ssize_t atomic_read(Py_ssize_t* place)
    void atomic_write(Py_ssize_t* place, Py_ssize_t value)
    void atomic_add(Py_ssize_t* place, Py_ssize_t amount)
    # It writes only over `old`, and returns whether it did.
    bint atomic_replace(Py_ssize_t* place, Py_ssize_t old, Py_ssize_t value)

    # It spins at first, then yields, then sleeps: the thread that is waited for may need this very core.
    void back_off(Py_ssize_t attempts)
