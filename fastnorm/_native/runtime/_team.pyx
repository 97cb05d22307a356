"""The team that runs every Job: for one phase, or kept awake through a whole plan.

Its helpers are OpenMP's threads. They are a crew of our own where the compiler has no OpenMP, and where no
trial has shown that there is room for more threads: OpenMP ends the process if it cannot start one.
"""

from cython.parallel cimport prange
from libc.stdlib cimport calloc, free

from fastnorm._native.platform.clock cimport now
from fastnorm._native.platform.float_mode cimport FLUSH_TO_ZERO, FloatMode, get_float_mode, set_float_mode
from fastnorm._native.platform.openmp cimport (
    OMP_PAUSE_SOFT, WITH_OPENMP, PauseOpenMP, find_openmp_pause, omp_get_num_places, omp_get_place_num_procs,
    omp_get_place_proc_ids, start_openmp)
from fastnorm._native.platform.sanitizer cimport SANITIZED, set_usable
from fastnorm._native.platform.threads cimport (
    Mutex, add_relaxed, atomic_add, atomic_read, atomic_write, back_off, init_mutex, lock_mutex, on_fork,
    unlock_mutex, usual_stack)
from fastnorm._native.runtime.crew cimport (
    MOST_THREADS, Crew, call_helpers, has_room_for, hire_helpers, recall_helpers, shrink_crew)
from fastnorm._native.runtime.job cimport Phase, Scratch

# Each calling thread has a team of its own.
cdef extern from * nogil:
    """
    static _Thread_local struct Caller {
        int limit, own_size, openmp_helpers, is_capped, lost_helpers, losses;
        double seconds_lost, alone_until, alone_work;
        void *awake;
    } caller;
    """
    struct Caller:
        int limit  # on the team; 0 for none
        int own_size  # in place of the process's count and the limit; 0 for none
        int openmp_helpers  # those that OpenMP has kept from this thread's last region
        bint is_capped  # it gets no more of them, and a larger team is a crew
        bint lost_helpers  # OpenMP would wait for helpers that a fork left behind
        # A helper may be asleep, or share a core with its caller; the team is then slower than one
        # thread. After a few such losses in a row, the caller works alone for a while.
        int losses
        double seconds_lost, alone_until, alone_work
        void* awake  # its AwakeTeam, within `with_team`
    Caller caller

cdef enum:
    CACHE_LINE = 64
    # Threads that others may start between our trial and OpenMP's own start.
    SPARE_THREADS = 4
    # After so many trials in quick succession, there is only one a second.
    BURST_OF_TRIALS = 8
    # The first loss may only have woken the helpers.
    MOST_LOSSES = 3
    # Time alone for each unit of time lost, which bounds the cost of trying again.
    PATIENCE = 24
    # The values of `open_loop` that are not the number of a loop.
    CLOSED = 0
    DISMISSED = -1

# The tasks that are left of one thread's share.
cdef struct TaskRange:
    Py_ssize_t next, stop
    double busy_seconds  # of its thread
    char rest_of_cache_line[40]

cdef struct ParallelLoop:
    Worker worker
    void* arguments
    Py_ssize_t grain
    int team
    FloatMode mode
    char padding[CACHE_LINE]
    TaskRange shares[MOST_THREADS]

# Helpers that spin between one parallel loop and the next.
cdef struct AwakeTeam:
    Py_ssize_t open_loop
    char padding[CACHE_LINE]
    Py_ssize_t helpers_inside  # those that may be reading `loop`
    char more_padding[CACHE_LINE]
    Py_ssize_t loops_opened
    int size
    double seconds_waited  # by the caller
    ParallelLoop loop

cdef PauseOpenMP pause_openmp = <PauseOpenMP>find_openmp_pause()
cdef int thread_count = 1
cdef bint adapting = True, wants_openmp = True
cdef size_t openmp_stack = usual_stack()
cdef double trials_paid_at = 0
cdef Crew* idle_crews = NULL
# It guards the idle crews, and lets one caller at a time start threads.
cdef Mutex mutex

OPENMP = WITH_OPENMP
MAX_THREADS = MOST_THREADS
# LLVM's runtime reads its environment at the first call, not on loading.
start_openmp()


cdef void lock() noexcept nogil:
    lock_mutex(&mutex)


cdef void unlock() noexcept nogil:
    unlock_mutex(&mutex)


cdef void forget_helpers() noexcept nogil:
    global idle_crews
    idle_crews, caller.lost_helpers = NULL, pause_openmp == NULL
    unlock()


init_mutex(&mutex)
on_fork(lock, unlock, forget_helpers)


cdef int allowed() noexcept nogil:
    """Return the most threads that the calling thread's kernels may use."""
    return caller.own_size or (min(thread_count, caller.limit) if caller.limit else thread_count)


cdef void record_loss(double seconds_lost, double work) noexcept nogil:
    """Note how much slower than one thread the team was. A gain is negative."""
    if seconds_lost <= 0:
        caller.losses = 0
        return
    caller.seconds_lost = seconds_lost + (caller.seconds_lost if caller.losses else 0)
    caller.losses += 1
    if caller.losses == MOST_LOSSES:
        caller.losses, caller.alone_work = 0, 2 * work
        caller.alone_until = now() + min(PATIENCE * caller.seconds_lost, 0.05)


cdef bint deserves_team(double work) noexcept nogil:
    return not (adapting and work <= caller.alone_work and now() < caller.alone_until)


cdef void work_and_steal(ParallelLoop* loop, int thread) noexcept nogil:
    """Do this thread's share, then steal tasks from the others'.

    Fixed shares keep data in the same core's cache from call to call; stealing covers for a
    thread that woke late or lost its core.
    """
    cdef TaskRange* share
    cdef Py_ssize_t start, grain = loop.grain
    cdef int distance
    cdef double began = now()
    # Rounding and flush-to-zero are set for each thread, and other libraries may share the helpers.
    cdef FloatMode own_mode = get_float_mode()
    set_float_mode(loop.mode)
    for distance in range(loop.team):
        share = &loop.shares[(thread + distance) % loop.team]
        start = add_relaxed(&share.next, grain)
        while start < share.stop:
            loop.worker(loop.arguments, start, min(start + grain, share.stop), thread)
            start = add_relaxed(&share.next, grain)
    set_float_mode(own_mode)
    loop.shares[thread].busy_seconds += now() - began


cdef inline Py_ssize_t grain_for(Py_ssize_t count, Py_ssize_t wanted, int team) noexcept nogil:
    return max(1, min(wanted, count // team // 4), count // (team * 64))


cdef void share_out(ParallelLoop* loop, Worker worker, void* arguments, Py_ssize_t count, Py_ssize_t grain,
                    int team) noexcept nogil:
    cdef int thread
    loop.worker, loop.arguments, loop.team, loop.mode = worker, arguments, team, get_float_mode()
    loop.grain = grain_for(count, grain, team)
    for thread in range(team):
        loop.shares[thread].next = count * thread // team
        loop.shares[thread].stop = count * (thread + 1) // team


cdef void run_loop(AwakeTeam* awake) noexcept nogil:
    """The caller waits only for helpers that have joined in, never for one to wake."""
    cdef Py_ssize_t attempts = 0
    awake.loops_opened += 1
    atomic_write(&awake.open_loop, awake.loops_opened)
    work_and_steal(&awake.loop, 0)
    atomic_write(&awake.open_loop, CLOSED)
    cdef double began = now()
    while atomic_read(&awake.helpers_inside):
        back_off(attempts)
        attempts += 1
    awake.seconds_waited += now() - began


cdef void run_helper(void* team, int thread) noexcept nogil:
    """Join each loop that the caller opens, until it dismisses the team."""
    cdef AwakeTeam* awake = <AwakeTeam*>team
    cdef Py_ssize_t opened, done = CLOSED, attempts = 0
    while True:
        opened = atomic_read(&awake.open_loop)
        if opened == DISMISSED:
            return
        if opened == CLOSED or opened == done:
            back_off(attempts)
            attempts += 1
            continue
        atomic_add(&awake.helpers_inside, 1)
        # If the loop is still open, the caller will see this helper before it shares out another.
        if atomic_read(&awake.open_loop) == opened and thread < awake.loop.team:
            work_and_steal(&awake.loop, thread)
        atomic_add(&awake.helpers_inside, -1)
        done, attempts = opened, 0


cdef void run_caller(AwakeTeam* awake, Body body, void* context) noexcept nogil:
    cdef double began = now()
    caller.awake = awake
    body(context)
    caller.awake = NULL
    atomic_write(&awake.open_loop, DISMISSED)
    awake.loop.shares[0].busy_seconds = now() - began - awake.seconds_waited


cdef bint openmp_may_start(int threads) noexcept nogil:
    """A trial can take milliseconds. So callers that come and go get crews, which outlive them."""
    global trials_paid_at
    if trials_paid_at - now() > <double>BURST_OF_TRIALS:
        return False
    trials_paid_at = max(trials_paid_at, now()) + 1
    return has_room_for(min(threads + SPARE_THREADS, MOST_THREADS), openmp_stack)


cdef bint run_with_openmp(AwakeTeam* awake, Body body, void* context) noexcept nogil:
    """Return False, with nothing done, if OpenMP cannot be trusted to have the threads."""
    cdef int thread, size = awake.size, missing = size - 1 - caller.openmp_helpers
    if not (WITH_OPENMP and wants_openmp) or caller.lost_helpers or (missing > 0 and caller.is_capped):
        return False
    if missing > 0:
        lock()
        caller.is_capped = not openmp_may_start(missing)
        if caller.is_capped:
            unlock()
            return False
    if size > 1:
        caller.openmp_helpers = size - 1
    # The region always has the full count, since libgomp ends the threads that a smaller one leaves out.
    for thread in prange(size, num_threads=size, schedule="static", chunksize=1):
        if thread:
            run_helper(awake, thread)
        else:
            if missing > 0:
                unlock()
            run_caller(awake, body, context)
    return True


cdef Crew* take_crew(int size) noexcept nogil:
    """The crew may have fewer helpers than `size`, and is null if there is no memory for one."""
    global idle_crews
    lock()
    cdef Crew* crew = idle_crews if idle_crews else <Crew*>calloc(1, sizeof(Crew))
    if crew:
        idle_crews = crew.next_idle
        hire_helpers(crew, size)
    unlock()
    return crew


cdef void run_with_crew(AwakeTeam* awake, Body body, void* context) noexcept nogil:
    global idle_crews
    cdef Crew* crew = take_crew(awake.size - 1)
    cdef int helpers = min(awake.size - 1, crew.size) if crew else 0
    awake.size = helpers + 1
    call_helpers(crew, helpers, run_helper, awake)
    run_caller(awake, body, context)
    recall_helpers(crew, helpers)
    if crew:
        lock()
        crew.next_idle, idle_crews = idle_crews, crew
        unlock()


cdef void with_team(Body body, void* context, double work) noexcept nogil:
    """Call `body` on this thread, with the helpers awake for all that it runs. It must not call Python."""
    cdef AwakeTeam awake
    cdef TaskRange* shares = awake.loop.shares
    cdef int thread, size = allowed()
    cdef double began = now(), seconds_alone = 0
    awake.open_loop, awake.helpers_inside, awake.loops_opened = CLOSED, 0, 0
    awake.size, awake.seconds_waited = size, 0
    for thread in range(size):
        shares[thread].busy_seconds = 0
    if not run_with_openmp(&awake, body, context):
        run_with_crew(&awake, body, context)
    for thread in range(size):
        seconds_alone += shares[thread].busy_seconds
    record_loss(now() - began - seconds_alone, work)


cdef void run(Worker worker, void* arguments, Py_ssize_t count, Py_ssize_t grain, int team) noexcept nogil:
    """Give the items [0, count) to `team` threads, at least `grain` at a time."""
    cdef AwakeTeam* awake = <AwakeTeam*>caller.awake if team > 1 else NULL
    team = <int>min(team, count, awake.size if awake else 1)
    if team > 1:
        share_out(&awake.loop, worker, arguments, count, grain, team)
        run_loop(awake)
    elif count:
        worker(arguments, 0, count, 0)


cdef inline Py_ssize_t padded_size(Py_ssize_t size) noexcept nogil:
    """The extra lines keep one thread's prefetcher out of its neighbour's memory."""
    return (size + 5 * CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE if size else 0


cdef Py_ssize_t scratch_bytes(const Job* job) noexcept nogil:
    return padded_size(job.shared_bytes) + job.team * padded_size(job.thread_bytes)


cdef inline FloatMode start_job(Job* job, char* scratch, long long* bad_index) noexcept nogil:
    """Return the floating-point mode to go back to."""
    cdef FloatMode mode = get_float_mode() if job.flushes else 0
    (<Scratch*>job.arguments)[0] = Scratch(scratch + job.team * padded_size(job.thread_bytes), scratch,
                                           padded_size(job.thread_bytes), job.team, bad_index)
    if job.flushes:
        set_float_mode(mode | FLUSH_TO_ZERO)
    return mode


cdef void set_margins_usable(const Job* job, char* scratch, bint usable) noexcept nogil:
    """A margin follows each thread's scratch, and the shared one."""
    cdef Py_ssize_t size
    cdef int part
    for part in range(job.team + 1):
        size = job.thread_bytes if part < job.team else job.shared_bytes
        set_usable(scratch + size, padded_size(size) - size, usable)
        scratch += padded_size(size)


cdef long long perform(Job* job, char* scratch) noexcept nogil:
    """Run a bound Job, alone unless within `with_team`. Return an index that was out of range, or 0."""
    cdef long long bad_index = 0
    cdef FloatMode mode = start_job(job, scratch, &bad_index)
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


cdef double simulate_phase(const Phase* phase, void* arguments, int team) noexcept nogil:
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


cdef double simulate(Job* job, char* scratch) noexcept nogil:
    """Run a Job alone, and return the seconds that its team would take if each task were as quick."""
    cdef long long bad_index = 0
    cdef FloatMode mode = start_job(job, scratch, &bad_index)
    cdef double seconds = 0, last = 0
    cdef int number
    for number in range(job.phase_count):
        seconds += last
        last = simulate_phase(&job.phases[number], job.arguments, job.team)
    if job.flushes:
        set_float_mode(mode)
    if job.inner_tasks:
        last *= <double>((job.inner_tasks + job.team - 1) // job.team) / job.inner_tasks
    return seconds + last


def set_adapting(bint enabled):
    """For tests: if False, a job always gets its full team."""
    global adapting
    adapting = enabled


def set_openmp(bint enabled):
    """For tests: if False, the helpers are our own threads, as in a build without OpenMP."""
    global wants_openmp
    wants_openmp = enabled


def set_openmp_stack(size_t size):
    """Say how large a stack OpenMP has been told to give its threads, or 0 for the usual one."""
    global openmp_stack
    openmp_stack = size or usual_stack()


def set_size(int count):
    """Threads that the system has refused are asked for again."""
    global thread_count
    thread_count, caller.limit, caller.is_capped = count, 0, False
    lock()
    cdef Crew* crew = idle_crews
    while crew:
        crew.most_asked, crew = crew.size, crew.next_idle
    unlock()


def set_limit(count):
    """Hold the calling thread's kernels to `count` threads. The full size lifts the limit."""
    caller.limit = max(count, 1) if count < thread_count else 0


def swap_own_size(int count):
    """Give the calling thread a team of `count`, or the usual one for 0. Return what it had."""
    before = caller.own_size
    caller.own_size = min(count, MOST_THREADS)
    return before


def bound_cpus():
    """Return the CPUs that OpenMP binds threads to, if any. It narrows the caller's own affinity to one."""
    cdef int cpus[8192]
    cdef int place, count
    found = set()
    for place in range(omp_get_num_places()):
        count = omp_get_place_num_procs(place)
        if count <= 8192:
            omp_get_place_proc_ids(place, cpus)
            found.update([cpu for cpu in cpus[:count]])
    return found


def size():
    return allowed()


def stop_threads():
    """End the calling thread's OpenMP workers, and every idle crew. The next kernel starts new ones."""
    global idle_crews
    cdef Crew* crew
    if pause_openmp != NULL:
        pause_openmp(OMP_PAUSE_SOFT)
        caller.openmp_helpers, caller.is_capped = 0, False
    lock()
    while idle_crews:
        crew, idle_crews = idle_crews, idle_crews.next_idle
        shrink_crew(crew, 0)
        free(crew)
    unlock()
