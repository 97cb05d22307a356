# A Job is a kernel bound to its arrays: workers, their arguments and their task counts.
#
# A binder fills one in from a Call. It runs without the GIL, allocates nothing and reads no element, and
# it must be quick: a plan binds each step just before running it, so that a new shape costs nothing more.

cdef extern from * nogil:
    """
    /* Every function of a .pxd file is inlined, unless it is given this return type. */
    #define outlined void __attribute__((noinline))
    """
    ctypedef void outlined

cdef enum:
    MOST_AXES = 8
    MOST_VIEWS = 24
    MOST_NUMBERS = 64

cdef enum:
    MOST_PHASES = 4
    ARGUMENT_WORDS = 512
    # Elements of a simple pass that a thread takes on at once.
    GRAIN = 16384
    # Elements of a simple pass that repay one more thread.
    WORK_PER_THREAD = 32768

cdef enum ElementType:
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64

# An aligned array in the machine's byte order. Steps count elements.
cdef struct View:
    char* data  # null for an array that was left out
    ElementType type
    int rank
    Py_ssize_t itemsize
    Py_ssize_t shape[MOST_AXES]
    Py_ssize_t steps[MOST_AXES]

# The head of a program of the elementwise machine. Its `views` all have one shape. It writes the first,
# which as an epilogue it also reads; the others are its operands.
cdef struct Program:
    # Over the box that has counts[axis] elements from first[axis] on.
    void (*over_box)(const Program* program, const View* views, const Py_ssize_t* first,
                     const Py_ssize_t* counts) noexcept nogil
    # Over `count` elements from `first` on, numbered as they lie in the memory of the dense views[0].
    void (*over_range)(const Program* program, const View* views, Py_ssize_t first,
                       Py_ssize_t count) noexcept nogil
    double cost  # of one element, in simple passes
    int views

# What it points to outlives the Job.
cdef struct Call:
    const View* views
    const Py_ssize_t* numbers
    const double* reals
    int view_count, number_count
    const Program* program  # may be null
    const View* program_views  # the last of `views`
    int threads
    Py_ssize_t l2_bytes, l3_bytes

# The first member of every Job's arguments. It is filled in after binding.
cdef struct Scratch:
    char* shared
    char* data
    Py_ssize_t bytes_per_thread
    int team  # for a lone task that shares out its own items
    long long* bad_index  # a worker puts one here that is out of range, as 0 never is

# Handles the tasks [start, stop). `thread` is below the team's size, and picks the scratch.
ctypedef void (*Worker)(void* arguments, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil

cdef struct Phase:
    Worker worker
    Py_ssize_t tasks, grain

cdef struct Job:
    Phase phases[MOST_PHASES]  # each ends before the next begins
    int phase_count, team
    double work  # in elements of a simple pass
    Py_ssize_t shared_bytes, thread_bytes  # of scratch, which starts on a cache line
    Py_ssize_t inner_tasks  # if its last phase is one task that shares out this many items at a time
    bint flushes  # subnormal floats count as zero
    long long arguments[ARGUMENT_WORDS]

ctypedef void (*Binder)(const Call* call, Job* job) noexcept nogil


cdef inline void bind(Binder binder, const Call* call, Job* job) noexcept nogil:
    job.phase_count, job.team, job.work, job.flushes = 0, 1, 0, False
    job.shared_bytes = job.thread_bytes = job.inner_tasks = 0
    binder(call, job)


cdef inline int set_work(Job* job, const Call* call, double work) noexcept nogil:
    """Returns the size of the team that so much work deserves."""
    job.work, job.team = work, <int>max(1.0, min(<double>call.threads, work / <double>WORK_PER_THREAD))
    return job.team


cdef inline void add_phase(Job* job, Worker worker, Py_ssize_t tasks, Py_ssize_t grain) noexcept nogil:
    """A thread takes at least `grain` tasks at a time."""
    job.phases[job.phase_count] = Phase(worker, tasks, grain)
    job.phase_count += 1


cdef inline void* scratch_of(const Scratch* space, int thread) noexcept nogil:
    return space.data + thread * space.bytes_per_thread


cdef inline Py_ssize_t elements_of(const View* view) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int axis
    for axis in range(view.rank):
        count *= view.shape[axis]
    return count
