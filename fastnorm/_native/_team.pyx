"""The one OpenMP loop, which every kernel runs its workers through."""

from cython.parallel cimport prange
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <dlfcn.h>
    #include <omp.h>
    #define WITH_OPENMP 1
    #define start_openmp() omp_get_max_threads()
    #define usable_cpus() omp_get_num_procs()
    /* Not linked: another library may have loaded a libgomp from before GCC 9, which lacks it. */
    #define find_pause() dlsym(RTLD_DEFAULT, "omp_pause_resource_all")
    #else
    #define WITH_OPENMP 0
    #define start_openmp()
    #define usable_cpus() 1
    #define find_pause() NULL
    #endif
    #define claim(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED)
    """
    bint WITH_OPENMP
    void start_openmp()
    int usable_cpus()
    void* find_pause()
    Py_ssize_t claim(Py_ssize_t* counter, Py_ssize_t amount)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                       void (*in_child)() noexcept nogil)

cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    int fegetenv(fenv_t*)
    int fesetenv(const fenv_t*)

cdef extern from * nogil:
    """
    static _Thread_local struct Caller { int limit, stranded; } caller;
    """
    struct Caller:
        int limit  # on this thread's team; 0 for none
        bint stranded  # OpenMP would wait for helpers that a fork left behind
    Caller caller

# A helper may be asleep, or share a core with its caller; the team is then slower than one thread.
# After a few such jobs in a row, the caller works alone for a while. OpenMP gives each caller its own team.
cdef extern from * nogil:
    """
    static _Thread_local struct Record { double work, lost, alone_until, alone_work; int losses; } record;
    """
    struct Record:
        double work  # of the latest job
        double lost  # seconds, in the latest `losses` jobs
        double alone_until, alone_work
        int losses
    Record record

cdef enum:
    MOST_THREADS = 256
    # Elements of a simple pass that repay waking one more thread.
    WORK_PER_THREAD = 32768
    # The first loss may only have woken the helpers.
    MOST_LOSSES = 3
    # Time alone for each unit of time lost, which bounds the cost of trying again.
    PATIENCE = 24
    OMP_PAUSE_SOFT = 1

cdef struct Share:
    Py_ssize_t next, stop
    double busy  # seconds that its thread worked
    char rest_of_cache_line[40]

ctypedef int (*Pause)(int kind) noexcept nogil

cdef Pause pause_openmp = <Pause>find_pause()
cdef int thread_count = 1
cdef bint adapting = True

OPENMP = WITH_OPENMP
MAX_THREADS = MOST_THREADS
# LLVM's runtime reads its environment at the first call, not on loading.
start_openmp()


cdef void strand() noexcept nogil:
    caller.stranded = True


if pause_openmp == NULL:
    pthread_atfork(NULL, NULL, strand)


cdef inline int allowed() noexcept nogil:
    return 1 if caller.stranded else min(thread_count, caller.limit) if caller.limit else thread_count


cdef inline double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef void keep_record(double lost) noexcept nogil:
    if lost <= 0:
        record.losses = 0
        return
    record.lost = lost + (record.lost if record.losses else 0)
    record.losses += 1
    if record.losses == MOST_LOSSES:
        record.losses, record.alone_work = 0, 2 * record.work
        record.alone_until = now() + min(PATIENCE * record.lost, 0.05)


cdef int team_for(double work) noexcept nogil:
    """How many threads a job deserves; `work` is its cost in elements of a simple pass."""
    cdef int team = <int>max(1.0, min(<double>allowed(), work / <double>WORK_PER_THREAD))
    record.work = work
    return 1 if team > 1 and adapting and work <= record.alone_work and now() < record.alone_until else team


cdef void drain(Worker worker, void* job, Share* shares, Py_ssize_t grain, int team,
                int thread, const fenv_t* callers_mode) noexcept nogil:
    """Do this thread's share, then help with the others'.

    Fixed shares keep data in the same core's cache from call to call; helping covers for a
    thread that woke late or lost its core.
    """
    cdef Share* share
    cdef Py_ssize_t start
    cdef int turn
    cdef double began = now()
    # Rounding and flush-to-zero are set for each thread, and other libraries may share the helpers.
    cdef fenv_t own_mode
    fegetenv(&own_mode)
    fesetenv(callers_mode)
    for turn in range(team):
        share = &shares[(thread + turn) % team]
        start = claim(&share.next, grain)
        while start < share.stop:
            worker(job, start, min(start + grain, share.stop), thread)
            start = claim(&share.next, grain)
    fesetenv(&own_mode)
    shares[thread].busy = now() - began


cdef void run(Worker worker, void* job, Py_ssize_t count, Py_ssize_t grain, int team) noexcept nogil:
    """Give the items [0, count) to `team` threads, at least `grain` at a time."""
    cdef Share shares[MOST_THREADS]
    cdef int thread
    team = <int>min(team, count)
    if team <= 1:
        worker(job, 0, count, 0)
        return
    grain = max(1, grain, count // (team * 64))
    for thread in range(team):
        shares[thread].next = count * thread // team
        shares[thread].stop = count * (thread + 1) // team
    cdef fenv_t mode
    fegetenv(&mode)
    cdef double began = now(), alone = 0
    # Always the full count: libgomp ends the threads that a smaller region leaves out.
    for thread in prange(team, num_threads=max(team, allowed()), schedule="static", chunksize=1):
        drain(worker, job, shares, grain, team, thread, &mode)
    for thread in range(team):
        alone += shares[thread].busy
    keep_record(now() - began - alone)


def set_adapting(bint enabled):
    """For tests: if False, a job always gets its full team."""
    global adapting
    adapting = enabled


def set_size(int count):
    global thread_count
    thread_count = count if WITH_OPENMP else 1
    caller.limit = 0


def set_limit(count):
    """Hold the calling thread's kernels to `count` threads. The full size lifts the limit."""
    caller.limit = max(count, 1) if count < thread_count else 0


def cpus():
    """Those of the process. OMP_PROC_BIND narrows the calling thread's own affinity to one."""
    return usable_cpus()


def size():
    return allowed()


def stop_threads():
    """End the calling thread's OpenMP workers; the next kernel starts new ones."""
    if pause_openmp != NULL:
        pause_openmp(OMP_PAUSE_SOFT)
