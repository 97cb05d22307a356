# Winograd's paired inner product (1968), for processors with adders beside their multipliers:
#
#     a1 b1 + a2 b2 = (a1 + b2) (a2 + b1) - a1 a2 - b1 b2
#
# The last two terms are summed once for each row and each column. Pairing two thirds of the terms keeps
# both kinds of unit busy. Rows and columns are first scaled by powers of two to a length near 1, so that
# neither drowns the other. The right factor keeps the layout of pack.pxd.

from libc.math cimport INFINITY, NAN, frexp, ldexp

from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.product cimport BLOCK_VECTORS, PANEL
from fastnorm._native.simd.bits cimport vany, vis_unequal
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch_far, real, vec, vfma, vload, vload_some, vnarrow, vsplat, vstore, vsum, vwiden,
    vzero, wide)
from fastnorm._native.system.job cimport outlined

cdef extern from * nogil:
    """
    /* Or else the compiler keeps an offset for each vector, and runs out of registers. */
    FN_INLINE const real *opaque(const real *p) { __asm__("" : "+r"(p)); return p; }
    """
    const real* opaque(const real*)

cdef enum:
    PAIRED_ROWS = 5
    # A slab's row is copied in three parts, this far apart: the pairs' two halves, and the plain terms.
    PART = 96
    ROW_PITCH = 3 * PART

# A packed right factor, from some column on.
cdef struct Scaled:
    const real* packed  # all of it
    const real* units  # what each column was divided by
    const real* excesses  # its sum of b1 b2
    idx padded, depth, slab
    idx first, columns

cdef struct RowScale:
    real scale, unit, excess
    bint is_odd  # it has an infinity, or its length is near an end of the number range


cdef inline real* panel_of(const Scaled* right, idx first, idx column) noexcept nogil:
    """From the slab that starts at the term `first`."""
    return <real*>right.packed + first * right.padded + column * min(right.slab, right.depth - first)


cdef inline outlined scale_columns(const Scaled* right, idx column) noexcept nogil:
    """One vector of them. A column that cannot be scaled gets NaN as its unit."""
    cdef idx panel = column // PANEL * PANEL, width = min(PANEL, right.padded - panel), first, depth, third, k
    cdef wide squares = vwiden(vzero()), excess = squares, term
    cdef real* units = <real*>right.units + column
    cdef real scales[LANES]
    cdef real* terms
    cdef double square
    cdef int i, exponent
    for first from 0 <= first < right.depth by right.slab:
        terms, depth = panel_of(right, first, panel) + column - panel, min(right.slab, right.depth - first)
        third = depth // 3
        for k in range(depth):
            term = vwiden(vload(terms + k * width))
            squares = squares + term * term
        for k in range(third):
            excess = excess + vwiden(vload(terms + k * width)) * vwiden(vload(terms + (third + k) * width))
    for i in range(LANES):
        square = (<double*>&squares)[i]
        frexp(square, &exponent)
        exponent = max(exponent >> 1, -120)
        scales[i] = ldexp(1, -exponent)
        units[i] = NAN if not square < 1e60 else ldexp(1, exponent) if square else 0
    term = vwiden(vload(scales))
    vstore(<real*>right.excesses + column, vnarrow(excess * term * term))
    for first from 0 <= first < right.depth by right.slab:
        terms = panel_of(right, first, panel) + column - panel
        for k in range(min(right.slab, right.depth - first)):
            vstore(terms + k * width, vload(terms + k * width) * vload(scales))


cdef inline bint is_zero(const real* row, idx depth) noexcept nogil:
    cdef idx k
    for k from 0 <= k < depth by LANES:
        if vany(vis_unequal(vload_some(row + k, depth - k), vzero())):
            return False
    return True


cdef inline RowScale measure_row(const real* row, idx depth) noexcept nogil:
    cdef vec squares[4]
    cdef vec term
    cdef idx whole = depth // (4 * LANES) * (4 * LANES), k
    cdef int i
    for i in range(4):
        squares[i] = vzero()
    for k from 0 <= k < whole by 4 * LANES:
        for i in range(4):
            term = vload(row + k + i * LANES)
            squares[i] = vfma(term, term, squares[i])
    for k from whole <= k < depth by LANES:
        term = vload_some(row + k, depth - k)
        squares[0] = vfma(term, term, squares[0])
    cdef float square = vsum((squares[0] + squares[1]) + (squares[2] + squares[3]))
    if not 1e-30 < square < INFINITY:
        # A zero unit gives zeros, and keeps a NaN.
        return RowScale(0, 0, 0, square == square and not is_zero(row, depth))
    # Half the exponent, by its field.
    cdef unsigned unit = ((((<unsigned*>&square)[0] >> 23) + 128) >> 1) << 23, scale = (254 << 23) - unit
    return RowScale((<float*>&scale)[0], (<float*>&unit)[0], 0, False)


cdef inline void copy_row(real* to, const real* row, idx depth, RowScale* found) noexcept nogil:
    cdef vec scale = vsplat(found.scale), excess = vzero(), one, other
    cdef idx third = depth // 3, k
    for k from 0 <= k < third by LANES:
        one, other = vload_some(row + k, third - k) * scale, vload_some(row + third + k, third - k) * scale
        excess = vfma(one, other, excess)
        vstore(to + k, one)
        vstore(to + PART + k, other)
    for k from 2 * third <= k < depth by LANES:
        vstore(to + 2 * PART + k - 2 * third, vload_some(row + k, depth - k) * scale)
    found.excess += vsum(excess)


cdef inline void add_plain(int rows, int vectors, vec* sums, const real* left,
                           const real* right) noexcept nogil:
    cdef vec factors[BLOCK_VECTORS]
    cdef vec value
    cdef int i, j
    for j in range(vectors):
        factors[j] = vload(right + j * LANES)
    for i in range(rows):
        value = vsplat(left[i * ROW_PITCH])
        for j in range(vectors):
            sums[i * vectors + j] = vfma(value, factors[j], sums[i * vectors + j])


cdef inline void microkernel(int rows, int vectors, const real* left, const real* right, idx depth,
                             real* result, idx pitch, bint accumulates, const char* ahead,
                             idx ahead_step) noexcept nogil:
    cdef vec sums[PAIRED_ROWS * BLOCK_VECTORS]
    cdef vec ones[BLOCK_VECTORS]
    cdef vec others[BLOCK_VECTORS]
    cdef idx third = depth // 3, _k
    cdef const real* second = opaque(right + third * vectors * LANES)
    cdef const real* plain = opaque(right + 2 * third * vectors * LANES)
    cdef vec one, other
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    for _k in range(third):
        for j in range(vectors):
            ones[j], others[j] = vload(right + j * LANES), vload(second + j * LANES)
        for i in range(rows):
            one, other = vsplat(left[i * ROW_PITCH]), vsplat(left[i * ROW_PITCH + PART])
            for j in range(vectors):
                sums[i * vectors + j] = vfma(one + others[j], other + ones[j], sums[i * vectors + j])
        prefetch_far(ahead)
        prefetch_far(ahead + (ahead_step >> 1))
        add_plain(rows, vectors, sums, left + 2 * PART, plain)
        left, ahead = left + 1, ahead + ahead_step
        right, second, plain = right + vectors * LANES, second + vectors * LANES, plain + vectors * LANES
    for _k in range(depth - 3 * third):
        add_plain(rows, vectors, sums, left + 2 * PART, plain)
        left, plain = left + 1, plain + vectors * LANES
    for i in range(rows):
        for j in range(vectors):
            if accumulates:
                sums[i * vectors + j] = sums[i * vectors + j] + vload(result + i * pitch + j * LANES)
            vstore(result + i * pitch + j * LANES, sums[i * vectors + j])


cdef inline void multiply_panel(int vectors, const real* left, idx rows, const real* right, idx depth,
                                real* result, idx pitch, bint accumulates, const char* ahead) noexcept nogil:
    """The blocks of rows share fetching the next panel."""
    cdef idx step = ceil_div(3 * PANEL * sizeof(real), ceil_div(rows, PAIRED_ROWS)), taken
    while rows > 0:
        taken = 5 if rows >= 20 or (rows > 4 and rows % 4) else 4
        if taken == 5:
            microkernel(5, vectors, left, right, depth, result, pitch, accumulates, ahead, step)
        else:
            microkernel(4, vectors, left, right, depth, result, pitch, accumulates, ahead, step)
        rows, left, result = rows - taken, left + taken * ROW_PITCH, result + taken * pitch
        ahead += depth // 3 * step


cdef inline outlined multiply_slab(const real* left, idx rows, const Scaled* right, idx first, real* sums,
                                   idx pitch) noexcept nogil:
    cdef idx depth = min(right.slab, right.depth - first), padded = round_up(right.columns, LANES), c
    cdef const real* panel
    cdef const char* ahead
    for c from 0 <= c < padded by PANEL:
        panel = panel_of(right, first, right.first + c)
        ahead = <const char*>(panel + PANEL * depth)
        if c + PANEL >= padded:
            ahead = <const char*>(panel_of(right, first + depth, right.first) if first + depth < right.depth
                                  else panel_of(right, 0, right.first + padded))
        if padded - c >= PANEL:
            multiply_panel(BLOCK_VECTORS, left, rows, panel, depth, sums + c, pitch, first, ahead)
        elif BLOCK_VECTORS > 2 and padded - c == 3 * LANES:
            multiply_panel(3, left, rows, panel, depth, sums + c, pitch, first, ahead)
        elif BLOCK_VECTORS > 2 and padded - c == 2 * LANES:
            multiply_panel(2, left, rows, panel, depth, sums + c, pitch, first, ahead)
        else:
            multiply_panel(1, left, rows, panel, depth, sums + c, pitch, first, ahead)


cdef inline outlined multiply_odd_row(const real* row, const Scaled* right, real* sums) noexcept nogil:
    """Plainly, with the columns as they were."""
    cdef idx c, panel, width, first, k
    cdef vec unit, total, part
    cdef const real* terms
    for c from right.first <= c < right.first + right.columns by LANES:
        panel, unit, total = c // PANEL * PANEL, vload(right.units + c), vzero()
        width = min(PANEL, right.padded - panel)
        for first from 0 <= first < right.depth by right.slab:
            terms, part = panel_of(right, first, panel) + c - panel, vzero()
            for k in range(min(right.slab, right.depth - first)):
                part = vfma(vsplat(row[first + k]), vload(terms + k * width) * unit, part)
            total = total + part
        vstore(sums + c - right.first, total)


cdef inline outlined unscale(real* sums, const Scaled* right, real unit, real excess,
                             bint is_paired) noexcept nogil:
    cdef const real* units = right.units + right.first
    cdef const real* excesses = right.excesses + right.first
    cdef idx c
    cdef vec value
    for c from 0 <= c < right.columns by LANES:
        value = vload(sums + c)
        if is_paired:
            value = value - (vload(excesses + c) + vsplat(excess))
        vstore(sums + c, value * vload(units + c) * vsplat(unit))


cdef inline idx paired_scratch(idx rows) noexcept nogil:
    """In reals."""
    return (rows + PAIRED_ROWS) * ROW_PITCH + round_up(rows * sizeof(RowScale) // sizeof(real), LANES)


cdef inline outlined multiply_paired(const real* left, idx rows, idx row_step, const Scaled* right,
                                     real* sums, idx pitch, real* scratch) noexcept nogil:
    """`sums` has room for PAIRED_ROWS more rows."""
    cdef RowScale* scales = <RowScale*>(scratch + (rows + PAIRED_ROWS) * ROW_PITCH)
    cdef idx row, first, k
    for k from rows * ROW_PITCH <= k < (rows + PAIRED_ROWS) * ROW_PITCH by LANES:
        vstore(scratch + k, vzero())
    for first from 0 <= first < right.depth by right.slab:
        for row in range(rows):
            if not first:
                scales[row] = measure_row(left + row * row_step, right.depth)
            copy_row(scratch + row * ROW_PITCH, left + row * row_step + first,
                     min(right.slab, right.depth - first), scales + row)
        multiply_slab(scratch, rows, right, first, sums, pitch)
    for row in range(rows):
        if scales[row].is_odd:
            multiply_odd_row(left + row * row_step, right, sums + row * pitch)
        else:
            unscale(sums + row * pitch, right, scales[row].unit, scales[row].excess, True)
