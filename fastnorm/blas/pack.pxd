# Laying factors out for the microkernel.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.product cimport BLOCK_VECTORS, CHUNK, MOST_TERMS, PANEL
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vstore, vtranspose, vzero
from fastnorm._native.runtime.job cimport (
    BFLOAT16, FLOAT16, Call, Job, Scratch, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm.blas.matrix cimport Matrix, is_half, store_rows, submatrix, transposed, vread
from fastnorm.blas.paired_weights cimport ScaledWeights, scale_panel, scaled_weights
from fastnorm.executor.signatures.products cimport (
    PackCall, ScaleWeightsCall, read_pack_call, read_scale_weights_call)

cdef struct Packing:
    Scratch space
    Matrix source  # [k][column]
    real* packed
    int type  # of `packed`
    idx columns, depth, slab

cdef struct Scaling:
    Scratch space
    ScaledWeights right


cdef inline void transpose_rows(int type, real* panel, idx width, const char* matrix, idx step, idx rows,
                                idx depth) noexcept nogil:
    cdef vec square[LANES]
    cdef idx whole = depth // LANES * LANES if rows >= LANES else 0, k, i
    for k from 0 <= k < whole by LANES:
        for i in range(LANES):
            square[i] = vread(type, matrix, i * step + k, 1, LANES)
        vtranspose(square)
        for i in range(LANES):
            vstore(panel + (k + i) * width, square[i])
    for k from whole <= k < depth by LANES:
        for i in range(LANES):
            square[i] = vread(type, matrix, i * step + k, 1, depth - k) if i < rows else vzero()
        vtranspose(square)
        for i in range(LANES):
            if k + i < depth:
                vstore(panel + (k + i) * width, square[i])


cdef inline outlined pack_rows(real* panel, idx width, const real* matrix, idx step, idx rows,
                               idx depth) noexcept nogil:
    """Transpose up to LANES rows of matrix[row][k] into panel[k][width], filling with zeros."""
    transpose_rows(real_type(), panel, width, <const char*>matrix, step, rows, depth)


cdef inline void pack_whole_panel(real* panel, idx width, const real* matrix, idx rows,
                                  idx depth) noexcept nogil:
    """This is `pack_rows` for all the `width` lanes of a panel, from a dense matrix."""
    cdef idx lanes
    for lanes from 0 <= lanes < width by LANES:
        pack_rows(panel + lanes, width, matrix + lanes * depth, depth, rows - lanes, depth)


cdef inline outlined pack_any_rows(real* panel, idx width, Matrix matrix, idx rows, idx depth) noexcept nogil:
    """This is `pack_rows` for dense rows of any type."""
    if not is_half(matrix.type):
        pack_rows(panel, width, <const real*>matrix.data, matrix.row_step, rows, depth)
    elif matrix.type == FLOAT16:
        transpose_rows(FLOAT16, panel, width, matrix.data, matrix.row_step, rows, depth)
    else:
        transpose_rows(BFLOAT16, panel, width, matrix.data, matrix.row_step, rows, depth)


cdef inline void copy_panels(int type, real* to, idx row_pitch, idx panel_pitch, Matrix source, idx rows,
                             idx columns) noexcept nogil:
    cdef idx row, first
    cdef real* place
    cdef int j
    for row in range(rows):
        place = to + row * row_pitch
        for first from 0 <= first < columns by PANEL:
            for j in range(BLOCK_VECTORS):
                vstore(place + j * LANES,
                       vread(type, source.data, row * source.row_step + first + j * LANES, 1, LANES))
            place += panel_pitch


cdef inline outlined copy_rows(real* to, idx row_pitch, idx panel_pitch, Matrix source, idx rows,
                               idx columns) noexcept nogil:
    """Copy dense rows of whole panels. The pitches say how far apart the rows and the panels are put."""
    if not is_half(source.type):
        copy_panels(real_type(), to, row_pitch, panel_pitch, source, rows, columns)
    elif source.type == FLOAT16:
        copy_panels(FLOAT16, to, row_pitch, panel_pitch, source, rows, columns)
    else:
        copy_panels(BFLOAT16, to, row_pitch, panel_pitch, source, rows, columns)


cdef inline outlined copy_strip(real* to, idx pitch, Matrix source, idx rows, idx columns) noexcept nogil:
    """Copy up to LANES columns with any steps into to[row][pitch], filling with zeros."""
    cdef idx row
    if source.row_step == 1 and source.column_step != 1:
        pack_any_rows(to, pitch, transposed(source), columns, rows)
        return
    for row in range(rows):
        vstore(to + row * pitch,
               vread(source.type, source.data, row * source.row_step, source.column_step, columns))


cdef inline outlined pack_right(real* to, Matrix source, idx depth, idx columns) noexcept nogil:
    """Copy source[k][column] into to[panel][k][column]."""
    cdef idx whole = columns // PANEL * PANEL if source.column_step == 1 else 0, first, width, c
    if whole:
        copy_rows(to, PANEL, PANEL * depth, source, depth, whole)
    for first from whole <= first < columns by PANEL:
        width = round_up(min(PANEL, columns - first), LANES)
        for c from first <= c < first + width by LANES:
            copy_strip(to + first * depth + c - first, width, submatrix(source, 0, c), depth, columns - c)


cdef inline outlined copy_left(real* to, idx pitch, Matrix source, idx rows, idx depth) noexcept nogil:
    """Copy source[row][k] into to[row][k], in whole vectors."""
    cdef idx whole = depth // PANEL * PANEL if source.column_step == 1 else 0, k
    if whole:
        copy_rows(to, pitch, PANEL, source, rows, whole)
    for k from whole <= k < depth by LANES:
        copy_strip(to + k, pitch, submatrix(source, 0, k), rows, depth - k)


cdef inline idx slab_of(idx depth) noexcept nogil:
    """Count the terms of a matrix product that are summed at a time."""
    return depth if depth <= MOST_TERMS else round_up(even_share(depth, MOST_TERMS), 16)


cdef inline void pack_piece(const Packing* job, idx first, idx column) noexcept nogil:
    cdef idx depth = min(job.slab, job.depth - first)
    pack_right(job.packed + first * round_up(job.columns, LANES) + column * depth,
               submatrix(job.source, first, column), depth, min(CHUNK, job.columns - column))


cdef inline outlined pack_chunk(const Packing* job, idx column) noexcept nogil:
    cdef idx first
    for first from 0 <= first < job.depth by job.slab:
        pack_piece(job, first, column)


cdef inline void pack_chunk_of_halves(const Packing* job, idx column, real* scratch) noexcept nogil:
    cdef idx padded = round_up(job.columns, LANES), columns = min(CHUNK, job.columns - column), first, depth
    cdef Matrix packed = Matrix(<char*>job.packed, job.type, 0, 1)
    for first from 0 <= first < job.depth by job.slab:
        depth = min(job.slab, job.depth - first)
        pack_right(scratch, submatrix(job.source, first, column), depth, columns)
        store_rows(submatrix(packed, 0, first * padded + column * depth), scratch, 0, 1,
                   round_up(columns, LANES) * depth)


cdef inline outlined weights_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Packing* job = <Packing*>context
    cdef idx chunk
    for chunk in range(start, stop):
        if is_half(job.type):
            pack_chunk_of_halves(job, chunk * CHUNK, <real*>scratch_of(&job.space, thread))
        else:
            pack_chunk(job, chunk * CHUNK)


cdef inline outlined bind_pack_weights(const Call* call, Job* job) noexcept nogil:
    cdef PackCall given = read_pack_call(call)
    cdef Packing* packing = <Packing*>job.arguments
    packing.source = Matrix(given.weight.data, given.weight.type, given.weight.steps[1],
                            given.weight.steps[0])
    packing.packed, packing.columns = <real*>given.packed.data, given.weight.shape[0]
    packing.depth, packing.slab = given.weight.shape[1], slab_of(given.weight.shape[1])
    packing.type = given.packed.type
    job.thread_bytes = packing.slab * CHUNK * sizeof(real) if is_half(packing.type) else 0
    set_work(job, call, elements_of(given.weight))
    add_phase(job, weights_worker, ceil_div(packing.columns, CHUNK), 1)


cdef inline outlined scaling_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef idx panel
    for panel in range(start, stop):
        scale_panel(&(<Scaling*>context).right, panel * PANEL)


cdef inline outlined bind_scale_weights(const Call* call, Job* job) noexcept nogil:
    cdef ScaleWeightsCall given = read_scale_weights_call(call)
    cdef ScaledWeights* right = &(<Scaling*>job.arguments).right
    right[0] = scaled_weights(<real*>given.packed.data, <real*>given.pair_scales.data, given.columns,
                              given.depth, slab_of(given.depth))
    set_work(job, call, elements_of(given.packed))
    add_phase(job, scaling_worker, ceil_div(right.padded, PANEL), CHUNK // PANEL)


cdef inline outlined filters_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Packing* job = <Packing*>context
    cdef idx padded = round_up(job.columns, LANES), vector, group, output, panel
    for vector in range(start, stop):
        group, output = vector * LANES // padded, vector * LANES % padded
        panel = output // PANEL * PANEL
        pack_rows(job.packed + (group * padded + panel) * job.depth + output - panel,
                  min(PANEL, padded - panel),
                  <const real*>job.source.data + (group * job.columns + output) * job.depth, job.depth,
                  job.columns - output, job.depth)


cdef inline outlined bind_pack_filters(const Call* call, Job* job) noexcept nogil:
    cdef PackCall given = read_pack_call(call)
    cdef Packing* packing = <Packing*>job.arguments
    packing.source.data, packing.packed = given.weight.data, <real*>given.packed.data
    packing.columns, packing.depth = given.weight.shape[1], given.weight.shape[2]
    set_work(job, call, elements_of(given.packed))
    add_phase(job, filters_worker, given.weight.shape[0] * ceil_div(packing.columns, LANES), 1)
