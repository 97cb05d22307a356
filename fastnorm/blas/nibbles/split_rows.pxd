# The sums of a group of by_integers.pxd where bytes multiply quickly and int16 does not, as on Arm.
#
# Eight terms of a row make a tile, with their high bytes above their low ones. The sums are as exact as those
# of int16, at half the rate of plain bytes. `halves` holds two vectors of such sums for each of the result's.

from fastnorm._native.common.product cimport BLOCK_ROWS
from fastnorm._native.simd.bits cimport vint, vint_add, vint_multiply, vint_subtract
from fastnorm._native.simd.integer cimport vbyte_nibbles
from fastnorm._native.simd.tiles cimport vcleared, vdot_tile, vsubtract_bytes, vtile_columns, vtile_row
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vstore
from fastnorm.blas.nibbles.weights cimport STRIP, STRIP_VECTORS

cdef enum:
    GROUP_TILES = 4
    # In a panel, a group has its codes and then what they are still too high by.
    TILE_WORDS = 2 * STRIP
    OFFSETS_AT = GROUP_TILES * TILE_WORDS


cdef inline vec middle_of(int bits) noexcept nogil:
    """Return what must come off the codes to make them signed bytes."""
    return vint(128 if bits == 8 else 0)


cdef inline void read_columns(int bits, const real* words, int tile, vec less, vec* columns) noexcept nogil:
    """Read two vectors of codes for a tile, and take the integers in `less` off them."""
    cdef vec codes[2]
    cdef int i
    for i in range(2):
        codes[i] = (vbyte_nibbles(vload(words + tile * STRIP), i) if bits == 4
                    else vload(words + (2 * tile + i) * STRIP))
        codes[i] = vsubtract_bytes(codes[i], vint_multiply(less, vint(0x01010101)))
    for i in range(2):
        columns[i] = vtile_columns(codes[0], codes[1], i)


cdef inline void add_tile(int rows, vec* halves, const real* left, idx row_step,
                          const vec* columns) noexcept nogil:
    cdef vec tile
    cdef int i, j
    for i in range(rows):
        tile = vload(left + i * row_step)
        for j in range(STRIP_VECTORS):
            vdot_tile(halves + 2 * j, halves + 2 * j + 1, tile, columns[2 * j], columns[2 * j + 1])
        halves += 2 * STRIP_VECTORS


cdef inline void add_group(int bits, int rows, vec* sums, const real* left, idx row_step,
                           const real* right) noexcept nogil:
    """Add a group of one strip, from its codes less their middle or, if `bits` is 0, from a panel."""
    cdef vec halves[2 * BLOCK_ROWS * STRIP_VECTORS]
    cdef vec columns[2 * STRIP_VECTORS]
    cdef vec high, low
    cdef int tile, i, j
    for i in range(rows * STRIP_VECTORS):
        halves[2 * i], halves[2 * i + 1] = vcleared(), vcleared()
    for tile in range(GROUP_TILES):
        for j in range(STRIP_VECTORS):
            if bits:
                read_columns(bits, right + j * LANES, tile, middle_of(bits), &columns[2 * j])
            for i in range(0 if bits else 2):
                columns[2 * j + i] = vload(right + tile * TILE_WORDS + (2 * j + i) * LANES)
        add_tile(rows, halves, left + tile * LANES, row_step, columns)
    for i in range(rows * STRIP_VECTORS):
        high = vtile_row(halves[2 * i], halves[2 * i + 1], False)
        low = vtile_row(halves[2 * i], halves[2 * i + 1], True)
        sums[i] = vint_add(sums[i], vint_add(vint_multiply(high, vint(256)), low))


cdef inline void write_columns(int bits, real* panel, const real* words, vec zeros,
                               idx column) noexcept nogil:
    """Write a group of one vector of columns. Only codes of 4 bits fit in bytes without their zero points."""
    cdef vec columns[2]
    cdef int tile, i
    for tile in range(GROUP_TILES):
        read_columns(bits, words + column, tile, zeros if bits == 4 else middle_of(bits), columns)
        for i in range(2):
            vstore(panel + tile * TILE_WORDS + 2 * column + i * LANES, columns[i])
    if bits == 8:
        vstore(panel + OFFSETS_AT + column, vint_subtract(zeros, middle_of(bits)))
