# Who made the processor, for kernels that ask without the GIL. Python code reads _cpu.pyx instead.

cdef extern from * nogil:
    """
    #ifdef __x86_64__
    #include <cpuid.h>
    static int made_by_amd;
    /* CPUID is slow in a virtual machine, so it is read once, as the module loads. */
    __attribute__((constructor)) static void read_vendor(void) {
        unsigned last_leaf, name[3];
        made_by_amd = __get_cpuid(0, &last_leaf, name, name + 1, name + 2) && name[0] == signature_AMD_ebx;
    }
    #define cpu_is_amd() made_by_amd
    #else
    #define cpu_is_amd() 0
    #endif
    """
    bint cpu_is_amd()
