# The Jobs that turn an image into the rows, and packed floats into the panels, that the microkernel reads.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.quantized cimport column_words, row_words
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.simd.bits cimport vint, vint_subtract, vxor
from fastnorm._native.simd.integer cimport vget_bytes, vpairs, vput_bytes
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vstore
from fastnorm._native.runtime.job cimport (
    FLOAT32, GRAIN, INT8, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm.blas.integers.quantize cimport quantize_panels, quantize_rows
from fastnorm.executor.signatures.integers cimport (
    IntegerRowsCall, QuantizePanelsCall, read_integer_rows_call, read_quantize_panels_call)

cdef struct RowsJob:
    Scratch space
    IntegerRowsCall call

cdef struct PanelsJob:
    Scratch space
    QuantizePanelsCall call


cdef inline void flip_bytes(char* to, idx length, const char* x, idx depth, int flip) noexcept nogil:
    """Write `length` bytes. The right factor has zeros past `depth`."""
    cdef idx whole = depth // (4 * LANES) * (4 * LANES), k
    for k from 0 <= k < whole by 4 * LANES:
        vstore(<real*>(to + k), vxor(vload(<const real*>(x + k)), vint(<int>(flip * 0x01010101u))))
    for k from whole <= k < length by LANES:
        vput_bytes(to + k, vxor(vget_bytes(x + k, depth - k), vint(flip)), length - k)


cdef inline void widen_bytes(char* to, const char* x, idx depth, int flip, int zero) noexcept nogil:
    """Write the bytes less their zero, as pairs."""
    cdef vec low, high
    cdef idx k
    for k from 0 <= k < depth by 2 * LANES:
        low = vxor(vget_bytes(x + k, depth - k), vint(flip))
        high = vxor(vget_bytes(x + k + LANES, depth - k - LANES), vint(flip))
        vstore(<real*>(to + 2 * k), vpairs(vint_subtract(low, vint(zero)), vint_subtract(high, vint(zero))))


cdef inline const char* pixel_at(const View* x, idx pixel) noexcept nogil:
    cdef idx line = pixel // x.shape[2]
    return x.data + x.itemsize * (line // x.shape[1] * x.steps[0] + line % x.shape[1] * x.steps[1]
                                  + pixel % x.shape[2] * x.steps[2])


cdef inline outlined quantize_pixels(real* to, const View* x, idx start, idx stop, idx block,
                                     const View* balance) noexcept nogil:
    """Write a dense row for each of these pixels of an image of floats."""
    cdef idx pitch = row_words(x.shape[3], block), count
    cdef bint is_matrix = (x.steps[1] == x.shape[2] * x.steps[2]
                           and (x.shape[0] == 1 or x.steps[0] == x.shape[1] * x.steps[1]))
    while start < stop:
        count = stop - start if is_matrix else min(stop - start, x.shape[2] - start % x.shape[2])
        quantize_rows(to, pitch, <const real*>pixel_at(x, start), x.steps[2], count, x.shape[3], block,
                      <const real*>balance.data)
        to, start = to + count * pitch, start + count


cdef inline outlined rows_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const IntegerRowsCall* call = &(<RowsJob*>context).call
    cdef const View* x = call.image
    cdef idx depth = x.shape[3], pitch = call.rows.shape[3] * call.rows.itemsize, count, row
    cdef int flip = 128 if (x.type == INT8) != (call.rows.type == INT8) else 0
    cdef const char* source
    cdef char* to
    if x.type == FLOAT32:
        quantize_pixels(<real*>(call.rows.data + start * pitch), x, start, stop, call.block, call.balance)
        return
    while start < stop:
        count = min(stop - start, x.shape[2] - start % x.shape[2])
        source, to = pixel_at(x, start), call.rows.data + start * pitch
        for row in range(count):
            if call.rows.type == FLOAT32:
                widen_bytes(to + row * pitch, source + row * x.steps[2], depth, flip,
                            <unsigned char>call.zero.data[0] ^ flip)
            else:
                flip_bytes(to + row * pitch, pitch, source + row * x.steps[2], depth, flip)
        start += count


cdef inline outlined bind_rows(const Call* call, Job* job) noexcept nogil:
    cdef IntegerRowsCall given = read_integer_rows_call(call)
    cdef idx size = elements_of(given.image), depth = given.image.shape[3]
    (<RowsJob*>job.arguments).call = given
    set_work(job, call, 2.0 * size)
    add_phase(job, rows_worker, size // depth, round_up(GRAIN // depth + 1, LANES))


cdef inline outlined panels_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const QuantizePanelsCall* call = &(<PanelsJob*>context).call
    cdef idx padded = round_up(call.columns, LANES), panels = ceil_div(padded, PANEL), task, column
    for task in range(start, stop):
        column = task // panels * padded + task % panels * PANEL
        quantize_panels(<real*>call.out.data + column * call.taps * column_words(call.depth),
                        <real*>call.packed.data + column * call.taps * call.depth,
                        min(PANEL, padded - task % panels * PANEL), call.taps, call.depth)


cdef inline outlined bind_panels(const Call* call, Job* job) noexcept nogil:
    cdef QuantizePanelsCall given = read_quantize_panels_call(call)
    (<PanelsJob*>job.arguments).call = given
    set_work(job, call, 2.0 * elements_of(given.packed))
    add_phase(job, panels_worker, given.matrices * ceil_div(given.columns, PANEL), 1)
