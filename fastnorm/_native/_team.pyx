"""The one OpenMP loop, which every kernel runs its workers through."""

from cython.parallel cimport prange

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define WITH_OPENMP 1
    #define start_openmp() omp_get_max_threads()
    #define stop_openmp_threads() omp_pause_resource_all(omp_pause_soft)
    #else
    #define WITH_OPENMP 0
    #define start_openmp()
    #define stop_openmp_threads()
    #endif
    #define claim(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED)
    """
    bint WITH_OPENMP
    void start_openmp()
    void stop_openmp_threads()
    Py_ssize_t claim(Py_ssize_t* counter, Py_ssize_t amount)

cdef enum:
    MOST_THREADS = 256
    # Elements of a simple pass that repay waking one more thread.
    WORK_PER_THREAD = 32768

cdef struct Share:
    Py_ssize_t next, stop
    char rest_of_cache_line[48]

cdef int thread_count = 1

OPENMP = WITH_OPENMP
MAX_THREADS = MOST_THREADS
# LLVM's runtime reads its environment at the first call, not on loading.
start_openmp()


cdef int team_for(double work) noexcept nogil:
    """How many threads a job deserves; `work` is its cost in elements of a simple pass."""
    return <int>max(1.0, min(<double>thread_count, work / <double>WORK_PER_THREAD))


cdef void drain(Worker worker, void* job, Share* shares, Py_ssize_t grain, int team,
                int thread) noexcept nogil:
    """Do this thread's share, then help with the others'.

    Fixed shares keep data in the same core's cache from call to call; helping covers for a
    thread that woke late or lost its core.
    """
    cdef Share* share
    cdef Py_ssize_t start
    cdef int turn
    for turn in range(team):
        share = &shares[(thread + turn) % team]
        start = claim(&share.next, grain)
        while start < share.stop:
            worker(job, start, min(start + grain, share.stop), thread)
            start = claim(&share.next, grain)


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
    # Always the full count: libgomp ends the threads that a smaller region leaves out.
    for thread in prange(team, num_threads=max(team, thread_count), schedule="static", chunksize=1):
        drain(worker, job, shares, grain, team, thread)


def set_size(int count):
    global thread_count
    thread_count = count if WITH_OPENMP else 1


def size():
    return thread_count


def stop_threads():
    """End the calling thread's OpenMP workers; the next kernel starts new ones."""
    stop_openmp_threads()
