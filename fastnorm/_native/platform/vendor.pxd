# Who made the processor, for kernels that ask without the GIL. Python code reads _cpu.pyx instead.

cdef extern from * nogil:
    """
    #ifdef __x86_64__
    #define cpu_is_amd() __builtin_cpu_is("amd")
    #else
    #define cpu_is_amd() 0
    #endif
    """
    bint cpu_is_amd()
