# Folding one tile into the running totals of up to MOST_RESULTS results.
#
# Lanes sum only a few dozen terms each; the totals are float64, or int64. Minima are kept as the maxima
# of the negated, or inverted, values. A product has an exponent beside it, so it has no range to leave.

from libc.math cimport INFINITY, frexp, isfinite, isnormal
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from fastnorm._native.common.rows cimport real_type
from fastnorm._native.elementwise.axes cimport WIDEST, add_to, load_totals
from fastnorm._native.simd.bits cimport vand, vany, vis_equal, vis_less, vis_unequal, vor, vselect, vxor
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, LINE_ELEMS, idx, likely, prefetch_far, real, vec, vfma, vkeep, vlargest, vless,
    vload, vload_some, vmax, vnarrow, vsplat, vsum, vwiden, vzero, wide)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, outlined
from fastnorm.blas.matrix cimport size_of, vread

cdef extern from * nogil:
    """
    /* These widen a vector into totals, a register at a time. A whole `wide` would be stored by the stack. */
    typedef double some_totals __attribute__((vector_size(VECTOR_BYTES), aligned(8), may_alias));
    #define ON_TOTALS(name, operator) \
        FN_INLINE void name(double *totals, vec terms) { \
            wide_sum halves = vstart_sum(terms); \
            ((some_totals *)totals)[0] operator halves.low; \
            if (!IS_DOUBLE) ((some_totals *)totals)[1] operator halves.high; \
        }
    ON_TOTALS(set_totals, =)
    ON_TOTALS(add_terms, +=)

    /* A product that underflows becomes NaN, since later terms could hide that it has lost bits. */
    typedef long long some_flags __attribute__((vector_size(VECTOR_BYTES)));
    FN_INLINE void multiply_some(some_totals *products, some_totals terms) {
        some_flags bits = (some_flags)(*products * terms);
        some_flags is_tiny = (some_flags)((some_totals)(bits & 0x7ffLL << 52) == 0);
        *products = (some_totals)(bits | (is_tiny & (some_flags)(*products != 0)));
    }
    FN_INLINE void multiply_terms(double *products, vec terms) {
        wide_sum halves = vstart_sum(terms);
        multiply_some((some_totals *)products, halves.low);
        if (!IS_DOUBLE) multiply_some((some_totals *)products + 1, halves.high);
    }
    """
    void set_totals(double* totals, vec terms)
    void add_terms(double* totals, vec terms)
    void multiply_terms(double* products, vec terms)

cdef enum Fold:
    SUM, VARIANCE, PRODUCT, MAX, ARGMAX

cdef enum:
    COLUMN_VECTORS = 4
    # Results side by side. Memory is quickest where a tile's rows are whole pages.
    MOST_RESULTS = 4 * WIDEST
    # Products are taken in so many lanes.
    PRODUCT_LANES = 16

cdef struct Totals:
    Fold fold
    bint negates, integers
    idx width
    idx ahead  # from an element of a tile to that of the next, if any, which is prefetched
    double first[MOST_RESULTS]
    double second[MOST_RESULTS]  # the sum of squares, the position, or a product's exponent
    real means[MOST_RESULTS]


cdef inline bint beats(double value, double best) noexcept nogil:
    return value > best or (value != value and best == best)


cdef inline double times(double product, double term, double* exponent) noexcept nogil:
    """Where the result would leave the range, the factors' powers of two move to `exponent`."""
    cdef int of_product = 0, of_term = 0
    if likely(isnormal(product * term)) or not (product and term and isfinite(product) and isfinite(term)):
        return product * term
    product = frexp(product, &of_product) * frexp(term, &of_term)
    exponent[0] += of_product + of_term
    return product


cdef inline void merge_float(Totals* totals, idx i, double first, double second) noexcept nogil:
    if totals.fold == PRODUCT:
        totals.first[i] = times(totals.first[i], first, &totals.second[i])
        totals.second[i] += second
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


cdef inline outlined fold_integers(Totals* totals, const int64_t* x, idx length, idx pitch, idx step,
                                   idx position) noexcept nogil:
    cdef idx i, at
    cdef uint64_t total
    for i in range(totals.width):
        if totals.fold == SUM:
            total = 0
            for at in range(length):
                total += x[i * pitch + at * step]
            merge_integer(totals, i, total, 0)
        else:
            for at in range(length):
                merge_integer(totals, i, x[i * pitch + at * step] ^ -<int64_t>totals.negates, position + at)


cdef inline double times_each(double product, double* exponent, const real* x, idx length,
                              idx step) noexcept nogil:
    cdef idx at
    for at in range(length):
        product = times(product, x[at * step], exponent)
    return product


cdef inline outlined multiply_lanes(double* products, double* exponents, const real* x, idx length,
                                    idx pitch) noexcept nogil:
    """Of PRODUCT_LANES columns, one that leaves the range is taken again, term by term."""
    cdef double lanes[PRODUCT_LANES]
    cdef idx at, i
    memcpy(lanes, products, sizeof(lanes))
    for at in range(length):
        for i from 0 <= i < PRODUCT_LANES by LANES:
            multiply_terms(lanes + i, vload(x + at * pitch + i))
    for i in range(PRODUCT_LANES):
        if likely(isfinite(lanes[i])):
            products[i] = lanes[i]
        else:
            products[i] = times_each(products[i], exponents + i, x + i, length, pitch)


cdef inline void multiply_across(Totals* totals, const real* x, idx length, idx pitch) noexcept nogil:
    cdef idx i, whole = totals.width // PRODUCT_LANES * PRODUCT_LANES
    for i from 0 <= i < whole by PRODUCT_LANES:
        multiply_lanes(&totals.first[i], &totals.second[i], x + i, length, pitch)
    for i in range(whole, totals.width):
        totals.first[i] = times_each(totals.first[i], &totals.second[i], x + i, length, pitch)


cdef inline double times_run(double product, double* exponent, const real* x, idx length) noexcept nogil:
    cdef double lanes[PRODUCT_LANES]
    cdef double exponents[PRODUCT_LANES]
    cdef idx i, rows = length // PRODUCT_LANES if length >= 4 * PRODUCT_LANES else 0
    if rows:
        for i in range(PRODUCT_LANES):
            lanes[i], exponents[i] = 1, 0
        multiply_lanes(lanes, exponents, x, rows, PRODUCT_LANES)
        for i in range(PRODUCT_LANES):
            product = times(product, lanes[i], exponent)
            exponent[0] += exponents[i]
    return times_each(product, exponent, x + rows * PRODUCT_LANES, length - rows * PRODUCT_LANES, 1)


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


cdef inline void fold_along(Fold fold, int type, Totals* totals, const char* x, idx length, idx pitch,
                            idx position) noexcept nogil:
    """Each result has a run of `length`. Only a sum's `type` may be other than that of the lanes."""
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
                fold_lanes(fold, first + k, second + k, vread(type, x, at + k * LANES, 1, LANES), operand,
                           LANES)
        for at from whole <= at < length by LANES:
            fold_lanes(fold, first, second, vread(type, x, at, 1, length - at), operand, length - at)
        if fold == MAX:
            best = vlargest(vmax(vmax(first[0], first[1]), vmax(first[2], first[3])))
            if beats(best, totals.first[i]):
                totals.first[i] = best
                if totals.fold == ARGMAX:
                    best = -best if totals.negates else best
                    totals.second[i] = position + position_in_run(<const real*>x, length, best)
        else:
            totals.first[i] += vsum((first[0] + first[1]) + (first[2] + first[3]))
            if fold == VARIANCE:
                totals.second[i] += vsum((second[0] + second[1]) + (second[2] + second[3]))
        x += pitch * size_of(type)


cdef inline void merge_vector(Fold fold, Totals* totals, idx i, idx count, vec first, vec second,
                              const real* x, idx length, idx pitch, idx position) noexcept nogil:
    """Adds one vector's folded columns to the totals. An argmax reads the columns again."""
    cdef vec best, wins
    cdef wide positions
    cdef idx at
    if fold != MAX:
        add_terms(&totals.first[i], first)
        if fold == VARIANCE:
            add_terms(&totals.second[i], second)
        return
    best = vnarrow(load_totals(&totals.first[i]))
    wins = vor(vis_less(best, first), vand(vis_unequal(first, first), vis_equal(best, best)))
    set_totals(&totals.first[i], vselect(wins, first, best))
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
    # The calls for a tile fetch the next one in the order of its memory, which is the quickest.
    cdef idx at, row = 0, column = 0
    cdef int k
    if vectors > 1:
        row = i * length // totals.width
        column = i * length - row * totals.width
    cdef const real* following = x - i + totals.ahead + row * pitch
    for k in range(vectors):
        operands[k] = vload(&totals.means[i + k * LANES]) if fold == VARIANCE else sign
        first[k], second[k] = vsplat(-INFINITY if fold == MAX else 0), vzero()
    for at in range(length):
        for k in range(vectors):
            if vectors > 1 and k * LANES % LINE_ELEMS == 0:
                prefetch_far(following + column + k * LANES)
            fold_lanes(fold, first + k, second + k, vload_some(x + at * pitch + k * LANES, count),
                       operands[k], LANES)
        column += vectors * LANES
        if column >= totals.width:
            following, column = following + pitch, 0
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
        fold_along(fold, real_type(), totals, <const char*>x, length, pitch, position)
    else:
        fold_across(fold, totals, x, length, pitch, position)


cdef inline outlined fold_tile(Totals* totals, bint along, const real* x, idx length, idx pitch,
                               idx position) noexcept nogil:
    cdef idx i
    if IS_DOUBLE and totals.integers:
        fold_integers(totals, <const int64_t*>x, length, pitch if along else 1, 1 if along else pitch,
                      position)
    elif totals.fold == PRODUCT and along:
        for i in range(totals.width):
            totals.first[i] = times_run(totals.first[i], &totals.second[i], x + i * pitch, length)
    elif totals.fold == PRODUCT:
        multiply_across(totals, x, length, pitch)
    elif totals.fold == SUM:
        fold_either(SUM, along, totals, x, length, pitch, position)
    elif totals.fold == VARIANCE:
        fold_either(VARIANCE, along, totals, x, length, pitch, position)
    else:
        fold_either(MAX, along, totals, x, length, pitch, position)


cdef inline outlined sum_halves(Totals* totals, int type, const char* x, idx length,
                                idx pitch) noexcept nogil:
    """Runs of a half type are widened as they are summed, which is quicker than through a buffer."""
    if type == FLOAT16:
        fold_along(SUM, FLOAT16, totals, x, length, pitch, 0)
    else:
        fold_along(SUM, BFLOAT16, totals, x, length, pitch, 0)
