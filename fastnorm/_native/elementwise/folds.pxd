# Folding one tile into the running totals of up to WIDEST results.
#
# Lanes sum only a few dozen terms each; the totals are float64, or int64. Minima are kept as the maxima
# of the negated, or inverted, values.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

from fastnorm._native.elementwise.axes cimport WIDEST, add_to, load_totals, store_totals
from fastnorm._native.simd.bits cimport vand, vany, vis_equal, vis_less, vis_unequal, vor, vselect, vxor
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, LINE_ELEMS, idx, prefetch_far, real, vec, vfma, vkeep, vlargest, vless, vload,
    vload_some, vmax, vnarrow, vsplat, vsum, vwiden, vzero, wide)
from fastnorm._native.runtime.job cimport outlined

cdef enum Fold:
    SUM, VARIANCE, PRODUCT, MAX, ARGMAX

cdef enum:
    COLUMN_VECTORS = 4

cdef struct Totals:
    Fold fold
    bint negates, integers
    idx width
    idx ahead  # from an element of a tile to that of the next, which is prefetched
    double first[WIDEST]
    double second[WIDEST]  # the sum of squares, or the position
    real means[WIDEST]


cdef inline bint beats(double value, double best) noexcept nogil:
    return value > best or (value != value and best == best)


cdef inline void merge_float(Totals* totals, idx i, double first, double second) noexcept nogil:
    if totals.fold == PRODUCT:
        totals.first[i] *= first
    elif totals.fold < PRODUCT:
        totals.first[i] += first
        totals.second[i] += second
    elif beats(first, totals.first[i]):
        totals.first[i], totals.second[i] = first, second


cdef inline void merge_integer(Totals* totals, idx i, int64_t value, double position) noexcept nogil:
    cdef int64_t* total = <int64_t*>&totals.first[i]
    if totals.fold == SUM:
        total[0] = <uint64_t>total[0] + <uint64_t>value
    elif totals.fold == PRODUCT:
        total[0] = <uint64_t>total[0] * <uint64_t>value
    elif value > total[0]:
        total[0], totals.second[i] = value, position


cdef inline outlined fold_scalars(Totals* totals, const real* x, idx length, idx pitch, idx step,
                                  idx position) noexcept nogil:
    """This folds integers, and products, which might overflow in any order but their own."""
    cdef const int64_t* whole = <const int64_t*>x
    cdef idx i, at
    cdef uint64_t total
    cdef double products[4]
    cdef idx k, grouped = 0 if totals.integers else totals.width // 4 * 4
    for i from 0 <= i < grouped by 4:
        for k in range(4):
            products[k] = totals.first[i + k]
        for at in range(length):
            for k in range(4):
                products[k] *= x[(i + k) * pitch + at * step]
        for k in range(4):
            totals.first[i + k] = products[k]
    for i in range(grouped, totals.width):
        if not (IS_DOUBLE and totals.integers):
            for at in range(length):
                totals.first[i] *= x[i * pitch + at * step]
        elif totals.fold == SUM:
            total = 0
            for at in range(length):
                total += whole[i * pitch + at * step]
            merge_integer(totals, i, total, 0)
        else:
            for at in range(length):
                merge_integer(totals, i, whole[i * pitch + at * step] ^ -<int64_t>totals.negates,
                              position + at)


cdef inline void fold_lanes(Fold fold, vec* first, vec* second, vec x, vec operand, idx count) noexcept nogil:
    """`operand` is the mean, or the sign that negates."""
    if fold == SUM:
        first[0] = first[0] + x
    elif fold == VARIANCE:
        x = vkeep(x - operand, count)
        first[0], second[0] = first[0] + x, vfma(x, x, second[0])
    elif count >= LANES:
        first[0] = vmax(vxor(x, operand), first[0])
    else:
        first[0] = vmax(vless(vzero(), vkeep(vsplat(1), count), vxor(x, operand), first[0]), first[0])


cdef inline vec is_found(vec x, vec best) noexcept nogil:
    return vor(vis_equal(x, best), vis_unequal(x, x))


cdef inline idx position_in_run(const real* x, idx length, real best) noexcept nogil:
    cdef idx at = 0
    while at + LANES < length and not vany(is_found(vload(x + at), vsplat(best))):
        at += LANES
    while at + 1 < length and x[at] != best and x[at] == x[at]:
        at += 1
    return at


cdef inline void fold_along(Fold fold, Totals* totals, const real* x, idx length, idx pitch,
                            idx position) noexcept nogil:
    """Each result has a run of `length`."""
    cdef vec first[4]
    cdef vec second[4]
    cdef vec operand = vsplat(-0.0 if totals.negates else 0.0)
    cdef idx i, at, k, whole = length // (4 * LANES) * (4 * LANES)
    cdef real best
    for i in range(totals.width):
        if fold == VARIANCE:
            operand = vsplat(totals.means[i])
        for k in range(4):
            first[k], second[k] = vsplat(-INFINITY if fold == MAX else 0), vzero()
        for at from 0 <= at < whole by 4 * LANES:
            for k in range(4):
                fold_lanes(fold, first + k, second + k, vload(x + at + k * LANES), operand, LANES)
        for at from whole <= at < length by LANES:
            fold_lanes(fold, first, second, vload_some(x + at, length - at), operand, length - at)
        if fold == MAX:
            best = vlargest(vmax(vmax(first[0], first[1]), vmax(first[2], first[3])))
            if beats(best, totals.first[i]):
                totals.first[i] = best
                if totals.fold == ARGMAX:
                    best = -best if totals.negates else best
                    totals.second[i] = position + position_in_run(x, length, best)
        else:
            totals.first[i] += vsum((first[0] + first[1]) + (first[2] + first[3]))
            if fold == VARIANCE:
                totals.second[i] += vsum((second[0] + second[1]) + (second[2] + second[3]))
        x += pitch


cdef inline void merge_vector(Fold fold, Totals* totals, idx i, idx count, vec first, vec second,
                              const real* x, idx length, idx pitch, idx position) noexcept nogil:
    """Adds one vector's folded columns to the totals. An argmax reads the columns again."""
    cdef vec best, wins
    cdef wide positions
    cdef idx at
    if fold != MAX:
        add_to(&totals.first[i], vwiden(first))
        if fold == VARIANCE:
            add_to(&totals.second[i], vwiden(second))
        return
    best = vnarrow(load_totals(&totals.first[i]))
    wins = vor(vis_less(best, first), vand(vis_unequal(first, first), vis_equal(best, best)))
    store_totals(&totals.first[i], vwiden(vselect(wins, first, best)))
    if totals.fold == ARGMAX and vany(wins):
        best, first = -first if totals.negates else first, vsplat(length)
        for at in range(length - 1, -1, -1):
            first = first - vsplat(1)
            second = vselect(is_found(vload_some(x + at * pitch, count), best), first, second)
        positions = vwiden(second) + <double>position - load_totals(&totals.second[i])
        add_to(&totals.second[i], positions * vwiden(vand(wins, vsplat(1))))


cdef inline void fold_columns(Fold fold, Totals* totals, idx i, int vectors, idx count, const real* x,
                              idx length, idx pitch, idx position) noexcept nogil:
    """Several vectors go side by side, so that a cache line is read once. Each has `count` columns."""
    cdef vec sign = vsplat(-0.0 if totals.negates else 0.0)
    cdef vec operands[COLUMN_VECTORS]
    cdef vec first[COLUMN_VECTORS]
    cdef vec second[COLUMN_VECTORS]
    cdef idx at
    cdef int k
    for k in range(vectors):
        operands[k] = vload(&totals.means[i + k * LANES]) if fold == VARIANCE else sign
        first[k], second[k] = vsplat(-INFINITY if fold == MAX else 0), vzero()
    for at in range(length):
        for k in range(vectors):
            if k * LANES % LINE_ELEMS == 0:
                prefetch_far(x + at * pitch + k * LANES + totals.ahead)
            fold_lanes(fold, first + k, second + k, vload_some(x + at * pitch + k * LANES, count),
                       operands[k], LANES)
    for k in range(vectors):
        merge_vector(fold, totals, i + k * LANES, count, first[k], second[k], x + k * LANES, length, pitch,
                     position)


cdef inline void fold_across(Fold fold, Totals* totals, const real* x, idx length, idx pitch,
                             idx position) noexcept nogil:
    """Each result has a column of `length`."""
    cdef idx i, whole = totals.width // (COLUMN_VECTORS * LANES) * (COLUMN_VECTORS * LANES)
    for i from 0 <= i < whole by COLUMN_VECTORS * LANES:
        fold_columns(fold, totals, i, COLUMN_VECTORS, LANES, x + i, length, pitch, position)
    for i from whole <= i < totals.width by LANES:
        fold_columns(fold, totals, i, 1, totals.width - i, x + i, length, pitch, position)


cdef inline void fold_either(Fold fold, bint along, Totals* totals, const real* x, idx length, idx pitch,
                             idx position) noexcept nogil:
    if along:
        fold_along(fold, totals, x, length, pitch, position)
    else:
        fold_across(fold, totals, x, length, pitch, position)


cdef inline outlined fold_tile(Totals* totals, bint along, const real* x, idx length, idx pitch,
                               idx position) noexcept nogil:
    if totals.integers or totals.fold == PRODUCT:
        fold_scalars(totals, x, length, pitch if along else 1, 1 if along else pitch, position)
    elif totals.fold == SUM:
        fold_either(SUM, along, totals, x, length, pitch, position)
    elif totals.fold == VARIANCE:
        fold_either(VARIANCE, along, totals, x, length, pitch, position)
    else:
        fold_either(MAX, along, totals, x, length, pitch, position)
