# Copies, which need no program. Equal types move as bits.

from libc.string cimport memcpy

from fastnorm._native.elementwise.machine cimport Pass, share_tiles
from fastnorm._native.elementwise.tiles cimport SLACK, format_of, read_tile, write_tile
from fastnorm._native.elementwise.walk cimport BUFFER_BYTES, Tile, Walk, lay_out, locate
from fastnorm._native.simd.vector cimport elem, idx, real, stream_fence, vec, vload, vstore, vwrite
from fastnorm._native.runtime.job cimport FLOAT32, FLOAT64, UINT8, UINT16, Call, Job, outlined


cdef inline void move_ends(char* to, const char* source, idx size, idx piece) noexcept nogil:
    memcpy(to, source, piece)
    memcpy(to + size - piece, source + size - piece, piece)


cdef inline void move_bytes(char* to, const char* source, idx size, bint stream) noexcept nogil:
    cdef idx at, width = sizeof(vec)
    if stream and (<idx>to | size) % 64 == 0:
        for at from 0 <= at < size by width:
            vwrite(<elem*>(to + at), vload(<const real*>(source + at)), width, True)
    elif size > 1024:
        memcpy(to, source, size)
    elif size >= width:
        for at from 0 <= at < size - width by width:
            vstore(<real*>(to + at), vload(<const real*>(source + at)))
        memcpy(to + size - width, source + size - width, width)
    elif width > 32 and size >= 32:
        move_ends(to, source, size, 32)
    elif size >= 16:
        move_ends(to, source, size, 16)
    elif size >= 8:
        move_ends(to, source, size, 8)
    elif size >= 4:
        move_ends(to, source, size, 4)
    elif size >= 2:
        move_ends(to, source, size, 2)
    else:
        to[0] = source[0]


cdef inline outlined copy_worker(void* arguments, Py_ssize_t start, Py_ssize_t stop,
                                 int _thread) noexcept nogil:
    cdef const Pass* task = <Pass*>arguments
    cdef const Walk* walk = &task.walk
    cdef const idx* steps = walk.steps[0]
    cdef const idx* row_steps = walk.steps[walk.row_axis]
    cdef char pool[2 * (BUFFER_BYTES + 8 * SLACK) + 64]
    cdef real* buffer = <real*>(pool + (-<size_t>&pool[0]) % 64)
    cdef idx number, row, at, piece, size = walk.formats[0].itemsize
    cdef bint moves = steps[0] == 1 and steps[1] == 1 and walk.formats[0].read == walk.formats[1].read
    cdef Tile tile
    for number in range(start, stop):
        locate(walk, number, &tile)
        if moves:
            for row in range(tile.rows):
                move_bytes(tile.data[0] + row * row_steps[0] * size, tile.data[1] + row * row_steps[1] * size,
                           tile.columns * size, task.stream)
            continue
        # Only a fill, of one row, is longer than the buffer.
        for at from 0 <= at < tile.columns by walk.capacity:
            piece = min(walk.capacity, tile.columns - at)
            if at == 0:
                read_tile(buffer, tile.data[1], &walk.formats[1], tile.rows, piece, row_steps[1], steps[1],
                          buffer + walk.capacity + SLACK)
            write_tile(tile.data[0] + at * steps[0] * size, buffer, walk.formats, tile.rows, piece,
                       row_steps[0], steps[0], task.stream)
    if task.stream:
        stream_fence()


cdef inline outlined bind_copy(const Call* call, Job* job) noexcept nogil:
    """Views: result, source. Numbers: whether the lanes hold integers."""
    cdef Pass* task = <Pass*>job.arguments
    cdef idx size = call.views.itemsize
    lay_out(&task.walk, call.views, 2, <const idx*>call.views.shape, call.numbers[0])
    if call.views[0].type == call.views[1].type:
        task.walk.formats[0] = task.walk.formats[1] = format_of(
            UINT8 if size == 1 else UINT16 if size == 2 else FLOAT32 if size == 4 else FLOAT64, size, False)
    share_tiles(call, job, copy_worker, 1)
