# out[a, indices[a, p, b], b] takes in updates[a, p, b], in the order of p whatever the threads.

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vfirst, vload_some, vmax, vput, vsplat
from fastnorm._native.runtime.job cimport Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work
from fastnorm.executor.signatures.indexing cimport ScatterCall, read_scatter_call

cdef enum Combination:
    REPLACE, ADD, MULTIPLY, LARGER, SMALLER

cdef struct ScatterJob:
    Scratch space
    ScatterCall call
    Combination how
    idx width, blocks
    idx wrap  # what is added to a negative index


cdef inline vec combined(vec old, vec new, Combination how) noexcept nogil:
    if how == ADD:
        return old + new
    return old * new if how == MULTIPLY else vmax(old, new) if how == LARGER else -vmax(-old, -new)


cdef inline void take_row(char* to, const char* new, idx count, idx size, Combination how) noexcept nogil:
    cdef idx at
    if how == REPLACE:
        memcpy(to, new, count * size)
        return
    for at from 0 <= at < count by LANES:
        vput(<elem*>(<real*>to + at), combined(vload_some(<real*>to + at, count - at),
                                               vload_some(<real*>new + at, count - at), how), count - at)


cdef inline void take_element(char* to, const char* new, idx size, Combination how) noexcept nogil:
    if how == REPLACE:
        memcpy(to, new, size)
    else:
        (<real*>to)[0] = vfirst(combined(vsplat((<real*>to)[0]), vsplat((<real*>new)[0]), how))


cdef inline bint scatter_block(const ScatterJob* job, idx task, idx size, Combination how) noexcept nogil:
    """Returns False if an index is out of range."""
    cdef View out = job.call.out[0], indices = job.call.indices[0], updates = job.call.updates[0]
    cdef idx batch = task // job.blocks, first = task % job.blocks * job.width
    cdef idx _row, column, width = min(job.width, updates.shape[2] - first)
    cdef bint by_row = width > 1 and indices.steps[2] == 0 and out.steps[2] == 1 == updates.steps[2]
    cdef const int64_t* given = <int64_t*>indices.data + batch * indices.steps[0] + first * indices.steps[2]
    cdef const char* new = updates.data + (batch * updates.steps[0] + first * updates.steps[2]) * size
    cdef char* start = out.data + (batch * out.steps[0] + first * out.steps[2]) * size
    cdef char* to
    cdef int64_t index, wrap = job.wrap
    for _row in range(updates.shape[1]):
        for column in range(1 if by_row else width):
            index = given[column * indices.steps[2]]
            index += wrap if index < 0 else 0
            if <uint64_t>index >= <uint64_t>out.shape[1]:
                job.space.bad_index[0] = given[column * indices.steps[2]]
                return False
            to = start + (index * out.steps[1] + column * out.steps[2]) * size
            if by_row:
                take_row(to, new, width, size, how)
            else:
                take_element(to, new + column * updates.steps[2] * size, size, how)
        given, new = given + indices.steps[1], new + updates.steps[1] * size
    return True


cdef inline outlined scatter_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const ScatterJob* job = <ScatterJob*>arguments
    cdef idx task, size = job.call.out.itemsize
    cdef bint is_in_range
    for task in range(start, stop):
        if job.how == ADD:
            is_in_range = scatter_block(job, task, sizeof(real), ADD)
        elif job.how == REPLACE and size == sizeof(real):
            is_in_range = scatter_block(job, task, sizeof(real), REPLACE)
        else:
            is_in_range = scatter_block(job, task, size, job.how)
        if not is_in_range:
            return


cdef inline outlined bind_scatter(const Call* call, Job* base) noexcept nogil:
    cdef ScatterJob* job = <ScatterJob*>base.arguments
    job.call = read_scatter_call(call)
    cdef idx batches = job.call.updates.shape[0], columns = job.call.updates.shape[2]
    cdef idx parts = ceil_div(set_work(base, call, 4.0 * elements_of(job.call.updates)), batches)
    job.how, job.wrap = <Combination>job.call.combination, job.call.out.shape[1] if job.call.wraps else 0
    job.width = ceil_div(columns, 64 * parts) * 64
    job.blocks = ceil_div(columns, job.width)
    base.team = <int>min(base.team, batches * job.blocks)
    add_phase(base, scatter_worker, batches * job.blocks, ceil_div(batches * job.blocks, 8 * base.team))
