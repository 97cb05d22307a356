# Batched matrix products of float32 or float64, with any strides.
#
# NumPy's would do, but its BLAS threads go on spinning and halve the speed of the kernels after it.

cdef enum:
    MATMUL_ROWS = 240
    MATMUL_DEPTH = 256

cdef struct Matrices:
    real* data
    idx shape[4]  # two batch axes, rows, columns
    idx steps[4]

cdef struct Matmul:
    Matrices left, right, out
    idx block_rows, blocks, chunks
    Scratch space


cdef Matrices matrices_of(array) noexcept:
    cdef Matrices found
    cdef int axis
    found.data = <real*>data_of(array)
    for axis in range(4):
        found.shape[axis] = PyArray_DIMS(<PyArrayObject*>array)[axis]
        found.steps[axis] = PyArray_STRIDES(<PyArrayObject*>array)[axis] // <idx>sizeof(real)
    return found


cdef inline real* element(const Matrices* batch, idx number, idx row, idx column) noexcept nogil:
    return (batch.data + number // batch.shape[1] * batch.steps[0] + number % batch.shape[1] * batch.steps[1]
            + row * batch.steps[2] + column * batch.steps[3])


cdef void pack_right(real* to, const real* source, idx row_step, idx column_step, idx depth,
                     idx columns) noexcept nogil:
    """One of the two steps is 1."""
    cdef idx first, width, k, c
    for first from 0 <= first < columns by PANEL:
        width = round_up(min(PANEL, columns - first), LANES)
        if column_step == 1:
            for k in range(depth):
                for c from 0 <= c < width by LANES:
                    vstore(to + k * width + c,
                           vload_some(source + k * row_step + first + c, columns - first - c))
        else:
            for c from 0 <= c < width by LANES:
                pack_rows(to + c, width, source + (first + c) * column_step, column_step, columns - first - c,
                          depth)
        to += depth * width


cdef void matmul_block(const Matmul* job, idx number, idx top, idx left, real* packed) noexcept nogil:
    cdef idx rows = min(job.block_rows, job.out.shape[2] - top), columns = min(CHUNK, job.out.shape[3] - left)
    cdef idx depth = job.left.shape[3], pitch = round_up(columns, LANES), first, i, c
    cdef idx starts[MATMUL_ROWS]
    cdef idx taps[MATMUL_DEPTH]
    cdef real* sums = packed + MATMUL_DEPTH * CHUNK
    cdef real* out = element(&job.out, number, top, left)
    cdef Product product = Product(NULL, &starts[0], &taps[0], packed, sums, rows, 0, pitch, pitch,
                                   MATMUL_DEPTH, False, NULL)
    for i in range(rows):
        starts[i] = i * job.left.steps[2]
    for i in range(min(depth, MATMUL_DEPTH)):
        taps[i] = i * job.left.steps[3]
    for first from 0 <= first < depth by MATMUL_DEPTH:
        product.left, product.depth = element(&job.left, number, top, first), min(MATMUL_DEPTH, depth - first)
        product.accumulates = first > 0
        pack_right(packed, element(&job.right, number, first, left), job.right.steps[2], job.right.steps[3],
                   product.depth, columns)
        multiply_taps_left(&product)
    for i in range(rows):
        for c from 0 <= c < columns by LANES:
            vput(<elem*>(out + i * job.out.steps[2]) + c, vload(sums + i * pitch + c), columns - c)


cdef void matmul_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Matmul* job = <Matmul*>context
    cdef idx task
    for task in range(start, stop):
        matmul_block(job, task // job.chunks // job.blocks, task // job.chunks % job.blocks * job.block_rows,
                     task % job.chunks * CHUNK, <real*>scratch_of(&job.space, thread))


cdef multiply_batches(Matrices left, Matrices right, Matrices out):
    cdef Matmul job
    cdef idx count = out.shape[0] * out.shape[1]
    cdef int team = team_for(count * (out.shape[2] + 16.0) * out.shape[3] * (1 + left.shape[3] / 16.0))
    job.left, job.right, job.out, job.chunks = left, right, out, ceil_div(out.shape[3], CHUNK)
    job.block_rows = even_share(out.shape[2], MATMUL_ROWS if count * job.chunks >= 2 * team else 48)
    job.blocks = ceil_div(out.shape[2], job.block_rows)
    _memory = reserve(&job.space, (MATMUL_DEPTH + job.block_rows + 1) * CHUNK * sizeof(real), team)
    with nogil:
        run(matmul_worker, &job, count * job.blocks * job.chunks, 1, team)
