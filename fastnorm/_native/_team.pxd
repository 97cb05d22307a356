# Handles the items [start, stop) of a job. `thread` is below the team size and picks the scratch.
ctypedef void (*Worker)(void* job, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil

cdef int team_for(double work) noexcept nogil
cdef void run(Worker worker, void* job, Py_ssize_t count, Py_ssize_t grain, int team) noexcept nogil
