# The paired product's right factor: its features are balanced, and its columns scaled to a length near 1.
#
# Weights of a half type could not hold the scaled values, so each piece is scaled as it is widened.

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.product cimport BLOCK_VECTORS, PANEL
from fastnorm._native.simd.bits cimport vint, vint_subtract
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vabs, vat_least, vec, vfma, vless, vload, vnarrow, vsplat, vstore, vwiden, vzero, wide)
from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, outlined
from fastnorm.blas.matrix cimport real_type, size_of, vread_whole
from fastnorm.blas.paired_columns cimport BY_COLUMNS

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
    """Give a slab of a panel the values that `scale_columns` would have left."""
    cdef idx width = right.padded - panel, column
    if width < PANEL:
        for column from 0 <= column < width by LANES:
            widen_columns(right.type, 1, right, first, panel, column, width)
    elif right.type == FLOAT16:
        widen_columns(FLOAT16, BLOCK_VECTORS, right, first, panel, 0, PANEL)
    else:
        widen_columns(BFLOAT16, BLOCK_VECTORS, right, first, panel, 0, PANEL)


cdef inline vec balance_columns(const ScaledWeights* right, idx panel, idx offset) noexcept nogil:
    """Balance one vector of a panel's columns, and return their largest sizes."""
    cdef idx width = min(PANEL, right.padded - panel), first, k
    cdef vec largest = vzero(), resting = vzero(), term
    cdef real* terms
    for first from 0 <= first < right.depth by right.slab:
        terms = panel_of(right, first, panel) + offset
        for k in range(min(right.slab, right.depth - first)):
            term = vload(terms + k * width) * inverse_of(right.balance[first + k])
            vstore(terms + k * width, term)
            largest, resting = resting, vat_least(largest, vabs(term))
    return vat_least(largest, resting)


cdef inline wide sum_products(const real* a, const real* b, idx count, idx step, vec factor) noexcept nogil:
    """Each term is first multiplied by `factor`, which keeps the products within the range of reals."""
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
                sums[i] = vfma(vload(a + at) * factor, vload(b + at) * factor, sums[i])
        for k in range(whole, min(first + RUN, count)):
            sums[0] = vfma(vload(a + k * step) * factor, vload(b + k * step) * factor, sums[0])
        total = total + vwiden((sums[0] + sums[1]) + (sums[2] + sums[3]))
    return total


cdef inline outlined scale_columns(const ScaledWeights* right, idx column) noexcept nogil:
    """Balance and scale one vector of columns."""
    cdef idx panel = column // PANEL * PANEL, width = min(PANEL, right.padded - panel), first, depth, pairs, k
    cdef vec largest = balance_columns(right, panel, column - panel)
    cdef vec factor = vsplat(1) / vat_least(vsplat(2.0 ** -120), largest)
    cdef wide squares = vwiden(vzero()), excess = squares
    cdef real* scales = <real*>right.scales + column
    cdef real inverses[LANES]
    cdef real* terms
    cdef double square
    cdef int i, exponent
    for first from 0 <= first < right.depth by right.slab:
        terms, depth = panel_of(right, first, panel) + column - panel, min(right.slab, right.depth - first)
        squares = squares + sum_products(terms, terms, depth, width, factor)
    squares = squares / (vwiden(factor) * vwiden(factor))
    for i in range(LANES):
        square = (<double*>&squares)[i]
        exponent = min(max(((<long long*>&square)[0] >> 52) - 1022 >> 1, -120), 120)
        inverses[i] = power_of_two(-exponent)
        scales[i] = power_of_two(exponent) if square else 0
    factor = vload(inverses)
    for first from 0 <= first < right.depth by right.slab:
        terms, depth = panel_of(right, first, panel) + column - panel, min(right.slab, right.depth - first)
        for k in range(depth):
            vstore(terms + k * width, vload(terms + k * width) * factor)
        pairs = depth // STEP_TERMS
        excess = excess + sum_products(terms, terms + pairs * width, pairs, width, vsplat(1))
    vstore(<real*>right.excesses + column, vnarrow(excess))
