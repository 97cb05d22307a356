# The OpenMP runtime, if the compiler has one.

ctypedef int (*PauseOpenMP)(int kind) noexcept nogil

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define WITH_OPENMP 1
    #define start_openmp() omp_get_max_threads()
    #else
    #define WITH_OPENMP 0
    #define start_openmp()
    #define omp_get_num_places() 0
    #define omp_get_place_num_procs(place) 0
    #define omp_get_place_proc_ids(place, cpus)
    #endif
    #if defined(_OPENMP) && !defined(_WIN32)
    #include <dlfcn.h>
    /* It is not linked: another library may have loaded a libgomp from before GCC 9, which lacks it. */
    #define find_openmp_pause() dlsym(RTLD_DEFAULT, "omp_pause_resource_all")
    #else
    #define find_openmp_pause() NULL
    #endif
    """
    bint WITH_OPENMP
    void start_openmp()
    # A place is a set of CPUs that threads are bound to.
    int omp_get_num_places()
    int omp_get_place_num_procs(int place)
    void omp_get_place_proc_ids(int place, int* cpus)
    # It returns a PauseOpenMP, or null.
    void* find_openmp_pause()

cdef enum:
    OMP_PAUSE_SOFT = 1
