# What every kernel module starts from: the vocabulary, threads, and views of NumPy arrays.

from libc.string cimport memcpy, memset  # no-cython-lint

from fastnorm._native.system._team cimport run, team_for
from fastnorm._native.system.job cimport Worker
from fastnorm._native.simd.vector cimport *  # no-cython-lint

from fastnorm._native.system._cpu import L2_BYTES, L3_BYTES
from fastnorm._native.system._pool import scratch  # no-cython-lint

cdef extern from "numpy/ndarrayobject.h":
    ctypedef struct PyArrayObject:
        pass
    void* PyArray_DATA(PyArrayObject*)
    idx* PyArray_DIMS(PyArrayObject*)
    idx* PyArray_STRIDES(PyArrayObject*)

cdef enum:
    # Elements that a thread takes on at once.
    GRAIN = 16384

cdef idx L2 = L2_BYTES
# A result larger than this would leave the cache before anything could read it.
cdef idx STREAM_BYTES = min(L3_BYTES // 2, 32 << 20)

cdef struct Image:
    elem* data
    idx batch, channels, height, width
    idx batch_step, channel_step, row_step, pixel_step
    bint planar  # pixel_step is 1; otherwise channel_step is

cdef struct Scratch:
    char* data
    idx bytes_per_thread


cdef inline idx ceil_div(idx a, idx b) noexcept nogil:
    return (a + b - 1) // b


cdef inline idx round_up(idx a, idx multiple) noexcept nogil:
    return ceil_div(a, multiple) * multiple


cdef inline idx clamp(idx a, idx low, idx high) noexcept nogil:
    return max(low, min(a, high))


cdef inline idx count_below(idx limit, idx first, idx step, idx most) noexcept nogil:
    """How many of first, first + step, ... are below the limit."""
    return clamp(limit - first if step == 1 else ceil_div(limit - first, step), 0, most)


cdef inline idx even_share(idx total, idx most) noexcept nogil:
    """The size of the fewest, nearly equal parts of at most `most`."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


cdef inline void* data_of(array) noexcept:
    return NULL if array is None else PyArray_DATA(<PyArrayObject*>array)


cdef inline char* aligned_data(memory) noexcept:
    """The first cache line of an array made by `scratch`."""
    return <char*>round_up(<idx>data_of(memory), CACHE_LINE)


cdef Image image_of(array, bint planar) noexcept:
    """View an array with axes (batch, channel, row, pixel); None gives a null image."""
    cdef Image image
    memset(&image, 0, sizeof(image))
    if array is None:
        return image
    cdef idx* shape = PyArray_DIMS(<PyArrayObject*>array)
    cdef idx* strides = PyArray_STRIDES(<PyArrayObject*>array)
    cdef idx size = sizeof(elem)
    return Image(
        <elem*>data_of(array), shape[0], shape[1], shape[2], shape[3],
        strides[0] // size, strides[1] // size if planar else 1,
        strides[2] // size, 1 if planar else strides[3] // size, planar)


cdef inline elem* address(const Image* image, idx n, idx channel, idx y, idx x) noexcept nogil:
    return (image.data + n * image.batch_step + channel * image.channel_step
            + y * image.row_step + x * image.pixel_step)


cdef inline idx size_of(const Image* image) noexcept nogil:
    return image.batch * image.channels * image.height * image.width


cdef inline (idx, idx, idx) next_pixel(const Image* image, idx n, idx y, idx x) noexcept nogil:
    if x + 1 < image.width:
        return n, y, x + 1
    if y + 1 < image.height:
        return n, y + 1, 0
    return n + 1, 0, 0


cdef object reserve(Scratch* space, idx size, int team):
    """Give each thread `size` bytes, which live as long as the returned object."""
    # The extra lines keep one thread's prefetcher out of its neighbour's memory.
    space.bytes_per_thread = round_up(size, CACHE_LINE) + 4 * CACHE_LINE
    memory = scratch(space.bytes_per_thread * team)
    space.data = aligned_data(memory)
    return memory


cdef inline void* scratch_of(const Scratch* space, int thread) noexcept nogil:
    return space.data + thread * space.bytes_per_thread


cdef inline bint worth_streaming(const void* out, idx elements, idx run_length) noexcept nogil:
    """Whether to write a result, made of runs of `run_length` elements, past the cache."""
    cdef idx run_bytes = run_length * sizeof(elem)
    return elements * <idx>sizeof(elem) >= STREAM_BYTES and (<idx>out | run_bytes) % 16 == 0


cdef inline void fill(real* to, idx count, vec value) noexcept nogil:
    """Fill scratch, in whole vectors."""
    cdef idx i
    for i from 0 <= i < count by LANES:
        vstore(to + i, value)


cdef inline void widen(real* to, const elem* source, idx count) noexcept nogil:
    """Copy into scratch, in whole vectors."""
    cdef idx i
    for i from 0 <= i < count by LANES:
        vstore(to + i, vget(source + i, count - i))


cdef inline void widen_padded(real* to, const elem* row, idx width, idx first, idx count,
                              vec padding) noexcept nogil:
    """Copy row[first : first + count] into scratch, with `padding` outside [0, width)."""
    cdef idx start = clamp(-first, 0, count), stop = clamp(width - first, start, count)
    fill(to, start, padding)
    widen(to + start, row + first + start, stop - start)
    fill(to + stop, count - stop, padding)


cdef inline void transpose_square(real* to, idx pitch, const elem* source, idx step, idx channels,
                                  idx pixels) noexcept nogil:
    """Copy up to LANES channels of as many pixels into scratch as to[pixel][channel], filling with zeros."""
    cdef vec square[LANES]
    cdef idx i
    for i in range(LANES):
        square[i] = vget(source + i * step, pixels) if i < channels else vzero()
    vtranspose(square)
    for i in range(LANES):
        vstore(to + i * pitch, square[i])
