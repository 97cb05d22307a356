# The tasks of a forward pass over runs: whole groups or, where those are too few, their items.
#
# Then there are three phases: sum each item, finalize each group, write each item. The bits are the same.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.sharing cimport shares_evenly
from fastnorm._native.norms.moments cimport (
    EPILOGUE_PIECE, Moments, Sums, finalize, given_moments, report, run_epilogue)
from fastnorm._native.norms.runs cimport (
    ITEM, PREFETCH_DISTANCE, RunGroup, Runs, measure_items, pairwise_sum, start_group, start_moments)
from fastnorm._native.norms.runs_write cimport (
    add_items, forward_groups, runs_epilogue_by_item, write_items, write_with_epilogue)
from fastnorm._native.norms.short_rows cimport forward_short_rows, has_short_rows
from fastnorm._native.runtime.job cimport GRAIN, Job, add_phase, outlined
from fastnorm._native.simd.vector cimport LANES, idx, stream_fence


cdef inline outlined groups_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef bint runs_epilogue = job.norm.epilogue != NULL and not runs_epilogue_by_item(job)
    cdef idx size = job.pieces * job.length, step = stop - start, first, end
    if runs_epilogue:
        step = round_up(EPILOGUE_PIECE // size, LANES if has_short_rows(job) else 1)
    for first from start <= first < stop by step:
        end = min(first + step, stop)
        if has_short_rows(job):
            forward_short_rows(job, first, end, thread)
        else:
            forward_groups(job, first, end, thread)
        if runs_epilogue:
            run_epilogue(&job.norm, first * size, (end - first) * size)
    if job.norm.stream:
        stream_fence()


cdef inline Moments* shared_group(RunGroup* group, const Runs* job, idx index) noexcept nogil:
    """Returns where the group's moments are kept between phases."""
    cdef Moments* moments = <Moments*>job.space.shared
    start_group(group, job, index, 0)
    group.item_sums = <Sums*>(moments + job.groups) + index * job.items
    return moments + index


cdef inline outlined add_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef RunGroup group
    cdef idx task
    for task in range(start, stop):
        start_group(&group, job, task // job.items, 0)
        add_items(&group, task % job.items, task % job.items + 1)


cdef inline outlined sum_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef RunGroup group
    cdef Moments* kept
    cdef idx index, first
    for index in range(start // job.items, ceil_div(stop, job.items)):
        kept, first = shared_group(&group, job, index), index * job.items
        start_moments(&group)
        if start <= first:
            kept[0] = group.moments
        measure_items(&group, max(start - first, 0), min(stop - first, job.items), 0)


cdef inline outlined finalize_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef RunGroup group
    cdef Moments* kept
    cdef idx index
    for index in range(start, stop):
        kept = shared_group(&group, job, index)
        while not finalize(kept, pairwise_sum(group.item_sums, job.items), job.pieces * job.length,
                           &job.norm):
            group.moments = kept[0]
            measure_items(&group, 0, job.items, 0)
        report(kept, &job.norm, index)


cdef inline outlined write_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Runs* job = <Runs*>context
    cdef RunGroup group
    cdef Moments* kept
    cdef idx index, first, end
    for index in range(start // job.items, ceil_div(stop, job.items)):
        kept = shared_group(&group, job, index)
        first, end = max(start - index * job.items, 0), min(stop - index * job.items, job.items)
        group.moments = given_moments(&job.norm, group.channel) if job.norm.given else kept[0]
        if job.norm.epilogue:
            write_with_epilogue(&group, first, end)
        else:
            write_items(&group, first, end)
    if job.norm.stream:
        stream_fence()


cdef inline void bind_forward_runs(Job* job) noexcept nogil:
    cdef Runs* runs = <Runs*>job.arguments
    cdef idx size = runs.pieces * runs.length, items = runs.groups * runs.items, grain
    if size <= ITEM or shares_evenly(runs.groups, job.team):
        job.thread_bytes = runs.items * sizeof(Sums) if runs.items > 1 else 0
        add_phase(job, groups_worker, runs.groups, GRAIN // size if job.team > 1 else 1)
        return
    runs.ahead = PREFETCH_DISTANCE
    job.shared_bytes = runs.groups * sizeof(Moments) + items * sizeof(Sums)
    grain = GRAIN // min(runs.length, ITEM)
    if runs.norm.residual:
        add_phase(job, add_worker, items, grain)
    if not runs.norm.given:
        # Each call samples its group's pivot again, so it takes a good part of a thread's share.
        add_phase(job, sum_worker, items, max(grain, items // (4 * job.team)))
        add_phase(job, finalize_worker, runs.groups, 1)
    add_phase(job, write_worker, items, grain)
