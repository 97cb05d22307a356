# The paired product's right factor: its features are balanced, and its columns scaled to a length near 1.
#
# Weights of a half type could not hold the scaled values, so each piece is scaled as it is widened.

from libc.string cimport memcpy

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.product cimport BLOCK_VECTORS, PANEL
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.simd.bits cimport vint, vint_subtract
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vec, vfma, vless, vload, vnarrow, vsplat, vstart_sum, vstore, vwiden, vzero, wide,
    wide_sum)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, outlined
from fastnorm.blas.matrix cimport size_of, vread_whole
from fastnorm.blas.paired_columns cimport BY_COLUMNS

cdef extern from * nogil:
    """
    FN_INLINE void add_squares(wide_sum *total, vec terms) {
        wide_sum halves = vstart_sum(terms);
        total->low += halves.low * halves.low;
        if (!IS_DOUBLE) total->high += halves.high * halves.high;
    }
    """
    void add_squares(wide_sum* total, vec terms)

cdef enum:
    # For each pair there are this many terms.
    STEP_TERMS = 3 - BY_COLUMNS
    # Products that are summed in reals, before they join a sum in doubles.
    RUN = 64

# A packed right factor.
cdef struct ScaledWeights:
    const real* packed
    const real* scales  # what each column was divided by
    const real* excesses  # its sum of b1 b2
    const real* balance  # what each feature's weights were divided by, and so its inputs are multiplied by
    idx padded, depth, slab
    int type  # of `packed`
    real* widened  # for a half type, room for a slab of a panel


cdef inline float power_of_two(int exponent) noexcept nogil:
    cdef unsigned bits = (exponent + 127) << 23
    return (<float*>&bits)[0]


cdef inline ScaledWeights scaled_weights(const real* packed, const real* scales, idx columns, idx depth,
                                         idx slab) noexcept nogil:
    """The columns' excesses follow their scales, and the features' balance follows those."""
    cdef idx padded = round_up(columns, LANES)
    return ScaledWeights(packed, scales, scales + padded, scales + 2 * padded, padded, depth, slab,
                         real_type(), NULL)


cdef inline real* panel_of(const ScaledWeights* right, idx first, idx column) noexcept nogil:
    """Find a panel in the slab that starts at the term `first`."""
    cdef idx at = first * right.padded + column * min(right.slab, right.depth - first)
    return <real*>(<char*>right.packed + at * size_of(right.type))


cdef inline vec inverse_of(real balance) noexcept nogil:
    """This negates the exponent of a power of two, and leaves a balance of zero finite."""
    return vint_subtract(vint(254 << 23), vsplat(balance))


cdef inline void widen_columns(int type, int vectors, const ScaledWeights* right, idx first, idx panel,
                               idx column, idx width) noexcept nogil:
    cdef const real* halves = panel_of(right, first, panel)
    cdef const real* balance = right.balance + first
    cdef real* to = right.widened
    cdef vec inverses[BLOCK_VECTORS]
    cdef vec scale, gain
    cdef idx k, at
    cdef int j
    for j in range(vectors):
        scale = vload(right.scales + panel + column + j * LANES)
        inverses[j] = vless(vzero(), scale, vsplat(1) / scale, vzero())
    for k in range(min(right.slab, right.depth - first)):
        gain = inverse_of(balance[k])
        for j in range(vectors):
            at = k * width + column + j * LANES
            vstore(to + at, vread_whole(type, halves, at) * gain * inverses[j])


cdef inline outlined widen_scaled(const ScaledWeights* right, idx first, idx panel) noexcept nogil:
    """Give a slab of a panel the values that `scale_panel` would have left."""
    cdef idx width = right.padded - panel, column
    if width < PANEL:
        for column from 0 <= column < width by LANES:
            widen_columns(right.type, 1, right, first, panel, column, width)
    elif right.type == FLOAT16:
        widen_columns(FLOAT16, BLOCK_VECTORS, right, first, panel, 0, PANEL)
    else:
        widen_columns(BFLOAT16, BLOCK_VECTORS, right, first, panel, 0, PANEL)


cdef inline wide sum_products(const real* a, const real* b, idx count, idx step) noexcept nogil:
    cdef wide total = vwiden(vzero())
    cdef vec sums[4]
    cdef idx whole = count & -4, first, k, at
    cdef int i
    for first from 0 <= first < count by RUN:
        for i in range(4):
            sums[i] = vzero()
        for k from first <= k < min(first + RUN, whole) by 4:
            for i in range(4):
                at = (k + i) * step
                sums[i] = vfma(vload(a + at), vload(b + at), sums[i])
        for k in range(whole, min(first + RUN, count)):
            sums[0] = vfma(vload(a + k * step), vload(b + k * step), sums[0])
        total = total + vwiden((sums[0] + sums[1]) + (sums[2] + sums[3]))
    return total


cdef inline vec choose_scales(real* scales, wide_sum squares) noexcept nogil:
    """Store the powers of two near the columns' lengths, and return their inverses."""
    cdef real inverses[LANES]
    cdef long long bits
    cdef int i, exponent
    for i in range(LANES):
        memcpy(&bits, <double*>&squares + i, sizeof(bits))
        exponent = min(max((bits >> 52) - 1022 >> 1, -120), 120)
        inverses[i] = power_of_two(-exponent)
        scales[i] = power_of_two(exponent) if bits else 0
    return vload(inverses)


cdef inline void scale_columns(int vectors, const ScaledWeights* right, idx panel, idx offset,
                               idx width) noexcept nogil:
    """One pass measures the balanced columns, in doubles for their range, and another rewrites them."""
    cdef wide_sum squares[BLOCK_VECTORS]
    cdef wide excesses[BLOCK_VECTORS]
    cdef vec factors[BLOCK_VECTORS]
    cdef const real* balance
    cdef real* terms
    cdef vec gain
    cdef idx first, depth, pairs, k, at
    cdef int j
    for j in range(vectors):
        squares[j], excesses[j] = vstart_sum(vzero()), vwiden(vzero())
    for first from 0 <= first < right.depth by right.slab:
        terms, balance = panel_of(right, first, panel) + offset, right.balance + first
        for k in range(min(right.slab, right.depth - first)):
            gain = inverse_of(balance[k])
            for j in range(vectors):
                add_squares(squares + j, vload(terms + k * width + j * LANES) * gain)
    for j in range(vectors):
        factors[j] = choose_scales(<real*>right.scales + panel + offset + j * LANES, squares[j])
    for first from 0 <= first < right.depth by right.slab:
        terms, balance = panel_of(right, first, panel) + offset, right.balance + first
        depth = min(right.slab, right.depth - first)
        for k in range(depth):
            gain = inverse_of(balance[k])
            for j in range(vectors):
                at = k * width + j * LANES
                vstore(terms + at, vload(terms + at) * gain * factors[j])
        pairs = depth // STEP_TERMS
        for j in range(vectors):
            at = j * LANES
            excesses[j] = excesses[j] + sum_products(terms + at, terms + at + pairs * width, pairs, width)
    for j in range(vectors):
        vstore(<real*>right.excesses + panel + offset + j * LANES, vnarrow(excesses[j]))


cdef inline outlined scale_panel(const ScaledWeights* right, idx panel) noexcept nogil:
    """Balance and scale a panel's columns."""
    cdef idx width = right.padded - panel, offset
    if width >= PANEL:
        scale_columns(BLOCK_VECTORS, right, panel, 0, PANEL)
        return
    for offset from 0 <= offset < width by LANES:
        scale_columns(1, right, panel, offset, width)
