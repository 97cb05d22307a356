# Copies the source of a task into a tile in scratch, where the passes could not read it well as it lies.
#
# A transposed image, such as a photograph after a quarter turn, is put upright tile by tile. And where
# the windows along a row lie far apart, the tile holds just those, side by side. Neither changes a bit.

from libc.stdint cimport int32_t
from libc.string cimport memcpy

from fastnorm._native.resize.filter_taps cimport Taps
from fastnorm._native.resize.gathering cimport gather_pixels
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.pixels cimport vinterleave_rows, vorder_bytes, vorder_words
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, IS_DOUBLE, LANES, idx, prefetch_far, real, vec, vload, vstore, vtranspose)

cdef enum StagingMode:
    UNSTAGED, TRANSPOSED, COMPACTED

cdef struct Staging:
    StagingMode mode
    idx pixel_size  # in bytes, as are the steps
    idx row_step, pixel_step  # of the source
    idx pitch, rows  # of the tile
    idx taps  # of a compacted window
    idx pieces  # a window is copied whole, or else pixel by pixel

# The permutations that put each pixel of three bytes in a lane of its own, and those that undo that.
cdef struct TripleOrders:
    int32_t spreading[2][16]  # for pixels that start a vector, and for those that end one
    int32_t closing[16]
    char widening[64]
    char packing[64]


cdef inline void fill_orders(TripleOrders* orders) noexcept nogil:
    cdef int i
    for i in range(LANES):
        orders.spreading[0][i] = i // 4 * 3 + i % 4
        orders.spreading[1][i] = (orders.spreading[0][i] + LANES // 4) % LANES
        orders.closing[i] = (i // 3 * 4 + i % 3) % LANES
    for i in range(4 * LANES):
        orders.widening[i], orders.packing[i] = i % 16 // 4 * 3 + i % 4, (i % 16 // 3 * 4 + i % 16 % 3) % 16


cdef inline void transpose_block(char* to, idx pitch, const char* source, idx step,
                                 const TripleOrders* orders, bint ends_run, int size) noexcept nogil:
    """Writes a vector to each of LANES rows. With a size of 3, its last quarter is overwritten later."""
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        if size == 3:
            square[i] = vorder_words(vload(<const real*>(source + i * step - ends_run * LANES)),
                                     vload(<const real*>orders.spreading[ends_run]))
            square[i] = vorder_bytes(square[i], vload(<const real*>orders.widening))
        elif size == 4:
            square[i] = vload(<const real*>(source + i * step))
        else:
            square[i] = vinterleave_rows(source + i * (4 // size) * step, step, size)
    vtranspose(square)
    for i in range(LANES):
        if size == 3:
            square[i] = vorder_bytes(square[i], vload(<const real*>orders.packing))
            square[i] = vorder_words(square[i], vload(<const real*>orders.closing))
        vstore(<real*>(to + i * pitch), square[i])


cdef inline void prefetch_runs(const char* source, idx step, idx runs, idx size) noexcept nogil:
    cdef idx run, at
    for run in range(runs):
        for at from 0 <= at < size + CACHE_LINE - 1 by CACHE_LINE:
            prefetch_far(source + run * step + at)


cdef inline void transpose_blocks(char* to, idx pitch, const char* source, idx step, idx rows, idx pixels,
                                  int size) noexcept nogil:
    """The last block along each axis overlaps the one before."""
    cdef TripleOrders orders
    cdef idx width = LANES * (4 // size), left, top, x, y
    if size == 3:
        fill_orders(&orders)
    for left from 0 <= left < pixels by width:
        x = min(left, pixels - width)
        for top from 0 <= top < rows by LANES:
            y = min(top, rows - LANES)
            if top * size % CACHE_LINE < LANES * size:
                prefetch_runs(source + (x + width) * step + top * size, step, width, 1)
            transpose_block(to + y * pitch + x * size, pitch, source + x * step + y * size, step, &orders,
                            3 * (rows - y) < 4 * LANES, size)


cdef inline outlined transpose_tile(const Staging* staging, char* to, const char* source, idx rows,
                                    idx pixels, idx* offsets) noexcept nogil:
    """`offsets` is scratch, with room for each row."""
    cdef idx pitch = staging.pitch, step = staging.pixel_step, size = staging.pixel_size, i
    if staging.row_step < 0:
        to, source, pitch = to + (rows - 1) * pitch, source - (rows - 1) * size, -pitch
    if IS_DOUBLE or size > 4 or rows < 2 * LANES or pixels < LANES * (4 // size):
        for i in range(rows):
            offsets[i] = i * size
        for i in range(pixels):
            prefetch_runs(source + (i + 2) * step, step, 1, rows * size)
            gather_pixels(to + i * size, pitch, source + i * step, offsets, rows, size)
    elif size == 1:
        transpose_blocks(to, pitch, source, step, rows, pixels, 1)
    elif size == 2:
        transpose_blocks(to, pitch, source, step, rows, pixels, 2)
    elif size == 3:
        transpose_blocks(to, pitch, source, step, rows, pixels, 3)
    else:
        transpose_blocks(to, pitch, source, step, rows, pixels, 4)


cdef inline void compact_columns(const Staging* staging, Taps* columns, idx* offsets, idx length, idx start,
                                 idx stop) noexcept nogil:
    """Moves the windows to their places in a compacted row, and lists where their pieces come from."""
    cdef idx x, first, piece
    for x in range(start, stop):
        first = min(columns[x].first, length - staging.taps)
        columns[x].first += x * staging.taps - first
        for piece in range(staging.pieces):
            offsets[x * staging.pieces + piece] = (first + piece) * staging.pixel_step


cdef inline outlined compact_tile(const Staging* staging, char* to, const char* source, const idx* offsets,
                                  idx pixels, const Taps* windows, idx rows, Taps* moved) noexcept nogil:
    """Only rows that some window has are copied. `moved` receives the windows' places in the tile."""
    cdef idx size = staging.taps // staging.pieces * staging.pixel_size, row = 0, slot = 0, y
    # A power of two is one move. What lies after a window is readable, except maybe after the last.
    cdef idx padded = size // 3 * 4 if staging.pieces == 1 and size in (6, 12, 24) else size
    cdef idx last = pixels * staging.pieces - 1
    cdef const char* line
    for y in range(rows):
        row = max(row, windows[y].first)
        moved[y] = Taps(slot - (row - windows[y].first), windows[y].count, windows[y].weights)
        while row < windows[y].first + windows[y].count:
            line = source + row * staging.row_step
            gather_pixels(to, size, line, offsets, last, padded)
            memcpy(to + last * size, line + offsets[last], size)
            to, row, slot = to + staging.pitch, row + 1, slot + 1
