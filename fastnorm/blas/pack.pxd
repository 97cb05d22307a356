# Laying factors out for the microkernel.

from fastnorm._native.common.counting cimport ceil_div, even_share, round_up
from fastnorm._native.common.product cimport BLOCK_VECTORS, CHUNK, MOST_TERMS, PANEL
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vec, vget_spaced, vload, vload_some, vstore, vtranspose, vzero)
from fastnorm._native.runtime.job cimport Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work
from fastnorm.blas.paired cimport Scaled, scale_columns, scaled_right

cdef struct Packing:
    Scratch space
    const real* source
    real* packed
    idx columns, depth, column_step, depth_step, slab

cdef struct Scaling:
    Scratch space
    Scaled right


cdef inline outlined pack_rows(real* panel, idx width, const real* matrix, idx step, idx rows,
                               idx depth) noexcept nogil:
    """Transpose up to LANES rows of matrix[row][k] into panel[k][width], filling with zeros."""
    cdef vec square[LANES]
    cdef idx whole = depth // LANES * LANES if rows >= LANES else 0, k, i
    for k from 0 <= k < whole by LANES:
        for i in range(LANES):
            square[i] = vload(matrix + i * step + k)
        vtranspose(square)
        for i in range(LANES):
            vstore(panel + (k + i) * width, square[i])
    for k from whole <= k < depth by LANES:
        for i in range(LANES):
            square[i] = vload_some(matrix + i * step + k, depth - k) if i < rows else vzero()
        vtranspose(square)
        for i in range(LANES):
            if k + i < depth:
                vstore(panel + (k + i) * width, square[i])


cdef inline outlined pack_right(real* to, const real* source, idx depth_step, idx column_step, idx depth,
                                idx columns) noexcept nogil:
    """Copy a matrix with any steps into to[panel][k][column]."""
    cdef idx whole = columns // PANEL * PANEL if column_step == 1 else 0, first, width, k, c
    for k in range(depth if whole else 0):
        for first from 0 <= first < whole by PANEL:
            for c in range(BLOCK_VECTORS):
                vstore(to + first * depth + k * PANEL + c * LANES,
                       vload(source + k * depth_step + first + c * LANES))
    for first from whole <= first < columns by PANEL:
        width = round_up(min(PANEL, columns - first), LANES)
        for c from first <= c < first + width by LANES:
            if depth_step == 1 and column_step != 1:
                pack_rows(to + first * depth + c - first, width, source + c * column_step, column_step,
                          columns - c, depth)
                continue
            for k in range(depth):
                vstore(to + first * depth + k * width + c - first,
                       vget_spaced(<const elem*>(source + k * depth_step + c * column_step), column_step,
                                   columns - c))


cdef inline outlined copy_left(real* to, idx pitch, const real* source, idx row_step, idx depth_step,
                               idx rows, idx depth) noexcept nogil:
    """Copy a matrix with any steps into to[row][k], in whole vectors."""
    cdef idx row, k
    if row_step == 1 and depth_step != 1:
        for k from 0 <= k < depth by LANES:
            pack_rows(to + k, pitch, source + k * depth_step, depth_step, depth - k, rows)
        return
    for row in range(rows):
        for k from 0 <= k < depth by LANES:
            vstore(to + row * pitch + k,
                   vget_spaced(<const elem*>(source + row * row_step + k * depth_step), depth_step,
                               depth - k))


cdef inline idx slab_of(idx depth) noexcept nogil:
    """The terms of a matrix product that are summed at a time."""
    return depth if depth <= MOST_TERMS else round_up(even_share(depth, MOST_TERMS), 16)


cdef inline outlined pack_chunk(const Packing* job, idx column) noexcept nogil:
    cdef idx padded = round_up(job.columns, LANES), first, depth
    for first from 0 <= first < job.depth by job.slab:
        depth = min(job.slab, job.depth - first)
        pack_right(job.packed + first * padded + column * depth,
                   job.source + first * job.depth_step + column * job.column_step, job.depth_step,
                   job.column_step, depth, min(CHUNK, job.columns - column))


cdef inline outlined weights_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef idx chunk
    for chunk in range(start, stop):
        pack_chunk(<Packing*>context, chunk * CHUNK)


cdef inline outlined bind_pack_weights(const Call* call, Job* job) noexcept nogil:
    """From weight[column][k], with any steps, to packed[slab][panel][k][column]."""
    cdef const View* weight = &call.views[0]
    cdef Packing* packing = <Packing*>job.arguments
    packing.source, packing.packed = <real*>weight.data, <real*>call.views[1].data
    packing.columns, packing.depth, packing.slab = weight.shape[0], weight.shape[1], slab_of(weight.shape[1])
    packing.column_step, packing.depth_step = weight.steps[0], weight.steps[1]
    set_work(job, call, elements_of(weight))
    add_phase(job, weights_worker, ceil_div(packing.columns, CHUNK), 1)


cdef inline outlined scaling_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef idx vector
    for vector in range(start, stop):
        scale_columns(&(<Scaling*>context).right, vector * LANES)


cdef inline outlined bind_scale_weights(const Call* call, Job* job) noexcept nogil:
    """For the paired product. Views: the packed weights and their units. Numbers: the columns and depth."""
    cdef Scaled* right = &(<Scaling*>job.arguments).right
    right[0] = scaled_right(<real*>call.views[0].data, <real*>call.views[1].data, call.numbers[0],
                            call.numbers[1], slab_of(call.numbers[1]))
    set_work(job, call, elements_of(call.views))
    add_phase(job, scaling_worker, right.padded // LANES, CHUNK // LANES)


cdef inline outlined filters_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Packing* job = <Packing*>context
    cdef idx padded = round_up(job.columns, LANES), vector, group, output, panel
    for vector in range(start, stop):
        group, output = vector * LANES // padded, vector * LANES % padded
        panel = output // PANEL * PANEL
        pack_rows(job.packed + (group * padded + panel) * job.depth + output - panel,
                  min(PANEL, padded - panel), job.source + (group * job.columns + output) * job.depth,
                  job.depth, job.columns - output, job.depth)


cdef inline outlined bind_pack_filters(const Call* call, Job* job) noexcept nogil:
    """From a dense weight[group][column][k] to packed[group][panel][k][column]."""
    cdef const View* weight = &call.views[0]
    cdef Packing* packing = <Packing*>job.arguments
    packing.source, packing.packed = <real*>weight.data, <real*>call.views[1].data
    packing.columns, packing.depth = weight.shape[1], weight.shape[2]
    set_work(job, call, elements_of(&call.views[1]))
    add_phase(job, filters_worker, weight.shape[0] * ceil_div(packing.columns, LANES), 1)
