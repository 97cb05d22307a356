# The sum of a program's results, which are never stored.
#
# The result is given a format whose elements have no size, and whose writer adds to the one address that it
# therefore gets. Tasks follow the shape and steps alone, so the bits do not depend on the threads.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.elementwise.instructions cimport Code
from fastnorm._native.elementwise.machine cimport run_tiles
from fastnorm._native.elementwise.tiles cimport Format, format_of_view
from fastnorm._native.elementwise.tiling cimport Tiling, choose_tiles, coalesce_axes
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, set_work)
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vload_some, vsum, vzero
from fastnorm.executor.signatures.elementwise cimport ProgramSumCall, read_program_sum_call

cdef struct ProgramSumJob:
    Scratch space  # the shared scratch has a float64 for each task
    const Code* code
    ProgramSumCall call
    idx tasks, tiles_per_task
    Tiling tiling


cdef inline outlined accumulate(void* total, const void* values, idx _step, idx count) noexcept nogil:
    cdef const real* x = <const real*>values
    cdef vec sums[4]
    cdef idx at, k, whole = count // (4 * LANES) * (4 * LANES)
    for k in range(4):
        sums[k] = vzero()
    for at from 0 <= at < whole by 4 * LANES:
        for k in range(4):
            sums[k] = sums[k] + vload(x + at + k * LANES)
    for at from whole <= at < count by LANES:
        sums[0] = sums[0] + vload_some(x + at, count - at)
    (<double*>total)[0] += vsum((sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef inline outlined partial_sum_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const ProgramSumJob* job = <ProgramSumJob*>arguments
    cdef Tiling tiling = job.tiling
    cdef double partial
    cdef idx task
    tiling.data[0] = <char*>&partial
    for task in range(start, stop):
        partial = 0
        run_tiles(job.code, &tiling, task * job.tiles_per_task,
                  min((task + 1) * job.tiles_per_task, tiling.tiles), False)
        (<double*>job.space.shared)[task] = partial


cdef inline outlined total_worker(void* arguments, idx _start, idx _stop, int _thread) noexcept nogil:
    cdef const ProgramSumJob* job = <ProgramSumJob*>arguments
    cdef double total = 0
    cdef idx task
    for task in range(job.tasks):
        total += (<const double*>job.space.shared)[task]
    cdef real quotient = total / job.call.divisor
    format_of_view(job.call.out, False).write(job.call.out.data, &quotient, 1, 1)


cdef inline outlined bind_program_sum(const Call* call, Job* base) noexcept nogil:
    cdef ProgramSumJob* job = <ProgramSumJob*>base.arguments
    cdef const View* views = call.program_views
    job.code, job.call = <const Code*>call.program, read_program_sum_call(call)
    coalesce_axes(&job.tiling, views, call.program.views, <const idx*>views.shape, False)
    job.tiling.formats[0] = Format(NULL, accumulate, 0, False)
    # Even where the first view is broadcast, each result needs a lane of its own.
    job.tiling.steps[0][0] = 1
    choose_tiles(&job.tiling)
    job.tiles_per_task = max(GRAIN // (job.tiling.rows * job.tiling.columns), 1)
    job.tasks = ceil_div(job.tiling.tiles, job.tiles_per_task)
    base.team = <int>min(set_work(base, call, elements_of(views) * max(call.program.cost, 1.0)), job.tasks)
    base.shared_bytes = job.tasks * sizeof(double)
    add_phase(base, partial_sum_worker, job.tasks, 1)
    add_phase(base, total_worker, 1, 1)
