# Copies, which need no program. Equal types move as bits.

from libc.string cimport memcpy

from fastnorm._native.elementwise.machine cimport TiledJob, share_tiles
from fastnorm._native.elementwise.tiles cimport SLACK, format_of, read_tile, write_tile
from fastnorm._native.elementwise.tiling cimport BUFFER_BYTES, Tile, Tiling, coalesce_axes, locate
from fastnorm._native.simd.vector cimport elem, idx, real, stream_fence, vec, vload, vstore, vwrite
from fastnorm._native.runtime.job cimport FLOAT32, FLOAT64, UINT8, UINT16, Call, Job, View, outlined
from fastnorm.executor.signatures.elementwise cimport CopyCall, read_copy_call

cdef enum:
    # Rows of up to so many elements, such as a padding's margins, do not repay a call each.
    NARROW = 8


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


cdef inline void move_elements(const Tile* tile, const idx* steps, const idx* row_steps,
                               idx size) noexcept nogil:
    cdef char* to = tile.data[0]
    cdef const char* source = tile.data[1]
    cdef idx row, _column, rows = tile.rows, to_pitch = row_steps[0] * size, pitch = row_steps[1] * size
    for _column in range(tile.columns):
        for row in range(rows):
            memcpy(to + row * to_pitch, source + row * pitch, size)
        to, source = to + steps[0] * size, source + steps[1] * size


cdef inline outlined copy_worker(void* arguments, Py_ssize_t start, Py_ssize_t stop,
                                 int _thread) noexcept nogil:
    cdef const TiledJob* task = <TiledJob*>arguments
    cdef const Tiling* tiling = &task.tiling
    cdef const idx* steps = tiling.steps[0]
    cdef const idx* row_steps = tiling.steps[tiling.row_axis]
    cdef char pool[2 * (BUFFER_BYTES + 8 * SLACK) + 64]
    cdef real* buffer = <real*>(pool + (-<size_t>&pool[0]) % 64)
    cdef idx number, row, at, piece, size = tiling.formats[0].itemsize
    cdef bint keeps_type = tiling.formats[0].read == tiling.formats[1].read
    cdef bint moves = keeps_type and steps[0] == 1 and steps[1] == 1
    # Where the source's columns are dense, a transposition is quicker.
    cdef bint is_narrow = keeps_type and size > 1 and tiling.shape[0] <= NARROW and row_steps[1] != 1
    cdef Tile tile
    for number in range(start, stop):
        locate(tiling, number, &tile)
        if moves:
            for row in range(tile.rows):
                move_bytes(tile.data[0] + row * row_steps[0] * size, tile.data[1] + row * row_steps[1] * size,
                           tile.columns * size, task.stream)
            continue
        if is_narrow:
            if size == 2:
                move_elements(&tile, steps, row_steps, 2)
            elif size == 4:
                move_elements(&tile, steps, row_steps, 4)
            else:
                move_elements(&tile, steps, row_steps, 8)
            continue
        # Only a fill, of one row, is longer than the buffer.
        for at from 0 <= at < tile.columns by tiling.capacity:
            piece = min(tiling.capacity, tile.columns - at)
            if at == 0:
                read_tile(buffer, tile.data[1], &tiling.formats[1], tile.rows, piece, row_steps[1], steps[1],
                          buffer + tiling.capacity + SLACK)
            write_tile(tile.data[0] + at * steps[0] * size, buffer, tiling.formats, tile.rows, piece,
                       row_steps[0], steps[0], task.stream)
    if task.stream:
        stream_fence()


cdef inline outlined bind_copy(const Call* call, Job* job) noexcept nogil:
    cdef TiledJob* task = <TiledJob*>job.arguments
    cdef CopyCall given = read_copy_call(call)
    cdef View views[2]
    cdef idx size = given.out.itemsize
    views[0], views[1] = given.out[0], given.source[0]
    coalesce_axes(&task.tiling, views, 2, <const idx*>given.out.shape, given.integer_lanes)
    if given.out.type == given.source.type:
        task.tiling.formats[0] = task.tiling.formats[1] = format_of(
            UINT8 if size == 1 else UINT16 if size == 2 else FLOAT32 if size == 4 else FLOAT64, size, False)
    share_tiles(call, job, given.out, copy_worker, 1)
