# How jobs that make a pass or two over their arrays are shared out.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.simd.vector cimport idx
from fastnorm._native.runtime.job cimport WORK_PER_THREAD, Call, Job, set_work


cdef inline int set_light_work(Job* job, const Call* call, double work) noexcept nogil:
    """As set_work. But once the team is awake, a thread that has nothing to set up repays a smaller share."""
    if set_work(job, call, work) > 1:
        job.team = <int>min(<double>call.threads, 4 * work / <double>WORK_PER_THREAD)
    return job.team


cdef inline bint shares_evenly(idx tasks, int team) noexcept nogil:
    return team == 1 or 8 * tasks >= 7 * round_up(tasks, team)


cdef inline idx cuts_for(idx tasks, int team) noexcept nogil:
    """Into how many pieces to cut each task, so that every thread has several."""
    return 1 if team == 1 else ceil_div(6 * team, tasks)
