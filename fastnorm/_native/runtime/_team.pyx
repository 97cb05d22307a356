"""The OpenMP team that runs every Job: for one phase, or kept awake through a whole plan."""

from cython.parallel cimport prange
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from fastnorm._native.runtime.job cimport Phase, Scratch
from fastnorm._native.platform.sanitizer cimport SANITIZED, set_usable

cdef extern from "platform/threading.h" nogil:
    bint WITH_OPENMP
    void start_openmp()
    int usable_cpus()
    void* find_pause()
    Py_ssize_t claim(Py_ssize_t* counter, Py_ssize_t amount)
    long atomic_read(long* place)
    void atomic_write(long* place, long value)
    void atomic_add(long* place, long amount)
    unsigned long FLUSHING
    unsigned long float_mode()
    void set_float_mode(unsigned long mode)
    void wait_a_little(long turn)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                       void (*in_child)() noexcept nogil)

# OpenMP gives each calling thread a team of its own.
cdef extern from * nogil:
    """
    static _Thread_local struct Caller {
        int limit, own_size, stranded, losses;
        double lost, alone_until, alone_work;
        void *crew;
    } caller;
    """
    struct Caller:
        int limit  # on the team; 0 for none
        int own_size  # in place of the process's count and the limit; 0 for none
        bint stranded  # OpenMP would wait for helpers that a fork left behind
        # A helper may be asleep, or share a core with its caller; the team is then slower than one
        # thread. After a few such losses in a row, the caller works alone for a while.
        int losses
        double lost  # seconds
        double alone_until, alone_work
        void* crew  # the helpers that are being kept awake
    Caller caller

cdef enum:
    MOST_THREADS = 256
    CACHE_LINE = 64
    # The first loss may only have woken the helpers.
    MOST_LOSSES = 3
    # Time alone for each unit of time lost, which bounds the cost of trying again.
    PATIENCE = 24
    OMP_PAUSE_SOFT = 1
    # Besides these, a crew's notice is the number of the round that is open.
    CLOSED = 0
    DISMISSED = -1

cdef struct Share:
    Py_ssize_t next, stop
    double busy  # seconds that its thread worked
    char rest_of_cache_line[40]

cdef struct Round:
    Worker worker
    void* arguments
    Py_ssize_t grain
    int team
    unsigned long mode
    char apart[CACHE_LINE]
    Share shares[MOST_THREADS]

cdef struct Crew:
    long notice
    char apart[CACHE_LINE]
    long inside  # helpers that may be reading the round
    char also_apart[CACHE_LINE]
    long rounds
    int size
    double waited  # seconds, by the caller
    Round round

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


cdef int allowed() noexcept nogil:
    if caller.stranded:
        return 1
    return caller.own_size or (min(thread_count, caller.limit) if caller.limit else thread_count)


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef void keep_record(double lost, double work) noexcept nogil:
    if lost <= 0:
        caller.losses = 0
        return
    caller.lost = lost + (caller.lost if caller.losses else 0)
    caller.losses += 1
    if caller.losses == MOST_LOSSES:
        caller.losses, caller.alone_work = 0, 2 * work
        caller.alone_until = now() + min(PATIENCE * caller.lost, 0.05)


cdef bint deserves_team(double work) noexcept nogil:
    return not (adapting and work <= caller.alone_work and now() < caller.alone_until)


cdef void drain(Round* round, int thread) noexcept nogil:
    """Do this thread's share, then help with the others'.

    Fixed shares keep data in the same core's cache from call to call; helping covers for a
    thread that woke late or lost its core.
    """
    cdef Share* share
    cdef Py_ssize_t start, grain = round.grain
    cdef int turn
    cdef double began = now()
    # Rounding and flush-to-zero are set for each thread, and other libraries may share the helpers.
    cdef unsigned long own_mode = float_mode()
    set_float_mode(round.mode)
    for turn in range(round.team):
        share = &round.shares[(thread + turn) % round.team]
        start = claim(&share.next, grain)
        while start < share.stop:
            round.worker(round.arguments, start, min(start + grain, share.stop), thread)
            start = claim(&share.next, grain)
    set_float_mode(own_mode)
    round.shares[thread].busy += now() - began


cdef inline Py_ssize_t grain_for(Py_ssize_t count, Py_ssize_t wanted, int team) noexcept nogil:
    return max(1, min(wanted, count // team // 4), count // (team * 64))


cdef void deal(Round* round, Worker worker, void* arguments, Py_ssize_t count, Py_ssize_t grain,
               int team) noexcept nogil:
    cdef int thread
    round.worker, round.arguments, round.team, round.mode = worker, arguments, team, float_mode()
    round.grain = grain_for(count, grain, team)
    for thread in range(team):
        round.shares[thread].next = count * thread // team
        round.shares[thread].stop = count * (thread + 1) // team


cdef void lead(Crew* crew) noexcept nogil:
    """The caller waits only for helpers that have joined in, never for one to wake."""
    cdef long turn = 0
    crew.rounds += 1
    atomic_write(&crew.notice, crew.rounds)
    drain(&crew.round, 0)
    atomic_write(&crew.notice, CLOSED)
    cdef double began = now()
    while atomic_read(&crew.inside):
        wait_a_little(turn)
        turn += 1
    crew.waited += now() - began


cdef void follow(Crew* crew, int thread) noexcept nogil:
    cdef long notice, done = CLOSED, turn = 0
    while True:
        notice = atomic_read(&crew.notice)
        if notice == DISMISSED:
            return
        if notice == CLOSED or notice == done:
            wait_a_little(turn)
            turn += 1
            continue
        atomic_add(&crew.inside, 1)
        # If the round is still open, the caller will see this helper before it deals another.
        if atomic_read(&crew.notice) == notice and thread < crew.round.team:
            drain(&crew.round, thread)
        atomic_add(&crew.inside, -1)
        done, turn = notice, 0


cdef double direct(Crew* crew, Body body, void* context) noexcept nogil:
    """Returns the seconds that the caller worked."""
    cdef double began = now()
    caller.crew = crew
    body(context)
    caller.crew = NULL
    atomic_write(&crew.notice, DISMISSED)
    return now() - began - crew.waited


cdef void with_team(Body body, void* context, double work) noexcept nogil:
    """Call `body` on this thread, with the helpers awake for all that it runs. It must not call Python."""
    cdef Crew crew
    cdef Share* shares = crew.round.shares
    cdef int thread, size = allowed()
    cdef double began = now(), alone = 0
    cdef Crew* shared = &crew
    crew.notice, crew.inside, crew.rounds, crew.size, crew.waited = CLOSED, 0, 0, size, 0
    for thread in range(size):
        shares[thread].busy = 0
    # Always the full count: libgomp ends the threads that a smaller region leaves out.
    for thread in prange(size, num_threads=size, schedule="static", chunksize=1):
        if thread:
            follow(shared, thread)
        else:
            shares[0].busy = direct(shared, body, context)
    for thread in range(size):
        alone += shares[thread].busy
    keep_record(now() - began - alone, work)


cdef void run(Worker worker, void* arguments, Py_ssize_t count, Py_ssize_t grain, int team) noexcept nogil:
    """Give the items [0, count) to `team` threads, at least `grain` at a time."""
    cdef Crew* crew = <Crew*>caller.crew if team > 1 else NULL
    team = <int>min(team, count, crew.size if crew else 1)
    if team > 1:
        deal(&crew.round, worker, arguments, count, grain, team)
        lead(crew)
    elif count:
        worker(arguments, 0, count, 0)


cdef inline Py_ssize_t in_lines(Py_ssize_t size) noexcept nogil:
    """The extra lines keep one thread's prefetcher out of its neighbour's memory."""
    return (size + 5 * CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE if size else 0


cdef Py_ssize_t scratch_bytes(const Job* job) noexcept nogil:
    return in_lines(job.shared_bytes) + job.team * in_lines(job.thread_bytes)


cdef inline unsigned long start_job(Job* job, char* scratch, long long* bad_index) noexcept nogil:
    """Returns the floating-point mode to go back to."""
    cdef unsigned long mode = float_mode() if job.flushes else 0
    (<Scratch*>job.arguments)[0] = Scratch(scratch, scratch + in_lines(job.shared_bytes),
                                           in_lines(job.thread_bytes), job.team, bad_index)
    if job.flushes:
        set_float_mode(mode | FLUSHING)
    return mode


cdef void set_margins_usable(const Job* job, char* scratch, bint usable) noexcept nogil:
    """Those after the shared scratch, and after each thread's."""
    cdef Py_ssize_t size
    cdef int part
    for part in range(job.team + 1):
        size = job.thread_bytes if part else job.shared_bytes
        set_usable(scratch + size, in_lines(size) - size, usable)
        scratch += in_lines(size)


cdef long long perform(Job* job, char* scratch) noexcept nogil:
    """Run a bound Job, alone unless within `with_team`. Returns an index that was out of range, or 0."""
    cdef long long bad_index = 0
    cdef unsigned long mode = start_job(job, scratch, &bad_index)
    cdef const Phase* phase
    cdef int number
    if SANITIZED:
        set_margins_usable(job, scratch, False)
    for number in range(job.phase_count):
        phase = &job.phases[number]
        run(phase.worker, job.arguments, phase.tasks, phase.grain, job.team)
    if SANITIZED:
        set_margins_usable(job, scratch, True)
    if job.flushes:
        set_float_mode(mode)
    (<Scratch*>job.arguments).bad_index = NULL
    return bad_index


cdef double rehearse_phase(const Phase* phase, void* arguments, int team) noexcept nogil:
    cdef double loads[MOST_THREADS]
    cdef double began, longest = 0
    cdef Py_ssize_t grain = grain_for(phase.tasks, phase.grain, team), start
    cdef int thread, idlest
    for thread in range(team):
        loads[thread] = 0
    for start from 0 <= start < phase.tasks by grain:
        idlest = 0
        for thread in range(team):
            idlest = thread if loads[thread] < loads[idlest] else idlest
        began = now()
        phase.worker(arguments, start, min(start + grain, phase.tasks), 0)
        loads[idlest] += now() - began
        longest = max(longest, loads[idlest])
    return longest


cdef double rehearse(Job* job, char* scratch) noexcept nogil:
    """Run it alone, and return the seconds that its team would take if each task were as quick."""
    cdef long long bad_index = 0
    cdef unsigned long mode = start_job(job, scratch, &bad_index)
    cdef double seconds = 0, last = 0
    cdef int number
    for number in range(job.phase_count):
        seconds += last
        last = rehearse_phase(&job.phases[number], job.arguments, job.team)
    if job.flushes:
        set_float_mode(mode)
    if job.inner_tasks:
        last *= <double>((job.inner_tasks + job.team - 1) // job.team) / job.inner_tasks
    return seconds + last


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


def swap_own_size(int count):
    """Give the calling thread a team of `count`, or the usual one for 0. Returns what it had."""
    before = caller.own_size
    caller.own_size = min(count, MOST_THREADS) if WITH_OPENMP else 0
    return before


def cpus():
    """Those of the process. OMP_PROC_BIND narrows the calling thread's own affinity to one."""
    return usable_cpus()


def size():
    return allowed()


def stop_threads():
    """End the calling thread's OpenMP workers; the next kernel starts new ones."""
    if pause_openmp != NULL:
        pause_openmp(OMP_PAUSE_SOFT)
