# Whether a half type holds every one of some floats, bit for bit.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.simd.bits cimport vany, vint, vint_is_equal, vor, vxor
from fastnorm._native.simd.halves cimport vget_halves, vput_halves
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload_some, vzero
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, add_phase, outlined, set_work
from fastnorm.executor.signatures.products cimport NarrowCall, read_narrow_call

cdef struct Narrowing:
    Scratch space
    const real* source
    char* halves  # may be null
    char* changes
    idx count
    bint is_bfloat


cdef inline bint changes_bits(bint is_bfloat, const real* source, char* halves, idx count) noexcept nogil:
    cdef vec differences = vzero(), value
    cdef idx at
    for at from 0 <= at < count by LANES:
        value = vload_some(source + at, count - at)
        vput_halves(halves + 2 * at, value, count - at, is_bfloat)
        differences = vor(differences, vxor(value, vget_halves(halves + 2 * at, 1, count - at, is_bfloat)))
    return vany(vxor(vint_is_equal(differences, vzero()), vint(-1)))


cdef inline outlined narrowing_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Narrowing* job = <Narrowing*>context
    cdef char unwanted[2 * GRAIN]
    cdef char* halves
    cdef idx first, count
    for first from start * GRAIN <= first < stop * GRAIN by GRAIN:
        count = min(<idx>GRAIN, job.count - first)
        halves = job.halves + 2 * first if job.halves else &unwanted[0]
        if (changes_bits(True, job.source + first, halves, count) if job.is_bfloat
                else changes_bits(False, job.source + first, halves, count)):
            job.changes[0] = True
            return


cdef inline outlined bind_narrow(const Call* call, Job* job) noexcept nogil:
    cdef NarrowCall given = read_narrow_call(call)
    cdef Narrowing* narrowing = <Narrowing*>job.arguments
    narrowing.source, narrowing.count = <const real*>given.source.data, given.source.shape[0]
    narrowing.halves, narrowing.changes = given.halves.data, given.changes.data
    narrowing.is_bfloat = given.is_bfloat
    set_work(job, call, narrowing.count if given.shares_out else 0)
    add_phase(job, narrowing_worker, ceil_div(narrowing.count, GRAIN), 1)
