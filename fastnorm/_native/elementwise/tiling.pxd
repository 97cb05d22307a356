# Cutting arrays of one shape into tiles, whose columns run along the memory of the first.

from libc.stdlib cimport llabs

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.elementwise.instructions cimport CHUNK, MOST_ARRAYS
from fastnorm._native.elementwise.tiles cimport SLACK, Format, format_of_view
from fastnorm._native.simd.vector cimport LANES, LINE_ELEMS, idx, real
from fastnorm._native.runtime.job cimport GRAIN, MOST_AXES, View, outlined

cdef enum:
    POOL_BYTES = 36864  # for the buffers of one tile, on the stack
    BUFFER_BYTES = 8192

# Axes go from the innermost out, and there are at least two.
cdef struct Tiling:
    int arrays, rank
    idx shape[MOST_AXES]
    idx steps[MOST_AXES][MOST_ARRAYS]
    char* data[MOST_ARRAYS]
    Format formats[MOST_ARRAYS]
    int row_axis
    bint rows_first  # the next tile is below, not beside
    idx capacity  # of a buffer
    idx rows, columns  # of a whole tile
    idx down, across, tiles

cdef struct Tile:
    idx rows, columns
    char* data[MOST_ARRAYS]


cdef inline idx step_along(const View* view, int axis, int rank) noexcept nogil:
    """When it is broadcast to `rank` axes."""
    axis -= rank - view.rank
    return view.steps[axis] if axis >= 0 and view.shape[axis] != 1 else 0


cdef inline outlined coalesce_axes(Tiling* tiling, const View* views, int arrays, const idx* shape,
                                   bint integers) noexcept nogil:
    """Sort the axes and merge those that can be."""
    cdef int order[MOST_AXES]
    cdef int axis, at, array, count = 0, rank = 0
    cdef bint joins
    for axis in range(views.rank):
        if shape[axis] != 1:
            at = count
            while at and llabs(views.steps[order[at - 1]]) >= llabs(views.steps[axis]):
                order[at] = order[at - 1]
                at -= 1
            order[at], count = axis, count + 1
    for at in range(count):
        axis, joins = order[at], rank > 0
        for array in range(arrays):
            tiling.steps[rank][array] = step_along(views + array, axis, views.rank)
            joins = joins and (tiling.steps[rank][array]
                               == tiling.steps[rank - 1][array] * tiling.shape[rank - 1])
        if joins:
            tiling.shape[rank - 1] *= shape[axis]
        else:
            tiling.shape[rank], rank = shape[axis], rank + 1
    for axis in range(rank, 2):
        tiling.shape[axis] = 1
        for array in range(arrays):
            tiling.steps[axis][array] = axis == 0
    for array in range(arrays):
        tiling.data[array], tiling.formats[array] = views[array].data, format_of_view(views + array, integers)
    tiling.arrays, tiling.rank = arrays, max(rank, 2)
    tiling.capacity = BUFFER_BYTES if arrays < 4 else POOL_BYTES // (arrays + 1) - SLACK * sizeof(real)
    tiling.capacity = tiling.capacity // sizeof(real) // CHUNK * CHUNK


cdef inline idx rounded_down(idx count, idx multiple) noexcept nogil:
    return count // multiple * multiple if count >= multiple else count


cdef inline int crossing_axis(const Tiling* tiling) noexcept nogil:
    """The innermost axis of an array that lies in another order; otherwise 0."""
    cdef int array, axis
    for array in range(1, tiling.arrays):
        if llabs(tiling.steps[0][array]) > 1:
            for axis in range(1, tiling.rank):
                if tiling.steps[axis][array] == 1 and tiling.shape[axis] > 1:
                    return axis
    return 0


cdef inline outlined choose_tiles(Tiling* tiling) noexcept nogil:
    cdef idx length = tiling.shape[0], room = tiling.capacity, rows, columns = length
    cdef int array, axis, crossing = crossing_axis(tiling), row_axis = max(crossing, 1)
    cdef bint unbuffered = True, broadcasts = False
    if length * tiling.shape[row_axis] < CHUNK:
        for axis in range(1, tiling.rank):
            if tiling.shape[axis] > 2 * tiling.shape[row_axis]:
                row_axis = axis
    rows = tiling.shape[row_axis]
    for array in range(tiling.arrays):
        broadcasts |= tiling.steps[0][array] == 0
        unbuffered &= tiling.steps[0][array] == 0 or (tiling.steps[0][array] == 1
                                                      and tiling.formats[array].native)
    if rows * length <= room:
        pass
    elif row_axis == crossing:
        rows = min(rows, max(rounded_down(room // length, LINE_ELEMS), 2 * LINE_ELEMS))
        columns = min(length, rounded_down(rounded_down(room // rows, LANES), CHUNK))
    elif unbuffered and not broadcasts and length % CHUNK == 0 and length < GRAIN:
        rows = min(rows, GRAIN // length)
    elif 2 * length > room:
        rows, columns = 1, min(length, <idx>GRAIN if unbuffered else room)
    else:
        rows = rounded_down(rounded_down(room // length, LANES), CHUNK)
    tiling.row_axis, tiling.rows, tiling.columns = row_axis, rows, columns
    tiling.rows_first = row_axis == crossing and tiling.shape[row_axis] < length
    tiling.down = 1 if rows == tiling.shape[row_axis] else ceil_div(tiling.shape[row_axis], rows)
    tiling.across = 1 if columns == length else ceil_div(length, columns)
    tiling.tiles = tiling.down * tiling.across
    for axis in range(1, tiling.rank):
        if axis != row_axis:
            tiling.tiles *= tiling.shape[axis]


cdef inline idx next_digit(idx* number, idx base) noexcept nogil:
    cdef idx digit = number[0]
    if base == 1:
        return 0
    number[0] = 0 if digit < base else digit // base
    return digit - number[0] * base


cdef inline void locate(const Tiling* tiling, idx number, Tile* tile) noexcept nogil:
    cdef idx row = next_digit(&number, tiling.down) if tiling.rows_first else 0
    cdef idx column = next_digit(&number, tiling.across) * tiling.columns, position
    cdef int array, axis
    row = (row if tiling.rows_first else next_digit(&number, tiling.down)) * tiling.rows
    tile.rows = min(tiling.rows, tiling.shape[tiling.row_axis] - row)
    tile.columns = min(tiling.columns, tiling.shape[0] - column)
    for array in range(tiling.arrays):
        position = column * tiling.steps[0][array] + row * tiling.steps[tiling.row_axis][array]
        tile.data[array] = tiling.data[array] + position * tiling.formats[array].itemsize
    for axis in range(1, tiling.rank):
        if number and axis != tiling.row_axis:
            position = next_digit(&number, tiling.shape[axis])
            for array in range(tiling.arrays):
                tile.data[array] += position * tiling.steps[axis][array] * tiling.formats[array].itemsize
