"""What the processor can run. This module is built without any optional instruction, so it loads everywhere.

It reads CPUID itself, since GCC 12's ``__builtin_cpu_supports`` finds nothing on Hygon and Centaur, and
zig's finds nothing anywhere. On Arm it asks the system.
"""

from fastnorm._platform.processors import system

cdef extern from *:
    """
    #ifdef __x86_64__
    #include <cpuid.h>
    #define read_cpuid(leaf, subleaf, to) __get_cpuid_count(leaf, subleaf, to, to + 1, to + 2, to + 3)
    static unsigned read_xcr0(void) {
        unsigned low, high;
        __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
        return low;
    }
    #else
    #define read_cpuid(leaf, subleaf, to) 0
    #define read_xcr0() 0
    #endif
    #if defined(__aarch64__) && defined(__linux__)
    #include <sys/auxv.h>
    static int has_arm_feature(int word, int bit, const char *name) {
        return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
    }
    #elif defined(__aarch64__) && defined(__APPLE__)
    #include <sys/sysctl.h>
    static int has_arm_feature(int word, int bit, const char *name) {
        int value = 0;
        size_t size = sizeof value;
        return !sysctlbyname(name, &value, &size, NULL, 0) && value;
    }
    #else
    #define has_arm_feature(word, bit, name) ((void)name, 0)
    #endif
    """
    bint read_cpuid(unsigned leaf, unsigned subleaf, unsigned* to)
    unsigned read_xcr0()
    # Linux has a bit for it in one of two words, and macOS has a name.
    bint has_arm_feature(int word, int bit, const char* name)

cdef enum:
    EAX, EBX, ECX, EDX

cdef enum:
    # The bits of XCR0 that say that the system saves these registers when it switches threads.
    YMM = 0x06
    ZMM = 0xe6
    OSXSAVE_BIT = 27


cdef unsigned cpuid(unsigned leaf, unsigned subleaf, int register) noexcept:
    """Return 0 for a leaf that the processor lacks, and on any processor but x86."""
    cdef unsigned registers[4]
    # Subleaf 0 gives the number of the last subleaf.
    if subleaf and cpuid(leaf, 0, EAX) < subleaf:
        return 0
    return registers[register] if read_cpuid(leaf, subleaf, registers) else 0


cdef bint has_x86_feature(unsigned leaf, unsigned subleaf, int register, int bit, unsigned state) noexcept:
    cdef unsigned saved = read_xcr0() if cpuid(1, 0, ECX) >> OSXSAVE_BIT & 1 else 0
    return saved & state == state and cpuid(leaf, subleaf, register) >> bit & 1


# The names are those of the table of targets.
FEATURES = frozenset([name for name, is_present in {
    "fma": has_x86_feature(1, 0, ECX, 12, YMM),
    "f16c": has_x86_feature(1, 0, ECX, 29, YMM),
    "avx2": has_x86_feature(7, 0, EBX, 5, YMM),
    "avxvnni": has_x86_feature(7, 1, EAX, 4, YMM),
    "avx512f": has_x86_feature(7, 0, EBX, 16, ZMM),
    "avx512dq": has_x86_feature(7, 0, EBX, 17, ZMM),
    "avx512bw": has_x86_feature(7, 0, EBX, 30, ZMM),
    "avx512vl": has_x86_feature(7, 0, EBX, 31, ZMM),
    "avx512vnni": has_x86_feature(7, 0, ECX, 11, ZMM),
    "dotprod": has_arm_feature(1, 20, b"hw.optional.arm.FEAT_DotProd"),
    "i8mm": has_arm_feature(2, 13, b"hw.optional.arm.FEAT_I8MM"),
}.items() if is_present])

# Zen ("AuthenticAMD") adds vectors in two units of their own. Intel does that in its multipliers.
# Before Zen 3, whose extended family is 10, an adder shares a port with the fused multiplications.
HAS_ADDERS = cpuid(0, 0, EBX) == int.from_bytes(b"Auth", "little") and cpuid(1, 0, EAX) >> 20 & 0xff >= 10

# Where the system does not say, assume a common server core.
_caches = system.cache_sizes()
L2_BYTES = _caches.get(2) or 1 << 20
L3_BYTES = _caches.get(3) or 32 << 20
