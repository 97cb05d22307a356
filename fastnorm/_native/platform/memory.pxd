# Aligned blocks from the heap, and pages from the system.

from libc.stdlib cimport calloc, free, realloc
from posix.mman cimport (
    MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap)
from posix.stdlib cimport posix_memalign
from posix.unistd cimport _SC_PAGESIZE, sysconf

cdef extern from * nogil:
    """
    #include <sys/mman.h>
    /* In the sanitizer's heap, each advice splits a mapping, until the process may have no more. */
    #if defined(MADV_HUGEPAGE) && !defined(__SANITIZE_ADDRESS__)
    #define ask_for_huge_pages(data, size) madvise(data, size, MADV_HUGEPAGE)
    #else
    #define ask_for_huge_pages(data, size)
    #endif
    #ifdef __GLIBC__
    #include <malloc.h>
    #define trim_heap() malloc_trim(0)
    #else
    #define trim_heap()
    #endif
    """
    void trim_heap()
    void ask_for_huge_pages(void* data, size_t size)


cdef inline void* allocate_block(size_t size, size_t alignment) noexcept nogil:
    """Like the other functions that give memory, it returns null if there is none."""
    cdef void* data = NULL
    return NULL if posix_memalign(&data, alignment, size) else data


cdef inline void* allocate_zeroed_block(size_t size) noexcept nogil:
    return calloc(size, 1)


cdef inline void* resize_block(void* data, size_t size) noexcept nogil:
    """The block may lose its alignment."""
    return realloc(data, size)


cdef inline void free_block(void* data) noexcept nogil:
    free(data)


cdef inline void* reserve_pages(size_t size) noexcept nogil:
    """Reserve address space, of which a page takes memory only once it is touched."""
    cdef void* data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    return NULL if data == MAP_FAILED else data


cdef inline void release_pages(void* data, size_t size) noexcept nogil:
    munmap(data, size)


cdef inline void discard_pages(void* data, size_t size) noexcept nogil:
    """Give back the whole pages within a range. They stay usable, and their contents are lost."""
    cdef size_t page = sysconf(_SC_PAGESIZE), start = <size_t>data
    cdef size_t stop = (start + size) // page * page
    start += -start % page
    if start < stop:
        madvise(<void*>start, stop - start, MADV_DONTNEED)
