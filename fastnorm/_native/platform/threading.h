/* What the team needs of OpenMP, atomics and the floating-point unit. */
#include <sched.h>
#include <time.h>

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
#define atomic_read(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define atomic_write(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
#define atomic_add(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_SEQ_CST)

/* A thread's rounding and flush-to-zero settings. Only x86 is known to be slow on subnormals. */
#if defined(__x86_64__)
#include <xmmintrin.h>
#define float_mode() _mm_getcsr()
#define set_float_mode(mode) _mm_setcsr(mode)
#define FLUSHING 0x8040
#define relax() _mm_pause()
#elif defined(__aarch64__)
static inline unsigned long float_mode(void) {
    unsigned long mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(unsigned long mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#define FLUSHING 0
#define relax() __asm__ volatile("yield")
#else
#include <fenv.h>
#define float_mode() fegetround()
#define set_float_mode(mode) fesetround(mode)
#define FLUSHING 0
#define relax()
#endif

/* One turn of a wait. The thread that is waited for may need this very core. */
static inline void wait_a_little(long turn) {
    if (turn < 256) relax();
    else if (turn < 8192) sched_yield();
    else nanosleep(&(struct timespec){0, 20000}, NULL);
}
