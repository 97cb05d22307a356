# AddressSanitizer knows only whole allocations. These tell it of the parts that one is cut into.

cdef extern from * nogil:
    """
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #define SANITIZED 1
    #define set_usable(data, size, usable) \
        (usable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(data, size)
    #else
    #define SANITIZED 0
    #define set_usable(data, size, usable)
    #endif
    """
    bint SANITIZED
    void set_usable(char* data, size_t size, bint usable)
