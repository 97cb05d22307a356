# A thread's rounding and flush-to-zero settings.

cdef extern from * nogil:
    """
    typedef unsigned long long FloatMode;
    #if defined(__x86_64__)
    #include <xmmintrin.h>
    #define get_float_mode() _mm_getcsr()
    #define set_float_mode(mode) _mm_setcsr(mode)
    #define FLUSH_TO_ZERO 0x8040
    #elif defined(__aarch64__)
    static inline FloatMode get_float_mode(void) {
        FloatMode mode;
        __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static inline void set_float_mode(FloatMode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
    #define FLUSH_TO_ZERO 0
    #else
    #include <fenv.h>
    #define get_float_mode() fegetround()
    #define set_float_mode(mode) fesetround(mode)
    #define FLUSH_TO_ZERO 0
    #endif
    """
    ctypedef unsigned long long FloatMode
    # These bits are set only on x86, which alone is known to be slow on subnormals.
    FloatMode FLUSH_TO_ZERO
    FloatMode get_float_mode()
    void set_float_mode(FloatMode mode)
