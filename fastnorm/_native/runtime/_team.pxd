from fastnorm._native.runtime.job cimport Job, Worker

ctypedef void (*Body)(void* context) noexcept nogil

cdef int allowed() noexcept nogil
cdef void run(Worker worker, void* arguments, Py_ssize_t count, Py_ssize_t grain, int team) noexcept nogil
cdef Py_ssize_t scratch_bytes(const Job* job) noexcept nogil
cdef long long perform(Job* job, char* scratch) noexcept nogil
cdef double simulate(Job* job, char* scratch) noexcept nogil
cdef bint deserves_team(double work) noexcept nogil
cdef void with_team(Body body, void* context, double work) noexcept nogil
