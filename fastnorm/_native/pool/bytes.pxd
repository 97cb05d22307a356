# Max pooling of bytes that have their channels last.

from fastnorm._native.common.window cimport covered
from fastnorm._native.runtime.job cimport (
    GRAIN, INT8, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm._native.simd.vector cimport IS_DOUBLE, IS_HALF, idx
from fastnorm.executor.signatures.pools cimport BytePoolCall, read_byte_pool_call

cdef extern from * nogil:
    """
    typedef unsigned char bytes16 __attribute__((vector_size(16), aligned(1), may_alias));
    #define get_flipped(at, flip) (*(const bytes16*)(at) ^ (flip))
    #define put_flipped(at, value, flip) (*(bytes16*)(at) = (value) ^ (flip))
    static inline bytes16 larger_bytes(bytes16 a, bytes16 b) {
    #ifdef FN_X86
        return (bytes16)_mm_max_epu8((__m128i)a, (__m128i)b);
    #elif defined(FN_ARM)
        return (bytes16)vmaxq_u8((uint8x16_t)a, (uint8x16_t)b);
    #else
        return a ^ ((a ^ b) & (bytes16)(b > a));
    #endif
    }
    """
    ctypedef struct bytes16:
        pass
    bytes16 get_flipped(const unsigned char* at, unsigned char flip)
    void put_flipped(unsigned char* at, bytes16 value, unsigned char flip)
    bytes16 larger_bytes(bytes16 a, bytes16 b)

cdef enum:
    MOST_VECTORS = 4

cdef struct BytePool:
    Scratch space
    BytePoolCall call


cdef inline void pool_pixel(int vectors, unsigned char flip, const View* x, const unsigned char* corner,
                            idx rows, idx columns, unsigned char* out) noexcept nogil:
    """`flip` puts signed bytes in the order of unsigned ones. The last piece may overlap the one before."""
    cdef bytes16 largest[MOST_VECTORS]
    cdef const unsigned char* tap
    cdef idx channels = x.shape[3], row_step = x.steps[1], pixel_step = x.steps[2], first, at, row, column
    cdef int i
    for first from 0 <= first < channels by 16 * vectors:
        at = min(first, channels - 16 * vectors)
        for i in range(vectors):
            largest[i] = get_flipped(corner + at + 16 * i, flip)
        for row in range(rows):
            for column in range(columns):
                tap = corner + row * row_step + column * pixel_step + at
                for i in range(vectors):
                    largest[i] = larger_bytes(largest[i], get_flipped(tap + 16 * i, flip))
        for i in range(vectors):
            put_flipped(out + at + 16 * i, largest[i], flip)


cdef inline outlined byte_pool_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is a row of the result."""
    cdef const BytePoolCall* job = &(<BytePool*>context).call
    cdef const View* x = job.x
    cdef unsigned char flip = 128 if x.type == INT8 else 0
    cdef const unsigned char* line
    cdef unsigned char* out
    cdef idx task, image, row, top, rows, column, left, columns
    for task in range(start, stop):
        image, row = task // job.out.shape[1], task % job.out.shape[1]
        top, rows = covered(&job.rows, row, x.shape[1])
        line = <unsigned char*>x.data + image * x.steps[0] + top * x.steps[1]
        out = <unsigned char*>job.out.data + image * job.out.steps[0] + row * job.out.steps[1]
        for column in range(job.out.shape[2]):
            left, columns = covered(&job.columns, column, x.shape[2])
            if x.shape[3] >= 16 * MOST_VECTORS:
                pool_pixel(MOST_VECTORS, flip, x, line + left * x.steps[2], rows, columns, out)
            else:
                pool_pixel(1, flip, x, line + left * x.steps[2], rows, columns, out)
            out += job.out.steps[2]


cdef inline outlined bind_byte_pool(const Call* call, Job* job) noexcept nogil:
    cdef BytePoolCall* pool = &(<BytePool*>job.arguments).call
    if IS_HALF or IS_DOUBLE:
        return
    pool[0] = read_byte_pool_call(call)
    set_work(job, call, elements_of(pool.out) / 4.0 * pool.rows.size * pool.columns.size)
    add_phase(job, byte_pool_worker, pool.out.shape[0] * pool.out.shape[1],
              1 + GRAIN // (pool.out.shape[2] * pool.out.shape[3]))
