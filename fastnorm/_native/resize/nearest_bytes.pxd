# Nearest resize of an image of any type, as bytes.

from libc.string cimport memcpy

from fastnorm._native.resize.gathering cimport gather_pixels
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm._native.simd.vector cimport idx
from fastnorm.executor.signatures.resize cimport NearestBytesCall, read_nearest_bytes_call

# Shared scratch holds the offset in bytes of each row's source, and then that of each column's.
cdef struct NearestBytes:
    Scratch space
    NearestBytesCall call


cdef inline outlined offsets_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is an axis. Pillow adds the steps up, which decides a centre that lies on an edge."""
    cdef const NearestBytes* job = <NearestBytes*>context
    cdef const View* image = job.call.image
    cdef idx* offsets
    cdef idx axis, i
    cdef double step, centre
    for axis in range(start, stop):
        offsets = <idx*>job.space.shared + axis * job.call.out.shape[0]
        step = <double>image.shape[axis] / job.call.out.shape[axis]
        centre = step / 2
        for i in range(job.call.out.shape[axis]):
            offsets[i] = min(<idx>centre, image.shape[axis] - 1) * image.steps[axis] * image.itemsize
            centre += step


cdef inline outlined nearest_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const NearestBytes* job = <NearestBytes*>context
    cdef const View* image = job.call.image
    cdef const View* out = job.call.out
    cdef const idx* rows = <idx*>job.space.shared
    cdef idx item = image.itemsize, width = out.shape[1], pixel = out.shape[2] * item, y, part
    cdef idx size = pixel if image.steps[2] == 1 else item
    cdef char* to
    for y in range(start, stop):
        to = out.data + y * width * pixel
        if y > start and rows[y] == rows[y - 1]:
            memcpy(to, to - width * pixel, width * pixel)
            continue
        for part in range(pixel // size):
            gather_pixels(to + part * size, pixel, image.data + rows[y] + part * image.steps[2] * item,
                          rows + out.shape[0], width, size)


cdef inline outlined bind_nearest_bytes(const Call* call, Job* job) noexcept nogil:
    cdef NearestBytes* nearest = <NearestBytes*>job.arguments
    nearest.call = read_nearest_bytes_call(call)
    cdef const View* out = nearest.call.out
    set_work(job, call, 2.0 * elements_of(out))
    job.shared_bytes = (out.shape[0] + out.shape[1]) * sizeof(idx)
    add_phase(job, offsets_worker, 2, 1)
    add_phase(job, nearest_worker, out.shape[0], GRAIN // (out.shape[1] * out.shape[2]))
