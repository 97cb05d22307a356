"""What the processor can run. Built without any optional instruction, so it loads everywhere."""

cdef extern from *:
    """
    #include <unistd.h>
    #ifdef __x86_64__
    #include <cpuid.h>
    static int has_f16c(void) {
        unsigned a, b, c, d;
        return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    }
    static int has_avx_vnni(void) {
        unsigned a, b, c, d;
        int has_leaf = __get_cpuid_count(7, 0, &a, &b, &c, &d) && a;
        return has_leaf && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 16);
    }
    /* These builtins also check that the operating system saves the wide registers. */
    #define HAS(feature) __builtin_cpu_supports(feature)
    #define has_avx2() (HAS("avx2") && HAS("fma") && has_f16c())
    #define has_avx512() (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
    #define has_avx512_vnni() HAS("avx512vnni")
    #define is_amd() __builtin_cpu_is("amd")
    #else
    #define is_amd() 0
    #define has_avx_vnni() 0
    #define has_avx512_vnni() 0
    #define has_avx2() 0
    #define has_avx512() 0
    #endif
    #ifdef _SC_LEVEL2_CACHE_SIZE
    #define cache_size(level) sysconf(level == 2 ? _SC_LEVEL2_CACHE_SIZE : _SC_LEVEL3_CACHE_SIZE)
    #else
    #define cache_size(level) 0
    #endif
    """
    bint is_amd()
    bint has_avx_vnni()
    bint has_avx512_vnni()
    bint has_avx2()
    bint has_avx512()
    long cache_size(int level)

# From the narrowest to the widest.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")[:1 if not has_avx2() else 3 if has_avx512() else 2]
# Those that have dot products of integers.
WITH_VNNI = (("avx2",) if has_avx_vnni() else ()) + (("avx512",) if has_avx512_vnni() else ())

# Zen adds vectors in two units of their own. Intel does that in its multipliers.
HAS_ADDERS = is_amd()

# Where the system does not say, assume a common server core.
L2_BYTES = max(cache_size(2), 0) or 1 << 20
L3_BYTES = max(cache_size(3), 0) or 32 << 20
