# The OpenMP runtime, if the compiler has one.

ctypedef int (*PauseOpenMP)(int kind) noexcept nogil

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <dlfcn.h>
    #include <omp.h>
    #define WITH_OPENMP 1
    #define start_openmp() omp_get_max_threads()
    #define usable_cpus() omp_get_num_procs()
    /* It is not linked: another library may have loaded a libgomp from before GCC 9, which lacks it. */
    #define find_openmp_pause() dlsym(RTLD_DEFAULT, "omp_pause_resource_all")
    #else
    #define WITH_OPENMP 0
    #define start_openmp()
    #define usable_cpus() 1
    #define find_openmp_pause() NULL
    #endif
    """
    bint WITH_OPENMP
    void start_openmp()
    # The count follows the process's affinity.
    int usable_cpus()
    # It returns a PauseOpenMP, or null.
    void* find_openmp_pause()

cdef enum:
    OMP_PAUSE_SOFT = 1
