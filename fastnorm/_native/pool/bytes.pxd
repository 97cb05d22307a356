# Max pooling of bytes that have their channels last.

from fastnorm._native.simd.vector cimport idx
from fastnorm._native.runtime.job cimport (
    GRAIN, INT8, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)

cdef extern from * nogil:
    """
    typedef unsigned char sixteen __attribute__((vector_size(16), aligned(1), may_alias));
    #define get_flipped(at, flip) (*(const sixteen*)(at) ^ (flip))
    #define put_flipped(at, value, flip) (*(sixteen*)(at) = (value) ^ (flip))
    static inline sixteen larger_bytes(sixteen a, sixteen b) {
    #ifdef FN_X86
        return (sixteen)_mm_max_epu8((__m128i)a, (__m128i)b);
    #else
        return a ^ ((a ^ b) & (sixteen)(b > a));
    #endif
    }
    """
    ctypedef struct sixteen:
        pass
    sixteen get_flipped(const unsigned char* at, unsigned char flip)
    void put_flipped(unsigned char* at, sixteen value, unsigned char flip)
    sixteen larger_bytes(sixteen a, sixteen b)

cdef enum:
    MOST_VECTORS = 4

cdef struct BytePool:
    Scratch space
    const View* x
    const View* out
    idx sizes[2]
    idx strides[2]
    idx paddings[2]


cdef inline void pool_pixel(int vectors, unsigned char flip, const View* x, const unsigned char* corner,
                            idx rows, idx columns, unsigned char* out) noexcept nogil:
    """`flip` puts signed bytes in the order of unsigned ones. The last piece may overlap the one before."""
    cdef sixteen largest[MOST_VECTORS]
    cdef const unsigned char* tap
    cdef idx channels = x.shape[3], down = x.steps[1], across = x.steps[2], first, at, row, column
    cdef int i
    for first from 0 <= first < channels by 16 * vectors:
        at = min(first, channels - 16 * vectors)
        for i in range(vectors):
            largest[i] = get_flipped(corner + at + 16 * i, flip)
        for row in range(rows):
            for column in range(columns):
                tap = corner + row * down + column * across + at
                for i in range(vectors):
                    largest[i] = larger_bytes(largest[i], get_flipped(tap + 16 * i, flip))
        for i in range(vectors):
            put_flipped(out + at + 16 * i, largest[i], flip)


cdef inline outlined byte_pool_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is a row of the result."""
    cdef const BytePool* job = <BytePool*>context
    cdef const View* x = job.x
    cdef unsigned char flip = 128 if x.type == INT8 else 0
    cdef const unsigned char* line
    cdef unsigned char* out
    cdef idx task, image, row, top, rows, column, left, columns
    for task in range(start, stop):
        image, row = task // job.out.shape[1], task % job.out.shape[1]
        top = row * job.strides[0] - job.paddings[0]
        rows = min(top + job.sizes[0], x.shape[1]) - max(top, 0)
        line = <unsigned char*>x.data + image * x.steps[0] + max(top, 0) * x.steps[1]
        out = <unsigned char*>job.out.data + image * job.out.steps[0] + row * job.out.steps[1]
        for column in range(job.out.shape[2]):
            left = column * job.strides[1] - job.paddings[1]
            columns, left = min(left + job.sizes[1], x.shape[2]) - max(left, 0), max(left, 0)
            if x.shape[3] >= 16 * MOST_VECTORS:
                pool_pixel(MOST_VECTORS, flip, x, line + left * x.steps[2], rows, columns, out)
            else:
                pool_pixel(1, flip, x, line + left * x.steps[2], rows, columns, out)
            out += job.out.steps[2]


cdef inline outlined bind_byte_pool(const Call* call, Job* job) noexcept nogil:
    """Views: x and the result, with at least 16 channels, which adjoin.

    Numbers: the window's size, stride and padding down, and then across.
    """
    cdef BytePool* pool = <BytePool*>job.arguments
    cdef int axis
    pool.x, pool.out = &call.views[0], &call.views[1]
    for axis in range(2):
        pool.sizes[axis], pool.strides[axis] = call.numbers[3 * axis], call.numbers[3 * axis + 1]
        pool.paddings[axis] = call.numbers[3 * axis + 2]
    set_work(job, call, elements_of(pool.out) / 4.0 * pool.sizes[0] * pool.sizes[1])
    add_phase(job, byte_pool_worker, pool.out.shape[0] * pool.out.shape[1],
              1 + GRAIN // (pool.out.shape[2] * pool.out.shape[3]))
