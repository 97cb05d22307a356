# Winograd's paired inner product (1968), for processors with adders beside their multipliers:
#
#     a1 b1 + a2 b2 = (a1 + b2) (a2 + b1) - a1 a2 - b1 b2
#
# The last two terms are summed once for each row and each column. Pairing two thirds of the terms keeps
# both kinds of unit busy. Rows and columns are first scaled by powers of two to a length near 1, so that
# neither drowns the other. The right factor keeps the layout of pack.pxd. With 16 registers, half of the
# columns are paired instead; see paired_columns.pxd.
#
# The error follows those lengths, and not the single products. So the weights must have passed survey.pxd.
# Each feature is first balanced by a power of two, which makes its weights as large as the others'. A row
# that a few features then dominate is summed plainly, since an output's weights for those few may be small.
# In some layers of trained transformers most rows are such, so they are gathered for the plain microkernel.

from libc.math cimport INFINITY

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, round_up
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows, prefetch_rows, some_rows
from fastnorm._native.common.product cimport BLOCK_ROWS, BLOCK_VECTORS, PANEL, Product, add_term
from fastnorm._native.simd.bits cimport vany, vis_unequal
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vabs, vec, vfma, vload, vload_some, vsplat, vstore, vsum,
    vzero)
from fastnorm._native.runtime.job cimport outlined
from fastnorm.blas.matrix cimport is_half, size_of, vread_whole
from fastnorm.blas.microkernel cimport multiply_plain
from fastnorm.blas.paired_columns cimport BY_COLUMNS, Factors, odd_term_at, sum_by_columns
from fastnorm.blas.paired_weights cimport STEP_TERMS, ScaledWeights, panel_of, power_of_two, widen_scaled

cdef extern from * nogil:
    """
    /* Without this the compiler keeps an offset for each vector, and runs out of registers. */
    FN_INLINE const real *opaque(const real *p) { __asm__("" : "+r"(p)); return p; }
    """
    const real* opaque(const real*)

cdef enum:
    PAIRED_ROWS = 5
    # A slab's row is copied in three parts, this far apart: the pairs' two halves, and the plain terms.
    PART = 96
    ROW_PITCH = 3 * PART - 16 * BY_COLUMNS
    # The microkernel fetches the next rows in two halves, since deep rows overflow the second cache.
    HALF_BLOCK = PAIRED_ROWS * ROW_PITCH // 2
    # A row is paired only if it is spread as widely as one of this many equal terms.
    FEWEST_TERMS = 9
    # With so many rows to come, the next group has five.
    MANY_ROWS = 20
    # The microkernel may write so many rows too many. The sums of dominated rows lie beyond those.
    SPARE_ROWS = 3
    PLAIN_ROWS = 8 * BLOCK_ROWS  # in one call of the plain product

cdef struct RowScale:
    real inverse, scale, excess
    bint is_extreme  # it has an infinity, or a length near an end of the number range
    bint is_dominated  # it has few terms that count
    int place  # in the scaled copy, which the dominated rows fill from its end

# A block of the left factor's rows, and their scaled copy.
cdef struct ScaledRows:
    const real* source
    idx count, step
    real* terms  # [slab][row][ROW_PITCH]
    RowScale* scales
    int* paired  # how many rows are not dominated

# What the microkernel sums: a few rows and one panel, over one slab.
cdef struct PairedBlock:
    const real* left
    const real* right
    const real* earlier  # the sums of the slabs before, if there are any
    real* result  # both in rows of PANEL
    idx depth
    const char* ahead
    idx ahead_step, next_step


cdef inline idx paired_rows(idx rows) noexcept nogil:
    """Choose how many of the remaining `rows` to take. From 12 on, fives and fours make up any number."""
    return 5 if rows >= MANY_ROWS or (rows > 4 and rows % 4) else 4


cdef inline bint is_zero(const real* row, idx depth) noexcept nogil:
    cdef idx k
    for k from 0 <= k < depth by LANES:
        if vany(vis_unequal(vload_some(row + k, depth - k), vzero())):
            return False
    return True


cdef inline vec balanced(const real* row, const real* balance, idx k, idx stop) noexcept nogil:
    return vload_some(row + k, stop - k) * vload_some(balance + k, stop - k)


cdef inline RowScale measure_row(const real* row, const real* balance, idx depth) noexcept nogil:
    cdef vec squares[4]
    cdef vec sizes[4]
    cdef vec term
    cdef idx whole = depth // (4 * LANES) * (4 * LANES), k
    cdef int i
    for i in range(4):
        squares[i] = sizes[i] = vzero()
    for k from 0 <= k < whole by 4 * LANES:
        for i in range(4):
            term = vload(row + k + i * LANES) * vload(balance + k + i * LANES)
            squares[i], sizes[i] = vfma(term, term, squares[i]), sizes[i] + vabs(term)
    for k from whole <= k < depth by LANES:
        term = balanced(row, balance, k, depth)
        squares[0], sizes[0] = vfma(term, term, squares[0]), sizes[0] + vabs(term)
    cdef float square = vsum((squares[0] + squares[1]) + (squares[2] + squares[3]))
    cdef double size = vsum((sizes[0] + sizes[1]) + (sizes[2] + sizes[3]))
    if not 1e-30 < square < INFINITY:
        # A zero scale gives zeros, and keeps a NaN.
        return RowScale(0, 0, 0, square == square and not is_zero(row, depth), False, 0)
    if size * size < <double>square * <int>FEWEST_TERMS:
        return RowScale(1, 1, 0, False, True, 0)
    cdef int exponent = ((<int*>&square)[0] >> 23) - 126 >> 1
    return RowScale(power_of_two(-exponent), power_of_two(exponent), 0, False, False, 0)


cdef inline vec copy_terms(real* to, idx group, const real* row, const real* balance, idx depth,
                           vec inverse) noexcept nogil:
    cdef idx pairs = depth // STEP_TERMS, spread = 2 * group if BY_COLUMNS else 1, k
    cdef vec excess = vzero(), a1, a2
    for k from 0 <= k < pairs by LANES:
        a1 = balanced(row, balance, k, pairs) * inverse
        a2 = balanced(row + pairs, balance + pairs, k, pairs) * inverse
        excess = vfma(a1, a2, excess)
        vstore(to + k * spread, a1)
        vstore(to + k * spread + (<idx>LANES if BY_COLUMNS else <idx>PART), a2)
    to += odd_term_at(group) if BY_COLUMNS else 2 * PART
    for k from 2 * pairs <= k < depth by LANES:
        vstore(to + k - 2 * pairs, balanced(row, balance, k, depth) * inverse)
    return excess


cdef inline idx paired_scratch(idx rows, idx slabs) noexcept nogil:
    """Count reals. The microkernel may read a few rows more, and ignores what it finds."""
    return ((rows * slabs + PAIRED_ROWS) * ROW_PITCH
            + round_up((rows + PAIRED_ROWS) * sizeof(RowScale) // sizeof(real), LANES))


cdef inline ScaledRows scaled_rows(const real* source, idx count, idx step, idx slabs,
                                   real* scratch) noexcept nogil:
    cdef RowScale* scales = <RowScale*>(scratch + (count * slabs + PAIRED_ROWS) * ROW_PITCH)
    return ScaledRows(source, count, step, scratch, scales, <int*>(scales + count))


cdef inline void copy_dominated(const ScaledRows* left, const ScaledWeights* right, idx row) noexcept nogil:
    cdef real* to = left.terms + left.scales[row].place * ROW_PITCH
    cdef idx first, k
    for first from 0 <= first < right.depth by right.slab:
        for k from first <= k < min(first + right.slab, right.depth) by LANES:
            vstore(to + k - first, balanced(left.source + row * left.step, right.balance, k, right.depth))
        to += left.count * ROW_PITCH


cdef inline outlined scale_rows(const ScaledRows* left, const ScaledWeights* right) noexcept nogil:
    cdef idx depth = right.depth, slab = right.slab, top = 0, group = 0, row, first
    cdef idx measured = 0, paired = 0, place = 0
    cdef real* to
    cdef vec excess
    for row in range(left.count):
        # Measuring runs far enough ahead to know the size of each group.
        while measured < left.count and paired - place < MANY_ROWS:
            left.scales[measured] = measure_row(left.source + measured * left.step, right.balance, depth)
            paired += not left.scales[measured].is_dominated
            measured += 1
        if left.scales[row].is_dominated:
            left.scales[row].place = left.count - 1 - (row - place)
            copy_dominated(left, right, row)
            continue
        if place == top + group:
            top, group = place, min(paired_rows(paired - place), paired - place)
        to = left.terms + top * ROW_PITCH + (place - top) * (2 * LANES if BY_COLUMNS else <idx>ROW_PITCH)
        excess = vzero()
        for first from 0 <= first < depth by slab:
            excess = excess + copy_terms(to, group, left.source + row * left.step + first,
                                         right.balance + first, min(slab, depth - first),
                                         vsplat(left.scales[row].inverse))
            to += left.count * ROW_PITCH
        left.scales[row].excess, left.scales[row].place = vsum(excess), place
        place += 1
    left.paired[0] = paired


cdef inline void fetch_ahead(const char* ahead, idx size) noexcept nogil:
    """Fetch a step's share of the next piece of the right factor. Fewer rows make it larger."""
    prefetch_far(ahead)
    prefetch_far(ahead + (size >> 1))
    if size > 2 * CACHE_LINE:
        prefetch_far(ahead + (size >> 2))
        prefetch_far(ahead + size - (size >> 2))


cdef inline void add_plain(int rows, int vectors, vec* sums, const real* left,
                           const real* right) noexcept nogil:
    cdef const real* starts[PAIRED_ROWS]
    cdef int i
    for i in range(rows):
        starts[i] = left + i * ROW_PITCH
    add_term(rows, vectors, sums, starts, 0, right)


cdef inline void sum_by_thirds(int rows, int vectors, vec* sums, const PairedBlock* block) noexcept nogil:
    cdef vec b1[BLOCK_VECTORS]
    cdef vec b2[BLOCK_VECTORS]
    cdef idx depth = block.depth, third = depth // 3, ahead_step = block.ahead_step, _k
    cdef idx next_step = block.next_step
    cdef const real* left = block.left
    cdef const real* right = block.right
    cdef const char* ahead = block.ahead
    cdef const real* next_rows = left + rows * ROW_PITCH
    cdef const real* second = opaque(right + third * vectors * LANES)
    cdef const real* plain = opaque(right + 2 * third * vectors * LANES)
    cdef vec a1, a2
    cdef int i, j
    for _k in range(third):
        for j in range(vectors):
            b1[j], b2[j] = vload(right + j * LANES), vload(second + j * LANES)
        for i in range(rows):
            a1, a2 = vsplat(left[i * ROW_PITCH]), vsplat(left[i * ROW_PITCH + PART])
            for j in range(vectors):
                sums[i * vectors + j] = vfma(a1 + b2[j], a2 + b1[j], sums[i * vectors + j])
        fetch_ahead(ahead, ahead_step)
        prefetch_far(next_rows)
        prefetch_far(next_rows + HALF_BLOCK)
        add_plain(rows, vectors, sums, left + 2 * PART, plain)
        left, ahead, next_rows = left + 1, ahead + ahead_step, next_rows + next_step
        right, second, plain = right + vectors * LANES, second + vectors * LANES, plain + vectors * LANES
    for _k in range(depth - 3 * third):
        add_plain(rows, vectors, sums, left + 2 * PART, plain)
        left, plain = left + 1, plain + vectors * LANES


cdef inline void microkernel(int rows, int vectors, const PairedBlock* block, idx group) noexcept nogil:
    cdef vec sums[PAIRED_ROWS * BLOCK_VECTORS]
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = vzero()
    if BY_COLUMNS:
        sum_by_columns(rows, vectors, sums,
                       Factors(block.left, block.right, group, block.depth, block.ahead, block.ahead_step))
    else:
        sum_by_thirds(rows, vectors, sums, block)
    cdef real* result = block.result
    cdef const real* earlier = block.earlier
    for i in range(rows):
        for j in range(vectors):
            if earlier:
                sums[i * vectors + j] = sums[i * vectors + j] + vload(earlier + i * PANEL + j * LANES)
            vstore(result + i * PANEL + j * LANES, sums[i * vectors + j])


cdef inline void sum_rows(int vectors, PairedBlock* block, idx rows) noexcept nogil:
    cdef idx taken
    while rows > 0:
        taken = paired_rows(rows)
        if taken == 5:
            microkernel(5, vectors, block, 5)
        else:
            microkernel(4, vectors, block, min(rows, 4))
        block.left, block.result = block.left + min(taken, rows) * ROW_PITCH, block.result + taken * PANEL
        if block.earlier:
            block.earlier += taken * PANEL
        block.ahead, rows = block.ahead + block.depth // STEP_TERMS * block.ahead_step, rows - taken


cdef inline outlined sum_block(PairedBlock* block, idx rows, idx width) noexcept nogil:
    """The block moves on past those rows."""
    if width == PANEL:
        sum_rows(BLOCK_VECTORS, block, rows)
    elif BLOCK_VECTORS > 2 and width == 3 * LANES:
        sum_rows(3, block, rows)
    elif BLOCK_VECTORS > 2 and width == 2 * LANES:
        sum_rows(2, block, rows)
    else:
        sum_rows(1, block, rows)


cdef inline outlined sum_dominated(const PairedBlock* block, const ScaledRows* left,
                                   idx width) noexcept nogil:
    """The block is at the first row of its slab."""
    cdef idx starts[PLAIN_ROWS]
    cdef Product product = Product(NULL, &starts[0], NULL, block.right, NULL, 0, block.depth, width, PANEL,
                                   block.depth, block.earlier != NULL, NULL, NULL)
    cdef idx place, row
    for row in range(min(<idx>PLAIN_ROWS, left.count - left.paired[0])):
        starts[row] = row * ROW_PITCH
    for place from left.paired[0] <= place < left.count by PLAIN_ROWS:
        product.left, product.rows = block.left + place * ROW_PITCH, min(<idx>PLAIN_ROWS, left.count - place)
        product.result = block.result + (place + SPARE_ROWS) * PANEL
        multiply_plain(&product)


cdef inline outlined multiply_extreme_row(const real* row, const ScaledWeights* right, idx panel,
                                          real* sums) noexcept nogil:
    """Sum plainly, with the columns at their own size. The weights are finite, so zeros add nothing."""
    cdef idx width = min(PANEL, right.padded - panel), first, k
    cdef vec totals[BLOCK_VECTORS]
    cdef vec parts[BLOCK_VECTORS]
    cdef vec scales[BLOCK_VECTORS]
    cdef vec value, weight
    cdef const real* terms
    cdef bint is_scaled = not is_half(right.type)
    cdef int j
    for j in range(BLOCK_VECTORS):
        totals[j], scales[j] = vzero(), vload(right.scales + panel + min(j * LANES, width - LANES))
    for first from 0 <= first < right.depth by right.slab:
        terms = panel_of(right, first, panel)
        for j in range(BLOCK_VECTORS):
            parts[j] = vzero()
        for k in range(first, min(first + right.slab, right.depth)):
            if row[k] != 0:
                value = vsplat(row[k] * right.balance[k] if is_scaled else row[k])
                for j in range(BLOCK_VECTORS):
                    weight = vread_whole(right.type, terms,
                                         (k - first) * width + min(j * LANES, width - LANES))
                    parts[j] = vfma(value, weight * scales[j] if is_scaled else weight, parts[j])
        for j in range(BLOCK_VECTORS):
            totals[j] = totals[j] + parts[j]
    for j in range(BLOCK_VECTORS):
        vstore(sums + j * LANES, totals[j])


cdef inline void unscale(real* sums, const real* scales, idx columns) noexcept nogil:
    """Undo the columns' scales in plain sums."""
    cdef idx c
    for c from 0 <= c < columns by LANES:
        vstore(sums + c, vload(sums + c) * vload(scales + c))


cdef inline void correct_row(idx width, real* to, const real* sums, const real* scales, const real* excesses,
                             RowScale found) noexcept nogil:
    cdef idx c
    cdef vec total
    for c from 0 <= c < width by LANES:
        total = vload(sums + c)
        if not (BY_COLUMNS and c):
            total = total - (vload(excesses + c) + vsplat(found.excess))
        vstore(to + c, total * vload(scales + c) * vsplat(found.scale))


cdef inline const real* sums_of(const RowScale* found, const real* sums, idx first_place) noexcept nogil:
    """The paired rows' sums begin with those of `first_place`."""
    return sums + (found.place + SPARE_ROWS if found.is_dominated else found.place - first_place) * PANEL


cdef inline void correct_rows(const ScaledRows* left, idx top, const ScaledWeights* right, idx panel,
                              const real* sums, idx first_place, const OutputRows* rows) noexcept nogil:
    """Turn sums of scaled terms into the true ones, where the output stage will find them."""
    cdef const real* scales = right.scales + panel
    cdef const real* excesses = right.excesses + panel
    cdef const RowScale* found = left.scales
    cdef const real* own
    cdef real* to = <real*>rows.sums
    cdef idx width = right.padded - panel, pitch = rows.pitch, row, c
    for row in range(top, top + rows.count):
        own = sums_of(found + row, sums, first_place)
        if found[row].is_extreme:
            multiply_extreme_row(left.source + row * left.step, right, panel, to)
        elif found[row].is_dominated:
            for c from 0 <= c < min(PANEL, width) by LANES:
                vstore(to + c, vload(own + c) * vload(scales + c))
        elif width >= PANEL:
            correct_row(PANEL, to, own, scales, excesses, found[row])
        else:
            correct_row(width, to, own, scales, excesses, found[row])
        to += pitch


cdef inline idx rows_ready(const ScaledRows* left, idx top, idx summed) noexcept nogil:
    """Count the rows from `top` on whose sums adjoin and are whole, once `summed` paired rows are."""
    cdef idx row = top
    if top < left.count and left.scales[top].is_dominated:
        return 1
    while row < left.count and left.scales[row].place < summed:
        row += 1
    return row - top


cdef inline outlined multiply_paired(const ScaledRows* left, const ScaledWeights* right, idx panel,
                                     real* sums, const OutputRows* target,
                                     Activation activation) noexcept nogil:
    """Multiply by the panel at the column `panel`. `sums` is scratch for PAIRED_ROWS more rows of PANEL.

    Each few rows are written as soon as they are summed, so that the next product hides their writing.
    But the panels of 16 registers are too narrow to write one by one, so their sums are left in the target's.
    """
    cdef idx width = min(PANEL, right.padded - panel), paired = left.paired[0], first = 0, row = 0
    cdef idx place = 0, taken
    cdef const real* terms = left.terms
    cdef PairedBlock block
    cdef OutputRows rows
    # The blocks of rows share fetching the next piece of the right factor.
    block.ahead_step = ceil_div(STEP_TERMS * PANEL * size_of(right.type), ceil_div(left.count, PAIRED_ROWS))
    block.next_step = ceil_div(HALF_BLOCK, right.slab // 3 + 1)
    while True:
        block.right, block.depth = panel_of(right, first, panel), min(right.slab, right.depth - first)
        if is_half(right.type):
            widen_scaled(right, first, panel)
            block.right = right.widened
        block.left, block.result, block.earlier = terms, sums, NULL
        if first:
            block.earlier = sums
        if paired < left.count:
            sum_dominated(&block, left, width)
        first, terms = first + block.depth, terms + left.count * ROW_PITCH
        if first == right.depth:
            break
        block.ahead = <const char*>panel_of(right, first, panel)
        sum_block(&block, paired, width)
    block.ahead = <const char*>panel_of(right, 0, panel + PANEL)
    if BY_COLUMNS:
        sum_block(&block, paired, width)
        correct_rows(left, 0, right, panel, sums, 0, target)
        return
    while row < left.count:
        taken, block.result = min(paired_rows(paired - place), paired - place), sums
        rows = some_rows(target, row, taken)
        prefetch_rows(&rows)
        sum_block(&block, taken, width)
        while True:
            rows = some_rows(target, row, rows_ready(left, row, place + taken))
            if not rows.count:
                break
            rows.sums, rows.pitch = sums_of(left.scales + row, sums, place), PANEL
            correct_rows(left, row, right, panel, sums, place, &rows)
            write_output_rows(&rows, activation)
            row += rows.count
        place += taken
