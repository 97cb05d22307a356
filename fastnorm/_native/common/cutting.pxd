# Cutting a matrix product into tasks that share out evenly. No sum depends on the cut.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.simd.vector cimport idx
from fastnorm._native.runtime.job cimport outlined

# A task takes a block of rows and one of `splits` ranges of columns.
cdef struct Cut:
    idx block, splits

cdef struct Extent:
    idx products  # of this shape
    idx length, multiple  # of the axis that blocks divide, and what a block's length is a multiple of
    idx rows_each  # for each unit of that length
    idx columns
    # What each task does again: fetching the right factor, counted in rows, and the left, in columns.
    double right_cost, left_cost


cdef inline outlined refine_cut(Cut* cut, const Extent* extent, int team) noexcept nogil:
    """Given the coarsest cut that suits the cache, find the one that the team finishes soonest."""
    cdef idx panels = ceil_div(extent.columns, PANEL), longest = cut.block, splits = cut.splits
    cdef idx fewest = ceil_div(extent.length, longest), last = splits + team, share, rounds, block
    cdef double cost, lowest = -1
    if team == 1 or extent.products * fewest * splits >= 16 * team:
        return
    while splits < last:
        share, rounds = ceil_div(panels, splits), ceil_div(extent.products * fewest * splits, team)
        # As many blocks as fill those rounds.
        block = ceil_div(extent.length, rounds * team // (extent.products * splits))
        block = min(round_up(block, extent.multiple), longest)
        cost = rounds * (block * extent.rows_each + extent.right_cost) * (share * PANEL + extent.left_cost)
        if lowest < 0 or cost < lowest:
            cut.block, cut.splits, lowest = block, splits, cost
        if share == 1:
            return
        splits = ceil_div(panels, share - 1)


cdef inline (idx, idx) split_range(idx columns, idx multiple, idx split, idx splits) noexcept nogil:
    if splits == 1:
        return 0, columns
    cdef idx groups = ceil_div(columns, multiple)
    return groups * split // splits * multiple, min(groups * (split + 1) // splits * multiple, columns)
