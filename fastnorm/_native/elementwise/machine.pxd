# Running a program over tiles: as a Job, and as the epilogue of another.

from fastnorm._native.common.rows cimport fill, widen
from fastnorm._native.elementwise.instructions cimport (
    CHUNK, MOST_ARRAYS, MOST_CONSTANTS, MOST_TEMPORARIES, Code, constants_of, execute)
from fastnorm._native.elementwise.tiles cimport SLACK, read_tile, write_tile
from fastnorm._native.elementwise.tiling cimport (
    POOL_BYTES, Tile, Tiling, choose_tiles, coalesce_axes, locate, next_digit, step_along)
from fastnorm._native.simd.vector cimport elem, idx, real, stream_fence, vzero
from fastnorm._native.runtime.job cimport (
    GRAIN, MOST_AXES, Call, Job, Program, Scratch, View, Worker, add_phase, elements_of, outlined, set_work)

cdef extern from *:
    """
    typedef struct { vec vectors[8]; } Chunk;
    """
    ctypedef struct Chunk:
        pass

cdef struct TiledJob:
    Scratch space
    const Code* code
    bint stream
    Tiling tiling

# What one thread needs to run tiles.
cdef struct SlotTable:
    real* slots[MOST_ARRAYS + MOST_CONSTANTS + MOST_TEMPORARIES]
    idx advances[MOST_ARRAYS]
    idx skips[MOST_ARRAYS]
    Tile held  # what the buffers hold, which a broadcast operand often needs again
    real* buffers
    idx pitch


cdef inline bint in_place(const Tiling* tiling, const Tile* tile, int array, bint by_rows) noexcept nogil:
    return (tiling.formats[array].native and tiling.steps[0][array] == 1
            and (by_rows or tile.rows == 1 or tiling.steps[tiling.row_axis][array] == tile.columns))


cdef inline void fetch(const Tiling* tiling, const Tile* tile, SlotTable* table, int array, bint by_rows,
                       bint reads) noexcept nogil:
    """Point a slot at its array, or else at a buffer."""
    cdef idx step = tiling.steps[0][array]
    cdef idx row_step = tiling.steps[tiling.row_axis][array] if tile.rows > 1 else 0
    cdef idx rows = tile.rows, columns = tile.columns
    cdef real* buffer = table.buffers + array * table.pitch
    table.slots[array], table.advances[array], table.skips[array] = buffer, CHUNK, 0
    if in_place(tiling, tile, array, by_rows):
        table.slots[array], table.skips[array] = <real*>tile.data[array], row_step - columns if by_rows else 0
        return
    if step == 0 and (by_rows or row_step == 0):
        rows, columns, table.advances[array] = rows if row_step else 1, CHUNK, 0
        table.skips[array] = CHUNK if row_step else 0
    if reads and table.held.data[array] != tile.data[array]:
        if rows * columns % CHUNK:
            # Stray bits in the spare lanes could be subnormal, and slow.
            fill(buffer + rows * columns // CHUNK * CHUNK, CHUNK, vzero())
        read_tile(buffer, tile.data[array], &tiling.formats[array], rows, columns, row_step, step,
                  table.buffers + tiling.arrays * table.pitch)
        table.held.data[array] = tile.data[array]


cdef inline void run_tile(const Code* code, const Tiling* tiling, const Tile* tile, SlotTable* table,
                          bint stream) noexcept nogil:
    """Rows of whole chunks are run one by one, and others as a single row."""
    cdef bint by_rows = tile.columns % CHUNK == 0, direct = in_place(tiling, tile, 0, by_rows)
    cdef idx size = tile.rows * tile.columns, rest = size % CHUNK, row_step = tiling.steps[tiling.row_axis][0]
    cdef bint streams = stream and direct and <size_t>tile.data[0] % 16 == 0 and row_step % 4 == 0
    cdef real* buffer
    cdef int array
    for array in range(tiling.arrays):
        if tile.rows != table.held.rows or tile.columns != table.held.columns:
            table.held.data[array] = NULL
        fetch(tiling, tile, table, array, by_rows, code.reads >> array & 1)
    table.held.rows, table.held.columns = tile.rows, tile.columns
    if size >= CHUNK:
        execute(code, table.slots, table.advances, table.skips, tile.rows if by_rows else 1,
                tile.columns if by_rows else size - rest, streams)
    if rest:
        for array in range(tiling.arrays):
            if in_place(tiling, tile, array, False):
                buffer = table.buffers + array * table.pitch
                if code.reads >> array & 1:
                    fill(buffer, CHUNK, vzero())
                    widen(buffer, <const elem*>table.slots[array], rest)
                table.slots[array] = buffer
        execute(code, table.slots, table.advances, table.skips, 1, rest, False)
        if direct:
            write_tile(tile.data[0] + (size - rest) * sizeof(real), table.buffers, tiling.formats, 1, rest,
                       0, 1, False)
    if not direct:
        write_tile(tile.data[0], table.buffers, tiling.formats, tile.rows, tile.columns, row_step,
                   tiling.steps[0][0], stream)


cdef inline outlined run_tiles(const Code* code, const Tiling* tiling, idx start, idx stop,
                               bint stream) noexcept nogil:
    cdef char pool[POOL_BYTES + 64]
    cdef Chunk temporaries[MOST_TEMPORARIES]
    cdef SlotTable table
    cdef Tile tile
    cdef idx number
    for number in range(code.constants):
        table.slots[tiling.arrays + number] = constants_of(code) + number * CHUNK
    for number in range(code.temporaries):
        table.slots[tiling.arrays + code.constants + number] = <real*>&temporaries[number]
    table.buffers, table.pitch = <real*>(pool + (-<size_t>&pool[0]) % 64), tiling.capacity + SLACK
    table.held.rows = table.held.columns = 0
    for number in range(start, stop):
        locate(tiling, number, &tile)
        run_tile(code, tiling, &tile, &table, stream)
    if stream:
        stream_fence()


cdef inline outlined over_box(const Program* program, const View* views, const Py_ssize_t* first,
                              const Py_ssize_t* counts) noexcept nogil:
    cdef const Code* code = <const Code*>program
    cdef Tiling tiling
    cdef int array, axis
    for axis in range(views.rank):
        if counts[axis] <= 0:
            return
    coalesce_axes(&tiling, views, program.views, <const idx*>counts, code.integers)
    for array in range(program.views):
        for axis in range(views.rank):
            tiling.data[array] += (first[axis] * step_along(views + array, axis, views.rank)
                                   * views[array].itemsize)
    choose_tiles(&tiling)
    run_tiles(code, &tiling, 0, tiling.tiles, False)


cdef inline outlined over_range(const Program* program, const View* views, Py_ssize_t first,
                                Py_ssize_t count) noexcept nogil:
    """It runs the largest box that starts at `first`, until no element is left."""
    cdef const Code* code = <const Code*>program
    cdef Tiling tiling
    cdef idx shape[MOST_AXES]
    cdef idx number, position, size
    cdef int array, axis
    cdef bint grows
    coalesce_axes(&tiling, views, program.views, <const idx*>views.shape, code.integers)
    for axis in range(tiling.rank):
        shape[axis] = tiling.shape[axis]
    while count > 0:
        number, size, grows = first, 1, True
        for array in range(tiling.arrays):
            tiling.data[array] = views[array].data
        for axis in range(tiling.rank):
            position = next_digit(&number, shape[axis])
            tiling.shape[axis] = min(shape[axis] - position, count // size) if grows else 1
            size, grows = size * tiling.shape[axis], grows and tiling.shape[axis] == shape[axis]
            for array in range(tiling.arrays):
                tiling.data[array] += position * tiling.steps[axis][array] * views[array].itemsize
        choose_tiles(&tiling)
        run_tiles(code, &tiling, 0, tiling.tiles, False)
        first, count = first + size, count - size


cdef inline outlined program_worker(void* arguments, Py_ssize_t start, Py_ssize_t stop,
                                    int _thread) noexcept nogil:
    cdef const TiledJob* task = <TiledJob*>arguments
    run_tiles(task.code, &task.tiling, start, stop, task.stream)


cdef inline void share_tiles(const Call* call, Job* job, const View* out, Worker worker,
                             double cost) noexcept nogil:
    """The Job's arguments are a TiledJob, whose axes have been coalesced."""
    cdef TiledJob* task = <TiledJob*>job.arguments
    cdef idx size = elements_of(out)
    cdef int array
    task.stream = size * out.itemsize >= min(call.l3_bytes // 2, 32 << 20)
    for array in range(1, task.tiling.arrays):
        task.stream &= task.tiling.data[array] != task.tiling.data[0]
    choose_tiles(&task.tiling)
    cdef bint shared = set_work(job, call, size * cost) > 1
    add_phase(job, worker, task.tiling.tiles,
              max(<idx>(GRAIN / cost) // (task.tiling.rows * task.tiling.columns), 1) if shared else 1)


cdef inline outlined bind_program(const Call* call, Job* job) noexcept nogil:
    cdef TiledJob* task = <TiledJob*>job.arguments
    task.code = <const Code*>call.program
    cdef const View* views = call.program_views
    coalesce_axes(&task.tiling, views, call.program.views, <const idx*>views.shape, task.code.integers)
    share_tiles(call, job, views, program_worker, max(call.program.cost, 1.0))
    task.stream &= not task.code.reads & 1
