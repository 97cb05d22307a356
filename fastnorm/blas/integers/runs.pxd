# Exact sums of bytes on AVX2 without VNNI, which are quickest while they stay in int16.
#
# Either half of a run of words is a group, and is summed in int16. A row's bytes are not negative, so by
# Cauchy-Schwarz that sum fits if their length, times that of the positive or of the negative weights, does.
# After a ReLU few groups are too long, and those are mended afterwards.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.product cimport BLOCK_ROWS, BLOCK_VECTORS, PANEL, takes_six_rows
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vint_add, vint_subtract
from fastnorm._native.simd.bytes cimport (
    vadd_both_halves, vadd_byte_pairs, vbyte_pairs, vlong_groups, vpair_energies, vpeak)
from fastnorm._native.simd.integer cimport (
    vdot_pairs, vhigh_halves, vpairs, vsigned_bytes, vto_real, vunsigned_bytes, vword)
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch_far, real, vat_least, vec, vload, vstore, vzero)
from fastnorm.blas.integers.microkernel cimport IntegerProduct
from fastnorm.blas.paired cimport opaque

cdef enum:
    LONG_RUN = 8
    SHORT_RUN = 4
    # Mending more runs than one in so many is slower than the next way to sum.
    LONG_RUNS_PER_MENDED = 32
    SHORT_RUNS_PER_MENDED = 12


cdef inline int limit_for(const real* panels, idx words, int run) noexcept nogil:
    """Find the most that half a group's energy may be in a row, for whole panels of so many words in all."""
    cdef vec largest = vzero(), low, high, energies
    cdef idx first, column, k
    cdef int is_negative
    for first from 0 <= first < words by run * PANEL:
        for column from first <= column < first + PANEL by LANES:
            for is_negative in range(2):
                low = high = vzero()
                for k in range(run):
                    energies = vpair_energies(vload(panels + column + k * PANEL), is_negative)
                    low = vint_add(low, vpairs(energies, vzero()))
                    high = vint_add(high, vhigh_halves(energies))
                largest = vat_least(largest, vat_least(vto_real(low), vto_real(high)))
    return <int>min(32000.0, 32767.0 * 32767.0 / (2 * vpeak(largest) + 1))


cdef inline idx most_long_groups(idx rows, idx words) noexcept nogil:
    """Return how long a list `find_long_groups` needs."""
    return rows * words // (SHORT_RUN * SHORT_RUNS_PER_MENDED) + words + 2


cdef inline bint find_long_groups(const IntegerProduct* product, idx* found, int run,
                                  int limit) noexcept nogil:
    """List their count, and then each one's word, tap and row. Return whether they are few enough."""
    cdef idx steps = product.column_words // product.taps, count = 0, tap, row, k
    cdef idx most = product.rows * product.column_words // (
        LONG_RUN * LONG_RUNS_PER_MENDED if run == LONG_RUN else SHORT_RUN * SHORT_RUNS_PER_MENDED)
    cdef const real* left
    cdef unsigned flags
    for tap in range(product.taps):
        for row in range(product.rows):
            left = product.left[tap * product.tap_pitch + row]
            for k from 0 <= k < steps by LONG_RUN:
                flags = vlong_groups(vload(left + k), run, limit)
                if flags:
                    found[count + 1] = k << 32 | tap << 8 | row
                    count += flags & 1
                    found[count + 1] = (k + SHORT_RUN) << 32 | tap << 8 | row
                    count += flags >> 1 if run == SHORT_RUN else 0
            if count > most:
                return False
    found[0] = count
    return True


cdef inline void mend_run(const IntegerProduct* product, idx entry, int run) noexcept nogil:
    cdef idx first = entry >> 32, tap = entry >> 8 & 0xffffff, row = entry & 255, column, k
    cdef idx step = tap * (product.column_words // product.taps) + first
    cdef const real* left = product.left[tap * product.tap_pitch + row] + first
    cdef real* sums = product.result + row * product.pitch
    cdef const real* right
    cdef vec exact, halves, word, weights
    for column from 0 <= column < product.columns by LANES:
        right = product.right + column // PANEL * PANEL * product.column_words + step * PANEL + column % PANEL
        exact, halves = vload(sums + column), vzero()
        for k in range(run):
            word, weights = vword(left + k), vload(right + k * PANEL)
            exact = vdot_pairs(exact, vunsigned_bytes(word, False), vsigned_bytes(weights, False))
            exact = vdot_pairs(exact, vunsigned_bytes(word, True), vsigned_bytes(weights, True))
            halves = vadd_byte_pairs(halves, word, weights)
        vstore(sums + column, vint_subtract(exact, vadd_both_halves(vzero(), halves)))


cdef inline void add_word(int rows, vec* sums, const real** left, idx at, const real* right,
                          bint is_first) noexcept nogil:
    cdef vec weights[BLOCK_VECTORS]
    cdef vec word
    cdef int i, j
    for j in range(BLOCK_VECTORS):
        weights[j] = vload(right + j * LANES)
    for i in range(rows):
        word = vword(left[i] + at)
        for j in range(BLOCK_VECTORS):
            if is_first:
                sums[i * BLOCK_VECTORS + j] = vbyte_pairs(word, weights[j])
            else:
                sums[i * BLOCK_VECTORS + j] = vadd_byte_pairs(sums[i * BLOCK_VECTORS + j], word, weights[j])


cdef inline void add_short_run(int rows, vec* sums, const real** left, idx at, const real* right,
                               bint is_first) noexcept nogil:
    """The compiler would not unroll a loop over these."""
    add_word(rows, sums, left, at, right, is_first)
    add_word(rows, sums, left, at + 1, right + PANEL, False)
    add_word(rows, sums, left, at + 2, right + 2 * PANEL, False)
    add_word(rows, sums, left, at + 3, right + 3 * PANEL, False)


cdef inline void run_microkernel(int run, int rows, const IntegerProduct* product, idx row, idx column,
                                 const char* ahead, idx ahead_step) noexcept nogil:
    cdef vec sums[BLOCK_ROWS * BLOCK_VECTORS]
    cdef vec room[BLOCK_ROWS * BLOCK_VECTORS]
    cdef const real* left[BLOCK_ROWS]
    # Sums in int16 take all the registers, so their totals are kept in memory.
    cdef real* totals = <real*>&room[0]
    cdef const real* right = product.right + column * product.column_words
    cdef idx steps = product.column_words // product.taps, tap, k
    cdef int i
    for i in range(rows * BLOCK_VECTORS):
        room[i] = vzero()
    for tap in range(product.taps):
        for i in range(rows):
            left[i] = product.left[tap * product.tap_pitch + row + i]
        for k from 0 <= k < steps by run:
            add_short_run(rows, sums, left, k, right, True)
            prefetch_far(ahead)
            if run == LONG_RUN:
                add_short_run(rows, sums, left, k + SHORT_RUN, right + SHORT_RUN * PANEL, False)
                prefetch_far(ahead + (ahead_step >> 1))
            right, ahead, totals = right + run * PANEL, ahead + ahead_step, <real*>opaque(totals)
            for i in range(rows * BLOCK_VECTORS):
                vstore(totals + i * LANES, vadd_both_halves(vload(totals + i * LANES), sums[i]))
    totals = <real*>opaque(totals)
    cdef real* result = product.result + row * product.pitch + column
    cdef idx pitch = product.pitch
    for i in range(rows * BLOCK_VECTORS):
        vstore(result + i // BLOCK_VECTORS * pitch + i % BLOCK_VECTORS * LANES, vload(totals + i * LANES))


cdef inline void multiply_and_mend(int run, const IntegerProduct* product, const idx* found) noexcept nogil:
    """The blocks of rows share fetching the next panel."""
    cdef idx step = ceil_div(run * PANEL * sizeof(real), ceil_div(product.rows, BLOCK_ROWS))
    cdef idx column, row, left_over, i
    cdef const char* ahead
    for column from 0 <= column < product.columns by PANEL:
        row, ahead = 0, <const char*>(product.right + (column + PANEL) * product.column_words)
        while row < product.rows:
            left_over = product.rows - row
            if takes_six_rows(left_over):
                run_microkernel(run, 6, product, row, column, ahead, step)
                row += 6
            elif left_over > 1:
                run_microkernel(run, 4, product, row, column, ahead, step)
                row += 4
            else:
                run_microkernel(run, 1, product, row, column, ahead, step)
                row += 1
            ahead += product.column_words // run * step
    for i in range(found[0]):
        mend_run(product, found[i + 1], run)


cdef inline outlined multiply_by_runs(const IntegerProduct* product, const idx* found,
                                      int run) noexcept nogil:
    if run == LONG_RUN:
        multiply_and_mend(LONG_RUN, product, found)
    else:
        multiply_and_mend(SHORT_RUN, product, found)


cdef inline int choose_run(const IntegerProduct* product, idx* found, int long_limit,
                           int short_limit) noexcept nogil:
    """Return the longest run that suits these rows, or 0 if none does."""
    if long_limit and find_long_groups(product, found, LONG_RUN, long_limit):
        return LONG_RUN
    return SHORT_RUN if short_limit and find_long_groups(product, found, SHORT_RUN, short_limit) else 0
