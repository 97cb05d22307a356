# Indexing the leading axes of an array. Only the float64 build, whose lanes hold int64, has it.
#
# Its tiles cover the result, the source, which stands still along the axes of the indices, and the
# indices, which stand still along the others.

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from fastnorm._native.elementwise.copying cimport move_bytes
from fastnorm._native.elementwise.instructions cimport MOST_ARRAYS
from fastnorm._native.elementwise.tiles cimport SLACK, Format, read_tile
from fastnorm._native.elementwise.tiling cimport (
    BUFFER_BYTES, Tile, Tiling, choose_tiles, coalesce_axes, locate)
from fastnorm._native.simd.vector cimport idx, likely, real
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, Worker, add_phase, elements_of, outlined, set_work)
from fastnorm.executor.signatures.elementwise cimport GatherCall, read_gather_call

cdef enum:
    FIRST_INDEX = 2
    ROOM = BUFFER_BYTES // 8 + SLACK

cdef struct GatherJob:
    Scratch space
    const View* source
    bint by_element  # the indices change along a row of a tile
    bint wraps  # a negative index counts from the end
    Tiling tiling


cdef inline bint find_offsets(const GatherJob* job, const Tile* tile, bint by_element,
                              idx* offsets) noexcept nogil:
    """Sums the byte offsets of the indices that change along a row, or else of the others.

    Returns False if an index is out of range.
    """
    cdef const Tiling* tiling = &job.tiling
    cdef int64_t indices[2 * ROOM]
    cdef int64_t index
    cdef idx at, length, wrap, stride, columns = tile.columns if by_element else 1
    cdef idx count = tile.rows * columns
    cdef int array
    memset(offsets, 0, count * sizeof(idx))
    for array in range(FIRST_INDEX, tiling.arrays):
        if (tiling.steps[0][array] != 0) != by_element:
            continue
        read_tile(<real*>indices, tile.data[array], &tiling.formats[array], tile.rows, columns,
                  tiling.steps[tiling.row_axis][array], tiling.steps[0][array], <real*>indices + ROOM)
        length = job.source.shape[array - FIRST_INDEX]
        wrap = length if job.wraps else 0
        stride = job.source.steps[array - FIRST_INDEX] * job.source.itemsize
        for at in range(count):
            index = indices[at] + (wrap if indices[at] < 0 else 0)
            if <uint64_t>index >= <uint64_t>length:
                job.space.bad_index[0] = indices[at]
                return False
            offsets[at] += index * stride
    return True


cdef inline void take_elements(char* to, idx to_step, const char* source, idx step, const idx* offsets,
                               idx offset_step, idx count, idx size) noexcept nogil:
    cdef idx at
    for at in range(count):
        memcpy(to + at * to_step * size, source + at * step * size + offsets[at * offset_step], size)


cdef inline void look_up(const GatherJob* job, char* to, const char* source, const int64_t* indices,
                         idx count, idx size) noexcept nogil:
    cdef idx at, length = job.source.shape[0], stride = job.source.steps[0] * size
    cdef int64_t index
    for at in range(count):
        index = indices[at]
        if not likely(<uint64_t>index < <uint64_t>length):
            if not (job.wraps and -length <= index < 0):
                job.space.bad_index[0] = index
                return
            index += length
        memcpy(to + at * size, source + index * stride, size)


cdef inline outlined lookup_worker(void* arguments, Py_ssize_t start, Py_ssize_t stop,
                                   int _thread) noexcept nogil:
    """One array of indices runs along dense rows of the result, and so needs no pass for offsets."""
    cdef const GatherJob* job = <GatherJob*>arguments
    cdef const Tiling* tiling = &job.tiling
    cdef const idx* row_steps = tiling.steps[tiling.row_axis]
    cdef int64_t buffer[2 * ROOM]
    cdef const int64_t* indices
    cdef idx number, row, size = job.source.itemsize, step = tiling.steps[0][<int>FIRST_INDEX]
    cdef const Format* format = &tiling.formats[<int>FIRST_INDEX]
    cdef char* to
    cdef const char* source
    cdef Tile tile
    cdef bint is_buffered = not format.native or step != 1
    for number in range(start, stop):
        locate(tiling, number, &tile)
        if is_buffered:
            read_tile(<real*>buffer, tile.data[<int>FIRST_INDEX], format, tile.rows, tile.columns,
                      row_steps[<int>FIRST_INDEX], step, <real*>buffer + ROOM)
        for row in range(tile.rows):
            to, source = tile.data[0] + row * row_steps[0] * size, tile.data[1] + row * row_steps[1] * size
            indices = (&buffer[row * tile.columns] if is_buffered
                       else <int64_t*>tile.data[<int>FIRST_INDEX] + row * row_steps[<int>FIRST_INDEX])
            if size == 4:
                look_up(job, to, source, indices, tile.columns, 4)
            elif size == 8:
                look_up(job, to, source, indices, tile.columns, 8)
            elif size == 2:
                look_up(job, to, source, indices, tile.columns, 2)
            else:
                look_up(job, to, source, indices, tile.columns, 1)


cdef inline outlined gather_worker(void* arguments, Py_ssize_t start, Py_ssize_t stop,
                                   int _thread) noexcept nogil:
    cdef const GatherJob* job = <GatherJob*>arguments
    cdef const Tiling* tiling = &job.tiling
    cdef const idx* steps = tiling.steps[0]
    cdef idx offsets[ROOM]
    cdef idx row_offsets[ROOM]
    cdef idx number, row, columns, size = job.source.itemsize
    cdef const idx* found
    cdef char* to
    cdef const char* source
    cdef Tile tile
    for number in range(start, stop):
        locate(tiling, number, &tile)
        columns, offsets[0] = tile.columns if job.by_element else 0, 0
        if not find_offsets(job, &tile, False, row_offsets):
            return
        if job.by_element and not find_offsets(job, &tile, True, offsets):
            return
        for row in range(tile.rows):
            to, found = tile.data[0] + row * tiling.steps[tiling.row_axis][0] * size, offsets + row * columns
            source = tile.data[1] + row * tiling.steps[tiling.row_axis][1] * size + row_offsets[row]
            if not job.by_element and steps[0] == 1 and steps[1] == 1:
                move_bytes(to, source, tile.columns * size, False)
            elif size == 4:
                take_elements(to, steps[0], source, steps[1], found, job.by_element, tile.columns, 4)
            elif size == 8:
                take_elements(to, steps[0], source, steps[1], found, job.by_element, tile.columns, 8)
            elif size == 2:
                take_elements(to, steps[0], source, steps[1], found, job.by_element, tile.columns, 2)
            else:
                take_elements(to, steps[0], source, steps[1], found, job.by_element, tile.columns, 1)


cdef inline outlined bind_gather(const Call* call, Job* base) noexcept nogil:
    cdef GatherJob* job = <GatherJob*>base.arguments
    cdef GatherCall given = read_gather_call(call)
    cdef View views[MOST_ARRAYS]
    cdef int array, axis, indexed = given.indices_count, trailing = given.source.rank - indexed
    cdef int arrays = FIRST_INDEX + indexed
    views[0], views[1] = given.out[0], given.source[0]
    memcpy(&views[<int>FIRST_INDEX], given.indices, indexed * sizeof(View))
    views[1].rank = trailing
    for axis in range(trailing):
        views[1].shape[axis] = given.source.shape[indexed + axis]
        views[1].steps[axis] = given.source.steps[indexed + axis]
        for array in range(FIRST_INDEX, arrays):
            views[array].shape[views[array].rank] = 1
            views[array].rank += 1
    coalesce_axes(&job.tiling, views, arrays, <const idx*>given.out.shape, True)
    job.source, job.by_element, job.wraps = given.source, False, given.wraps
    for array in range(FIRST_INDEX, arrays):
        job.by_element |= job.tiling.steps[0][array] != 0
    # This keeps a tile within the capacity of a buffer.
    job.tiling.formats[0].native = False
    if not job.by_element:
        # The buffers then hold one offset for each row.
        job.tiling.capacity *= min(job.tiling.shape[0], 8)
    choose_tiles(&job.tiling)
    cdef bint looks_up = indexed == 1 and job.by_element and job.tiling.steps[0][0] == 1
    set_work(base, call, elements_of(given.out) * (3.0 if job.by_element else 1.0))
    add_phase(base, <Worker>lookup_worker if looks_up else <Worker>gather_worker, job.tiling.tiles,
              max(GRAIN // (4 * job.tiling.rows * job.tiling.columns), 1))
