# Cutting a matrix product into tasks that share out evenly. No sum depends on the cut.

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.simd.vector cimport idx
from fastnorm._native.runtime.job cimport outlined

cdef enum:
    # Threads that can remember which block of rows they hold.
    REMEMBERING = 256
    # With fewer rows, a thread would wait for the right factor.
    FEWEST_OWN_ROWS = 24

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


cdef inline (idx, idx) block_and_split(idx task, idx blocks, idx splits, bint by_rows) noexcept nogil:
    """A thread's tasks are consecutive. So it keeps to the same rows, or else to the same columns."""
    return (task // splits, task % splits) if by_rows else (task % blocks, task // blocks)


cdef inline void forget_blocks(idx* held, int team) noexcept nogil:
    cdef int thread
    for thread in range(min(team, REMEMBERING)):
        held[thread] = -1


cdef inline bint holds_block(idx* held, int thread, idx block) noexcept nogil:
    """Say whether the thread's last task had this block too, and note that the present one has."""
    if thread >= REMEMBERING:
        return False
    if held[thread] == block:
        return True
    held[thread] = block
    return False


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


cdef inline idx even_block(const Extent* extent, idx longest, int team) noexcept nogil:
    """Return a length of blocks that gives no thread an eighth more than its share, or 0."""
    cdef idx fewest = ceil_div(extent.products * ceil_div(extent.length, longest), team), rounds, block
    for rounds in range(fewest, fewest + 3):
        block = ceil_div(extent.length, rounds * team // extent.products)
        block = min(round_up(block, extent.multiple), longest)
        if (8 * team * block * ceil_div(extent.products * ceil_div(extent.length, block), team)
                <= 9 * extent.products * extent.length):
            return block
    return 0


cdef inline bint cut_for_team(Cut* cut, const Extent* extent, int team, double row_bytes,
                              double column_bytes) noexcept nogil:
    """Refine a cut, and return whether each thread gets rows of its own. `row_bytes` go in and out.

    Such rows stay in one core's cache from layer to layer, but every core reads all of the right factor.
    Sharing what is only read is much cheaper: between two chiplets, a core overwrites what another has read
    at 8 GB/s.
    """
    cdef double rows = <double>extent.products * extent.length * extent.rows_each
    cdef idx block = 0
    if team > 1 and rows >= team * FEWEST_OWN_ROWS and 2 * rows * row_bytes >= extent.columns * column_bytes:
        block = even_block(extent, cut.block, team)
    if block:
        cut.block = block
    else:
        refine_cut(cut, extent, team)
    return block != 0


cdef inline bint cut_finely(Cut* cut, const Extent* extent, int team, double row_bytes, double column_bytes,
                            idx narrowest) noexcept nogil:
    """Do as `cut_for_team`, and split the columns further. That evens out threads of different speeds."""
    cdef bint by_rows = cut_for_team(cut, extent, team, row_bytes, column_bytes)
    cut.splits *= max(1, min(ceil_div(4 * team, ceil_div(extent.length, cut.block) * cut.splits),
                             extent.columns // (cut.splits * narrowest)))
    return by_rows or cut.splits == 1


cdef inline (idx, idx) split_range(idx columns, idx multiple, idx split, idx splits) noexcept nogil:
    if splits == 1:
        return 0, columns
    cdef idx groups = ceil_div(columns, multiple)
    return groups * split // splits * multiple, min(groups * (split + 1) // splits * multiple, columns)
