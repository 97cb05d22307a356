# Nearest resize of an image of any type, as bytes.

from libc.string cimport memcpy

from fastnorm._native.simd.vector cimport idx
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)

cdef struct Picking:
    Scratch space
    const View* views


cdef inline void pick(char* to, idx to_step, const char* row, idx step, const idx* columns, idx count,
                      idx size) noexcept nogil:
    cdef idx x
    for x in range(count):
        memcpy(to + x * to_step, row + columns[x] * step, size)


cdef inline outlined picking_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const View* views = (<Picking*>context).views
    cdef const idx* rows = <idx*>views[2].data
    cdef const idx* columns = <idx*>views[3].data
    cdef idx item = views[0].itemsize, width = views[1].shape[1], pixel = views[1].shape[2] * item
    cdef idx step = views[0].steps[1] * item, size = pixel if views[0].steps[2] == 1 else item, y
    cdef const char* row
    cdef char* to
    for y in range(start, stop):
        to, row = views[1].data + y * width * pixel, views[0].data + rows[y] * views[0].steps[0] * item
        if y > start and rows[y] == rows[y - 1]:
            memcpy(to, to - width * pixel, width * pixel)
            continue
        for _ in range(pixel // size):
            if size == 1:
                pick(to, pixel, row, step, columns, width, 1)
            elif size == 2:
                pick(to, pixel, row, step, columns, width, 2)
            elif size == 3:
                pick(to, pixel, row, step, columns, width, 3)
            elif size == 4:
                pick(to, pixel, row, step, columns, width, 4)
            elif size == 8:
                pick(to, pixel, row, step, columns, width, 8)
            else:
                pick(to, pixel, row, step, columns, width, size)
            to, row = to + size, row + views[0].steps[2] * item


cdef inline outlined bind_picking(const Call* call, Job* job) noexcept nogil:
    """The views are the image, the dense result, and the source of each of its rows and of its columns."""
    cdef const View* out = &call.views[1]
    (<Picking*>job.arguments).views = call.views
    set_work(job, call, 2.0 * elements_of(out))
    add_phase(job, picking_worker, out.shape[0], GRAIN // (out.shape[1] * out.shape[2]))
