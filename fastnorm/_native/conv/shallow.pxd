# Products of few terms, whose sums go through the output stage in their registers.
#
# A pass of its own over the sums would take as long as they do, and leave the multipliers idle.

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.lookahead cimport Lookahead, fetch_some
from fastnorm._native.common.product cimport (
    BLOCK_ROWS, BLOCK_VECTORS, MOST_TERMS, NO_TAPS, PANEL, TAPS_LEFT, TAPS_RIGHT, add_term, takes_six_rows)
from fastnorm._native.conv.activations cimport activate_cheaply, activate_in_place, is_smooth
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, idx, likely, prefetch_far, real, vec, vget, vload_some, vput, vsplat, vzero)

cdef enum:
    # The rows of a narrow block, which needs as many sums to hide the multiply-add's latency.
    TALL_ROWS = 8

# The factors are as in a Product. With TAPS_RIGHT the bias is that of a row, and otherwise of a column.
cdef struct Shallow:
    const real* left
    const idx* starts
    const idx* taps
    const real* right
    const real* bias
    const elem* residual  # may be null
    elem* out
    idx rows, depth, columns, residual_step, out_step
    Activation activation
    Lookahead* lookahead  # may be null


cdef inline bint is_shallow(idx depth) noexcept nogil:
    """An activation that is applied in place must find its sums unrounded."""
    return not IS_HALF and depth <= MOST_TERMS


cdef inline idx blocks_of(idx rows, idx columns) noexcept nogil:
    """At least so many steps are given to a Lookahead."""
    return ceil_div(rows, TALL_ROWS) * ceil_div(columns, PANEL)


cdef inline void add_terms(int rows, int vectors, int indirection, const Shallow* product, idx row,
                           const real* right, vec* sums, const char* ahead, idx ahead_step) noexcept nogil:
    cdef const real* left[TALL_ROWS]
    cdef const idx* taps = product.taps
    cdef idx k = 0, depth = product.depth
    cdef int i, j
    for i in range(rows):
        left[i] = product.left + product.starts[min(row + i, product.rows - 1)]
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    while True:
        add_term(rows, vectors, sums, left, taps[k] if indirection == TAPS_LEFT else k,
                 right + (taps[k] if indirection == TAPS_RIGHT else 0))
        if indirection != TAPS_RIGHT:
            right += vectors * LANES
            if vectors == BLOCK_VECTORS:
                prefetch_far(ahead)
                ahead += ahead_step
        k += 1
        if k == depth:
            return


cdef inline void finish_sums(int rows, int vectors, int indirection, const Shallow* product, idx row,
                             idx column, vec* sums, idx count, idx lanes) noexcept nogil:
    """`count` rows are wanted, and `lanes` of each one's last vector."""
    cdef idx step = product.out_step, residual_step = product.residual_step
    cdef elem* out = product.out + row * step + column
    cdef const elem* residual = product.residual + row * residual_step + column
    cdef vec bias
    cdef int i, j
    for i in range(rows if indirection == TAPS_RIGHT else 0):
        bias = vsplat(product.bias[row + min(i, count - 1)])
        for j in range(vectors):
            sums[i * vectors + j] = sums[i * vectors + j] + bias
    for j in range(0 if indirection == TAPS_RIGHT else vectors):
        bias = vload_some(product.bias + column + j * LANES, lanes if j == vectors - 1 else LANES)
        for i in range(rows):
            sums[i * vectors + j] = sums[i * vectors + j] + bias
    if product.residual:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = sums[i * vectors + j] + vget(residual + j * LANES,
                                                                     lanes if j == vectors - 1 else LANES)
            residual += residual_step if i + 1 < count else 0
    activate_cheaply(rows, vectors, sums, product.activation)
    for i in range(rows):
        if likely(i < count):
            for j in range(vectors):
                vput(out + j * LANES, sums[i * vectors + j], lanes if j == vectors - 1 else LANES)
        out += step


cdef inline void write_block(int rows, int vectors, int indirection, const Shallow* product, idx row,
                             idx column, const char* ahead, idx ahead_step) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef idx count = min(product.rows - row, rows), columns = min(product.columns - column, vectors * LANES)
    add_terms(rows, vectors, indirection, product, row,
              product.right + column * (1 if indirection == TAPS_RIGHT else product.depth), sums, ahead,
              ahead_step)
    finish_sums(rows, vectors, indirection, product, row, column, sums, count,
                columns - (vectors - 1) * LANES)
    if is_smooth(product.activation):
        activate_in_place(product.out + row * product.out_step + column, count, product.out_step, columns,
                          product.activation.kind)


cdef inline void write_panel(int vectors, int indirection, const Shallow* product, idx column) noexcept nogil:
    cdef idx row = 0, left_over
    # The blocks of rows share fetching the next panel.
    cdef idx ahead_step = ceil_div(PANEL * sizeof(real), ceil_div(product.rows, BLOCK_ROWS))
    cdef const char* ahead = <const char*>(product.right + (column + PANEL) * product.depth)
    while row < product.rows:
        left_over = product.rows - row
        if product.lookahead:
            fetch_some(product.lookahead)
        if vectors * TALL_ROWS <= BLOCK_VECTORS * BLOCK_ROWS:
            write_block(TALL_ROWS, vectors, indirection, product, row, column, ahead, ahead_step)
            row += TALL_ROWS
        elif takes_six_rows(left_over):
            write_block(6, vectors, indirection, product, row, column, ahead, ahead_step)
            row += 6
        else:
            write_block(4, vectors, indirection, product, row, column, ahead, ahead_step)
            row += 4
        ahead += product.depth * ahead_step


cdef inline void write_panels(const Shallow* product, int indirection) noexcept nogil:
    cdef idx column, vectors
    for column from 0 <= column < product.columns by PANEL:
        vectors = ceil_div(product.columns - column, LANES)
        if vectors >= BLOCK_VECTORS:
            write_panel(BLOCK_VECTORS, indirection, product, column)
        elif BLOCK_VECTORS > 2 and vectors == 3:
            write_panel(3, indirection, product, column)
        elif BLOCK_VECTORS > 2 and vectors == 2:
            write_panel(2, indirection, product, column)
        else:
            write_panel(1, indirection, product, column)


cdef inline outlined write_plain(const Shallow* product) noexcept nogil:
    write_panels(product, NO_TAPS)


cdef inline outlined write_taps_left(const Shallow* product) noexcept nogil:
    write_panels(product, TAPS_LEFT)


cdef inline outlined write_taps_right(const Shallow* product) noexcept nogil:
    write_panels(product, TAPS_RIGHT)
