# Running a program over tiles: as a Job, and as the epilogue of another.

from fastnorm._native.common.rows cimport fill, widen
from fastnorm._native.elementwise.instructions cimport (
    CHUNK, MOST_ARRAYS, MOST_CONSTANTS, MOST_TEMPORARIES, Code, constants_of, execute)
from fastnorm._native.elementwise.tiles cimport SLACK, read_tile, write_tile
from fastnorm._native.elementwise.walk cimport (
    POOL_BYTES, Tile, Walk, cut, lay_out, locate, next_digit, step_along)
from fastnorm._native.simd.vector cimport elem, idx, real, stream_fence, vzero
from fastnorm._native.runtime.job cimport (
    GRAIN, MOST_AXES, Call, Job, Program, Scratch, View, Worker, add_phase, elements_of, outlined, set_work)

cdef extern from *:
    """
    typedef struct { vec vectors[8]; } Chunk;
    """
    ctypedef struct Chunk:
        pass

cdef struct Pass:
    Scratch space
    const Code* code
    bint stream
    Walk walk

# What one thread needs to run tiles.
cdef struct Bench:
    real* slots[MOST_ARRAYS + MOST_CONSTANTS + MOST_TEMPORARIES]
    idx advances[MOST_ARRAYS]
    idx skips[MOST_ARRAYS]
    Tile held  # what the buffers hold, which a broadcast operand often needs again
    real* buffers
    idx pitch


cdef inline bint in_place(const Walk* walk, const Tile* tile, int array, bint by_rows) noexcept nogil:
    return (walk.formats[array].native and walk.steps[0][array] == 1
            and (by_rows or tile.rows == 1 or walk.steps[walk.row_axis][array] == tile.columns))


cdef inline void fetch(const Walk* walk, const Tile* tile, Bench* bench, int array, bint by_rows,
                       bint reads) noexcept nogil:
    """Point a slot at its array, or else at a buffer."""
    cdef idx step = walk.steps[0][array], row_step = walk.steps[walk.row_axis][array] if tile.rows > 1 else 0
    cdef idx rows = tile.rows, columns = tile.columns
    cdef real* buffer = bench.buffers + array * bench.pitch
    bench.slots[array], bench.advances[array], bench.skips[array] = buffer, CHUNK, 0
    if in_place(walk, tile, array, by_rows):
        bench.slots[array], bench.skips[array] = <real*>tile.data[array], row_step - columns if by_rows else 0
        return
    if step == 0 and (by_rows or row_step == 0):
        rows, columns, bench.advances[array] = rows if row_step else 1, CHUNK, 0
        bench.skips[array] = CHUNK if row_step else 0
    if reads and bench.held.data[array] != tile.data[array]:
        if rows * columns % CHUNK:
            # Stray bits in the spare lanes could be subnormal, and slow.
            fill(buffer + rows * columns // CHUNK * CHUNK, CHUNK, vzero())
        read_tile(buffer, tile.data[array], &walk.formats[array], rows, columns, row_step, step,
                  bench.buffers + walk.arrays * bench.pitch)
        bench.held.data[array] = tile.data[array]


cdef inline void run_tile(const Code* code, const Walk* walk, const Tile* tile, Bench* bench,
                          bint stream) noexcept nogil:
    """Rows of whole chunks are run one by one, and others as a single row."""
    cdef bint by_rows = tile.columns % CHUNK == 0, direct = in_place(walk, tile, 0, by_rows)
    cdef idx size = tile.rows * tile.columns, rest = size % CHUNK, row_step = walk.steps[walk.row_axis][0]
    cdef bint streams = stream and direct and <size_t>tile.data[0] % 16 == 0 and row_step % 4 == 0
    cdef real* buffer
    cdef int array
    for array in range(walk.arrays):
        if tile.rows != bench.held.rows or tile.columns != bench.held.columns:
            bench.held.data[array] = NULL
        fetch(walk, tile, bench, array, by_rows, code.reads >> array & 1)
    bench.held.rows, bench.held.columns = tile.rows, tile.columns
    if size >= CHUNK:
        execute(code, bench.slots, bench.advances, bench.skips, tile.rows if by_rows else 1,
                tile.columns if by_rows else size - rest, streams)
    if rest:
        for array in range(walk.arrays):
            if in_place(walk, tile, array, False):
                buffer = bench.buffers + array * bench.pitch
                if code.reads >> array & 1:
                    fill(buffer, CHUNK, vzero())
                    widen(buffer, <const elem*>bench.slots[array], rest)
                bench.slots[array] = buffer
        execute(code, bench.slots, bench.advances, bench.skips, 1, rest, False)
        if direct:
            write_tile(tile.data[0] + (size - rest) * sizeof(real), bench.buffers, walk.formats, 1, rest,
                       0, 1, False)
    if not direct:
        write_tile(tile.data[0], bench.buffers, walk.formats, tile.rows, tile.columns, row_step,
                   walk.steps[0][0], stream)


cdef inline outlined run_tiles(const Code* code, const Walk* walk, idx start, idx stop,
                               bint stream) noexcept nogil:
    cdef char pool[POOL_BYTES + 64]
    cdef Chunk temporaries[MOST_TEMPORARIES]
    cdef Bench bench
    cdef Tile tile
    cdef idx number
    for number in range(code.constants):
        bench.slots[walk.arrays + number] = constants_of(code) + number * CHUNK
    for number in range(code.temporaries):
        bench.slots[walk.arrays + code.constants + number] = <real*>&temporaries[number]
    bench.buffers, bench.pitch = <real*>(pool + (-<size_t>&pool[0]) % 64), walk.capacity + SLACK
    bench.held.rows = bench.held.columns = 0
    for number in range(start, stop):
        locate(walk, number, &tile)
        run_tile(code, walk, &tile, &bench, stream)
    if stream:
        stream_fence()


cdef inline outlined over_box(const Program* program, const View* views, const Py_ssize_t* first,
                              const Py_ssize_t* counts) noexcept nogil:
    cdef const Code* code = <const Code*>program
    cdef Walk walk
    cdef int array, axis
    for axis in range(views.rank):
        if counts[axis] <= 0:
            return
    lay_out(&walk, views, program.views, <const idx*>counts, code.integers)
    for array in range(program.views):
        for axis in range(views.rank):
            walk.data[array] += (first[axis] * step_along(views + array, axis, views.rank)
                                 * views[array].itemsize)
    cut(&walk)
    run_tiles(code, &walk, 0, walk.tiles, False)


cdef inline outlined over_range(const Program* program, const View* views, Py_ssize_t first,
                                Py_ssize_t count) noexcept nogil:
    """Takes the largest box that starts at `first`, until none is left."""
    cdef const Code* code = <const Code*>program
    cdef Walk walk
    cdef idx shape[MOST_AXES]
    cdef idx number, place, size
    cdef int array, axis
    cdef bint grows
    lay_out(&walk, views, program.views, <const idx*>views.shape, code.integers)
    for axis in range(walk.rank):
        shape[axis] = walk.shape[axis]
    while count > 0:
        number, size, grows = first, 1, True
        for array in range(walk.arrays):
            walk.data[array] = views[array].data
        for axis in range(walk.rank):
            place = next_digit(&number, shape[axis])
            walk.shape[axis] = min(shape[axis] - place, count // size) if grows else 1
            size, grows = size * walk.shape[axis], grows and walk.shape[axis] == shape[axis]
            for array in range(walk.arrays):
                walk.data[array] += place * walk.steps[axis][array] * views[array].itemsize
        cut(&walk)
        run_tiles(code, &walk, 0, walk.tiles, False)
        first, count = first + size, count - size


cdef inline outlined program_worker(void* arguments, Py_ssize_t start, Py_ssize_t stop,
                                    int _thread) noexcept nogil:
    cdef const Pass* task = <Pass*>arguments
    run_tiles(task.code, &task.walk, start, stop, task.stream)


cdef inline void share_tiles(const Call* call, Job* job, Worker worker, double cost) noexcept nogil:
    """For a Job whose arguments are a Pass, with its walk laid out."""
    cdef Pass* task = <Pass*>job.arguments
    cdef idx size = elements_of(call.views)
    cdef int array
    task.stream = size * call.views.itemsize >= min(call.l3_bytes // 2, 32 << 20)
    for array in range(1, task.walk.arrays):
        task.stream &= task.walk.data[array] != task.walk.data[0]
    cut(&task.walk)
    cdef bint shared = set_work(job, call, size * cost) > 1
    add_phase(job, worker, task.walk.tiles,
              max(<idx>(GRAIN / cost) // (task.walk.rows * task.walk.columns), 1) if shared else 1)


cdef inline outlined bind_program(const Call* call, Job* job) noexcept nogil:
    cdef Pass* task = <Pass*>job.arguments
    task.code = <const Code*>call.program
    lay_out(&task.walk, call.views, call.view_count, <const idx*>call.views.shape, task.code.integers)
    share_tiles(call, job, program_worker, max(call.program.cost, 1.0))
    task.stream &= not task.code.reads & 1
