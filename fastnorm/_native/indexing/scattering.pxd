# out[a, places[a, p, b], b] takes in updates[a, p, b], in the order of p whatever the threads.

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec, vfirst, vload_some, vmax, vput, vsplat
from fastnorm._native.runtime.job cimport Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work

cdef enum Combination:
    REPLACE, ADD, MULTIPLY, LARGER, SMALLER

cdef struct Scattering:
    Scratch space
    const View* views
    Combination how
    idx width, blocks
    idx wrap  # what is added to a negative place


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


cdef inline bint scatter_block(const Scattering* job, idx task, idx size, Combination how) noexcept nogil:
    """Returns False if a place is out of range."""
    cdef View out = job.views[0], places = job.views[1], updates = job.views[2]
    cdef idx sheet = task // job.blocks, first = task % job.blocks * job.width
    cdef idx _row, column, width = min(job.width, updates.shape[2] - first)
    cdef bint by_row = width > 1 and places.steps[2] == 0 and out.steps[2] == 1 == updates.steps[2]
    cdef const int64_t* given = <int64_t*>places.data + sheet * places.steps[0] + first * places.steps[2]
    cdef const char* new = updates.data + (sheet * updates.steps[0] + first * updates.steps[2]) * size
    cdef char* start = out.data + (sheet * out.steps[0] + first * out.steps[2]) * size
    cdef char* to
    cdef int64_t place, wrap = job.wrap
    for _row in range(updates.shape[1]):
        for column in range(1 if by_row else width):
            place = given[column * places.steps[2]]
            place += wrap if place < 0 else 0
            if <uint64_t>place >= <uint64_t>out.shape[1]:
                job.space.bad_index[0] = given[column * places.steps[2]]
                return False
            to = start + (place * out.steps[1] + column * out.steps[2]) * size
            if by_row:
                take_row(to, new, width, size, how)
            else:
                take_element(to, new + column * updates.steps[2] * size, size, how)
        given, new = given + places.steps[1], new + updates.steps[1] * size
    return True


cdef inline outlined scatter_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Scattering* job = <Scattering*>arguments
    cdef idx task, size = job.views[0].itemsize
    cdef bint is_sound
    for task in range(start, stop):
        if job.how == ADD:
            is_sound = scatter_block(job, task, sizeof(real), ADD)
        elif job.how == REPLACE and size == sizeof(real):
            is_sound = scatter_block(job, task, sizeof(real), REPLACE)
        else:
            is_sound = scatter_block(job, task, size, job.how)
        if not is_sound:
            return


cdef inline outlined bind_scatter(const Call* call, Job* base) noexcept nogil:
    """Views: out; places, of int64; updates. Numbers: the Combination; whether a negative place counts from
    the end. Only REPLACE takes any type.
    """
    cdef Scattering* job = <Scattering*>base.arguments
    cdef idx sheets = call.views[2].shape[0], columns = call.views[2].shape[2]
    cdef idx parts = ceil_div(set_work(base, call, 4.0 * elements_of(call.views + 2)), sheets)
    job.views, job.how = call.views, <Combination>call.numbers[0]
    job.wrap = call.views.shape[1] if call.numbers[1] else 0
    job.width = ceil_div(columns, 64 * parts) * 64
    job.blocks = ceil_div(columns, job.width)
    base.team = <int>min(base.team, sheets * job.blocks)
    add_phase(base, scatter_worker, sheets * job.blocks, ceil_div(sheets * job.blocks, 8 * base.team))
