cdef extern from * nogil:
    """
    #ifdef _WIN32
    #define WIN32_LEAN_AND_MEAN
    #include <windows.h>
    static inline double now(void) {
        LARGE_INTEGER ticks, rate;
        QueryPerformanceCounter(&ticks);
        QueryPerformanceFrequency(&rate);
        return (double)ticks.QuadPart / rate.QuadPart;
    }
    #else
    #include <time.h>
    static inline double now(void) {
        struct timespec time;
    #ifdef __APPLE__  /* its CLOCK_MONOTONIC counts whole microseconds */
        clock_gettime(CLOCK_UPTIME_RAW, &time);
    #else
        clock_gettime(CLOCK_MONOTONIC, &time);
    #endif
        return time.tv_sec + 1e-9 * time.tv_nsec;
    }
    #endif
    """
    # It returns seconds from an arbitrary start, and never goes back.
    double now()
