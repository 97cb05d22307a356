# The step of a product of bytes by Arm's smmla, which takes two words of two rows at once.
#
# A panel then lies as [pair of words][column][word]. The sums of two rows are mixed until `untile`.

from fastnorm._native.common.product cimport BLOCK_ROWS
from fastnorm._native.simd.tiles cimport vdot_tile, vget_tile, vtile_row
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload


cdef inline void add_tiles(int rows, int vectors, vec* sums, const real** left, idx at,
                           const real* right) noexcept nogil:
    cdef vec tiles[BLOCK_ROWS]
    cdef vec first, second
    cdef int i, j
    for i in range(rows // 2):
        tiles[i] = vget_tile(left[2 * i] + at, left[2 * i + 1] + at)
    for j in range(vectors):
        first, second = vload(right + 2 * j * LANES), vload(right + (2 * j + 1) * LANES)
        for i in range(rows // 2):
            vdot_tile(&sums[2 * i * vectors + j], &sums[(2 * i + 1) * vectors + j], tiles[i], first, second)


cdef inline void untile(int rows, int vectors, vec* sums, const vec* tiled) noexcept nogil:
    """`tiled` may be `sums`."""
    cdef vec a, b
    cdef int i, j
    for i in range(rows // 2):
        for j in range(vectors):
            a, b = tiled[2 * i * vectors + j], tiled[(2 * i + 1) * vectors + j]
            sums[2 * i * vectors + j] = vtile_row(a, b, False)
            sums[(2 * i + 1) * vectors + j] = vtile_row(a, b, True)
