# Aligned blocks from the heap, and pages from the system.

cdef extern from * nogil:
    """
    #include <stdlib.h>
    #include <string.h>
    #ifdef _WIN32
    #define WIN32_LEAN_AND_MEAN
    #include <windows.h>

    /* The C library's aligned blocks cannot be zeroed lazily, nor resized without knowing their alignment. */
    typedef struct { void *start; size_t size; } BlockHeader;
    #define header_of(data) ((BlockHeader *)(data) - 1)
    #define page_size() 4096

    static void *new_block(size_t size, size_t alignment, int zeroed) {
        size_t padded = size + sizeof(BlockHeader) + alignment;
        char *start = padded < size ? NULL : zeroed ? calloc(padded, 1) : malloc(padded);
        if (!start) return NULL;
        char *data = start + sizeof(BlockHeader);
        data += -(size_t)data % alignment;
        *header_of(data) = (BlockHeader){start, size};
        return data;
    }
    static void free_block(void *data) {
        if (data) free(header_of(data)->start);
    }
    static void *resize_block(void *data, size_t size) {
        void *moved = new_block(size, 16, 0);
        if (moved && data) {
            memcpy(moved, data, size < header_of(data)->size ? size : header_of(data)->size);
            free_block(data);
        }
        return moved;
    }
    /* Only huge pages gain from more than a page's alignment, and Windows gives a process none. */
    #define allocate_block(size, alignment) new_block(size, (alignment) < 4096 ? (alignment) : 4096, 0)
    #define allocate_zeroed_block(size) new_block(size, 16, 1)
    #define reserve_pages(size) VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_READWRITE)
    #define commit_pages(data, size) (VirtualAlloc(data, size, MEM_COMMIT, PAGE_READWRITE) != NULL)
    #define release_pages(data, size) VirtualFree(data, 0, MEM_RELEASE)
    /* Unlocking pages that are not locked takes them out of the working set. */
    #define discard_whole_pages(data, size) \\
        (VirtualAlloc(data, size, MEM_RESET, PAGE_READWRITE), VirtualUnlock(data, size))

    #else
    #include <sys/mman.h>
    #include <unistd.h>

    static void *allocate_block(size_t size, size_t alignment) {
        void *data;
        return posix_memalign(&data, alignment, size) ? NULL : data;
    }
    static void *reserve_pages(size_t size) {
        void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
        return data == MAP_FAILED ? NULL : data;
    }
    #define allocate_zeroed_block(size) calloc(size, 1)
    #define resize_block realloc
    #define free_block free
    #define page_size() sysconf(_SC_PAGESIZE)
    #define commit_pages(data, size) 1
    #define release_pages munmap
    #ifdef __linux__
    #define discard_whole_pages(data, size) madvise(data, size, MADV_DONTNEED)
    #else  /* where MADV_DONTNEED keeps the contents */
    #define discard_whole_pages(data, size) madvise(data, size, MADV_FREE)
    #endif
    #endif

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
    # The functions that give memory return null if there is none.
    void* allocate_block(size_t size, size_t alignment)
    void* allocate_zeroed_block(size_t size)
    # The block may lose its alignment.
    void* resize_block(void* data, size_t size)
    void free_block(void* data)
    void trim_heap()

    # It gives address space. A page of it is committed before use, and takes memory once it is touched.
    void* reserve_pages(size_t size)
    bint commit_pages(void* data, size_t size)
    void release_pages(void* data, size_t size)
    void ask_for_huge_pages(void* data, size_t size)
    void discard_whole_pages(void* data, size_t size)
    size_t page_size()


cdef inline void discard_pages(void* data, size_t size) noexcept nogil:
    """Give back the whole pages within a range. They stay usable, and their contents are lost."""
    cdef size_t page = page_size(), start = <size_t>data
    cdef size_t stop = (start + size) // page * page
    start += -start % page
    if start < stop:
        discard_whole_pages(<void*>start, stop - start)


cdef inline bint has_address_space(size_t size) noexcept nogil:
    cdef void* data = reserve_pages(size)
    if data:
        release_pages(data, size)
    return data != NULL
