# Where Winograd's tiles lie. They are numbered along each row of tiles, then by row, phase and image.

from fastnorm._native.simd.vector cimport idx

# Tiles side by side in one row of an image, from the output (y, x) on.
cdef struct TileRun:
    idx n, y, x, tiles
    idx first  # within the block


cdef inline TileRun run_at(idx tile, idx dilation, idx tiles_down, idx row, idx column, idx tiles,
                           idx first) noexcept nogil:
    cdef idx phase = row // tiles_down, d = dilation
    return TileRun(phase // d // d, phase // d % d + row % tiles_down * tile * d,
                   phase % d + column * tile * d, tiles, first)


cdef inline idx count_alike(const char* flags, idx most) noexcept nogil:
    """Counts the leading flags that are set if the first is, or clear if it is not."""
    cdef idx count = 1
    while count < most and (flags[count] != 0) == (flags[0] != 0):
        count += 1
    return count
